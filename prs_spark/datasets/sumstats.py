"""GWAS summary statistics. An imported GWAS has one trait, and `gwas` stores every trait that it tested."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from prs_spark.datasets.base import (
    REJECTED_ROW_COLUMNS,
    SITE_COLUMNS,
    TRAINING_HASH_COLUMNS,
    Dataset,
    TableAttribute,
)
from prs_spark.errors import require
from prs_spark.store.layout import DOUBLE, INT, LONG, STRING, TableLayout

GWAS_COMMAND_DIALECT = "prs-spark gwas"

_TRAIT_COLUMNS = {"trait_index": INT, "trait": STRING}


@dataclass(frozen=True)
class TraitMetadata:
    name: str | None  # None for an imported GWAS
    rows: int  # the number of retained rows
    log_odds: bool  # whether the effects are log odds ratios
    derived_se: bool  # SEs were derived from rounded effects and P values, so they imply imprecise SDs
    dialect: str
    effect_allele: str  # the name of the file's effect allele column
    n: int  # the GWAS sample size
    rejected: dict[str, int]  # row counts by reason
    notes: list[str]
    problems: list[str]
    samples: int | None  # the sample count of a `gwas` run, which also stores their ID hashes
    summary: dict[str, Any] | None = None  # this trait's summary, if the dataset has several traits

    @property
    def input_row_count(self) -> int:
        return self.rows + sum(self.rejected.values())


@dataclass(frozen=True)
class SumstatsMetadata:
    traits: list[TraitMetadata]


class SumstatsDataset(Dataset):
    """GWAS summary statistics, as `import_sumstats` and `gwas` return them.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        variants: One row per trait and variant, with its alleles, `beta`, `se`, `z`, `neg_log10_p`, sample
            size, effect allele frequency and INFO score.
        rejected: The input rows that failed validation, each with its file, line and reason.
        seen: The hashed IDs of the samples of a `gwas` run, for detecting sample overlap.
    """

    kind = "sumstats"
    layouts: ClassVar = {
        "variants": TableLayout(
            {**_TRAIT_COLUMNS, "row": LONG, "file": STRING, "line": LONG, **SITE_COLUMNS}
            | dict.fromkeys(["beta", "se", "z", "neg_log10_p", "n", "frequency", "info"], DOUBLE),
            partition_columns=("trait_index",),
            skipping_columns=("row",),
            row_index_column="row",
        ),
        "rejected": TableLayout(_TRAIT_COLUMNS | REJECTED_ROW_COLUMNS, partition_columns=("trait_index",)),
        "seen": TableLayout(
            {"trait_index": INT, **TRAINING_HASH_COLUMNS}, partition_columns=("trait_index",)
        ),
    }

    variants = TableAttribute()
    rejected = TableAttribute()
    seen = TableAttribute()

    @cached_property
    def meta(self) -> SumstatsMetadata:
        """The typed metadata of the dataset."""
        return SumstatsMetadata([TraitMetadata(**trait) for trait in self.raw_metadata["traits"]])

    @property
    def trait_metadata(self) -> TraitMetadata:
        """The metadata of the only trait of a dataset that `select_trait` returned."""
        (trait,) = self.meta.traits
        return trait

    def select_trait(
        self, trait_name: str | None, tuning_columns: Sequence[str] | None = None
    ) -> "SumstatsDataset":
        """Restrict the summary statistics to one trait.

        Args:
            trait_name: The trait to select. It may be None if the dataset has only one.
            tuning_columns: The columns of the tuning phenotype table, if `trait_name` also names one of them.

        Returns:
            A view of this dataset whose tables have only the rows of that trait.
        """
        trait_names = [trait.name for trait in self.meta.traits]
        if len(trait_names) == 1:
            gwas_trait_name = trait_names[0]
            require(
                _is_compatible_trait_name(gwas_trait_name, trait_name, tuning_columns),
                f"{self.label} is a GWAS of {gwas_trait_name}, not of {trait_name}. Specify --trait "
                f"{gwas_trait_name}, or the summary statistics of {trait_name}. To use it for another trait "
                "intentionally, export it and specify the file.",
            )
            return self
        unknown_trait_clause = f", and {trait_name} is not among them" if trait_name else ""
        require(
            trait_name in trait_names,
            f"{self.label} contains {len(trait_names)} traits{unknown_trait_clause}. Choose one with "
            f"--trait: {', '.join(map(str, trait_names[:30]))}",
        )
        trait_index = trait_names.index(trait_name)
        active_partitions = {
            table: partitions | {"trait_index": [trait_index]}
            for table, partitions in self.manifest.live.items()
        }
        metadata = {"traits": [self.raw_metadata["traits"][trait_index]]}
        manifest = replace(self.manifest, live=active_partitions, details=metadata)
        view = SumstatsDataset(self.io, self.location, manifest)
        view.summary = view.trait_metadata.summary or self.summary
        view.label = self.label
        return view


def _is_compatible_trait_name(
    gwas_trait_name: str | None, requested_name: str | None, tuning_columns: Sequence[str] | None
) -> bool:
    """Return whether a GWAS of `gwas_trait_name` may be used for the trait `requested_name`."""
    if (
        gwas_trait_name is None
        or requested_name is None
        or gwas_trait_name.casefold() == requested_name.casefold()
    ):
        return True
    # A tuning table without a column of the GWAS's name may call the same trait differently. If it has both
    # columns, they are different traits.
    return tuning_columns is not None and gwas_trait_name.casefold() not in map(str.casefold, tuning_columns)
