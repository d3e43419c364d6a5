"""Tests that scores do not depend on variant representation, batching or the other samples of a merge."""

import numpy as np
import polars as pl
import pytest
from representation_support import SimulatedCohort, SimulatedLocus, get_case_count
from sequence_support import write_fasta, write_sequencing_vcf
from support import read_cohort_dosages, read_score_matrix, write_bed, write_weights

import prs_spark
from prs_spark.engine.importers import variant_assignment
from prs_spark.engine.importers.unlisted_alleles import UnlistedAlleles

MODEL_COLUMNS = ["chr_name", "chr_position", "effect_allele", "other_allele", "effect_weight"]


@pytest.fixture(scope="module")
def simulated_cohort():
    """Simulate six samples at multiallelic, MNP and repeat loci."""
    return SimulatedCohort(seed=1, locus_count=get_case_count(150), sample_count=6)


def create_models(*rows):
    """Return one model with a weight of 1 for each (pos, effect allele, other allele)."""
    return [pl.DataFrame([("1", *row, 1.0)], MODEL_COLUMNS, orient="row") for row in rows]


def get_scores_by_id(scores):
    """Return each sample's scores in model order, by IID."""
    rows = scores.read("scores").sort("model_index")
    return dict(rows.group_by("iid").agg("score").rows())


def test_score_is_exact_when_batches_use_different_variant_representations(
    executor, simulated_cohort, tmp_path
):
    options = {"fasta": simulated_cohort.write_fasta(tmp_path / "reference.fa"), "out": tmp_path / "cohort"}
    for batch_index, style in enumerate(["minimal", "joint", "atomic"]):
        vcf_path = simulated_cohort.write_joint_vcf(
            tmp_path / f"{style}.vcf", style, slice(2 * batch_index, 2 * batch_index + 2)
        )
        cohort = prs_spark.import_genotypes(executor, vcf_path, append=batch_index > 0, **options)
    models, expected_scores = zip(*map(simulated_cohort.create_model, [False, True]), strict=True)

    scores = prs_spark.score(executor, cohort, weights=list(models), out=tmp_path / "scores")

    np.testing.assert_allclose(read_score_matrix(scores), expected_scores, atol=1e-4)


@pytest.mark.parametrize("has_fasta", [False, True])
def test_score_is_exact_when_batches_omit_alt_alleles(executor, simulated_cohort, tmp_path, has_fasta):
    options = {"out": tmp_path / "cohort"}
    if has_fasta:
        options["fasta"] = simulated_cohort.write_fasta(tmp_path / "reference.fa")
    batches = [
        ("joint", slice(0, 2)),
        ("split", slice(2, 4)),
        ("joint", slice(4, 5)),
        ("atomic", slice(5, 6)),
    ]
    for batch_index, (style, sample_slice) in enumerate(batches):
        vcf_path = simulated_cohort.write_joint_vcf(
            tmp_path / f"{batch_index}.vcf", style, sample_slice, omits_alleles=batch_index > 0
        )
        cohort = prs_spark.import_genotypes(executor, vcf_path, append=batch_index > 0, **options)
    models, expected_scores = [], []
    for is_effect_ref in (False, True):
        loci = [locus for locus in simulated_cohort.loci if locus.is_triallelic_snp]
        variants = [locus.variants[index % 2] for index, locus in enumerate(loci)]
        count_alleles = (
            SimulatedLocus.count_ref_alleles if is_effect_ref else SimulatedLocus.count_alt_alleles
        )
        model_rows = [(pos, ref, alt) if is_effect_ref else (pos, alt, ref) for pos, ref, alt in variants]
        weights = np.random.default_rng(0).normal(size=len(model_rows))
        models.append(pl.concat(create_models(*model_rows)).with_columns(effect_weight=weights))
        expected_scores.append(weights @ list(map(count_alleles, loci, variants)))

    scores = prs_spark.score(executor, cohort, weights=models, out=tmp_path / "scores")

    np.testing.assert_allclose(read_score_matrix(scores), expected_scores, atol=1e-4)


