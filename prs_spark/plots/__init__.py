"""The figures of the HTML reports, as matplotlib figures drawn from the results of commands.

A function that takes an `Evaluation` shows its best model, unless `model` names another. Each function raises
an `InputError` if its input has no data for the figure.
"""

import json
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.evaluation import Evaluation
from prs_spark.datasets.loader import require_dataset_type
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.errors import require
from prs_spark.formats.sites import get_chromosome_sort_key
from prs_spark.methods.core import diagnostics
from prs_spark.plots import figures, outcomes
from prs_spark.plots.figures import SvgFigure
from prs_spark.stats.evaluation import bin_pcs_by_group

FitFigureSource = Dataset | Evaluation  # fitted weights, or an evaluation of their scores


def _require_figure_data(data: Any, source: FitFigureSource, subject: str) -> Any:
    """Return `data`, or raise an `InputError` that names `source` and `subject` if it is None or empty."""
    require(data is not None and len(data), f"{source.label} has no data for a figure of {subject}.")
    return data


def _get_trait_index(weights: WeightsDataset, model: str | None) -> int:
    """Return the index of `model` among the per-trait models of a multi-trait fit."""
    model_names = [fit_record.model for fit_record in weights.meta.traits]
    require(
        model in model_names,
        f"{weights.label} has a model for each trait. Choose one: {', '.join(model_names[:30])}",
    )
    return model_names.index(model or "")


def _get_fit_figure_data(source: FitFigureSource, model: str | None, figure_name: str) -> Any:
    """Return the data that the fit of `model` stored for the figure `figure_name`."""
    data_by_figure = None
    if isinstance(source, Evaluation):
        fit = source.matches.get(source.resolve_model_name(model), {}).get("fit")
        data_by_figure = (fit or {}).get("figures")
    elif isinstance(source, WeightsDataset):
        data_by_figure = source.meta.figures
        if source.meta.traits:
            data_by_figure = source.meta.traits[_get_trait_index(source, model)].figures
    return _require_figure_data(
        (data_by_figure or {}).get(figure_name), source, figure_name.replace("_", " ")
    )


def manhattan(source: FitFigureSource, model: str | None = None, trait: str | None = None) -> SvgFigure:
    """Draw a Manhattan plot of a GWAS, thinned to its peaks.

    Args:
        source: Summary statistics, fitted weights, or an evaluation of their scores.
        model: The model to show. Required for the weights of a multi-trait fit. Default for an evaluation:
            its best model.
        trait: The trait to show, if `source` is summary statistics of several traits.

    Returns:
        A figure of -log10 P by genomic position, with a line at P = 5e-8.
    """
    if not isinstance(source, SumstatsDataset):
        return figures.plot_manhattan(_get_fit_figure_data(source, model, "manhattan"))
    rows = _require_figure_data(
        source.select_trait(trait).read("variants", ["chrom", "pos", "neg_log10_p"]).drop_nulls(), source, "P"
    )
    chromosomes = sorted(rows["chrom"].unique(), key=get_chromosome_sort_key)
    rows = rows.with_columns(pl.col("chrom").cast(pl.Enum(chromosomes)).to_physical()).sort("chrom", "pos")
    return figures.plot_manhattan(
        diagnostics.build_manhattan_data(chromosomes, *(column.to_numpy() for column in rows))
    )


def sd_check(source: FitFigureSource, model: str | None = None) -> SvgFigure:
    """Plot the genotype SDs implied by the GWAS against those in the LD reference.

    Variants far from the diagonal have an inconsistent sample size, standard error or allele frequency.

    Args:
        source: Fitted weights, or an evaluation of their scores.
        model: The model to show. Required for the weights of a multi-trait fit. Default for an evaluation:
            its best model.

    Returns:
        A scatter plot that distinguishes retained from rejected variants.
    """
    return figures.plot_sd_check(_get_fit_figure_data(source, model, "sd_check"))


def effects(source: FitFigureSource, model: str | None = None) -> SvgFigure:
    """Plot the fitted effects against the standardised marginal GWAS effects.

    Args:
        source: Fitted weights, or an evaluation of their scores.
        model: The model to show. Required for the weights of a multi-trait fit. Default for an evaluation:
            its best model.

    Returns:
        A scatter plot of variants, with the identity line.
    """
    return figures.plot_effects(_get_fit_figure_data(source, model, "effects"))


def enrichment(source: FitFigureSource, model: str | None = None) -> SvgFigure:
    """Plot the heritability enrichment of the 16 annotations that differ most significantly from 1.

    Args:
        source: Weights that were fitted with annotations, or an evaluation of their scores.
        model: The model to show. Required for the weights of a multi-trait fit. Default for an evaluation:
            its best model.

    Returns:
        A forest plot of per-variant heritability relative to the average, with 95% credible intervals.
    """
    if isinstance(source, WeightsDataset) and source.meta.traits:
        rows = source.read("enrichment").filter(
            model=source.meta.traits[_get_trait_index(source, model)].model
        )
        return figures.plot_enrichment(_require_figure_data(rows, source, "enrichment"))
    return figures.plot_enrichment(pl.DataFrame(_get_fit_figure_data(source, model, "enrichment")))


