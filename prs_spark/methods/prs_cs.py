"""PRS-CS: the continuous-shrinkage prior of Ge et al. 2019, with a = 1 and b = 1/2.

Effects are drawn one at a time, which is quadratic in the block size, whereas a joint draw is cubic.
The global shrinkage phi is estimated by a grid scan for the maximum of the genome-wide likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prs_spark.errors import require
from prs_spark.kernels.prs_cs_sampler import sample_continuous_shrinkage
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock
from prs_spark.methods.core.block_solver import find_maximum, solve_blocks
from prs_spark.methods.core.candidates import BlockSolution, CandidateSet
from prs_spark.methods.core.method import FitMethod

_LOG_PHI_GRID = np.log(np.geomspace(1e-7, 1e-1, 7))
# The cap on an effect's prior variance, times N. The original's 1 spreads a strong effect over its proxies.
_MAX_PSI = 1000.0
_TUNING_GRID = (1e-6, 1e-4, 1e-2, 1.0)


@dataclass(frozen=True)
class Options:
    """PRS-CS: a continuous shrinkage prior on the effects.

    Args:
        phi: The global shrinkage parameter, above 0. Smaller values suit less polygenic traits, and several
            form a grid. Default: estimated from the GWAS; with --tune, also 1e-6, 1e-4, 0.01 and 1.
    """

    phi: Sequence[float] = ()

    def __post_init__(self) -> None:
        require(all(0 < phi < np.inf for phi in self.phi), "--phi is a variance. Give numbers above 0.")


@dataclass(frozen=True)
class _PrsCsSampler:
    """The block solver of PRS-CS and PRS-CSx, which runs one chain per distinct `phi`.

    A candidate whose options have `ancestry` (from 1) gets that ancestry's posterior mean effects. Any other
    gets their inverse-variance meta-analysis.
    """

    study_sizes: np.ndarray  # the median N of each GWAS
    max_psi: float
    burn_in: int
    sweep_count: int
    seed: tuple[int, ...]

    def __call__(self, block: LdBlock, options: Sequence[dict[str, Any]], shrinkage: float) -> BlockSolution:
        ancestries = block.ancestries
        rng = np.random.default_rng([*self.seed, block.block_index])
        phis, chain_indices = np.unique([candidate["phi"] for candidate in options], return_inverse=True)
        divergence_limit = (
            2 * block.compute_divergence_limit(is_unregularised=False)
            + (20 + 2 * len(block.ld)) * (1 / self.study_sizes).sum()
        )
        marginal_effects = np.ascontiguousarray(ancestries.marginal_effects)
        sample_sizes = np.ascontiguousarray(ancestries.sample_sizes)
        divergence_limits = np.full(len(phis), divergence_limit)
        posterior_means, second_moments, phi_gradients = sample_continuous_shrinkage(
            ancestries.ld,
            marginal_effects,
            sample_sizes,
            self.study_sizes,
            phis,
            self.max_psi,
            1 - shrinkage,
            self.burn_in,
            self.sweep_count,
            divergence_limits,
            rng,
        )
        precisions = (ancestries.sample_sizes > 0) / np.maximum(
            (second_moments - posterior_means**2) * ancestries.pooled_scale_factors**2, 1e-300
        )
        posterior_means *= ancestries.pooled_scale_factors
        meta_weights = precisions / precisions.sum(axis=1, keepdims=True)
        meta_effects = (posterior_means * meta_weights).sum(axis=1, keepdims=True)
        ancestry_indices = [candidate.get("ancestry", 0) for candidate in options]
        effects = np.concatenate([meta_effects, posterior_means], axis=1)[chain_indices, ancestry_indices]
        return BlockSolution(
            effects, np.isfinite(effects).all(axis=1), slopes=phi_gradients[chain_indices, None]
        )


def sample_chains(gwas: AlignedGwas, options: list[dict[str, Any]], is_pilot: bool = False) -> CandidateSet:
    """Sample a candidate for each of `options`. A pilot run is short, and keeps gradients but no effects."""
    studies = [member.gwas for member in gwas.members] or [gwas]
    study_sizes = np.array([np.median(study.marginals.sample_sizes) for study in studies])
    max_psi = 1.0 if gwas.is_unregularised else _MAX_PSI
    burn_in, sweep_count = (40, 80) if is_pilot else (100, 900)
    sampler = _PrsCsSampler(study_sizes, max_psi, burn_in, sweep_count, (gwas.seed, int(is_pilot)))
    return solve_blocks(gwas, sampler, options, [] if is_pilot else ["effects"])


def build_phi_grid(gwas: AlignedGwas, user_phis: Sequence[float]) -> list[float]:
    """Return the distinct `user_phis`, or else the estimated phi followed by the tuning grid, if tuned."""
    if user_phis:
        return list(dict.fromkeys(user_phis))
    pilot_chains = sample_chains(
        gwas, [{"phi": phi} for phi in np.exp(_LOG_PHI_GRID).tolist()], is_pilot=True
    )
    estimated_phi = float(np.exp(find_maximum(_LOG_PHI_GRID, pilot_chains.prior_gradients[:, 0])))
    return [estimated_phi, *(_TUNING_GRID if gwas.tuning else ())]


def is_grid(settings: Options) -> bool:
    return len(set(settings.phi)) > 1


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    return sample_chains(gwas, [{"phi": phi} for phi in build_phi_grid(gwas, settings.phi)])


METHOD = FitMethod(name="prs-cs", options=Options, fit=fit, is_grid=is_grid, microseconds_per_variant=450)
