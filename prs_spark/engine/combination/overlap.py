"""Detecting models that were trained on the tuning samples, where no stored sample list shows it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.variants import VariantArrays
from prs_spark.engine.evaluation.score_source import ScoreSource
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.engine.scoring.workflow import ModelInputs, ScoreOptions, score_cohort
from prs_spark.engine.structure import flag_second_half
from prs_spark.errors import InputError
from prs_spark.stats.overlap import (
    StructureTest,
)
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.matching import ExclusionReason

_MODELS_PER_BATCH = 16


class _HalfGenomeCohort(CohortDataset):
    """A cohort in which scoring excludes the second half of the genome."""

    def read_variants(self) -> VariantArrays:
        variants = super().read_variants()
        exclusion_reasons = variants.index.exclusion_reasons.copy()
        exclusion_reasons[flag_second_half(variants) & (exclusion_reasons == 0)] = ExclusionReason.FAILED_QC
        return replace(variants, index=replace(variants.index, exclusion_reasons=exclusion_reasons))


def find_overlapping_models(
    transaction: DatasetTransaction[ScoresDataset],
    cohort: CohortDataset,
    model_inputs: ModelInputs,
    full_scores: ScoreSource,
    model_names: Sequence[str],
    tuning_cohort: PhenotypedCohort,
    test: StructureTest,
) -> dict[str, float]:
    """Return those of `model_names` that show overlap, each with its `test.estimate_overlap_fraction`.

    Scores `model_inputs` on half of the genome into the temporary `transaction`. `full_scores` are those on
    all variants of `cohort`, for the samples of `tuning_cohort`.
    """
    half_cohort = _HalfGenomeCohort(cohort.io, cohort.location, cohort.manifest)
    half_cohort.label = cohort.label
    half_cohort.first_batch_samples = cohort.first_batch_samples
    try:
        with transaction:
            options = ScoreOptions(min_overlap=0, match_log="none")
            dataset = score_cohort(
                transaction, half_cohort, model_inputs, options, selected_samples=tuning_cohort.samples
            )
    except InputError as error:
        if "is not scored" not in str(error):
            raise
        return {}  # no model has a weight in the first half
    half_scores = ScoreSource.read(dataset.label, dataset)
    tested_names = [name for name in model_names if name in half_scores.match_reports]
    fraction_by_model = {}
    for start in range(0, len(tested_names), _MODELS_PER_BATCH):
        batch = tested_names[start : start + _MODELS_PER_BATCH]
        total_scores = full_scores.read_scores(batch)
        for name, first_half_scores in half_scores.read_scores(batch).items():
            scores_by_half = np.array([first_half_scores, total_scores[name] - first_half_scores], np.float64)
            scores_by_half[:, np.isnan(scores_by_half[1])] = (
                0  # the scores are centred, so this is their mean
            )
            if fraction := test.estimate_overlap_fraction(scores_by_half, len(tested_names)):
                fraction_by_model[name] = fraction
    return fraction_by_model
