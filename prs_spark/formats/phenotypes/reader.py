"""Reading traits, covariates and group labels, aligned to a cohort's samples."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.files import TableInput, to_optional_path, to_path
from prs_spark.formats.phenotypes.covariates import (
    CovariateMatrix,
    CovariateType,
    find_excluded_columns,
    parse_covariate,
)
from prs_spark.formats.phenotypes.missing_codes import resolve_missing_codes
from prs_spark.formats.samples import (
    find_id_columns,
    has_sample_id_column,
    locate_samples_or_raise,
    normalise_sample_ids,
    validate_unique_samples,
)
from prs_spark.formats.text.parsing import find_table, guess_header_line, is_missing, parse_numbers_strictly
from prs_spark.formats.text.table_source import (
    LINE_COLUMN,
    TableSource,
    format_as_text,
    normalise_column_name,
)

_CASE_CODE_BY_WORD = {"case": "1", "control": "0", "true": "1", "false": "0", "yes": "1", "no": "0"}
# The covariates read in one pass over a table, since text needs several times the memory of numbers.
_COLUMNS_PER_BATCH = 256


@dataclass(frozen=True)
class TraitValues:
    name: str
    values: np.ndarray  # (samples,), NaN where missing; 0 or 1 if binary
    is_binary: bool
    usage_description: str = ""  # for the summary


class ConstantTraitError(InputError):
    """A trait has fewer than two distinct values, as a binary trait without cases does."""


def open_phenotype_table(path: str) -> TableSource:
    """Locate the table in `path`, whose header must have a sample ID column and at least one other."""
    table = find_table(
        path,
        is_header=lambda names: (
            len(names) > 1 and has_sample_id_column(names[:2] if "iid" not in names else names)
        ),
    )
    if table is None:
        raise InputError(
            f"{path} has no header with a sample ID column (it starts '{guess_header_line(path)}'). "
            "Add a header line such as: FID IID height"
        )
    return table


def list_data_columns(path: str) -> list[str]:
    """Return the column names of the phenotype table `path`, except those of the sample IDs."""
    table = open_phenotype_table(path)
    id_indices = find_id_columns(table).values()
    return [name for index, name in enumerate(table.first_fields) if name and index not in id_indices]


def is_likely_binary(path: str, column_name: str) -> bool:
    """Return whether the column has at most three distinct values: two classes and a missing-value code.

    This serves cost estimates, which run before a cohort is available.
    """
    table = open_phenotype_table(path)
    text = table.read({"trait": get_column_index(table, column_name)})["trait"]
    return text.filter(~is_missing(text)).n_unique() <= 3


def get_column_index(table: TableSource, column_name: str) -> int:
    """Return the index of `column_name`, by its exact or else its normalised name. Raise if it is absent."""
    index = (
        table.first_fields.index(column_name)
        if table.first_fields.count(column_name) == 1
        else table.find_column(column_name)
    )
    if index is None:  # the header may be in the other Unicode normal form
        index = table.find_column(*(unicodedata.normalize(form, column_name) for form in ("NFC", "NFD")))
    if index is None:
        available_columns = ", ".join(list_data_columns(table.path)[:30])
        raise InputError(f"{table.path} has no column {column_name}. Choose from: {available_columns}.")
    return index


def read_sample_ids(path: str) -> pl.DataFrame:
    """Return the distinct samples of the phenotype table `path` as `fid iid`, in the table's order."""
    table = open_phenotype_table(path)
    return (
        normalise_sample_ids(path, table.read(find_id_columns(table)))
        .select("fid", "iid")
        .unique(maintain_order=True)
    )


def read_columns(
    path: str, samples: pl.DataFrame, column_names: list[str] | None = None, keep_types: bool = False
) -> pl.DataFrame:
    """Return `line` and the columns `column_names` (default: all but the IDs), aligned to `samples`.

    Each is named `column NAME`, and is null for a sample that the table lacks. Values are text, except that
    with `keep_types` the numbers and Booleans of a typed source keep their types.
    """
    table = open_phenotype_table(path)
    id_indices = find_id_columns(table)
    names = list_data_columns(path) if column_names is None else column_names
    column_indices = {f"column {name}": get_column_index(table, name) for name in names}
    frame = normalise_sample_ids(
        path, table.read(id_indices | column_indices, typed_columns=column_indices if keep_types else ())
    )
    if frame.select("fid", "iid").is_duplicated().any():  # identical rows count once
        frame = frame.unique([*id_indices, *column_indices], maintain_order=True)
        validate_unique_samples(path, frame)
    sample_indices = locate_samples_or_raise(path, frame, samples)
    indexed_rows = frame.with_columns(row=sample_indices).select("row", LINE_COLUMN, *column_indices)
    return (
        pl.DataFrame({"row": np.arange(len(samples))})
        .join(indexed_rows, "row", how="left")
        .sort("row")
        .drop("row")
    )


