"""In-memory GWAS with LD panels, which need no Spark: a real study, and simulations with known effects."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.kernels.ld import compute_boundary_costs
from prs_spark.methods.core.aligned_gwas import AlignedGwas, BlockPass, LdBlock, MarginalStatistics
from prs_spark.methods.core.ld import choose_block_boundaries, compute_noise_r2
from prs_spark.simulation.population import PopulationModel
from prs_spark.stats.significance import z_to_neg_log10_p

_MAX_BLOCK_SIZE = 3000
_LD_WINDOW_VARIANTS = 256
_MEAN_SEGMENT_LENGTH_BP = 1_000_000  # of the segments that a mosaic copies from one founder


def standardise_dosages(dosages: np.ndarray) -> np.ndarray:
    centred = dosages - dosages.mean(axis=1, keepdims=True)
    return (centred / np.maximum(centred.std(axis=1, keepdims=True), 1e-6)).astype(np.float32)


class InMemoryLdPanel:
    """An in-process block mapper for the LD of `dosages` (variants, samples), in the blocks of `ld`."""

    def __init__(self, dosages: np.ndarray) -> None:
        self.sample_count = dosages.shape[1]
        self.polymorphic_indices = np.flatnonzero(dosages.std(axis=1) > 0)
        self.frequency = dosages.mean(axis=1) / 2
        self.sd = dosages.std(axis=1)
        x = standardise_dosages(dosages[self.polymorphic_indices])
        max_distance = _MAX_BLOCK_SIZE // 3
        costs = np.zeros(len(x))
        for start in range(0, len(x), 2 * max_distance):
            window = x[start : start + _MAX_BLOCK_SIZE]
            noise_r2 = compute_noise_r2(self.sample_count)
            costs[start : start + _MAX_BLOCK_SIZE] += compute_boundary_costs(
                window @ window.T, 2 * max_distance, max_distance, noise_r2
            )
        self.boundaries = choose_block_boundaries(costs, _MAX_BLOCK_SIZE, self.sample_count)
        self.blocks = [
            x[start:stop] @ x[start:stop].T / self.sample_count for start, stop in pairwise(self.boundaries)
        ]

    def __call__(self, request: BlockPass) -> Iterator[tuple[slice, Any]]:
        for block_index, block_rows in request.get_rows_by_block().items():
            marginals = request.marginals[block_rows]
            rows = (
                np.searchsorted(self.polymorphic_indices, marginals.variant_ids)
                - self.boundaries[block_index]
            )
            yield (
                block_rows,
                request.function(
                    LdBlock(block_index, self.blocks[block_index][rows].take(rows, axis=1), marginals)
                ),
            )

    def align_gwas(self, z: np.ndarray, n: np.ndarray | float) -> AlignedGwas:
        """Return the GWAS for `z` and `n`, given per variant. `z` is NaN for missing variants."""
        rows = self.polymorphic_indices
        z = z[rows]
        n = np.broadcast_to(n, len(self.sd))[rows].astype(float)
        marginals = MarginalStatistics(
            variant_ids=rows,
            block_indices=np.repeat(np.arange(len(self.blocks)), np.diff(self.boundaries)),
            chrom=np.zeros(len(rows), int),
            pos=rows,
            marginal_effects=z / np.sqrt(n + z**2),
            sample_sizes=n,
            per_allele_scale=1 / self.sd[rows],
            frequency=self.frequency[rows],
            neg_log10_p=z_to_neg_log10_p(np.nan_to_num(z)),
            info=np.full(len(rows), np.nan),
        )
        return AlignedGwas(marginals[np.isfinite(z)], self, self.sample_count)


@dataclass(frozen=True)
class HeightStudy:
    """UK Biobank's GWAS of height on chromosome 22, and 378 Europeans of the 1000 Genomes Project."""

    dosages: np.ndarray
    pos: np.ndarray
    z: np.ndarray
    n: np.ndarray
    scale: np.ndarray

    @staticmethod
    def read(public_data_directory: Path) -> "HeightStudy":
        directory = public_data_directory / "height_chr22"
        names = ["chrom", "SNP", "cm", "pos", "counted", "other"]
        sites = pl.read_csv(directory / "eur.bim", separator="\t", has_header=False, new_columns=names)
        gwas = pl.read_csv(directory / "height.fastGWA.gz", separator="\t")
        gwas = sites.join(gwas, "SNP", "left", maintain_order="left")
        sample_count = len((directory / "eur.fam").read_text().splitlines())
        packed = np.fromfile(directory / "eur.bed", np.uint8, offset=3).reshape(len(sites), -1, 1)
        codes = (packed >> np.arange(0, 8, 2) & 3).reshape(len(sites), -1)[:, :sample_count]
        beta = gwas["BETA"].to_numpy() * np.where(gwas["A1"].eq_missing(gwas["counted"]), 1, -1)
        se = gwas["SE"].to_numpy()
        n = gwas["N"].to_numpy()
        dosages = np.array([2, 1, 1, 0], np.float32)[codes]  # no call is missing
        return HeightStudy(dosages, sites["pos"].to_numpy(), beta / se, n, np.sqrt(n * se**2 + beta**2))


