"""The `run` command, which executes the out-of-date steps of a pipeline file."""

from typing import TYPE_CHECKING, Annotated

from prs_spark.arguments.annotations import InputFile, OutputPath
from prs_spark.arguments.command import command
from prs_spark.errors import require
from prs_spark.formats.files import PathInput, to_optional_path, to_path

if TYPE_CHECKING:
    from prs_spark.pipeline.execution import PipelineResult
    from prs_spark.runtime.executor import Executor


@command()
def run(
    executor: "Executor",
    pipeline: InputFile,
    *,
    dry_run: bool = False,
    cores: int | None = None,
    summary: Annotated[PathInput, OutputPath()] | None = None,
) -> "PipelineResult":
    """Run the steps of a pipeline file, and skip those whose inputs and options are unchanged.

    Args:
        pipeline: The pipeline file, in TOML. Each [steps.NAME] table holds a command and its options.
            Relative paths start at the file's directory.
        dry_run: Validate every input, print the plan, and estimate storage and core-hours. No step runs.
        cores: The number of cores that --dry-run estimates for. If it exceeds the local executor's, the
            estimates are for Spark. Default: the executor's cores.
        summary: A JSON file that receives a copy of the run record (status, problems and each step's
            summary), for a job scheduler to read.

    Returns:
        The pipeline's result, whose `summary` holds its status and problems.

    Example:
        prs-spark run nightly/nightly_catalog.toml --summary summary.json
    """
    from prs_spark.pipeline.execution import run_pipeline

    require(
        cores is None or (dry_run and cores > 0), "--cores is for --dry-run, and must be a positive integer."
    )
    return run_pipeline(executor, to_path(pipeline), dry_run, cores, to_optional_path(summary))
