"""Per-variant and per-sample QC statistics, computed in one pass over chunks of genotypes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from prs_spark.kernels.hardy_weinberg import compute_hwe_p_values
from prs_spark.kernels.score_accumulation import ModelBatchSums
from prs_spark.kernels.simd import LANES
from prs_spark.stats.genotype_chunk import GenotypeChunk

# Inheritance modes. OTHER_DIPLOID variants are not used for a sample's heterozygosity or kinship.
AUTOSOME, MALE_HAPLOID, MALE_ONLY, HAPLOID, OTHER_DIPLOID = range(5)
MIN_WELL_CALLED_RATE = 0.8  # variants with a lower call rate do not count towards the "well_called" sum

# Per-sample sums: numbers of calls, of heterozygous calls, and of those expected from the allele frequencies.
SAMPLE_SUM_NAMES = (
    "called",
    "y_called",
    "well_called",
    "tested",
    "hets",
    "expected_hets",
    "x_hets",
    "x_expected_hets",
)
# Per-variant statistics, for all samples and then for each group. The genotype counts include only the
# samples that are diploid at the variant.
VARIANT_STATISTIC_NAMES = ("call_rate", "frequency", "info", "none", "one", "two", "hwe_p")

_CALLED_CODING = np.array([1, 1, 1, 0], np.float32)
_HETEROZYGOUS_CODING = np.array([0, 1, 0, 0], np.float32)
_FLUSH_VARIANTS = 1 << 13  # float32 sums are flushed into float64 after this many variants


def count_genotypes(moment_sums: np.ndarray) -> np.ndarray:
    """Return the numbers of samples with 0, 1 and 2 copies (3, variants), from the moments of hard calls.

    `moment_sums` (3, variants) holds the called sample count, sum of copies and sum of squared copies.
    """
    called_counts, dosage_sums, square_sums = moment_sums
    one_copy_counts = 2 * dosage_sums - square_sums
    two_copy_counts = (square_sums - dosage_sums) / 2
    return np.rint(
        [called_counts - one_copy_counts - two_copy_counts, one_copy_counts, two_copy_counts]
    ).astype(np.int64)


@dataclass(frozen=True)
class QcCalculator:
    """The task function that computes QC statistics from chunks of genotypes."""

    inheritance_modes: np.ndarray  # by variant
    variants_per_chunk: int
    male_mask: np.ndarray  # by sample, from the reported sex
    female_mask: np.ndarray
    group_indices: np.ndarray  # by sample: its group's index, or -1 if it has none
    has_dosages: bool

    def __call__(
        self, indexed_chunks: Iterable[tuple[int, GenotypeChunk]]
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Compute the statistics of `indexed_chunks`, which are pairs of a chunk index and a chunk.

        Returns:
            The sums over all these variants (`SAMPLE_SUM_NAMES`, samples), and for each chunk index an array
            (1 + groups, `VARIANT_STATISTIC_NAMES`, variants).
        """
        sample_sums = np.zeros((len(SAMPLE_SUM_NAMES), len(self.male_mask)))
        group_masks = [self.group_indices == group for group in range(self.group_indices.max() + 1)]
        sample_masks = [np.ones(len(self.male_mask), bool), *group_masks]
        statistics_by_chunk = {}
        sums_by_shard: dict[int, tuple[Any, ModelBatchSums]] = {}
        unflushed_variant_count = 0
        for chunk_index, chunk in indexed_chunks:
            inheritance_modes = self.inheritance_modes[chunk_index * self.variants_per_chunk :][
                : chunk.variant_count
            ]
            hard_call_chunk = chunk.to_hard_calls() if self.has_dosages else chunk
            variant_statistics = np.array(
                [
                    self._compute_variant_statistics(chunk, hard_call_chunk, inheritance_modes, sample_mask)
                    for sample_mask in sample_masks
                ]
            )
            statistics_by_chunk[chunk_index] = variant_statistics
            term_values = _build_sample_terms(
                inheritance_modes, call_rate=variant_statistics[0, 0], frequency=variant_statistics[0, 1]
            )
            for shard, fragments in hard_call_chunk.shards:
                if shard.sample_slice.start not in sums_by_shard:
                    sums_by_shard[shard.sample_slice.start] = (
                        shard,
                        ModelBatchSums(len(sample_sums), shard.shard_size),
                    )
                _, batch_sums = sums_by_shard[shard.sample_slice.start]
                for variant_indices, genotypes in fragments:
                    genotypes.add_model_batch(term_values[np.append(variant_indices, -1)], batch_sums)
            unflushed_variant_count += chunk.variant_count
            if unflushed_variant_count > _FLUSH_VARIANTS:
                _flush_sums(sums_by_shard.values(), sample_sums)
                unflushed_variant_count = 0
        _flush_sums(sums_by_shard.values(), sample_sums)
        return sample_sums.astype(np.float32), statistics_by_chunk

    def _compute_variant_statistics(
        self,
        chunk: GenotypeChunk,
        hard_call_chunk: GenotypeChunk,
        inheritance_modes: np.ndarray,
        sample_mask: np.ndarray,
    ) -> np.ndarray:
        """Return the statistics (`VARIANT_STATISTIC_NAMES`, variants) of the samples in `sample_mask`.

        INFO is var(dosage) / (2 f (1 - f)) for the allele frequency f, and excludes males on chromosome X.
        """
        moments = chunk.sum_moments(sample_mask)
        hard_call_moments = hard_call_chunk.sum_moments(sample_mask) if self.has_dosages else moments
        genotype_counts = count_genotypes(hard_call_moments)
        has_only_hard_calls = np.isclose(moments, hard_call_moments, rtol=0, atol=1e-6).all(axis=0)
        sample_counts = np.full(len(inheritance_modes), sample_mask.sum())
        allele_moments = moments[:2].copy()
        on_x = inheritance_modes == MALE_HAPLOID
        if on_x.any():  # males are haploid, but their allele is stored twice
            male_moments = chunk.select_variants(on_x).sum_moments(sample_mask & self.male_mask)
            allele_moments[:, on_x] -= male_moments[:2] / 2
            non_male_moments = moments[:, on_x] - male_moments
            genotype_counts[:, on_x] = count_genotypes(
                hard_call_chunk.select_variants(on_x).sum_moments(sample_mask & self.female_mask)
            )
        on_y = inheritance_modes == MALE_ONLY
        if on_y.any() and (sample_mask & self.male_mask).any():
            moments[:, on_y] = chunk.select_variants(on_y).sum_moments(sample_mask & self.male_mask)
            allele_moments[:, on_y] = moments[:2, on_y]
            sample_counts[on_y] = (sample_mask & self.male_mask).sum()
        elif on_y.any():
            sample_counts[on_y] = 0
        genotype_counts[:, on_y | (inheritance_modes == HAPLOID)] = 0
        with np.errstate(invalid="ignore", divide="ignore"):
            call_rate = np.where(sample_counts > 0, moments[0] / sample_counts, np.nan)
            if on_x.any():
                moments[:, on_x] = non_male_moments
            mean = moments[1] / moments[0]
            info = (moments[2] / moments[0] - mean**2) / (mean * (1 - mean / 2))
            frequency = allele_moments[1] / allele_moments[0] / 2
        # For hard calls INFO would equal 1 + F, which does not measure imputation quality.
        info[has_only_hard_calls | on_y | (inheritance_modes == HAPLOID)] = np.nan
        return np.vstack([call_rate, frequency, info, genotype_counts, compute_hwe_p_values(genotype_counts)])


