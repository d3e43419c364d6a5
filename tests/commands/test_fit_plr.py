"""Tests of `fit --method plr` against scikit-learn, and of variant screening against an unscreened fit."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import ElasticNet, LogisticRegression
from support import (
    impute_mean,
    make_genotype_chunk,
    pack_dosages,
    simulate_linked_dosages,
    standardise_dosages,
    write_bed,
    write_delimited,
    write_pheno,
)

import prs_spark
from prs_spark import InputError
from prs_spark.methods import plr
from prs_spark.methods.core import driver_solver
from prs_spark.stats.elastic_net import FOLD_COUNT, DenseDesignMatrix, RegressionProblem, RegularisationPath
from prs_spark.stats.regression import NullModel


class InMemoryGenotypes:
    """Training genotypes from dosages of shape (variants, samples), which count the solver's passes."""

    def __init__(self, dosages):
        self.packed = pack_dosages(dosages)
        self.standardised = standardise_dosages(impute_mean(dosages))
        self.bits_per_call = self.packed.bits_per_call
        self.mean = np.nanmean(dosages, axis=1)
        self.sd = impute_mean(dosages).std(axis=1)
        self.pass_count = 0
        self.chunks = [
            (
                slice(start, min(start + 100, len(dosages))),
                make_genotype_chunk(dosages[start : start + 100], 1000),
            )
            for start in range(0, len(dosages), 100)
        ]

    def compute_gradients(self, residuals):
        self.pass_count += 1
        return np.array(
            [abs(self.standardised @ residual_matrix).max(axis=1) for residual_matrix in residuals]
        )

    def fetch_variants(self, variant_indices):
        yield slice(None), self.packed.data[variant_indices]

    def reduce_sum(self, function, array_size):
        """Call `function` on three chunks at a time, as a task would, and sum the arrays that it returns."""
        self.pass_count += 1
        task_results = [
            function(iter(self.chunks[start : start + 3])) for start in range(0, len(self.chunks), 3)
        ]
        arrays, extra_results = zip(*task_results, strict=True)
        return np.sum(arrays, axis=0), extra_results


def fit_plr(dosages, y, covariates, on_driver=True, **options):
    """Fit penalised regression in memory, and return the result and the `InMemoryGenotypes`."""
    is_binary, genotypes = set(y) == {0, 1}, InMemoryGenotypes(dosages)
    fold_count = 1 if "lambda_" in options else FOLD_COUNT
    problem = RegressionProblem(y, NullModel.from_trait(y, covariates, is_binary), is_binary, fold_count, 0)
    null_residuals = problem.compute_residuals_and_weights(problem.null_predictor)[0]
    (gradients,) = genotypes.compute_gradients([null_residuals])
    result = plr.fit(plr.TrainingData(problem, genotypes, gradients, on_driver), plr.Options(**options))
    return result, genotypes


def simulate_training_data(variant_count, sample_count, causal_step, h2=0.5):
    """Return dosages, a trait, covariates and genetic values. Every `causal_step`-th variant is causal."""
    rng = np.random.default_rng(variant_count)
    dosages = simulate_linked_dosages(variant_count, sample_count)
    causal_dosages = dosages[::causal_step]
    genetic_values = rng.normal(size=len(causal_dosages)) @ standardise_dosages(causal_dosages)
    covariates = rng.normal(size=(sample_count, 2)) + np.outer(dosages[7], [1, 0])
    scaled_genetic_values = genetic_values / genetic_values.std() * np.sqrt(h2 / (1 - h2))
    y = scaled_genetic_values + covariates[:, 0] + rng.normal(size=sample_count)
    dosages[rng.random(dosages.shape) < 0.01] = np.nan
    return dosages, y, covariates, genetic_values


def fit_sklearn_elastic_net(x, y, covariates, penalty, alpha):
    """Return scikit-learn's effects of `x` (variants, samples) on `y`, both adjusted for `covariates`."""
    design = np.column_stack([np.ones(len(y)), covariates])
    x_residuals, y_residuals = (values - design @ np.linalg.lstsq(design, values)[0] for values in (x.T, y))
    return (
        ElasticNet(penalty, l1_ratio=alpha, tol=1e-12, max_iter=100_000).fit(x_residuals, y_residuals).coef_
    )


def compute_default_score(result, genotypes):
    """Return the scores of the training samples under the default model of `result`."""
    return result.effects[:, result.default_index] @ genotypes.standardised


