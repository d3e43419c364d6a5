"""One LD panel as fits use it: its variants on the driver, and its stored blocks in tasks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from prs_spark.datasets.ld_panel import LdPanel, assemble_triangles
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.summary_types import AnnotationSummary
from prs_spark.datasets.variants import VariantArrays
from prs_spark.engine.fitting.block_runner import (
    BlockRequest,
    LdBlockFactory,
    LdBlockReader,
    LdBlockRunner,
    LdTaskSpec,
)
from prs_spark.kernels.ld import extract_submatrix, unpack_correlations
from prs_spark.methods.core.aligned_gwas import LdBlock, MarginalStatistics
from prs_spark.methods.core.annotations import VariantAnnotations
from prs_spark.methods.core.ld import LINK_DTYPE, LdMap
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.table_io import ScanSplit, TaskInput, TaskSpec
from prs_spark.variants.matching import ExclusionReason

# A GWAS uses a block's shared matrix if it has at least this fraction of the union of all GWAS's variants.
_MIN_SHARED_FRACTION = 0.9


class LoadedLdPanel(LdBlockRunner):
    """An LD panel with each variant's block, position and SD in memory.

    With `cache_variants`, the variant keys are also kept for the next GWAS: 11 million take about 1 GB.
    """

    def __init__(self, ld_panel: LdPanel, cache_variants: bool = False, qc: QcDataset | None = None) -> None:
        frames = ld_panel.iter_sorted("variants", ["variant", "block", "chrom", "pos", "sd"])
        variants = pl.concat(frame.with_columns(pl.col("chrom").cast(pl.Categorical)) for frame in frames)
        super().__init__([ld_panel], variants["block"].to_numpy())
        self.ld_panel = ld_panel
        self.chromosomes: list[str] = variants["chrom"].unique(maintain_order=True).to_list()
        self.chrom_indices = variants["chrom"].rle_id().to_numpy()  # each variant's index in `chromosomes`
        self.pos = variants["pos"].to_numpy()
        self.sd = variants["sd"].to_numpy()
        self.annotations: VariantAnnotations | None = None
        self.annotation_summary: AnnotationSummary | None = None
        self.unverified_regions: dict[str, str] = {}  # paths of BED files of unknown build, by annotation
        self._qc = qc
        self._cached_variants: VariantArrays | None = None
        self._cached_variants = self.read_variants() if cache_variants else None

    def read_variants(self) -> VariantArrays:
        """Return the panel's variants, with those that failed quality control marked as excluded."""
        if self._cached_variants:
            return self._cached_variants
        variants = self.ld_panel.read_variants()
        if self._qc:
            failed_variants = self._qc.match_failed_variants(replace(variants.index))
            variants.index.exclusion_reasons[failed_variants] = ExclusionReason.FAILED_QC
        return variants

    def _get_reader_data(self, block_index: int, block_marginals: MarginalStatistics) -> int:
        """Return the ID of the block's first variant."""
        return self.get_variant_slice(block_index, block_index).start

    def _build_tasks(self, task_specs: list[LdTaskSpec]) -> tuple[list[TaskSpec], LdBlockReader]:
        """Return tasks that each stream the stored triangles of their range of blocks."""
        scan, projection = self.ld_panel.create_triangle_scan(
            np.concatenate([task_spec.block_indices for task_spec in task_specs])
        )
        selections = [
            {"block": range(task_spec.block_indices[0], task_spec.block_indices[-1] + 1)}
            for task_spec in task_specs
        ]
        tasks = [
            TaskSpec(task_spec, streamed_inputs=[ScanSplit(scan, selection)])
            for task_spec, selection in zip(task_specs, selections, strict=True)
        ]
        return tasks, partial(_read_stored_blocks, projection, self.ld_panel.meta.samples)

    def get_cross_block_links(
        self, marginals: MarginalStatistics, min_r2: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the variant pairs in different blocks with r² > `min_r2`: two rows of `marginals`, and r."""
        row_by_variant = np.full(len(self.block_by_variant), -1, np.int32)
        row_by_variant[marginals.variant_ids] = np.arange(len(marginals))
        link_chunks = [
            chunk[
                (chunk["r"] ** 2 > min_r2)
                & (row_by_variant[chunk["earlier"]] >= 0)
                & (row_by_variant[chunk["later"]] >= 0)
            ]
            for chunk in self.ld_panel.read_links(np.unique(marginals.block_indices))
        ]
        links = np.concatenate([np.empty(0, LINK_DTYPE), *link_chunks])
        return row_by_variant[links["earlier"]], row_by_variant[links["later"]], links["r"]


class _ReusableBuffer:
    """Memory for successive matrices, which avoids mapping and zeroing new pages for each."""

    def __init__(self) -> None:
        self._values = np.empty(0, np.float32)

    def get_square_matrix(self, size: int) -> np.ndarray:
        if len(self._values) < size * size:
            self._values = np.empty(size * size, np.float32)
        return self._values[: size * size].reshape(size, size)


def _read_stored_blocks(
    projection: VerifiedProjection, panel_sample_count: int, task_input: TaskInput
) -> Iterator[tuple[int, LdBlockFactory]]:
    """Yield the index of each LD block that the task streams, with a factory for its `LdBlock`s."""
    buffers = _ReusableBuffer(), _ReusableBuffer()
    for _, batches in task_input.streamed_inputs:
        for block_index, triangle in assemble_triangles(projection, batches):
            yield (
                block_index,
                partial(_build_requested_blocks, block_index, triangle, panel_sample_count, buffers),
            )
            del triangle


def unpack_triangle(
    triangle: np.ndarray, row_indices: np.ndarray, buffer: _ReusableBuffer | None = None
) -> np.ndarray:
    """Return the square correlation matrix of the variants at `row_indices` of a packed `triangle`."""
    ld = (buffer or _ReusableBuffer()).get_square_matrix(len(row_indices))
    unpack_correlations(triangle, row_indices, ld)
    return ld


def _build_requested_blocks(
    block_index: int,
    triangle: np.ndarray,
    panel_sample_count: int,
    buffers: tuple[_ReusableBuffer, _ReusableBuffer],
    requests: dict[int, BlockRequest],
) -> Iterator[tuple[int, LdBlock]]:
    """Yield each pass index of `requests` with the `LdBlock` of its variants.

    Passes that will regularise nearly the same variants share one matrix, which is tapered only once. The
    matrices reuse `buffers`, so each is valid only until the next is yielded.
    """
    rows_by_pass = {
        pass_index: request.marginals.variant_ids - request.reader_data
        for pass_index, request in requests.items()
    }
    regularising_passes = [pass_index for pass_index, request in requests.items() if request.will_regularise]
    union_rows = (
        np.unique(np.concatenate([rows_by_pass[pass_index] for pass_index in regularising_passes]))
        if len(regularising_passes) > 1
        else None
    )
    sharing_passes = [
        pass_index
        for pass_index in regularising_passes
        if union_rows is not None and len(rows_by_pass[pass_index]) >= _MIN_SHARED_FRACTION * len(union_rows)
    ]
    for pass_index, request in requests.items():
        if pass_index not in sharing_passes:
            yield (
                pass_index,
                LdBlock(
                    block_index,
                    unpack_triangle(triangle, rows_by_pass[pass_index], buffers[0]),
                    request.marginals,
                    request.variant_data,
                ),
            )
    if not sharing_passes:
        return
    union_rows, first_occurrences = np.unique(
        np.concatenate([rows_by_pass[pass_index] for pass_index in sharing_passes]), return_index=True
    )
    ld = unpack_triangle(triangle, union_rows, buffers[0])
    ld_map = LdMap.from_correlations(ld, panel_sample_count)
    ld_map.taper_ld(
        ld,
        np.concatenate([requests[pass_index].marginals.frequency for pass_index in sharing_passes])[
            first_occurrences
        ],
    )
    for pass_index in sharing_passes:
        indices_in_union = np.searchsorted(union_rows, rows_by_pass[pass_index])
        matrix = (
            ld
            if len(indices_in_union) == len(ld)
            else extract_submatrix(ld, indices_in_union, buffers[1].get_square_matrix(len(indices_in_union)))
        )
        yield (
            pass_index,
            LdBlock(
                block_index,
                matrix,
                requests[pass_index].marginals,
                requests[pass_index].variant_data,
                taper_map=ld_map[indices_in_union],
            ),
        )
        del matrix
