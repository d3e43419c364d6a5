"""A killed writer leaves no partial output."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from prs_spark.formats.output import write_table

WRITER_SCRIPT = """
import sys
from prs_spark.formats.output import open_atomic_writer
with open_atomic_writer(sys.argv[1]) as stream:
    stream.write(b"genotypes")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_writer(path):
    """Yield a process that has written to `path` atomically, and commits when its stdin closes."""
    command = [sys.executable, "-c", WRITER_SCRIPT, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def test_atomic_writer_leaves_no_partial_file_when_killed(tmp_path):
    with start_writer(tmp_path / "cohort.vcf.gz") as process:
        assert list(tmp_path.rglob(".partial"))
        process.kill()
    deadline = time.monotonic() + 60
    while os.listdir(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.01)

    assert not os.listdir(tmp_path)


def test_write_table_deletes_only_abandoned_staging_directories(tmp_path):
    with start_writer(tmp_path / "concurrent.txt"):
        abandoned_directory = tmp_path / ".prs-spark-abandoned"
        abandoned_directory.mkdir()
        (abandoned_directory / ".in-use").write_text(os.uname().nodename)
        (abandoned_directory / ".partial").write_text("genotypes")
        write_table(str(tmp_path / "next.tsv"), [])

    assert sorted(os.listdir(tmp_path)) == ["concurrent.txt", "next.tsv"]
    assert (tmp_path / "concurrent.txt").read_text() == "genotypes"
