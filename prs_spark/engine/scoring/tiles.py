"""The task functions of scoring: summing each tile, and reducing the partial sums of a shard's tiles.

A tile is a range of variants of one shard, for one or more model batches.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter

import numpy as np
import pyarrow as pa

from prs_spark.datasets.shard_scan import GenotypeRowDecoder
from prs_spark.datasets.variants import AUTOSOMAL
from prs_spark.engine.scoring.target import ShardBatches
from prs_spark.engine.scoring.term_blocks import VARIANTS_PER_BIN
from prs_spark.errors import require
from prs_spark.runtime.record_batches import RecordBatches, matrix_to_binary
from prs_spark.scoring.accumulators import KernelPlan, ScoreAccumulator, allocate_score_arrays
from prs_spark.scoring.imputation import AlleleRegressions, AncestryCorrection
from prs_spark.store.exchange import BlockReader
from prs_spark.store.row_buffer import RowSpillBuffer
from prs_spark.store.snapshot import create_count_mismatch_error
from prs_spark.store.table_io import TaskInput
from prs_spark.variants.bitmap import VariantBitmap

# One row per model: `place` is its index in the model batch. `lost` is the missing variance, or null if 0.
PARTIAL_SUMS_SCHEMA = pa.schema(
    {"group": pa.int32(), "place": pa.int32(), "sums": pa.binary(), "lost": pa.binary()}
)
_BYTES_PER_RANGE_SWITCH = 4 << 20  # genotype bytes that justify loading another term range


@dataclass(frozen=True)
class ShardScores:
    """The scores of one model batch for the selected samples of one shard."""

    sample_indices: np.ndarray  # rows of the caller's samples frame
    model_indices: np.ndarray
    values: np.ndarray  # (models, samples); NaN where a missing call had no frequency for imputation
    missing_variance: np.ndarray  # (models, samples): the variance of the terms at missing calls


@dataclass(frozen=True)
class TermRange:
    """Consecutive variant bins whose terms a task holds in memory at once."""

    partition_keys: tuple[int, ...]
    bin_range: range
    block_count: int


@dataclass(frozen=True)
class TileSpec:
    shard_index: int  # into `TileScorer.shards`
    model_batch_slice: slice  # of `TileScorer.model_batches`
    term_ranges: list[TermRange]
    expected_genotype_rows: int  # the number of stored variants that the scan must return
    variant_range: range


@dataclass(frozen=True)
class ScoredShard:
    """A shard, and the samples to score in it."""

    sample_count: int
    sample_batches: ShardBatches
    sample_indices: np.ndarray  # rows of the samples frame
    sample_offsets: np.ndarray  # of the same samples in the shard
    sex: np.ndarray  # each sample's row of `TileScorer.ploidy_factors`


@dataclass(frozen=True)
class AncestryImputation:
    """What tasks need to impute missing calls from each sample's PCs."""

    partition_key: int  # of the exchange blocks of `AlleleRegressions`
    bin_indices: np.ndarray  # sorted, with one such block each
    # The variants that have a regression, but no stored genotypes in shards of these batches.
    absent_variants: dict[ShardBatches, VariantBitmap]
    design: np.ndarray  # (samples, 1 + PCs), in the row order of the samples frame
    is_paired: bool

    def fetch_regressions(self, fetch_blocks: BlockReader, term_range: TermRange) -> AlleleRegressions | None:
        """Return the allele regressions of the variants in `term_range`, or None if it has none."""
        start, stop = self.bin_indices.searchsorted(
            [term_range.bin_range.start, term_range.bin_range.stop]
        ).tolist()
        if start == stop:
            return None
        blocks = fetch_blocks(
            {"partition_key": [self.partition_key], "block_key": term_range.bin_range}, stop - start
        )
        return AlleleRegressions.concat(
            [block.deserialise() for block in sorted(blocks, key=attrgetter("block_key"))]
        )

    def create_correction(
        self, regressions: AlleleRegressions, shard: ScoredShard, accumulator: ScoreAccumulator
    ) -> AncestryCorrection:
        """Create the correction that adds PC-based imputation of missing calls to `accumulator`'s scores."""
        design = np.zeros((shard.sample_count, self.design.shape[1]))
        design[shard.sample_offsets] = self.design[shard.sample_indices]
        return AncestryCorrection(accumulator.plan, regressions, design, self.is_paired, accumulator.scores)

    def split_absent_variants(
        self, shard: ScoredShard, tile_spec: TileSpec
    ) -> Iterator[tuple[TermRange, np.ndarray]]:
        """Yield each term range of `tile_spec` in which `shard` lacks variants, with those variants' IDs."""
        for term_range in tile_spec.term_ranges:
            variant_ids = np.arange(
                max(term_range.bin_range.start * VARIANTS_PER_BIN, tile_spec.variant_range.start),
                min(term_range.bin_range.stop * VARIANTS_PER_BIN, tile_spec.variant_range.stop),
            )
            if (is_absent := self.absent_variants[shard.sample_batches].contains(variant_ids)).any():
                yield term_range, variant_ids[is_absent]


