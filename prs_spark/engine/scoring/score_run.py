"""One run of `score`: selecting the samples and models to compute, and writing their rows."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.scores import ScoresDataset, ScoreSettings, drop_scores
from prs_spark.datasets.summary_types import CoverageSummary, ScoreUpdateSummary
from prs_spark.datasets.weight_matrices import WeightMatrixInfo, list_weight_matrices, read_posterior_draws
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.scoring.ancestry_adjustment import AncestryAdjuster, ScoreStandardiser
from prs_spark.engine.scoring.match_log import (
    LoggedRows,
    MatchLogBuilder,
    drop_outdated_logs,
    write_task_logs,
)
from prs_spark.engine.scoring.matching_stage import MatchingStage
from prs_spark.engine.scoring.model_matcher import MatrixMatchResult, ModelMatcher, build_terms
from prs_spark.engine.scoring.model_registry import (
    ModelEntry,
    ModelRegistry,
    ScoringScope,
    disambiguate_model_names,
)
from prs_spark.engine.scoring.reference_frequencies import ScoringVariants, VariantMapping
from prs_spark.engine.scoring.score_rows import DRAWS_BATCH_SIZE, ScoreRowEncoder
from prs_spark.engine.scoring.summation import ImputationDesign, ScoreSummation
from prs_spark.engine.scoring.target import ScoringTarget
from prs_spark.errors import require
from prs_spark.methods.core.candidates import POSTERIOR_DRAW_COUNT
from prs_spark.scoring.terms import ScoreTerms, WeightMatrix
from prs_spark.spill import MemmapAllocator
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.matching import VariantIndex

_MAX_NAMED_MODELS = 5


class ScoreRun:
    """The state of one run. In an update, it distinguishes new samples from those with stored scores."""

    model_registry: ModelRegistry
    _inline_logs: dict[WeightsDataset, LoggedRows]
    ancestry_mapping: VariantMapping | None

    def __init__(
        self,
        transaction: DatasetTransaction[ScoresDataset],
        cohort: CohortDataset,
        samples: pl.DataFrame,
        adjuster: AncestryAdjuster | None,
        min_overlap: float,
        log_builder: MatchLogBuilder,
    ) -> None:
        self.log_builder = log_builder
        self.transaction = transaction
        self.cohort = cohort
        self.adjuster = adjuster
        self.min_overlap = min_overlap
        self.summations: list[ScoreSummation] = []  # of the cohort, and of the reference
        # By model index: the terms of the model's posterior draws, and then of the model itself.
        self.posterior_terms_by_model: dict[int, list[ScoreTerms]] = {}
        self.all_samples = self.new_samples = samples
        self.removed_sample_ids = np.empty(0, np.int32)  # stored samples that the cohort no longer has
        if existing_scores := transaction.base_dataset:
            scored_samples = existing_scores.read_samples()
            self.new_samples = samples.join(scored_samples, "sample", how="anti").sort("sample")
            existing_samples = cohort.read_samples().join(scored_samples, "sample", how="semi")
            self.removed_sample_ids = np.setdiff1d(scored_samples["sample"], existing_samples["sample"])
            self.all_samples = pl.concat([existing_samples, self.new_samples]).sort("sample")

    def match_models(
        self,
        weights_datasets: list[WeightsDataset],
        scoring_variants: ScoringVariants,
        settings: ScoreSettings,
        sync: bool,
        rescore_all: bool,
    ) -> None:
        """Match all models, add their terms to the summations, and fill `model_registry`.

        The memory that matching uses, a gigabyte for eleven million variants, is freed on return.
        """
        matrix_infos = list(map(list_weight_matrices, weights_datasets))
        model_names = disambiguate_model_names(weights_datasets, matrix_infos)
        self.model_registry = registry = ModelRegistry(
            self.transaction.base_dataset, model_names, rescore_all
        )
        drop_outdated_logs(self.transaction, model_names, sync)
        targets = self._create_targets(scoring_variants, settings)
        batches = sorted(self.all_samples["batch"].unique())
        scored_fingerprints = registry.stored_fingerprints if self.new_samples.is_empty() else {}
        matcher = ModelMatcher(registry.model_indices, scored_fingerprints, batches, self.min_overlap)
        matching_stage = MatchingStage(weights_datasets, matcher, targets, self.summations, self.log_builder)
        has_draws = [
            settings.uncertainty and dataset.meta.sources[0].draws > 0 for dataset in weights_datasets
        ]
        add_posterior_terms = partial(self._add_posterior_terms, targets[0].variant_index, MemmapAllocator())
        result = matching_stage.match_all_models(matrix_infos, has_draws, add_posterior_terms)
        write_task_logs(self.transaction, self.summations[0].exchange_store, result.task_log_row_counts)
        self._inline_logs = result.inline_logs
        entries = [
            ModelEntry(
                dataset,
                matrix_info,
                result.diagnostics_by_matrix[dataset_index, matrix_info.row_range.matrix_index],
                model_column,
            )
            for dataset_index, (dataset, dataset_infos) in enumerate(
                zip(weights_datasets, matrix_infos, strict=True)
            )
            for matrix_info in dataset_infos
            for model_column in range(len(matrix_info.model_names))
        ]
        reference_label = self.adjuster.reference.label if self.adjuster else None
        new_batches = set(self.new_samples["batch"].unique())
        scope = ScoringScope(self.cohort, batches, new_batches, reference_label, self.min_overlap)
        registry.resolve_models(entries, scope, sync)

    def _create_targets(self, variants: ScoringVariants, settings: ScoreSettings) -> list[ScoringTarget]:
        """Create `summations` for the cohort and any ancestry reference, and return their targets."""
        summation = ScoreSummation(self.cohort, variants.variants, settings.male_x)
        self.summations = [summation]
        self.ancestry_mapping = variants.ancestry_mapping
        if self.adjuster and variants.ancestry_variants:
            self.summations.append(
                ScoreSummation(
                    self.adjuster.reference,
                    variants.ancestry_variants,
                    settings.male_x,
                    share_store_with=summation,
                )
            )
        # Copies, so that the sorted keys which matching caches are freed with them.
        targets = [_copy_target(summation.target) for summation in self.summations]
        return [replace(targets[0], frequency_flags=variants.frequency_flags), *targets[1:]]

    def _add_posterior_terms(
        self,
        variant_index: VariantIndex,
        allocator: MemmapAllocator,
        dataset: WeightsDataset,
        matrix_info: WeightMatrixInfo,
        weight_matrix: WeightMatrix,
        matrix_match: MatrixMatchResult,
    ) -> None:
        """Retain the terms of the posterior draws of `weight_matrix`, for the uncertainty pass."""
        if matrix_match.terms_by_target[0]:
            draws = replace(
                weight_matrix,
                model_names=[""] * POSTERIOR_DRAW_COUNT,
                weights=read_posterior_draws(dataset, matrix_info.row_range.matrix_index, allocator),
            )
            model_index = self.model_registry.model_indices[matrix_info.model_names[0]]
            self.posterior_terms_by_model[model_index] = _build_posterior_terms(
                draws, matrix_match, variant_index, allocator
            )

    def summarise_update(self, computed_count: int) -> ScoreUpdateSummary:
        """Return the differences from the stored scores, or nothing without --update."""
        summary: ScoreUpdateSummary = (
            {"computed_scores": computed_count} if self.transaction.is_extension else {}
        )
        changes = self.model_registry.get_changes()
        if len(self.new_samples):
            changes = {"new_samples": len(self.new_samples), **changes}
        if self.transaction.base_dataset and changes:
            summary["changes"] = changes
        if len(self.removed_sample_ids):
            summary["withdrawn_samples"] = len(self.removed_sample_ids)
        return summary

    def write_match_log(self) -> None:
        """Write the log of the matrices that were matched inline.

        It may run concurrently with `write_scores`.
        """
        frames = (
            frame
            for dataset, logged_rows in self._inline_logs.items()
            for frame in self.log_builder.iter_log_frames(dataset.read_rows, logged_rows)
        )
        self.transaction.write("match_log", frames)

    def validate_new_samples(self) -> None:
        """Raise if there are new samples, and the run lacks the weights of a stored model."""
        registry = self.model_registry
        require(
            self.new_samples.is_empty() or not registry.carried_over_reports,
            "The new samples need every stored model, and --weights lacks "
            f"{', '.join(row['model'] for row in registry.carried_over_reports[:5])}. Add them, or drop them "
            "with --sync.",
        )

    def write_scores(self) -> int:
        """Write the tables `scores` and `uncertainty`, and return the number of computed scores."""
        registry = self.model_registry
        index_remapping = registry.get_index_remapping()
        if len(self.removed_sample_ids) or index_remapping is not None:
            self.transaction.purges_on_commit |= bool(len(self.removed_sample_ids))
            drop_scores(self.transaction, self.removed_sample_ids, index_remapping)
        pending_scores = self._list_pending_scores()
        stride = len(self.summations)  # sums per model, as `ModelMatcher` describes
        adjustment = None
        if self.adjuster and self.ancestry_mapping and pending_scores:
            self.adjuster.add_allele_regressions(
                self.summations[0], self.summations[1], self.ancestry_mapping
            )
            adjustment = self.adjuster.fit_adjustment(
                self.summations[1],
                len(registry.model_indices),
                np.sort(np.array(registry.adjusted_model_indices, int)),
            )
        for samples, model_indices in pending_scores:
            standardiser = design = None
            if self.adjuster and adjustment:
                standardiser = ScoreStandardiser(adjustment, self.adjuster.read_sample_pcs(samples))
                design = ImputationDesign(adjustment.scaling.build_design(standardiser.pcs), is_paired=True)
            encoder = ScoreRowEncoder(
                self.cohort.label, samples, registry.coverage_by_model, self.min_overlap
            )
            summation_indices = (stride * model_indices[:, None] + np.arange(stride)).ravel()
            task_graph = (
                self.summations[0]
                .build_task_graph(samples, summation_indices, design)
                .flat_map(partial(encoder.encode_scores, standardiser))
            )
            # Floating-point scores compress poorly.
            self.transaction.write_from_tasks("scores", task_graph, "none", len(samples) * len(model_indices))
            self._write_uncertainty(
                samples,
                encoder,
                [
                    model_index
                    for model_index in self.posterior_terms_by_model
                    if model_index in model_indices
                ],
            )
        return sum(len(samples) * len(model_indices) for samples, model_indices in pending_scores)

    def has_pending_scores(self) -> bool:
        return bool(self._list_pending_scores())

    def _list_pending_scores(self) -> list[tuple[pl.DataFrame, np.ndarray]]:
        """Return the (samples, sorted model indices) pairs that need scores.

        New samples need every model, and existing samples need only the new and the revised models.
        """
        existing_samples = self.all_samples.join(self.new_samples, "sample", how="anti").sort("sample")
        coverage_by_model = self.model_registry.coverage_by_model
        changed_model_indices = [
            model_index
            for model_index, model in coverage_by_model.items()
            if model.name not in self.model_registry.retained_names
        ]
        pending_scores = [
            (self.new_samples, list(coverage_by_model)),
            (existing_samples, changed_model_indices),
        ]
        return [
            (samples, np.sort(model_indices))
            for samples, model_indices in pending_scores
            if len(samples) and model_indices
        ]

    def _write_uncertainty(
        self, samples: pl.DataFrame, encoder: ScoreRowEncoder, model_indices: list[int]
    ) -> None:
        """Write the `uncertainty` table in a second pass, with each model's draws as one model batch."""
        if not model_indices:
            return
        target = self.summations[0].target
        summation = ScoreSummation(self.cohort, target.variants, target.male_x, DRAWS_BATCH_SIZE)
        for model_batch_index, model_index in enumerate(model_indices):
            for terms in self.posterior_terms_by_model[model_index]:
                summation.add_terms(
                    replace(terms, model_indices=model_batch_index * DRAWS_BATCH_SIZE + terms.model_indices)
                )
        task_graph = summation.build_task_graph(
            samples, np.arange(len(model_indices) * DRAWS_BATCH_SIZE)
        ).flat_map(partial(encoder.encode_uncertainty, model_indices))
        self.transaction.write_from_tasks(
            "uncertainty", task_graph, row_count=len(samples) * len(model_indices)
        )

    def summarise_coverage(self) -> tuple[CoverageSummary, list[str]]:
        """Return the coverage summary of this run's scores, and a problem if low coverage made any null."""
        model_statistics = (
            self.transaction.get_uncommitted_snapshot()
            .summarise_coverage(self.transaction.write_id)
            .drop_nulls("least")
        )
        summary: CoverageSummary = {
            "mean": round(
                model_statistics.select(pl.col("mean").dot("samples") / pl.sum("samples")).item(), 4
            ),
            "least": round(model_statistics.select(pl.min("least")).item(), 4),
            "empty_scores": model_statistics.select(pl.sum("empty")).item(),
        }
        low_coverage_models = model_statistics.filter(pl.col("empty") > 0, pl.col("least") < self.min_overlap)
        low_coverage_models = low_coverage_models.sort("empty", "model_index", descending=[True, False])
        if low_coverage_models.is_empty():
            return summary, []
        count_descriptions = [
            f"{null_count:,} for {self.model_registry.output_names[model_index]}"
            for model_index, null_count in low_coverage_models.select("model_index", "empty")
            .head(_MAX_NAMED_MODELS)
            .rows()
        ]
        unnamed_count = len(low_coverage_models) - len(count_descriptions)
        suffix = f", and some for {unnamed_count:,} more models" if unnamed_count else ""
        problem = (
            f"Samples with calls at under {self.min_overlap:.0%} of a model's variance have no score: "
            f"{', '.join(count_descriptions)}{suffix}. Their coverage is in the scores, and in a file with "
            "--coverage."
        )
        if self.all_samples["sex"].has_nulls() and any(
            model_index.y_variance_fraction for model_index in self.model_registry.coverage_by_model.values()
        ):
            problem += " Chromosome Y counts as missing in samples of unknown sex: import with --sex."
        return summary, [problem]


def _copy_target(target: ScoringTarget) -> ScoringTarget:
    """Return a shallow copy of `target` whose variant index has no cached sort orders."""
    return replace(target, variants=replace(target.variants, index=replace(target.variant_index)))


def _build_posterior_terms(
    draws: WeightMatrix,
    matrix_match: MatrixMatchResult,
    variant_index: VariantIndex,
    allocator: MemmapAllocator,
) -> list[ScoreTerms]:
    """Return the centred terms of the posterior `draws`, followed by the terms of the model itself."""
    draw_terms = build_terms(
        draws,
        matrix_match.matches[0],
        variant_index,
        matrix_match.frequency,
        np.arange(POSTERIOR_DRAW_COUNT),
        allocator,
    )
    # Centre the coding, so that uncertainty in the population mean does not add to a sample's SD.
    draw_terms = replace(draw_terms, coding=draw_terms.coding - draw_terms.coding[:, 3:])
    return [
        draw_terms,
        replace(matrix_match.terms_by_target[0][0], model_indices=np.array([POSTERIOR_DRAW_COUNT])),
    ]
