"""The input of a fit: one GWAS, several GWAS, or individual-level genotypes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from prs_spark.datasets.base import Dataset
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.summary_types import FitInputSummary
from prs_spark.datasets.sumstats import TraitMetadata
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.ldsc import LdscEstimate
from prs_spark.methods.core.training_data import TrainingData
from prs_spark.variants.keys import KEY_COLUMNS, VariantKeys

_ROWS_PER_READ = 1 << 19
SiteReader = Callable[[slice | np.ndarray], pl.DataFrame]  # returns KEY_COLUMNS of the indexed variants


@dataclass(frozen=True)
class CheckedStudy:
    """One GWAS of a fit, with the results of its checks against its LD panel."""

    label: str
    trait: TraitMetadata
    panel: LdPanel
    trait_sd: float
    heritability: LdscEstimate
    problems: list[str]
    ld_scores: np.ndarray | None = None  # of its variants in the fit


@dataclass(frozen=True)
class FitInput:
    """The data that a method fits, and what is needed to store and report the result."""

    method_input: AlignedGwas | TrainingData  # the first argument of the method's `fit`
    read_sites: SiteReader
    weight_scale: np.ndarray  # (variants,): converts the method's effects to per-allele weights
    build: str | None
    label: str
    input_datasets: list[Dataset]
    summary: FitInputSummary
    training_sample_hashes: list[pl.DataFrame]  # of the samples in the GWAS or training set
    studies: list[CheckedStudy] = field(default_factory=list)
    rejected_rows: list[Iterable[pl.DataFrame]] = field(default_factory=list)
    sd_plot_data: dict[str, list[Any]] = field(default_factory=dict)
    pooling_problems: list[str] = field(default_factory=list)  # apply only if all GWAS share their effects
    unverified_regions: dict[str, str] = field(default_factory=dict)  # as in `LoadedLdPanel`

    def read_keys(self) -> VariantKeys:
        """Read the keys of the fit's variants. They are not cached, since only tuning needs them."""
        keys = VariantKeys.allocate(len(self.weight_scale))
        for start in range(0, len(keys), _ROWS_PER_READ):
            row_slice = slice(start, start + _ROWS_PER_READ)
            keys[row_slice] = VariantKeys.from_frame(self.read_sites(row_slice))
        return keys


def create_site_reader(dataset: Dataset, variant_ids: np.ndarray) -> SiteReader:
    """Return a function that reads the sites of `variant_ids[indices]` from a cohort or an LD panel.

    `variant_ids` must be sorted.
    """
    return lambda indices: (
        dataset.read("variants", ["variant", *KEY_COLUMNS], {"variant": variant_ids[indices]})
        .sort("variant")
        .drop("variant")
    )
