"""Parsing and validation of a pipeline file. A step's keys are the options of its command."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from prs_spark.arguments.annotations import InputPath, MethodChoice, OutputPath, RepeatableOption, WorkPath
from prs_spark.arguments.command import get_spec
from prs_spark.arguments.spec import CommandSpec
from prs_spark.commands.registry import COMMAND_MODULES, load_command
from prs_spark.datasets.loader import find_dataset
from prs_spark.errors import InputError, SparkRequiredError, require, translate_errors
from prs_spark.formats import files
from prs_spark.formats.text.documents import read_toml
from prs_spark.formats.text.parsing import sort_naturally
from prs_spark.runtime.executor import Executor
from prs_spark.store.catalog import is_in_catalog, looks_like_catalog_name
from prs_spark.store.location import validate_catalog_schema

_TOP_LEVEL_KEYS = ("folder", "schema", "steps")


@dataclass(frozen=True)
class PipelineStep:
    """One command of a pipeline, with validated options whose paths are resolved."""

    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    input_paths_by_option: dict[str, list[str]]  # the paths and catalog names in each input option

    @property
    def spec(self) -> CommandSpec:
        return get_spec(self.function)

    @property
    def command_name(self) -> str:
        return self.spec.name

    @property
    def input_paths(self) -> set[str]:
        """All paths that the step reads."""
        return {path for paths in self.input_paths_by_option.values() for path in paths}

    @property
    def output_paths(self) -> list[str]:
        """All paths that the step writes or modifies."""
        modified_names = [
            name for name, marker in self.spec.find_markers(InputPath).items() if marker.is_modified
        ]
        option_names = [*self.spec.find_markers(OutputPath), *modified_names]
        return [self.options[name] for name in option_names if name in self.options]

    @property
    def target_path(self) -> str:
        """The step's primary output, to which "@NAME" in a later step refers."""
        return self.options[self.spec.target_name]

    @property
    def replaces_output(self) -> bool:
        """Whether the step has an `out` option and does not append to it."""
        return "out" in self.options and not self.options.get("append")


@contextmanager
def name_step_in_errors(pipeline_path: str, step_name: str) -> Iterator[None]:
    """Prefix the message of an `InputError` with the step's name. A `SparkRequiredError` keeps its class."""
    try:
        with translate_errors():
            yield
    except InputError as error:
        error_class = SparkRequiredError if isinstance(error, SparkRequiredError) else InputError
        raise error_class(f"{pipeline_path}, step {step_name}: {error}") from error


@dataclass(frozen=True)
class PipelineDefinition:
    output_directory: str
    steps: list[PipelineStep]


def _matches_type(value: Any, annotation: Any) -> bool:
    """Return whether the TOML `value` is valid for the type `annotation`.

    A single value is accepted for a sequence, and an integer for a float.
    """
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return any(_matches_type(value, member_type) for member_type in type_arguments)
    if origin is Literal:
        return value in type_arguments and not isinstance(value, bool)
    if origin is Sequence:
        items = value if isinstance(value, list) else [value]
        return all(_matches_type(item, type_arguments[0]) for item in items)
    if origin is Mapping:
        return isinstance(value, dict) and all(
            _matches_type(item, type_arguments[1]) for item in value.values()
        )
    accepted_types = (int, float) if annotation is float else (annotation,)
    return type(value) in accepted_types


def _describe_type(annotation: Any) -> str:
    """Describe the TOML values that the type `annotation` accepts, for an error message."""
    if get_origin(annotation) is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    if get_origin(annotation) is Mapping:
        return "a table of strings"
    if type_arguments := get_args(annotation):
        return _describe_type(type_arguments[0])
    descriptions_by_type = {bool: "true or false", int: "an integer", float: "a number"}
    return descriptions_by_type.get(annotation, "a quoted string")


def _flatten_lists(value: Any) -> list[Any]:
    """Return the items of arbitrarily nested lists as one list. Any other `value` becomes a single item."""
    if not isinstance(value, list):
        return [value]
    return [item for element in value for item in _flatten_lists(element)]


