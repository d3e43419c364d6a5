"""Generate docs/api.md from the signatures and docstrings of the public API. `make docs` runs this script."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ForwardRef, Literal, Union, get_args, get_origin

import docstring_parser

import prs_spark
from prs_spark import plots
from prs_spark.arguments.spec import ParameterSpec
from prs_spark.commands.registry import COMMAND_MODULES, load_command
from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.evaluation import Evaluation
from prs_spark.datasets.file_result import FileResult
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.formats import files
from prs_spark.methods.registry import METHODS
from prs_spark.pipeline.execution import PipelineResult

PAGE_PATH = Path(__file__).with_name("api.md")
LINE_WIDTH = 160

# The classes that commands return, each with its public methods.
METHOD_NAMES_BY_RESULT_CLASS: dict[type, list[str]] = {
    Dataset: ["read"],
    CohortDataset: ["dosages"],
    QcDataset: [],
    SumstatsDataset: [],
    LdPanel: [],
    WeightsDataset: [],
    AncestryDataset: [],
    ScoresDataset: [],
    Evaluation: [],
    FileResult: [],
    PipelineResult: [],
}

# The type aliases of `prs_spark.formats.files`, which the parameter tables show by name.
DESCRIPTIONS_BY_TYPE_ALIAS = {
    "PathInput": "The path of a file, or the path or object of a dataset.",
    "PathsInput": "A `PathInput`, or a sequence of them.",
    "TableInput": "A `PathInput`, a Spark, pandas or polars DataFrame, or an Arrow table.",
    "TablesInput": "A `TableInput`, or a sequence of paths or of DataFrames.",
    "IdsInput": "A `TableInput`, or any collection of IDs.",
    "GenotypesInput": "A `PathsInput`, or a [DataFrame of genotypes](genotypes.md#dataframes).",
}

INTRODUCTION = """\
# Python API

<!-- `make docs` generates this page from the docstrings. Edit those, not this file. -->

