"""The command line, derived from the commands' specs. Parsing it imports no part of the engine."""

import argparse
import inspect
import io
import logging
import os
import shutil
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import docstring_parser

from prs_spark.arguments.annotations import MethodChoice, RepeatableOption
from prs_spark.arguments.command import get_spec
from prs_spark.arguments.spec import CommandSpec, ParameterSpec
from prs_spark.commands.registry import COMMAND_MODULES, load_command
from prs_spark.errors import InputError, SparkRequiredError, format_option

logger = logging.getLogger(__name__)

EXIT_INPUT_ERROR = 1  # nothing was written
EXIT_PARTIAL_RESULT = 3  # the result was written, but its summary lists `problems`


class _KeyValueAction(argparse.Action):
    """Collects repeated FIELD=NAME arguments into a dictionary."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        _: str | None = None,
    ) -> None:
        field_name, separator, column_name = values.partition("=")
        if not separator:
            parser.error(f"--{self.dest} takes FIELD=NAME, as in effect_allele=ALT")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | {field_name: column_name})


class _FloatListAction(argparse.Action):
    """Collects numbers that are separated by spaces or commas, or repeated, into one list."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        _: str | None = None,
    ) -> None:
        try:
            numbers = [float(number_text) for value in values for number_text in value.split(",")]
        except ValueError:
            parser.error(f"{format_option(self.dest)} takes numbers, not {' '.join(values)}")
        setattr(namespace, self.dest, getattr(namespace, self.dest, []) + numbers)


