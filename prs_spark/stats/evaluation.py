"""Evaluation of every model in every group of samples: the table of metrics, and the data for figures."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from prs_spark.stats.accuracy import ScoreAssessment, ScoreEvaluator
from prs_spark.stats.hazards import HazardEvaluator

MIN_SAMPLES = 20
MIN_CASES = 5
HISTOGRAM_BIN_EDGES = np.linspace(-4, 4, 33)  # in SDs of the score
METRICS_SCHEMA = pl.Schema(
    dict.fromkeys(["model", "group", "metric"], pl.String)
    | dict.fromkeys(["value", "lower", "upper"], pl.Float64)
    | {"n": pl.Int64}
)


@dataclass
class EvaluationResults:
    metric_rows: list[tuple[object, ...]] = field(default_factory=list)
    assessments: dict[tuple[str, str], ScoreAssessment] = field(default_factory=dict)  # by model and group
    histograms: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # by model, then by group

    def add_metric(
        self, model: str, group: str, metric: str, estimate: np.ndarray, sample_count: int
    ) -> None:
        self.metric_rows.append((model, group, metric, *map(float, estimate), sample_count))

    def extend(self, other: "EvaluationResults") -> None:
        self.metric_rows += other.metric_rows
        self.assessments |= other.assessments
        self.histograms |= other.histograms

    def to_frame(self, model_names: list[str], group_names: list[str]) -> pl.DataFrame:
        """Return the metrics as a frame, sorted in the order of `model_names` and then of `group_names`."""
        frame = pl.DataFrame(self.metric_rows, METRICS_SCHEMA, orient="row").fill_nan(None)
        return frame.sort(
            pl.col("model").cast(pl.Enum(model_names)),
            pl.col("group").cast(pl.Enum(group_names)),
            maintain_order=True,
        )


@dataclass(frozen=True)
class EvaluationData:
    """The trait and covariates against which scores are evaluated, with one row per sample."""

    trait_values: np.ndarray
    covariates: np.ndarray
    is_binary: bool
    prevalence: float | None
    pcs: np.ndarray | None = None  # the ancestry PCs, which are also among the covariates
    times: np.ndarray | None = None  # (samples, 2): entry and exit times, if `trait_values` flags events
    competing_events: np.ndarray | None = None  # flags the samples whose follow-up ended in a competing event

    @property
    def primary_metric(self) -> str:
        if self.times is not None:
            return "c_index"
        return "auc" if self.is_binary else "incremental_r2"

    def has_enough_samples(self, sample_indices: np.ndarray) -> bool:
        """Return whether `sample_indices` has enough samples, and cases or trait variation, to evaluate."""
        trait_values = self.trait_values[sample_indices]
        if len(trait_values) < max(MIN_SAMPLES, self.covariates.shape[1] + 5):
            return False
        if self.times is not None:
            return bool(trait_values.sum() >= MIN_CASES)
        return bool(
            MIN_CASES <= trait_values.sum() <= len(trait_values) - MIN_CASES
            if self.is_binary
            else np.ptp(trait_values) > 0
        )

    def create_evaluator(self, sample_indices: np.ndarray) -> ScoreEvaluator:
        """Create an evaluator for `sample_indices`: a `HazardEvaluator` if the trait is a time to event."""
        # If all samples are selected, a slice avoids copying the arrays.
        selection = slice(None) if len(sample_indices) == len(self.trait_values) else sample_indices
        pcs = None if self.pcs is None else self.pcs[selection]
        if self.times is not None:
            competing_events = None if self.competing_events is None else self.competing_events[selection]
            return HazardEvaluator(
                self.trait_values[selection],
                self.times[selection],
                self.covariates[selection],
                pcs,
                competing_events,
            )
        return ScoreEvaluator(
            self.trait_values[selection], self.covariates[selection], self.is_binary, self.prevalence, pcs
        )

    def compute_partial_correlations(self, scores_by_model: dict[str, np.ndarray]) -> dict[str, float]:
        """Return each model's partial correlation with the trait, given the covariates.

        A model with too few scored samples gets -inf.
        """
        evaluator = replace(self, is_binary=False).create_evaluator(np.arange(len(self.trait_values)))
        null_model = evaluator.linear_null_model

        def compute_correlation(score: np.ndarray) -> float:
            has_score = np.isfinite(score)
            if not self.has_enough_samples(np.flatnonzero(has_score)):
                return -np.inf
            # Mean imputation shrinks a correlation by the square root of the non-missing fraction.
            imputed_score = np.where(has_score, score - score[has_score].mean(), 0)
            return float(null_model.compute_partial_r(imputed_score[None])[0] / np.sqrt(has_score.mean()))

        return {model: compute_correlation(score) for model, score in scores_by_model.items()}

    def assess_models(
        self,
        scores_by_model: dict[str, np.ndarray],
        baseline_scores: np.ndarray | None,
        group_name: str,
        sample_indices: np.ndarray,
        thread_count: int,
    ) -> EvaluationResults:
        """Compute each model's metrics in the samples `sample_indices`, which form the group `group_name`.

        A model with missing scores is evaluated on the samples that have one. It is compared with
        `baseline_scores` on the samples that have both.
        """
        group_evaluator = self.create_evaluator(sample_indices)
        group_baseline_scores = (
            np.full(len(sample_indices), np.nan)
            if baseline_scores is None
            else baseline_scores[sample_indices]
        )
        baseline_assessment = (
            group_evaluator(group_baseline_scores) if np.isfinite(group_baseline_scores).all() else None
        )

        def assess_model(model: str) -> tuple[ScoreAssessment, int]:
            """Return the assessment of `model`, and the number of samples that have its score."""
            score = scores_by_model[model][sample_indices]
            has_score = np.isfinite(score)
            has_both_scores = np.isfinite(score + group_baseline_scores)
            if not self.has_enough_samples(sample_indices[has_score]):
                return ScoreAssessment({group_evaluator.primary_metric: np.full(3, np.nan)}), int(
                    has_score.sum()
                )
            evaluator = (
                group_evaluator if has_score.all() else self.create_evaluator(sample_indices[has_score])
            )
            assessment = evaluator(score[has_score])
            difference_metric = f"{group_evaluator.primary_metric}_difference"
            if baseline_assessment and has_score.all():
                assessment.metrics[difference_metric] = group_evaluator.estimate_difference(
                    assessment, baseline_assessment
                )
            elif self.has_enough_samples(sample_indices[has_both_scores]):
                evaluator = self.create_evaluator(sample_indices[has_both_scores])
                assessment.sample_count_by_metric[difference_metric] = int(has_both_scores.sum())
                assessment.metrics[difference_metric] = evaluator.estimate_difference(
                    evaluator(score[has_both_scores]), evaluator(group_baseline_scores[has_both_scores])
                )
            assessment.mean_trait = float(self.trait_values[sample_indices[has_score]].mean())
            assessment.influence = None
            return assessment, int(has_score.sum())

        results = EvaluationResults()
        with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
            for model, (assessment, sample_count) in zip(
                scores_by_model, pool.map(assess_model, scores_by_model), strict=True
            ):
                assessment.sample_count = sample_count
                results.assessments[model, group_name] = assessment
                for metric, estimate in assessment.metrics.items():
                    results.add_metric(
                        model,
                        group_name,
                        metric,
                        estimate,
                        assessment.sample_count_by_metric.get(metric, sample_count),
                    )
        return results

    def compute_histograms(
        self, score: np.ndarray, samples_by_group: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the density of the standardised `score` over `HISTOGRAM_BIN_EDGES` in each group."""
        has_score = np.isfinite(score)
        if not has_score.any() or not score[has_score].std():
            return {}
        bin_indices = np.searchsorted(
            HISTOGRAM_BIN_EDGES[1:-1], (score - score[has_score].mean()) / score[has_score].std()
        )
        densities_by_group = {}
        for group_name, sample_indices in samples_by_group.items():
            counts = np.bincount(
                bin_indices[sample_indices][has_score[sample_indices]], minlength=len(HISTOGRAM_BIN_EDGES) - 1
            )
            if counts.sum() >= MIN_SAMPLES:
                densities_by_group[group_name] = counts / counts.sum() / np.diff(HISTOGRAM_BIN_EDGES)
        return densities_by_group


