"""Imputation of missing calls, and the sources of its frequencies."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import (
    make_variant_table,
    pack_dosages,
    read_genotype_file,
    simulate_dosages,
    simulate_drifted_frequencies,
    write_bed,
    write_delimited,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.engine.scoring.reference_frequencies import find_strand_conflicts
from prs_spark.scoring.accumulators import KernelPlan, allocate_score_arrays
from prs_spark.scoring.imputation import AlleleRegressions, AncestryCorrection
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.stats.ancestry import AncestryAdjustment
from prs_spark.variants.keys import VariantKeys


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize(("variant_count", "model_count"), [(40, 1), (300, 9)])
def test_ancestry_correction_imputes_missing_calls_from_sample_pcs(is_paired, variant_count, model_count):
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, variant_count, 37, missing_rate=0.1)
    dosages[:5] = np.nan  # These variants are absent from the shard.
    weights = rng.normal(size=(variant_count, model_count))
    design = np.column_stack([np.ones(37), rng.normal(size=(37, 3))])
    coefficients = rng.uniform(0, 1, (variant_count, 4)).astype(np.float32)
    variant_ids = np.arange(variant_count, dtype=np.int32)
    stride = 1 + is_paired
    terms = ScoreTerms(
        variant_ids, np.tile([2, 1, 0, 0.7], (variant_count, 1)), weights, stride * np.arange(model_count)
    )
    totals, _ = allocate_score_arrays(stride * model_count, 37)
    regressions = AlleleRegressions(variant_ids[:-3], coefficients[:-3])

    correction = AncestryCorrection(
        KernelPlan.from_terms([terms], np.arange(len(totals))), regressions, design, is_paired, totals
    )
    correction.add_absent_variants(variant_ids[:5])
    correction.add_missing_calls(variant_ids[5:], pack_dosages(dosages[5:]).find_missing_calls())
    correction.flush_dense_sums()

    expected_correction = weights[:-3].T @ (np.isnan(dosages) * (2 - coefficients @ design.T - 0.7))[:-3]
    np.testing.assert_allclose(
        -totals[1::2, :37] if is_paired else totals[:, :37], expected_correction, atol=1e-4
    )
    assert not (is_paired and totals[::2].any())


@pytest.mark.parametrize("is_distributed", [False, True])
def test_missing_calls_do_not_bias_adjusted_z_scores(
    executor, force_distributed_plan, is_distributed, tmp_path
):
    """The model has group 0's frequencies, and the cohort is of group 1. Its second batch lacks variants."""
    rng = np.random.default_rng(1)
    variant_count = 2400
    frequency = simulate_drifted_frequencies(rng, variant_count, 0.1, group_count=2)
    variants = make_variant_table(variant_count)
    weights = rng.normal(size=variant_count) + 0.3 * np.sign(frequency[:, 1] - frequency[:, 0])
    reference_groups = np.arange(120) % 2
    reference_dosages = rng.binomial(2, frequency[:, reference_groups]).astype(float)
    reference_dosages[rng.random(reference_dosages.shape) < 0.01] = np.nan
    dosages = np.tile(rng.binomial(2, frequency[:, [1] * 20]).astype(float), 3)
    dosages[:, 20:40][rng.random((variant_count, 20)) < 0.15] = dosages[:400, 40:] = np.nan
    reference_ids, sample_ids = [f"r{index}" for index in range(120)], [f"s{index}" for index in range(60)]
    reference_bed = write_bed(tmp_path / "reference", reference_dosages, variants, reference_ids)
    reference = prs_spark.import_genotypes(executor, reference_bed, out=tmp_path / "reference")
    first_bed = write_bed(tmp_path / "first", 2 - dosages[:, :40], variants.with_columns(a1="a2", a2="a1"))
    prs_spark.import_genotypes(executor, first_bed, out=tmp_path / "cohort")
    second_bed = write_bed(tmp_path / "second", dosages[400:, 40:], variants[400:], sample_ids[40:])
    cohort = prs_spark.import_genotypes(executor, second_bed, out=tmp_path / "cohort", append=True)
    labels = write_pheno(tmp_path / "labels.tsv", reference_ids, group=np.array(["A", "B"])[reference_groups])
    ancestry = prs_spark.ancestry(
        executor, cohort, reference=reference, labels=labels, pcs=2, out=tmp_path / "pcs"
    )
    model = write_weights(tmp_path / "model.txt", variants, weights, allelefrequency_effect=frequency[:, 0])
    if is_distributed:
        force_distributed_plan()

    scores = prs_spark.score(executor, cohort, weights=model, ancestry=ancestry, out=tmp_path / "scores")

    actual_scores = scores.read("scores").sort("sample")

    np.testing.assert_allclose(
        actual_scores["score"], weights @ np.where(np.isnan(dosages), 2 * frequency[:, :1], dosages)
    )
    reference_pcs, pcs = (
        ancestry.get_pc_matrix(ancestry.read(table).sort("sample")) for table in ("reference", "samples")
    )
    reference_design, design = (
        np.column_stack([np.ones(len(pc_matrix)), pc_matrix]) for pc_matrix in (reference_pcs, pcs)
    )
    coefficients = np.array(
        [
            np.linalg.lstsq(
                reference_design[~np.isnan(variant_dosages)], variant_dosages[~np.isnan(variant_dosages)]
            )[0]
            for variant_dosages in reference_dosages
        ]
    )
    reference_scores = weights @ np.where(
        np.isnan(reference_dosages), coefficients @ reference_design.T, reference_dosages
    )
    imputed_scores = weights @ np.where(np.isnan(dosages), coefficients @ design.T, dosages)
    expected_z = AncestryAdjustment.from_reference(reference_pcs, reference_scores[None]).compute_z_scores(
        np.arange(1), imputed_scores[None], pcs
    )[0]
    np.testing.assert_allclose(actual_scores["z"], expected_z, atol=0.03)
    complete_mean, *incomplete_means = actual_scores["z"].to_numpy().reshape(3, 20).mean(axis=1)
    np.testing.assert_allclose(incomplete_means, complete_mean, atol=0.3)


