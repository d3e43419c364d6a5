"""Packaging of this Python environment and Delta's jars, for a cluster without network access."""

import os
import shutil
import tarfile
from importlib.metadata import Distribution, distribution
from pathlib import Path
from shlex import quote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prs_spark.formats.output import open_atomic_writer, validate_output_path
from prs_spark.runtime.jars import find_java, get_delta_jars

_PACKAGES_PROVIDED_BY_SPARK = {"pyspark", "py4j", "delta-spark"}


def _collect_dependencies(
    package_name: str, distributions: dict[str, Distribution]
) -> dict[str, Distribution]:
    """Add `package_name` and its transitive dependencies to `distributions`, and return that mapping.

    Packages that Spark provides, and optional extras, are omitted.
    """
    distributions[package_name] = distribution(package_name)
    for requirement in map(Requirement, distributions[package_name].requires or ()):
        dependency_name = canonicalize_name(requirement.name)
        is_required = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if is_required and dependency_name not in {*distributions, *_PACKAGES_PROVIDED_BY_SPARK}:
            _collect_dependencies(dependency_name, distributions)
    return distributions


def pack_environment(output_directory: str, overwrite: bool = False) -> str:
    """Write environment.tar.gz and jars/ to `output_directory`, and return the options for spark-submit."""
    archive_path = validate_output_path(
        os.path.abspath(os.path.join(os.path.expanduser(output_directory), "environment.tar.gz")), overwrite
    )
    jars = get_delta_jars(find_java())
    jar_directory = Path(archive_path).with_name("jars")
    package_directory = Path(__file__).parents[1]
    # The package itself is taken from where it runs, since an editable install lists none of its files.
    files_by_member_name = {
        str(file.relative_to(package_directory.parent)): file
        for file in package_directory.rglob("*")
        if file.is_file()
    }
    for installed in _collect_dependencies("prs-spark", {}).values():
        files_by_member_name |= {
            str(file): Path(str(file.locate())) for file in installed.files or () if ".." not in file.parts
        }
    with (
        open_atomic_writer(archive_path) as stream,
        tarfile.open(fileobj=stream, mode="w|", dereference=True) as tar,
    ):
        for name, file in sorted(files_by_member_name.items()):
            if "__pycache__" not in name and file.suffix != ".pth" and file.is_file():
                tar.add(file, name)
    jar_directory.mkdir(exist_ok=True)
    for jar in jars:
        shutil.copy(jar, jar_directory)
    python_path_option = "--conf spark.executorEnv.PYTHONPATH=environment"
    archives_option = f"--archives {quote(f'{archive_path}#environment')}"
    jars_option = f"--jars {quote(f'{jar_directory}/*')}"
    return f"{archives_option} {python_path_option} {jars_option}"