def tuning(source: FitFigureSource, model: str | None = None) -> SvgFigure:
    """Plot the accuracy of the candidate models in the tuning cohort, or in the held-out folds.

    Args:
        source: Fitted weights, or an evaluation of their scores.
        model: The model to show. Required for the weights of a multi-trait fit. Default for an evaluation:
            its best model.

    Returns:
        A figure of the partial correlation by hyperparameter, or by method if several were compared.
    """
    return figures.plot_tuning(_get_fit_figure_data(source, model, "tuning"))


def traces(source: FitFigureSource, model: str | None = None) -> SvgFigure:
    """Draw a trace plot of the MCMC chains, which should converge early.

    Args:
        source: Weights that were fitted by MCMC, or an evaluation of their scores.
        model: The model to show. Required for the weights of a multi-trait fit. Default for an evaluation:
            its best model.

    Returns:
        A figure of the variance explained by iteration, with one line per chain.
    """
    return figures.plot_traces(_get_fit_figure_data(source, model, "traces"))


def list_variant_filter_steps(
    evaluation: Evaluation, model: str | None = None
) -> list[tuple[str, int, dict[str, int]]]:
    """List the variant counts at each filtering step from the GWAS to the score.

    Args:
        evaluation: The result of `evaluate` on a scores dataset.
        model: The name of the model. Default: the best model.

    Returns:
        For each step, its label, the number of remaining variants, and the numbers excluded by reason.
    """
    match_report = _require_figure_data(
        evaluation.matches.get(evaluation.resolve_model_name(model)), evaluation, "variants"
    )
    steps: list[tuple[str, int, dict[str, int]]] = []
    fit_summary = match_report["fit"]["summary"] if match_report["fit"] else {}
    single_gwas = {"GWAS": fit_summary} if "gwas" in fit_summary else {}
    for gwas_name, gwas_summary in fit_summary.get("ancestries", single_gwas).items():
        steps += [
            (f"In {gwas_name}", gwas_summary["gwas"]["rows"], {}),
            (f"{gwas_name}, after QC", gwas_summary["variants"], gwas_summary["rejected"]),
        ]
    if "training" in fit_summary:
        steps.append(("Used in training", fit_summary["variants"], fit_summary["rejected"]))
    return [
        *steps,
        ("Nonzero weight", match_report["variants"], {}),
        ("Scored", match_report["matched"], json.loads(match_report["dropped"])),
    ]


