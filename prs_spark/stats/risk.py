"""Absolute risk from a standardised score."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtri

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
_QUADRATURE_WEIGHTS /= _QUADRATURE_WEIGHTS.sum()


def compute_risk_from_auc(z_scores: np.ndarray, prevalence: float, auc: float) -> np.ndarray:
    """Compute the risk expit(logit(K) + d u - d² / 2) at each standardised score (Pain et al. 2022).

    The scores of cases and of controls are assumed normal with equal variance. K is `prevalence`, d = sqrt(2)
    Phi⁻¹(`auc`) is the difference between their means, and u is the score standardised in controls.
    """
    d = np.sqrt(2) * ndtri(auc)
    control_z_scores = prevalence * d + z_scores * np.sqrt(1 + prevalence * (1 - prevalence) * d**2)
    return expit(logit(prevalence) + d * control_z_scores - d**2 / 2)


@dataclass(frozen=True)
class AgeSpecificRates:
    """Incidence and mortality per person-year, in consecutive years of age from `first_age` on."""

    first_age: int
    incidence: np.ndarray
    mortality: np.ndarray  # from causes other than the disease

    @property
    def last_age(self) -> int:
        """The age at which the last year ends."""
        return self.first_age + len(self.incidence)

    def compute_baseline_hazards(self, hazard_ratio: float) -> np.ndarray:
        """Solve E[exp(-H r^z)] = exp(-I) for H at each age, and return the yearly increments of H.

        H is the cumulative hazard at a score of 0, I is the cumulative sum of `incidence`, r is
        `hazard_ratio` per SD, and z is a standard normal score. With age, these hazards increasingly exceed
        incidence / E[r^z], since high-risk individuals leave the disease-free population first.
        """
        relative_hazards = hazard_ratio**_QUADRATURE_NODES
        cumulative_incidence_rate = np.cumsum(self.incidence)
        cumulative_hazard = np.zeros(len(cumulative_incidence_rate))
        # The function is concave, so Newton's method converges to the root from below.
        for _ in range(200):
            disease_free_weights = _QUADRATURE_WEIGHTS * np.exp(
                -np.outer(cumulative_hazard, relative_hazards)
            )
            shortfall = cumulative_incidence_rate + np.log(disease_free_weights.sum(axis=1))
            cumulative_hazard += (
                shortfall * disease_free_weights.sum(axis=1) / (disease_free_weights @ relative_hazards)
            )
            if abs(shortfall).max() < 1e-13:
                break
        return np.diff(cumulative_hazard, prepend=0).clip(0)

    def compute_absolute_risk(
        self,
        z_scores: np.ndarray,
        hazard_ratio: float,
        start_age: np.ndarray | float,
        stop_age: np.ndarray | float,
    ) -> np.ndarray:
        """Compute the probability of disease by `stop_age`, given being disease-free at `start_age`.

        The yearly hazard is the baseline hazard x `hazard_ratio` ** z for each of `z_scores`, and death from
        other causes is a competing risk.
        """
        relative_hazards = hazard_ratio**z_scores
        risk = np.zeros(len(z_scores))
        event_free_probability = np.ones(len(z_scores))
        yearly_rates = zip(self.compute_baseline_hazards(hazard_ratio), self.mortality, strict=True)
        for age, (baseline_hazard, mortality) in enumerate(yearly_rates, self.first_age):
            years_at_risk = np.clip(np.minimum(stop_age, age + 1) - np.maximum(start_age, age), 0, 1)
            hazard = baseline_hazard * relative_hazards
            event_probability = -np.expm1(-(hazard + mortality) * years_at_risk)
            risk += (
                event_free_probability * event_probability * hazard / np.maximum(hazard + mortality, 1e-300)
            )
            event_free_probability *= 1 - event_probability
        return risk
