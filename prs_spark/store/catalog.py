"""Names in Spark's catalog. In Unity Catalog they may contain hyphens, start with a digit, or be quoted."""

import os
import re
from collections.abc import Sequence

from prs_spark.runtime.executor import Executor

_IDENTIFIER_PATTERN = r"[\w-]+|`(?:[^`]|``)+`"


def quote_identifier(identifier: str) -> str:
    return f"`{identifier.replace('`', '``')}`"


def split_catalog_name(text: str) -> list[str]:
    """Return the unquoted identifiers of [CATALOG.]SCHEMA.NAME, or an empty list for any other `text`."""
    if not re.fullmatch(rf"(?:(?:{_IDENTIFIER_PATTERN})\.){{1,2}}(?:{_IDENTIFIER_PATTERN})", text):
        return []
    return [
        identifier[1:-1].replace("``", "`") if identifier[0] == "`" else identifier
        for identifier in re.findall(_IDENTIFIER_PATTERN, text)
    ]


def join_catalog_name(identifiers: Sequence[str]) -> str:
    """Join `identifiers` into a qualified SQL name, quoting those that need it."""
    return ".".join(
        identifier if re.fullmatch(r"[A-Za-z_]\w*", identifier, re.ASCII) else quote_identifier(identifier)
        for identifier in identifiers
    )


def is_in_catalog(executor: Executor, path: str) -> bool:
    """Return whether `path` is a name in an existing catalog schema, and not a local file or directory."""
    identifiers = split_catalog_name(path)
    if not identifiers or os.path.exists(path) or not executor.spark_version:
        return False
    from pyspark.errors import AnalysisException

    try:
        return executor.spark.catalog.databaseExists(join_catalog_name(identifiers[:-1]))
    except AnalysisException:  # no such catalog
        return False


def looks_like_catalog_name(executor: Executor, path: str) -> bool:
    """Return whether `path` is a qualified name that has backticks or starts with an existing catalog.

    Such a name is unlikely to be meant as a directory.
    """
    identifiers = split_catalog_name(path)
    if len(identifiers) < 3 or "`" in path or not executor.spark_version:
        return bool(identifiers) and "`" in path
    return identifiers[0].lower() in {
        catalog.name.strip("`").lower() for catalog in executor.spark.catalog.listCatalogs()
    }
