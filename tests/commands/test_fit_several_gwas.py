"""Tests of `fit` on GWAS of several ancestries."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.integrate import trapezoid
from support import (
    compute_marginal_effects,
    make_aligned_gwas,
    make_variant_table,
    simulate_linked_dosages,
    write_bed,
    write_gwas,
    write_pheno,
)

import prs_spark
from prs_spark import InputError
from prs_spark.arguments.fit_arguments import pair_gwas_with_panels
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.engine.fitting import pooled_gwas
from prs_spark.kernels.prs_cs_sampler import sample_continuous_shrinkage
from prs_spark.methods import ridge, ridge_multi
from prs_spark.methods.core.pooled_gwas import find_valid_boundaries


@pytest.mark.parametrize("is_unregularised", [False, True])
def test_ridge_multi_equals_ridge_with_one_ancestry(is_unregularised):
    rng = np.random.default_rng(0)
    ld = np.corrcoef(simulate_linked_dosages(300, 400))
    marginal_effects, sample_sizes = rng.normal(0, 0.02, 300), rng.uniform(6000, 9000, 300)
    gwas = make_aligned_gwas([ld], marginal_effects, sample_sizes, is_unregularised=is_unregularised)
    expected_effects = ridge.fit(gwas, ridge.Options((0.05,))).effects

    for per_allele in (False, True):
        actual_effects = ridge_multi.fit(gwas, ridge_multi.Options((0.05,), per_allele)).effects

        np.testing.assert_allclose(actual_effects, expected_effects, atol=1e-7)


def test_shared_shrinkage_sampler_matches_posterior_by_quadrature():
    """One variant has marginal effects `b` in three GWAS of sizes `n`.

    `psi` is its local shrinkage, which the GWAS share, and `phi` is the global shrinkage.
    """
    b, n, phi = np.array([[0.03], [0.06], [-0.01]]), np.array([[9000.0], [2000], [4000]]), 1e-3
    chain_arguments = (np.array([phi]), 1.0, 1.0, 100, 200_000, np.array([np.inf]), np.random.default_rng(0))

    actual_means, _, actual_slopes = sample_continuous_shrinkage(
        np.ones((3, 1, 1), np.float32), b, n, n[:, 0].copy(), *chain_arguments
    )

    psi = np.geomspace(1e-10, 1e12, 20_000)
    prior_variance = np.minimum(psi, 1) / n
    marginal_variance = prior_variance + 1 / n
    likelihood = np.prod(np.exp(-b * b / marginal_variance / 2) / np.sqrt(marginal_variance), axis=0)
    density = (psi + phi) ** -1.5 * likelihood
    normaliser = trapezoid(density, psi)
    expected_means = trapezoid(density * b * prior_variance / marginal_variance, psi) / normaliser
    expected_slope = trapezoid(density * (0.5 - 1.5 * phi / (psi + phi)), psi) / normaliser
    np.testing.assert_allclose(actual_means.ravel(), expected_means, rtol=0.02)
    assert actual_slopes[0] == pytest.approx(expected_slope, abs=0.01)


def test_find_valid_boundaries_excludes_positions_inside_panel_blocks():
    is_valid = find_valid_boundaries(np.array([0, 1, 4, 5]), np.array([7, 7, 8, 8]), 7)

    assert np.flatnonzero(is_valid).tolist() == [0, 2, 3, 4, 6, 7]


@pytest.fixture(scope="module")
def studies(executor, tmp_path_factory):
    """Two studies of one trait, with different LD, variant subsets and block sizes.

    In each, the first 600 samples are the LD reference, the next 300 are for tuning, and the others are in
    the GWAS. The second LD reference counts the other allele of every third variant.
    """
    directory, rng = tmp_path_factory.mktemp("studies"), np.random.default_rng(1)
    variants = make_variant_table(300)
    effects = rng.normal(0, 0.25, 300) * (np.arange(300) % 25 == 3)

    def simulate_study(study_index, gwas_sample_count, variant_indices, max_block_size):
        dosages = simulate_linked_dosages(300, gwas_sample_count + 900, seed=study_index)
        genetic_values = effects @ dosages
        y = genetic_values + rng.normal(size=gwas_sample_count + 900)
        beta, se = compute_marginal_effects(dosages[variant_indices, 900:], y[900:])
        gwas_path = write_gwas(
            directory / f"gwas{study_index}.tsv", variants[variant_indices], beta, se, gwas_sample_count
        )

        is_swapped = (variant_indices % 3 == 0) & (study_index == 1)
        panel_variants = variants[variant_indices].with_columns(
            a1=np.where(is_swapped, "G", "A"), a2=np.where(is_swapped, "A", "G")
        )
        panel_dosages = dosages[variant_indices, :600]
        panel_dosages = np.where(is_swapped[:, None], 2 - panel_dosages, panel_dosages)
        panel_ids = [f"p{study_index}_{index}" for index in range(600)]
        bed_path = write_bed(directory / f"panel{study_index}", panel_dosages, panel_variants, panel_ids)
        return SimpleNamespace(
            dosages=dosages,
            genetic_values=genetic_values,
            y=y,
            variant_indices=variant_indices,
            gwas_sample_count=gwas_sample_count,
            beta=beta,
            se=se,
            gwas_path=gwas_path,
            bed_path=bed_path,
            panel_ids=panel_ids,
            ld=prs_spark.ld(
                executor, bed_path, out=directory / f"ld{study_index}", max_block_size=max_block_size
            ),
            sumstats=prs_spark.import_sumstats(executor, gwas_path, out=directory / f"gwas{study_index}"),
        )

    return [simulate_study(0, 6000, np.arange(280), 110), simulate_study(1, 2500, np.arange(15, 300), 70)]


def fit_studies(executor, studies, output_directory, **options):
    """Fit `studies` together, and return the weights of allele A at all 300 variants, and the summary."""
    inputs = {"sumstats": [study.sumstats for study in studies], "ld": [study.ld for study in studies]}
    fit = prs_spark.fit(executor, out=output_directory, overwrite=True, **inputs, **options)
    weight_rows, weights = fit.read("weights"), np.zeros(300)
    signs = np.where(weight_rows["effect_allele"] == "A", 1, -1)
    weights[weight_rows["pos"] // 1000 - 1] = weight_rows["weights"].list.first() * signs
    return weights, fit.summary


def solve_dense_ridge_multi(studies, h2, per_allele):
    """Return the per-allele weights of ridge-multi from one dense linear system over all 300 variants."""
    sample_sizes, marginal_effects, genotype_sds = np.zeros((3, 2, 300))
    ld = np.zeros((2, 300, 300))
    for study_index, study in enumerate(studies):
        variant_indices = study.variant_indices
        effect_scale = np.sqrt(study.gwas_sample_count * study.se**2 + study.beta**2)
        sample_sizes[study_index, variant_indices] = study.gwas_sample_count
        marginal_effects[study_index, variant_indices] = study.beta / effect_scale
        genotype_sds[study_index, variant_indices] = 1 / effect_scale
        block_indices = study.ld.read("variants").sort("variant")["block"].to_numpy()
        is_same_block = np.equal.outer(block_indices, block_indices)
        block_diagonal_ld = np.corrcoef(study.dosages[variant_indices, :600]) * is_same_block
        ld[study_index][np.ix_(variant_indices, variant_indices)] = block_diagonal_ld
    pooled_sd = np.sqrt((sample_sizes * genotype_sds**2).sum(axis=0) / sample_sizes.sum(axis=0))
    sd_ratios = genotype_sds / pooled_sd if per_allele else np.ones((2, 300))
    precision = np.einsum("ki,kij,kj->ij", sample_sizes * sd_ratios, ld, sd_ratios) + 300 / h2 * np.eye(300)
    return np.linalg.solve(precision, (sample_sizes * sd_ratios * marginal_effects).sum(axis=0)) / pooled_sd


@pytest.mark.parametrize(("route", "per_allele"), [("executor", False), ("spark_backend", True)])
def test_ridge_multi_matches_dense_solution(request, route, per_allele, studies, tmp_path):
    options = {"method": "ridge-multi", "h2": 0.1, "plain": True, "per_allele": per_allele}

    actual_weights, _ = fit_studies(request.getfixturevalue(route), studies, tmp_path / "w", **options)

    expected_weights = solve_dense_ridge_multi(studies, 0.1, per_allele)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-3 * abs(expected_weights).max())


def test_pooling_gwas_improves_accuracy_in_ancestry_with_smaller_gwas(
    executor, monkeypatch, studies, tmp_path
):
    monkeypatch.setattr(pooled_gwas, "_MAX_VALUES_PER_BLOCK", 3 * 100**2)
    target_study = studies[1]
    tuning_options = {
        "tune": write_bed(tmp_path / "tune", target_study.dosages[:, 600:900]),
        "pheno": write_pheno(tmp_path / "y.tsv", y=target_study.y[600:900]),
        "trait": "y",
    }

    def fit_and_compute_r2(selected_studies, **options):
        weights, summary = fit_studies(executor, selected_studies, tmp_path / "w", **options)
        assert summary["models"] == 1
        assert summary.get("common_blocks", 3) >= 3
        assert not summary["problems"]
        return np.corrcoef(weights @ target_study.dosages, target_study.genetic_values)[0, 1] ** 2

    single_gwas_r2 = fit_and_compute_r2([target_study], method="prs-cs", phi=0.01)
    pooled_r2 = fit_and_compute_r2(studies, method="prs-csx", phi=0.01)
    tuned_r2 = fit_and_compute_r2(studies, **tuning_options)

    assert pooled_r2 > single_gwas_r2
    assert tuned_r2 > single_gwas_r2 + 0.03


def test_pair_gwas_with_panels_pairs_files_when_panel_samples_differ(executor, studies):
    gwas_paths = [study.gwas_path for study in studies]
    bed_paths = [study.bed_path for study in studies]

    actual_pairs = pair_gwas_with_panels(
        CommandWorkspace(executor, None), gwas_paths, bed_paths, requires_pairs=False
    )

    assert actual_pairs == list(zip(gwas_paths, bed_paths, strict=True))


def test_pair_gwas_with_panels_keeps_one_pair_when_panel_files_share_samples(executor, studies, tmp_path):
    gwas_paths = [study.gwas_path for study in studies]
    chr2_path = write_bed(
        tmp_path / "chr2", np.ones((2, 600)), make_variant_table(2, "2"), studies[0].panel_ids
    )
    bed_paths = [studies[0].bed_path, chr2_path]

    actual_pairs = pair_gwas_with_panels(
        CommandWorkspace(executor, None), [gwas_paths], [bed_paths], requires_pairs=False
    )

    assert actual_pairs == [(gwas_paths, bed_paths)]


def test_pair_gwas_with_panels_raises_when_counts_differ(executor, studies):
    gwas_groups = [[study.sumstats] for study in studies]

    with pytest.raises(InputError, match="2 GWAS and one panel"):
        pair_gwas_with_panels(
            CommandWorkspace(executor, None), gwas_groups, [[studies[0].ld]], requires_pairs=True
        )


def test_fit_rejects_several_gwas_for_single_ancestry_method(executor, studies, tmp_path):
    with pytest.raises(InputError, match="lassosum takes one GWAS"):
        fit_studies(executor, studies, tmp_path / "w", method="lassosum")
