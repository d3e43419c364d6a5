"""SBayesRC's prior, and the gradients of a block's log likelihood in its parameters.

An effect is 0, or in class k with the log odds `rates[k] + A'(causal + t[k] larger)`. A holds the variant's
annotations, `causal` and `larger` are their coefficients for being causal and for effect size, and t[k] is a
fixed weight that increases with the class's variance. The effect's variance is that of its class, times
heterozygosity to the power 1 + alpha.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.candidates import BlockSolution
from prs_spark.methods.core.ld import LdMap
from prs_spark.methods.core.mixture import (
    ChainSchedule,
    MixturePosterior,
    compute_log_heterozygosity,
    run_chains,
)

# Classes are defined by their power, N x variance, which determines what a GWAS can resolve regardless of how
# much of the genome it covers.
_MIN_POWER = 0.3
_CLASS_VARIANCE_RATIO = 4  # from one class to the next
_CLASS_COUNT_RANGE = (3, 8)
_REFERENCE_POWER = 10  # the power of the effects about which a GWAS is most informative
_SIZE_EFFECT_SCALE = 0.25  # the change in t for a factor of e in the variance
_MAX_LOG_ODDS = 15
_SEGMENT_LENGTH = 8  # in LD decay distances; segments this long have nearly independent gradients


@dataclass(frozen=True)
class MixturePrior:
    """The structure of the prior, without the values of its parameters.

    A parameter set holds the class `rates`, alpha, and then `causal` and `larger` for each annotation.
    """

    class_powers: np.ndarray  # N x the variance of each class
    median_sample_size: float
    mean_log_heterozygosity: float  #
    annotation_count: int

    @staticmethod
    def from_gwas(gwas: AlignedGwas) -> "MixturePrior":
        """Choose geometrically spaced classes, from the mean effect variance up to the largest effect."""
        marginals = gwas.marginals
        median_n = float(np.median(marginals.sample_sizes))
        min_power = max(_MIN_POWER, median_n * gwas.h2 / len(marginals))
        max_power = max(
            float(np.max(marginals.marginal_effects**2 * marginals.sample_sizes)) / 2,
            min_power * _CLASS_VARIANCE_RATIO ** (_CLASS_COUNT_RANGE[0] - 1),
        )
        class_count = min(
            int(np.ceil(np.log(max_power / min_power) / np.log(_CLASS_VARIANCE_RATIO) - 1e-9)) + 1,
            _CLASS_COUNT_RANGE[1],
        )
        class_powers = np.geomspace(
            min_power, max(max_power, min_power * _CLASS_VARIANCE_RATIO ** (class_count - 1)), class_count
        )
        annotation_count = len(gwas.annotations.names) if gwas.annotations else 0
        return MixturePrior(
            class_powers,
            median_n,
            float(compute_log_heterozygosity(marginals.frequency).mean()),
            annotation_count,
        )

    @property
    def class_count(self) -> int:
        return len(self.class_powers)

    @property
    def parameter_count(self) -> int:
        return self.class_count + 1 + 2 * self.annotation_count

    @property
    def _class_size_weights(self) -> np.ndarray:
        return (_SIZE_EFFECT_SCALE * np.log(self.class_powers / _REFERENCE_POWER)).astype(np.float32)

    def compute_log_odds(self, parameter_sets: np.ndarray, annotations: np.ndarray | None) -> np.ndarray:
        """Compute each class's log odds against an effect of 0, by the formula in the module's docstring.

        `annotations` is (annotations, variants). Return (parameter sets, classes, variants), with a last axis
        of length 1 if `annotations` is None.
        """
        parameter_sets = parameter_sets.astype(np.float32)
        log_odds = parameter_sets[:, : self.class_count, None]
        if annotations is not None:
            causal, larger = np.split(parameter_sets[:, None, self.class_count + 1 :], 2, axis=2)
            log_odds = (
                log_odds + causal @ annotations + self._class_size_weights[:, None] * (larger @ annotations)
            )
        return log_odds.clip(-3 * _MAX_LOG_ODDS, _MAX_LOG_ODDS)

    def compute_variances(self, parameter_sets: np.ndarray, frequency: np.ndarray) -> np.ndarray:
        """Compute the effect variances v_k (H / G)^(1 + alpha), as (parameter sets, classes, variants).

        v_k is the variance of class k, H the heterozygosity at `frequency`, and G its geometric mean.
        """
        frequency_factors = np.exp(
            np.outer(
                1 + parameter_sets[:, self.class_count],
                compute_log_heterozygosity(frequency) - self.mean_log_heterozygosity,
            )
        )
        return (
            frequency_factors[:, None].astype(np.float32)
            * (self.class_powers / self.median_sample_size).astype(np.float32)[:, None]
        )

    def compute_gradients(
        self, block: LdBlock, posterior: MixturePosterior, segment_starts: np.ndarray
    ) -> np.ndarray:
        """Compute the log likelihood's gradient in each segment, as the posterior mean of the log prior's.

        Return (chains, 2, segments, parameters): the gradients, and the diagonal curvature that their outer
        products omit. `segment_starts` holds the index of each segment's first variant.
        """
        alpha_gradients = posterior.log_variance_gradients * (
            compute_log_heterozygosity(block.marginals.frequency) - self.mean_log_heterozygosity
        )
        rate_gradients = np.add.reduceat(posterior.class_probability_shifts, segment_starts, axis=2)
        gradients = [rate_gradients, np.add.reduceat(alpha_gradients, segment_starts, axis=1)[:, None]]
        curvature_corrections = [-rate_gradients, np.zeros_like(gradients[1])]
        if block.annotations is not None:
            segments = list(map(slice, segment_starts, [*segment_starts[1:], None]))
            for terms, exponent, sign in ((gradients, 1, 1), (curvature_corrections, 2, -1)):
                annotation_values = block.annotations**exponent
                shifts = (
                    sign
                    * np.stack([np.ones_like(self._class_size_weights), self._class_size_weights**exponent])
                    @ posterior.class_probability_shifts
                )
                segment_sums = np.stack(
                    [shifts[:, :, segment] @ annotation_values[:, segment].T for segment in segments], axis=3
                )
                terms.append(segment_sums.reshape(len(segment_sums), -1, len(segments)))
        return np.stack([np.hstack(gradients), np.hstack(curvature_corrections)], axis=1).swapaxes(2, 3)


@dataclass(frozen=True)
class SbayesrcSampler:
    """A `BlockSolver` whose candidates are chains, each at one row of `parameter_sets`."""

    prior: MixturePrior
    parameter_sets: np.ndarray
    schedule: ChainSchedule
    panel_sample_count: int | None = None  # if set, the sampler also computes the prior's gradients

    @property
    def chain_options(self) -> list[dict[str, Any]]:
        return [{"chain": chain} for chain in range(len(self.parameter_sets))]

    def __call__(self, block: LdBlock, options: Sequence[dict[str, Any]], shrinkage: float) -> BlockSolution:
        parameter_sets = self.parameter_sets[[chain["chain"] for chain in options]]
        variances = self.prior.compute_variances(parameter_sets, block.marginals.frequency)
        log_odds = np.broadcast_to(
            self.prior.compute_log_odds(parameter_sets, block.annotations), variances.shape
        )
        posterior = run_chains(block, log_odds, variances, shrinkage, self.schedule)
        if self.panel_sample_count is None:
            return posterior.to_solution()
        positions = (block.taper_map or LdMap.from_correlations(block.ld, self.panel_sample_count)).positions
        segment_starts = np.flatnonzero(np.diff(positions // _SEGMENT_LENGTH, prepend=-1))
        return posterior.to_solution(self.prior.compute_gradients(block, posterior, segment_starts))
