"""Input without reference calls is diagnosed and rejected, and small valid input is accepted."""

import numpy as np
import polars as pl
import pytest
from genotype_support import build_vcf_records, format_gt_calls, load_genotype_files, write_vcf_records
from support import needs_plink2, read_score_matrix, run_command, simulate_dosages, write_bed, write_delimited

import prs_spark
from prs_spark import InputError
from prs_spark.formats.genotypes.reference_calls import diagnose_from_calls, diagnose_from_variants

NAN = np.nan


def simulate_calls(variant_count, sample_count, seed=0):
    """Simulate complete hard calls `(variants, samples)` of common variants."""
    rng = np.random.default_rng(seed)
    return rng.binomial(2, rng.uniform(0.05, 0.6, (variant_count, 1)), (variant_count, sample_count)).astype(
        float
    )


def drop_uncarried_variants(dosages):
    """Drop the variants without an ALT allele, as a variant-only VCF does."""
    return dosages[dosages.any(axis=1)]


def mask_reference_calls(dosages):
    """Set homozygous reference calls to missing, as a merge of variant-only VCFs does."""
    return np.where(dosages == 0, NAN, dosages)


def write_gt_vcf(path, dosages):
    return write_vcf_records(path, build_vcf_records("GT", format_gt_calls(dosages)))


def diagnose_reference_calls(dosages):
    """Return the diagnoses from an import's genotype counts and from a stored variants table."""
    call_counts = (~np.isnan(dosages)).sum(axis=1)
    moments = np.stack([call_counts, np.nansum(dosages, axis=1), np.nansum(dosages**2, axis=1)])
    site_indices, sample_count = np.arange(len(dosages)), dosages.shape[1]
    frequency = pl.Series(moments[1] / np.where(call_counts, 2 * call_counts, NAN), nan_to_null=True)
    variant_table = pl.DataFrame(
        {"site": site_indices, "frequency": frequency, "missingness": 1 - call_counts / sample_count}
    )
    return (
        diagnose_from_calls(moments, np.ones(len(dosages), bool), site_indices, sample_count),
        diagnose_from_variants(variant_table.with_columns(excluded=None), sample_count),
    )


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        ("1 9 A <NON_REF> GT 0/0", "Add --fasta"),
        ("END=50 1 9 A . GT 0/0", "Add --fasta"),
        ("1 9 A C,<NON_REF> GT 0/1", "Add --fasta"),
        ("1 9 A <*> GT 0/0 0/0", "Import each sample's own gVCF"),
    ],
)
def test_import_rejects_gvcf_with_advice(tmp_path, record, advice):
    with pytest.raises(InputError, match=f"is a gVCF.*{advice}"):
        load_genotype_files(write_vcf_records(tmp_path / "a.vcf", [record]))


def test_import_accepts_all_sites_vcf_and_other_symbolic_alleles(tmp_path):
    records = ["1 1 A . GT 0/0 0/0", "END=3 1 2 AT . GT 0/0 0/0", "END=90 1 5 A <DEL> GT 0/1 0/0"]

    actual = load_genotype_files(
        write_vcf_records(tmp_path / "a.vcf", [*records, "1 99 A C,<NON_REF> GT 1/1 0/0"])
    )

    assert actual.dosages.tolist() == [[0, 0], [0, 0], [1, 0], [2, 0], [0, 0]]


@pytest.mark.parametrize(("variant_count", "sample_count"), [(50, 1), (100, 2), (300, 3), (1500, 5)])
def test_diagnosis_detects_variant_only_calls_of_few_samples(variant_count, sample_count):
    dosages = simulate_calls(variant_count, sample_count)

    assert all(
        "variant-only VCF" in diagnosis
        for diagnosis in diagnose_reference_calls(drop_uncarried_variants(dosages))
    )
    assert diagnose_reference_calls(dosages) == (None, None)


@pytest.mark.parametrize(("variant_count", "sample_count"), [(12, 60), (60, 2), (200, 500)])
def test_diagnosis_detects_merged_variant_only_calls(variant_count, sample_count):
    actual_at_import, actual_when_stored = diagnose_reference_calls(
        mask_reference_calls(simulate_calls(variant_count, sample_count))
    )

    assert "merge of variant-only" in actual_at_import
    assert "variant-only" in actual_when_stored


