"""The driver's memory and serial time in `gwas`, `ld` and `fit`, at a biobank's variant count.

The input is the cohort from `rehearsal.py --sizes 2000x11000000 --keep 1`, and tasks are planned for --cores.
The driver's cost barely depends on the sample count or the size of LD blocks. To finish on two cores, the
panel has 500 samples, and blocks of 256 variants without links between them.
"""

from functools import partial

import numpy as np
import polars as pl
import psutil
from cohorts import make_variant_table
from common import (
    PeakMemoryMonitor,
    SparkStageMonitor,
    clear_directory,
    parse_arguments,
    print_measurements,
    time_call,
)

import prs_spark
from prs_spark.engine.ld import blocks


def write_inputs(directory, cohort) -> None:
    """Write the panel's sample list, a random phenotype and the LD block boundaries."""
    samples = cohort.read_samples().select(FID="fid", IID="iid")
    samples[:500].write_csv(directory / "panel.tsv", separator="\t")
    y = np.random.default_rng(0).normal(size=len(samples))
    samples.with_columns(y=y).write_csv(directory / "y.tsv", separator="\t")
    block_starts = make_variant_table(cohort.meta.variants).gather_every(256)
    chrom, pos = block_starts.columns[:2]
    stop = pl.col(pos).shift(-1).over(chrom).fill_null(pl.col(pos) + 1)
    block_starts.select(chrom, pos, stop=stop).write_csv(
        directory / "blocks.bed", separator="\t", include_header=False
    )


def main() -> None:
    options = parse_arguments(
        __doc__, size="2000x11000000", cores=64, route="direct", steps=["gwas", "ld", "fit"], grid=1, tune=0
    )
    directory, spark = options.data / options.size, prs_spark.get_session()
    write_inputs(directory, prs_spark.info(spark, directory / "cohort"))
    spark.conf.set("spark.prs.directIO", options.route == "direct")
    spark.conf.set("spark.prs.parallelism", options.cores)
    blocks.find_link_starts = lambda positions, boundaries, chromosome_starts: boundaries
    h2 = np.linspace(0.1, 0.9, options.grid)
    steps = {
        "gwas": partial(prs_spark.gwas, spark, directory / "cohort", pheno=directory / "y.tsv", trait="y"),
        "ld": partial(
            prs_spark.ld,
            spark,
            directory / "cohort",
            keep=directory / "panel.tsv",
            blocks=directory / "blocks.bed",
        ),
        "fit": partial(
            prs_spark.fit, spark, method="ridge", h2=h2, sumstats=directory / "gwas", ld=directory / "ld"
        ),
    }
    if options.tune:
        tuning = {
            "tune": directory / "cohort",
            "pheno": directory / "y.tsv",
            "trait": "y",
            "allow_overlap": True,
        }
        steps["fit"] = partial(steps["fit"], **tuning)
    for name in options.steps:
        with (
            PeakMemoryMonitor(driver_process=psutil.Process()) as memory_monitor,
            SparkStageMonitor(spark) as stages,
        ):
            elapsed_seconds = time_call(partial(steps[name], out=clear_directory(directory / name)))
        print_measurements(
            name,
            seconds=elapsed_seconds,
            driver_seconds=elapsed_seconds - stages.busy_seconds,
            passes=len(stages.task_counts),
            max_tasks=max(stages.task_counts),
            shuffled_gb=sum(stages.shuffled_bytes) / 1e9,
            worker_gb=memory_monitor.worker_gb,
            python_gb=memory_monitor.python_gb,
            with_jvm_gb=memory_monitor.driver_gb,
        )


if __name__ == "__main__":
    main()
