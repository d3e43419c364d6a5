"""The Databricks bundle."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from databricks.bundles.jobs import Job
from processes import PROJECT_ROOT


@pytest.fixture(scope="module")
def bundle():
    """The parsed databricks.yml."""
    return yaml.safe_load((PROJECT_ROOT / "databricks.yml").read_text())


def test_bundle_uses_dynamic_wheel_version(bundle):
    assert bundle["artifacts"]["prs_spark"]["dynamic_version"]


def test_job_schema_rejects_misspelt_key(bundle):
    with pytest.raises(ValueError, match="shedule"):
        Job.from_dict(bundle["resources"]["jobs"]["nightly"] | {"shedule": {}})


def test_wheel_has_job_entry_point_and_no_spark_dependency(bundle, tmp_path):
    job = Job.from_dict(bundle["resources"]["jobs"]["nightly"])

    subprocess.run([sys.executable, PROJECT_ROOT / "jobs/databricks_wheel.py", tmp_path], check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        text_by_file = {Path(name).name: wheel.read(name).decode() for name in wheel.namelist()}
    requirements = re.findall(r"Requires-Dist: ([\w-]+)[^;\n]*\n", text_by_file["METADATA"])

    assert f"{job.tasks[0].python_wheel_task.entry_point} = " in text_by_file["entry_points.txt"]
    assert "numba" in requirements
    assert not {"pyspark", "delta-spark"} & set(requirements)
    assert "evaluation.html" in text_by_file
