"""GWAS: one regression per variant and trait, on a cohort's genotypes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
import polars as pl

from prs_spark.datasets import sample_hashes
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.summary_types import GwasSummary, MultiTraitGwasSummary
from prs_spark.datasets.sumstats import GWAS_COMMAND_DIALECT, SumstatsDataset, SumstatsMetadata, TraitMetadata
from prs_spark.engine.inflation import InflationCheck
from prs_spark.engine.phenotyped_cohort import flag_complete_cases
from prs_spark.errors import require
from prs_spark.formats.phenotypes.covariates import CovariateMatrix
from prs_spark.formats.phenotypes.reader import PhenotypeFiles, TraitValues
from prs_spark.planning import rates
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import MemmapAllocator, release_pages
from prs_spark.stats.confounding import compute_lambda_gc
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.stats.linear_gwas import RESULT_COLUMNS, LinearTests
from prs_spark.stats.logistic_gwas import LogisticTest
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.keys import KEY_COLUMNS

_MAX_PHENOTYPE_VALUES = 1 << 26  # samples x (traits + covariates), which every task holds


def run_gwas(
    transaction: DatasetTransaction[SumstatsDataset],
    cohort: CohortDataset,
    phenotypes: PhenotypeFiles,
    trait_names: list[str],
    keep: str | None,
    extract: str | None,
) -> SumstatsDataset:
    """Test each usable variant of `cohort` against each of `trait_names`, and commit the statistics.

    `keep` and `extract` are optional paths of lists that restrict the samples and the variants.
    """
    samples, traits, covariates = _read_phenotypes(cohort, phenotypes, trait_names, keep)
    variant_ids = cohort.select_usable_variants(extract)
    results = MemmapAllocator().zeros((len(traits), len(RESULT_COLUMNS), len(variant_ids)), np.float32)
    tester = _VariantTester(traits, covariates.values)
    scanner = ChunkScanner.from_cohort(cohort, samples)
    with track_task_progress(cohort.executor, "Testing variants"):
        for variant_slice, chunk_results in scanner.map_chunks(
            variant_ids,
            tester,
            len(traits) * len(RESULT_COLUMNS),
            tester.linear_tests.working_bytes_per_variant,
            tester.seconds_per_genotype,
        ):
            results[:, :, variant_slice] = chunk_results
            release_pages(results)
    tested_counts = np.array(
        [np.isfinite(trait_results[0]).sum() for trait_results in _iter_trait_results(results)]
    )
    require(
        tested_counts.all(),
        f"No variant of {cohort.label} is polymorphic among the samples with "
        f"{trait_names[tested_counts.argmin()]}. Check --keep and --extract.",
    )
    transaction.write(
        "variants", _iter_result_frames(cohort, variant_ids, trait_names, results, is_tested=True)
    )
    if tested_counts.min() < len(variant_ids):
        transaction.write(
            "rejected", _iter_result_frames(cohort, variant_ids, trait_names, results, is_tested=False)
        )
    hashed_samples = sample_hashes.hash_samples(samples, sample_hashes.GWAS_ROLE)
    hashes_by_trait = (
        hashed_samples.filter(~np.isnan(trait.values)).with_columns(trait_index=trait_index)
        for trait_index, trait in enumerate(traits)
    )
    transaction.write("seen", hashes_by_trait)
    for partition_values in transaction.active_partitions.values():
        partition_values["trait_index"] = list(range(len(traits)))
    inflation_check = InflationCheck(cohort, samples, covariates.values, variant_ids)
    trait_summaries = [
        _summarise_trait(trait, trait_results, covariates, inflation_check)
        for trait, trait_results in zip(traits, _iter_trait_results(results), strict=True)
    ]
    trait_metadata, summary_lines = zip(*trait_summaries, strict=True)
    multi_trait_summary: MultiTraitGwasSummary = {
        "variants": len(variant_ids),
        "traits": dict(zip(trait_names, summary_lines, strict=True)),
        "covariates": covariates.usage_by_column,
        "problems": [problem for metadata in trait_metadata for problem in metadata.problems],
    }
    return transaction.commit(
        build=cohort.build,
        metadata=SumstatsMetadata(list(trait_metadata)),
        summary={
            **(trait_metadata[0].summary if len(trait_metadata) == 1 else multi_trait_summary),
            **cohort.qc_filter_summary,
        },
        options={**asdict(phenotypes), "trait": trait_names, "keep": keep, "extract": extract},
        inputs=[cohort],
    )


def _iter_trait_results(results: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each trait's (`RESULT_COLUMNS`, variants) array, and release its mapped pages after use."""
    for trait_results in results:
        yield trait_results
        release_pages(results)


def _read_phenotypes(
    cohort: CohortDataset, phenotypes: PhenotypeFiles, trait_names: list[str], keep: str | None
) -> tuple[pl.DataFrame, list[TraitValues], CovariateMatrix]:
    """Return the samples that have every covariate and at least one trait, and their values of both."""
    samples = cohort.read_samples(keep)
    traits, covariates = phenotypes.read_traits_and_covariates(trait_names, samples)
    covariate_count = covariates.values.shape[1]
    require(
        len(samples) * (len(trait_names) + covariate_count) <= _MAX_PHENOTYPE_VALUES,
        f"With {len(samples):,} samples, a run takes {_MAX_PHENOTYPE_VALUES // len(samples)} traits and "
        f"covariates together, and this has {len(trait_names)} and {covariate_count}. Split the traits over "
        "several runs.",
    )
    is_used = np.any(
        [flag_complete_cases(phenotypes.pheno, trait, covariates.values) for trait in traits], axis=0
    )
    traits = [replace(trait, values=trait.values[is_used]) for trait in traits]
    return samples.filter(is_used), traits, replace(covariates, values=covariates.values[is_used])


