"""Redundant FORMAT fields, haploid dosages, sex, split sites and FILTER."""

import numpy as np
import polars as pl
import pytest
from genotype_support import (
    build_vcf_records,
    encode_bgen_v11,
    format_gt_calls,
    format_vcf,
    load_genotype_files,
    write_vcf_records,
)
from support import needs_plink2, run_command, simulate_dosages, write_bed, write_delimited

from prs_spark import InputError
from prs_spark.formats.genotypes.split_sites import flag_excess_alt_frequency

NAN = np.nan
DOSAGE_TOLERANCE = 1 / 254 + 1e-6  # the maximum quantisation error of a stored dosage
MALE_MASK = np.arange(20) % 2 == 0


def load_vcf_records(directory, records, **options):
    """Write `records` as a VCF, and load it with the `options` of `load_genotype_files`."""
    return load_genotype_files(write_vcf_records(directory / "a.vcf", records), **options)


def join_fields(*fields):
    """Join one array `(variants, samples)` per FORMAT field into colon-separated calls."""
    calls = []
    for field_rows in zip(*fields, strict=True):
        calls.append([":".join(map(str, values)) for values in zip(*field_rows, strict=True)])
    return calls


def write_sex_table(directory, male_mask):
    """Write a file for --sex in PLINK's codes, and return its path."""
    return write_delimited(
        directory / "sex.txt",
        "IID sex",
        *(f"s{index} {2 - is_male}" for index, is_male in enumerate(male_mask)),
    )


def simulate_x_dosages(variant_count, male_mask, seed=0):
    """Simulate hard calls `(variants, samples)` on X, where a male has dosage 0 or 2."""
    rng = np.random.default_rng(seed)
    haplotypes = (rng.random((2, variant_count, len(male_mask))) < 0.4).astype(float)
    return haplotypes[0] + np.where(male_mask, haplotypes[0], haplotypes[1])


