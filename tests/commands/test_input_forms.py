"""Tests of long weight tables, genotype tables and UK Biobank paths, through every interface."""

import io
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    read_genotype_file,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_weights,
)

import prs_spark
from prs_spark import InputError, cli
from prs_spark.engine.exporters import genotypes as genotype_export

RNG = np.random.default_rng(7)
VARIANTS = make_variant_table(12)
DOSAGES = simulate_dosages(RNG, 12, 60)
WEIGHTS = RNG.normal(size=12)
BIOBANK_DIRECTORY = "WGS variants, PLINK format [500k release]"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run the test in a temporary directory that contains cohort.bed and the scoring file m.txt."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    write_bed("cohort", DOSAGES)
    write_weights("m.txt", VARIANTS, WEIGHTS)


def assert_scores(path, **expected_scores):
    """Assert that the TSV file at `path` has exactly the score columns of `expected_scores`."""
    actual_table = pl.read_csv(Path(path).read_bytes(), separator="\t").sort(
        pl.col("IID").str.slice(1).cast(int)
    )
    assert actual_table.columns == ["FID", "IID", *expected_scores]
    np.testing.assert_allclose(actual_table[:, 2:].to_numpy().T, list(expected_scores.values()), atol=1e-5)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_score_reads_one_model_per_pgs_id_from_a_long_table(spark, monkeypatch, is_distributed):
    first_model = pl.read_csv("m.txt", separator="\t").with_columns(pgs_id=pl.lit("PGS1"))
    second_model = first_model[:7].with_columns(
        pgs_id=pl.lit("PGS2"), effect_weight=-2 * pl.col("effect_weight")
    )
    weights = pl.concat([first_model, second_model]).sort("chr_position", "pgs_id")
    if is_distributed:
        monkeypatch.setattr("prs_spark.engine.importers.weights._MAX_INLINE_BYTES", -1)
        weights.write_csv("long.csv")
        weights = "long.csv"

    prs_spark.score(spark, "cohort.bed", weights=weights, out="s.tsv")

    assert_scores("s.tsv", PGS1=WEIGHTS @ DOSAGES, PGS2=-2 * WEIGHTS[:7] @ DOSAGES[:7])


def test_import_weights_exits_with_status_3_when_one_declared_row_is_missing(capsys):
    rows = (f"rs{index} A -0.1" for index in range(299))
    write_delimited(Path("short.txt"), "#variants_number=300", "rsID effect_allele effect_weight", *rows)

    with pytest.raises(SystemExit, match="3"):
        cli.main(["import-weights", "short.txt", "--out", "weights"])

    assert "may be truncated" in capsys.readouterr().out


def make_long_genotype_table(variant_slice):
    """Return the genotypes of `variant_slice`, with a row for each variant and sample."""
    variants = VARIANTS.select("chrom", "pos", "id", ref="a2", alt="a1").with_columns(
        iid=pl.lit([f"s{index}" for index in range(60)]), dosage=pl.Series(DOSAGES.tolist())
    )
    return variants[variant_slice].explode("iid", "dosage")


def test_cli_reads_genotypes_from_parquet_and_delta_directories(spark):
    parquet_directory = Path(BIOBANK_DIRECTORY, "first")
    parquet_directory.mkdir(parents=True)
    make_long_genotype_table(slice(5)).write_parquet(parquet_directory / "part-0.parquet")
    make_long_genotype_table(slice(5, None)).write_delta("second")

    cli.main(["score", str(parquet_directory), "second", "--weights", "m.txt", "--out", "s.tsv"])

    assert_scores("s.tsv", m=WEIGHTS @ DOSAGES)


def test_pipeline_imports_genotypes_from_a_delta_table(spark):
    make_long_genotype_table(slice(5, None)).write_delta("second")
    Path("p.toml").write_text('folder = "out"\n[steps.c]\ncommand = "import-genotypes"\nfiles = ["second"]\n')

    (step,) = prs_spark.run(spark, "p.toml").record["steps"]

    assert step["summary"]["variants"] == 7


def test_pipeline_runs_when_its_path_has_brackets_commas_and_spaces(spark):
    directory = Path(BIOBANK_DIRECTORY)
    (directory / "batch [1]").mkdir(parents=True)
    write_bed(directory / "batch [1]/chr1", DOSAGES)
    write_weights(directory / "m.txt", VARIANTS, WEIGHTS)
    (directory / "p.toml").write_text(
        'folder = "out"\n[steps.cohort]\ncommand = "import-genotypes"\nappend = true\neach = "batch*"\n'
        'files = "{each}/chr*.bed"\nout = "../imported"\n'
        '[steps.weights]\ncommand = "import-weights"\nfiles = "m.txt"\n'
    )

    run_record = prs_spark.run(spark, directory / "p.toml").record
    prs_spark.score(spark, "imported", weights=directory / "out/weights", out=directory / "s.tsv")

    assert run_record["status"] == "done"
    assert_scores(directory / "s.tsv", m=WEIGHTS @ DOSAGES)


def test_dry_run_accepts_a_psam_file_as_ancestry_labels(executor):
    write_delimited(
        Path("populations.psam"), "#IID SuperPop", *(f"s{index} {'AB'[index % 2]}" for index in range(60))
    )
    Path("p.toml").write_text(
        'folder = "out"\n[steps.a]\ncommand = "ancestry"\ncohort = "cohort.bed"\nreference = "cohort.bed"\n'
        'labels = "populations.psam"\n'
    )

    run_record = prs_spark.run(executor, "p.toml", dry_run=True).record

    assert run_record["status"] == "planned"


@pytest.mark.parametrize("file_name", ["w.html", "w.parquet", "w.csv.gz", "w.tsv.zst"])
def test_export_of_weights_rejects_the_extension_of_another_format(executor, file_name):
    weights = prs_spark.import_weights(executor, "m.txt", out="weights")

    with pytest.raises(InputError, match="tab-separated text"):
        prs_spark.export(executor, weights, out=file_name)


def test_export_of_genotypes_does_not_seek_when_the_mount_is_sequential(executor, tmp_path, monkeypatch):
    class SequentialStream(io.BytesIO):
        name = ""
        seek = truncate = None

    @contextmanager
    def open_sequential_stream(path, compress):
        stream = SequentialStream()
        yield stream
        Path(path).write_bytes(stream.getvalue())

    monkeypatch.setattr(genotype_export, "open_atomic_writer", open_sequential_stream)
    monkeypatch.setattr(genotype_export, "_SEQUENTIAL_MOUNTS", (str(tmp_path.resolve()),))
    cohort = prs_spark.import_genotypes(executor, "cohort.bed", out="imported")

    for file_name in ("exported.pgen", "exported.bed"):
        prs_spark.export(executor, cohort, out=file_name)

        _, actual_dosages = read_genotype_file(file_name)
        np.testing.assert_array_equal(actual_dosages, DOSAGES)
