"""File-level checks of a scoring file: odds ratios given as weights, and missing rows."""

import re

import numpy as np

from prs_spark.errors import require
from prs_spark.formats.text.streams import ends_with_line_end

_MIN_ROWS = 3
_RATIO_ADVICE = (
    "Replace them by their logarithms, or convert them with `--column odds_ratio={column}`. "
    "If they are additive weights, confirm that with --column weight={column}."
)


class OddsRatioCheck:
    """Counts of a file's weights, accumulated by chunk, that distinguish odds ratios from log odds ratios."""

    def __init__(self, model_count: int) -> None:
        self._has_negative_weights = np.zeros(model_count, bool)
        # One row for each of the `range_masks` in `add_weights`.
        self._range_counts = np.zeros((4, model_count), np.int64)
        self._compared_count = self._equal_count = self._negated_count = self._opposite_sign_count = 0

    def add_weights(self, weights: np.ndarray, odds_ratios: np.ndarray | None) -> None:
        """Add a chunk of `weights` (rows, models) to the counts.

        `odds_ratios` (rows,) is the file's odds ratio column, if it has one. It is compared with the first
        model's weights.
        """
        self._has_negative_weights |= (weights < 0).any(axis=0)
        non_negative_weights = weights[:, ~self._has_negative_weights]
        range_masks = (
            non_negative_weights > 0,
            (non_negative_weights > 0.5) & (non_negative_weights < 2),
            (non_negative_weights > 0.8) & (non_negative_weights < 1.5),
            (non_negative_weights > 0.8)
            & (non_negative_weights % 0.25 != 0),  # multiples of 0.25 suggest a point score
        )
        self._range_counts[:, ~self._has_negative_weights] += np.array(
            [mask.sum(axis=0) for mask in range_masks]
        )
        if odds_ratios is None:
            return
        is_comparable = (
            np.isfinite(weights[:, 0]) & (weights[:, 0] != 0) & (odds_ratios > 0) & (odds_ratios != 1)
        )
        compared_weights = weights[is_comparable, 0]
        log_ratios = np.log(odds_ratios[is_comparable])
        has_opposite_sign = np.sign(compared_weights) != np.sign(log_ratios)
        self._compared_count += len(compared_weights)
        self._equal_count += int(np.isclose(compared_weights, odds_ratios[is_comparable], rtol=0.01).sum())
        self._opposite_sign_count += int(has_opposite_sign.sum())
        self._negated_count += int(
            (has_opposite_sign & np.isclose(compared_weights, -log_ratios, rtol=0.1, atol=0.006)).sum()
        )

    def merge(self, other: "OddsRatioCheck") -> None:
        """Add the counts of `other`, which covers other rows of the same models."""
        self._has_negative_weights |= other._has_negative_weights
        self._range_counts += other._range_counts
        self._compared_count += other._compared_count
        self._equal_count += other._equal_count
        self._negated_count += other._negated_count
        self._opposite_sign_count += other._opposite_sign_count

    def validate_totals(
        self, path: str, weight_columns: list[str], ratio_column: str, weight_type: str
    ) -> list[str]:
        """Reject weights that appear to be odds ratios or contradict them, and return notes for the summary.

        Args:
            path: The file, and possibly the model, for error messages.
            weight_columns: The weight columns, as `--column` would name them.
            ratio_column: Likewise the odds ratio column, or "" if there is none.
            weight_type: The weight type in the file's metadata, or "".
        """
        if not weight_columns:
            return []
        require(
            2 * self._equal_count <= self._compared_count,
            f"{path}: the weights equal the {ratio_column} column, so they are ratios, which are not "
            "additive. " + _RATIO_ADVICE.format(column=weight_columns[0]),
        )
        require(
            2 * self._negated_count <= self._compared_count,
            f"{path}: the weights are minus the logarithm of {ratio_column}, so one of the two is for the "
            f"other allele. Choose with `--column weight={weight_columns[0]}` or `--column "
            f"odds_ratio={ratio_column}`.",
        )
        positive_counts, wide_range_counts, narrow_range_counts, non_round_counts = self._range_counts
        if re.fullmatch(r"or|hr|odds.?ratio|hazard.?ratio", weight_type.lower()):
            is_suspect = (positive_counts > 0) & (
                2 * np.maximum(narrow_range_counts, non_round_counts) >= positive_counts
            )
        elif re.search(r"beta|log|\bln|unweighted", weight_type.lower()):
            is_suspect = np.zeros(len(weight_columns), bool)
        else:
            is_suspect = (positive_counts >= _MIN_ROWS) & (wide_range_counts >= 0.75 * positive_counts)
            is_suspect &= 2 * np.minimum(narrow_range_counts, non_round_counts) > positive_counts
        is_suspect &= ~self._has_negative_weights
        column = weight_columns[is_suspect.argmax()]
        require(
            not is_suspect.any(),
            f"{path}: the weights in column {column} are all positive and near 1, so they look like odds "
            "ratios, which are not additive. " + _RATIO_ADVICE.format(column=column),
        )
        if self._opposite_sign_count:
            count_text = f"{self._opposite_sign_count:,} of {self._compared_count:,}"
            return [f"{count_text} weights have the opposite sign to the logarithm of {ratio_column}"]
        return []


def check_declared_row_count(path: str, row_count: int, declared_count: str) -> list[str]:
    """Compare `row_count` with the header's `declared_count`, and return the problems to report.

    Older PGS Catalog files miscount by a few rows, so a small difference is only reported. A larger
    difference is an error, as are missing rows in a file that ends in the middle of a line.
    """
    digits = re.sub(r"(?<=\d)[,. ](?=\d{3})", "", declared_count)
    if not re.fullmatch(r"\d{1,15}", digits) or int(digits) == row_count:
        return []
    expected_count = int(digits)
    tolerance = max(expected_count // 100, min(2, expected_count // 6))
    cause = "truncated" if row_count < expected_count else "several concatenated scoring files"
    mismatch = f"{path} has {row_count:,} variants where its header says {declared_count}"
    fix = "Download it again; if it is complete, or you changed it on purpose, correct #variants_number."
    require(
        abs(expected_count - row_count) <= tolerance
        and (row_count > expected_count or ends_with_line_end(path)),
        f"{mismatch}, so it is {cause}. {fix}",
    )
    return [f"{mismatch}, so it may be {cause}. {fix}"]
