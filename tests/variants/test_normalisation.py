"""The same haplotypes give the same variants, calls and scores in every VCF representation."""

import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest
from genotype_support import load_genotype_files, write_vcf_records
from representation_support import JOINT_STYLES, SimulatedCohort, get_case_count
from support import needs_plink2, run_command

from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.fasta import ReferenceGenome
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.call_filters import CallFilter, CallRules
from prs_spark.formats.genotypes.single_sample_vcf import SingleSampleVcfReader
from prs_spark.variants.intervals import POSITION_BITS, contains_loci
from prs_spark.variants.normalisation import decompose_allele, left_align_allele

needs_bcftools = pytest.mark.skipif(not shutil.which("bcftools"), reason="bcftools is not installed")
CHR1 = 1 << POSITION_BITS


@pytest.fixture(scope="module")
def simulated_cohort():
    return SimulatedCohort(seed=0, locus_count=get_case_count(300), sample_count=8)


@pytest.fixture
def reference(simulated_cohort, tmp_path):
    return ReferenceGenome(simulated_cohort.write_fasta(tmp_path / "reference.fa"))


def get_simple_variants(loaded):
    """Return the dosages of each SNP and indel by (pos, ref, alt), asserting that these keys are unique."""
    keys = loaded.variants.select("pos", "other_allele", "effect_allele").rows()
    assert len(set(keys)) == len(keys)
    return {key: row for key, row in zip(keys, loaded.dosages, strict=True) if min(map(len, key[1:])) == 1}


def assert_expected_dosages(loaded, simulated_cohort):
    """Assert that the ALT and REF dosages of `loaded` equal the simulated ones."""
    np.testing.assert_equal(get_simple_variants(loaded), simulated_cohort.dosages_by_variant)
    keys = loaded.variants.select("pos", "other_allele", "effect_allele").rows()
    ref_dosages = np.full(loaded.dosages.shape, 2.0)
    np.subtract.at(ref_dosages, loaded.listing.site_indices, loaded.dosages)
    actual = dict(zip(keys, ref_dosages[loaded.listing.site_indices], strict=True))
    assert ref_dosages.min() >= 0
    for locus in simulated_cohort.loci:
        for variant in locus.variants:
            np.testing.assert_array_equal(actual[variant], locus.count_ref_alleles(variant))


@pytest.mark.parametrize("style", JOINT_STYLES)
def test_joint_vcf_yields_same_dosages_in_every_style(simulated_cohort, reference, tmp_path, style):
    path = simulated_cohort.write_joint_vcf(tmp_path / "cohort.vcf", style)

    actual = load_genotype_files(path, fetch_bases=reference, chunk_rows=7)

    assert_expected_dosages(actual, simulated_cohort)


@needs_plink2
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("bed", "--make-bed"), ("pgen", "--make-pgen"), ("bgen", "--export bgen-1.2 ref-first")],
)
def test_normalisation_yields_same_dosages_in_every_format(
    simulated_cohort, reference, tmp_path, suffix, options
):
    path = simulated_cohort.write_joint_vcf(
        tmp_path / "cohort.vcf", "joint" if suffix == "pgen" else "minimal"
    )
    run_command("plink2", "--vcf", path, *options.split(), "--out", tmp_path / "cohort")

    actual = load_genotype_files(tmp_path / f"cohort.{suffix}", fetch_bases=reference)

    assert_expected_dosages(actual, simulated_cohort)


@needs_bcftools
def test_normalisation_matches_bcftools_norm(simulated_cohort, reference, tmp_path):
    path = simulated_cohort.write_joint_vcf(tmp_path / "cohort.vcf", "minimal")
    run_command("bcftools", "norm", "-f", reference.path, "-o", tmp_path / "aligned.vcf", path)
    run_command("bcftools", "norm", "-a", "-o", tmp_path / "atomised.vcf", tmp_path / "aligned.vcf")
    expected = {}
    for line in (tmp_path / "atomised.vcf").read_text().splitlines():
        if not line.startswith("#"):
            fields = line.split("\t")
            key = (int(fields[1]), fields[3], fields[4].split(",")[0])
            expected[key] = expected.get(key, 0) + np.array([call.count("1") for call in fields[9:]])

    actual = load_genotype_files(path, fetch_bases=reference)

    np.testing.assert_equal(get_simple_variants(actual), expected)


