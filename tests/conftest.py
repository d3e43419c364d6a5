import os
import tarfile
from pathlib import Path

import pytest

from prs_spark.datasets import shard_scan
from prs_spark.runtime.local_executor import LocalExecutor

os.environ["PRS_SPARK_PROGRESS"] = "0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that uses the Spark session, as a fixture or through the parameter `route`."""
    for item in items:
        session_fixture = getattr(item, "callspec", None) and item.callspec.params.get("route")
        if {"spark", "spark_backend"} & {*item.fixturenames, session_fixture}:
            item.add_marker(pytest.mark.jvm)
            # One xdist worker runs all of them, so that only one session is started.
            item.add_marker(pytest.mark.xdist_group("jvm"))


@pytest.fixture(scope="session")
def executor():
    """The local executor, which needs no JVM."""
    return LocalExecutor()


@pytest.fixture(scope="session")
def spark():
    """The shared embedded Spark session."""
    from prs_spark.runtime.embedded_session import start_embedded_session

    # On test-sized data, JIT optimisation and code generation cost more time than they save.
    session = start_embedded_session(["-XX:TieredStopAtLevel=1"])
    session.conf.set("spark.sql.codegen.factoryMode", "NO_CODEGEN")
    return session


@pytest.fixture
def spark_backend(spark):
    """The Spark session with direct I/O disabled, so that Spark reads and writes all tables."""
    spark.conf.set("spark.prs.directIO", "false")
    yield spark
    spark.conf.unset("spark.prs.directIO")


@pytest.fixture
def force_distributed_plan(monkeypatch):
    """A function that makes the planners use several tasks and the exchange store even for small inputs."""

    def patch_thresholds():
        for name, value in {
            "planning.rates.TASK_SECONDS": 1e-15,
            "planning.rates.DELTA_SCAN_SECONDS": 1e-15,
            "planning.rates.STAGE_SECONDS": 0,
            "planning.rates.SHUFFLED_BYTE_SECONDS": 0,
            "planning.rates.VARIANT_READ_SECONDS": 0,
            "planning.rates.VARIANT_FILTER_SECONDS": 0,
            "planning.matching._BYTES_PER_VARIANT": 0,
            "planning.scoring._MIN_TILE_VARIANTS": 8,
            "planning.matching.MIN_DISTRIBUTED_SECONDS": 0,
            "planning.matching.MAX_SPLIT_ROWS": 300,
            "store.exchange.MAX_INLINE_BYTES": 0,
            "store.exchange._MAX_COLLECT_BYTES": 0,
            "engine.scoring.summation._TERM_RANGE_BYTE_LIMITS": (20_000, 20_000),
            "engine.scoring.target._VARIANTS_PER_CHUNK": 500,
            "engine.importers.weights._MAX_INLINE_BYTES": -1,
            "engine.importers.scoring_files._MIN_BYTES_PER_SPLIT": 1,
            "datasets.genotype_counts._MAX_DRIVER_SHARD_VARIANTS": 0,
            "engine.evaluation.score_source._MAX_CACHED_VALUES": 0,
            "engine.evaluation.score_source._VALUES_PER_READ": 1,
        }.items():
            monkeypatch.setattr(f"prs_spark.{name}", value)

    return patch_thresholds


@pytest.fixture
def small_shards(monkeypatch):
    """Limit a shard to 48 samples."""
    monkeypatch.setattr(shard_scan, "MAX_SHARD_SAMPLES", 48)


@pytest.fixture(scope="session")
def public():
    """The directory of public data sets. Skips the test if PRS_SPARK_PUBLIC_DATA is unset."""
    directory = os.environ.get("PRS_SPARK_PUBLIC_DATA")
    if not directory:
        pytest.skip("PRS_SPARK_PUBLIC_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture
def format1(tmp_path, monkeypatch):
    """Extract the stored datasets of format version 1 into the working directory."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).parent / "stored/format1.tar.gz") as tar:
        tar.extractall(filter="data")
