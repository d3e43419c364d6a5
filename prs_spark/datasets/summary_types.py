"""The keys and value types of each command's `summary`. Datasets store them, so no key may be renamed.

A summary is printed in the order in which its command inserts the keys, and a None or empty value is omitted.
`summary.py` has the printed labels of the keys that are not standard terms.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

type CountsByName = dict[str, int]  # by reason, group or table
type CovariateUses = dict[str, str]  # by column: how it was used


class QcFilterSummary(TypedDict):
    """Added by the commands that take `--qc`."""

    qc: NotRequired[dict[str, str | int]]


class BatchSummary(TypedDict):
    samples: int
    new_variants: int
    lacking_variants: int  # cohort variants that are missing from the batch


class CohortSummary(TypedDict):
    """The summary of `import-genotypes` and `simulate`."""

    samples: int
    withdrawn_samples: int | None
    variants: int
    batches: int
    calls: str
    read: dict[str, str]
    removed_calls: CountsByName
    excluded: CountsByName
    last_batch: NotRequired[BatchSummary]


class WeightsSummary(TypedDict):
    """The summary of the true effects that `simulate` stores."""

    models: int
    variants: int


class ImportWeightsSummary(WeightsSummary):
    files: int
    refused_files: int
    read: list[str]
    notes: list[str]
    problems: list[str]


class PanelCheckSummary(TypedDict, total=False):
    """Added when summary statistics are checked against an LD panel."""

    trait_sd: float
    ldsc: dict[str, float]
    against_panel: dict[str, float]


class SumstatsSummary(TypedDict):
    dialect: str
    effect_allele: str
    effects: str
    n: int
    rows: int
    kept: int
    rejected: CountsByName
    notes: list[str]
    problems: list[str]


class ImportSumstatsSummary(SumstatsSummary, PanelCheckSummary):
    read: str


class GwasSummary(SumstatsSummary, QcFilterSummary):
    """The summary of `gwas` with one trait."""

    trait: str | None
    trait_used_as: str
    covariates: CovariateUses
    samples: int | None
    cases: int | None
    significant: int
    lambda_gc: float
    confounding: float | None


class MultiTraitGwasSummary(QcFilterSummary):
    variants: int
    traits: dict[str, str]
    covariates: CovariateUses
    problems: list[str]


class LdBlocksSummary(TypedDict):
    samples: int
    variants: int
    blocks: int
    largest_block: int


class LdSummary(LdBlocksSummary, QcFilterSummary):
    left_out: CountsByName


class ImportLdSummary(LdBlocksSummary):
    layout: str
    published_blocks: int
    left_out: CountsByName


class QcSamplesSummary(TypedDict):
    """The keys of `QcSummary` that a withdrawal changes."""

    samples: int
    groups: CountsByName
    failed_samples: CountsByName
    sex_checked: int
    related_pairs: CountsByName | None
    passed_and_unrelated: int


class QcSummary(QcSamplesSummary):
    variants: int
    failed_variants: CountsByName
    passed_variants: int
    warnings: list[str]
    report: NotRequired[str]


class AncestrySummary(TypedDict):
    samples: int
    groups: CountsByName
    reference: CountsByName
    pcs: int
    pruned_variants: int
    in_the_cohort: int  # the pruned variants that were matched in the cohort
    least_shrinkage_factor: float  # the minimum over the PCs


class PhenotypeSummary(QcFilterSummary):
    trait_used_as: str
    covariates: CovariateUses


class TrainingSummary(PhenotypeSummary):
    samples: int
    cases: int | None


class TuningSummary(PhenotypeSummary):
    samples: int
    partial_r: NotRequired[float]
    calibration_slope: NotRequired[float]
    weights_multiplied_by: NotRequired[float]


class InputGwasSummary(TypedDict):
    dialect: str
    effect_allele: str
    n: int
    rows: int


class AnnotationSummary(TypedDict):
    used: int
    constant: list[str]
    notes: list[str]


class FitInputSummary(PanelCheckSummary):
    """The summary of the input of `fit`: one GWAS, several (`ancestries`), or a `training` cohort."""

    variants: int
    rejected: NotRequired[CountsByName]
    gwas: NotRequired[InputGwasSummary]
    annotations: NotRequired[AnnotationSummary]
    notes: NotRequired[list[str]]
    ancestries: NotRequired[dict[str, "FitInputSummary"]]
    shared_variants: NotRequired[int]
    common_blocks: NotRequired[int]
    effect_correlation: NotRequired[dict[str, float]]
    training: NotRequired[TrainingSummary]


class FitResultSummary(TypedDict, total=False):
    """The keys of `FitSummary` that depend on the method. All but two come from `CandidateSet.summary`."""

    chosen: dict[str, Any]
    enrichment: dict[str, str]
    expected_r2: float | None
    intervals_95: dict[str, str]
    chains_kept: int
    chain_agreement: float
    rounds: int
    cross_validated_r: float
    sbayesrc: dict[str, Any]


class FitSummary(FitInputSummary, FitResultSummary):
    """The summary of `fit` with one trait."""

    method: str
    models: int
    candidates: int
    retried_blocks: int
    tuning: TuningSummary | None
    converged: bool
    problems: Sequence[str]


class TraitFitSummary(TypedDict):
    variants: int
    h2: float | None
    expected_r2: float | None
    enrichment: dict[str, str] | None
    converged: bool
    tuning_partial_r: float | None


class MultiTraitFitSummary(TypedDict):
    method: str
    models: int
    candidates: int
    annotations: AnnotationSummary | None
    traits: dict[str, TraitFitSummary]
    converged: bool
    problems: list[str]


class CombineGainSummary(TypedDict):
    best_single_model: str
    cross_validated_r2: dict[str, str]
    gain_ratio: float | None
    chosen: dict[str, float]


class CombineSummary(WeightsSummary, CombineGainSummary):
    method: str
    tuning: TuningSummary
    candidates: int
    contributing: int
    shares: dict[str, float]  # by model: its fraction of the combined score's variance
    left_out: list[str]
    warnings: list[str]
    converged: bool
    problems: list[str]


class FollowUpSummary(TypedDict, total=False):
    """Added by `evaluate --time`."""

    time: str
    entry: str | None
    competing: str | None
    competing_events: int


class EvaluatedSamplesSummary(FollowUpSummary):
    trait: str
    trait_used_as: str
    covariates: CovariateUses
    samples: int
    cases: int | None
    left_out: CountsByName


class MetricsSummary(TypedDict, total=False):
    """By model: the estimate of the trait's primary metric, with its confidence interval."""

    incremental_r2: dict[str, str]
    auc: dict[str, str]
    c_index: dict[str, str]
    hazard_ratio_per_sd: dict[str, str]