@dataclass(frozen=True)
class _LoadedTermRange:
    plans_by_inheritance: dict[int, KernelPlan]
    regressions: AlleleRegressions | None


# A group index, and the group's sums and missing variance, each as (models, samples).
PartialSums = tuple[int, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class TileScorer:
    """Computes and reduces partial sums by group. A group is one model batch in one shard."""

    reader: GenotypeRowDecoder
    shards: list[ScoredShard]
    model_batches: list[np.ndarray]  # the indices of the requested models in each
    ploidy_factors: np.ndarray  # (sexes, inheritance modes): the multiplier of a sum of terms
    imputed_contributions: dict[ShardBatches, np.ndarray]  # (2, inheritance, models): values and variance
    invalidated_producer_ids: frozenset[int]  # whose exchange blocks are ignored
    imputation: AncestryImputation | None = None

    def sum_tiles(self, task_item: tuple[TaskInput, BlockReader]) -> Iterator[PartialSums]:
        """Sum each tile of a task, and yield its partial sums for each model batch.

        Raise if a tile's scan returns a different number of genotype rows than planned.
        """
        task_input, fetch_blocks = task_item
        model_batch_slice = task_input.parameters[0].model_batch_slice
        model_indices = np.concatenate(self.model_batches[model_batch_slice])
        load_term_range = lru_cache(1)(partial(self._load_term_range, fetch_blocks, model_indices))
        for tile_index, batches in task_input.streamed_inputs:
            tile_spec = task_input.parameters[tile_index]
            shard = self.shards[tile_spec.shard_index]
            totals, missing_variance = allocate_score_arrays(len(model_indices), shard.sample_count)
            row_count = 0
            for term_range, keyed_batches in groupby(
                _split_by_term_range(batches, tile_spec.term_ranges), itemgetter(0)
            ):
                row_count += self._sum_term_range(
                    load_term_range(term_range),
                    map(itemgetter(1), keyed_batches),
                    shard,
                    totals,
                    missing_variance,
                )
            if self.imputation:
                for term_range, absent_variants in self.imputation.split_absent_variants(shard, tile_spec):
                    self._sum_term_range(
                        load_term_range(term_range),
                        iter(()),
                        shard,
                        totals,
                        missing_variance,
                        absent_variants,
                    )
            if row_count != tile_spec.expected_genotype_rows:
                raise create_count_mismatch_error(
                    self.reader.projection.dataset_label,
                    "genotypes",
                    row_count,
                    tile_spec.expected_genotype_rows,
                    "cells",
                )
            model_boundaries = np.cumsum([0, *map(len, self.model_batches[model_batch_slice])])
            for model_batch_index, (start, stop) in enumerate(
                pairwise(model_boundaries), model_batch_slice.start
            ):
                group = tile_spec.shard_index * len(self.model_batches) + model_batch_index
                yield (
                    group,
                    totals[start:stop].take(shard.sample_offsets, 1),
                    missing_variance[start:stop].take(shard.sample_offsets, 1),
                )

    def _load_term_range(
        self, fetch_blocks: BlockReader, model_indices: np.ndarray, term_range: TermRange
    ) -> _LoadedTermRange:
        """Fetch the terms of `term_range`, and build a kernel plan for each inheritance mode."""
        terms_by_mode = defaultdict(list)
        blocks = fetch_blocks(
            {"partition_key": term_range.partition_keys, "block_key": term_range.bin_range},
            term_range.block_count,
        )
        for block in sorted(blocks, key=attrgetter("partition_key", "producer_id", "block_key")):
            if block.producer_id not in self.invalidated_producer_ids:
                for mode, terms in block.deserialise():
                    terms_by_mode[mode].append(terms)
        plans = {
            mode: KernelPlan.from_terms(terms_by_mode.pop(mode), model_indices)
            for mode in list(terms_by_mode)
        }
        return _LoadedTermRange(
            plans, self.imputation.fetch_regressions(fetch_blocks, term_range) if self.imputation else None
        )

    def _sum_term_range(
        self,
        loaded_range: _LoadedTermRange,
        batches: RecordBatches,
        shard: ScoredShard,
        totals: np.ndarray,
        missing_variance: np.ndarray,
        absent_variants: np.ndarray | None = None,
    ) -> int:
        """Sum the terms of `loaded_range` over the genotype `batches`, and return the variant count.

        `totals` and `missing_variance` are (models, shard samples), and are updated in place. The terms at
        `absent_variants` add only their PC-based imputation.
        """
        plans = loaded_range.plans_by_inheritance
        accumulators = {
            mode: ScoreAccumulator(
                plan,
                *(
                    (totals, missing_variance)
                    if mode == AUTOSOMAL
                    else allocate_score_arrays(len(totals), shard.sample_count)
                ),
            )
            for mode, plan in plans.items()
        }
        corrections = {
            mode: self.imputation.create_correction(loaded_range.regressions, shard, accumulator)
            for mode, accumulator in accumulators.items()
            if self.imputation and loaded_range.regressions
        }
        variants_per_batch = max((plan.variants_per_batch for plan in plans.values()), default=1024)
        row_count = 0
        for shard_genotypes in self.reader.decode_batches(batches, variants_per_batch):
            row_count += len(shard_genotypes.variant_indices)
            for mode, accumulator in accumulators.items():
                if term_genotypes := shard_genotypes.select_variants(accumulator.plan.variant_ids):
                    missing_calls = accumulator.add_genotypes(
                        term_genotypes.variant_indices, term_genotypes.genotypes
                    )
                    if corrections:
                        corrections[mode].add_missing_calls(term_genotypes.variant_indices, missing_calls)
        for correction in corrections.values():
            if absent_variants is not None:
                correction.add_absent_variants(absent_variants)
            correction.flush_dense_sums()
        for mode, accumulator in accumulators.items():
            accumulator.finalise_scores()
            if mode == AUTOSOMAL:
                continue
            for model_offset in range(len(totals)):
                values, variance = self._scale_by_ploidy(
                    shard,
                    mode,
                    accumulator.scores[model_offset, shard.sample_offsets],
                    accumulator.missing_variance[model_offset, shard.sample_offsets],
                )
                totals[model_offset, shard.sample_offsets] += values
                missing_variance[model_offset, shard.sample_offsets] += variance
        return row_count

    def _scale_by_ploidy(
        self, shard: ScoredShard, mode: int, values: np.ndarray, variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` times each sample's ploidy factor for the inheritance `mode`, and `variance`.

        Both are 0 where the factor is 0: for example, chromosome Y does not count as missing in females.
        """
        factors = self.ploidy_factors[shard.sex, mode]
        return np.where(factors != 0, values * factors, 0), variance * (factors != 0)

    def finalise_scores(self, partial_sums: PartialSums) -> ShardScores:
        """Add the imputed terms of the variants that the shard lacks to the sums over its stored variants."""
        group, values, missing_variance = partial_sums
        shard_index, model_batch_index = divmod(group, len(self.model_batches))
        shard = self.shards[shard_index]
        model_indices = self.model_batches[model_batch_index]
        if shard.sample_batches in self.imputed_contributions:
            contributions = self.imputed_contributions[shard.sample_batches][:, :, model_indices, None]
            for mode in np.flatnonzero(contributions.any(axis=(0, 2, 3))).tolist():
                imputed_values, variance = self._scale_by_ploidy(shard, mode, *contributions[:, mode])
                values += imputed_values
                missing_variance += variance
        return ShardScores(shard.sample_indices, model_indices, values, missing_variance)

    def reduce_partial_sums(
        self, tile_counts: np.ndarray, keyed_batches: tuple[int, RecordBatches]
    ) -> PartialSums:
        """Add up the shuffled partial sums of one group. `tile_counts` has each group's tile count."""
        group, batches = keyed_batches
        shard_index, model_batch_index = divmod(group, len(self.model_batches))
        values = np.zeros(
            (len(self.model_batches[model_batch_index]), len(self.shards[shard_index].sample_indices))
        )
        missing_variance = np.zeros(values.shape, np.float32)
        row_count = 0
        for batch in batches:
            row_count += len(batch)
            for model_offset, sum_bytes, variance_bytes in zip(
                batch["place"].to_pylist(), batch["sums"], batch["lost"], strict=True
            ):
                values[model_offset] += np.frombuffer(sum_bytes.as_buffer(), np.float64)
                if variance_bytes.is_valid:
                    missing_variance[model_offset] += np.frombuffer(variance_bytes.as_buffer(), np.float32)
        require(
            row_count == tile_counts[group] * len(values),
            "Spark lost or repeated partial sums. Rerun the command.",
        )
        return group, values, missing_variance


def encode_partial_sums(partial_sums: PartialSums) -> pa.RecordBatch:
    """Encode `partial_sums` for the shuffle, as one row of `PARTIAL_SUMS_SCHEMA` per model."""
    group, sums, missing_variance = partial_sums
    variance_column = (
        matrix_to_binary(missing_variance)
        if missing_variance.any()
        else pa.nulls(len(missing_variance), pa.binary())
    )
    columns = [np.full(len(sums), group), np.arange(len(sums)), matrix_to_binary(sums), variance_column]
    return pa.record_batch(columns, names=PARTIAL_SUMS_SCHEMA.names)


def _split_by_term_range(
    batches: RecordBatches, term_ranges: list[TermRange]
) -> Iterable[tuple[TermRange, pa.RecordBatch]]:
    """Yield slices of the genotype `batches`, each with the term range that contains its variants.

    Files normally hold consecutive variants. Each switch of range reloads terms, so rows that would exceed
    the budget of switches are buffered, and yielded at the end in range order.
    """
    range_starts = np.array([term_range.bin_range.start * VARIANTS_PER_BIN for term_range in term_ranges])
    deferred_rows = RowSpillBuffer(["variant"])
    current_range = None
    switch_budget = 2.0 * len(term_ranges)
    for batch in batches:
        switch_budget += batch.nbytes / _BYTES_PER_RANGE_SWITCH
        range_indices = np.searchsorted(range_starts, batch["variant"].to_numpy(), "right") - 1
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(range_indices)) + 1), len(batch)]):
            term_range = term_ranges[range_indices[start]]
            if term_range is not current_range and switch_budget < 1:
                deferred_rows.append(batch[start:stop])
                continue
            switch_budget -= term_range is not current_range
            current_range = term_range
            yield term_range, batch[start:stop]
    for term_range in term_ranges:
        bin_range = term_range.bin_range
        variant_range = range(bin_range.start * VARIANTS_PER_BIN, bin_range.stop * VARIANTS_PER_BIN)
        deferred_batches = deferred_rows({"variant": variant_range})
        yield from ((term_range, batch) for batch in deferred_batches)
