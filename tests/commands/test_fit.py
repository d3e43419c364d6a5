"""End-to-end tests of `ld`, GWAS quality control and `fit`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from dialect_writers import COLUMNS_BY_DIALECT, simulate_gwas, write_dialect
from pgscatalog.core import ScoringFile
from support import (
    compute_marginal_effects,
    impute_mean,
    make_variant_table,
    read_genotype_file,
    read_score_matrix,
    simulate_linked_dosages,
    write_bed,
    write_delimited,
    write_gwas,
    write_pheno,
)

import prs_spark
from prs_spark import InputError
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.engine.fitting.gwas_qc import MatchedGwasRows, check_against_panel, match_gwas
from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.engine.importers.sumstats import read_gwas_rows
from prs_spark.formats.sumstats.effects import EffectConverter
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.methods import ridge


def read_weight_rows(dataset):
    """Return the table `weights` of `dataset` in row order, with the first model in the column `weight`."""
    return dataset.read("weights").sort("row").with_columns(weight=pl.col("weights").list.first())


def get_variant_indices(weight_rows):
    """Return the index of each row's variant in a table from `make_variant_table`."""
    return weight_rows["pos"].to_numpy() // 1000 - 1


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort of the first 1,000 of 9,000 samples, its LD reference, and a GWAS of the other samples."""
    directory, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    dosages, variants = simulate_linked_dosages(700, 9000), make_variant_table(700)
    genetic_values = rng.normal(size=14) @ dosages[::50]
    y = 3 * (genetic_values / genetic_values.std() * 0.4 + rng.normal(size=9000))
    beta, se = compute_marginal_effects(dosages[:, 1000:], y[1000:])
    bed_path = write_bed(directory / "cohort", dosages[:, :1000], variants)
    gwas_path = write_gwas(directory / "gwas.tsv", variants, beta, se, 8000)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort", build="GRCh37")
    return SimpleNamespace(
        dosages=dosages,
        variants=variants,
        genetic_values=genetic_values,
        y=y,
        beta=beta,
        se=se,
        cohort=cohort,
        ld=prs_spark.ld(executor, cohort, out=directory / "ld", max_block_size=300),
        gwas=prs_spark.import_sumstats(executor, gwas_path, out=directory / "gwas"),
    )


@pytest.mark.parametrize("route", ["executor", "spark_backend"])
def test_ridge_matches_numpy_with_user_specified_blocks(request, route, small_shards, tmp_path):
    spark, rng = request.getfixturevalue(route), np.random.default_rng(1)
    dosages, variants = simulate_linked_dosages(400, 130), make_variant_table(400)
    dosages[rng.random(dosages.shape) < 0.02] = np.nan
    dosages[[3, 4, 5]] = [[0], [1], [np.nan]]
    variant_order = rng.permutation(400)
    bed_path = write_bed(tmp_path / "panel", dosages[variant_order], variants[variant_order])
    keep_path = write_delimited(tmp_path / "keep", *(f"s{index}" for index in range(10, 130)))
    extract_path = write_delimited(tmp_path / "extract", *variants["id"][:390])
    blocks_path = write_delimited(tmp_path / "blocks.bed", "chr1 0 51000", "chr1 81000 999000")
    beta, se, n = rng.normal(0, 0.03, 400), rng.uniform(0.02, 0.03, 400), rng.uniform(4000, 5000, 400)
    gwas_path = write_gwas(tmp_path / "gwas.tsv", variants, beta, se, n)

    ld = prs_spark.ld(
        spark, bed_path, blocks=blocks_path, keep=keep_path, extract=extract_path, out=tmp_path / "ld"
    )
    fit = prs_spark.fit(
        spark,
        method="ridge",
        sumstats=gwas_path,
        ld=ld,
        h2=[0.01, 0.05],
        plain=True,
        posterior_sd=True,
        out=tmp_path / "w",
    )

    scale, expected_weights = np.sqrt(n * se**2 + beta**2), []
    for variant_indices in (np.delete(np.arange(50), [3, 4, 5]), np.arange(50, 80), np.arange(80, 390)):
        block_ld = np.corrcoef(impute_mean(dosages[variant_indices, 10:]))
        penalty = np.diag(387 / (n[variant_indices] * 0.01))
        standardised_weights = np.linalg.solve(block_ld + penalty, (beta / scale)[variant_indices])
        expected_weights += list(standardised_weights * scale[variant_indices])
    actual_rows = read_weight_rows(fit)
    assert (ld.summary["blocks"], fit.summary["models"]) == (3, 2)
    np.testing.assert_allclose(
        actual_rows["weight"], expected_weights, atol=1e-4 * np.abs(expected_weights).max()
    )
    assert (actual_rows["posterior_sd"].list.min() > 0).all()


def test_inferred_blocks_retain_most_ld(study):
    r2 = np.corrcoef(study.dosages) ** 2

    def sum_cross_block_r2(block_indices):
        return r2[(block_indices[:, None] != block_indices) & (r2 > 0.02)].sum()

    actual_blocks = study.ld.read("variants").sort("variant")["block"].to_numpy()

    equal_size_blocks = np.arange(700) // 234
    assert np.bincount(actual_blocks).max() <= 300
    assert sum_cross_block_r2(actual_blocks) < min(sum_cross_block_r2(equal_size_blocks) / 2, 0.02 * r2.sum())


@pytest.fixture(scope="module")
def lassosum_tuning(executor, study, tmp_path_factory):
    """A lassosum fit that is tuned with the covariate age and written to a scoring file."""
    directory = tmp_path_factory.mktemp("tuning")
    age = np.random.default_rng(0).normal(size=1000)
    options = {
        "method": "lassosum",
        "sumstats": study.gwas,
        "ld": study.ld,
        "tune": study.cohort,
        "trait": "y",
        "covar": write_pheno(directory / "c.tsv", age=age),
    }
    pheno_path = write_pheno(directory / "y.tsv", y=study.y[:1000] + age)
    output_path = directory / "height.txt"
    fit = prs_spark.fit(executor, pheno=pheno_path, out=output_path, **options)
    return SimpleNamespace(age=age, options=options, fit=fit, output_path=output_path)


def test_tuning_selects_best_candidate_and_records_all(study, lassosum_tuning):
    fit, age = lassosum_tuning.fit, lassosum_tuning.age

    candidates, weight_rows = fit.read("models"), read_weight_rows(fit)

    score = weight_rows["weight"].to_numpy() @ study.dosages[get_variant_indices(weight_rows), :1000]
    residuals = [values - np.polyval(np.polyfit(age, values, 1), age) for values in (score, study.y[:1000])]
    selected_partial_r = candidates.drop_nulls("source")["tuning"].item()
    assert len(candidates) == 120
    assert not fit.summary["problems"]
    assert selected_partial_r == candidates["tuning"].max()
    assert selected_partial_r == pytest.approx(np.corrcoef(residuals)[0, 1], abs=1e-5)
    assert np.corrcoef(score, study.genetic_values[:1000])[0, 1] > 0.9


def test_fit_writes_scoring_file_readable_by_pgscatalog(lassosum_tuning):
    scoring_file = ScoringFile(lassosum_tuning.output_path)

    actual_weights = [float(variant.effect_weight) for variant in scoring_file.variants]
    assert str(scoring_file.genome_build) == "GRCh37"
    assert actual_weights == pytest.approx(read_weight_rows(lassosum_tuning.fit)["weight"].to_list())


def test_tuning_raises_when_scores_correlate_negatively_with_trait(
    executor, study, lassosum_tuning, tmp_path
):
    pheno_path = write_pheno(tmp_path / "y.tsv", y=-study.y[:1000])

    with pytest.raises(InputError, match="negatively correlated with y"):
        prs_spark.fit(executor, pheno=pheno_path, out=tmp_path / "w", **lassosum_tuning.options)


def test_fit_reports_ld_reference_of_another_ancestry(executor, study, tmp_path):
    beta_parameters = 4 * np.array([study.dosages, 2 - study.dosages]).mean(axis=2)
    drifted_frequencies = np.random.default_rng(0).beta(*beta_parameters)
    se = 3 / np.sqrt(8000 * 2 * drifted_frequencies * (1 - drifted_frequencies))
    gwas_path = write_gwas(tmp_path / "gwas.tsv", study.variants, study.beta / study.se * se, se, 8000)

    fit = prs_spark.fit(executor, method="ridge", sumstats=gwas_path, ld=study.ld, out=tmp_path / "w")

    assert "another ancestry" in fit.summary["problems"][0]
    assert not fit.summary["converged"]


@pytest.mark.parametrize(
    ("output_name", "options", "expected_message"),
    [
        ("w.tsv", {}, r"grid of models .*w\.tsv takes one"),
        ("w", {"uncertainty": True}, "--uncertainty takes one"),
    ],
)
def test_fit_rejects_grid_before_reading_inputs_when_one_model_is_required(
    executor, tmp_path, output_name, options, expected_message
):
    missing_inputs = {"sumstats": tmp_path / "missing", "ld": tmp_path / "missing"}

    with pytest.raises(InputError, match=expected_message):
        prs_spark.fit(
            executor, method="ridge", h2=[0.1, 0.2], out=tmp_path / output_name, **missing_inputs, **options
        )


@pytest.fixture
def bmi_gwas(study):
    """The GWAS of `study`, with its unnamed trait named BMI."""
    traits = [trait | {"name": "BMI"} for trait in study.gwas.raw_metadata["traits"]]
    return SumstatsDataset(
        study.gwas.io, study.gwas.location, replace(study.gwas.manifest, details={"traits": traits})
    )


@pytest.mark.parametrize("pheno_columns", [None, ["height", "bmi"]])
def test_select_trait_rejects_name_of_another_trait(bmi_gwas, pheno_columns):
    with pytest.raises(InputError, match="GWAS of BMI, not of height"):
        bmi_gwas.select_trait("height", pheno_columns)


@pytest.mark.parametrize(
    ("trait_name", "pheno_columns"), [(None, None), ("bmi", None), ("f21001", ["f21001"])]
)
def test_select_trait_accepts_compatible_name(bmi_gwas, trait_name, pheno_columns):
    assert bmi_gwas.select_trait(trait_name, pheno_columns).trait_metadata.rows == 700


def test_select_trait_accepts_any_name_when_gwas_trait_is_unnamed(study):
    assert study.gwas.select_trait("height").trait_metadata.rows == 700


@pytest.fixture(scope="module")
def faulty_gwas(study):
    """A GWAS frame with one row for each rejection reason, and the expected reasons by line number."""
    frame = study.variants.select(
        chromosome="chrom", base_pair_location="pos", effect_allele="a1", other_allele="a2"
    ).with_columns(
        beta=study.beta,
        standard_error=study.se,
        n=8000.0,
        info=1.0,
        effect_allele_frequency=study.dosages.mean(axis=1) / 2,
    )
    has_ld_proxies = (np.corrcoef(study.dosages) > 0.95).sum(axis=1) > 3
    lead_index = int(np.argmax(abs(study.beta / study.se) * has_ld_proxies))
    shifted_frequency = (frame[12, "effect_allele_frequency"] + 0.5) % 1
    faults = [
        (10, "n", 900, "low N"),
        (11, "info", 0.2, "low INFO"),
        (12, "effect_allele_frequency", shifted_frequency, "frequency far from panel"),
        (13, "standard_error", 3 * study.se[13], "SD differs from panel"),
        (14, "base_pair_location", 5, "not found"),
        (15, "other_allele", "C", "alleles differ"),
        (16, "beta", None, "no effect"),
        (lead_index, "beta", -study.beta[lead_index], "contradicts LD neighbours"),
    ]
    reason_by_line = {701: "duplicate", 22: "conflicting duplicate", 702: "conflicting duplicate"}
    for row_index, column, value, reason in faults:
        frame[row_index, column] = value
        reason_by_line[row_index + 1] = reason
    frame = pl.concat([frame, frame[20], frame[21].with_columns(beta=9.0)])
    return SimpleNamespace(frame=frame, reason_by_line=reason_by_line)


def test_import_sumstats_records_rejected_rows_and_summarises_the_others(spark, study, faulty_gwas, tmp_path):
    spark_frame = spark.createDataFrame(faulty_gwas.frame.to_arrow())

    sumstats = prs_spark.import_sumstats(spark, spark_frame, ld=study.ld, out=tmp_path / "sumstats")

    actual_reasons = {row["line"]: row["reason"] for row in sumstats.rejected.collect()}
    assert actual_reasons == faulty_gwas.reason_by_line
    assert sumstats.summary["kept"] == sumstats.variants.count() == 702 - len(faulty_gwas.reason_by_line)
    assert sumstats.summary["trait_sd"] == pytest.approx(study.y.std(), rel=0.03)
    assert sumstats.summary["ldsc"]["h2"] == pytest.approx(0.16 / 1.16, abs=0.1)


def test_import_sumstats_rejects_swapped_allele_columns(spark, study, faulty_gwas, tmp_path):
    swapped_frame = faulty_gwas.frame.with_columns(effect_allele="other_allele", other_allele="effect_allele")

    with pytest.raises(InputError, match="mirror"):
        prs_spark.import_sumstats(spark, swapped_frame, ld=study.ld, out=tmp_path / "sumstats")


@pytest.fixture
def grch38_gwas_path(study, tmp_path):
    """The GWAS of `study` without variant IDs, on a build in which its region is reverse-complemented."""
    variants = study.variants.with_columns(
        pos=800_001 - pl.col("pos"), id=None, a1=pl.lit("T"), a2=pl.lit("C")
    )
    return write_gwas(tmp_path / "gwas.tsv", variants, study.beta, study.se, 8000)


def test_import_sumstats_rejects_build_that_differs_from_cohort(executor, study, grch38_gwas_path, tmp_path):
    with pytest.raises(InputError, match=r"another genome build \(GRCh38\).*--chain"):
        prs_spark.import_sumstats(
            executor, grch38_gwas_path, build="GRCh38", cohort=study.cohort, out=tmp_path / "sumstats"
        )


def test_import_sumstats_lifts_positions_and_alleles_with_chain(executor, study, grch38_gwas_path, tmp_path):
    chain_path = tmp_path / "hg38ToHg19.chain"
    chain_path.write_text("chain 9 chr1 800000 + 0 800000 chr1 800000 - 0 800000 1\n800000\n\n")

    lifted = prs_spark.import_sumstats(
        executor, grch38_gwas_path, chain=chain_path, out=tmp_path / "lifted.tsv"
    )
    reimported = prs_spark.import_sumstats(executor, tmp_path / "lifted.tsv", out=tmp_path / "reimported")

    expected_columns = [
        "chromosome",
        "base_pair_location",
        "effect_allele",
        "other_allele",
        "beta",
        "standard_error",
        "effect_allele_frequency",
        "neg_log_10_p_value",
    ]
    assert (tmp_path / "lifted.tsv").read_text().split()[:8] == expected_columns
    assert lifted.build == reimported.build == "GRCh37"
    actual_rows = reimported.read("variants").sort("pos")
    expected_sites = study.variants.select("pos", "a1", "a2").rows()
    assert actual_rows.select("pos", "effect_allele", "other_allele").rows() == expected_sites
    np.testing.assert_allclose(actual_rows["beta"], study.beta, rtol=1e-8)


def test_ridge_gives_same_weights_for_every_sumstats_dialect(study, tmp_path):
    """Call the steps of `fit` directly, to avoid writing a dataset for each dialect."""
    variants, rng = study.ld.read_variants(), np.random.default_rng(0)
    simulated_gwas = simulate_gwas(rng, variants.frequency)

    weights_by_dialect = {}
    for dialect_name in COLUMNS_BY_DIALECT:
        path, options = write_dialect(tmp_path, dialect_name, simulated_gwas, rng)
        file = SumstatsFile.open(str(path), {})
        converter = EffectConverter.from_file(file, options.get("n"), None, None)
        _, gwas_rows, _ = read_gwas_rows([file], converter, None, None)
        match_result = match_gwas(gwas_rows, study.ld, variants)
        matched_rows = MatchedGwasRows.from_match(gwas_rows, match_result, variants)
        gwas = check_against_panel(matched_rows, match_result, LoadedLdPanel(study.ld), skip_qc=True).gwas
        effects = ridge.fit(gwas, ridge.Options((0.02,))).effects[:, 0]
        weights_by_dialect[dialect_name] = effects * gwas.marginals.per_allele_scale

    expected_weights = weights_by_dialect["GWAS-SSF"]
    for dialect_name, actual_weights in weights_by_dialect.items():
        # These dialects have only z scores, which have no unit and take each variant's SD from the panel.
        if dialect_name in ("LDSC", "METAL sample size"):
            assert np.corrcoef(actual_weights, expected_weights)[0, 1] > 0.999
        else:
            np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-6, err_msg=dialect_name)


@pytest.fixture(scope="module")
def height_study(executor, public, tmp_path_factory):
    """The public height GWAS of chromosome 22, its LD reference, and the weights that bigsnpr gives."""
    input_directory, directory = public / "height_chr22", tmp_path_factory.mktemp("height")
    cohort = prs_spark.import_genotypes(executor, input_directory / "eur.bed", out=directory / "eur")
    return SimpleNamespace(
        directory=input_directory,
        cohort=cohort,
        gwas=prs_spark.import_sumstats(
            executor, input_directory / "height.fastGWA.gz", out=directory / "gwas"
        ),
        ld=prs_spark.ld(executor, cohort, blocks=input_directory / "blocks.bed", out=directory / "ld"),
        bigsnpr_rows=read_bigsnpr_rows(input_directory),
    )


def read_bigsnpr_rows(directory):
    """Read the table of weights and clumping results that bigsnpr gives for the data in `directory`."""
    return pl.read_csv(directory / "expected_weights.tsv", separator="\t", infer_schema_length=None)


def fit_height(executor, height_study, **options):
    """Fit the height GWAS, and return the weights in the order of bigsnpr's rows, and the summary."""
    fit = prs_spark.fit(executor, sumstats=height_study.gwas, ld=height_study.ld, **options)
    joined = height_study.bigsnpr_rows.join(
        read_weight_rows(fit),
        left_on=["rsid", "effect_allele"],
        right_on=["id", "effect_allele"],
        how="left",
        maintain_order="left",
    )
    return joined["weight"].fill_null(0).to_numpy(), fit.summary


