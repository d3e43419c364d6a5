"""Reading of a single-sample VCF as variants and reference intervals, without Spark."""

import gzip

import numpy as np
import pytest
from sequence_support import write_sequencing_vcf
from support import make_variant_index, make_variant_keys

from prs_spark import InputError
from prs_spark.formats.fasta import read_contigs
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.call_filters import CallRules
from prs_spark.formats.genotypes.single_sample_vcf import SingleSampleVcfReader
from prs_spark.variants import intervals
from prs_spark.variants.matching import match_variants

CHR1 = 1 << intervals.POSITION_BITS


def fetch_no_bases(chrom, start, stop):
    return ""


def read_single_sample(tmp_path, *records, has_fasta=True, **rules):
    """Read `records` under `CallRules(**rules)`.

    Return the (pos, ref, alt, encoded dosage) tuples, the half-open reference intervals, and the sample.
    Positions are offsets from the start of chromosome 1.
    """
    path = write_sequencing_vcf(tmp_path / "p.g.vcf", "p", *records)
    reader = SingleSampleVcfReader(CallRules(**rules), None, fetch_no_bases if has_fasta else None, "GRCh38")
    sample = reader.read_sample(open_genotypes([path], None, None))
    variants = [
        (locus - CHR1, ref, alt, dosage) for locus, ref, alt, _, dosage in sample.variants.rows() if alt
    ]
    return variants, (sample.reference_bounds - CHR1).reshape(-1, 2).tolist(), sample


@pytest.mark.parametrize("seed", range(20))
def list_covered_loci(starts, stops):
    """Return the set of loci in the half-open intervals from `starts` to `stops`."""
    return {locus for start, stop in zip(starts, stops, strict=True) for locus in range(start, stop)}


@pytest.mark.parametrize("seed", range(20))
def test_interval_operations_match_set_operations(seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 200, (2, seed))
    stops = starts + rng.integers(0, 25, starts.shape)
    expected_loci = list_covered_loci(starts[0], stops[0]) - list_covered_loci(starts[1], stops[1])
    loci = np.arange(256)

    first_bounds, second_bounds = map(intervals.merge_intervals, starts, stops)
    actual_bounds = intervals.subtract_intervals(first_bounds, second_bounds)
    bounds_by_region = dict(intervals.split_by_region(actual_bounds, 4))

    assert set(loci[intervals.contains_loci(actual_bounds, loci)]) == expected_loci
    assert (np.diff(actual_bounds) > 0).all()
    assert set(bounds_by_region) == {locus >> 4 for locus in expected_loci}
    for region, bounds in bounds_by_region.items():
        assert (bounds >= 16 * region).all() and (bounds <= 16 * region + 16).all()
    np.testing.assert_array_equal(intervals.union_intervals(list(bounds_by_region.values())), actual_bounds)


def test_gvcf_yields_expected_variants_and_reference_intervals(tmp_path):
    actual_variants, actual_intervals, _ = read_single_sample(
        tmp_path,
        "chr1 1 A <NON_REF> . END=99 GT:GQ:MIN_DP 0/0:50:20",
        "chr1 100 ATT GTT,A,<NON_REF> . . GT:DP:GQ 1|2:30:50",  # a padded SNP, and a deletion of 101 and 102
        "chr1 101 T <NON_REF> . END=199 GT:GQ:MIN_DP 0/0:50:20",
        "chr1 200 C <*> . END=299 GT:GQ:MIN_DP 0/0:0:0",  # no reads
        "chr1 300 C . . END=399 GT 0/0",
        "chr1 400 AC GT,<NON_REF> . . GT 0/1",  # both bases are replaced
        "chr1 402 G T,<NON_REF> LowQual . GT 1/1",
        "chr1 403 G *,T,<NON_REF> . . GT 1/2",
        "chr1 404 G GA,<NON_REF> . . GT 1/1",
        "chr1 500 G <NON_REF> . END=510 GT:GQ ./.:.",
        "chrUn_1 5 G T . . GT 1/1",
    )

    assert actual_variants == [
        (100, "A", "G", 127),
        (100, "ATT", "A", 127),
        (400, "AC", "GT", 127),
        (400, "A", "G", 127),
        (401, "C", "T", 127),
        (402, "G", "T", 255),
        (403, "G", "T", 255),
        (404, "G", "GA", 254),
    ]
    assert actual_intervals == [[1, 101], [103, 200], [300, 402], [404, 405]]


