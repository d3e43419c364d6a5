"""Run the commands of docs/tutorial.md, and compare their output with the page.

After a change to the output, `python tests/test_tutorial.py` writes the current output into the page.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PAGE_PATH = Path(__file__).parents[1] / "docs/tutorial.md"
DISPLAYED_DIRECTORY = "/data/tutorial"  # replaces the temporary directory in the output

CONSOLE_BLOCK_PATTERN = re.compile(r"(?ms)(?<=^```console\n).*?(?=^```$)")
STEP_PATTERN = re.compile(r"(?m)^\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!\$ ).*\n)*)")
# Digits in a name, such as h2, s0_1 or GRCh37, are text.
NUMBER_PATTERN = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?(?!\w)")

# Before the fit, processors differ only by rounding. Rounding can also change the sampler's random path, so
# from the fit on, the tolerances cover the differences between runs with different seeds.
ROUNDING_TOLERANCE = {"rel": 2e-3, "abs": 1.5e-3}
SAMPLER_TOLERANCE = {"rel": 0.05, "abs": 0.05}
SAMPLER_TOLERANCES_BY_LABEL = {
    "alpha:": {"abs": 0.3},
    "candidates:": {"abs": 1},
    "chains retained:": {"abs": 1},
    "rounds:": {"abs": 7},
    "mean_q": {"abs": 0.12},  # samples near a boundary move between deciles
}


def run_command(command, working_directory):
    """Run the shell `command` with `prs-spark` on the local executor, and return its standard output."""
    prelude = f'prs-spark() {{ {shlex.quote(sys.executable)} -m prs_spark "$@" --executor local; }}'
    process = subprocess.run(
        ["bash", "-e", "-c", f"{prelude}\n{command}"],
        cwd=working_directory,
        env=os.environ | {"PRS_SPARK_PROGRESS": "0", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, f"{command}\n{process.stdout}{process.stderr}"
    return process.stdout.replace(str(working_directory.resolve()), DISPLAYED_DIRECTORY)


def assert_output_matches(actual_output, expected_output, uses_sampler):
    """Compare text exactly, and numbers within a tolerance. Integers are exact unless listed by label."""
    assert NUMBER_PATTERN.sub("#", actual_output) == NUMBER_PATTERN.sub("#", expected_output)
    line_pairs = zip(actual_output.splitlines(), expected_output.splitlines(), strict=True)
    for actual_line, expected_line in line_pairs:
        labels = [label for label in SAMPLER_TOLERANCES_BY_LABEL if label in expected_line]
        number_pairs = zip(*map(NUMBER_PATTERN.findall, [actual_line, expected_line]), strict=True)
        for actual_text, expected_text in number_pairs:
            if uses_sampler and labels:
                tolerance = SAMPLER_TOLERANCES_BY_LABEL[labels[0]]
            elif "." not in actual_text + expected_text:
                tolerance = {"abs": 0}
            else:
                tolerance = SAMPLER_TOLERANCE if uses_sampler else ROUNDING_TOLERANCE
            actual, expected = (float(text.replace(",", "")) for text in (actual_text, expected_text))
            assert actual == pytest.approx(expected, **tolerance), f"{actual_line!r} != {expected_line!r}"


def test_tutorial_shows_the_output_of_its_commands(tmp_path):
    console_text = "".join(CONSOLE_BLOCK_PATTERN.findall(PAGE_PATH.read_text(encoding="utf-8")))
    assert STEP_PATTERN.sub("", console_text) == "", "Each console block must start with a command."

    uses_sampler = False
    for command, expected_output in STEP_PATTERN.findall(console_text):
        uses_sampler |= command.startswith("prs-spark fit")
        assert_output_matches(run_command(command, tmp_path), expected_output, uses_sampler)

    assert (tmp_path / "evaluation/report.html").is_file()


@pytest.mark.parametrize(
    "actual_output", ["h3: 0.3 of 2,000\n", "h2: 0.4 of 2,000\n", "h2: 0.3 of 2,001\n", "h2: 0.3\n", ""]
)
def test_comparison_rejects_changed_text_and_numbers(actual_output):
    with pytest.raises(AssertionError):
        assert_output_matches(actual_output, "h2: 0.3 of 2,000\n", uses_sampler=True)


def update_page(working_directory):
    """Run the page's commands in `working_directory`, and replace their output in the page."""

    def update_step(step):
        return f"$ {step['command']}\n{run_command(step['command'], working_directory)}"

    def update_block(block):
        return STEP_PATTERN.sub(update_step, block[0])

    page_text = CONSOLE_BLOCK_PATTERN.sub(update_block, PAGE_PATH.read_text(encoding="utf-8"))
    PAGE_PATH.write_text(page_text, encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        update_page(Path(temporary_directory))