@pytest.mark.parametrize(
    ("method", "options"), [("ridge", {"h2": 0.01}), ("lassosum", {"lambda_": 0.001553293882, "delta": 0.5})]
)
def test_public_height_unregularised_fit_matches_bigsnpr(executor, height_study, tmp_path, method, options):
    actual_weights, _ = fit_height(
        executor, height_study, method=method, plain=True, out=tmp_path / "w", **options
    )

    expected_weights = height_study.bigsnpr_rows[method].to_numpy()
    assert abs(actual_weights - expected_weights).max() < 1e-3 * abs(expected_weights).max()


@pytest.mark.parametrize("method", ["ridge", "lassosum"])
def test_public_height_default_fit_correlates_with_bigsnpr(executor, height_study, tmp_path, method):
    actual_weights, summary = fit_height(executor, height_study, method=method, out=tmp_path / "w")

    expected_weights = height_study.bigsnpr_rows[method].to_numpy()
    assert summary["variants"] > 0.98 * len(expected_weights)
    assert np.corrcoef(actual_weights, expected_weights)[0, 1] > 0.7
    assert abs(actual_weights).max() < 3 * abs(expected_weights).max()


def test_public_height_auto_scores_correlate_with_bigsnpr_lassosum(executor, height_study, tmp_path):
    bim_ids = pl.read_csv(height_study.directory / "eur.bim", separator="\t", has_header=False)[:, 1]
    variant_mask = bim_ids.is_in(height_study.bigsnpr_rows["rsid"].implode())
    dosages = read_genotype_file(height_study.directory / "eur.bed")[1][variant_mask]

    actual_weights, summary = fit_height(executor, height_study, method="auto", out=tmp_path / "w")

    expected_score = height_study.bigsnpr_rows["lassosum"].to_numpy() @ dosages
    assert summary["converged"]
    assert not summary["problems"]
    assert np.corrcoef(actual_weights @ dosages, expected_score)[0, 1] > 0.9