def append_and_count_ref(executor, directory, first_record, later_records, **options):
    """Import two batches of three samples, and return by IID two counts of the REF allele A at position 100.

    The counts are the scores of a weight of 1 on A, with G and with T as the other allele.
    """
    background_records = [f"chr1 {pos} A C . . GT 0/0 0/1 1/1" for pos in (10, 20)]
    for batch_index, (iids, records) in enumerate([("a b c", [first_record]), ("x y z", later_records)]):
        vcf_path = write_sequencing_vcf(directory / f"{batch_index}.vcf", iids, *background_records, *records)
        cohort = prs_spark.import_genotypes(
            executor, vcf_path, append=batch_index > 0, out=directory / "cohort"
        )
    models = create_models((100, "A", "G"), (100, "A", "T"))
    models = [model.with_columns(allelefrequency_effect=0.25) for model in models]
    options |= {"min_overlap": 0, "out": directory / "scores"}
    return get_scores_by_id(prs_spark.score(executor, cohort, weights=models, **options))


@pytest.mark.parametrize(
    ("later_records", "expected_scores"),
    [
        (["A T . . GT 0/0 0/1 1/1"], [2, 1, 0]),
        (["A T . . GT ./. 0/1 1/1"], [0.5, 1, 0]),
        (["A T . . DS 0 1.5 2"], [0.5, 0.5, 0]),  # a panel may omit an allele that samples carry
        (["A G LowQual . GT 0/1 0/0 0/0", "A T . . GT 0/0 0/1 1/1"], [0.5, 1, 0]),
        (["A G . . GT ./. ./. ./.", "A T . . GT 0/0 0/1 1/1"], [0.5, 1, 0]),
        (["A G . . DS . 0.4 0.5", "A T . . DS 0.8 1.9 0.5"], [0.5, 0, 1]),
        (["A G,T . . DS 0,0 0.4,1.9 0.5,0.5"], [2, 0, 1]),
    ],
)
def test_score_does_not_impute_ref_when_the_sample_carries_another_alt_allele(
    executor, tmp_path, later_records, expected_scores
):
    later_records = [f"chr1 100 {record}" for record in later_records]

    actual_scores = append_and_count_ref(
        executor, tmp_path, "chr1 100 A G,T . . GT 0/0 0/1 1/2", later_records
    )

    np.testing.assert_allclose(
        [actual_scores[iid][0] for iid in "abcxyz"], [2, 1, 0, *expected_scores], atol=0.01
    )
    assert all(0 <= score <= 2 for scores in actual_scores.values() for score in scores)


def test_append_stores_contradictory_records_of_a_site_as_missing_in_a_small_batch(executor, tmp_path):
    vcf_path = write_sequencing_vcf(tmp_path / "0.vcf", "a b c", "chr1 100 A G,T . . GT 0/0 0/1 1/2")
    prs_spark.import_genotypes(executor, vcf_path, out=tmp_path / "cohort")
    records = [f"chr1 100 A {alt} . . GT 0/0 1/1 1/1 1/1 1/1" for alt in "GT"]
    vcf_path = write_sequencing_vcf(tmp_path / "1.vcf", "v w x y z", *records)

    cohort = prs_spark.import_genotypes(executor, vcf_path, append=True, out=tmp_path / "cohort")

    np.testing.assert_array_equal(read_cohort_dosages(cohort)[:, 3:], [[0, *[np.nan] * 4]] * 2)


def test_all_variants_counts_ref_when_batches_have_disjoint_alt_alleles(executor, tmp_path):
    records = [f"chr1 100 A {alt} . . GT 0/0 0/1 1/1" for alt in "GT"]

    actual_scores = append_and_count_ref(executor, tmp_path, records[0], records[1:], all_variants=True)

    assert actual_scores == {
        iid: [ref_count] * 2 for iid, ref_count in zip("abcxyz", [2, 1, 0] * 2, strict=True)
    }


