"""Reading of PLINK, BGEN, VCF and BCF files, including truncated and public ones."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from bgen import BgenWriter
from support import needs_plink2, read_genotype_file, run_command, simulate_dosages, write_bed, write_vcf

from prs_spark import InputError
from prs_spark.formats.genotypes import open_genotypes

NAN = np.nan
DOSAGE_TOLERANCE = 1 / 254 + 1e-6  # the maximum quantisation error of a stored dosage


def parse_dosage(text, field, alt_index):
    """Return the dosage of ALT allele `alt_index` from one GT value, or from one biallelic GP value."""
    if field == "GP":
        return NAN if text[0] == "." else np.array(text.split(","), float) @ [0, 1, 2]
    return NAN if "." in text else text.replace("|", "/").split("/").count(str(alt_index))


def parse_vcf_dosages(path, field):
    """Return dosages `(ALT alleles, samples)` from `field`, independently of the reader under test."""
    rows = []
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        for columns in (line.split() for line in lines if not line.startswith("#")):
            field_index = columns[8].split(":").index(field)
            values = [call.split(":")[field_index] for call in columns[9:]]
            alt_count = 1 if field == "GP" else columns[4].count(",") + 1
            for alt_index in range(1, alt_count + 1):
                rows.append([parse_dosage(text, field, alt_index) for text in values])
    return np.array(rows, float)


@pytest.mark.parametrize("sample_count", [4, 5, 6, 7])
def test_bed_reader_returns_written_dosages(tmp_path, sample_count):
    expected_dosages = simulate_dosages(np.random.default_rng(0), 150, sample_count, missing_rate=0.1)

    _, actual_dosages = read_genotype_file(write_bed(tmp_path / "a", expected_dosages))

    np.testing.assert_array_equal(actual_dosages, expected_dosages)


@needs_plink2
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--make-pgen vzs", "b.pgen"),
        ("--export bgen-1.1 ref-first", "b.bgen"),
        ("--export bgen-1.3 ref-first", "b.bgen"),
        ("--export vcf bgz", "b.vcf.gz"),
        ("--export bcf", "b.bcf"),
    ],
)
def test_readers_return_same_dosages_for_every_plink2_export(tmp_path, options, name):
    expected_dosages = simulate_dosages(np.random.default_rng(1), 100, 23, missing_rate=0.1)
    run_command(
        "plink2",
        "--bfile",
        write_bed(tmp_path / "a", expected_dosages)[:-4],
        *options.split(),
        "--out",
        tmp_path / "b",
    )

    actual_listing, actual_dosages = read_genotype_file(tmp_path / name)

    assert set(actual_listing["alt"]) == {"A"}
    np.testing.assert_array_equal(actual_dosages, expected_dosages)


@needs_plink2
def test_pgen_reader_returns_fractional_dosages(tmp_path):
    vcf_path = write_vcf(tmp_path / "a.vcf", "a b c", "1 5 v A G GT:DS 0/0:0.25 1/1:1.6 ./.:.")
    run_command("plink2", "--vcf", vcf_path, "dosage=DS", "--make-pgen", "--out", tmp_path / "b")

    np.testing.assert_allclose(
        read_genotype_file(tmp_path / "b.pgen")[1], [[0.25, 1.6, NAN]], atol=DOSAGE_TOLERANCE
    )


def test_vcf_reader_decodes_mixed_fields_ploidies_and_multiallelic_sites(tmp_path):
    path = write_vcf(
        tmp_path / "a.vcf",
        "a b c",
        "1 1 . A C,G GT 0/1 0|2 1/2",
        "1 2 . A C GT:DS 0/0:0.3 1/1 ./.:.",
        "1 3 . A C GP 0.1,0.2,0.7 1,0,0 .",
        "1 4 . A . GT 0/0 0/. ./.",
        "X 5000000 . A C GT 1 . 0/1",
        "X 5000001 . A C GT:DS 1:0.9 0:0.1 1/1:1.8",
    )
    expected = [
        [1, 0, 1],
        [0, 1, 1],
        [0.3, 2, NAN],
        [1.6, 0, NAN],
        [0, NAN, NAN],
        [2, NAN, 1],
        [1.8, 0.2, 1.8],
    ]

    np.testing.assert_allclose(read_genotype_file(path)[1], expected, atol=DOSAGE_TOLERANCE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("1 1 . A C DS 2.5 0", "outside 0 to 2"),
        ("1 1 . A C GP 0,30,60 0,30,60", "Phred"),
        ("1 1 . A C,G DS 1 0", "2 ALT alleles"),
        ("1 1 . A C GT 0/0", "not valid VCF"),
    ],
)
def test_vcf_reader_rejects_invalid_record(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        read_genotype_file(write_vcf(tmp_path / "a.vcf", "a b", record))


def test_bgen_reader_distinguishes_zero_dosage_from_missing(tmp_path):
    with BgenWriter(tmp_path / "a.bgen", 3, samples=["a", "b", "c"]) as writer:
        writer.add_variant("v", "rs1", "01", 5, ["A", "G"], np.array([[1, 0, 0], [NAN] * 3, [0, 0.4, 0.6]]))
        writer.add_variant(
            "w",
            "rs2",
            "X",
            5,
            ["A", "G"],
            np.array([[0, 1, NAN], [0, 1, 0], [1, 0, NAN]]),
            ploidy=np.array([1, 2, 1], np.uint8),
        )
        writer.add_variant(
            "x", "rs3", "X", 6, ["A", "G"], np.array([[0, 1, 1, 0], [0, 1, 0, 1], [NAN] * 4]), phased=True
        )

    np.testing.assert_allclose(
        read_genotype_file(tmp_path / "a.bgen")[1],
        [[0, NAN, 1.6], [2, 1, 0], [1, 2, NAN]],
        atol=DOSAGE_TOLERANCE,
    )


@pytest.mark.parametrize(
    ("suffix", "sample_count", "message"),
    [
        (".bed", 8, "truncated"),
        (".bim", 8, "truncated"),
        (".fam", 9, "truncated"),
        (".fam", 8, "lost a line"),
        (".fam", 7, "lost a line"),
    ],
)
def test_bed_reader_rejects_truncated_fileset(tmp_path, suffix, sample_count, message):
    path = Path(write_bed(tmp_path / "a", simulate_dosages(np.random.default_rng(2), 30, sample_count)))
    data = path.with_suffix(suffix).read_bytes()
    path.with_suffix(suffix).write_bytes(
        data[:-1] if suffix == ".bed" else data[: data.rindex(b"\n", 0, -1) + 1]
    )

    with pytest.raises(InputError, match=message):
        read_genotype_file(path)


@needs_plink2
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--make-pgen", "b.pgen"),
        ("--export bgen-1.2", "b.bgen"),
        ("--export vcf bgz", "b.vcf.gz"),
        ("--export vcf", "b.vcf"),
        ("--export bcf", "b.bcf"),
    ],
)
@pytest.mark.parametrize("removed_byte_count", [3, 700])
def test_readers_reject_truncated_file(tmp_path, options, name, removed_byte_count):
    dosages = simulate_dosages(np.random.default_rng(3), 400, 60)
    run_command(
        "plink2",
        "--bfile",
        write_bed(tmp_path / "a", dosages)[:-4],
        *options.split(),
        "--out",
        tmp_path / "b",
    )
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-removed_byte_count])

    with pytest.raises(InputError, match="truncated"):
        read_genotype_file(tmp_path / name)


def test_vcf_reader_rejects_truncated_gzip(tmp_path):
    calls = np.random.default_rng(0).choice(["0/0", "0/1"], (20000, 4))
    vcf_path = Path(
        write_vcf(
            tmp_path / "a.vcf",
            "a b c d",
            *(f"1 {index + 1} . A C GT {' '.join(row)}" for index, row in enumerate(calls)),
        )
    )
    (tmp_path / "a.vcf.gz").write_bytes(gzip.compress(vcf_path.read_bytes())[:-500])

    with pytest.raises(InputError, match="truncated"):
        read_genotype_file(tmp_path / "a.vcf.gz")


def test_fam_sample_ids_are_read_as_strings(tmp_path):
    expected_ids = ["f 007", "f 7", "f 1e3", "f NA", "g 7", "#h #1"]
    (file,) = open_genotypes(
        [write_bed(tmp_path / "a", np.zeros((1, 6)), sample_ids=expected_ids)], None, None
    )

    assert [f"{fid} {iid}" for fid, iid, _ in file.read_samples().rows()] == expected_ids


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("8bits", 0.001),
        ("8bits.zstd", 0.012),
        ("8bits.uncompressed", 0.012),
        ("16bits", 0.012),
        ("16bits.oxford", 0.012),
        ("v11", 0.012),
        ("3bits", 0.3),
    ],
)
def test_public_bgen_matches_its_vcf(public, name, tolerance):
    directory = public / "genotypes/bgen"
    vcf_listing, vcf_dosages = read_genotype_file(directory / "example.8bits.vcf.gz")
    expected_dosages = parse_vcf_dosages(directory / "example.8bits.vcf.gz", "GP")
    listing, actual_dosages = read_genotype_file(
        directory / f"example.{name}.bgen", directory / "example.sample"
    )

    np.testing.assert_allclose(vcf_dosages, expected_dosages, atol=DOSAGE_TOLERANCE + 0.001)
    np.testing.assert_allclose(
        actual_dosages[np.argsort(listing["pos"])],
        expected_dosages[np.argsort(vcf_listing["pos"])],
        atol=DOSAGE_TOLERANCE + tolerance,
    )


def test_vcf_reader_converts_per_haplotype_probabilities_to_dosages(tmp_path):
    path = write_vcf(tmp_path / "a.vcf", "a b c", "1 100 . A G GP 1,0,0.5,0.5 0,1,0,1 .,.,.,.")

    np.testing.assert_allclose(read_genotype_file(path)[1], [[0.5, 2, np.nan]], atol=0.004)


def test_public_phased_bgen_matches_its_haplotypes(public):
    directory = public / "genotypes/bgen"
    lines = (directory / "haplotypes.haps").read_text().splitlines()
    haplotypes = np.array([line.split()[6:] for line in lines], float)

    _, actual_dosages = read_genotype_file(directory / "haplotypes.bgen")

    np.testing.assert_array_equal(actual_dosages, haplotypes[:, ::2] + haplotypes[:, 1::2])


def test_public_phased_bgen_matches_its_vcf(public):
    _, expected_dosages = read_genotype_file(public / "genotypes/bgen/phased.8bits.vcf")

    _, actual_dosages = read_genotype_file(public / "genotypes/bgen/phased.8bits.bgen")

    np.testing.assert_allclose(actual_dosages, expected_dosages, atol=0.012)


@pytest.mark.parametrize("name", ["complex.bgen", "complex.23bits.bgen"])
def test_public_polyploid_bgen_matches_non_missing_calls_of_its_vcf(public, name):
    expected = read_genotype_file(public / "genotypes/bgen/complex.vcf")[1]
    actual = read_genotype_file(public / "genotypes/bgen" / name)[1]
    is_called = ~np.isnan(expected)

    assert is_called.mean() > 0.5
    np.testing.assert_allclose(actual[is_called], expected[is_called], atol=DOSAGE_TOLERANCE)


def list_alt_alleles(listing):
    """Return (pos, alt) for each ALT allele of each record."""
    return [(pos, alt) for pos, alts in listing.select("pos", "alt").rows() for alt in alts.split(",")]


def test_public_pgen_matches_its_vcf(public):
    vcf_path = public / "genotypes/pgen/1kg_phase3_chr21_start.vcf.gz"
    expected_dosages = parse_vcf_dosages(vcf_path, "GT")

    vcf_listing, vcf_dosages = read_genotype_file(vcf_path)
    pgen_listing, pgen_dosages = read_genotype_file(public / "genotypes/pgen/chr21_phase3_start.pgen")

    np.testing.assert_array_equal(vcf_dosages, expected_dosages)
    vcf_variants, pgen_variants = list_alt_alleles(vcf_listing), list_alt_alleles(pgen_listing)
    shared_variants = [variant for variant in pgen_variants if variant in vcf_variants]
    assert len(shared_variants) > 400
    pgen_indices = [pgen_variants.index(variant) for variant in shared_variants]
    vcf_indices = [vcf_variants.index(variant) for variant in shared_variants]
    np.testing.assert_array_equal(pgen_dosages[pgen_indices], expected_dosages[vcf_indices])