def test_public_height_scores_match_bigsnpr(executor, height_study, tmp_path):
    weights_path = height_study.directory / "expected_weights.tsv"

    scores = prs_spark.score(executor, height_study.cohort, weights=weights_path, out=tmp_path / "s")

    expected_table = pl.read_csv(height_study.directory / "expected_scores.tsv", separator="\t")
    expected_scores = expected_table.select("ridge", "lassosum").to_numpy().T
    assert (
        abs(read_score_matrix(scores)[:2] - expected_scores).max() < 1e-5 * expected_scores.std(axis=1).min()
    )


def test_public_clumping_matches_bigsnpr_across_block_boundaries(executor, public, tmp_path):
    directory = public / "height_chr22"
    input_paths = {
        "sumstats": directory / "height.fastGWA.gz",
        "ld": directory / "eur.bed",
        "blocks": directory / "blocks.bed",
    }

    fit = prs_spark.fit(executor, method="ct", p_threshold=1, plain=True, out=tmp_path / "w", **input_paths)

    expected_ids = read_bigsnpr_rows(directory).filter(clump_index=1)["rsid"]
    assert set(fit.read("weights")["id"]) == set(expected_ids)


SEEDED_OPTIONS = {"method": "ldpred2-grid", "p": 0.02, "seed": 7, "uncertainty": True}


