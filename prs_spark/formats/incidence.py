"""Reading a table of incidence and competing mortality by age, and optionally by sex."""

import re

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.samples import parse_sex_codes
from prs_spark.formats.text.parsing import find_table, guess_header_line, parse_numbers_strictly
from prs_spark.formats.text.table_source import LINE_COLUMN, TableSource
from prs_spark.stats.risk import AgeSpecificRates

_UNIT_PATTERN = r"([\W_]+per(?![a-z]).*|_?/.*|[\W_]*%\)?)?"
_CUMULATIVE_PATTERN = r"cum(ulative)?_?(inc|risk|rate|hazard).*"  # recognised in order to be rejected
_HEADER_PATTERN_BY_FIELD = {
    "age": r"age(_(group|band|range|start|from|\(?years\)?))?|start_age",
    "incidence": rf"(incidence|rate)(_rate)?{_UNIT_PATTERN}|{_CUMULATIVE_PATTERN}",
    "mortality": rf"(competing_|other_cause_|all_cause_)?(mortality|death)(_rate)?{_UNIT_PATTERN}|competing",
    "sex": "sex|gender",
}
_MORTALITY_LIKE_PATTERN = "mortal|death|compet|surviv|^n?[qm]_?x$"
# The parts of a unit that do not affect its denominator: a period in parentheses, words and punctuation.
_UNIT_FILLER_PATTERN = (
    r"\((19|20)\d\d(.\d+)?\)|persons?|people|population|(wo)?men|years?|annum|py(rs?)?|per|_and_|[_,'()/]"
)
_DENOMINATOR_BY_UNIT = (
    {"": 1, "%": 100, "million": 10**6}
    | {text: 10**power for power in range(2, 7) for text in (str(10**power), f"10^{power}", f"1e{power}")}
    | {f"{count}{word}": 1000 * count for count in (1, 10, 100) for word in ("k", "thousand")}
)
_AGE_BAND_PATTERN = r"(?i)^(\d{1,3})(?:[.,]0+)?\s*(?:(?:[-\u2013]|to)\s*(\d{1,3})|\+)?\s*(?:y|yrs|years)?$"
_MAX_AGE = 130
_MAX_OPEN_BAND_YEARS = 10  # the maximum width of an open-ended last band such as 65+
_HAZARD_CHECK_AGE = 80
_MAX_CUMULATIVE_HAZARD = 3  # by that age: a risk of 95%. The commonest conditions stay below it.
_MAX_SHAPE_BAND_YEARS = 5  # in wider bands, S-shaped rates cannot be distinguished from a cumulative sum
_MAX_FIRST_INCREMENT_ERROR = 0.1  # log ratio of the first value to what the next increments extrapolate to
_MIN_LAST_INCREMENT_RATIO = 0.9  # to the largest increment
_MAX_POWER_LAW_ERROR = 0.04  # SD of the log ratios of the values to the fitted power of age
_MAX_YEARLY_LOG_GROWTH = 0.15  # of the increments: a doubling in 4.6 years
_MAX_UNCONFIRMED_RISK = 0.6  # by _HAZARD_CHECK_AGE
_MAX_AGE_WITHOUT_MORTALITY = 60  # up to it, ignoring deaths overstates a risk by only a few percent
_CUMULATIVE_ADVICE = (
    "convert it: a band's yearly rate is log((1 - previous value) / (1 - value)) over its length in years"
)


def _find_rate_columns(column_names: list[str]) -> dict[str, list[int]]:
    """Return the indices of the normalised `column_names` that match each field, omitting absent fields."""
    indices_by_field = {}
    for field, pattern in _HEADER_PATTERN_BY_FIELD.items():
        indices = [index for index, name in enumerate(column_names) if re.fullmatch(pattern, name)]
        if indices:
            indices_by_field[field] = indices
    return indices_by_field