def _get_argparse_options(annotation: Any) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` that parse a value of the type `annotation`."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is Literal:
        return {"choices": type_arguments, "type": type(type_arguments[0])}
    if annotation is bool:
        return {"action": "store_true"}
    if annotation == Sequence[float]:
        return {"action": _FloatListAction, "nargs": "+", "metavar": "X"}
    if origin is Mapping:
        return {"action": _KeyValueAction, "metavar": "FIELD=NAME"}
    if origin is Sequence or any(get_origin(member_type) is Sequence for member_type in type_arguments):
        return {"action": "extend", "nargs": "+"}
    member_types = [member_type for member_type in type_arguments if member_type is not NoneType]
    if len(member_types) == 1:
        return _get_argparse_options(member_types[0])
    return {"type": annotation if annotation in (int, float) else str}


def _wrap_paragraphs(text: str) -> str:
    """Wrap each paragraph of `text` to the terminal's width, less the indentation of an argument group."""
    width = max(shutil.get_terminal_size().columns - 4, 20)
    return "\n\n".join(
        textwrap.fill(" ".join(paragraph.split()), width, break_on_hyphens=False)
        for paragraph in text.split("\n\n")
    )


def _get_description(docstring: str) -> str:
    """Return the text of `docstring` before its first section."""
    return docstring.partition("\nArgs:")[0].partition("\nExample:")[0].strip()


def _build_help_texts(parameters: Mapping[str, ParameterSpec], docstring: str) -> dict[str, str]:
    """Return the help text of each of `parameters`: its `Args:` entry in `docstring`, and its default."""
    entries = docstring_parser.parse(docstring, docstring_parser.DocstringStyle.GOOGLE).params
    descriptions_by_name = {entry.arg_name: entry.description or "" for entry in entries}
    help_texts = {}
    for name, parameter in parameters.items():
        help_text = " ".join(descriptions_by_name[name].split())
        default = parameter.parameter.default
        if not parameter.is_required and default not in (None, ()) and not isinstance(default, bool):
            default_text = ", ".join(map(str, default)) if isinstance(default, tuple) else default
            help_text += f" Default: {default_text}."
        help_texts[name] = help_text
    return help_texts


def _add_option(parser: Any, name: str, parameter: ParameterSpec, help_text: str) -> None:
    """Add the option or positional argument `name` to `parser`, which may be an argument group."""
    argparse_options = _get_argparse_options(parameter.value_type)
    if parameter.find_marker(RepeatableOption):
        argparse_options["action"] = "append"
    if parameter.parameter.default is True:
        argparse_options["action"] = argparse.BooleanOptionalAction
    if method_choice := parameter.find_marker(MethodChoice):
        argparse_options["choices"] = list(method_choice.load_methods())
    argparse_options["help"] = help_text.replace("%", "%%")
    if parameter.is_positional:
        parser.add_argument(name, metavar=name.upper(), **argparse_options)
    else:
        parser.add_argument(
            format_option(name), dest=name, required=parameter.is_required, **argparse_options
        )


def _add_method_options(
    parser: argparse.ArgumentParser, title: str, options_class: type, added_names: set[str]
) -> None:
    """Add an argument group with the fields of a method's `options_class`, and extend `added_names`.

    argparse accepts each option once. So an option in `added_names`, which an earlier method also takes,
    has its help text for this method in the group's description.
    """
    docstring = inspect.getdoc(options_class) or ""
    parameters = {
        name: ParameterSpec.from_parameter(parameter)
        for name, parameter in inspect.signature(options_class, eval_str=True).parameters.items()
    }
    group = parser.add_argument_group(title)
    paragraphs = [_get_description(docstring)]
    for name, help_text in _build_help_texts(parameters, docstring).items():
        if name in added_names:
            paragraphs.append(f"{format_option(name)}: {help_text}")
        else:
            _add_option(group, name, parameters[name], help_text)
    group.description = _wrap_paragraphs("\n\n".join(paragraphs))
    added_names.update(parameters)


def _add_command_options(parser: argparse.ArgumentParser, spec: CommandSpec) -> None:
    """Add the options of the command `spec`, those that all commands take, and those of its methods."""
    for name, help_text in _build_help_texts(spec.parameters, spec.docstring).items():
        _add_option(parser, name, spec.parameters[name], help_text)
    parser.add_argument(
        "--executor",
        choices=("auto", "local", "spark"),
        help="The executor that runs the tasks: local uses this machine's cores and needs no Java, and spark "
        "uses a Spark session. auto selects Spark under spark-submit, Spark Connect, Databricks or a "
        "configured cluster, or for an input that only Spark reads, and otherwise local. Default: auto.",
    )
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="Log the executor, the storage backends, and each stage's plan and time to standard error.",
    )
    added_names = set(spec.parameters)
    for choice_name, choice in spec.find_markers(MethodChoice).items():
        for method_name, method in choice.load_methods().items():
            title = f"options of {format_option(choice_name)} {method_name}"
            _add_method_options(parser, title, method.options, added_names)


def _add_subparser(
    subparsers: Any, name: str, docstring: str, **parser_options: Any
) -> argparse.ArgumentParser:
    """Add the command `name`. Its help starts with the description in `docstring`, and ends with its example.

    The example is not wrapped, so that it can be copied into a shell.
    """
    example = textwrap.dedent(docstring.partition("\nExample:\n")[2])
    return subparsers.add_parser(
        name,
        help=docstring.partition("\n")[0],
        description=_wrap_paragraphs(_get_description(docstring)),
        epilog="example:\n" + textwrap.indent(example, "  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **parser_options,
    )


def _fetch_jars() -> object:
    """Download Delta Lake's jars, unless they are cached, and print their directory.

    On a machine without network access, set PRS_SPARK_JARS to a copy of that directory.

    Example:
        prs-spark jars
    """
    from prs_spark.runtime.jars import find_java, get_delta_jars

    return get_delta_jars(find_java())[0].parent


def _pack_environment(out: str, overwrite: bool) -> object:
    """Write an archive of the Python environment, and Delta Lake's jars, for a cluster's executors.

    Pass them to spark-submit as --archives and --jars, so that the cluster needs no network access.

    Example:
        prs-spark pack --out packed
    """
    from prs_spark.runtime.environment_archive import pack_environment

    return pack_environment(out, overwrite)


def _add_utility_commands(subparsers: Any) -> None:
    """Add `jars` and `pack`, which need no executor and have no public function."""
    jars_parser = _add_subparser(subparsers, "jars", inspect.getdoc(_fetch_jars) or "")
    jars_parser.set_defaults(utility=_fetch_jars)
    pack_parser = _add_subparser(subparsers, "pack", inspect.getdoc(_pack_environment) or "")
    pack_parser.add_argument(
        "--out", required=True, help="The output directory for environment.tar.gz and the subdirectory jars."
    )
    pack_parser.add_argument(
        "--overwrite",
        action="store_true",
        help="Replace an existing archive in --out, which is otherwise an error.",
    )
    pack_parser.set_defaults(utility=_pack_environment)


def parse_arguments(argv: Sequence[str]) -> dict[str, Any]:
    """Return the options in `argv`, and its command as `function` or `utility`.

    If `argv` starts with a command, no other command's module is imported.
    """
    selected_name = argv[0] if argv and argv[0] in COMMAND_MODULES else None
    parser = argparse.ArgumentParser(prog="prs-spark", description="Polygenic scores for a whole biobank.")
    if not selected_name:
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=version("prs-spark"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in [selected_name] if selected_name else COMMAND_MODULES:
        function = load_command(name)
        spec = get_spec(function)
        subparser = _add_subparser(
            subparsers, name, spec.docstring, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        subparser.set_defaults(function=function)
        if selected_name:
            _add_command_options(subparser, spec)
    _add_utility_commands(subparsers)
    return vars(parser.parse_args(argv))


def _run_command(function: Callable[..., Any], options: dict[str, Any], owns_process: bool) -> Any:
    """Call `function` on the executor in `options`. Under `auto`, retry on Spark if an input requires it.

    With `owns_process`, a local run may change process-wide settings.
    """
    from prs_spark.runtime.process import configure_process
    from prs_spark.runtime.session import create_executor

    executor_name = options.pop("executor", "auto")
    if options.pop("verbose", False):
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        logging.getLogger("prs_spark").setLevel(logging.DEBUG)
    executor = create_executor(executor_name)
    if owns_process and executor.name == "local":
        configure_process()
    executor.restarts_on_spark = executor_name == "auto" and executor.name == "local"
    logger.info("Executor: %s, with %d cores", executor.name, executor.parallelism)
    try:
        return function(executor, **options)
    except SparkRequiredError:
        if not executor.restarts_on_spark:
            raise
    logger.info("Executor: spark, since an input needs it")
    return function(create_executor("spark"), **options)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line `argv`, by default that of the process, and print the result.

    On success it returns, since a Databricks task treats even `sys.exit(0)` as a failure.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a notebook's stream has no encoding to configure
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse_arguments(sys.argv[1:] if argv is None else argv)
    if threading.current_thread() is threading.main_thread():
        # Exit through SystemExit, so that temporary directories are removed.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        if utility := options.pop("utility", None):  # it needs no executor
            print(utility(**options))
            return
        function = options.pop("function")
        result = _run_command(function, options, owns_process=argv is None)
    except InputError as error:
        print(f"prs-spark: {error}", file=sys.stderr)
        sys.exit(EXIT_INPUT_ERROR)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    from prs_spark.datasets.summary import format_result

    spec = get_spec(function)
    result_text = format_result(result, spec.get_details(result) if spec.get_details else None)
    try:
        print(result_text, flush=True)
    except BrokenPipeError:  # as when piped to `head`. The redirect keeps the flush at exit from failing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if result.summary.get("problems") and not spec.repeats_problems:
        sys.exit(EXIT_PARTIAL_RESULT)
