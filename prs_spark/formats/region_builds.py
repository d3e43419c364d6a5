"""The genome build of a BED file, which the format does not record."""

import os
import re
from collections.abc import Mapping, Sequence

from prs_spark.errors import require
from prs_spark.formats.regions import find_bed_table
from prs_spark.formats.sites import recognise_build

# The lengths in bases of chromosomes 1 to 22.
_AUTOSOME_LENGTHS = {
    "GRCh37": (
        *(249250621, 243199373, 198022430, 191154276, 180915260, 171115067, 159138663, 146364022),
        *(141213431, 135534747, 135006516, 133851895, 115169878, 107349540, 102531392, 90354753),
        *(81195210, 78077248, 59128983, 63025520, 48129895, 51304566),
    ),
    "GRCh38": (
        *(248956422, 242193529, 198295559, 190214555, 181538259, 170805979, 159345973, 145138636),
        *(138394717, 133797422, 135086622, 133275309, 114364328, 107043718, 101991189, 90338345),
        *(83257441, 80373285, 58617616, 64444167, 46709983, 50818468),
    ),
}
_BUILD_NAME_PATTERN = (
    r"(?i)(?:(?<![a-z])|(?<=to))(hg(?:18|19|38)|GRCh3[678]|NCBI36|hs37d5|CHM13|b3[678])(?!\d)"
)
_FLANK_BASES = 10_000  # how far a padded interval may start beyond the end of its chromosome


def find_declared_build(path: str, header_lines: Sequence[str]) -> str | None:
    """Return the build that `header_lines` name, or else the file name. Text that names two is ignored."""
    declarations = [line for line in header_lines if re.match(r"(?i)#*\s*genome_build\b", line)]
    for text in (" ".join(declarations), " ".join(header_lines), os.path.basename(path)):
        builds = set(map(recognise_build, re.findall(_BUILD_NAME_PATTERN, text)))
        if len(builds) == 1:
            return builds.pop()
    return None


def infer_build(max_positions: Mapping[str, int]) -> str | None:
    """Return GRCh37 or GRCh38 if only its chromosomes are long enough for `max_positions`, by chromosome."""
    compatible_builds = [
        build
        for build, lengths in _AUTOSOME_LENGTHS.items()
        if all(
            max_positions.get(str(chromosome), 0) <= length + _FLANK_BASES
            for chromosome, length in enumerate(lengths, 1)
        )
    ]
    return compatible_builds[0] if len(compatible_builds) == 1 else None


def verify_build(
    path: str, max_starts: Mapping[str, int], target_label: str, target_build: str | None
) -> bool:
    """Reject the BED file `path` if its build differs from `target_build`, the build of `target_label`.

    `max_starts` is the file's largest start position on each chromosome. Return whether the file declares a
    build, or its coordinates confirm `target_build`.
    """
    table = find_bed_table(path)
    declared_build = find_declared_build(path, table.preamble if table else [])
    inferred_build = infer_build(max_starts) if target_build in _AUTOSOME_LENGTHS else None
    build_by_evidence = {
        "as its name or header says": declared_build,
        "as its coordinates show": inferred_build,
    }
    for evidence, build in build_by_evidence.items():
        require(
            not (build and target_build) or build == target_build,
            f"{path} is on {build}, {evidence}, and {target_label} is on {target_build}. Lift the file over, "
            f"or use its release for {target_build}.",
        )
    return bool(declared_build or inferred_build)
