"""`score` of a stored cohort on each executor and backend, compared with plink2 and gnomon.

The local executor is timed as a whole process, like those tools, on the same cores. Spark is timed as a step
in a warm session. gnomon is skipped above 16 models, where it is much slower than plink2.
"""

from pathlib import Path

import numpy as np
from cohorts import write_bed, write_weights
from common import (
    PeakMemoryMonitor,
    clear_directory,
    get_machine_cpu_seconds,
    parse_arguments,
    print_measurements,
    time_prs_spark,
    warm_page_cache,
)
from scoring import ReferenceScorers, time_score_step

import prs_spark


def time_local_process(cohort: Path, weights: Path, run_count: int) -> dict[str, float]:
    """Return the median seconds of a whole process, its busy cores, and its peak memory in a further run."""
    command = ["score", cohort, "--weights", weights, "--out"]
    warm_page_cache(cohort)
    with PeakMemoryMonitor() as memory_monitor:
        time_prs_spark(*command, clear_directory(cohort.with_name("scores")))
    cpu_before = get_machine_cpu_seconds()
    times = [time_prs_spark(*command, clear_directory(cohort.with_name("scores"))) for _ in range(run_count)]
    busy_cores = (get_machine_cpu_seconds() - cpu_before) / sum(times)
    return {"process": float(np.median(times)), "busy_cores": busy_cores, "peak_gb": memory_monitor.total_gb}


def main() -> None:
    options = parse_arguments(
        __doc__,
        samples=131_072,
        variants=131_072,
        models=[1, 16, 128],
        runs=3,
        parts=["local", "peers", "spark"],
    )
    data_directory = options.data
    executor = prs_spark.LocalExecutor()
    bed = write_bed(
        data_directory / f"{options.samples}x{options.variants}.bed", options.samples, options.variants
    )
    cohort = data_directory / f"cohort_{bed.stem}"
    if not cohort.exists():
        prs_spark.import_genotypes(executor, bed, out=cohort)
    peers = ReferenceScorers(bed, options.samples)
    weights_files = {}
    for model_count in options.models:
        weights_files[model_count] = weights_file = data_directory / f"models{model_count}.txt"
        if not weights_file.with_suffix("").exists():
            prs_spark.import_weights(
                executor,
                write_weights(weights_file, options.variants, model_count),
                out=weights_file.with_suffix(""),
            )

    for model_count, weights_file in weights_files.items() if "local" in options.parts else ():
        measurements = time_local_process(cohort, weights_file.with_suffix(""), options.runs)
        measurements["step"], scores = time_score_step(
            executor, cohort, weights_file.with_suffix(""), options.runs
        )
        if "peers" in options.parts:
            peer_seconds = peers.time_scoring(weights_file, model_count)
            measurements |= peer_seconds | {
                "times_as_fast": min(peer_seconds.values()) / measurements["process"]
            }
            measurements["disagreement"] = peers.compute_disagreement(scores)
        print_measurements(f"{model_count} models, local", **measurements)

    if "spark" in options.parts:
        spark = prs_spark.get_session()
        for backend in ("Arrow", "Spark"):
            spark.conf.set("spark.prs.directIO", backend == "Arrow")
            time_score_step(spark, cohort, weights_files[options.models[0]].with_suffix(""), 2)  # JIT warm-up
            for model_count, weights_file in weights_files.items():
                seconds, _ = time_score_step(spark, cohort, weights_file.with_suffix(""), options.runs)
                print_measurements(f"{model_count} models, Spark with the {backend} backend", step=seconds)


if __name__ == "__main__":
    main()
