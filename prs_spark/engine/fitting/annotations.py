"""Matching of functional annotation files to the variants of an LD panel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from prs_spark.engine.fitting.panel import LoadedLdPanel
from prs_spark.errors import require
from prs_spark.formats.annotations import AnnotationTable, BedAnnotation
from prs_spark.formats.region_builds import infer_build, verify_build
from prs_spark.kernels.match_candidates import EFFECT_COLUMN, OTHER_COLUMN
from prs_spark.methods.core import safeguards
from prs_spark.methods.core.annotations import MAX_ANNOTATIONS, VariantAnnotations
from prs_spark.runtime.progress import create_progress_bar
from prs_spark.spill import MemmapAllocator, iter_row_slices, release_pages
from prs_spark.variants.keys import NUMERIC_ID_FLAG, VariantKeys
from prs_spark.variants.matching import VariantIndex

_LOW_COVERAGE_THRESHOLD = 0.9


def list_annotation_names(annotation_files: Sequence[AnnotationTable | BedAnnotation]) -> list[str]:
    """Return the distinct annotation names in `annotation_files`.

    Tables that share a column hold parts of one annotation, such as one chromosome each. The name of a BED
    annotation must be unique.
    """
    names = list(dict.fromkeys(name for file in annotation_files for name in file.names))
    require(
        len(names) <= MAX_ANNOTATIONS,
        f"--annotations has {len(names):,} annotations. Give at most {MAX_ANNOTATIONS}.",
    )
    for file in annotation_files:
        if isinstance(file, BedAnnotation):
            conflicting_paths = [
                other.path for other in annotation_files if other is not file and file.names[0] in other.names
            ]
            require(
                not conflicting_paths,
                f"{file.path} and {conflicting_paths and conflicting_paths[0]} both define {file.names[0]}. "
                "Rename one.",
            )
    return names


def _join_on_key(
    query_keys: np.ndarray, sorted_index: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs (query, variant) with equal keys. A query key of 0 matches nothing.

    `sorted_index` holds the order that sorts the variants' keys, and the sorted keys.
    """
    sort_order, sorted_keys = sorted_index
    match_starts = np.searchsorted(sorted_keys, query_keys)
    match_counts = np.where(
        query_keys == 0, 0, np.searchsorted(sorted_keys, query_keys, "right") - match_starts
    )
    query_indices = np.repeat(np.arange(len(query_keys)), match_counts)
    sorted_indices = (
        np.arange(len(query_indices)) + (match_starts + match_counts - match_counts.cumsum())[query_indices]
    )
    return query_indices, sort_order[sorted_indices]


def _have_same_alleles(annotation_keys: VariantKeys, panel_keys: VariantKeys) -> np.ndarray:
    """Flag the pairs whose alleles agree in either order and on either strand, or are not annotated."""
    annotation_alleles, panel_alleles = (
        np.sort(keys.allele_codes[:, [EFFECT_COLUMN, OTHER_COLUMN]], axis=1)
        for keys in (annotation_keys, panel_keys)
    )
    is_strand_flipped = annotation_keys.is_snp & (annotation_alleles == 5 - panel_alleles[:, ::-1]).all(
        axis=1
    )
    return (
        (annotation_alleles[:, 0] == 0)
        | (annotation_alleles == panel_alleles).all(axis=1)
        | is_strand_flipped
    )


