"""The HTML report of an evaluation, as one self-contained page."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import polars as pl

from prs_spark import plots
from prs_spark.datasets.evaluation import MAX_REPORT_TABLE_ROWS, Evaluation
from prs_spark.errors import InputError
from prs_spark.plots.figures import METRIC_LABELS, SvgFigure
from prs_spark.report.pages import figure_to_data_uri, write_page

_MAX_DESCRIBED_FITS = 2
_EFFECT_LABELS_BY_METRIC = {"odds_ratio_per_sd": "OR", "hazard_ratio_per_sd": "HR", "beta_per_sd": "beta"}
_INCIDENCE_CAPTION = "Cumulative incidence by PGS quintile, accounting for competing events (Aalen-Johansen)."
_NET_RISK_CAPTION = (
    "Cumulative incidence in a population without competing events (net risk). Where participants die of "
    "other causes, absolute risk is lower: add --competing to estimate it."
)
_FIT_PLOTS_BY_CAPTION: dict[str, Callable[..., SvgFigure]] = {
    "Variants remaining after each filtering step.": plots.variants,
    "Genotype SD check. Outliers have an inconsistent sample size, SE or allele frequency.": plots.sd_check,
    "Manhattan plot of the GWAS, thinned to its peaks. The line marks P = 5e-8.": plots.manhattan,
    "Fitted vs marginal effects. Variants in LD share one association signal.": plots.effects,
    "Per-variant heritability enrichment by annotation, with 95% credible intervals.": plots.enrichment,
    "Accuracy of the candidate models in the tuning set.": plots.tuning,
    "Trace plot of the MCMC chains, which should converge early.": plots.traces,
    "Component models of the combined PGS. Orange marks a negative coefficient.": plots.contributions,
}


def _render_figures(
    evaluation: Evaluation, plots_by_caption: dict[str, Callable[..., SvgFigure]], *plot_arguments: str
) -> list[tuple[str, str]]:
    """Return the caption and data URI of each plot, and skip those for which `evaluation` has no data.

    `plot_arguments`, such as a model name, are passed to each plot function after `evaluation`.
    """
    rendered_figures = []
    for caption, plot in plots_by_caption.items():
        with suppress(InputError):
            rendered_figures.append((caption, figure_to_data_uri(plot(evaluation, *plot_arguments))))
    return rendered_figures


def _build_metrics_table(metric_rows: pl.DataFrame, label_column: str, labels: list[str]) -> dict[str, Any]:
    """Pivot `metric_rows` into the table of the template's `metrics` macro, with one column per metric.

    `label_column` is "model" or "group", and `labels` are its values in display order. Labels beyond
    `MAX_REPORT_TABLE_ROWS` are only counted.
    """
    available_metrics = set(metric_rows["metric"])
    metrics = [metric for metric in METRIC_LABELS if metric in available_metrics]
    cells = {
        (row[label_column], row["metric"]): row
        for row in metric_rows.filter(pl.col("metric").is_in(metrics)).to_dicts()
    }
    table_rows = [
        (label, [cells.get((label, metric)) for metric in metrics])
        for label in labels[:MAX_REPORT_TABLE_ROWS]
    ]
    return {
        "label_column": label_column,
        "headers": [METRIC_LABELS[metric] for metric in metrics],
        "rows": table_rows,
        "omitted_row_count": len(labels) - len(table_rows),
    }


def _build_fit_sections(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Build the sections on the best model, and on the next best whose fit differs and stored figure data."""
    best_model, *other_models = evaluation.ranking
    described_models = [best_model]
    described_fits = [evaluation.matches.get(best_model, {}).get("fit")]
    for model in other_models:
        fit = evaluation.matches.get(model, {}).get("fit")
        if "figures" in (fit or {}) and fit not in described_fits:
            described_models.append(model)
            described_fits.append(fit)
    return [
        {
            "model": model,
            "match": evaluation.matches[model],
            "steps": plots.list_variant_filter_steps(evaluation, model),
            "figures": _render_figures(evaluation, _FIT_PLOTS_BY_CAPTION, model),
            "summary": (evaluation.matches[model]["fit"] or {}).get("summary", {}),
        }
        for model in described_models[:_MAX_DESCRIBED_FITS]
        if model in evaluation.matches
    ]


def _write_multi_trait_report(evaluation: Evaluation, associations: pl.DataFrame, output_path: str) -> None:
    """Write the report on several traits: a phenome-wide plot, and a table of the strongest associations."""
    write_page(
        output_path,
        "outcomes.html",
        summary=evaluation.summary,
        test_count=len(associations),
        figure_uri=figure_to_data_uri(plots.associations(evaluation)),
        best_model=evaluation.ranking[0],
        rows=associations.sort("strength", descending=True).head(MAX_REPORT_TABLE_ROWS).to_dicts(),
        effect_labels=_EFFECT_LABELS_BY_METRIC,
        provenance=evaluation.provenance,
    )


def write_evaluation_report(evaluation: Evaluation, output_path: str) -> None:
    """Write the HTML report of `evaluation`, for one trait or for several, to `output_path`."""
    if evaluation.associations is not None:
        return _write_multi_trait_report(evaluation, evaluation.associations, output_path)
    summary = evaluation.summary
    best_model = evaluation.ranking[0]
    best_model_rows = evaluation.table.filter(model=best_model)
    groups = best_model_rows["group"].unique(maintain_order=True).to_list()
    score_plots: dict[str, Callable[..., SvgFigure]] = {
        "Distribution of the PGS.": plots.distributions,
        "Association with the trait by PGS decile, adjusted for the covariates.": plots.quantiles,
        "ROC curves of each PGS, without covariates.": plots.roc,
        "Calibration of the model with covariates and PGS, by decile of predicted risk.": plots.calibration,
        _INCIDENCE_CAPTION if "competing" in summary else _NET_RISK_CAPTION: plots.incidence,
    }
    if len(evaluation.ranking) > 1:
        score_plots = {
            "Accuracy of the best models, with 95% confidence intervals.": plots.accuracy
        } | score_plots
    group_plots: dict[str, Callable[..., SvgFigure]] = {
        "Accuracy in each group.": plots.groups,
        "The cohort projected onto the reference PCs, in bins of at least five samples.": plots.pcs,
        f"Squared partial r, relative to {summary['training_group']}.": plots.portability,
    }
    overlap_status_by_model = {
        model: status for status, models in summary["overlap_check"].items() for model in models
    }
    group_table = None
    if len(groups) > 1:
        group_table = _build_metrics_table(
            best_model_rows.filter(pl.col("metric") != "r2max"), "group", groups
        )
    write_page(
        output_path,
        "evaluation.html",
        summary=summary,
        best_model=best_model,
        best_model_problems=evaluation.best_model_problems,
        overlap_status_by_model=overlap_status_by_model,
        listed_models=evaluation.ranking[:MAX_REPORT_TABLE_ROWS],
        primary_metric_label=METRIC_LABELS[evaluation.headline],
        overall={row["metric"]: row for row in best_model_rows.filter(group="all").to_dicts()},
        result=best_model_rows.filter(group="all", metric=evaluation.headline).row(0, named=True),
        model_table=_build_metrics_table(evaluation.table.filter(group="all"), "model", evaluation.ranking),
        group_table=group_table,
        score_figures=_render_figures(evaluation, score_plots),
        group_figures=_render_figures(evaluation, group_plots),
        fits=_build_fit_sections(evaluation),
        provenance=evaluation.provenance,
    )
