"""Tests that gVCFs and variant-only VCFs give the scores of the genotypes that they imply."""

import shutil

import numpy as np
import polars as pl
import pytest
from sequence_support import (
    simulate_reference_genome,
    simulate_snps,
    write_fasta,
    write_sequencing_vcf,
    write_single_sample_vcf,
)
from support import (
    read_cohort_dosages,
    read_genotype_file,
    read_score_matrix,
    simulate_drifted_frequencies,
    write_bed,
    write_weights,
)

import prs_spark
from prs_spark import InputError

FAILED_FILTER_QUALITY = "LowQual 60 30"  # FILTER, GQ and DP


class SequencingStudy:
    """Six samples at 600 SNPs, with a FASTA file, a scoring file and a reference panel of two ancestries.

    `sites` and `dosages` count the ALT allele. `model_sites` has the scoring file's alleles, whose effect
    allele is REF where `is_effect_ref`.
    """

    def __init__(self, directory):
        rng = np.random.default_rng(0)
        self.directory = directory
        self.genome = simulate_reference_genome(rng)
        self.sites = simulate_snps(rng, self.genome, 600)
        frequencies_by_ancestry = 0.6 * simulate_drifted_frequencies(rng, 600, 0.15, 2)
        self.alt_frequencies = frequencies_by_ancestry[:, 0]
        self.dosages = rng.binomial(2, self.alt_frequencies[:, None], (600, 6)).astype(float)
        self.weights = rng.normal(size=600)
        self.is_effect_ref = rng.random(600) < 0.5
        self.model_sites = self.sites.with_columns(
            a1=self.sites["a2"].zip_with(pl.Series(self.is_effect_ref), self.sites["a1"]),
            a2=self.sites["a1"].zip_with(pl.Series(self.is_effect_ref), self.sites["a2"]),
        )
        effect_frequencies = np.where(self.is_effect_ref, 1 - self.alt_frequencies, self.alt_frequencies)
        self.model_path = write_weights(
            directory / "w.txt", self.model_sites, self.weights, allelefrequency_effect=effect_frequencies
        )
        panel_dosages = rng.binomial(2, frequencies_by_ancestry.repeat(60, axis=1))
        self.panel_path = write_bed(directory / "panel", panel_dosages, self.sites)
        self.fasta_path = write_fasta(directory / "ref.fa", self.genome)

    def compute_scores(self, alt_dosages):
        """Return the scores of `alt_dosages` `(variants, samples)`, imputing NaN at `alt_frequencies`."""
        imputed_dosages = np.where(np.isnan(alt_dosages), 2 * self.alt_frequencies[:, None], alt_dosages)
        return self.weights @ np.where(self.is_effect_ref[:, None], 2 - imputed_dosages, imputed_dosages)

    def write_vcf(self, vcf_type, sample_index, quality_overrides=None):
        """Write a single-sample VCF of `vcf_type`, whose sample ID is "p" followed by `sample_index`."""
        return write_single_sample_vcf(
            self.directory / f"{vcf_type}{sample_index}.vcf",
            vcf_type,
            f"p{sample_index}",
            self.genome,
            self.sites,
            self.dosages[:, sample_index],
            quality_overrides,
        )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Simulate the study that the tests share."""
    return SequencingStudy(tmp_path_factory.mktemp("sequences"))


def test_score_and_percentile_are_equal_for_all_sites_vcf_gvcf_and_variant_only_vcf(
    executor, study, tmp_path
):
    quality_overrides = {
        3: FAILED_FILTER_QUALITY,
        40: "PASS 5 30",
        41: "PASS 60 2",
        77: FAILED_FILTER_QUALITY,
        300: "PASS 0 0",
    }
    panel = prs_spark.import_genotypes(executor, study.panel_path, out=tmp_path / "panel")
    labels = pl.DataFrame({"IID": [f"s{index}" for index in range(120)], "group": np.repeat(["a", "b"], 60)})
    options_by_vcf_type = {
        "all": {},
        "gvcf": {"fasta": study.fasta_path},
        "variants": {"fasta": study.fasta_path, "absent_is_reference": True},
    }

    rows_by_vcf_type = {}
    for vcf_type, options in options_by_vcf_type.items():
        directory = tmp_path / vcf_type
        vcf_path = study.write_vcf(vcf_type, 0, quality_overrides)
        cohort = prs_spark.import_genotypes(
            executor, vcf_path, min_gq=20, min_dp=8, out=directory / "c", **options
        )
        ancestry = prs_spark.ancestry(
            executor, cohort, reference=panel, labels=labels, pcs=2, out=directory / "a"
        )
        scores = prs_spark.score(
            executor, cohort, weights=study.model_path, ancestry=ancestry, out=directory / "s"
        )
        rows_by_vcf_type[vcf_type] = scores.read("scores").select("score", "percentile", "coverage").row(0)

    expected_dosages = study.dosages.copy()
    expected_dosages[list(quality_overrides), 0] = np.nan
    assert rows_by_vcf_type["all"][0] == pytest.approx(study.compute_scores(expected_dosages)[0])
    assert rows_by_vcf_type["gvcf"] == pytest.approx(rows_by_vcf_type["all"])
    assert rows_by_vcf_type["variants"] == pytest.approx(rows_by_vcf_type["all"])


def test_sequenced_cohort_stays_consistent_through_append_removal_upgrade_and_export(
    spark, study, tmp_path, force_distributed_plan, monkeypatch
):
    force_distributed_plan()
    monkeypatch.setattr("prs_spark.datasets.shard_scan.MAX_SHARD_SAMPLES", 4)
    monkeypatch.setattr("prs_spark.datasets.implied_calls._MAX_CHUNK_VARIANTS", 128)
    monkeypatch.setattr("prs_spark.datasets.implied_calls._MAX_DRIVER_ROWS", 0)
    monkeypatch.setattr("prs_spark.datasets.implied_calls._SECONDS_PER_ROW", 1)
    quality_overrides = dict.fromkeys(range(0, 600, 50), FAILED_FILTER_QUALITY)
    vcf_paths = [
        study.write_vcf("gvcf", 0, quality_overrides),
        *(study.write_vcf("variants" if index % 2 else "gvcf", index) for index in range(1, 5)),
    ]
    options = {"fasta": study.fasta_path, "absent_is_reference": True, "out": tmp_path / "c"}
    expected_dosages = study.dosages.copy()
    expected_dosages[list(quality_overrides), 0] = np.nan
    expected_scores = study.compute_scores(expected_dosages)

    cohort = prs_spark.import_genotypes(spark, vcf_paths, **options)
    is_stored = (study.dosages[:, :5] > 0).any(axis=1)
    np.testing.assert_array_equal(read_cohort_dosages(cohort), expected_dosages[is_stored, :5])
    assert cohort.summary["read"]["samples"] == "3 from a gVCF, 2 from a variant-only VCF"
    scores = prs_spark.score(spark, cohort, weights=study.model_path, out=tmp_path / "s")
    np.testing.assert_allclose(read_score_matrix(scores)[0], expected_scores[:5])

    prs_spark.import_genotypes(spark, study.write_vcf("gvcf", 5), append=True, **options)
    prs_spark.remove_samples(spark, cohort, samples=["p1"])
    cohort = prs_spark.upgrade(spark, cohort)
    assert 1 not in cohort.read("reference_calls")["sample"]
    scores = prs_spark.score(spark, cohort, weights=study.model_path, out=tmp_path / "s", update=True)
    np.testing.assert_allclose(read_score_matrix(scores)[0], np.delete(expected_scores, 1))

    prs_spark.export(spark, cohort, out=tmp_path / "g.bed")
    remaining_dosages = np.delete(expected_dosages, 1, axis=1)
    is_stored = (remaining_dosages > 0).any(axis=1)  # the private variants of p1 are erased
    is_stored |= (study.dosages > 0).any(axis=1) & (study.dosages[:, 1] == 0)
    _, exported_dosages = read_genotype_file(tmp_path / "g.bed")
    np.testing.assert_array_equal(exported_dosages, remaining_dosages[is_stored])

    loci = study.sites.filter(is_stored).select(pl.format("{}:{}", "chrom", "pos")).to_series().to_list()
    dosage_rows = pl.DataFrame(cohort.dosages(loci, keep=["p0", "p5"]).toArrow()).sort("chrom", "pos", "iid")
    actual_dosages = dosage_rows["dosage"].to_numpy().reshape(-1, 2)
    np.testing.assert_array_equal(actual_dosages, expected_dosages[is_stored][:, [0, 5]])


def test_explain_reproduces_an_imputed_score_without_the_shards_of_other_samples(
    executor, study, tmp_path, monkeypatch
):
    """A missing call is imputed at the first batch's frequency. A variant without calls there is excluded."""
    monkeypatch.setattr("prs_spark.datasets.shard_scan.MAX_SHARD_SAMPLES", 4)
    monkeypatch.setattr("prs_spark.datasets.cohort_tables.MIN_FREQUENCY_SAMPLES", 5)
    model_path = write_weights(tmp_path / "w.txt", study.sites, study.weights)
    first_batch_failures = dict.fromkeys(range(0, 600, 40), FAILED_FILTER_QUALITY)
    p5_failures = dict.fromkeys(range(1, 600, 30), FAILED_FILTER_QUALITY)
    options = {"fasta": study.fasta_path, "out": tmp_path / "c"}
    first_batch_paths = [study.write_vcf("gvcf", index, first_batch_failures) for index in range(5)]
    prs_spark.import_genotypes(executor, first_batch_paths, **options)
    cohort = prs_spark.import_genotypes(
        executor, study.write_vcf("gvcf", 5, p5_failures), append=True, **options
    )
    expected_dosages = study.dosages[:, 5].copy()
    expected_dosages[list(p5_failures)] = study.dosages[list(p5_failures), :5].mean(axis=1)
    expected_dosages[list(first_batch_failures)] = 0
    expected_score = study.weights @ expected_dosages
    scores = prs_spark.score(executor, cohort, weights=model_path, out=tmp_path / "s")
    assert read_score_matrix(scores)[0][5] == pytest.approx(expected_score)
    for shard_id in (0, 1):
        shard_directories = list((tmp_path / "c/genotypes").glob(f"**/shard={shard_id}"))
        assert shard_directories
        for shard_directory in shard_directories:
            shutil.rmtree(shard_directory)

    explanation = prs_spark.explain(
        executor, tmp_path / "c", weights=model_path, sample_id="p5", out=tmp_path / "page"
    )

    assert explanation.table["score"][0] == pytest.approx(expected_score)


