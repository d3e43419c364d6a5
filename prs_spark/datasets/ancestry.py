"""A cohort's projection onto the principal components of a reference panel, and that reference."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from prs_spark.datasets.base import SAMPLE_COLUMNS, SITE_COLUMNS, WITHDRAWN_LAYOUT, Dataset, TableAttribute
from prs_spark.store.layout import BOOLEAN, DOUBLE, DOUBLE_LIST, STRING, TableLayout


@dataclass(frozen=True)
class AncestryMetadata:
    pcs: int  # the number of principal components
    variances: list[float]  # of each component
    reference: list[str]  # the path of the reference dataset, or of its files
    reference_build: str | None
    fingerprint: str  # a hash of the reference samples and the variants used


class AncestryDataset(Dataset):
    """The principal components and ancestry groups of a cohort, as `ancestry` returns them.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        samples: One row per cohort sample, with its PCs, its assigned `group` and the assignment probability.
        reference: One row per reference sample, with its group and PCs.
        loadings: One row per LD-pruned reference variant, with its allele frequency, its PC loadings, and
            whether it was matched in the cohort.
        withdrawn: The hashed IDs of withdrawn participants.
    """

    kind = "ancestry"
    layouts: ClassVar = {
        "samples": TableLayout(
            {**SAMPLE_COLUMNS, "group": STRING, "nearest": STRING, "probability": DOUBLE, "distance": DOUBLE}
            | {"called": DOUBLE, "pcs": DOUBLE_LIST}
        ),
        "reference": TableLayout({**SAMPLE_COLUMNS, "group": STRING, "pcs": DOUBLE_LIST}),
        "loadings": TableLayout(
            {**SITE_COLUMNS, "frequency": DOUBLE, "sd": DOUBLE, "loadings": DOUBLE_LIST, "used": BOOLEAN}
        ),
        "withdrawn": WITHDRAWN_LAYOUT,
    }

    samples = TableAttribute()
    reference = TableAttribute()
    loadings = TableAttribute()
    withdrawn = TableAttribute()

    @cached_property
    def meta(self) -> AncestryMetadata:
        """The typed metadata of the dataset."""
        return AncestryMetadata(**self.raw_metadata)

    def read_samples(self) -> pl.DataFrame:
        """Return the `samples` table in cohort order."""
        return self.read("samples").sort("sample")

    def get_pc_matrix(self, sample_rows: pl.DataFrame) -> np.ndarray:
        """Return the PCs of `sample_rows` as (samples, PCs), with NaN for a sample with too few calls."""
        return sample_rows.select(self.get_pc_expressions()).to_numpy()

    def get_pc_expressions(self) -> list[pl.Expr]:
        """Return expressions that expand the list column `pcs` into the columns PC1, PC2 and so on."""
        return [
            pl.col("pcs").list.get(pc_index, null_on_oob=True).alias(f"PC{pc_index + 1}")
            for pc_index in range(self.meta.pcs)
        ]


def count_samples_by_group(samples: pl.DataFrame) -> dict[str, int]:
    return dict(samples["group"].value_counts().sort("group").rows())
