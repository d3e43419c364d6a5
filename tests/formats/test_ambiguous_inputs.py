"""Sample lists, scoring files and paths that can be read in more than one way."""

import numpy as np
import polars as pl
import pytest
from support import write_delimited

from prs_spark import InputError
from prs_spark.formats.samples import locate_samples, read_sample_list
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.formats.weights.reader import ScoringFile

IIDS = ["1001", "1002", "1003", "1004"]
SAMPLES_WITHOUT_FID = pl.DataFrame({"fid": ["0"] * 4, "iid": IIDS})
SAMPLES_WITH_IID_AS_FID = pl.DataFrame({"fid": IIDS, "iid": IIDS})
SAMPLES_OF_ONE_FAMILY = pl.DataFrame({"fid": ["1001"] * 4, "iid": IIDS})


def locate_listed_samples(tmp_path, text, samples):
    """Write `text` as a sample list, and return the index of each entry in `samples` (-1 if absent)."""
    path = tmp_path / "list.txt"
    path.write_text(text)
    return locate_samples(str(path), read_sample_list(str(path)), samples).tolist()


def read_scoring_file(tmp_path, *lines, **columns):
    """Write `lines`, and return the opened file and its rows. `columns` are the --column overrides."""
    file = ScoringFile.open(write_delimited(tmp_path / "weights.txt", *lines), columns)
    return file, pl.concat(file.iter_chunks())


@pytest.mark.parametrize("samples", [SAMPLES_WITHOUT_FID, SAMPLES_WITH_IID_AS_FID])
@pytest.mark.parametrize(
    "text",
    ["1001,1002\n", "1001 1002\n", "1003\n1001\t1002\n", "IID\n1001;1002\n", "1001 1002 1003\n7 8 9\n"],
)
def test_sample_list_rejects_several_iids_on_one_line(tmp_path, text, samples):
    with pytest.raises(InputError, match="one sample per line"):
        locate_listed_samples(tmp_path, text, samples)


@pytest.mark.parametrize(
    ("text", "samples", "expected"),
    [
        ("FID IID\n1001 1002\n", SAMPLES_WITHOUT_FID, [1]),
        ("1001 1001\n1001 1002\n", SAMPLES_WITHOUT_FID, [0, 1]),
        ("family7 1002\n", SAMPLES_WITHOUT_FID, [1]),
        ("1001 1002\n1001 1009\n", SAMPLES_OF_ONE_FAMILY, [1, -1]),
        ("participant.eid\n1003\n", SAMPLES_WITHOUT_FID, [2]),
        ("participant.eid,participant.p31\n1003,1\n", SAMPLES_WITHOUT_FID, [2]),
        ("Zoe\u0308\n", pl.DataFrame({"fid": ["0"], "iid": ["Zo\u00eb"]}), [0]),
    ],
)
def test_sample_list_matches_samples_when_unambiguous(tmp_path, text, samples, expected):
    assert locate_listed_samples(tmp_path, text, samples) == expected


def test_scoring_file_uses_allele1_as_effect_allele_for_bolt_lmm(tmp_path):
    _, rows = read_scoring_file(tmp_path, "SNP CHR BP GENPOS ALLELE1 ALLELE0 BETA", "rs1 2 50 0.31 G A -0.25")

    actual = rows.select("id", "chrom", "pos", "effect_allele", "other_allele", "weights")

    assert actual.rows() == [("rs1", "2", 50, "G", "A", [-0.25])]


@pytest.mark.parametrize(
    ("row_count", "message"), [(290, "is truncated"), (340, "several concatenated scoring files")]
)
def test_scoring_file_rejects_large_row_count_mismatch(tmp_path, row_count, message):
    rows = (f"rs{index} A -0.1" for index in range(row_count))

    with pytest.raises(InputError, match=message):
        read_scoring_file(tmp_path, "#variants_number=300", "rsID effect_allele effect_weight", *rows)


def test_public_scoring_files_have_one_model_and_no_problems(public):
    paths = sorted((public / "weights").glob("*PGS0*"))

    assert paths

    for path in paths:
        file = ScoringFile.open(str(path))
        list(file.iter_chunks())
        assert (file.problems, file.model_labels) == ([], [])


@pytest.mark.parametrize("column", ["pgs_id", "Model", "accession", "score_name"])
@pytest.mark.parametrize("labels", [["a", "b"], ["0", "1"]])
def test_scoring_file_recognises_model_column(tmp_path, column, labels):
    actual_file, _ = read_scoring_file(
        tmp_path, f"{column} ID A1 beta", *(f"{label} rs1 A -1" for label in labels)
    )

    assert actual_file.model_labels == labels


@pytest.mark.parametrize("weights", [[-0.5, 0.25], [3, 7]])
def test_scoring_file_reads_numeric_model_column_as_weights(tmp_path, weights):
    actual_file, actual_rows = read_scoring_file(
        tmp_path, "ID A1 model", f"rs1 A {weights[0]}", f"rs2 A {weights[1]}"
    )

    assert not actual_file.model_labels
    np.testing.assert_array_equal(actual_rows["weights"].list.first(), weights)


def test_scoring_file_reads_inheritance_modes_in_model_column_as_terms(tmp_path):
    actual_file, actual_rows = read_scoring_file(
        tmp_path, "ID A1 beta model", "rs1 A -1 additive", "rs2 A 2 Recessive"
    )

    assert not actual_file.model_labels
    assert actual_rows["term"].to_list() == ["additive", "recessive"]


def test_scoring_file_requires_model_override_when_trait_column_varies(tmp_path):
    lines = ["ID A1 beta trait", "rs1 A -1 height", "rs2 A 2 bmi"]

    with pytest.raises(InputError, match="--column model=trait"):
        read_scoring_file(tmp_path, *lines)
    assert read_scoring_file(tmp_path, *lines, model="trait")[0].model_labels == ["bmi", "height"]
    assert not read_scoring_file(tmp_path, *lines, model="")[0].model_labels


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a rs1 A -1", "_ rs2 A 2", "b rs1 A 3"], "some rows have no value"),
        (["a rs1 A -1", "b rs1 A 1.12", "b rs2 A 0.93", "b rs3 A 1.07"], "model b.*odds ratios"),
    ],
)
def test_scoring_file_validates_each_model_of_long_table(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_scoring_file(tmp_path, "pgs_id ID A1 effect_weight", *rows)


def test_expand_paths_treats_brackets_in_existing_names_as_literals(tmp_path):
    directory = tmp_path / "WGS variants, PLINK format [500k release]"
    directory.mkdir()
    for name in ("c1.bed", "c2.bed", "c10.bed", "[v2] c1.pgen", ".hidden.bed"):
        (directory / name).touch()
    for pattern, expected_names in {
        f"{directory}/*.bed": ["c1.bed", "c2.bed", "c10.bed"],
        f"{directory}/c[12].bed": ["c1.bed", "c2.bed"],
        f"{directory}/[v2] c*.pgen": ["[v2] c1.pgen"],
        f"{tmp_path}/*/c10.bed": ["c10.bed"],
    }.items():
        assert expand_paths(pattern) == [str(directory / name) for name in expected_names]
