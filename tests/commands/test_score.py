"""Tests of `import_genotypes` and `score`, from input files to stored scores."""

import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support import (
    impute_mean,
    make_variant_table,
    needs_plink2,
    read_score_matrix,
    run_command,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_vcf,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.engine.importers import listing

SCORING_HEADER = "chr_name chr_position effect_allele other_allele effect_weight allelefrequency_effect"


def read_scores_by_model(scores):
    """Return each model's scores as a list in sample order, with None for a missing score."""
    scores_by_model = {}
    for model_name, model_scores in zip(
        scores.raw_metadata["models"], read_score_matrix(scores).tolist(), strict=True
    ):
        scores_by_model[model_name] = [None if np.isnan(score) else score for score in model_scores]
    return scores_by_model


def read_plink2_score_sums(path):
    """Return the score sums in the .sscore file at `path`."""
    return pl.read_csv(path, separator="\t", infer_schema_length=None)["SCORE1_SUM"]


@pytest.fixture(scope="module")
def example(executor, tmp_path_factory):
    """Score three samples in one run, with a small model for each matching or scoring rule."""
    directory = tmp_path_factory.mktemp("example")
    vcf_path = write_vcf(
        directory / "a.vcf",
        "007 7 NA",
        "1 10 rs10 G A GT 1/1 0/1 0/0",
        "1 20 rs20 A G GT 0/0 0/1 1/1",
        "1 30 rs30 C T GT 1/1 0/1 0/0",
        "1 40 rs40 A C,G GT 0/1 0/2 1/2",
        "1 50 rs50 C A GT 1/1 0/0 0/0",
        "1 50 rs50 C G GT 0/0 0/1 0/0",
        "1 60 . G A GT ./. 0/1 1/1",
        "1 70 . G A GT 0/1 0/1 1/1",
        "1 70 . A G GT 0/1 0/1 0/0",
        "1 80 . G A GT 0/1 0/1 1/1",
        "1 80 . G A GT 0/1 0/0 1/1",
        *(f"2 {pos} . G A GT 0/1 0/0 1/1" for pos in range(1, 21)),
        "X 100000 . G A GT 0/1 1/1 0/0",
        "X 5000000 . G A GT 1 . 0/1",
        "Y 5 . G A GT 1 . .",
        "MT 5 . G A GT 1 0 1",
    )
    lines_by_model = {
        "alt": [SCORING_HEADER, "1 10 A G 0.5 _"],
        "ref": [SCORING_HEADER, "1 20 A G 0.5 _"],
        "other_allele_of_alt": [SCORING_HEADER, "1 10 G A 1 _"],
        "strand": [SCORING_HEADER, "1 30 A G 0.5 _"],
        "second_alt": [SCORING_HEADER, "1 40 G A 1 _"],
        "multiallelic_ref": [SCORING_HEADER, "1 40 A C 1 _"],
        "plink2_style": ["rs40 A 1", "rs10 A 1", "rs10 G 10"],
        "one_rsid_twice": [SCORING_HEADER, "1 50 A C 1 _", "1 50 G C 10 _", "1 50 G C 10 _"],
        "missing": [SCORING_HEADER, "1 60 A G 1 0.4"],
        "stored_twice": [SCORING_HEADER, "1 70 A G 1 _"],
        "stored_twice_differently": [SCORING_HEADER, "1 80 A G 1 0.4"],
        "dominant": [f"{SCORING_HEADER} is_dominant", "1 60 A G 1 0.4 True"],
        "recessive": [f"{SCORING_HEADER} is_recessive", "1 20 A G 1 _ TRUE"],
        "per_dosage": [
            "chr_name chr_position effect_allele dosage_0_weight dosage_1_weight dosage_2_weight",
            "1 20 A -1 3 7",
        ],
        "interaction": [f"{SCORING_HEADER} is_interaction", "1 10 A G 1 _ True"],
        "big_term_missing": [
            f"rsID {SCORING_HEADER}",
            *(f". 2 {pos} A G 0.01 _" for pos in range(1, 21)),
            "rs999 3 5 A G 1.03 _",
        ],
        "other_build": ["#genome_build=GRCh38", SCORING_HEADER, "1 10 A G 1 _"],
        "par": [SCORING_HEADER, "X 100000 A G 1 0.4"],
        "x": [SCORING_HEADER, "23 5000000 A G 1 0.4"],
        "y": [SCORING_HEADER, "Y 5 A G 1 0.4"],
        "mt": [SCORING_HEADER, "MT 5 A G 1 0.4"],
        "broken": ["nothing here"],
    }
    (directory / "models").mkdir()
    for model_name, lines in lines_by_model.items():
        write_delimited(directory / "models" / f"{model_name}.txt", *lines)
    sex_path = write_delimited(directory / "sex.txt", "IID sex", "7 male")
    cohort = prs_spark.import_genotypes(
        executor, vcf_path, out=directory / "cohort", build="hg19", sex=sex_path
    )
    weights = prs_spark.import_weights(executor, directory / "models", out=directory / "weights")
    scores = prs_spark.score(executor, cohort, weights=weights, out=directory / "scores")
    matches_by_model = {row["model"]: row for row in scores.read("matches").to_dicts()}
    return SimpleNamespace(cohort=cohort, weights=weights, scores=scores, matches_by_model=matches_by_model)


def test_score_matches_hand_computed_values_for_each_rule(example):
    """A sample whose call is missing at a model's only variant has no score."""
    actual_scores = read_scores_by_model(example.scores)

    assert actual_scores == {
        "alt": [1, 0.5, 0],
        "ref": [1, 0.5, 0],
        "other_allele_of_alt": [0, 1, 2],
        "strand": [1, 0.5, 0],
        "second_alt": [0, 1, 1],
        "multiallelic_ref": [1, 1, 0],
        "plink2_style": [3, 12, 20],
        "one_rsid_twice": [2, 10, 0],
        "missing": [None, 1, 2],
        "stored_twice": [1, 1, 2],
        "stored_twice_differently": [1, None, 2],
        "dominant": [None, 1, 1],
        "recessive": [1, 0, 0],
        "per_dosage": [7, 3, -1],
        "par": [1, 2, 0],
        "x": [2, None, 1],
        "y": [1, None, 0],
        "mt": [1, 0, 1],
    }


def test_import_weights_reports_an_unparsable_file_as_a_problem(example):
    assert "broken.txt is not a scoring file" in example.weights.summary["problems"][0]


def test_score_reports_a_problem_only_for_unscorable_models(example):
    actual_model_names = {name for name, match in example.matches_by_model.items() if match["problem"]}

    assert actual_model_names == {"big_term_missing", "interaction", "other_build"}


def test_score_reports_overlap_and_largest_missing_terms_when_overlap_is_low(example):
    actual_match = example.matches_by_model["big_term_missing"]

    assert "Largest missing terms: rs999" in actual_match["problem"]
    assert actual_match["variant_share"] == pytest.approx(20 / 21)
    assert actual_match["variance_share"] == pytest.approx(20e-4 / (20e-4 + 1.03**2), rel=1e-4)


def test_score_names_both_builds_when_a_model_is_on_another_build(example):
    actual_problem = example.matches_by_model["other_build"]["problem"]

    assert "another genome build (GRCh38; the cohort's is GRCh37)" in actual_problem


def test_score_counts_strand_flips_and_allele_swaps(example):
    assert example.matches_by_model["strand"]["flipped"] == 1
    assert example.matches_by_model["ref"]["swapped"] == 1


def test_score_applies_and_records_male_x_and_min_overlap(executor, example, tmp_path):
    scores = prs_spark.score(
        executor, example.cohort, weights=example.weights, male_x=1, min_overlap=0, out=tmp_path / "s.tsv.gz"
    )

    actual_table = pl.read_csv(tmp_path / "s.tsv.gz", separator="\t", schema_overrides={"IID": pl.String})
    assert actual_table.select("IID", "x", "par", "big_term_missing").rows() == [
        ("007", 1, 1, 0.2),
        ("7", 0.4, 2, 0),
        ("NA", 1, 0, 0.4),
    ]
    assert actual_table.select("missing", "dominant", "y").rows() == [(0.8, 0.64, 1), (1, 1, 0.4), (2, 1, 0)]
    assert scores.manifest.provenance["options"]["male_x"] == 1


def test_score_rejects_missing_calls_in_a_small_cohort_without_frequencies(executor, example, tmp_path):
    model_path = write_delimited(tmp_path / "w.txt", SCORING_HEADER, "1 60 A G 1 _")

    with pytest.raises(InputError, match="--frequencies"):
        prs_spark.score(executor, example.cohort, weights=model_path, min_overlap=0, out=tmp_path / "s")

    assert not (tmp_path / "s").exists()


def test_score_imputes_missing_calls_from_a_frequency_file(executor, example, tmp_path):
    model_path = write_delimited(tmp_path / "w.txt", SCORING_HEADER, "1 60 A G 1 _")
    frequencies_path = write_delimited(
        tmp_path / "a.afreq", "#CHROM POS ID REF ALT ALT_FREQS", "1 60 . A G 0.7"
    )

    scores = prs_spark.score(
        executor,
        example.cohort,
        weights=model_path,
        min_overlap=0,
        frequencies=frequencies_path,
        out=tmp_path / "s",
    )

    assert read_scores_by_model(scores)["w"] == pytest.approx([0.6, 1, 2])


def test_export_requires_a_model_name_when_the_weights_have_several(executor, example, tmp_path):
    with pytest.raises(InputError, match="Name one with --model"):
        prs_spark.export(executor, example.weights, out=tmp_path / "w.txt")


def test_export_preserves_the_term_types_of_a_model(executor, example, tmp_path):
    model_names = ["dominant", "per_dosage", "plink2_style"]
    expected_scores = read_scores_by_model(example.scores)

    exported_paths = [
        prs_spark.export(executor, example.weights, model=name, out=tmp_path / f"{name}.txt.gz").label
        for name in model_names
    ]
    scores = prs_spark.score(executor, example.cohort, weights=exported_paths, out=tmp_path / "s")

    assert read_scores_by_model(scores) == {name: expected_scores[name] for name in model_names}


@pytest.mark.parametrize("route", ["executor", "spark_backend"])
def test_score_is_invariant_to_file_order_allele_coding_sharding_and_backend(
    request, route, small_shards, monkeypatch, tmp_path
):
    executor = request.getfixturevalue(route)
    monkeypatch.setattr(listing, "_MIN_GENOTYPES_PER_TASK", 1000)
    # Process in chunks and spill the weights to disk, as with millions of variants.
    monkeypatch.setattr("prs_spark.datasets.genotype_counts._SHARD_VARIANTS_PER_READ", 4000)
    monkeypatch.setattr("prs_spark.scoring.terms._VALUES_PER_CHUNK", 9000)
    monkeypatch.setattr("prs_spark.spill._MAX_ARRAY_MEMORY_BYTES", 0)
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, 2600, 110, missing_rate=0.02)
    weights = rng.normal(size=(2600, 17))
    weights[rng.random(2600) < 0.05] = 0
    variants = pl.concat(
        make_variant_table(variant_count, chrom, start_index)
        for variant_count, chrom, start_index in [
            (5, "1", 0),
            (5, "MT", 5),
            (1290, "1", 10),
            (1300, "chr2", 1300),
        ]
    )
    is_swapped = rng.random(2600) < 0.5
    file_variants = variants.with_columns(
        a1=np.where(is_swapped, "G", "A"), a2=np.where(is_swapped, "A", "G")
    )
    file_dosages = np.where(is_swapped[:, None], 2 - dosages, dosages)
    chr2_variant_order = 1300 + rng.permutation(1300)
    chr2_sample_order = rng.permutation(110)
    write_bed(tmp_path / "chr1", file_dosages[:1300], file_variants[:1300])
    write_bed(
        tmp_path / "chr2",
        file_dosages[chr2_variant_order][:, chr2_sample_order],
        file_variants[chr2_variant_order],
        [f"s{index}" for index in chr2_sample_order],
    )
    weight_table = variants.select("id", "a1").hstack(pl.DataFrame(weights))
    weight_table[rng.permutation(2600)].write_csv(tmp_path / "w.csv")

    cohort = prs_spark.import_genotypes(executor, tmp_path / "chr*.bed", out=tmp_path / "cohort")
    scores = prs_spark.score(executor, cohort, weights=tmp_path / "w.csv", out=tmp_path / "scores")

    weights[5:10] /= 2  # MT is haploid
    expected_scores = weights.T @ impute_mean(dosages)
    assert abs(read_score_matrix(scores) - expected_scores).max() < 1e-5 * expected_scores.std(axis=1).min()
    actual_variants = cohort.read("variants").sort("pos")
    np.testing.assert_allclose(actual_variants["frequency"], np.nanmean(file_dosages, axis=1) / 2)
    np.testing.assert_allclose(
        actual_variants["missingness"], np.isnan(file_dosages).mean(axis=1), atol=1e-12
    )
    selected_indices = np.flatnonzero(rng.random(2600) < 0.5)
    selected_variants = cohort.read("variants", ["variant"], {"variant": selected_indices})
    assert sorted(selected_variants["variant"]) == selected_indices.tolist()


