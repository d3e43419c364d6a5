import pytest
from support import write_delimited

import prs_spark
from prs_spark.errors import SparkRequiredError


def test_info_requires_spark_when_table_has_collated_strings(executor, tmp_path):
    """The table must not be reported as corrupt."""
    weights_path = write_delimited(tmp_path / "w.txt", "rs1 A 1")
    prs_spark.import_weights(executor, weights_path, out=tmp_path / "weights")
    commit_path = min((tmp_path / "weights/weights/_delta_log").glob("*.json"))
    commit_path.write_text(
        commit_path.read_text().replace('\\"string\\"', '\\"string collate UTF8_BINARY\\"')
    )
    moved_path = (tmp_path / "weights").rename(tmp_path / "moved")  # to a path whose log is not cached

    with pytest.raises(SparkRequiredError):
        prs_spark.info(executor, moved_path)
