"""The results of a method: its candidate models, and their solutions for each LD block."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from prs_spark.methods.core import safeguards
from prs_spark.spill import iter_row_slices

POSTERIOR_DRAW_COUNT = 64  # draws of the effects, from which a score's uncertainty is estimated


def combine_effects(effects: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return `effects @ coefficients` as (variants, 1), in chunks since `effects` may be memory-mapped."""
    return np.concatenate(
        [effects[row_slice] @ coefficients.astype(np.float32) for row_slice in iter_row_slices(effects)]
    )[:, None]


@dataclass(frozen=True)
class BlockSolution:
    """A solver's results for one block, with a row per candidate. Effects are standardised."""

    effects: np.ndarray
    converged: np.ndarray
    posterior_sd: np.ndarray | None = None
    inclusion: np.ndarray | None = None  # each variant's posterior inclusion probability
    draws: np.ndarray | None = None
    slopes: np.ndarray | None = None  # gradients of the block's log likelihood in the prior's parameters
    traces: np.ndarray | None = None  # the variance of a chain's score at each sweep


@dataclass(frozen=True)
class CandidateRecord:
    """A candidate's row in the `models` table."""

    method: str
    options: dict[str, Any]
    accuracy: float = np.nan
    converged: bool = True
    retried_block_count: int = 0


@dataclass
class CandidateSet:
    """A method's candidate models, of which a tuning cohort or the method itself selects one."""

    options: list[dict[str, Any]]
    effects: np.ndarray  # standardised effects (variants, candidates)
    converged: np.ndarray
    diverged: np.ndarray  # such a candidate has no usable effects
    retried_block_counts: np.ndarray  # the number of blocks that needed stronger shrinkage
    score_variances: np.ndarray  # x'Rx, for effects x and the panel's correlations R
    covariances_with_mean: np.ndarray  # covariance of each score with the mean of all candidates' scores
    squared_effect_sums: np.ndarray  # x'x
    prior_gradients: np.ndarray
    # Other fields of `BlockSolution` by name, shaped like `effects`.
    extra_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    default_index: int | None = None  # the candidate to select without a tuning cohort; None retains all
    accuracy: np.ndarray | None = None  # in the tuning cohort, if the method has measured it itself
    # Models that the method evaluated but does not return, such as single chains.
    intermediate_records: list[CandidateRecord] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    # `BlockSolution.traces` summed over blocks, as (chains, sweeps).
    traces: np.ndarray = field(default_factory=lambda: np.zeros((1, 1)))
    h2: float | None = None  # the SNP heritability, if the method estimates it
    causal_fraction: float | None = None  # the fraction of causal variants, if estimated
    expected_r2: float | None = None  # in the GWAS's population, if estimated
    method: str | None = None  # the method that was run, if the default method chose one
    enrichment: pl.DataFrame | None = None  # the heritability enrichment of each annotation
    # Passed to `FitMethod.draw_posterior` in addition to a candidate's options.
    draw_options: dict[str, Any] = field(default_factory=dict)
    has_tuned_gwas_weights: bool = False  # a tuning cohort has set each GWAS's contribution
    problems: list[str] = field(default_factory=list)  # issues that only the method can detect

    @staticmethod
    def from_effects(options: list[dict[str, Any]], effects: np.ndarray) -> "CandidateSet":
        """Create converged candidates from `effects` (variants, candidates), with all statistics set to 0."""
        candidate_count = len(options)
        return CandidateSet(
            options,
            effects,
            np.ones(candidate_count, bool),
            np.zeros(candidate_count, bool),
            np.zeros(candidate_count, int),
            np.zeros(candidate_count),
            np.zeros(candidate_count),
            np.zeros(candidate_count),
            np.zeros((candidate_count, 1)),
        )

    @property
    def has_cancelling_effects(self) -> np.ndarray:
        """Whether each candidate has large effects that cancel in LD, which fit only the panel's errors."""
        return self.squared_effect_sums > safeguards.MAX_CANCELLATION_RATIO * self.score_variances

    def to_records(self, method: str) -> list[CandidateRecord]:
        accuracy = np.full(len(self.options), np.nan) if self.accuracy is None else self.accuracy
        return [
            CandidateRecord(
                method,
                options,
                float(accuracy[index]),
                bool(self.converged[index]),
                int(self.retried_block_counts[index]),
            )
            for index, options in enumerate(self.options)
        ]