def test_scores_stay_consistent_through_append_update_and_removal(executor, small_shards, tmp_path):
    rng = np.random.default_rng(1)
    dosages = simulate_dosages(rng, 110, 160, missing_rate=0.03)
    weights = rng.normal(size=(2, 110))
    variants = make_variant_table(110)
    iids = [f"s{index}" for index in range(160)]
    first_batch_path = write_bed(tmp_path / "first", dosages[:105, :100], variants[:105], iids[:100])
    swapped_variants = variants[5:].with_columns(a1=pl.lit("G"), a2=pl.lit("A"))
    second_batch_path = write_bed(
        tmp_path / "second", 2 - dosages[5:, 100:][::-1], swapped_variants.reverse(), iids[100:]
    )
    model_paths = [write_weights(tmp_path / f"m{index}.txt", variants, weights[index]) for index in (0, 1)]
    dosages[:5, 100:] = dosages[105:, :100] = np.nan
    first_batch_means = np.nanmean(dosages[:105, :100], axis=1, keepdims=True)
    expected_scores = weights[:, :105] @ np.where(np.isnan(dosages[:105]), first_batch_means, dosages[:105])
    cohort_path, scores_path = tmp_path / "cohort", tmp_path / "scores"
    # A few samples lack calls for a quarter of the score's variance.
    score_cohort = partial(prs_spark.score, executor, cohort_path, min_overlap=0.5)
    prs_spark.import_genotypes(executor, first_batch_path, out=cohort_path)
    score_cohort(weights=model_paths[0], out=scores_path, update=True)

    # An append rewrites no stored file, and cannot be repeated.
    mtimes_by_path = {path: path.stat().st_mtime_ns for path in cohort_path.rglob("*.parquet")}
    cohort = prs_spark.import_genotypes(executor, second_batch_path, out=cohort_path, append=True)
    assert cohort.summary["last_batch"] == {"samples": 60, "new_variants": 5, "lacking_variants": 5}
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes_by_path.items())
    with pytest.raises(InputError, match="already in"):
        prs_spark.import_genotypes(executor, second_batch_path, out=cohort_path, append=True)

    # An update computes only the new scores, and requires the stored models with unchanged weights.
    with pytest.raises(InputError, match="--weights lacks m0"):
        score_cohort(weights=model_paths[1], out=scores_path, update=True)
    updated_scores = score_cohort(weights=model_paths, out=scores_path, update=True)
    assert updated_scores.summary["computed_scores"] == 60 * 2 + 100
    np.testing.assert_allclose(read_score_matrix(updated_scores), expected_scores, atol=1e-12)
    changed_model_path = write_weights(tmp_path / "m1.txt", variants, -weights[1])
    with pytest.raises(InputError, match="other weights"):
        score_cohort(weights=changed_model_path, out=scores_path, update=True)

    # `all_variants` adds the variants that only the second batch has.
    all_variant_scores = score_cohort(weights=model_paths[0], all_variants=True, out=tmp_path / "all")
    np.testing.assert_allclose(
        read_score_matrix(all_variant_scores)[0],
        expected_scores[0] + weights[0, 105:] @ impute_mean(dosages[105:]),
        atol=1e-12,
    )

    # A removal purges the samples' IDs, and rewrites or deletes their shards.
    removal_list_path = write_delimited(tmp_path / "removal_list.txt", "s3", *iids[100:])
    for dataset_path in (cohort_path, scores_path):
        dataset = prs_spark.remove_samples(executor, dataset_path, samples=removal_list_path)
        assert dataset.summary["samples"] == 99
        stored_frames = [pl.read_parquet(path) for path in dataset_path.rglob("part=*/**/*.parquet")]
        assert not any("s3" in frame["iid"] for frame in stored_frames if "iid" in frame.columns)
        assert not any('"s3"' in path.read_text().replace("\\", "") for path in dataset_path.rglob("*.json"))
    actual_shards = {path.name for path in cohort_path.rglob("shard=*") if any(path.glob("*.parquet"))}
    assert actual_shards == {"shard=1", "shard=2", "shard=5"}

    # Missing calls are then imputed from all remaining samples, regardless of `keep`.
    keep_path = write_delimited(tmp_path / "keep", "s70", "s4")
    subset_scores = score_cohort(weights=model_paths[0], keep=keep_path, out=tmp_path / "subset")
    remaining_means = np.nanmean(np.delete(dosages[:105, :100], 3, axis=1), axis=1, keepdims=True)
    imputed_dosages = np.where(np.isnan(dosages[:105]), remaining_means, dosages[:105])
    np.testing.assert_allclose(
        read_score_matrix(subset_scores)[0], weights[0, :105] @ imputed_dosages[:, [4, 70]], atol=1e-12
    )


