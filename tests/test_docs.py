"""The manual's links resolve, and its generated API reference is current."""

import re
from collections import Counter
from pathlib import Path
from runpy import run_path

import pytest

import prs_spark
from prs_spark.arguments.command import get_spec
from prs_spark.commands.registry import COMMAND_MODULES, load_command

PROJECT_DIRECTORY = Path(__file__).parents[1]
API_PAGE_PATH = PROJECT_DIRECTORY / "docs/api.md"
PAGE_PATHS = [
    PROJECT_DIRECTORY / "README.md",
    PROJECT_DIRECTORY / "CHANGELOG.md",
    *sorted(PROJECT_DIRECTORY.glob("docs/*.md")),
]


def read_prose(page_path):
    """Return the Markdown of `page_path` without its fenced code blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page_path.read_text(encoding="utf-8"))


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the headings of `page_path`."""
    headings = re.findall(r"(?m)^#+ +(.+)$", read_prose(page_path))
    slug_counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{i}" if i else slug for slug, count in slug_counts.items() for i in range(count)}


def find_broken_links(page_path):
    """Return the relative link targets in `page_path` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page_path)):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(page_path):
    assert find_broken_links(page_path) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("## One sample's `report`\n\n```sh\n# comment\n```\n")
    page_path = tmp_path / "page.md"
    page_path.write_text(
        "# Title\n[a](#title) [b](other.md#one-samples-report) [c](https://example.org/absent)\n"
        "[d](absent.md) [e](#absent) [f](other.md#comment)\n"
    )

    assert find_broken_links(page_path) == ["absent.md", "#absent", "other.md#comment"]


def test_api_reference_is_current():
    expected_text = run_path(str(PROJECT_DIRECTORY / "docs/generate_api.py"))["generate_page"]()

    assert API_PAGE_PATH.read_text(encoding="utf-8") == expected_text, "Run `make docs`."


def test_api_reference_documents_every_public_name_and_command_parameter():
    _, *sections = API_PAGE_PATH.read_text(encoding="utf-8").split("\n### ")
    sections_by_name = {section.partition("\n")[0].strip("`"): section for section in sections}

    assert {*prs_spark.__all__, "plots.manhattan"} <= sections_by_name.keys()
    for function in map(load_command, COMMAND_MODULES):
        documented_names = re.findall(r"(?m)^\| `(\w+)` \|", sections_by_name[function.__name__])
        assert documented_names == list(get_spec(function).parameters)