@pytest.mark.parametrize("sample_count", [1, 2, 3, 10, 100])
@pytest.mark.parametrize("missing_rate", [0, 0.15, 0.5])
def test_diagnosis_accepts_valid_calls(sample_count, missing_rate):
    rng = np.random.default_rng(sample_count)
    for variant_count in (1, 5, 12, 30, 100, 2000):
        assert diagnose_reference_calls(simulate_dosages(rng, variant_count, sample_count, missing_rate)) == (
            None,
            None,
        )
    rare_dosages = np.where(
        rng.random((2000, sample_count)) < missing_rate, NAN, rng.binomial(2, 0.01, (2000, sample_count))
    )

    assert diagnose_reference_calls(rare_dosages) == (None, None)
    assert diagnose_reference_calls(2 - rare_dosages)[0] is None


def test_import_rejects_variant_only_calls_when_alleles_are_swapped(tmp_path):
    with pytest.raises(InputError, match="merge of variant-only"):
        load_genotype_files(write_bed(tmp_path / "a", 2 - mask_reference_calls(simulate_calls(30, 60))))
    with pytest.raises(InputError, match="variant-only VCF"):
        load_genotype_files(write_bed(tmp_path / "b", 2 - drop_uncarried_variants(simulate_calls(1000, 1))))


@needs_plink2
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--make-bed", "b.bed"),
        ("--make-pgen", "b.pgen"),
        ("--export bcf", "b.bcf"),
        ("--export bgen-1.2", "b.bgen"),
    ],
)
def test_import_rejects_merged_variant_only_calls_in_every_format(tmp_path, options, name):
    path = write_gt_vcf(tmp_path / "a.vcf", mask_reference_calls(simulate_calls(12, 60)))
    run_command("plink2", "--vcf", path, *options.split(), "--out", tmp_path / "b")

    with pytest.raises(InputError, match="merge of variant-only"):
        load_genotype_files(tmp_path / name)


def test_cohort_scores_split_and_filtered_records_after_rejected_append(executor, tmp_path):
    dosages = simulate_calls(30, 60)
    first_alt_dosages = np.arange(60) % 3
    second_alt_dosages = np.minimum(np.arange(60) % 2, 2 - first_alt_dosages)
    records = [
        *build_vcf_records("GT", format_gt_calls(dosages)),
        "2 5 A C GT " + " ".join(format_gt_calls(first_alt_dosages)),
        "2 5 G A GT " + " ".join(format_gt_calls(2 - second_alt_dosages)),
        "FILTER=LowQual 2 9 A G GT" + " 1/1" * 60,
        "2 9 A G GT " + " ".join(format_gt_calls(first_alt_dosages)),
    ]
    cohort = prs_spark.import_genotypes(
        executor, write_vcf_records(tmp_path / "a.vcf", records), out=tmp_path / "cohort"
    )
    assert cohort.summary["excluded"] == {"failed filter": 1}
    assert cohort.summary["read"] == {"field": "GT", "sex": "60 unknown"}

    batch_path = write_bed(
        tmp_path / "batch",
        mask_reference_calls(simulate_calls(30, 40, seed=1)),
        cohort.read("variants")
        .sort("variant")[:30]
        .with_columns(a1="effect_allele", a2="other_allele", id=0),
        [f"t{index}" for index in range(40)],
    )
    with pytest.raises(InputError, match="merge of variant-only"):
        prs_spark.import_genotypes(executor, batch_path, out=tmp_path / "cohort", append=True)

    header = "chr_name chr_position effect_allele other_allele effect_weight"
    weights_path = write_delimited(tmp_path / "w.txt", header, "2 5 A C 1", "2 9 G A 10")
    scores = prs_spark.score(executor, tmp_path / "cohort", weights=weights_path, out=tmp_path / "scores")
    np.testing.assert_allclose(
        read_score_matrix(scores), [2 - first_alt_dosages - second_alt_dosages + 10 * first_alt_dosages]
    )
