"""A tuning cohort: its trait, and the scores of a fit's candidates in it."""

from dataclasses import replace

import numpy as np

from prs_spark.engine.fitting.inputs import FitInput
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.engine.reference_imputation.imputed_cohort import impute_reference_calls
from prs_spark.engine.scoring.model_matcher import build_scoring_index
from prs_spark.engine.scoring.summation import ScoreSummation
from prs_spark.engine.structure import create_structure_test, flag_second_half
from prs_spark.engine.subsampling import HALF_GAP_BASES
from prs_spark.errors import require
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.spill import MemmapAllocator, iter_row_slices
from prs_spark.variants.matching import count_exclusion_reasons, match_variants

_MIN_OVERLAP = 0.75
_SITES_PER_READ = 1 << 19


class TuningCohortScorer:
    """Scores a fit's effects in a tuning cohort."""

    def __init__(
        self, tuning_cohort: PhenotypedCohort, fit_input: FitInput, allocator: MemmapAllocator
    ) -> None:
        """Match the variants of `fit_input` to `tuning_cohort`, raising InputError if too few are present."""
        keys = fit_input.read_keys()
        frequency = keys.frequency
        row_slices = (slice(start, start + _SITES_PER_READ) for start in range(0, len(keys), _SITES_PER_READ))
        required_sites = ((fit_input.read_sites(row_slice), fit_input.build) for row_slice in row_slices)
        cohort = impute_reference_calls(tuning_cohort.cohort, required_sites, tuning_cohort.samples)
        tuning_cohort = replace(
            tuning_cohort, cohort=cohort, samples=cohort.get_sample_rows(tuning_cohort.samples)
        )
        self.tuning_cohort = tuning_cohort
        self.null_model = tuning_cohort.fit_null_model()
        self._allocator = allocator
        self._variants = tuning_cohort.cohort.read_variants()
        self._match_result = match_result = match_variants(
            keys,
            build_scoring_index(self._variants, tuning_cohort.samples, all_variants=False),
            fit_input.build,
        )
        require(
            match_result.is_used.mean() >= _MIN_OVERLAP,
            f"{tuning_cohort.cohort.label} has only {match_result.is_used.mean():.0%} of the fit's variants "
            f"({count_exclusion_reasons(match_result.exclusion_reasons)}). Check the genome builds, or limit "
            "the panel to the cohort's variants with `ld --extract`.",
        )
        del keys
        # (variants, 4): what a unit effect adds for 0, 1 and 2 copies, and for a missing call.
        self._coding = allocator.zeros((len(frequency), 4), np.float64)
        for row_slice in iter_row_slices(self._coding):
            allele_counts = np.where(match_result.is_swapped[row_slice, None], [2.0, 1, 0], [0.0, 1, 2])
            self._coding[row_slice] = (
                np.column_stack([allele_counts, 2 * frequency[row_slice]])
                * fit_input.weight_scale[row_slice, None]
            )

    def score_effects(self, effects: np.ndarray) -> np.ndarray:
        """Return the scores (models, samples) for `effects` (variants, models) on the method's scale."""
        row_indices = np.flatnonzero(self._match_result.is_used)
        row_indices = row_indices[np.argsort(self._match_result.target_indices[row_indices], kind="stable")]
        if len(row_indices) < len(effects) or (np.diff(row_indices) != 1).any():
            effects = self._allocator.take_submatrix(effects, row_indices)
        return self._sum_terms(
            [self._build_terms(row_indices, effects, np.arange(effects.shape[1]))], effects.shape[1]
        )

    def score_terms(
        self, row_indices: np.ndarray, effects: np.ndarray, model_indices: np.ndarray, model_count: int
    ) -> np.ndarray:
        """Return the scores (`model_count`, samples) of sparse models.

        Term i gives the variant at `row_indices[i]` the effect `effects[i]` in model `model_indices[i]`.
        """
        term_order = np.flatnonzero(self._match_result.is_used[row_indices])
        term_order = term_order[
            np.lexsort(
                [self._match_result.target_indices[row_indices[term_order]], model_indices[term_order]]
            )
        ]
        terms_by_model = (
            np.split(term_order, np.flatnonzero(np.diff(model_indices[term_order])) + 1)
            if len(term_order)
            else []
        )
        return self._sum_terms(
            [
                self._build_terms(
                    row_indices[term_indices], effects[term_indices, None], model_indices[term_indices[:1]]
                )
                for term_indices in terms_by_model
            ],
            model_count,
        )

    def estimate_overlap_fraction(self, marginal_effects: np.ndarray) -> float | None:
        """Estimate the fraction of the R² of `marginal_effects` that sample overlap accounts for.

        `StructureTest` derives it from the scores on the two halves of the genome. Returns None if it detects
        no overlap, or if one half has no matched variant.
        """
        loci = self._variants.index.keys.locus
        is_second_half = flag_second_half(self._variants)
        if is_second_half.all() or not is_second_half.any():
            return None
        # Marginal effects follow LD, so a locus that spans the boundary would correlate the halves.
        is_first_half = loci < loci[is_second_half].min() - HALF_GAP_BASES
        half_masks = np.column_stack([is_first_half, is_second_half])[self._match_result.target_indices]
        if not half_masks[self._match_result.is_used].any(axis=0).all():
            return None
        half_scores = self.score_effects(marginal_effects[:, None] * half_masks).astype(np.float64)
        structure_test = create_structure_test(self.tuning_cohort.cohort, self._variants, self.tuning_cohort)
        return structure_test.estimate_overlap_fraction(half_scores, 1)

    def _build_terms(
        self, row_indices: np.ndarray, effects: np.ndarray, model_indices: np.ndarray
    ) -> ScoreTerms:
        """Return the terms of the fit's variants at `row_indices`, with `effects` (rows, models)."""
        return ScoreTerms(
            self._match_result.target_indices[row_indices],
            self._allocator.take_submatrix(self._coding, row_indices),
            effects,
            model_indices,
        )

    def _sum_terms(self, term_groups: list[ScoreTerms], model_count: int) -> np.ndarray:
        """Return the scores (`model_count`, samples) of `term_groups` in the tuning cohort."""
        summation = ScoreSummation(self.tuning_cohort.cohort, self._variants)
        for terms in term_groups:
            summation.add_terms(terms)
        return summation.collect_scores(self.tuning_cohort.samples, model_count)
