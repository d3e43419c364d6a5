"""Detecting missing-value codes, such as -999 or -1, in a numeric column.

A value is a code if it is a conventional one and is also inconsistent with the distribution of the other
values. Neither condition suffices alone: an outlier is not a conventional code, and a weight of 99 kg is
consistent with the other weights.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # which imports its submodules lazily

from prs_spark.errors import require

PLINK_MISSING = -9

_SENTINEL_TEXTS = [
    *(digit * length for digit in "6789" for length in range(3, 10)),
    *("9" * length + end for length in range(1, 9) for end in ("6", "7", "8", "9", ".9", ".99")),
    *("77", "88", "32767", "32768", "65535", "2147483647", "2147483648"),
]
_SENTINEL_VALUES = (
    9,
    *(sign * float(text) for text in _SENTINEL_TEXTS for sign in (1, -1) if text not in ("9.9", "9.99")),
)
_NEGATIVE_CODES = (*range(-10, 0), -121, -313, -818)  # the last three are UK Biobank's
_SURVEY_CODES = (7, 8, 9)  # refused, not applicable, not known
_MIN_REPEAT_COUNT = 3  # fewer equal values may occur by chance
_MIN_SPIKE_COUNT = 5
_MIN_VALUE_COUNT = 10  # fewer values do not establish a range


@dataclass(frozen=True)
class _ValueCounts:
    """The distinct non-missing values (levels) of a column, and how often each occurs."""

    levels: np.ndarray  # ascending
    counts: np.ndarray

    @staticmethod
    def from_values(values: np.ndarray) -> "_ValueCounts":
        return _ValueCounts(*np.unique(values[~np.isnan(values)], return_counts=True))

    def __getitem__(self, mask: np.ndarray) -> "_ValueCounts":
        return _ValueCounts(self.levels[mask], self.counts[mask])

    def get_count(self, level: float) -> int:
        return int(self.counts[self.levels == level].sum())

    @property
    def is_integer(self) -> np.ndarray:
        return self.levels % 1 == 0

    def is_spike(self, level: float, count: int) -> bool:
        """Return whether `count` far exceeds the counts of the neighbours of `level`.

        The neighbours are the six nearest levels and the six nearest integer levels.
        """
        if count < _MIN_SPIKE_COUNT:
            return False
        neighbour_counts = [
            subset.counts[np.argsort(abs(subset.levels - level))[:6]]
            for subset in (self, self[self.is_integer])
        ]
        # Where values rarely repeat, a smaller excess is already a spike.
        is_continuous = len(self.levels) > 0.9 * self.counts.sum()
        return bool(count > np.concatenate(neighbour_counts).max() * (4 if is_continuous else 10))


def _find_sentinel_codes(value_counts: _ValueCounts) -> list[float]:
    """Return the sentinel values, such as 999, that lie far outside the other values or form a spike.

    Candidates are tested in order of magnitude. One that is not a code extends the range for later ones.
    """
    is_real_value = ~np.isin(value_counts.levels, _SENTINEL_VALUES)
    suspect_indices = np.flatnonzero(~is_real_value)
    if value_counts.counts[is_real_value].sum() < _MIN_VALUE_COUNT:
        return []
    codes = []
    for index in sorted(suspect_indices, key=lambda index: abs(value_counts.levels[index])):
        level = value_counts.levels[index]
        count = value_counts.counts[index]
        real_values = value_counts[is_real_value]
        value_range = np.ptp(real_values.levels)
        gap = max(real_values.levels[0] - level, level - real_values.levels[-1])
        median_step = np.median(np.diff(real_values.levels)) if value_range else 0
        is_far_outlier = level != 9 and gap > value_range * (3 if 0 < level < 100 else 1)
        is_repeated_outlier = count >= _MIN_REPEAT_COUNT and gap > max(value_range / 4, 2 * median_step)
        if is_far_outlier or is_repeated_outlier or real_values.is_spike(level, count):
            codes.append(level)
        else:
            is_real_value[index] = True
    return codes


def _find_survey_codes(value_counts: _ValueCounts) -> list[float]:
    """Return the levels 7, 8 and 9 if the others are consecutive integers from 0 or 1 to at most 5.

    The codes must be repeated, unless the scale is binary.
    """
    is_suspect = np.isin(value_counts.levels, _SURVEY_CODES)
    scale_levels = value_counts.levels[~is_suspect & (value_counts.levels >= 0)]
    if (
        len(scale_levels) < 2
        or scale_levels[0] not in (0, 1)
        or scale_levels[-1] > 5
        or (np.diff(scale_levels) != 1).any()
    ):
        return []
    is_repeated = value_counts.counts[is_suspect].max(initial=0) >= _MIN_SPIKE_COUNT
    is_binary = len(scale_levels) == 2 and value_counts.counts.sum() >= _MIN_VALUE_COUNT
    return list(value_counts.levels[is_suspect]) if is_repeated or is_binary else []


def _find_negative_codes(value_counts: _ValueCounts) -> list[float]:
    """Return the negative levels if they are a few integers that are not a tail of the other values."""
    negatives = value_counts[value_counts.levels < 0]
    non_negatives = value_counts[value_counts.levels >= 0]
    if not 0 < len(negatives.levels) <= 8 or not negatives.is_integer.all():
        return []
    if len(non_negatives.levels) < 2 or non_negatives.counts.sum() < _MIN_VALUE_COUNT:
        return []
    are_conventional = np.isin(negatives.levels, _NEGATIVE_CODES).all()
    is_repeated = negatives.counts.max() >= _MIN_REPEAT_COUNT
    step = np.diff(non_negatives.levels).min() if non_negatives.is_integer.all() else 0
    lowest_quintile = non_negatives.levels[
        np.searchsorted(np.cumsum(non_negatives.counts), non_negatives.counts.sum() / 5)
    ]
    gap = non_negatives.levels[0] - negatives.levels[-1]
    is_distant = gap > max(lowest_quintile - non_negatives.levels[0], 3 * step) and (
        non_negatives.levels[0] > 0 or not step
    )
    are_codes = (is_distant and (are_conventional or is_repeated)) or (
        _is_outside_scale(value_counts, negatives, non_negatives, step) if step else is_repeated
    )
    return list(negatives.levels) if are_codes else []


def _is_outside_scale(
    value_counts: _ValueCounts, negatives: _ValueCounts, non_negatives: _ValueCounts, step: float
) -> bool:
    """Return whether the `negatives` of an integer column are codes, not a tail of its `non_negatives`.

    `step` is the smallest difference between non-negative levels.
    """
    are_rare = negatives.counts.sum() < non_negatives.counts.sum() / 5
    if len(non_negatives.levels) == 2 and step == 1:  # controls and cases
        return bool(are_rare or (np.diff(value_counts.levels) > 1).any())
    next_level_counts = np.array([value_counts.get_count(level + step) for level in negatives.levels])
    # Counts fall along a tail, so a level that is significantly commoner than the next higher one is a code.
    if (scipy.stats.binom.sf(negatives.counts - 1, negatives.counts + next_level_counts, 0.5) < 1e-3).any():
        return bool(negatives.counts.sum() < non_negatives.counts.sum() * 2 / 3)
    # A count variable has many zeros and no true negative values.
    zero_count = value_counts.get_count(0)
    if not are_rare or step != 1 or zero_count < 10 * _MIN_SPIKE_COUNT or value_counts.get_count(-2):
        return False
    if negatives.levels.tolist() == [-1]:
        return bool(zero_count == non_negatives.counts.max() and non_negatives.levels[-1] >= 4)
    return bool(zero_count > non_negatives.counts.max() / 2)


def _find_negative_spikes(value_counts: _ValueCounts) -> list[float]:
    """Return the negative codes, such as -1, that form a spike within the range of a continuous column."""
    is_interior_code = np.isin(value_counts.levels, _NEGATIVE_CODES) & (
        value_counts.levels > value_counts.levels[0]
    )
    other_values = value_counts[~is_interior_code]
    suspects = zip(value_counts.levels[is_interior_code], value_counts.counts[is_interior_code], strict=True)
    if other_values.is_integer.all():
        return []
    return [level for level, count in suspects if other_values.is_spike(level, count)]


def _validate_no_missing_codes(column_label: str, values: np.ndarray, advice: str) -> None:
    """Reject `values` that appear to contain missing-value codes. `_is_minus_nine_missing` handles -9."""
    value_counts = _ValueCounts.from_values(values[values != PLINK_MISSING])
    if len(value_counts.levels) < 2:
        return
    codes = _find_sentinel_codes(value_counts)
    non_sentinels = value_counts[~np.isin(value_counts.levels, codes)]
    codes = sorted(
        {
            *codes,
            *_find_survey_codes(non_sentinels),
            *_find_negative_codes(non_sentinels),
            *_find_negative_spikes(non_sentinels),
        }
    )
    real_levels = value_counts.levels[~np.isin(value_counts.levels, codes)]
    codes_text = ", ".join(f"{code:.15g}" for code in codes)
    require(
        not codes,
        f"{column_label} contains {codes_text} in {sum(map(value_counts.get_count, codes)):,} of "
        f"{value_counts.counts.sum():,} samples, and otherwise values from {real_levels[0]:zg} to "
        f"{real_levels[-1]:zg}. That looks like a code for a missing value: write NA instead. {advice}",
    )


def _is_minus_nine_missing(column_label: str, values: np.ndarray, advice: str) -> bool:
    """Return whether -9 is PLINK's missing-value code in `values`, rather than a real value.

    It is a code if it is over ten times as common as the nearby negative integers, and a value if its count
    is consistent with their counts. Anything in between is an error.
    """
    is_minus_nine = values == PLINK_MISSING
    observed_count = int(is_minus_nine.sum())
    other_values = values[~is_minus_nine & ~np.isnan(values)]
    window_radius = max(2, int(other_values.std() / 4)) if len(other_values) else 2
    is_nearby_integer = (
        (abs(other_values - PLINK_MISSING) <= window_radius) & (other_values % 1 == 0) & (other_values < 0)
    )
    expected_count = is_nearby_integer.sum() / (window_radius + min(window_radius, 8))
    if expected_count < observed_count / 10:
        return True
    require(
        observed_count <= scipy.stats.poisson.isf(1e-4, 1.5 * expected_count),
        f"{column_label} contains -9 in {observed_count:,} samples, where the values around it suggest "
        f"{expected_count:.0f}, so it may be both a value and PLINK's code for missing. Write NA for "
        f"missing. {advice}",
    )
    return False


def resolve_missing_codes(column_label: str, values: np.ndarray, advice: str) -> tuple[np.ndarray, str]:
    """Return `values` with NaN for -9 if that means missing, and a note on how -9 was treated.

    Any other missing-value code is an error, whose message names `column_label` and ends with `advice`.
    """
    _validate_no_missing_codes(column_label, values, advice)
    minus_nine_count = int((values == PLINK_MISSING).sum())
    if not minus_nine_count:
        return values, ""
    if _is_minus_nine_missing(column_label, values, advice):
        return np.where(
            values == PLINK_MISSING, np.nan, values
        ), f"; -9 taken as missing ({minus_nine_count:,})"
    return values, f"; -9 taken as a value ({minus_nine_count:,})"