@needs_plink2
@pytest.mark.skipif(not shutil.which("tabix"), reason="tabix is not installed")
def test_score_matches_plink2_on_dosages_from_an_indexed_vcf(executor, monkeypatch, tmp_path):
    monkeypatch.setattr(listing, "_MIN_GENOTYPES_PER_TASK", 1000)
    rng = np.random.default_rng(2)
    dosages = np.rint(rng.beta(0.3, 0.5, (300, 60)) * 254) / 127
    weights = rng.normal(size=300)
    records = []
    for index, variant_dosages in enumerate(dosages):
        chrom, pos = 1 + index // 200, 1 + index // 2
        ref = "ATTT" if index % 2 else "G"
        records.append(f"{chrom} {pos} v{index} {ref} A DS {' '.join(map(str, variant_dosages))}")
    run_command(
        "bgzip", write_vcf(tmp_path / "a.vcf", " ".join(f"s{index}" for index in range(60)), *records)
    )
    vcf_path = tmp_path / "a.vcf.gz"
    run_command("tabix", vcf_path)
    model_path = write_delimited(
        tmp_path / "w.txt", *(f"v{index} A {weight}" for index, weight in enumerate(weights))
    )
    run_command(
        "plink2",
        "--vcf",
        vcf_path,
        "dosage=DS",
        "--score",
        model_path,
        "cols=+scoresums",
        "--out",
        tmp_path / "p",
    )

    cohort = prs_spark.import_genotypes(executor, vcf_path, out=tmp_path / "cohort", compression="none")
    scores = prs_spark.score(executor, cohort, weights=model_path, out=tmp_path / "scores")

    assert len(list((tmp_path / "cohort/genotypes").rglob("*.parquet"))) >= 3
    actual_scores = read_score_matrix(scores)[0]
    np.testing.assert_allclose(actual_scores, read_plink2_score_sums(tmp_path / "p.sscore"), atol=2e-3)
    np.testing.assert_allclose(actual_scores, weights @ dosages, atol=1e-10)
    mean_dosages = dosages.mean(axis=1)
    expected_info = dosages.var(axis=1) / (mean_dosages * (1 - mean_dosages / 2))
    np.testing.assert_allclose(cohort.read("variants").sort("variant")["info"], expected_info)


