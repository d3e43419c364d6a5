"""Simulation of a cohort, and of traits with known effects."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtri

from prs_spark.datasets import withdrawals
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.summary_types import WeightsSummary
from prs_spark.datasets.weights import (
    NULL_FIT_COLUMNS,
    NULL_POSTERIOR_COLUMNS,
    WeightMatrixMetadata,
    WeightsDataset,
    WeightsMetadata,
)
from prs_spark.engine.importers.genotype_sources import GenotypeOptions
from prs_spark.engine.importers.genotypes import import_batch
from prs_spark.engine.scoring.summation import ScoreSummation
from prs_spark.errors import require
from prs_spark.formats.genotypes.base import GenotypeFile, RecordRange
from prs_spark.formats.genotypes.call_filters import RemovedCalls
from prs_spark.formats.output import write_table
from prs_spark.formats.weights.reader import to_list_series
from prs_spark.kernels.genotype_codec import HARD_CALL_BITS
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.runtime.progress import track_task_progress
from prs_spark.scoring.terms import ScoreTerms
from prs_spark.simulation.population import VARIANTS_PER_REGION, PopulationModel
from prs_spark.store.transaction import DatasetTransaction

_SAMPLES_PER_RNG_STREAM = 32_768  # this many consecutive samples share one random stream
_VARIANT_SPACING_BP = 2500  # base pairs between variants, as in HapMap3
_CHROMOSOME_LENGTH = 250_000_000


@dataclass
class SimulatedGenotypeFile(GenotypeFile):
    """A `GenotypeFile` that simulates its genotypes, so that import tasks read it like any other."""

    population: PopulationModel
    sample_count: int
    chromosome_count: int
    path: str = "the simulation"
    holds_gil = False
    is_listed_in_tasks = False

    @property
    def ancestry_indices(self) -> np.ndarray:
        return np.arange(self.sample_count) % self.population.ancestries

    def read_samples(self) -> pl.DataFrame:
        ids = pl.format(f"s{self.population.seed}_{{}}", pl.int_range(1, self.sample_count + 1))
        return pl.select(fid=ids, iid=ids, sex=pl.lit(None, pl.Int32))

    def list_records(self, region: str | None) -> pl.DataFrame:
        """Return evenly spaced SNPs with random alleles, of which 70% are transitions."""
        variant_indices = np.arange(self.population.variants)
        variants_per_chromosome = (
            -(-self.population.region_count // self.chromosome_count) * VARIANTS_PER_REGION
        )
        bases = pl.Series(list("ACGT"))
        rng = np.random.default_rng([self.population.seed, 2])
        ref_codes = rng.integers(4, size=len(variant_indices))
        alt_codes = (ref_codes + rng.choice([1, 2, 3], len(variant_indices), p=[0.15, 0.7, 0.15])) % 4
        pos = (variant_indices % variants_per_chromosome + 1) * max(
            1, min(_VARIANT_SPACING_BP, _CHROMOSOME_LENGTH // variants_per_chromosome)
        )
        listing = pl.DataFrame(
            {
                "contig": variant_indices // variants_per_chromosome + 1,
                "pos": pos,
                "ref": bases.gather(ref_codes),
                "alt": bases.gather(alt_codes),
                "locator": variant_indices,
            }
        )
        return listing.with_columns(
            pl.col("contig").cast(pl.String), id=pl.format("sim{}", pl.col("locator") + 1)
        )

    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        start_variant = int(records.locators[0])
        stop_variant = int(records.locators[-1]) + 1
        ancestry_indices = self.ancestry_indices
        for region_index in range(
            start_variant // VARIANTS_PER_REGION, -(-stop_variant // VARIANTS_PER_REGION)
        ):
            sample_starts = range(0, self.sample_count, _SAMPLES_PER_RNG_STREAM)
            calls = np.hstack(
                [
                    self.population.simulate_calls(
                        region_index, stream_index, ancestry_indices[start : start + _SAMPLES_PER_RNG_STREAM]
                    )
                    for stream_index, start in enumerate(sample_starts)
                ]
            )
            calls = calls[
                max(0, start_variant - region_index * VARIANTS_PER_REGION) : stop_variant
                - region_index * VARIANTS_PER_REGION
            ]
            for start in range(0, len(calls), rows_per_chunk):
                yield PackedGenotypes(
                    calls[start : start + rows_per_chunk], HARD_CALL_BITS, self.sample_count
                )


def simulate_cohort(
    transaction: DatasetTransaction[CohortDataset], file: SimulatedGenotypeFile
) -> CohortDataset:
    """Import the simulated genotypes of `file` as a cohort, and commit it."""
    require(
        withdrawals.read_withdrawn_hashes(transaction.previous_dataset).is_empty(),
        f"{transaction.location.path} remembers withdrawn samples. Choose another --out for a simulation.",
    )
    return import_batch(transaction, [file], GenotypeOptions(), {"simulated": asdict(file.population)})


@dataclass(frozen=True)
class SimulatedTraits:
    """Simulated traits of a cohort, and the true effects of their causal variants."""

    cohort: CohortDataset
    options: dict[str, Any]
    causal_variant_ids: np.ndarray  # sorted
    weights: np.ndarray  # (causal variants, traits)
    values: np.ndarray  # (traits, samples), of variance 1

    @staticmethod
    def simulate(
        cohort: CohortDataset, h2: np.ndarray, polygenicity: np.ndarray, seed: int
    ) -> "SimulatedTraits":
        """Simulate one trait per element of `h2` (heritability) and `polygenicity` (causal fraction)."""
        options = {"h2": h2.tolist(), "polygenicity": polygenicity.tolist(), "seed": seed}
        with track_task_progress(cohort.executor, "Simulating traits"):
            return SimulatedTraits(cohort, options, *_simulate_traits(cohort, h2, polygenicity, seed))

    @property
    def trait_names(self) -> list[str]:
        return [f"trait{trait_index + 1}" for trait_index in range(len(self.values))]

    def write_phenotypes(self, path: str, file: SimulatedGenotypeFile, prevalence: float | None) -> None:
        """Write the traits to `path`. With a `prevalence`, they are made binary by a liability threshold."""
        values = self.values if prevalence is None else (self.values > ndtri(1 - prevalence)).astype(int)
        samples = file.read_samples().select(
            FID="fid", IID="iid", ancestry=pl.format("POP{}", pl.Series(file.ancestry_indices + 1))
        )
        write_table(path, [samples.with_columns(**dict(zip(self.trait_names, values, strict=True)))])

    def commit_weights(self, transaction: DatasetTransaction[WeightsDataset]) -> WeightsDataset:
        """Commit the true effects as a weights dataset with one model per trait."""
        matrix_metadata = WeightMatrixMetadata(len(self.causal_variant_ids), len(self.trait_names))
        sites = self.cohort.read("variants", where={"variant": self.causal_variant_ids}).sort("variant")
        weight_rows = sites.with_columns(
            source=0,
            row=pl.int_range(pl.len()),
            term=pl.lit("additive"),
            weights=to_list_series(self.weights),
            dosage_weights=None,
            **NULL_POSTERIOR_COLUMNS,
        )
        model_columns = {
            "name": self.trait_names,
            "source": 0,
            "element": range(matrix_metadata.models),
            "variants": matrix_metadata.rows,
        }
        transaction.write("weights", weight_rows)
        transaction.write(
            "models", pl.DataFrame(model_columns).with_columns(build=None, metadata=None, **NULL_FIT_COLUMNS)
        )
        summary: WeightsSummary = {"models": matrix_metadata.models, "variants": matrix_metadata.rows}
        return transaction.commit(
            build=None,
            metadata=WeightsMetadata([matrix_metadata]),
            summary=summary,
            options=self.options,
            inputs=[self.cohort],
        )


def broadcast_trait_parameters(h2: Sequence[float], polygenicity: Sequence[float]) -> tuple[np.ndarray, ...]:
    """Validate `h2` and `polygenicity`, and broadcast them to one value of each per trait."""
    heritabilities = np.ravel(h2)
    causal_fractions = np.ravel(polygenicity)
    require(
        ((heritabilities >= 0) & (heritabilities <= 1)).all()
        and ((causal_fractions > 0) & (causal_fractions <= 1)).all(),
        "--h2 and --polygenicity must lie between 0 and 1.",
    )
    require(
        1 in (len(heritabilities), len(causal_fractions)) or len(heritabilities) == len(causal_fractions),
        "Give --h2 and --polygenicity one value, or one per trait.",
    )
    return np.broadcast_arrays(heritabilities, causal_fractions)


def _simulate_traits(
    cohort: CohortDataset, h2: np.ndarray, polygenicity: np.ndarray, seed: int
) -> tuple[np.ndarray, ...]:
    """Draw causal variants and their effects, and add normal noise to the resulting genetic values.

    Returns:
        The sorted IDs of the causal variants, their weights (variants, traits), and the trait values (traits,
        samples), of variance 1.
    """
    variants = cohort.read_variants()
    samples = cohort.read_samples()
    frequency = cohort.read("variants", ["variant", "frequency"]).sort("variant")["frequency"].to_numpy()
    polymorphic_ids = np.flatnonzero((frequency > 0) & (frequency < 1))
    require(len(polymorphic_ids), "Every simulated variant is monomorphic. Increase --samples or --variants.")
    rng = np.random.default_rng([seed, 3])
    causal_ids_by_trait = [
        rng.choice(polymorphic_ids, max(1, round(causal_fraction * len(polymorphic_ids))), replace=False)
        for causal_fraction in polygenicity
    ]
    causal_ids = np.unique(np.concatenate(causal_ids_by_trait))
    weights = np.zeros((len(causal_ids), len(causal_ids_by_trait)))
    for trait_index, trait_causal_ids in enumerate(causal_ids_by_trait):
        # Rarer alleles have larger effects, though not so large that all explain the same variance.
        weights[np.searchsorted(causal_ids, trait_causal_ids), trait_index] = (
            rng.normal(size=len(trait_causal_ids))
            * (frequency[trait_causal_ids] * (1 - frequency[trait_causal_ids])) ** -0.25
        )
    summation = ScoreSummation(cohort, variants)
    coding = np.column_stack([np.tile([0.0, 1, 2], (len(causal_ids), 1)), 2 * frequency[causal_ids]])
    summation.add_terms(
        ScoreTerms(causal_ids.astype(np.int32), coding, weights, np.arange(len(causal_ids_by_trait)))
    )
    genetic_values = summation.collect_scores(samples, len(causal_ids_by_trait))
    scale_factors = np.sqrt(h2) / np.maximum(genetic_values.std(axis=1), 1e-12)
    genetic_values = (genetic_values - genetic_values.mean(axis=1, keepdims=True)) * scale_factors[:, None]
    return (
        causal_ids,
        weights * scale_factors,
        genetic_values + rng.normal(size=genetic_values.shape) * np.sqrt(1 - h2)[:, None],
    )
