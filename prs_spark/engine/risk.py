"""Each sample's absolute risk, from its ancestry-adjusted score."""

import re
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from scipy.special import ndtr

from prs_spark.datasets import sample_hashes, withdrawals
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.errors import InputError, require
from prs_spark.formats.incidence import read_rates
from prs_spark.formats.phenotypes.reader import (
    list_data_columns,
    read_columns,
    read_covariates,
    read_sample_ids,
)
from prs_spark.formats.samples import FEMALE, MALE, parse_sex_codes
from prs_spark.formats.scores import read_long_z_scores
from prs_spark.formats.text.parsing import parse_numbers_strictly
from prs_spark.formats.text.table_source import normalise_column_name
from prs_spark.stats.risk import compute_risk_from_auc

_RAW_SCORES_MESSAGE = (
    "{} has only raw scores of {}, whose mean and SD differ between ancestries. A risk from those would "
    "be wrong. Run `score` with --ancestry."
)
_COMMON_ASSUMPTIONS = [
    "The score is standard normal in each sample's population, as a result of the ancestry adjustment.",
    "Family history, rare variants and all other risk factors are ignored.",
    "It is for research, and no basis for a clinical decision.",
]


def _resolve_model_name(path: str, model_names: list[str], model: str | None) -> str:
    """Return the one of `model_names` that `model` denotes, or the only one if `model` is None.

    An exact match is preferred to a normalised one, and both to a match without a suffix such as `_z`.
    """
    listed_names = ", ".join(model_names[:10])
    require(
        model or len(model_names) == 1,
        f"{path} holds {len(model_names)} models. Name one with --model: {listed_names}",
    )
    name = model or model_names[0]
    for requested_name in (name, _remove_z_suffix(name)):
        exact_matches = [candidate for candidate in model_names if candidate == requested_name]
        if len(exact_matches) == 1:
            return exact_matches[0]
        normalised_name = normalise_column_name(requested_name)
        matches = [
            candidate for candidate in model_names if normalise_column_name(candidate) == normalised_name
        ]
        if len(matches) == 1:
            return matches[0]
    raise InputError(f"{path} has no model {name}. Choose from: {listed_names}")


def _remove_z_suffix(column: str) -> str:
    return re.sub(r"(?i)[\s_.-]z$", "", column)


def read_z_scores(
    path: str, dataset: ScoresDataset | None, model_name: str | None
) -> tuple[str, pl.DataFrame]:
    """Return the resolved model name, and its ancestry-adjusted scores as `fid iid z`.

    They are read from `dataset` if it is given, and otherwise from the long or wide table at `path`.
    """
    if dataset:
        name = _resolve_model_name(path, dataset.meta.models, model_name)
        selection = {"model_index": [dataset.meta.models.index(name)]}
        samples = dataset.read("scores", ["sample", "fid", "iid", "z"], selection, dataset.meta.samples)
        withdrawn_hashes = withdrawals.find_unapplied_withdrawals(dataset)
        is_withdrawn = sample_hashes.get_membership_mask(withdrawn_hashes, samples)
        samples = samples.filter(~is_withdrawn).sort("sample").drop("sample")
    elif (long_scores := read_long_z_scores(path)) is not None:
        name = _resolve_model_name(
            path, long_scores["model"].unique(maintain_order=True).to_list(), model_name
        )
        model_scores = long_scores.filter(model=name).drop("model")
        samples = long_scores.select("fid", "iid").unique(maintain_order=True)
        samples = samples.join(model_scores, ["fid", "iid"], "left", nulls_equal=True, maintain_order="left")
    else:
        columns = list_data_columns(path)
        z_columns = {
            _remove_z_suffix(column): column for column in columns if _remove_z_suffix(column) != column
        }
        is_raw_only = not z_columns or (
            model_name in columns
            and normalise_column_name(_remove_z_suffix(model_name))
            not in map(normalise_column_name, z_columns)
        )
        require(not is_raw_only, _RAW_SCORES_MESSAGE.format(path, model_name or ", ".join(columns[:10])))
        name = _resolve_model_name(path, list(z_columns), model_name)
        samples = read_sample_ids(path)
        z = parse_numbers_strictly(
            path, read_columns(path, samples, [z_columns[name]], keep_types=True), f"column {z_columns[name]}"
        )
        samples = samples.with_columns(z=z)
    require(samples["z"].count(), _RAW_SCORES_MESSAGE.format(path, name))
    median_abs_z = samples["z"].abs().median()
    require(
        samples["z"].count() < 20 or float(median_abs_z) < 3,  # type: ignore[arg-type]
        f"{path}: the z scores of {name} are far from standard normal. Check that the reference of "
        "--ancestry suits the cohort.",
    )
    return name, samples


def _build_risk_table(z_scores: pl.DataFrame, **risks: np.ndarray) -> pl.DataFrame:
    """Return `z_scores` with their percentiles and one column for each of `risks`."""
    percentile = 100 * ndtr(z_scores["z"].to_numpy())
    return (
        z_scores.rename({"fid": "FID", "iid": "IID"})
        .with_columns(percentile=percentile, **risks)
        .fill_nan(None)
    )


@dataclass(frozen=True)
class RiskEstimates:
    """A table of absolute risks, with the assumptions behind it and the reasons for missing risks."""

    table: pl.DataFrame
    assumptions: list[str]
    missing_input_masks: dict[str, np.ndarray]  # the samples without a risk, by the missing input
    input_problems: list[str] = field(default_factory=list)

    def list_problems(self) -> list[str]:
        """Return the input problems, and one message for each input that some samples are missing."""
        missing_masks = {"a score": self.table["z"].is_null().to_numpy()} | self.missing_input_masks
        return self.input_problems + [
            f"{is_missing.sum():,} of {len(is_missing):,} samples have no risk, because they lack "
            f"{missing_input}."
            for missing_input, is_missing in missing_masks.items()
            if is_missing.any()
        ]


