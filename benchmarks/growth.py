"""Scaling of `fit --method plr`, at sizes proportional to 350,000 samples x 656,000 variants.

Each segment of 4,000 variants is resampled with replacement from the 28,000 samples of penalised.py. Each
size is solved on the driver, and then by tasks that are planned for --cores.
"""

from functools import partial

import numpy as np
import psutil
from coalescent import SAMPLE_COUNTS_BY_GROUP, CoalescentStudy
from common import (
    CORE_COUNT,
    PeakMemoryMonitor,
    SparkStageMonitor,
    clear_directory,
    parse_arguments,
    print_measurements,
    time_call,
)

import prs_spark
from prs_spark.kernels.genotype_matrix import PackedGenotypes


def resample_study(study: CoalescentStudy, sample_count: int, variant_count: int) -> CoalescentStudy:
    """Return a study with `sample_count` GWAS samples, drawn independently for each 4,000 variants."""
    rng, sample_count = np.random.default_rng(0), sample_count + sum(SAMPLE_COUNTS_BY_GROUP.values())
    segments = [
        study.genotypes.select_rows(slice(start, start + 4000)) for start in range(0, variant_count, 4000)
    ]
    calls = np.vstack(
        [
            genotypes.select_samples(rng.integers(genotypes.sample_count, size=sample_count)).data
            for genotypes in segments
        ]
    )
    return CoalescentStudy(
        study.directory, study.sites[:variant_count], PackedGenotypes(calls[:variant_count], 2, sample_count)
    )


def main() -> None:
    sizes = ["13340x25000", "26680x50000", "53360x100000"]
    options = parse_arguments(
        __doc__, sizes=sizes, solvers=["driver", "tasks"], cores=CORE_COUNT, route="direct"
    )
    directory, spark = options.data / "study100000_20000_1", prs_spark.get_session()
    spark.conf.set("spark.prs.directIO", options.route == "direct")
    source_study = CoalescentStudy.simulate(directory, 100_000, 20_000, 1, 10_000_000)
    for size in ["2000x4000", *options.sizes]:  # the first size warms up the workers and kernels
        sample_count, variant_count = map(int, size.split("x"))
        study = resample_study(source_study, sample_count, variant_count)
        h2 = min(
            0.4, 0.4 * (350_000 / sample_count) * (variant_count / 656_000)
        )  # same power as at full size
        sample_slice, (genetic_values, y) = study.get_sample_slice("gwas"), study.simulate_trait("2%", h2, 1)
        cohort = prs_spark.import_genotypes(
            spark, study.write_bed("big", sample_slice), out=clear_directory(directory / "big")
        )
        inputs = {
            "method": "plr",
            "train": cohort,
            "pheno": study.write_pheno("big", y, sample_slice),
            "trait": "y",
        }
        for solver in options.solvers:
            spark.conf.set("spark.prs.parallelism", options.cores if size in options.sizes else CORE_COUNT)
            fit = partial(prs_spark.fit, spark, memory=20 if solver == "driver" else 0, **inputs)
            with (
                PeakMemoryMonitor(driver_process=psutil.Process()) as memory_monitor,
                SparkStageMonitor(spark) as stages,
            ):
                elapsed_seconds = time_call(partial(fit, out=clear_directory(directory / "weights")))
            weights = study.read_weights(prs_spark.info(spark, directory / "weights"))
            if size in options.sizes:
                print_measurements(
                    f"{size}, {solver}",
                    step=elapsed_seconds,
                    task_seconds=stages.task_seconds,
                    driver_seconds=elapsed_seconds - stages.busy_seconds,
                    passes=len(stages.task_counts),
                    max_tasks=max(stages.task_counts),
                    weights=np.count_nonzero(weights),
                    accuracy=study.compute_accuracy({"plr": weights}, genetic_values)["plr"],
                    worker_gb=memory_monitor.worker_gb,
                    python_gb=memory_monitor.python_gb,
                )


if __name__ == "__main__":
    main()
