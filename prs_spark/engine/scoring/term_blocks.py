"""Packing of terms into exchange blocks, by model batch and variant bin, with manifests for the planner."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, starmap

import numpy as np

from prs_spark.engine.scoring.target import ScoringTarget, ShardBatches
from prs_spark.kernels.simd import LANES
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.scoring.accumulators import SparseTerms
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.spill import release_pages
from prs_spark.store.exchange import ExchangeBlock
from prs_spark.variants.bitmap import VariantBitmap

VARIANTS_PER_BIN = 2048
_MIN_DENSE_TERMS = 2048  # smaller models stay in float64, which costs them nothing
_MAX_DENSE_SPACING = 128  # mean distance between terms, in variants, above which a model is stored as sparse
_MAX_MAPPED_BINS = 16
_IMPUTED_WEIGHTS_PER_CHUNK = 1 << 22

TermBlockPayload = list[tuple[int, ScoreTerms | SparseTerms]]  # (inheritance mode, terms) pairs of one block


@dataclass(frozen=True)
class ModelBatchBlockIndex:
    """An index of the exchange blocks that one producer wrote for one model batch."""

    weight_count: int
    window_bitmap: VariantBitmap
    bin_indices: np.ndarray
    bytes_per_bin: np.ndarray  # of each bin's terms, unpacked


@dataclass(frozen=True)
class ImputedContribution:
    """The sums, by model, of the terms at variants that are absent from shards with `sample_batches`."""

    sample_batches: ShardBatches
    inheritance: int
    model_indices: np.ndarray
    imputed_values: np.ndarray
    missing_variance: np.ndarray


@dataclass
class BlockManifest:
    """What one producer wrote, as the planner needs it."""

    producer_id: int
    model_count: int = 0  # the highest model index plus 1
    inheritance_modes: set[int] = field(default_factory=set)
    index_by_model_batch: dict[int, ModelBatchBlockIndex] = field(default_factory=dict)
    imputed_contributions: list[ImputedContribution] = field(default_factory=list)


@dataclass(frozen=True)
class TermPacker:
    """Serialises terms as one exchange block per model batch (partition key) and variant bin (block key)."""

    model_batch_size: int
    first_partition_key: int

    def __call__(
        self, target: ScoringTarget, terms: Sequence[ScoreTerms], manifest: BlockManifest
    ) -> Iterator[ExchangeBlock]:
        """Yield the exchange blocks of `terms`, and record them in `manifest` as the iterator is consumed."""
        terms_by_model_batch = defaultdict(list)
        for matrix_terms in terms:
            manifest.model_count = max(manifest.model_count, int(matrix_terms.model_indices.max()) + 1)
            if not len(matrix_terms.variant_ids):
                continue
            inheritance = target.get_inheritance_modes(matrix_terms)
            manifest.inheritance_modes.update(np.flatnonzero(np.bincount(inheritance)).tolist())
            manifest.imputed_contributions += _iter_imputed_contributions(target, matrix_terms, inheritance)
            cohort_terms = replace(matrix_terms, variant_ids=target.get_variant_ids(matrix_terms.variant_ids))
            for model_batch in np.unique(matrix_terms.model_indices // self.model_batch_size).tolist():
                terms_by_model_batch[model_batch].append(
                    _ModelBatchTerms(
                        cohort_terms,
                        inheritance,
                        matrix_terms.model_indices // self.model_batch_size == model_batch,
                    )
                )
        for model_batch, batch_terms in sorted(terms_by_model_batch.items()):
            yield from self._pack_model_batch(model_batch, batch_terms, manifest)

    def _pack_model_batch(
        self, model_batch: int, batch_terms: list["_ModelBatchTerms"], manifest: BlockManifest
    ) -> Iterator[ExchangeBlock]:
        """Yield one exchange block per variant bin of `batch_terms`, and then index them in `manifest`."""
        dense_terms = [matrix_terms for matrix_terms in batch_terms if matrix_terms.is_dense]
        sparse_parts_by_mode = defaultdict(list)
        for matrix_terms in batch_terms:
            if not matrix_terms.is_dense:
                for mode, terms in matrix_terms[:]:
                    sparse_parts_by_mode[mode].append(SparseTerms.from_dense(terms))
        sparse_terms_by_mode = {
            mode: SparseTerms.concat(sparse_parts) for mode, sparse_parts in sparse_parts_by_mode.items()
        }
        variant_id_arrays = [
            *(matrix_terms.terms.variant_ids for matrix_terms in dense_terms),
            *(terms.variant_ids for terms in sparse_terms_by_mode.values()),
        ]
        window_indices = np.unique(
            np.concatenate(
                [_deduplicate_sorted(variant_ids // VARIANTS_PER_WINDOW) for variant_ids in variant_id_arrays]
            )
        )
        bin_indices = _deduplicate_sorted(window_indices // (VARIANTS_PER_BIN // VARIANTS_PER_WINDOW))
        boundaries = np.append(bin_indices, bin_indices[-1:] + 1) * VARIANTS_PER_BIN
        payload_iterators = [matrix_terms.split_by_bin(boundaries) for matrix_terms in dense_terms]
        payload_iterators += [
            _split_sparse_terms_by_bin(mode, terms, boundaries)
            for mode, terms in sparse_terms_by_mode.items()
        ]
        bytes_per_bin = np.zeros(len(bin_indices), np.int32)
        for bin_offset, payloads in enumerate(zip(*payload_iterators, strict=True)):
            payload: TermBlockPayload = list(chain(*payloads))
            bytes_per_bin[bin_offset] = sum(terms.nbytes for _, terms in payload)
            yield ExchangeBlock.from_object(
                self.first_partition_key + model_batch,
                int(bin_indices[bin_offset]),
                manifest.producer_id,
                payload,
            )
        weight_count = sum(
            len(matrix_terms.terms.variant_ids) * int(matrix_terms.model_mask.sum())
            for matrix_terms in batch_terms
        )
        manifest.index_by_model_batch[model_batch] = ModelBatchBlockIndex(
            weight_count, VariantBitmap.from_variant_ids(window_indices), bin_indices, bytes_per_bin
        )


def _iter_bin_slices(variant_ids: np.ndarray, boundaries: np.ndarray) -> Iterator[slice]:
    """Return the slices of the sorted `variant_ids` that lie between consecutive `boundaries`."""
    return starmap(
        slice, pairwise(np.searchsorted(variant_ids, boundaries.astype(variant_ids.dtype)).tolist())
    )


def _split_sparse_terms_by_bin(
    inheritance: int, sparse_terms: SparseTerms, boundaries: np.ndarray
) -> Iterator[TermBlockPayload]:
    return (
        [(inheritance, sparse_terms[row_slice])]
        for row_slice in _iter_bin_slices(sparse_terms.variant_ids, boundaries)
    )


def _deduplicate_sorted(sorted_values: np.ndarray) -> np.ndarray:
    return sorted_values[np.diff(sorted_values, prepend=-1) != 0]


@dataclass(frozen=True)
class _ModelBatchTerms:
    """The models of `terms` in one model batch. The weights, which may be on disk, are not copied."""

    terms: ScoreTerms
    inheritance: np.ndarray
    model_mask: np.ndarray

    @property
    def is_dense(self) -> bool:
        """Whether the terms are numerous and close enough to be stored as dense arrays."""
        variant_ids = self.terms.variant_ids
        is_closely_spaced = len(variant_ids) * _MAX_DENSE_SPACING >= variant_ids[-1] - variant_ids[0]
        return len(variant_ids) >= _MIN_DENSE_TERMS and (
            is_closely_spaced or len(self.model_mask) >= LANES // 2
        )

    def split_by_bin(self, boundaries: np.ndarray) -> Iterator[TermBlockPayload]:
        """Yield the terms of each bin between `boundaries`, and periodically unmap the pages read."""
        for bin_count, row_slice in enumerate(_iter_bin_slices(self.terms.variant_ids, boundaries), 1):
            yield list(self[row_slice])
            if bin_count % _MAX_MAPPED_BINS == 0:
                release_pages(self.terms.coding)
                release_pages(self.terms.weights)

    def __getitem__(self, term_slice: slice) -> list[tuple[int, ScoreTerms]]:
        """Return the terms in `term_slice`, grouped by inheritance mode."""
        terms = self.terms[term_slice].select_models(self.model_mask)
        inheritance = self.inheritance[term_slice]
        if not inheritance.any():
            return [(0, terms)] if len(inheritance) else []
        return [(mode, terms[inheritance == mode]) for mode in np.unique(inheritance).tolist()]


def _iter_imputed_contributions(
    target: ScoringTarget, terms: ScoreTerms, inheritance: np.ndarray
) -> Iterator[ImputedContribution]:
    """Yield the sums of `terms` at the variants that each kind of shard lacks, by inheritance mode."""
    for batches in target.shard_batches:
        absent_indices = np.flatnonzero(target.is_absent_from_shard(batches, terms.variant_ids))
        for mode in np.unique(inheritance[absent_indices]).tolist():
            term_indices = absent_indices[inheritance[absent_indices] == mode]
            imputed_values, missing_variance = np.zeros((2, len(terms.model_indices)))
            chunk_count = 1 + len(term_indices) * len(terms.model_indices) // _IMPUTED_WEIGHTS_PER_CHUNK
            for chunk_indices in np.array_split(term_indices, chunk_count):
                chunk_terms = terms[chunk_indices]
                imputed_values += chunk_terms.coding[:, 3] @ chunk_terms.weights
                if chunk_terms.variance is not None:
                    missing_variance += chunk_terms.variance @ chunk_terms.weights**2
                release_pages(terms.weights)
            yield ImputedContribution(batches, mode, terms.model_indices, imputed_values, missing_variance)
