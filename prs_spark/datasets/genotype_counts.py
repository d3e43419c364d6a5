"""Per-variant call counts and dosage sums, aggregated from the counts stored with the genotypes."""

from dataclasses import dataclass

import numpy as np

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.windows import GENOTYPE_COUNT_COLUMNS, decode_genotype_counts
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.store.layout import RowSelection

# These limits count (shard, variant) pairs.
_SHARD_VARIANTS_PER_READ = 1 << 21
_MAX_DRIVER_SHARD_VARIANTS = 1 << 24  # above this, the counts are summed in tasks
_SECONDS_PER_SHARD_VARIANT = 0.2e-6


@dataclass(frozen=True)
class BatchGenotypeCounts:
    """Sums over the samples of one import batch. Each array has one element per cohort variant."""

    called_counts: np.ndarray  # the number of samples with a non-missing call
    dosage_sums: np.ndarray  # in copies of the effect allele
    squared_dosage_sums: np.ndarray
    has_dosages_mask: np.ndarray  # whether any shard stores the variant as dosages

    @staticmethod
    def read(cohort: CohortDataset, shard_ids: list[int]) -> "BatchGenotypeCounts":
        """Sum the stored counts of the shards `shard_ids`, without decoding any genotypes."""
        variant_count = cohort.meta.variants
        shard_variant_count = variant_count * len(shard_ids)
        task_count = 1
        if shard_variant_count > _MAX_DRIVER_SHARD_VARIANTS:
            task_count = cohort.io.cluster.choose_task_count(shard_variant_count * _SECONDS_PER_SHARD_VARIANT)
        max_variants_per_read = min(
            _SHARD_VARIANTS_PER_READ // len(shard_ids), -(-variant_count // task_count)
        )
        variants_per_read = VARIANTS_PER_WINDOW * max(1, max_variants_per_read // VARIANTS_PER_WINDOW)
        selections: list[RowSelection] = [
            {"shard": shard_ids, "variant": range(start, min(start + variants_per_read, variant_count))}
            for start in range(0, variant_count, variants_per_read)
        ]
        selections_by_task = [
            selections[task_slice] for task_slice in partition_by_cost(np.ones(len(selections)), task_count)
        ]
        cohort.verify_row_count("genotypes")
        called_counts, dosage_sums, squared_dosage_sums, dosage_shard_counts = np.hstack(
            cohort.map_selections("genotypes", GENOTYPE_COUNT_COLUMNS, selections_by_task, _sum_stored_counts)
        )
        return BatchGenotypeCounts(called_counts, dosage_sums, squared_dosage_sums, dosage_shard_counts > 0)

    def compute_statistics(self, sample_count: int) -> dict[str, np.ndarray]:
        """Return the `frequency`, `missingness` and `info` columns of the variants table.

        INFO is the observed dosage variance divided by its Hardy-Weinberg expectation, 2p(1 - p). It is NaN
        for hard calls. `sample_count` is the size of the batch.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            mean_dosage = self.dosage_sums / self.called_counts
            observed_variance = self.squared_dosage_sums / self.called_counts - mean_dosage**2
            info = observed_variance / (mean_dosage * (1 - mean_dosage / 2))
        return {
            "frequency": mean_dosage / 2,
            "missingness": 1 - self.called_counts / sample_count,
            "info": np.where(self.has_dosages_mask, info, np.nan),
        }


def _sum_stored_counts(selection: RowSelection, batches: RecordBatches) -> np.ndarray:
    """Sum the stored counts over shards, for the variant range of `selection`.

    The result is (4, variants): the call count, the dosage sum, the sum of squared dosages, and the number of
    shards that store the variant as dosages.
    """
    sums = np.zeros((4, len(selection["variant"])))
    for batch in batches:
        variant_indices, is_dosage, moments = decode_genotype_counts(batch)
        for sum_row, increments in zip(sums, (*moments, is_dosage.astype(float)), strict=True):
            np.add.at(sum_row, variant_indices - selection["variant"][0], increments)
    return sums
