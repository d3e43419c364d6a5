"""One GWAS, matched to its panel and checked, as the input of a fit."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.summary_types import FitInputSummary
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.engine.fitting.gwas_qc import GwasRows, MatchedGwasRows, check_against_panel, match_gwas
from prs_spark.engine.fitting.inputs import CheckedStudy, FitInput, create_site_reader
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.variants.keys import KEY_COLUMNS
from prs_spark.variants.matching import MatchResult, count_exclusion_reasons, format_exclusion_reasons


def _match_to_panel(sumstats: SumstatsDataset, panel: LoadedLdPanel) -> tuple[MatchedGwasRows, MatchResult]:
    gwas_rows = GwasRows.from_sumstats(sumstats)
    variants = panel.read_variants()
    match_result = match_gwas(gwas_rows, panel.ld_panel, variants)
    return MatchedGwasRows.from_match(gwas_rows, match_result, variants), match_result


def prepare_gwas_input(
    sumstats: SumstatsDataset, open_panel: LoadedLdPanel, is_unregularised: bool
) -> FitInput:
    """Match `sumstats` to `open_panel`, run the GWAS quality control, and return the input of a fit.

    With `is_unregularised`, no variant is rejected by quality control.
    """
    matched_rows, match_result = _match_to_panel(sumstats, open_panel)
    qc_result = check_against_panel(matched_rows, match_result, open_panel, is_unregularised)
    panel = open_panel.ld_panel
    marginals = qc_result.gwas.marginals
    trait = sumstats.trait_metadata
    summary: FitInputSummary = {
        "gwas": {
            "dialect": trait.dialect,
            "effect_allele": trait.effect_allele,
            "n": trait.n,
            "rows": trait.input_row_count,
        },
        "variants": len(marginals),
        "rejected": dict(
            Counter(trait.rejected) + Counter(count_exclusion_reasons(match_result.exclusion_reasons))
        ),
        **qc_result.summary,
    }
    if open_panel.annotation_summary:
        summary["annotations"] = open_panel.annotation_summary
    summary["notes"] = trait.notes + qc_result.notes
    if trait.samples is None:
        # Importing against a panel has already rejected the variants that best reveal a problem.
        problems = qc_result.problems or trait.problems
    else:  # the `gwas` command detected its problems from the genotypes
        problems = trait.problems + qc_result.problems
    return FitInput(
        method_input=qc_result.gwas,
        read_sites=create_site_reader(panel, marginals.variant_ids),
        weight_scale=marginals.per_allele_scale,
        build=panel.build or (None if match_result.has_build_mismatch else sumstats.build),
        label=sumstats.label,
        input_datasets=[sumstats, panel],
        summary=summary,
        training_sample_hashes=[sumstats.read("seen", sample_hashes.ROLE_AND_HASH_COLUMNS)],
        studies=[
            CheckedStudy(
                sumstats.label,
                trait,
                panel,
                qc_result.trait_sd,
                qc_result.heritability,
                problems,
                qc_result.ld_scores,
            )
        ],
        rejected_rows=[]
        if match_result.is_used.all()
        else [_iter_rejected_rows(sumstats, match_result.exclusion_reasons)],
        sd_plot_data=qc_result.sd_plot_data,
        unverified_regions=open_panel.unverified_regions,
    )


def _iter_rejected_rows(sumstats: SumstatsDataset, exclusion_reasons: np.ndarray) -> Iterator[pl.DataFrame]:
    """Yield the rows of `sumstats` that have an exclusion reason, with its text in the column `reason`."""
    for frame in sumstats.iter_sorted("variants", ["row", "file", "line", *KEY_COLUMNS]):
        reason_texts = format_exclusion_reasons(exclusion_reasons[frame["row"].to_numpy()])
        yield frame.with_columns(reason=reason_texts).drop_nulls("reason")
