"""Rendering of HTML reports. Each is a single file that works offline, with user-supplied text escaped."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import jinja2

from prs_spark.datasets.summary import format_summary_lines
from prs_spark.formats.output import open_atomic_writer
from prs_spark.plots.figures import SvgFigure

# In a sequenced cohort, such a file and its directory are often named after a sample.
_VCF_EXTENSION_REGEX = r"\.(?:g?vcf|bcf)(?:\.(?:b?gz|zst))?(?!\w)"
_VCF_PATH_PATTERN = re.compile(rf"(?<!\S)\S*{_VCF_EXTENSION_REGEX}", re.IGNORECASE)
_REDACTED_PATH = "(genotype file)"


def redact_genotype_paths(values: Any, known_paths: list[str] | None = None) -> Any:
    """Return nested `values` without the paths of VCF and BCF files, which may contain sample IDs.

    A value that is such a path is replaced in full, also where a message repeats it, so such paths may
    contain spaces. `known_paths` are those values, longest first. By default they are collected from
    `values`.
    """
    if known_paths is None:
        known_paths = sorted(set(_find_genotype_paths(values)), key=len, reverse=True)
    if isinstance(values, dict):
        return dict(redact_genotype_paths(list(values.items()), known_paths))
    if isinstance(values, list | tuple):
        return [redact_genotype_paths(value, known_paths) for value in values]
    if not isinstance(values, str) or not re.search(_VCF_EXTENSION_REGEX, values, re.IGNORECASE):
        return values
    for path in known_paths:
        values = values.replace(path, _REDACTED_PATH)
    return _VCF_PATH_PATTERN.sub(_REDACTED_PATH, values)


def _find_genotype_paths(values: Any) -> Iterator[str]:
    """Yield the strings in nested `values` that are VCF or BCF paths, without any "(and N more)" suffix."""
    if isinstance(values, dict | list | tuple):
        children = values.values() if isinstance(values, dict) else values
        for child in children:
            yield from _find_genotype_paths(child)
    elif isinstance(values, str):
        regex_match = re.search(rf"{_VCF_EXTENSION_REGEX}(?=( \(and \d+ more\))?$)", values, re.IGNORECASE)
        if regex_match:
            yield values[: regex_match.end()]


def figure_to_data_uri(figure: SvgFigure) -> str:
    """Render `figure` as a base64 SVG data URI, for the `src` attribute of an image."""
    return f"data:image/svg+xml;base64,{base64.b64encode(figure._repr_svg_().encode()).decode()}"


def _format_number(value: float | None) -> str:
    """Format `value` with 3 decimals, or 4 significant digits from 100 up. None becomes an empty string."""
    if value is None:
        return ""
    return f"{value:.3f}" if abs(value) < 100 else f"{value:.4g}"


def write_page(output_path: str, template_name: str, **values: Any) -> None:
    """Render a template with `values`, after redacting genotype file paths, and write the page atomically."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prs_spark.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _format_number, "count": "{:,}".format, "lines": format_summary_lines}
    page = environment.get_template(template_name).render(**redact_genotype_paths(values))
    with open_atomic_writer(output_path) as stream:
        stream.write(page.encode())