@pytest.fixture(scope="module")
def seeded_fit(spark, study, tmp_path_factory):
    """An LDpred2 fit named m, with posterior draws, on the Arrow backend."""
    output_directory = tmp_path_factory.mktemp("seeded") / "w"
    return prs_spark.fit(
        spark, sumstats=study.gwas, ld=study.ld, name="m", out=output_directory, **SEEDED_OPTIONS
    )


def test_seed_gives_same_weights_on_both_backends(seeded_fit, spark_backend, study, tmp_path):
    fit = prs_spark.fit(
        spark_backend, sumstats=study.gwas, ld=study.ld.path, out=tmp_path / "w", **SEEDED_OPTIONS
    )

    assert read_weight_rows(fit).equals(read_weight_rows(seeded_fit))


def test_score_uncertainty_is_sd_over_posterior_draws(spark, study, seeded_fit, tmp_path):
    prs_spark.score(spark, study.cohort, weights=seeded_fit, uncertainty=True, out=tmp_path / "s.tsv")

    actual_sd = pl.read_csv(tmp_path / "s.tsv", separator="\t")["m_sd"]
    weight_rows = read_weight_rows(seeded_fit)
    dosages = study.dosages[get_variant_indices(weight_rows), :1000]
    score_draws = np.array(weight_rows["draws"].to_list()).T @ (dosages - dosages.mean(axis=1, keepdims=True))
    np.testing.assert_allclose(actual_sd, score_draws.std(axis=0, ddof=1), rtol=1e-4)


def test_ridge_draws_match_posterior_sd(executor, study, tmp_path):
    options = {"method": "ridge", "posterior_sd": True, "uncertainty": True}

    fit = prs_spark.fit(executor, sumstats=study.gwas, ld=study.ld, out=tmp_path / "w", **options)

    weight_rows = read_weight_rows(fit)
    sd_ratios = weight_rows["draws"].list.std() / weight_rows["posterior_sd"].list.first()
    assert sd_ratios.mean() == pytest.approx(1, abs=0.03)


def test_sct_predicts_genetic_values_when_trait_is_binary(executor, study, tmp_path):
    pheno_path = write_pheno(tmp_path / "y.tsv", disease=1.0 + (study.y[:1000] > np.median(study.y)))
    tuning_options = {"tune": study.cohort, "pheno": pheno_path, "trait": "disease"}

    fit = prs_spark.fit(
        executor, method="sct", sumstats=study.gwas, ld=study.ld, out=tmp_path / "w", **tuning_options
    )

    weight_rows = read_weight_rows(fit)
    score = weight_rows["weight"].to_numpy() @ study.dosages[get_variant_indices(weight_rows)]
    assert np.corrcoef(score, study.genetic_values)[0, 1] > 0.88
