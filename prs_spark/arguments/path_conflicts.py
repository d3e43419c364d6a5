"""The check that no output path of a command overlaps one of its inputs or other outputs."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from urllib.parse import unquote, urlparse

from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.genotypes import find_companion_files, resolve_main_file


def validate_disjoint_paths(input_paths: Sequence[str], output_paths: Sequence[str]) -> None:
    """Raise `InputError` if an output path equals, contains or is inside an input or another output."""
    for output_path, input_path in product(
        output_paths, _expand_input_paths(input_paths) if output_paths else ()
    ):
        relation = _describe_path_overlap(output_path, input_path)
        require(
            not relation, f"The output {output_path} {relation} the input {input_path}. Write it elsewhere."
        )
    for output_path, other_path in combinations(output_paths, 2):
        relation = _describe_path_overlap(output_path, other_path)
        require(
            not relation,
            f"The output {output_path} {relation} the output {other_path}. Give each a separate path.",
        )


def _expand_input_paths(input_paths: Sequence[str]) -> Iterator[str]:
    """Yield `input_paths` with local wildcards expanded, and the companion files of genotype files."""
    for input_path in input_paths:
        if files.is_remote(input_path):  # not expanded: only Spark may have credentials for it
            yield input_path
            continue
        for path in files.expand_glob(input_path) or [input_path]:
            yield path
            if main_path := resolve_main_file(path):
                yield from (main_path, *find_companion_files(main_path))


def _describe_path_overlap(output_path: str, other_path: str) -> str | None:
    """Return the verb that relates `output_path` to `other_path` in a message, or None if disjoint."""
    output_prefix = _normalise_path(output_path)
    other_prefix = _normalise_path(other_path)
    if output_prefix == other_prefix:
        return "is"
    if other_prefix.startswith(output_prefix):
        return "holds"
    if output_prefix.startswith(other_prefix):
        return "lies in"
    resolved_paths = (output_prefix[:-1], other_prefix[:-1])
    if all(map(os.path.exists, resolved_paths)) and os.path.samefile(*resolved_paths):
        return "is"  # on a case-insensitive file system, or through another mount
    return None


def _normalise_path(path: str) -> str:
    """Return the canonical form of `path` with one trailing slash, so that a prefix is an ancestor."""
    if files.is_remote(path):
        return re.sub("^s3[an]:", "s3:", path).rstrip("/") + "/"
    if path.startswith("file:"):
        path = unquote(urlparse(path).path)
    return os.path.realpath(path).rstrip("/") + "/"
