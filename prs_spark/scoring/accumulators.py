"""Summing score terms over genotypes: the choice of kernel for each model, and one task's running sums."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prs_spark.kernels import missing_calls
from prs_spark.kernels.genotype_matrix import GenotypeMatrix, MissingCalls
from prs_spark.kernels.score_accumulation import ModelBatchSums, accumulate_term_values, flush_sums
from prs_spark.kernels.simd import LANES, allocate_aligned_zeros
from prs_spark.scoring.terms import ScoreTerms, concat_ranges

_TERMS_PER_FLUSH = 16_384  # float32 partial sums are added to the float64 scores after this many terms
_VARIANTS_PER_KERNEL_CALL = 512  # for the float32 kernels


@dataclass(frozen=True)
class SparseTerms:
    """Terms that are summed one model at a time, with one row per nonzero weight, sorted by variant."""

    variant_ids: np.ndarray
    model_indices: np.ndarray
    genotype_values: np.ndarray  # (rows, 4): the contribution at 0, 1 and 2 copies, and at a missing call
    variances: np.ndarray  # of each term's contribution; 0 if coverage is not computed

    @staticmethod
    def from_dense(terms: ScoreTerms) -> "SparseTerms":
        """Convert `terms` to one row per nonzero weight, and multiply each genotype coding by its weight."""
        term_indices, model_columns = np.nonzero(terms.weights)
        weights = terms.weights[term_indices, model_columns]
        coding_variance = 0 if terms.variance is None else terms.variance[term_indices]
        return SparseTerms(
            terms.variant_ids[term_indices].astype(np.int32),
            terms.model_indices.astype(np.int32)[model_columns],
            (terms.coding[term_indices] * weights[:, None]).astype(np.float64, copy=False),
            (coding_variance * weights**2).astype(np.float32),
        )

    @staticmethod
    def concat(parts: Sequence["SparseTerms"]) -> "SparseTerms":
        """Merge `parts`, which may be an empty sequence, into one set of terms sorted by variant."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(terms).values() for terms in (_EMPTY_SPARSE_TERMS, *parts)), strict=True)
        merged = SparseTerms(*map(np.concatenate, columns))
        return merged[np.argsort(merged.variant_ids, kind="stable")]

    def __getitem__(self, term_indices: np.ndarray | slice) -> "SparseTerms":
        return SparseTerms(*(column[term_indices] for column in vars(self).values()))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in vars(self).values())


_EMPTY_SPARSE_TERMS = SparseTerms(
    np.empty(0, np.int32), np.empty(0, np.int32), np.empty((0, 4)), np.empty(0, np.float32)
)


@dataclass(frozen=True)
class KernelPlan:
    """Score terms, split between the sparse kernel (one model at a time) and the SIMD kernel (16 models).

    Its model indices are positions in the `model_indices` that were passed to `from_terms`.
    """

    variant_ids: np.ndarray  # the sorted variants that have any term
    sparse_terms: SparseTerms
    dense_groups: list[list[ScoreTerms]]  # the models of one group are summed together

    @staticmethod
    def from_terms(term_sets: Sequence[ScoreTerms | SparseTerms], model_indices: np.ndarray) -> "KernelPlan":
        """Select the terms of the sorted `model_indices` from `term_sets`, and assign each to a kernel.

        The SIMD kernel takes only additive terms that have a finite imputed value for a missing call.
        """
        sparse_sets = [SparseTerms.concat([terms for terms in term_sets if isinstance(terms, SparseTerms)])]
        sparse_sets[0] = sparse_sets[0][np.isin(sparse_sets[0].model_indices, model_indices)]
        dense_sets = []
        for terms in _select_and_merge_terms(
            [terms for terms in term_sets if isinstance(terms, ScoreTerms)], model_indices
        ):
            supports_simd = terms.is_additive & np.isfinite(terms.coding[:, 3])
            if not supports_simd.all():
                sparse_sets.append(SparseTerms.from_dense(terms[~supports_simd]))
            dense_sets.append(terms if supports_simd.all() else terms[supports_simd])
        id_arrays = [terms.variant_ids for terms in sparse_sets] + [terms.variant_ids for terms in dense_sets]
        variant_ids = np.sort(np.concatenate(id_arrays).astype(np.int32))
        variant_ids = variant_ids[np.diff(variant_ids, prepend=-1) != 0]  # far faster than `np.unique`
        dense_groups, ungrouped_sets = _group_dense_terms(dense_sets, len(variant_ids))
        sparse_sets += map(SparseTerms.from_dense, ungrouped_sets)
        sparse_terms = SparseTerms.concat([terms for terms in sparse_sets if len(terms.variant_ids)])
        model_positions = np.searchsorted(model_indices, sparse_terms.model_indices).astype(np.int32)
        return KernelPlan(
            variant_ids,
            replace(sparse_terms, model_indices=model_positions),
            [[_to_simd_layout(terms, model_indices) for terms in group] for group in dense_groups],
        )

    @property
    def variants_per_batch(self) -> int:
        """The number of variants to decode at once.

        It is larger if there are many sparse models, so that each has several terms per kernel call.
        """
        sparse_model_count = np.count_nonzero(np.bincount(self.sparse_terms.model_indices))
        return 4096 if sparse_model_count > 32 else 2 * _VARIANTS_PER_KERNEL_CALL