def _matches_any_name(name: str, names: Sequence[str]) -> bool:
    """Return whether `name` equals one of `names` after column-name normalisation."""
    return normalise_column_name(name) in map(normalise_column_name, names)


def read_traits(
    path: str, trait_names: list[str], samples: pl.DataFrame, numeric_names: Sequence[str] = ()
) -> list[TraitValues]:
    """Read the traits `trait_names`, aligned to `samples`.

    A trait in `numeric_names` is quantitative, and none of its numbers is treated as a missing-value code.
    """
    frame = read_columns(path, samples, trait_names, keep_types=True)
    return [
        build_trait(path, name, parse_trait_column(path, frame, name), numeric_names) for name in trait_names
    ]


def parse_trait_column(path: str, frame: pl.DataFrame, name: str) -> np.ndarray:
    """Parse the trait `name` in a `frame` from `read_columns`. Words such as case and no become 1 and 0."""
    column = f"column {name}"
    if not frame[column].dtype.is_numeric():
        frame = frame.select(
            LINE_COLUMN, format_as_text(frame[column]).str.to_lowercase().replace(_CASE_CODE_BY_WORD)
        )
    return parse_numbers_strictly(path, frame, column).to_numpy()


def build_trait(path: str, name: str, values: np.ndarray, numeric_names: Sequence[str]) -> TraitValues:
    """Classify `values` (samples,) as a binary or a quantitative trait, after resolving missing codes.

    A trait with the values 0/1 or 1/2 is binary, and is recoded to 0/1. A trait in `numeric_names` is always
    quantitative. Constant traits and ambiguous codings are rejected.
    """
    is_declared_numeric = _matches_any_name(name, numeric_names)
    advice = f"If every number is a real value, add --numeric {name}."
    note = ""
    if not is_declared_numeric:
        values, note = resolve_missing_codes(f"{path}: {name}", values, advice)
    levels = np.unique(values[~np.isnan(values)])[:4].tolist()
    if len(levels) < 2:
        raise ConstantTraitError(
            f"{path}: {name} is constant among the cohort's samples. Choose another trait."
        )
    require(
        is_declared_numeric or levels != [0, 1, 2],
        f"{path}: {name} contains 0, 1 and 2, which may be a count or PLINK's missing, control and case. "
        f"Write NA for missing. {advice}",
    )
    require(
        is_declared_numeric or levels != [-1, 0, 1],
        f"{path}: {name} contains -1, 0 and 1, which may be a scale, or a missing-value code, control and "
        f"case. Write NA for missing. {advice}",
    )
    if is_declared_numeric or levels not in ([0, 1], [1, 2]):
        return TraitValues(name, values, False, f"quantitative{note}")
    return TraitValues(name, values - levels[0], True, f"binary, {levels[1]:g} is a case{note}")


def _read_covariate_matrix(
    path: str,
    samples: pl.DataFrame,
    covariate_names: Sequence[str],
    categorical_names: Sequence[str],
    numeric_names: Sequence[str],
) -> CovariateMatrix:
    """Read and encode `covariate_names` or, if that is empty, every column that can be a covariate."""
    available_names = list_data_columns(path)
    reason_by_unused_column = {} if covariate_names else find_excluded_columns(available_names)
    reason_by_unused_column = {
        name: reason
        for name, reason in reason_by_unused_column.items()
        if not _matches_any_name(name, [*categorical_names, *numeric_names])
    }
    selected_names = list(dict.fromkeys(covariate_names)) or [
        name for name in available_names if name not in reason_by_unused_column
    ]
    batches = []
    for start in range(0, max(len(selected_names), 1), _COLUMNS_PER_BATCH):
        batch_names = selected_names[start : start + _COLUMNS_PER_BATCH]
        frame = read_columns(path, samples, batch_names, keep_types=True)
        covariates = []
        for name in batch_names:
            declared_type: CovariateType = None
            if _matches_any_name(name, numeric_names):
                declared_type = "numeric"
            elif _matches_any_name(name, categorical_names):
                declared_type = "categorical"
            covariates.append(parse_covariate(path, frame, name, declared_type))
        batches.append(CovariateMatrix.concat(len(samples), covariates, {}))
    return CovariateMatrix.concat(len(samples), batches, reason_by_unused_column)


