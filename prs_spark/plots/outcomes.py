"""Figures of cumulative incidence, calibration, phenome-wide associations and combined scores."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from prs_spark.plots.figures import COLOURS, REFERENCE_LINE_STYLE, add_legend, truncate_label, with_new_figure


@with_new_figure
def plot_incidence(
    axes: Axes, curves: dict[str, np.ndarray], time_label: str, has_competing_events: bool
) -> None:
    """Draw the cumulative incidence `curves` of the highest, middle and lowest quintile, in that order.

    Each curve is a (2, points) array of times and incidences.
    """
    lines = [
        axes.plot(*curve, color=COLOURS[colour_index])[0]
        for curve, colour_index in zip(curves.values(), (1, 6, 0), strict=True)
    ]
    add_legend(axes, lines, list(curves), loc="upper left")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    y_label = "Cumulative incidence" if has_competing_events else "Net risk (1 - Kaplan-Meier)"
    axes.set(xlabel=truncate_label(time_label), ylabel=y_label, ylim=(0, None))


@with_new_figure
def plot_calibration(axes: Axes, points: np.ndarray) -> None:
    """Draw a calibration plot. `points` is (3, bins): predicted risk, observed risk and its SE."""
    predicted_risk, observed_risk, standard_error = points[0], points[1], points[2]
    axes.errorbar(predicted_risk, observed_risk, 1.96 * standard_error, fmt="o", markersize=4, capsize=2)
    axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    axes.set(xlabel="Predicted risk", ylabel="Observed proportion of cases")


@with_new_figure
def plot_contributions(axes: Axes, contribution_rows: list[dict[str, Any]]) -> None:
    """Draw each component's variance fraction (`share`), in orange if its `factor` is negative."""
    colours = [COLOURS[row["factor"] < 0] for row in contribution_rows]
    axes.barh(range(len(contribution_rows)), [row["share"] for row in contribution_rows], 0.7, color=colours)
    axes.set_yticks(
        range(len(contribution_rows)),
        [truncate_label(row["model"]) for row in contribution_rows],
        fontsize=8.5,
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="Fraction of the combined PGS variance", ylim=(len(contribution_rows) - 0.4, -0.6))


@with_new_figure
def plot_associations(axes: Axes, association_rows: pl.DataFrame) -> None:
    """Plot one model's `z` statistic for each `trait`, and highlight those with an `fdr` below 5%.

    Up to 12 of the strongest associations are labelled, unless their labels would overlap.
    """
    axes.figure.set_size_inches(9.6, 4)  # type: ignore[union-attr]
    association_rows = association_rows.with_row_index("x")
    significant_rows = association_rows.filter(pl.col("fdr") < 0.05)
    axes.plot(association_rows["x"], association_rows["z"], ".", markersize=4, color="#aab2bb")
    rows_by_sign = (significant_rows.filter(pl.col("z") < 0), significant_rows.filter(pl.col("z") > 0))
    for colour, rows in zip(COLOURS, rows_by_sign, strict=False):
        axes.plot(rows["x"], rows["z"], "o", markersize=4, color=colour)
    if len(significant_rows):
        z_threshold = abs(significant_rows["z"].to_numpy()).min()
        for sign in (1, -1):
            axes.axhline(sign * z_threshold, **REFERENCE_LINE_STYLE)
    axes.margins(0.03, 0.08)
    x_range, z_range = np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())
    labelled_points: list[tuple[float, float]] = []
    strongest_rows = (
        significant_rows.sort(pl.col("z").abs(), descending=True).select("x", "z", "trait").head(12)
    )
    for x, z, trait in strongest_rows.rows():
        is_clear_of_labels = all(
            abs(x - other_x) > 0.3 * x_range or abs(z - other_z) > 0.05 * z_range
            for other_x, other_z in labelled_points
        )
        if not is_clear_of_labels:
            continue
        is_near_right_edge = x > 0.8 * len(association_rows)
        axes.annotate(
            truncate_label(trait, 22),
            (x, z),
            xytext=(-6 if is_near_right_edge else 6, -3),
            textcoords="offset points",
            ha="right" if is_near_right_edge else "left",
            fontsize=9,
        )
        labelled_points.append((x, z))
    axes.set(xlabel="Trait", ylabel="z statistic", xticks=[])
