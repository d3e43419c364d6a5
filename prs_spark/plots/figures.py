"""The drawing code of the report's figures, from arrays and tables. No figure shows an individual sample."""

import io
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from prs_spark.stats.evaluation import HISTOGRAM_BIN_EDGES

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31"]
METRIC_LABELS = {
    "auc": "AUC",
    "c_index": "Harrell's C",
    "hazard_ratio_per_sd": "Hazard ratio per SD",
    "c_index_gain": "Increase in C",
    "incremental_r2": "Incremental R²",
    "r2": "R²",
    "partial_r": "Partial r",
    "beta_per_sd": "Effect per SD",
    "odds_ratio_per_sd": "Odds ratio per SD",
    "nagelkerke_r2": "Nagelkerke R²",
    "liability_r2": "Liability R²",
    "r2max": "Expected R²",
    "relative_accuracy": "Relative accuracy",
    "pc_distance": "PC distance",
    "c_index_difference": "Difference from baseline",
    "auc_difference": "Difference from baseline",
    "incremental_r2_difference": "Difference from baseline",
}
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#888888", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
_RC_PARAMS: Any = {
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10.5,
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "prs-spark",
    "text.parse_math": False,  # labels contain user-supplied names, which may have dollar signs
    "text.usetex": False,
}


class SvgFigure(MatplotlibFigure):
    """A matplotlib figure that displays as SVG in a notebook, with or without pyplot."""

    def _repr_svg_(self) -> str:
        """Render the figure as an <svg> element, without an XML prologue or metadata."""
        stream = io.StringIO()
        with matplotlib.rc_context(_RC_PARAMS):
            self.savefig(stream, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        document = stream.getvalue()
        return document[document.index("<svg") :]


def with_new_figure[**P](draw: Callable[Concatenate[Axes, P], object]) -> Callable[P, SvgFigure]:
    """Decorate `draw`, whose first parameter is an `Axes`, to draw on a new figure and return it."""

    @wraps(draw)
    def create_figure(*args: P.args, **kwargs: P.kwargs) -> SvgFigure:
        with matplotlib.rc_context(_RC_PARAMS):
            figure = SvgFigure(figsize=(5, 3.4), layout="constrained")
            draw(figure.subplots(), *args, **kwargs)
        return figure

    return create_figure


def truncate_label(label: str, max_length: int = 26) -> str:
    """Replace unprintable characters with spaces, and elide the middle of a label beyond `max_length`."""
    label = "".join(character if character.isprintable() else " " for character in label)
    return label if len(label) <= max_length else f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"


def add_legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Add a legend of the first ten `labels`, if there are several. `options` are passed to `Axes.legend`."""
    if len(labels) > 1:
        # matplotlib hides a label that starts with an underscore, which the zero-width space prevents.
        legend_labels = [f"\N{ZERO WIDTH SPACE}{truncate_label(label)}" for label in labels[:10]]
        axes.legend(handles[:10], legend_labels, **options)


def _get_error_bars(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the `value` column, and its distances to `lower` and `upper` as a (2, rows) array."""
    estimates, lower, upper = (rows[name].to_numpy() for name in ("value", "lower", "upper"))
    return estimates, abs(np.array([estimates - lower, upper - estimates]))


@with_new_figure
def plot_accuracy(axes: Axes, metric_rows: pl.DataFrame, label_column: str) -> None:
    """Draw a forest plot of one metric, with a row for each model or group in `label_column`."""
    estimates, error_bars = _get_error_bars(metric_rows)
    metric = metric_rows["metric"][0]
    axes.errorbar(estimates, range(len(metric_rows)), xerr=error_bars, fmt="o", capsize=3)
    null_value = 0.5 if metric in ("auc", "c_index") else 0
    axes.axvline(null_value, **REFERENCE_LINE_STYLE)
    axes.locator_params(axis="x", nbins=5)
    axes.set_yticks(range(len(metric_rows)), map(truncate_label, metric_rows[label_column]))
    axes.set(xlabel=METRIC_LABELS[metric], ylim=(len(metric_rows) - 0.5, -0.5))


@with_new_figure
def plot_quantiles(axes: Axes, metric_rows: pl.DataFrame, trait_name: str) -> None:
    """Plot the mean, odds ratio or hazard ratio by score decile, from metrics named like `mean_q1`."""
    estimates, error_bars = _get_error_bars(metric_rows)
    deciles = metric_rows["metric"].str.extract(r"(\d+)$").cast(pl.Int32)
    axes.errorbar(deciles, estimates, error_bars, fmt="o", capsize=3)
    axes.set(
        xticks=range(1, 11), xlabel="PGS decile", ylabel=f"Adjusted mean of {truncate_label(trait_name, 18)}"
    )
    metric = metric_rows["metric"][0]
    if metric.startswith(("odds", "hazard")):
        axes.plot([4.7, 6.3], [1, 1], linewidth=4, color=COLOURS[6])  # the reference deciles, 5 and 6
        axes.axhline(1, **REFERENCE_LINE_STYLE)
        ratio_name = "OR" if metric.startswith("odds") else "HR"
        axes.set(ylabel=f"{ratio_name} vs the middle quintile", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


@with_new_figure
def plot_distributions(axes: Axes, densities: dict[str, np.ndarray]) -> None:
    """Draw one histogram outline per group, from its `densities` in the bins of `HISTOGRAM_BIN_EDGES`."""
    outlines = [axes.stairs(density, HISTOGRAM_BIN_EDGES, linewidth=1.6) for density in densities.values()]
    add_legend(axes, outlines, list(densities))
    axes.set(xlabel="Standardised PGS", ylabel="Density")


@with_new_figure
def plot_histogram(axes: Axes, data: dict[str, Any]) -> None:
    """Draw a QC histogram on a logarithmic count axis, so that a few outliers are visible.

    `data` has the axis `label`, the bin `edges`, the `counts` by series, and the thresholds in `limits`.
    """
    # Fixed margins halve the rendering time, and the labels of these figures always have a similar size.
    axes.figure.set_layout_engine(None)  # type: ignore[union-attr]
    axes.set_position((0.19, 0.15, 0.78, 0.82))
    counts_by_series = data["counts"]
    patches = [
        axes.stairs(counts, data["edges"], fill=True, alpha=0.7) for counts in counts_by_series.values()
    ]
    add_legend(axes, patches, list(counts_by_series))
    for threshold in data["limits"]:
        axes.axvline(threshold, **REFERENCE_LINE_STYLE)
    # A single series with a one-word name, such as "variants", names the unit that is counted.
    series_names = list(counts_by_series)
    unit = series_names[0] if len(series_names) == 1 and " " not in series_names[0] else "samples"
    max_count = max(map(max, counts_by_series.values()))
    axes.set(xlabel=data["label"], ylabel=unit.capitalize(), yscale="log", ylim=(0.6, max(10, 2 * max_count)))
    axes.locator_params(axis="x", nbins=6)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.minorticks_off()


@with_new_figure
def plot_roc(axes: Axes, curves: dict[str, np.ndarray]) -> None:
    """Draw each model's ROC curve, from a (2, points) array of false and true positive rates."""
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    lines = [axes.plot(*curve)[0] for curve in curves.values()]
    add_legend(axes, lines, list(curves), loc="lower right")
    axes.set(xlabel="False positive rate", ylabel="True positive rate")


@with_new_figure
def plot_pcs(axes: Axes, binned_pcs_by_group: dict[str, np.ndarray]) -> None:
    """Draw each group's bins, from a (bins, 3) array of PC1, PC2 and the sample count."""
    max_count = max(bins[:, 2].max() for bins in binned_pcs_by_group.values())
    markers = [
        axes.scatter(pc1, pc2, 6 + 90 * sample_counts / max_count, alpha=0.65, linewidths=0)
        for pc1, pc2, sample_counts in map(np.transpose, binned_pcs_by_group.values())
    ]
    add_legend(axes, markers, list(binned_pcs_by_group))
    axes.set(xlabel="PC1", ylabel="PC2")


@with_new_figure
def plot_portability(axes: Axes, metric_rows: pl.DataFrame) -> None:
    """Plot each group's relative accuracy against the PC `distance` that its row in `metric_rows` has."""
    estimates, error_bars = _get_error_bars(metric_rows)
    axes.errorbar(metric_rows["distance"], estimates, error_bars, fmt="o", capsize=3)
    for group, distance, estimate in metric_rows.select("group", "distance", "value").rows():
        axes.annotate(truncate_label(group, 14), (distance, estimate), (6, 4), textcoords="offset points")
    axes.axhline(1, **REFERENCE_LINE_STYLE)
    axes.margins(0.15)
    axes.set(xlabel="PC distance from the training group", ylabel="Relative accuracy", ylim=(0, None))


@with_new_figure
def plot_variant_counts(axes: Axes, steps: list[tuple[str, int, dict[str, int]]]) -> None:
    """Draw a bar for the remaining variants of each of `steps`, from `list_variant_filter_steps`."""
    step_labels, variant_counts, _ = zip(*steps, strict=True)
    bars = axes.barh(step_labels, variant_counts, 0.6)
    axes.bar_label(bars, [f"{count:,}" for count in variant_counts], padding=3)
    axes.set(xlim=(0, 1.3 * max(variant_counts)), xticks=[], xlabel="Variants", ylim=(len(steps) - 0.4, -0.6))


@with_new_figure
def plot_manhattan(axes: Axes, data: dict[str, Any]) -> None:
    """Draw a Manhattan plot.

    `data` has the names of the `chromosomes`, and per variant `chrom` (an index into those names), `pos` and
    `neg_log10_p`.
    """
    chrom_indices = np.array(data["chrom"])
    positions = np.array(data["pos"], float)
    chromosome_count = len(data["chromosomes"])
    positions_by_chrom = []
    for chrom_index in range(chromosome_count):
        is_on_chromosome = chrom_indices == chrom_index
        positions_by_chrom.append(positions[is_on_chromosome] if is_on_chromosome.any() else np.zeros(1))
    chrom_lengths = np.array([np.ptp(chrom_positions) + 1 for chrom_positions in positions_by_chrom])
    chrom_offsets = np.cumsum(chrom_lengths) - chrom_lengths
    min_positions = np.array([chrom_positions.min() for chrom_positions in positions_by_chrom])
    genome_positions = chrom_offsets[chrom_indices] + positions - min_positions[chrom_indices]
    neg_log10_p = np.array(data["neg_log10_p"])
    for parity, colour in enumerate((COLOURS[0], COLOURS[5])):
        has_parity = chrom_indices % 2 == parity
        axes.plot(genome_positions[has_parity], neg_log10_p[has_parity], ".", markersize=3.5, color=colour)
    axes.axhline(-np.log10(5e-8), **REFERENCE_LINE_STYLE)
    # Of the short chromosomes, only every third is labelled, so that the labels do not overlap.
    labelled_indices = [
        chrom_index
        for chrom_index in range(chromosome_count)
        if chrom_lengths[chrom_index] > chrom_lengths.sum() / 22 or chrom_index % 3 == 0
    ]
    axes.set_xticks(
        (chrom_offsets + chrom_lengths / 2)[labelled_indices],
        [truncate_label(data["chromosomes"][chrom_index], 6) for chrom_index in labelled_indices],
    )
    axes.set(xlabel="Chromosome", ylabel="-log10 P")


@with_new_figure
def plot_sd_check(axes: Axes, data: dict[str, Any]) -> None:
    """Plot the GWAS's `implied` genotype SDs against the `panel`'s, and mark the variants that `failed`."""
    panel_sd, implied_sd, is_rejected = (np.array(data[name]) for name in ("panel", "implied", "failed"))
    masks_by_label = {"retained": ~is_rejected, "rejected": is_rejected}
    masks_by_label = {label: mask for label, mask in masks_by_label.items() if mask.any()}
    markers = [
        axes.plot(panel_sd[mask], implied_sd[mask], ".", markersize=3.5)[0]
        for mask in masks_by_label.values()
    ]
    add_legend(axes, markers, list(masks_by_label))
    axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    axes.set(
        xlabel="Genotype SD in the LD reference",
        ylabel="Genotype SD implied by the GWAS",
        ylim=(0, min(2, 1.1 * implied_sd.max())),
    )


@with_new_figure
def plot_effects(axes: Axes, data: dict[str, Any]) -> None:
    """Plot the `fitted` effects in `data` against the standardised `marginal` effects."""
    axes.plot(data["marginal"], data["fitted"], ".", markersize=4)
    axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    axes.set(xlabel="Standardised marginal effect", ylabel="Fitted effect")


@with_new_figure
def plot_tuning(axes: Axes, candidate_records: list[dict[str, Any]]) -> None:
    """Plot the partial correlation `r` of each candidate, whose record also has its `method` and `options`.

    With one method, the x axis is the hyperparameter with the most distinct values, and each combination of
    the others is a curve. With several methods, each method's candidates form one row.
    """
    methods = list(dict.fromkeys(record["method"] for record in candidate_records))
    candidate_options = [
        {name: value for name, value in record["options"].items() if name != "coefficient"}
        for record in candidate_records
    ]
    common_names = [
        name for name in candidate_options[-1] if all(name in options for options in candidate_options)
    ]
    if len(methods) > 1 or not common_names:
        for method_index, method in enumerate(methods):
            correlations = [record["r"] for record in candidate_records if record["method"] == method]
            axes.plot(correlations, [method_index] * len(correlations), "o", alpha=0.6)
        axes.set_yticks(range(len(methods)), map(truncate_label, methods))
        axes.set(xlabel="Partial r in the tuning set", ylim=(len(methods) - 0.5, -0.5))
        return

    def count_distinct_values(option_name: str) -> int:
        return len({options[option_name] for options in candidate_options})

    x_option = max(common_names, key=count_distinct_values)
    points_by_label = dict[str, Any]()
    for options, record in zip(candidate_options, candidate_records, strict=True):
        label = ", ".join(f"{name} {value:.2g}" for name, value in options.items() if name != x_option)
        points_by_label.setdefault(label, []).append((options[x_option], record["r"]))
    lines = []
    for points in points_by_label.values():
        x_values, y_values = zip(*sorted(points), strict=True)
        lines.append(axes.plot(x_values, y_values, ".-", linewidth=1)[0])
    if len(points_by_label) <= 8:
        add_legend(axes, lines, list(points_by_label))
    if min(options[x_option] for options in candidate_options) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=x_option, ylabel="Partial r in the tuning set")


@with_new_figure
def plot_enrichment(axes: Axes, enrichment_rows: pl.DataFrame) -> None:
    """Draw a forest plot of the 16 annotations whose log enrichment is largest relative to its interval."""
    significance = pl.col("enrichment").log().abs() / (pl.col("upper") / pl.col("lower")).log()
    enrichment_rows = enrichment_rows.top_k(16, by=significance).sort("enrichment", descending=True)
    estimates, error_bars = _get_error_bars(enrichment_rows.rename({"enrichment": "value"}))
    axes.errorbar(estimates, range(len(enrichment_rows)), xerr=error_bars, fmt="o", markersize=4, capsize=2)
    axes.axvline(1, **REFERENCE_LINE_STYLE)
    axes.set_yticks(
        range(len(enrichment_rows)), map(truncate_label, enrichment_rows["annotation"]), fontsize=8.5
    )
    axes.set(xlabel="Heritability enrichment", xscale="log", ylim=(len(enrichment_rows) - 0.5, -0.5))
    has_wide_range = np.divide(*axes.get_xlim()) < 0.25
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if has_wide_range else MaxNLocator(5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


@with_new_figure
def plot_traces(axes: Axes, data: dict[str, Any]) -> None:
    """Plot the variance explained by each of the MCMC `chains` in `data`, at the iterations `sweeps`."""
    axes.plot(data["sweeps"], np.transpose(data["chains"]), linewidth=0.8)
    axes.set(xlabel="MCMC iteration", ylabel="Variance explained", ylim=(0, None))