@pytest.mark.parametrize("is_array_first", [True, False])
def test_sequenced_batches_merge_with_an_array_batch_whose_a1_is_ref_or_alt(
    spark, study, tmp_path, is_array_first
):
    effect_dosages = np.where(study.is_effect_ref[:, None], 2 - study.dosages, study.dosages)
    array_path = write_bed(tmp_path / "array", effect_dosages[:500, :4], study.model_sites[:500])
    batches = [(study.write_vcf("gvcf", index), {"fasta": study.fasta_path}) for index in (4, 5)]
    batches.insert(0 if is_array_first else 1, (array_path, {}))
    scored_variants = slice(500 if is_array_first else 600)
    expected_scores = study.weights[scored_variants] @ effect_dosages[scored_variants, 4:]

    def score_sequenced_samples():
        scores = prs_spark.score(
            spark, tmp_path / "c", weights=study.model_path, out=tmp_path / "s", overwrite=True
        )
        return scores.read("scores").filter(pl.col("iid").str.starts_with("p")).sort("iid")["score"].to_list()

    for batch_index, (path, options) in enumerate(batches):
        cohort = prs_spark.import_genotypes(
            spark, path, append=batch_index > 0, out=tmp_path / "c", **options
        )
    assert score_sequenced_samples() == pytest.approx(expected_scores)

    # At this site the array counts REF, and both sequenced samples are homozygous for it.
    site_index = int(np.flatnonzero(study.is_effect_ref & ~study.dosages[:, 4:].any(axis=1))[0])
    chrom, pos, _, _, ref = study.sites.row(site_index)
    (actual_call,) = cohort.dosages([f"{chrom}:{pos}"], keep=["p5"]).collect()
    assert (actual_call.effect_allele, actual_call.dosage) == (ref, 2)

    prs_spark.remove_samples(spark, cohort, samples=[f"s{index}" for index in range(4)])
    assert score_sequenced_samples() == pytest.approx(expected_scores)


