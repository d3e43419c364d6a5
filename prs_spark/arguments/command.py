"""`@command`, which turns a function into a public command with a `CommandSpec`."""

import functools
import inspect
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any, Concatenate, Protocol

from prs_spark.arguments.spec import CommandSpec
from prs_spark.errors import translate_errors

if TYPE_CHECKING:
    from prs_spark.runtime.executor import Executor, Session


class CommandDecorator(Protocol):
    """The type of `command(...)`, which widens a function's first parameter to accept a session."""

    def __call__[**P, R](
        self, function: "Callable[Concatenate[Executor, P], R]"
    ) -> "Callable[Concatenate[Session, P], R]": ...


def command(**spec_attributes: Any) -> CommandDecorator:
    """Return the decorator of a public function. `spec_attributes` are fields of its `CommandSpec`.

    The function's first parameter, the executor, becomes `spark`, which takes a Spark session too. Its
    module must import the engine inside functions, since `--help` imports that module.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        spec = CommandSpec.from_function(function, **spec_attributes)
        signature = _build_signature(spec, inspect.signature(function))

        @functools.wraps(function)
        def call_command(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            return _call_command(function, spec, arguments.pop("spark"), arguments)

        call_command.__doc__ = spec.docstring
        vars(call_command).update(__signature__=signature, spec=spec)
        return call_command

    return decorate


def get_spec(function: Callable[..., Any]) -> CommandSpec:
    """Return the spec of a `function` that `@command` decorated."""
    return vars(function)["spec"]


def _build_signature(spec: CommandSpec, declared_signature: inspect.Signature) -> inspect.Signature:
    """Return the public signature: `spark`, the expanded options of `spec`, and any method options."""
    parameters = [inspect.Parameter("spark", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation="Session")]
    parameters += [parameter_spec.parameter for parameter_spec in spec.parameters.values()]
    if spec.takes_method_options:
        parameters.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD, annotation=Any))
    return declared_signature.replace(parameters=parameters)


def _call_command(
    function: Callable[..., Any], spec: CommandSpec, session: "Session", arguments: dict[str, Any]
) -> Any:
    """Check that no output overlaps an input, convert table arguments, and call `function`."""
    from prs_spark.arguments.path_conflicts import validate_disjoint_paths
    from prs_spark.arguments.tables import convert_table_arguments
    from prs_spark.runtime.progress import log_stage
    from prs_spark.runtime.session import as_executor

    executor = as_executor(session)
    method_options = arguments.pop("options", {})
    with translate_errors(), log_stage(function.__name__):
        input_paths = list(chain.from_iterable(spec.list_input_paths(arguments).values()))
        validate_disjoint_paths(input_paths, spec.list_output_paths(arguments))
        with convert_table_arguments(spec, executor, arguments) as converted_arguments:
            return function(executor, **converted_arguments, **method_options)
