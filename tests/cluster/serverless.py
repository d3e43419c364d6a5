"""Run a command, or code after -c, with the APIs that serverless compute lacks disabled."""

import sys

from pyspark.errors import AnalysisException
from pyspark.sql.connect.conf import RuntimeConf
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

from prs_spark.cli import main

_original_conf_get = RuntimeConf.get


def raise_unavailable(*_, **__):
    raise AnalysisException("[CONFIG_NOT_AVAILABLE] This is not available on serverless compute.")


def get_restricted_conf(conf, key, *default):
    """Return the setting `key`, or raise if serverless compute does not expose it."""
    if key.startswith(("spark.prs", "spark.databricks", "spark.sql.sources")):
        raise_unavailable()
    return _original_conf_get(conf, key, *default)


if __name__ == "__main__":
    RuntimeConf.get = get_restricted_conf
    RuntimeConf.set = RuntimeConf.unset = raise_unavailable
    SparkSession.addArtifacts = SparkSession.addArtifact = raise_unavailable
    DataFrame.cache = DataFrame.persist = DataFrame.checkpoint = DataFrame.localCheckpoint = raise_unavailable
    if sys.argv[1] == "-c":
        exec(sys.argv[2], {"__name__": "__main__"})
    else:
        main(sys.argv[1:])
