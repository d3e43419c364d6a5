"""Every command gives the same results on each executor and backend."""

import json
import sys
from pathlib import Path

import numpy as np
import panel_writers
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from processes import run_checked
from servers import start_connect_server
from support import (
    compute_marginal_effects,
    make_variant_table,
    simulate_linked_dosages,
    write_bed,
    write_gwas,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark.commands.registry import COMMAND_MODULES
from prs_spark.datasets.loader import open_dataset

SAMPLE_COUNT, VARIANT_COUNT = 400, 256
# Each step's command and options. `run` and `info` are tested separately, and `demo` only chains these.
STEPS = {
    "simulated": ("simulate", {"samples": 40, "variants": 64}),
    "cohort": ("import-genotypes", {"files": "cohort.bed"}),
    "gwas_file": ("import-sumstats", {"files": "gwas.tsv"}),
    "catalog": ("import-weights", {"files": "catalog.txt"}),
    "published_ld": ("import-ld", {"folder": "panel"}),
    "qc": ("qc", {"cohort": "@cohort"}),
    "ld": ("ld", {"cohort": "@cohort", "max_block_size": 100}),
    "gwas": ("gwas", {"cohort": "@cohort", "pheno": "traits.tsv", "trait": "y", "keep": "training.txt"}),
    "model": ("fit", {"method": "ridge", "h2": 0.3, "sumstats": "@gwas", "ld": "@ld"}),
    "ancestry": ("ancestry", {"cohort": "@cohort", "reference": "@cohort", "labels": "labels.tsv", "pcs": 2}),
    "scores": (
        "score",
        {"cohort": "@cohort", "weights": ["@model", "@catalog"], "ancestry": "@ancestry", "min_overlap": 0.1},
    ),
    "combined": (
        "combine",
        {"weights": ["@model", "@catalog"], "tune": "@cohort", "pheno": "traits.tsv", "trait": "y"}
        | {"keep": "test.txt"},
    ),
    "evaluation": (
        "evaluate",
        {"scores": "@scores", "pheno": "traits.tsv", "trait": "y", "keep": "test.txt"},
    ),
    "risk": ("risk", {"scores": "@scores", "model": "catalog", "prevalence": 0.05, "auc": 0.65}),
    "page": ("explain", {"cohort": "@cohort", "weights": "@catalog", "sample_id": "s7"}),
    "withdrawal": ("remove-samples", {"dataset": "@simulated", "samples": "withdrawn.txt"}),
    "upgraded": ("upgrade", {"cohort": "@simulated"}),
    "checked": ("check", {"dataset": "@simulated"}),
    "exported": ("export", {"dataset": "@simulated", "out": "{output_directory}/exported.bed"}),
}
DATASET_STEPS = list(STEPS)[: list(STEPS).index("evaluation")]
# Columns that contain write IDs, and encodings that depend on how the work was split.
UNCOMPARED_COLUMNS = {"origin", "fit", "metadata", "fingerprint"}
UNCOMPARED_TABLES = {"genotypes", "blocks", "links"}
FAST_SERVER_SETTINGS = {"spark.databricks.delta.snapshotPartitions": 1, "spark.sql.shuffle.partitions": 2}
FAST_SERVER_SETTINGS |= {
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": 2,  # or VACUUM lists with 10,000 tasks
    "spark.sql.artifact.isolation.enabled": "false",
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, executor):
    """A directory with the input files of `STEPS`."""
    directory = tmp_path_factory.mktemp("parity")
    rng = np.random.default_rng(0)
    dosages = simulate_linked_dosages(VARIANT_COUNT, SAMPLE_COUNT)
    sites = make_variant_table(VARIANT_COUNT)
    is_causal = np.arange(VARIANT_COUNT) % 50 == 0
    trait = dosages[is_causal].sum(axis=0) + rng.normal(size=SAMPLE_COUNT)
    write_pheno(directory / "traits.tsv", y=trait)
    write_pheno(directory / "labels.tsv", group=np.where(dosages[0] > 0, "a", "b"))
    write_gwas(directory / "gwas.tsv", sites, *compute_marginal_effects(dosages, trait), SAMPLE_COUNT)
    write_weights(directory / "catalog.txt", sites, is_causal + rng.normal(0, 0.1, VARIANT_COUNT))
    panel_sites = sites.with_columns(block=0, frequency=dosages.mean(axis=1) / 2)
    panel_writers.write_gctb_panel(directory / "panel", panel_sites, np.corrcoef(dosages), SAMPLE_COUNT)
    dosages[rng.random(dosages.shape) < 0.01] = np.nan
    write_bed(directory / "cohort", dosages)
    for name, samples in {"training": range(250), "test": range(250, SAMPLE_COUNT)}.items():
        (directory / f"{name}.txt").write_text("".join(f"s{sample}\n" for sample in samples))
    simulated = prs_spark.simulate(executor, out=directory / "ids", **STEPS["simulated"][1])
    (directory / "withdrawn.txt").write_text(simulated.read_samples()["iid"][3])
    return directory


def write_pipeline(input_directory, run_name):
    """Return the path of a pipeline of `STEPS` that writes to the directory `run_name`."""
    lines = [f'folder = "{run_name}"']
    for name, (command, options) in STEPS.items():
        lines += [f"[steps.{name}]", f'command = "{command}"']
        lines += [f"{key} = {json.dumps(value)}" for key, value in options.items()]
    path = input_directory / f"{run_name}.toml"
    path.write_text("\n".join(lines).replace("{output_directory}", run_name))
    return path


def make_session_runner(fixture_name):
    """Return a function that runs a pipeline on the session `fixture_name`, and returns its sample count."""

    def run_pipeline(request, pipeline_path):
        session = request.getfixturevalue(fixture_name)
        prs_spark.run(session, pipeline_path)
        return prs_spark.info(session, pipeline_path.with_suffix("") / "scores").summary["samples"]

    return run_pipeline


def run_on_processes(request, pipeline_path):
    """Run the pipeline on a local process pool, and return the number of scored samples."""
    executor = prs_spark.LocalExecutor(cores=2, pool="processes")
    prs_spark.run(executor, pipeline_path)
    return prs_spark.info(executor, pipeline_path.with_suffix("") / "scores").summary["samples"]


def run_on_connect(request, pipeline_path):
    """Run the pipeline from a restricted Spark Connect client, and return the number of scored samples."""
    directory = request.getfixturevalue("tmp_path")
    code = (
        f"import prs_spark; spark = prs_spark.get_session(); prs_spark.run(spark, {str(pipeline_path)!r}); "
    )
    code += (
        f"print(prs_spark.info(spark, {str(pipeline_path.with_suffix('') / 'scores')!r}).summary['samples'])"
    )
    with start_connect_server(directory, **FAST_SERVER_SETTINGS) as url:
        client_command = [sys.executable, Path(__file__).parents[1] / "cluster/serverless.py", "-c", code]
        environment = {"SPARK_REMOTE": url, "PRS_SPARK_CORES": "2", "JAVA_HOME": str(directory)}
        return int(run_checked(directory / "client.log", *client_command, **environment).split()[-1])


@pytest.fixture(scope="module")
def expected_directory(input_directory, executor):
    """The outputs of the pipeline on local threads."""
    prs_spark.run(executor, write_pipeline(input_directory, "local"))
    return input_directory / "local"


def read_sorted_table(dataset, name):
    """Return the comparable columns of the table `name`, in a deterministic row order."""
    table = dataset.read(name).drop(UNCOMPARED_COLUMNS, strict=False)
    return table.sort(pl.selectors.integer() | pl.selectors.string())


def read_text_table(path):
    return pl.read_csv(path, separator="\t", comment_prefix="#", null_values="NA", infer_schema_length=None)


def test_steps_cover_every_command():
    assert set(COMMAND_MODULES) - {command for command, _ in STEPS.values()} == {"run", "info", "demo"}


SHARED_SESSION_MARKS = [pytest.mark.jvm, pytest.mark.xdist_group("jvm")]


@pytest.mark.parametrize(
    ("run_name", "run_pipeline"),
    [
        pytest.param("processes", run_on_processes, id="local processes"),
        pytest.param(
            "files", make_session_runner("spark"), marks=SHARED_SESSION_MARKS, id="Spark, Arrow backend"
        ),
        pytest.param(
            "scans",
            make_session_runner("spark_backend"),
            marks=SHARED_SESSION_MARKS,
            id="Spark, Spark backend",
        ),
        pytest.param("connect", run_on_connect, marks=pytest.mark.jvm, id="Spark Connect"),
    ],
)
def test_results_equal_those_of_local_threads(
    request, executor, input_directory, expected_directory, run_name, run_pipeline
):
    assert run_pipeline(request, write_pipeline(input_directory, run_name)) == SAMPLE_COUNT

    actual_directory = input_directory / run_name

    for step in DATASET_STEPS:
        actual, expected = (
            open_dataset(executor, path / step) for path in (actual_directory, expected_directory)
        )
        for name in expected.layouts.keys() - UNCOMPARED_TABLES:
            tables = [read_sorted_table(dataset, name) for dataset in (actual, expected)]
            assert_frame_equal(*tables, rel_tol=1e-4, abs_tol=1e-5)
    for name in ("evaluation/metrics.tsv", "risk.tsv"):
        tables = [read_text_table(path / name) for path in (actual_directory, expected_directory)]
        assert_frame_equal(*tables, rel_tol=1e-3, abs_tol=1e-4)
    for name in ("exported.bed", "exported.bim", "exported.fam"):
        assert (actual_directory / name).read_bytes() == (expected_directory / name).read_bytes()
    assert "s7" in (actual_directory / "page/report.html").read_text()
