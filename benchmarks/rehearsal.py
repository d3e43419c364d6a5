"""Import and scoring at a biobank's sample count or variant count, and at 10% of each.

Every model has a weight for every variant, and 1% of the variants do not match. Each size runs in a separate
process, which first warms up on a small cohort. Its files are deleted afterwards unless --keep is 1.

--route selects the backend: direct is the Arrow backend (one machine), and jvm is the Spark backend. With
mounted (a cluster with a shared disk), Spark writes the cohort and the tasks read its files directly.

--cores sets spark.default.parallelism, for which tasks are planned. With --files 1, each model has a separate
file. The task count and shuffled bytes of each `score` step are printed with the planner's estimates.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from cohorts import make_variant_table, write_bed, write_bgen
from common import (
    CORE_COUNT,
    PeakMemoryMonitor,
    SparkStageMonitor,
    clear_directory,
    get_size_bytes,
    parse_arguments,
    print_measurements,
    time_call,
    warm_page_cache,
)
from europeans import EuropeanPopulation

import prs_spark
from prs_spark.planning.genotypes import GenotypeDimensions
from prs_spark.planning.score_run import plan_score_run

WARM_UP_SIZE = "2000x8192"
WEIGHT_PERIOD = 65_536  # rows after which the weights repeat; too long a period to help compression


def simulate_weights(model_count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.1, (WEIGHT_PERIOD, model_count)).round(3)


def write_inputs(directory: Path, options) -> None:
    sample_count, variant_count = map(int, directory.name.split("x"))
    directory.mkdir(exist_ok=True)
    write_genotypes = write_bed if options.format == "bed" else write_bgen
    write_genotypes(
        directory / f"c.{options.format}", sample_count, variant_count, EuropeanPopulation(options.data)
    )
    row = pl.int_range(pl.len())
    sites = make_variant_table(variant_count).with_columns(
        pl.when(row % 100 == 99).then(pl.lit("AT")).otherwise("effect_allele").alias("effect_allele")
    )
    for model_count in options.models:
        columns = pl.DataFrame(simulate_weights(model_count))
        for file_columns in columns.iter_columns() if options.files else [columns]:
            write_weights(
                get_weights_path(directory, model_count, options),
                sites,
                pl.DataFrame(file_columns),
                options.files,
            )


def get_weights_path(directory: Path, model_count: int, options) -> Path:
    return directory / f"{model_count}{'' if options.files else '.txt'}"


def write_weights(path: Path, sites: pl.DataFrame, columns: pl.DataFrame, is_directory: bool) -> None:
    """Write a scoring file for `sites` by repeating the rows of `columns`, unless it exists."""
    path = path / f"{columns.columns[0]}.txt" if is_directory else path
    if path.exists():
        return
    path.parent.mkdir(exist_ok=True)
    header, *lines = columns.write_csv(separator="\t").splitlines()
    weight_lines = pl.Series(header, lines)
    with path.open("wb") as file:
        for index, chunk in enumerate(sites.iter_slices(WEIGHT_PERIOD)):
            chunk = chunk.with_columns(weight_lines[: len(chunk)])
            chunk.write_csv(file, separator="\t", quote_style="never", include_header=index == 0)


def compare_with_plan(
    spark, directory: Path, model_count: int, stages: SparkStageMonitor
) -> dict[str, float]:
    """Return the actual scoring task count and the planner's estimates.

    Scoring is the last stage, or the last two if there is a shuffle between them.
    """
    cohort, weights_dataset = (
        prs_spark.info(spark, directory / name) for name in ("cohort", f"weights{model_count}")
    )
    genotypes = GenotypeDimensions(
        [*cohort.meta.shard_sizes.values()], cohort.meta.variants, cohort.meta.dosages
    )
    plan = plan_score_run(
        genotypes,
        [(matrix.rows, matrix.models) for matrix in weights_dataset.meta.sources],
        cohort.io.cluster,
    )
    return {
        "scoring_tasks": sum(stages.task_counts[-1 - any(stages.shuffled_bytes) :]),
        "planned_tasks": plan.scoring.task_count,
        "planned_shuffled_mb": plan.scoring.shuffled_bytes / 1e6,
        "cohort_gb": get_size_bytes(directory / "cohort/genotypes") / 1e9,
        "planned_read_gb": plan.scoring.read_bytes / 1e9,
        "planned_core_seconds": plan.core_seconds,
        "planned_driver_seconds": plan.driver_seconds,
    }


def measure_steps(options) -> None:
    """Run the steps for the size `options.child`, and print one line of JSON after each."""
    spark = prs_spark.get_session()
    for name in (WARM_UP_SIZE, options.child):
        directory = options.data / name
        steps = {"cohort": (partial(prs_spark.import_genotypes, spark), directory / f"c.{options.format}")}
        for model_count in options.models:
            score = partial(prs_spark.score, spark, weights=directory / f"weights{model_count}")
            steps[f"weights{model_count}"] = (
                partial(prs_spark.import_weights, spark),
                get_weights_path(directory, model_count, options),
            )
            steps[f"scores{model_count}"] = score, directory / "cohort"
        for output_name, (step, source) in steps.items():
            warm_page_cache(source)
            is_mounted_read = options.route == "mounted" and output_name.startswith("scores")
            spark.conf.set("spark.prs.directIO", options.route == "direct" or is_mounted_read)
            spark.conf.set(
                "spark.prs.parallelism",
                CORE_COUNT if name == WARM_UP_SIZE else spark.sparkContext.defaultParallelism,
            )
            with SparkStageMonitor(spark) as stages:
                elapsed_seconds = time_call(
                    partial(step, source, out=clear_directory(directory / output_name))
                )
            measurements = {
                "seconds": elapsed_seconds,
                "driver_seconds": elapsed_seconds - stages.busy_seconds,
                "task_seconds": stages.task_seconds,
                "tasks": sum(stages.task_counts),
                "shuffled_mb": sum(stages.shuffled_bytes) / 1e6,
            }
            if output_name.startswith("scores"):
                measurements |= compare_with_plan(
                    spark, directory, int(output_name.removeprefix("scores")), stages
                )
            print(
                json.dumps(
                    [
                        name,
                        output_name,
                        measurements | {"stored_gb": get_size_bytes(directory / output_name) / 1e9},
                    ]
                ),
                flush=True,
            )


def compute_max_error(directory: Path, model_count: int) -> float:
    """Return the largest difference of the last sample's scores from a float64 sum over the bed, in SDs."""
    sample_count, variant_count = map(int, directory.name.split("x"))
    calls = np.memmap(directory / "c.bed", mode="r", offset=3).reshape(variant_count, -1)[:, -1]
    codes, row = calls >> 2 * ((sample_count - 1) % 4) & 3, np.arange(variant_count)
    variant_frequencies = (
        pl.scan_delta(str(directory / "cohort/variants")).sort("variant").select("frequency").collect()
    )
    dosages = np.where(
        codes == 1, 2 * variant_frequencies["frequency"].to_numpy(), np.array([2, 0, 1, 0])[codes]
    )
    expected = np.bincount(
        row % WEIGHT_PERIOD, dosages * (row % 100 != 99), WEIGHT_PERIOD
    ) @ simulate_weights(model_count)
    scores = pl.scan_delta(str(directory / f"scores{model_count}/scores"))
    actual = scores.filter(sample=sample_count - 1).sort("model_index").collect()["score"].to_numpy()
    return (
        abs(actual - expected).max() / scores.filter(model_index=0).select(pl.std("score")).collect().item()
    )


