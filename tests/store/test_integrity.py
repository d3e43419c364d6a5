"""Corrupt storage raises one error that names the dataset, on both backends."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable
from support import (
    make_variant_table,
    read_score_matrix,
    simulate_dosages,
    write_bed,
    write_pheno,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.cli import main
from prs_spark.store.checksums import hash_rows

each_backend = pytest.mark.parametrize("route", ["executor", "spark_backend"])
STRINGS = ["", None, "rs1", "a text of over eight bytes"]


def compute_checksums(**columns):
    """Return the checksum of each row of `columns`."""
    return hash_rows(pa.record_batch(columns), columns).tolist()


def test_checksum_is_independent_of_arrow_type_and_offset():
    for dtype in (pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())):
        assert compute_checksums(a=pa.array(["x", *STRINGS], dtype)[1:]) == compute_checksums(a=STRINGS)
    for integers in ([1, -2, None], [1, -2]):
        assert compute_checksums(a=pa.array(integers, pa.int32())) == compute_checksums(a=integers)


def test_checksum_normalises_signed_zero_and_nan_in_lists():
    lists = pa.array([[9.0], [-0.0, -np.nan], [], None], pa.large_list(pa.float64()))[1:]

    assert compute_checksums(a=lists) == compute_checksums(a=[[0.0, np.nan], [], None])


def test_checksum_ignores_null_column():
    assert compute_checksums(a=[1], new=pa.nulls(1)) == compute_checksums(a=[1])


def test_checksum_differs_when_values_differ():
    assert compute_checksums(a=[1], b=[2]) != compute_checksums(a=[2], b=[1])
    assert len(set(compute_checksums(a=STRINGS))) == 4


def test_checksum_changes_when_a_bit_is_flipped_or_words_are_swapped():
    bits = np.random.default_rng(0).integers(0, 2, 8 * 45).astype(np.uint8)
    flipped_payloads = np.packbits(bits ^ np.eye(len(bits), dtype=np.uint8), axis=1)
    payload = np.packbits(bits).tobytes()

    payloads = [
        payload,
        payload + b"\0",
        payload[8:16] + payload[:8] + payload[16:],
        *map(bytes, flipped_payloads),
    ]

    assert len(set(np.array(compute_checksums(calls=payloads), np.uint64).astype(np.int32))) == len(payloads)


@pytest.fixture(scope="module")
def valid_datasets(executor, tmp_path_factory):
    """A directory of valid datasets, and a byte sequence that occurs in the cohort's genotype file."""
    directory = tmp_path_factory.mktemp("intact")
    rng = np.random.default_rng(0)
    dosages = simulate_dosages(rng, 20, 200)
    bed_path = write_bed(directory / "c", dosages)
    weights_path = write_weights(directory / "w.txt", make_variant_table(20), rng.normal(size=20))
    write_pheno(directory / "y.tsv", y=rng.normal(size=200))
    cohort = prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort", compression="none")
    weights = prs_spark.import_weights(executor, weights_path, out=directory / "weights")
    prs_spark.score(executor, cohort, weights=weights, out=directory / "scores")
    return directory, cohort.read("genotypes")["cells"][0][500:550]


@pytest.fixture
def dataset_copy(valid_datasets, tmp_path, monkeypatch):
    """A copy of the valid datasets, in the working directory."""
    shutil.copytree(valid_datasets[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def get_data_file(table):
    """Return the only Parquet file of the table at `table`."""
    (file,) = Path(table).rglob("*.parquet")
    return file


def flip_bit(file, byte_sequence):
    """Flip one bit of `file`, within the first occurrence of `byte_sequence`."""
    data = bytearray(file.read_bytes())
    data[data.index(byte_sequence) + 3] ^= 4
    file.write_bytes(data)


def score_cohort(executor):
    """Score the cohort in the working directory."""
    return prs_spark.score(executor, "cohort", weights="weights", out="new_scores")


@each_backend
def test_score_detects_flipped_bit(request, route, valid_datasets, dataset_copy):
    session = request.getfixturevalue(route)
    flip_bit(get_data_file("cohort/genotypes"), valid_datasets[1])

    with pytest.raises(InputError, match=r"cohort is corrupt: .*genotypes .*checksum.*backup"):
        score_cohort(session)
    assert not Path("new_scores").exists()


@each_backend
def test_score_and_gwas_fail_when_genotype_rows_are_missing(request, route, dataset_copy):
    session = request.getfixturevalue(route)
    DeltaTable("cohort/genotypes").delete("variant = 0")

    with pytest.raises(InputError, match=r"cohort is corrupt: .*returned 0 cells where 20 were written"):
        score_cohort(session)
    with pytest.raises(InputError, match="returned 0 rows"):
        prs_spark.gwas(session, "cohort", pheno="y.tsv", trait="y", out="gwas")


def test_score_detects_missing_window_when_shard_is_split_across_tasks(
    executor, force_distributed_plan, tmp_path
):
    rng = np.random.default_rng(0)
    prs_spark.import_genotypes(
        executor, write_bed(tmp_path / "c", simulate_dosages(rng, 400, 60)), out=tmp_path / "cohort"
    )
    weights_path = write_weights(tmp_path / "w.txt", make_variant_table(400), rng.normal(size=400))
    DeltaTable(tmp_path / "cohort/genotypes").delete("variant = 64")
    force_distributed_plan()

    with pytest.raises(InputError, match=r"cohort is corrupt: .*returned 160 cells where 192 were"):
        prs_spark.score(executor, tmp_path / "cohort", weights=weights_path, out=tmp_path / "scores")


@each_backend
def test_read_reports_corruption_when_file_is_truncated(request, route, dataset_copy):
    session = request.getfixturevalue(route)
    file = get_data_file("cohort/samples")
    file.write_bytes(file.read_bytes()[:-20])

    with pytest.raises(InputError, match=r"cohort is corrupt: a file of its table samples"):
        prs_spark.info(session, "cohort").read("samples")


@pytest.mark.parametrize(
    "table", ["cohort/genotypes", "cohort/variants", "weights/weights", "weights/models"]
)
@pytest.mark.parametrize("missing_item", ["file", "log entry", "table"])
def test_check_names_table_when_part_of_it_is_missing(executor, dataset_copy, table, missing_item):
    if missing_item == "table":
        shutil.rmtree(table)
    else:
        (
            get_data_file(table) if missing_item == "file" else max(Path(table, "_delta_log").glob("*.json"))
        ).unlink()
    dataset_name, table_name = table.split("/")

    with pytest.raises(InputError, match=f"{dataset_name} is corrupt: .*{table_name}"):
        prs_spark.check(executor, dataset_name)


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("weights/weights", "pos", "pos + 1"),
        ("cohort/variants", "frequency", "0.5"),
        ("cohort/manifest", "build", "'x'"),
    ],
)
def test_score_detects_modified_value(executor, dataset_copy, table, column, value):
    DeltaTable(table).update({column: value})

    with pytest.raises(InputError, match="does not match its checksum"):
        score_cohort(executor)