def test_quality_thresholds_apply_to_calls_and_minimum_depth_of_blocks(tmp_path):
    records = [
        "chr1 1 A <NON_REF> . END=9 GT:DP:GQ:MIN_DP 0/0:30:50:4",
        "chr1 10 A G,<NON_REF> . . GT:DP:GQ 0/1:30:19",
        "chr1 11 A G,<NON_REF> LowQual . GT:DP:GQ 0/1:10:20",
        "chr1 12 A <NON_REF> . END=20 GT:DP:GQ:MIN_DP 0/0:30:50:10",
    ]

    actual_variants, actual_intervals, _ = read_single_sample(
        tmp_path, *records, min_gq=20, min_dp=10, keep_filtered=True
    )

    assert [variant[-1] for variant in actual_variants] == [255, 127] and actual_intervals == [[11, 21]]


def test_min_gq_is_rejected_when_file_has_no_gq(tmp_path):
    with pytest.raises(InputError, match="has no GQ"):
        read_single_sample(tmp_path, "chr1 1 A G . . GT 0/1", min_gq=20)


def test_short_variant_only_vcf_covers_declared_contigs_except_uncalled_loci(tmp_path):
    records = ["chr1 10 A G . . GT 0/1", "chr1 20 A G . . GT ./.", "chr1 30 A <DEL> . END=50 GT 0/1"]

    _, actual_intervals, _ = read_single_sample(tmp_path, *records, absent_is_reference=True)

    assert actual_intervals == [[1, 20], [21, 30], [51, CHR1], [CHR1 + 1, 2 * CHR1]]


CHR1_VARIANT_RECORDS = [
    f"chr1 {10 * index} A G . . GT {'1/1' if index % 3 else '0/1'}" for index in range(1, 1100)
]


def test_long_variant_only_vcf_covers_only_chromosomes_with_records(tmp_path):
    _, actual_intervals, _ = read_single_sample(tmp_path, *CHR1_VARIANT_RECORDS, absent_is_reference=True)

    assert actual_intervals == [[1, CHR1]]


def test_variant_only_vcf_is_rejected_without_absent_is_reference(tmp_path):
    with pytest.raises(InputError, match=r"variant-only VCF.*--absent-is-reference"):
        read_single_sample(tmp_path, *CHR1_VARIANT_RECORDS)


