"""Assignment of cohort variant IDs to a new batch, and the variants that a reference genome implies."""

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort
from support import make_variant_table, simulate_dosages, write_bed

from prs_spark.engine.importers.listing import build_batch_listing
from prs_spark.engine.importers.variant_assignment import assign_variant_ids
from prs_spark.engine.reference_imputation.sites import _build_implied_variants
from prs_spark.errors import InputError
from prs_spark.formats.genotypes import open_genotypes

STORED_VARIANTS = make_variant_table(30)


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory):
    dosages = simulate_dosages(np.random.default_rng(0), len(STORED_VARIANTS), 20)
    return create_cohort(executor, tmp_path_factory.mktemp("importers"), dosages, STORED_VARIANTS)


def assign_batch(cohort, directory, variants):
    """Return the `VariantAssignment` for appending a bed file of `variants` to `cohort`."""
    dosages = simulate_dosages(np.random.default_rng(1), len(variants), 4)
    files = open_genotypes([write_bed(directory / "batch", dosages, variants)], None, None)
    listing = build_batch_listing(
        cohort.executor, files, build=None, sex_path=None, keep_filtered=False, fetch_bases=None
    )
    return assign_variant_ids(listing, cohort, files[0])


def test_assign_variant_ids_reuses_stored_ids_and_appends_new_ones(cohort, tmp_path):
    variants = make_variant_table(50)[[2, 5, 29, 40, 45]]

    assignment = assign_batch(cohort, tmp_path, variants)

    assert assignment.variant_ids.tolist() == [2, 5, 29, 30, 31]
    assert assignment.is_new.tolist() == [False, False, False, True, True]


def test_assign_variant_ids_flags_swapped_alleles(cohort, tmp_path):
    variants = STORED_VARIANTS[:3].with_columns(a1=pl.Series(["A", "G", "A"]), a2=pl.Series(["G", "A", "G"]))

    assignment = assign_batch(cohort, tmp_path, variants)

    assert assignment.variant_ids.tolist() == [0, 1, 2]
    assert assignment.is_swapped.tolist() == [False, True, False]


def test_assign_variant_ids_raises_when_no_variant_is_shared(cohort, tmp_path):
    with pytest.raises(InputError, match="shares no variant"):
        assign_batch(cohort, tmp_path, make_variant_table(5, chrom="2", start_index=100))


def test_implied_variants_take_their_ref_allele_from_the_sequence():
    absent_sites = pl.DataFrame(
        [
            (1, None, None),  # a SNP
            (2, "C", "CA"),  # in a repeat, where either allele can be REF
            (5, "TGG", "T"),  # only T can be REF
            (7, None, None),  # at an unknown base
        ],
        {"pos": pl.Int32, "effect_allele": pl.String, "other_allele": pl.String},
        orient="row",
    )

    actual_variants = _build_implied_variants(bytearray(b"GCAATCN"), absent_sites)

    expected_variants = {(1, None, "G"), (2, "C", "CA"), (2, "CA", "C"), (5, "TGG", "T")}
    assert set(actual_variants.select("pos", "effect_allele", "other_allele").rows()) == expected_variants
