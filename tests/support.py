"""Independent writers of input files, simulators, and Spark-free test doubles."""

import shutil
import subprocess
from collections import Counter

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyspark import cloudpickle
from scipy.special import expit

from prs_spark.datasets.shard_scan import scan_shards
from prs_spark.datasets.windows import ShardGenotypes, decode_genotype_rows, encode_genotype_rows
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.base import RecordRange
from prs_spark.formats.sites import normalise_sites
from prs_spark.formats.sumstats.effects import EffectConverter
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.methods.core.aligned_gwas import AlignedGwas, LdBlock, MarginalStatistics
from prs_spark.simulation.population import PopulationModel
from prs_spark.stats.genotype_chunk import GenotypeChunk, ShardSamples
from prs_spark.stats.regression import NullModel
from prs_spark.stats.significance import z_to_neg_log10_p
from prs_spark.variants.keys import VariantKeys
from prs_spark.variants.matching import VariantIndex

needs_plink2 = pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")


def run_command(*command):
    """Run an external `command`, and raise if it fails."""
    subprocess.run([str(argument) for argument in command], check=True, capture_output=True)


def write_delimited(path, *lines, separator="\t"):
    """Write space-separated `lines` with `separator` between fields, and return the path.

    A field "_" is written as empty. Metadata lines ("#key=value") are written unchanged.
    """
    rows = [
        line
        if line.startswith("#") and "=" in line
        else separator.join("" if field == "_" else field for field in line.split())
        for line in lines
    ]
    path.write_text("\n".join(rows) + "\n")
    return str(path)


def parse_sites(*rows):
    """Return normalised sites from `rows` of 'chrom pos id effect other [frequency]'; '.' is unknown."""
    fields = [[*row.split(), "nan"][:6] for row in rows]
    frame = pl.DataFrame(
        fields, ["chrom", "pos", "id", "effect_allele", "other_allele", "frequency"], orient="row"
    )
    return normalise_sites(frame).with_columns(pl.col("frequency").cast(pl.Float64))


def make_variant_keys(*rows):
    """Return the `VariantKeys` of `rows`, which are in the format of `parse_sites`."""
    return VariantKeys.from_frame(parse_sites(*rows))


def make_variant_index(*rows, site_indices=None, build=None):
    """Return a `VariantIndex` of `rows`. By default, each row is a separate site."""
    return VariantIndex(make_variant_keys(*rows), np.array(site_indices or range(len(rows)), np.int32), build)


def make_variant_table(variant_count, chrom="1", start_index=0):
    """Return A/G variants 1 kb apart, with consecutive IDs from rs{start_index + 1}."""
    indices = np.arange(start_index, start_index + variant_count)
    return pl.DataFrame(
        {
            "chrom": chrom,
            "pos": 1000 * (indices + 1),
            "id": [f"rs{index + 1}" for index in indices],
            "a1": "A",
            "a2": "G",
        }
    )


def simulate_dosages(rng, variant_count, sample_count, missing_rate=0.0):
    """Return independent hard calls, (variants, samples), with NaN for missing calls."""
    dosages = rng.binomial(
        2, rng.uniform(0.05, 0.95, (variant_count, 1)), (variant_count, sample_count)
    ).astype(float)
    dosages[rng.random(dosages.shape) < missing_rate] = np.nan
    return dosages


def simulate_linked_dosages(variant_count, sample_count, seed=0):
    """Return hard calls with LD, (variants, samples)."""
    population = PopulationModel(variant_count, min_maf=0.05, seed=seed)
    calls = np.concatenate(
        [
            population.simulate_calls(region_index, 0, np.zeros(sample_count))
            for region_index in range(population.region_count)
        ]
    )
    return PackedGenotypes(calls, 2, sample_count).to_float_dosages()


def pack_dosages(dosages):
    """Convert `dosages` (variants, samples) to `PackedGenotypes`."""
    return PackedGenotypes.from_dosages(
        np.where(np.isnan(dosages), 255, np.rint(dosages * 127)).astype(np.uint8)
    )


