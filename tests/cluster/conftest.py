from types import SimpleNamespace

import pytest
from processes import EXTRA_PIPELINE_STEPS, PIPELINE_STEPS, read_scores, write_inputs, write_pipeline

import prs_spark


@pytest.fixture(scope="session")
def local_run(executor, tmp_path_factory):
    """The input directory, and the score tables of a fault-free run of the pipeline on the local executor."""
    input_directory = tmp_path_factory.mktemp("inputs")
    write_inputs(input_directory)
    steps = PIPELINE_STEPS + EXTRA_PIPELINE_STEPS
    prs_spark.run(
        executor,
        write_pipeline(input_directory / "local.toml", input_directory, input_directory / "out", steps),
    )
    return SimpleNamespace(
        input_directory=input_directory,
        scores=read_scores(input_directory / "out/scores.tsv"),
        extra_scores=read_scores(input_directory / "out/extra.tsv"),
    )