def _select_and_merge_terms(term_sets: Sequence[ScoreTerms], model_indices: np.ndarray) -> list[ScoreTerms]:
    """Concatenate the `term_sets` that have the same models, and retain only `model_indices`."""
    term_sets_by_models = defaultdict(list)
    for terms in term_sets:
        term_sets_by_models[tuple(terms.model_indices.tolist())].append(terms)
    merged_sets = []
    for set_models, matching_sets in term_sets_by_models.items():
        model_mask = np.isin(set_models, model_indices)
        if model_mask.any():
            merged_sets.append(ScoreTerms.concat(matching_sets).select_models(model_mask))
    return merged_sets


def _group_dense_terms(
    term_sets: list[ScoreTerms], total_variant_count: int
) -> tuple[list[list[ScoreTerms]], list[ScoreTerms]]:
    """Return the groups of `term_sets` that are worth summing with SIMD, and the remaining term sets.

    Sets with identical variants form a group if their models fill at least half of the SIMD lanes. Other sets
    that cover at least an eighth of `total_variant_count` form one more group, if they have several models.
    """
    term_sets_by_variants = defaultdict(list)
    for terms in term_sets:
        term_sets_by_variants[terms.variant_ids.tobytes()].append(terms)
    groups = []
    pooled_sets = []
    ungrouped_sets = []
    for matching_sets in term_sets_by_variants.values():
        if sum(len(terms.model_indices) for terms in matching_sets) >= LANES // 2:
            groups.append(matching_sets)
        elif len(matching_sets[0].variant_ids) >= total_variant_count // 8:
            pooled_sets += matching_sets
        else:
            ungrouped_sets += matching_sets
    if sum(len(terms.model_indices) for terms in pooled_sets) > 1:
        return [*groups, pooled_sets], ungrouped_sets
    return groups, ungrouped_sets + pooled_sets


def _to_simd_layout(terms: ScoreTerms, model_indices: np.ndarray) -> ScoreTerms:
    """Convert `terms` to contiguous float32, and index models by position in the sorted `model_indices`."""
    weights = np.ascontiguousarray(terms.weights, np.float32)
    model_positions = np.searchsorted(model_indices, terms.model_indices)
    return replace(
        terms, coding=terms.coding.astype(np.float32), weights=weights, model_indices=model_positions
    )