class _VariantTester:
    """The task function of a GWAS: linear tests for continuous traits, and logistic tests for binary ones."""

    def __init__(self, traits: list[TraitValues], covariates: np.ndarray) -> None:
        self.binary_trait_mask = np.array([trait.is_binary for trait in traits])
        self.linear_tests = LinearTests([trait.values for trait in traits if not trait.is_binary], covariates)
        self.logistic_test_by_trait = {
            trait_index: LogisticTest.from_trait(trait.values, self.linear_tests.covariate_basis)
            for trait_index, trait in enumerate(traits)
            if trait.is_binary
        }

    @property
    def seconds_per_genotype(self) -> float:
        """The estimated time to test one genotype against all traits."""
        linear_seconds = rates.LINEAR_TEST_SECONDS * len(self.binary_trait_mask)
        logistic_seconds = rates.LOGISTIC_TEST_SECONDS * len(self.logistic_test_by_trait)
        return linear_seconds + logistic_seconds

    def __call__(self, chunk: GenotypeChunk) -> np.ndarray:
        """Return the test results (traits, `RESULT_COLUMNS`, variants) of `chunk`, as float32."""
        results = np.empty((len(self.binary_trait_mask), len(RESULT_COLUMNS), chunk.variant_count))
        results[~self.binary_trait_mask] = self.linear_tests(chunk).transpose(1, 0, 2)
        for trait_index, test in self.logistic_test_by_trait.items():
            results[trait_index] = test.prepare(self.linear_tests.covariate_basis)(chunk)
        return results.astype(np.float32)


def _iter_result_frames(
    cohort: CohortDataset,
    variant_ids: np.ndarray,
    trait_names: list[str],
    results: np.ndarray,
    is_tested: bool,
) -> Iterator[pl.DataFrame]:
    """Yield table rows by chunk and trait: variants with a finite beta if `is_tested`, else the others."""
    row_counts = np.zeros(len(trait_names), int)
    for start in range(0, len(variant_ids), 1 << 20):
        variant_slice = slice(start, start + (1 << 20))
        sites = cohort.read(
            "variants", ["variant", *KEY_COLUMNS, "info"], {"variant": variant_ids[variant_slice]}
        )
        sites = sites.sort("variant")
        for trait_index, trait_name in enumerate(trait_names):
            result_columns = dict(
                zip(RESULT_COLUMNS, results[trait_index, :, variant_slice].astype(np.float64), strict=True)
            )
            frame = sites.with_columns(
                **result_columns, trait=pl.lit(trait_name), trait_index=trait_index, file=None, line=None
            )
            frame = frame.filter(pl.col("beta").is_finite() == is_tested)
            yield frame.with_columns(
                row=pl.int_range(pl.len()) + int(row_counts[trait_index]),
                z=pl.col("beta") / pl.col("se"),
                reason=_REJECTION_REASON,
            )
            row_counts[trait_index] += len(frame)
            release_pages(results)


_REJECTION_REASON = (
    pl.when(pl.col("frequency").is_in([0.0, 1.0]))
    .then(pl.lit("does not vary"))
    .otherwise(pl.lit("too few calls, or determined by the covariates"))
)


def _summarise_trait(
    trait: TraitValues, results: np.ndarray, covariates: CovariateMatrix, inflation_check: InflationCheck
) -> tuple[TraitMetadata, str]:
    """Return the metadata of `trait`, and its line in the summary of a multi-trait GWAS."""
    beta, se, neg_log10_p, n, frequency = results
    is_tested = np.isfinite(beta)
    rejection_reasons = (
        pl.DataFrame({"frequency": frequency[~is_tested].astype(float)}).select(_REJECTION_REASON).to_series()
    )
    confounding, problems = inflation_check.check_trait(trait, beta / se, frequency)
    metadata = TraitMetadata(
        name=trait.name,
        rows=int(is_tested.sum()),
        log_odds=trait.is_binary,
        derived_se=False,
        dialect=GWAS_COMMAND_DIALECT,
        effect_allele="the cohort's",
        n=round(float(np.median(n[is_tested]))),
        rejected=dict(Counter(rejection_reasons)),
        notes=[],
        problems=problems,
        samples=int(np.isfinite(trait.values).sum()),
    )
    case_count = int(np.nansum(trait.values)) if trait.is_binary else None
    significant_count = int((neg_log10_p[is_tested] > -np.log10(5e-8)).sum())
    lambda_gc = round(compute_lambda_gc((beta / se)[is_tested]), 3)
    summary: GwasSummary = {
        "trait": metadata.name,
        "trait_used_as": trait.usage_description,
        "covariates": covariates.usage_by_column,
        "dialect": metadata.dialect,
        "effect_allele": metadata.effect_allele,
        "effects": "log odds" if trait.is_binary else "beta",
        "samples": metadata.samples,
        "cases": case_count,
        "n": metadata.n,
        "rows": metadata.input_row_count,
        "kept": metadata.rows,
        "rejected": metadata.rejected,
        "significant": significant_count,
        "lambda_gc": lambda_gc,
        "confounding": confounding,
        "notes": metadata.notes,
        "problems": metadata.problems,
    }
    sample_text = f"{metadata.samples:,} samples" + (
        "" if case_count is None else f" with {case_count:,} cases"
    )
    summary_line = (
        f"{sample_text}, {metadata.rows:,} variants, {significant_count:,} with P < 5e-8, "
        f"lambda GC {lambda_gc}"
    )
    return replace(metadata, summary=dict(summary)), summary_line
