"""PCA of a reference cohort, and projection of a cohort onto its components."""

import numpy as np
import polars as pl
import pytest
from engine_support import create_cohort
from support import make_variant_table, simulate_drifted_frequencies, standardise_dosages

from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.engine.ancestry.projection import AncestryOptions, AncestryReference, infer_ancestry
from prs_spark.engine.ancestry.reference_pca import compute_principal_components
from prs_spark.store.transaction import DatasetTransaction

VARIANT_COUNT = 600
GROUP_NAMES = np.array(["AFR", "EAS", "EUR"])
REFERENCE_GROUPS = np.arange(3).repeat(50)
GROUP_FREQUENCIES = simulate_drifted_frequencies(np.random.default_rng(0), VARIANT_COUNT, fst=0.1)
REFERENCE_DOSAGES = np.random.default_rng(1).binomial(2, GROUP_FREQUENCIES[:, REFERENCE_GROUPS]).astype(float)
# Variants are 1 Mb apart, so that pruning retains nearly all. Chromosome 4 has no long-range LD region.
VARIANTS = make_variant_table(VARIANT_COUNT, chrom="4").with_columns(pl.col("pos") * 1000)


@pytest.fixture(scope="module")
def reference(executor, tmp_path_factory):
    return create_cohort(executor, tmp_path_factory.mktemp("reference"), REFERENCE_DOSAGES, VARIANTS)


@pytest.fixture(scope="module")
def projected_samples(executor, tmp_path_factory, reference):
    """Project a sample of each group, then the first with 30% and with 80% of its calls missing.

    The cohort's file counts the other allele than the reference's.
    """
    rng = np.random.default_rng(2)
    dosages = rng.binomial(2, GROUP_FREQUENCIES)[:, [0, 1, 2, 0, 0]].astype(float)
    dosages[rng.random(dosages.shape) < [0, 0, 0, 0.3, 0.8]] = np.nan
    directory = tmp_path_factory.mktemp("projection")
    cohort = create_cohort(executor, directory, 2 - dosages, VARIANTS.rename({"a1": "a2", "a2": "a1"}))
    labelled_samples = reference.read_samples().with_columns(group=pl.Series(GROUP_NAMES[REFERENCE_GROUPS]))
    options = AncestryOptions(labels="labels.tsv", label_column=None, pcs=2, keep=None, extract=None)
    with DatasetTransaction(executor, directory / "ancestry", AncestryDataset) as transaction:
        ancestry = infer_ancestry(
            transaction, cohort, AncestryReference(reference, [reference.label], labelled_samples), options
        )
    return ancestry.read_samples()


def test_principal_components_equal_the_svd_of_standardised_genotypes(reference):
    components = compute_principal_components(reference, reference.read_samples(), pc_count=2, extract=None)

    standardised = standardise_dosages(REFERENCE_DOSAGES[components.sites["variant"].to_numpy()])
    expected_loadings, singular_values, _ = np.linalg.svd(standardised, full_matrices=False)
    np.testing.assert_allclose(components.variances, singular_values[:2] ** 2 / 150, rtol=1e-3)
    np.testing.assert_allclose(abs(components.loadings.T @ expected_loadings[:, :2]), np.eye(2), atol=1e-2)


def test_projection_recovers_the_groups_when_alleles_are_swapped(projected_samples):
    assert projected_samples["group"][:3].to_list() == GROUP_NAMES.tolist()


def test_projection_does_not_shrink_the_pcs_when_calls_are_missing(projected_samples):
    complete_pcs, incomplete_pcs = np.array(projected_samples["pcs"][[0, 3]].to_list())

    # Mean imputation alone would give a ratio of 0.7.
    assert np.linalg.norm(incomplete_pcs) / np.linalg.norm(complete_pcs) == pytest.approx(1, abs=0.1)


def test_projection_assigns_no_group_when_most_calls_are_missing(projected_samples):
    sample = projected_samples.row(4, named=True)

    assert sample["called"] == pytest.approx(0.2, abs=0.07)
    assert (sample["group"], sample["nearest"], sample["pcs"]) == ("unassigned", None, None)