Every [command](usage.md) is a function of the package `prs_spark`. [Commands](usage.md#python) has examples.

- The first parameter of each command, `spark`, is a Spark session or a [`LocalExecutor`](#localexecutor).
- Parameters that a signature abbreviates as `...` are optional and keyword-only.
- The descriptions are shared with `--help`, so they write a parameter such as `min_overlap` as
  `--min-overlap`.
- Invalid input raises [`InputError`](#inputerror). A result that is incomplete or unreliable is returned,
  and lists each [problem](glossary.md#problem) in `summary["problems"]`.

Contents: [parameter types](#parameter-types), [commands](#commands), [method options](#method-options),
[other functions and classes](#other-functions-and-classes), [datasets and results](#datasets-and-results),
[plots](#plots)."""


def format_union_members(annotation: Any) -> frozenset[str]:
    """Format each member of the union `annotation`, or `annotation` itself if it is not a union."""
    is_union = get_origin(annotation) in (Union, UnionType)
    return frozenset(map(format_type, get_args(annotation) if is_union else [annotation]))


def format_type(annotation: Any) -> str:
    """Format `annotation` without `repr`, whose text and order of union members vary between Pythons."""
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        members = format_union_members(annotation)
        return " | ".join(sorted(members, key=lambda member: (member == "None", "[" in member, member)))
    if origin is Literal:
        return " | ".join(map(format_value, type_arguments))
    if origin is not None:
        return f"{origin.__name__}[{', '.join(map(format_type, type_arguments))}]"
    if isinstance(annotation, ForwardRef):
        return annotation.__forward_arg__
    if annotation in (None, NoneType):
        return "None"
    return annotation if isinstance(annotation, str) else annotation.__name__


def format_parameter_type(parameter: inspect.Parameter) -> str:
    """Format the type of `parameter`, using the name of a documented type alias where one matches."""
    value_type = ParameterSpec.from_parameter(parameter).value_type
    members = format_union_members(value_type)
    for alias_name in DESCRIPTIONS_BY_TYPE_ALIAS:
        if members - {"None"} == format_union_members(getattr(files, alias_name)):
            return f"{alias_name} | None" if "None" in members else alias_name
    return format_type(value_type)


def format_value(value: object) -> str:
    """Format `value` as a Python literal with double quotes."""
    return repr(value).replace("'", '"')


def format_prose(text: str) -> str:
    """Join the lines of `text`, and escape the Markdown characters outside its code spans."""
    segments = " ".join(text.split()).split("`")
    segments[::2] = [re.sub(r"[*<]", r"\\\g<0>", segment) for segment in segments[::2]]
    return "`".join(segments)


def format_paragraph(text: str) -> str:
    return textwrap.fill(format_prose(text), LINE_WIDTH, break_on_hyphens=False, break_long_words=False)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return a list with one Markdown table, or an empty list if there are no `rows`."""
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    separator = "|---" * len(header) + "|"
    return ["\n".join([lines[0], separator, *lines[1:]])] if len(lines) > 1 else []


def parse_docstring(documented: object) -> docstring_parser.Docstring:
    return docstring_parser.parse(documented.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)


def get_descriptions(documented: object, section: Literal["param", "attribute"]) -> dict[str, str]:
    """Return the entries of the `Args:` ("param") or `Attributes:` section of a docstring, by name."""
    return {
        entry.arg_name: format_prose(entry.description or "")
        for entry in parse_docstring(documented).params
        if entry.args[0] == section
    }


def format_description(documented: object) -> list[str]:
    """Return the paragraphs of a docstring that precede its sections."""
    description = parse_docstring(documented).description or ""
    return [format_paragraph(paragraph) for paragraph in description.split("\n\n") if paragraph.strip()]


def format_parameter_table(function: Callable[..., Any], descriptions: Mapping[str, str]) -> list[str]:
    """Return a table of those parameters of `function` that have an entry in `descriptions`."""
    rows = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in descriptions:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            rows.append([f"`**{name}`", "", "", descriptions[name]])
            continue
        is_required = parameter.default is parameter.empty
        default = "required" if is_required else f"`{format_value(parameter.default)}`"
        rows.append([f"`{name}`", f"`{format_parameter_type(parameter)}`", default, descriptions[name]])
    return format_table(["Parameter", "Type", "Default", "Description"], rows)


def format_signature(qualified_name: str, function: Callable[..., Any]) -> str:
    """Return a code block with the signature of `function`, without its optional keyword-only parameters."""
    signature = inspect.signature(function)
    entries = []
    has_omitted_parameters = False
    for name, parameter in signature.parameters.items():
        is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        is_optional = parameter.default is not parameter.empty
        if is_keyword_only and "*" not in entries:
            entries.append("*")
        if parameter.kind is parameter.VAR_KEYWORD or (is_keyword_only and is_optional):
            has_omitted_parameters = True
        elif name != "self":
            entries.append(f"{name}={format_value(parameter.default)}" if is_optional else name)
    if has_omitted_parameters:
        entries.append("...")
    has_return_type = signature.return_annotation is not signature.empty and not inspect.isclass(function)
    return_type = f" -> {format_type(signature.return_annotation)}" if has_return_type else ""
    return f"```python\n{qualified_name}({', '.join(entries)}){return_type}\n```"


def format_function(qualified_name: str, function: Callable[..., Any]) -> list[str]:
    """Return the Markdown blocks that document `function`, or the constructor of a class."""
    blocks = [
        format_signature(qualified_name, function),
        *format_description(function),
        *format_parameter_table(function, get_descriptions(function, "param")),
    ]
    if returns := parse_docstring(function).returns:
        # docstring_parser takes the text before a colon for a type name.
        text = ": ".join(filter(None, [returns.type_name, returns.description]))
        blocks.append(format_paragraph(f"Returns: {text}"))
    return blocks


def format_commands() -> list[str]:
    blocks = ["## Commands"]
    for function in map(load_command, COMMAND_MODULES):
        blocks += [f"### `{function.__name__}`", *format_function(f"prs_spark.{function.__name__}", function)]
    return blocks


def format_method_options() -> list[str]:
    blocks = [
        "## Method options",
        "[`fit`](#fit) also accepts the options of its `method` as keyword arguments. "
        "[Methods](methods.md) gives the formulas.",
    ]
    for method_name, method in METHODS.items():
        descriptions: dict[str, str] = {}
        for options_class in reversed(method.options.__mro__):
            descriptions |= get_descriptions(options_class, "param")
        blocks += [
            f"### Method `{method_name}`",
            *format_description(method.options),
            *format_parameter_table(method.options, descriptions),
        ]
    return blocks


def format_other_names() -> list[str]:
    """Document the names in `prs_spark.__all__` that are neither commands nor result classes."""
    blocks = ["## Other functions and classes"]
    for name in prs_spark.__all__:
        documented = getattr(prs_spark, name)
        if name.replace("_", "-") in COMMAND_MODULES or documented in METHOD_NAMES_BY_RESULT_CLASS:
            continue
        blocks.append(f"### `{name}`")
        if inspect.isclass(documented) and issubclass(documented, Exception):
            blocks += format_description(documented)
        else:
            blocks += format_function(f"prs_spark.{name}", documented)
    return blocks


def format_result_classes() -> list[str]:
    blocks = [
        "## Datasets and results",
        "Commands return instances of these classes. [Datasets](datasets.md) lists each table's columns.",
    ]
    for result_class, method_names in METHOD_NAMES_BY_RESULT_CLASS.items():
        class_name = result_class.__name__
        rows = [[f"`{name}`", text] for name, text in get_descriptions(result_class, "attribute").items()]
        blocks += [
            f"### `{class_name}`",
            *format_description(result_class),
            *format_table(["Attribute", "Description"], rows),
        ]
        for method_name in method_names:
            qualified_name = f"{class_name}.{method_name}"
            method = getattr(result_class, method_name)
            blocks += [f"#### `{qualified_name}`", *format_function(qualified_name, method)]
    return blocks


def format_plots() -> list[str]:
    """Document the public functions of `prs_spark.plots` that return a figure."""
    blocks = ["## Plots", *format_description(plots)]
    for name, function in inspect.getmembers(plots, inspect.isfunction):
        if not name.startswith("_") and inspect.signature(function).return_annotation is plots.SvgFigure:
            blocks += [f"### `plots.{name}`", *format_function(f"prs_spark.plots.{name}", function)]
    return blocks


def generate_page() -> str:
    """Return the text of docs/api.md."""
    type_rows = [[f"`{name}`", description] for name, description in DESCRIPTIONS_BY_TYPE_ALIAS.items()]
    blocks = [
        INTRODUCTION,
        "## Parameter types",
        *format_table(["Type", "Accepted values"], type_rows),
        *format_commands(),
        *format_method_options(),
        *format_other_names(),
        *format_result_classes(),
        *format_plots(),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), encoding="utf-8")
