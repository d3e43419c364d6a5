"""Access to Delta tables through Spark. It uses SQL, since Spark Connect may lack the Delta client."""

import numpy as np
import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameWriter, Row
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type

from prs_spark.errors import CorruptDatasetError
from prs_spark.runtime.spark_executor import arrow_to_spark_frame
from prs_spark.store.catalog import quote_identifier
from prs_spark.store.layout import RowSelection, build_in_predicate
from prs_spark.store.location import (
    DatasetLocation,
    StoredTable,
    create_missing_table_error,
    escape_hadoop_glob,
)
from prs_spark.store.table_io import TableScan

_MISSING_TABLE_ERRORS = (
    "PATH_NOT_FOUND",
    "DELTA_PATH_DOES_NOT_EXIST",
    "DELTA_TABLE_NOT_FOUND",
    "DELTA_MISSING_DELTA_TABLE",
    "DELTA_MISSING_TRANSACTION_LOG",
    "TABLE_OR_VIEW_NOT_FOUND",
)
_CORRUPT_LOG_ERRORS = (
    "DELTA_VERSIONS_NOT_CONTIGUOUS",
    "DELTA_TRUNCATED_TRANSACTION_LOG",
    "DELTA_LOG_FILE_NOT_FOUND",
    "DELTA_STATE_RECOVER_ERROR",
    "FAILED_READ_FILE",
    "ChecksumException",
)

_MAX_IN_LIST_KEYS = 1000  # up to this many keys go into a filter, which skips files; more go into a join


def _semi_join_keys(frame: DataFrame, column: str, keys: np.ndarray) -> DataFrame:
    """Return the rows of `frame` whose `column` is among the sorted `keys`.

    The keys are broadcast as a sparse bitmap of 64-bit words, since a row for each of millions of keys would
    exhaust the JVM's heap.
    """
    word_indices, word_starts = np.unique(keys.astype(np.int64) >> 6, return_index=True)
    word_bits = np.bitwise_or.reduceat(np.int64(1) << (keys & 63), word_starts)
    bitmap = arrow_to_spark_frame(frame.sparkSession, pa.table({"_word": word_indices, "_bits": word_bits}))
    join_condition = f"shiftright(`{column}`, 6) = _word AND getbit(_bits, int(`{column}` & 63)) = 1"
    return frame.join(F.broadcast(bitmap), F.expr(join_condition), "left_semi")


def load_table(table: StoredTable) -> DataFrame | None:
    """Return `table` as a DataFrame, or None if it does not exist."""
    reader = table.location.executor.spark.read
    try:
        frame = (
            reader.table(table.root)
            if table.location.is_catalog_name
            else reader.format("delta").load(table.root)
        )
        return frame if frame.columns else None
    except Exception as error:
        if any(error_class in str(error) for error_class in _MISSING_TABLE_ERRORS):
            return None
        if any(error_class in str(error) for error_class in _CORRUPT_LOG_ERRORS):
            raise CorruptDatasetError(
                table.location.path, f"the log of its table {table.name} cannot be read"
            ) from error
        raise


def scan_to_spark_frame(scan: TableScan) -> DataFrame:
    """Return the rows of `scan` as a DataFrame, with nulls for columns that the stored table lacks."""
    table = scan.table
    frame = load_table(table)
    if frame is None:
        raise create_missing_table_error(table)
    missing_fields = [field for field in table.layout.stored_schema if field.name not in frame.columns]
    if missing_fields:
        frame = frame.withColumns(
            {field.name: F.lit(None).cast(from_arrow_type(field.type)) for field in missing_fields}
        )
    return apply_selection(frame, scan.where).select(*scan.columns)


def apply_selection(frame: DataFrame, where: RowSelection) -> DataFrame:
    """Filter `frame` by `where`: with IN for a few keys, else with BETWEEN and, if needed, a semi-join."""
    predicates = []
    for column, allowed_values in where.items():
        if not len(allowed_values) or (
            len(allowed_values) <= _MAX_IN_LIST_KEYS and not isinstance(allowed_values, range)
        ):
            predicates.append(build_in_predicate(column, allowed_values))
            continue
        predicates.append(f"`{column}` BETWEEN {int(allowed_values[0])} AND {int(allowed_values[-1])}")
        if len(allowed_values) <= allowed_values[-1] - allowed_values[0]:
            # The keys are not contiguous.
            frame = _semi_join_keys(frame, column, np.asarray(allowed_values))
    return frame.where(" AND ".join(predicates)) if predicates else frame


def append_to_table(table: StoredTable, writer: DataFrameWriter) -> None:
    """Append the rows of `writer` to `table`, creating the table or adding columns as needed."""
    writer = writer.format("delta").mode("append").option("mergeSchema", "true")
    if table.location.is_catalog_name:
        writer.saveAsTable(table.root)
    else:
        writer.save(table.root)


def run_sql(statement: str, table: StoredTable) -> list[Row]:
    """Run `statement` with the name of `table` substituted for {}, and return its rows."""
    name = table.root if table.location.is_catalog_name else f"delta.{quote_identifier(table.root)}"
    return table.location.executor.spark.sql(statement.format(name)).collect()


def get_table_state(table: StoredTable) -> tuple[object, ...]:
    """Return a value that changes with every commit to `table`. Unlike a scan, this needs no Spark job."""
    (detail,) = run_sql("DESCRIBE DETAIL {}", table)
    return detail["id"], detail["lastModified"], detail["numFiles"], detail["sizeInBytes"]


def find_first_file(location: DatasetLocation, include_pattern: str, exclude_pattern: str) -> str | None:
    """Return a file under `location` whose path matches `include_pattern` but not `exclude_pattern`.

    Return None if there is none, and the location's own path if it is, or is inside, a Delta table. Spark
    lists the files, since Python may have no access to the location.
    """
    reader = location.executor.spark.read.format("binaryFile").option("recursiveFileLookup", "true")
    try:
        path = F.url_decode(F.regexp_replace("path", r"\+", "%2B"))
        listing = reader.load(escape_hadoop_glob(location.path))
        row = listing.where(path.rlike(include_pattern) & ~path.rlike(exclude_pattern)).select(path).first()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        if "DELTA_INVALID_FORMAT" in str(error):  # the location is, or is inside, a Delta table
            return location.path
        raise
    return None if row is None else row[0]
