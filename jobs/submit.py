"""Entry script for spark-submit: `spark-submit [Spark options] jobs/submit.py COMMAND [options]`."""

from prs_spark.cli import main

if __name__ == "__main__":
    main()
