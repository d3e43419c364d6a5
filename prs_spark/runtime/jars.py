"""Delta's jars for the embedded session: from a user-specified directory, or downloaded once from Maven."""

import os
import re
import resource
import shutil
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path
from xml.sax.saxutils import quoteattr

import platformdirs

from prs_spark.errors import InputError, require

_IVY_SETTINGS_TEMPLATE = """<ivysettings><settings defaultResolver="maven"/><caches defaultCacheDir={cache}/>
<resolvers><ibiblio name="maven" m2compatible="true" {root}/></resolvers></ivysettings>"""
# Spark already includes Delta's other dependencies, in the versions that Spark needs.
_IVY_MODULE_TEMPLATE = """\
<ivy-module version="2.0"><info organisation="local" module="prs-spark"/><dependencies>
<dependency org="io.delta" name="{name}" rev="{version}" conf="default->default"/>
<exclude org="(?!io\\.delta|io\\.unitycatalog|local).*" module=".*" artifact=".*" type=".*" ext=".*"
 matcher="regexp"/></dependencies></ivy-module>"""


def find_java() -> str:
    """Return the path of the `java` executable that Spark will start. Reject a version below 17."""
    java_home = os.environ.get("JAVA_HOME")
    java_path = shutil.which("java", path=str(Path(java_home, "bin")) if java_home else None)
    advice = "Install Java 25 (Debian 13: apt install openjdk-25-jre-headless) and point JAVA_HOME at it."
    if java_path is None:
        raise InputError(
            f"Java was not found {f'in JAVA_HOME={java_home}' if java_home else 'on the PATH'}. {advice}"
        )
    result = subprocess.run([java_path, "-version"], capture_output=True, text=True, errors="replace")
    version_match = re.search(r'version "(\d+)', result.stderr)
    if version_match is None:
        output = " ".join(f"{result.stdout} {result.stderr}".split())[:300]
        raise InputError(
            f"`{java_path} -version` failed with exit status {result.returncode}: {output}\n"
            f"{describe_address_space_limit() or advice}"
        )
    require(int(version_match[1]) >= 17, f"{java_path} is not Java 17 or newer, which Spark needs. {advice}")
    return java_path


def describe_address_space_limit() -> str | None:
    """Return advice on RLIMIT_AS for a JVM that failed to start, or None if there is no such limit."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return None
    return (
        f"The address space is limited to {limit_bytes / 1e9:.1f} GB (ulimit -v), and Java reserves far more "
        "virtual memory than it uses. Raise or remove that limit, and limit resident memory instead."
    )


def get_delta_jars(java_path: str) -> list[Path]:
    """Return the jars in PRS_SPARK_JARS, or else those in the user's cache, downloading them on first use."""
    artifact_name = f"delta-spark_{'.'.join(version('pyspark').split('.')[:2])}_2.13"
    delta_version = version("delta-spark")
    if user_directory := os.environ.get("PRS_SPARK_JARS"):
        jar_directory = Path(user_directory).expanduser().resolve()
        require(
            any(jar_directory.glob(f"*{artifact_name}-*.jar"))
            and any(jar_directory.glob("*delta-storage-*.jar")),
            f"PRS_SPARK_JARS={user_directory} lacks {artifact_name}-{delta_version}.jar or "
            f"delta-storage-{delta_version}.jar. Run `prs-spark jars` on a machine with network access and "
            "copy the directory that it prints.",
        )
    else:
        jar_directory = platformdirs.user_cache_path("prs-spark") / f"{artifact_name}-{delta_version}"
        if not jar_directory.exists():
            _download_jars(java_path, artifact_name, delta_version, jar_directory)
    return sorted(jar_directory.glob("*.jar"))


def _download_jars(java_path: str, artifact_name: str, delta_version: str, jar_directory: Path) -> None:
    """Download the Delta artifact and its dependencies to `jar_directory`, with Spark's bundled Ivy."""
    from pyspark.find_spark_home import _find_spark_home

    mirror = os.environ.get("PRS_SPARK_MAVEN_MIRROR")
    try:
        jar_directory.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Delta's jars cannot be cached in {jar_directory.parent} ({error.strerror}). "
            "Set XDG_CACHE_HOME to a writable directory, or PRS_SPARK_JARS to a directory with the jars."
        ) from error
    with tempfile.TemporaryDirectory(dir=jar_directory.parent) as temporary_path:
        work_directory = Path(temporary_path)
        root_attribute = f"root={quoteattr(mirror)}" if mirror else ""
        (work_directory / "settings.xml").write_text(
            _IVY_SETTINGS_TEMPLATE.format(cache=quoteattr(temporary_path), root=root_attribute)
        )
        (work_directory / "ivy.xml").write_text(
            _IVY_MODULE_TEMPLATE.format(name=artifact_name, version=delta_version)
        )
        ivy_jar = next(Path(_find_spark_home(), "jars").glob("ivy-*.jar"))
        options = ["-settings", "settings.xml", "-ivy", "ivy.xml", "-error"]
        options += ["-retrieve", "jars/[artifact]-[revision].[ext]"]
        result = subprocess.run(
            [java_path, "-cp", ivy_jar, "org.apache.ivy.Main", *options],
            cwd=work_directory,
            capture_output=True,
        )
        require(
            result.returncode == 0,
            f"Delta's jars (io.delta:{artifact_name}:{delta_version}) could not be fetched from "
            f"{'PRS_SPARK_MAVEN_MIRROR' if mirror else 'Maven Central'}. Set PRS_SPARK_MAVEN_MIRROR to a "
            "Maven repository that this machine can access, or PRS_SPARK_JARS to a directory with the jars.",
        )
        if not jar_directory.exists():  # a concurrent run may have downloaded them
            (work_directory / "jars").rename(jar_directory)
