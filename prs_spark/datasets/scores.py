"""Polygenic scores, with one row per sample and model, and each model's variant match report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.base import (
    SAMPLE_COLUMNS,
    SITE_COLUMNS,
    TRAINING_HASH_COLUMNS,
    WITHDRAWN_LAYOUT,
    Dataset,
    TableAttribute,
)
from prs_spark.store.layout import BOOLEAN, DOUBLE, INT, LONG, STRING, RowSelection, TableLayout
from prs_spark.store.transaction import DatasetTransaction

# The version of the definitions of score, coverage and z. In version 1, a sample's values depended on the
# calls of the cohort's other samples.
SCORE_DEFINITION_VERSION = 2


@dataclass(frozen=True)
class ScoreSettings:
    """The settings that must be equal for existing and newly computed scores to be comparable."""

    ancestry: str | None  # the fingerprint of the ancestry dataset
    cohort: str  # the cohort's `identity`
    male_x: int  # the dosage of one X allele in a male
    all_variants: int  # the cohort's variant count with --all-variants, and otherwise 0
    frequencies: str | None  # a digest of the user-specified allele frequencies
    uncertainty: bool
    definition_version: int = 1


@dataclass(frozen=True)
class ScoresMetadata:
    models: list[str]  # the model names, by `model_index`
    samples: int  # the sample count
    settings: ScoreSettings
    problems: list[str]


class ScoresDataset(Dataset):
    """The polygenic scores of a cohort, as `score` returns them.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        scores: One row per sample and model, with the raw `score`, the ancestry-adjusted `z` and `percentile`
            if an ancestry dataset was used, and `coverage`, the variance-weighted call rate.
        uncertainty: The posterior SD of each score, if it was requested.
        matches: One row per model, with its counts of matched and excluded variants, and the fractions of its
            variants and of its variance that were matched.
        match_log: The outcome of matching individual variants, with the reason for each exclusion.
        seen: The hashed IDs of the models' GWAS, training and tuning samples, for detecting sample overlap.
        withdrawn: The hashed IDs of withdrawn participants.
    """

    kind = "scores"
    extend_option_hint = ", or --update for new samples and models"
    layouts: ClassVar = {
        "scores": TableLayout(
            {
                **SAMPLE_COLUMNS,
                "model_index": INT,
                "model": STRING,
                "score": DOUBLE,
                "z": DOUBLE,
                "percentile": DOUBLE,
            }
            | {"coverage": pa.float32()},
            skipping_columns=("sample", "model_index"),
            checksum_groups={
                "checksum": ("sample", "model_index", "score", "z", "percentile", "coverage"),
                "names_checksum": (*SAMPLE_COLUMNS, "model_index", "model"),
            },
        ),
        "uncertainty": TableLayout(
            {**SAMPLE_COLUMNS, "model_index": INT, "model": STRING, "sd": DOUBLE},
            skipping_columns=("sample", "model_index"),
        ),
        "matches": TableLayout(
            {"model": STRING, "model_index": INT, "problem": STRING, "variants": LONG, "matched": LONG}
            | {"swapped": LONG, "flipped": LONG, "by_id": LONG, "dropped": STRING}
            | {
                "variant_share": DOUBLE,
                "variance_share": DOUBLE,
                "fingerprint": STRING,
                "origin": LONG,
                "fit": STRING,
            }
        ),
        "match_log": TableLayout(
            {
                "model": STRING,
                "row": LONG,
                **SITE_COLUMNS,
                "weight": DOUBLE,
                "matched": BOOLEAN,
                "variant": INT,
                "matched_pos": LONG,
            }
            | dict.fromkeys(["swapped", "flipped", "by_id"], BOOLEAN)
            | {"reason": STRING, "model_key": INT},
            skipping_columns=("row", "model_key"),
        ),
        "seen": TableLayout({"origin": LONG, **TRAINING_HASH_COLUMNS}, partition_columns=("origin",)),
        "withdrawn": WITHDRAWN_LAYOUT,
    }

    scores = TableAttribute()
    uncertainty = TableAttribute()
    matches = TableAttribute()
    match_log = TableAttribute()
    seen = TableAttribute()
    withdrawn = TableAttribute()

    @cached_property
    def meta(self) -> ScoresMetadata:
        """The typed metadata of the dataset."""
        settings = ScoreSettings(**self.raw_metadata["settings"])
        fields: dict[str, Any] = self.raw_metadata | {"settings": settings}
        return ScoresMetadata(**fields)

    def read_samples(self) -> pl.DataFrame:
        """Return the `sample`, `fid` and `iid` of the scored samples, in cohort order."""
        # Every sample has a row for every model, so the first model's rows list them all.
        rows = self.read("scores", list(SAMPLE_COLUMNS), {"model_index": [0]}, self.meta.samples)
        return rows.sort("sample")

    def read_matches(self) -> list[dict[str, Any]]:
        """Return the variant match report of each model that was scored."""
        return self.read("matches").drop_nulls("model_index").to_dicts()

    def read_matrices(
        self, table_name: str, columns: Sequence[str], sample_indices: np.ndarray, model_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read columns of the `scores` or `uncertainty` table as dense matrices.

        Args:
            table_name: The table to read.
            columns: Its numeric columns to read.
            sample_indices: The `sample` values of consecutive samples of this dataset.
            model_indices: The sorted `model_index` values to read.

        Returns:
            Those of `model_indices` that have rows in the table, and the values as (columns, models,
            samples), with NaN for null.
        """
        selection: RowSelection = {
            "sample": range(sample_indices[0], sample_indices[-1] + 1),
            "model_index": model_indices,
        }
        expected_row_count = len(sample_indices) * len(model_indices) if table_name == "scores" else None
        rows = self.read(table_name, ["sample", "model_index", *columns], selection, expected_row_count)
        values, row_counts = pivot_to_matrices(
            rows.to_arrow().to_batches(), columns, sample_indices, model_indices
        )
        has_rows = row_counts > 0
        return model_indices[has_rows], values if has_rows.all() else values[:, has_rows]

    def summarise_coverage(self, write_id: int) -> pl.DataFrame:
        """Summarise the score rows that were written under `write_id`, with one row per `model_index`.

        `samples` counts the rows and `empty` the null scores. `least` and `mean` are the minimum and the mean
        coverage.
        """
        aggregates = self.io.summarise_columns(
            self.create_scan("scores", ["model_index", "score", "coverage"], {"part": [write_id]})
        )
        return aggregates.select(
            "model_index", samples="rows", empty="nulls_score", least="min_coverage", mean="mean_coverage"
        )


