"""Tests of `qc` on a cohort with simulated failures and relatives, and of the `--qc` option."""

import shutil
from types import SimpleNamespace

import numpy as np
import pgenlib
import polars as pl
import pytest
from support import (
    make_variant_table,
    needs_plink2,
    run_command,
    simulate_drifted_frequencies,
    simulate_shared_patterns,
    write_bed,
)

import prs_spark
from prs_spark import InputError
from prs_spark.datasets import shard_scan

SAMPLE_COUNT = 400
AUTOSOMAL_VARIANT_COUNT = 12_000
DEGREE_BY_RELATED_PAIR = {("s0", "s300"): 0, ("s1", "s301"): 1, ("s2", "s301"): 1, ("s3", "s302"): 2}
EXTRACTED_RSIDS = [f"rs{number}" for number in range(1, 41)]


def make_iids(sample_indices):
    """Return the IIDs that `write_bed` assigns to `sample_indices`."""
    return [f"s{index}" for index in sample_indices]


def read_failure_reasons(qc, table, id_column):
    """Return the reason of each row of `table` that failed QC, by its value in `id_column`."""
    return dict(qc.read(table).drop_nulls("failed").select(id_column, "failed").rows())


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """Run `qc` on a cohort with three failing samples, three failing variants and four related pairs."""
    directory = tmp_path_factory.mktemp("qc")
    rng = np.random.default_rng(0)
    variant_count = AUTOSOMAL_VARIANT_COUNT + 320
    autosomes, sex_chromosomes = slice(AUTOSOMAL_VARIANT_COUNT), slice(AUTOSOMAL_VARIANT_COUNT, None)
    haplotypes = 1.0 * (
        rng.random((2, variant_count, SAMPLE_COUNT)) < rng.uniform(0.2, 0.8, (variant_count, 1))
    )
    haplotypes[:, :, 300] = haplotypes[:, :, 0]  # a duplicate of s0
    haplotypes[:, :, 301] = haplotypes[0, :, 1], haplotypes[0, :, 2]  # a child of s1 and s2
    haplotypes[0, ::2, 302] = haplotypes[0, ::2, 3]  # a second-degree relative of s3
    is_male = np.arange(SAMPLE_COUNT) % 2 == 0
    haplotypes[1, sex_chromosomes, is_male] = haplotypes[0, sex_chromosomes, is_male]

    dosages = haplotypes.sum(axis=0)
    dosages[-20:, ~is_male] = np.nan  # chromosome Y
    # s11 has excess heterozygosity.
    dosages[autosomes, 11] = np.where(rng.random(AUTOSOMAL_VARIANT_COUNT) < 0.5, 1, dosages[autosomes, 11])
    dosages[5] = 2 * rng.integers(2, size=SAMPLE_COUNT)  # rs6 has no heterozygotes
    dosages[6] = 0  # rs7 is monomorphic
    dosages[rng.random(dosages.shape) < 0.003] = np.nan
    dosages[rng.random(variant_count) < 0.2, 10] = np.nan  # s10 has a low call rate
    dosages[4, 100:160] = np.nan  # rs5 has a low call rate
    reported_sexes = np.where(is_male, 1, 2)
    reported_sexes[12] = 2  # s12 is genetically male

    sites = pl.concat(
        [
            make_variant_table(AUTOSOMAL_VARIANT_COUNT),
            make_variant_table(300, "X", AUTOSOMAL_VARIANT_COUNT),
            make_variant_table(20, "Y", variant_count - 20),
        ]
    )
    bed_path = write_bed(directory / "g", dosages, sites, sexes=reported_sexes.tolist())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(shard_scan, "MAX_SHARD_SAMPLES", 152)
        monkeypatch.setattr("prs_spark.engine.qc.kinship._SAMPLES_PER_BLOCK", 64)
        monkeypatch.setattr("prs_spark.planning.rates.KINSHIP_SECONDS", 1e-4)
        cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort", build="GRCh37")
        qc = prs_spark.qc(executor, cohort, out=directory / "qc")

    trait = np.nan_to_num(dosages[7:12], nan=1).sum(axis=0) + rng.normal(size=SAMPLE_COUNT)
    pheno = pl.DataFrame({"IID": make_iids(range(SAMPLE_COUNT)), "y": trait})
    return SimpleNamespace(
        directory=directory, cohort=cohort, qc=qc, trait_options={"pheno": pheno, "trait": "y"}
    )


