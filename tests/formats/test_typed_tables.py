"""DataFrames and Parquet files keep their types, and pass through the same validation as text."""

from contextlib import ExitStack

import numpy as np
import polars as pl
import pytest

from prs_spark import InputError
from prs_spark.formats import files
from prs_spark.formats.frames import convert_to_table
from prs_spark.formats.frequencies import read_frequencies
from prs_spark.formats.phenotypes.reader import PhenotypeFiles, read_columns, read_covariates, read_traits
from prs_spark.formats.phenotypes.wide_table import read_many_traits
from prs_spark.formats.regions import read_block_boundaries
from prs_spark.formats.samples import read_sample_list
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.formats.text import arrow_tables
from prs_spark.formats.text.parsing import find_table
from prs_spark.formats.text.table_source import BlockStride
from prs_spark.formats.weights.reader import ScoringFile

VALUES = np.array([-0.0, 5e-324, 0.1 + 0.2, np.nextafter(1, 2), *np.random.default_rng(0).normal(size=36)])
SAMPLES = pl.DataFrame({"fid": "0", "iid": [str(index) for index in range(len(VALUES))]})
VARIANTS = pl.DataFrame({"rsid": "rs" + SAMPLES["iid"], "effect_allele": "A", "other_allele": "G"})


@pytest.fixture(params=["DataFrame", "Parquet"])
def create_source(request, tmp_path):
    """A function that exposes a frame as a DataFrame argument or a Parquet file, and returns its path."""
    with ExitStack() as stack:

        def create_table(frame, option="pheno"):
            if request.param == "Parquet":
                frame.write_parquet(tmp_path / "table.parquet")
                return str(tmp_path / "table.parquet")
            stack.enter_context(
                files.register_in_memory_tables({"<table>": convert_to_table("<table>", option, frame)})
            )
            return "<table>"

        yield create_table


def create_phenotypes(values):
    return pl.DataFrame({"IID": np.arange(len(values), dtype=float), "y": values})


def test_float64_values_are_read_bit_identically(create_source):
    path = create_source(create_phenotypes(VALUES))

    assert read_columns(path, SAMPLES, ["y"], keep_types=True)["column y"].dtype == pl.Float64

    actual = [
        read_traits(path, ["y"], SAMPLES)[0].values,
        next(read_many_traits(path, ["y"], SAMPLES, [])).values,
        read_covariates(path, SAMPLES),
    ]
    path = create_source(VARIANTS.with_columns(beta=VALUES), "weights")
    actual.append(pl.concat(ScoringFile.open(path).iter_chunks())["weights"].list.first().to_numpy())
    path = create_source(VARIANTS.with_columns(beta=VALUES, se=1.0), "sumstats")
    actual.append(pl.concat(SumstatsFile.open(path, {}).iter_chunks())["beta"].to_numpy())

    assert [values.tobytes() for values in actual] == [VALUES.tobytes()] * 5


def test_typed_float_is_not_parsed_as_grouped_thousands(create_source):
    path = create_source(VARIANTS.with_columns(beta=0.1, se=1.0, n=812.125), "sumstats")

    assert set(pl.concat(SumstatsFile.open(path, {}).iter_chunks())["n"]) == {812.125}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            pl.Series([*VALUES[3:], 999.9, 999.9, 999.9], dtype=pl.Float32),
            "contains 999.9 in 3 of 40 samples",
        ),
        (pl.Series([0.5, np.inf]), "line 3: column y is 'inf', which is not a number"),
        (pl.Series(["0.5", " 1 ", "tall"]), "line 4: column y is 'tall'"),
        (pl.Series([0, 1, 2], dtype=pl.UInt8), "contains 0, 1 and 2"),
    ],
)
def test_read_traits_rejects_invalid_typed_column(create_source, values, message):
    with pytest.raises(InputError, match=message):
        read_traits(create_source(create_phenotypes(values)), ["y"], SAMPLES)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.0, None, np.nan, 2.0, -9.0], [0, np.nan, np.nan, 1, np.nan]),
        ([True, None, False], [1, np.nan, 0]),
        (["case", "", "NA", " Control"], [1, np.nan, np.nan, 0]),
    ],
)
def test_binary_trait_recognises_missing_values_of_each_type(create_source, values, expected):
    (actual_trait,) = read_traits(create_source(create_phenotypes(values)), ["y"], SAMPLES[: len(values)])

    np.testing.assert_array_equal(actual_trait.values, expected)


