"""Deriving an appended batch's calls at the ALT alleles that it omits from a site that it lists.

Scoring counts REF as 2 minus the copies of every ALT allele. That is only valid if a sample that carries one
ALT allele has a call at all others, so an omitted allele cannot simply be missing.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.kernels.alleles import derive_unlisted_dosages
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import VariantIndex


@dataclass(frozen=True)
class UnlistedAlleles:
    """One element for each pair of an unlisted allele and a listed allele of its site.

    The pairs are sorted by `first_rows`, and then by `variants`.
    """

    variants: np.ndarray  # the unlisted allele's variant ID in the cohort
    counts_ref: np.ndarray  # the cohort stores its complement, as `VariantIndex.is_ref_counted` describes
    is_absent: np.ndarray  # no sample of the batch has it, since the file would have listed it
    relative_frequency: np.ndarray  # among the haplotypes without a listed ALT allele
    first_rows: np.ndarray  # the listing's first row of the site
    listed_rows: np.ndarray  # the listed allele's row in the listing
    listed_counts_ref: np.ndarray  # as `counts_ref`, for the listed allele

    @staticmethod
    def create_empty() -> "UnlistedAlleles":
        return UnlistedAlleles(*np.empty((7, 0), np.int32))

    def select_rows(self, rows: slice) -> "UnlistedAlleles":
        """Return the pairs whose site starts in `rows`, with row indices relative to `rows.start`."""
        pair_indices = np.arange(*self.first_rows.searchsorted([rows.start, rows.stop]))
        pair_indices = pair_indices[self.listed_rows[pair_indices] < rows.stop]
        columns = {name: column[pair_indices] for name, column in vars(self).items()}
        for name in ("first_rows", "listed_rows"):
            columns[name] -= rows.start
        return UnlistedAlleles(**columns)

    def derive_genotypes(
        self, listed_genotypes: PackedGenotypes
    ) -> tuple[np.ndarray, np.ndarray, PackedGenotypes]:
        """Derive the genotypes of the unlisted alleles from `listed_genotypes`, those of the listed alleles.

        Return the unlisted alleles' variant IDs, their sites' first rows in `listed_genotypes`, and the
        genotypes.
        """
        allele_starts = np.flatnonzero(np.diff(self.variants, prepend=-1))
        dosages = derive_unlisted_dosages(
            listed_genotypes.select_rows(self.listed_rows)
            .swap_alleles(self.listed_counts_ref)
            .to_dosage_bytes(),
            np.append(allele_starts, len(self.variants)),
            self.is_absent[allele_starts],
            self.relative_frequency[allele_starts],
        )
        genotypes = PackedGenotypes.from_dosages(dosages).swap_alleles(self.counts_ref[allele_starts])
        return self.variants[allele_starts], self.first_rows[allele_starts], genotypes


def find_unlisted_alleles(
    index: VariantIndex,
    new_keys: VariantKeys,
    new_site_ids: np.ndarray,
    listed_variant_ids: np.ndarray,
    may_be_carried: np.ndarray,
) -> UnlistedAlleles:
    """Find the variants of `index` that a batch lacks, although it lists another allele of their site.

    Args:
        index: The cohort's variants before the batch.
        new_keys: The variants that the batch adds.
        new_site_ids: Their sites in the cohort.
        listed_variant_ids: The cohort's variant ID of each row of the listing, or -1.
        may_be_carried: Per variant of `index`, whether a sample can have it although the batch lacks it.
    """
    site_ids = np.concatenate([index.site_ids, new_site_ids])
    listing_rows = np.full(len(site_ids), -1, np.int32)
    listing_rows[listed_variant_ids[listed_variant_ids >= 0]] = np.flatnonzero(listed_variant_ids >= 0)
    is_listed = listing_rows >= 0
    is_partly_listed = np.isin(site_ids, site_ids[is_listed], kind="table")
    is_partly_listed &= np.isin(site_ids, site_ids[~is_listed], kind="table")
    if not is_partly_listed.any():
        return UnlistedAlleles.create_empty()
    variant_ids = np.flatnonzero(is_partly_listed)
    is_stored, is_new = np.split(is_partly_listed, [len(index.keys)])
    keys = VariantKeys.concat([index.keys[is_stored], new_keys[is_new]])
    counts_ref = VariantIndex(keys, site_ids[variant_ids]).is_ref_counted
    alleles = pl.DataFrame(
        {
            "variants": variant_ids.astype(np.int32),
            "site": site_ids[variant_ids],
            "listed_rows": listing_rows[variant_ids],
            "counts_ref": counts_ref,
            "frequency": np.nan_to_num(np.where(counts_ref, 1 - keys.frequency, keys.frequency)),
            "is_absent": np.append(~may_be_carried[is_stored], np.zeros(is_new.sum(), bool)),
        }
    )
    listed_alleles = alleles.filter(pl.col("listed_rows") >= 0).select(
        "site",
        "listed_rows",
        listed_counts_ref="counts_ref",
        first_rows=pl.col("listed_rows").min().over("site"),
        listed_frequency=pl.col("frequency").sum().over("site"),
    )
    unlisted_alleles = alleles.filter(pl.col("listed_rows") < 0).drop("listed_rows")
    unlisted_alleles = unlisted_alleles.with_columns(
        unlisted_frequency=pl.col("frequency").sum().over("site")
    )
    remaining_frequency = pl.max_horizontal(1 - pl.col("listed_frequency"), "unlisted_frequency", 1e-9)
    pairs = (
        unlisted_alleles.join(listed_alleles, "site")
        .with_columns(relative_frequency=(pl.col("frequency") / remaining_frequency).cast(pl.Float64))
        .sort("first_rows", "variants")
    )
    return UnlistedAlleles(**{name: pairs[name].to_numpy() for name in UnlistedAlleles.__dataclass_fields__})