def _build_sample_terms(
    inheritance_modes: np.ndarray, call_rate: np.ndarray, frequency: np.ndarray
) -> np.ndarray:
    """Return what each call adds to each of `SAMPLE_SUM_NAMES`, as (variants + 1, 4, 16).

    Each sum is treated as one model of `GenotypeMatrix.add_model_batch`.
    """
    expected_heterozygosity = np.nan_to_num(2 * frequency * (1 - frequency))
    on_y = inheritance_modes == MALE_ONLY
    is_autosomal = (inheritance_modes == AUTOSOME) & (expected_heterozygosity > 0)
    on_x = (inheritance_modes == MALE_HAPLOID) & (expected_heterozygosity > 0)
    terms = [
        (~on_y, _CALLED_CODING),
        (on_y, _CALLED_CODING),
        (~on_y & (call_rate >= MIN_WELL_CALLED_RATE), _CALLED_CODING),
        (is_autosomal, _CALLED_CODING),
        (is_autosomal, _HETEROZYGOUS_CODING),
        (is_autosomal * expected_heterozygosity, _CALLED_CODING),
        (on_x, _HETEROZYGOUS_CODING),
        (on_x * expected_heterozygosity, _CALLED_CODING),
    ]
    term_values = np.zeros((len(inheritance_modes) + 1, 4, LANES), np.float32)
    for lane, (weights, coding) in enumerate(terms):
        term_values[:-1, :, lane] = np.outer(weights, coding)
    return term_values


def _flush_sums(shard_sums: Iterable[tuple[Any, ModelBatchSums]], sample_sums: np.ndarray) -> None:
    """Add each shard's float32 sums to `sample_sums` (sums, samples), and reset them to zero."""
    for shard, batch_sums in shard_sums:
        (lane_sums,) = batch_sums.lane_sums
        sample_sums[:, shard.sample_slice] += lane_sums[: shard.shard_size][
            shard.sample_offsets, : len(sample_sums)
        ].T
        lane_sums[:] = 0
