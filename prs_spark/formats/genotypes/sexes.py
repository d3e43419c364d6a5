"""Each sample's sex, combined from several sources."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.phenotypes.reader import read_columns
from prs_spark.formats.samples import parse_sex_codes

SOURCE_OPTION = "--sex"
SOURCE_SAMPLE_FILE = "the sample file"
SOURCE_X_CALLS = "calls on X"

_MAX_DISCORDANT_FRACTION = 0.75  # above this, one of two sources must have the codes reversed
_MIN_COMPARED_SAMPLES = 4


@dataclass
class SampleSexes:
    """Each sample's sex, from the first source that reports it. Later sources are compared with it."""

    sample_ids: pl.Series
    codes: np.ndarray  # 1, 2, or 0 for unknown
    sources: np.ndarray  # per sample, the name of the source of its code
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def from_sex_table(samples: pl.DataFrame, sex_path: str | None) -> "SampleSexes":
        """Return the sexes of `samples` from the --sex table at `sex_path`, or all unknown without one."""
        sexes = SampleSexes(
            samples["iid"], np.zeros(len(samples), np.int32), np.full(len(samples), "", object)
        )
        if sex_path:
            sex_values = read_columns(sex_path, samples, ["sex"])["column sex"]
            codes = parse_sex_codes(sex_values).fill_null(0).to_numpy()
            require(codes.any(), f"{sex_path} gives no sample's sex. Write 1 or male, and 2 or female.")
            sexes.add_source(SOURCE_OPTION, sex_path, codes)
        return sexes

    def add_source(self, source: str, path: str, sex_codes: np.ndarray) -> None:
        """Fill unknown sexes from `sex_codes`, read from `path`, and report conflicts with known ones."""
        is_compared = (sex_codes != 0) & (self.codes != 0)
        is_discordant = is_compared & (sex_codes != self.codes)
        if is_discordant.any():
            self._report_conflicts(source, path, is_discordant, int(is_compared.sum()))
        is_new = (self.codes == 0) & (sex_codes != 0)
        self.codes[is_new] = sex_codes[is_new]
        self.sources[is_new] = source

    def _report_conflicts(
        self, source: str, path: str, is_discordant: np.ndarray, compared_count: int
    ) -> None:
        """Add a note on the samples flagged in `is_discordant`.

        Raise `InputError` instead if two files of the same `source` conflict, or if the codes seem reversed.
        """
        discordant_indices = np.flatnonzero(is_discordant)
        same_source_indices = discordant_indices[self.sources[discordant_indices] == source]
        if len(same_source_indices):
            raise InputError(
                f"{path} and another file differ on the sex of {len(same_source_indices):,} of the samples, "
                f"such as {self.sample_ids[int(same_source_indices[0])]}. Correct them, or override them "
                "with --sex."
            )
        prevailing_source = self.sources[discordant_indices[0]]
        require(
            compared_count < _MIN_COMPARED_SAMPLES
            or len(discordant_indices) <= _MAX_DISCORDANT_FRACTION * compared_count,
            f"The sex from {prevailing_source} contradicts {source} of {path} in {len(discordant_indices):,} "
            f"of {compared_count:,} samples, such as {self.sample_ids[int(discordant_indices[0])]}. Check "
            "the codes: 1 is male and 2 is female.",
        )
        note = f"{prevailing_source} overrules {source} in {len(discordant_indices):,} of the samples"
        if note not in self.notes:
            self.notes.append(note)

    def format_summary(self) -> str:
        """Return the number of samples from each source, followed by the notes on conflicts."""
        count_by_source = {
            source: np.count_nonzero(self.sources == source)
            for source in (SOURCE_OPTION, SOURCE_SAMPLE_FILE, SOURCE_X_CALLS)
        }
        phrases = [f"{count:,} from {source}" for source, count in count_by_source.items() if count]
        if unknown_count := np.count_nonzero(self.codes == 0):
            phrases.append(f"{unknown_count:,} unknown")
        return "; ".join([", ".join(phrases), *self.notes])