def test_score_of_a_public_model_is_equal_for_vcf_and_phased_and_unphased_bgen(executor, public, tmp_path):
    data_directory = public / "1000g"
    weights = prs_spark.import_weights(
        executor, data_directory / "PGS001229_hmPOS_GRCh38.normalised.txt.gz", out=tmp_path / "w"
    )
    sample_path = data_directory / "tiny1000G.sample"

    scores_by_file = []
    for index, file_name in enumerate(["tiny1000G.vcf.gz", "phased.bgen", "unphased.bgen"]):
        cohort = prs_spark.import_genotypes(
            executor, data_directory / file_name, sample=sample_path, out=tmp_path / f"c{index}"
        )
        scores = prs_spark.score(executor, cohort, weights=weights, min_overlap=0, out=tmp_path / f"s{index}")
        scores_by_file.append(read_score_matrix(scores)[0])

    vcf_scores, phased_scores, unphased_scores = scores_by_file
    assert len(vcf_scores) == 3202
    assert vcf_scores.std() > 0.1
    np.testing.assert_allclose(phased_scores, unphased_scores, atol=1e-12)
    np.testing.assert_allclose(vcf_scores[:-1], phased_scores[:-1], atol=1e-12)
    # The files differ for the last sample, whose 21 heterozygous calls on X are homozygous in BGEN.
    assert vcf_scores[-1] == pytest.approx(phased_scores[-1], abs=1e-5)


