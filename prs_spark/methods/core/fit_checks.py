"""Checks of a fit's reliability. Each returns the messages to add to the summary's `problems`."""

from collections.abc import Sequence

import numpy as np

from prs_spark.methods.core import safeguards
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.concordance import EffectCorrelation
from prs_spark.methods.core.gwas_qc import GwasScreening, is_confounded
from prs_spark.methods.core.ldsc import LdscEstimate

_CONFOUNDING_FIX = "Use a GWAS of unrelated samples with ancestry PCs as covariates, or a mixed-model GWAS."


def check_panel_match(
    screening: GwasScreening, fst: float | None, gwas_label: str, panel_label: str
) -> list[str]:
    """Report an LD panel whose allele frequencies or LD do not match the GWAS."""
    if fst is not None and fst > safeguards.MAX_PANEL_FST:
        return [
            f"{panel_label} seems to be of another ancestry than {gwas_label}: their allele frequencies "
            f"differ by an Fst of {fst:.2f}. Give --ld a panel of the GWAS's ancestry."
        ]
    outlier_fraction = screening.outlier_mask.mean()
    mismatch_statistic = screening.mismatch_statistic or 0
    has_many_outliers = (
        outlier_fraction > safeguards.MAX_LD_OUTLIER_FRACTION
        and screening.outlier_mask.sum() >= safeguards.MIN_VARIANTS_FOR_PANEL_CHECK
    )
    if has_many_outliers or mismatch_statistic > safeguards.MAX_MEAN_MISMATCH:
        return [
            f"The effects in {gwas_label} do not follow the LD of {panel_label}: {outlier_fraction:.1%} "
            "of variants are LD outliers, and the rest have a mismatch statistic of "
            f"{mismatch_statistic:.2f}, where 0.5 or less is usual. Check that the effect allele is correct "
            "in every row, and that the panel is of the GWAS's ancestry."
        ]
    return []


def check_intercept(screening: GwasScreening, gwas_label: str) -> list[str]:
    """Report an LD score regression intercept that indicates confounding."""
    marginals = screening.gwas.marginals
    ldsc_estimate = screening.heritability
    if not is_confounded(ldsc_estimate, marginals.z_scores**2, marginals.sample_sizes, screening.ld_scores):
        return []
    return [
        f"{gwas_label} is inflated by relatedness or population stratification: its LD score regression "
        f"intercept is {ldsc_estimate.intercept:.2f} (SE {ldsc_estimate.intercept_se:.2f}), which "
        f"polygenicity does not explain. The weights and h2 are too large. {_CONFOUNDING_FIX}"
    ]


def check_effect_correlation(correlation: EffectCorrelation, gwas_labels: Sequence[str]) -> list[str]:
    """Report two pooled GWAS whose effects are too weakly correlated to be modelled as shared."""
    if correlation.upper_bound >= safeguards.MIN_EFFECT_CORRELATION:
        return []
    first_label, second_label = (gwas_labels[index] for index in correlation.gwas_indices)
    return [
        f"The effects in {first_label} and {second_label} have a correlation of only "
        f"{correlation.estimate:.2f}, and the fit assumes that they are shared. Check that both GWAS are of "
        "one trait, coded in the same direction. Otherwise fit each separately, or use --method auto with "
        "--tune, which weights each GWAS."
    ]


def format_no_signal_problem(gwas_label: str) -> str:
    return (
        f"No signal in {gwas_label}: the statistics are indistinguishable from noise, so the weights may "
        "have no predictive value. Check the trait and the effect and standard error columns, or use a "
        "larger GWAS."
    )


def check_heritability(
    fitted_h2: float | None, ldsc_estimate: LdscEstimate, gwas_label: str, is_n_known: bool = False
) -> list[str]:
    """Report an h2 above `MAX_H2`. The sampler's `fitted_h2` is more precise than LDSC's, and is preferred.

    `is_n_known` rules out a wrong sample size as the cause.
    """
    if fitted_h2 is not None:
        h2 = fitted_h2
        h2_lower_bound = fitted_h2
    else:
        h2 = ldsc_estimate.h2
        h2_lower_bound = h2 - safeguards.H2_SIGMAS * ldsc_estimate.h2_se
    if not h2_lower_bound > safeguards.MAX_H2:
        return []
    other_cause = (
        ""
        if is_n_known
        else " The other cause is an N or standard errors that are too small: compare them with the study's "
        "documentation. An N above the study's would hide this problem and leave the weights too large."
    )
    return [
        f"{gwas_label} implies an impossible h2 of {h2:.2f}, as when relatedness or population "
        f"stratification inflates a GWAS. {_CONFOUNDING_FIX}{other_cause}"
    ]


def check_tuning_accuracy(
    fitted_h2: float | None, partial_r: float, sample_count: int, gwas_label: str, is_n_known: bool = False
) -> list[str]:
    """Report a score whose R² in the tuning cohort, `partial_r` squared, far exceeds `fitted_h2`.

    No score can explain more than h2. An overstated N lowers the estimate of h2, unless `is_n_known`.
    """
    r_lower_bound = max(partial_r - safeguards.H2_SIGMAS / np.sqrt(sample_count), 0)
    if fitted_h2 is None or not r_lower_bound**2 > safeguards.MAX_TUNING_R2_TO_H2_RATIO * fitted_h2:
        return []
    other_cause = (
        ""
        if is_n_known
        else " If not, the GWAS's N is probably too large: correct it with `import-sumstats --n`."
    )
    return [
        f"{gwas_label} implies an impossible h2 of {fitted_h2:.2g}, since its score explains "
        f"{partial_r**2:.2g} of the tuning cohort's trait. Check whether the tuning samples or their "
        f"relatives were in the GWAS, or need their PCs in --covar.{other_cause}"
    ]


def check_convergence(candidates: CandidateSet, selected_indices: np.ndarray) -> list[str]:
    """Report the candidates at `selected_indices` that did not converge."""
    unconverged_count = int((~candidates.converged[selected_indices]).sum())
    if not unconverged_count:
        return []
    subject = (
        "The fit"
        if len(selected_indices) == 1
        else f"{unconverged_count} of the {len(selected_indices)} models"
    )
    return [
        f"{subject} did not converge, or reached large effects that cancel each other; the table `models` "
        "lists the candidates that did. For a GWAS, use a larger panel of its ancestry. For a penalised "
        "method, use stronger penalties."
    ]
