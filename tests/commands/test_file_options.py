"""Tests of the genotype file options in commands other than `import-genotypes`."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    compute_marginal_effects,
    make_variant_table,
    read_score_matrix,
    simulate_linked_dosages,
    write_bed,
    write_delimited,
    write_gwas,
    write_pheno,
    write_vcf,
    write_weights,
)

import prs_spark
from prs_spark import InputError

VARIANTS = make_variant_table(200)
DOSAGES = simulate_linked_dosages(200, 4000)
TRAIT = DOSAGES[50] + np.random.default_rng(0).normal(size=4000)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in its temporary directory."""
    monkeypatch.chdir(tmp_path)


def write_bed_without_fam(prefix, dosages):
    """Write a .bed and a .bim, and return the path of their .fam, which has another stem."""
    write_bed(prefix, dosages)
    return shutil.move(f"{prefix}.fam", f"{prefix}_samples.fam")


@pytest.mark.parametrize(("field", "expected_dosages"), [("GT", [0, 1, 2]), ("DS", [0.25, 1, 1.75])])
def test_score_reads_selected_vcf_field(executor, field, expected_dosages):
    chrom, position, variant_id, alt, ref = VARIANTS.select("chrom", "pos", "id", "a1", "a2").row(0)
    record = f"{chrom} {position} {variant_id} {ref} {alt} GT:DS 0/0:0.25 0/1:1 1/1:1.75"
    vcf_path = write_vcf(Path("c.vcf"), "a b c", record)
    write_weights("w.txt", VARIANTS[:1], [0.5])

    scores = prs_spark.score(executor, vcf_path, weights="w.txt", field=field, out="scores")

    np.testing.assert_allclose(read_score_matrix(scores)[0], 0.5 * np.array(expected_dosages), atol=0.005)


def test_gwas_raises_when_sample_file_is_missing(executor):
    write_bed_without_fam("c", DOSAGES[:, :500])
    pheno_path = write_pheno("p.tsv", y=TRAIT[:500])

    with pytest.raises(InputError, match="name it with --sample"):
        prs_spark.gwas(executor, "c.bed", pheno=pheno_path, trait="y", out="gwas")


def test_gwas_reads_sample_file_option(executor):
    sample_path = write_bed_without_fam("c", DOSAGES[:, :500])
    pheno_path = write_pheno("p.tsv", y=TRAIT[:500])

    sumstats = prs_spark.gwas(executor, "c.bed", sample=sample_path, pheno=pheno_path, trait="y", out="gwas")

    actual_beta = sumstats.read("variants").filter(id=VARIANTS["id"][50])["beta"].item()
    expected_beta = np.polyfit(DOSAGES[50, :500], TRAIT[:500], 1)[0]
    assert actual_beta == pytest.approx(expected_beta, rel=1e-4)


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort as a dataset and as a .bed with a separate sample file, and the other options of `fit`."""
    directory = tmp_path_factory.mktemp("file_options")
    beta, se = compute_marginal_effects(DOSAGES[:, 600:], TRAIT[600:])
    bed_path = directory / "panel.bed"
    sample_path = write_bed_without_fam(directory / "panel", DOSAGES[:, :600])
    return SimpleNamespace(
        bed_path=bed_path,
        sample_path=sample_path,
        cohort=prs_spark.import_genotypes(executor, bed_path, sample=sample_path, out=directory / "cohort"),
        fit_options={
            "method": "ridge",
            "sumstats": write_gwas(directory / "gwas.tsv", VARIANTS, beta, se, 3400),
            "pheno": write_pheno(directory / "p.tsv", y=TRAIT[:600]),
            "trait": "y",
        },
    )


def test_fit_applies_sample_option_to_its_only_genotype_file(executor, study):
    options = study.fit_options | {"tune": study.cohort}
    expected_fit = prs_spark.fit(executor, ld=study.cohort, out="expected.tsv", **options)

    actual_fit = prs_spark.fit(
        executor, ld=study.bed_path, sample=study.sample_path, out="actual.tsv", **options
    )

    assert actual_fit.read("weights").equals(expected_fit.read("weights"))


def test_fit_rejects_sample_option_when_no_input_is_genotype_file(executor, study):
    with pytest.raises(InputError, match="--sample applies when genotype files are imported"):
        prs_spark.fit(
            executor,
            ld=study.cohort,
            tune=study.cohort,
            sample=study.sample_path,
            out="w",
            **study.fit_options,
        )


def test_fit_rejects_sample_option_when_two_inputs_are_genotype_files(executor, study):
    tuning_path = write_bed("tuning", DOSAGES[:, 600:1200])

    with pytest.raises(InputError, match="--sample names the samples of one cohort"):
        prs_spark.fit(
            executor,
            ld=study.bed_path,
            tune=tuning_path,
            sample=study.sample_path,
            out="w",
            **study.fit_options,
        )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"keep_filtered": True}, "--keep-filtered applies when a file is imported"),
        ({"autosome_count": 29}, r"--autosome-count is 29, and .* was imported with 22"),
    ],
)
def test_ld_rejects_import_option_when_cohort_is_already_imported(executor, study, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        prs_spark.ld(executor, study.cohort, out="ld", **options)


def test_import_sumstats_rejects_field_option_without_genotype_file(executor):
    with pytest.raises(InputError, match="--field applies when genotype files are imported"):
        prs_spark.import_sumstats(executor, "gwas.tsv", field="GT", out="sumstats")


def test_ancestry_error_explains_that_file_options_do_not_apply_to_reference(executor):
    write_bed("c", DOSAGES[:, :50])
    write_bed_without_fam("reference", DOSAGES[:, 50:100])
    labels_path = write_delimited(Path("labels.tsv"), "IID group", "s0 EUR")

    with pytest.raises(
        InputError, match=r"only to its cohort, so import reference\.bed with import-genotypes"
    ):
        prs_spark.ancestry(executor, "c.bed", reference="reference.bed", labels=labels_path, out="ancestry")
