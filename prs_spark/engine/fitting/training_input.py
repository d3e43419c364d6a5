"""A training cohort for penalised regression, and the distributed passes over its genotypes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.summary_types import FitInputSummary
from prs_spark.datasets.variants import Y_LINKED
from prs_spark.engine.fitting.inputs import FitInput, create_site_reader
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.errors import require
from prs_spark.methods.core.training_data import ChunkReducer, TrainingData, pack_chunk
from prs_spark.methods.plr import Options
from prs_spark.planning import rates
from prs_spark.runtime.progress import track_task_progress
from prs_spark.runtime.reduction import reduce_sum
from prs_spark.stats.elastic_net import FOLD_COUNT, RegressionProblem
from prs_spark.stats.genotype_chunk import GenotypeChunk

_MIN_SAMPLES_PER_FOLD = 2


def _compute_chunk_statistics(residuals: np.ndarray, fold_count: int, chunk: GenotypeChunk) -> np.ndarray:
    """Return (2 + models, variants): the mean dosage, its SD, and each model's largest absolute gradient.

    `residuals` is (samples, models * `fold_count`). A gradient is the product of a standardised variant with
    one fold's residuals, and the maximum is over the folds.
    """
    _, mean, sd = chunk.compute_variant_statistics()
    max_products = abs(chunk.project(residuals, mean)).reshape(len(mean), -1, fold_count).max(axis=2)
    return np.vstack([mean, sd, max_products.T / np.where(sd > 0, sd, np.inf)])


@dataclass
class _ScannedGenotypes:
    """The training genotypes, which tasks read from the cohort in every pass."""

    scanner: ChunkScanner
    variant_ids: np.ndarray
    bits_per_call: int
    mean: np.ndarray
    sd: np.ndarray

    def compute_variant_statistics(self, residuals: Sequence[np.ndarray]) -> np.ndarray:
        """Return the rows of `_compute_chunk_statistics` for all variants."""
        statistics = np.zeros((2 + len(residuals), len(self.variant_ids)), np.float32)
        compute_statistics = partial(_compute_chunk_statistics, np.hstack(residuals), residuals[0].shape[1])
        for variant_slice, chunk_statistics in self.scanner.map_chunks(
            self.variant_ids, compute_statistics, len(statistics)
        ):
            statistics[:, variant_slice] = chunk_statistics
        return statistics

    def compute_gradients(self, residuals: Sequence[np.ndarray]) -> np.ndarray:
        return self.compute_variant_statistics(residuals)[2:]

    def fetch_variants(self, variant_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of `variant_indices`, each with the packed genotypes of its variants."""
        words_per_variant = -(-self.scanner.sample_count * self.bits_per_call // 32)
        return self.scanner.map_chunks(
            self.variant_ids[variant_indices], partial(pack_chunk, self.bits_per_call), words_per_variant
        )

    def reduce_sum(self, function: ChunkReducer, array_size: int) -> tuple[np.ndarray, list[Any]]:
        """Apply `function` to each task's (variant slice, chunk) pairs, and sum the resulting arrays."""
        chunks = self.scanner.split_into_chunks(self.variant_ids, seconds_per_genotype=rates.SWEEP_SECONDS)
        chunk_size = len(chunks[0])

        def attach_variant_slice(item: tuple[int, GenotypeChunk]) -> tuple[slice, GenotypeChunk]:
            chunk_index, chunk = item
            return slice(chunk_index * chunk_size, chunk_index * chunk_size + chunk.variant_count), chunk

        task_graph = self.scanner.scan_chunks(chunks, rates.SWEEP_SECONDS).map(attach_variant_slice)
        return reduce_sum(
            task_graph.map_partitions(lambda items: [function(iter(items))]),
            array_size,
            self.scanner.cohort.io.cluster.core_count,
        )


def prepare_training_input(
    training_cohort: PhenotypedCohort, method_options: Options, extract: str | None, seed: int
) -> FitInput:
    """Return the input of penalised regression on `training_cohort`.

    Runs the first pass over the genotypes, which drops the variants that are monomorphic in these samples.
    """
    cohort = training_cohort.cohort
    trait = training_cohort.trait
    cohort_variants = training_cohort.cohort.read_variants()
    variant_ids = cohort.select_usable_variants(extract)
    # Exclude the variants that `score` would not count. Y is imputed by sex there, and not by its mean.
    variant_ids = variant_ids[
        (cohort_variants.first_batch[variant_ids] == 0)
        & (cohort_variants.inheritance_mode[variant_ids] < Y_LINKED)
    ]
    del cohort_variants
    require(len(variant_ids), f"{cohort.label} has no variant to train on outside Y and MT. Check --extract.")
    fold_count = 1 if method_options.lambda_ else FOLD_COUNT
    limiting_count = (
        min(trait.values.sum(), len(trait.values) - trait.values.sum())
        if trait.is_binary
        else len(trait.values)
    )
    require(
        limiting_count >= _MIN_SAMPLES_PER_FOLD * fold_count,
        f"{trait.name} has {limiting_count:.0f} {'cases or controls' if trait.is_binary else 'samples'} to "
        f"train on, too few for {fold_count} folds. Give at least {_MIN_SAMPLES_PER_FOLD * fold_count}.",
    )
    problem = RegressionProblem(
        trait.values, training_cohort.fit_null_model(), trait.is_binary, fold_count, seed
    )
    genotypes = _ScannedGenotypes(
        ChunkScanner.from_cohort(cohort, training_cohort.samples),
        variant_ids,
        cohort.meta.bits_per_genotype,
        np.empty(0),
        np.empty(0),
    )
    with track_task_progress(cohort.executor, "Screening variants"):
        mean, sd, gradients = genotypes.compute_variant_statistics(
            [problem.compute_residuals_and_weights(problem.null_predictor)[0]]
        ).astype(np.float64)
    is_polymorphic = sd > 1e-6
    require(
        is_polymorphic.any(),
        f"All variants of {cohort.label} are monomorphic in the training samples. Check --keep.",
    )
    genotypes = replace(
        genotypes, variant_ids=variant_ids[is_polymorphic], mean=mean[is_polymorphic], sd=sd[is_polymorphic]
    )
    read_sites = create_site_reader(cohort, genotypes.variant_ids)
    frequency = genotypes.mean / 2
    summary: FitInputSummary = {
        "training": {
            "samples": len(trait.values),
            "cases": int(trait.values.sum()) if trait.is_binary else None,
            **training_cohort.summary,
        },
        "variants": len(frequency),
        "rejected": {"does not vary": int((~is_polymorphic).sum())} if not is_polymorphic.all() else {},
    }
    on_driver = (
        method_options.estimate_driver_bytes(len(trait.values), len(frequency), genotypes.bits_per_call)
        <= method_options.memory * 1e9
    )
    return FitInput(
        TrainingData(problem, genotypes, gradients[is_polymorphic], on_driver),
        lambda indices: read_sites(indices).with_columns(frequency=frequency[indices]),
        1 / genotypes.sd,
        cohort.build,
        cohort.label,
        [cohort],
        summary,
        [sample_hashes.hash_samples(training_cohort.samples, sample_hashes.TRAINING_ROLE)],
    )