def test_readers_reject_scores_when_rows_are_missing(executor, dataset_copy):
    DeltaTable("scores/scores").delete("sample >= 100")

    with pytest.raises(InputError, match="scores is corrupt"):
        prs_spark.evaluate(executor, "scores", pheno="y.tsv", trait="y", out="evaluation")
    with pytest.raises(InputError, match="scores is corrupt"):
        prs_spark.export(executor, "scores", out="s.tsv")
    with pytest.raises(InputError, match="scores is corrupt"):
        prs_spark.info(executor, "scores").get_spark_frame("scores")
    assert not Path("s.tsv").exists()


def test_check_prints_row_counts(executor, dataset_copy, capsys):
    main(["check", "cohort"])

    assert "genotypes: 1\n" in capsys.readouterr().out


def test_check_exits_with_error_when_genotypes_are_corrupt(executor, valid_datasets, dataset_copy, capsys):
    flip_bit(get_data_file("cohort/genotypes"), valid_datasets[1])

    with pytest.raises(SystemExit, match="1"):
        main(["check", "cohort"])
    assert "cohort is corrupt" in capsys.readouterr().err


def test_format_1_row_counts_are_verified_across_append_and_removal(executor, format1):
    for dataset_name in ("cohort", "sumstats", "ld", "weights", "ancestry", "scores"):
        assert "no checksums" in prs_spark.check(executor, dataset_name).summary["verified"]

    original_scores = read_score_matrix(prs_spark.info(executor, "scores"))
    sites = prs_spark.info(executor, "cohort").read("variants").sort("variant")
    sites = sites.rename({"effect_allele": "a1", "other_allele": "a2"})
    bed_path = write_bed("more", simulate_dosages(np.random.default_rng(0), 150, 5), sites)
    prs_spark.import_genotypes(executor, bed_path, out="cohort", append=True)

    assert prs_spark.check(executor, "cohort").summary["rows"]["genotypes"] == 150 + 5

    Path("withdrawn").write_text("s0_1\n")
    remaining_scores = read_score_matrix(prs_spark.remove_samples(executor, "scores", samples="withdrawn"))

    np.testing.assert_array_equal(remaining_scores, original_scores[:, 1:])
    assert prs_spark.check(executor, "scores").summary["rows"]["scores"] == 119
    for table, condition in {"ld/blocks": "block = 0", "sumstats/variants": "row = 0"}.items():
        DeltaTable(table).delete(condition)
        with pytest.raises(InputError, match="is corrupt"):
            prs_spark.check(executor, table.split("/")[0])


def test_update_detects_changed_ids_chromosomes_and_frequencies(executor, dataset_copy):
    variants = make_variant_table(20)
    weights = np.arange(1.0, 21)
    frequency_lines = [
        f"1 {pos} {variant_id} G A 0.5" for pos, variant_id in variants.select("pos", "id").rows()
    ]
    Path("a.afreq").write_text("\n".join(["#CHROM POS ID REF ALT ALT_FREQS", *frequency_lines]))

    def update_scores(variants, frequencies="a.afreq", **extra_columns):
        weights_path = write_weights("m.txt", variants, weights, **extra_columns)
        return prs_spark.score(
            executor, "cohort", weights=weights_path, frequencies=frequencies, out="s", update=True
        )

    update_scores(variants)

    assert update_scores(variants, shutil.copy("a.afreq", "moved.afreq")).summary["computed_scores"] == 0
    for changed_variants, extra_columns in [
        (variants.with_columns(id=variants["id"].reverse()), {}),
        (make_variant_table(20, chrom="2"), {}),
        (variants, {"allelefrequency_effect": 0.3}),
    ]:
        with pytest.raises(InputError, match="other weights"):
            update_scores(changed_variants, **extra_columns)

    Path("a.afreq").write_text(Path("a.afreq").read_text().replace("0.5", "0.4"))

    with pytest.raises(InputError, match="another --frequencies"):
        update_scores(variants)