def test_single_sample_filtered_calls_are_imputed_or_reported(executor, tmp_path):
    variants = make_variant_table(20)
    filters = ["LowQual", *["PASS"] * 19]
    calls = ["1/1", "./.", *["1/1", "0/0"] * 9]
    records = [
        f"1 {pos} . G A . {status} . GT {call}"
        for pos, status, call in zip(variants["pos"], filters, calls, strict=True)
    ]
    header = ["##fileformat=VCFv4.2", "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT s0"]
    vcf = write_delimited(tmp_path / "one.vcf", *header, *records)
    models = [
        write_weights(tmp_path / "known.txt", variants, np.ones(20), allelefrequency_effect=0.3),
        write_weights(tmp_path / "unknown.txt", variants, np.ones(20)),
    ]

    scores = prs_spark.score(executor, vcf, weights=models, out=tmp_path / "scores")

    actual_scores = scores.read("scores").sort("model")

    np.testing.assert_allclose(actual_scores["score"], [18 + 2 * 0.6, 18])
    np.testing.assert_allclose(actual_scores["coverage"], 0.9, atol=1e-6)
    (problem,) = scores.summary["problems"]
    assert problem.startswith("unknown omits 2 variants")
    assert "--frequencies" in problem


def test_strand_conflict_with_frequency_reference_is_reported(executor, tmp_path):
    rng = np.random.default_rng(2)
    dosages = simulate_dosages(rng, 300, 120)
    is_palindromic = np.arange(300) < 50
    variants = make_variant_table(300).with_columns(a2=np.where(is_palindromic, "T", "G"))
    reference_bed = write_bed(tmp_path / "reference", dosages[:, 60:], variants)
    reference = prs_spark.import_genotypes(executor, reference_bed, out=tmp_path / "reference")
    bed = write_bed(
        tmp_path / "cohort", np.where(is_palindromic[:, None], 2 - dosages, dosages)[:, :60], variants
    )
    models = [
        write_weights(tmp_path / "ambiguous.txt", variants, np.ones(300)),
        write_weights(tmp_path / "unambiguous.txt", variants[50:], np.ones(250)),
    ]

    scores = prs_spark.score(executor, bed, weights=models, frequencies=reference, out=tmp_path / "scores")

    (problem,) = scores.summary["problems"]

    assert problem.startswith("ambiguous has")
    assert "other strand" in problem


def test_real_populations_have_no_strand_conflicts(public):
    variant_table, dosages = read_genotype_file(public / "1000g/tiny1000G.vcf.gz")
    populations = pl.read_csv(public / "1000g/populations.psam", separator="\t", infer_schema=False)
    sites = variant_table.select(
        chrom="contig", pos="pos", id="id", effect_allele=pl.col("alt").str.split(","), other_allele="ref"
    ).explode("effect_allele")
    frequencies = [
        np.nanmean(dosages[:, populations["Population"] == name], axis=1) / 2
        for name in populations["Population"].unique()
    ]

    for reference_frequency in frequencies:
        keys = VariantKeys.from_frame(sites.with_columns(frequency=reference_frequency))
        assert keys.is_palindromic.sum() > 50
        assert not any(len(find_strand_conflicts(keys, frequency)) for frequency in frequencies)


def test_update_requires_sync_when_scores_have_an_earlier_definition(executor, format1):
    options = {"ancestry": "ancestry", "reference": "cohort", "update": True, "out": "scores"}
    stored_scores = prs_spark.info(executor, "scores")
    sites = (
        prs_spark.info(executor, "cohort")
        .read("variants")
        .rename({"effect_allele": "a1", "other_allele": "a2"})
    )
    models = ["weights", write_weights(Path("new.txt"), sites, np.ones(len(sites)))]
    with pytest.raises(InputError, match="earlier release"):
        prs_spark.score(executor, "cohort", weights=models, **options)

    rescored = prs_spark.score(executor, "cohort", weights=models, sync=True, **options)

    assert rescored.summary["changes"] == {"new_models": ["new"], "revised_models": stored_scores.meta.models}
    assert rescored.read("scores")["coverage"].null_count() == 0
    assert rescored.meta.settings.definition_version == 2
