"""The weights of polygenic models. Models that share a variant list, as in one file, form a weight matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType
from typing import Any, ClassVar

import polars as pl

from prs_spark.datasets.base import (
    REJECTED_ROW_COLUMNS,
    SITE_COLUMNS,
    TRAINING_HASH_COLUMNS,
    Dataset,
    TableAttribute,
)
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.store.layout import BOOLEAN, DOUBLE, DOUBLE_LIST, INT, LONG, STRING, TableLayout

MAX_VALUES_PER_READ = 1 << 21
_ROW_OVERHEAD_VALUES = 12  # the size of a row's other columns, as an equivalent number of weights

_TERM_COLUMNS = ("source", "row", *SITE_COLUMNS, "frequency", "term", "weights", "dosage_weights")

# Null defaults for the columns of `weights` and of `models` that only some fits have.
NULL_POSTERIOR_COLUMNS: dict[str, Any] = dict.fromkeys(["posterior_sd", "inclusion", "draws"])
NULL_FIT_COLUMNS: dict[str, Any] = dict.fromkeys(
    ["method", "options", "converged", "retried_blocks", "metric", "tuning"]
)


@dataclass(frozen=True)
class WeightMatrixMetadata:
    """The dimensions of a stored weight matrix."""

    rows: int
    models: int
    draws: int = 0  # the number of posterior draws, which only a single-model matrix has


@dataclass(frozen=True)
class MatrixRowRange:
    """Consecutive rows of a weight matrix."""

    matrix_index: int
    row_indices: range  # values of the `row` column, which counts across all matrices of the dataset
    model_count: int

    def __getitem__(self, row_slice: slice) -> "MatrixRowRange":
        return replace(self, row_indices=self.row_indices[row_slice])


@dataclass(frozen=True)
class FitRecord:
    """The statistics, summary and figure data of the fit that produced a weight matrix."""

    model: str
    fit: FitStatistics
    summary: dict[str, Any]
    figures: dict[str, Any]


@dataclass(frozen=True)
class WeightsMetadata:
    sources: list[WeightMatrixMetadata]  # one per weight matrix
    fit: FitStatistics | None = None  # set if `fit` or `combine` produced the weights
    figures: dict[str, Any] | None = None  # the figure data of that fit
    traits: list[FitRecord] = field(
        default_factory=list
    )  # one per matrix; replaces both in a multi-trait fit

    @property
    def row_ranges(self) -> list[MatrixRowRange]:
        """The rows of each weight matrix in the `weights` table."""
        stops = accumulate(matrix.rows for matrix in self.sources)
        return [
            MatrixRowRange(matrix_index, range(stop - matrix.rows, stop), matrix.models)
            for matrix_index, (matrix, stop) in enumerate(zip(self.sources, stops, strict=True))
        ]


WeightRowReader = Callable[[list[str], range], pl.DataFrame]  # reads columns of a range of `weights` rows


def iter_row_range_frames(
    read_rows: WeightRowReader, row_ranges: Sequence[MatrixRowRange], columns: list[str]
) -> Iterator[tuple[pl.DataFrame, list[tuple[int, slice]]]]:
    """Read `columns` of `row_ranges` in order, with at most about `MAX_VALUES_PER_READ` values per read.

    Large ranges are split, and small adjacent ranges share a read.

    Yields:
        A frame sorted by `row`, and for each range in it, its index in `row_ranges` and its slice of the
        frame.
    """
    chunks_by_read: list[list[tuple[int, MatrixRowRange]]] = []
    value_count = 0
    next_row = None
    for range_index, row_range in enumerate(row_ranges):
        values_per_row = row_range.model_count + _ROW_OVERHEAD_VALUES
        rows_per_read = max(1, MAX_VALUES_PER_READ // values_per_row)
        for start in range(0, len(row_range.row_indices), rows_per_read):
            chunk = row_range[start : start + rows_per_read]
            value_count += len(chunk.row_indices) * values_per_row
            if value_count > MAX_VALUES_PER_READ or chunk.row_indices.start != next_row:
                chunks_by_read.append([])
                value_count = len(chunk.row_indices) * values_per_row
            chunks_by_read[-1].append((range_index, chunk))
            next_row = chunk.row_indices.stop
    for indexed_chunks in chunks_by_read:
        (_, first_chunk), (_, last_chunk) = indexed_chunks[0], indexed_chunks[-1]
        first_row = first_chunk.row_indices.start
        frame = read_rows(["row", *columns], range(first_row, last_chunk.row_indices.stop))
        range_slices = [
            (range_index, slice(chunk.row_indices.start - first_row, chunk.row_indices.stop - first_row))
            for range_index, chunk in indexed_chunks
        ]
        yield frame if frame["row"].is_sorted() else frame.sort("row"), range_slices


class WeightsDataset(Dataset):
    """The weights of polygenic models, as `import_weights`, `fit` and `combine` return them.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        models: One row per model or tuning candidate, with its name, variant count, genome build, method and
            options. `source` and `element` are its weight matrix and its column in that matrix.
        weights: One row per weight matrix and variant. Its `weights` array has each model's weight per copy
            of the effect allele.
        enrichment: The heritability enrichment of each annotation, with a 95% credible interval.
        contributions: The coefficient and variance fraction of each component of a combined model.
        rejected: The GWAS rows that the fit excluded, each with its reason.
        seen: The hashed IDs of the GWAS, training and tuning samples, for detecting sample overlap.
    """

    kind = "weights"
    layouts: ClassVar = {
        "models": TableLayout(
            {"name": STRING, "source": INT, "element": INT, "variants": LONG, "build": STRING}
            | {"method": STRING, "options": STRING, "converged": BOOLEAN, "retried_blocks": INT}
            | {"metric": STRING, "tuning": DOUBLE, "metadata": STRING}
        ),
        "weights": TableLayout(
            {"source": INT, "row": LONG, **SITE_COLUMNS, "frequency": DOUBLE, "term": STRING}
            | dict.fromkeys(["weights", "dosage_weights", "posterior_sd", "inclusion", "draws"], DOUBLE_LIST),
            skipping_columns=("source", "row"),
            row_index_column="row",
            checksum_groups={
                "checksum": _TERM_COLUMNS,
                "posterior_checksum": ("row", "posterior_sd", "inclusion", "draws"),
            },
        ),
        "enrichment": TableLayout(
            {"model": STRING, "annotation": STRING}
            | dict.fromkeys(["share", "enrichment", "lower", "upper"], DOUBLE)
        ),
        "contributions": TableLayout(
            {"model": STRING}
            | dict.fromkeys(["factor", "effect_per_sd", "share", "partial_r"], DOUBLE)
            | {"left_out": STRING}
        ),
        "rejected": TableLayout(REJECTED_ROW_COLUMNS),
        "seen": TableLayout(TRAINING_HASH_COLUMNS),
    }

    models = TableAttribute()
    weights = TableAttribute()
    enrichment = TableAttribute()
    contributions = TableAttribute()
    rejected = TableAttribute()
    seen = TableAttribute()

    # By matrix index: the `row`, `pos`, `effect_allele` and `other_allele` of the rows that left-alignment
    # changes. `left_align_weights` sets it before scoring.
    realignments: Mapping[int, pl.DataFrame] = MappingProxyType({})

    @cached_property
    def meta(self) -> WeightsMetadata:
        """The typed metadata of the dataset."""
        matrices = [WeightMatrixMetadata(**matrix) for matrix in self.raw_metadata["sources"]]
        figures = self.raw_metadata.get("figures")
        fit_statistics = FitStatistics(**self.raw_metadata["fit"]) if figures else None
        fit_records = [
            FitRecord(**record | {"fit": FitStatistics(**record["fit"])})
            for record in self.raw_metadata.get("traits", ())
        ]
        return WeightsMetadata(matrices, fit_statistics, figures, fit_records)

    def get_fit_record(self, matrix_index: int) -> FitRecord | None:
        """Return how the weight matrix `matrix_index` was fitted, or None if no fit produced it."""
        metadata = self.meta
        if metadata.traits:
            return metadata.traits[matrix_index]
        return FitRecord("", metadata.fit, self.summary, metadata.figures or {}) if metadata.fit else None

    def read_models(self) -> pl.DataFrame:
        """Return the rows of the `models` table that have stored weights, sorted by matrix and column."""
        return self.read("models").drop_nulls("source").sort("source", "element")

    def read_rows(self, columns: list[str], row_indices: range) -> pl.DataFrame:
        """Read `columns` of the `weights` table at `row_indices`, in no particular order."""
        return self.read("weights", columns, {"row": row_indices})

    def iter_matrix_frames(
        self, matrix_index: int, columns: list[str], values_per_row: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` of one weight matrix in row order, in frames of bounded size.

        `values_per_row` is the number of list elements in a row of `columns`. Default: the number of models.
        """
        row_range = self.meta.row_ranges[matrix_index]
        row_ranges = [replace(row_range, model_count=values_per_row or row_range.model_count)]
        return (frame for frame, _ in iter_row_range_frames(self.read_rows, row_ranges, columns))
