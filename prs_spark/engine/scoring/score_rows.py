"""Encoding of finished sums as rows of the `scores` and `uncertainty` tables. It runs in tasks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
import scipy

from prs_spark.engine.scoring.ancestry_adjustment import ScoreStandardiser
from prs_spark.engine.scoring.summation import validate_calls_imputed
from prs_spark.engine.scoring.tiles import ShardScores
from prs_spark.methods.core.candidates import POSTERIOR_DRAW_COUNT

DRAWS_BATCH_SIZE = POSTERIOR_DRAW_COUNT + 1  # a model's draws, and then the model itself
_MODELS_PER_ROW_GROUP = 16
_COVERAGE_TOLERANCE = 1e-6  # for the rounding error of a float32 coverage


@dataclass(frozen=True)
class ModelCoverage:
    """A model's identity and its overlap with a cohort."""

    name: str
    output_index: int
    total_variance: float  # expected from all its terms
    variance_fraction: float  # of `total_variance`, in the matched terms
    low_overlap_batches: list[int]  # sample batches whose overlap is under --min-overlap
    y_variance_fraction: float  # of `total_variance`, in the matched terms on chromosome Y


class ScoreRowEncoder:
    """Converts `ShardScores` to record batches, with null scores where coverage is under `min_overlap`."""

    def __init__(
        self,
        cohort_label: str,
        samples: pl.DataFrame,
        coverage_by_model: dict[int, ModelCoverage],
        min_overlap: float,
    ) -> None:
        self.cohort_label = cohort_label
        self.sample_columns = {name: samples[name].to_arrow() for name in ("sample", "fid", "iid", "batch")}
        self.is_sex_unknown = samples["sex"].fill_null(0).to_numpy() == 0
        self.coverage_by_model = coverage_by_model  # by index in `ModelRegistry.model_indices`
        self.min_overlap = min_overlap

    def encode_scores(
        self, standardiser: ScoreStandardiser | None, shard_scores: ShardScores
    ) -> Iterator[pa.RecordBatch]:
        """Return the rows of the `scores` table for `shard_scores`.

        With a `standardiser`, each model has two consecutive sums: of all its terms, and of the terms that
        the reference lacks. Their difference is converted to a z score and a percentile.
        """
        stride = 1 if standardiser is None else 2
        model_indices = shard_scores.model_indices[::stride] // stride
        scores = shard_scores.values[::stride]
        coverage, is_low_coverage = self._compute_coverage(
            shard_scores.sample_indices, model_indices, shard_scores.missing_variance[::stride]
        )
        validate_calls_imputed(self.cohort_label, np.isnan(scores) & ~is_low_coverage)
        scores[is_low_coverage] = np.nan
        z_scores = percentile = None
        if standardiser is not None:
            z_scores = standardiser(
                shard_scores.sample_indices, model_indices, scores - shard_scores.values[1::2]
            )
            percentile = 100 * scipy.special.ndtr(z_scores)
        return self._build_record_batches(
            shard_scores.sample_indices,
            model_indices,
            score=scores,
            z=z_scores,
            percentile=percentile,
            coverage=coverage,
        )

    def encode_uncertainty(
        self, model_indices: list[int], shard_scores: ShardScores
    ) -> Iterator[pa.RecordBatch]:
        """Return the rows of the `uncertainty` table: each sample's SD over a model's posterior draws.

        `shard_scores` is one model batch, and batch i holds the draws of the model `model_indices[i]`.
        """
        model_index = np.array([model_indices[shard_scores.model_indices[0] // DRAWS_BATCH_SIZE]])
        _, is_low_coverage = self._compute_coverage(
            shard_scores.sample_indices, model_index, shard_scores.missing_variance[[POSTERIOR_DRAW_COUNT]]
        )
        posterior_sd = shard_scores.values[:POSTERIOR_DRAW_COUNT].std(axis=0, ddof=1)
        return self._build_record_batches(
            shard_scores.sample_indices, model_index, sd=np.where(is_low_coverage, np.nan, posterior_sd)
        )

    def _compute_coverage(
        self, sample_indices: np.ndarray, model_indices: np.ndarray, missing_variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance-weighted call rate, and whether it is too low for a score.

        Both results and `missing_variance` are (models, samples).
        """
        models = [self.coverage_by_model[model] for model in model_indices.tolist()]
        total_variance = np.array([[model.total_variance or 1] for model in models], np.float32)
        matched_fraction = np.array([[model.variance_fraction] for model in models], np.float32)
        coverage = matched_fraction - missing_variance / total_variance
        for model_coverage, model in zip(coverage, models, strict=True):
            if model.y_variance_fraction:
                model_coverage[self.is_sex_unknown[sample_indices]] -= model.y_variance_fraction
        coverage[coverage < _COVERAGE_TOLERANCE] = 0
        sample_batches = self.sample_columns["batch"].to_numpy()[sample_indices]
        is_in_low_overlap_batch = np.array(
            [np.isin(sample_batches, model.low_overlap_batches) for model in models]
        )
        return coverage, is_in_low_overlap_batch | (coverage < self.min_overlap - _COVERAGE_TOLERANCE)

    def _build_record_batches(
        self, sample_indices: np.ndarray, model_indices: np.ndarray, **value_columns: np.ndarray | None
    ) -> Iterator[pa.RecordBatch]:
        """Yield one row per model and sample.

        Each of `value_columns` is an array of (models, samples), or None for a column of nulls.
        """
        sample_ids, fid, iid = (
            self.sample_columns[name].take(sample_indices) for name in ("sample", "fid", "iid")
        )
        # IDs and names stay dictionary-encoded: materialising them on every row would cost more than scoring.
        encoded_ids = [column.cast(pa.string()).dictionary_encode() for column in (fid, iid)]
        for start in range(0, len(model_indices), _MODELS_PER_ROW_GROUP):
            model_slice = slice(start, start + _MODELS_PER_ROW_GROUP)
            models = [
                self.coverage_by_model[model_index] for model_index in model_indices[model_slice].tolist()
            ]
            model_offsets = np.repeat(np.arange(len(models), dtype=np.int32), len(sample_ids))
            columns = [
                np.tile(sample_ids.to_numpy(), len(models)),
                *(pa.concat_arrays([ids] * len(models)) for ids in encoded_ids),
                np.array([model.output_index for model in models], np.int32)[model_offsets],
                pa.DictionaryArray.from_arrays(model_offsets, [model.name for model in models]),
            ]
            for values in value_columns.values():
                if values is None:
                    columns.append(pa.nulls(len(model_offsets), pa.float64()))
                    continue
                is_null = np.isnan(values[model_slice])
                columns.append(
                    pa.array(values[model_slice].ravel(), mask=is_null.ravel() if is_null.any() else None)
                )
            yield pa.record_batch(
                columns, names=["sample", "fid", "iid", "model_index", "model", *value_columns]
            )
