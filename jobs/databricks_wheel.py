"""Build a wheel that does not depend on pyspark or delta-spark, which would replace Databricks' own.

Usage: python jobs/databricks_wheel.py [OUTPUT_DIRECTORY]. The default is dist/databricks.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    project_directory = Path(__file__).resolve().parents[1]
    output_directory = sys.argv[1] if len(sys.argv) > 1 else project_directory / "dist/databricks"
    with tempfile.TemporaryDirectory() as build_directory:
        shutil.copytree(
            project_directory / "prs_spark",
            f"{build_directory}/prs_spark",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        shutil.copy(project_directory / "README.md", build_directory)
        pyproject_text = re.sub(
            r'(?m)^ +"(pyspark|delta-spark)\b.*\n', "", (project_directory / "pyproject.toml").read_text()
        )
        Path(build_directory, "pyproject.toml").write_text(pyproject_text)
        # Environments that uv creates have no pip.
        uv_path = shutil.which("uv") or shutil.which("uv", path=project_directory / ".uv/bin")
        pip_command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir"]
        build_command = [uv_path, "build", "--wheel", "--out-dir"] if uv_path else pip_command
        subprocess.run([*build_command, output_directory, "--quiet", build_directory], check=True)
