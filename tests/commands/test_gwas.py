"""Tests of `gwas` against plink2, and of its result as the input of `fit`."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    needs_plink2,
    run_command,
    simulate_linked_dosages,
    write_bed,
    write_delimited,
    write_pheno,
)

import prs_spark
from prs_spark import InputError


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Files of a cohort with rare and monomorphic variants, two traits, covariates and missing values."""
    directory, rng = tmp_path_factory.mktemp("association"), np.random.default_rng(2)
    dosages, age = simulate_linked_dosages(300, 1200), rng.normal(55, 8, 1200)
    dosages[10:20] = rng.binomial(2, 0.004, (10, 1200))
    dosages[20] = 0
    height, liability = 0.05 * age + 0.8 * dosages[40] - 0.5 * dosages[200] + rng.normal(size=(2, 1200))
    disease = 1.0 + (liability > np.quantile(liability, 0.75))
    dosages[rng.random(dosages.shape) < 0.01] = np.nan
    dosages[30, ::3] = height[::11] = disease[::17] = age[5] = np.nan
    return SimpleNamespace(
        directory=directory,
        bed_path=write_bed(directory / "cohort", dosages),
        pheno_path=write_pheno(directory / "pheno.tsv", height=height, disease=disease),
        covar_path=write_pheno(directory / "covar.tsv", age=age, pc=rng.normal(size=1200)),
    )


@pytest.fixture(scope="module")
def cohort(executor, study):
    """The imported genotypes of `study`."""
    return prs_spark.import_genotypes(executor, study.bed_path, out=study.directory / "imported")


@needs_plink2
@pytest.mark.parametrize("route", ["executor", "spark_backend"])
def test_gwas_matches_plink2(request, route, monkeypatch, study, tmp_path):
    spark = request.getfixturevalue(route)
    monkeypatch.setattr("prs_spark.datasets.shard_scan.MAX_SHARD_SAMPLES", 500)
    run_command(
        *("plink2", "--bfile", study.directory / "cohort"),
        *("--pheno", study.pheno_path, "--covar", study.covar_path),
        *("--glm", "hide-covar", "omit-ref", "cols=+beta", "--covar-variance-standardize"),
        *("--out", tmp_path / "plink2"),
    )

    sumstats = prs_spark.gwas(
        spark,
        study.bed_path,
        pheno=study.pheno_path,
        covar=study.covar_path,
        trait=["height", "disease"],
        out=tmp_path / "gwas",
    )

    actual_rows = sumstats.read("variants")
    for trait, suffix, tolerance in (("height", "linear", 1e-4), ("disease", "logistic.hybrid", 1e-2)):
        expected_rows = pl.read_csv(
            tmp_path / f"plink2.{trait}.glm.{suffix}", separator="\t", null_values="NA"
        )
        joined = actual_rows.filter(trait=trait).join(
            expected_rows.drop_nulls("BETA"), left_on="id", right_on="ID"
        )
        assert len(joined) == 299
        assert (joined["effect_allele"] == joined["A1"]).all()
        assert ((joined["beta"] - joined["BETA"]).abs() / joined["SE"]).max() < tolerance
        assert (joined["se"] / joined["SE"] - 1).abs().max() < tolerance
        if trait == "height":
            np.testing.assert_allclose(joined["neg_log10_p"], -np.log10(joined["P"]), rtol=1e-4, atol=1e-4)
    assert sumstats.read("rejected")["reason"].to_list() == ["does not vary"] * 2


def test_gwas_of_binary_trait_is_independent_of_other_traits(executor, study, cohort, tmp_path):
    def compute_disease_z_scores(traits):
        sumstats = prs_spark.gwas(
            executor, cohort, pheno=study.pheno_path, trait=traits, out=tmp_path / traits[0]
        )
        return sumstats.read("variants").filter(trait="disease").sort("row")["z"]

    single_trait_z_scores = compute_disease_z_scores(["disease"])
    multi_trait_z_scores = compute_disease_z_scores(["height", "disease"])

    np.testing.assert_allclose(single_trait_z_scores, multi_trait_z_scores, atol=1e-3)


