"""A study on coalescent genotypes: separate GWAS, panel, tuning and test samples, and several traits."""

from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import msprime
import numpy as np
import polars as pl
from scipy.special import ndtri

from prs_spark import Dataset
from prs_spark.kernels.genotype_matrix import PackedGenotypes

CAUSAL_FRACTIONS_BY_TRAIT = {"0.2%": 0.002, "2%": 0.02, "30%": 0.3, "binary": 0.02}
SAMPLE_COUNTS_BY_GROUP = {"panel": 2000, "tune": 2000, "test": 4000}
PREVALENCE = 0.2

_VARIANT_SPACING_BP = 2500  # as in HapMap3
_DISTINCT_SEGMENT_COUNT = 4  # further segments repeat these
BED_BYTE_LOOKUP = (
    np.array([3, 2, 0, 1])[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3] @ [1, 4, 16, 64]
).astype(np.uint8)


def simulate_recombination_map(rng: np.random.Generator, length_bp: int) -> msprime.RateMap:
    """Return a recombination map in which hotspots of 2 kb account for 80% of the recombination."""
    hotspot_starts = (
        np.sort(rng.choice(np.arange(1, length_bp // 4000 - 1), length_bp // 60_000, replace=False)) * 4000
    )
    rates = np.full(2 * len(hotspot_starts) + 1, 2.4e-9)
    rates[1::2] = rng.exponential(2.9e-7, len(hotspot_starts))
    return msprime.RateMap(
        position=[0, *np.column_stack([hotspot_starts, hotspot_starts + 2000]).ravel(), length_bp], rate=rates
    )


def simulate_packed_calls(
    trees, rng: np.random.Generator, variant_count: int, seed: int, sample_sets: list
) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed calls and positions of `variant_count` mutations with MAF > 3% in any sample set."""
    trees = msprime.sim_mutations(trees, 8e-9, model=msprime.BinaryMutationModel(), random_seed=seed)
    allele_counts = trees.sample_count_stat(
        sample_sets,
        lambda x: x,
        len(sample_sets),
        windows="sites",
        span_normalise=False,
        polarised=True,
        strict=False,
    )
    common_indices = np.flatnonzero(
        (abs(allele_counts / list(map(len, sample_sets)) - 0.5) < 0.47).any(axis=1)
    )
    trees = trees.delete_sites(
        np.setdiff1d(np.arange(trees.num_sites), rng.choice(common_indices, variant_count, replace=False))
    )
    dosages = np.array(
        [
            (variant.genotypes[::2] + variant.genotypes[1::2]).astype(np.uint8) * 127
            for variant in trees.variants(copy=False)
        ]
    )
    return PackedGenotypes.from_dosages(dosages).data, trees.sites_position.astype(int)


def _simulate_segment(
    sample_count: int, length_bp: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the packed calls, base-pair positions and genetic positions (cM) of one segment."""
    rng = np.random.default_rng(seed)
    rates = simulate_recombination_map(rng, length_bp)
    trees = msprime.sim_ancestry(
        sample_count, population_size=10_000, recombination_rate=rates, random_seed=seed
    )
    calls, pos = simulate_packed_calls(trees, rng, length_bp // _VARIANT_SPACING_BP, seed, [trees.samples()])
    return calls, pos, 100 * rates.get_cumulative_mass(pos)


@dataclass(frozen=True)
class CoalescentStudy:
    directory: Path
    sites: pl.DataFrame
    genotypes: PackedGenotypes

    @staticmethod
    def simulate(
        directory: Path, variant_count: int, gwas_sample_count: int, seed: int, segment_length_bp: int
    ) -> "CoalescentStudy":
        """Simulate one chromosome of independent segments, or load it from `directory`.

        `segment_length_bp` bounds the range of LD. After the first `_DISTINCT_SEGMENT_COUNT` segments, each
        repeats an earlier one with its samples shuffled.
        """
        directory.mkdir(parents=True, exist_ok=True)
        sample_count = sum(SAMPLE_COUNTS_BY_GROUP.values()) + gwas_sample_count
        cache_path = directory / "genotypes.npz"
        if not cache_path.exists():
            segment_count, rng = (
                variant_count * _VARIANT_SPACING_BP // segment_length_bp,
                np.random.default_rng(seed),
            )
            seeds = [1 + 1000 * seed + index for index in range(min(segment_count, _DISTINCT_SEGMENT_COUNT))]
            with get_context("spawn").Pool() as pool:
                segments = pool.map(partial(_simulate_segment, sample_count, segment_length_bp), seeds)
            for index in range(len(seeds), segment_count):
                calls, *coordinates = segments[index % _DISTINCT_SEGMENT_COUNT]
                shuffled = PackedGenotypes(calls, 2, sample_count).select_samples(
                    rng.permutation(sample_count)
                )
                segments.append((shuffled.data, *coordinates))
            calls, pos, cm = zip(*segments, strict=True)
            segment_starts_cm = np.cumsum([0, *(positions[-1] + 0.01 for positions in cm)])
            np.savez(
                cache_path,
                calls=np.vstack(calls),
                pos=np.concatenate(
                    [positions + 1 + segment_length_bp * index for index, positions in enumerate(pos)]
                ),
                cm=np.concatenate(
                    [segment_cm + start for segment_cm, start in zip(cm, segment_starts_cm, strict=False)]
                ),
            )
        arrays = np.load(cache_path)
        sites = pl.DataFrame({"chrom": 1, "cm": arrays["cm"], "pos": arrays["pos"], "a1": "A", "a2": "G"})
        study = CoalescentStudy(
            directory,
            sites.with_columns(id=pl.format("rs{}", "pos")),
            PackedGenotypes(arrays["calls"], 2, sample_count),
        )
        for name in ("panel", "tune"):
            study.write_bed(name, study.get_sample_slice(name))
        return study

    def get_sample_slice(self, group: str) -> slice:
        boundaries = np.cumsum([0, *SAMPLE_COUNTS_BY_GROUP.values()]).tolist()
        if group == "gwas":
            return slice(boundaries[-1], self.genotypes.sample_count)
        return slice(*boundaries[list(SAMPLE_COUNTS_BY_GROUP).index(group) :][:2])

    def write_bed(self, name: str, sample_slice: slice) -> Path:
        path = self.directory / f"{name}.bed"
        path.write_bytes(
            b"\x6c\x1b\x01"
            + BED_BYTE_LOOKUP[
                self.genotypes.slice_samples(sample_slice.start, sample_slice.stop).data
            ].tobytes()
        )
        self.sites.select("chrom", "id", "cm", "pos", "a1", "a2").write_csv(
            path.with_suffix(".bim"), separator="\t", include_header=False
        )
        path.with_suffix(".fam").write_text(
            "".join(f"s{n} s{n} 0 0 0 -9\n" for n in range(sample_slice.start, sample_slice.stop))
        )
        return path

    def iter_centred_chunks(self, sample_slice: slice):
        """Yield the row slice and the centred dosages (variants, samples) of each 1,000 variants."""
        for start in range(0, len(self.genotypes), 1000):
            genotypes = self.genotypes.select_rows(slice(start, start + 1000)).slice_samples(
                sample_slice.start, sample_slice.stop
            )
            yield (
                slice(start, start + 1000),
                genotypes.to_centred_dosages(genotypes.sum_moments()[1] / genotypes.sample_count),
            )

    def compute_scores(self, weights: np.ndarray, sample_slice: slice) -> np.ndarray:
        return sum(
            weights[..., rows].astype(np.float32) @ x for rows, x in self.iter_centred_chunks(sample_slice)
        ).astype(float)

    def simulate_trait(self, trait_name: str, h2: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the genetic value and the phenotype of every sample."""
        rng = np.random.default_rng([seed, list(CAUSAL_FRACTIONS_BY_TRAIT).index(trait_name)])
        variant_count = len(self.genotypes)
        frequency = self.genotypes.sum_moments()[1] / (2 * self.genotypes.sample_count)
        effects = np.zeros(variant_count)
        causal_indices = rng.choice(
            variant_count, round(CAUSAL_FRACTIONS_BY_TRAIT[trait_name] * variant_count), replace=False
        )
        effects[causal_indices] = (
            rng.normal(size=len(causal_indices)) * (frequency * (1 - frequency))[causal_indices] ** -0.25
        )
        genetic_values = self.compute_scores(effects, slice(0, self.genotypes.sample_count))
        y = genetic_values * np.sqrt(h2) / genetic_values.std() + rng.normal(
            0, np.sqrt(1 - h2), len(genetic_values)
        )
        return genetic_values, (y > ndtri(1 - PREVALENCE)).astype(float) if trait_name == "binary" else y

    def write_gwas(self, name: str, y: np.ndarray, sample_slice: slice) -> Path:
        """Regress `y` on each variant in `sample_slice`, and write the summary statistics to `name`.tsv."""
        phenotypes, is_binary = y[sample_slice], len(set(y)) == 2
        centred, n = (phenotypes - phenotypes.mean()).astype(np.float32), len(phenotypes)
        sum_of_squares, cross_products = np.hstack(
            [(np.einsum("ij,ij->i", x, x), x @ centred) for _, x in self.iter_centred_chunks(sample_slice)]
        )
        is_polymorphic, sum_of_squares = sum_of_squares > 0, np.maximum(sum_of_squares, 1e-9)
        beta = cross_products / sum_of_squares
        se = np.sqrt((centred @ centred / sum_of_squares - beta**2) / (n - 2))
        if is_binary:  # the score test's estimate of the log odds
            beta, se, n = beta / phenotypes.var(), se / phenotypes.var(), 4 * n * phenotypes.var()
        table = self.sites.select(
            chromosome="chrom", base_pair_location="pos", effect_allele="a1", other_allele="a2"
        )
        effect = pl.Series("odds_ratio", np.exp(beta.astype(float))) if is_binary else pl.Series("beta", beta)
        path = self.directory / f"{name}.tsv"
        table.with_columns(effect, standard_error=se, n=n).filter(is_polymorphic).write_csv(
            path, separator="\t"
        )
        return path

    def write_pheno(self, name: str, y: np.ndarray, sample_slice: slice) -> Path:
        path = self.directory / f"{name}.tsv"
        ids = [f"s{index}" for index in range(sample_slice.start, sample_slice.stop)]
        pl.DataFrame({"IID": ids, "y": y[sample_slice]}).write_csv(path, separator="\t")
        return path

    def read_weights(self, weights_dataset: Dataset) -> np.ndarray:
        """Return the first model's weight at each of `sites`, with 0 where it has none."""
        rows, weights = weights_dataset.read("weights"), np.zeros(len(self.sites))
        weights[np.searchsorted(self.sites["pos"], rows["pos"])] = rows["weights"].list.first()
        return weights

    def compute_accuracy(
        self,
        weights_by_model: dict[str, np.ndarray],
        genetic_values: np.ndarray,
        sample_slice: slice | None = None,
    ) -> dict[str, float]:
        """Return each model's squared correlation with `genetic_values`, by default in the test samples."""
        sample_slice = sample_slice or self.get_sample_slice("test")
        scores = self.compute_scores(np.array(list(weights_by_model.values()), float), sample_slice)
        return {
            name: np.corrcoef(score, genetic_values[sample_slice])[0, 1] ** 2
            for name, score in zip(weights_by_model, scores, strict=True)
        }
