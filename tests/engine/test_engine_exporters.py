"""Exported files, read back without the product's parsers."""

import gzip
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort, create_weights
from support import make_variant_table, simulate_dosages, write_bed, write_weights

from prs_spark.engine.exporters import tables
from prs_spark.engine.exporters.genotypes import export_genotypes, list_genotype_output_paths
from prs_spark.engine.exporters.results import export_dataset

VARIANTS = make_variant_table(40)
DOSAGES = simulate_dosages(np.random.default_rng(0), len(VARIANTS), 12, missing_rate=0.1)


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory):
    return create_cohort(executor, tmp_path_factory.mktemp("exporters"), DOSAGES, VARIANTS)


def test_bed_export_holds_only_the_selected_samples_and_variants(cohort, tmp_path):
    (tmp_path / "keep.txt").write_text("s1\ns4\ns5\ns11\n")
    (tmp_path / "extract.txt").write_text("rs35\nrs2\nrs9\n")
    output_paths = list_genotype_output_paths(str(tmp_path / "actual.bed"))

    export_genotypes(cohort, output_paths, str(tmp_path / "keep.txt"), str(tmp_path / "extract.txt"))

    expected_path = write_bed(tmp_path / "expected", DOSAGES[np.ix_([1, 8, 34], [1, 4, 5, 11])])
    assert (tmp_path / "actual.bed").read_bytes() == Path(expected_path).read_bytes()


def test_vcf_export_counts_the_effect_allele_as_alt(cohort, tmp_path):
    path = str(tmp_path / "cohort.vcf.gz")

    export_genotypes(cohort, [path], keep=None, extract=None)

    with gzip.open(path, "rt") as file:
        records = [line.split() for line in file if not line.startswith("#")]
    dosage_by_call = {"0/0": 0, "0/1": 1, "1/1": 2, "./.": np.nan}
    assert {(record[3], record[4]) for record in records} == {("G", "A")}
    np.testing.assert_array_equal(
        [[dosage_by_call[call] for call in record[9:]] for record in records], DOSAGES
    )


def test_export_table_writes_each_row_once_when_it_reads_in_several_ranges(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_DEFAULT_ROWS_PER_READ", 15)
    monkeypatch.setattr(tables, "_ROWS_PER_READ_BY_DTYPE", {})
    path = str(tmp_path / "variants.parquet")

    row_count = tables.export_table(cohort, "variants", path)

    assert row_count == len(VARIANTS)
    assert pl.read_parquet(path)["id"].to_list() == VARIANTS["id"].to_list()


def test_weights_export_omits_zero_weights_and_counts_the_others(executor, tmp_path):
    weights = create_weights(
        executor, tmp_path, write_weights(tmp_path / "ldl.tsv", VARIANTS[:3], [0.25, 0, -1.5])
    )
    path = tmp_path / "exported.tsv"

    export_dataset(weights, str(path))

    actual_rows = pl.read_csv(path, separator="\t", comment_prefix="#").select("rsID", "effect_weight").rows()
    assert actual_rows == [("rs1", 0.25), ("rs3", -1.5)]
    assert "#variants_number=2" in path.read_text().splitlines()
