"""The registry of a run's input and stored models: which are scored or retained, and their problems."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import MIN_FREQUENCY_SAMPLES
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.summary_types import ScoreChanges
from prs_spark.datasets.weight_matrices import WeightMatrixInfo, get_variant_labels
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.scoring.match_diagnostics import MatchDiagnostics
from prs_spark.engine.scoring.score_rows import ModelCoverage
from prs_spark.errors import require
from prs_spark.formats.weights.reader import get_file_stem, sanitise_model_name
from prs_spark.variants.matching import ExclusionReason

_MAX_FITS_WITH_FIGURES = 4  # fits whose figures are copied into the scores dataset, for the report
_MAX_UNIMPUTED_ERROR = 0.05  # in SDs of the score
_OUTDATED_FINGERPRINT = "outdated"  # a fingerprint that no weights have


def disambiguate_model_names(
    weights_datasets: Sequence[WeightsDataset], matrix_infos: Sequence[Sequence[WeightMatrixInfo]]
) -> list[str]:
    """Make the model names in `matrix_infos` unique in place, and return all of them.

    If two datasets use the same name, the later model is prefixed with its dataset's name.
    """
    unique_names = dict[str, None]()
    for dataset, dataset_infos in zip(weights_datasets, matrix_infos, strict=True):
        for names in (matrix_info.model_names for matrix_info in dataset_infos):
            for column, name in enumerate(names):
                if name in unique_names:
                    names[column] = sanitise_model_name(
                        f"{get_file_stem(dataset.label.split(' (and')[0])}_{name}"
                    )
                require(
                    names[column] not in unique_names,
                    f"The model {name} of {dataset.label} is given twice. Remove one of them.",
                )
                unique_names[names[column]] = None
    return list(unique_names)


@dataclass(frozen=True)
class ModelEntry:
    """One model of the run's input weights."""

    dataset: WeightsDataset
    matrix_info: WeightMatrixInfo
    diagnostics: MatchDiagnostics
    model_column: int  # in its weight matrix

    @property
    def name(self) -> str:
        return self.matrix_info.model_names[self.model_column]

    @property
    def fingerprint(self) -> str:
        return self.diagnostics.fingerprints[self.model_column]


@dataclass(frozen=True)
class ScoringScope:
    """The cohort and sample batches that a run scores, and the overlap that it requires."""

    cohort: CohortDataset
    batches: list[int]
    new_batches: set[int]  # with samples that have no scores yet
    reference_label: str | None  # of the reference of --ancestry
    min_overlap: float


