"""The statistics of a fit, and the checks that decide whether it is reliable."""

import numpy as np
import polars as pl

from prs_spark.engine.fitting.inputs import FitInput
from prs_spark.methods.core import fit_checks
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.stats.accuracy import infer_causal_count
from prs_spark.stats.expected_accuracy import FitStatistics


def _estimate_causal_count(fit_input: FitInput, candidates: CandidateSet) -> float | None:
    """Estimate the effective number of causal variants, or return None if the fit does not determine it.

    Effects of varying size count as the number of equal effects that would give the same expected R².
    """
    if candidates.causal_fraction:
        return candidates.causal_fraction * len(fit_input.weight_scale)
    if not (candidates.h2 and candidates.expected_r2 and len(fit_input.studies) == 1):
        return None
    return infer_causal_count(min(candidates.h2, 1.0), fit_input.studies[0].trait.n, candidates.expected_r2)


def _check_region_builds(fit_input: FitInput, candidates: CandidateSet) -> list[str]:
    """Return a problem if the BED annotations of unverified genome build show no enrichment.

    Regions on the wrong build also show none, so that result is only valid if their build is known.
    """
    path_by_annotation = fit_input.unverified_regions
    if not path_by_annotation or candidates.enrichment is None:
        return []
    enrichment = candidates.enrichment.filter(pl.col("annotation").is_in(list(path_by_annotation)))
    if (enrichment["lower"] > 1).any() or (enrichment["upper"] < 1).any():
        return []
    return [
        f"The genome build of {', '.join(path_by_annotation.values())} is unknown, and no enrichment was "
        "found there, which is also the result of regions on another build than the LD panel. If the builds "
        f"are the same, declare it in the first line, as in #genome_build={fit_input.build or 'GRCh38'}. "
        "Otherwise lift the regions over."
    ]


def assess_fit(
    fit_input: FitInput,
    candidates: CandidateSet,
    selected_indices: np.ndarray,
    tuning_sample_count: int | None,
) -> FitStatistics:
    """Return the statistics and problems of a fit whose retained candidates are `selected_indices`.

    A fit counts as converged only if its solver converged and the model is consistent with the data.
    """
    studies = fit_input.studies
    # An h2 fitted to several GWAS jointly cannot validate the N of any one of them.
    fitted_h2 = candidates.h2 if len(studies) == 1 else None
    # For log odds, N is known from the standard errors, and h2 may exceed 1.
    quantitative_studies = [study for study in studies if not study.trait.log_odds]
    model_problems = [problem for study in studies for problem in study.problems]
    model_problems += [
        problem
        for study in quantitative_studies
        if not study.problems  # those problems already explain an inflated h2
        for problem in fit_checks.check_heritability(
            fitted_h2, study.heritability, study.label, study.trait.samples is not None
        )
    ]
    if not candidates.has_tuned_gwas_weights:
        model_problems += fit_input.pooling_problems
    are_samples_known = all(study.trait.samples is not None for study in studies)
    convergence_problems = candidates.problems or fit_checks.check_convergence(candidates, selected_indices)
    problems = model_problems + convergence_problems
    if isinstance(fit_input.method_input, AlignedGwas) and not fit_input.method_input.has_signal:
        problems.append(fit_checks.format_no_signal_problem(fit_input.label))
    elif tuning_sample_count and quantitative_studies and candidates.accuracy is not None:
        tuning_r = float(candidates.accuracy[selected_indices[0]])
        problems += fit_checks.check_tuning_accuracy(
            candidates.h2, tuning_r, tuning_sample_count, fit_input.label, are_samples_known
        )
    problems += _check_region_builds(fit_input, candidates)
    return FitStatistics(
        n=studies[0].trait.n if len(studies) == 1 else None,
        h2=None if fitted_h2 is None else min(fitted_h2, 1.0),
        causal=None if model_problems else _estimate_causal_count(fit_input, candidates),
        regressions=[(study.heritability.h2, study.heritability.h2_se) for study in studies],
        samples_known=are_samples_known,
        converged=not (model_problems or convergence_problems),
        problems=problems,
    )