@pytest.mark.parametrize("on_driver", [True, False])
@pytest.mark.parametrize("has_fractional_dosages", [False, True])
def test_linear_plr_matches_scikit_learn_at_fixed_penalty(monkeypatch, has_fractional_dosages, on_driver):
    monkeypatch.setattr(driver_solver, "_INITIAL_CACHED_VARIANTS", 10)
    dosages, y, covariates, _ = simulate_training_data(600, 501, 40)
    dosages = np.rint(dosages * (100 if has_fractional_dosages else 127)) / 127

    result, genotypes = fit_plr(
        dosages, y, covariates, on_driver, lambda_=(0.3, 0.1), alpha=(0.5,), max_variants=300
    )

    for penalty, actual_effects in zip((0.3, 0.1), result.effects.T, strict=True):
        expected_effects = fit_sklearn_elastic_net(genotypes.standardised, y, covariates, penalty, 0.5)
        assert np.count_nonzero(expected_effects) > 10
        np.testing.assert_allclose(actual_effects, expected_effects, atol=1e-4)


@pytest.mark.parametrize("on_driver", [True, False])
def test_logistic_plr_matches_scikit_learn_at_fixed_penalty(on_driver):
    dosages, liability, _, _ = simulate_training_data(80, 600, 20)
    y = 1.0 * (liability > np.quantile(liability, 0.85))

    result, genotypes = fit_plr(dosages, y, np.empty((600, 0)), on_driver, lambda_=(0.03,), alpha=(0.5,))

    estimator = LogisticRegression(alpha=600 * 0.03, l1_ratio=0.5, solver="saga", tol=1e-9, max_iter=10_000)
    expected_effects = estimator.fit(genotypes.standardised.T, y).coef_[0]
    assert np.count_nonzero(expected_effects) > 5
    np.testing.assert_allclose(result.effects[:, 0], expected_effects, atol=1e-3)


@pytest.mark.parametrize("is_binary", [False, True])
def test_screening_matches_unscreened_fit_in_few_passes(monkeypatch, is_binary):
    dosages, y, covariates, genetic_values = simulate_training_data(3000, 1500, 200)
    y = 1.0 * (y > np.median(y)) if is_binary else y
    unscreened_result, unscreened_genotypes = fit_plr(dosages, y, covariates)
    monkeypatch.setattr(driver_solver, "_INITIAL_CACHED_VARIANTS", 100)

    result, genotypes = fit_plr(dosages, y, covariates)

    actual_score = compute_default_score(result, genotypes)
    expected_score = compute_default_score(unscreened_result, genotypes)
    assert unscreened_genotypes.pass_count == 1 < genotypes.pass_count <= 8
    assert np.corrcoef(actual_score, expected_score)[0, 1] > 0.995
    assert np.corrcoef(actual_score, genetic_values)[0, 1] > 0.85
    assert result.options[result.default_index]["alpha"] == 1


@pytest.mark.parametrize("is_binary", [False, True])
def test_distributed_solver_with_ten_tasks_matches_driver_solver(is_binary):
    dosages, y, covariates, genetic_values = simulate_training_data(3000, 1500, 200)
    y = 1.0 * (y > np.median(y)) if is_binary else y
    driver_result, _ = fit_plr(dosages, y, covariates, on_driver=True)

    result, genotypes = fit_plr(dosages, y, covariates, on_driver=False)

    actual_score = compute_default_score(result, genotypes)
    expected_score = compute_default_score(driver_result, genotypes)
    assert np.corrcoef(actual_score, expected_score)[0, 1] > 0.995
    assert np.corrcoef(actual_score, genetic_values)[0, 1] > 0.85
    assert result.converged[result.default_index]
    assert genotypes.pass_count < 60


