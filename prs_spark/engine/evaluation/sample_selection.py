"""Selection of the samples that an evaluation may use."""

import numpy as np
import polars as pl

from prs_spark.datasets.qc import QcDataset
from prs_spark.engine.evaluation.options import EvaluationOptions
from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.formats.samples import locate_samples_or_raise, read_sample_list


def select_sample_indices(score_source: ScoreSource, options: EvaluationOptions) -> np.ndarray:
    """Return the sorted indices of the scored samples that `options.keep` lists, or of all without it."""
    if not options.keep:
        return np.arange(len(score_source.samples))
    return np.setdiff1d(
        locate_samples_or_raise(options.keep, read_sample_list(options.keep), score_source.samples), -1
    )


def apply_sample_exclusions(
    score_source: ScoreSource,
    model_names: list[str],
    samples: pl.DataFrame,
    qc: QcDataset | None,
    options: EvaluationOptions,
) -> tuple[np.ndarray, dict[str, list[str]], dict[str, int]]:
    """Exclude QC failures, relatives and, with `options.drop_overlap`, the models' training samples.

    Returns a mask of the retained `samples`, the model names by the status of their overlap check, and the
    number of excluded samples by reason.
    """
    retained_mask = qc.get_passed_mask(samples) if qc else np.ones(len(samples), bool)
    excluded_counts = {"a failure in QC": int((~retained_mask).sum())}
    if options.drop_overlap:
        is_overlapping = retained_mask & score_source.flag_training_overlap(samples, model_names, qc)
        excluded_counts["an overlap"] = int(is_overlapping.sum())
        retained_mask = retained_mask & ~is_overlapping
    models_by_overlap_status = {"was turned off by --allow-overlap": model_names}
    if not options.allow_overlap:
        models_by_overlap_status = score_source.validate_no_overlap(
            samples.filter(retained_mask), model_names, qc
        )
    if qc:
        is_unrelated = qc.get_unrelated_mask(samples.filter(retained_mask))
        excluded_counts["a relative"] = int((~is_unrelated).sum())
        retained_mask = retained_mask.copy()
        retained_mask[retained_mask] = is_unrelated
    return retained_mask, models_by_overlap_status, excluded_counts
