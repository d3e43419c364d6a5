"""The default method: SBayesRC and, with a tuning cohort, a cross-validated stack across methods."""

from dataclasses import dataclass, replace

import numpy as np

from prs_spark.methods import ct, lassosum, ldpred2_grid, prs_csx, ridge_multi, sbayesrc
from prs_spark.methods.core.aligned_gwas import AlignedGwas, GwasMember
from prs_spark.methods.core.candidates import CandidateSet
from prs_spark.methods.core.method import FitMethod
from prs_spark.methods.core.stacking import stack_candidates


@dataclass(frozen=True)
class Options:
    """SBayesRC and, with --tune, a cross-validated stack of it with other methods. It has no options."""


def _fit_single_gwas(gwas: AlignedGwas, member: GwasMember) -> CandidateSet:
    """Fit SBayesRC to `member`, and map its effects to the variants and scale of the pooled `gwas`."""
    member_fit = sbayesrc.fit(replace(member.gwas, seed=gwas.seed), sbayesrc.Options())
    effects = np.zeros((len(gwas.marginals), 1), np.float32)
    effects[member.pooled_indices] = member_fit.effects * member.pooled_scale_factors[:, None]
    return replace(member_fit, effects=effects)


def fit(gwas: AlignedGwas, settings: Options) -> CandidateSet:
    """Fit SBayesRC. With a tuning cohort, also fit other methods, and stack them with it as the fallback."""
    fallback = replace(sbayesrc.fit(gwas, sbayesrc.Options()), method="sbayesrc")
    if not gwas.tuning or fallback.diverged[0]:
        return fallback
    estimated_parameters = fallback.options[0]
    h2 = max(estimated_parameters["h2"], gwas.h2 / 10)
    ldpred2_options = ldpred2_grid.Options(
        np.geomspace(1e-4, 1, 9).tolist(), [min(1.0, h2 * factor) for factor in (0.3, 0.7, 1.4)]
    )
    candidates_by_method = {"sbayesrc": fallback}
    for gwas_number, member in enumerate(gwas.members, 1):
        candidates_by_method[f"sbayesrc on GWAS {gwas_number}"] = _fit_single_gwas(gwas, member)
    candidates_by_method["ldpred2-grid"] = ldpred2_grid.fit(gwas, ldpred2_options)
    candidates_by_method["lassosum"] = lassosum.fit(gwas, lassosum.Options(delta=(0.01, 1.0)))
    if gwas.members:
        candidates_by_method["ridge-multi"] = ridge_multi.fit(
            gwas, ridge_multi.Options((min(h2, 0.99),), True)
        )
        candidates_by_method["prs-csx"] = prs_csx.fit(
            replace(gwas, tuning=None), prs_csx.Options(each_ancestry=True)
        )
    else:
        candidates_by_method["ct"] = ct.fit(gwas, ct.Options())
    result = stack_candidates(gwas, candidates_by_method, 1 + len(gwas.members))
    result.summary = {"sbayesrc": estimated_parameters, **fallback.summary}
    return result


METHOD = FitMethod(
    name="auto",
    options=Options,
    fit=fit,
    gwas_arity="any",
    uses_annotations=True,
    draw_posterior=sbayesrc.draw_posterior,
    microseconds_per_variant=sbayesrc.METHOD.microseconds_per_variant,
)
