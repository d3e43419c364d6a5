"""Reading many traits at once gives the same values and errors as reading a few."""

import numpy as np
import polars as pl
import pytest

from prs_spark import InputError
from prs_spark.formats.phenotypes.reader import ConstantTraitError
from prs_spark.formats.phenotypes.wide_table import read_many_traits

SAMPLES = pl.DataFrame({"fid": ["a", "b", "c"], "iid": ["a", "b", "c"]})
ROWS = ["FID IID height case", "a a 1.5 0", "b b NA 0", "c c 1.7 0"]


def read_rows(directory, rows):
    """Write `rows`, and return the result of `read_many_traits` for the traits height and case."""
    path = directory / "traits.txt"
    path.write_text("\n".join(rows))
    return list(read_many_traits(str(path), ["height", "case"], SAMPLES, ["height"]))


def test_read_many_traits_merges_identical_rows_of_a_sample(tmp_path):
    actual_height, _ = read_rows(tmp_path, [*ROWS, "b b NA 0", "a a 1.5 0"])

    np.testing.assert_array_equal(actual_height.values, [1.5, np.nan, 1.7])


def test_read_many_traits_rejects_conflicting_rows_of_a_sample(tmp_path):
    with pytest.raises(InputError, match=r"lists sample a .* more than once"):
        read_rows(tmp_path, [*ROWS, "a a 1.5 1"])


def test_read_many_traits_yields_error_when_trait_has_no_cases(tmp_path):
    _, actual_error = read_rows(tmp_path, ROWS)

    assert isinstance(actual_error, ConstantTraitError)