def variants(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot the number of variants that remain after each filtering step from the GWAS to the score.

    Args:
        evaluation: The result of `evaluate` on a scores dataset.
        model: The name of the model. Default: the best model.

    Returns:
        A bar chart with one bar per step.
    """
    return figures.plot_variant_counts(list_variant_filter_steps(evaluation, model))


def accuracy(evaluation: Evaluation) -> SvgFigure:
    """Plot the primary metric, such as incremental R² or AUC, of the best 12 models.

    Args:
        evaluation: The result of `evaluate` for one trait.

    Returns:
        A forest plot with 95% confidence intervals, best model first.
    """
    rows = evaluation.table.filter(group="all", metric=evaluation.headline).drop_nulls("value")
    rows = _require_figure_data(rows, evaluation, "accuracy").sort(
        pl.col("model").cast(pl.Enum(evaluation.ranking))
    )
    return figures.plot_accuracy(rows.head(12), "model")


def groups(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot one model's primary metric in the first 12 groups of samples, such as ancestry groups.

    Args:
        evaluation: The result of `evaluate` for one trait, with groups.
        model: The name of the model. Default: the best model.

    Returns:
        A forest plot with 95% confidence intervals.
    """
    rows = evaluation.table.filter(
        model=evaluation.resolve_model_name(model), metric=evaluation.headline
    ).drop_nulls("value")
    rows = _require_figure_data(rows if len(rows) > 1 else None, evaluation, "groups")
    return figures.plot_accuracy(rows.head(12), "group")


def distributions(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot the distribution of the score in each ancestry group, or otherwise in cases and controls.

    Args:
        evaluation: The result of `evaluate` for one trait.
        model: The name of the model. Default: the best model.

    Returns:
        Overlaid density histograms of the standardised score.
    """
    densities = evaluation.histograms.get(evaluation.resolve_model_name(model))
    return figures.plot_distributions(_require_figure_data(densities, evaluation, "scores"))


def quantiles(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot the trait by decile of the score, adjusted for the covariates.

    Args:
        evaluation: The result of `evaluate` for one trait.
        model: The name of the model. Default: the best model.

    Returns:
        A figure of the trait's mean, or of the odds ratio or hazard ratio versus the middle quintile, with
        95% confidence intervals.
    """
    rows = evaluation.table.filter(
        pl.col("metric").str.contains(r"_q\d+$"), model=evaluation.resolve_model_name(model), group="all"
    )
    return figures.plot_quantiles(
        _require_figure_data(rows, evaluation, "quantiles"), evaluation.summary["trait"]
    )


def roc(evaluation: Evaluation) -> SvgFigure:
    """Plot the ROC curves of the best five models, without covariates.

    Args:
        evaluation: The result of `evaluate` for a binary trait.

    Returns:
        A figure with one curve per model.
    """
    curves = {name: evaluation.rocs[name] for name in evaluation.ranking[:5] if name in evaluation.rocs}
    return figures.plot_roc(_require_figure_data(curves, evaluation, "ROC curves"))


def calibration(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot the observed proportion of cases by decile of the risk that the covariates and the score predict.

    Args:
        evaluation: The result of `evaluate` for a binary trait.
        model: The name of the model. Default: the best model.

    Returns:
        A calibration plot with 95% confidence intervals and the identity line.
    """
    points = evaluation.calibrations.get(evaluation.resolve_model_name(model))
    return outcomes.plot_calibration(_require_figure_data(points, evaluation, "calibration"))


def incidence(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot the cumulative incidence in the highest, middle and lowest quintile of the score.

    Args:
        evaluation: The result of `evaluate` with `time`.
        model: The name of the model. Default: the best model.

    Returns:
        A figure of Aalen-Johansen estimates if the evaluation had `competing` events, and otherwise of the
        net risk, 1 - Kaplan-Meier.
    """
    curves = _require_figure_data(
        evaluation.incidences.get(evaluation.resolve_model_name(model)), evaluation, "incidence"
    )
    return outcomes.plot_incidence(curves, evaluation.summary["time"], "competing" in evaluation.summary)


def associations(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Draw a phenome-wide association plot of one model.

    Args:
        evaluation: The result of `evaluate` for several traits.
        model: The name of the model. Default: the best model.

    Returns:
        A figure of each trait's z statistic, which highlights those with a false discovery rate below 5%.
    """
    rows = _require_figure_data(evaluation.associations, evaluation, "many traits").filter(
        model=evaluation.resolve_model_name(model)
    )
    return outcomes.plot_associations(_require_figure_data(rows, evaluation, "this model"))


def contributions(source: FitFigureSource, model: str | None = None) -> SvgFigure:
    """Plot the component models that contribute most to the variance of a combined score.

    Args:
        source: The weights from `combine`, or an evaluation of their scores.
        model: The combined model, if `source` is an evaluation. Default: its best model.

    Returns:
        A bar chart of variance fractions. Components with a negative coefficient are orange.
    """
    return outcomes.plot_contributions(_get_fit_figure_data(source, model, "contributions"))


def pcs(source: Dataset | Evaluation) -> SvgFigure:
    """Plot the ancestry groups on the first two principal components.

    Samples are binned on a grid, and only bins of at least five are drawn, so that no individual is shown.

    Args:
        source: The result of `ancestry`, or an evaluation that used one.

    Returns:
        A scatter plot of bins, whose marker area increases with their sample count.
    """
    if isinstance(source, Evaluation):
        return figures.plot_pcs(_require_figure_data(source.clouds, source, "PCs"))
    source = require_dataset_type(source, AncestryDataset)
    samples = source.read("samples")
    indices_by_group = {
        group: np.flatnonzero(samples["group"] == group) for group in samples["group"].unique().sort()
    }
    binned_pcs = bin_pcs_by_group(source.get_pc_matrix(samples), indices_by_group)
    return figures.plot_pcs(_require_figure_data(binned_pcs, source, "PCs"))


def qc(source: Dataset, name: str) -> SvgFigure:
    """Plot the histogram of a quality control statistic.

    Args:
        source: The result of `qc`.
        name: The statistic: "sample_call_rate", "heterozygosity", "sex", "kinship", "variant_call_rate",
            "frequency", "info" or "hardy_weinberg". Only those that were computed are available.

    Returns:
        A histogram with a logarithmic count axis, and dashed lines at the thresholds.
    """
    data_by_figure = require_dataset_type(source, QcDataset).meta.figures
    require(
        name in data_by_figure,
        f"{source.label} has no figure {name}. Choose from: {', '.join(data_by_figure)}.",
    )
    return figures.plot_histogram(data_by_figure[name])


def portability(evaluation: Evaluation, model: str | None = None) -> SvgFigure:
    """Plot each ancestry group's relative accuracy against its PC distance from the training group.

    Args:
        evaluation: The result of `evaluate` with `ancestry`.
        model: The name of the model. Default: the best model.

    Returns:
        A figure of the squared partial correlation relative to the training group's, with 95% confidence
        intervals.
    """
    rows = evaluation.table.filter(model=evaluation.resolve_model_name(model))
    distances = rows.filter(metric="pc_distance").select("group", distance="value")
    rows = rows.filter(metric="relative_accuracy").join(distances, "group").drop_nulls("distance")
    return figures.plot_portability(_require_figure_data(rows, evaluation, "portability"))
