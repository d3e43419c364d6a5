"""The scores to evaluate, read a bounded number of models at a time, and their provenance."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes, withdrawals
from prs_spark.datasets.format1 import convert_fit_summary
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.scores import ScoresDataset, pivot_to_matrices
from prs_spark.errors import require
from prs_spark.formats.scores import read_scores
from prs_spark.planning import rates
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.runtime.record_batches import RecordBatches
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.store.layout import RowSelection
from prs_spark.store.snapshot import create_count_mismatch_error

logger = logging.getLogger(__name__)

_VALUES_PER_READ = 1 << 22
_MAX_CACHED_VALUES = 1 << 26  # above this, tasks read the scores again in each pass
_MAX_NAMED_MODELS = 5
NO_OVERLAP_STATUS = "found none"

ScoresByModel = dict[str, np.ndarray]  # each model's scores, up to an additive constant; NaN where missing


@dataclass(frozen=True)
class ModelIssue:
    """An entry of a summary's `problems`, and the evaluated models that it concerns."""

    message: str
    model_names: Sequence[str]


def format_model_names(names: Sequence[str]) -> str:
    """Join the first few `names`, and count the remaining ones."""
    remaining_count = len(names) - _MAX_NAMED_MODELS
    return ", ".join(names[:_MAX_NAMED_MODELS]) + (
        f" and {remaining_count:,} more" if remaining_count > 0 else ""
    )