class ModelRegistry:
    """Assigns an index to each stored and input model, and decides which of them the result contains.

    A stored model keeps its stored `model_index` in `model_indices`. Output indices are contiguous, since
    `output_names` omits the models that cannot be scored.
    """

    def __init__(
        self, existing_scores: ScoresDataset | None, input_model_names: list[str], rescore_all: bool = False
    ) -> None:
        """Index the stored models and then the new ones. With `rescore_all`, all stored ones are revised."""
        self._stored_names = existing_scores.meta.models if existing_scores else []
        self._stored_reports = (
            {row["model"]: row for row in existing_scores.read("matches").to_dicts()}
            if existing_scores
            else {}
        )
        self.model_indices = {
            name: model_index
            for model_index, name in enumerate(dict.fromkeys([*self._stored_names, *input_model_names]))
        }
        self.stored_fingerprints = {
            name: _OUTDATED_FINGERPRINT if rescore_all else self._stored_reports[name]["fingerprint"]
            for name in self._stored_names
        }
        self.output_names: list[str] = []  # of the result's models
        self.retained_names: set[str] = set()  # of the models whose stored scores are retained
        self.coverage_by_model: dict[int, ModelCoverage] = {}  # by index, of the scored input models
        self.adjusted_model_indices: list[int] = []  # of the models that get z scores
        self.match_reports: list[dict[str, Any]] = []  # rows of `matches` for the input models
        self.carried_over_reports: list[dict[str, Any]] = []  # and for the other stored models
        self.problems: list[str] = []
        self.known_problems: list[str] = []  # which an earlier run reported
        self.weights_by_origin: dict[int, WeightsDataset] = {}  # newly scored fitted weights, by write ID
        self._recorded_fit_keys: set[tuple[int, int]] = set()  # (write ID, weight matrix index)

    def resolve_models(self, entries: Sequence[ModelEntry], scope: ScoringScope, sync: bool) -> None:
        """Decide which models are scored, retained or rejected, and record their reports and problems.

        With `sync`, the result contains only the models of `entries`.
        """
        low_overlap_batches_by_name = {
            entry.name: _find_low_overlap_batches(entry, scope) for entry in entries
        }
        stored_only_names = (
            set() if sync else self.stored_fingerprints.keys() - low_overlap_batches_by_name.keys()
        )
        self.retained_names = stored_only_names | {
            entry.name for entry in entries if self._has_current_scores(entry, sync)
        }
        scored_names = self.retained_names | {
            name for name, batches in low_overlap_batches_by_name.items() if len(batches) < len(scope.batches)
        }
        self.output_names = [name for name in self.model_indices if name in scored_names]
        output_index_by_name = {name: index for index, name in enumerate(self.output_names)}
        labels_by_dataset = _read_missing_term_labels(entries)
        for entry in entries:
            report: dict[str, Any] = {"model": entry.name, "problem": None, "fingerprint": entry.fingerprint}
            report |= {"origin": None, "fit": None}
            report |= entry.diagnostics.match_counts.build_match_report(entry.model_column) | {
                "model_index": output_index_by_name.get(entry.name)
            }
            if low_overlap_batches := low_overlap_batches_by_name[entry.name]:
                report["problem"] = _format_low_overlap_problem(
                    entry, scope, low_overlap_batches[0], labels_by_dataset[entry.dataset]
                )
                affects_new_samples = entry.name in scored_names and not scope.new_batches.isdisjoint(
                    low_overlap_batches
                )
                self._record_problem(
                    report["problem"], self._has_known_problem(entry) and not affects_new_samples
                )
            if entry.name in scored_names:
                self._register_model(entry, report, scope, low_overlap_batches)
            self.match_reports.append(report)
        self.carried_over_reports = [
            self._stored_reports[name] for name in self._stored_names if name in stored_only_names
        ]

    def _has_current_scores(self, entry: ModelEntry, sync: bool) -> bool:
        """Return whether the stored scores came from `entry`'s weights. Raise on a change, unless `sync`."""
        if entry.name not in self.stored_fingerprints:
            return False
        has_same_weights = entry.fingerprint.startswith(self.stored_fingerprints[entry.name])
        require(
            has_same_weights or sync,
            f"The stored scores of {entry.name} came from other weights than those in {entry.dataset.label}. "
            "Rename the new model, or add --sync to replace them.",
        )
        return has_same_weights

    def _has_known_problem(self, entry: ModelEntry) -> bool:
        """Return whether an earlier run reported a problem with the same weights."""
        stored_report = self._stored_reports.get(entry.name)
        return bool(
            stored_report
            and stored_report["problem"]
            and entry.fingerprint.startswith(stored_report["fingerprint"])
        )

    def _record_problem(self, problem: str, is_known: bool) -> None:
        (self.known_problems if is_known else self.problems).append(problem)

    def _register_model(
        self, entry: ModelEntry, report: dict[str, Any], scope: ScoringScope, low_overlap_batches: list[int]
    ) -> None:
        """Record a scored model's coverage, problems and z score eligibility, and add its fit to `report`."""
        match_counts = entry.diagnostics.match_counts
        model_index = self.model_indices[entry.name]
        variance = float(match_counts.total_variance[entry.model_column])
        self.coverage_by_model[model_index] = ModelCoverage(
            entry.name,
            report["model_index"],
            variance,
            report["variance_share"],
            low_overlap_batches,
            match_counts.get_y_variance_fraction(entry.model_column),
        )
        for problem in _check_frequencies(entry, scope.cohort):
            self._record_problem(problem, entry.name in self.retained_names and not scope.new_batches)
        if entry.name in self.retained_names:
            report |= {name: self._stored_reports[entry.name][name] for name in ("origin", "fit")}
        else:
            report |= self._register_fit_origin(entry.dataset, entry.matrix_info.row_range.matrix_index)
        if not scope.reference_label:
            return
        if not match_counts.flag_low_reference_overlap(scope.min_overlap, entry.model_column):
            self.adjusted_model_indices.append(model_index)
            return
        problem = (
            f"{entry.name} has no z score: {scope.cohort.label} and the reference "
            f"{scope.reference_label} share only "
            f"{match_counts.get_reference_overlap(entry.model_column):.1%} of it. Use a denser reference, or "
            "lower --min-overlap."
        )
        self._record_problem(problem, entry.name in self.retained_names)

    def _register_fit_origin(self, weights: WeightsDataset, matrix_index: int) -> dict[str, Any]:
        """Return the `origin` and `fit` columns of a model's report, or nothing if it was not fitted.

        The first model of each fit stores the fit's summary, so that the report needs only the scores.
        """
        if (record := weights.get_fit_record(matrix_index)) is None:
            return {}
        origin = weights.manifest.token
        self.weights_by_origin[origin] = weights
        if (origin, matrix_index) in self._recorded_fit_keys:
            return {"origin": origin, "fit": None}
        fit_details = {"facts": asdict(record.fit), "summary": record.summary}
        if len(self._recorded_fit_keys) < _MAX_FITS_WITH_FIGURES:
            fit_details["figures"] = record.figures
        self._recorded_fit_keys.add((origin, matrix_index))
        return {"origin": origin, "fit": json.dumps(fit_details)}

    def get_index_remapping(self) -> np.ndarray | None:
        """Return each stored model's new index, or -1 if its scores are dropped. Return None if none is."""
        if len(self.retained_names) == len(self._stored_names):
            return None
        output_index_by_name = {
            name: index for index, name in enumerate(self.output_names) if name in self.retained_names
        }
        return np.array([output_index_by_name.get(name, -1) for name in self._stored_names])

    def get_changes(self) -> ScoreChanges:
        """Return the names of the new, revised and removed models."""
        scored_names = set(self.output_names)
        changes = ScoreChanges()
        new_models = [name for name in self.output_names if name not in self.stored_fingerprints]
        revised_models = [
            name for name in self._stored_names if name in scored_names and name not in self.retained_names
        ]
        removed_models = [name for name in self._stored_names if name not in scored_names]
        if new_models:
            changes["new_models"] = new_models
        if revised_models:
            changes["revised_models"] = revised_models
        if removed_models:
            changes["removed_models"] = removed_models
        return changes


