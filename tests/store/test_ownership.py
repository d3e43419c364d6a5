"""prs-spark deletes or overwrites only the files that it wrote."""

import os

import polars as pl
import pytest
from deltalake import write_deltalake
from support import make_variant_table, write_bed, write_delimited, write_vcf, write_weights

import prs_spark
from prs_spark import InputError
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.runtime.session import as_executor
from prs_spark.store.transaction import DatasetTransaction


def read_file_contents(directory):
    """Return the bytes of each file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("entry", ["genotypes/c.vcf", "samples/list.txt", "manifest/notes.txt", "thesis.txt"])
def test_import_rejects_non_dataset_directory_with_table_like_entries(executor, tmp_path, entry):
    study_directory = tmp_path / "study"
    (study_directory / entry).parent.mkdir(parents=True)
    (study_directory / entry).write_text("user data")

    with pytest.raises(InputError, match="never overwritten"):
        prs_spark.import_genotypes(
            executor, write_bed(tmp_path / "c", [[0, 1]]), out=study_directory, overwrite=True
        )
    assert read_file_contents(study_directory) == {study_directory / entry: b"user data"}


@pytest.mark.parametrize("table", ["scores", "manifest"])
def test_transaction_rejects_foreign_delta_table(executor, tmp_path, table):
    write_deltalake(tmp_path / "results" / table, pl.DataFrame({"part": [1], "score": [0.5]}).to_arrow())
    expected_contents = read_file_contents(tmp_path)

    with pytest.raises(InputError, match="not a dataset"):
        DatasetTransaction(executor, tmp_path / "results", ScoresDataset, overwrite=True)
    assert read_file_contents(tmp_path) == expected_contents


def test_transaction_checks_ownership_when_only_spark_can_access_location(
    spark_backend, tmp_path, monkeypatch
):
    monkeypatch.setattr("prs_spark.runtime.spark_executor.SparkExecutor.has_shared_local_disk", False)
    (tmp_path / "study/genotypes").mkdir(parents=True)
    write_delimited(tmp_path / "study/genotypes/c.vcf", "raw")

    with pytest.raises(InputError, match="never overwritten"):
        DatasetTransaction(as_executor(spark_backend), tmp_path / "study", CohortDataset)
    assert (
        DatasetTransaction(as_executor(spark_backend), tmp_path / "new", CohortDataset).dataset_version == 1
    )


def test_output_is_rejected_when_it_overlaps_an_input(executor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("proj/weights")
    bed_path = write_bed("proj/c", [[2, 1, 0]])
    write_weights("proj/weights/m.txt", make_variant_table(1), [1])
    os.symlink("proj/weights/m.txt", "link.txt")
    expected_contents = read_file_contents(tmp_path)

    for command, input_path, options, relation in [
        (prs_spark.import_genotypes, "proj/c", {"out": "proj"}, "holds"),
        (prs_spark.import_weights, "proj/weights", {"out": "proj"}, "holds"),
        (prs_spark.import_weights, "proj/weights", {"out": "proj/weights/all"}, "lies in"),
        (prs_spark.score, bed_path, {"weights": "proj/weights/m.txt", "out": "./proj/weights/m.txt"}, "is"),
        (prs_spark.score, bed_path, {"weights": ["proj/*/m*"], "out": "link.txt"}, "is"),
        (prs_spark.export, "s3a://b/scores", {"out": "s3://b/scores/s.tsv"}, "lies in"),
        (prs_spark.evaluate, "proj/metrics.tsv", {"pheno": "y", "trait": "t", "out": "proj"}, "is"),
    ]:
        with pytest.raises(InputError, match=f"{relation} the input"):
            command(executor, input_path, overwrite=True, **options)
    with pytest.raises(InputError, match="is the output"):
        prs_spark.simulate(executor, out="c", pheno_out="x.tsv", weights_out="x.tsv")
    assert read_file_contents(tmp_path) == expected_contents


def test_demo_rejects_directory_that_is_not_a_demo(executor, tmp_path):
    write_delimited(tmp_path / "phenotypes.tsv", "user data")

    with pytest.raises(InputError, match="never overwritten"):
        prs_spark.demo(executor, out=tmp_path, overwrite=True)


def test_rejected_import_leaves_output_directory_unchanged(executor, tmp_path):
    vcf_path = write_vcf(tmp_path / "c.vcf", "a b", "1 10 . G A GT 0/1/1 0/0/0")
    (tmp_path / "empty").mkdir()

    for output_name in ("empty", "new"):
        with pytest.raises(InputError, match="ploidy"):
            prs_spark.import_genotypes(executor, vcf_path, out=tmp_path / output_name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["c.vcf", "empty"]


def test_purge_preserves_foreign_files_and_uncommitted_append(executor, tmp_path):
    cohort_path = tmp_path / "cohort"
    prs_spark.import_genotypes(executor, write_bed(tmp_path / "c", [[2, 1, 0]]), out=cohort_path)
    foreign_paths = [
        write_delimited(cohort_path / "genotypes" / name, "raw") for name in ("c.vcf", "mine.parquet")
    ]
    prs_spark.remove_samples(executor, cohort_path, samples=write_delimited(tmp_path / "withdrawn", "s1"))
    open_transaction = DatasetTransaction(executor, cohort_path, CohortDataset, extend=True)
    open_transaction.write("gaps", pl.DataFrame({"batch": [1], "variant": [0], "stored": [False]}))
    uncommitted_path = cohort_path / f"genotypes/part={open_transaction.write_id}/a.parquet"
    uncommitted_path.parent.mkdir()
    uncommitted_path.touch()

    prs_spark.remove_samples(executor, cohort_path, vacuum=True)

    assert all(map(os.path.exists, [*foreign_paths, uncommitted_path]))
    assert len(open_transaction.commit(build=None, metadata=None, summary={}, options={}).read("gaps")) == 1


def test_pipeline_overwrites_only_its_own_outputs(executor, tmp_path):
    write_weights(tmp_path / "m.txt", make_variant_table(1), [1])
    write_delimited(tmp_path / "user.txt", "user data")
    format_pipeline = (
        'folder = "r"\n[steps.a]\ncommand = "import-weights"\nfiles = "m.txt"\nout = "{}"'.format
    )
    pipeline_path = tmp_path / "p.toml"
    pipeline_path.write_text(format_pipeline("copy.txt"))
    prs_spark.run(executor, pipeline_path)

    with pytest.raises(InputError, match="is the input"):
        prs_spark.run(executor, pipeline_path, summary=tmp_path / "m.txt")
    assert (tmp_path / "m.txt").read_text().startswith("rsID")

    pipeline_path.write_text(format_pipeline("user.txt"))

    with pytest.raises(InputError, match="outside this step"):
        prs_spark.run(executor, pipeline_path)
    assert (tmp_path / "user.txt").read_text().startswith("user")
