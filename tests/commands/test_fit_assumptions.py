"""Tests of `gwas` and `fit` on input that violates their assumptions."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import (
    compute_marginal_effects,
    make_variant_table,
    write_bed,
    write_delimited,
    write_gwas,
    write_pheno,
)

import prs_spark
from prs_spark import InputError

CAUSAL_REGION = "chr1 0 40000"
SHIFTED_REGION = "chr1 36000 76000"


def test_gwas_reports_relatedness_and_fit_inherits_problem(executor, tmp_path):
    rng = np.random.default_rng(0)
    parent_dosages = rng.binomial(2, 0.4, (2, 600, 60)).repeat(4, axis=2)
    dosages = rng.binomial(1, parent_dosages / 2).sum(axis=0)
    variants = pl.concat([make_variant_table(300), make_variant_table(300, "2", 300)])
    bed_path = write_bed(tmp_path / "c", dosages, variants)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=tmp_path / "d")
    traits = {"familial": rng.normal(size=60).repeat(4), "noise": rng.normal(size=240)}
    pheno_path = write_pheno(tmp_path / "y.tsv", **traits)

    gwas = prs_spark.gwas(executor, cohort, pheno=pheno_path, trait=list(traits), out=tmp_path / "gwas")
    fit = prs_spark.fit(
        executor, sumstats=gwas, trait="familial", ld=cohort, method="ridge", out=tmp_path / "w"
    )

    (problem,) = gwas.summary["problems"]
    assert "familial is inflated by relatedness" in problem
    assert "--qc" in problem
    # A trait that four siblings share inflates chi² by 3 times their relationship of 0.5.
    assert gwas.meta.traits[0].summary["confounding"] == pytest.approx(1.2, abs=0.4)
    assert fit.summary["problems"] == [problem]
    assert not fit.summary["converged"]


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """Two GWAS of one trait, whose causal variants lie in the first 40 kb, and one of an unrelated trait."""
    directory, rng = tmp_path_factory.mktemp("assumptions"), np.random.default_rng(0)
    variants, dosages = make_variant_table(400), rng.binomial(2, 0.3, (400, 6000)).astype(float)
    effects = rng.normal(0, 0.2, 400) * (np.arange(400) < 40)
    trait = effects @ dosages + rng.normal(size=6000)
    unrelated_trait = np.roll(effects, 200) @ dosages + rng.normal(size=6000)
    sumstats_paths = {}
    for gwas_name, y, sample_slice in [
        ("first", trait, slice(1000, 3500)),
        ("second", trait, slice(3500, 6000)),
        ("unrelated", unrelated_trait, slice(3500, 6000)),
    ]:
        beta, se = compute_marginal_effects(dosages[:, sample_slice], y[sample_slice])
        sumstats_paths[gwas_name] = write_gwas(directory / f"{gwas_name}.tsv", variants, beta, se, 2500)
    bed_path = write_bed(directory / "cohort", dosages[:, :1000])
    cohort = prs_spark.import_genotypes(executor, bed_path, build="GRCh37", out=directory / "cohort")
    ld = prs_spark.ld(executor, cohort, out=directory / "ld")
    return SimpleNamespace(
        sumstats_paths=sumstats_paths, cohort=cohort, ld=ld, dosages=dosages[:, :1000], trait=trait[:1000]
    )


@pytest.mark.parametrize(
    ("gwas_name", "expected_correlation", "expected_problem_count"), [("second", 1, 0), ("unrelated", 0, 1)]
)
def test_fit_reports_low_effect_correlation_between_pooled_gwas(
    executor, study, tmp_path, gwas_name, expected_correlation, expected_problem_count
):
    sumstats = [study.sumstats_paths["first"], study.sumstats_paths[gwas_name]]

    fit = prs_spark.fit(
        executor, sumstats=sumstats, ld=[study.ld] * 2, method="ridge-multi", out=tmp_path / "w"
    )

    actual_correlation = fit.summary["effect_correlation"]["GWAS 1 and GWAS 2"]
    assert actual_correlation == pytest.approx(expected_correlation, abs=0.15)
    assert len(fit.summary["problems"]) == expected_problem_count
    assert all("correlation of only" in problem for problem in fit.summary["problems"])


def test_tuned_weights_are_in_units_of_tuning_trait(executor, study, tmp_path):
    trait = study.trait / 14
    tuning_options = {"tune": study.cohort, "pheno": write_pheno(tmp_path / "y.tsv", y=trait), "trait": "y"}

    fit = prs_spark.fit(
        executor,
        sumstats=study.sumstats_paths["first"],
        ld=study.ld,
        method="ridge",
        out=tmp_path / "w",
        **tuning_options,
    )

    weight_rows = fit.read("weights")
    variant_indices = weight_rows["pos"].to_numpy() // 1000 - 1
    score = weight_rows["weights"].list.first().to_numpy() @ study.dosages[variant_indices]
    assert np.polyfit(score, trait, 1)[0] == pytest.approx(1, abs=0.01)


def fit_with_regions(executor, study, bed_path, lines):
    """Write `lines` to the BED file `bed_path`, and fit SBayesRC with it as the only annotation."""
    return prs_spark.fit(
        executor,
        method="sbayesrc",
        chains=2,
        sumstats=study.sumstats_paths["first"],
        ld=study.ld,
        annotations=write_delimited(bed_path, *lines),
        out=bed_path.parent / "w",
    )


@pytest.mark.parametrize(
    ("file_name", "lines", "expected_message"),
    [
        ("exons.hg38.bed", [CAUSAL_REGION], r"is on GRCh38, as its name or header says, and .* is on GRCh37"),
        ("exons.bed", [CAUSAL_REGION, "chr17 83000000 83000100"], "is on GRCh38, as its coordinates show"),
    ],
)
def test_fit_rejects_bed_annotation_on_another_build(
    executor, study, tmp_path, file_name, lines, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        fit_with_regions(executor, study, tmp_path / file_name, lines)


@pytest.mark.parametrize("lines", [[CAUSAL_REGION], ["#genome_build=GRCh37", SHIFTED_REGION]])
def test_fit_accepts_bed_annotation_when_enriched_or_build_is_declared(executor, study, tmp_path, lines):
    fit = fit_with_regions(executor, study, tmp_path / "exons.bed", lines)

    assert not fit.summary["problems"]


def test_fit_reports_possible_build_mismatch_when_bed_annotation_is_not_enriched(executor, study, tmp_path):
    fit = fit_with_regions(executor, study, tmp_path / "exons.bed", [SHIFTED_REGION])

    (problem,) = fit.summary["problems"]
    assert "genome build" in problem
    assert "#genome_build=GRCh37" in problem


def test_ld_rejects_blocks_on_another_build(executor, study, tmp_path):
    blocks_path = write_delimited(tmp_path / "blocks.bed", "chr1 0 200000", "chr18 78500000 80373285")

    with pytest.raises(InputError, match="is on GRCh38, as its coordinates show"):
        prs_spark.ld(executor, study.cohort, blocks=blocks_path, out=tmp_path / "ld")


def test_fit_reports_overlap_only_when_gwas_file_includes_tuning_samples(executor, tmp_path):
    rng = np.random.default_rng(4)
    dosages = rng.binomial(2, 0.3, (600, 4000)).astype(float)
    genetic_values = rng.normal(size=600) @ dosages
    trait = 0.6 * genetic_values / genetic_values.std() + 0.8 * rng.normal(size=4000)
    variants = pl.concat([make_variant_table(300), make_variant_table(300, "2", 300)])
    bed_path = write_bed(tmp_path / "cohort", dosages[:, :1000], variants)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=tmp_path / "cohort")
    options = {
        "ld": prs_spark.ld(executor, cohort, out=tmp_path / "ld"),
        "method": "ridge",
        "tune": cohort,
        "pheno": write_pheno(tmp_path / "y.tsv", y=trait[:1000]),
        "trait": "y",
    }

    def fit_on_samples(gwas_name, sample_slice):
        beta, se = compute_marginal_effects(dosages[:, sample_slice], trait[sample_slice])
        gwas_path = write_gwas(tmp_path / f"{gwas_name}.tsv", variants, beta, se, len(trait[sample_slice]))
        return prs_spark.fit(executor, sumstats=gwas_path, out=tmp_path / gwas_name, **options)

    independent_fit = fit_on_samples("independent", slice(1000, None))
    overlapping_fit = fit_on_samples("overlapping", slice(1000))

    assert independent_fit.summary["problems"] == []
    (problem,) = overlapping_fit.summary["problems"]
    assert "appears to include the tuning samples" in problem
