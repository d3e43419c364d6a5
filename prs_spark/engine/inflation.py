"""The check of `gwas` for inflation by relatedness or stratification, on a subsample of the genotypes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.engine.subsampling import (
    HALF_GAP_BASES,
    MAX_SAMPLES,
    MAX_VARIANTS,
    MIN_HALF_VARIANTS,
    MIN_MAF,
    draw_subset,
    read_dosages,
)
from prs_spark.formats.phenotypes.reader import TraitValues
from prs_spark.stats.confounding import (
    MAX_CONFOUNDING,
    SampleStructure,
    compute_lambda_gc,
    estimate_structure,
)

_MIN_SAMPLE_OVERLAP = 0.9  # the Jaccard index of their samples at which two traits share an estimate


@dataclass(frozen=True)
class _StructureEstimate:
    """The population structure of the samples that have one trait, cached for traits of similar samples."""

    has_trait: np.ndarray  # by sample
    second_half_indices: np.ndarray  # indices of the GWAS's variants
    structure: SampleStructure


@dataclass
class InflationCheck:
    """Checks the traits of one GWAS. Genotypes are read only for a trait whose statistics are inflated."""

    cohort: CohortDataset
    samples: pl.DataFrame
    covariates: np.ndarray
    variant_ids: np.ndarray  # sorted
    _estimates: list[_StructureEstimate] = field(default_factory=list)

    def check_trait(
        self, trait: TraitValues, z: np.ndarray, frequency: np.ndarray
    ) -> tuple[float | None, list[str]]:
        """Return the mean chi² that confounding adds to `trait`, or None if not estimated, and any problems.

        `z` and `frequency` hold the z score and the allele frequency of each of `variant_ids`.
        """
        is_common = np.isfinite(z) & (abs(frequency - 0.5) <= 0.5 - MIN_MAF)
        if not is_common.any() or compute_lambda_gc(z[is_common]) <= 1 + MAX_CONFOUNDING:
            return None, []
        is_common &= self._sites["is_autosomal"].to_numpy()
        estimate = self._get_estimate(~np.isnan(trait.values), np.flatnonzero(is_common))
        if estimate is None:
            return None, []
        mean_chi2 = float(np.mean(z[is_common] ** 2, dtype=float))
        confounding = estimate.structure.estimate_confounding(mean_chi2, z[estimate.second_half_indices])
        if not estimate.structure.is_confounded(mean_chi2, confounding):
            return round(confounding, 3), []
        return round(confounding, 3), [
            f"The GWAS of {trait.name} is inflated by relatedness or population stratification: its mean "
            f"chi² is {mean_chi2:.2f}, of which {confounding:.2f} comes from correlation between unlinked "
            "variants and not from polygenicity. Its P values and standard errors are too small. Run `gwas` "
            "with --qc to exclude relatives and with ancestry PCs in --covar, or use a mixed-model GWAS "
            "such as REGENIE's."
        ]

    @cached_property
    def _sites(self) -> pl.DataFrame:
        sites = self.cohort.read("variants", ["variant", "chrom", "pos"], {"variant": self.variant_ids})
        return sites.sort("variant").select(
            pl.col("chrom").cast(pl.Categorical), "pos", is_autosomal=~pl.col("chrom").is_in(["X", "Y", "MT"])
        )

    def _get_estimate(self, has_trait: np.ndarray, common_indices: np.ndarray) -> _StructureEstimate | None:
        """Return the structure of the samples in `has_trait`, or None without enough unlinked variants."""
        for estimate in self._estimates:
            shared_count = (estimate.has_trait & has_trait).sum()
            if shared_count >= _MIN_SAMPLE_OVERLAP * (estimate.has_trait | has_trait).sum():
                return estimate
        if len(common_indices) < 2 * MIN_HALF_VARIANTS:
            return None
        halves = self._split_genome(draw_subset(common_indices, MAX_VARIANTS))
        if min(map(len, halves)) < MIN_HALF_VARIANTS:
            return None
        sample_indices = draw_subset(np.flatnonzero(has_trait), MAX_SAMPLES)
        variant_indices = np.union1d(*halves)
        dosages = read_dosages(self.cohort, self.samples[sample_indices], self.variant_ids[variant_indices])
        first_half, second_half = (dosages[np.searchsorted(variant_indices, half)] for half in halves)
        structure = estimate_structure(
            first_half, second_half, self.covariates[sample_indices], len(common_indices)
        )
        self._estimates.append(_StructureEstimate(has_trait, halves[1], structure))
        return self._estimates[-1]

    def _split_genome(self, variant_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split `variant_indices` at their median position, without those within the gap around it."""
        sites = self._sites[variant_indices]
        chromosome_ranks = sites["chrom"].cast(pl.String).rank("dense").cast(pl.Int64).to_numpy()
        coordinates = (chromosome_ranks << 32) + sites["pos"].to_numpy()
        offsets = coordinates - np.median(coordinates)
        return variant_indices[offsets < -HALF_GAP_BASES / 2], variant_indices[offsets > HALF_GAP_BASES / 2]
