"""Datasets that earlier releases stored."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import read_score_matrix

import prs_spark
from prs_spark.datasets.base import TableAttribute
from prs_spark.datasets.loader import DATASET_CLASSES_BY_KIND
from prs_spark.store.purge import purge_dataset
from prs_spark.store.redaction import SampleIdRedactor, hash_id

ARCHIVE_PATHS = sorted((Path(__file__).parents[1] / "stored").glob("*.tar.gz"))


@pytest.fixture(scope="module", params=ARCHIVE_PATHS, ids=lambda path: path.name)
def release_directory(request, tmp_path_factory):
    """The extracted archive of one release's datasets."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def expected_row_counts(release_directory):
    """The row counts that the release recorded, by dataset type and table."""
    return json.loads((release_directory / "rows.json").read_text())


@pytest.fixture(scope="module")
def stored_datasets(executor, release_directory, expected_row_counts):
    """The release's datasets, by type."""
    return {name: prs_spark.info(executor, release_directory / name) for name in expected_row_counts}


@pytest.fixture(scope="module")
def new_scores(executor, release_directory, stored_datasets):
    """The stored cohort's scores for the stored weights, and for the same model fitted again."""
    refitted_weights = prs_spark.fit(
        executor,
        method="ridge",
        h2=0.3,
        plain=True,
        sumstats=stored_datasets["sumstats"],
        ld=stored_datasets["ld"],
        out=release_directory / "refitted",
    )
    return prs_spark.score(
        executor,
        stored_datasets["cohort"],
        weights=[stored_datasets["weights"], refitted_weights],
        ancestry=stored_datasets["ancestry"],
        reference=stored_datasets["cohort"],
        out=release_directory / "new",
    )


def test_stored_datasets_have_recorded_row_counts(stored_datasets, expected_row_counts):
    actual_row_counts = {
        dataset_type: {table: len(stored_datasets[dataset_type].read(table)) for table in row_counts}
        for dataset_type, row_counts in expected_row_counts.items()
    }

    assert actual_row_counts == expected_row_counts
    assert expected_row_counts.keys() <= DATASET_CLASSES_BY_KIND.keys()


def test_stored_and_refitted_weights_reproduce_stored_scores(stored_datasets, new_scores):
    expected_scores = np.tile(read_score_matrix(stored_datasets["scores"]), (2, 1))

    np.testing.assert_allclose(read_score_matrix(new_scores), expected_scores, atol=1e-5)


def test_stored_ancestry_reproduces_stored_z_scores(stored_datasets, new_scores):
    actual_z, expected_z = (
        dataset.read("scores").filter(model_index=0).sort("sample")["z"]
        for dataset in (new_scores, stored_datasets["scores"])
    )

    # The stored z-scores imputed missing calls from one allele frequency, and not from the PCs.
    assert (actual_z - expected_z).abs().mean() < 0.05


def test_stored_model_keeps_its_fingerprint(stored_datasets, new_scores):
    """Otherwise --update would treat the stored model as changed."""
    (expected_fingerprint,) = stored_datasets["scores"].read("matches")["fingerprint"]

    assert new_scores.read("matches")["fingerprint"].str.starts_with(expected_fingerprint).any()


def test_purge_republishes_a_format_1_manifest_unconverted(executor, format1):
    cohort = prs_spark.info(executor, "cohort")
    expected_row_counts = prs_spark.check(executor, "cohort").summary["rows"]

    # A word of the summary serves as the withdrawn ID, so that the manifest must be redacted.
    purge_dataset(cohort, SampleIdRedactor([hash_id(cohort.summary["calls"].split()[0])]))

    purged_cohort = prs_spark.info(executor, "cohort")

    assert purged_cohort.manifest.generation > cohort.manifest.generation
    assert purged_cohort.stored_manifest.rows is None
    assert purged_cohort.meta.shards == cohort.meta.shards
    assert prs_spark.check(executor, "cohort").summary["rows"] == expected_row_counts


@pytest.mark.parametrize("dataset_type", DATASET_CLASSES_BY_KIND)
def test_each_table_is_a_declared_attribute(dataset_type):
    dataset_class = DATASET_CLASSES_BY_KIND[dataset_type]

    attribute_names = {
        name for name in dir(dataset_class) if isinstance(getattr(dataset_class, name), TableAttribute)
    }

    assert attribute_names == set(dataset_class.layouts)
