"""The options of an evaluation, and their validation."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.errors import format_option, require
from prs_spark.formats.phenotypes.reader import PhenotypeFiles, list_data_columns
from prs_spark.formats.text.table_source import normalise_column_name
from prs_spark.stats.expected_accuracy import UserArchitecture

_SINGLE_TRAIT_OPTIONS = ("by", "training_group", "prevalence", "baseline", "h2", "n", "causal", "competing")


@dataclass(frozen=True)
class EvaluationOptions:
    phenotypes: PhenotypeFiles
    trait: list[str]
    all_traits: bool
    time: list[str]
    entry: str | None
    competing: str | None
    keep: str | None
    by: list[str]
    ancestry: str | None
    training_group: str | None
    prevalence: float | None
    model: list[str]
    baseline: str | None
    user_architecture: UserArchitecture
    allow_overlap: bool
    drop_overlap: bool
    qc: str | None

    def __post_init__(self) -> None:
        require(
            not (self.allow_overlap and self.drop_overlap),
            "--allow-overlap keeps the samples that --drop-overlap excludes. Choose one.",
        )
        require(
            self.prevalence is None or 0 < self.prevalence < 1,
            "--prevalence is a proportion. Give a number between 0 and 1.",
        )
        require(
            self.ancestry or not self.training_group,
            "--training-group names a group of --ancestry. Add --ancestry.",
        )
        require(bool(self.trait) != self.all_traits, "Give either --trait or --all-traits.")
        require(self.time or not self.entry, "--entry says when follow-up began. Add --time, for its end.")
        require(self.time or not self.competing, "--competing needs the time of each event. Add --time.")
        require(len(self.time) in (0, 1, len(self.trait)), "Give --time one column, or one for each --trait.")
        require(len(set(self.trait)) == len(self.trait), "--trait names a column twice. Name each once.")
        require(not (self.time and self.prevalence), "--prevalence is for a trait without --time. Omit it.")
        for name in _SINGLE_TRAIT_OPTIONS if self.has_many_traits else ():
            require(
                name not in self.specified_options,
                f"{format_option(name)} is for one trait. Omit it, or give one --trait.",
            )

    @property
    def has_many_traits(self) -> bool:
        return len(self.trait) != 1

    @property
    def time_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.time, *filter(None, [self.entry])]))

    def resolve_trait_names(self) -> list[str]:
        """Return `trait` or, with `all_traits`, the columns that are neither covariates nor times."""
        if self.trait:
            return self.trait
        phenotypes = self.phenotypes
        covariate_names = phenotypes.covar_name or (
            list_data_columns(phenotypes.covar) if phenotypes.covar else []
        )
        reserved_names = set(map(normalise_column_name, [*covariate_names, *self.time_columns]))
        trait_names = [
            name
            for name in list_data_columns(phenotypes.pheno)
            if normalise_column_name(name) not in reserved_names
        ]
        require(
            trait_names,
            f"Every column of {phenotypes.pheno} is a covariate. Name the covariates with --covar-name.",
        )
        return trait_names

    def build_provenance(self, score_source: ScoreSource, output_directory: str) -> dict[str, Any]:
        return {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "prs_spark": version("prs-spark"),
            "options": {"scores": score_source.path, **self.specified_options, "out": output_directory},
            "scores": score_source.dataset and score_source.dataset.manifest.provenance,
        }

    @property
    def specified_options(self) -> dict[str, Any]:
        """The options that the user set, flattened and keyed by name."""
        options = asdict(self)
        options = options.pop("phenotypes") | options.pop("user_architecture") | options
        options["trait"] = self.trait[0] if len(self.trait) == 1 else self.trait
        return {name: value for name, value in options.items() if value not in (None, [], False)}