def simulate_shared_patterns(rng, variant_count, sample_count, missing_rate=0.0, fractional_rate=0.0):
    """Return dosages (variants, samples) in which samples share patterns within each 32-variant window.

    `fractional_rate` is the fraction of dosages to which noise is added.
    """
    pattern_count = max(1, sample_count // 5)
    patterns = rng.binomial(
        2, rng.uniform(0.02, 0.98, (variant_count, 1)), (variant_count, pattern_count)
    ).astype(float)
    patterns[rng.random(patterns.shape) < missing_rate] = np.nan
    pattern_indices = (
        (pattern_count * rng.random((-(-variant_count // 32), sample_count)) ** 2)
        .astype(int)
        .repeat(32, axis=0)
    )
    dosages = np.take_along_axis(patterns, pattern_indices[:variant_count], axis=1)
    dosage_noise = rng.integers(-63, 64, dosages.shape) * (rng.random(dosages.shape) < fractional_rate)
    return np.clip(127 * dosages + dosage_noise, 0, 254) / 127


def round_trip_genotypes(dosages, variant_indices=None, variants_per_chunk=512, compress=True):
    """Encode `dosages` as table rows, and return the list of `ShardGenotypes` that they decode to."""
    variant_indices = np.arange(len(dosages)) if variant_indices is None else variant_indices
    rows = pa.concat_batches(
        list(
            encode_genotype_rows([("1", ShardGenotypes(0, variant_indices, pack_dosages(dosages)))], compress)
        )
    )
    return list(decode_genotype_rows(rows, dosages.shape[1], variants_per_chunk))


def make_genotype_chunk(dosages, shard_size=100, unselected_sample_count=3):
    """Return a `GenotypeChunk` of `dosages` (variants, samples).

    Each shard also contains `unselected_sample_count` other samples, and has its variants in two fragments.
    """
    rng = np.random.default_rng(0)
    variant_count, sample_count = dosages.shape
    variant_indices = np.arange(variant_count)
    shards = []
    for start in range(0, sample_count, shard_size):
        selected_dosages = dosages[:, start : start + shard_size]
        selected_count = selected_dosages.shape[1]
        stored_count = selected_count + unselected_sample_count
        shard_dosages = simulate_dosages(rng, variant_count, stored_count, missing_rate=0.2)
        sample_offsets = np.sort(rng.choice(stored_count, selected_count, replace=False))
        shard_dosages[:, sample_offsets] = selected_dosages
        fragments = [
            (indices, pack_dosages(shard_dosages[indices]))
            for indices in (variant_indices[1::2], variant_indices[::2])
            if len(indices)
        ]
        samples = ShardSamples(slice(start, start + selected_count), sample_offsets, stored_count)
        shards.append((samples, fragments))
    return GenotypeChunk(variant_count, sample_count, shards)


def standardise_dosages(dosages):
    """Scale each variant (row) of `dosages` to mean 0 and variance 1."""
    return (dosages - dosages.mean(axis=1, keepdims=True)) / dosages.std(axis=1, keepdims=True)


def impute_mean(dosages):
    """Replace each NaN in `dosages` with the mean of its variant (row)."""
    return np.where(np.isnan(dosages), np.nanmean(dosages, axis=1, keepdims=True), dosages)


def write_bed(prefix, dosages, variants=None, sample_ids=None, sexes=None):
    """Write a PLINK 1 fileset, and return the path of its .bed file.

    `dosages` (variants, samples) count the allele a1. A sample ID may be 'FID IID'.
    """
    dosages = np.array(dosages, float)
    variants = make_variant_table(len(dosages)) if variants is None else variants
    sample_ids = [f"s{index}" for index in range(dosages.shape[1])] if sample_ids is None else sample_ids
    codes = np.select([dosages == 2, dosages == 1, dosages == 0], [0, 2, 3], 1)
    codes = np.pad(codes, ((0, 0), (0, -len(sample_ids) % 4))).reshape(len(dosages), -1, 4)
    with open(f"{prefix}.bed", "wb") as file:
        file.write(b"\x6c\x1b\x01" + (codes @ [1, 4, 16, 64]).astype(np.uint8).tobytes())
    variants.select("chrom", "id", pl.lit(0), "pos", "a1", "a2").write_csv(
        f"{prefix}.bim", separator="\t", include_header=False
    )
    with open(f"{prefix}.fam", "w") as file:
        for sample_id, sex in zip(sample_ids, sexes or [0] * len(sample_ids), strict=True):
            file.write(f"{sample_id if ' ' in sample_id else f'{sample_id} {sample_id}'} 0 0 {sex} -9\n")
    return f"{prefix}.bed"


def write_vcf(path, sample_ids, *records):
    """Write a VCF from `records` of 'chrom pos id ref alt format call...' and the string `sample_ids`."""
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={contig}>" for contig in dict.fromkeys(record.split()[0] for record in records)),
    ]
    lines += [
        f'##FORMAT=<ID={key},Number={number},Type={value_type},Description="">'
        for key, number, value_type in [("GT", 1, "String"), ("DS", "A", "Float"), ("GP", "G", "Float")]
    ]
    lines.append(f"#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT {sample_ids}")
    return write_delimited(
        path, *lines, *(" ".join([*record.split()[:5], ". . .", *record.split()[5:]]) for record in records)
    )


def write_weights(path, variants, weights, **extra_columns):
    """Write a scoring file in PGS Catalog format, with a1 as the effect allele, and return its path."""
    frame = variants.select(
        rsID="id", chr_name="chrom", chr_position="pos", effect_allele="a1", other_allele="a2"
    )
    frame.with_columns(effect_weight=pl.Series(weights, dtype=pl.Float64), **extra_columns).write_csv(
        path, separator="\t"
    )
    return str(path)


def write_pheno(path, sample_ids=None, **columns):
    """Write a phenotype file of `columns`, and return its path. Sample IDs default to s0, s1 and so on."""
    sample_ids = sample_ids or [f"s{index}" for index in range(len(next(iter(columns.values()))))]
    pl.DataFrame({"FID": sample_ids, "IID": sample_ids, **columns}).fill_nan(None).write_csv(
        path, separator="\t", null_value="NA"
    )
    return str(path)


def compute_marginal_effects(dosages, y):
    """Return the slope and standard error of the regression of the trait `y` on each variant."""
    x, y = dosages - dosages.mean(axis=1, keepdims=True), y - y.mean()
    sum_of_squares = (x**2).sum(axis=1)
    beta = x @ y / sum_of_squares
    return beta, np.sqrt((y @ y / sum_of_squares - beta**2) / (len(y) - 2))


def write_gwas(path, variants, beta, se, n):
    """Write summary statistics in GWAS-SSF format, with `n` as the sample size, and return the path."""
    frame = variants.select(
        chromosome="chrom", base_pair_location="pos", effect_allele="a1", other_allele="a2", rsid="id"
    )
    frame.with_columns(beta=beta, standard_error=se, n=n).write_csv(path, separator="\t")
    return str(path)


def read_score_matrix(scores):
    """Return the scores of the dataset `scores` as a (models, samples) array."""
    frame = scores.read("scores").sort("model_index", "sample")
    return frame["score"].to_numpy().reshape(len(scores.raw_metadata["models"]), -1)


def read_cohort_dosages(cohort):
    """Return all dosages of `cohort`, (variants, samples)."""
    samples = cohort.read_samples()
    dosages = np.full((cohort.meta.variants, len(samples)), np.nan)
    for chunk in scan_shards(cohort, np.arange(len(dosages)), list(cohort.meta.shard_sizes)).collect():
        sample_indices = np.flatnonzero(samples["shard"] == chunk.shard_id)
        dosages[np.ix_(chunk.variant_indices, sample_indices)] = (
            chunk.genotypes.to_dense().to_float_dosages()[:, samples["slot"][sample_indices]]
        )
    return dosages


def read_genotype_file(path, sample_path=None, field=None):
    """Return the record listing and the dosages (variants, samples) of the genotype file at `path`."""
    (file,) = open_genotypes([str(path)], sample_path and str(sample_path), field)
    listings, dosage_chunks = [], []
    for region in file.list_regions():
        listing = file.list_records(region)
        alt_counts = listing["alt"].str.count_matches(",").to_numpy() + 1
        records = RecordRange(
            listing["locator"].to_numpy(),
            alt_counts,
            listing["contig"][0],
            listing["pos"][0],
            listing["pos"][-1],
        )
        listings.append(listing)
        dosage_chunks += [
            genotypes.to_float_dosages() for genotypes in file.read_genotypes(records, 64, Counter())
        ]
    return pl.concat(listings), np.concatenate(dosage_chunks)


def read_sumstats(path, column=None, n=None, case_count=None, control_count=None):
    """Return the converted rows of the GWAS file at `path`, its `SumstatsFile` and its `EffectConverter`."""
    file = SumstatsFile.open(str(path), column or {})
    rows = pl.concat(file.iter_chunks())
    converter = EffectConverter.from_file(file, n, case_count, control_count)
    converter.infer_parameters(file.path, rows.filter(pl.col("reason").is_null()))
    return converter.convert_rows(rows), file, converter


class InMemoryBlockRunner:
    """An in-process block runner over `blocks`, a list of LD matrices. `full_ld` has cross-block LD."""

    def __init__(self, blocks, full_ld=None):
        self.blocks = blocks
        self.full_ld = full_ld
        self.boundaries = np.cumsum([0, *map(len, blocks)])

    def __call__(self, request):
        cloudpickle.dumps(request.function)  # must be serialisable for Spark tasks
        for block_index, row_slice in request.get_rows_by_block().items():
            marginals = request.marginals[row_slice]
            row_indices = marginals.variant_ids - self.boundaries[block_index]
            ld = np.ascontiguousarray(self.blocks[block_index][np.ix_(row_indices, row_indices)], np.float32)
            variant_data = None if request.variant_data is None else request.variant_data[row_slice]
            annotations = request.annotations and request.annotations.get_standardised_values(
                marginals.variant_ids
            )
            yield (
                row_slice,
                request.function(LdBlock(block_index, ld, marginals, variant_data, annotations=annotations)),
            )

    def get_cross_block_links(self, marginals, min_r2):
        r = self.full_ld[np.ix_(marginals.variant_ids, marginals.variant_ids)]
        first_indices, second_indices = np.nonzero(
            (r**2 > min_r2) & (marginals.block_indices[:, None] < marginals.block_indices)
        )
        return first_indices, second_indices, r[first_indices, second_indices]


class DenseTuningCohort:
    """A tuning cohort of standardised genotypes (variants, samples)."""

    def __init__(self, x, y, is_binary=False):
        self.x = x
        self.null_model = NullModel.from_trait(y, np.empty((len(y), 0)), is_binary)

    def score_effects(self, effects):
        return effects.T @ self.x

    def score_terms(self, row_indices, effects, model_indices, model_count):
        dense = np.zeros((len(self.x), model_count))
        dense[row_indices, model_indices] = effects
        return self.score_effects(dense)


def make_aligned_gwas(ld_blocks, b, n, full_ld=None, frequency=0.3, **settings):
    """Return an `AlignedGwas` of standardised marginal effects `b` and sample sizes `n` on `ld_blocks`."""
    variant_count = len(b)
    n, frequency = (
        np.broadcast_to(np.array(values, float), variant_count).copy() for values in (n, frequency)
    )
    coordinates = (
        np.repeat(np.arange(len(ld_blocks)), list(map(len, ld_blocks))),
        np.zeros(variant_count, int),
        2000 * np.arange(variant_count),
    )
    significance_columns = (z_to_neg_log10_p(np.array(b) * np.sqrt(n)), np.full(variant_count, np.nan))
    marginals = MarginalStatistics(
        np.arange(variant_count),
        *coordinates,
        np.array(b, float),
        n,
        np.ones(variant_count),
        frequency,
        *significance_columns,
    )
    return AlignedGwas(
        marginals, InMemoryBlockRunner(ld_blocks, full_ld), **({"panel_sample_count": 2000} | settings)
    )


def simulate_scored_samples(seed, sample_count, is_binary):
    """Return scores (2, samples), covariates (samples, 2) and a trait. The first score is more accurate."""
    rng = np.random.default_rng(seed)
    genetic_values = rng.normal(size=sample_count)
    covariates = rng.normal(size=(sample_count, 2))
    scores = 50 + 3 * (
        genetic_values + 0.3 * covariates[:, 0] + rng.normal(size=(2, sample_count)) * [[0.5], [1]]
    )
    linear_predictor = 0.6 * genetic_values + 0.8 * covariates[:, 0]
    return (
        scores,
        covariates,
        1.0 * (rng.random(sample_count) < expit(linear_predictor - 1))
        if is_binary
        else linear_predictor + rng.normal(size=sample_count),
    )


def simulate_drifted_frequencies(rng, variant_count, fst, group_count=3):
    """Return allele frequencies (variants, groups) under the Balding-Nichols model with the given `fst`."""
    ancestral_frequencies = rng.uniform(0.15, 0.85, (variant_count, 1)) * np.ones(group_count)
    return rng.beta(ancestral_frequencies * (1 - fst) / fst, (1 - ancestral_frequencies) * (1 - fst) / fst)