def test_implied_reference_calls_exclude_an_appended_third_allele_and_y_in_females(spark, tmp_path):
    options = {
        "fasta": write_fasta(tmp_path / "a.fa", dict.fromkeys("1Y", "A" * 900)),
        "absent_is_reference": True,
        "sex": pl.DataFrame({"IID": list("abc"), "sex": [1, 2, 2]}),
        "out": tmp_path / "c",
    }
    male_path = write_sequencing_vcf(
        tmp_path / "a.vcf", "a", "chr1 500 A C . . GT 0/1", "chrY 100 A G . . GT 1"
    )
    female_paths = [
        write_sequencing_vcf(
            tmp_path / f"{iid}.vcf", iid, f"chr1 500 A {alt} . . GT 1/1", "chrY 700 A G . . GT 0/1"
        )
        for iid, alt in [("b", "C"), ("c", "T")]
    ]
    site = pl.DataFrame({"chrom": ["1"], "pos": 500, "id": "rs1", "a1": "A", "a2": "C"})
    model_path = write_weights(tmp_path / "w.txt", site, np.ones(1), allelefrequency_effect=np.array([0.9]))

    prs_spark.import_genotypes(spark, [male_path, female_paths[0]], **options)
    cohort = prs_spark.import_genotypes(spark, female_paths[1], append=True, **options)
    scores = prs_spark.score(spark, cohort, weights=model_path, out=tmp_path / "s")

    assert read_score_matrix(scores).tolist() == [[1, 0, 0]]
    actual_y_dosages = {row.iid: row.dosage for row in cohort.dosages(["Y:100"]).collect()}
    assert actual_y_dosages == {"a": 2, "b": None, "c": None}


