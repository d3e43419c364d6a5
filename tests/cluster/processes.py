"""Child processes, and the pipeline that they run."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl
from support import (
    compute_marginal_effects,
    make_variant_table,
    simulate_linked_dosages,
    write_bed,
    write_gwas,
    write_pheno,
    write_weights,
)

PROJECT_ROOT = Path(__file__).parents[2]
SAMPLE_COUNT, VARIANT_COUNT = 500, 400
PIPELINE_STEPS = """
[steps.cohort]
command = "import-genotypes"
files = "{input_directory}/first.bed"
[steps.append]
command = "import-genotypes"
files = "{input_directory}/second.bed"
append = true
out = "@cohort"
[steps.gwas]
command = "gwas"
cohort = "@cohort"
pheno = "{input_directory}/y.tsv"
trait = "y"
[steps.ld]
command = "ld"
cohort = "@cohort"
max_block_size = 150
[steps.model]
command = "fit"
method = "ridge"
h2 = 0.3
sumstats = "@gwas"
ld = "@ld"
[steps.scores]
command = "score"
cohort = "@cohort"
weights = "@model"
[steps.table]
command = "export"
dataset = "@scores"
out = "{output_directory}/scores.tsv"
"""
# Steps for the other commands, which use the outputs of `PIPELINE_STEPS`.
EXTRA_PIPELINE_STEPS = """
[steps.published]
command = "import-sumstats"
files = "{input_directory}/gwas.tsv"
[steps.tuned]
command = "fit"
method = "ct"
sumstats = "@published"
ld = "@ld"
tune = "@cohort"
keep = "{input_directory}/first.fam"
pheno = "{input_directory}/y.tsv"
trait = "y"
[steps.penalised]
command = "fit"
method = "plr"
train = "@cohort"
keep = "{input_directory}/first.fam"
pheno = "{input_directory}/y.tsv"
trait = "y"
[steps.ancestry]
command = "ancestry"
cohort = "@cohort"
reference = "@cohort"
labels = "{input_directory}/labels.tsv"
pcs = 2
[steps.extra]
command = "score"
cohort = "@cohort"
weights = ["@tuned", "@penalised", "{input_directory}/catalog.txt"]
ancestry = "@ancestry"
min_overlap = 0.1
[steps.extra_table]
command = "export"
dataset = "@extra"
out = "{output_directory}/extra.tsv"
[steps.evaluation]
command = "evaluate"
scores = "@extra"
keep = "{input_directory}/second.fam"
pheno = "{input_directory}/y.tsv"
trait = "y"
[steps.merged]
command = "upgrade"
cohort = "@cohort"
[steps.checked]
command = "check"
dataset = "@merged"
"""


def write_inputs(directory):
    """Write the pipeline's input files to `directory`: two genotype batches, traits, a GWAS and weights."""
    rng = np.random.default_rng(0)
    sample_ids = [f"s{index}" for index in range(SAMPLE_COUNT)]
    dosages = simulate_linked_dosages(VARIANT_COUNT, SAMPLE_COUNT)
    variants = make_variant_table(VARIANT_COUNT)
    trait = dosages[::80].sum(axis=0) + rng.normal(size=SAMPLE_COUNT)
    write_pheno(directory / "y.tsv", y=trait)
    write_pheno(directory / "labels.tsv", group=np.where(dosages[0] > 0, "a", "b"))
    write_gwas(directory / "gwas.tsv", variants, *compute_marginal_effects(dosages, trait), SAMPLE_COUNT)
    write_weights(
        directory / "catalog.txt",
        variants,
        (np.arange(VARIANT_COUNT) % 80 == 0) + rng.normal(0, 0.1, VARIANT_COUNT),
    )
    dosages[rng.random(dosages.shape) < 0.01] = np.nan
    write_bed(directory / "first", dosages[:, :300], sample_ids=sample_ids[:300])
    write_bed(directory / "second", dosages[:, 300:], sample_ids=sample_ids[300:])


def write_pipeline(path, input_directory, output_directory, steps=PIPELINE_STEPS):
    """Write a pipeline file of the template `steps` to `path`, and return `path`."""
    path.write_text(
        f'folder = "{output_directory}"\n'
        + steps.format(input_directory=input_directory, output_directory=output_directory)
    )
    return path


def read_scores(path):
    return pl.read_csv(path, separator="\t")


def assert_same_scores(actual_path, expected):
    """Assert that the exported scores at `actual_path` equal the frame `expected`, within 1e-4 SD."""
    actual = read_scores(actual_path)
    assert actual["IID"].equals(expected["IID"])
    assert actual.columns == expected.columns
    for column in expected.drop("FID", "IID"):
        np.testing.assert_allclose(actual[column.name], column, atol=1e-4 * column.std(), err_msg=column.name)


def build_child_environment(**overrides):
    """Return this process's environment without its Spark and AWS variables, and with `overrides`."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK", "SPARK", "AWS"))
    }
    return inherited | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable} | overrides


@contextmanager
def start_process(log_path, *command, **environment_overrides):
    """Yield a process that runs `command` and logs to `log_path`. Kill its process group on exit."""
    with open(log_path, "w") as log_file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log_file,
            stderr=log_file,
            cwd=log_path.parent,
            env=build_child_environment(**environment_overrides),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_checked(log_path, *command, **environment_overrides):
    """Run `command`, assert that it exits with status 0, and return its output."""
    with start_process(log_path, *command, **environment_overrides) as process:
        assert process.wait(1200) == 0, log_path.read_text()[-5000:]
    return log_path.read_text()
