"""A published panel as an LD dataset. The driver lists its variants, and tasks read its correlations."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl

from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.summary_types import ImportLdSummary
from prs_spark.engine.ld.blocks import MAX_PREDEFINED_BLOCK_SIZE, split_oversized_blocks, write_ld_blocks
from prs_spark.errors import require
from prs_spark.formats.panels.base import (
    PanelChromosome,
    PublishedMatrix,
    PublishedPanel,
    build_panel_mismatch_error,
)
from prs_spark.formats.sites import get_chromosome_sort_key, normalise_sites, resolve_build
from prs_spark.kernels.ld import mirror_rows
from prs_spark.methods.core.ld import MAX_BLOCK_SIZE, project_to_psd
from prs_spark.planning.cluster import MAX_TASKS_PER_CORE, partition_by_cost
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import FrameSpillBuffer
from prs_spark.store.transaction import DatasetTransaction
from prs_spark.variants.keys import KEY_COLUMNS, VariantKeys

logger = logging.getLogger(__name__)

_MIN_SAMPLES = 10
# Above this many correlations, reading and repairing them takes longer than starting worker processes.
# Threads do not help, since h5py, rdata and SciPy's eigendecomposition hold the GIL.
_MIN_VALUES_FOR_PROCESSES = 1 << 25
_CORRELATION_TOLERANCE = 0.02  # by which a stored correlation may exceed 1


@dataclass(frozen=True)
class _MatrixRange:
    """Variants of one published matrix: their rows in it, and signs that align them to the effect alleles."""

    range_index: int
    matrix: PublishedMatrix
    row_indices: np.ndarray
    signs: np.ndarray


def _read_correlations(ranges: Sequence[_MatrixRange]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each range's index and the lower triangle of its correlations, for the effect alleles."""
    for matrix, matrix_ranges in groupby(ranges, lambda variant_range: variant_range.matrix):
        with matrix.open() as read_window:
            for variant_range in matrix_ranges:
                first_row = int(variant_range.row_indices.min())
                ld = np.ascontiguousarray(read_window(first_row, int(variant_range.row_indices.max()) + 1))
                if not np.array_equal(variant_range.row_indices, first_row + np.arange(len(ld))):
                    mirror_rows(ld, 0, len(ld))
                    ld = ld[
                        np.ix_(variant_range.row_indices - first_row, variant_range.row_indices - first_row)
                    ]
                yield (
                    variant_range.range_index,
                    _align_and_validate_matrix(matrix.path, ld, variant_range.signs),
                )
                del ld


