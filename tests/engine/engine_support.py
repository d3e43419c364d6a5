"""Datasets for the engine's tests, imported by the engine's functions and not by commands."""

from support import write_bed

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.importers.genotype_sources import GenotypeOptions
from prs_spark.engine.importers.genotypes import import_genotype_files
from prs_spark.engine.importers.weights import WeightsOptions, import_scoring_files
from prs_spark.store.transaction import DatasetTransaction


def create_cohort(executor, directory, dosages, variants=None):
    """Import `dosages` (variants, samples) as a cohort in `directory`. The sample IDs are s0, s1, ..."""
    bed_path = write_bed(directory / "genotypes", dosages, variants)
    with DatasetTransaction(executor, directory / "cohort", CohortDataset) as transaction:
        return import_genotype_files(transaction, bed_path, GenotypeOptions())


def create_weights(executor, directory, *scoring_paths):
    """Import the scoring files at `scoring_paths` as a weights dataset in `directory`."""
    with DatasetTransaction(executor, directory / "weights", WeightsDataset) as transaction:
        return import_scoring_files(transaction, list(scoring_paths), WeightsOptions())
