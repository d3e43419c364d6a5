"""Execution of a method on its input, and selection among its candidate models."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import polars as pl

from prs_spark.datasets.summary_types import FitResultSummary, FitSummary, TuningSummary
from prs_spark.datasets.weights import FitRecord
from prs_spark.engine.fitting.calibration import ScoreCalibration, calibrate_score
from prs_spark.engine.fitting.fit_assessment import assess_fit
from prs_spark.engine.fitting.inputs import FitInput
from prs_spark.engine.fitting.tuning_scorer import TuningCohortScorer
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.errors import require
from prs_spark.methods.core import diagnostics
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet, combine_effects
from prs_spark.methods.core.chains import format_interval
from prs_spark.methods.core.method import FitMethod
from prs_spark.spill import MemmapAllocator, iter_row_slices
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.stats.overlap import is_overlap_detectable


@dataclass(frozen=True)
class FitSpec:
    """The method and settings that all traits of a fit share."""

    method: FitMethod[Any]
    method_options: Any  # an instance of the method's `Options`
    seed: int
    needs_posterior_draws: bool
    allow_overlap: bool

    def __post_init__(self) -> None:
        require(self.seed >= 0, f"--seed {self.seed} is negative. Give a non-negative integer.")


@dataclass(frozen=True)
class TraitInput:
    """One trait of a fit."""

    model_name: str
    trait_name: str | None
    fit_input: FitInput
    tuning_cohort: PhenotypedCohort | None


@dataclass(frozen=True)
class FittedTrait:
    trait_input: TraitInput
    candidates: CandidateSet
    selected_indices: np.ndarray  # of the retained candidates
    posterior_draws: np.ndarray | None
    record: FitRecord


def run_method(fit_spec: FitSpec, trait_input: TraitInput, allocator: MemmapAllocator) -> FittedTrait:
    """Fit one trait, select among the candidates, and calibrate and assess the result.

    With a tuning cohort, the `weight_scale` of the returned input includes the calibration factor.
    """
    method = fit_spec.method
    fit_input = trait_input.fit_input
    tuning_cohort = trait_input.tuning_cohort
    method_input = fit_input.method_input
    tuning_scorer = TuningCohortScorer(tuning_cohort, fit_input, allocator) if tuning_cohort else None
    if isinstance(method_input, AlignedGwas):
        method_input = replace(method_input, seed=fit_spec.seed, tuning=tuning_scorer, allocator=allocator)
    candidates = method.fit(method_input, fit_spec.method_options)
    is_unregularised = isinstance(method_input, AlignedGwas) and method_input.is_unregularised
    require(
        not candidates.diverged.all(),
        f"The fit diverged: the LD panel does not suit {fit_input.label}. "
        + ("Omit --plain." if is_unregularised else "Use a larger panel of the GWAS's ancestry."),
    )
    selected_indices = _select_candidates(tuning_scorer, candidates, trait_input.trait_name)
    posterior_draws = None
    if fit_spec.needs_posterior_draws and method.draw_posterior and isinstance(method_input, AlignedGwas):
        posterior_draws = method.draw_posterior(
            method_input,
            fit_spec.method_options,
            candidates.options[selected_indices[0]] | candidates.draw_options,
        )
    require(
        any(
            candidates.effects[row_slice, selected_indices].any()
            for row_slice in iter_row_slices(candidates.effects)
        ),
        f"Every weight is 0: no effect in {fit_input.label} passes the penalty or threshold. Relax it, or "
        "use more samples.",
    )
    calibration = None
    if tuning_scorer and not is_unregularised:
        calibration = _calibrate_candidate(tuning_scorer, candidates, selected_indices[0])
    if calibration:
        trait_input = replace(
            trait_input,
            fit_input=replace(fit_input, weight_scale=fit_input.weight_scale * calibration.weight_factor),
        )
    fit_statistics = assess_fit(
        fit_input, candidates, selected_indices, len(tuning_cohort.samples) if tuning_cohort else None
    )
    if (
        tuning_scorer
        and isinstance(method_input, AlignedGwas)
        and not (fit_statistics.samples_known or fit_spec.allow_overlap)
    ):
        overlap_problems = _check_overlap(
            tuning_scorer, method_input, candidates, selected_indices[0], fit_input.label
        )
        fit_statistics = replace(fit_statistics, problems=[*fit_statistics.problems, *overlap_problems])
    summary = _summarise_fit(
        fit_input, method.name, candidates, selected_indices, tuning_cohort, fit_statistics
    )
    if calibration and summary["tuning"]:
        summary["tuning"] |= {
            "calibration_slope": round(calibration.slope, 4),
            "weights_multiplied_by": round(calibration.weight_factor, 4),
        }
    figures = _build_figure_data(fit_input, method.name, candidates, selected_indices[0])
    return FittedTrait(
        trait_input,
        candidates,
        selected_indices,
        posterior_draws,
        FitRecord(trait_input.model_name, fit_statistics, dict(summary), figures),
    )


def _select_candidates(
    tuning_scorer: TuningCohortScorer | None, candidates: CandidateSet, trait_name: str | None
) -> np.ndarray:
    """Return the indices of the candidates to retain.

    That is the most accurate candidate in the tuning cohort. Without one, it is the method's default or, if
    it has none, every candidate that did not diverge. Tuning sets `candidates.accuracy` if it is None.
    """
    if tuning_scorer is None:
        if candidates.default_index is None:
            return np.flatnonzero(~candidates.diverged)
        return np.array([candidates.default_index])
    if candidates.accuracy is None:
        accuracy = tuning_scorer.null_model.compute_partial_r(tuning_scorer.score_effects(candidates.effects))
        candidates.accuracy = np.where(candidates.diverged, np.nan, accuracy)
    best_index = int(np.nanargmax(candidates.accuracy))
    # A good score can correlate slightly negatively in a small cohort, so only z <= -3 is an error.
    median_accuracy = np.nanmedian(
        [*candidates.accuracy, *(record.accuracy for record in candidates.intermediate_records)]
    )
    require(
        median_accuracy * np.sqrt(len(tuning_scorer.null_model.residuals)) > -3,
        f"The candidates are negatively correlated with {trait_name} in the tuning cohort (median "
        f"correlation {median_accuracy:.3f}). Check the GWAS's effect allele, and that --trait is its trait, "
        "coded in the same direction.",
    )
    return np.array([best_index])


def _calibrate_candidate(
    tuning_scorer: TuningCohortScorer, candidates: CandidateSet, candidate_index: int
) -> ScoreCalibration | None:
    """Regress the tuning cohort's trait on the score of the candidate at `candidate_index`."""
    assert candidates.accuracy is not None
    (score,) = tuning_scorer.score_effects(
        combine_effects(candidates.effects, np.arange(len(candidates.options)) == candidate_index)
    )
    trait = tuning_scorer.tuning_cohort.trait
    held_out_r = float(candidates.accuracy[candidate_index])
    return calibrate_score(
        score.astype(np.float64),
        trait.values,
        tuning_scorer.tuning_cohort.covariates,
        trait.is_binary,
        held_out_r,
    )