def estimate_risk_from_prevalence(z_scores: pl.DataFrame, prevalence: float, auc: float) -> RiskEstimates:
    """Estimate each sample's probability of being a case, from the `prevalence` and the score's `auc`."""
    risk = compute_risk_from_auc(z_scores["z"].to_numpy(), prevalence, auc)
    assumptions = [
        f"risk is the probability of being a case, at a prevalence of {prevalence:g} and no particular age.",
        f"The score alone has an AUC of {auc:g} in every sample's ancestry. It is usually lower in "
        "ancestries distant from that of its GWAS.",
        "Cases' and controls' scores are normal, with equal variance.",
    ]
    return RiskEstimates(_build_risk_table(z_scores, risk=risk), assumptions + _COMMON_ASSUMPTIONS, {})


@dataclass(frozen=True)
class AgeSpecificRiskModel:
    """A proportional hazards model on age-specific incidence. `hazard_ratio` is per SD of the score."""

    incidence_path: str
    hazard_ratio: float
    phenotype_path: str | None
    age_column: str | None
    horizon_years: float

    def __call__(self, z_scores: pl.DataFrame) -> RiskEstimates:
        """Estimate each sample's risk by the last age of the rates, by each decade, and within the horizon.

        Risks start at the sample's age in `age_column`. Without one, they start at the first age of the
        rates, and `horizon_years` is not used.
        """
        rates_by_sex, has_mortality, input_problems = read_rates(self.incidence_path)
        first_age = max(rates.first_age for rates in rates_by_sex.values())
        last_age = min(rates.last_age for rates in rates_by_sex.values())
        require(
            first_age < last_age,
            f"{self.incidence_path} has no age in common for both sexes. Give both the same ages.",
        )
        sex = self._read_sex_codes(z_scores) if None not in rates_by_sex else np.zeros(len(z_scores))
        start_ages = np.full(len(z_scores), float(first_age))
        stop_ages_by_column: dict[str, np.ndarray] = {"risk": np.full(len(z_scores), float(last_age))}
        if self.age_column:
            assert self.phenotype_path
            start_ages = read_covariates(self.phenotype_path, z_scores, [self.age_column])[:, 0]
            require(
                ((start_ages >= first_age) & (start_ages < last_age)).any(),
                f"{self.phenotype_path}: no sample's {self.age_column} lies between {first_age} and "
                f"{last_age}, the age range of the rates. Give ages in years.",
            )
            stop_ages_by_column[f"risk_in_{self.horizon_years:g}_years"] = start_ages + self.horizon_years
        stop_ages_by_column |= {
            f"risk_by_{age}": np.full(len(z_scores), float(age))
            for age in range(10, last_age + 1, 10)
            if age > first_age
        }
        z = z_scores["z"].to_numpy()
        risks_by_column = {column: np.full(len(z_scores), np.nan) for column in stop_ages_by_column}
        for column, stop_ages in stop_ages_by_column.items():
            for sex_code, rates in rates_by_sex.items():
                sample_mask = (
                    (sex == (sex_code or 0))
                    & (start_ages >= first_age)
                    & (start_ages < stop_ages)
                    & (stop_ages <= last_age)
                )
                risks_by_column[column][sample_mask] = rates.compute_absolute_risk(
                    z[sample_mask], self.hazard_ratio, start_ages[sample_mask], stop_ages[sample_mask]
                )
        start_age_text = f"the age in {self.age_column}" if self.age_column else f"age {first_age}"
        assumptions = [
            f"risk is the probability of a first event by age {last_age}, if disease-free at "
            f"{start_age_text}.",
            f"A risk is empty if its age range does not lie within {first_age} to {last_age}.",
            f"The hazard ratio is {self.hazard_ratio:g} per SD at every age, in both sexes and in "
            "every sample's ancestry.",
            f"The population has the rates of {self.incidence_path}, which equal the mean over all scores.",
            "Deaths from other causes do not depend on the score."
            if has_mortality
            else "The table has no mortality, so competing risks are ignored. That overstates late risks.",
        ]
        has_no_rates_for_sex = ~np.isin(sex, [sex_code or 0 for sex_code in rates_by_sex])
        has_no_rates_for_age = (start_ages < first_age) | (start_ages >= last_age)
        missing_input_masks = {
            f"a sex in {self.phenotype_path} that {self.incidence_path} has rates of": has_no_rates_for_sex,
            f"an age in {self.phenotype_path}": np.isnan(start_ages),
            f"rates at their age: {self.incidence_path} has {first_age} to {last_age}": has_no_rates_for_age,
        }
        return RiskEstimates(
            _build_risk_table(z_scores, **risks_by_column),
            assumptions + _COMMON_ASSUMPTIONS,
            missing_input_masks,
            input_problems,
        )

    def _read_sex_codes(self, samples: pl.DataFrame) -> np.ndarray:
        """Return the sex code of each of `samples` from the phenotype file, or -1 if it is unknown."""
        require(
            self.phenotype_path, f"{self.incidence_path} has rates by sex. Add --pheno, with a column sex."
        )
        sex_values = read_columns(str(self.phenotype_path), samples, ["sex"])["column sex"]
        codes = parse_sex_codes(sex_values)
        require(
            codes.count()
            and not (sex_values.is_in(["0", "0.0"]).sum() > (codes == FEMALE).sum() and MALE in codes),
            f"{self.phenotype_path}: sex must be 1 or male, and 2 or female.",
        )
        return codes.fill_null(-1).to_numpy()
