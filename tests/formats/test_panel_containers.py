"""LDpred2's map, and the legacy layout of VIPRS."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest
import rdata

from prs_spark import InputError
from prs_spark.formats.panels import open_panel
from prs_spark.formats.panels.rds_frame import read_rds_columns


@pytest.mark.parametrize("format_version", [2, 3])
def test_read_rds_columns_returns_written_data_frame(tmp_path, format_version):
    frame = pd.DataFrame(
        {
            "pos": pd.array([5, None, 7], "Int32"),
            "af": [0.25, np.nan, 1e-9],
            "rsid": pd.array(["rs1", None, ""], "string"),
            "a1": pd.Categorical(["G", "A", "G"]),
        }
    )
    rdata.write_rds(tmp_path / "map.rds", frame, format_version=format_version)

    actual_columns = read_rds_columns(str(tmp_path / "map.rds"))

    assert {name: column.to_list() for name, column in actual_columns.items()} == {
        "pos": [5, None, 7],
        "af": [0.25, None, 1e-9],
        "rsid": ["rs1", None, ""],
        "a1": ["G", "A", "G"],
    }


def test_read_rds_columns_rejects_file_truncated_at_any_length(tmp_path):
    path = tmp_path / "map.rds"
    rdata.write_rds(path, pd.DataFrame({"af": [0.1, 0.2], "rsid": ["rs1", "rs2"]}))
    data = gzip.decompress(path.read_bytes())
    for length in range(2, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_rds_columns(str(path))


@pytest.mark.parametrize("is_zipped", [False, True])
def test_open_panel_rejects_legacy_viprs_layout(tmp_path, is_zipped):
    (tmp_path / "chr_22").mkdir()
    (tmp_path / "chr_22/.zarray").write_text('{"zarr_format": 2, "shape": [3]}')
    if is_zipped:
        shutil.make_archive(tmp_path / "chr_22", "zip", tmp_path, "chr_22")
        shutil.rmtree(tmp_path / "chr_22")

    with pytest.raises(InputError, match=r"magenpy before 0\.1.*VIPRS 0\.1 or later"):
        open_panel(str(tmp_path))