def test_qc_fails_exactly_the_simulated_samples(study):
    actual_reasons = read_failure_reasons(study.qc, "samples", "iid")

    assert actual_reasons == {"s10": "call rate", "s11": "heterozygosity", "s12": "sex"}


def test_qc_fails_exactly_the_simulated_variants(study):
    actual_reasons = read_failure_reasons(study.qc, "variants", "id")

    assert actual_reasons == {"rs5": "call rate", "rs6": "Hardy-Weinberg", "rs7": "rare"}


def test_qc_infers_the_degree_of_each_related_pair(study):
    relative_rows = study.qc.read("relatives").select("IID1", "IID2", "degree").rows()

    assert {(iid1, iid2): degree for iid1, iid2, degree in relative_rows} == DEGREE_BY_RELATED_PAIR


def test_qc_excludes_the_fewest_samples_that_leave_no_related_pair(study):
    excluded_iids = set(
        study.qc.read("samples").filter(~pl.col("unrelated"), pl.col("failed").is_null())["iid"]
    )

    assert len(excluded_iids) == 3
    assert "s301" in excluded_iids
    assert all(excluded_iids & set(pair) for pair in DEGREE_BY_RELATED_PAIR)


def test_qc_report_has_every_figure_and_no_sample_id(study):
    report_html = (study.directory / "qc/report.html").read_text()

    assert report_html.count("<img") == 7
    assert "s301" not in report_html


@needs_plink2
def test_qc_statistics_match_plink2(study, tmp_path):
    (tmp_path / "failed.txt").write_text("rs5\nrs6\n")
    plink2_command = ["plink2", "--bfile", study.directory / "g", "--out", tmp_path / "p"]
    run_command(*plink2_command, "--freq", "--missing", "--hardy", "--het")
    run_command(
        *plink2_command,
        "--exclude",
        tmp_path / "failed.txt",
        "--make-king-table",
        "--king-table-filter",
        0.0442,
    )

    def read_plink2_output(extension):
        return pl.read_csv(tmp_path / f"p.{extension}", separator="\t", infer_schema_length=None)

    variants = study.qc.read("variants").sort("variant")
    samples = study.qc.read_samples()
    relatives = study.qc.read("relatives").sort("IID1")

    expected_relatives = (
        read_plink2_output("kin0").filter(pl.col("IID1") != "s11", pl.col("IID2") != "s11").sort("IID2")
    )
    for actual_values, expected_values in [
        (variants["frequency"], read_plink2_output("afreq")["ALT_FREQS"]),
        (1 - variants["call_rate"], read_plink2_output("vmiss")["F_MISS"]),
        (variants["hwe_p"][:AUTOSOMAL_VARIANT_COUNT], read_plink2_output("hardy")["P"]),
        (variants["het"][:AUTOSOMAL_VARIANT_COUNT], read_plink2_output("hardy")["HET_A1_CT"]),
        (1 - samples["call_rate"], read_plink2_output("smiss")["F_MISS"]),
        (samples["inbreeding"], read_plink2_output("het")["F"]),
        (relatives["kinship"], expected_relatives["KINSHIP"]),
        (relatives["ibs0"], expected_relatives["IBS0"]),
        (relatives["variants"], expected_relatives["NSNP"]),
    ]:
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-5, atol=1e-6)


def test_qc_gives_the_same_result_in_a_distributed_plan_on_the_spark_backend(
    study, spark_backend, force_distributed_plan, tmp_path
):
    force_distributed_plan()

    actual_qc = prs_spark.qc(spark_backend, study.cohort.path, out=tmp_path / "qc")

    assert actual_qc.read("relatives").sort("IID1").equals(study.qc.read("relatives").sort("IID1"))
    assert read_failure_reasons(actual_qc, "samples", "iid") == read_failure_reasons(
        study.qc, "samples", "iid"
    )


@pytest.fixture(scope="module")
def dosage_study(executor, tmp_path_factory):
    """Run `qc` on 64 variants with fractional dosages and shared patterns, in two ancestry groups."""
    directory = tmp_path_factory.mktemp("dosage_qc")
    rng = np.random.default_rng(1)
    dosages = simulate_shared_patterns(rng, 64, 600, missing_rate=0.01, fractional_rate=0.1)
    dosages[0] = np.repeat([0, 2], 300)  # monomorphic within each group
    dosages[1] = np.rint(127 * rng.uniform(0.6, 1.4, 600)) / 127  # poorly imputed
    write_bed(directory / "g", np.zeros((64, 600)))  # for its .bim and .fam files
    with pgenlib.PgenWriter(bytes(directory / "g.pgen"), 600, 64, False, dosage_present=True) as writer:
        writer.append_dosages_batch(np.nan_to_num(dosages, nan=-9))
    groups = pl.DataFrame({"population": np.repeat(["a", "b"], 300), "eid": make_iids(range(600))})
    qc = prs_spark.qc(executor, directory / "g.pgen", ancestry=groups, out=directory / "qc")
    return SimpleNamespace(dosages=dosages, qc=qc, variants=qc.read("variants").sort("variant"))