def pivot_to_matrices(
    batches: Iterable[pa.RecordBatch],
    columns: Sequence[str],
    sample_indices: np.ndarray,
    model_indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Pivot rows keyed by `sample` and `model_index` into one matrix for each of `columns`.

    `sample_indices` and `model_indices` must be sorted. Return the values as (columns, models, samples), with
    NaN where a value is null or absent, and the number of rows of each model.
    """
    values = np.full((len(columns), len(model_indices), len(sample_indices)), np.nan)
    row_counts = np.zeros(len(model_indices), int)
    for batch in batches:
        model_offsets = np.searchsorted(model_indices, batch["model_index"].to_numpy())
        sample_offsets = np.searchsorted(sample_indices, batch["sample"].to_numpy())
        row_counts += np.bincount(model_offsets, minlength=len(model_indices))
        for matrix, column in zip(values, columns, strict=True):
            matrix[model_offsets, sample_offsets] = batch[column].to_numpy(zero_copy_only=False)
    return values, row_counts


def drop_scores(
    transaction: DatasetTransaction[ScoresDataset],
    sample_indices: np.ndarray,
    new_model_indices: np.ndarray | None = None,
) -> None:
    """Rewrite the scores that `transaction` extends, without the samples `sample_indices`.

    `new_model_indices` has each stored model's new `model_index`, or -1 to drop the model. By default all
    models keep their indices.
    """
    assert transaction.base_dataset
    model_index_map = (
        np.arange(len(transaction.base_dataset.meta.models))
        if new_model_indices is None
        else new_model_indices
    )

    def reindex_and_filter(batch: pa.RecordBatch) -> pa.RecordBatch:
        model_indices = model_index_map.astype(np.int32)[batch["model_index"].to_numpy()]
        batch = batch.set_column(
            batch.schema.get_field_index("model_index"), "model_index", pa.array(model_indices)
        )
        return batch.filter((model_indices >= 0) & ~np.isin(batch["sample"].to_numpy(), sample_indices))

    for table_name in {"scores", "uncertainty"} & transaction.active_partitions.keys():
        del transaction.active_partitions[table_name]
        retained_rows = transaction.base_dataset.scan_in_tasks(table_name).map(reindex_and_filter)
        transaction.write_from_tasks(table_name, retained_rows, "none")
