"""Studies at sequence density: genotypes, annotations, and GWAS whose true prior is known.

Genotypes are stdpopsim's Europeans (OutOfAfrica_3G09) at a MAF above 1%, with recombination hotspots. Summary
statistics are drawn from the LD of 20,000 samples, and the LD panel has 4,000 other samples.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import msprime
import numpy as np
import polars as pl
import stdpopsim
from coalescent import CoalescentStudy, simulate_recombination_map
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr

from prs_spark.kernels.genotype_matrix import PackedGenotypes

PANEL_SAMPLES = slice(0, 4000)
POPULATION_SAMPLES = slice(4000, 24_000)
SEGMENT_LENGTH_BP = 5_000_000  # segments are independent
GWAS_SAMPLE_SIZE = 300_000
N_H2_PER_MB = 40
CLASS_VARIANCES = np.array([1.7, 17, 170])  # the effect variance of each mixture class, times N
CLASS_H2_FRACTIONS = np.array([0.3, 0.4, 0.3])
ALPHA = -0.6  # per-allele effect variances are proportional to heterozygosity to this power
# For each, the fraction of the genome that it covers (None if continuous), and its log odds ratio.
INFORMATIVE_ANNOTATIONS = [(0.015, 2.3), (0.04, 1.8), (0.12, 1.1), (0.25, 0.7), (None, 0.5)]


def _simulate_segment(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed calls and positions of one independent segment."""
    model = stdpopsim.get_species("HomSap").get_demographic_model("OutOfAfrica_3G09")
    rates = simulate_recombination_map(np.random.default_rng(seed), SEGMENT_LENGTH_BP)
    trees = msprime.sim_ancestry(
        {"CEU": POPULATION_SAMPLES.stop}, demography=model.model, recombination_rate=rates, random_seed=seed
    )
    trees = msprime.sim_mutations(
        trees, model.mutation_rate, model=msprime.BinaryMutationModel(), random_seed=seed
    )
    allele_counts = trees.sample_count_stat(
        [trees.samples()], lambda x: x, 1, windows="sites", span_normalise=False, polarised=True, strict=False
    )
    trees = trees.delete_sites(np.flatnonzero(abs(allele_counts[:, 0] / trees.num_samples - 0.5) >= 0.49))
    alt_counts = (variant.genotypes[::2] + variant.genotypes[1::2] for variant in trees.variants(copy=False))
    dosages = np.array([row.astype(np.uint8) * 127 for row in alt_counts])
    return PackedGenotypes.from_dosages(dosages).data, trees.sites_position.astype(int)


