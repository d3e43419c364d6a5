"""YAML and TOML files, within limits on their size and nesting."""

import re
import tomllib
from typing import Any

import yaml

from prs_spark.errors import InputError, require
from prs_spark.formats.text.streams import open_text

_MAX_DEPTH = 32
_MAX_YAML_LENGTH = 256 << 10  # characters
_MAX_YAML_VALUES = 100_000  # with aliases expanded
_MAX_TOML_LENGTH = 4 << 20
# An unterminated string matches to the end of its line or of the text, so that no text is scanned twice.
_TOML_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^"\\]|"(?!""))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?|'
    r"'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)


def _read_bounded_text(path: str, max_length: int) -> str:
    """Return the text of `path`. Reject a file of more than `max_length` characters."""
    with open_text(path) as stream:
        text = stream.read(max_length + 1)
    require(
        len(text) <= max_length,
        f"{path} is larger than {max_length >> 10:,} kB. Check that it is the right file.",
    )
    return text


def _validate_depth(path: str, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(f"{path} is nested over {_MAX_DEPTH} levels deep. Check that it is the right file.")


def read_yaml(path: str) -> Any:
    """Parse the YAML file `path` with the safe loader, after checking its size and nesting depth."""
    text = _read_bounded_text(path, _MAX_YAML_LENGTH)
    try:
        _validate_yaml_size(path, text)
        return yaml.safe_load(text)
    except InputError:
        raise
    except Exception as error:  # a value that does not match its tag may raise any exception
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is not valid YAML ({cause}). Fix or remove it.") from error


def _validate_yaml_size(path: str, text: str) -> None:
    """Check the nesting depth and the value count of `text` from parser events, without building objects."""
    value_count = 0
    # An anchor counts as the limit until its collection ends, so that a recursive alias is rejected.
    value_count_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # the anchor, and `value_count` at the start
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            value_count_by_anchor[event.anchor] = _MAX_YAML_VALUES
            _validate_depth(path, len(open_collections))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            value_count_by_anchor[anchor] = value_count - start_count
        value_count += value_count_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if value_count > _MAX_YAML_VALUES:
            raise InputError(
                f"{path} has over {_MAX_YAML_VALUES:,} values, counting its aliases. Fix or remove it."
            )


def read_toml(path: str) -> dict[str, Any]:
    """Parse the TOML file `path`, after checking its size and nesting depth."""
    text = _read_bounded_text(path, _MAX_TOML_LENGTH)
    # Check the depth first: the parser recurses into brackets, and uses quadratic memory for dotted keys.
    bracket_depth = dot_count = 0
    for token in re.findall(r"[\[\]{}.,=\n]", _TOML_STRING_OR_COMMENT.sub("", text)):
        bracket_depth += (token in "[{") - (token in "]}")
        dot_count = dot_count + 1 if token == "." else 0
        _validate_depth(path, bracket_depth + dot_count)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Fix that line.") from error