@dataclass
class _AnnotationMatcher:
    """Matches a table's rows to variants by ID, and by position unless the IDs indicate another build."""

    variant_index: VariantIndex
    net_position_mismatches: int = 0  # ID matches at a different position, minus those at the same one

    def __call__(self, sites: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the matched rows of `sites`, and those of their panel variants."""
        keys = VariantKeys.from_frame(sites.with_columns(frequency=None))
        panel_keys = self.variant_index.keys
        id_hashes = np.where((keys.id_hash & NUMERIC_ID_FLAG != 0) & (keys.locus != 0), 0, keys.id_hash)
        row_indices, variant_indices = _join_on_key(id_hashes, self.variant_index.sorted_by_id)
        has_position = keys.locus[row_indices] != 0
        self.net_position_mismatches += (
            2
            * np.count_nonzero(has_position & (keys.locus[row_indices] != panel_keys.locus[variant_indices]))
            - has_position.sum()
        )
        if self.net_position_mismatches <= 0:
            locus_rows, locus_variants = _join_on_key(keys.locus, self.variant_index.sorted_by_locus)
            is_new_match = ~np.isin(locus_variants, variant_indices)
            row_indices = np.append(row_indices, locus_rows[is_new_match])
            variant_indices = np.append(variant_indices, locus_variants[is_new_match])
        has_same_alleles = _have_same_alleles(keys[row_indices], panel_keys[variant_indices])
        return row_indices[has_same_alleles], variant_indices[has_same_alleles]


def _flag_variants_in_regions(bed_file: BedAnnotation, panel: LoadedLdPanel) -> np.ndarray:
    """Return a mask of the panel's variants that lie in a region of `bed_file`.

    If the file's genome build cannot be verified, it is recorded in `panel.unverified_regions`.
    """
    regions = bed_file.read_regions()
    require(
        regions.keys() & set(panel.chromosomes) or regions.keys() & set(map(str, range(1, 23))),
        f"{bed_file.path} has no region on a chromosome of {panel.ld_panel.label}. Check its first column.",
    )
    max_starts = {chrom: int(starts[-1]) for chrom, (starts, _) in regions.items()}
    last_indices = np.flatnonzero(np.diff(panel.chrom_indices, append=len(panel.chromosomes)))
    max_positions = dict(zip(panel.chromosomes, panel.pos[last_indices].tolist(), strict=True))
    panel_build = panel.ld_panel.build or infer_build(max_positions)
    if not verify_build(bed_file.path, max_starts, panel.ld_panel.label, panel_build):
        panel.unverified_regions[bed_file.names[0]] = bed_file.path
    is_in_region = np.zeros(len(panel.pos), bool)
    for chrom_index, chrom in enumerate(panel.chromosomes):
        if chrom in regions:
            starts, ends = regions[chrom]
            chrom_bounds = np.array([chrom_index, chrom_index + 1], panel.chrom_indices.dtype)
            chrom_slice = slice(*np.searchsorted(panel.chrom_indices, chrom_bounds))
            # BED intervals are 0-based and half-open.
            region_indices = np.searchsorted(starts, panel.pos[chrom_slice]) - 1
            is_in_region[chrom_slice] = (region_indices >= 0) & (
                panel.pos[chrom_slice] <= ends[region_indices]
            )
    return is_in_region


def annotate_panel(panel: LoadedLdPanel, annotation_files: Sequence[AnnotationTable | BedAnnotation]) -> None:
    """Read `annotation_files`, and set `panel.annotations` and `panel.annotation_summary`."""
    names = list_annotation_names(annotation_files)
    variant_count = len(panel.pos)
    values = MemmapAllocator().zeros((variant_count, len(names)), np.float32)
    for row_slice in iter_row_slices(values):
        values[row_slice] = np.nan
    has_tables = any(isinstance(file, AnnotationTable) for file in annotation_files)
    variant_index = panel.read_variants().index if has_tables else None
    # By set of columns: the first file's path, the total row count, and a mask of the covered variants.
    coverage = dict[tuple[str, ...], tuple[str, int, np.ndarray]]()
    with create_progress_bar("Reading annotations", "rows") as progress_bar:
        for file in annotation_files:
            column_indices = np.array(list(map(names.index, file.names)))
            if isinstance(file, BedAnnotation):
                is_in_region = _flag_variants_in_regions(file, panel)
                for row_slice in iter_row_slices(values):
                    values[row_slice, column_indices[0]] = is_in_region[row_slice]
                continue
            assert variant_index
            match_sites = _AnnotationMatcher(variant_index)
            path, row_count, is_covered = coverage.get(
                tuple(file.names), (file.path, 0, np.zeros(variant_count, bool))
            )
            for sites, chunk_values in file.iter_chunks():
                row_indices, variant_indices = match_sites(sites)
                values[variant_indices[:, None], column_indices] = np.where(
                    np.isinf(chunk_values[row_indices]), np.nan, chunk_values[row_indices]
                )
                release_pages(values)
                is_covered[variant_indices] = True
                row_count += len(sites)
                progress_bar.update(len(sites))
            coverage[tuple(file.names)] = path, row_count, is_covered
    notes = []
    for path, row_count, is_covered in coverage.values():
        require(
            is_covered.any()
            and is_covered.sum() >= safeguards.MIN_MATCHED_FRACTION * min(row_count, variant_count),
            f"Only {is_covered.sum():,} variants of {panel.ld_panel.label} are among the {row_count:,} "
            f"annotated in {path}, and in any files with the same columns. Give annotations with the panel's "
            "IDs, or on its build.",
        )
        if is_covered.mean() < _LOW_COVERAGE_THRESHOLD:
            notes.append(
                f"the annotations of {path} cover {is_covered.mean():.0%} of the panel, and the other "
                "variants get the mean value"
            )
    annotations = VariantAnnotations.from_values(names, values)
    require(
        annotations.names,
        f"No annotation of {annotation_files[0].path} varies among the variants of {panel.ld_panel.label}. "
        "Check the chromosomes and the genome build.",
    )
    panel.annotations = annotations
    panel.annotation_summary = {
        "used": len(annotations.names),
        "constant": [name for name in names if name not in annotations.names],
        "notes": notes,
    }
