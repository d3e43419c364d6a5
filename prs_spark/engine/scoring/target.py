"""The variants that models are matched to: all of a cohort's, or the subset that some models may need."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.variants import AUTOSOMAL, X_LINKED, Y_LINKED, VariantArrays
from prs_spark.errors import require
from prs_spark.formats.sites import X_NON_PAR_BOUNDS
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.variants.bitmap import VariantBitmap
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import VariantIndex

_VARIANTS_PER_CHUNK = 1 << 18

ShardBatches = tuple[int, ...]  # the sample batches in one shard
VariantChunk = tuple[np.ndarray, VariantArrays]  # variant IDs, and those variants


_EMPTY_BITMAP = VariantBitmap.from_variant_ids(np.empty(0, np.int32))


@dataclass(frozen=True)
class FrequencyFlags:
    """The origin and reliability of a target's allele frequencies. The bitmaps hold variant IDs."""

    has_reference: bool = False  # whether the keys hold a reference's frequencies instead of the cohort's
    # Variants without a call in their first batch, and so without a cohort frequency.
    uncalled_variants: VariantBitmap = _EMPTY_BITMAP
    # A/T and C/G variants whose minor allele differs between the cohort and the reference.
    strand_conflicts: VariantBitmap = _EMPTY_BITMAP


@dataclass(frozen=True)
class ScoringTarget:
    """A cohort's variants and their presence in each batch. Its methods take row indices into `variants`."""

    label: str
    variants: VariantArrays
    male_x: int
    shard_batches: frozenset[ShardBatches]
    absent_variants_by_batch: dict[int, VariantBitmap]
    variant_ids: np.ndarray | None = None  # each row's ID in the cohort, if `variants` is a subset
    frequency_flags: FrequencyFlags = FrequencyFlags()

    @staticmethod
    def from_cohort(cohort: CohortDataset, variants: VariantArrays, male_x: int) -> "ScoringTarget":
        gaps_by_batch = {
            batch_gaps["batch"][0]: batch_gaps for batch_gaps in cohort.read("gaps").partition_by("batch")
        }
        return ScoringTarget(
            cohort.label,
            variants,
            male_x,
            frozenset(tuple(shard.batches) for shard in cohort.meta.shards),
            {
                batch: VariantBitmap.from_variant_ids(batch_gaps.filter(stored=False)["variant"].to_numpy())
                for batch, batch_gaps in gaps_by_batch.items()
            },
        )

    @property
    def variant_index(self) -> VariantIndex:
        return self.variants.index

    def get_variant_ids(self, row_indices: np.ndarray) -> np.ndarray:
        return row_indices if self.variant_ids is None else self.variant_ids[row_indices]

    @cached_property
    def reference_frequency(self) -> np.ndarray:
        """`variants.frequency` where it is a reference's, else NaN. Needs `frequency_flags.has_reference`."""
        return np.where(np.isnan(self.variant_index.keys.frequency), np.nan, self.variants.frequency)

    def is_absent_from_batch(self, batch: int, row_indices: np.ndarray) -> np.ndarray:
        """Return, for each of `row_indices`, whether the files of `batch` had no record of the variant."""
        is_added_later = self.variants.first_batch[row_indices] > batch
        if batch not in self.absent_variants_by_batch:
            return is_added_later
        return is_added_later | self.absent_variants_by_batch[batch].contains(
            self.get_variant_ids(row_indices)
        )

    def is_absent_from_shard(self, shard_batches: ShardBatches, row_indices: np.ndarray) -> np.ndarray:
        """Return, for each of `row_indices`, whether the variant is absent from all of `shard_batches`."""
        return reduce(
            np.logical_and, (self.is_absent_from_batch(batch, row_indices) for batch in shard_batches)
        )

    def get_inheritance_modes(self, terms: ScoreTerms) -> np.ndarray:
        """Return each term's inheritance mode, which is `AUTOSOMAL` if it needs no scaling by ploidy.

        Haploid calls are stored as 0 or 2 copies, so additive terms must be scaled.
        """
        inheritance = self.variants.inheritance_mode[terms.variant_ids]
        non_autosomal_indices = np.flatnonzero(inheritance)
        is_additive = replace(terms, coding=terms.coding[non_autosomal_indices]).is_additive
        is_unscaled = ~is_additive & (inheritance[non_autosomal_indices] != Y_LINKED)
        inheritance[non_autosomal_indices[is_unscaled]] = AUTOSOMAL
        x_indices = np.flatnonzero(inheritance == X_LINKED)
        if len(x_indices):
            inheritance[x_indices[~self._is_haploid_in_males(terms.variant_ids[x_indices])]] = AUTOSOMAL
        return inheritance

    def _is_haploid_in_males(self, row_indices: np.ndarray) -> np.ndarray:
        """Return whether males count one copy at each X variant: with --male-x 1, outside the PARs.

        If the build is unknown, all builds must agree on which of the variants are pseudo-autosomal.
        """
        if self.male_x == 2:
            return np.zeros(len(row_indices), bool)
        positions = self.variants.get_positions(row_indices)
        non_par_masks = [
            (positions >= low) & (positions <= high)
            for build, (low, high) in X_NON_PAR_BOUNDS.items()
            if self.variant_index.build in (None, build)
        ]
        require(
            non_par_masks and (non_par_masks[0] == non_par_masks[-1]).all(),
            f"--male-x 1 must know which variants of {self.label} are pseudo-autosomal. "
            "Import it with --build GRCh37 or GRCh38.",
        )
        return non_par_masks[0]

    def iter_variant_chunks(self) -> Iterator[VariantChunk]:
        """Return an iterator over chunks of the variants. A site's alleles are always in the same chunk."""
        site_order = np.argsort(self.variant_index.site_ids, kind="stable").astype(np.int32)
        sorted_site_ids = self.variant_index.site_ids[site_order]
        split_points = np.unique(np.searchsorted(sorted_site_ids, sorted_site_ids[::_VARIANTS_PER_CHUNK]))[1:]
        return (
            (variant_ids, self.variants[variant_ids]) for variant_ids in np.split(site_order, split_points)
        )

    def restrict_to_queries(
        self, variant_chunks: Iterable[VariantChunk], query_keys: Sequence[VariantKeys]
    ) -> "ScoringTarget":
        """Return a target of the sites in `variant_chunks` that share a position or an ID with a query."""
        query_loci = pl.Series(np.concatenate([keys.locus[keys.locus != 0] for keys in query_keys])).implode()
        query_id_hashes = pl.Series(
            np.concatenate([keys.id_hash[keys.id_hash != 0] for keys in query_keys])
        ).implode()
        retained_chunks = []
        for variant_ids, variants in variant_chunks:
            index = variants.index
            is_match = (
                pl.Series(index.keys.locus).is_in(query_loci)
                | pl.Series(index.keys.id_hash).is_in(query_id_hashes)
            ).to_numpy()
            # Variant 0 is always retained, because a variant index must not be empty.
            row_mask = np.isin(index.site_ids, index.site_ids[is_match | (variant_ids == 0)])
            retained_chunks.append((variant_ids[row_mask], variants[row_mask]))
        retained_ids = np.concatenate([variant_ids for variant_ids, _ in retained_chunks])
        id_order = np.argsort(retained_ids)
        retained_variants = VariantArrays.concat([variants for _, variants in retained_chunks])[id_order]
        return replace(self, variants=retained_variants, variant_ids=retained_ids[id_order])
