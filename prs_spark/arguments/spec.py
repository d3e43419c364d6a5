"""`CommandSpec`: the description of a command that the command line, pipelines and path checks share."""

import inspect
import operator
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Union, Unpack, get_args, get_origin, is_typeddict

from prs_spark.arguments.annotations import InputPath, MethodChoice, OutputPath, SharedOption, WorkPath
from prs_spark.arguments.cost import CostEstimate, DataShape, PlannedStep

if TYPE_CHECKING:
    from prs_spark.runtime.executor import Executor


@dataclass(frozen=True)
class ParameterSpec:
    """One option of a command. `markers` is the metadata of its annotation, and `value_type` the rest."""

    parameter: inspect.Parameter
    markers: tuple[object, ...]

    @classmethod
    def from_parameter(cls, parameter: inspect.Parameter) -> "ParameterSpec":
        value_type, markers = _split_annotation(parameter.annotation)
        return cls(parameter.replace(annotation=value_type), markers)

    @property
    def value_type(self) -> Any:
        return self.parameter.annotation

    @property
    def is_required(self) -> bool:
        return self.parameter.default is self.parameter.empty

    @property
    def is_positional(self) -> bool:
        return self.is_required and self.parameter.kind is not self.parameter.KEYWORD_ONLY

    @property
    def is_path(self) -> bool:
        return any(isinstance(marker, InputPath | OutputPath | WorkPath) for marker in self.markers)

    def find_marker[Marker](self, marker_class: type[Marker]) -> Marker | None:
        """Return the first marker that is an instance of `marker_class`, or None."""
        return next((marker for marker in self.markers if isinstance(marker, marker_class)), None)

    def list_paths(self, value: Any) -> list[str]:
        """Return the paths in the argument `value`. A DataFrame or a list of IDs has none."""
        is_id_list = Iterable[object] in get_args(self.value_type) and isinstance(value, list | tuple)
        return [] if is_id_list else list(_iter_paths(value))


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    """A command's options, and how the command line and pipelines treat it.

    Attributes:
        name: The name on the command line and in pipelines.
        docstring: The function's docstring, with its shared options added to `Args:`. That section is
            followed by `Returns:` and `Example:`.
        parameters: All options by name, without the executor and the options of methods.
        estimate_cost: Predicts a step's output and cost in a dry run. Only commands with it can be steps.
        validate_inputs: Runs a dry run's checks that `InputPath.content` does not imply. It returns the
            shapes that it measured, by option.
        get_current_summary: For a step that has no output to compare with its options: returns its summary
            if it has nothing to do, or else None.
        get_details: Returns what the command line prints of a result besides its summary.
        repeats_problems: The result's `problems` are those of an input, and do not set the exit status.
        has_model_problems: Each of the `problems` concerns one model, and leaves the others valid.
        reports_changes: A pipeline's summary repeats the result's `changes`.
        records_withdrawals: The dataset that it writes can record withdrawn samples.
    """

    name: str
    docstring: str
    parameters: Mapping[str, ParameterSpec]
    estimate_cost: Callable[[PlannedStep], CostEstimate] | None = None
    validate_inputs: Callable[[PlannedStep], Mapping[str, DataShape]] | None = None
    get_current_summary: "Callable[[Executor, Mapping[str, Any]], dict[str, Any] | None] | None" = None
    get_details: Callable[[Any], Mapping[str, Any]] | None = None
    repeats_problems: bool = False
    has_model_problems: bool = False
    reports_changes: bool = False
    records_withdrawals: bool = False

    @classmethod
    def from_function(cls, function: Callable[..., Any], **attributes: Any) -> "CommandSpec":
        """Describe `function`, whose first parameter is the executor."""
        _, *declared_parameters = inspect.signature(function).parameters.values()
        parameters = {
            parameter.name: ParameterSpec.from_parameter(parameter)
            for declared_parameter in declared_parameters
            for parameter in _expand_parameter(declared_parameter)
        }
        docstring = _insert_shared_help(inspect.getdoc(function) or "", parameters)
        command_name = function.__name__.replace("_", "-")
        return cls(name=command_name, docstring=docstring, parameters=parameters, **attributes)

    def find_markers[Marker](self, marker_class: type[Marker]) -> dict[str, Marker]:
        """Return the markers of `marker_class` by parameter name, in the order of the signature."""
        markers = {name: parameter.find_marker(marker_class) for name, parameter in self.parameters.items()}
        return {name: marker for name, marker in markers.items() if marker is not None}

    @property
    def takes_method_options(self) -> bool:
        return bool(self.find_markers(MethodChoice))

    @property
    def target_name(self) -> str:
        """The parameter that names the result: the first output, or else the first input."""
        return next(chain(self.find_markers(OutputPath), self.find_markers(InputPath)))

    def list_input_paths(self, arguments: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return the paths that a call with `arguments` reads, by option."""
        return {
            name: self.parameters[name].list_paths(arguments[name])
            for name in self.find_markers(InputPath)
            if name in arguments
        }

    def list_output_paths(self, arguments: Mapping[str, Any]) -> list[str]:
        """Return the datasets and files that a call with `arguments` writes."""
        return [
            output_path
            for name, marker in self.find_markers(OutputPath).items()
            for path in self.parameters[name].list_paths(arguments.get(name))
            for output_path in (marker.list_files(path) if marker.list_files else [path])
        ]


def _insert_shared_help(docstring: str, parameters: Mapping[str, ParameterSpec]) -> str:
    """Return `docstring` with an `Args:` entry for each shared option that it does not describe itself."""
    leading_text, returns_heading, trailing_text = docstring.partition("\n\nReturns:")
    for name, parameter in parameters.items():
        shared_option = parameter.find_marker(SharedOption)
        if shared_option and not re.search(f"^    {name}: ", leading_text, re.MULTILINE):
            entry = f"{name}: {shared_option.help_text}"
            leading_text += "\n" + textwrap.fill(
                entry, 106, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
            )
    return leading_text + returns_heading + trailing_text


def _expand_parameter(parameter: inspect.Parameter) -> Iterator[inspect.Parameter]:
    """Yield `parameter`, or for `**options` the keys of the `TypedDict` that its annotation names."""
    if parameter.kind is not parameter.VAR_KEYWORD:
        yield parameter
        return
    assert get_origin(parameter.annotation) in (Unpack, Annotated)
    for option_group in filter(is_typeddict, get_args(parameter.annotation)):
        for name, annotation in inspect.get_annotations(option_group).items():
            _, markers = _split_annotation(annotation)
            default = next(marker.default for marker in markers if isinstance(marker, SharedOption))
            yield inspect.Parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _split_annotation(annotation: Any) -> tuple[Any, tuple[object, ...]]:
    """Return the type of `annotation` and its metadata, including that of a union's members."""
    if get_origin(annotation) is Annotated:
        value_type, markers = _split_annotation(annotation.__origin__)
        return value_type, (*markers, *annotation.__metadata__)
    if get_origin(annotation) in (Union, UnionType):
        member_types, member_markers = zip(*map(_split_annotation, get_args(annotation)), strict=True)
        return reduce(operator.or_, member_types), sum(member_markers, ())
    return annotation, ()


def _iter_paths(value: Any) -> Iterator[str]:
    """Yield the non-empty paths in `value`, which may be a nested sequence, with `~` expanded."""
    if isinstance(value, str | os.PathLike):
        yield from filter(None, [os.path.expanduser(value)])
    elif isinstance(value, Sequence):
        for item in value:
            yield from _iter_paths(item)