def _align_and_validate_matrix(path: str, ld: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Apply `signs` to `ld` in place, replace NaN with 0, and check that its values are correlations."""
    is_undefined = np.isnan(ld.diagonal())  # as PLINK writes for a monomorphic variant
    if not np.isfinite(ld.sum()):
        np.nan_to_num(ld, copy=False, posinf=2, neginf=2)
    if signs.min() < 0:
        ld *= signs
        ld *= signs[:, None]
    if (
        max(ld.max(), -ld.min()) > 1 + _CORRELATION_TOLERANCE
        or (ld.diagonal()[~is_undefined] < 1 - _CORRELATION_TOLERANCE).any()
    ):
        raise build_panel_mismatch_error(path, "its values are not correlations, with 1 on the diagonal")
    np.fill_diagonal(ld, np.maximum(ld.diagonal(), 1))
    return ld


class _PublishedLdSource:
    """A `CorrelationSource` that reads the matrices of a published panel."""

    def __init__(
        self, executor: Executor, panel_directory: str, panel: PublishedPanel, sample_count: int
    ) -> None:
        """List the usable variants of `panel`. Their IDs and alleles are buffered on disk by chromosome."""
        self.sample_count = sample_count
        self.excluded_counts = Counter[str]()
        self._executor = executor
        self._must_read_full_matrix = panel.needs_full_read
        self._matrices: list[PublishedMatrix] = []
        self._variant_buffers_by_chrom: dict[str, FrameSpillBuffer] = {}
        variants_by_chrom = {}
        for chromosome in panel.iter_chromosomes():
            frame = self._select_usable_variants(chromosome).with_columns(
                pl.col("matrix").cast(pl.Int32) + len(self._matrices)
            )
            self._matrices += chromosome.matrices
            if frame.is_empty():
                continue
            chrom = frame["chrom"][0]
            require(
                chrom not in variants_by_chrom,
                f"{panel_directory} has chromosome {chrom} twice. Keep the files of one panel.",
            )
            self._variant_buffers_by_chrom[chrom] = FrameSpillBuffer(0)
            self._variant_buffers_by_chrom[chrom].append(frame.select(KEY_COLUMNS))
            is_block_start = pl.struct("matrix", "block").rle_id().diff().fill_null(1) > 0
            compact_columns = (
                pl.col("chrom").cast(pl.Categorical),
                pl.col("row").cast(pl.Int32),
                pl.col("sign").cast(pl.Int8),
            )
            variants_by_chrom[chrom] = frame.select("pos", "matrix", *compact_columns, begins=is_block_start)
        require(
            variants_by_chrom,
            f"No variant of {panel_directory} can be used ({dict(self.excluded_counts)}). Check the panel.",
        )
        self._sorted_chromosomes = sorted(variants_by_chrom, key=get_chromosome_sort_key)
        self.variants = pl.concat([variants_by_chrom[chrom] for chrom in self._sorted_chromosomes])

    def _select_usable_variants(self, chromosome: PanelChromosome) -> pl.DataFrame:
        """Return the usable variants of `chromosome` by block and then position, and count the excluded."""
        frame = normalise_sites(
            chromosome.variants.with_columns(pl.col("frequency").cast(pl.Float64).fill_nan(None))
        )
        frame = frame if "sign" in frame.columns else frame.with_columns(sign=1)
        path = chromosome.matrices[0].path if chromosome.matrices else ""
        if not frame["frequency"].is_between(0, 1).all():
            raise build_panel_mismatch_error(
                path, "some of its variants' frequencies do not lie between 0 and 1"
            )
        is_complete = pl.all_horizontal(
            pl.col("chrom", "pos", "effect_allele", "other_allele", "frequency").is_not_null()
        )
        predicate_factories = {
            "without position, alleles or frequency": lambda: is_complete,
            "on Y or MT": lambda: ~pl.col("chrom").is_in(["Y", "MT"]),
            "does not vary": lambda: (
                pl.col("frequency").is_between(0, 1, "none") & pl.col("sign").is_in([-1, 1])
            ),
            "duplicate": lambda: VariantKeys.from_frame(frame).find_duplicates()[0] == np.arange(len(frame)),
        }
        for reason, build_predicate in predicate_factories.items():
            previous_count = len(frame)
            frame = frame.filter(build_predicate()) if previous_count else frame
            self.excluded_counts[reason] += previous_count - len(frame)
        return frame.sort(pl.col("pos").median().over("matrix", "block"), "matrix", "block", "pos", "row")

    def iter_variant_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the variants in block order, with the SD that Hardy-Weinberg equilibrium implies."""
        start = 0
        for frame in (
            frame for chrom in self._sorted_chromosomes for frame in self._variant_buffers_by_chrom[chrom]
        ):
            sd = (2 * pl.col("frequency") * (1 - pl.col("frequency"))).sqrt()
            yield frame.with_columns(site=pl.int_range(start, start + len(frame)), sd=sd)
            start += len(frame)

    def compute_cross_products(self, starts: np.ndarray, stops: np.ndarray) -> TaskGraph:
        """Return tasks that yield (i, lower triangle of the correlations of `starts[i]:stops[i]`)."""
        matrix_indices, row_indices, signs = (
            self.variants[name].to_numpy() for name in ("matrix", "row", "sign")
        )
        ranges = [
            _MatrixRange(
                range_index, self._matrices[matrix_indices[start]], row_indices[start:stop], signs[start:stop]
            )
            for range_index, (start, stop) in enumerate(zip(starts, stops, strict=True))
        ]
        for variant_range in ranges:
            if np.ptp(variant_range.row_indices) > MAX_BLOCK_SIZE:
                raise build_panel_mismatch_error(
                    variant_range.matrix.path, "its variants are far from the order of their positions"
                )
        correlation_counts = np.square(stops - starts, dtype=float)
        if self._must_read_full_matrix:
            ranges_by_task = [
                list(matrix_ranges)
                for _, matrix_ranges in groupby(ranges, lambda variant_range: variant_range.matrix)
            ]
        else:
            task_count = MAX_TASKS_PER_CORE * self._executor.parallelism
            ranges_by_task = [
                ranges[task_slice] for task_slice in partition_by_cost(correlation_counts, task_count)
            ]
        logger.info("Reading %d LD blocks in %d tasks", len(ranges), len(ranges_by_task))
        holds_gil = bool(correlation_counts.sum() > _MIN_VALUES_FOR_PROCESSES)
        return self._executor.map_tasks(ranges_by_task, holds_gil).flat_map(_read_correlations)


def import_published_panel(
    transaction: DatasetTransaction[LdPanel],
    panel_directory: str,
    panel: PublishedPanel,
    panel_size: int | None,
    build: str | None,
) -> LdPanel:
    """Commit `panel` as an LD dataset. `panel_size`, if not None, overrides its number of samples."""
    sample_count = panel.sample_count if panel_size is None else panel_size
    require(
        sample_count is not None,
        f"{panel_directory} does not state the sample size of its LD reference, which a fit needs. Give "
        f"--panel-size. {panel.sample_count_hint}".strip(),
    )
    require(
        sample_count and sample_count >= _MIN_SAMPLES,
        f"A panel of {sample_count} samples is too small. Check --panel-size.",
    )
    assert sample_count
    build = resolve_build(panel_directory, panel.build, build)
    with track_task_progress(transaction.executor, "Importing LD"):
        ld_source = _PublishedLdSource(transaction.executor, panel_directory, panel, sample_count)
        published_boundaries = np.flatnonzero(ld_source.variants["begins"])
        boundaries = split_oversized_blocks(
            ld_source,
            np.append(published_boundaries, len(ld_source.variants)),
            MAX_PREDEFINED_BLOCK_SIZE,
            MAX_PREDEFINED_BLOCK_SIZE,
        )
        metadata, blocks_summary = write_ld_blocks(
            transaction, ld_source, boundaries, published_boundaries, project_to_psd
        )
    summary: ImportLdSummary = {
        "layout": panel.layout_name,
        **blocks_summary,
        "published_blocks": len(published_boundaries),
        "left_out": dict(+ld_source.excluded_counts),
    }
    options = {"folder": panel_directory, "panel_size": panel_size}
    return transaction.commit(build=build, metadata=metadata, summary=summary, options=options)
