"""Execution plans for 500,000 samples x 11,000,000 variants, a size that is planned but not run."""

from collections import Counter
from itertools import pairwise, product
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest

from prs_spark.planning.blocks import plan_block_tasks
from prs_spark.planning.cluster import ClusterSpec, balance_tasks, partition_by_cost
from prs_spark.planning.genotypes import GenotypeDimensions, plan_shard_scan, plan_variant_scan
from prs_spark.planning.score_run import plan_score_run

SAMPLE_COUNT, VARIANT_COUNT = 500_000, 11_000_000
SHARD_SIZES = [32_768] * 15 + [8480]
CORE_COUNTS = [2, 64, 500, 2000]
# Each workload's weight matrices, as (variants, models).
WORKLOADS = {
    "one": [(VARIANT_COUNT, 1)],
    "100 in a file": [(VARIANT_COUNT, 100)],
    "100 files": [(VARIANT_COUNT, 1)] * 100,
    "catalog": [(7e6 if index % 33 == 0 else 1.1e6 if index % 4 == 1 else 200, 1) for index in range(5000)],
}
CLUSTERS = [
    ClusterSpec(core_count, uses_spark_backend)
    for core_count, uses_spark_backend in product(CORE_COUNTS, [False, True])
]
each_cluster = pytest.mark.parametrize("cluster", CLUSTERS, ids=str)


def assert_task_count_fits_cluster(task_count, cluster):
    """Assert that `task_count` occupies the cores, with at most 4 tasks per core or 18 in total."""
    # 18 tasks have about 600,000 variants each.
    assert min(cluster.core_count, 64) * 0.9 <= task_count <= max(4 * cluster.core_count, 18)


def assert_covered_once(tiles_by_task, shard_count):
    """Assert that each split of each of `shard_count` shards is assigned to exactly one task."""
    tile_counts = Counter(tile for task in tiles_by_task for tile in task)
    split_count_by_shard = {tile.shard_index: tile.split_count for tile in tile_counts}
    expected_tiles = [
        (shard_index, split_index)
        for shard_index in range(shard_count)
        for split_index in range(split_count_by_shard[shard_index])
    ]
    assert sorted((tile.shard_index, tile.split_index) for tile in tile_counts.elements()) == expected_tiles


@each_cluster
@pytest.mark.parametrize("has_dosages", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_scoring_plan_bounds_task_count_and_shuffle_size(workload, has_dosages, cluster):
    matrix_shapes = WORKLOADS[workload]
    model_count = sum(column_count for _, column_count in matrix_shapes)
    batch_sizes = np.array([min(64, model_count - start) for start in range(0, model_count, 64)])

    plan = plan_score_run(
        GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT, has_dosages), matrix_shapes, cluster
    ).scoring

    batch_indices = np.arange(len(batch_sizes))
    planned_batches = [batch_indices[scoring_pass.model_batch_slice] for scoring_pass in plan.passes]

    assert np.concatenate(planned_batches).tolist() == batch_indices.tolist()

    emitted_bytes, has_split_shard = 0, False

    for scoring_pass in plan.passes:
        assert_covered_once(scoring_pass.tiles_by_task, len(SHARD_SIZES))
        assert len(scoring_pass.tiles_by_task) <= 4 * cluster.core_count
        bytes_per_sample = 12 * batch_sizes[scoring_pass.model_batch_slice].sum()
        assert bytes_per_sample * max(SHARD_SIZES) < 160e6  # one task's partial sums
        tiles = [tile for task in scoring_pass.tiles_by_task for tile in task]
        emitted_bytes += bytes_per_sample * sum(SHARD_SIZES[tile.shard_index] for tile in tiles)
        has_split_shard |= any(tile.split_count > 1 for tile in tiles)
    assert bool(plan.reducer_count) == has_split_shard
    assert plan.shuffled_bytes == emitted_bytes * has_split_shard

    genotype_bytes = SAMPLE_COUNT * VARIANT_COUNT * (0.165 if has_dosages else 0.042)

    assert plan.shuffled_bytes <= max(genotype_bytes / 4, 2 * 12 * SAMPLE_COUNT * model_count)
    assert plan.reducer_count <= 4 * cluster.core_count


@pytest.mark.parametrize("uses_spark_backend", [False, True])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_driver_time_is_under_a_minute_or_10_percent_on_64_cores(workload, uses_spark_backend):
    run_plan = plan_score_run(
        GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT),
        WORKLOADS[workload],
        ClusterSpec(64, uses_spark_backend),
    )

    assert run_plan.driver_seconds < max(60, run_plan.wall_seconds / 10)
    assert (
        run_plan.wall_seconds - run_plan.driver_seconds < 1.3 * run_plan.core_seconds / 64
    )  # high core utilisation


def test_wall_time_does_not_grow_with_core_count():
    genotypes = GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT)

    for matrix_shapes, uses_spark_backend in product(WORKLOADS.values(), [False, True]):
        plans = [
            plan_score_run(genotypes, matrix_shapes, ClusterSpec(core_count, uses_spark_backend))
            for core_count in CORE_COUNTS
        ]
        assert all(larger.wall_seconds < 1.05 * smaller.wall_seconds for smaller, larger in pairwise(plans))


