"""Genotypes with realistic diversity: Europeans of stdpopsim's OutOfAfrica_3G09, at a MAF above 0.5%.

One shard of founders is simulated over a few megabases. Larger cohorts repeat them, each time in a different
order and with different genotyping errors. The repeats are too far apart to help compression.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import stdpopsim

from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE

FOUNDER_COUNT = 32_768
_SEGMENT_COUNT = 8
_SEGMENT_LENGTH_BP = 1_000_000
_VARIANTS_PER_CHUNK = 512  # bounds the memory use
_GENOTYPE_ERROR_RATE = 0.001


def _simulate_segment(seed: int) -> np.ndarray:
    """Return the founders' encoded dosages (variants, samples) in one independent segment."""
    species = stdpopsim.get_species("HomSap")
    model = species.get_demographic_model("OutOfAfrica_3G09")
    contig = species.get_contig(length=_SEGMENT_LENGTH_BP, mutation_rate=model.mutation_rate)
    trees = stdpopsim.get_engine("msprime").simulate(model, contig, {"CEU": FOUNDER_COUNT}, seed=seed)
    allele_counts = trees.sample_count_stat(
        [trees.samples()], lambda x: x, 1, windows="sites", span_normalise=False, polarised=True, strict=False
    )
    trees = trees.delete_sites(np.flatnonzero(abs(allele_counts[:, 0] / (2 * FOUNDER_COUNT) - 0.5) >= 0.495))
    is_derived_by_variant = (variant.genotypes > 0 for variant in trees.variants(copy=False))
    return np.array(
        [(alleles[::2].astype(np.uint8) + alleles[1::2]) * DOSAGE_SCALE for alleles in is_derived_by_variant]
    )


@dataclass(frozen=True)
class EuropeanPopulation:
    directory: Path
    missing_rate: float = 0.002
    variant_stride: int = 1  # retain every nth variant; 12 gives the density of a genotyping array

    def load_founder_dosages(self) -> np.ndarray:
        """Return the encoded dosages (segments, variants, founders), which the first call simulates."""
        path = self.directory / "europeans.npy"
        if not path.exists():
            with get_context("spawn").Pool() as pool:
                segments = pool.map(_simulate_segment, range(1, _SEGMENT_COUNT + 1))
            min_variant_count = min(map(len, segments))
            np.save(path, [segment[:min_variant_count] for segment in segments])
        return np.load(path, mmap_mode="r")[:, :: self.variant_stride]

    def list_regions(self, variant_count: int) -> list[tuple[int, int]]:
        """Return the index and variant count of each region needed for `variant_count` variants."""
        region_size = self.load_founder_dosages().shape[1]
        return [
            (start // region_size, min(region_size, variant_count - start))
            for start in range(0, variant_count, region_size)
        ]

    def iter_dosages(self, sample_count: int, region: tuple[int, int]) -> Iterator[np.ndarray]:
        """Yield the hard calls of `region` as encoded dosages, in chunks of shape (variants, samples)."""
        region_index, region_size = region
        rng = np.random.default_rng(region_index)
        founder_indices = np.concatenate(
            [rng.permutation(FOUNDER_COUNT) for _ in range(0, sample_count, FOUNDER_COUNT)]
        )[:sample_count]
        segment = self.load_founder_dosages()[region_index % _SEGMENT_COUNT, :region_size]
        for start in range(0, region_size, _VARIANTS_PER_CHUNK):
            chunk = np.take(segment[start : start + _VARIANTS_PER_CHUNK], founder_indices, axis=1)
            calls = chunk.ravel()
            error_indices = rng.integers(chunk.size, size=round(_GENOTYPE_ERROR_RATE * chunk.size))
            calls[error_indices] = np.where(
                calls[error_indices] == DOSAGE_SCALE,
                2 * DOSAGE_SCALE * rng.integers(2, size=len(error_indices)),
                DOSAGE_SCALE,
            )
            calls[rng.integers(chunk.size, size=round(self.missing_rate * chunk.size))] = MISSING_DOSAGE
            yield chunk

    def count_distinct_patterns(self, sample_count: int = 300) -> dict[str, float]:
        """Return the mean number of distinct genotype patterns per window, by window width."""
        dosages = np.vstack(
            [
                chunk
                for region in self.list_regions(16_384)
                for chunk in self.iter_dosages(sample_count, region)
            ]
        )
        return {
            f"window {width}": np.mean(
                [len(set(map(bytes, window.T))) for window in dosages.reshape(-1, width, sample_count)]
            )
            for width in (16, 32, 64)
        }