class EvaluationSummary(EvaluatedSamplesSummary, MetricsSummary):
    """The summary of `evaluate` with one trait."""

    models: int
    samples_without_score: CountsByName
    score_adjusted_for: str | None
    baseline: str | None
    training_group: str | None
    groups_too_small: int | None
    overlap_check: dict[str, list[str]]
    warnings: list[str]
    problems: list[str]
    report: NotRequired[str]


class MultiTraitEvaluationSummary(TypedDict):
    traits: int
    covariates: CovariateUses
    samples: int
    left_out: CountsByName
    models: int
    discoveries: int
    strongest: list[str]
    traits_too_small: list[str]
    overlap_check: dict[str, list[str]]
    warnings: list[str]
    problems: list[str]
    report: NotRequired[str]


class ExplainSummary(TypedDict):
    models: int
    scored: int
    report: str
    problems: list[str]


class RiskSummary(TypedDict):
    model: str
    samples: int
    mean_risk: float | None
    assumptions: list[str]
    problems: list[str]


class GenotypeExportSummary(TypedDict):
    samples: int
    variants: int
    calls: str


class TableExportSummary(TypedDict):
    table: str
    rows: int


class CheckSummary(TypedDict):
    verified: str
    rows: CountsByName


class UpgradeSummary(TypedDict):
    """The keys that `upgrade` adds to the cohort's summary."""

    shards: CountsByName
    notes: list[str]


class RemovalSummary(TypedDict, total=False):
    """The keys that `remove-samples` adds to the dataset's summary."""

    last_removal: CountsByName
    not_found: list[str]
    warnings: list[str]
    problems: list[str]


class DemoSummary(TypedDict):
    samples: CountsByName
    true_h2: float
    estimated_h2: float | None
    held_out_r2: dict[str, float]
    problems: list[str]
    report: str


class CoverageSummary(TypedDict, total=False):
    """The coverage of the scores that one run computed. It is empty if the run computed none."""

    mean: float
    least: float  # the minimum
    empty_scores: int


class ScoreChanges(TypedDict, total=False):
    """The differences from the scores that an update extended. Only nonempty ones are present."""

    new_samples: int
    new_models: list[str]
    revised_models: list[str]
    removed_models: list[str]


class ScoringFileSummary(TypedDict, total=False):
    """The keys that are copied from the import of scoring files, if --weights named any."""

    read: list[str]
    notes: list[str]


class ScoreUpdateSummary(TypedDict, total=False):
    """Added by `score --update`."""

    computed_scores: int
    changes: ScoreChanges
    withdrawn_samples: int


class KnownProblemsSummary(TypedDict, total=False):
    warnings: list[str]  # the problems that an earlier run reported


class ScoresSummary(ScoreUpdateSummary, ScoringFileSummary, KnownProblemsSummary):
    samples: int
    models: int
    matches: dict[str, str]  # by name, for the first models
    least_variance_share: float  # the minimum over models of the matched fraction of variance
    coverage: CoverageSummary
    problems: list[str]