def test_gram_blocks_stay_exact_when_active_set_changes():
    dosages, y, covariates, _ = simulate_training_data(300, 200, 10)
    x = standardise_dosages(impute_mean(dosages))
    problem = RegressionProblem(y, NullModel.from_trait(y, covariates, False), False, 1, 0)
    design = DenseDesignMatrix(x.astype(np.float32), max_block_size=20)
    path, rng = RegularisationPath(problem, 1, np.ones(300)), np.random.default_rng(0)
    covariate_basis = np.linalg.qr(np.column_stack([np.ones(200), covariates]))[0]
    adjusted_x = x - x @ covariate_basis @ covariate_basis.T

    for _ in range(6):
        path.gradients = rng.random(300)
        path._update_active_set(design, np.flatnonzero(rng.random(300) < 0.2), min_gradient=0.3)

        blocked_indices = np.concatenate([block.predictor_indices for block in path._blocks])
        assert blocked_indices.tolist() == path.active_indices.tolist()
        for block in path._blocks:
            block_x = adjusted_x[block.predictor_indices]
            expected_gram = block_x @ block_x.T + 0.02 * np.eye(len(block_x))
            assert len(block_x) <= 20
            np.testing.assert_allclose(block.gram, expected_gram, atol=2e-3)


def test_plr_reports_problem_when_path_reaches_max_variants():
    dosages, y, covariates, _ = simulate_training_data(1000, 1500, 5)

    result, _ = fit_plr(dosages, y, covariates, max_variants=20)

    assert "--max-variants 20" in result.problems[0]
    assert not result.converged[result.default_index]


def test_plr_raises_when_fixed_penalty_exceeds_max_variants():
    dosages, y, covariates, _ = simulate_training_data(1000, 1500, 5)

    with pytest.raises(InputError, match="selects more than 20 variants"):
        fit_plr(dosages, y, covariates, max_variants=20, lambda_=(0.01,))


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort of 800 samples in three shards. Variant 3 is constant in the 700 training samples."""
    directory = tmp_path_factory.mktemp("plr")
    dosages, y, covariates, genetic_values = simulate_training_data(400, 800, 50)
    dosages[3, :700] = 1
    bed_path = write_bed(directory / "cohort", dosages)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("prs_spark.datasets.shard_scan.MAX_SHARD_SAMPLES", 300)
        cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort")
    fit_options = {
        "method": "plr",
        "train": cohort,
        "pheno": write_pheno(directory / "pheno.tsv", y=y),
        "trait": "y",
        "covar": write_pheno(directory / "covar.tsv", a=covariates[:, 0], b=covariates[:, 1]),
        "keep": write_delimited(directory / "keep", *(f"s{index}" for index in range(700))),
    }
    return SimpleNamespace(
        dosages=dosages,
        y=y,
        covariates=covariates,
        genetic_values=genetic_values,
        cohort=cohort,
        fit_options=fit_options,
    )


def fit_weights(executor, study, output_path, **options):
    """Run `fit` on `study`, and return the weight of each of its variants from the scoring file."""
    prs_spark.fit(executor, out=output_path, **study.fit_options, **options)
    weight_rows = pl.read_csv(output_path, separator="\t", comment_prefix="#")
    return np.bincount(weight_rows["chr_position"] // 1000 - 1, weight_rows["effect_weight"], 400)


def test_fit_plr_rejects_tuning_on_training_samples(executor, study, tmp_path):
    with pytest.raises(InputError, match=r"700 of the 800 tuning samples, .* are training samples"):
        prs_spark.fit(executor, out=tmp_path / "w", tune=study.cohort, **study.fit_options)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_fit_plr_writes_per_allele_weights_matching_scikit_learn(
    executor, study, monkeypatch, force_distributed_plan, tmp_path, is_distributed
):
    monkeypatch.setattr(driver_solver, "_INITIAL_CACHED_VARIANTS", 150)
    options = {"lambda_": 0.1, "alpha": 0.7}
    if is_distributed:
        monkeypatch.setattr("prs_spark.runtime.reduction._MAX_COLLECT_BYTES", 0)
        force_distributed_plan()
        options["memory"] = 0

    actual_weights = fit_weights(executor, study, tmp_path / "w.tsv", **options)

    training_dosages = impute_mean(np.delete(study.dosages[:, :700], 3, axis=0))
    effects = fit_sklearn_elastic_net(
        standardise_dosages(training_dosages), study.y[:700], study.covariates[:700], 0.1, 0.7
    )
    expected_weights = np.insert(effects / training_dosages.std(axis=1), 3, 0)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=3e-4)


def test_fit_plr_predicts_held_out_samples_with_default_options(executor, study, tmp_path):
    weights = fit_weights(executor, study, tmp_path / "w.tsv")

    held_out_score = weights @ impute_mean(study.dosages)[:, 700:]
    assert np.corrcoef(held_out_score, study.genetic_values[700:])[0, 1] > 0.8
