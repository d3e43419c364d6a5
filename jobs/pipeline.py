"""Entry script for a scheduled job: `spark-submit [Spark options] jobs/pipeline.py PIPELINE.toml`."""

import sys

from prs_spark.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
