"""The local Spark session that prs-spark starts if no other session exists."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from prs_spark import temporary
from prs_spark.errors import InputError
from prs_spark.runtime.jars import describe_address_space_limit, find_java, get_delta_jars
from prs_spark.runtime.machine import get_machine_core_count, get_machine_memory_bytes

DELTA_SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}

# Delay the optimising JIT compiler: it takes CPU from short jobs, and helps only the JVM's hot row loops.
_JIT_COMPILER_OPTIONS = [
    "-XX:Tier4InvocationThreshold=300000",
    "-XX:Tier4MinInvocationThreshold=30000",
    "-XX:Tier4CompileThreshold=600000",
    "-XX:Tier4BackEdgeThreshold=800000",
]


def start_submitted_session() -> SparkSession:
    """Return the session of the JVM that spark-submit started, with Delta enabled."""
    SparkContext._ensure_initialized()  # SparkConf sees spark-submit's settings only after this
    submitted_conf = SparkConf()
    builder = SparkSession.builder.appName(submitted_conf.get("spark.app.name", "prs-spark"))
    defaults = {key: value for key, value in DELTA_SETTINGS.items() if not submitted_conf.contains(key)}
    return builder.config(map=dict(defaults)).getOrCreate()


def start_embedded_session(java_compiler_options: Sequence[str] = _JIT_COMPILER_OPTIONS) -> SparkSession:
    """Start a local session that listens on loopback only, and ends with this process."""
    jars = get_delta_jars(find_java())
    core_count = get_machine_core_count()
    # Most of the memory is left to the Python workers, which do the arithmetic.
    heap_megabytes = max(1024, min(get_machine_memory_bytes() >> 22, 1024 + 256 * core_count))
    temporary_directory = temporary.create_directory()
    atexit.register(temporary.remove_directory, temporary_directory)
    java_options = [
        "-XX:+UseParallelGC",
        f"-Xmn{heap_megabytes // 6}m",  # the young generation is always filled, the old only on demand
        *java_compiler_options,
        "-XX:ReservedCodeCacheSize=256m",
        "-XX:-UsePerfData",
        f'-Djava.io.tmpdir="{temporary_directory}"',
        f"-Dlog4j2.configurationFile={Path(__file__).with_name('quiet.properties').as_uri()}",
    ]
    settings = {
        **DELTA_SETTINGS,
        "spark.master": f"local[{os.environ.get('PRS_SPARK_CORES', core_count)}]",
        "spark.app.name": "prs-spark",
        "spark.driver.memory": os.environ.get("PRS_SPARK_DRIVER_MEMORY", f"{heap_megabytes}m"),
        "spark.driver.maxResultSize": "0",
        "spark.memory.fraction": "0.3",  # broadcast weights would fill the heap, and are on disk anyway
        "spark.driver.extraClassPath": os.pathsep.join(map(str, jars)),
        "spark.driver.extraJavaOptions": " ".join(java_options),
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.local.dir": temporary_directory,
        "spark.sql.warehouse.dir": f"{temporary_directory}/warehouse",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": str(2 * core_count),
        "spark.databricks.delta.snapshotPartitions": "1",
        # Delta's queries repeat. Their compiled code is reused only under a single class loader.
        "spark.sql.codegen.cache.maxEntries": "1000",
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.sql.maxConcurrentOutputFileWriters": "2",  # avoids a sort by the constant `part`
        "spark.buffer.size": str(1 << 20),
        "spark.sql.parquet.columnarReaderBatchSize": "128",
        "spark.sql.execution.arrow.maxBytesPerBatch": str(32 << 20),
    }
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    # The JVM keeps the standard error that it starts with, and prints notices that no logger controls.
    log_path = Path(temporary_directory, "jvm.log")
    original_stderr = os.dup(2)
    try:
        with log_path.open("wb") as log_file:
            os.dup2(log_file.fileno(), 2)
        spark = SparkSession.builder.config(map=dict(settings)).getOrCreate()
    except Exception as error:
        output = log_path.read_text(errors="replace").strip()[-600:]
        advice = "Check JAVA_HOME, PRS_SPARK_CORES and PRS_SPARK_DRIVER_MEMORY."
        raise InputError(
            f"Spark did not start: {output or error}\n{describe_address_space_limit() or advice}"
        ) from error
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
    atexit.register(_stop_jvm, spark, spark.sparkContext._gateway)
    return spark


def _stop_jvm(spark: SparkSession, gateway: Any) -> None:
    """Stop the JVM before its temporary directory is removed, since it could otherwise write there again."""
    with suppress(Exception):  # an interrupt reaches the JVM too, which may be gone already
        spark.stop()
    gateway.shutdown()
    gateway.proc.kill()
    gateway.proc.wait()
