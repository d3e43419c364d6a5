"""The groups of samples that are evaluated separately."""

import numpy as np
import polars as pl
import pytest
from support import write_pheno

from prs_spark.engine.evaluation.groups import SampleAncestries, group_samples_by_columns
from prs_spark.errors import InputError

SAMPLES = pl.DataFrame({"fid": ["s3", "s2", "s1", "s0"], "iid": ["s3", "s2", "s1", "s0"]})


def test_group_samples_by_columns_indexes_by_sample_id_and_omits_missing_labels(tmp_path):
    path = write_pheno(tmp_path / "pheno.tsv", centre=["north", None, "south", "north"])

    indices_by_group = group_samples_by_columns(["centre"], [path], SAMPLES)

    actual_groups = {group: indices.tolist() for group, indices in indices_by_group.items()}
    assert actual_groups == {"centre=north": [0, 3], "centre=south": [1]}


def test_group_samples_by_columns_lists_the_columns_when_one_is_unknown(tmp_path):
    path = write_pheno(tmp_path / "pheno.tsv", centre=["north"] * 4, age=[50] * 4)

    with pytest.raises(InputError, match=r"--by region is not a column .* centre, age"):
        group_samples_by_columns(["region"], [path], SAMPLES)


def test_centroid_distance_ignores_missing_pcs():
    pcs = np.array([[0, 0], [2, 0], [np.nan, np.nan], [4, 3], [4, 5]])
    ancestries = SampleAncestries(pl.Series(["AFR", "AFR", "AFR", "EUR", "EUR"]), pcs)

    actual_distance = ancestries.compute_centroid_distance("AFR", "EUR")

    assert actual_distance == pytest.approx(5)  # from (1, 0) to (4, 4)
