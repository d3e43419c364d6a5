"""The genetic structure of a tuning cohort, against which scores are tested for overlap and confounding."""

from dataclasses import replace
from functools import reduce

import numpy as np

from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.variants import AUTOSOMAL, VariantArrays
from prs_spark.engine.phenotyped_cohort import PhenotypedCohort
from prs_spark.engine.subsampling import (
    MAX_SAMPLES,
    MAX_VARIANTS,
    MIN_HALF_VARIANTS,
    MIN_MAF,
    draw_subset,
    read_dosages,
)
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.stats.overlap import (
    ResidualStructure,
    StructureTest,
    estimate_residual_structure,
    find_shared_loadings,
)
from prs_spark.stats.pca import project_samples
from prs_spark.store.exchange import stream_results


def flag_second_half(variants: VariantArrays) -> np.ndarray:
    """Return the mask of the `variants` in the second half of the genome."""
    loci = variants.index.keys.locus
    # Split between chromosomes where there are several, so that no LD spans the boundary.
    split_keys = loci >> 32 if np.ptp(loci >> 32) else loci
    median = np.partition(split_keys, len(split_keys) // 2)[len(split_keys) // 2]
    return min(split_keys > median, split_keys >= median, key=lambda mask: abs(mask.mean() - 0.5))


def _project_cohort(scanner: ChunkScanner, variant_ids: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the projections (samples, components) on `loadings`, whose rows are the sorted `variant_ids`."""
    chunks = scanner.split_into_chunks(variant_ids)
    chunk_loadings = [loadings[np.searchsorted(variant_ids, chunk)] for chunk in chunks]

    def project_chunk(indexed_chunk: tuple[int, GenotypeChunk]) -> tuple[int, np.ndarray]:
        chunk_index, chunk = indexed_chunk
        return chunk_index, project_samples(chunk, chunk_loadings[chunk_index])

    projections = scanner.scan_chunks(chunks).map(project_chunk)
    result_bytes = np.full(len(chunks), 4 * scanner.sample_count * loadings.shape[1])
    return reduce(np.add, stream_results(projections, result_bytes))


def _estimate_structure(
    cohort: CohortDataset, variants: VariantArrays, tuning: PhenotypedCohort
) -> tuple[np.ndarray, ResidualStructure]:
    """Return the PCs (samples, components) common to both genome halves, and the residual structure."""
    is_common = abs(variants.frequency - 0.5) <= 0.5 - MIN_MAF
    is_usable = is_common & (variants.inheritance_mode == AUTOSOMAL) & (variants.index.exclusion_reasons == 0)
    variant_ids = draw_subset(np.flatnonzero(is_usable), MAX_VARIANTS)
    is_second_half = flag_second_half(variants)[variant_ids]
    components = np.zeros((len(tuning.samples), 0))
    if min(is_second_half.sum(), (~is_second_half).sum()) < MIN_HALF_VARIANTS:
        return components, ResidualStructure()
    sample_indices = draw_subset(np.arange(len(tuning.samples)), MAX_SAMPLES)
    dosages = read_dosages(cohort, tuning.samples[sample_indices], variant_ids)
    halves = dosages[~is_second_half], dosages[is_second_half]
    loadings = find_shared_loadings(halves)
    if loadings.size:
        row_order = np.argsort(np.argsort(is_second_half, kind="stable"))
        components = _project_cohort(
            ChunkScanner.from_cohort(cohort, tuning.samples), variant_ids, loadings[row_order]
        )
    return components, estimate_residual_structure(
        halves, tuning.covariates[sample_indices], components[sample_indices]
    )


def create_structure_test(
    cohort: CohortDataset, variants: VariantArrays, tuning: PhenotypedCohort
) -> StructureTest:
    """Estimate the structure of the samples of `tuning` from `cohort`, whose variants are `variants`."""
    components, residual_structure = _estimate_structure(cohort, variants, tuning)
    structure_model = replace(tuning, covariates=np.hstack([tuning.covariates, components])).fit_null_model()
    return StructureTest(tuning.fit_null_model(), structure_model, residual_structure)
