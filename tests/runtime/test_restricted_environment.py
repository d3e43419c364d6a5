"""An ASCII locale, and a limit on the address space."""

import io
import resource
import sys

import pytest
from support import write_delimited

from prs_spark import InputError, cli
from prs_spark.runtime.jars import find_java


def test_summary_is_escaped_when_stdout_is_ascii(tmp_path, monkeypatch):
    weights_path = write_delimited(tmp_path / "weights.txt", "ID Allele Größe", "rs1 A -0.5")
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    cli.main(["import-weights", str(weights_path), "--out", str(tmp_path / "weights")])

    assert rb"Gr\xf6\xdfe" in stdout.buffer.getvalue()


def test_jvm_failure_is_attributed_to_address_space_limit(tmp_path, monkeypatch):
    java_path = tmp_path / "bin/java"
    java_path.parent.mkdir()
    java_path.write_text("#!/bin/sh\necho Could not reserve enough space for object heap\nexit 1\n")
    java_path.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (3_000_000_000, 3_000_000_000))

    with pytest.raises(InputError, match=r"Could not reserve.*\n.*3\.0 GB \(ulimit -v\)"):
        find_java()