def test_qc_computes_variant_statistics_from_fractional_dosages(dosage_study):
    dosages, actual_variants = dosage_study.dosages, dosage_study.variants

    mean_dosages = np.nanmean(dosages, axis=1)
    expected_info = np.nanvar(dosages, axis=1) / (mean_dosages - mean_dosages**2 / 2)
    np.testing.assert_allclose(actual_variants["frequency"], mean_dosages / 2)
    np.testing.assert_allclose(actual_variants["info"][1:], expected_info[1:])
    assert actual_variants["het"].to_list() == (np.rint(dosages) == 1).sum(axis=1).tolist()


def test_qc_tests_hardy_weinberg_equilibrium_within_groups(dosage_study):
    assert dosage_study.variants.select("hwe_p", "failed").row(0) == (1, None)


def test_qc_fails_a_variant_with_low_info(dosage_study):
    assert dosage_study.variants["failed"][1] == "INFO"


def test_qc_computes_call_rates_by_group(dosage_study):
    actual_call_rates = dosage_study.qc.read("group_variants").filter(group="b").sort("variant")["call_rate"]

    np.testing.assert_allclose(actual_call_rates, np.isfinite(dosage_study.dosages[:, 300:]).mean(axis=1))


def test_qc_computes_sample_heterozygosity_from_rounded_dosages(dosage_study):
    actual_heterozygosity = dosage_study.qc.read_samples()["heterozygosity"]

    dosages = dosage_study.dosages
    expected_heterozygosity = (np.rint(dosages) == 1).sum(axis=0) / np.isfinite(dosages).sum(axis=0)
    np.testing.assert_allclose(actual_heterozygosity, expected_heterozygosity, rtol=1e-6)


def test_qc_warns_when_too_few_variants_pass_for_kinship(dosage_study):
    assert "Relatives were not inferred" in dosage_study.qc.summary["warnings"][0]


def test_qc_infers_only_close_relatives_when_variants_are_few(executor, study, tmp_path):
    rsids = [f"rs{number}" for number in range(1, 801)]

    qc = prs_spark.qc(executor, study.cohort, extract=rsids, out=tmp_path / "qc")
    assert qc.summary["related_pairs"] == {"duplicates": 1, "first degree": 2}
    assert "second degree and beyond were not inferred" in qc.summary["warnings"][0]

    # The summary that is rebuilt after a removal lists the same degrees.
    qc = prs_spark.remove_samples(executor, qc, samples=["s0"])
    assert qc.summary["related_pairs"] == {"duplicates": 0, "first degree": 2}


def test_qc_does_not_flag_a_minority_ancestry_as_related_or_as_outliers(executor, tmp_path):
    rng = np.random.default_rng(2)
    frequencies = simulate_drifted_frequencies(rng, 9000, 0.12, 2).repeat([170, 30], axis=1)
    bed_path = write_bed(tmp_path / "g", rng.binomial(2, frequencies))

    qc = prs_spark.qc(executor, bed_path, out=tmp_path / "qc")

    assert qc.summary["passed_and_unrelated"] == 200


def test_ld_excludes_qc_failures_and_relatives(executor, study, tmp_path):
    panel = prs_spark.ld(executor, study.cohort, extract=EXTRACTED_RSIDS, qc=study.qc, out=tmp_path / "ld")

    assert (panel.meta.samples, panel.meta.variants, panel.summary["left_out"]["failed QC"]) == (394, 37, 3)


def test_gwas_excludes_qc_failures(executor, study, tmp_path):
    options = {"keep": make_iids(range(200)), "extract": EXTRACTED_RSIDS, **study.trait_options}

    gwas = prs_spark.gwas(executor, study.cohort, qc=study.qc, out=tmp_path / "gwas", **options)

    assert (gwas.summary["samples"], gwas.summary["rows"]) == (197, 37)