def _find_low_overlap_batches(entry: ModelEntry, scope: ScoringScope) -> list[int]:
    """Return the sample batches that list under `scope.min_overlap` of the model's variants or variance."""
    low_overlap_mask = entry.diagnostics.match_counts.flag_low_overlap_batches(
        scope.min_overlap, entry.model_column
    )
    return [batch for batch, is_low in zip(scope.batches, low_overlap_mask, strict=True) if is_low]


def _check_frequencies(entry: ModelEntry, cohort: CohortDataset) -> Iterator[str]:
    """Yield the problems of a scored model that come from absent or contradictory allele frequencies."""
    match_counts = entry.diagnostics.match_counts
    error_in_sds = match_counts.estimate_unimputed_error(entry.model_column)
    # In a larger cohort, a variant without any call failed for all samples, and shifts all scores alike.
    if cohort.meta.batches[0] < MIN_FREQUENCY_SAMPLES and error_in_sds > _MAX_UNIMPUTED_ERROR:
        yield (
            f"{entry.name} omits "
            f"{match_counts.dropped_counts[ExclusionReason.NO_CALLS, entry.model_column]:,.0f} variants at "
            f"which {cohort.label} has no call, because no allele frequency is known to impute them with. "
            f"That shifts its raw score by about {error_in_sds:.2f} SD. Supply frequencies with "
            "--frequencies."
        )
    if conflict_count := match_counts.count_strand_conflicts(entry.model_column):
        yield (
            f"{entry.name} has {conflict_count:,} A/T and C/G variants whose minor allele in {cohort.label} "
            "is the reference's major allele, so the genotypes may be on the other strand there. Align the "
            "cohort to the forward strand, or give --frequencies on the cohort's strand."
        )


def _read_missing_term_labels(entries: Sequence[ModelEntry]) -> dict[WeightsDataset, dict[int, str]]:
    """Return the variant labels of the largest missing terms, by dataset and row. Read each dataset once."""
    rows_by_dataset = defaultdict[WeightsDataset, list[int]](list)
    for entry in entries:
        rows_by_dataset[entry.dataset] += entry.diagnostics.get_largest_missing_rows(entry.model_column)
    return {
        dataset: get_variant_labels(dataset, row_numbers) if row_numbers else {}
        for dataset, row_numbers in rows_by_dataset.items()
    }


def _format_low_overlap_problem(
    entry: ModelEntry, scope: ScoringScope, batch: int, labels_by_row: dict[int, str]
) -> str:
    """Return the message that a model is not scored because its overlap with `batch` is too low."""
    diagnostics = entry.diagnostics
    cohort = scope.cohort
    batch_label = f"batch {batch} of {cohort.label}" if len(cohort.meta.batches) > 1 else cohort.label
    variant_fraction, variance_fraction = diagnostics.match_counts.get_batch_fractions(
        scope.batches.index(batch), entry.model_column
    )
    dropped_text = ", ".join(
        f"{reason}: {dropped_count:,}"
        for reason, dropped_count in diagnostics.match_counts.count_dropped_by_reason(
            entry.model_column
        ).items()
    )
    missing_labels = ", ".join(
        labels_by_row[row] for row in diagnostics.get_largest_missing_rows(entry.model_column)
    )
    return (
        f"{entry.name} is not scored: {batch_label} has {variant_fraction:.1%} of its variants and "
        f"{variance_fraction:.1%} of its expected variance{f' ({dropped_text})' if dropped_text else ''}. "
        f"Largest missing terms: {missing_labels or 'none, all weights are 0'}. "
        + diagnostics.suggest_overlap_fix(entry.matrix_info.build, cohort.build, scope.min_overlap)
    )
