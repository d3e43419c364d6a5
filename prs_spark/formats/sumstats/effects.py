"""Deriving the effect, SE, z, P and N of a GWAS's rows from the fields it has, and validating them."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from prs_spark.errors import require
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.formats.sumstats.redundancy import (
    compute_se_from_interval,
    find_contradictions,
    has_corrected_chi2,
    validate_field_consistency,
)
from prs_spark.stats.significance import (
    MIN_VARIANTS_FOR_N,
    N_TOLERANCE,
    compute_finite_median,
    estimate_df_ratio,
    estimate_n_correction,
    infer_effective_n,
    neg_log10_p_to_z,
    z_to_neg_log10_p,
)

_UNDERFLOW_NEG_LOG10_P = 324.0  # -log10 of the smallest double; a P value written as 0 underflowed
_MAX_DF_RATIO = 2  # between N and the degrees of freedom, which covariates reduce


@dataclass
class EffectConverter:
    """The parameters for deriving the missing fields of one GWAS, inferred from a sample of its rows."""

    sample_size: float | None = None  # of the entire study, from the user or the file's metadata
    case_count: float | None = None
    control_count: float | None = None
    has_user_sample_size: bool = False
    is_log_odds: bool = False
    is_linear: bool = False
    has_ambiguous_scale: bool = False
    trait_type: str | None = None  # as specified by the user
    header_by_field: dict[str, str] = field(default_factory=dict)  # the file's column names
    notes: list[str] = field(default_factory=list)
    is_se_of_odds_ratio: bool = False
    has_sign_only_effects: bool = False
    has_unsigned_z: bool = False
    is_se_derived: bool = False
    effect_factor: float = 1.0  # multiplies beta and SE, to convert linear effects to log odds
    n_factor: float = 1.0
    effective_n_factor: float = 1.0  # multiplies the file's effective N column
    max_reported_n: float = np.nan  # the largest N column value

    @staticmethod
    def from_file(
        file: SumstatsFile,
        sample_size: float | None,
        case_count: float | None,
        control_count: float | None,
        trait_type: str | None = None,
    ) -> "EffectConverter":
        """Create a converter for `file`. A `sample_size` or `case_count` overrides the file's metadata."""
        if sample_size or case_count:
            sample_counts = (sample_size, case_count, control_count)
        else:
            metadata = file.study_metadata
            sample_counts = (metadata.sample_size, metadata.case_count, metadata.control_count)
        return EffectConverter(
            *sample_counts,
            has_user_sample_size=bool(sample_size or case_count),
            is_log_odds=file.is_log_odds,
            is_linear=file.dialect.is_linear,
            has_ambiguous_scale=file.dialect.has_ambiguous_scale,
            trait_type=trait_type,
            header_by_field={name: file.get_column_name(name) for name in file.column_indices},
        )

    def infer_parameters(self, path: str, sampled_rows: pl.DataFrame) -> None:
        """Validate `sampled_rows` of the file `path`, and infer the effect scale and N corrections."""
        values_by_field = {
            name: sampled_rows[name].to_numpy() for name in sampled_rows.select(pl.col(pl.Float64)).columns
        }
        present_fields = {name for name, values in values_by_field.items() if np.isfinite(values).any()}
        self.is_log_odds |= "odds_ratio" in present_fields
        self.is_se_derived = not {"se", "ci_upper"} & present_fields
        self._validate_effects(path, values_by_field, present_fields)
        negative_effect_count = np.sum((values_by_field["beta"] < 0) | (values_by_field["odds_ratio"] < 1))
        self.has_unsigned_z = bool(negative_effect_count >= 5 and not (values_by_field["z"] < 0).any())
        validate_field_consistency(path, self._find_contradictions(values_by_field), self.header_by_field)
        if not (self.is_log_odds or (self.case_count and self.control_count) or "n_cases" in present_fields):
            self._infer_effect_scale(path, values_by_field)
        self._infer_sample_size(path, sampled_rows, values_by_field, present_fields)
        require(
            self.trait_type != "quantitative" or not self.is_log_odds,
            f"{path} has odds ratios or counts of cases, so its trait is binary. Omit --trait-type.",
        )

    def _find_contradictions(
        self, values_by_field: dict[str, np.ndarray]
    ) -> dict[tuple[str, str], np.ndarray]:
        return find_contradictions(
            values_by_field, is_se_of_odds_ratio=self.is_se_of_odds_ratio, has_unsigned_z=self.has_unsigned_z
        )

    def _infer_effect_scale(self, path: str, values_by_field: dict[str, np.ndarray]) -> None:
        """Set `is_log_odds` for a file in which neither the header nor case counts determine it.

        Raise if the scale is ambiguous in a way that would change the effective N.
        """
        with np.errstate(all="ignore"):
            # The trait's variance, or for log odds 1 / (u (1 - u)) with a case fraction u: 4 or more.
            implied_n = infer_effective_n(
                values_by_field["se"], values_by_field["frequency"], values_by_field["info"]
            )
            variance = compute_finite_median(4 * values_by_field["n"] / implied_n)
        is_too_small_for_log_odds = variance < 4 / N_TOLERANCE
        if self.trait_type == "binary":
            require(
                not (self.is_linear or variance < 1),
                f"{path} is from a linear model, whose effects become log odds only with the case fraction. "
                "Add --n-cases A --n-controls B",
            )
            self.is_log_odds = True
        elif self.trait_type or not self.has_ambiguous_scale or is_too_small_for_log_odds:
            return
        elif has_corrected_chi2(values_by_field):
            self.is_log_odds = True
            self.notes.append("CHISQ has Firth's or the saddle-point correction, so effects are log odds")
        elif np.isfinite(variance):
            case_fraction = (1 - np.sqrt(max(0, 1 - 4 / variance))) / 2
            require(
                self.has_user_sample_size or variance <= 4 * N_TOLERANCE,
                f"{path} does not say whether its trait is binary. Its standard errors fit log odds with "
                f"{case_fraction:.1%} cases, and a quantitative trait with an SD of {np.sqrt(variance):.3g}. "
                "Add --n-cases A --n-controls B, or `--trait-type binary` or "
                "`--trait-type quantitative`.",
            )
            self.notes.append(
                "the file does not say whether the trait is binary, which leaves its N as it is; "
                "--trait-type binary would mark the effects as log odds"
            )

    def _validate_effects(
        self, path: str, values_by_field: dict[str, np.ndarray], present_fields: set[str]
    ) -> None:
        """Reject P, beta, odds ratio and SE columns whose values contradict their names.

        This also sets `is_se_of_odds_ratio`, and `has_sign_only_effects` if the betas are z-scores or only
        signs.
        """
        beta = values_by_field["beta"]
        odds_ratio = values_by_field["odds_ratio"]
        se = _coalesce_finite(values_by_field["se"], compute_se_from_interval(values_by_field))
        require(
            np.sum((values_by_field["p"] > 1) | (values_by_field["p"] < 0)) <= len(beta) / 20,
            f"{path}: the P column contains values outside 0 to 1, so it may be a logarithm. "
            "Name it with --column neg_log10_p=NAME, or ignore it with --column p=",
        )
        if "odds_ratio" in present_fields and "beta" not in present_fields:
            require(
                np.sum(odds_ratio < 0) <= len(odds_ratio) / 100 and compute_finite_median(odds_ratio) > 0.4,
                f"{path}: the odds ratio column contains negative or tiny values, so it seems to contain "
                "betas (log odds). Name it with --column beta=NAME",
            )
        z_from_p = neg_log10_p_to_z(values_by_field["neg_log10_p"].clip(0))
        with np.errstate(all="ignore"):
            effect = np.where(np.isnan(beta), np.log(odds_ratio), beta)
            # Compare |effect / SE| with the z that P implies, where neither is dominated by rounding.
            informative_z = np.where((z_from_p > 0.5) & (z_from_p < 30), z_from_p, np.nan)
            median_log_error = compute_finite_median(abs(np.log(abs(effect / se) / informative_z)))
            resembles_odds_ratios = (
                np.sum(beta > 0) >= 3 and not np.any(beta <= 0) and 0.8 < compute_finite_median(beta) < 1.25
            )
            require(
                not resembles_odds_ratios or median_log_error < 0.1,
                f"{path}: the beta column is all positive and near 1, so it seems to contain odds ratios. "
                "Name it with --column odds_ratio=NAME",
            )
            if (
                "se" in present_fields
                and compute_finite_median(abs(np.log(abs(effect * odds_ratio / se) / informative_z)))
                < median_log_error / 3
            ):
                self.is_se_of_odds_ratio = True
                self.notes.append(
                    "the SE is of the odds ratio, as P shows; it was converted to the log scale"
                )
            require(
                self.is_se_of_odds_ratio
                or not median_log_error > np.log(1.5)
                or np.isfinite(informative_z).sum() < MIN_VARIANTS_FOR_N,
                f"{path}: effect / SE does not give the file's P values, so a column is not what its name "
                "says. Name the right ones with --column, or ignore P with --column p= --column "
                "neg_log10_p=",
            )
            if self.is_se_derived and "beta" in present_fields:
                self.has_sign_only_effects = bool(
                    compute_finite_median(abs(np.log(abs(beta) / informative_z))) < 0.01
                    or np.all(abs(beta[np.isfinite(beta)]) == 1)
                )

    def _infer_sample_size(
        self,
        path: str,
        sampled_rows: pl.DataFrame,
        values_by_field: dict[str, np.ndarray],
        present_fields: set[str],
    ) -> None:
        """Set the factors that correct N and the effects, or estimate N if the file has none.

        The corrections are for an effective N that was halved, linear effects on a 0/1 trait, a total N given
        for a binary trait, and an N that contradicts the degrees of freedom of the P values. Each adds a
        note.
        """
        self.max_reported_n = float(np.nanmax(values_by_field["n"])) if "n" in present_fields else np.nan
        case_counts, control_counts = self._compute_case_counts(values_by_field)
        with np.errstate(divide="ignore", invalid="ignore"):
            effective_n_ratio = compute_finite_median(
                values_by_field["n_effective"] * (1 / case_counts + 1 / control_counts) / 4
            )
            if 0.35 < effective_n_ratio < 0.55:
                self.effective_n_factor = 2
                self.notes.append("Neff is half of what the case and control counts give; it was doubled")
        converted_rows = self.convert_rows(sampled_rows)
        se, frequency, info = (converted_rows[name].to_numpy() for name in ("se", "frequency", "info"))
        case_fraction = compute_finite_median(case_counts / (case_counts + control_counts))
        if np.isfinite(case_fraction) and not self.is_log_odds and np.isfinite(se).any():
            # N x SE^2 x variance is u(1 - u) for a linear model of a 0/1 trait, and its inverse for log odds.
            scaled_variance = (
                (case_counts + control_counts)
                * se**2
                * np.where(np.isnan(frequency), 0.3, 2 * frequency * (1 - frequency))
            )
            self.is_log_odds = True
            if self.is_linear or compute_finite_median(scaled_variance) < 1:
                self.effect_factor = 1 / (case_fraction * (1 - case_fraction))
                self.notes.append(
                    "effects are from a linear model of a 0/1 trait; they were multiplied by "
                    f"{self.effect_factor:.3g} to give log odds"
                )
        implied_n = (
            infer_effective_n(se * self.effect_factor, frequency, info)
            if self.is_log_odds
            else np.full(len(se), np.nan)
        )
        if converted_rows["n"].is_null().all():
            self.sample_size = compute_finite_median(implied_n, MIN_VARIANTS_FOR_N)
            require(
                np.isfinite(self.sample_size),
                f"{path} gives no sample size. Add --n N, or for a binary trait --n-cases A --n-controls B",
            )
            self.notes.append(
                "the file has no N; its standard errors and frequencies imply an effective N of "
                f"{self.sample_size:,.0f}"
            )
        elif (
            np.isnan(case_fraction)
            and (factor := estimate_n_correction(implied_n, converted_rows["n"].to_numpy())) != 1
        ):
            self.n_factor = factor
            self.notes.append(
                f"N was multiplied by {factor:.3g}, to the effective N that standard errors and frequencies "
                "imply"
            )
        elif not self.is_log_odds:
            df_ratio = estimate_df_ratio(
                *(converted_rows[name].to_numpy() for name in ("z", "neg_log10_p", "n"))
            )
            if df_ratio > _MAX_DF_RATIO or df_ratio < 1 / _MAX_DF_RATIO:
                self.n_factor = df_ratio
                self.notes.append(
                    f"N was multiplied by {df_ratio:.3g}, to the degrees of freedom of the t tests that gave "
                    "the file's P values"
                )

    def _compute_case_counts(self, values_by_field: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the case and control counts of each row, NaN where unknown.

        Where the study's counts are used, they are scaled by the row's N as a fraction of the maximum N.
        """
        case_counts = values_by_field["n_cases"]
        control_counts = np.where(
            np.isnan(values_by_field["n_controls"]),
            values_by_field["n"] - case_counts,
            values_by_field["n_controls"],
        )
        if self.case_count and self.control_count:
            use_row_counts = np.isfinite(case_counts + control_counts) & (not self.has_user_sample_size)
            n_fraction = np.nan_to_num(values_by_field["n"] / self.max_reported_n, nan=1)
            return (
                np.where(use_row_counts, case_counts, self.case_count * n_fraction),
                np.where(use_row_counts, control_counts, self.control_count * n_fraction),
            )
        return case_counts, control_counts

    def convert_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with `beta se z neg_log10_p n frequency` derived from whichever fields it has.

        An invalid row gets an exclusion `reason`. `beta` and `se` are null where only the sign of the effect
        is known.
        """
        values_by_field = {name: frame[name].to_numpy() for name in frame.select(pl.col(pl.Float64)).columns}
        with np.errstate(all="ignore"):
            odds_ratio = values_by_field["odds_ratio"]
            reported_neg_log10_p = values_by_field["neg_log10_p"]
            beta = _coalesce_finite(values_by_field["beta"], np.log(odds_ratio))
            se = _coalesce_finite(
                values_by_field["se"] / (odds_ratio if self.is_se_of_odds_ratio else 1),
                compute_se_from_interval(values_by_field),
            )
            z = _coalesce_finite(
                beta / se, values_by_field["z"] * (np.sign(beta) if self.has_unsigned_z else 1)
            )
            # Derive the remaining z from P. A P of 0 is replaced by at most the underflow limit.
            missing_z_indices = np.flatnonzero(np.isnan(z) & ~(se <= 0))
            underflow_neg_log10_p = np.where(
                values_by_field["p"][missing_z_indices] == 0,
                max(_UNDERFLOW_NEG_LOG10_P, np.nanmax(reported_neg_log10_p, initial=0)),
                np.nan,
            )
            z[missing_z_indices] = np.sign(beta[missing_z_indices]) * neg_log10_p_to_z(
                _coalesce_finite(reported_neg_log10_p[missing_z_indices], underflow_neg_log10_p)
            )
            se, beta = _coalesce_finite(se, beta / z), _coalesce_finite(beta, z * se)
            lacks_effect_size = (
                self.has_sign_only_effects
                | np.isnan(se + beta)
                | ((se == 0) & np.isnan(values_by_field["se"]))
            )
            beta, se = (
                np.where(lacks_effect_size, np.nan, values * self.effect_factor) for values in (beta, se)
            )
            neg_log10_p = reported_neg_log10_p.copy()
            neg_log10_p[np.isnan(neg_log10_p)] = z_to_neg_log10_p(z[np.isnan(neg_log10_p)])

            case_counts, control_counts = self._compute_case_counts(values_by_field)
            # The sources of N, in order of precedence.
            n_candidates = [
                values_by_field["n_effective"] * self.effective_n_factor,
                2 * values_by_field["n_half"],
                4 / (1 / case_counts + 1 / control_counts),
                values_by_field["n"],
            ]
            if self.has_user_sample_size:
                # Use the user's N, or else the N from the user's case and control counts.
                n_candidates = [] if self.sample_size else n_candidates[2:3]
            n = _coalesce_finite(*n_candidates, np.full(len(z), self.sample_size or np.nan)) * self.n_factor
            case_fraction = np.nan_to_num(case_counts / (case_counts + control_counts), nan=0.5)
            pooled_frequency = (
                case_fraction * values_by_field["frequency_cases"]
                + (1 - case_fraction) * values_by_field["frequency_controls"]
            )
            frequency = _coalesce_finite(
                values_by_field["frequency"], pooled_frequency, values_by_field["frequency_controls"]
            )
        mask_by_reason = {
            "odds ratio not positive": (odds_ratio <= 0) & np.isnan(values_by_field["beta"]),
            "SE not positive": se <= 0,
            "P outside 0 to 1": (values_by_field["p"] < 0)
            | (values_by_field["p"] > 1)
            | (reported_neg_log10_p < -1e-9),
            "no SE or P": np.isnan(z),
            "no N": ~((n > 0) & (n < 1e10)),
            "frequency outside 0 to 1": (frequency < 0) | (frequency > 1),
        }
        if contradictions := self._find_contradictions(values_by_field):
            mask_by_reason["fields contradict each other"] = np.logical_or.reduce(
                list(contradictions.values())
            )
        derived_columns = {
            "beta": beta,
            "se": se,
            "z": z,
            "neg_log10_p": neg_log10_p,
            "n": n,
            "frequency": frequency,
        }
        return frame.with_columns(
            reason=pl.coalesce(
                "reason",
                *(pl.when(pl.Series(mask)).then(pl.lit(reason)) for reason, mask in mask_by_reason.items()),
            ),
            **{name: pl.Series(values, nan_to_null=True) for name, values in derived_columns.items()},
        )


def _coalesce_finite(*candidates: np.ndarray) -> np.ndarray:
    """Return, for each element, the first finite value among the arrays `candidates`, or NaN."""
    result = np.full(len(candidates[0]), np.nan)
    for candidate in reversed(candidates):
        np.copyto(result, candidate, where=np.isfinite(candidate))
    return result
