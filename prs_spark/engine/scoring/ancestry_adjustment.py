"""`score --ancestry`: scoring the reference cohort with the same models, to compute z scores."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes, withdrawals
from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.variants import VariantArrays
from prs_spark.engine.scoring.model_matcher import build_scoring_index
from prs_spark.engine.scoring.reference_frequencies import VariantMapping
from prs_spark.engine.scoring.summation import ImputationDesign, ScoreSummation
from prs_spark.errors import require
from prs_spark.formats.samples import locate_samples
from prs_spark.spill import MemmapAllocator, iter_with_row_slices, release_pages
from prs_spark.stats.ancestry import AncestryAdjustment, PcScaling, regress_allele_counts


@dataclass(frozen=True)
class ScoreStandardiser:
    """The task-side function that converts scores to ancestry-adjusted z scores."""

    adjustment: AncestryAdjustment
    pcs: np.ndarray  # (samples, PCs), in the row order of the samples frame

    def __call__(
        self, sample_indices: np.ndarray, model_indices: np.ndarray, shared_variant_scores: np.ndarray
    ) -> np.ndarray:
        """Return z scores as (models, samples), from scores over the variants that the reference also has."""
        return self.adjustment.compute_z_scores(
            model_indices, shared_variant_scores, self.pcs[sample_indices]
        )


class AncestryAdjuster:
    """Fits the ancestry adjustment of scores on the non-withdrawn reference samples of `ancestry`."""

    def __init__(self, cohort: CohortDataset, ancestry: AncestryDataset, reference: CohortDataset) -> None:
        self.ancestry = ancestry
        self.reference = reference
        self.adjustment: AncestryAdjustment | None = None  # set by `fit_adjustment`
        training_samples = self.ancestry.read("reference").sort("sample")
        stored_samples = self.reference.read_samples()
        withdrawn_hashes = pl.concat(map(withdrawals.read_withdrawn_hashes, (self.reference, cohort)))
        training_samples = training_samples.filter(
            ~sample_hashes.get_membership_mask(withdrawn_hashes, training_samples)
        )
        row_indices = locate_samples(self.reference.label, training_samples, stored_samples)
        require(
            (row_indices >= 0).all(),
            f"{self.reference.label} lacks {(row_indices < 0).sum():,} of the reference samples of "
            f"{self.ancestry.label}. Give the correct cohort with --reference, or run `ancestry` again.",
        )
        self.reference_samples = stored_samples[np.sort(row_indices)]
        self._reference_pcs = self.ancestry.get_pc_matrix(training_samples)[np.argsort(row_indices)]
        self._reference_design = PcScaling.from_reference(self._reference_pcs).build_design(
            self._reference_pcs
        )

    def read_reference_variants(self) -> VariantArrays:
        """Return the reference's variants, excluding those that cannot be scored in its samples."""
        variants = self.reference.read_variants()
        return replace(
            variants, index=build_scoring_index(variants, self.reference_samples, all_variants=False)
        )

    def add_allele_regressions(
        self, cohort_summation: ScoreSummation, reference_summation: ScoreSummation, mapping: VariantMapping
    ) -> None:
        """Regress the reference's allele counts on its PCs, and give the coefficients to both summations.

        Only variants with a term are read, and only if the cohort or the reference may lack calls at them.
        """
        has_term = reference_summation.flag_term_windows()
        reference_variant_ids = np.flatnonzero(has_term & _flag_incomplete_variants(self.reference))
        is_needed = has_term[mapping.reference_indices]
        is_needed &= _flag_incomplete_variants(cohort_summation.cohort)[mapping.variant_ids]
        # An earlier batch has no call of an allele that a later one added to its site. Imputing that allele
        # would subtract it from REF copies that are known.
        variants = cohort_summation.target.variants
        site_batches = variants.first_batch[variants.index.site_ids[mapping.variant_ids]]
        is_needed &= variants.first_batch[mapping.variant_ids] == site_batches
        regressed_variant_ids = np.union1d(reference_variant_ids, mapping.reference_indices[is_needed])
        if not len(regressed_variant_ids):
            return
        predictor_count = self._reference_design.shape[1]
        coefficients = MemmapAllocator().zeros((len(regressed_variant_ids), predictor_count), np.float32)
        regress_chunk = partial(
            regress_allele_counts, np.linalg.pinv(self._reference_design[:, 1:]).T.astype(np.float32)
        )
        scanner = ChunkScanner.from_cohort(self.reference, self.reference_samples)
        for row_slice, chunk_coefficients in scanner.map_chunks(
            regressed_variant_ids, regress_chunk, predictor_count
        ):
            coefficients[row_slice] = chunk_coefficients
            release_pages(coefficients)
        reference_summation.add_regressions(
            reference_variant_ids,
            coefficients,
            regressed_variant_ids.searchsorted(reference_variant_ids),
            np.zeros(len(reference_variant_ids), bool),
        )
        cohort_summation.add_regressions(
            mapping.variant_ids[is_needed],
            coefficients,
            regressed_variant_ids.searchsorted(mapping.reference_indices[is_needed]),
            mapping.is_swapped[is_needed],
        )

    def fit_adjustment(
        self, reference_summation: ScoreSummation, model_count: int, adjusted_model_indices: np.ndarray
    ) -> AncestryAdjustment:
        """Score the reference samples with `reference_summation`, and fit the adjustment to their scores.

        Models that are not in `adjusted_model_indices` are constant in the reference, and get no z score.
        """
        design = ImputationDesign(self._reference_design, is_paired=False)
        self.adjustment = AncestryAdjustment.from_reference(
            self._reference_pcs,
            reference_summation.collect_scores(
                self.reference_samples, model_count, adjusted_model_indices, design
            ),
        )
        return self.adjustment

    def read_sample_pcs(self, samples: pl.DataFrame) -> np.ndarray:
        """Return the PCs of `samples` as (samples, PCs). Raise if the ancestry dataset lacks any of them."""
        projected_samples = self.ancestry.read("samples", ["fid", "iid", "pcs"])
        row_indices = locate_samples(self.ancestry.label, samples, projected_samples)
        require(
            (row_indices >= 0).all(),
            f"{self.ancestry.label} lacks {(row_indices < 0).sum():,} of the samples to score. Run "
            "`ancestry` on this cohort again; existing samples' results will not change.",
        )
        return self.ancestry.get_pc_matrix(projected_samples[row_indices])


def _flag_incomplete_variants(cohort: CohortDataset) -> np.ndarray:
    """Return whether each variant may have a missing call. Only its first batch's call rate is stored."""
    is_incomplete = np.ones(cohort.meta.variants, bool)
    if len(cohort.meta.batches) == 1:
        for row_slice, frame in iter_with_row_slices(
            cohort.iter_sorted("variants", ["variant", "missingness"])
        ):
            is_incomplete[row_slice] = frame["missingness"].ne_missing(0).to_numpy()
    return is_incomplete
