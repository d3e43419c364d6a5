"""Real servers, on the loopback address or in a network namespace of the test."""

import json
import socket
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pyspark
from processes import start_process

from prs_spark.runtime.embedded_session import DELTA_SETTINGS
from prs_spark.runtime.jars import find_java, get_delta_jars

HOST = "127.0.0.1"
SPARK_HOME = Path(pyspark.__file__).parent
SPARK_SUBMIT = SPARK_HOME / "bin/spark-submit"
FAST_JVM_START_OPTION = "-XX:TieredStopAtLevel=1"
# These are the only source of credentials, so no client queries an instance metadata service.
DUMMY_AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def find_free_ports(count):
    """Return `count` distinct unused TCP ports on the loopback address."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} s."
        time.sleep(0.05)
    return result


def is_port_listening(port):
    with closing(socket.socket()) as probe:
        return probe.connect_ex((HOST, port)) == 0


def to_conf_arguments(settings):
    """Convert `settings` to the --conf arguments of spark-submit."""
    return [argument for key, value in settings.items() for argument in ("--conf", f"{key}={value}")]


def get_jars_argument():
    """Return the paths of Delta's jars, as the value of --jars."""
    return ",".join(map(str, get_delta_jars(find_java())))


@contextmanager
def start_standalone_cluster(directory):
    """Start a master and two single-core workers. Yield the master's URL and the workers' processes."""
    port, *web_ui_ports = find_free_ports(4)
    url, launcher = f"spark://{HOST}:{port}", SPARK_HOME / "bin/spark-class"
    environment = {
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_DAEMON_JAVA_OPTS": f"{FAST_JVM_START_OPTION} -Dspark.master.rest.enabled=false",
    }
    with ExitStack() as stack:

        def start_daemon(name, class_name, *options):
            command = [
                launcher,
                f"org.apache.spark.deploy.{class_name}",
                "--host",
                HOST,
                "--webui-port",
                web_ui_ports.pop(),
            ]
            daemon_environment = environment | {"SPARK_LOCAL_DIRS": str(directory / f"{name}-scratch")}
            return stack.enter_context(
                start_process(directory / f"{name}.log", *command, *options, **daemon_environment)
            )

        start_daemon("master", "master.Master", "--port", port)
        wait_until(lambda: is_port_listening(port))
        workers = [
            start_daemon(name, "worker.Worker", "-c", 1, "-m", "4g", "-d", directory / name, url)
            for name in "ab"
        ]
        wait_until(lambda: (directory / "master.log").read_text().count("Registering worker") == 2)
        yield url, workers


@contextmanager
def start_connect_server(directory, **extra_settings):
    """Start a Spark Connect server with Delta and `extra_settings`, and yield its URL."""
    (port,) = find_free_ports(1)
    settings = (
        DELTA_SETTINGS
        | extra_settings
        | {
            "spark.connect.grpc.binding.address": HOST,
            "spark.connect.grpc.binding.port": port,
            "spark.driver.host": HOST,
            "spark.ui.enabled": "false",
            "spark.local.dir": directory,
            "spark.log.level": "WARN",
            "spark.driver.extraJavaOptions": FAST_JVM_START_OPTION,
        }
    )
    command = [
        SPARK_SUBMIT,
        "--master",
        "local[2]",
        "--driver-memory",
        "2g",
        "--jars",
        get_jars_argument(),
        *to_conf_arguments(settings),
    ]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    with start_process(directory / "server.log", *command, SPARK_HOME=str(SPARK_HOME)):
        wait_until(lambda: is_port_listening(port))
        yield f"sc://{HOST}:{port}"


@contextmanager
def start_s3_server(directory, weed_executable, machine=None):
    """Start SeaweedFS, which accepts only the dummy credentials, and yield its S3 URL.

    If `machine` is given, the server runs on it, and `directory` must be `machine.directory`.
    """
    host, prefix, is_listening = (
        (machine.address, machine.command_prefix, machine.is_listening)
        if machine
        else (HOST, [], is_port_listening)
    )
    port_options = [
        f"{service}.port{suffix}"
        for service in ("s3", "master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    ports = find_free_ports(len(port_options))
    credentials = {
        "accessKey": DUMMY_AWS_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "secretKey": DUMMY_AWS_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
    }
    user = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    options = dict(zip(port_options, ports, strict=True)) | {
        "ip": host,
        "dir": machine.mount_point if machine else directory,
        "s3.config": "users.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 100,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    with start_process(
        directory / "weed.log", *prefix, weed_executable, "server", "-s3", *flags, **DUMMY_AWS_ENVIRONMENT
    ):
        wait_until(lambda: is_listening(ports[0]))
        yield f"http://{host}:{ports[0]}"
