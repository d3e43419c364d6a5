"""Survival analysis: Cox regression with Efron's method for ties, Harrell's C, and cumulative incidence.

A sample is at risk after its entry time, up to and including its exit time.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prs_spark.kernels.survival import compute_linear_predictor, count_net_concordant_pairs, sum_by_bin
from prs_spark.stats.regression import compute_weighted_gram

_MAX_STEP = 2.0
_TOLERANCE = 2e-5
_MIN_AT_RISK = 20  # curves cover only the times at which every group has this many samples at risk


@dataclass(frozen=True)
class CoxFit:
    coefficients: np.ndarray
    covariance: np.ndarray
    log_hazards: np.ndarray  # by sample
    martingale_residuals: np.ndarray  # by sample: observed minus expected events


class SurvivalData:
    """The follow-up of samples. `events` is 1 for a case, and `times` (samples, 2) is entry and exit.

    Only the distinct event times matter, so times are converted to indices into `event_times`.
    """

    def __init__(self, events: np.ndarray, times: np.ndarray) -> None:
        self.event_mask = events == 1
        self.times = times
        self.event_times, self.event_counts = np.unique(times[self.event_mask, 1], return_counts=True)
        # A sample is at risk at `event_times[entry_time_index : exit_time_index]`.
        self.entry_time_indices, self.exit_time_indices = self.event_times.searchsorted(
            np.ascontiguousarray(times.T), "right"
        )
        self._ones = np.ones((1, len(events)), np.float32)
        self._has_delayed_entry = bool(self.entry_time_indices.any())
        case_indices = np.flatnonzero(self.event_mask)
        self._case_indices = case_indices[np.argsort(self.exit_time_indices[case_indices], kind="stable")]
        self._time_index_by_case = self.exit_time_indices[self._case_indices] - 1
        # Efron's approximation: for the k-th of d tied events, the risk set excludes k / d of the tied cases'
        # hazards.
        first_case_by_time = np.cumsum(self.event_counts) - self.event_counts
        index_among_ties = np.arange(len(self._case_indices)) - first_case_by_time[self._time_index_by_case]
        self._efron_fractions = index_among_ties / self.event_counts[self._time_index_by_case]

    def _sum_over_risk_sets(self, predictors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the risk-set sums (event times, predictors) of `weights` x `predictors`."""
        changes = sum_by_bin(predictors, weights, self.exit_time_indices, len(self.event_times) + 1)
        if self._has_delayed_entry:
            changes -= sum_by_bin(predictors, weights, self.entry_time_indices, len(changes))
        return np.cumsum(changes[::-1], axis=0)[-2::-1]

    def _sum_by_event_time(self, case_values: np.ndarray) -> np.ndarray:
        """Sum `case_values`, which are in the order of `_case_indices`, at each event time."""
        return np.bincount(self._time_index_by_case, case_values, len(self.event_times))

    def _compute_efron_denominators(self, hazards: np.ndarray) -> np.ndarray:
        """Return each case's denominator in the partial likelihood, from the relative `hazards` (samples,).

        It is the sum over the risk set, minus the case's Efron fraction of the sum over the tied cases.
        """
        tied_hazards = self._sum_by_event_time(hazards[self._case_indices])
        return (
            self._sum_over_risk_sets(self._ones, hazards)[self._time_index_by_case, 0]
            - self._efron_fractions * tied_hazards[self._time_index_by_case]
        )

    def _compute_derivatives(
        self, design: np.ndarray, hazards: np.ndarray, denominators: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the martingale residuals (samples,) and the information matrix of the partial likelihood."""
        cumulative_baseline_hazard = np.append(0, np.cumsum(self._sum_by_event_time(1 / denominators)))
        exposure = cumulative_baseline_hazard[self.exit_time_indices]
        if self._has_delayed_entry:
            exposure -= cumulative_baseline_hazard[self.entry_time_indices]
        tie_corrections = self._sum_by_event_time(self._efron_fractions / denominators)
        exposure[self._case_indices] -= tie_corrections[self._time_index_by_case]
        expected_events = np.maximum(hazards * exposure, 0)
        # Each case is compared with the risk-set mean (risk_set_sums - Efron fraction x tied_sums) /
        # denominator. Sum the outer products of those means by expanding the square.
        risk_set_sums = self._sum_over_risk_sets(design, hazards)
        tied_sums = sum_by_bin(
            design, hazards * self.event_mask, self.exit_time_indices, len(self.event_times) + 1
        )[1:]
        risk_set_weights, cross_weights, tied_weights = (
            self._sum_by_event_time(self._efron_fractions**power / denominators**2) for power in range(3)
        )
        cross_products = (risk_set_sums.T * cross_weights) @ tied_sums
        mean_outer_products = (
            (risk_set_sums.T * risk_set_weights) @ risk_set_sums
            - cross_products
            - cross_products.T
            + (tied_sums.T * tied_weights) @ tied_sums
        )
        information = (
            compute_weighted_gram(design, np.sqrt(expected_events, dtype=design.dtype)) - mean_outer_products
        )
        return self.event_mask - expected_events, information

    def fit_cox(self, design: np.ndarray, initial_coefficients: np.ndarray | None = None) -> CoxFit:
        """Maximise the partial likelihood of hazard = baseline x exp(b @ `design`) by Newton's method.

        `design` is (predictors, samples). A step that lowers the likelihood is halved, and a small ridge
        penalty keeps b finite under separation.
        """
        coefficients = np.zeros(len(design)) if initial_coefficients is None else initial_coefficients.copy()
        ridge = 1e-9 * len(self._case_indices)
        best_log_likelihood = -np.inf
        step = np.zeros(len(design))
        for _ in range(60):
            log_hazards = compute_linear_predictor(coefficients, design)
            hazards = np.exp(log_hazards.clip(-80, 80))
            denominators = np.maximum(self._compute_efron_denominators(hazards), 1e-100)
            log_likelihood = log_hazards[self._case_indices].sum() - np.log(denominators).sum()
            if log_likelihood < best_log_likelihood - 1e-6 * len(self._case_indices):
                step /= 2
                coefficients -= step
                continue
            best_log_likelihood = log_likelihood
            residuals, information = self._compute_derivatives(design, hazards, denominators)
            gradient = design @ residuals.astype(design.dtype) - ridge * coefficients
            covariance = np.linalg.inv(information + ridge * np.eye(len(design)))
            step = covariance @ gradient
            step /= max(1, abs(step).max(initial=0) / _MAX_STEP)
            coefficients += step
            # This approximates the remaining error of each estimate and of its confidence interval.
            if (abs(step) * (abs(step) + np.sqrt(abs(covariance.diagonal()))) < _TOLERANCE).all():
                break
        return CoxFit(coefficients, covariance, compute_linear_predictor(coefficients, design), residuals)

    @cached_property
    def _risk_interval_endpoints(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The endpoints of the interval in which each sample is at risk without having its event.

        Each entry holds a sign (1 for exits, -1 for entries), the samples sorted by that endpoint, and their
        sorted event time indices.
        """
        signed_endpoints = [(1, self.exit_time_indices - self.event_mask)]
        if self._has_delayed_entry:
            signed_endpoints.append((-1, self.entry_time_indices))
        sorted_endpoints = []
        for sign, time_indices in signed_endpoints:
            sample_order = np.argsort(time_indices, kind="stable")
            sorted_endpoints.append((sign, sample_order, time_indices[sample_order]))
        return sorted_endpoints

    def compute_concordance(self, risk_scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute Harrell's C = 1/2 + (concordant - discordant) / (2 comparable pairs) of `risk_scores`.

        A case is compared with the samples that are at risk at its event time and have no event then.

        Returns:
            C, and each sample's contribution to its error, whose Euclidean norm is the standard error.
        """
        distinct_scores, ranks = np.unique(risk_scores, return_inverse=True)
        case_times = self._time_index_by_case
        case_ranks = ranks[self._case_indices]
        net_concordant, pair_counts = np.zeros((2, len(risk_scores)))
        for sign, sample_order, endpoints in self._risk_interval_endpoints:
            sorted_ranks = ranks[sample_order]
            net_concordant[sample_order] -= sign * count_net_concordant_pairs(
                case_times, case_ranks, endpoints, sorted_ranks, len(distinct_scores)
            )
            pair_counts[sample_order] += sign * case_times.searchsorted(endpoints)
            # In reversed time, count for each case the samples whose endpoint is after its event time.
            later_net_concordant = count_net_concordant_pairs(
                -endpoints[::-1],
                sorted_ranks[::-1].copy(),
                -case_times[::-1],
                case_ranks[::-1].copy(),
                len(distinct_scores),
            )
            net_concordant[self._case_indices] += sign * later_net_concordant[::-1]
            pair_counts[self._case_indices] += sign * (
                len(endpoints) - endpoints.searchsorted(case_times, "right")
            )
        total_pairs = max(pair_counts.sum(), 1)
        somers_d = net_concordant.sum() / total_pairs
        return 0.5 + somers_d / 2, (net_concordant - somers_d * pair_counts) / total_pairs

    def compute_cumulative_incidence(
        self,
        mask_by_group: dict[str, np.ndarray],
        is_primary: np.ndarray | bool = True,
        point_count: int = 50,
    ) -> dict[str, np.ndarray]:
        """Compute the Aalen-Johansen cumulative incidence of each group in `mask_by_group`.

        It is the incidence of the events flagged in `is_primary`, with which the other events compete.
        Without competing events, it equals 1 - Kaplan-Meier.

        Returns:
            Per group, an array (2, point_count) of times and cumulative incidences.
        """
        at_risk_counts = self._sum_over_risk_sets(
            np.array(list(mask_by_group.values()), np.float32), np.ones(len(self.event_mask))
        )
        at_risk_by_group = dict(zip(mask_by_group, at_risk_counts.T, strict=True))
        reported_indices = np.flatnonzero(at_risk_counts.min(axis=1) >= _MIN_AT_RISK)
        if not len(reported_indices):
            return {}
        time_slice = slice(reported_indices[0], reported_indices[-1] + 1)
        start_time = (
            self.event_times[reported_indices[0] - 1] if reported_indices[0] else self.times[:, 0].min()
        )
        time_grid = np.linspace(start_time, self.event_times[reported_indices[-1]], point_count)
        curves = {}
        for group_name, group_mask in mask_by_group.items():
            total_hazard, primary_hazard = (
                (
                    self._sum_by_event_time(mask[self._case_indices])
                    / np.maximum(at_risk_by_group[group_name], 1)
                )[time_slice]
                for mask in (group_mask, group_mask & is_primary)
            )
            survival_before = np.append(1, np.cumprod(1 - total_hazard[:-1]))
            cumulative_incidence = np.append(0, np.cumsum(survival_before * primary_hazard))
            curves[group_name] = np.array(
                [
                    time_grid,
                    cumulative_incidence[self.event_times[time_slice].searchsorted(time_grid, "right")],
                ]
            )
        return curves