@pytest.fixture(scope="module")
def tuning_options(study):
    """Return the options that tune on samples s200 to s301, with `--qc`."""
    return {"tune": study.cohort, "keep": make_iids(range(200, 302)), "qc": study.qc, **study.trait_options}


@pytest.fixture(scope="module")
def weights(executor, study, tuning_options):
    """Fit weights with `--qc`, from a GWAS of s0 to s199 and an LD panel that were computed without it."""
    gwas_options = {"keep": make_iids(range(200)), "extract": EXTRACTED_RSIDS, **study.trait_options}
    gwas = prs_spark.gwas(executor, study.cohort, out=study.directory / "gwas", **gwas_options)
    panel = prs_spark.ld(executor, study.cohort, extract=EXTRACTED_RSIDS, out=study.directory / "ld")
    return prs_spark.fit(
        executor, sumstats=gwas, ld=panel, method="ridge", out=study.directory / "weights", **tuning_options
    )


@pytest.fixture(scope="module")
def scores(executor, study, weights):
    """Score the entire cohort with `weights`."""
    return prs_spark.score(executor, study.cohort, weights=weights, out=study.directory / "scores")


def test_fit_excludes_variants_that_failed_qc(weights):
    assert weights.summary["rejected"]["failed QC"] == 2
    assert not {"rs5", "rs6"} & set(weights.read("weights")["id"])


def test_fit_excludes_tuning_samples_that_are_related_to_gwas_samples(weights):
    assert weights.summary["tuning"]["samples"] == 100


def test_combine_retains_samples_whose_relatives_are_all_outside_keep(
    executor, weights, tuning_options, tmp_path
):
    """The exported file records no training samples, so s300 and s301 have no relative that is in use."""
    prs_spark.export(executor, weights, out=tmp_path / "w.txt")

    combination = prs_spark.combine(
        executor, weights=tmp_path / "w.txt", out=tmp_path / "c", **tuning_options
    )

    tuning_summary = combination.summary["tuning"]
    assert (tuning_summary["samples"], tuning_summary["qc"]["relatives"]) == (102, 0)


def test_evaluate_rejects_relatives_of_gwas_samples(executor, study, scores, tmp_path):
    options = {"keep": make_iids(range(300, 400)), "qc": study.qc, **study.trait_options}

    with pytest.raises(
        InputError, match=r"3 of the 100 test samples, such as s300, s301, s302, .* relatives of GWAS"
    ):
        prs_spark.evaluate(executor, scores, out=tmp_path / "e", **options)


def test_evaluate_excludes_relatives_of_gwas_samples_with_drop_overlap(executor, study, scores, tmp_path):
    options = {"keep": make_iids(range(300, 400)), "qc": study.qc, **study.trait_options}

    evaluation = prs_spark.evaluate(executor, scores, drop_overlap=True, out=tmp_path / "e", **options)

    assert (evaluation.summary["samples"], evaluation.summary["left_out"]) == (97, {"an overlap": 3})


def test_evaluate_excludes_qc_failures_and_relatives_with_allow_overlap(executor, study, scores, tmp_path):
    evaluation = prs_spark.evaluate(
        executor, scores, allow_overlap=True, qc=study.qc, out=tmp_path / "e", **study.trait_options
    )

    assert evaluation.summary["left_out"] == {"a failure in QC": 3, "a relative": 3}


@pytest.fixture(scope="module")
def subset_qc(executor, study):
    """Run `qc` on s0 to s49, s300 and s301."""
    subset_iids = make_iids([*range(50), 300, 301])
    return prs_spark.qc(executor, study.cohort, keep=subset_iids, out=study.directory / "subset_qc")


def test_ld_rejects_a_qc_dataset_that_lacks_cohort_samples(executor, study, subset_qc, tmp_path):
    with pytest.raises(InputError, match="is missing 348 of the 400 samples"):
        prs_spark.ld(executor, study.cohort, qc=subset_qc, out=tmp_path / "ld")


def test_remove_samples_updates_the_relatives_and_report_of_a_qc_dataset(executor, subset_qc, tmp_path):
    qc_path = shutil.copytree(subset_qc.path, tmp_path / "qc")

    qc = prs_spark.remove_samples(executor, qc_path, samples=["s0"])
    prs_spark.export(executor, qc, out=tmp_path / "page.html")

    assert set(qc.read("relatives")["IID2"]) == {"s301"}
    assert qc.read_samples().filter(iid="s300")["unrelated"].item()
    assert qc.summary["related_pairs"]["duplicates"] == 0
    assert "of 51 samples" in (tmp_path / "page.html").read_text()
