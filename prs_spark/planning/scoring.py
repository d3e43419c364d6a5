"""Task planning for scoring.

A tile is a set of models in one shard, over a range of variants. Partitioning by shard or by model needs no
shuffle, but each partition of the models reads the genotypes again. Each additional variant range shuffles
the partial sums once more. The planner picks the fastest plan whose shuffle stays within a limit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.planning import rates
from prs_spark.planning.cluster import MAX_TASKS_PER_CORE, ClusterSpec, balance_tasks
from prs_spark.planning.genotypes import GenotypeDimensions, ShardTile

MODEL_BATCH_SIZE = 64  # models whose terms are sent and summed together
PARTIAL_SUM_BYTES = 12  # a score in float64, and the variance of its missing calls in float32
_MAX_SUMS_PER_TASK = 3 << 22  # that one task holds
_MAX_BATCHES_PER_PASS = 8
_SUMS_PER_REDUCER = 1 << 21
_MAX_SHUFFLE_FRACTION = 0.25  # of the genotype bytes; twice the bytes of the sums are always allowed
_SHUFFLE_PENALTY_FACTOR = 1.05  # the minimum estimated speedup for which a shuffle is chosen
_MIN_TILE_VARIANTS = 128


@dataclass(frozen=True)
class ModelBatchSize:
    model_count: int
    weight_count: float  # summed over its models
    read_variant_count: float  # including the unweighted variants in the same row groups
    term_bytes: float


@dataclass(frozen=True)
class ScoringPass:
    """Consecutive model batches that share one read of the genotypes, and the tiles of each task."""

    model_batch_slice: slice
    tiles_by_task: list[list[ShardTile]]


@dataclass(frozen=True)
class ScoringPlan:
    passes: list[ScoringPass]
    reducer_count: int  # 0 if each tile has all its variants, so that nothing is shuffled
    read_bytes: float  # of genotypes
    shuffled_bytes: float
    max_fetched_bytes: float  # the most bytes of terms that any tile fetches
    core_seconds: float
    driver_seconds: float
    wall_seconds: float

    @property
    def task_count(self) -> int:
        return sum(len(scoring_pass.tiles_by_task) for scoring_pass in self.passes) + self.reducer_count


def plan_scoring(
    dimensions: GenotypeDimensions, model_batches: Sequence[ModelBatchSize], cluster: ClusterSpec
) -> ScoringPlan:
    """Return the plan with the lowest estimated wall time, among those within the shuffle limit."""
    sample_count = sum(dimensions.shard_sizes)
    batch_count = len(model_batches)
    single_pass_bytes = dimensions.estimate_stored_bytes(
        sample_count, _merge_batch_sizes(model_batches, dimensions).read_variant_count
    )
    max_shuffled_bytes = max(
        _MAX_SHUFFLE_FRACTION * single_pass_bytes,
        2 * PARTIAL_SUM_BYTES * sample_count * sum(batch.model_count for batch in model_batches),
    )
    max_batches_in_memory = _MAX_SUMS_PER_TASK // (MODEL_BATCH_SIZE * max(dimensions.shard_sizes))
    max_batches_per_pass = int(np.clip(max_batches_in_memory, 1, min(_MAX_BATCHES_PER_PASS, batch_count)))
    # For each possible number of passes, try only the smallest pass size that achieves it.
    pass_counts = {-(-batch_count // pass_size) for pass_size in range(1, max_batches_per_pass + 1)}
    pass_sizes = {-(-batch_count // pass_count) for pass_count in pass_counts}
    plans = (
        plan
        for pass_size in sorted(pass_sizes)
        for plan in _iter_candidate_plans(dimensions, model_batches, cluster, pass_size, max_shuffled_bytes)
    )
    return min(
        plans, key=lambda plan: plan.wall_seconds * (_SHUFFLE_PENALTY_FACTOR if plan.reducer_count else 1)
    )


def _merge_batch_sizes(
    batch_sizes: Sequence[ModelBatchSize], dimensions: GenotypeDimensions
) -> ModelBatchSize:
    """Return the combined size of `batch_sizes`, when they share one read of the genotypes."""
    return ModelBatchSize(
        sum(batch.model_count for batch in batch_sizes),
        sum(batch.weight_count for batch in batch_sizes),
        min(dimensions.variant_count, sum(batch.read_variant_count for batch in batch_sizes)),
        sum(batch.term_bytes for batch in batch_sizes),
    )


def _estimate_shard_seconds(
    dimensions: GenotypeDimensions, batch: ModelBatchSize, sample_count: int, cluster: ClusterSpec
) -> float:
    """Estimate the core seconds to score the models of `batch` in a shard of `sample_count` samples.

    The cheaper kernel is assumed: sparse models are summed one at a time, and dense models together.
    """
    dense_seconds_per_sample = (
        rates.DENSE_SCORING_SECONDS[dimensions.has_dosages]
        * batch.read_variant_count
        * max(batch.model_count, 16)
    )
    sum_seconds = sample_count * min(
        rates.SPARSE_SCORING_SECONDS * batch.weight_count, dense_seconds_per_sample
    )
    fetch_seconds = batch.term_bytes * (
        rates.JVM_READ_SECONDS if cluster.uses_spark_backend else rates.JVM_READ_SECONDS / 2
    )
    return (
        dimensions.estimate_read_seconds(sample_count, batch.read_variant_count, cluster)
        + sum_seconds
        + fetch_seconds
    )


def _iter_candidate_plans(
    dimensions: GenotypeDimensions,
    batch_sizes: Sequence[ModelBatchSize],
    cluster: ClusterSpec,
    batches_per_pass: int,
    max_shuffled_bytes: float,
) -> Iterator[ScoringPlan]:
    """Yield plans with `batches_per_pass` model batches in a pass, and increasingly many variant ranges.

    Stop when a plan would shuffle more than `max_shuffled_bytes`, or would have too many tiles.
    """
    batch_slices = [
        slice(start, start + batches_per_pass) for start in range(0, len(batch_sizes), batches_per_pass)
    ]
    merged_batches = [
        _merge_batch_sizes(batch_sizes[batch_slice], dimensions) for batch_slice in batch_slices
    ]
    shard_seconds = np.array(
        [
            [
                _estimate_shard_seconds(dimensions, batch, shard_size, cluster)
                for shard_size in dimensions.shard_sizes
            ]
            for batch in merged_batches
        ]
    )
    sum_counts = np.outer([batch.model_count for batch in merged_batches], dimensions.shard_sizes)
    max_split_counts = np.array(
        [[max(1, batch.read_variant_count // _MIN_TILE_VARIANTS)] for batch in merged_batches]
    )
    target_split_counts = np.unique(np.geomspace(1, MAX_TASKS_PER_CORE * cluster.core_count, 60).round())
    previous_split_counts = None
    for target_split_count in target_split_counts:
        # The number of variant ranges, as `(passes, shards)`, in proportion to the estimated time.
        proportional_counts = np.ceil(
            target_split_count * shard_seconds / max(shard_seconds.max(), 1e-12) - 1e-9
        ).clip(1)
        split_counts = np.minimum(proportional_counts, max_split_counts).astype(int)
        shuffled_bytes = (
            float((split_counts * sum_counts).sum()) * PARTIAL_SUM_BYTES * (split_counts.max() > 1)
        )
        if shuffled_bytes > max_shuffled_bytes or (
            shuffled_bytes
            and split_counts.sum() > max(MAX_TASKS_PER_CORE * cluster.core_count, 2 * split_counts.size)
        ):
            return
        if previous_split_counts is not None and (split_counts == previous_split_counts).all():
            continue
        previous_split_counts = split_counts
        group_count = len(batch_sizes) * len(dimensions.shard_sizes)
        reducer_count = (
            _choose_reducer_count(int(sum_counts.sum()), group_count, cluster) if shuffled_bytes else 0
        )
        write_seconds = sum_counts * rates.WRITE_SCORE_SECONDS[cluster.uses_spark_backend]
        # Half of a shuffle's cost is in the tiles, and half in the reducers.
        half_shuffle_seconds = shuffled_bytes * rates.SHUFFLED_BYTE_SECONDS * cluster.overhead_ratio / 2
        if shuffled_bytes:
            tile_output_seconds = half_shuffle_seconds * sum_counts / (split_counts * sum_counts).sum()
        else:
            tile_output_seconds = write_seconds
        tile_seconds = shard_seconds / split_counts + tile_output_seconds
        passes, task_seconds = _build_passes(batch_slices, split_counts, tile_seconds, cluster)
        reduce_seconds = half_shuffle_seconds + write_seconds.sum() if shuffled_bytes else 0
        stage_seconds = rates.STAGE_SECONDS * cluster.overhead_ratio
        stage_count = 1 + bool(shuffled_bytes)
        driver_seconds = split_counts.sum() * cluster.scan_planning_seconds + stage_seconds * stage_count
        concurrent_reducer_count = min(reducer_count or 1, cluster.core_count)
        _, seconds_by_core = balance_tasks(task_seconds, cluster.core_count)
        yield ScoringPlan(
            passes=passes,
            reducer_count=reducer_count,
            read_bytes=sum(
                dimensions.estimate_stored_bytes(sum(dimensions.shard_sizes), batch.read_variant_count)
                for batch in merged_batches
            ),
            shuffled_bytes=shuffled_bytes,
            max_fetched_bytes=max(
                batch.term_bytes / pass_split_counts.min()
                for batch, pass_split_counts in zip(merged_batches, split_counts, strict=True)
            ),
            core_seconds=sum(task_seconds) + reduce_seconds,
            driver_seconds=driver_seconds,
            wall_seconds=driver_seconds + seconds_by_core[0] + reduce_seconds / concurrent_reducer_count,
        )


def _build_passes(
    batch_slices: list[slice], split_counts: np.ndarray, tile_seconds: np.ndarray, cluster: ClusterSpec
) -> tuple[list[ScoringPass], list[float]]:
    """Assign the tiles of each pass to tasks. Return the passes, and the estimated seconds of every task.

    `split_counts` is the number of variant ranges, and `tile_seconds` the time for one of them. Both are
    `(passes, shards)`.
    """
    passes = []
    task_seconds = []
    for batch_slice, pass_split_counts, pass_tile_seconds in zip(
        batch_slices, split_counts.tolist(), tile_seconds.tolist(), strict=True
    ):
        tiles = [
            ShardTile(shard_index, split_index, split_count)
            for shard_index, split_count in enumerate(pass_split_counts)
            for split_index in range(split_count)
        ]
        tile_indices_by_task, pass_task_seconds = balance_tasks(
            [pass_tile_seconds[tile.shard_index] for tile in tiles], MAX_TASKS_PER_CORE * cluster.core_count
        )
        tiles_by_task = [
            [tiles[tile_index] for tile_index in tile_indices] for tile_indices in tile_indices_by_task
        ]
        passes.append(ScoringPass(batch_slice, tiles_by_task))
        task_seconds += pass_task_seconds
    return passes, task_seconds


def _choose_reducer_count(sum_count: int, group_count: int, cluster: ClusterSpec) -> int:
    """Return the number of tasks that reduce and write `sum_count` scores.

    `group_count` is the number of shuffle groups, each of which is one model batch in one shard.
    """
    preferred_count = max(
        cluster.choose_task_count(sum_count * rates.WRITE_SCORE_SECONDS[0]),
        -(-sum_count // _SUMS_PER_REDUCER),
    )
    return min(group_count, preferred_count, MAX_TASKS_PER_CORE * cluster.core_count)
