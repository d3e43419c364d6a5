"""Import of published GWAS summary statistics. Every input row is either retained or stored as rejected."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.summary_types import ImportSumstatsSummary, PanelCheckSummary
from prs_spark.datasets.sumstats import SumstatsDataset, SumstatsMetadata, TraitMetadata
from prs_spark.datasets.variants import VariantArrays
from prs_spark.engine.fitting.gwas_qc import (
    STATISTIC_COLUMNS,
    GwasRows,
    MatchedGwasRows,
    check_against_panel,
    match_gwas,
)
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.errors import InputError, require
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.files import TablesInput, is_directory, list_files_recursively
from prs_spark.formats.sites import (
    HUMAN_AUTOSOME_COUNT,
    parse_build_option,
    resolve_build,
    validate_autosome_count,
)
from prs_spark.formats.sumstats.dialects import HEADER_PATTERN_BY_FIELD
from prs_spark.formats.sumstats.effects import EffectConverter
from prs_spark.formats.sumstats.reader import (
    RAGGED_ROW_REASON,
    SITE_FIELDS,
    UNPARSABLE_NUMBER_REASON,
    SumstatsFile,
)
from prs_spark.formats.text.limits import MAX_ROWS
from prs_spark.formats.text.parsing import expand_paths, sort_naturally
from prs_spark.formats.text.table_source import LINE_COLUMN
from prs_spark.runtime.progress import create_progress_bar
from prs_spark.spill import FrameSpillBuffer, iter_with_row_slices
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.keys import VariantKeys, is_duplicated
from prs_spark.variants.matching import (
    ExclusionReason,
    MatchResult,
    classify_duplicates,
    format_exclusion_reasons,
)

_MAX_SAMPLING_STRIDE = 50  # of a large chunk, one row in this many informs the checks on the whole file


@dataclass(frozen=True)
class SumstatsOptions:
    build: str | None = None
    n: float | None = None
    n_cases: float | None = None
    n_controls: float | None = None
    trait_type: str | None = None
    column: Mapping[str, str] | None = None
    chain: str | None = None
    autosome_count: int = HUMAN_AUTOSOME_COUNT

    def __post_init__(self) -> None:
        validate_autosome_count(self.autosome_count)
        require(
            (self.n_cases is None) == (self.n_controls is None),
            "--n-cases and --n-controls go together. Give both.",
        )
        require(
            self.n is None or self.n_cases is None, "--n and --n-cases both give the sample size. Choose one."
        )
        require(
            all(0 < size < 1e10 for size in (self.n, self.n_cases, self.n_controls) if size is not None),
            "A sample size must be a positive number. Check --n, --n-cases and --n-controls.",
        )


@dataclass(frozen=True)
class ParsedGwas:
    """The fully parsed files of one GWAS, with the statistics that they lack derived where possible."""

    files: list[SumstatsFile]
    options: SumstatsOptions
    conversion: EffectConverter
    row_buffer: FrameSpillBuffer
    gwas_rows: GwasRows
    exclusion_reasons: np.ndarray  # an `ExclusionReason` per row; 0 if the row is usable

    @staticmethod
    def from_sources(table_sources: TablesInput, options: SumstatsOptions) -> "ParsedGwas":
        """Parse `table_sources`, which must all have the same dialect and genome build."""
        files = [
            SumstatsFile.open(source, options.column or {}) for source in _list_sumstats_paths(table_sources)
        ]
        files = [replace(file, autosome_count=options.autosome_count) for file in files]
        first_file = files[0]
        build = parse_build_option(options.build)
        for file in files:
            require(
                file.dialect == first_file.dialect,
                f"{file.path} ({file.dialect.name}) and {first_file.path} ({first_file.dialect.name}) are "
                "not one GWAS. Import them separately.",
            )
            build = resolve_build(file.path, file.study_metadata.build, build)
        build = build or first_file.dialect.build
        liftover_chain = LiftoverChain(options.chain) if options.chain else None
        if liftover_chain and not liftover_chain.is_lift_needed(first_file.path, build):
            liftover_chain = None
        conversion = EffectConverter.from_file(
            first_file, options.n, options.n_cases, options.n_controls, options.trait_type
        )
        if liftover_chain:
            build = liftover_chain.target_build
        return ParsedGwas(
            files, options, conversion, *read_gwas_rows(files, conversion, liftover_chain, build)
        )


def store_gwas(
    transaction: DatasetTransaction[SumstatsDataset],
    parsed_gwas: ParsedGwas,
    reference: CohortDataset | LdPanel | None = None,
) -> SumstatsDataset:
    """Write the retained and the rejected rows of `parsed_gwas`, and commit `transaction`.

    With a `reference`, rows that do not match it are rejected. If it is an LD panel, the matched rows also
    undergo quality control against it.
    """
    gwas_rows = parsed_gwas.gwas_rows
    exclusion_reasons = parsed_gwas.exclusion_reasons
    build = gwas_rows.build
    panel_check = filler = None
    if reference is not None:
        variants = reference.read_variants()
        match_result = match_gwas(gwas_rows, reference, variants, skip_mask=exclusion_reasons != 0)
        if isinstance(reference, LdPanel):
            panel_check = check_against_panel(
                MatchedGwasRows.from_match(gwas_rows, match_result, variants),
                match_result,
                LoadedLdPanel(reference),
                skip_qc=False,
            )
        exclusion_reasons = np.where(
            exclusion_reasons == 0, match_result.exclusion_reasons, exclusion_reasons
        )
        filler = _MissingFieldFiller(gwas_rows, match_result, reference, variants)
        build = reference.build if match_result.has_build_mismatch else build or reference.build
        del variants
    row_counts_by_reason: Counter[str | None] = Counter()
    transaction.write(
        "variants",
        _iter_retained_rows(
            _iter_rows_with_reasons(parsed_gwas.row_buffer, exclusion_reasons, filler), row_counts_by_reason
        ),
    )
    retained_count = row_counts_by_reason.pop(None, 0)
    if row_counts_by_reason:
        transaction.write(
            "rejected",
            (
                frame.drop_nulls("reason")
                for frame in _iter_rows_with_reasons(parsed_gwas.row_buffer, exclusion_reasons, None)
            ),
        )

    first_file = parsed_gwas.files[0]
    trait = TraitMetadata(
        name=None,
        rows=retained_count,
        log_odds=gwas_rows.is_log_odds,
        derived_se=gwas_rows.has_derived_se,
        dialect=first_file.dialect.name,
        effect_allele=first_file.get_column_name("effect_allele")
        if "effect_allele" in first_file.column_indices
        else "ALT, in variant",
        n=round(float(np.median(gwas_rows.statistics["n"][exclusion_reasons == 0]))),
        rejected={str(reason): count for reason, count in row_counts_by_reason.most_common()},
        notes=parsed_gwas.conversion.notes + (panel_check.notes if panel_check else []),
        problems=panel_check.problems if panel_check else [],
        samples=None,
    )
    effect_scale = "log odds" if trait.log_odds else "beta"
    summary: ImportSumstatsSummary = {
        "dialect": trait.dialect,
        "effect_allele": trait.effect_allele,
        "read": _format_column_mapping(first_file),
        "effects": "z only" if np.isnan(gwas_rows.statistics["se"]).all() else effect_scale,
        "n": trait.n,
        "rows": trait.input_row_count,
        "kept": trait.rows,
        "rejected": trait.rejected,
        **(panel_check.summary if panel_check else PanelCheckSummary()),
        "notes": trait.notes,
        "problems": trait.problems,
    }
    return transaction.commit(
        build=build,
        metadata=SumstatsMetadata([trait]),
        summary=summary,
        options={"files": [file.path for file in parsed_gwas.files], **asdict(parsed_gwas.options)},
        inputs=[] if reference is None else [reference],
    )


def _format_column_mapping(file: SumstatsFile) -> str:
    """Format the column of each field of `file`, in the syntax of `--column`."""
    return " ".join(
        f"{field}={file.get_column_name(field)}"
        for field in HEADER_PATTERN_BY_FIELD
        if field in file.column_indices
    )


def _list_sumstats_paths(table_sources: TablesInput) -> list[str]:
    """Expand `table_sources` to file paths. A directory stands for the Parquet files in it.

    If there are several paths, metadata and index files are skipped.
    """
    paths = []
    for path in expand_paths(table_sources):
        parquet_paths = (
            sort_naturally([file for file in list_files_recursively(path) if file.endswith(".parquet")])
            if is_directory(path)
            else []
        )
        paths += parquet_paths or [path]
    paths = [path for path in paths if len(paths) == 1 or not path.endswith(("-meta.yaml", ".tbi", ".csi"))]
    require(paths, "No summary statistics were given. Name a file.")
    return paths


def read_gwas_rows(
    files: list[SumstatsFile],
    conversion: EffectConverter,
    liftover_chain: LiftoverChain | None,
    build: str | None,
) -> tuple[FrameSpillBuffer, GwasRows, np.ndarray]:
    """Parse `files`, and derive the statistics that they lack with `conversion`.

    Return the converted rows, their variant keys and statistics, and an `ExclusionReason` for each row, which
    is 0 if the row is usable.
    """
    raw_rows = FrameSpillBuffer()
    sampled_frames = []
    unparsable_frames = []
    path = files[0].path
    with create_progress_bar("Reading summary statistics", "rows") as progress_bar:
        for file in files:
            for frame in file.iter_chunks(conversion.has_user_sample_size):
                if liftover_chain:
                    frame = (
                        liftover_chain.lift_sites(frame)
                        .with_columns(reason=pl.coalesce("reason", "unlifted"))
                        .drop("unlifted")
                    )
                frame = frame.with_columns(file=pl.lit(os.path.basename(file.path)))
                raw_rows.append(frame)
                unparsable_frames.append(
                    frame.select("file", LINE_COLUMN, "reason").filter(
                        pl.col("reason").is_in([UNPARSABLE_NUMBER_REASON, RAGGED_ROW_REASON])
                    )
                )
                require(
                    raw_rows.row_count <= MAX_ROWS,
                    f"{file.path} has over {MAX_ROWS:,} rows. Keep one trait and test.",
                )
                usable_rows = frame.filter(pl.col("reason").is_null())
                stride = int(np.clip(len(usable_rows) // 2000, 1, _MAX_SAMPLING_STRIDE))
                sampled_frames.append(
                    usable_rows.gather_every(stride).select(
                        pl.col(pl.Float64), reason=pl.lit(None, pl.String)
                    )
                )
                progress_bar.update(len(frame))
    require(raw_rows.row_count, f"{path} has a header but no rows. Download it again.")
    unparsable_rows = pl.concat(unparsable_frames)
    # With this many unparsable rows, the others may be a biased subset, such as the positive effects.
    if len(unparsable_rows) > max(1, raw_rows.row_count // 20):
        file_name, line_number, reason = unparsable_rows.row(0)
        raise InputError(
            f"{file_name}, line {line_number}: {reason}, and {len(unparsable_rows):,} of "
            f"{raw_rows.row_count:,} rows are like it{_format_unparsable_suffix(files)}. Save the file with "
            "plain numbers and one field for each column."
        )
    _validate_has_usable_rows(files, raw_rows, any(map(len, sampled_frames)))
    conversion.notes += [
        f"{description}; such values count as missing" for description in _describe_unparsable_values(files)
    ]
    conversion.infer_parameters(path, pl.concat(sampled_frames, how="diagonal"))

    converted_rows = FrameSpillBuffer()
    key_chunks = []
    statistic_frames = []
    rejected_masks = []
    for frame in raw_rows:
        frame = conversion.convert_rows(frame).select(
            "file", LINE_COLUMN, *SITE_FIELDS, *STATISTIC_COLUMNS, "frequency", "reason"
        )
        converted_rows.append(frame)
        key_chunks.append(VariantKeys.from_frame(frame))
        statistic_frames.append(frame.select(pl.col(STATISTIC_COLUMNS).cast(pl.Float32)))
        rejected_masks.append(frame["reason"].is_not_null().to_numpy())
    del raw_rows
    statistic_arrays = {
        name: np.concatenate([chunk[name].to_numpy() for chunk in statistic_frames])
        for name in STATISTIC_COLUMNS
    }
    del statistic_frames
    gwas_rows = GwasRows(
        path,
        build,
        VariantKeys.concat(key_chunks),
        statistic_arrays,
        conversion.is_log_odds,
        conversion.is_se_derived,
    )
    del key_chunks
    exclusion_reasons = np.where(np.concatenate(rejected_masks), ExclusionReason.UNSUPPORTED_TERM, 0).astype(
        np.uint8
    )
    _validate_has_usable_rows(files, converted_rows, not exclusion_reasons.all())
    _flag_duplicates(gwas_rows, exclusion_reasons)
    require(
        not exclusion_reasons.all(),
        f"{path} has only rows that contradict each other. Keep one row per variant.",
    )
    return converted_rows, gwas_rows, exclusion_reasons


def _describe_unparsable_values(files: list[SumstatsFile]) -> list[str]:
    """Return a description of each numeric column that contained non-numeric text."""
    descriptions = []
    for field in dict.fromkeys(field for file in files for field in file.unparsable_by_field):
        affected_files = [file for file in files if field in file.unparsable_by_field]
        first_unparsable = affected_files[0].unparsable_by_field[field]
        row_count = sum(file.unparsable_by_field[field].row_count for file in affected_files)
        descriptions.append(
            f"{affected_files[0].get_column_name(field)} is not numeric in {row_count:,} of the rows, such "
            f"as {first_unparsable.first_value!r} on line {first_unparsable.first_line_number}"
        )
    return descriptions


def _format_unparsable_suffix(files: list[SumstatsFile]) -> str:
    return "".join(f"; {description}" for description in _describe_unparsable_values(files))


def _validate_has_usable_rows(
    files: list[SumstatsFile], rows: FrameSpillBuffer, has_usable_rows: bool
) -> None:
    """Raise unless `has_usable_rows`, citing the rejection reason of the first of `rows`."""
    if not has_usable_rows:
        first_row = next(frame for frame in rows if len(frame)).row(0, named=True)
        raise InputError(
            f"{files[0].path} has no usable row; line {first_row[LINE_COLUMN]}, for example, is rejected "
            f"for: {first_row['reason']}{_format_unparsable_suffix(files)}. Fix the file, or name the "
            "correct columns with --column."
        )


def _flag_duplicates(gwas_rows: GwasRows, exclusion_reasons: np.ndarray) -> None:
    """Flag duplicate variants in `exclusion_reasons`: later rows if their z scores agree, and else all."""
    first_copy_indices, _ = gwas_rows.keys.find_duplicates()
    duplicate_rows = np.flatnonzero(is_duplicated(first_copy_indices) & (exclusion_reasons == 0))
    first_copy_indices, is_swapped = gwas_rows.keys[duplicate_rows].find_duplicates()
    exclusion_reasons[duplicate_rows] = classify_duplicates(
        first_copy_indices, np.where(is_swapped, -1, 1) * gwas_rows.statistics["z"][duplicate_rows]
    )


class _MissingFieldFiller:
    """Fills in missing positions, other alleles, effects and SEs from the matched reference variants."""

    def __init__(
        self,
        gwas_rows: GwasRows,
        match_result: MatchResult,
        reference: CohortDataset | LdPanel,
        variants: VariantArrays,
    ) -> None:
        self.match_result = match_result
        self.reference_frequency = variants.frequency
        self.is_log_odds = gwas_rows.is_log_odds
        self.has_only_z = np.isnan(gwas_rows.statistics["se"]).all()
        self.reference_sites = None
        if (
            match_result.is_used & (match_result.is_matched_by_id | (gwas_rows.keys.allele_codes[:, 1] == 0))
        ).any():
            columns = ["variant", "chrom", "pos", "effect_allele", "other_allele"]
            self.reference_sites = reference.read("variants", columns).sort("variant")

    def __call__(self, frame: pl.DataFrame, row_slice: slice) -> pl.DataFrame:
        """Return `frame`, which holds the GWAS rows in `row_slice`, with its missing fields filled in."""
        target_indices = self.match_result.target_indices[row_slice].clip(0)
        is_swapped = pl.Series(self.match_result.is_swapped[row_slice])
        if self.reference_sites is not None:
            matched_sites = self.reference_sites[target_indices]
            effect_alleles = matched_sites["effect_allele"]
            other_alleles = matched_sites["other_allele"]
            matched_sites = matched_sites.with_columns(
                effect_allele=other_alleles.zip_with(is_swapped, effect_alleles),
                other_allele=effect_alleles.zip_with(is_swapped, other_alleles),
            )
            uses_reference_site = (
                pl.Series(self.match_result.is_matched_by_id[row_slice]) | frame["other_allele"].is_null()
            )
            frame = frame.with_columns(
                matched_sites[name].zip_with(uses_reference_site, frame[name])
                for name in matched_sites.columns[1:]
            )
        if not self.has_only_z:
            return frame
        # With z alone, effects are in SDs of the trait, or in log odds.
        frequency = pl.coalesce(
            "frequency", pl.Series(self.reference_frequency[target_indices], nan_to_null=True)
        )
        se = 1 / (2 * frequency * (1 - frequency) * (pl.col("n") + pl.col("z") ** 2)).sqrt()
        se = pl.when(se.is_finite()).then(se * (2 if self.is_log_odds else 1))
        return frame.with_columns(beta=pl.coalesce("beta", pl.col("z") * se), se=pl.coalesce("se", se))


def _iter_rows_with_reasons(
    rows: FrameSpillBuffer, exclusion_reasons: np.ndarray, filler: _MissingFieldFiller | None
) -> Iterator[pl.DataFrame]:
    """Yield the frames of `rows` with the column `reason` completed, and with `filler` applied if given."""
    for row_slice, frame in iter_with_row_slices(rows):
        frame = frame.with_columns(
            reason=pl.coalesce("reason", format_exclusion_reasons(exclusion_reasons[row_slice])),
            trait=None,
            trait_index=0,
        )
        yield filler(frame, row_slice) if filler else frame


def _iter_retained_rows(
    frames: Iterator[pl.DataFrame], row_counts_by_reason: Counter[str | None]
) -> Iterator[pl.DataFrame]:
    """Yield the rows of `frames` that have no rejection reason, numbered consecutively.

    All rows are counted in `row_counts_by_reason`, the retained ones under the key None.
    """
    for frame in frames:
        first_row = row_counts_by_reason[None]
        row_counts_by_reason.update(dict(frame["reason"].value_counts().rows()))
        yield frame.filter(pl.col("reason").is_null()).with_columns(
            row=pl.int_range(first_row, row_counts_by_reason[None])
        )
