"""Print the planner's estimates for docs/sizing.md, without running a job. A test checks that page."""

from prs_spark.planning.cluster import ClusterSpec
from prs_spark.planning.genotypes import GenotypeDimensions
from prs_spark.planning.score_run import plan_score_run

VARIANT_COUNT = 11_000_000
SHARD_SIZES = [32_768] * 15 + [8480]
MATRIX_SHAPES_BY_WORKLOAD = {
    "1": [(VARIANT_COUNT, 1)],
    "100": [(VARIANT_COUNT, 100)],
    "Catalog": [(7e6 if k % 33 == 0 else 1.1e6 if k % 4 == 1 else 200, 1) for k in range(5000)],
}


def format_estimate(value: float) -> str:
    """Format `value` with two significant digits."""
    if value >= 0.1:
        return f"{float(f'{value:.2g}'):,g}"
    return "under 0.1" if value else "0"


def format_sizing_table() -> str:
    """Return the Markdown table, whose cells have the form "Arrow backend / Spark backend"."""
    lines = [
        "| Models | Cores | Tasks | Shuffled, GB | Most weights in a task, GB | Core-hours | Minutes "
        "| Of those, the driver's |",
        "|---" * 8 + "|",
    ]
    for name, matrix_shapes in MATRIX_SHAPES_BY_WORKLOAD.items():
        for core_count in (2, 64, 500, 2000):
            plans = [
                plan_score_run(
                    GenotypeDimensions(SHARD_SIZES, VARIANT_COUNT),
                    matrix_shapes,
                    ClusterSpec(core_count, uses_spark_backend),
                )
                for uses_spark_backend in (False, True)
            ]
            cells_by_backend = [
                [
                    f"{plan.scoring.task_count:,}",
                    format_estimate(plan.scoring.shuffled_bytes / 1e9),
                    format_estimate(plan.scoring.max_fetched_bytes / 1e9),
                    format_estimate(plan.core_seconds / 3600),
                    format_estimate(plan.wall_seconds / 60),
                    format_estimate(plan.driver_seconds / 60),
                ]
                for plan in plans
            ]
            pairs = (" / ".join(pair) for pair in zip(*cells_by_backend, strict=True))
            lines.append(f"| {name if core_count == 2 else ''} | {core_count:,} | {' | '.join(pairs)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_sizing_table())
