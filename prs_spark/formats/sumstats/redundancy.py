"""Cross-checking the redundant fields of a GWAS, such as beta and the odds ratio.

In this module, `values_by_field` has an array of shape (rows,) for each field, with NaN where absent.
"""

from collections.abc import Mapping

import numpy as np

from prs_spark.errors import require

_Z_95 = 1.959963984540054
_MAX_CONTRADICTED_FRACTION = 0.05  # of the rows; above it, the entire file is rejected

ValuesByField = Mapping[str, np.ndarray]


def _flag_discrepancies(
    first: np.ndarray, second: np.ndarray, absolute_tolerance: float, relative_tolerance: float
) -> np.ndarray:
    """Return a mask of where `first` and `second` differ in sign, or by more than the rounding tolerance."""
    return (first * second < 0) | (
        abs(first - second) > absolute_tolerance + relative_tolerance * np.maximum(abs(first), abs(second))
    )


def _is_ratio_interval(values_by_field: ValuesByField) -> np.ndarray:
    """Return a mask of the rows whose confidence interval is on the odds ratio scale, not the log scale.

    Both a beta and an odds ratio may be reported with an interval on either scale.
    """
    ci_lower = values_by_field["ci_lower"]
    beta = values_by_field["beta"]
    odds_ratio = values_by_field["odds_ratio"]
    may_contain_ratio = ~(odds_ratio > 1.01 * values_by_field["ci_upper"]) & np.isfinite(odds_ratio)
    return (ci_lower > 0) & (may_contain_ratio | ((beta < ci_lower) & (np.exp(beta) > 0.99 * ci_lower)))


def compute_se_from_interval(values_by_field: ValuesByField) -> np.ndarray:
    """Return the standard error on the scale of beta that each row's 95% confidence interval implies."""
    ci_lower = values_by_field["ci_lower"]
    ci_upper = values_by_field["ci_upper"]
    if np.isnan(ci_upper).all():
        return ci_upper
    with np.errstate(all="ignore"):
        interval_width = abs(
            np.where(_is_ratio_interval(values_by_field), np.log(ci_upper / ci_lower), ci_upper - ci_lower)
        )
        return interval_width / (2 * _Z_95)


def find_contradictions(
    values_by_field: ValuesByField, *, is_se_of_odds_ratio: bool, has_unsigned_z: bool
) -> dict[tuple[str, str], np.ndarray]:
    """Return, for each pair of redundant fields, a mask of the rows in which they disagree.

    Args:
        is_se_of_odds_ratio: Whether `se` is on the odds ratio scale instead of the log scale.
        has_unsigned_z: Whether `z` is an absolute value, which takes the sign of the effect.
    """
    present_fields = {name for name, values in values_by_field.items() if not np.isnan(values).all()}
    effect_field = "beta" if "beta" in present_fields else "odds_ratio"
    odds_ratio = values_by_field["odds_ratio"]
    contradictions = {}
    with np.errstate(all="ignore"):
        beta = values_by_field["beta"] if "beta" in present_fields else np.log(odds_ratio)
        if {"beta", "odds_ratio"} <= present_fields:
            contradictions[effect_field, "odds_ratio"] = _flag_discrepancies(
                np.expm1(beta), odds_ratio - 1, 0.011, 0.1
            )
        if "second_beta" in present_fields:
            contradictions[effect_field, "second_beta"] = _flag_discrepancies(
                beta, values_by_field["second_beta"], 0.001, 0.1
            )
        if {effect_field, "z"} <= present_fields:
            z = values_by_field["z"] * (np.sign(beta) if has_unsigned_z else 1)
            se = np.where(values_by_field["se"] > 0, values_by_field["se"], np.nan) / (
                odds_ratio if is_se_of_odds_ratio else 1
            )
            contradictions[effect_field, "z"] = (beta * z < 0) | (
                (beta != 0) & _flag_discrepancies(beta / se, z, 1, 0.5)
            )
        if {effect_field, "ci_lower", "ci_upper"} <= present_fields:
            effect = np.where(_is_ratio_interval(values_by_field), np.exp(beta), beta)
            midpoint = (values_by_field["ci_lower"] + values_by_field["ci_upper"]) / 2
            half_width = abs(values_by_field["ci_upper"] - values_by_field["ci_lower"]) / 2
            contradictions[effect_field, "ci_upper"] = abs(effect - midpoint) > 1.1 * half_width + 0.01 * abs(
                midpoint
            )
    return contradictions


def validate_field_consistency(
    path: str, contradictions: dict[tuple[str, str], np.ndarray], header_by_field: Mapping[str, str]
) -> None:
    """Reject the file if any pair of fields in `contradictions` disagrees in too many rows.

    `header_by_field` gives the file's column names, for the error message.
    """
    for (effect_field, other_field), is_contradicted in contradictions.items():
        effect_header = header_by_field.get(effect_field, effect_field)
        other_header = header_by_field.get(other_field, other_field)
        option_field = other_field.removeprefix("second_")
        fix = (
            f"Name the right one: --column {effect_field}={effect_header} or "
            f"--column {option_field}={other_header}"
        )
        if other_field in ("z", "ci_upper"):
            fix = f"If {effect_header} is right, ignore the other with --column {other_field}="
        require(
            is_contradicted.sum() <= max(1, _MAX_CONTRADICTED_FRACTION * len(is_contradicted)),
            f"{path}: {effect_header} and {other_header} contradict each other in "
            f"{is_contradicted.mean():.0%} of the rows. {fix}",
        )


def has_corrected_chi2(values_by_field: ValuesByField) -> bool:
    """Return whether chi-square differs from (beta / SE)^2 only at small P values.

    This indicates a logistic test with Firth's or the saddle-point correction.
    """
    if "chisq" not in values_by_field:
        return False
    chisq = values_by_field["chisq"]
    with np.errstate(all="ignore"):
        relative_errors = abs((values_by_field["beta"] / values_by_field["se"]) ** 2 / chisq - 1)
    non_significant_errors = relative_errors[(chisq > 0.5) & (chisq < 3.5) & np.isfinite(relative_errors)]
    return bool(
        len(non_significant_errors) >= 20
        and non_significant_errors.max() < 1e-3
        and np.sum(relative_errors[chisq > 3.5] > 5e-3) >= 2
    )
