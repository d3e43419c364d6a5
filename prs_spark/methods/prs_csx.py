"""PRS-CSx (Ruan et al. 2022): effects per ancestry, which share each variant's local shrinkage."""

from dataclasses import dataclass

from prs_spark.errors import require
from prs_spark.methods import prs_cs
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.method import FitMethod
from prs_spark.methods.core.stacking import stack_candidates


@dataclass(frozen=True)
class Options(prs_cs.Options):
    """PRS-CSx: ancestry-specific effects from several GWAS, under a shared continuous shrinkage prior.

    Args:
        phi: The global shrinkage parameter, above 0. Smaller values suit less polygenic traits, and several
            form a grid. Default: estimated from the GWAS; with --tune, also 1e-6, 1e-4, 0.01 and 1.
        each_ancestry: Also store each ancestry's weights as a model, in addition to their inverse-variance
            meta-analysis. It requires a dataset as --out, and excludes --tune.
    """

    each_ancestry: bool = False


def is_grid(settings: Options) -> bool:
    return prs_cs.is_grid(settings) or settings.each_ancestry


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Sample the meta-analysis and, if needed, each ancestry's effects. With a tuning cohort, stack them."""
    require(
        not (settings.each_ancestry and gwas.tuning),
        "--tune mixes the ancestries into one model, and --each-ancestry keeps them apart. Choose one.",
    )
    ancestry_options: list[dict[str, int]] = [{}]  # the meta-analysis
    if settings.each_ancestry or gwas.tuning:
        ancestry_options += [{"ancestry": gwas_number} for gwas_number in range(1, len(gwas.members) + 1)]
    options = [
        {"phi": phi} | ancestry_option
        for phi in prs_cs.build_phi_grid(gwas, settings.phi)
        for ancestry_option in ancestry_options
    ]
    candidates = prs_cs.sample_chains(gwas, options)
    if gwas.tuning and not candidates.diverged[0]:
        return stack_candidates(gwas, {"prs-csx": candidates})
    return candidates


METHOD = FitMethod(name="prs-csx", options=Options, fit=fit, gwas_arity="several", is_grid=is_grid)
