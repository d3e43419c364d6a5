"""Summation of terms over a cohort's genotypes in one job, for every command that needs scores."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, pairwise

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.shard_scan import GenotypeRowDecoder, get_tile_slice, get_window_row_keys
from prs_spark.datasets.variants import MITOCHONDRIAL, X_LINKED, Y_LINKED, VariantArrays
from prs_spark.engine.scoring.target import ScoringTarget, ShardBatches
from prs_spark.engine.scoring.term_blocks import (
    VARIANTS_PER_BIN,
    BlockManifest,
    ModelBatchBlockIndex,
    TermPacker,
)
from prs_spark.engine.scoring.tiles import (
    PARTIAL_SUMS_SCHEMA,
    AncestryImputation,
    ScoredShard,
    TermRange,
    TileScorer,
    TileSpec,
    encode_partial_sums,
)
from prs_spark.errors import require
from prs_spark.formats.samples import FEMALE, MALE
from prs_spark.kernels.window_codec import VARIANTS_PER_WINDOW
from prs_spark.planning import rates
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.planning.genotypes import GenotypeDimensions
from prs_spark.planning.scoring import MODEL_BATCH_SIZE, ModelBatchSize, ScoringPass, plan_scoring
from prs_spark.runtime.executor import TaskGraph
from prs_spark.scoring.imputation import AlleleRegressions
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.spill import release_pages
from prs_spark.store.exchange import ExchangeBlock, ExchangeStore
from prs_spark.store.layout import RowSelection
from prs_spark.store.table_io import ScanSplit, TaskSpec
from prs_spark.variants.bitmap import VariantBitmap

logger = logging.getLogger(__name__)

_MAX_PENDING_WEIGHTS = 1 << 22  # buffered from small weight matrices, which are packed together
# A task holds one term range at a time. Each switch flushes its sums, so more models need larger ranges.
_TERM_RANGE_BYTE_LIMITS = (4 << 20, 24 << 20)
_TERM_RANGE_BYTES_PER_MODEL = 1 << 18
_PARTITIONS_PER_SUMMATION = 1 << 24  # partition keys reserved for each summation
# In a shard of fewer samples, the Python code between kernel calls takes longer than the kernels, and threads
# contend for the GIL. From this many genotype rows in them, that costs more than starting worker processes.
_SMALL_SHARD_SAMPLES = 2048
_MIN_PROCESS_CELLS = 1 << 21
_ROWS_PER_BATCH = 4096

# The multiplier of a sum of terms, by sex (0 is unknown) and inheritance mode.
_PLOIDY_FACTORS = np.ones((3, 4))
_PLOIDY_FACTORS[MALE, X_LINKED] = _PLOIDY_FACTORS[:, Y_LINKED] = _PLOIDY_FACTORS[:, MITOCHONDRIAL] = 0.5
_PLOIDY_FACTORS[[0, FEMALE], Y_LINKED] = 0


@dataclass(frozen=True)
class ImputationDesign:
    """The predictors with which missing calls are imputed, as `AncestryCorrection` takes them."""

    matrix: np.ndarray  # (samples, 1 + PCs); NaN for a sample without PCs
    is_paired: bool


@dataclass(frozen=True)
class _BlockStatistics:
    """The windows, sizes and counts of the exchange blocks that hold some model batches' terms."""

    window_indices: np.ndarray  # of the windows that have a term
    bytes_per_bin: np.ndarray
    blocks_per_bin: np.ndarray

    @staticmethod
    def from_block_indices(
        block_indices: Iterable[ModelBatchBlockIndex], variant_count: int
    ) -> "_BlockStatistics":
        has_term = np.zeros(variant_count // VARIANTS_PER_WINDOW + 1, bool)
        bytes_per_bin, blocks_per_bin = np.zeros((2, variant_count // VARIANTS_PER_BIN + 1), np.int64)
        for block_index in block_indices:
            has_term[block_index.window_bitmap.to_variant_ids()] = True
            bytes_per_bin[block_index.bin_indices] += block_index.bytes_per_bin
            blocks_per_bin[block_index.bin_indices] += 1
        return _BlockStatistics(np.flatnonzero(has_term), bytes_per_bin, blocks_per_bin)

    def plan_term_ranges(
        self, partition_keys: tuple[int, ...], window_indices: np.ndarray, model_count: int
    ) -> list[TermRange]:
        """Partition the bins that span `window_indices` into ranges whose terms a task can hold in memory."""
        if not len(window_indices):
            return []
        first_bin, last_bin = (window_indices[[0, -1]] * VARIANTS_PER_WINDOW // VARIANTS_PER_BIN).tolist()
        bytes_per_bin = self.bytes_per_bin[first_bin : last_bin + 1]
        blocks_per_bin = self.blocks_per_bin[first_bin : last_bin + 1]
        max_range_bytes = np.clip(model_count * _TERM_RANGE_BYTES_PER_MODEL, *_TERM_RANGE_BYTE_LIMITS)
        bin_slices = partition_by_cost(bytes_per_bin, int(bytes_per_bin.sum() // max_range_bytes) + 1)
        return [
            TermRange(
                partition_keys,
                range(first_bin, last_bin + 1)[bin_slice],
                int(blocks_per_bin[bin_slice].sum()),
            )
            for bin_slice in bin_slices
        ]


class ScoreSummation:
    """Collects terms as exchange blocks, and builds the task graph that sums them over a cohort.

    A summation created with `share_store_with` uses the other's exchange store, so that one job can write the
    blocks of both.
    """

    def __init__(
        self,
        cohort: CohortDataset,
        variants: VariantArrays,
        male_x: int = 2,
        model_batch_size: int = MODEL_BATCH_SIZE,
        share_store_with: "ScoreSummation | None" = None,
    ) -> None:
        self.cohort = cohort
        self.target = ScoringTarget.from_cohort(cohort, variants, male_x)
        self.exchange_store: ExchangeStore = (
            share_store_with.exchange_store if share_store_with else ExchangeStore(cohort.executor)
        )
        first_partition_key = 0
        if share_store_with:
            first_partition_key = share_store_with.packer.first_partition_key + _PARTITIONS_PER_SUMMATION
        self.packer: TermPacker = TermPacker(model_batch_size, first_partition_key)
        self.manifests: list[BlockManifest] = []
        self.invalidated_producer_ids: set[int] = set()  # whose blocks must be ignored
        self._regressed_variant_ids = np.empty(0, np.int32)
        self._regression_partition_key = self.packer.first_partition_key + _PARTITIONS_PER_SUMMATION - 1
        self._pending_terms: list[ScoreTerms] = []
        self._pending_weight_count = 0
        self._producer_ids = count(-1, -1)  # negative, because matching splits count from 0

    def add_terms(self, terms: ScoreTerms) -> None:
        """Buffer `terms`, and pack the buffer into exchange blocks once it is full."""
        self._pending_terms.append(terms)
        self._pending_weight_count += terms.weights.size
        if self._pending_weight_count > _MAX_PENDING_WEIGHTS:
            self._flush_pending_terms()

    def _flush_pending_terms(self) -> None:
        if self._pending_terms:
            self.manifests.append(BlockManifest(next(self._producer_ids)))
            self.exchange_store.put_blocks(self.packer(self.target, self._pending_terms, self.manifests[-1]))
            self._pending_terms = []
            self._pending_weight_count = 0

    def flag_term_windows(self) -> np.ndarray:
        """Return, for each variant, whether its window has a term."""
        self._flush_pending_terms()
        variant_count = self.cohort.meta.variants
        block_indices = (
            block_index
            for manifest in self.manifests
            for block_index in manifest.index_by_model_batch.values()
        )
        return np.isin(
            np.arange(variant_count) // VARIANTS_PER_WINDOW,
            _BlockStatistics.from_block_indices(block_indices, variant_count).window_indices,
            kind="table",
        )

    def add_regressions(
        self,
        variant_ids: np.ndarray,
        coefficients: np.ndarray,
        row_indices: np.ndarray,
        is_swapped: np.ndarray,
    ) -> None:
        """Send `coefficients[row_indices]` to the tasks, as `AlleleRegressions` of the sorted `variant_ids`.

        Where `is_swapped` is set, the coefficients count the other allele, and are converted.
        """

        def iter_regression_blocks() -> Iterator[ExchangeBlock]:
            bin_indices, bin_starts = np.unique(variant_ids // VARIANTS_PER_BIN, return_index=True)
            for bin_index, (start, stop) in zip(
                bin_indices.tolist(), pairwise([*bin_starts, len(variant_ids)]), strict=True
            ):
                bin_coefficients = coefficients[row_indices[start:stop]]
                bin_coefficients[is_swapped[start:stop]] *= -1
                bin_coefficients[is_swapped[start:stop], 0] += 2
                release_pages(coefficients)
                regressions = AlleleRegressions(variant_ids[start:stop].astype(np.int32), bin_coefficients)
                yield ExchangeBlock.from_object(self._regression_partition_key, bin_index, 0, regressions)

        self._regressed_variant_ids = variant_ids
        self.exchange_store.put_blocks(iter_regression_blocks())

    def build_task_graph(
        self, samples: pl.DataFrame, model_indices: np.ndarray, design: ImputationDesign | None = None
    ) -> TaskGraph:
        """Return a task graph of the `ShardScores` of `samples` and the sorted `model_indices`.

        Only partial sums are shuffled, never genotypes. With `design`, missing calls are imputed from each
        sample's PCs at the variants of `add_regressions`.
        """
        self._flush_pending_terms()
        cohort = self.cohort
        model_batch_ids, starts = np.unique(model_indices // self.packer.model_batch_size, return_index=True)
        models_by_batch = dict(
            zip(model_batch_ids.tolist(), np.split(model_indices, starts[1:]), strict=True)
        )
        design = design if len(self._regressed_variant_ids) else None
        shards_by_id = self._group_samples_by_shard(samples)
        dimensions = GenotypeDimensions(
            [shard.sample_count for shard in shards_by_id.values()], cohort.meta.variants, cohort.meta.dosages
        )
        model_batch_sizes = [
            self._estimate_model_batch_size(batch_id, len(models))
            for batch_id, models in models_by_batch.items()
        ]
        plan = plan_scoring(dimensions, model_batch_sizes, cohort.io.cluster)
        logger.info(
            "Scoring plan: %d models, %d shards, %d passes, %d tasks of which %d reducers, %.1f MB read, "
            "%.1f MB shuffled, estimated %.2f s",
            *(len(model_indices), len(shards_by_id), len(plan.passes), plan.task_count, plan.reducer_count),
            *(plan.read_bytes / 1e6, plan.shuffled_bytes / 1e6, plan.wall_seconds),
        )
        imputed_contributions = self._sum_imputed_contributions(int(model_indices[-1]) + 1)
        decoder = GenotypeRowDecoder.from_cohort(cohort)
        scorer = TileScorer(
            decoder,
            [*shards_by_id.values()],
            [*models_by_batch.values()],
            _PLOIDY_FACTORS,
            imputed_contributions,
            frozenset(self.invalidated_producer_ids),
            self._plan_imputation(shards_by_id.values(), design) if design else None,
        )
        variants_per_window = self._count_variants_per_window(
            {shard.sample_batches for shard in shards_by_id.values()}
        )
        tasks_with_selections = [
            task_spec
            for scoring_pass in plan.passes
            for task_spec in self._build_pass_tasks(
                scoring_pass, scorer, [*models_by_batch], [*shards_by_id], variants_per_window
            )
        ]
        task_specs, block_selections = zip(*tasks_with_selections, strict=True)
        sums = self.exchange_store.assign_tasks(
            cohort.io, task_specs, block_selections, _ROWS_PER_BATCH
        ).flat_map(scorer.sum_tiles)
        small_shard_row_count = sum(
            tile_spec.expected_genotype_rows
            for task_spec in task_specs
            for tile_spec in task_spec.parameters
            if scorer.shards[tile_spec.shard_index].sample_count < _SMALL_SHARD_SAMPLES
        )
        if small_shard_row_count >= _MIN_PROCESS_CELLS:
            sums = sums.mark_gil_bound()
        if plan.reducer_count:
            tile_counts = np.zeros((len(shards_by_id), len(models_by_batch)), int)
            for task_spec in task_specs:
                for tile_spec in task_spec.parameters:
                    tile_counts[tile_spec.shard_index, tile_spec.model_batch_slice] += 1
            sums = sums.map(encode_partial_sums).group_by_key(
                PARTIAL_SUMS_SCHEMA, "group", [], tile_counts.size, plan.reducer_count
            )
            sums = sums.map(partial(scorer.reduce_partial_sums, tile_counts.ravel()))
        return sums.map(scorer.finalise_scores)

    def collect_scores(
        self,
        samples: pl.DataFrame,
        model_count: int,
        model_indices: np.ndarray | None = None,
        design: ImputationDesign | None = None,
    ) -> np.ndarray:
        """Return the scores as (model_count, samples). They must fit on the driver, as a tuning cohort's do.

        If `model_indices` is given, the scores of the other models are 0.
        """
        scores = np.zeros((model_count, len(samples)))
        model_indices = np.arange(model_count) if model_indices is None else model_indices
        if len(model_indices):
            for shard_scores in self.build_task_graph(samples, model_indices, design).collect():
                scores[np.ix_(shard_scores.model_indices, shard_scores.sample_indices)] = shard_scores.values
        validate_calls_imputed(self.cohort.label, np.isnan(scores))
        return scores

    def _plan_imputation(self, shards: Iterable[ScoredShard], design: ImputationDesign) -> AncestryImputation:
        """Return what tasks need to impute the missing calls of `shards` from the PCs in `design`."""
        variant_ids = self._regressed_variant_ids
        absent_variants = {
            batches: VariantBitmap.from_variant_ids(
                variant_ids[self.target.is_absent_from_shard(batches, variant_ids)]
            )
            for batches in {shard.sample_batches for shard in shards}
        }
        return AncestryImputation(
            self._regression_partition_key,
            np.unique(variant_ids // VARIANTS_PER_BIN),
            absent_variants,
            np.nan_to_num(design.matrix),
            design.is_paired,
        )

    def _group_samples_by_shard(self, samples: pl.DataFrame) -> dict[int, ScoredShard]:
        """Return a `ScoredShard` for each shard ID in `samples`. Raise if --male-x 1 needs an unknown sex."""
        sex = samples["sex"].fill_null(0).to_numpy()
        require(
            sex.all() or not any(X_LINKED in manifest.inheritance_modes for manifest in self.manifests),
            f"--male-x 1 needs every sample's sex, and {self.cohort.label} lacks "
            f"{np.count_nonzero(sex == 0):,}. Import it with --sex.",
        )
        metadata_by_shard = {metadata.shard: metadata for metadata in self.cohort.meta.shards}
        shards_by_id = {}
        for shard_samples in samples.select("shard", "slot").with_row_index("row").partition_by("shard"):
            metadata = metadata_by_shard[shard_samples["shard"][0]]
            sample_indices = shard_samples["row"].to_numpy()
            sample_offsets = shard_samples["slot"].to_numpy()
            shards_by_id[metadata.shard] = ScoredShard(
                metadata.samples,
                tuple(metadata.batches),
                sample_indices,
                sample_offsets,
                sex[sample_indices].astype(np.uint8),
            )
        return shards_by_id

    def _get_block_indices(self, model_batches: Iterable[int]) -> list[ModelBatchBlockIndex]:
        return [
            manifest.index_by_model_batch[model_batch]
            for model_batch in model_batches
            for manifest in self.manifests
            if model_batch in manifest.index_by_model_batch
        ]

    def _estimate_model_batch_size(self, model_batch: int, model_count: int) -> ModelBatchSize:
        """Estimate the weights, the variants to read and the term bytes of `model_batch`, for the planner."""
        metadata = self.cohort.meta
        block_indices = self._get_block_indices([model_batch])
        statistics = _BlockStatistics.from_block_indices(block_indices, metadata.variants)
        variants_per_row_group = rates.VARIANTS_PER_ROW_GROUP[metadata.dosages]
        row_group_count = len(
            np.unique(statistics.window_indices * VARIANTS_PER_WINDOW // variants_per_row_group)
        )
        read_variant_count = min(metadata.variants, variants_per_row_group * row_group_count)
        return ModelBatchSize(
            model_count,
            sum(block_index.weight_count for block_index in block_indices),
            read_variant_count,
            float(statistics.bytes_per_bin.sum()),
        )

    def _sum_imputed_contributions(self, model_count: int) -> dict[ShardBatches, np.ndarray]:
        """Sum the contributions of the terms at variants that a shard lacks, by the shard's sample batches.

        Each array is (2, inheritance modes, models): the imputed values, and the missing variance.
        """
        valid_manifests = [
            manifest
            for manifest in self.manifests
            if manifest.producer_id not in self.invalidated_producer_ids
        ]
        shape = (2, 4, max([model_count, *(manifest.model_count for manifest in valid_manifests)]))
        totals = dict[ShardBatches, np.ndarray]()
        contributions = chain.from_iterable(manifest.imputed_contributions for manifest in valid_manifests)
        for contribution in contributions:
            if contribution.sample_batches not in totals:
                totals[contribution.sample_batches] = np.zeros(shape)
            totals[contribution.sample_batches][:, contribution.inheritance, contribution.model_indices] += (
                contribution.imputed_values,
                contribution.missing_variance,
            )
        return totals

    def _count_variants_per_window(self, shard_batches: set[ShardBatches]) -> dict[ShardBatches, np.ndarray]:
        """Return, for each of `shard_batches`, the number of variants that such a shard stores per window."""
        variant_ids = np.arange(self.cohort.meta.variants, dtype=np.int32)
        window_starts = variant_ids[::VARIANTS_PER_WINDOW]
        return {
            batches: np.add.reduceat(
                ~self.target.is_absent_from_shard(batches, variant_ids), window_starts, dtype=np.uint8
            )
            for batches in shard_batches
        }

    def _build_pass_tasks(
        self,
        scoring_pass: ScoringPass,
        scorer: TileScorer,
        model_batch_ids: list[int],
        shard_ids: list[int],
        variants_per_window: dict[ShardBatches, np.ndarray],
    ) -> Iterable[tuple[TaskSpec, RowSelection]]:
        """Yield each task of `scoring_pass`, with the selection of exchange blocks that it needs.

        `model_batch_ids` and `shard_ids` identify the elements of `scorer.model_batches` and `scorer.shards`.
        """
        cohort = self.cohort
        statistics = _BlockStatistics.from_block_indices(
            self._get_block_indices(model_batch_ids[scoring_pass.model_batch_slice]), cohort.meta.variants
        )
        partition_keys = tuple(
            self.packer.first_partition_key + model_batch
            for model_batch in model_batch_ids[scoring_pass.model_batch_slice]
        )
        model_count = sum(map(len, scorer.model_batches[scoring_pass.model_batch_slice]))
        # The tiles' ranges select consecutive windows exactly, which saves Spark a join with their keys.
        has_gaps = (np.diff(statistics.window_indices) > 1).any()
        selection = {"variant": get_window_row_keys(cohort, statistics.window_indices)} if has_gaps else {}
        scan = cohort.create_scan("genotypes", scorer.reader.projection.scan_columns, selection)
        for tiles in scoring_pass.tiles_by_task:
            tile_specs = []
            scan_splits = []
            for tile in tiles:
                window_indices = statistics.window_indices[
                    get_tile_slice(tile, len(statistics.window_indices))
                ]
                expected_row_count = int(
                    variants_per_window[scorer.shards[tile.shard_index].sample_batches][window_indices].sum()
                )
                variant_range = range(0)
                if len(window_indices):
                    variant_range = range(
                        window_indices[0] * VARIANTS_PER_WINDOW,
                        (window_indices[-1] + 1) * VARIANTS_PER_WINDOW,
                    )
                tile_specs.append(
                    TileSpec(
                        tile.shard_index,
                        scoring_pass.model_batch_slice,
                        statistics.plan_term_ranges(partition_keys, window_indices, model_count),
                        expected_row_count,
                        variant_range,
                    )
                )
                scan_splits.append(
                    ScanSplit(scan, {"shard": [shard_ids[tile.shard_index]], "variant": variant_range})
                )
            bin_boundaries = [
                boundary
                for tile_spec in tile_specs
                for term_range in tile_spec.term_ranges
                for boundary in (term_range.bin_range.start, term_range.bin_range.stop)
            ]
            bin_range = range(min(bin_boundaries, default=0), max(bin_boundaries, default=0))
            yield (
                TaskSpec(tile_specs, streamed_inputs=scan_splits),
                {"partition_key": (*partition_keys, self._regression_partition_key), "block_key": bin_range},
            )


def validate_calls_imputed(cohort_label: str, unimputed_mask: np.ndarray) -> None:
    """Raise if `unimputed_mask` flags any score, which means that a missing call could not be imputed."""
    require(
        not unimputed_mask.any(),
        f"{cohort_label} has missing calls, and no allele frequency to impute them with: the model has none, "
        "and under 50 samples were first imported. Supply frequencies with --frequencies.",
    )
