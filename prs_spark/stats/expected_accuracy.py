"""The expected R² of a score, and the upper bound that an evaluation in independent samples should meet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prs_spark.errors import require
from prs_spark.stats.accuracy import compute_liability_factor, r2max

# The approximate number of independent segments in the human genome, however many variants are causal.
_INDEPENDENT_SEGMENT_COUNT = 60_000
# Safety factors of the upper bound, which allow for errors in its inputs.
_H2_FACTOR = 1.5  # a test cohort can be more heritable than a meta-analysis
_H2_STANDARD_ERRORS = 3  # standard errors of LD score regression
_USER_CAUSAL_FACTOR = 1.5  # unequal effects are easier to estimate than equal ones
_FITTED_CAUSAL_FACTOR = 4  # in addition, a fit spreads one signal over the variants in LD with it


@dataclass(frozen=True)
class UserArchitecture:
    """The user's --h2, --n and --causal, which override the estimates of a fit."""

    h2: float | None = None
    n: float | None = None
    causal: float | None = None


@dataclass(frozen=True)
class ExpectedAccuracy:
    """The expected R² and its upper bound, each None if unknown.

    They are on the liability scale if there is a prevalence, and otherwise on the observed scale.
    """

    r2max: float | None = None
    r2_upper_bound: float | None = None
    bound_description: str = ""  # what the upper bound is based on, for a message


@dataclass(frozen=True)
class FitStatistics:
    """The results of a fit that are needed to check the accuracy of its scores."""

    n: float | None = None  # the GWAS sample size, if the fit used exactly one GWAS
    h2: float | None = None  # the heritability, if the method estimated it from that GWAS
    causal: float | None = None  # the number of causal variants, if the method estimated it
    regressions: Sequence[Sequence[float]] = ()  # per GWAS: h2 by LD score regression, and its SE
    samples_known: bool = True  # no GWAS came from a file
    converged: bool = True
    problems: Sequence[str] = ()

    @property
    def is_valid(self) -> bool:
        return self.converged and not self.problems

    @property
    def max_h2(self) -> float | None:
        """The highest heritability that is consistent with the fit's GWAS, or None if unknown."""
        bounds = [
            _H2_FACTOR * max(h2, 0) + _H2_STANDARD_ERRORS * se
            for h2, se in self.regressions
            if se is not None
        ]
        if not bounds or not np.isfinite(bounds).all():  # too few variants for a standard error
            return None
        return float(max(*bounds, _H2_FACTOR * (self.h2 or 0))) or None


def compute_expected_accuracy(
    fit: FitStatistics, user_architecture: UserArchitecture, is_binary: bool, prevalence: float | None
) -> ExpectedAccuracy:
    """Compute the expected R², `r2max`(h2, N, M), and an upper bound from a higher h2 and a lower M.

    The heritability h2, GWAS sample size N and causal variant count M come from `user_architecture`, or else
    from `fit`. If one is unknown, there is no expected R², and the bound is the maximum heritability.
    """
    is_binary_without_prevalence = is_binary and not prevalence
    require(
        not is_binary_without_prevalence or user_architecture == UserArchitecture(),
        "The expected accuracy of a binary trait is on the liability scale. Add --prevalence.",
    )
    require(
        user_architecture.h2 is None or 0 < user_architecture.h2 <= 1,
        f"--h2 {user_architecture.h2} is not a proportion. Give a value above 0 and at most 1.",
    )
    # An effective sample size corresponds to equal numbers of cases and controls, where the observed-scale R²
    # is highest.
    liability_factor = compute_liability_factor(prevalence, 0.5) if prevalence else 1.0
    sample_size = fit.n if user_architecture.n is None else user_architecture.n
    h2 = user_architecture.h2
    causal_count = user_architecture.causal
    if fit.h2 is not None and fit.causal is not None:
        h2 = float(np.clip(fit.h2 * liability_factor, 1e-9, 1)) if h2 is None else h2
        causal_count = min(fit.causal, _INDEPENDENT_SEGMENT_COUNT) if causal_count is None else causal_count
    max_h2 = user_architecture.h2
    if max_h2 is None and fit.max_h2:
        max_h2 = min(fit.max_h2 * liability_factor, 1.0)
    if h2 is None or sample_size is None or causal_count is None:
        require(
            user_architecture.n is None and user_architecture.causal is None,
            "The expected accuracy needs --h2, --n and --causal, unless the fit estimated them. Give all "
            "three.",
        )
        return ExpectedAccuracy(
            None, max_h2, "--h2" if user_architecture.h2 else "the heritability in its GWAS"
        )
    expected_r2 = (
        None if is_binary_without_prevalence else r2max(h2, sample_size / liability_factor, causal_count)
    )
    if max_h2 is None:
        return ExpectedAccuracy(expected_r2)
    min_causal_count = causal_count / (
        _FITTED_CAUSAL_FACTOR if user_architecture.causal is None else _USER_CAUSAL_FACTOR
    )
    bound_description = f"a heritability of {h2:.3g} and a GWAS of {sample_size:,.0f} samples"
    return ExpectedAccuracy(
        expected_r2, r2max(max_h2, sample_size / liability_factor, min_causal_count), bound_description
    )