def read_rates(path: str) -> tuple[dict[int | None, AgeSpecificRates], bool, list[str]]:
    """Return the yearly rates by sex code, whether `path` has mortality, and the problems to report.

    The key None stands for both sexes.
    """
    table = find_table(path, is_header=lambda names: {"age", "incidence"} <= _find_rate_columns(names).keys())
    if table is None:
        raise InputError(
            f"{path} has no header of rates (it starts '{guess_header_line(path)}'). It needs the columns "
            "age, incidence and mortality, per person and year."
        )
    column_indices = {}
    for field, indices in _find_rate_columns(table.normalised_names).items():
        require(len(indices) == 1, f"{path} has several columns of {field}. Keep one.")
        column_indices[field] = indices[0]
    incidence_header = table.normalised_names[column_indices["incidence"]]
    require(
        not re.fullmatch(_CUMULATIVE_PATTERN, incidence_header),
        f"{path} has {incidence_header}, and --incidence takes yearly rates. Name the column incidence_rate "
        f"and {_CUMULATIVE_ADVICE}.",
    )
    unused_names = [
        name for index, name in enumerate(table.normalised_names) if index not in column_indices.values()
    ]
    mortality_like_names = [name for name in unused_names if re.search(_MORTALITY_LIKE_PATTERN, name)]
    require(
        "mortality" in column_indices or not mortality_like_names,
        f"{path}: is {''.join(mortality_like_names[:1])} the competing mortality? Name it mortality, or "
        "remove it.",
    )
    frame = table.read(column_indices, max_rows=10_000, typed_columns=("incidence", "mortality"))
    require(len(frame), f"{path} has a header but no rates. Write a row for each age.")
    age_bands = (
        frame["age"]
        .str.replace(r"(?i)^(?:<|under)\s*\d{1,3}\b", "0")
        .str.extract_groups(_AGE_BAND_PATTERN)
        .struct.rename_fields(["start", "last"])
        .struct.unnest()
        .cast(pl.Int64)
    )
    frame = frame.hstack(age_bands).with_columns(
        **{
            name: _parse_rates(table, frame, name, column_indices[name]) if name in column_indices else 0.0
            for name in ("incidence", "mortality")
        },
        code=parse_sex_codes(frame["sex"]) if "sex" in column_indices else None,
    )
    for is_valid, description in [
        (pl.col("start") < _MAX_AGE, "the age must be an integer, or a band such as 40-44"),
        (pl.col("incidence") + pl.col("mortality") >= 0, "a rate is missing"),
        (pl.col("code").is_not_null() | ("sex" not in column_indices), "the sex must be male or female"),
        (pl.struct("code", "start").is_first_distinct(), "this age has a row already"),
    ]:
        if len(invalid_rows := frame.filter(~is_valid.fill_null(False))):
            raise InputError(
                f"{path}, line {invalid_rows[LINE_COLUMN][0]}: {description}. Fix or remove that line."
            )
    rows_by_sex = frame.sort("start").partition_by("code", as_dict=True)
    rates_by_sex = {sex: _expand_to_yearly_rates(path, rows) for (sex,), rows in rows_by_sex.items()}
    problems = []
    is_declared_rate = re.search("rate|per|/", incidence_header)
    if not is_declared_rate and all(
        may_be_cumulative(rows["start"].to_numpy(), rows["incidence"].to_numpy())
        for rows in rows_by_sex.values()
    ):
        problems.append(
            f"{path}: {table.first_fields[column_indices['incidence']]} never falls with age and may be "
            "cumulative, which would overstate the risks about tenfold. If it is a yearly rate, name the "
            f"column {incidence_header.replace('incidence', 'incidence_rate')}. If it is cumulative, also "
            f"{_CUMULATIVE_ADVICE}."
        )
    last_age = min(rates.last_age for rates in rates_by_sex.values())
    if "mortality" not in column_indices and last_age > _MAX_AGE_WITHOUT_MORTALITY:
        problems.append(
            f"{path} has no column mortality, so the risks past age {_MAX_AGE_WITHOUT_MORTALITY} are "
            "overstated. Add the yearly rate of death from other causes, or 0 for net risk."
        )
    return rates_by_sex, "mortality" in column_indices, problems