def _decode_fits(reports: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the rows of a `matches` table in model order, each with its decoded `fit`.

    Only the first model of a fit stores it. The fits of several traits share one `origin`, so any other
    model takes the nearest fit before it.
    """
    reports = sorted(reports, key=lambda row: row["model_index"])
    fit_by_origin = {row["origin"]: json.loads(row["fit"]) for row in reversed(reports) if row["fit"]}
    for row in reports:
        if row["fit"]:
            fit_by_origin[row["origin"]] = json.loads(row["fit"])
        yield row | {"fit": fit_by_origin.get(row["origin"])}


def _centre_scores(values: np.ndarray) -> np.ndarray:
    """Subtract the mean along the last axis, so that float32 preserves the differences between samples."""
    finite_counts = np.isfinite(values).sum(axis=-1, keepdims=True)
    return values - np.nansum(values, axis=-1, keepdims=True) / np.maximum(finite_counts, 1)


@dataclass(frozen=True)
class _ScoreColumnReader:
    """Pivots rows of the scores table into one array per model."""

    label: str
    model_names: list[str]
    suffix_by_column: dict[str, str]  # maps a column of the table to its model name suffix
    sample_ids: np.ndarray  # of all stored samples
    retained_mask: np.ndarray

    def __call__[T](
        self,
        function: Callable[[ScoresByModel], T],
        requested_names: set[str],
        selection: RowSelection,
        batches: RecordBatches,
    ) -> T:
        """Apply `function` to the centred scores of those `requested_names` that are in `batches`."""
        model_indices = np.asarray(selection["model_index"])
        matrices, row_counts = pivot_to_matrices(
            batches, list(self.suffix_by_column), self.sample_ids, model_indices
        )
        if row_counts.sum() != matrices[0].size:
            raise create_count_mismatch_error(self.label, "scores", int(row_counts.sum()), matrices[0].size)
        scores_by_model = {
            name: _centre_scores(row[self.retained_mask]).astype(np.float32)
            for matrix, suffix in zip(matrices, self.suffix_by_column.values(), strict=True)
            for model_index, row in zip(model_indices, matrix, strict=True)
            if (name := self.model_names[model_index] + suffix) in requested_names
        }
        del matrices
        return function(scores_by_model)


@dataclass(frozen=True)
class ScoreSource:
    """The scores of a dataset or a file, with what is known of the fits that produced their models."""

    path: str
    samples: pl.DataFrame
    model_names: list[str]
    # Scores in the driver's memory. If there are any, `map_model_batches` starts no tasks.
    cached_scores: ScoresByModel = field(default_factory=dict)
    dataset: ScoresDataset | None = None
    reader: _ScoreColumnReader | None = None
    match_reports: dict[str, dict[str, Any]] = field(default_factory=dict)  # by model, with its `fit` decoded

    @staticmethod
    def read(path: str, dataset: ScoresDataset | None) -> "ScoreSource":
        """Open the scores of `dataset` or, if that is None, read the table at `path`."""
        if dataset is None:
            samples, model_names, values = read_scores(path)
            return ScoreSource(path, samples, model_names, dict(zip(model_names, values, strict=True)))
        stored_names = dataset.meta.models
        samples = dataset.read_samples()
        retained_mask = ~sample_hashes.get_membership_mask(
            withdrawals.find_unapplied_withdrawals(dataset), samples
        )
        suffix_by_column = {"score": "", "z": "_z"} if dataset.meta.settings.ancestry else {"score": ""}
        reader = _ScoreColumnReader(
            dataset.path, stored_names, suffix_by_column, samples["sample"].to_numpy(), retained_mask
        )
        match_reports = {
            row["model"] + suffix: row
            for row in _decode_fits(dataset.read_matches())
            for suffix in suffix_by_column.values()
        }
        model_names = [model + suffix for suffix in suffix_by_column.values() for model in stored_names]
        return ScoreSource(
            path, samples.filter(retained_mask), model_names, {}, dataset, reader, match_reports
        )

    def select_model_names(self, requested_names: list[str], baseline: str | None = None) -> list[str]:
        """Return `requested_names` (all models if empty) and `baseline`, after checking that each exists."""
        selected_names = list(
            dict.fromkeys([*(requested_names or self.model_names), *filter(None, [baseline])])
        )
        available_names = set(self.model_names)
        for name in selected_names:
            require(
                name in available_names,
                f"{self.path} has no model {name}. Choose from: {', '.join(self.model_names[:10])}",
            )
        return selected_names

    def with_cached_scores(self, model_names: list[str]) -> "ScoreSource":
        """Return a source with the scores of `model_names` in the driver's memory, if they fit the limit."""
        if self.cached_scores or len(model_names) * len(self.samples) > _MAX_CACHED_VALUES:
            return self
        return replace(self, cached_scores=self.read_scores(model_names))

    def read_scores(self, model_names: list[str]) -> ScoresByModel:
        return {
            name: values
            for batch in self.map_model_batches(model_names, dict, seconds_per_score=0)
            for name, values in batch.items()
        }

    def map_model_batches[T](
        self,
        model_names: list[str],
        function: Callable[[ScoresByModel], T],
        seconds_per_score: float = rates.READ_SCORE_SECONDS,
    ) -> list[T]:
        """Apply `function` to the scores of one batch of `model_names` at a time, and return its results.

        `seconds_per_score` is the estimated cost of `function` for one model and sample. It determines the
        number of tasks, and 0 means a single task.
        """
        if self.cached_scores:
            return [function({name: self.cached_scores[name] for name in model_names})]
        assert self.dataset and self.reader
        reader = self.reader
        requested_names = set(model_names)
        model_indices = [
            model_index
            for model_index, name in enumerate(reader.model_names)
            if requested_names & {name + suffix for suffix in reader.suffix_by_column.values()}
        ]
        models_per_read = max(1, _VALUES_PER_READ // len(reader.sample_ids) // len(reader.suffix_by_column))
        selections: list[RowSelection] = [
            {"model_index": model_indices[start : start + models_per_read]}
            for start in range(0, len(model_indices), models_per_read)
        ]
        task_count = 1
        if seconds_per_score:
            total_seconds = len(model_names) * len(self.samples) * seconds_per_score
            task_count = self.dataset.io.cluster.choose_task_count(total_seconds)
        selections_by_task = [
            selections[task_slice] for task_slice in partition_by_cost(np.ones(len(selections)), task_count)
        ]
        logger.info(
            "Reading %d models of %d samples in %d tasks",
            len(model_names),
            len(self.samples),
            len(selections_by_task),
        )
        columns = ["sample", "model_index", *reader.suffix_by_column]
        try:
            return self.dataset.map_selections(
                "scores", columns, selections_by_task, partial(reader, function, requested_names)
            )
        finally:
            self.dataset.verify_unchanged()

    def flag_scored_samples(self, model_names: list[str]) -> np.ndarray:
        """Return a mask of the samples that have a score for at least one of `model_names`."""
        has_first_score = np.isfinite(self.read_scores(model_names[:1])[model_names[0]])
        if has_first_score.all():
            return has_first_score
        batch_masks = self.map_model_batches(
            model_names, lambda batch: reduce(np.logical_or, map(np.isfinite, batch.values()))
        )
        return np.any(batch_masks, axis=0)

    def get_fit(self, model_name: str) -> FitStatistics:
        """Return the statistics of the fit that produced `model_name`.

        They are empty unless the scores are a dataset, computed from a weights dataset that `fit` wrote.
        """
        stored_fit = self.match_reports.get(model_name, {}).get("fit")
        if not stored_fit:
            return FitStatistics()
        if stored_fit.get("facts"):
            return FitStatistics(**stored_fit["facts"])
        return convert_fit_summary(stored_fit["summary"])

    def find_fit_problems(self, model_names: list[str]) -> list[ModelIssue]:
        """Return each problem of the fits of `model_names` once, naming all the models that share it."""
        models_by_message: dict[str, list[str]] = {}
        for name in model_names:
            fit = self.get_fit(name)
            messages = [f"has a problem: {message}" for message in fit.problems]
            for message in messages or ([] if fit.converged else ["did not converge."]):
                models_by_message.setdefault(message, []).append(name)
        return [
            ModelIssue(f"The fit of {format_model_names(names)} {message}", names)
            for message, names in models_by_message.items()
        ]

    def get_fit_problem_messages(self, model_names: list[str]) -> list[str]:
        """Return the messages of `find_fit_problems`."""
        return [problem.message for problem in self.find_fit_problems(model_names)]

    def _group_models_by_origin(self, model_names: list[str]) -> dict[int | None, list[str]]:
        """Group `model_names` by the `origin` of their fit, which is None for weights from a file."""
        models_by_origin: dict[int | None, list[str]] = {}
        for name in model_names:
            models_by_origin.setdefault(self.match_reports.get(name, {}).get("origin"), []).append(name)
        return models_by_origin

    def _read_training_hashes(self, origin: int | None, qc: QcDataset | None) -> pl.DataFrame:
        """Return the hashes of the samples used by the fit at `origin` and, with `qc`, of their relatives."""
        if self.dataset is None or origin is None:
            return sample_hashes.hash_samples(self.samples.clear(), "")
        hashes = self.dataset.read("seen", sample_hashes.ROLE_AND_HASH_COLUMNS, {"origin": [origin]})
        return pl.concat([hashes, qc.find_relative_hashes(hashes)]) if qc else hashes

    def flag_training_overlap(
        self, samples: pl.DataFrame, model_names: list[str], qc: QcDataset | None
    ) -> np.ndarray:
        """Return a mask of the `samples` that were used to fit `model_names`, or with `qc` are relatives."""
        return sample_hashes.get_membership_mask(
            pl.concat(
                self._read_training_hashes(origin, qc) for origin in self._group_models_by_origin(model_names)
            ),
            samples,
        )

    def validate_no_overlap(
        self, samples: pl.DataFrame, model_names: list[str], qc: QcDataset | None
    ) -> dict[str, list[str]]:
        """Raise InputError if a fit used any of `samples`. Return the model names by their check's status."""
        models_by_status: dict[str, list[str]] = {}
        for origin, names in self._group_models_by_origin(model_names).items():
            status = self._validate_origin_overlap(samples, names[0], origin, qc)
            models_by_status.setdefault(status, []).extend(names)
        return models_by_status

    def _validate_origin_overlap(
        self, samples: pl.DataFrame, model_name: str, origin: int | None, qc: QcDataset | None
    ) -> str:
        """Raise InputError if the fit at `origin` used any of `samples`. Return the status of the check."""
        if self.dataset is None:
            return "could not be made, as the scores came from a file"
        if origin is None:
            return "could not be made, as the weights came from a file"
        training_hashes = self._read_training_hashes(origin, qc)
        sample_hashes.validate_no_overlap(
            training_hashes, samples, "test", f"the model {model_name}", ", or add --drop-overlap"
        )
        # In a fit of several GWAS, only some may have recorded their samples.
        if (
            training_hashes["role"].is_in([sample_hashes.GWAS_ROLE, sample_hashes.TRAINING_ROLE]).any()
            and self.get_fit(model_name).samples_known
        ):
            return NO_OVERLAP_STATUS
        if self.match_reports[model_name]["fit"]["summary"].get("method") == "combine":
            return "was partial, as a model in it, or its GWAS, came from a file"
        return "could not be made, as a GWAS came from a file"
