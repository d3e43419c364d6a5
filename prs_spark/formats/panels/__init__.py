"""Published LD reference panels, each in the file layout of the tool that it was made for."""

import os
from types import ModuleType

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.panels import gctb, ldpred2, prs_cs, viprs
from prs_spark.formats.panels.base import PublishedPanel

_LAYOUT_MODULES = (viprs, prs_cs, gctb, ldpred2)


def open_panel(directory: str) -> PublishedPanel:
    """Detect the layout of the single LD panel in `directory` or a subdirectory, and open the panel."""
    directory = files.to_absolute_path(directory).rstrip("/")
    require(files.exists(directory), f"{directory} does not exist. Name the directory of an LD panel.")
    require(
        files.is_directory(directory), f"{directory} is a file. Extract the panel, and name its directory."
    )
    paths = files.list_files_recursively(directory)
    detected_panels: set[tuple[str, ModuleType]] = set()  # the directory and the layout module of each panel
    for layout_module in _LAYOUT_MODULES:
        for path in paths:
            if marker_match := layout_module.MARKER_PATTERN.match(path):
                detected_panels.add((os.path.dirname(marker_match[0]), layout_module))
    if not detected_panels:
        viprs.validate_not_legacy_layout(directory)
        raise InputError(
            f"{directory} contains no LD panel of VIPRS (chr_1 or chr_1.zip), PRS-CS (ldblk_*_chr1.hdf5), "
            "GCTB (snp.info) or LDpred2 (LD_*chr1.rds). Extract it there. For genotypes, use `ld`."
        )
    panel_directories = sorted({panel_directory for panel_directory, _ in detected_panels})
    require(
        len(detected_panels) == 1,
        f"{directory} contains {len(detected_panels)} panels, in {', '.join(panel_directories[:10])}. Name a "
        "directory that contains only one.",
    )
    ((panel_directory, layout_module),) = detected_panels
    return layout_module.open_panel(
        panel_directory, [path for path in paths if path.startswith(f"{panel_directory}/")]
    )
