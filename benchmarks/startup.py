"""Whole-process times on a tiny cohort, compared with a minimal Spark session that runs one Arrow task."""

import compileall
import sys
from pathlib import Path

import numpy as np
from cohorts import write_bed, write_weights
from common import (
    CORE_COUNT,
    clear_directory,
    parse_arguments,
    print_measurements,
    time_process,
    time_prs_spark,
)

import prs_spark

MINIMAL_SPARK_SCRIPT = f"""
import os, sys
from pyspark.sql import SparkSession
os.environ["PYSPARK_PYTHON"] = sys.executable
settings = dict.fromkeys(["spark.driver.host", "spark.driver.bindAddress"], "127.0.0.1")
settings["spark.ui.enabled"] = False
builder = SparkSession.builder.master("local[{CORE_COUNT}]").config(map=settings)
builder.getOrCreate().range(0, 1, 1, 1).mapInArrow(lambda batches: batches, "id long").toArrow()
"""


def main() -> None:
    options = parse_arguments(__doc__, runs=5)
    data_directory = options.data
    compileall.compile_dir(Path(prs_spark.__file__).parent, quiet=1)  # as pip does
    time_prs_spark(
        "import-genotypes",
        write_bed(data_directory / "tiny.bed", 1024, 4096),
        "--out",
        clear_directory(data_directory / "tiny"),
    )
    time_prs_spark(
        "import-weights",
        write_weights(data_directory / "tiny.txt", 4096, 1),
        "--out",
        clear_directory(data_directory / "weights"),
    )
    commands = {
        "bare": lambda: time_process(sys.executable, "-c", MINIMAL_SPARK_SCRIPT),
        "score": lambda: time_prs_spark(
            "score",
            data_directory / "tiny",
            "--weights",
            data_directory / "weights",
            "--out",
            clear_directory(data_directory / "scores"),
        ),
        "help": lambda: time_prs_spark("--help"),
        "info": lambda: time_prs_spark("info", data_directory / "scores"),
        "export": lambda: time_prs_spark(
            "export", data_directory / "scores", "--out", data_directory / "scores.tsv", "--overwrite"
        ),
    }
    times = [[command() for command in commands.values()] for _ in range(options.runs)]
    print_measurements("median seconds", **dict(zip(commands, np.median(times, axis=0), strict=True)))


if __name__ == "__main__":
    main()
