"""A random subset of a cohort's genotypes, from which the driver estimates its population structure."""

import numpy as np
import polars as pl

from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.stats.genotype_chunk import GenotypeChunk

MAX_SAMPLES = 2048
MAX_VARIANTS = 4096
MIN_HALF_VARIANTS = 50  # in each half of the genome
HALF_GAP_BASES = 1_000_000  # between the two halves, if they share a chromosome
MIN_MAF = 0.05


def draw_subset(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` of `indices`, sorted. The draw is seeded."""
    return np.sort(np.random.default_rng(0).choice(indices, min(len(indices), max_count), replace=False))


def read_dosages(cohort: CohortDataset, samples: pl.DataFrame, variants: np.ndarray) -> np.ndarray:
    """Return the dosages (variants, samples) of the sorted variant IDs `variants`, with NaN if missing."""
    chunks = ChunkScanner.from_cohort(cohort, samples).map_chunks(
        variants, _decode_dosages, len(samples) // 4 + 1
    )
    dosage_bytes = np.concatenate([dosages for _, dosages in chunks])
    return np.where(dosage_bytes == MISSING_DOSAGE, np.nan, dosage_bytes / np.float32(DOSAGE_SCALE))


def _decode_dosages(chunk: GenotypeChunk) -> np.ndarray:
    return np.concatenate([dosages for _, dosages in chunk.iter_dosage_tiles(1 << 22)])
