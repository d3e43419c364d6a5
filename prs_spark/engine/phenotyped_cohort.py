"""The samples of a cohort that have a trait and every covariate."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.summary_types import PhenotypeSummary
from prs_spark.errors import require
from prs_spark.formats.phenotypes.reader import PhenotypeFiles, TraitValues
from prs_spark.stats.regression import NullModel

_MIN_SAMPLES = 10


@dataclass(frozen=True)
class PhenotypedCohort:
    """A cohort's complete cases for one trait."""

    cohort: CohortDataset
    samples: pl.DataFrame
    trait: TraitValues
    covariates: np.ndarray
    covariate_summary: dict[str, str]  # how each covariate was used

    @staticmethod
    def read(
        cohort: CohortDataset, phenotype_files: PhenotypeFiles, trait_name: str, keep: str | None
    ) -> "PhenotypedCohort":
        """Read `trait_name` and the covariates of `cohort`, restricted to the sample list `keep` if given."""
        samples = cohort.read_samples(keep)
        (trait,), covariates = phenotype_files.read_traits_and_covariates([trait_name], samples)
        is_complete = flag_complete_cases(phenotype_files.pheno, trait, covariates.values)
        return PhenotypedCohort(
            cohort,
            samples.filter(is_complete),
            replace(trait, values=trait.values[is_complete]),
            covariates.values[is_complete],
            covariates.usage_by_column,
        )

    @property
    def summary(self) -> PhenotypeSummary:
        return {
            "trait_used_as": self.trait.usage_description,
            "covariates": self.covariate_summary,
            **self.cohort.qc_filter_summary,
        }

    def drop_samples(self, excluded_mask: np.ndarray) -> "PhenotypedCohort":
        retained_mask = ~excluded_mask
        trait = replace(self.trait, values=self.trait.values[retained_mask])
        return replace(
            self,
            samples=self.samples.filter(retained_mask),
            trait=trait,
            covariates=self.covariates[retained_mask],
        )

    def fit_null_model(self) -> NullModel:
        return NullModel.from_trait(self.trait.values, self.covariates, self.trait.is_binary)


def flag_complete_cases(phenotype_path: str, trait: TraitValues, covariates: np.ndarray) -> np.ndarray:
    """Flag the samples that have `trait` and all `covariates` (samples, covariates).

    Raise `InputError` if they are too few, if the trait is constant, or if the covariates determine it.
    """
    is_complete = ~np.isnan(trait.values) & ~np.isnan(covariates).any(axis=1)
    require(
        is_complete.sum() >= covariates.shape[1] + _MIN_SAMPLES and np.ptp(trait.values[is_complete]) > 0,
        f"{phenotype_path}: only {is_complete.sum()} of the cohort's samples have {trait.name} and every "
        "covariate, which is too few. Check the IDs and the missing values.",
    )
    trait_values = trait.values[is_complete]
    design_matrix = covariates[is_complete]
    require(
        NullModel.from_trait(trait_values, design_matrix, is_binary=False).residuals.var()
        > 1e-10 * trait_values.var(),
        f"The covariates determine {trait.name} entirely, so the trait must be among them. Name the "
        "others with --covar-name.",
    )
    return is_complete