def simulate_annotations(pos: np.ndarray, annotation_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return annotations (variants, annotations): regions of 0.2 to 20 kb, with every fifth continuous."""
    columns = []
    for index in range(annotation_count):
        if index % 5 == 4:
            smooth = gaussian_filter1d(rng.normal(size=len(pos)), rng.uniform(3, 100))
            columns.append((smooth / smooth.std() + rng.normal(size=len(pos))) / np.sqrt(2))
            continue
        covered_fraction = (
            INFORMATIVE_ANNOTATIONS[index][0]
            if index < len(INFORMATIVE_ANNOTATIONS)
            else np.exp(rng.uniform(-4.6, -1.2))
        )
        region_indices = np.cumsum(
            rng.exponential(size=len(pos)) < np.diff(pos, prepend=0) / 10 ** rng.uniform(2.3, 4.3)
        )
        columns.append((rng.random(region_indices[-1] + 1) < covered_fraction)[region_indices])
    return np.array(columns, np.float32).T


@dataclass(frozen=True)
class AnnotatedTrait:
    annotations: np.ndarray
    class_probabilities: np.ndarray  # (classes, variants), given the annotations
    variances: np.ndarray  # (classes, variants)
    effects: np.ndarray  # per SD of the genotype

    @staticmethod
    def simulate(
        population: "SequencedPopulation", seed: int, annotation_count: int = 24, strength: float = 1.6
    ) -> "AnnotatedTrait":
        """Simulate a trait whose log odds ratios are `strength` times those of `INFORMATIVE_ANNOTATIONS`."""
        pos, frequency, rng = population.pos, population.frequency, np.random.default_rng(seed)
        annotations = simulate_annotations(pos, annotation_count, rng)
        odds = np.exp(
            strength
            * annotations[:, : len(INFORMATIVE_ANNOTATIONS)]
            @ [effect for _, effect in INFORMATIVE_ANNOTATIONS]
        )
        causal_counts = (
            N_H2_PER_MB
            * len(population.segments)
            * SEGMENT_LENGTH_BP
            / 1e6
            * CLASS_H2_FRACTIONS
            / CLASS_VARIANCES
        )
        probabilities = np.outer(causal_counts, odds / odds.sum())
        probabilities /= np.maximum(probabilities.sum(axis=0) / 0.99, 1)
        variance_scale = (frequency * (1 - frequency)) ** (1 + ALPHA)
        variances = np.outer(CLASS_VARIANCES / GWAS_SAMPLE_SIZE, variance_scale / variance_scale.mean())
        classes = (rng.random(len(pos)) > probabilities.cumsum(axis=0)).sum(axis=0)
        variance = np.vstack([variances, np.zeros(len(pos))])[classes, np.arange(len(pos))]
        return AnnotatedTrait(
            annotations, probabilities, variances, np.sqrt(variance) * rng.normal(size=len(pos))
        )


@dataclass(frozen=True)
class SequencedPopulation:
    study: CoalescentStudy
    frequency: np.ndarray  # in POPULATION_SAMPLES
    sd: np.ndarray

    @staticmethod
    def simulate(directory: Path, segment_count: int) -> "SequencedPopulation":
        """Simulate `segment_count` segments, or load them from `directory`."""
        directory.mkdir(exist_ok=True)
        if not (directory / "moments.npy").exists():
            with get_context("spawn").Pool() as pool:
                calls, positions = zip(*pool.map(_simulate_segment, range(1, segment_count + 1)), strict=True)
            np.save(directory / "calls.npy", np.vstack(calls))
            np.save(
                directory / "pos.npy",
                np.concatenate([pos + 1 + SEGMENT_LENGTH_BP * index for index, pos in enumerate(positions)]),
            )
            moments = [
                PackedGenotypes(segment_calls, 2, POPULATION_SAMPLES.stop)
                .slice_samples(POPULATION_SAMPLES.start, POPULATION_SAMPLES.stop)
                .sum_moments()
                for segment_calls in calls
            ]
            call_counts, sums, sums_of_squares = np.hstack(moments)
            np.save(
                directory / "moments.npy",
                [sums / call_counts / 2, np.sqrt(sums_of_squares / call_counts - (sums / call_counts) ** 2)],
            )
        sites = pl.DataFrame(
            {"chrom": 1, "cm": 0, "pos": np.load(directory / "pos.npy"), "a1": "A", "a2": "G"}
        )
        genotypes = PackedGenotypes(
            np.load(directory / "calls.npy", mmap_mode="r"), 2, POPULATION_SAMPLES.stop
        )
        study = CoalescentStudy(directory, sites.with_columns(id=pl.format("rs{}", "pos")), genotypes)
        return SequencedPopulation(study, *np.load(directory / "moments.npy"))

    @property
    def pos(self) -> np.ndarray:
        return self.study.sites["pos"].to_numpy()

    @property
    def segments(self) -> list[slice]:
        """The variant rows of each independent segment."""
        boundaries = np.searchsorted(
            self.pos, np.arange(0, self.pos[-1] + SEGMENT_LENGTH_BP, SEGMENT_LENGTH_BP), "right"
        )
        return [slice(start, stop) for start, stop in pairwise(boundaries.tolist())]

    def _iter_standardised_chunks(self, segment: slice) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield rows and dosages of `segment` in chunks, scaled so that cross-products are correlations."""
        for start in range(segment.start, segment.stop, 250):
            rows = slice(start, min(start + 250, segment.stop))
            genotypes = self.study.genotypes.slice_samples(
                POPULATION_SAMPLES.start, POPULATION_SAMPLES.stop, rows
            )
            scale = (1 / (self.sd[rows, None] * np.sqrt(genotypes.sample_count))).astype(np.float32)
            yield rows, genotypes.to_centred_dosages(2 * self.frequency[rows]) * scale

    def _compute_scores(self, effects: np.ndarray, segment: slice) -> np.ndarray:
        return sum(
            effects[:, rows].astype(np.float32) @ x for rows, x in self._iter_standardised_chunks(segment)
        )

    def simulate_marginal_effects(self, effects: np.ndarray, seed: int) -> np.ndarray:
        """Return the standardised marginal effects of a GWAS for each row of `effects` (traits, variants)."""
        rng = np.random.default_rng([seed, 1])
        marginal_effects = np.zeros(effects.shape)
        for segment in self.segments:
            scores = self._compute_scores(effects, segment)
            scores += rng.normal(0, GWAS_SAMPLE_SIZE**-0.5, scores.shape).astype(np.float32)
            for rows, x in self._iter_standardised_chunks(segment):
                marginal_effects[:, rows] = scores @ x.T
        return marginal_effects

    def compute_h2(self, effects: np.ndarray) -> float:
        return float(
            sum(np.square(self._compute_scores(effects[None], segment)).sum() for segment in self.segments)
        )

    def compute_accuracy(
        self, fitted_effects: Sequence[np.ndarray], true_effects: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return R² as a fraction of h2, for each pair of `fitted_effects` and `true_effects`."""
        sums = np.zeros((3, len(fitted_effects)))
        stacked_effects = np.array([*fitted_effects, *true_effects], np.float32)
        for segment in self.segments:
            fitted_scores, true_scores = np.split(self._compute_scores(stacked_effects, segment), 2)
            sums += [
                (fitted_scores * true_scores).sum(axis=1),
                (fitted_scores**2).sum(axis=1),
                (true_scores**2).sum(axis=1),
            ]
        return sums[0] ** 2 / (sums[1] * sums[2])


def make_gwas_table(
    sites: pl.DataFrame,
    marginal_effects: np.ndarray,
    population: SequencedPopulation,
    rows: np.ndarray | slice = slice(None),
) -> pl.DataFrame:
    """Return summary statistics in fastGWA's format. `sites` repeats `rows` of the population's variants."""
    sd, frequency = (
        np.resize(values[rows], len(marginal_effects)) for values in (population.sd, population.frequency)
    )
    se = np.sqrt((1 - marginal_effects**2) / GWAS_SAMPLE_SIZE) / sd
    table = sites.select(CHR="chrom", SNP="id", POS="pos", A1="a1", A2="a2", N=GWAS_SAMPLE_SIZE)
    statistics = {
        "AF1": frequency,
        "BETA": marginal_effects / sd,
        "SE": se,
        "P": 2 * ndtr(-abs(marginal_effects / sd / se)),
    }
    return table.with_columns(
        pl.Series(name, values).round_sig_figs(6) for name, values in statistics.items()
    )