def test_score_counts_ref_or_raises_when_batches_were_stored_without_unlisted_alleles(
    executor, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        variant_assignment, "find_unlisted_alleles", lambda *_: UnlistedAlleles.create_empty()
    )
    records = ["chr1 100 A G,T . . GT 0/0 0/1 1/2", "chr1 100 A T . . GT 0/0 0/1 1/1"]

    actual_scores = append_and_count_ref(executor, tmp_path, records[0], records[1:])
    assert actual_scores == {
        iid: [ref_count] * 2 for iid, ref_count in zip("abcxyz", [2, 1, 0] * 2, strict=True)
    }

    vcf_path = write_sequencing_vcf(tmp_path / "2.vcf", "u v", "chr1 100 A G . . GT 0/0 1/1")
    cohort = prs_spark.import_genotypes(executor, vcf_path, append=True, out=tmp_path / "cohort")
    with pytest.raises(prs_spark.InputError, match=r"position 100.*Import the batches again"):
        prs_spark.score(executor, cohort, weights=create_models((100, "A", "G")), out=tmp_path / "rejected")


@pytest.mark.parametrize("iids", ["a b", "a"])
def test_import_requires_keep_filtered_when_every_record_fails_filter(executor, tmp_path, iids):
    calls = " ".join(["0/1", "0/0"][: len(iids.split())])
    vcf_path = write_sequencing_vcf(tmp_path / "failed.vcf", iids, f"chr1 10 A G LowQual . GT {calls}")
    options = {"fasta": write_fasta(tmp_path / "a.fa", {"1": "A" * 90}), "out": tmp_path / "cohort"}

    with pytest.raises(prs_spark.InputError, match=r"Every record of .*failed\.vcf failed a FILTER"):
        prs_spark.import_genotypes(executor, vcf_path, **options)
    cohort = prs_spark.import_genotypes(executor, vcf_path, keep_filtered=True, **options)

    assert read_cohort_dosages(cohort)[0, 0] == 1


def test_score_is_exact_when_gvcfs_are_imported_in_batches(executor, simulated_cohort, tmp_path):
    options = {"fasta": simulated_cohort.write_fasta(tmp_path / "reference.fa"), "out": tmp_path / "cohort"}
    gvcf_paths = [simulated_cohort.write_gvcf(tmp_path / f"{index}.g.vcf", index) for index in range(6)]
    prs_spark.import_genotypes(executor, gvcf_paths[:1], **options)
    cohort = prs_spark.import_genotypes(executor, gvcf_paths[1:], append=True, **options)
    models, expected_scores = zip(*map(simulated_cohort.create_model, [False, True]), strict=True)

    scores = prs_spark.score(executor, cohort, weights=list(models), out=tmp_path / "scores")

    np.testing.assert_allclose(read_score_matrix(scores), expected_scores, atol=1e-4)
    assert "g.vcf" not in str(cohort.manifest)


@pytest.mark.parametrize("is_sequenced", [False, True])
def test_score_counts_an_appended_third_allele_when_the_first_batch_is_a_bed_with_ref_as_a1(
    executor, tmp_path, is_sequenced
):
    sites = pl.DataFrame({"chrom": "1", "pos": [100, 150], "id": ["rs1", "rs2"], "a1": "A", "a2": "G"})
    bed_path = write_bed(tmp_path / "array", [[0, 1, 2]] * 2, sites, sample_ids=["gg", "ag", "aa"])
    prs_spark.import_genotypes(executor, bed_path, out=tmp_path / "cohort")
    options = {"append": True, "out": tmp_path / "cohort"}
    if is_sequenced:
        options |= {"fasta": write_fasta(tmp_path / "a.fa", {"1": "A" * 200}), "absent_is_reference": True}
        vcf_paths = [
            write_sequencing_vcf(
                tmp_path / "tt.vcf", "tt", "chr1 100 A T . . GT 1/1", "chr1 150 A G . . GT 0/1"
            )
        ]
        prs_spark.import_genotypes(executor, vcf_paths, **options)
        vcf_paths = [write_sequencing_vcf(tmp_path / "gt.vcf", "gt", "chr1 100 A G,T . . GT 1/2")]
    else:
        vcf_paths = [write_sequencing_vcf(tmp_path / "joint.vcf", "tt gt", "chr1 100 A G,T . . GT 2/2 1/2")]
    cohort = prs_spark.import_genotypes(executor, vcf_paths, **options)
    models = create_models((100, "A", "G"), (100, "G", "A"))

    actual_scores = get_scores_by_id(
        prs_spark.score(executor, cohort, weights=models, out=tmp_path / "scores")
    )

    assert actual_scores == {"aa": [2, 0], "ag": [1, 1], "gg": [0, 2], "tt": [0, 0], "gt": [0, 1]}


