"""Tests of `export` on cohorts: round trips through each genotype format, and compatibility with plink2."""

import gzip
from types import SimpleNamespace

import numpy as np
import pgenlib
import polars as pl
import pytest
from support import (
    make_variant_table,
    needs_plink2,
    read_cohort_dosages,
    read_genotype_file,
    run_command,
    simulate_shared_patterns,
    write_bed,
)

import prs_spark
from prs_spark import InputError
from prs_spark.formats.genotypes import plink, writers
from prs_spark.kernels.genotype_codec import copy_calls, pack_hard_calls

SAMPLES_WITH_IRREGULAR_IDS = pl.DataFrame(
    {"fid": ["a", "b", "0"], "iid": ["1", "1", "x y"], "sex": [1, 2, None]}
)
FIRST_299_VARIANT_IDS = [f"rs{number}" for number in range(1, 300)]


@pytest.fixture(scope="module")
def study(executor, tmp_path_factory):
    """A cohort imported in two batches. The second adds variants between those of the first."""
    directory = tmp_path_factory.mktemp("export")
    dosages = simulate_shared_patterns(np.random.default_rng(0), 150, 131, missing_rate=0.03)
    variants = pl.concat([make_variant_table(100, "2"), make_variant_table(50, "10", 100)])
    is_in_first_batch = np.arange(150) % 7 != 3
    dosages[~is_in_first_batch, :101] = np.nan
    sample_ids = [f"f{index // 2} s{index}" for index in range(131)]
    first_path = write_bed(
        directory / "a",
        dosages[is_in_first_batch, :101],
        variants.filter(is_in_first_batch),
        sample_ids[:101],
        sexes=[1, 2] * 50 + [0],
    )
    second_path = write_bed(directory / "b", dosages[:, 101:], variants, sample_ids[101:])
    prs_spark.import_genotypes(executor, first_path, out=directory / "c", build="GRCh38")
    cohort = prs_spark.import_genotypes(executor, second_path, out=directory / "c", append=True)
    return SimpleNamespace(cohort=cohort, dosages=dosages, variants=variants)


@pytest.mark.parametrize("offset", range(9))
def test_copy_calls_writes_at_any_sample_offset(offset):
    dosages = np.random.default_rng(offset).choice(np.array([0, 127, 254, 255], np.uint8), (3, offset + 13))
    actual_calls = np.full((3, -(-dosages.shape[1] // 4)), 255, np.uint8)

    for start, stop in ((offset, offset + 6), (0, offset), (offset + 6, offset + 13)):
        if stop > start:
            reversed_calls = pack_hard_calls(np.ascontiguousarray(dosages[::-1, start:stop]))
            copy_calls(reversed_calls, np.array([2, 1, 0]), start, actual_calls)

    assert (actual_calls == pack_hard_calls(dosages)).all()


@pytest.mark.parametrize(
    ("file_name", "sample_file_name"), [("g.bed", "g.fam"), ("g.pgen", "g.psam"), ("g.vcf.gz", None)]
)
def test_export_round_trips_hard_calls(
    executor, study, tmp_path, force_distributed_plan, file_name, sample_file_name
):
    force_distributed_plan()

    result = prs_spark.export(executor, study.cohort, out=tmp_path / file_name)

    actual_records, actual_dosages = read_genotype_file(tmp_path / file_name)
    np.testing.assert_array_equal(actual_dosages, study.dosages)
    assert actual_records.select("contig", "pos", "id", "alt", "ref").rows() == study.variants.rows()
    assert result.summary == {"samples": 131, "variants": 150, "calls": "hard calls"}
    assert not list(tmp_path.glob(".*"))
    if sample_file_name:
        actual_samples = plink.read_psam(str(tmp_path / sample_file_name))
        assert actual_samples[[1, 100]].rows() == [("f0", "s1", 2), ("f50", "s100", None)]


@needs_plink2
def test_exported_files_are_readable_by_plink2_and_tabix(executor, study, tmp_path):
    selection = {
        "keep": [f"s{index}" for index in range(3, 131, 2)],
        "extract": [f"rs{number}" for number in range(20, 140)],
    }

    for file_name, plink_option, plink_input in [
        ("a.bed", "--bfile", "a"),
        ("b.pgen", "--pfile", "b"),
        ("c.vcf.gz", "--vcf", "c.vcf.gz"),
    ]:
        prs_spark.export(executor, study.cohort, out=tmp_path / file_name, **selection)
        run_command("plink2", plink_option, tmp_path / plink_input, "--make-bed", "--out", tmp_path / "p")

        _, actual_dosages = read_genotype_file(tmp_path / "p.bed")
        np.testing.assert_array_equal(actual_dosages, study.dosages[19:139, 3::2])
        assert (tmp_path / "p.bed").read_bytes() == (tmp_path / "a.bed").read_bytes()
    run_command("plink2", "--pfile", tmp_path / "b", "--validate", "--out", tmp_path / "p")
    run_command("tabix", tmp_path / "c.vcf.gz")


@pytest.mark.parametrize("file_name", ["g.bed", "g.vcf.gz"])
def test_export_round_trips_on_spark_backend(study, spark_backend, tmp_path, file_name):
    prs_spark.export(spark_backend, study.cohort.path, out=tmp_path / file_name)

    _, actual_dosages = read_genotype_file(tmp_path / file_name)
    np.testing.assert_array_equal(actual_dosages, study.dosages)


@pytest.fixture(scope="module")
def imputed_study(executor, tmp_path_factory):
    """A cohort with fractional dosages, and with more variants than one PGEN block holds."""
    directory = tmp_path_factory.mktemp("imputed")
    variant_count = plink.PGEN_RECORDS_PER_BLOCK + 40
    dosages = simulate_shared_patterns(
        np.random.default_rng(1), variant_count, 9, missing_rate=0.02, fractional_rate=0.1
    )
    write_bed(directory / "in", np.zeros((variant_count, 9)))  # The .pgen uses its .bim and .fam.
    with pgenlib.PgenWriter(
        bytes(directory / "in.pgen"), 9, variant_count, False, dosage_present=True
    ) as writer:
        writer.append_dosages_batch(np.nan_to_num(dosages, nan=-9))
    cohort = prs_spark.import_genotypes(executor, directory / "in.pgen", out=directory / "c")
    return SimpleNamespace(cohort=cohort, dosages=dosages)


def test_export_preserves_dosages_in_multi_block_pgen(executor, imputed_study, tmp_path):
    prs_spark.export(executor, imputed_study.cohort, out=tmp_path / "g.pgen")

    _, actual_dosages = read_genotype_file(tmp_path / "g.pgen")
    np.testing.assert_allclose(actual_dosages, imputed_study.dosages, atol=1e-12)


def test_export_preserves_dosages_in_vcf(executor, imputed_study, tmp_path):
    prs_spark.export(executor, imputed_study.cohort, out=tmp_path / "g.vcf.gz", extract=FIRST_299_VARIANT_IDS)

    _, actual_dosages = read_genotype_file(tmp_path / "g.vcf.gz")
    np.testing.assert_allclose(actual_dosages, imputed_study.dosages[:299], atol=1e-12)


def test_export_rounds_dosages_in_bed(executor, imputed_study, tmp_path):
    result = prs_spark.export(
        executor, imputed_study.cohort, out=tmp_path / "g.bed", extract=FIRST_299_VARIANT_IDS
    )

    _, actual_dosages = read_genotype_file(tmp_path / "g.bed")
    np.testing.assert_array_equal(actual_dosages, np.rint(imputed_study.dosages[:299]))
    assert "rounded" in result.summary["calls"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"out": "g.bed"}, r"g\.fam exists"),
        ({"out": "g.bed", "keep": "g.fam", "overwrite": True}, "is the input"),
        ({"out": "g.tsv"}, "is not a genotype file"),
        ({"out": "h.bed", "extract": ["rs0"]}, "<extract list> lists no variant"),
    ],
)
def test_export_leaves_directory_unchanged_when_options_are_invalid(
    executor, study, tmp_path, monkeypatch, options, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.fam").write_text("original")

    with pytest.raises(InputError, match=expected_message):
        prs_spark.export(executor, study.cohort, **options)

    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("g.fam", "original")]