def bin_pcs_by_group(pcs: np.ndarray, samples_by_group: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Compute a two-dimensional histogram of the first two `pcs` for each group.

    Returns:
        Per group, an array (bins, 3) of each bin's centre on PC1 and PC2 and its sample count. Bins with
        fewer than five samples are omitted.
    """
    points = np.pad(pcs[:, :2], ((0, 0), (0, max(0, 2 - pcs.shape[1]))))
    bins_by_group = {}
    has_pcs = np.isfinite(points).all(axis=1)
    grid_origin = points[has_pcs].min(axis=0, initial=0)
    grid_extent = np.ptp(np.vstack([points[has_pcs], [0, 0]]), axis=0) + 1e-9
    bin_width = grid_extent / np.clip(np.sqrt(has_pcs.sum()) / 1.5, 10, 60)
    for group_name, sample_indices in samples_by_group.items():
        sample_bins = pl.DataFrame(
            ((points[sample_indices][has_pcs[sample_indices]] - grid_origin) // bin_width).astype(int),
            ["x", "y"],
            orient="row",
        )
        bin_counts = sample_bins.group_by("x", "y").len().filter(pl.col("len") >= 5).sort("x", "y").to_numpy()
        if len(bin_counts):
            bins_by_group[group_name] = np.column_stack(
                [grid_origin + (bin_counts[:, :2] + 0.5) * bin_width, bin_counts[:, 2]]
            )
    return bins_by_group