def test_merged_vcf_site_is_missing_only_for_the_sample_with_a_deletion_or_failed_call(executor, tmp_path):
    vcf_path = write_sequencing_vcf(
        tmp_path / "merged.vcf",
        "deleted reference uncalled",
        "chr1 10 AAA A . . GT:GQ 0/1:50 ./.:. 0/1:1",
        "chr1 30 A G . . GT:GQ ./.:. 0/1:50 ./.:.",
    )
    options = {
        "fasta": write_fasta(tmp_path / "a.fa", {"1": "C" * 9 + "A" * 90}),
        "absent_is_reference": True,
    }
    model = pl.concat(create_models((11, "A", "T"), (30, "A", "T"), (30, "G", "A"), (50, "A", "T")))
    model = model.with_columns(allelefrequency_effect=0.5)

    scores = prs_spark.score(executor, vcf_path, weights=model, min_gq=20, out=tmp_path / "scores", **options)

    score_rows = scores.read("scores").select("iid", "score", "coverage").rows()
    actual_values_by_iid = {iid: [score, coverage] for iid, score, coverage in score_rows}
    assert actual_values_by_iid == {"deleted": [5, 0.75], "reference": [6, 1], "uncalled": [5, 0.75]}


def test_ref_count_is_not_negative_when_a_snp_overlaps_a_deletion_in_one_sample(
    executor, tmp_path, monkeypatch
):
    monkeypatch.setattr("prs_spark.datasets.implied_calls.VARIANTS_PER_WINDOW", 1)
    # This limit would end a chunk between the variants of one site.
    monkeypatch.setattr("prs_spark.datasets.implied_calls._MAX_CHUNK_VARIANTS", 2)
    vcf_paths = [
        write_sequencing_vcf(tmp_path / "a.vcf", "a", "chr1 10 CAA C . . GT 0/1", "chr1 11 A T . . GT 1/1"),
        write_sequencing_vcf(tmp_path / "b.vcf", "b", "chr1 11 A G . . GT 0/1"),
    ]
    options = {
        "fasta": write_fasta(tmp_path / "a.fa", {"1": "C" * 10 + "A" * 90}),
        "absent_is_reference": True,
    }
    models = create_models((11, "A", "G"), (11, "A", "T"), (11, "A", "C"))
    models = [model.with_columns(allelefrequency_effect=0.25) for model in models]

    scores = prs_spark.score(
        executor, vcf_paths, weights=models, min_overlap=0, out=tmp_path / "s", **options
    )

    assert get_scores_by_id(scores) == {"a": [0, 0, 0], "b": [1, 1, 1]}


def test_score_counts_an_mnp_when_a_vcf_lists_its_component_snps(executor, tmp_path):
    calls_by_iid = {"homozygous": ("1/1", "1/1"), "heterozygous": ("1/1", "0/1"), "unphased": ("0/1", "0/1")}
    vcf_paths = [
        write_sequencing_vcf(
            tmp_path / f"{iid}.vcf",
            iid,
            f"chr1 10 A G . . GT {first_call}",
            f"chr1 11 A T . . GT {second_call}",
        )
        for iid, (first_call, second_call) in calls_by_iid.items()
    ]
    vcf_paths.append(write_sequencing_vcf(tmp_path / "phased.vcf", "phased", "chr1 10 AA GT . . GT 0/1"))
    options = {"fasta": write_fasta(tmp_path / "a.fa", {"1": "A" * 90}), "absent_is_reference": True}
    (model,) = create_models((10, "GT", "AA"))
    model = model.with_columns(allelefrequency_effect=0.25)

    scores = prs_spark.score(
        executor, vcf_paths, weights=model, min_overlap=0, out=tmp_path / "scores", **options
    )

    assert get_scores_by_id(scores) == {
        "homozygous": [2],
        "heterozygous": [1],
        "unphased": [0.5],
        "phased": [1],
    }