def test_format_fam_lines_rejects_id_with_space():
    with pytest.raises(InputError, match="'x y'"):
        writers.format_fam_lines("g.fam", SAMPLES_WITH_IRREGULAR_IDS)


def test_encode_vcf_header_prefixes_duplicate_iids_with_fid():
    actual_header = gzip.decompress(writers.encode_vcf_header("g", SAMPLES_WITH_IRREGULAR_IDS, ["1"], None))

    assert actual_header.endswith(b"\ta_1\tb_1\tx y\n")


def read_exported_table(path):
    """Read an exported table, as Parquet or TSV according to the extension of `path`."""
    if path.suffix == ".parquet":
        return pl.read_parquet(path)
    return pl.read_csv(path, separator="\t", null_values="NA")


@pytest.mark.parametrize("extension", ["tsv", "parquet"])
def test_export_writes_every_table_of_cohort(executor, study, tmp_path, monkeypatch, extension):
    monkeypatch.setattr("prs_spark.engine.exporters.tables._DEFAULT_ROWS_PER_READ", 40)

    for table_name, layout in study.cohort.layouts.items():
        path = tmp_path / f"{table_name}.{extension}"
        result = prs_spark.export(executor, study.cohort, table=table_name, out=path)

        actual_table = read_exported_table(path)
        assert actual_table.columns == list(layout.columns)
        assert len(actual_table) == result.summary["rows"] == len(study.cohort.read(table_name))
    assert read_exported_table(tmp_path / f"variants.{extension}")["variant"].to_list() == list(range(150))


def test_export_rejects_unknown_table(executor, study, tmp_path):
    with pytest.raises(InputError, match="Choose from: samples, variants"):
        prs_spark.export(executor, study.cohort, table="scores", out=tmp_path / "t.tsv")


@pytest.fixture(scope="module")
def spark_cohort(spark, study):
    """The cohort of `study`, opened in the Spark session."""
    return prs_spark.info(spark, study.cohort.path)


def test_cohort_dosages_selects_variants_and_samples(study, spark_cohort):
    frame = spark_cohort.dosages(["rs4", "rs120", "2:1000"], keep=[("f0", "s1"), "s130", "s7"])

    actual_dosages = {(row.iid, row.id): row.dosage for row in frame.collect()}
    expected_dosages = {}
    for variant_index in (0, 3, 119):
        for sample_index in (1, 7, 130):
            dosage = study.dosages[variant_index, sample_index]
            expected_dosages[f"s{sample_index}", f"rs{variant_index + 1}"] = (
                None if np.isnan(dosage) else dosage
            )
    assert actual_dosages == expected_dosages


def test_cohort_dosages_round_trips_through_import(spark, study, spark_cohort, tmp_path):
    frame = spark_cohort.dosages([f"rs{number}" for number in range(151)])

    reimported = prs_spark.import_genotypes(spark, frame, out=tmp_path / "c")

    sample_indices = [int(iid[1:]) for iid in reimported.read_samples()["iid"]]
    np.testing.assert_array_equal(read_cohort_dosages(reimported), study.dosages[:, sample_indices])
    assert reimported.read_samples().filter(iid="s9")["fid"].item() == "f4"
