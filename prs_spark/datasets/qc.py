"""The result of quality control: the status of each sample and variant, and the related sample pairs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.base import SAMPLE_COLUMNS, SITE_COLUMNS, WITHDRAWN_LAYOUT, Dataset, TableAttribute
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.errors import require
from prs_spark.formats.samples import locate_samples
from prs_spark.stats.unrelated_set import select_unrelated_samples
from prs_spark.store.layout import BOOLEAN, DOUBLE, INT, STRING, TableLayout
from prs_spark.variants.keys import KEY_COLUMNS, VariantKeys
from prs_spark.variants.matching import VariantIndex, match_variants

_VARIANTS_PER_READ = 1 << 20
_STATISTIC_COLUMNS = dict.fromkeys(["call_rate", "frequency", "info"], DOUBLE) | {
    **dict.fromkeys(["hom_other", "het", "hom_effect"], INT),
    "hwe_p": DOUBLE,
}


@dataclass(frozen=True)
class QcMetadata:
    cohort: str  # the cohort's `identity`
    variants: int  # the cohort's variant count at that time
    degrees: int  # how many degrees of relatedness were tested, from 0 to 4; duplicates count as the first
    figures: dict[str, Any]  # histogram data by figure name


class QcDataset(Dataset):
    """The quality control of a cohort, as `qc` returns it.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        samples: One row per sample, with its call rate, heterozygosity, reported and genetic sex, the reason
            why it `failed`, if any, and whether it is in the `unrelated` set.
        variants: One row per variant, with its call rate, allele frequency, INFO score, genotype counts,
            Hardy-Weinberg P value, and the reason why it `failed`, if any.
        group_variants: The same variant statistics within each group of samples.
        relatives: One row per related pair, with its kinship coefficient and degree.
        withdrawn: The hashed IDs of withdrawn participants.
    """

    kind = "qc"
    layouts: ClassVar = {
        "samples": TableLayout(
            {
                **SAMPLE_COLUMNS,
                "group": STRING,
                "call_rate": DOUBLE,
                "heterozygosity": DOUBLE,
                "inbreeding": DOUBLE,
            }
            | {"x_inbreeding": DOUBLE, "sex": INT, "genetic_sex": INT, "failed": STRING, "unrelated": BOOLEAN}
        ),
        "variants": TableLayout(
            {"variant": INT, **SITE_COLUMNS, **_STATISTIC_COLUMNS, "failed": STRING},
            skipping_columns=("variant",),
        ),
        "group_variants": TableLayout(
            {"variant": INT, "id": STRING, "group": STRING, **_STATISTIC_COLUMNS},
            skipping_columns=("variant",),
        ),
        "relatives": TableLayout(
            dict.fromkeys(["FID1", "IID1", "FID2", "IID2"], STRING)
            | {"kinship": DOUBLE, "degree": INT, "hethet": DOUBLE, "ibs0": DOUBLE, "variants": INT}
            | {"sample1": INT, "sample2": INT}
        ),
        "withdrawn": WITHDRAWN_LAYOUT,
    }

    samples = TableAttribute()
    variants = TableAttribute()
    group_variants = TableAttribute()
    relatives = TableAttribute()
    withdrawn = TableAttribute()

    @cached_property
    def meta(self) -> QcMetadata:
        """The typed metadata of the dataset."""
        return QcMetadata(**self.raw_metadata)

    @cached_property
    def _samples(self) -> pl.DataFrame:
        return self.read("samples").sort("sample")

    def read_samples(self) -> pl.DataFrame:
        """Return the `samples` table in cohort order."""
        return self._samples

    @cached_property
    def _related_pair_indices(self) -> np.ndarray:
        """The related pairs as row indices into `_samples`, with shape (pairs, 2)."""
        pairs = self.read("relatives", ["sample1", "sample2"]).to_numpy()
        return self._samples["sample"].to_numpy().searchsorted(pairs)

    def contains_any_sample(self, samples: pl.DataFrame) -> bool:
        """Return whether any of `samples`, matched by FID and IID, is in this dataset."""
        return bool((locate_samples(self.label, samples, self._samples) >= 0).any())

    def _get_sample_row_indices(self, samples: pl.DataFrame) -> np.ndarray:
        """Return the row in `_samples` of each of `samples`. Raise an `InputError` if any is absent."""
        row_indices = locate_samples(self.label, samples, self._samples)
        absent_samples = samples.filter(row_indices < 0)
        require(
            absent_samples.is_empty(),
            f"{self.label} is missing {len(absent_samples):,} of the {len(samples):,} samples, such as "
            f"{', '.join(absent_samples['iid'][:3])}. Run `qc` on the current cohort, or select samples with "
            "--keep.",
        )
        return row_indices

    def get_passed_mask(self, samples: pl.DataFrame) -> np.ndarray:
        """Return a mask of the `samples` that passed quality control."""
        return self._samples["failed"].is_null().to_numpy()[self._get_sample_row_indices(samples)]

    def get_unrelated_mask(self, samples: pl.DataFrame) -> np.ndarray:
        """Return a mask that selects mutually unrelated samples among `samples`.

        It includes every member of the stored unrelated set. Other samples are added if their relatives in
        that set are not among `samples`, preferring a higher call rate where they are related to each other.
        """
        row_indices = self._get_sample_row_indices(samples)
        related_pairs = self._related_pair_indices
        is_eligible = np.zeros(len(self._samples), bool)
        is_eligible[row_indices] = True
        is_in_unrelated_set = is_eligible & self._samples["unrelated"].to_numpy()
        # Reversing the columns selects the other member of each pair.
        relatives_of_set = related_pairs[is_in_unrelated_set[related_pairs][:, ::-1]]
        is_eligible[relatives_of_set] = False
        eligible_pairs = related_pairs[is_eligible[related_pairs].all(axis=1)]
        is_selected = select_unrelated_samples(eligible_pairs, self._samples["call_rate"].to_numpy())
        return (is_eligible & is_selected)[row_indices]

    def find_relative_hashes(self, training_hashes: pl.DataFrame) -> pl.DataFrame:
        """Return the ID hashes of the duplicates and relatives of the samples in `training_hashes`.

        Both frames have the columns of a `seen` table: `role`, `fid_hash` and `iid_hash`.
        """
        training_rows = sample_hashes.match_hashes(
            sample_hashes.hash_samples(self._samples, ""), training_hashes
        ).select("role", row="index")
        related_pairs = self._related_pair_indices
        symmetric_pairs = np.vstack([related_pairs, related_pairs[:, ::-1]]).astype(np.uint32)
        relatives = training_rows.join(
            pl.DataFrame(symmetric_pairs, ["row", "relative"], orient="row"), "row"
        )
        roles = "duplicates or close relatives of " + relatives["role"]
        return sample_hashes.hash_samples(self._samples[relatives["relative"]], "").with_columns(role=roles)

    @cached_property
    def _failed_variants(self) -> pl.DataFrame:
        """The variants that failed, sorted by index. The table is read in chunks to bound memory."""
        columns = ["variant", *KEY_COLUMNS, "failed"]
        frames = (
            self.read("variants", columns, {"variant": range(start, start + _VARIANTS_PER_READ)})
            for start in range(0, self.meta.variants, _VARIANTS_PER_READ)
        )
        return pl.concat(frame.drop_nulls("failed") for frame in frames).sort("variant")

    def match_failed_variants(self, variant_index: VariantIndex) -> np.ndarray:
        """Match the failed variants to another dataset's `variant_index`, and return their sorted indices."""
        failed_keys = VariantKeys.from_frame(self._failed_variants.with_columns(frequency=None))
        target_indices = match_variants(failed_keys, variant_index, self.build).target_indices
        return np.unique(target_indices[target_indices >= 0])

    def filter_cohort(self, cohort: CohortDataset) -> "QcFilteredCohort":
        """Return a view of `cohort` that excludes failed variants, failed samples and relatives.

        If quality control was run on another cohort, the failed variants are matched to those of `cohort`.
        """
        filtered_cohort = QcFilteredCohort(cohort.io, cohort.location, cohort.manifest)
        filtered_cohort.label = cohort.label
        filtered_cohort.fasta_path = cohort.fasta_path
        filtered_cohort.qc = self
        if cohort.meta.identity == self.meta.cohort:
            failed_indices = self._failed_variants["variant"].to_numpy()
        else:
            failed_indices = self.match_failed_variants(cohort.read_variants().index)
        filtered_cohort.failed_variant_indices = failed_indices
        filtered_cohort.qc_filter_summary = {
            "qc": {"dataset": self.label, "failed variants": len(failed_indices)}
        }
        return filtered_cohort


class QcFilteredCohort(CohortDataset):
    """A cohort without failed samples and variants, and without one sample of each related pair."""

    qc: QcDataset

    def read_samples(self, keep_path: str | None = None) -> pl.DataFrame:
        """Return the unrelated samples that passed QC, among all or among those listed in `keep_path`.

        The numbers of excluded samples are recorded in `qc_filter_summary`.
        """
        selected_samples = super().read_samples(keep_path)
        passed_samples = selected_samples.filter(self.qc.get_passed_mask(selected_samples))
        require(
            len(passed_samples),
            f"Every selected sample of {self.label} failed in {self.qc.label}. Check its summary.",
        )
        unrelated_samples = passed_samples.filter(self.qc.get_unrelated_mask(passed_samples))
        relative_count = len(passed_samples) - len(unrelated_samples)
        excluded_counts: dict[str, str | int] = {
            "failed samples": len(selected_samples) - len(passed_samples),
            "relatives": relative_count if self.qc.meta.degrees else "not sought",
        }
        self.qc_filter_summary = {"qc": self.qc_filter_summary["qc"] | excluded_counts}
        return unrelated_samples