@pytest.mark.parametrize("route", ["executor", "spark_backend"])
def test_import_summary_counts_the_calls_removed_by_each_filter(request, route, tmp_path):
    executor = request.getfixturevalue(route)
    records = ["chr1 10 A G . . GT:DP 0/0:0 0/1:9 0/0/1:9", "chr1 20 A G LowQual . GT 0/0 0/1 0/0"]
    vcf_path = write_sequencing_vcf(tmp_path / "c.vcf", "a b c", *records)

    cohort = prs_spark.import_genotypes(executor, vcf_path, out=tmp_path / "c")

    assert cohort.summary["removed_calls"] == {"ploidy above 2": 1, "failed FILTER": 3, "low depth": 1}
    assert len(pl.read_delta(str(tmp_path / "c/genotypes"))) == 1


def test_import_reads_split_rows_and_call_filters_from_a_glow_dataframe(spark, tmp_path):
    def create_row(start, alt, *calls):
        genotypes = [
            {"sampleId": f"s{index}", "calls": alleles, "filters": [call_filter]}
            for index, (alleles, call_filter) in enumerate(calls)
        ]
        site = {"contigName": "1", "start": start, "referenceAllele": "A", "alternateAlleles": [alt]}
        return site | {"genotypes": genotypes}

    frame = pl.DataFrame(
        [
            create_row(9, "G", ([1, -1], "PASS"), ([-1, -1], "PASS"), ([0, 0], "PASS")),
            create_row(9, "T", ([-1, 1], "PASS"), ([1, 1], "PASS"), ([0, 0], "PASS")),
            create_row(19, "G", ([0, 1], "LowGQX"), ([0, 1], "PASS"), ([0, 0], "PASS")),
        ]
    )

    cohort = prs_spark.import_genotypes(spark, frame, out=tmp_path / "cohort")

    np.testing.assert_array_equal(read_cohort_dosages(cohort), [[1, 0, 0], [1, 2, 0], [np.nan, 1, 0]])
    assert cohort.summary["removed_calls"] == {"failed FT": 1}


def test_autosome_count_applies_to_both_the_cohort_and_its_weights(executor, tmp_path):
    sites = pl.DataFrame(
        {"chrom": ["23", "24", "25", "26", "29"], "pos": 9_000_000, "id": ".", "a1": "A", "a2": "G"}
    )
    dosages = np.random.default_rng(0).integers(0, 3, (5, 4))
    bed_path = write_bed(tmp_path / "cattle", dosages, sites)
    weights = np.arange(1.0, 6)
    model_path = write_weights(tmp_path / "w.txt", sites, weights)

    with pytest.raises(prs_spark.InputError, match="--autosome-count"):
        prs_spark.score(executor, bed_path, weights=model_path, out=tmp_path / "scores")
    cohort = prs_spark.import_genotypes(executor, bed_path, autosome_count=29, out=tmp_path / "cohort")
    scores = prs_spark.score(executor, cohort, weights=model_path, out=tmp_path / "scores")

    np.testing.assert_allclose(read_score_matrix(scores)[0], weights @ dosages)


def test_remove_samples_recomputes_stored_frequencies(executor, tmp_path):
    """Otherwise, the difference in frequency would reveal the withdrawn sample's genotypes."""
    dosages = np.random.default_rng(0).integers(0, 3, (20, 60))
    bed_path = write_bed(tmp_path / "array", dosages)
    cohort = prs_spark.import_genotypes(executor, bed_path, out=tmp_path / "cohort")

    cohort = prs_spark.remove_samples(executor, cohort, samples=["s0"])

    actual_frequencies = cohort.read("variants").sort("variant")["frequency"]
    np.testing.assert_allclose(actual_frequencies, dosages[:, 1:].mean(axis=1) / 2)