def main() -> None:
    sizes = ["50000x100000", "500000x100000", "2000x1100000", "2000x11000000"]
    options = parse_arguments(
        __doc__,
        sizes=sizes,
        models=[1, 100],
        format="bed",
        route="direct",
        cores=CORE_COUNT,
        files=0,
        keep=0,
        child="",
    )
    if options.child:
        return measure_steps(options)
    if options.cores != CORE_COUNT:
        os.environ["PYSPARK_SUBMIT_ARGS"] = f"--conf spark.default.parallelism={options.cores} pyspark-shell"
    write_inputs(options.data / WARM_UP_SIZE, options)
    for name in options.sizes:
        write_inputs(options.data / name, options)
        command, start = [sys.executable, *sys.argv, "--child", name], time.perf_counter()
        with (
            PeakMemoryMonitor() as memory_monitor,
            subprocess.Popen(command, stdout=subprocess.PIPE) as child,
        ):
            for reported_size, output_name, measurements in map(json.loads, child.stdout):
                if reported_size == name:
                    print_measurements(
                        f"{name}, {output_name}",
                        **measurements,
                        worker_gb=memory_monitor.worker_gb,
                        python_gb=memory_monitor.python_gb,
                        with_jvm_gb=memory_monitor.driver_gb,
                    )
                memory_monitor.worker_gb = memory_monitor.driver_gb = memory_monitor.python_gb = 0
        if child.returncode:
            sys.exit(child.returncode)
        print_measurements(name, whole_process=time.perf_counter() - start)
        if options.format == "bed":
            print_measurements(
                name,
                error=max(
                    compute_max_error(options.data / name, model_count) for model_count in options.models
                ),
            )
        if not options.keep:
            clear_directory(options.data / name)


if __name__ == "__main__":
    main()