def _format_unknown_key(key: str, valid_keys: Sequence[str]) -> str:
    """Return an error message for `key` that suggests the closest of `valid_keys`, or else lists them."""
    if close_matches := get_close_matches(key, valid_keys, 1):
        return f"{key} is unknown. Did you mean {close_matches[0]}?"
    return f"{key} is unknown. Choose from: {', '.join(valid_keys)}."


def _validate_options(spec: CommandSpec, options: Mapping[str, Any]) -> None:
    """Validate the names and types of a step's `options`, and the values of its fitting method's options."""
    value_types = {name: parameter.value_type for name, parameter in spec.parameters.items()}
    method = None
    for name, method_choice in spec.find_markers(MethodChoice).items():
        methods = method_choice.load_methods()
        method_name = str(options.get(name, spec.parameters[name].parameter.default))
        require(method_name in methods, f"{name} = {_format_unknown_key(method_name, list(methods))}")
        method = methods[method_name]
        value_types |= {
            key.rstrip("_"): value_type for key, value_type in get_type_hints(method.options).items()
        }
    for name, value in options.items():
        require(name in value_types, _format_unknown_key(name, list(value_types)))
        is_nested = name in spec.find_markers(RepeatableOption) and isinstance(value, list)
        require(
            _matches_type(_flatten_lists(value) if is_nested else value, value_types[name]),
            f"{name} takes {_describe_type(value_types[name])}, not {value!r}.",
        )
    if method:
        method.parse_settings({name: value for name, value in options.items() if name not in spec.parameters})


class _StepParser:
    """Parses the step tables of one pipeline file in order, and records each target for later references."""

    def __init__(self, executor: Executor, path: str) -> None:
        self.executor = executor
        self.base_directory = os.path.dirname(files.to_absolute_path(path))
        self.command_names = [name for name in COMMAND_MODULES if get_spec(load_command(name)).estimate_cost]
        self.targets_by_step: dict[str, str] = {}

    def resolve_paths(self, value: Any) -> Any:
        """Resolve a path, or nested lists of paths, to absolute paths or catalog names.

        "@STEP" is the target of that earlier step. A relative path is relative to the pipeline file.
        """
        if isinstance(value, list):
            return list(map(self.resolve_paths, value))
        if value.startswith("@"):
            step_name = value[1:]
            require(
                step_name in self.targets_by_step,
                f"{value} names no earlier step. Choose from: {', '.join(self.targets_by_step) or 'none'}.",
            )
            return self.targets_by_step[step_name]
        if files.is_remote(value) or is_in_catalog(self.executor, value):
            return value
        path = files.to_absolute_path(os.path.join(self.base_directory, os.path.expanduser(value)))
        # Databricks has a catalog named `samples`, but samples.txt.gz is a file name.
        if (
            not value.endswith(".gz")
            and looks_like_catalog_name(self.executor, value)
            and not files.exists(path)
        ):
            validate_catalog_schema(self.executor, value)
        return path

    def parse_steps(
        self, step_name: str, step_table: dict[str, Any], default_output_path: str, output_directory: str
    ) -> list[PipelineStep]:
        """Validate one [steps.NAME] table, and return its step, or one step per path that `each` matches.

        Args:
            step_name: The NAME of the table.
            step_table: Its keys and values.
            default_output_path: Where the step writes its dataset, unless the table specifies `out`.
            output_directory: The pipeline's directory for other outputs and for temporary files.
        """
        options = {key.lower().replace("-", "_"): value for key, value in step_table.items()}
        command_name = str(options.pop("command", "")).lower().replace("_", "-")
        each_pattern = options.pop("each", None)
        require(
            command_name in self.command_names,
            f"command = {_format_unknown_key(command_name or 'nothing', self.command_names)}",
        )
        function = load_command(command_name)
        spec = get_spec(function)
        _validate_options(spec, options)
        for key, output_marker in spec.find_markers(OutputPath).items():
            if output_marker.step_default:
                default_path = output_marker.step_default.format(
                    dataset=default_output_path, directory=output_directory, step=step_name
                )
                options.setdefault(key, default_path)
        for key in spec.find_markers(WorkPath):
            options.setdefault(key, f"{output_directory}/_work")
        for key, parameter in spec.parameters.items():
            require(key in options or not parameter.is_required, f"{key} is missing. Add it.")
        path_keys = [
            key for key, parameter in spec.parameters.items() if parameter.is_path and key in options
        ]
        require(
            each_pattern is None or (isinstance(each_pattern, str) and options.get("append")),
            "each takes a glob pattern, and requires append = true.",
        )
        batch_paths = (
            sort_naturally(files.expand_glob(self.resolve_paths(each_pattern))) if each_pattern else [""]
        )
        require(
            batch_paths or find_dataset(self.executor, self.resolve_paths(options[spec.target_name])),
            f"nothing matches {self.resolve_paths(each_pattern or '')}. Put the first batch there, or "
            "correct each.",
        )
        steps = []
        for batch_path in batch_paths:
            resolved_options = options | {
                key: self.resolve_paths(_substitute_each(options[key], batch_path)) for key in path_keys
            }
            full_step_name = f"{step_name}[{os.path.basename(batch_path)}]" if each_pattern else step_name
            input_paths_by_option = {
                key: _flatten_lists(resolved_options[key])
                for key in spec.find_markers(InputPath)
                if key in resolved_options
            }
            steps.append(PipelineStep(full_step_name, function, resolved_options, input_paths_by_option))
        self.targets_by_step[step_name] = self.resolve_paths(options[spec.target_name])
        return steps