def test_tasks_fetch_fewer_weights_on_larger_cluster():
    small_cluster_plan, large_cluster_plan = (
        plan_score_run(
            GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT),
            WORKLOADS["100 in a file"],
            ClusterSpec(core_count),
        ).scoring
        for core_count in (2, 500)
    )

    assert large_cluster_plan.max_fetched_bytes < small_cluster_plan.max_fetched_bytes / 8


def test_sizing_guide_matches_planner_output():
    project_root = Path(__file__).parents[2]

    assert (
        run_path(project_root / "benchmarks/sizing.py")["format_sizing_table"]()
        in (project_root / "docs/sizing.md").read_text()
    )


def test_reducer_count_grows_with_model_count():
    plans = [
        plan_score_run(GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT), matrix_shapes, ClusterSpec(2000))
        for matrix_shapes in WORKLOADS.values()
    ]

    one_model_reducers, hundred_model_reducers, _, catalog_reducers = (
        plan.scoring.reducer_count for plan in plans
    )

    assert 0 < one_model_reducers < hundred_model_reducers < catalog_reducers
    assert catalog_reducers > 1000


def test_small_job_is_one_task_on_any_cluster():
    for cluster in CLUSTERS:
        run_plan = plan_score_run(GenotypeDimensions([500], 1000), [(1000, 3)], cluster)
        assert (
            run_plan.matching.task_count,
            run_plan.scoring.task_count,
            run_plan.scoring.shuffled_bytes,
        ) == (0, 1, 0)


@each_cluster
def test_small_shards_are_grouped_into_few_tasks(cluster):
    genotypes = GenotypeDimensions([32_768] * 4 + [370] * 1000, VARIANT_COUNT)
    (scoring_pass,) = plan_score_run(genotypes, WORKLOADS["one"], cluster).scoring.passes

    for tiles_by_task in (scoring_pass.tiles_by_task, plan_shard_scan(genotypes, cluster)):
        assert_covered_once(tiles_by_task, 1004)
        assert len(tiles_by_task) <= 4 * cluster.core_count


@each_cluster
def test_shard_scan_covers_each_shard_in_few_tasks(cluster):
    tiles_by_task = plan_shard_scan(GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT), cluster)

    assert_covered_once(tiles_by_task, len(SHARD_SIZES))
    assert_task_count_fits_cluster(len(tiles_by_task), cluster)


@each_cluster
def test_block_tasks_cover_each_block_in_few_tasks(cluster):
    block_sizes = np.random.default_rng(0).integers(1000, 6000, 3000)

    block_slices = plan_block_tasks(block_sizes[None], np.array([16]), cluster)

    assert np.concatenate([np.arange(3000)[block_slice] for block_slice in block_slices]).tolist() == list(
        range(3000)
    )
    assert_task_count_fits_cluster(len(block_slices), cluster)


@each_cluster
def test_variant_scan_has_few_tasks_and_short_planning_time(cluster):
    task_count = plan_variant_scan(GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT), cluster)

    # On the Spark backend, a task spills its genotypes to local disk, which bounds its size.
    max_task_count = max(4 * cluster.core_count, 110 * cluster.uses_spark_backend)

    assert min(cluster.core_count, 64) <= task_count <= max_task_count
    assert task_count * cluster.scan_planning_seconds < 20


@pytest.mark.parametrize("seed", range(5))
def test_balance_tasks_equalises_task_costs(seed):
    costs = np.random.default_rng(seed).exponential(size=500)

    indices_by_task, task_costs = balance_tasks(costs.tolist(), 7)

    assert sorted(index for indices in indices_by_task for index in indices) == list(range(500))
    assert task_costs == pytest.approx([costs[indices].sum() for indices in indices_by_task])
    assert np.ptp(task_costs) < costs.min() + 0.1


@pytest.mark.parametrize("seed", range(5))
def test_partition_by_cost_equalises_partition_costs(seed):
    costs = np.random.default_rng(seed).exponential(size=500)

    partition_costs = [costs[partition].sum() for partition in partition_by_cost(costs, 7)]

    assert len(partition_costs) == 7
    assert sum(partition_costs) == pytest.approx(costs.sum())
    assert np.ptp(partition_costs) < 2 * costs.max()


@pytest.mark.parametrize("shard_count", [1, 3, 4])
@pytest.mark.parametrize("model_count", [1, 16, 128])
def test_local_scoring_plan_utilises_two_cores(shard_count, model_count):
    genotypes = GenotypeDimensions([32_768] * shard_count, 131_072)

    plan = plan_score_run(genotypes, [(131_072, model_count)], ClusterSpec(2, is_local=True)).scoring

    assert plan.core_seconds / plan.wall_seconds > 1.6


@pytest.mark.parametrize(
    ("matrix_shape", "is_local", "expected_task_count"),
    [
        ((131_072, 128), True, 2),
        ((131_072, 128), False, 0),
        ((131_072, 1), True, 0),
        ((500_000, 16), True, 0),
    ],
)
def test_local_matching_uses_tasks_for_smaller_work_than_spark(matrix_shape, is_local, expected_task_count):
    run_plan = plan_score_run(
        GenotypeDimensions([32_768], 131_072), [matrix_shape], ClusterSpec(2, is_local=is_local)
    )

    assert run_plan.matching.task_count == expected_task_count
