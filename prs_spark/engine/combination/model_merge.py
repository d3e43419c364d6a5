"""A weighted sum of models as one model, on the variants of the cohort that they were matched to."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.variants import MITOCHONDRIAL, X_LINKED, Y_LINKED, VariantArrays
from prs_spark.datasets.weight_matrices import WeightMatrixInfo
from prs_spark.datasets.weights import NULL_POSTERIOR_COLUMNS, WeightsDataset
from prs_spark.engine.scoring.weight_matrices import match_matrices_for_models, read_scorable_variants
from prs_spark.formats.weights.reader import to_list_series
from prs_spark.scoring.terms import ScoreTerms, build_genotype_coding
from prs_spark.spill import MemmapAllocator, iter_with_row_slices
from prs_spark.store.transaction import DatasetTransaction


def write_merged_model(
    transaction: DatasetTransaction[WeightsDataset],
    cohort: CohortDataset,
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]],
    coefficient_by_model: Mapping[str, float],
) -> int:
    """Write the weighted sum of the models in `named_matrices` as a `weights` table. Return its row count."""
    variants = read_scorable_variants(cohort)
    sums, unscaled_sums = _sum_terms(named_matrices, coefficient_by_model, variants)
    # A weight on the REF of a multiallelic site would count its other alleles, so it is moved to ALT.
    is_ref_counted = variants.index.is_ref_counted
    for array in (sums, unscaled_sums):
        array[:, is_ref_counted] = array[::-1, is_ref_counted]
    row_count = 0

    def iter_frames() -> Iterator[pl.DataFrame]:
        """Yield the merged model's rows in variant order, and count them in `row_count`."""
        nonlocal row_count
        for variant_slice, sites in iter_with_row_slices(
            cohort.iter_variant_frames(["variant", *SITE_COLUMNS])
        ):
            sites = sites.with_columns(
                frequency=pl.Series(variants.frequency[variant_slice], nan_to_null=True),
                is_multiallelic=variants.index.is_multiallelic[variant_slice],
            )
            sites = _swap_alleles(sites, is_ref_counted[variant_slice])
            rows = pl.concat(
                [
                    *_build_rows(sites, sums[:, variant_slice]),
                    *_build_unscaled_rows(sites, unscaled_sums[:, variant_slice]),
                ],
                how="diagonal",
            ).sort("variant", maintain_order=True)
            yield rows.drop("is_multiallelic").with_columns(
                source=0, row=row_count + pl.int_range(len(rows)), **NULL_POSTERIOR_COLUMNS
            )
            row_count += len(rows)

    transaction.write("weights", iter_frames())
    return row_count


def _sum_terms(
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]],
    coefficient_by_model: Mapping[str, float],
    variants: VariantArrays,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays (3, variants) of what 0, 1 and 2 copies add to the weighted sum of the models.

    Matching resolves each model's strand, alleles and build, so that the terms of a variant can be added.
    The second array has the non-additive terms on X and MT: unlike the additive ones, scoring does not
    scale them by ploidy. The value at 0 copies is subtracted only where all samples count it equally. On
    Y, and for additive terms on X under `--male-x 1`, it depends on sex.
    """
    sums, unscaled_sums = np.zeros((2, 3, len(variants.inheritance_mode)))
    for matched in match_matrices_for_models(named_matrices, coefficient_by_model, variants):
        weight_matrix = matched.weight_matrix
        coefficients = np.array(
            [coefficient_by_model.get(name, 0) for name in matched.matrix_info.model_names]
        )
        weights = np.concatenate(
            [weight_matrix.weights[row_slice] @ coefficients for row_slice in weight_matrix.iter_row_slices()]
        )
        variant_indices, coding, row_indices, _ = build_genotype_coding(
            weight_matrix, matched.match_result, variants.index, np.zeros(len(weights)), MemmapAllocator()
        )
        terms = ScoreTerms(variant_indices, coding, weights[row_indices], np.zeros(1, int))
        inheritance = variants.inheritance_mode[variant_indices]
        is_unscaled = np.isin(inheritance, [X_LINKED, MITOCHONDRIAL]) & ~terms.is_additive
        constants = np.where(np.isin(inheritance, [X_LINKED, Y_LINKED]) & ~is_unscaled, 0, coding[:, 0])
        for copies in range(3):
            values = (coding[:, copies] - constants) * terms.weights
            np.add.at(sums[copies], variant_indices[~is_unscaled], values[~is_unscaled])
            np.add.at(unscaled_sums[copies], variant_indices[is_unscaled], values[is_unscaled])
    return sums, unscaled_sums


def _swap_alleles(sites: pl.DataFrame, is_swapped: np.ndarray) -> pl.DataFrame:
    when_swapped = pl.when(pl.Series(is_swapped))
    return sites.with_columns(
        effect_allele=when_swapped.then("other_allele").otherwise("effect_allele"),
        other_allele=when_swapped.then("effect_allele").otherwise("other_allele"),
        frequency=when_swapped.then(1 - pl.col("frequency")).otherwise("frequency"),
    )


def _build_rows(sites: pl.DataFrame, sums: np.ndarray) -> Iterator[pl.DataFrame]:
    """Yield `sums` (3, sites) as additive rows, and as dosage rows for what those cannot express.

    A constant gets a dosage row of three equal weights. Merged with its slope, rounding in a scoring file
    would make it non-additive, and scoring would then not scale it by ploidy.
    """
    is_monomorphic = sites["effect_allele"].is_null().to_numpy()
    at_zero_copies, at_one_copy, at_two_copies = sums
    is_linear = abs(at_zero_copies + at_two_copies - 2 * at_one_copy) <= 1e-9 * abs(sums).sum(axis=0)
    # A weight on the other allele of a multiallelic site would also count that site's further alleles.
    is_swapped = is_monomorphic | (is_linear & (at_two_copies == 0) & ~sites["is_multiallelic"].to_numpy())
    weights = np.select([is_swapped, is_linear], [at_zero_copies / 2, at_one_copy - at_zero_copies], 0)
    additive_rows = _swap_alleles(sites, is_swapped).filter(weights != 0)
    yield additive_rows.with_columns(
        term=pl.lit("additive"), weights=to_list_series(weights[weights != 0, None])
    )
    dosage_weights = np.where(is_linear, at_zero_copies, sums)
    has_dosage_row = ~is_swapped & dosage_weights.any(axis=0)
    yield sites.filter(has_dosage_row).with_columns(
        term=pl.lit("dosage"),
        weights=to_list_series(np.ones((has_dosage_row.sum(), 1))),
        dosage_weights=to_list_series(dosage_weights[:, has_dosage_row].T),
    )


def _build_unscaled_rows(sites: pl.DataFrame, sums: np.ndarray) -> Iterator[pl.DataFrame]:
    """Yield `sums` (3, sites) as dominant and recessive rows, which scoring never scales on X or MT."""
    for term, weights in zip(("dominant", "recessive"), np.diff(sums, axis=0), strict=True):
        has_weight = (weights != 0) & sites["effect_allele"].is_not_null().to_numpy()
        if has_weight.any():
            yield sites.filter(has_weight).with_columns(
                term=pl.lit(term), weights=to_list_series(weights[has_weight, None])
            )
