"""Property: a sample's score, coverage and z are the same alone and in any cohort.

A case is a model on its own variants, with the calls of one focal sample and of the other samples. Many
cases share each run. PRS_SPARK_PROPERTY_CASES sets their number.
"""

import os
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    simulate_drifted_frequencies,
    write_bed,
    write_pheno,
    write_vcf,
    write_weights,
)

import prs_spark
from prs_spark.engine import explanation
from prs_spark.formats.samples import FEMALE, MALE

CASE_COUNT = int(os.environ.get("PRS_SPARK_PROPERTY_CASES", "120"))
FREQUENCY_SOURCES = ["model", "frequencies", "ancestry", "cohort"]
ROUND_COUNT = 4 * -(-CASE_COUNT // (4 * 150))
REFERENCE_GROUPS = np.arange(90) % 3
INHERITANCE_CODINGS = np.array([[0, 1, 2], [0, 1, 1], [0, 0, 1]])  # additive, dominant, recessive


@dataclass
class PropertyCases:
    """The models, reference samples and focal sample of one round."""

    variants: pl.DataFrame  # Includes the `case` index and the terms of its model.
    group_frequency: np.ndarray  # Frequencies of a1, as (variants, groups).
    reference_dosages: np.ndarray
    focal_dosages: np.ndarray
    focal_sex: int


def draw_dosages(rng, frequency, chrom, sexes):
    """Draw dosages (variants, samples) from `frequency`. Haploid calls are 0 or 2, and females have no Y."""
    is_haploid = np.isin(chrom, ["Y", "MT"])[:, None] | np.outer(chrom == "X", sexes == MALE)
    dosages = np.where(is_haploid, 2 * rng.binomial(1, frequency), rng.binomial(2, frequency)).astype(float)
    dosages[np.ix_(chrom == "Y", sexes == FEMALE)] = np.nan
    return dosages


def generate_cases(rng, case_count, frequency_source, focal_sex):
    """Draw `case_count` models, 90 reference samples and the calls of the focal sample."""
    case_indices = np.repeat(np.arange(case_count), rng.integers(3, 40, case_count))
    variant_count = len(case_indices)
    has_reference = frequency_source in ("frequencies", "ancestry")
    chrom = rng.choice(["1", "X", "Y", "MT"], variant_count, p=[0.85, 0.05, 0.05, 0.05])
    if frequency_source == "cohort":  # a male's missing call on Y would be rejected
        chrom[chrom == "Y"] = "1"
    # Without a reference, the cohort's frequencies are the only evidence of an A/T or C/G variant's strand.
    allele_pairs = rng.choice(["AG", "CT", "AC", "AT", "CG"][: 5 if has_reference else 3], variant_count)
    group_frequency = simulate_drifted_frequencies(rng, variant_count, 0.1)
    model_frequency_rate = {"model": 1, "cohort": 0}.get(
        frequency_source, rng.choice([0, 0.5, 1], case_count)[case_indices]
    )
    reference_frequency = group_frequency.mean(axis=1)
    variants = make_variant_table(variant_count).with_columns(
        chrom=pl.Series(chrom),
        a1=pl.Series(allele_pairs).str.head(1),
        a2=pl.Series(allele_pairs).str.tail(1),
        case=case_indices,
        weight=rng.normal(0.05, 0.1, variant_count),
        is_swapped=rng.random(variant_count) < 0.4,
        inheritance_mode=rng.choice(3, variant_count, p=[0.9, 0.05, 0.05]),
        model_frequency=np.where(
            rng.random(variant_count) < model_frequency_rate, reference_frequency, np.nan
        ),
    )
    reference_dosages = draw_dosages(rng, group_frequency[:, REFERENCE_GROUPS], chrom, np.full(90, MALE))
    focal_dosages = draw_dosages(rng, group_frequency[:, :1], chrom, np.array([focal_sex]))[:, 0]
    focal_dosages[
        rng.random(variant_count) < rng.choice([0, 0.05, 0.2, 0.4, 1], case_count)[case_indices]
    ] = np.nan
    return PropertyCases(variants, group_frequency, reference_dosages, focal_dosages, focal_sex)


def write_models(directory, variants):
    """Write one scoring file per case into `directory`, and return it."""
    directory.mkdir()
    oriented_variants = variants.with_columns(
        a1=pl.when("is_swapped").then("a2").otherwise("a1"),
        a2=pl.when("is_swapped").then("a1").otherwise("a2"),
        frequency=(pl.col("is_swapped").cast(float) - pl.col("model_frequency")).abs().fill_nan(None),
    )
    for (case_index,), terms in oriented_variants.group_by("case"):
        write_weights(
            directory / f"case{case_index:04}.txt",
            terms,
            terms["weight"],
            allelefrequency_effect=terms["frequency"],
            is_dominant=terms["inheritance_mode"] == 1,
            is_recessive=terms["inheritance_mode"] == 2,
        )
    return directory


def write_cohort(rng, prefix, cases, sample_count, has_reference):
    """Write a cohort of the focal sample and others with different frequencies, call rates and sexes."""
    case_indices = cases.variants["case"].to_numpy()
    frequency = cases.group_frequency[:, [2] * sample_count]
    if has_reference:  # The other samples may also be monomorphic, or have the opposite frequencies.
        scenario = rng.integers(3, size=case_indices.max() + 1)[case_indices, None]
        frequency = np.choose(scenario, [frequency, frequency.round(), 1 - frequency])
    sexes = rng.choice([0, MALE, FEMALE], sample_count)
    dosages = draw_dosages(rng, frequency, cases.variants["chrom"].to_numpy(), sexes)
    dosages[
        rng.random(dosages.shape) < rng.choice([0, 0.1, 0.6], case_indices.max() + 1)[case_indices, None]
    ] = np.nan
    dosages[rng.random(len(case_indices)) < 0.2] = np.nan
    sample_ids = [f"s{index}" for index in range(sample_count)]
    focal_index = rng.integers(sample_count)
    sample_ids[focal_index] = "focal"
    sexes[focal_index] = cases.focal_sex
    dosages[:, focal_index] = cases.focal_dosages
    return write_bed(prefix, dosages, cases.variants, sample_ids, sexes.tolist())


def compute_expected_score_and_coverage(cases, reference_frequency):
    """Return the focal sample's score and coverage by case, from the formulas in the docs."""
    chrom, case_indices, weight, is_swapped, inheritance_mode, frequency = (
        cases.variants[name].to_numpy()
        for name in ("chrom", "case", "weight", "is_swapped", "inheritance_mode", "model_frequency")
    )
    frequency = np.where(np.isnan(frequency), reference_frequency, frequency)
    frequency = np.where(is_swapped, 1 - frequency, frequency)
    genotype_probability = np.column_stack(
        [(1 - frequency) ** 2, 2 * frequency * (1 - frequency), frequency**2]
    )
    mean = (genotype_probability * INHERITANCE_CODINGS[inheritance_mode]).sum(axis=1)
    variance = weight**2 * (
        (genotype_probability * INHERITANCE_CODINGS[inheritance_mode] ** 2).sum(axis=1) - mean**2
    ).clip(1e-9)
    is_called = ~np.isnan(cases.focal_dosages)
    dosages = np.nan_to_num(np.where(is_swapped, 2 - cases.focal_dosages, cases.focal_dosages)).astype(int)
    coded_dosage = np.where(is_called, INHERITANCE_CODINGS[inheritance_mode, dosages], mean)
    coded_dosage[(chrom == "Y") | ((chrom == "MT") & (inheritance_mode == 0))] /= 2
    if cases.focal_sex != MALE:
        coded_dosage[chrom == "Y"] = 0
        is_called[chrom == "Y"] = cases.focal_sex == FEMALE
    coverage = np.bincount(case_indices, variance * is_called) / np.bincount(case_indices, variance)
    return np.bincount(case_indices, weight * coded_dosage), coverage


@pytest.mark.parametrize("seed", range(ROUND_COUNT))
def test_results_are_the_same_alone_and_in_any_cohort(executor, small_shards, tmp_path, seed):
    rng = np.random.default_rng(seed)
    frequency_source = FREQUENCY_SOURCES[seed % 4]
    has_reference = frequency_source in ("frequencies", "ancestry")
    case_count = -(-CASE_COUNT // ROUND_COUNT)
    cases = generate_cases(rng, case_count, frequency_source, [FEMALE, 0, MALE][seed % 3])
    weights = prs_spark.import_weights(
        executor, write_models(tmp_path / "models", cases.variants), out=tmp_path / "w"
    )
    reference_ids = [f"r{index}" for index in range(90)]
    reference = None
    if has_reference:
        bed = write_bed(
            tmp_path / "reference", cases.reference_dosages, cases.variants, reference_ids, [MALE] * 90
        )
        reference = prs_spark.import_genotypes(executor, bed, out=tmp_path / "reference")
    labels = write_pheno(
        tmp_path / "labels.tsv", reference_ids, group=np.array(list("ABC"))[REFERENCE_GROUPS]
    )

    def score_focal_sample(sample_count):
        bed = write_cohort(rng, tmp_path / f"cohort{sample_count}", cases, sample_count, has_reference)
        cohort = prs_spark.import_genotypes(executor, bed, out=tmp_path / f"cohort{sample_count}")
        options = {"frequencies": reference} if frequency_source == "frequencies" else {}
        if frequency_source == "ancestry":
            options["ancestry"] = prs_spark.ancestry(
                executor,
                cohort,
                reference=reference,
                labels=labels,
                pcs=2,
                out=tmp_path / f"pcs{sample_count}",
            )
        scores = prs_spark.score(
            executor, cohort, weights=weights, out=tmp_path / f"scores{sample_count}", **options
        )
        return scores.read("scores").filter(iid="focal").sort("model")

    single_sample_scores = score_focal_sample(1)
    allows_small_cohort = frequency_source != "cohort"  # Frequencies need at least 50 samples.
    sample_counts = [int(rng.integers(50, 100))]
    if allows_small_cohort and ROUND_COUNT > 4:
        sample_counts.append(int(rng.integers(2, 50)))

    for sample_count in sample_counts:
        cohort_scores = score_focal_sample(sample_count)
        np.testing.assert_allclose(cohort_scores["coverage"], single_sample_scores["coverage"], atol=1e-5)
        assert cohort_scores["score"].is_null().equals(single_sample_scores["score"].is_null())
        np.testing.assert_allclose(cohort_scores["z"], single_sample_scores["z"], atol=1e-4)
        # The cohort's frequencies are the final fallback for imputation.
        is_comparable = pl.col("coverage") > 1 - 1e-6 if frequency_source == "cohort" else True
        np.testing.assert_allclose(
            cohort_scores.filter(is_comparable)["score"],
            single_sample_scores.filter(is_comparable)["score"],
            atol=1e-9,
        )

    assert len(single_sample_scores) == case_count
    assert 0 < single_sample_scores["score"].count() < case_count
    assert (single_sample_scores["z"].count() > 0) == (frequency_source == "ancestry")
    if frequency_source != "cohort":
        expected_score, expected_coverage = compute_expected_score_and_coverage(
            cases, cases.reference_dosages.mean(axis=1) / 2
        )
        np.testing.assert_allclose(single_sample_scores["coverage"], expected_coverage, atol=1e-5)
        expected_score[expected_coverage < 0.75] = np.nan
        np.testing.assert_allclose(single_sample_scores["score"], expected_score, atol=1e-9)


def write_triallelic_vcf(path, sample_ids, calls):
    """Write `calls` (sites, samples, 2) of A, C and G, with -1 for missing, as a joint caller does.

    A record lists only the ALT alleles that a sample has, or an arbitrary one if no sample has any.
    """
    records = []
    for site, site_calls in enumerate(calls):
        alts = np.setdiff1d(site_calls, [-1, 0]).tolist() or [2 if site % 6 == 0 else 1]
        labels = {-1: ".", 0: "0"} | {allele: str(index) for index, allele in enumerate(alts, 1)}
        genotypes = " ".join(f"{labels[first]}/{labels[second]}" for first, second in site_calls)
        records.append(f"1 {1000 * (site + 1)} . A {','.join('ACG'[alt] for alt in alts)} GT {genotypes}")
    write_vcf(path, " ".join(sample_ids), *records)
    return path


@pytest.mark.parametrize("seed", range(ROUND_COUNT // 4))
def test_results_do_not_depend_on_the_alt_alleles_that_a_batch_lists(executor, tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    site_count = 300
    thresholds = rng.dirichlet([4, 2, 2], (site_count, 3)).cumsum(axis=2)[:, REFERENCE_GROUPS, None, :2]
    reference_calls, batch_calls = (rng.random((2, site_count, 90, 2, 1)) > thresholds).sum(axis=-1)
    is_biallelic = np.arange(site_count) % 3 > 0  # PCs use only these
    for calls in (reference_calls, batch_calls):
        calls[is_biallelic] = calls[is_biallelic].clip(max=1)
    batch_calls[rng.random((site_count, 90)) < 0.1] = -1
    reference_ids = [f"r{index}" for index in range(90)]
    vcf_path = write_triallelic_vcf(tmp_path / "reference.vcf", reference_ids, reference_calls)
    reference, cohort = (
        prs_spark.import_genotypes(executor, vcf_path, out=tmp_path / name)
        for name in ("reference", "cohort")
    )
    # One sample is appended three times: alone, with one other, and with enough to list every allele.
    for sample_count in (1, 2, 30):
        sample_ids = [
            f"focal{sample_count}",
            *(f"s{sample_count}_{index}" for index in range(1, sample_count)),
        ]
        vcf_path = write_triallelic_vcf(tmp_path / "batch.vcf", sample_ids, batch_calls[:, :sample_count])
        cohort = prs_spark.import_genotypes(executor, vcf_path, append=True, out=tmp_path / "cohort")
    labels = write_pheno(
        tmp_path / "labels.tsv", reference_ids, group=np.array(list("ABC"))[REFERENCE_GROUPS]
    )
    ancestry = prs_spark.ancestry(
        executor, cohort, reference=reference, labels=labels, pcs=2, out=tmp_path / "ancestry"
    )
    allele_pairs = rng.choice(["AC", "AG", "CA", "GA"], site_count)
    allele_pairs[is_biallelic] = "AC"
    effect_alleles = np.array(["ACG".index(pair[0]) for pair in allele_pairs])
    weights = rng.normal(size=site_count) * np.where(is_biallelic, 0.1, 1)
    model = pl.DataFrame(
        {
            "chr_name": "1",
            "chr_position": 1000 * np.arange(1, site_count + 1),
            "effect_allele": [pair[0] for pair in allele_pairs],
            "other_allele": [pair[1] for pair in allele_pairs],
            "effect_weight": weights,
        }
    )
    options = {"weights": model, "ancestry": ancestry}

    scores = prs_spark.score(executor, cohort, out=tmp_path / "scores", **options).read("scores")
    actual_results = scores.filter(pl.col("iid").str.starts_with("focal"))[
        "score", "coverage", "z"
    ].to_numpy()

    assert np.isfinite(actual_results).all()
    np.testing.assert_allclose(actual_results, actual_results[[2, 2, 2]], atol=1e-5)
    mean_dosages = 2 * (reference_calls == effect_alleles[:, None, None]).mean(axis=(1, 2))
    focal_dosages = (batch_calls[:, 0] == effect_alleles[:, None]).sum(axis=1)
    focal_dosages = np.where(batch_calls[:, 0, 0] < 0, mean_dosages, focal_dosages)
    np.testing.assert_allclose(actual_results[:, 0], weights @ focal_dosages, atol=1e-6)

    # `explain` must report the same dosages and effects.
    explanations = []
    original_explain_sample = explanation.explain_sample

    def record_explanation(*arguments):
        explanations.append(original_explain_sample(*arguments))
        return explanations[-1]

    monkeypatch.setattr(explanation, "explain_sample", record_explanation)
    prs_spark.explain(executor, cohort, sample_id="focal1", out=tmp_path / "sample_report", **options)
    (top_variants,) = explanations[0][1].values()
    site_indices = top_variants["pos"].to_numpy() // 1000 - 1
    effects = weights * (focal_dosages - mean_dosages)
    assert site_indices.tolist() == np.argsort(-abs(effects))[:10].tolist()
    np.testing.assert_allclose(
        top_variants["copies", "effect"], np.c_[focal_dosages, effects][site_indices], atol=1e-6
    )
