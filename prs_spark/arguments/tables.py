"""Conversion of arguments that are DataFrames, Python lists or Spark tables in place of files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any, get_args

import pyarrow as pa

from prs_spark.arguments.spark_tables import find_spark_table
from prs_spark.arguments.spec import CommandSpec
from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.files import DataFrameLike, GenotypeFrameLike
from prs_spark.formats.frames import convert_to_table, is_frame, to_arrow
from prs_spark.runtime.executor import Executor, is_spark_frame

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def _union_genotype_tables(option_name: str, frames: list[Any]) -> "DataFrame":
    """Return the rows of the genotype tables `frames`, such as one per chromosome, as one DataFrame."""
    require(
        all(is_spark_frame(frame) for frame in frames),
        f"{option_name} mixes genotype tables with genotype files. Give only tables, or only files.",
    )
    require(
        len({frozenset(frame.columns) for frame in frames}) == 1,
        f"The genotype tables in {option_name} have different columns. Give tables of one schema.",
    )
    return reduce(lambda left, right: left.unionByName(right), frames)


class _TableArgumentConverter:
    """Converts a command's table arguments, and collects their Arrow tables under placeholder paths."""

    def __init__(self, executor: Executor, files_label: str) -> None:
        self.executor = executor
        self.files_label = files_label  # the content of an import command's `files`, such as "weights"
        self.in_memory_tables: dict[str, pa.Table] = {}

    def __call__(self, option_name: str, accepted_types: tuple[Any, ...], argument: Any) -> Any:
        """Return `argument` with each table as a placeholder path, or for genotypes as a Spark DataFrame.

        `accepted_types` holds the members of the union type of the option `option_name`.
        """
        if argument is None or not {DataFrameLike, GenotypeFrameLike} & set(accepted_types):
            return argument
        if isinstance(argument, str | os.PathLike):
            return self._convert_path(option_name, accepted_types, argument)
        if is_frame(argument):
            if GenotypeFrameLike in accepted_types:
                return self._to_spark_genotypes(argument)
            return self._register_table(option_name, "DataFrame", argument)
        if Iterable[object] in accepted_types:
            require(
                isinstance(argument, Iterable), f"{option_name} takes a file, a DataFrame or a list of IDs."
            )
            return self._register_table(option_name, "list", argument)
        require(
            isinstance(argument, Sequence) and Sequence[files.PathInput] in accepted_types,
            f"{option_name} takes a file or a DataFrame, and not a {type(argument).__name__}.",
        )
        items = [self(option_name, accepted_types, item) for item in argument]
        if any(is_spark_frame(item) for item in items):
            return _union_genotype_tables(option_name, items)
        return items

    def _convert_path(self, option_name: str, accepted_types: tuple[Any, ...], argument: Any) -> Any:
        """Convert the path `argument` if it names a Spark table, and otherwise return it unchanged."""
        path = os.path.expanduser(argument)
        table = find_spark_table(self.executor, path) if path and not hasattr(argument, "manifest") else None
        if table is None:
            return argument
        if GenotypeFrameLike in accepted_types:
            return table.open_with_spark()
        placeholder_path = f"<{path.rstrip('/')}>"
        self.in_memory_tables[placeholder_path] = convert_to_table(
            placeholder_path, option_name, table.read()
        )
        return placeholder_path

    def _to_spark_genotypes(self, frame: Any) -> "DataFrame":
        from prs_spark.runtime.spark_executor import arrow_to_spark_frame

        return frame if is_spark_frame(frame) else arrow_to_spark_frame(self.executor.spark, to_arrow(frame))

    def _register_table(self, option_name: str, type_label: str, argument: Any) -> str:
        """Store `argument` as an Arrow table, and return a unique placeholder path such as `<keep list>`."""
        label = self.files_label if option_name == "files" else option_name
        earlier_count = sum(
            placeholder_path.startswith(f"<{label}") for placeholder_path in self.in_memory_tables
        )
        placeholder_path = (
            f"<{label}_{earlier_count + 1} {type_label}>" if earlier_count else f"<{label} {type_label}>"
        )
        self.in_memory_tables[placeholder_path] = convert_to_table(placeholder_path, option_name, argument)
        return placeholder_path


@contextmanager
def convert_table_arguments(
    spec: CommandSpec, executor: Executor, arguments: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield `arguments` with each table replaced by a placeholder path that is readable within the context.

    A genotype table becomes a Spark DataFrame instead.
    """
    converter = _TableArgumentConverter(executor, spec.name.removeprefix("import-"))
    converted_arguments = {
        name: converter(name, get_args(spec.parameters[name].value_type), value)
        for name, value in arguments.items()
    }
    with files.register_in_memory_tables(converter.in_memory_tables):
        yield converted_arguments
