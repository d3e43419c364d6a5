"""Reading and matching weight matrices on the driver, for commands that need terms and not only scores."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import polars as pl

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.variants import VariantArrays
from prs_spark.datasets.weight_matrices import (
    WeightMatrixInfo,
    left_align_weights,
    list_weight_matrices,
    read_weight_matrices,
)
from prs_spark.datasets.weights import WeightsDataset, iter_row_range_frames
from prs_spark.engine.reference_imputation.imputed_cohort import impute_reference_calls
from prs_spark.engine.scoring.model_registry import disambiguate_model_names
from prs_spark.engine.scoring.reference_frequencies import prepare_variants
from prs_spark.scoring.terms import WeightMatrix, match_weight_matrix
from prs_spark.spill import MemmapAllocator
from prs_spark.variants.matching import MatchResult


def prepare_cohort(
    cohort: CohortDataset,
    weights_datasets: Sequence[WeightsDataset],
    selected_samples: pl.DataFrame | None = None,
) -> CohortDataset:
    """Return `cohort` with any implied reference calls at the models' sites (`impute_reference_calls`).

    As a side effect, later reads of `weights_datasets` are left-aligned against the cohort's reference
    genome, if it has one.
    """
    for dataset in weights_datasets:
        dataset.realignments = {}
        if cohort.reference_genome:
            left_align_weights(dataset, cohort.build, cohort.reference_genome)
    site_frames = (
        (frame, build)
        for dataset in weights_datasets
        for build, matrix_infos in groupby(
            list_weight_matrices(dataset), lambda matrix_info: matrix_info.build
        )
        for frame, _ in iter_row_range_frames(
            dataset.read_rows,
            [replace(matrix_info.row_range, model_count=0) for matrix_info in matrix_infos],
            list(SITE_COLUMNS),
        )
    )
    return impute_reference_calls(cohort, site_frames, selected_samples)


def list_named_matrices(
    weights_datasets: Sequence[WeightsDataset],
) -> list[tuple[WeightsDataset, WeightMatrixInfo]]:
    """Return each weight matrix with its dataset. The model names are made unique, as they are in scores."""
    matrix_infos = list(map(list_weight_matrices, weights_datasets))
    disambiguate_model_names(weights_datasets, matrix_infos)
    return [
        (dataset, matrix_info)
        for dataset, dataset_infos in zip(weights_datasets, matrix_infos, strict=True)
        for matrix_info in dataset_infos
    ]


@dataclass(frozen=True)
class MatchedWeightMatrix:
    dataset: WeightsDataset
    matrix_info: WeightMatrixInfo
    weight_matrix: WeightMatrix
    match_result: MatchResult


def read_scorable_variants(cohort: CohortDataset) -> VariantArrays:
    """Return the variants of `cohort` with the exclusions and frequencies that `score` uses by default."""
    return prepare_variants(cohort).variants


def read_matrices_for_models(
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]], model_names: Collection[str]
) -> Iterator[tuple[WeightsDataset, WeightMatrixInfo, WeightMatrix]]:
    """Read and yield, one at a time, each of `named_matrices` that contains one of `model_names`."""
    selected_matrices = [
        (dataset, matrix_info)
        for dataset, matrix_info in named_matrices
        if any(name in model_names for name in matrix_info.model_names)
    ]
    for dataset, pairs in groupby(selected_matrices, lambda pair: pair[0]):
        matrix_infos = [matrix_info for _, matrix_info in pairs]
        for matrix_info, (weight_matrix, _) in zip(
            matrix_infos,
            read_weight_matrices(dataset.read_rows, matrix_infos, MemmapAllocator()),
            strict=True,
        ):
            yield dataset, matrix_info, weight_matrix


def match_matrices_for_models(
    named_matrices: Sequence[tuple[WeightsDataset, WeightMatrixInfo]],
    model_names: Collection[str],
    variants: VariantArrays,
) -> Iterator[MatchedWeightMatrix]:
    """Yield each of `named_matrices` that contains one of `model_names`, matched to `variants`."""
    for dataset, matrix_info, weight_matrix in read_matrices_for_models(named_matrices, model_names):
        yield MatchedWeightMatrix(
            dataset, matrix_info, weight_matrix, match_weight_matrix(weight_matrix, variants.index)
        )