def _check_overlap(
    tuning_scorer: TuningCohortScorer,
    gwas: AlignedGwas,
    candidates: CandidateSet,
    candidate_index: int,
    gwas_label: str,
) -> list[str]:
    """Return a problem if `gwas` appears to include the tuning samples, which selected `candidate_index`."""
    assert candidates.accuracy is not None
    if not is_overlap_detectable(
        candidates.accuracy[candidate_index], len(tuning_scorer.tuning_cohort.samples)
    ):
        return []
    overlap_fraction = tuning_scorer.estimate_overlap_fraction(gwas.marginals.marginal_effects)
    if overlap_fraction is None:
        return []
    return [
        f"{gwas_label} appears to include the tuning samples: its scores on the two halves of the genome are "
        f"correlated, which accounts for at least {overlap_fraction:.0%} of their R². Tuning then favours "
        "overfitted weights. Choose other samples with --keep, or omit --tune."
    ]


def _summarise_fit(
    fit_input: FitInput,
    method_name: str,
    candidates: CandidateSet,
    selected_indices: np.ndarray,
    tuning_cohort: PhenotypedCohort | None,
    fit_statistics: FitStatistics,
) -> FitSummary:
    """Return the summary of a fit. It reports the options of the selected candidate if there is only one."""
    best_record = candidates.to_records(method_name)[selected_indices[0]]
    result: FitResultSummary = {"chosen": best_record.options} if len(selected_indices) == 1 else {}
    result |= cast(FitResultSummary, candidates.summary)
    if "expected_r2" in result and not fit_statistics.converged:  # it assumes that the model fits the data
        result["expected_r2"] = None
    if candidates.enrichment is not None:
        result["enrichment"] = _format_enrichment(candidates.enrichment)
    tuning_summary: TuningSummary | None = None
    if tuning_cohort:
        tuning_summary = {
            "samples": len(tuning_cohort.samples),
            "partial_r": round(best_record.accuracy, 4),
            **tuning_cohort.summary,
        }
    return {
        "method": method_name,
        **fit_input.summary,
        "models": len(selected_indices),
        "candidates": len(candidates.options) + len(candidates.intermediate_records),
        **result,
        "retried_blocks": int(candidates.retried_block_counts[selected_indices].max()),
        "tuning": tuning_summary,
        "converged": fit_statistics.converged,
        "problems": fit_statistics.problems,
    }


def _format_enrichment(enrichment: pl.DataFrame) -> dict[str, str]:
    """Format each annotation's enrichment with its 95% interval, in descending order of enrichment."""
    rows = enrichment.sort("enrichment", descending=True).select("annotation", "enrichment", "lower", "upper")
    return {name: f"{value:.3g} ({format_interval(*bounds)})" for name, value, *bounds in rows.iter_rows()}


def _build_figure_data(
    fit_input: FitInput, method_name: str, candidates: CandidateSet, best_index: int
) -> dict[str, Any]:
    """Return the data of the report's diagnostic figures for the candidate at `best_index`."""
    figures = {"sd_check": fit_input.sd_plot_data} | diagnostics.build_candidate_diagnostics(
        method_name, candidates
    )
    if isinstance(fit_input.method_input, AlignedGwas):
        marginals = fit_input.method_input.marginals
        _, first_variant_indices = np.unique(marginals.chrom, return_index=True)
        chromosomes = fit_input.read_sites(first_variant_indices)["chrom"].to_list()
        figures |= diagnostics.build_marginal_diagnostics(
            marginals,
            chromosomes,
            combine_effects(candidates.effects, np.arange(len(candidates.options)) == best_index)[:, 0],
        )
    return figures
