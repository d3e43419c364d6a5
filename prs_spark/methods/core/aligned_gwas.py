"""The input of a summary-statistic method: a GWAS aligned with an LD panel, and access to its blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from prs_spark.methods.core import safeguards
from prs_spark.methods.core.annotations import VariantAnnotations
from prs_spark.methods.core.ld import LdMap
from prs_spark.spill import MemmapAllocator
from prs_spark.stats.regression import NullModel


@dataclass(frozen=True, eq=False)
class MarginalStatistics:
    """Per-variant GWAS statistics, in genome order, for the LD panel's effect alleles."""

    variant_ids: np.ndarray  # IDs in the LD panel
    block_indices: np.ndarray
    chrom: np.ndarray  # a code that increases from one chromosome to the next
    pos: np.ndarray
    marginal_effects: np.ndarray  # standardised: in SDs of the trait per SD of the genotype
    sample_sizes: np.ndarray
    per_allele_scale: np.ndarray  # converts a standardised effect to a weight per allele
    frequency: np.ndarray
    neg_log10_p: np.ndarray
    info: np.ndarray

    def __len__(self) -> int:
        return len(self.marginal_effects)

    def __getitem__(self, rows: np.ndarray | slice) -> "MarginalStatistics":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self
        return MarginalStatistics(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def z_scores(self) -> np.ndarray:
        """b sqrt(N / (1 - b²)), for the standardised marginal effect b and the sample size N."""
        return self.marginal_effects * np.sqrt(self.sample_sizes / (1 - self.marginal_effects**2))


@dataclass(frozen=True)
class AncestryStatistics:
    """The statistics of several GWAS, as (ancestries, variants), with 0 where a GWAS lacks a variant."""

    marginal_effects: np.ndarray
    sample_sizes: np.ndarray
    pooled_scale_factors: np.ndarray  # convert a standardised effect to the pooled scale
    ld: np.ndarray = field(default_factory=lambda: np.empty(0))  # in a block: an LD matrix per ancestry

    def __getitem__(self, rows: np.ndarray) -> "AncestryStatistics":
        return AncestryStatistics(
            self.marginal_effects[:, rows], self.sample_sizes[:, rows], self.pooled_scale_factors[:, rows]
        )


@dataclass(frozen=True)
class LdBlock:
    """The correlation matrix and the GWAS statistics of one LD block."""

    block_index: int
    ld: np.ndarray  # (variants, variants) in float32
    marginals: MarginalStatistics
    variant_data: Any = None  # the block's rows of `BlockPass.variant_data`
    pooled_ancestries: AncestryStatistics | None = None
    annotations: np.ndarray | None = None  # (annotations, variants), standardised
    taper_map: LdMap | None = None  # set once `ld` has been tapered

    @property
    def ancestries(self) -> AncestryStatistics:
        """The statistics by ancestry. A single GWAS counts as one ancestry."""
        marginals = self.marginals
        return self.pooled_ancestries or AncestryStatistics(
            marginals.marginal_effects[None],
            marginals.sample_sizes[None],
            np.ones((1, len(marginals))),
            self.ld[None],
        )

    def regularise(self, panel_sample_count: int, member_panel_sizes: Sequence[int]) -> "LdBlock":
        """Return the block with tapered LD and reduced sample sizes, to allow for the panel's sampling noise.

        The LD matrices are modified in place. `member_panel_sizes` holds the sample count of each ancestry's
        panel, if the GWAS is pooled.
        """
        marginals = self.marginals
        ancestries = self.pooled_ancestries
        if ancestries:
            sample_sizes = ancestries.sample_sizes.copy()
            for ancestry_index, panel_size in enumerate(member_panel_sizes):
                ld_map = LdMap.from_correlations(ancestries.ld[ancestry_index], panel_size)
                ld_map.taper_ld(ancestries.ld[ancestry_index])
                sample_sizes[ancestry_index] = ld_map.reduce_sample_sizes(
                    ancestries.marginal_effects[ancestry_index], ancestries.sample_sizes[ancestry_index]
                )
            ancestries = replace(ancestries, sample_sizes=sample_sizes)
        ld_map = self.taper_map or LdMap.from_correlations(self.ld, panel_sample_count)
        if not self.taper_map:
            ld_map.taper_ld(self.ld, marginals.frequency)
        adjusted_marginals = replace(
            marginals,
            sample_sizes=ld_map.reduce_sample_sizes(marginals.marginal_effects, marginals.sample_sizes),
        )
        return replace(self, marginals=adjusted_marginals, pooled_ancestries=ancestries, taper_map=ld_map)

    def compute_divergence_limit(self, is_unregularised: bool) -> float:
        """Return the sum of squared effects above which a solution has diverged.

        Effects far larger than the marginal ones come from LD that does not match the GWAS. The limit is at
        least 1 if `is_unregularised`.
        """
        ancestries = self.ancestries
        sum_of_squares = float(
            np.square(ancestries.marginal_effects * np.maximum(ancestries.pooled_scale_factors, 1)).sum()
        )
        return max(float(is_unregularised), safeguards.MAX_EFFECT_GROWTH * sum_of_squares)


@dataclass(frozen=True)
class BlockPass:
    """A request to apply `function` to each LD block that has variants in `marginals`."""

    marginals: MarginalStatistics
    function: Callable[[LdBlock], Any]
    result_width: int = 1  # the number of values that `function` returns per variant
    candidate_count: float = 1  # the cost of `function`, in candidates solved
    variant_data: np.ndarray | None = None  # per-variant data, passed to `function` as `LdBlock.variant_data`
    annotations: VariantAnnotations | None = None
    # Whether `function` starts with `LdBlock.regularise`, whose taper passes can share.
    regularises_blocks: bool = False

    def get_rows_by_block(self) -> dict[int, slice]:
        """Return the slice of `marginals` for each block index."""
        block_indices = self.marginals.block_indices
        boundaries = [
            0,
            *(np.flatnonzero(block_indices[1:] != block_indices[:-1]) + 1).tolist(),
            len(block_indices),
        ]
        return {
            int(block_indices[start]): slice(start, stop)
            for start, stop in pairwise(boundaries)
            if stop > start
        }


class BlockMapper(Protocol):
    """Access to the blocks of an LD panel."""

    def __call__(self, request: BlockPass) -> Iterator[tuple[slice, Any]]:
        """Run `request`, and yield each block's row slice and result in genome order."""

    def get_cross_block_links(
        self, marginals: MarginalStatistics, min_r2: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the variant pairs in different blocks whose r² exceeds `min_r2`.

        The arrays hold each pair's earlier row in `marginals`, its later row, and its correlation.
        """


class TuningScorer(Protocol):
    """A scorer of the tuning cohort. It takes standardised effects and returns (models, samples)."""

    null_model: NullModel

    def score_effects(self, effects: np.ndarray) -> np.ndarray:
        """Compute the scores for `effects` (variants, models) in one pass over the genotypes."""

    def score_terms(
        self, row_indices: np.ndarray, effects: np.ndarray, model_indices: np.ndarray, model_count: int
    ) -> np.ndarray:
        """Compute the scores of `model_count` sparse models, given as one array element per term."""


@dataclass(frozen=True)
class AlignedGwas:
    """A GWAS matched to an LD panel, with the settings that all methods share."""

    marginals: MarginalStatistics
    block_mapper: BlockMapper
    panel_sample_count: int
    h2: float = np.nan  # from LD score regression
    is_unregularised: bool = False
    tuning: TuningScorer | None = None
    seed: int = 0
    allocator: MemmapAllocator = field(default_factory=MemmapAllocator)
    members: Sequence["GwasMember"] = ()  # the input GWAS, if this one pools several
    has_signal: bool = True  # whether the statistics are distinguishable from noise
    annotations: VariantAnnotations | None = None

    def map_blocks(self, function: Callable[[LdBlock], Any], **options: Any) -> Iterator[tuple[slice, Any]]:
        """Yield each block's row slice and the result of `function`. `options` are fields of `BlockPass`."""
        return self.block_mapper(BlockPass(self.marginals, function, **options))

    def map_regularised_blocks(
        self, function: Callable[[LdBlock], Any], **options: Any
    ) -> Iterator[tuple[slice, Any]]:
        """Call `map_blocks`, applying `LdBlock.regularise` to each block first unless `is_unregularised`."""
        if self.is_unregularised:
            return self.map_blocks(function, **options)
        panel_sizes = self.panel_sample_count, [member.gwas.panel_sample_count for member in self.members]
        return self.map_blocks(
            lambda block: function(block.regularise(*panel_sizes)), regularises_blocks=True, **options
        )

    def select_variants(self, row_indices: np.ndarray) -> "AlignedGwas":
        """Return the GWAS restricted to `row_indices` (indices or a mask), without its tuning cohort."""
        return replace(self, marginals=self.marginals[row_indices], tuning=None)

    @property
    def shrinkage(self) -> float:
        """s in (1 - s) R + s I, which damps the sampling noise in a small panel's correlation matrix R."""
        unclipped = safeguards.MIN_SHRINKAGE + safeguards.SHRINKAGE_SAMPLES / self.panel_sample_count
        return 0.0 if self.is_unregularised else min(safeguards.MAX_SHRINKAGE, unclipped)


@dataclass(frozen=True)
class GwasMember:
    """One of several pooled GWAS."""

    gwas: AlignedGwas
    pooled_indices: np.ndarray  # indices of its variants among the pooled variants
    pooled_scale_factors: np.ndarray  # convert its effects to the pooled scale, including the sign
