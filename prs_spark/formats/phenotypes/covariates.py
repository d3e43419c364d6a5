"""Classifying a covariate as numeric or categorical, and encoding it as columns of a design matrix."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.phenotypes.missing_codes import PLINK_MISSING, resolve_missing_codes
from prs_spark.formats.text.parsing import is_missing, is_number, parse_numbers, parse_numbers_strictly
from prs_spark.formats.text.table_source import LINE_COLUMN, format_as_text, normalise_column_name

CovariateType = Literal["numeric", "categorical"] | None  # as the user declared it

_MAX_LEVELS = 500
_MAX_INFERRED_LEVELS = 25
_MIN_SAMPLES_PER_LEVEL = 10
_DUPLICATE_CORRELATION = 0.9999  # the correlation of a column with its rounded copy
_PEDIGREE_COLUMNS = ("pat", "mat", "sid")
# The columns of an exported ancestry table, other than its PCs.
_ANCESTRY_NON_PC_COLUMNS = ("group", "nearest", "probability", "distance", "called")
_CATEGORICAL_NAME_PATTERN = re.compile(
    r"(cent(re|er)|site|clinic|hospital|batch|plate|array|chip|platform|region|country|cohort|study|group|"
    r"ethnicity|race|ancestry|population|category)(_?(id|code|no|number))?[_\d]*$"
)
_NUMERIC_NAME_PATTERN = re.compile(
    r"(^|_)(age|years?|yrs|yob|days|months|time|n|num|count|pc|bmi|height|weight|dose|distance|size|children)"
    r"(\d|_|$)"
)
_NUMBER_WITH_SUFFIX_PATTERN = r"^[<>~]?=?\s*([+-]?\d+(?:[.,]\d+)?)\s*(\D.*)?$"
_UNIT_PATTERN = re.compile(r"y|yo|yrs?|years?( old)?|months?|weeks?|days?|[cm]?m|[km]?g|lbs?|mmhg|%|\w+/\w+")


@dataclass(frozen=True)
class CovariateMatrix:
    """The encoded covariates of a regression, without an intercept."""

    values: np.ndarray  # (samples, columns), NaN where missing
    usage_by_column: dict[str, str]  # how each of the file's columns was used

    @staticmethod
    def concat(
        sample_count: int, matrices: list["CovariateMatrix"], reason_by_unused_column: dict[str, str]
    ) -> "CovariateMatrix":
        """Concatenate the columns of `matrices`, and record why each unused column was excluded."""
        values = np.hstack([np.empty((sample_count, 0)), *(matrix.values for matrix in matrices)])
        usage_by_column = {
            name: usage for matrix in matrices for name, usage in matrix.usage_by_column.items()
        }
        return CovariateMatrix(
            values,
            usage_by_column
            | {name: f"not used: {reason}" for name, reason in reason_by_unused_column.items()},
        )

    def with_pcs(self, pcs: np.ndarray) -> "CovariateMatrix":
        """Return this matrix plus the columns of `pcs` (samples, PCs) that it does not already contain.

        Duplicates are detected by correlation, regardless of their names.
        """
        is_complete = np.isfinite(pcs).all(axis=1) & np.isfinite(self.values).all(axis=1)
        new_pc_indices = np.arange(pcs.shape[1])
        if is_complete.any():
            abs_correlations = abs(
                _normalise_columns(pcs[is_complete]).T @ _normalise_columns(self.values[is_complete])
            )
            new_pc_indices = np.flatnonzero(abs_correlations.max(axis=1, initial=0) < _DUPLICATE_CORRELATION)
        pc_covariates = [
            _build_numeric_covariate(f"PC{index + 1} of --ancestry", pcs[:, index], "")
            for index in new_pc_indices
        ]
        return CovariateMatrix.concat(len(pcs), [self, *pc_covariates], {})


def _normalise_columns(values: np.ndarray) -> np.ndarray:
    """Centre each column of `values`, and scale it to unit norm."""
    centred = values - values.mean(axis=0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)


def find_excluded_columns(column_names: list[str]) -> dict[str, str]:
    """Return the columns that are not covariates unless the user names them, each with the reason."""
    column_by_name = {normalise_column_name(column): column for column in column_names}
    reason_by_column = {column_by_name[name]: "an ID" for name in _PEDIGREE_COLUMNS if name in column_by_name}
    ancestry_names = [name for name in _ANCESTRY_NON_PC_COLUMNS if name in column_by_name]
    if "pc1" in column_by_name and "group" in column_by_name and len(ancestry_names) > 1:
        reason_by_column |= {
            column_by_name[name]: "an ancestry file gives only its PCs" for name in ancestry_names
        }
    return reason_by_column


def parse_covariate(
    path: str, frame: pl.DataFrame, name: str, declared_type: CovariateType
) -> CovariateMatrix:
    """Encode the covariate `name` as `declared_type` or, if that is None, as the type that is inferred.

    `frame` has the column `line`, and the covariate, as text or typed, in the column `column NAME`.
    """
    column = f"column {name}"
    column_label = f"{path}: {name}"
    text = frame[column].set(is_missing(frame[column]), None)
    require(text.count(), f"{path}: {column} is empty for the cohort's samples. Remove it.")
    if declared_type == "categorical":
        return _build_categorical_covariate(column_label, name, frame[column])
    unit = ""
    if parse_numbers(text).null_count() > text.null_count():
        text = format_as_text(text)
        levels = text.drop_nulls().unique()
        unit = _find_common_unit(levels, is_declared_numeric=declared_type == "numeric")
        if unit:
            text = text.str.extract(_NUMBER_WITH_SUFFIX_PATTERN, 1)
        elif declared_type is None and 2 * sum(map(is_number, levels)) <= len(levels):
            _validate_not_measurements(column_label, name, levels)
            return _build_categorical_covariate(column_label, name, frame[column])
    try:
        values = parse_numbers_strictly(path, frame.select(LINE_COLUMN, text), column).to_numpy()
    except InputError as error:
        if declared_type == "numeric":  # such as the --age of `risk`, which has no --categorical
            raise
        raise InputError(f"{error} If each value is a category, give --categorical {name}.") from error
    unit_note = f", in {unit}" if unit else ""
    if declared_type == "numeric":
        return _build_numeric_covariate(name, values, unit_note)
    # A missing-value code is harmless in a categorical covariate, where it becomes one more level.
    if not unit and _has_categorical_name(name, values):
        return _build_categorical_covariate(column_label, name, text)
    advice = (
        f"If every number is a real value, add --numeric {name}; if each is a category, --categorical {name}."
    )
    values, missing_code_note = resolve_missing_codes(column_label, values, advice)
    if not unit and _has_categorical_values(name, values):
        return _build_categorical_covariate(
            column_label, name, text, is_minus_nine_missing=not (values == PLINK_MISSING).any()
        )
    return _build_numeric_covariate(name, values, unit_note + missing_code_note)


def _find_common_unit(levels: pl.Series, is_declared_numeric: bool) -> str:
    """Return the unit that `levels` share, such as the `y` of `45 y`, or "" if there is none.

    Every level must be a number with that unit or without one. Unless `is_declared_numeric`, the unit must
    also match `_UNIT_PATTERN`.
    """
    if not levels.str.contains(r"^[+-]?\d").all():
        return ""
    units = levels.str.to_lowercase().str.extract(_NUMBER_WITH_SUFFIX_PATTERN, 2).drop_nulls().unique()
    if len(units) != 1 or not levels.str.contains(_NUMBER_WITH_SUFFIX_PATTERN).all():
        return ""
    return str(units[0]) if is_declared_numeric or _UNIT_PATTERN.fullmatch(units[0]) else ""


def _validate_not_measurements(column_label: str, name: str, levels: pl.Series) -> None:
    """Reject numbers in mixed units, and dates, since each value would become a separate category."""
    numeric_levels = levels.filter(levels.str.contains(_NUMBER_WITH_SUFFIX_PATTERN)).sort()
    units = numeric_levels.str.to_lowercase().str.extract(_NUMBER_WITH_SUFFIX_PATTERN, 2).drop_nulls()
    has_known_units = 2 * sum(bool(_UNIT_PATTERN.fullmatch(unit)) for unit in units) > len(levels) > 2
    has_many_numeric_levels = 2 * len(numeric_levels) > len(levels) > _MAX_INFERRED_LEVELS
    has_too_many_levels = has_many_numeric_levels and not _CATEGORICAL_NAME_PATTERN.search(
        normalise_column_name(name)
    )
    require(
        not (has_known_units or has_too_many_levels),
        f"{column_label} contains numbers with text, such as "
        f"{', '.join(repr(level[:40]) for level in numeric_levels[:3])}. Write plain numbers in one unit, or "
        f"NA. If each is a category, add --categorical {name}.",
    )


def _get_integer_levels(values: np.ndarray) -> np.ndarray:
    """Return the distinct non-missing `values` if all are integers, and otherwise an empty array."""
    observed_values = values[~np.isnan(values)]
    return np.empty(0) if (observed_values % 1).any() else np.unique(observed_values)


def _has_categorical_name(name: str, values: np.ndarray) -> bool:
    """Return whether `name` suggests categories, such as batch or centre, and all `values` are integers."""
    name = normalise_column_name(name)
    return bool(
        _CATEGORICAL_NAME_PATTERN.search(name)
        and not _NUMERIC_NAME_PATTERN.search(name)
        and len(_get_integer_levels(values))
    )


def _has_categorical_values(name: str, values: np.ndarray) -> bool:
    """Return whether `values` are a few distinct integers, and `name` does not suggest a quantity.

    Such a column is treated as categorical: indicators also model a quantity with few values, whereas a
    single slope does not model categories.
    """
    levels = _get_integer_levels(values)
    name = normalise_column_name(name)
    if len(levels) < 3 or (_NUMERIC_NAME_PATTERN.search(name) and not _CATEGORICAL_NAME_PATTERN.search(name)):
        return False
    return len(levels) <= min(_MAX_INFERRED_LEVELS, int(np.isfinite(values).sum()) // _MIN_SAMPLES_PER_LEVEL)


def _format_missing_note(missing_count: int) -> str:
    return f"; missing in {missing_count:,}" if missing_count else ""


def _build_numeric_covariate(name: str, values: np.ndarray, note: str) -> CovariateMatrix:
    """Build a one-column matrix from `values`, with `note` appended to its usage description."""
    return CovariateMatrix(
        values[:, None], {name: f"numeric{note}{_format_missing_note(int(np.isnan(values).sum()))}"}
    )


def _build_categorical_covariate(
    column_label: str, name: str, text: pl.Series, is_minus_nine_missing: bool = True
) -> CovariateMatrix:
    """Encode `text` as one indicator column for each level except the first, with NaN where missing.

    Levels are case-insensitive. `column_label` names the column in error messages.
    """
    text = format_as_text(text).str.normalize("NFC").str.to_lowercase()
    observed_text = text.set(is_missing(text), None)
    numbers = parse_numbers(observed_text)
    if numbers.null_count() == observed_text.null_count():  # so that 1 and 1.0 are one level
        text = numbers.cast(pl.String).str.strip_suffix(".0")
    else:  # among levels such as "light" and "heavy", "none" is a level and not missing
        text = text.set(is_missing(text) & (text != "none").fill_null(True), None)
    if is_minus_nine_missing:
        text = text.replace(str(PLINK_MISSING), None)
    levels = text.drop_nulls().unique().sort()
    require(len(levels), f"{column_label} is empty for the cohort's samples. Remove it.")
    require(
        len(levels) <= min(_MAX_LEVELS, max(2, len(text) // 2)),
        f"{column_label} has {len(levels):,} distinct values, too many categories for a covariate. Choose "
        f"the others with --covar-name, or if it is continuous, add --numeric {name}.",
    )
    level_indices = text.cast(pl.Enum(levels)).to_physical().cast(pl.Float64).to_numpy()[:, None]
    values = np.where(np.isnan(level_indices), np.nan, level_indices == np.arange(1, len(levels)))
    # The levels are not listed, since reports are shared and a level may be a participant's free text.
    usage = f"categorical, {len(levels)} levels{_format_missing_note(text.null_count())}"
    return CovariateMatrix(values, {name: usage if len(levels) > 1 else "not used: it has one value"})