def test_listing_assigns_all_records_of_a_variant_to_one_task(
    simulated_cohort, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr("prs_spark.engine.importers.listing._MAX_GENOTYPES_PER_TASK", 1000)
    monkeypatch.setattr("prs_spark.engine.importers.listing._MIN_GENOTYPES_PER_TASK", 1000)
    monkeypatch.setattr(
        "prs_spark.engine.importers.listing._MIN_RECORDS_PER_TASK", len(simulated_cohort.loci) // 30
    )
    if not shutil.which("tabix"):
        pytest.skip("tabix is not installed")
    path = simulated_cohort.write_joint_vcf(tmp_path / "cohort.vcf", "minimal")
    run_command("bgzip", path)
    run_command("tabix", f"{path}.gz")

    actual = load_genotype_files(f"{path}.gz", fetch_bases=reference)

    assert len(actual.listing.splits) > 20
    assert_expected_dosages(actual, simulated_cohort)


@pytest.mark.parametrize("sample_index", range(4))
def test_gvcf_yields_same_dosages_when_styles_are_mixed(simulated_cohort, reference, tmp_path, sample_index):
    path = simulated_cohort.write_gvcf(tmp_path / "sample.g.vcf", sample_index)
    actual_sample = SingleSampleVcfReader(CallRules(), None, reference, None).read_sample(
        open_genotypes([path], None, None)
    )
    actual_dosages = {
        (locus - CHR1, ref, alt): dosage / 127 for locus, ref, alt, _, dosage in actual_sample.variants.rows()
    }

    assert len(actual_dosages) == len(actual_sample.variants)
    assert {key: actual_dosages.get(key, 0) for key in simulated_cohort.dosages_by_variant} == {
        key: dosages[sample_index] for key, dosages in simulated_cohort.dosages_by_variant.items()
    }
    assert contains_loci(
        actual_sample.reference_bounds,
        CHR1 + np.array([pos for pos, *_ in simulated_cohort.dosages_by_variant]),
    ).all()


def test_normalisation_does_not_open_reference_when_file_is_normalised(simulated_cohort, tmp_path):
    path = simulated_cohort.write_joint_vcf(tmp_path / "cohort.vcf", "atomic")

    actual = load_genotype_files(path, fetch_bases=ReferenceGenome("absent.fa"))

    assert_expected_dosages(actual, simulated_cohort)


def test_filtered_indel_masks_reference_call_at_left_aligned_position(tmp_path):
    (tmp_path / "r.fa").write_text(">1\nGGCTATATATAGG\n")
    records = [
        "END=4 1 1 G <NON_REF> GT 0/0",
        "FILTER=LowQual 1 5 A ATA GT 1/1",
        "END=13 1 6 T <NON_REF> GT 0/0",
    ]
    files = open_genotypes([str(write_vcf_records(tmp_path / "s.vcf", records))], None, None)

    actual_sample = SingleSampleVcfReader(
        CallRules(), None, ReferenceGenome(str(tmp_path / "r.fa")), None
    ).read_sample(files)

    assert contains_loci(actual_sample.reference_bounds, CHR1 + np.arange(2, 5)).tolist() == [
        True,
        False,
        True,
    ]


def test_mnp_counts_once_when_also_listed_as_snps(tmp_path):
    records = ["1 10 CA TG GT 0/1 1/1 0/0", "1 10 C T GT 0/1 1/1 0/0", "1 11 A G GT 0/1 1/1 0/1"]

    actual = get_simple_variants(load_genotype_files(write_vcf_records(tmp_path / "c.vcf", records)))

    np.testing.assert_equal(actual, {(10, "C", "T"): [1, 2, 0], (11, "A", "G"): [1, 2, 1]})


def test_call_is_missing_when_split_records_imply_four_alleles(tmp_path):
    records = ["1 10 A G GT 1/1 ./. 0/1 0/0 0/0 0/0", "1 10 A T GT:DS 1/1:2 1/1:2 0/1:1 0/0:0 0/0:0 0/0:0"]

    actual = load_genotype_files(write_vcf_records(tmp_path / "c.vcf", records))

    np.testing.assert_array_equal(actual.dosages[:, :3], [[np.nan, 0, 1], [np.nan, 2, 1]])
    assert actual.removed_calls == Counter({CallFilter.CONTRADICTORY: 1})


@pytest.mark.parametrize(
    ("allele", "expected"),
    [
        ((10, "CAT", "GA"), [(10, "C", "G"), (11, "AT", "A")]),
        ((10, "C", "GTT"), [(10, "C", "G"), (10, "C", "CTT")]),
        ((10, "CAT", "GAA"), [(10, "C", "G"), (12, "T", "A")]),
        ((10, "CA", "A"), []),
        ((10, "AAAAAAA", "CCCCCC"), []),
    ],
)
def test_decompose_allele_returns_snps_and_at_most_one_indel(allele, expected):
    assert decompose_allele(allele) == expected


@pytest.mark.parametrize(
    ("allele", "expected"),
    [
        pytest.param((200, "TT", "T"), (4, "CT", "C"), id="long repeat"),
        pytest.param((2, "AA", "A"), (1, "AA", "A"), id="contig start"),
        pytest.param((200, "GG", "G"), (200, "GG", "G"), id="REF mismatch"),
    ],
)
def test_left_align_allele_returns_leftmost_equivalent_indel(tmp_path, allele, expected):
    (tmp_path / "r.fa").write_text(">1\nAAAC" + "T" * 200 + "G\n")

    actual = left_align_allele("1", allele, ReferenceGenome(str(tmp_path / "r.fa")))

    assert actual == expected


@pytest.mark.parametrize(("pos", "is_lifted"), [(500, False), (490, False), (100, True)])
def test_liftover_excludes_indel_when_builds_differ_at_it(tmp_path, pos, is_lifted):
    (tmp_path / "a.chain").write_text("chain 1 chr1 1000 + 0 1000 chr1 1001 + 0 1001 1\n500 0 1\n500\n")
    sites = pl.DataFrame({"chrom": "1", "pos": [pos, 500], "effect_allele": ["AG", "G"], "other_allele": "A"})

    actual_reasons = LiftoverChain(tmp_path / "a.chain").lift_sites(sites)["unlifted"].to_list()

    assert actual_reasons == [None if is_lifted else "indel in which the builds differ", None]


def test_duplicate_records_set_only_conflicting_calls_missing(tmp_path):
    records = ["1 10 A G GT 0/1 1/1 ./. 0/0", "1 10 G A GT 0/1 0/1 0/0 1/1"]

    actual = load_genotype_files(write_vcf_records(tmp_path / "c.vcf", records), chunk_rows=1)

    np.testing.assert_array_equal(actual.dosages, [[1, np.nan, 2, 0], [1, np.nan, 0, 2]])
    assert actual.removed_calls == Counter({CallFilter.CONTRADICTORY: 1})
