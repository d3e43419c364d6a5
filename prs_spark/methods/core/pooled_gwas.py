"""Pooling of several GWAS, under a model in which all ancestries share the per-allele effects.

Its likelihood equals that of a single GWAS whose z scores and correlations are weighted sums of the members'.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prs_spark.methods.core.aligned_gwas import AncestryStatistics, GwasMember, LdBlock, MarginalStatistics
from prs_spark.stats.significance import z_to_neg_log10_p


def pool_marginals(
    members: Sequence[GwasMember], block_indices: np.ndarray, chrom: np.ndarray, pos: np.ndarray
) -> tuple[MarginalStatistics, AncestryStatistics, list[GwasMember]]:
    """Pool the `members` as z = sum_a w_a b_a sqrt(n_a), for the marginal effects b and sample sizes n.

    w_a² is ancestry a's fraction of the information on a variant. On input, each member's
    `pooled_scale_factors` hold the allele sign times the trait's unit.

    Returns:
        The pooled statistics, those by ancestry, and the members with their final `pooled_scale_factors`.
    """
    b, n, scale, frequency = np.zeros((4, len(members), len(pos)))
    for member_index, member in enumerate(members):
        member_marginals = member.gwas.marginals
        member_entries = (member_index, member.pooled_indices)
        b[member_entries] = member_marginals.marginal_effects * np.sign(member.pooled_scale_factors)
        n[member_entries] = member_marginals.sample_sizes
        scale[member_entries] = member_marginals.per_allele_scale * abs(member.pooled_scale_factors)
        frequency[member_entries] = np.where(
            member.pooled_scale_factors < 0, 1 - member_marginals.frequency, member_marginals.frequency
        )
    information = n / np.where(n > 0, scale, 1) ** 2
    pooled_n = float(np.median(n.sum(axis=0)))
    # All variants get the same N, and each variant's precision is absorbed into its scale. Solvers then use
    # the exact likelihood.
    pooled_scale = np.sqrt(pooled_n / information.sum(axis=0))
    ancestries = AncestryStatistics(b, n, scale / pooled_scale)
    pooled_effects = (_compute_ancestry_weights(ancestries) * b * np.sqrt(n / pooled_n)).sum(axis=0)
    marginals = MarginalStatistics(
        np.arange(len(pos)),
        block_indices,
        chrom,
        pos,
        pooled_effects,
        np.full(len(pos), pooled_n),
        pooled_scale,
        (frequency * n).sum(axis=0) / n.sum(axis=0),
        z_to_neg_log10_p(pooled_effects * np.sqrt(pooled_n)),
        np.full(len(pos), np.nan, np.float32),
    )
    members = [
        replace(
            member,
            pooled_scale_factors=np.sign(member.pooled_scale_factors) * scale_ratios[member.pooled_indices],
        )
        for member, scale_ratios in zip(members, ancestries.pooled_scale_factors, strict=True)
    ]
    return marginals, ancestries, members


def _compute_ancestry_weights(ancestries: AncestryStatistics) -> np.ndarray:
    """Compute the square root of each ancestry's fraction of the information, as (ancestries, variants)."""
    information = (
        ancestries.sample_sizes
        / np.where(ancestries.sample_sizes > 0, ancestries.pooled_scale_factors, 1) ** 2
    )
    return np.sqrt(information / information.sum(axis=0))


def build_pooled_block(
    block_index: int,
    marginals: MarginalStatistics,
    ancestry_statistics: AncestryStatistics,
    variant_data: np.ndarray | None,
) -> LdBlock:
    """Build the block with the pooled LD matrix R_ij = sum_a w_ai R_aij w_aj.

    R_a is the LD matrix of ancestry a, and w_a its weights from `_compute_ancestry_weights`.
    """
    weights = _compute_ancestry_weights(ancestry_statistics).astype(np.float32)
    return LdBlock(
        block_index,
        np.einsum("ai,aij,aj->ij", weights, ancestry_statistics.ld, weights),
        marginals,
        variant_data,
        ancestry_statistics,
    )


def find_valid_boundaries(
    pooled_indices: np.ndarray, block_indices: np.ndarray, variant_count: int
) -> np.ndarray:
    """Return a mask (`variant_count` + 1,) of the pooled boundaries that split no block of one member.

    Element i is the boundary before pooled variant i. `pooled_indices` and `block_indices` give the pooled
    index and the block of each of the member's variants.
    """
    preceding_block = np.full(variant_count + 1, -1)
    following_block = np.full(variant_count + 1, np.iinfo(int).max)
    preceding_block[pooled_indices + 1] = block_indices
    following_block[pooled_indices] = block_indices
    return np.maximum.accumulate(preceding_block) < np.minimum.accumulate(following_block[::-1])[::-1]
