"""Choosing the executor, and finding or starting the Spark session. pyspark is imported on demand."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from prs_spark.runtime.executor import Executor, Session
from prs_spark.runtime.local_executor import LocalExecutor

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

type ExecutorName = Literal["auto", "local", "spark"]

_CONNECT_VARIABLES = ("SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION")
_SUBMIT_VARIABLE = "PYSPARK_GATEWAY_PORT"
_CONFIGURATION_VARIABLES = ("SPARK_CONF_DIR", "HADOOP_CONF_DIR", "YARN_CONF_DIR", "PYSPARK_SUBMIT_ARGS")
_JAVA_OPTION_VARIABLES = ("SPARK_SUBMIT_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")


def get_session() -> "SparkSession":
    """Return the running session, the one that spark-submit or SPARK_REMOTE provides, or a new local one."""
    from pyspark.sql import SparkSession

    from prs_spark.runtime.embedded_session import start_embedded_session, start_submitted_session

    if active := SparkSession.getActiveSession():
        return active
    if any(name in os.environ for name in _CONNECT_VARIABLES):
        return SparkSession.builder.getOrCreate()
    return start_submitted_session() if _SUBMIT_VARIABLE in os.environ else start_embedded_session()


def as_executor(session: Session) -> Executor:
    """Return the executor that runs tasks on `session`, which is a Spark session or already an executor."""
    if isinstance(session, Executor):
        return session
    from prs_spark.runtime.spark_executor import SparkExecutor

    return SparkExecutor(session)


def create_executor(name: ExecutorName) -> Executor:
    """Return the executor for the option --executor."""
    if name == "spark" or (name == "auto" and is_spark_configured()):
        return as_executor(get_session())
    return LocalExecutor()


def is_spark_configured() -> bool:
    """Return whether a Spark session is running or provided, or settings exist that may name a cluster."""
    if "pyspark.sql" in sys.modules and sys.modules["pyspark.sql"].SparkSession.getActiveSession():
        return True
    pyspark_spec = find_spec("pyspark")
    package_directory = Path(pyspark_spec.origin).parent if pyspark_spec and pyspark_spec.origin else None
    spark_home = os.environ.get("SPARK_HOME") or package_directory
    return (
        any(name in os.environ for name in (*_CONNECT_VARIABLES, _SUBMIT_VARIABLE, *_CONFIGURATION_VARIABLES))
        or any("-Dspark." in os.environ.get(name, "") for name in _JAVA_OPTION_VARIABLES)
        or (spark_home is not None and Path(spark_home, "conf/spark-defaults.conf").exists())
    )
