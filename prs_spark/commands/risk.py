"""`risk`: each sample's absolute risk of a disease."""

from typing import TYPE_CHECKING, Annotated

from prs_spark.arguments.annotations import InputContent, InputPath, InputTable, OutputPath, SampleTable
from prs_spark.arguments.command import command
from prs_spark.arguments.cost import CostEstimate, PlannedStep, estimate_score_processing
from prs_spark.errors import require
from prs_spark.formats.files import PathInput, TableInput, to_optional_path, to_path

if TYPE_CHECKING:
    from prs_spark.datasets.file_result import FileResult
    from prs_spark.runtime.executor import Executor


def estimate_cost(step: PlannedStep) -> CostEstimate:
    return estimate_score_processing(step.shapes["scores"])


@command(estimate_cost=estimate_cost)
def risk(
    executor: "Executor",
    scores: InputTable,
    *,
    out: Annotated[PathInput, OutputPath(step_default="{directory}/{step}.tsv")],
    model: str | None = None,
    prevalence: float | None = None,
    auc: float | None = None,
    incidence: Annotated[TableInput, InputPath(InputContent.INCIDENCE)] | None = None,
    hazard_ratio: float | None = None,
    pheno: SampleTable | None = None,
    age: str | None = None,
    years: float = 10,
    overwrite: bool = False,
) -> "FileResult":
    r"""Convert ancestry-adjusted scores to absolute risk, from prevalence and AUC or from incidence by age.

    Give either --prevalence and --auc, or --incidence and --hazard-ratio. The output starts with its
    assumptions, on lines that begin with #. The command runs on the driver.

    Args:
        scores: Ancestry-adjusted z scores, from `score --ancestry`: a scores dataset, or a table with a
            column MODEL_z, or with the columns model and z.
        out: The .tsv or .tsv.gz file to write, with each sample's z score, percentile and risk.
        model: The name of the model to use. Required if the scores hold several models.
        prevalence: The population prevalence of the disease, between 0 and 1. With --auc, the risk is the
            probability of being a case.
        auc: The AUC of the score without covariates, from 0.5 to below 1, measured in the ancestry of these
            samples.
        incidence: A table with the columns age, incidence and mortality (from other causes), as rates per
            person-year, and optionally sex. With --hazard-ratio, the risk is the cumulative incidence up to
            the table's last age.
        hazard_ratio: The hazard ratio per SD of the score, from 1 to 10 and not its logarithm, measured in
            the ancestry of these samples.
        pheno: A table with the column IID, a column sex if --incidence is by sex, and the column that --age
            names.
        age: The column of --pheno with each sample's current age in years. Risks are conditional on being
            disease-free at that age. Default: the first age of --incidence.
        years: The time horizon in years. With --age, the output also has the risk within that time.
        overwrite: Replace an existing --out, which is otherwise an error.

    Returns:
        A result whose `table` holds the risks as a polars DataFrame, and whose `summary` lists the
        assumptions.

    Example:
        prs-spark risk ukb_scores --model cad --incidence rates.tsv --hazard-ratio 1.6 \
            --pheno phenotypes.tsv --age age --out cad_risk.tsv
    """
    import polars as pl

    from prs_spark.arguments.workspace import CommandWorkspace
    from prs_spark.datasets.file_result import FileResult
    from prs_spark.datasets.scores import ScoresDataset
    from prs_spark.datasets.summary_types import RiskSummary
    from prs_spark.engine.evaluation.score_source import ScoreSource
    from prs_spark.engine.risk import AgeSpecificRiskModel, estimate_risk_from_prevalence, read_z_scores
    from prs_spark.formats.output import is_table_file, validate_output_path, write_table

    is_specified = [value is not None for value in (prevalence, auc, incidence, hazard_ratio)]
    require(
        is_specified in ([True, True, False, False], [False, False, True, True]),
        "Give either --prevalence and --auc, or --incidence and --hazard-ratio.",
    )
    require(
        prevalence is None or 0 < prevalence < 1,
        "--prevalence is a proportion. Give a number between 0 and 1.",
    )
    require(
        auc is None or 0.5 <= auc < 1,
        f"--auc {auc} is out of range for a predictive score. Give 0.5 to below 1.",
    )
    require(
        hazard_ratio is None or 1 <= hazard_ratio <= 10,
        f"--hazard-ratio {hazard_ratio} is out of range for a predictive score. Give the ratio per SD, from "
        "1 to 10, and not its logarithm.",
    )
    require(incidence or not pheno, "--pheno is for risks by age. Add --incidence, or leave it out.")
    require(pheno or not age, "--age names a column of --pheno. Add that.")
    require(years > 0, f"--years {years} is not a positive duration. Give a number above 0.")
    require(
        is_table_file(to_path(out)), f"{out} is not a table file. Give --out the extension .tsv or .tsv.gz."
    )
    output_path = validate_output_path(to_path(out), overwrite)

    scores_dataset = CommandWorkspace(executor, None).find_typed_dataset(scores, ScoresDataset)
    model_name, z_scores = read_z_scores(to_path(scores), scores_dataset, model)
    fit_problems = []
    if scores_dataset:
        fit_problems = list(
            ScoreSource.read(scores_dataset.label, scores_dataset).get_fit_problem_messages([model_name])
        )
    if prevalence and auc:
        risk_estimates = estimate_risk_from_prevalence(z_scores, prevalence, auc)
    else:
        assert incidence and hazard_ratio
        risk_model = AgeSpecificRiskModel(
            to_path(incidence), hazard_ratio, to_optional_path(pheno), age, years
        )
        risk_estimates = risk_model(z_scores)
    risk_table = risk_estimates.table
    comment_lines = [
        f"Absolute risk from the score {model_name}.",
        *fit_problems,
        *risk_estimates.input_problems,
        *risk_estimates.assumptions,
    ]
    header = "".join(f"# {' '.join(line.split())}\n" for line in comment_lines)
    write_table(output_path, [risk_table], header)
    summary: RiskSummary = {
        "model": model_name,
        "samples": len(risk_table),
        "mean_risk": risk_table.select(pl.mean("risk")).item(),
        "assumptions": risk_estimates.assumptions,
        "problems": fit_problems + risk_estimates.list_problems(),
    }
    return FileResult("risk", output_path, dict(summary), risk_table)