def test_boolean_and_integer_coded_covariates_are_categorical(create_source):
    path = create_source(create_phenotypes(VALUES > 0).with_columns(centre=pl.int_range(40) % 3), "covar")

    actual = PhenotypeFiles(path, path, [], [], []).read_covariates(SAMPLES, []).usage_by_column

    assert actual == {"y": "categorical, 2 levels", "centre": "categorical, 3 levels"}


def test_read_frequencies_rejects_one_frequency_for_two_alleles(create_source):
    frame = pl.DataFrame({"ID": ["rs1", "rs2"], "REF": "A", "ALT": ["C", "C,G"], "ALT_FREQS": 0.25})

    with pytest.raises(InputError, match="line 3: ALT_FREQS does not have one value for each"):
        read_frequencies(create_source(frame, "frequencies"))


@pytest.mark.parametrize(
    ("column_names", "expected"),
    [
        (["FID", "IID"], [("f", "a,b c")]),
        (["0", "1"], [("f", "a,b c")]),
        (["_c0", "_c1"], [("f", "a,b c")]),
        (["g", "p7"], [("g", "p7"), ("f", "a,b c")]),  # a file without a header was read with one
    ],
)
def test_typed_sample_list_does_not_split_cells(create_source, column_names, expected):
    path = create_source(pl.DataFrame([("f", "a,b c")], column_names, orient="row"), "keep")

    assert read_sample_list(path)["fid", "iid"].rows() == expected


def test_typed_sample_list_rejects_null_id(create_source):
    with pytest.raises(InputError, match="line 3: the sample ID is empty"):
        read_sample_list(create_source(pl.DataFrame({"IID": ["a", None], "age": [50, 60]}), "samples"))


def test_block_boundaries_are_read_when_column_names_are_indices(create_source):
    blocks = pl.DataFrame([(1, 10, 20), (1, 20, 30)], ["0", "1", "2"], orient="row")

    assert read_block_boundaries(create_source(blocks, "blocks"))["1"].tolist() == [10, 20, 30]


def test_scoring_file_recovers_first_row_from_column_names(create_source):
    weights = pl.DataFrame([("rs2", "A", -0.25)], ["rs1", "C", "0.5"], orient="row")

    actual = pl.concat(ScoringFile.open(create_source(weights, "weights")).iter_chunks())

    assert actual["id", "weights"].rows() == [("rs1", [0.5]), ("rs2", [-0.25])]


def test_traits_take_header_from_first_row_when_column_names_are_generated(create_source):
    pheno = pl.DataFrame([("IID", "y"), ("1", "2.5"), ("0", "1.5")], ["_c0", "_c1"], orient="row")

    assert read_traits(create_source(pheno), ["y"], SAMPLES[:2])[0].values.tolist() == [1.5, 2.5]


def test_strided_readers_partition_batches_of_a_table(create_source, monkeypatch):
    monkeypatch.setattr(arrow_tables, "_CELLS_PER_BATCH", 8 * 7)
    table = find_table(create_source(create_phenotypes(VALUES)), lambda names: "iid" in names)

    actual_chunks = [
        pl.concat(table.iter_chunks({"y": 1}, stride=BlockStride(index, 3), typed_columns=["y"]))
        for index in range(3)
    ]

    assert pl.concat(actual_chunks).sort("line").rows() == list(enumerate(VALUES, 2))
