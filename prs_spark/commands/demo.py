"""`demo`: a complete analysis of simulated data."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from prs_spark.arguments.annotations import OutputPath
from prs_spark.arguments.command import command
from prs_spark.commands.evaluate import evaluate
from prs_spark.commands.fit import fit
from prs_spark.commands.gwas import gwas
from prs_spark.commands.ld import ld
from prs_spark.commands.score import score
from prs_spark.commands.simulate import simulate
from prs_spark.errors import require
from prs_spark.formats.files import PathInput

if TYPE_CHECKING:
    from prs_spark.datasets.evaluation import Evaluation
    from prs_spark.runtime.executor import Executor

_TRUE_HERITABILITY = 0.5
_SAMPLE_COUNTS_BY_GROUP = {"gwas": 15_000, "panel": 2_000, "tune": 1_000, "test": 2_000}


@command()
def demo(
    executor: "Executor",
    *,
    out: Annotated[PathInput, OutputPath()] = "prs-spark-demo",
    overwrite: bool = False,
) -> "Evaluation":
    """Simulate a cohort, run a GWAS, fit weights, score held-out samples and report their accuracy.

    Args:
        out: The directory for the demo's files and datasets.
        overwrite: Replace an earlier demo in --out. A directory with other content is never replaced.

    Returns:
        The evaluation, whose `summary` has the true and the estimated heritability, and each model's held-out
        R².

    Example:
        prs-spark demo --out prs-spark-demo
    """
    from prs_spark.datasets.summary_types import DemoSummary
    from prs_spark.formats.output import write_table

    directory = Path(os.path.expanduser(out))
    if directory.is_dir() and any(directory.iterdir()):
        require(overwrite, f"{out} exists. Choose another --out, or add --overwrite.")
        require(
            _is_demo_directory(executor, directory),
            f"{out} is not a demo, so it is never overwritten. Choose another --out.",
        )
    pheno_path = directory / "phenotypes.tsv"
    cohort = simulate(
        executor,
        out=directory / "cohort",
        samples=sum(_SAMPLE_COUNTS_BY_GROUP.values()),
        variants=10_000,
        h2=[_TRUE_HERITABILITY],
        pheno_out=pheno_path,
        overwrite=overwrite,
    )
    samples = cohort.read_samples()
    start_index = 0
    samples_by_group = {}
    for group_name, sample_count in _SAMPLE_COUNTS_BY_GROUP.items():
        samples_by_group[group_name] = samples[start_index : start_index + sample_count]
        start_index += sample_count
        write_table(
            str(directory / f"{group_name}_samples.tsv"),
            [samples_by_group[group_name].select(FID="fid", IID="iid")],
        )
    sumstats = gwas(
        executor,
        cohort,
        pheno=pheno_path,
        trait="trait1",
        keep=directory / "gwas_samples.tsv",
        out=directory / "sumstats",
        overwrite=overwrite,
    )
    ld_panel = ld(
        executor, cohort, keep=directory / "panel_samples.tsv", out=directory / "ld", overwrite=overwrite
    )
    tuning_options: dict[str, Any] = {
        "tune": cohort,
        "keep": directory / "tune_samples.tsv",
        "pheno": pheno_path,
        "trait": "trait1",
    }
    models = [
        fit(
            executor,
            method=method,
            sumstats=sumstats,
            ld=ld_panel,
            out=directory / method,
            overwrite=overwrite,
            **tuning_options,
        )
        for method in ("ridge", "lassosum", "auto")
    ]
    scores = score(
        executor,
        cohort,
        weights=models,
        keep=directory / "test_samples.tsv",
        out=directory / "scores",
        overwrite=overwrite,
    )
    evaluation = evaluate(
        executor,
        scores,
        pheno=pheno_path,
        trait="trait1",
        h2=_TRUE_HERITABILITY,
        out=directory / "evaluation",
        overwrite=overwrite,
    )
    r2_metrics = evaluation.table.filter(group="all", metric="r2")
    fit_record = models[0].meta.fit
    summary: DemoSummary = {
        "samples": _SAMPLE_COUNTS_BY_GROUP,
        "true_h2": _TRUE_HERITABILITY,
        "estimated_h2": round(fit_record.regressions[0][0], 3) if fit_record else None,
        "held_out_r2": dict(zip(r2_metrics["model"], r2_metrics["value"].round(3), strict=True)),
        "problems": evaluation.summary["problems"],
        "report": evaluation.summary["report"],
    }
    evaluation.summary = dict(summary)
    return evaluation


def _is_demo_directory(executor: "Executor", directory: Path) -> bool:
    """Return whether `directory` holds an earlier demo, complete or interrupted."""
    from prs_spark.datasets.cohort import CohortDataset
    from prs_spark.datasets.loader import find_dataset

    cohort = find_dataset(executor, directory / "cohort")
    if not isinstance(cohort, CohortDataset):  # the demo may have been interrupted in its first step
        return os.listdir(directory) == ["cohort"]
    is_simulated = "simulated" in cohort.manifest.provenance["options"]
    return is_simulated and cohort.meta.sample_count == sum(_SAMPLE_COUNTS_BY_GROUP.values())