def find_term_hits(term_variant_ids: np.ndarray, variant_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find every pair of a variant in `variant_ids` and a term at that variant.

    `term_variant_ids` is sorted and may have duplicates. Return two arrays with one element per pair: the
    index into `variant_ids`, and the index into `term_variant_ids`.
    """
    variant_ids = variant_ids.astype(term_variant_ids.dtype, copy=False)
    starts = np.searchsorted(term_variant_ids, variant_ids)
    stops = np.searchsorted(term_variant_ids, variant_ids, "right")
    return np.repeat(np.arange(len(variant_ids)), stops - starts), concat_ranges(starts, stops)


class _DenseGroupAccumulator:
    """Sums the models of one dense group in float32, and periodically adds the sums to the float64 scores."""

    def __init__(self, term_sets: list[ScoreTerms], scores: np.ndarray) -> None:
        self.term_sets = term_sets
        self.scores = scores  # (models, samples)
        self.model_indices = np.concatenate([terms.model_indices for terms in term_sets])
        sample_count = scores.shape[1]
        self.partial_sums = ModelBatchSums(len(self.model_indices), sample_count)
        self.missing_variance = allocate_aligned_zeros((sample_count, self.partial_sums.padded_model_count))
        self.pending_term_count = 0

    def add_genotypes(
        self, variant_ids: np.ndarray, genotypes: GenotypeMatrix, missing: MissingCalls
    ) -> None:
        """Add the group's terms at `variant_ids`, which label the rows of `genotypes` and of `missing`."""
        hits_by_set = [find_term_hits(terms.variant_ids, variant_ids) for terms in self.term_sets]
        used_rows = np.flatnonzero(np.bincount(np.concatenate([rows for rows, _ in hits_by_set])))
        if not len(used_rows):
            return
        padded_model_count = self.partial_sums.padded_model_count
        # For each used variant, every model's contribution at each genotype code, and its variance.
        term_values = np.zeros((len(used_rows) + 1, 4, padded_model_count), np.float32)
        term_variances = np.zeros((len(used_rows), padded_model_count), np.float32)
        first_column = 0
        for terms, (genotype_rows, term_indices) in zip(self.term_sets, hits_by_set, strict=True):
            value_rows = used_rows.searchsorted(genotype_rows)
            accumulate_term_values(
                value_rows,
                term_indices,
                terms.coding,
                terms.weights,
                first_column,
                term_values,
                self.partial_sums.intercepts,
            )
            if terms.variance is not None:
                missing_calls.accumulate_term_variances(
                    value_rows, term_indices, terms.variance, terms.weights, first_column, term_variances
                )
            first_column += len(terms.model_indices)
        if term_variances.any():
            missing_calls.add_missing_variance_by_sample(
                missing.ranges[used_rows], missing.sample_indices, term_variances, self.missing_variance
            )
        used_genotypes = genotypes if len(used_rows) == len(genotypes) else genotypes.select_rows(used_rows)
        used_genotypes.add_model_batch(term_values, self.partial_sums)
        self.pending_term_count += len(used_rows)
        if self.pending_term_count >= _TERMS_PER_FLUSH:
            self.flush()

    def flush(self) -> None:
        """Move the float32 partial sums into the float64 scores."""
        if self.pending_term_count:
            self.partial_sums.flush(self.model_indices, self.scores)
        self.pending_term_count = 0


def allocate_score_arrays(model_count: int, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return zeroed float64 scores and float32 missing variance, both as (models, samples).

    The sample count is padded to a multiple of 4, as the kernels require.
    """
    shape = (model_count, -(-sample_count // 4) * 4)
    return np.zeros(shape), np.zeros(shape, np.float32)


class ScoreAccumulator:
    """Accumulates one shard's scores, and the variance of the terms at which each sample's call is missing.

    Both arrays come from `allocate_score_arrays`. They are complete only after `finalise_scores`.
    """

    def __init__(self, plan: KernelPlan, scores: np.ndarray, missing_variance: np.ndarray) -> None:
        self.plan = plan
        self.scores = scores
        self.missing_variance = missing_variance
        self.group_accumulators = [_DenseGroupAccumulator(group, scores) for group in plan.dense_groups]

    def add_genotypes(self, variant_ids: np.ndarray, genotypes: GenotypeMatrix) -> MissingCalls:
        """Add the terms at `variant_ids`, the rows of `genotypes`, and return their missing calls."""
        sparse_terms = self.plan.sparse_terms
        missing = genotypes.find_missing_calls()
        missing_ranges, missing_samples = missing
        genotype_rows, term_indices = find_term_hits(sparse_terms.variant_ids, variant_ids)
        if len(genotype_rows):
            model_order = np.argsort(sparse_terms.model_indices[term_indices], kind="stable")
            genotype_rows = genotype_rows[model_order]
            term_indices = term_indices[model_order]
            model_indices = sparse_terms.model_indices[term_indices]
            missing_calls.add_missing_variance_by_model(
                missing_ranges[genotype_rows],
                missing_samples,
                model_indices,
                sparse_terms.variances[term_indices],
                self.missing_variance,
            )
            genotypes.add_terms(
                genotype_rows, model_indices, sparse_terms.genotype_values[term_indices], self.scores
            )
        if not self.group_accumulators:
            return missing
        for start in range(0, len(variant_ids), _VARIANTS_PER_KERNEL_CALL):
            row_slice = slice(start, start + _VARIANTS_PER_KERNEL_CALL)
            for accumulator in self.group_accumulators:
                accumulator.add_genotypes(
                    variant_ids[row_slice],
                    genotypes.select_rows(row_slice),
                    MissingCalls(missing_ranges[row_slice], missing_samples),
                )
        return missing

    def finalise_scores(self) -> None:
        """Add each dense group's remaining partial sums, missing variance and intercepts to the outputs."""
        for accumulator in self.group_accumulators:
            accumulator.flush()
            flush_sums(accumulator.missing_variance, accumulator.model_indices, self.missing_variance)
            intercepts = accumulator.partial_sums.intercepts  # padded beyond the last model
            for model_index, intercept in zip(accumulator.model_indices, intercepts, strict=False):
                self.scores[model_index] += intercept