def test_merged_vcf_is_scored_only_with_absent_is_reference_and_fasta(executor, study, tmp_path):
    has_record = (study.dosages > 0).any(axis=1)
    calls = np.array(["./.:.", "0/1:40", "1/1:40"])[study.dosages.astype(int)]
    low_gq_index = np.flatnonzero(study.dosages[:, 2] == 1)[0]
    calls[low_gq_index, 2] = "0/1:3"
    listed_sites = study.sites.filter(has_record).rows()
    records = [
        f"chr{chrom} {pos} {ref} {alt} . . GT:GQ {' '.join(site_calls)}"
        for (chrom, pos, _, alt, ref), site_calls in zip(listed_sites, calls[has_record], strict=True)
    ]
    vcf_path = write_sequencing_vcf(tmp_path / "m.vcf", "a b c d e f", *records)

    with pytest.raises(InputError, match=r"merge of variant-only.*--absent-is-reference"):
        prs_spark.import_genotypes(executor, vcf_path, out=tmp_path / "c")
    cohort = prs_spark.import_genotypes(
        executor, vcf_path, absent_is_reference=True, min_gq=10, out=tmp_path / "c"
    )
    with pytest.raises(InputError, match=f"no record of {(~has_record).sum()} of the variants.*Add --fasta"):
        prs_spark.score(executor, cohort, weights=study.model_path, out=tmp_path / "s")
    scores = prs_spark.score(
        executor, cohort, weights=study.model_path, fasta=study.fasta_path, out=tmp_path / "s"
    )

    expected_dosages = study.dosages.copy()
    expected_dosages[low_gq_index, 2] = np.nan
    np.testing.assert_allclose(read_score_matrix(scores)[0], study.compute_scores(expected_dosages))


def test_absent_is_reference_keeps_the_missing_calls_of_a_joint_vcf(executor, tmp_path):
    records = [f"chr1 {pos} A G . . GT:DP 0/0:9 0/0:0 ./.:. 0/1:9 0/0:9" for pos in (10, 20)]
    vcf_path = write_sequencing_vcf(tmp_path / "j.vcf", "a b c d e", *records)

    cohort = prs_spark.import_genotypes(executor, vcf_path, absent_is_reference=True, out=tmp_path / "c")

    np.testing.assert_array_equal(read_cohort_dosages(cohort)[0], [0, np.nan, np.nan, 1, 0])