@pytest.fixture(scope="module")
def fit_inputs(executor, study, cohort):
    """The options of a ridge fit on a GWAS of both traits, in the first 900 samples and 275 variants."""
    keep_path = write_delimited(study.directory / "gwas_ids", *(f"s{index}" for index in range(900)))
    extract_path = write_delimited(study.directory / "extract", *make_variant_table(300)["id"][25:])
    sumstats = prs_spark.gwas(
        executor,
        cohort,
        pheno=study.pheno_path,
        trait=["disease", "height"],
        keep=keep_path,
        extract=extract_path,
        out=study.directory / "gwas",
    )
    ld = prs_spark.ld(executor, cohort, out=study.directory / "ld")
    return {"method": "ridge", "sumstats": sumstats, "ld": ld}


@pytest.fixture(scope="module")
def tuned_fit(executor, study, cohort, fit_inputs):
    """The model w of height, tuned on the 300 samples that are not in the GWAS."""
    keep_path = write_delimited(study.directory / "tuning_ids", *(f"s{index}" for index in range(900, 1200)))
    return prs_spark.fit(
        executor,
        tune=cohort,
        pheno=study.pheno_path,
        trait="height",
        keep=keep_path,
        out=study.directory / "w",
        **fit_inputs,
    )


def test_fit_requires_trait_when_gwas_has_several(executor, fit_inputs, tmp_path):
    with pytest.raises(InputError, match=r"contains 2 traits\. Choose one with --trait: disease, height"):
        prs_spark.fit(executor, out=tmp_path / "w", **fit_inputs)


def test_fit_rejects_tuning_on_gwas_samples(executor, study, cohort, fit_inputs, tmp_path):
    with pytest.raises(
        InputError, match="818 of the 1,090 tuning samples, such as s1, s2, s3, are GWAS samples"
    ):
        prs_spark.fit(
            executor, tune=cohort, pheno=study.pheno_path, trait="height", out=tmp_path / "w", **fit_inputs
        )


def test_fit_on_gwas_dataset_predicts_trait_in_tuning_samples(tuned_fit):
    assert tuned_fit.summary["gwas"]["rows"] == 275
    assert tuned_fit.summary["tuning"]["partial_r"] > 0.2


def test_fit_records_gwas_and_tuning_samples(tuned_fit):
    assert dict(tuned_fit.read("seen")["role"].value_counts().rows()) == {"GWAS": 818, "tuning": 272}


def test_export_writes_selected_trait_of_gwas(executor, fit_inputs, tmp_path):
    prs_spark.export(executor, fit_inputs["sumstats"], trait="height", out=tmp_path / "height.tsv")

    actual_rows = pl.read_csv(tmp_path / "height.tsv", separator="\t", null_values="#NA")
    assert actual_rows.filter(rsid="rs41")["beta"].item() == pytest.approx(0.8, abs=0.3)


def test_evaluate_checks_overlap_only_for_weights_with_provenance(executor, cohort, tuned_fit, tmp_path):
    prs_spark.export(executor, tuned_fit, out=tmp_path / "exported.txt")
    imported_weights = prs_spark.import_weights(
        executor, tmp_path / "exported.txt", out=tmp_path / "imported"
    )
    scores = prs_spark.score(executor, cohort, weights=[tuned_fit, imported_weights], out=tmp_path / "scores")
    # Every eleventh sample has no height in the study, so it was used in neither the GWAS nor the tuning.
    held_out_path = write_delimited(tmp_path / "held_out", *(f"s{index}" for index in range(0, 1200, 11)))
    pheno_path = write_pheno(tmp_path / "y.tsv", height=np.random.default_rng(0).normal(size=1200))

    evaluation = prs_spark.evaluate(
        executor, scores, pheno=pheno_path, trait="height", keep=held_out_path, out=tmp_path / "e"
    )

    assert evaluation.summary["overlap_check"] == {
        "found none": ["w"],
        "could not be made, as the weights came from a file": ["imported_w"],
    }