def read_covariates(path: str, samples: pl.DataFrame, numeric_names: Sequence[str] = ()) -> np.ndarray:
    """Return the covariates as (samples, covariates), NaN where missing.

    These are the columns `numeric_names` with their values unchanged or, if that is empty, all covariate
    columns, encoded by their inferred types.
    """
    return _read_covariate_matrix(path, samples, numeric_names, (), numeric_names).values


def to_name_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def read_labels(path: str, column: str | None, samples: pl.DataFrame) -> pl.Series:
    """Return the group label of each of `samples`, or null where it is missing.

    `column` may be None if the table has only one data column. Labels that differ in case or Unicode normal
    form are merged.
    """
    frame = read_columns(path, samples, None if column is None else [column]).drop(LINE_COLUMN)
    names = [name.removeprefix("column ") for name in frame.columns]
    require(
        len(names) == 1,
        f"{path} has {len(names)} columns besides the IDs. Name the one with the group, with --label-column: "
        f"{', '.join(names[:30])}",
    )
    labels = frame.to_series().str.normalize("NFC")
    labels = labels.set(is_missing(labels) | (labels == "-9").fill_null(False), None)
    commonest_spelling = pl.col("label").mode().min().over(pl.col("label").str.to_lowercase())
    return labels.to_frame("label").select(commonest_spelling).to_series()


@dataclass(frozen=True)
class PhenotypeFiles:
    """The options of `gwas`, `fit` and `evaluate` that select traits and covariates, and their types."""

    pheno: str
    covar: str | None
    covar_name: list[str]
    categorical: list[str]
    numeric: list[str]

    @staticmethod
    def from_arguments(
        pheno: TableInput, covar: TableInput | None, *names: str | Sequence[str]
    ) -> "PhenotypeFiles":
        """Build from a command's arguments. `names` are `covar_name`, `categorical` and `numeric`."""
        return PhenotypeFiles(to_path(pheno), to_optional_path(covar), *map(to_name_list, names))

    def read_traits_and_covariates(
        self, trait_names: list[str], samples: pl.DataFrame, time_columns: Sequence[str] = ()
    ) -> tuple[list[TraitValues], CovariateMatrix]:
        """Read `trait_names` and the covariates, aligned to `samples`, with the types that were declared.

        `time_columns` are further columns of `pheno` that --numeric may name.
        """
        trait_columns = [*trait_names, *time_columns]
        self._validate_column_names(trait_columns)
        traits = read_traits(self.pheno, trait_names, samples, self.numeric)
        return traits, self.read_covariates(samples, trait_columns)

    def read_covariates(self, samples: pl.DataFrame, trait_columns: list[str]) -> CovariateMatrix:
        """Read the covariates from `covar` or, without it, the columns `covar_name` of `pheno`.

        `trait_columns` are the other columns of `pheno` in use, which --numeric may name.
        """
        if not self._validate_column_names(trait_columns):
            return CovariateMatrix.concat(len(samples), [], {})
        return _read_covariate_matrix(
            self.covar or self.pheno, samples, self.covar_name, self.categorical, self.numeric
        )

    def _validate_column_names(self, trait_columns: list[str]) -> list[str]:
        """Check that --categorical and --numeric name columns in use, and return the covariate columns."""
        covariate_columns = self.covar_name or (list_data_columns(self.covar) if self.covar else [])
        choices = (
            f"Choose from: {', '.join(covariate_columns[:30])}."
            if covariate_columns
            else "Add --covar or --covar-name."
        )
        for name in self.categorical:
            require(
                _matches_any_name(name, covariate_columns),
                f"--categorical {name} is not among the covariates. {choices}",
            )
            require(
                not _matches_any_name(name, self.numeric),
                f"{name} is both --categorical and --numeric. Choose one.",
            )
        for name in self.numeric:
            require(
                _matches_any_name(name, [*trait_columns, *covariate_columns]),
                f"--numeric {name} is not a trait or a covariate. {choices}",
            )
        return covariate_columns