@needs_plink2
def test_score_matches_plink2_on_a_public_pgen_of_every_ploidy(executor, public, tmp_path):
    pgen_prefix = public / "genotypes/pgen/all_ploidy"
    cohort = prs_spark.import_genotypes(executor, pgen_prefix, out=tmp_path / "cohort")
    variants = cohort.read("variants").filter(
        pl.col("id").is_unique(), pl.col("chrom") != "Y", pl.col("excluded").is_null()
    )
    assert {"X", "MT"} <= set(variants["chrom"])
    model_lines = [
        f"{variant_id} {effect_allele} {1 + index % 7}"
        for index, (variant_id, effect_allele) in enumerate(variants.select("id", "effect_allele").rows())
    ]
    model_path = write_delimited(tmp_path / "w.txt", *model_lines)
    run_command(
        "plink2",
        "--pfile",
        pgen_prefix,
        "vzs",
        "--score",
        model_path,
        "cols=+scoresums",
        "--out",
        tmp_path / "p",
    )

    scores = prs_spark.score(executor, cohort, weights=model_path, out=tmp_path / "scores")

    expected_scores = read_plink2_score_sums(tmp_path / "p.sscore")
    np.testing.assert_allclose(read_score_matrix(scores)[0], expected_scores, rtol=1e-5)
