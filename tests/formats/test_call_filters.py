"""Every reader applies the same call filters, and counts what each removed."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from bgen import BgenWriter
from genotype_support import load_genotype_files
from support import write_bed

from prs_spark import InputError
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.call_filters import CallFilter, CallRules
from prs_spark.formats.genotypes.glow_rows import GenotypeRow, GlowRowDecoder
from prs_spark.formats.genotypes.single_sample_vcf import SingleSampleVcfReader
from prs_spark.variants.intervals import POSITION_BITS

NAN = np.nan
FORMAT_TYPES = {"GT": "String", "FT": "String", "GP": "Float"}
FORMAT_TYPES |= dict.fromkeys(["GQ", "GQX", "RGQ", "DP", "DPI", "MIN_DP", "LEN"], "Integer")


def write_vcf(path, *records, gp_description=""):
    """Write `records`, each 'chrom pos ref alt format call...'."""
    rows = [
        [*fields[:2], ".", *fields[2:4], ".", ".", ".", *fields[4:]] for fields in map(str.split, records)
    ]
    sample_ids = [f"s{index}" for index in range(len(rows[0]) - 9 if rows else 2)]
    header = [
        f"##FORMAT=<ID={name},Number={'G' if name == 'GP' else 1},"
        f'Type={field_type},Description="{gp_description}">'
        for name, field_type in FORMAT_TYPES.items()
    ]
    columns = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *sample_ids]
    path.write_text("\n".join(["##fileformat=VCFv4.2", *header, *map("\t".join, [columns, *rows]), ""]))
    return str(path)


def read_single_sample(tmp_path, *records, **rules):
    """Read `records` with the single-sample VCF reader under `CallRules(**rules)`."""
    files = open_genotypes([write_vcf(tmp_path / "sample.vcf", *records)], None, None)
    return SingleSampleVcfReader(CallRules(**rules), None, lambda *_: "", None).read_sample(files)


def decode_rows(rows, fields=("GT",), **rules):
    """Decode Glow `rows` (ref, alt, columns) at one position. Return dosages and removed-call counts."""
    sample_ids = pa.array([f"s{index}" for index in range(len(rows[0][2][fields[0]]))])
    decoder = GlowRowDecoder("table", sample_ids, list(fields), CallRules(**rules), False, 22)
    removed_calls = Counter()
    genotype_rows = [
        GenotypeRow(
            "1:10", ref, alt, {"names": sample_ids} | {key: pa.array(columns[key]) for key in columns}
        )
        for ref, alt, columns in rows
    ]
    genotypes = decoder.decode_position(genotype_rows, removed_calls)
    return np.vstack([row.to_float_dosages() for row in genotypes]), +removed_calls


def read_with_joint_reader(tmp_path, format_keys, call, rules):
    """Return the dosage of `call` and the removed-call counts, from the multi-sample VCF reader."""
    record = f"1 10 A G {format_keys} {call} 0/0"
    loaded = load_genotype_files(write_vcf(tmp_path / "joint.vcf", record), call_filters=CallRules(**rules))
    return loaded.dosages[0, 0], loaded.removed_calls


def read_with_sample_reader(tmp_path, format_keys, call, rules):
    """Return the dosage of `call` and the removed-call counts, from the single-sample VCF reader."""
    sample = read_single_sample(tmp_path, f"1 10 A G {format_keys} {call}", **rules)
    dosage = sample.variants["dosage"][0]
    return NAN if dosage == 255 else dosage / 127, sample.removed_calls


def read_with_row_decoder(tmp_path, format_keys, call, rules):
    """Return the dosage of `call` and the removed-call counts, from the Glow row decoder."""
    genotype, *values = call.split(":")
    columns = {"GT": [list(map(int, genotype.replace("|", "/").split("/")))], "phased": ["|" in genotype]}
    for name, value in zip(format_keys.split(":")[1:], values, strict=True):
        columns[name] = [value.split(";") if name == "FT" else int(value)]
    dosages, removed_calls = decode_rows([("A", "G", columns)], **rules)
    return dosages[0, 0], removed_calls


@pytest.mark.parametrize(
    "read_call", [read_with_joint_reader, read_with_sample_reader, read_with_row_decoder]
)
@pytest.mark.parametrize(
    ("format_keys", "call", "rules", "expected"),
    [
        ("GT:FT", "0/1:LowGQX", {}, CallFilter.FAILED_FT),
        ("GT:FT", "0/1:PASS", {}, 1),
        ("GT:FT", "0/1:.", {}, 1),
        ("GT:FT", "0/1:LowGQX;HighDepth", {"keep_filtered": True}, 1),
        ("GT:GQX", "0/0:16", {"min_gq": 30}, CallFilter.LOW_QUALITY),
        ("GT:RGQ", "0/0:0", {}, CallFilter.LOW_QUALITY),
        ("GT:GQ:RGQ", "0/1:50:0", {"min_gq": 20}, 1),
        ("GT:DPI", "0/1:4", {"min_dp": 10}, CallFilter.LOW_DEPTH),
        ("GT:DP:MIN_DP", "0/0:30:4", {"min_dp": 10}, CallFilter.LOW_DEPTH),
        ("GT:DP", "0/0:0", {}, CallFilter.LOW_DEPTH),
        ("GT:DP", "1/1:0", {}, CallFilter.LOW_DEPTH),
        ("GT:DP", "0|0:0", {}, 0),
        ("GT:DP", "0|1:0", {}, 1),
        ("GT:DP", "0/0:0", {"min_dp": 0}, 0),
        ("GT:GQ", "0/0/0/1:4", {"min_gq": 20}, CallFilter.POLYPLOID),
    ],
)
def test_every_reader_applies_same_call_filters(tmp_path, read_call, format_keys, call, rules, expected):
    actual_dosage, actual_removed_calls = read_call(tmp_path, format_keys, call, rules)
    if isinstance(expected, CallFilter):
        assert np.isnan(actual_dosage) and actual_removed_calls == {expected: 1}
    else:
        assert actual_dosage == expected and not actual_removed_calls


def test_haploid_call_is_missing_when_heterozygous_deletion_spans_it(tmp_path):
    actual_sample = read_single_sample(
        tmp_path, "X 9000000 ACGTA A GT 0/1", "X 9000002 G T GT 1", "X 9000020 G T GT 1", "X 9000030 G T GT 0"
    )

    assert actual_sample.variants["dosage"].to_list() == [127, 255, 254, 0]
    assert actual_sample.removed_calls == {CallFilter.HEMIZYGOUS: 1}


def test_autosomal_haploid_call_is_missing_when_other_samples_are_diploid(tmp_path):
    actual = load_genotype_files(
        write_vcf(tmp_path / "c.vcf", "1 10 G T GT 1 0/1 0/0", "X 9000000 G T GT 1 0/1 0/0")
    )

    np.testing.assert_array_equal(actual.dosages, [[NAN, 1, 0], [2, 1, 0]])


def test_reference_block_length_is_read_from_len_field(tmp_path):
    actual_sample = read_single_sample(
        tmp_path, "1 1 A <*> GT:LEN 0/0:99", "1 100 A G,<*> GT 0/1", "1 101 C <*> GT:LEN 0/0:200"
    )

    assert (actual_sample.reference_bounds - (1 << POSITION_BITS)).tolist() == [1, 301]


@pytest.mark.parametrize("description", ["", "Phred-scaled posterior probabilities"])
def test_vcf_reader_falls_back_to_gt_when_gp_is_phred_scaled(tmp_path, description):
    path = write_vcf(tmp_path / "c.vcf", "1 10 A G GT:GP 0/0:0,30,60 0/1:40,0,40", gp_description=description)

    assert load_genotype_files(path).dosages.tolist() == [[0, 1]]


def test_bgen_reader_sets_polyploid_call_missing(tmp_path):
    probabilities = np.array([[0, 1, 0, NAN], [0, 0, 0, 1], [1, 0, 0, NAN]])
    with BgenWriter(tmp_path / "c.bgen", 3, samples=list("abc")) as writer:
        writer.add_variant("v", "rs1", "1", 5, ["A", "G"], probabilities, ploidy=np.uint8([2, 3, 2]))

    actual = load_genotype_files(tmp_path / "c.bgen")

    np.testing.assert_array_equal(actual.dosages, [[1, NAN, 0]])
    assert actual.removed_calls == {CallFilter.POLYPLOID: 1}


def test_glow_decoder_does_not_treat_other_alt_allele_as_missing():
    first_alt_columns = {"GT": [[1, -1], [-1, -1], [0, -1], [-1, -1]]}
    second_alt_columns = {"GT": [[-1, 1], [1, 1], [0, 1], [-1, -1]]}

    actual_dosages, _ = decode_rows([("A", "G", first_alt_columns), ("A", "T", second_alt_columns)])

    np.testing.assert_array_equal(actual_dosages, [[1, 0, 0, NAN], [1, 2, 1, NAN]])


def test_glow_decoder_reads_per_haplotype_probabilities_of_phased_bgen():
    actual_dosages, _ = decode_rows(
        [("A", "G", {"GP": [[1.0, 0, 0, 1], [0, 1, 0, 1], [0, 1], [1, 0, 1, 0]]})], ["GP"]
    )

    assert actual_dosages.tolist() == [[1, 2, 2, 0]]


def test_listing_skips_and_counts_file_without_records(tmp_path):
    paths = [write_vcf(tmp_path / "empty.vcf"), write_vcf(tmp_path / "full.vcf", "1 10 A G GT 0/1 0/0")]

    actual = load_genotype_files(*paths)

    assert actual.dosages.tolist() == [[1, 0]]
    assert actual.listing.read_summary["skipped"] == "1 of 2 files, which hold no record"


def test_listing_rejects_input_when_no_file_has_records(tmp_path):
    with pytest.raises(InputError, match=r"empty\.vcf holds no variants"):
        load_genotype_files(write_vcf(tmp_path / "empty.vcf"))


def test_bed_without_fam_requires_sample_file_of_another_input_or_option(tmp_path):
    paths = [write_bed(tmp_path / name, [[0, 1, 2]]) for name in ("first", "second")]
    (tmp_path / "second.fam").unlink()

    assert load_genotype_files(*paths).dosages.tolist() == [[0, 1, 2]] * 2
    assert load_genotype_files(paths[1], sample_path=tmp_path / "first.fam").dosages.tolist() == [[0, 1, 2]]
    with pytest.raises(InputError, match=r"needs second\.fam beside it.*--sample"):
        load_genotype_files(paths[1])


@pytest.mark.parametrize("site", ["27 1000", "26 30000000", "25 20000000"])
def test_non_human_chromosome_codes_require_autosome_count(tmp_path, site):
    path = write_vcf(
        tmp_path / "c.vcf", "23 5000000 A G GT 0/1 0/0", f"{site} A G GT 0/1 0/0", "30 9 A G GT 1 0/0"
    )

    with pytest.raises(InputError, match="--autosome-count"):
        load_genotype_files(path)
    assert load_genotype_files(path, autosome_count=29).variants["chrom"].to_list() == ["23", site[:2], "X"]


def test_listing_converts_plink_human_chromosome_codes(tmp_path):
    sites = ["23 5000000", "24 5000000", "25 100000", "25 155000000", "26 16000", "99 5"]

    actual = load_genotype_files(write_vcf(tmp_path / "c.vcf", *(f"{site} A G GT 0/1 0/0" for site in sites)))

    assert actual.variants["chrom"].to_list() == ["X", "Y", "X", "X", "MT", "99"]