@dataclass(frozen=True)
class SimulatedPopulation:
    """A population, represented by the standardised genotypes `x` (variants, samples) of a large sample."""

    x: np.ndarray
    frequency: np.ndarray
    panel: InMemoryLdPanel  # from separate samples

    @staticmethod
    def from_dosages(dosages: np.ndarray, panel_sample_count: int) -> "SimulatedPopulation":
        """Use the first `panel_sample_count` samples for the LD panel, and the others for the population."""
        population_dosages = dosages[:, panel_sample_count:]
        return SimulatedPopulation(
            standardise_dosages(population_dosages),
            population_dosages.mean(axis=1) / 2,
            InMemoryLdPanel(dosages[:, :panel_sample_count]),
        )

    def with_panel(self, dosages: np.ndarray) -> "SimulatedPopulation":
        return replace(self, panel=InMemoryLdPanel(dosages))

    def simulate_effects(self, h2: float, causal_fraction: float, rng: np.random.Generator) -> np.ndarray:
        effects = rng.normal(size=len(self.x)) * (rng.random(len(self.x)) < causal_fraction)
        effects = (effects * (self.frequency * (1 - self.frequency)) ** 0.25).astype(np.float32)
        return effects * np.sqrt(h2) / (effects @ self.x).std()

    def simulate_z_scores(self, effects: np.ndarray, n: float, rng: np.random.Generator) -> np.ndarray:
        """Return the z-scores of a GWAS of `n` samples.

        Correlations beyond the adjacent windows of `_LD_WINDOW_VARIANTS` are ignored as sampling noise.
        """
        sample_count = self.x.shape[1]
        noise = self.x @ rng.normal(size=sample_count).astype(np.float32) / np.sqrt(sample_count)
        marginal_effects = np.zeros(len(effects))
        for start in range(0, len(marginal_effects), _LD_WINDOW_VARIANTS):
            window = slice(max(0, start - _LD_WINDOW_VARIANTS), start + 2 * _LD_WINDOW_VARIANTS)
            marginal_effects[start : start + _LD_WINDOW_VARIANTS] = (
                self.x[start : start + _LD_WINDOW_VARIANTS]
                @ (effects[window] @ self.x[window])
                / sample_count
            )
        return (marginal_effects * np.sqrt(n) + noise) / np.sqrt(1 - marginal_effects**2)

    def compute_accuracy(self, fitted_effects: np.ndarray, true_effects: np.ndarray) -> float:
        """Return the R² of `fitted_effects` as a fraction of h2."""
        return float(np.corrcoef(np.float32([fitted_effects, true_effects]) @ self.x)[0, 1] ** 2)


def simulate_mosaic_dosages(
    height_study: HeightStudy, sample_count: int, rng: np.random.Generator, drift: float = 0.0
) -> np.ndarray:
    """Return dosages of mosaics of the real samples, which preserve their short-range LD.

    With `drift`, founders are copied with unequal probabilities, which gives a population at that Fst.
    """
    founder_count = height_study.dosages.shape[1]
    founder_probabilities = (
        rng.dirichlet(np.full(founder_count, 0.5 / drift / founder_count)) if drift else None
    )
    founder_indices = rng.choice(founder_count, sample_count, p=founder_probabilities)
    dosages = np.empty((len(height_study.pos), sample_count), np.float32)
    for row, distance_bp in enumerate(np.diff(height_study.pos, prepend=height_study.pos[0])):
        recombining_indices = rng.integers(
            sample_count, size=rng.poisson(sample_count * distance_bp / _MEAN_SEGMENT_LENGTH_BP)
        )
        founder_indices[recombining_indices] = rng.choice(
            founder_count, len(recombining_indices), p=founder_probabilities
        )
        dosages[row] = height_study.dosages[row, founder_indices]
    return dosages


def simulate_population_dosages(
    variant_count: int, ancestry: np.ndarray, seed: int, fst: float = 0.0
) -> np.ndarray:
    """Return dosages (variants, samples) from the model of `simulate`. `ancestry` is 0 or 1 per sample."""
    population = PopulationModel(variant_count, 2 if fst else 1, fst, seed=seed)
    calls = np.concatenate(
        [population.simulate_calls(region, 0, ancestry) for region in range(population.region_count)]
    )
    return PackedGenotypes(calls, 2, len(ancestry)).to_float_dosages().astype(np.float32)