def test_score_counts_ref_at_indels_and_third_alleles_on_the_spark_backend(spark_backend, tmp_path):
    fasta_path = write_fasta(tmp_path / "r.fa", {"1": "ACGTTTACGACGTACGGATC" * 3})
    records = ["chr1 7 A G . . GT 0/1", "chr1 21 ACG A . . GT 1/1", "chr1 49 G GCC . . GT 0/1"]
    vcf_path = write_sequencing_vcf(tmp_path / "p.vcf", "p", *records)
    weight_rows = [
        ("A", "AGG", 1, 1),  # only an insertion matches the genome: 2 copies of REF
        ("A", "T", 7, 10),  # the sample has a third allele: 1 copy of REF
        ("C", "A", 22, 100),  # within a deletion: no call
        ("G", "T", 49, 1000),  # the anchor base of an insertion: 2 copies of REF
        ("G", "GT", 3, 10_000),  # in a repeat, either allele may be REF
    ]
    model = pl.DataFrame(
        weight_rows, ["effect_allele", "other_allele", "chr_position", "effect_weight"], orient="row"
    )
    options = {"fasta": fasta_path, "absent_is_reference": True, "min_overlap": 0, "out": tmp_path / "s"}

    scores = prs_spark.score(spark_backend, vcf_path, weights=model.with_columns(chr_name=1), **options)

    assert scores.read("scores")["score"].item() == 2012
    assert scores.read("matches")["dropped"].item() == '{"several candidates": 1, "no calls": 1}'


@pytest.fixture(scope="module")
def mismatched_fasta_path(study):
    """Write a reference genome that is unrelated to the study's."""
    return write_fasta(study.directory / "other.fa", simulate_reference_genome(np.random.default_rng(1)))


@pytest.fixture(scope="module")
def gvcf_cohort(executor, study):
    """Import the gVCF of one sample."""
    gvcf_path = study.write_vcf("gvcf", 1)
    return prs_spark.import_genotypes(
        executor, gvcf_path, fasta=study.fasta_path, out=study.directory / "cohort"
    )


def test_import_rejects_a_fasta_that_differs_from_the_ref_alleles(
    executor, study, mismatched_fasta_path, tmp_path
):
    gvcf_path = study.write_vcf("gvcf", 1)

    with pytest.raises(InputError, match=r"other\.fa differs from the REF allele"):
        prs_spark.import_genotypes(executor, gvcf_path, fasta=mismatched_fasta_path, out=tmp_path / "c")

    assert not (tmp_path / "c").exists()


def test_import_rejects_two_files_with_the_same_sample_and_chromosome(executor, study, tmp_path):
    vcf_paths = [study.write_vcf("gvcf", 1), study.write_vcf("all", 1)]

    with pytest.raises(InputError, match="both hold chromosome"):
        prs_spark.import_genotypes(executor, vcf_paths, fasta=study.fasta_path, out=tmp_path / "c")


def test_import_rejects_min_gq_for_a_bed_file(executor, study, tmp_path):
    with pytest.raises(InputError, match="--min-gq is for VCFs"):
        prs_spark.import_genotypes(executor, study.panel_path, min_gq=3, out=tmp_path / "c")


def test_score_rejects_weights_on_another_build_than_a_sequenced_cohort(
    executor, study, gvcf_cohort, tmp_path
):
    shifted_sites = study.sites.with_columns(pl.col("pos") + 3)
    model_path = write_weights(tmp_path / "w.txt", shifted_sites, study.weights)

    with pytest.raises(InputError, match="another genome build"):
        prs_spark.score(executor, gvcf_cohort, weights=model_path, out=tmp_path / "s")


def test_score_rejects_a_fasta_that_differs_from_the_ref_alleles(
    executor, study, gvcf_cohort, mismatched_fasta_path, tmp_path
):
    with pytest.raises(InputError, match="differs from the REF allele"):
        prs_spark.score(
            executor, gvcf_cohort, weights=study.model_path, fasta=mismatched_fasta_path, out=tmp_path / "s"
        )