def test_single_sample_reader_decodes_haploid_calls_dosages_and_duplicate_records(tmp_path):
    actual_variants, actual_intervals, actual_sample = read_single_sample(
        tmp_path,
        "chr1 20 A G . . GT:DS 0/1:0.8",
        "chr1 10 A G . . GT 0/1",
        "chr1 10 A G . . GT 0/1",
        "chr1 30 A G . . GT 0/1",
        "chr1 30 A G . . GT 1/1",
        "chrX 5000000 A G . . GT:DS 1:1",
    )

    assert [variant[-1] for variant in actual_variants] == [127, 102, 255, 254]
    assert actual_sample.sex == 1 and actual_intervals[:2] == [[10, 11], [20, 21]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("chr1 1 A <NON_REF> . END=9 GT 0/0", r"is a gVCF.*Add --fasta"),
        ("chr1 1 A G . . GT 0/2", "an allele that ALT does not list"),
        ("chr1 1 A G . . GT het", "the GT at chr1:1 is 'het'"),
        ("chr1 1 A G . . GT 0/1 0/1", "not the 10 fields"),
        ("chr1 1e3 A G . . GT 0/1", "an integer position"),
        ("chr1 1 A G . . DP 3", "without GT"),
        ("#CHROM 1 A G . . GT q", "second header"),
    ],
)
def test_single_sample_reader_rejects_invalid_record(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        read_single_sample(tmp_path, "chr1 100 A G . . GT 0/0", record, has_fasta=False)


def test_single_sample_reader_accepts_crlf_trailing_spaces_and_latin1(tmp_path):
    records = [
        "chr1 1 A <NON_REF> . END=9 GT:MIN_DP 0/0:0",
        "chr1 10 A G PASS NOTE=Sjögren GT:DS 0/1:0.8",
        "chr1 11 A G,<*> RefCall . GT:GQ 0/0:30",
    ]

    actual_variants, actual_intervals, expected_sample = read_single_sample(tmp_path, *records)

    assert actual_variants == [(10, "A", "G", 102), (11, "A", "G", 0)] and actual_intervals == [[10, 12]]

    path = tmp_path / "p.g.vcf"
    header, rows = path.read_text().split("\tp\n")
    rows = rows.replace("\n", " \r\n").replace("PASS", "PASS ")
    path.write_bytes(f"{header}\tp\n{rows}".encode("latin-1"))
    actual_sample = SingleSampleVcfReader(CallRules(), None, fetch_no_bases, None).read_sample(
        open_genotypes([str(path)], None, None)
    )

    assert (
        actual_sample.variants.equals(expected_sample.variants)
        and actual_sample.reference_bounds.tolist() == expected_sample.reference_bounds.tolist()
    )


def test_read_contigs_rejects_cr_line_endings(tmp_path):
    (tmp_path / "r.fa").write_bytes(b">1\rACGT\r")

    with pytest.raises(InputError, match="CR alone"):
        list(read_contigs(str(tmp_path / "r.fa")))


def test_read_contigs_accepts_gzip_crlf_lower_case_and_accessions(tmp_path, monkeypatch):
    monkeypatch.setattr("prs_spark.formats.fasta._CHUNK_BYTES", 40)
    text = ">NC_000001.11 a > b\r\n" + "acgtN\r\n" * 30 + "\r\n>chrM\r\nTT\r\n>chr2\r\nGGA"
    (tmp_path / "r.fa.gz").write_bytes(gzip.compress(text.encode()))

    assert list(read_contigs(str(tmp_path / "r.fa.gz"))) == [
        ("1", b"ACGTN" * 30),
        ("MT", b"TT"),
        ("2", b"GGA"),
    ]


@pytest.fixture
def reference_only_index():
    """Four sites that have only a REF base, followed by two SNPs."""
    return make_variant_index(*(f"1 {pos} . . A" for pos in range(1, 5)), "1 5 . G A", "1 6 . G A")


REFERENCE_SITE_QUERIES = ["1 1 . G .", "1 2 . T C", "1 3 . A AT", "1 4 . A G"]


def test_reference_only_site_matches_only_snp_with_its_ref_when_strand_is_unknown(reference_only_index):
    actual = match_variants(make_variant_keys(*REFERENCE_SITE_QUERIES), reference_only_index)

    assert actual.is_used.tolist() == [False, False, False, True]


def test_reference_only_site_matches_more_snps_when_other_variants_match(reference_only_index):
    query = make_variant_keys(*REFERENCE_SITE_QUERIES, "1 5 . G A", "1 6 . A G")

    actual = match_variants(query, reference_only_index)

    assert actual.is_used.tolist() == [True, True, False, True, True, True]
    assert actual.is_swapped[[0, 1, 3]].tolist() == [False, True, True]


def test_reference_only_sites_imply_build_mismatch_when_ref_alleles_differ(reference_only_index):
    query = make_variant_keys("1 1 . T C", "1 2 . T G", "1 3 . A G", "1 4 . A C")

    assert match_variants(query, reference_only_index).has_build_mismatch
