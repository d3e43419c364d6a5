"""A driver and two workers with separate networks and data directories, which share only an S3 server."""

import os
import shutil
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from namespaces import create_machines
from processes import PROJECT_ROOT, read_scores, run_checked, start_process
from servers import (
    DUMMY_AWS_ENVIRONMENT,
    FAST_JVM_START_OPTION,
    SPARK_HOME,
    SPARK_SUBMIT,
    start_s3_server,
    to_conf_arguments,
    wait_until,
)
from support import make_variant_table, simulate_dosages, write_bed, write_weights

WEED_EXECUTABLE = shutil.which("weed")
MASTER_PORT = 7077
PIPELINE = """
folder = "s3://biobank/out"
[steps.cohort]
command = "import-genotypes"
files = "s3://biobank/in/cohort.bed"
[steps.scores]
command = "score"
cohort = "@cohort"
weights = "s3://biobank/in/weights.txt"
[steps.table]
command = "export"
dataset = "@scores"
out = "s3://biobank/out/scores.tsv"
"""
# The rates make even this small cohort take several tasks, and all temporary data goes through the bucket.
DRIVER_SCRIPT = """
import os, prs_spark
from pyarrow import fs
from prs_spark.planning import rates, scoring
from prs_spark.store import exchange

rates.TASK_SECONDS = 1e-15
rates.STAGE_SECONDS = 0
scoring._MIN_TILE_VARIANTS = 8
exchange.MAX_INLINE_BYTES = 0
endpoint = os.environ["AWS_ENDPOINT_URL"]
s3 = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)
s3.create_dir("biobank/in")
fs.copy_files(os.path.abspath("inputs"), "biobank/in", destination_filesystem=s3)
prs_spark.run(prs_spark.get_session(), "s3://biobank/in/pipeline.toml")
fs.copy_files("biobank/out/scores.tsv", os.path.abspath("scores.tsv"), source_filesystem=s3)
with open("objects.txt", "w") as listing:
    for entry in s3.get_file_info(fs.FileSelector("biobank/out", recursive=True)):
        if entry.is_file:
            print(entry.path, file=listing)
"""
pytestmark = pytest.mark.skipif(
    not (WEED_EXECUTABLE and shutil.which("ip") and os.geteuid() == 0),
    reason="needs SeaweedFS's weed, iproute2 and root",
)


def test_scores_are_exact_when_machines_share_only_s3(tmp_path, tmp_path_factory):
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, 400, 300)
    weights = rng.normal(size=400)
    machine_names = ["storage", "driver", "worker1", "worker2"]
    with ExitStack() as stack:
        storage, driver, *workers = stack.enter_context(
            create_machines(machine_names, tmp_path, tmp_path_factory.getbasetemp())
        )
        input_directory = driver.directory / "inputs"
        input_directory.mkdir()
        write_bed(input_directory / "cohort", dosages)
        write_weights(input_directory / "weights.txt", make_variant_table(400), weights)
        (input_directory / "pipeline.toml").write_text(PIPELINE)
        (driver.directory / "driver.py").write_text(DRIVER_SCRIPT)
        s3_url = stack.enter_context(start_s3_server(storage.directory, WEED_EXECUTABLE, storage))
        master_url = f"spark://{driver.address}:{MASTER_PORT}"
        java_options = f"{FAST_JVM_START_OPTION} -XX:-UsePerfData -Djava.io.tmpdir={driver.mount_point}"

        def build_environment(machine):
            return DUMMY_AWS_ENVIRONMENT | {
                "AWS_ENDPOINT_URL": s3_url,
                "PYTHONPATH": str(PROJECT_ROOT),
                "SPARK_HOME": str(SPARK_HOME),
                "SPARK_LOCAL_IP": machine.address,
                "SPARK_LOCAL_HOSTNAME": machine.address,
                "SPARK_DAEMON_JAVA_OPTS": f"{java_options} -Dspark.master.rest.enabled=false",
            }

        def start_daemon(machine, class_name, *options):
            command = [SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{class_name}", *options]
            log_path = machine.directory / "daemon.log"
            stack.enter_context(
                start_process(log_path, *machine.command_prefix, *command, **build_environment(machine))
            )

        start_daemon(driver, "master.Master", "--port", MASTER_PORT)
        wait_until(lambda: driver.is_listening(MASTER_PORT))
        for worker in workers:
            start_daemon(
                worker, "worker.Worker", "-c", 1, "-m", "1g", "-d", worker.mount_point / "work", master_url
            )
        settings = {
            "spark.pyspark.python": sys.executable,
            "spark.executor.extraJavaOptions": java_options,
            "spark.cores.max": 2,
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.scheduler.maxRegisteredResourcesWaitingTime": "180s",
            "spark.ui.enabled": "false",
        }
        # Without Delta's jars and Hadoop's S3 connector, Spark can only schedule.
        submit_command = [
            SPARK_SUBMIT,
            "--master",
            master_url,
            "--driver-java-options",
            java_options,
            *to_conf_arguments(settings),
        ]
        run_checked(
            tmp_path / "driver.log",
            *driver.command_prefix,
            *submit_command,
            "driver.py",
            **build_environment(driver),
        )

    actual_scores = read_scores(driver.directory / "scores.tsv")

    assert actual_scores["IID"].to_list() == [f"s{index}" for index in range(300)]
    np.testing.assert_allclose(actual_scores["weights"], weights @ dosages, atol=1e-5)
    for worker in workers:
        assert "Finished task" in "".join(
            log_path.read_text() for log_path in worker.directory.glob("work/*/*/stderr")
        )

    object_listing = (driver.directory / "objects.txt").read_text()

    assert "/scores/scores/_delta_log/" in object_listing
    assert "/_work/" not in object_listing
    assert "/_prs_spark_" not in object_listing