def format_x_calls(allele_counts, male_mask):
    """Return GT strings that are haploid in males and diploid in females."""
    return np.where(male_mask, (allele_counts // 2).astype(int).astype(str), format_gt_calls(allele_counts))


def assert_dosages_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=DOSAGE_TOLERANCE)


@pytest.mark.parametrize(("fields", "has_sex_file"), [("GT:DS", False), ("GT:DS", True), ("DS", True)])
def test_females_sharing_a_haplotype_are_not_inferred_male(tmp_path, fields, has_sex_file):
    expected_dosages = np.tile([2.0, 1, 1, 0, 1, 0, 1, 0], (40, 1))
    values_by_field = {"GT": format_gt_calls(expected_dosages), "DS": expected_dosages}
    calls = join_fields(*(values_by_field[field] for field in fields.split(":")))
    sex_path = write_sex_table(tmp_path, [False] * 8) if has_sex_file else None

    actual = load_vcf_records(tmp_path, build_vcf_records(fields, calls, "X"), sex_path=sex_path)

    assert_dosages_close(actual.dosages, expected_dosages)
    assert actual.sex == [2 * has_sex_file] * 8


def test_x_dosages_require_sex_file_when_females_share_a_haplotype(tmp_path):
    calls = join_fields(np.tile([2.0, 1, 1, 0, 1, 0, 1, 0], (40, 1)))

    with pytest.raises(InputError, match=r"such as s1.*--sex"):
        load_vcf_records(tmp_path, build_vcf_records("DS", calls, "X"))


@pytest.mark.parametrize("max_male_dosage", [1, 2])
@pytest.mark.parametrize("male_mask", [MALE_MASK, np.ones(6, bool)])
@pytest.mark.parametrize("gt_encoding", ["no GT", "haploid", "diploid", "uncalled"])
def test_male_x_allele_has_dosage_two_in_every_encoding(tmp_path, max_male_dosage, male_mask, gt_encoding):
    allele_counts = simulate_x_dosages(12, male_mask)
    dosages = np.where(male_mask, allele_counts * max_male_dosage / 2, allele_counts) * 0.96
    calls = (
        format_gt_calls(allele_counts)
        if gt_encoding == "diploid"
        else format_x_calls(allele_counts, male_mask)
    )
    if gt_encoding == "uncalled":
        calls[::2] = "."
    rows = join_fields(dosages) if gt_encoding == "no GT" else join_fields(calls, dosages)
    records = build_vcf_records("DS" if gt_encoding == "no GT" else "GT:DS", rows, "chrX")
    par_record = f"chrX 100000 A G DS {' '.join(['0.9'] * len(male_mask))}"

    actual = load_genotype_files(
        write_vcf_records(tmp_path / "a.vcf", [par_record, *records]),
        sex_path=write_sex_table(tmp_path, male_mask),
    )

    assert_dosages_close(actual.dosages, [[0.9] * len(male_mask), *allele_counts * 0.96])
    assert actual.listing.read_summary["male X"].startswith(f"DS from 0 to {max_male_dosage}")
    assert actual.listing.read_summary["sex"] == f"{len(male_mask)} from --sex"


def test_male_x_scale_is_not_inferred_from_leading_rare_variants(tmp_path):
    allele_counts = np.vstack([np.zeros((400, 20)), simulate_x_dosages(5, MALE_MASK)])
    dosages = np.maximum(allele_counts, 0.3)

    actual = load_genotype_files(
        write_vcf_records(
            tmp_path / "a.vcf",
            build_vcf_records("GT:DS", join_fields(format_x_calls(allele_counts, MALE_MASK), dosages), "X"),
        )
    )

    assert_dosages_close(actual.dosages, dosages)
    assert actual.sex == (2 - MALE_MASK).tolist()
    assert actual.listing.read_summary["sex"] == "20 from calls on X"


def test_sex_is_inferred_from_dosages_when_they_span_x(tmp_path):
    expected_dosages = simulate_x_dosages(600, MALE_MASK)
    calls = join_fields(np.where(MALE_MASK, expected_dosages / 2, expected_dosages))

    actual = load_vcf_records(tmp_path, build_vcf_records("DS", calls, "X", position_step=200_000))

    assert_dosages_close(actual.dosages, expected_dosages)


def test_x_dosages_are_rejected_when_female_is_listed_as_male(tmp_path):
    allele_counts = simulate_x_dosages(40, MALE_MASK)
    path = write_vcf_records(
        tmp_path / "a.vcf",
        build_vcf_records("DS", join_fields(np.where(MALE_MASK, allele_counts / 2, allele_counts)), "X"),
    )

    with pytest.raises(InputError, match="DS above 1 for s3"):
        load_genotype_files(path, sex_path=write_sex_table(tmp_path, MALE_MASK | (np.arange(20) == 3)))


def test_haploid_dosages_are_rescaled_on_y_but_not_for_diploid_mt_or_missing_gt(tmp_path):
    records = ["1 5 A G GT:DS .:0.4 0/1:1", "Y 5 A G DS 0.9 0.1", "MT 5 A G DS 1.8 0.2"]

    actual = load_vcf_records(tmp_path, records)

    assert_dosages_close(actual.dosages, [[0.4, 1], [1.8, 0.2], [1.8, 0.2]])


@pytest.fixture
def x_vcf_path(tmp_path):
    """GT calls on X, where female s1 has one haploid call and male s2 has no calls."""
    calls = format_x_calls(simulate_x_dosages(10, MALE_MASK), MALE_MASK)
    calls[0, 1] = "0"
    calls[:, 2] = "."
    return write_vcf_records(tmp_path / "a.vcf", build_vcf_records("GT", calls, "X"))


def test_sex_is_inferred_from_ploidy_despite_one_haploid_call(x_vcf_path):
    assert load_genotype_files(x_vcf_path).sex[:4] == [1, 2, 0, 2]


def test_sex_file_overrides_ploidy_of_one_sample(tmp_path, x_vcf_path):
    sex_path = write_delimited(tmp_path / "one.txt", "IID sex", "s0 F")

    actual = load_genotype_files(x_vcf_path, sex_path=sex_path)

    assert actual.sex[0] == 2
    assert "--sex overrules calls on X in 1 of the samples" in actual.listing.read_summary["sex"]


def test_sex_file_is_rejected_when_it_contradicts_ploidy_of_all_samples(tmp_path, x_vcf_path):
    with pytest.raises(InputError, match="contradicts calls on X"):
        load_genotype_files(x_vcf_path, sex_path=write_sex_table(tmp_path, ~MALE_MASK))


def test_sample_files_that_disagree_on_sex_require_sex_file(tmp_path):
    first_path = write_bed(tmp_path / "a", [[0, 1, 2, 0]], sexes=[1, 2, 1, 2])
    second_path = write_bed(tmp_path / "b", [[0, 1, 2, 0]], sexes=[1, 1, 0, 2])
    sex_path = write_delimited(tmp_path / "one.txt", "IID sex", "s1 2")

    with pytest.raises(InputError, match="differ on the sex of 1 of the samples, such as s1"):
        load_genotype_files(first_path, second_path)
    assert load_genotype_files(first_path, second_path, sex_path=sex_path).sex == [1, 2, 1, 2]


def test_sex_file_is_rejected_when_it_contradicts_sample_file(tmp_path):
    path = write_bed(tmp_path / "a", [[0, 1, 2, 0]], sexes=[1, 2, 1, 2])

    with pytest.raises(InputError, match="contradicts the sample file"):
        load_genotype_files(path, sex_path=write_sex_table(tmp_path, [False, True, False, True]))


def format_field(field_name, allele_counts):
    """Encode hard calls as the values of GT, DS, HDS or GP."""
    encodings_by_field = {"GT": ["0|0", "0|1", "1|1"], "DS": ["0", "1", "2"], "HDS": ["0,0", "0,1", "1,1"]}
    return np.array(encodings_by_field.get(field_name, ["1,0,0", "0,1,0", "0,0,1"]))[
        allele_counts.astype(int)
    ]


@pytest.mark.parametrize("sample_count", [1, 30])
@pytest.mark.parametrize("fields", ["GT:DS", "GT:HDS", "GT:GP", "DS:HDS", "DS:GP", "HDS:GP"])
def test_contradictory_format_fields_are_rejected_unless_one_is_selected(tmp_path, fields, sample_count):
    allele_counts = simulate_dosages(np.random.default_rng(0), 12, sample_count)
    first_field, second_field = fields.split(":")
    path = write_vcf_records(
        tmp_path / "a.vcf",
        build_vcf_records(
            fields,
            join_fields(
                format_field(first_field, allele_counts), format_field(second_field, 2 - allele_counts)
            ),
        ),
    )

    with pytest.raises(InputError, match=r"disagree.*--field"):
        load_genotype_files(path)
    assert_dosages_close(load_genotype_files(path, field=first_field).dosages, allele_counts)
    assert_dosages_close(load_genotype_files(path, field=second_field).dosages, 2 - allele_counts)


@pytest.fixture
def imputed_calls():
    """GT strings and uncertain dosages `(variants, samples)`, of which one call is discordant."""
    haplotypes = np.random.default_rng(1).random((2, 100, 40)).round(2)
    dosages = haplotypes.sum(axis=0).round(2)
    calls = format_gt_calls((haplotypes > 0.5).sum(axis=0))
    calls[0, 0] = "0/0" if dosages[0, 0] > 1 else "1/1"
    return calls, dosages


def test_vcf_reader_accepts_uncertain_dosages_and_one_discordant_call(tmp_path, imputed_calls):
    calls, dosages = imputed_calls

    actual = load_vcf_records(tmp_path, build_vcf_records("GT:DS", join_fields(calls, dosages)))

    assert_dosages_close(actual.dosages, dosages)
    assert actual.listing.read_summary["field"] == "DS"


def test_vcf_reader_rejects_variant_whose_dosages_are_reversed(tmp_path, imputed_calls):
    calls, dosages = imputed_calls
    calls[7] = "0/0"
    dosages[7] = 2

    with pytest.raises(InputError, match="40 of the 40 calls at 1:5000700"):
        load_vcf_records(tmp_path, build_vcf_records("GT:DS", join_fields(calls, dosages)))


@needs_plink2
def test_pgen_reader_rejects_dosages_that_contradict_hard_calls(tmp_path):
    path = write_vcf_records(tmp_path / "a.vcf", ["1 5 A G DS " + " ".join(["0.0625"] * 8)])
    run_command("plink2", "--vcf", path, "dosage=DS", "--make-pgen", "--out", tmp_path / "b")
    data = (tmp_path / "b.pgen").read_bytes()
    (tmp_path / "b.pgen").write_bytes(data[:-16] + np.full(8, 30_000, "<u2").tobytes())

    with pytest.raises(InputError, match="dosages and the hard calls disagree"):
        load_genotype_files(tmp_path / "b.pgen")


def test_vcf_reader_sums_haplotype_dosages(tmp_path):
    records = [
        "1 1 A G GT:HDS 0|1:0.2,0.7 0|0:0.1,0.3 1|1:.",
        "1 2 A G HDS 0.2,0.7 1,1 .",
        "X 5000000 A G GT:HDS 1:0.8 0|1:0.1,0.9 0:0.1",
    ]

    actual = load_vcf_records(tmp_path, records)

    assert_dosages_close(actual.dosages, [[0.9, 0.4, 2], [0.9, 2, NAN], [1.6, 1, 0.2]])
    assert actual.listing.read_summary["field"] == "HDS"


def test_probabilities_are_normalised_when_their_sum_is_below_one(tmp_path):
    probabilities = [[0.5, 0, 0], [0.25, 0.25, 0], [0, 0.2, 0.6], [0, 0, 0]]
    (tmp_path / "a.bgen").write_bytes(encode_bgen_v11([probabilities]))
    write_delimited(
        tmp_path / "a.sample", "ID_1 ID_2 missing", "0 0 0", *(f"s{index} s{index} 0" for index in range(4))
    )
    text = " ".join(",".join(map(str, row)) for row in probabilities)
    for path in (tmp_path / "a.bgen", write_vcf_records(tmp_path / "a.vcf", [f"1 1 A G GP {text}"])):
        assert_dosages_close(load_genotype_files(path).dosages, [[0, 0.5, 1.75, NAN]])


GENOTYPES = [(0, 0), (0, 1), (1, 1), (0, 2), (1, 2), (2, 2), (None, None)]
ALT_DOSAGES = np.array([[NAN if None in pair else pair.count(alt) for pair in GENOTYPES] for alt in (1, 2)])


@pytest.mark.parametrize("other_alt_code", ["0", "."])
def test_split_records_yield_dosages_and_site_of_multiallelic_record(tmp_path, other_alt_code):
    def format_record(alt_index, base):
        codes = {0: "0", alt_index: "1", 3 - alt_index: other_alt_code, None: "."}
        return f"1 5 A {base} GT " + " ".join(
            f"{codes[first]}/{codes[second]}" for first, second in GENOTYPES
        )

    indel_record = "1 5 AT A GT" + " 0/0" * len(GENOTYPES)
    actual = load_genotype_files(
        write_vcf_records(
            tmp_path / "a.vcf",
            [format_record(1, "C"), indel_record, format_record(2, "G"), format_record(1, "C")],
        )
    )
    assert_dosages_close(actual.dosages[[0, 2]], ALT_DOSAGES)
    assert actual.listing.site_indices.tolist() == [0, 1, 0, 3]


def test_vcf_reader_falls_back_to_gt_when_gp_is_partial_at_split_site(tmp_path):
    records = ["1 5 A C GT:GP 1/0:0.01,0,0 0/1:0,0.9,0.1", "1 5 A G GT:GP 0/1:0.01,0,0 0/0:0,0,0"]

    actual = load_vcf_records(tmp_path, records)

    assert_dosages_close(actual.dosages, [[1, 1.1], [1, 0]])


def test_half_call_is_missing_when_no_other_record_completes_it(tmp_path):
    records = [
        "1 5 A C GT 1/. ./. 0/.",
        "1 5 A G GT 0/0 0/1 0/.",
        "1 6 A C GT ./. 0/0 0/0",
        "1 6 A C GT 1/1 0/0 0/0",
    ]

    actual = load_vcf_records(tmp_path, records)

    assert_dosages_close(
        actual.dosages,
        [[NAN, 0, NAN], [0, 1, NAN], [2, 0, 0], [2, 0, 0]],
    )


@pytest.mark.parametrize("counts_ref", [(False, False), (False, True), (True, True)])
def test_bed_reader_infers_ref_from_allele_shared_by_split_snps(tmp_path, counts_ref):
    allele_pairs = [
        ("A", alt) if is_swapped else (alt, "A") for alt, is_swapped in zip("CG", counts_ref, strict=True)
    ]
    variants = pl.DataFrame(allele_pairs, ["a1", "a2"], orient="row").with_columns(
        chrom=1, pos=5, id=pl.lit(".")
    )

    actual = load_genotype_files(
        write_bed(tmp_path / "a", np.where(np.c_[list(counts_ref)], 2 - ALT_DOSAGES, ALT_DOSAGES), variants)
    )

    assert actual.variants.select("effect_allele", "other_allele").rows() == [("C", "A"), ("G", "A")]
    assert actual.listing.site_indices.tolist() == [0, 0]
    assert_dosages_close(actual.dosages, ALT_DOSAGES)


def test_bed_reader_gives_indel_separate_site_when_ref_column_varies(tmp_path):
    variants = pl.DataFrame({"a1": ["A", "A", "AT"], "a2": ["C", "G", "A"], "chrom": 1, "pos": 5, "id": "."})

    actual = load_genotype_files(write_bed(tmp_path / "a", np.full((3, 4), 2), variants))

    assert actual.listing.site_indices.tolist() == [0, 0, 2]


def test_flag_excess_alt_frequency_flags_site_whose_frequencies_exceed_one():
    actual_mask = flag_excess_alt_frequency(
        np.array([0, 0, 2, 2]), np.array([0.9, 0.8, 0.5, 0.5]), np.array([0, 1, 0, 1], bool)
    )

    assert actual_mask.tolist() == [True, True, False, False]


@pytest.mark.parametrize("is_pgen", [False, pytest.param(True, marks=needs_plink2)])
def test_listing_flags_filtered_records_unless_keep_filtered(tmp_path, is_pgen):
    filters = ["PASS", ".", "PASS;GENOTYPED", "LowQual", "GENOTYPED;q10"]
    path = write_vcf_records(
        tmp_path / "a.vcf",
        [f"FILTER={name} 1 {index + 1} A G GT 0/1 0/0" for index, name in enumerate(filters)],
    )
    if is_pgen:
        run_command("plink2", "--vcf", path, "--make-pgen", "--out", tmp_path / "a")
        path = tmp_path / "a.pgen"

    assert load_genotype_files(path).listing.failed_filter_mask.tolist() == [False, False, False, True, True]
    assert not load_genotype_files(path, keep_filtered=True).listing.failed_filter_mask.any()


def test_vcf_reader_accepts_omitted_trailing_format_fields(tmp_path):
    records = ["1 1 A G DS:GT 0.5 1", "1 2 A G DS:GT 0.5 .:1/1", "1 3 A G GT:DS:HDS:GP 0/1 0/0"]

    actual = load_vcf_records(tmp_path, records)

    assert_dosages_close(
        actual.dosages,
        [[0.5, 1], [0.5, 2], [1, 0]],
    )


def test_vcf_reader_ignores_empty_lines_and_crlf(tmp_path):
    text = format_vcf(["1 1 A G GT 0/1 0/0", "1 2 A G GT 1/1 0/1"]).replace("1\t2\t", "\n1\t2\t") + "\n"
    (tmp_path / "a.vcf").write_bytes(text.replace("\n", "\r\n").encode())

    assert_dosages_close(load_genotype_files(tmp_path / "a.vcf").dosages, [[1, 0], [2, 1]])


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("\ts1\n", "\n", "has 11 fields"),
        ("0/1:1", "0/2:1", "allele that ALT does not list"),
        ("ID=DS", "ID=XX", "does not declare DS"),
        ("\n1\t1\t.\tA\tG\t.\t.\t.\tGT:DS\t0/1", "\n2\t1\t.\tA\tG\t.\t.\t.\tGT:DS\tx/1", "not valid VCF"),
        ("0/0:0\n", "0/0:0\n#CHROM\tPOS\n", "second header"),
    ],
)
def test_vcf_reader_rejects_malformed_records_that_htslib_accepts(tmp_path, old_text, new_text, message):
    (tmp_path / "a.vcf").write_text(format_vcf(["1 1 A G GT:DS 0/1:1 0/0:0"]).replace(old_text, new_text))

    with pytest.raises(InputError, match=message):
        load_genotype_files(tmp_path / "a.vcf")
