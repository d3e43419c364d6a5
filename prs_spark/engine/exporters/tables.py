"""Any table of a dataset as text or Parquet. Rows pass through the driver, a bounded number at a time."""

from collections.abc import Iterator

import polars as pl
import pyarrow.parquet as pq

from prs_spark.datasets.base import Dataset
from prs_spark.engine.exporters.results import drop_withdrawn_samples
from prs_spark.errors import require
from prs_spark.formats.output import is_table_file, open_atomic_writer, write_table
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.store.layout import BINARY, DOUBLE_LIST
from prs_spark.store.transaction import conform_to_schema

_ROWS_PER_READ_BY_DTYPE = {BINARY: 1 << 11, DOUBLE_LIST: 1 << 17}  # by the widest column type
_DEFAULT_ROWS_PER_READ = 1 << 21


def export_table(dataset: Dataset, table_name: str, path: str) -> int:
    """Write the table `table_name` of `dataset` to `path`, and return its row count.

    In text output, the values of a list are comma-separated, and binary values are hexadecimal.
    """
    require(
        table_name in dataset.layouts,
        f"{dataset.label} has no table {table_name}. Choose from: {', '.join(dataset.layouts)}.",
    )
    is_parquet = path.lower().endswith(".parquet")
    require(
        is_parquet or is_table_file(path),
        f"{path} is not a table file. Give --out the extension .tsv, .tsv.gz or .parquet.",
    )
    row_counts = []

    def iter_exported_frames() -> Iterator[pl.DataFrame]:
        # The table `reference` of an ancestry dataset holds samples of its second input.
        for frame in drop_withdrawn_samples(
            dataset, _iter_table_frames(dataset, table_name), int(table_name == "reference")
        ):
            row_counts.append(len(frame))
            yield frame

    schema = dataset.layouts[table_name].schema
    if is_parquet:
        with (
            open_atomic_writer(path) as stream,
            pq.ParquetWriter(stream, schema, compression="zstd") as writer,
        ):
            for frame in iter_exported_frames():
                writer.write_table(conform_to_schema(frame, schema))
    else:
        joined_lists = pl.col(pl.List(pl.Float64)).cast(pl.List(pl.String)).list.join(",")
        write_table(
            path,
            (
                frame.with_columns(joined_lists, pl.col(pl.Binary).bin.encode("hex"))
                for frame in iter_exported_frames()
            ),
        )
    return sum(row_counts)


def _iter_table_frames(dataset: Dataset, table_name: str) -> Iterator[pl.DataFrame]:
    """Yield the rows of `table_name` in ranges of its last skipping column, or at once if it has none."""
    layout = dataset.layouts[table_name]
    if not layout.skipping_columns or table_name not in dataset.manifest.live:
        rows = dataset.read(table_name)
        yield rows.sort("sample") if "sample" in rows.columns else rows
        return
    key_column = layout.skipping_columns[-1]
    max_rows_per_read = next(
        (
            row_limit
            for dtype, row_limit in _ROWS_PER_READ_BY_DTYPE.items()
            if dtype in layout.columns.values()
        ),
        _DEFAULT_ROWS_PER_READ,
    )
    dataset.verify_row_count(table_name)
    counts_by_key = dataset.io.summarise_columns(dataset.create_scan(table_name, [key_column])).sort(
        key_column
    )
    for key_slice in partition_by_cost(
        counts_by_key["rows"].to_numpy(), 1 + int(counts_by_key["rows"].sum()) // max_rows_per_read
    ):
        slice_counts = counts_by_key[key_slice]
        rows = dataset.read(
            table_name,
            None,
            {key_column: range(slice_counts[key_column][0], slice_counts[key_column][-1] + 1)},
            int(slice_counts["rows"].sum()),
        )
        yield rows.sort(layout.skipping_columns[::-1], maintain_order=True)
