"""The `--help` text of each command: its example, and the descriptions of its options."""

import inspect
import re
import shlex

import docstring_parser
import pytest

from prs_spark.arguments.command import get_spec
from prs_spark.cli import parse_arguments
from prs_spark.commands.registry import COMMAND_MODULES, load_command
from prs_spark.errors import format_option
from prs_spark.methods.registry import METHODS

ALL_COMMAND_NAMES = [*COMMAND_MODULES, "jars", "pack"]
MIN_DESCRIPTION_WORDS = 5
_OWNER_NAMES = "|".join([*ALL_COMMAND_NAMES, *METHODS])
CROSS_REFERENCE_PATTERN = re.compile(
    rf"\b(as for|same as|see (above|below)|likewise|ditto|(as in|see|like) `?({_OWNER_NAMES})\b)",
    re.IGNORECASE,
)


@pytest.fixture
def get_help(capsys, monkeypatch):
    """Return a function that returns a command's `--help` text, on a terminal narrower than the examples."""
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def capture_help(command_name):
        with pytest.raises(SystemExit) as exit_info:
            parse_arguments([command_name, "--help"])
        assert exit_info.value.code == 0
        return capsys.readouterr().out

    return capture_help


def parse_example(help_text):
    """Parse the command line at the end of `help_text`, and return its program name and its options."""
    example = help_text.rpartition("\nexample:\n")[2]
    program_name, *argv = shlex.split(example.replace("\\\n", " "))
    return program_name, parse_arguments(argv)


def get_descriptions(documented_object):
    """Return the `Args:` entries of a docstring by parameter name, each on one line."""
    entries = docstring_parser.parse(inspect.getdoc(documented_object)).params
    return {entry.arg_name: " ".join(entry.description.split()) for entry in entries}


def assert_self_contained(description):
    """Assert that `description` is a sentence that does not defer to another command's or method's."""
    assert len(description.split()) >= MIN_DESCRIPTION_WORDS, description
    assert description.endswith("."), description
    assert not CROSS_REFERENCE_PATTERN.search(description), description


def remove_whitespace(text):
    return "".join(text.split())


@pytest.mark.parametrize("command_name", ALL_COMMAND_NAMES)
def test_help_ends_with_unwrapped_docstring_example_that_parses(command_name, get_help):
    help_text = get_help(command_name)

    program_name, options = parse_example(help_text)

    assert program_name == "prs-spark"
    function = options.get("function") or options["utility"]
    (example,) = docstring_parser.parse(inspect.getdoc(function)).examples
    expected_lines = [line.strip() for line in example.description.splitlines()]
    actual_lines = [line.strip() for line in help_text.splitlines()[-len(expected_lines) :]]
    assert actual_lines == expected_lines
    assert actual_lines[0].split()[:2] == ["prs-spark", command_name]


@pytest.mark.parametrize("command_name", COMMAND_MODULES)
def test_help_has_self_contained_description_of_every_option(command_name, get_help):
    function = load_command(command_name)
    descriptions = get_descriptions(function)

    help_text = remove_whitespace(get_help(command_name))

    for option_name in get_spec(function).parameters:
        assert_self_contained(descriptions[option_name])
        assert remove_whitespace(descriptions[option_name]) in help_text


@pytest.mark.parametrize("method_name", METHODS)
def test_fit_help_describes_every_method_option_in_that_methods_group(method_name, get_help):
    options_class = METHODS[method_name].options
    descriptions = get_descriptions(options_class)

    groups = get_help("fit").split("\noptions of --method ")

    (group_text,) = [group for group in groups if group.startswith(f"{method_name}:")]
    for option_name in inspect.signature(options_class).parameters:
        assert_self_contained(descriptions[option_name])
        assert format_option(option_name) in group_text
        assert remove_whitespace(descriptions[option_name]) in remove_whitespace(group_text)


@pytest.mark.parametrize("command_name", COMMAND_MODULES)
def test_help_omits_returns_section_of_docstring(command_name, get_help):
    returns_text = docstring_parser.parse(load_command(command_name).__doc__).returns.description

    help_text = get_help(command_name)

    assert "Returns:" not in help_text
    assert remove_whitespace(returns_text) not in remove_whitespace(help_text)
