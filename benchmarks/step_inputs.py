"""The input files of steps.py, from the generators of the other benchmarks. Each is generated once."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path

import answers
import gvcf
import numpy as np
import polars as pl
import published
import sumstats
from annotated import write_annotations
from association import write_traits
from batches import write_batch
from coalescent import CoalescentStudy
from cohorts import make_variant_table, write_bed, write_bgen, write_pgen, write_vcf, write_weights
from common import clear_directory
from europeans import EuropeanPopulation
from quality import write_families
from sequence import PANEL_SAMPLES, AnnotatedTrait, SequencedPopulation, make_gwas_table

from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE

TRAIT_COUNT = 4  # of the GWAS at sequence density
TUNING_VARIANT_COUNT = 16_384  # as in answers.write_catalog
_SEGMENT_COUNT = 2  # at sequence density, of about 12,600 variants each
_SCORED_VARIANT_COUNT = 256  # in the models whose scores are evaluated


def cache_directory(write_files: Callable[..., object]) -> Callable[..., Path]:
    """Turn a method that fills a directory into one that returns it, and fills it only if incomplete."""

    @wraps(write_files)
    def get_directory(inputs: "StepInputs", *sizes: object) -> Path:
        name = "_".join([write_files.__name__.removeprefix("write_"), *map(str, sizes)])
        directory = inputs.directory / name
        marker = directory.with_name(f"{name}.complete")
        if not marker.exists():
            print(f"Generating {directory}", flush=True)
            clear_directory(directory).mkdir(parents=True)
            write_files(inputs, directory, *sizes)
            marker.touch()
        return directory

    return get_directory


class StepInputs:
    """The files for `scale` times the default work, under `data_directory`."""

    def __init__(self, data_directory: Path, scale: float) -> None:
        self.data_directory = data_directory
        self.scale = scale
        self.directory = data_directory / "steps" / f"scale{scale:g}"
        self._population = EuropeanPopulation(data_directory)

    def scale_count(self, count: int, unit: int = 1) -> int:
        """Return `count` times the scale, as a positive multiple of `unit`."""
        return max(1, round(count * self.scale / unit)) * unit

    def scale_shape(self, sample_count: int, variant_count: int) -> tuple[int, int]:
        """Return both counts times the square root of the scale, as multiples of 1,024."""
        factor = self.scale**0.5 / 1024
        return max(1, round(sample_count * factor)) * 1024, max(1, round(variant_count * factor)) * 1024

    def write_hard_calls(self, sample_count: int, variant_count: int) -> Path:
        """Return the bed file, which other benchmarks share."""
        return write_bed(
            self.data_directory / f"{sample_count}x{variant_count}.bed", sample_count, variant_count
        )

    @cache_directory
    def write_genotypes(self, directory: Path, layout: str, sample_count: int, variant_count: int) -> None:
        shape = sample_count, variant_count
        if layout == "array":
            write_bed(
                directory / "genotypes.bed",
                *shape,
                EuropeanPopulation(self.data_directory, missing_rate=0.02, variant_stride=12),
            )
        elif layout == "families":
            write_families(directory / "genotypes.bed", *shape)
        else:
            writer = {"pgen": write_pgen, "bgen": write_bgen, "vcf": write_vcf}[layout]
            writer(directory / f"genotypes.{layout}", *shape, self._population)

    @cache_directory
    def write_batches(self, directory: Path, batch_count: int, sample_count: int, variant_count: int) -> None:
        """Write the first samples of the hard calls in `batch_count` batches of 1,000."""
        bed = self.write_hard_calls(sample_count, variant_count)
        for index in range(batch_count):
            samples = range(1000 * index, 1000 * (index + 1))
            write_batch(directory / f"batch{index}.bed", bed, variant_count, samples)

    @cache_directory
    def write_models(self, directory: Path, variant_count: int, model_count: int, term_count: int) -> None:
        write_weights(directory / "models.txt", variant_count, model_count, term_count)

    @cache_directory
    def write_catalog(self, directory: Path, variant_count: int, model_count: int) -> None:
        """Write models with a median of 150 variants, of which one in 200 is dense."""
        term_counts = np.random.default_rng(0).lognormal(np.log(150), 1.3, model_count)
        term_counts = term_counts.clip(5, variant_count // 10).astype(int)
        term_counts[::200] = variant_count
        for index, term_count in enumerate(term_counts):
            write_weights(directory / f"PGS{index}.txt", variant_count, 1, term_count, index)

    @cache_directory
    def write_phenotypes(self, directory: Path, sample_count: int) -> None:
        write_traits(directory, sample_count)

    @cache_directory
    def write_variant_list(self, directory: Path, variant_count: int, selected_count: int) -> None:
        ids = make_variant_table(variant_count).select("variant_id").head(selected_count)
        ids.write_csv(directory / "ids.txt", include_header=False)

    @cache_directory
    def write_reference(self, directory: Path, sample_count: int, variant_count: int) -> None:
        write_bed(directory / "reference.bed", sample_count, variant_count, self._population)
        labels = np.resize(["a", "b"], sample_count)
        answers.write_table(directory / "labels.tsv", group=labels)

    @cache_directory
    def write_gvcf(self, directory: Path, line_count: int) -> None:
        gvcf.write_inputs(directory, gvcf.LINE_COUNT, line_count / gvcf.LINE_COUNT)

    @cache_directory
    def write_sumstats(self, directory: Path, variant_count: int) -> None:
        sumstats.write_files(directory / "gwas.tsv.gz", directory / "cohort.bed", variant_count)

    @cache_directory
    def write_study(self, directory: Path, variant_count: int) -> None:
        """Write two panels, tuning and training samples, and a GWAS with its halves, at HapMap3's density."""
        study = CoalescentStudy.simulate(directory, variant_count, 20_000, 1, 2_500_000)
        _, trait = study.simulate_trait("2%", variant_count / 100_000, 1)
        samples = study.get_sample_slice("gwas")
        first_half = slice(samples.start, samples.start + 10_000)
        study.write_gwas("gwas", trait, samples)
        study.write_gwas("gwas_a", trait, first_half)
        study.write_gwas("gwas_b", trait, slice(first_half.stop, samples.stop))
        study.write_bed("panel_b", study.get_sample_slice("test"))
        study.write_bed("train", first_half)
        study.write_pheno("train", trait, first_half)
        study.write_pheno("tune", trait, study.get_sample_slice("tune"))

    @cache_directory
    def write_sequence_study(self, directory: Path, variant_count: int) -> None:
        """Write a panel, `TRAIT_COUNT` GWAS, and 24 annotations of the first, at sequence density."""
        source = self._simulate_sequence()
        rows = np.unique(np.linspace(0, len(source.pos) - 1, variant_count).astype(int))
        study = CoalescentStudy(directory, source.study.sites[rows], source.study.genotypes.select_rows(rows))
        population = SequencedPopulation(study, source.frequency[rows], source.sd[rows])
        study.write_bed("panel", PANEL_SAMPLES)
        traits = [AnnotatedTrait.simulate(population, 101 + index) for index in range(TRAIT_COUNT)]
        write_annotations(directory / "annotations.txt", study.sites, traits[0].annotations)
        effects = np.array([trait.effects for trait in traits])
        for index, marginal in enumerate(population.simulate_marginal_effects(effects, 101)):
            table = make_gwas_table(study.sites, marginal, population)
            table.write_csv(directory / f"gwas{index}.tsv", separator="\t")

    @cache_directory
    def write_published_panel(self, directory: Path, variant_count: int) -> None:
        published.write_study(directory, self._simulate_sequence(), variant_count, 1000, 100)

    @cache_directory
    def write_outcomes(self, directory: Path, sample_count: int, model_count: int, trait_count: int) -> None:
        """Write genotypes, models that share a signal, 10 covariates, and traits of each type."""
        rng = np.random.default_rng(0)
        write_bed(directory / "genotypes.bed", sample_count, _SCORED_VARIANT_COUNT, self._population)
        effects = rng.normal(size=_SCORED_VARIANT_COUNT)
        weights = {f"m{index}": effects + rng.normal(size=len(effects)) for index in range(model_count)}
        models = make_variant_table(len(effects)).hstack(pl.DataFrame(weights))
        models.write_csv(directory / "models.tsv", separator="\t")
        genetic_values = self._compute_genetic_values(effects, sample_count)
        liability = 0.4 * genetic_values + rng.normal(size=sample_count)
        onset = np.ceil(rng.exponential(50_000 * np.exp(-0.6 * genetic_values)))
        censoring_time = rng.integers(3000, 5500, sample_count)
        traits = {"y": liability, "case": 1 * (liability > np.quantile(liability, 0.9))}
        traits |= {"event": 1 * (onset <= censoring_time), "days": np.minimum(onset, censoring_time)}
        answers.write_table(directory / "pheno.tsv", **traits)
        covariates = {f"c{index}": rng.normal(size=sample_count) for index in range(9)}
        answers.write_table(directory / "covar.tsv", sex=rng.choice(["F", "M"], sample_count), **covariates)
        prevalences = 10 ** rng.uniform(-2, -0.7, trait_count)
        cases = {f"t{index}": np.int8(rng.random(sample_count) < p) for index, p in enumerate(prevalences)}
        answers.write_table(directory / "many.tsv", **cases)

    @cache_directory
    def write_tuning(self, directory: Path, sample_count: int, model_count: int) -> None:
        """Write the genotypes, the trait with 10 covariates, and the models for `combine`."""
        rng = np.random.default_rng(1)
        write_bed(directory / "genotypes.bed", sample_count, TUNING_VARIANT_COUNT, self._population)
        effects = rng.normal(size=TUNING_VARIANT_COUNT) * (rng.random(TUNING_VARIANT_COUNT) < 0.1)
        trait = self._compute_genetic_values(effects, sample_count) + rng.normal(0, 1.5, sample_count)
        answers.write_table(directory / "pheno.tsv", y=trait)
        covariates = {f"c{index}": rng.normal(size=sample_count) for index in range(10)}
        answers.write_table(directory / "covar.tsv", **covariates)
        answers.write_catalog(directory / "catalog", model_count, effects, rng)

    def _simulate_sequence(self) -> SequencedPopulation:
        return SequencedPopulation.simulate(self.data_directory / f"sequence{_SEGMENT_COUNT}", _SEGMENT_COUNT)

    def _compute_genetic_values(self, effects: np.ndarray, sample_count: int) -> np.ndarray:
        """Return the standardised scores of `effects` in the genotypes that `write_bed` writes."""
        values = np.zeros(sample_count)
        start = 0
        for region in self._population.list_regions(len(effects)):
            for dosages in self._population.iter_dosages(sample_count, region):
                float_dosages = np.where(dosages == MISSING_DOSAGE, 0, dosages) / np.float32(DOSAGE_SCALE)
                values += np.float32(effects[start : start + len(float_dosages)]) @ float_dosages
                start += len(float_dosages)
        return (values - values.mean()) / values.std()