def may_be_cumulative(ages: np.ndarray, values: np.ndarray) -> bool:
    """Return whether `values`, at the sorted `ages`, look like cumulative incidence rather than rates.

    Cumulative incidence never falls. If it accumulates from the table's first age, its first value is an
    increment that continues the next three. Yearly rates have that shape too if they follow a power of age,
    rise steeply at an onset, or level off. In all other cases, only the level of `values` is evidence.
    """
    ages, values = ages[values > 0], values[values > 0]
    increments = np.diff(values, prepend=0)
    if len(values) < 3 or (increments < 0).any():
        return False
    band_years = np.diff(ages, append=2 * ages[-1] - ages[-2])
    if -np.expm1(-values @ (_HAZARD_CHECK_AGE - ages).clip(0, band_years)) > _MAX_UNCONFIRMED_RISK:
        return True
    if band_years[0] > _MAX_SHAPE_BAND_YEARS or not increments[:4].all():
        return False
    implied_rates = increments / band_years
    _, intercept = np.polyfit(ages[1:4] - ages[0], np.log(implied_rates[1:4]), 1)
    starts_from_zero = abs(np.log(implied_rates[0]) - intercept) <= _MAX_FIRST_INCREMENT_ERROR
    levels_off = implied_rates[-1] < _MIN_LAST_INCREMENT_RATIO * implied_rates.max()
    log_ages = np.log(ages + band_years / 2)
    power_law_errors = np.log(values) - np.polyval(np.polyfit(log_ages, np.log(values), 1), log_ages)
    follows_power_law = power_law_errors.std() < _MAX_POWER_LAW_ERROR
    is_steep = np.log(implied_rates[1] / implied_rates[0]) > _MAX_YEARLY_LOG_GROWTH * band_years[0]
    return bool(starts_from_zero and not (levels_off or follows_power_law or is_steep))


def _parse_rates(table: TableSource, frame: pl.DataFrame, name: str, column_index: int) -> pl.Series:
    """Return the column `name` as rates per person-year, converting a unit such as incidence_per_100000."""
    header = table.normalised_names[column_index]
    unit_match = re.search(r"(?<![a-z])per(?![a-z]).*|/.*|%", header)
    denominator = _DENOMINATOR_BY_UNIT.get(
        re.sub(_UNIT_FILLER_PATTERN, "", unit_match[0]) if unit_match else ""
    )
    if denominator is None:
        raise InputError(
            f"{table.path}: the unit of {table.first_fields[column_index]} is unclear. Give yearly rates, "
            f"and name the column as in {name}_per_100000."
        )
    rates = parse_numbers_strictly(table.path, frame, name) / denominator
    require(
        rates.is_between(0, 1).all(),
        f"{table.path}: {name} lies outside 0 to 1, so it is not a rate per person and year. If it is per "
        f"100,000, name the column {name}_per_100000.",
    )
    return rates


def _expand_to_yearly_rates(path: str, rows: pl.DataFrame) -> AgeSpecificRates:
    """Expand the age bands in `rows`, sorted by `start`, to one rate per year of age.

    Each band extends to the start of the next. The last has its reported width, or else that of the previous
    band, up to `_MAX_OPEN_BAND_YEARS`.
    """
    start_ages = rows["start"].to_numpy()
    reported_widths = rows["last"].to_numpy() + 1 - start_ages
    widths = np.diff(start_ages)
    require(
        (np.isnan(reported_widths[:-1]) | (reported_widths[:-1] == widths)).all()
        and not reported_widths[-1] < 1,
        f"{path} has age bands that overlap or leave a gap. Give a rate for every age.",
    )
    default_last_width = min(widths[-1], _MAX_OPEN_BAND_YEARS) if len(widths) else 1
    widths = np.append(widths, int(np.nan_to_num(reported_widths[-1], nan=default_last_width)))
    yearly_rates = {name: rows[name].to_numpy().repeat(widths) for name in ("incidence", "mortality")}
    for name, rates in yearly_rates.items():
        cumulative_hazard = rates[: max(0, _HAZARD_CHECK_AGE - start_ages[0])].sum()
        require(
            cumulative_hazard < _MAX_CUMULATIVE_HAZARD,
            f"{path}: as rates per person and year, its {name} implies a risk of "
            f"{-np.expm1(-cumulative_hazard):.0%} by age {_HAZARD_CHECK_AGE}. Give yearly rates, not "
            f"cumulative ones, and any other unit as in {name}_per_1000.",
        )
    return AgeSpecificRates(int(start_ages[0]), **yearly_rates)
