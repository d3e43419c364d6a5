"""The HTML report of one sample's polygenic scores."""

from datetime import date
from importlib.metadata import version
from typing import Any

import polars as pl

from prs_spark.report.pages import write_page
from prs_spark.stats.ancestry import UNASSIGNED


def write_sample_report(
    output_path: str,
    score_table: pl.DataFrame,
    top_variants_by_model: dict[str, pl.DataFrame],
    sample_summary: dict[str, Any],
) -> None:
    """Write the report of one sample. It shows no file paths, which could contain a participant's name.

    Args:
        output_path: The HTML file to write.
        score_table: One row per model, with the sample's score, percentile and coverage.
        top_variants_by_model: The variants that contribute most to each detailed model's score. Their
            `effect` is shown in SDs of the score if the model has a z score, and otherwise in raw units.
        sample_summary: The sample's ID and, for ancestry-adjusted scores, its ancestry group.
    """
    rows_by_model = {row["model"]: row for row in score_table.to_dicts()}
    sections = []
    for model, top_variants in top_variants_by_model.items():
        model_row = rows_by_model[model]
        score_sd = model_row["spread"] if model_row["z"] is not None else None
        top_variants = top_variants.with_columns(
            effect=pl.col("effect") / (score_sd or 1), bar=pl.col("effect") / pl.col("effect").abs().max()
        )
        sections.append(model_row | {"in_sds": bool(score_sd), "sites": top_variants.to_dicts()})
    write_page(
        output_path,
        "person.html",
        summary=sample_summary,
        is_unassigned=sample_summary.get("ancestry") == UNASSIGNED,
        models=list(rows_by_model.values()),
        sections=sections,
        has_x_variants=any("X" in top_variants["chrom"] for top_variants in top_variants_by_model.values()),
        scored_model_count=score_table["score"].count(),
        generator=f"prs-spark {version('prs-spark')} on {date.today()}",
    )
