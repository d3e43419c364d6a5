"""Tests that `remove_samples` purges withdrawn samples, and that later commands do not restore them."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    read_score_matrix,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.runtime.session import as_executor

RNG = np.random.default_rng(0)
DOSAGES = simulate_dosages(RNG, 80, 70)
WEIGHTS = RNG.normal(size=80)
# The final dot keeps one ID from being a prefix of another.
IIDS = [f"donor{index}." for index in range(70)]


def find_files_with_iid(directory, iid):
    """Return the Parquet and JSON files under `directory` that contain `iid`, including unreferenced ones."""
    matching_paths = []
    for path in Path(directory).rglob("*"):
        if path.suffix == ".parquet" and "_delta_log" not in path.parts:
            contents = str(pl.read_parquet(path, hive_partitioning=False).rows())
        elif path.suffix == ".json":
            contents = path.read_text()
        else:
            continue
        if iid in contents:
            matching_paths.append(path)
    return matching_paths


def read_iids(dataset, table="samples"):
    """Return the IIDs in `table` of `dataset`, in sample order."""
    return dataset.read(table).sort("sample")["iid"].to_list()


def withdraw_samples(executor, dataset, *sample_lines, **options):
    """Run `remove_samples` on `dataset` with a sample list that consists of `sample_lines`."""
    list_path = write_delimited(Path("removal_list.txt"), *sample_lines)
    return prs_spark.remove_samples(executor, dataset, samples=list_path, **options)


@pytest.fixture(scope="module")
def template_directory(executor, tmp_path_factory):
    """Create a directory with a cohort of the first 60 samples, a scoring file and the cohort's scores."""
    directory = tmp_path_factory.mktemp("template")
    bed_path = write_bed(directory / "first", DOSAGES[:, :60], sample_ids=IIDS[:60])
    model_path = write_weights(directory / "m.txt", make_variant_table(80), WEIGHTS)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort")
    prs_spark.score(executor, cohort, weights=model_path, out=directory / "scores")
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    """Run the test in a copy of `template_directory`, whose scores still refer to the original cohort."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_withdrawal_persists_through_append_and_overwrite_until_allow_return(executor):
    cohort = withdraw_samples(
        executor, "cohort", "donor1.", "donor2.", "donor3. donor3.", "donor65.", "donr4"
    )
    assert cohort.summary["last_removal"] == {"removed": 3, "not_found": 2}
    assert cohort.summary["not_found"] == ["donor65.", "donr4"]
    assert {path.parent.name for path in Path("cohort/genotypes").rglob("*.parquet")} == {"shard=1"}
    assert not find_files_with_iid("cohort", "donor1.")
    assert not find_files_with_iid("cohort", "donor65.")

    batch_indices = [1, *range(60, 70)]
    batch_path = write_bed(
        "later", DOSAGES[:, batch_indices], sample_ids=[IIDS[index] for index in batch_indices]
    )
    cohort = prs_spark.import_genotypes(executor, batch_path, out="cohort", append=True)
    retained_indices = [index for index in range(70) if index not in (1, 2, 3, 65)]
    assert read_iids(cohort) == [IIDS[index] for index in retained_indices]
    assert cohort.summary["withdrawn_samples"] == 2
    scores = prs_spark.score(executor, cohort, weights="m.txt", out="new")
    np.testing.assert_allclose(read_score_matrix(scores)[0], WEIGHTS @ DOSAGES[:, retained_indices])

    cohort = prs_spark.import_genotypes(executor, "first.bed", out="cohort", overwrite=True)
    assert read_iids(cohort) == [IIDS[0], *IIDS[4:60]]

    withdraw_samples(executor, "cohort", "donor1.", allow_return=True)
    batch_path = write_bed("returning", DOSAGES[:, 1:3], sample_ids=IIDS[1:3])
    cohort = prs_spark.import_genotypes(executor, batch_path, out="cohort", append=True)
    assert read_iids(cohort)[-2:] == [IIDS[59], IIDS[1]]


def test_withdrawal_from_a_cohort_propagates_to_export_evaluate_and_score_update(executor):
    prs_spark.score(executor, "cohort", weights="m.txt", out="updated")
    all_scores = WEIGHTS @ DOSAGES[:, :60]
    pheno_path = write_pheno("y.tsv", IIDS[:60], y=all_scores + np.arange(60) % 3)

    withdraw_samples(executor, "cohort", "donor1.")
    prs_spark.export(executor, "updated", out="s.tsv")
    evaluation = prs_spark.evaluate(executor, "updated", pheno=pheno_path, trait="y", out="e")
    scores = prs_spark.score(executor, "cohort", weights="m.txt", out="updated", update=True)

    assert pl.read_csv("s.tsv", separator="\t")["IID"].to_list() == [IIDS[0], *IIDS[2:60]]
    assert evaluation.summary["samples"] == 59
    np.testing.assert_allclose(read_score_matrix(scores)[0], np.delete(all_scores, 1))
    assert not find_files_with_iid("updated", "donor1.")


def test_score_overwrite_purges_samples_withdrawn_from_the_cohort(executor):
    prs_spark.score(executor, "cohort", weights="m.txt", out="replaced")
    withdraw_samples(executor, "cohort", "donor1.")

    scores = prs_spark.score(executor, "cohort", weights="m.txt", out="replaced", overwrite=True)

    np.testing.assert_allclose(read_score_matrix(scores)[0], np.delete(WEIGHTS @ DOSAGES[:, :60], 1))
    assert not find_files_with_iid("replaced", "donor1.")


def test_score_update_does_not_restore_a_sample_removed_only_from_the_scores(executor):
    withdraw_samples(executor, "scores", "donor1.")

    scores = prs_spark.score(executor, "cohort", weights="m.txt", out="scores", update=True)

    assert read_iids(scores, "scores") == [IIDS[0], *IIDS[2:60]]


def test_remove_samples_purges_the_reference_of_an_ancestry_dataset_and_keeps_it_usable(executor):
    labels_path = write_pheno("labels.tsv", IIDS[:60], group=["A", "B"] * 30)
    prs_spark.ancestry(executor, "cohort", reference="cohort", labels=labels_path, pcs=2, out="ancestry")

    ancestry = withdraw_samples(executor, "ancestry", "donor1.")
    assert ancestry.summary["reference"] == {"A": 30, "B": 29}
    assert not find_files_with_iid("ancestry", "donor1.")

    withdraw_samples(executor, "cohort", "donor1.", "donor2.")
    scores = prs_spark.score(executor, "cohort", weights="m.txt", ancestry="ancestry", out="adjusted")
    assert scores.read("scores")["z"].count() == 58


def test_remove_samples_reports_a_problem_when_no_listed_id_is_in_the_dataset(executor):
    cohort = withdraw_samples(executor, "cohort", "1", "2")

    assert "mistyped" in cohort.summary["problems"][0]


def test_spark_backend_purges_only_after_a_foreign_file_is_removed_from_the_table(spark_backend):
    foreign_path = Path(write_delimited(Path("scores/scores/raw.txt"), "raw"))
    with pytest.raises(InputError, match=r"raw\.txt is inside a table directory"):
        withdraw_samples(spark_backend, "scores", "donor1.")
    foreign_path.unlink()

    scores = prs_spark.remove_samples(spark_backend, "scores")

    assert scores.summary["samples"] == 59
    assert not find_files_with_iid("scores", "donor1.")


def test_nightly_pipeline_reruns_dependent_steps_when_the_withdrawal_list_changes(executor):
    pipeline_text = (Path(__file__).parents[2] / "conf/nightly_catalog.toml").read_text()
    # The example's removal step is commented out.
    for line_prefix in ("[steps", "command", "dataset", "samples"):
        pipeline_text = pipeline_text.replace(f"# {line_prefix}", line_prefix)
    Path("p.toml").write_text(pipeline_text + '[steps.check]\ncommand = "check"\ndataset = "@scores"\n')
    for directory in ("batches/a", "batches/b", "catalog"):
        Path(directory).mkdir(parents=True)
    shutil.move("m.txt", "catalog")
    write_bed("batches/a/chr1", DOSAGES[:, :60], sample_ids=IIDS[:60])
    write_bed("batches/b/chr1", DOSAGES[:, 60:], sample_ids=IIDS[60:])
    Path("withdrawn.txt").touch()

    def run_pipeline(**options):
        """Return the initial of each step's status: d for "done", s for "skipped" and t for "to run"."""
        steps = prs_spark.run(executor, "p.toml", **options).record["steps"]
        return "".join(step["status"][0] for step in steps)

    assert run_pipeline() == "ddsdddd"
    write_delimited(Path("withdrawn.txt"), "donor1.", "donor61.")
    assert run_pipeline(dry_run=True) == "sststtt"
    assert run_pipeline() == "ssdsddd"
    assert run_pipeline() == "ssssssd"

    actual_scores = pl.read_csv("results/scores.tsv.gz", separator="\t")["m"]
    np.testing.assert_allclose(actual_scores, np.delete(WEIGHTS @ DOSAGES, [1, 61]), atol=1e-6)
    assert not find_files_with_iid("results", "donor1.")
    assert not find_files_with_iid("results", "donor61.")


def test_workspace_deletes_its_staging_directory_when_only_spark_can_access_it(spark, monkeypatch):
    monkeypatch.setattr("prs_spark.runtime.spark_executor.SparkExecutor.has_shared_local_disk", False)

    with CommandWorkspace(as_executor(spark), "work") as workspace:
        staging_directory = Path(workspace.begin_temporary_dataset(ScoresDataset).location.path)
        staging_directory.mkdir(parents=True)
        monkeypatch.setattr("os.path.isdir", lambda path: False)  # as for a directory in HDFS

    assert not list(Path("work").iterdir())
