"""Each sample's follow-up interval and events, from columns of the phenotype table."""

import numpy as np
import polars as pl

from prs_spark.engine.evaluation.options import EvaluationOptions
from prs_spark.errors import require
from prs_spark.formats.phenotypes.covariates import CovariateMatrix
from prs_spark.formats.phenotypes.missing_codes import resolve_missing_codes
from prs_spark.formats.phenotypes.reader import TraitValues, build_trait, parse_trait_column, read_columns
from prs_spark.formats.text.table_source import format_as_text, normalise_column_name

_DATE_PATTERN = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|^(19|20)\d\d[01]\d[0-3]\d$"
# By how much the fraction of missing times among samples without the event may exceed that among cases.
_MAX_EXCESS_MISSING_TIME = 0.1


def read_time_columns(
    phenotype_path: str, column_names: list[str], samples: pl.DataFrame, numeric_columns: list[str]
) -> dict[str, np.ndarray]:
    """Return the times of `samples` by column name, with NaN where missing.

    As in a trait, a missing-value code such as 9999 is rejected unless its column is in `numeric_columns`.
    """
    frame = read_columns(phenotype_path, samples, column_names, keep_types=True)
    times_by_column = {}
    for name in column_names:
        require(
            not format_as_text(frame[f"column {name}"]).str.contains(_DATE_PATTERN).any(),
            f"{phenotype_path}: {name} holds dates. Give ages, or the time since follow-up began.",
        )
        values = parse_trait_column(phenotype_path, frame, name)
        if name not in numeric_columns:
            remedy = f"If every number is a real time, add --numeric {name}."
            values, _ = resolve_missing_codes(f"{phenotype_path}: {name}", values, remedy)
        require(
            not (values < 0).any(),
            f"{phenotype_path}: {name} is negative for {(values < 0).sum():,} samples. Write NA for those "
            "who had the event before follow-up began.",
        )
        times_by_column[name] = values
    return times_by_column


def read_events(options: EvaluationOptions, samples: pl.DataFrame) -> tuple[TraitValues, np.ndarray | None]:
    """Return the one trait of `options` and, with `options.competing`, a mask of the competing events."""
    phenotype_path = options.phenotypes.pheno
    (trait_name,) = options.trait
    competing_column = options.competing
    frame = read_columns(
        phenotype_path, samples, [trait_name, *filter(None, [competing_column])], keep_types=True
    )
    values = parse_trait_column(phenotype_path, frame, trait_name)
    if competing_column is None:
        require(
            not options.time or np.unique(values[~np.isnan(values)]).tolist() != [0, 1, 2],
            f"{phenotype_path}: {trait_name} holds 0, 1 and 2. If those mean censored, event and competing "
            f"event, add --competing {trait_name}. If they are PLINK's missing, control and case, write NA "
            "for missing.",
        )
        return build_trait(phenotype_path, trait_name, values, options.phenotypes.numeric), None
    if normalise_column_name(competing_column) == normalise_column_name(trait_name):
        require(
            np.isin(values[~np.isnan(values)], [0, 1, 2]).all() and (values == 0).any(),
            f"{phenotype_path}: as both --trait and --competing, {trait_name} must hold 0 for censored, 1 "
            "for the event and 2 for a competing event. Otherwise give --competing a separate column.",
        )
        return build_trait(phenotype_path, trait_name, np.where(values == 2, 0, values), ()), values == 2
    trait = build_trait(phenotype_path, trait_name, values, options.phenotypes.numeric)
    competing_trait = build_trait(
        phenotype_path, competing_column, parse_trait_column(phenotype_path, frame, competing_column), ()
    )
    require(
        competing_trait.is_binary,
        f"{phenotype_path}: --competing {competing_column} is not binary. Write 1 for a competing event, and "
        "otherwise 0.",
    )
    is_event_free = trait.values == 0  # a death after the event does not compete with it
    missing_count = np.isnan(competing_trait.values[is_event_free]).sum()
    require(
        not missing_count,
        f"{phenotype_path}: --competing {competing_column} is missing for {missing_count:,} samples without "
        f"{trait_name}. Write 1 for a competing event, and otherwise 0.",
    )
    return trait, is_event_free & (competing_trait.values == 1)


def validate_time_not_covariate(
    covariates: CovariateMatrix, exit_columns: list[str], competing_column: str | None = None
) -> None:
    """Raise InputError if one of `exit_columns`, or `competing_column`, is also used as a covariate."""
    covariate_names = {
        normalise_column_name(name)
        for name, usage in covariates.usage_by_column.items()
        if not usage.startswith("not used")
    }
    for option, name in [*(("--time", name) for name in exit_columns), ("--competing", competing_column)]:
        require(
            name is None or normalise_column_name(name) not in covariate_names,
            f"{option} {name} is also a covariate, which would leak the outcome. Name the others with "
            "--covar-name. If that is another column, rename it.",
        )


def build_follow_up_intervals(
    phenotype_path: str, trait: TraitValues, exit_times: np.ndarray, entry_times: np.ndarray | None
) -> np.ndarray:
    """Return the entry and exit times (samples, 2).

    Both are NaN for a sample that does not exit after its entry, and so was never at risk.
    """
    require(
        trait.is_binary,
        f"{phenotype_path}: with --time, {trait.name} must be an event indicator. Write 1 for an event, "
        "and otherwise 0.",
    )
    is_missing_in_controls, is_missing_in_cases = (
        np.isnan(exit_times[trait.values == level]) for level in (0, 1)
    )
    require(
        is_missing_in_controls.mean() <= is_missing_in_cases.mean() + _MAX_EXCESS_MISSING_TIME,
        f"{phenotype_path}: {is_missing_in_controls.sum():,} of the {len(is_missing_in_controls):,} samples "
        f"without {trait.name} have no --time, and excluding them would bias the hazards. Write when their "
        "follow-up ended.",
    )
    if entry_times is None:  # so that an event at time 0 counts
        return np.column_stack([np.where(np.isnan(exit_times), np.nan, -1e-9), exit_times])
    require(
        (exit_times > entry_times).sum() >= (exit_times <= entry_times).sum(),
        f"{phenotype_path}: for most samples, --time is not after --entry. Give both as ages, and not --time "
        "as a length of follow-up.",
    )
    return np.where((exit_times > entry_times)[:, None], np.column_stack([entry_times, exit_times]), np.nan)