def _substitute_each(value: Any, batch_path: str) -> Any:
    """Replace "{each}" with `batch_path` in a string, or in nested lists of strings."""
    if isinstance(value, list):
        return [_substitute_each(item, batch_path) for item in value]
    return value.replace("{each}", batch_path)


def read_pipeline(executor: Executor, path: str) -> PipelineDefinition:
    """Parse and validate the TOML pipeline file at `path`, and return its steps in file order."""
    document = read_toml(path)
    for key in document:
        require(key in _TOP_LEVEL_KEYS, f"{path}: {_format_unknown_key(key, _TOP_LEVEL_KEYS)}")
    output_directory, schema, step_tables = map(document.get, _TOP_LEVEL_KEYS)
    require(
        isinstance(output_directory, str),
        f'{path} does not specify an output directory. Start it with: folder = "results"',
    )
    require(
        step_tables
        and isinstance(step_tables, dict)
        and all(isinstance(table, dict) for table in step_tables.values()),
        f"{path} has no steps. Write each as a table [steps.NAME], with its command and options.",
    )
    require(
        schema is None or is_in_catalog(executor, f"{schema}.any"),
        f"{path}: the catalog has no schema {schema}. Create it.",
    )
    parser = _StepParser(executor, path)
    steps = []
    first_step_by_target = dict[str, str]()
    output_directory = parser.resolve_paths(output_directory).rstrip("/")
    for step_name, step_table in (step_tables or {}).items():
        with name_step_in_errors(path, step_name):
            require(
                re.fullmatch(r"[A-Za-z0-9]\w*", step_name, re.ASCII),
                "a step's name may contain only letters, digits and _. Rename it.",
            )
            default_output_path = f"{schema}.{step_name}" if schema else f"{output_directory}/{step_name}"
            new_steps = parser.parse_steps(step_name, step_table, default_output_path, output_directory)
            steps += new_steps
            target_path = parser.targets_by_step[step_name]
            first_step_name = first_step_by_target.setdefault(target_path, step_name)
            require(
                first_step_name == step_name or not any(step.replaces_output for step in new_steps),
                f"step {first_step_name} writes {target_path} too. Choose another out.",
            )
    return PipelineDefinition(output_directory, steps)
