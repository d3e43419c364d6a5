"""Partitioning of a panel into LD blocks, and storage of each block's correlations."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.ld_panel import LdMetadata, LdPanel, encode_ld_block
from prs_spark.datasets.summary_types import LdBlocksSummary, LdSummary
from prs_spark.engine.ld.genotype_panel import GenotypePanel, build_genotype_panel
from prs_spark.errors import require
from prs_spark.formats.files import PathInput
from prs_spark.formats.region_builds import infer_build, verify_build
from prs_spark.formats.regions import read_block_boundaries, read_intervals
from prs_spark.kernels.ld import compute_boundary_costs, pack_correlations
from prs_spark.methods.core.ld import (
    MAX_BLOCK_SIZE,
    choose_block_boundaries,
    compute_noise_r2,
    extract_links,
    find_link_starts,
    get_default_block_size,
)
from prs_spark.runtime.executor import TaskGraph
from prs_spark.runtime.progress import track_task_progress
from prs_spark.spill import iter_with_row_slices
from prs_spark.store.transaction import DatasetTransaction

_MAX_UNSPLIT_VARIANTS = 1000  # a chromosome of up to this many variants is one block
MAX_PREDEFINED_BLOCK_SIZE = 6000  # a block from a file is split only above this size


class CorrelationSource(Protocol):
    """A source of correlations: genotypes, or a published panel."""

    @property
    def sample_count(self) -> int: ...

    @property
    def variants(self) -> pl.DataFrame:
        """The variants in block order, with at least the columns `chrom` and `pos`."""

    def iter_variant_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the variants with all their columns, a bounded number at a time."""

    def compute_cross_products(self, starts: np.ndarray, stops: np.ndarray) -> TaskGraph:
        """Return tasks that yield (i, lower triangle of the cross-products of `starts[i]:stops[i]`)."""


@dataclass(frozen=True)
class LdOptions:
    blocks: str | None = None
    keep: str | None = None
    extract: str | None = None
    min_maf: float = 0.0
    max_block_size: int | None = None

    def __post_init__(self) -> None:
        require(
            self.max_block_size is None or 2 <= self.max_block_size <= MAX_BLOCK_SIZE,
            f"--max-block-size must lie between 2 and {MAX_BLOCK_SIZE:,}.",
        )
        require(
            0 <= self.min_maf < 0.5,
            f"--min-maf {self.min_maf} is not a minor allele frequency. Give a number from 0 to below 0.5.",
        )
        if self.blocks:  # reject an invalid file before the genotypes are imported
            read_intervals(self.blocks, "block")


def compute_ld(
    transaction: DatasetTransaction[LdPanel], cohort: CohortDataset, options: LdOptions
) -> LdPanel:
    """Compute blocked LD from the genotypes of `cohort`, and commit it as an LD panel."""
    samples = cohort.read_samples(options.keep)
    with track_task_progress(cohort.executor, "Computing LD"):
        panel, excluded_counts = build_genotype_panel(cohort, samples, options.extract, options.min_maf)
        predefined_boundaries = (
            read_block_boundaries(options.blocks, cohort.meta.autosome_count) if options.blocks else None
        )
        if options.blocks and predefined_boundaries:
            max_starts = {chrom: int(positions[-2]) for chrom, positions in predefined_boundaries.items()}
            max_positions = dict(panel.variants.group_by("chrom").agg(pl.col("pos").max()).rows())
            verify_build(options.blocks, max_starts, cohort.label, cohort.build or infer_build(max_positions))
        boundaries = _find_block_boundaries(
            panel, predefined_boundaries, options.max_block_size, options.blocks
        )
        chromosome_starts = np.flatnonzero(panel.variants["chrom"].is_first_distinct())
        metadata, blocks_summary = write_ld_blocks(transaction, panel, boundaries, chromosome_starts)
    summary: LdSummary = {**blocks_summary, "left_out": excluded_counts, **cohort.qc_filter_summary}
    return transaction.commit(
        build=cohort.build,
        metadata=metadata,
        summary=summary,
        options=asdict(options),
        inputs=[cohort],
    )


def write_ld_blocks(
    transaction: DatasetTransaction[LdPanel],
    correlation_source: CorrelationSource,
    boundaries: np.ndarray,
    unlinked_boundaries: np.ndarray,
    repair_matrix: Callable[[np.ndarray], None] = lambda products: None,
) -> tuple[LdMetadata, LdBlocksSummary]:
    """Write the tables `blocks` and `variants`, and return the metadata and summary for the commit.

    Args:
        boundaries: The index of each block's first variant, followed by the variant count.
        unlinked_boundaries: The boundaries across which no correlations (links) are stored.
        repair_matrix: Modifies a block's cross-products in place before they are stored.
    """
    block_chromosomes = correlation_source.variants["chrom"].gather(boundaries[:-1]).to_list()
    link_starts = find_link_starts(
        correlation_source.variants["pos"].to_numpy(), boundaries[:-1], unlinked_boundaries
    )
    link_starts = np.minimum.accumulate(link_starts[::-1])[::-1]

    def encode_block(item: tuple[int, np.ndarray]) -> pa.RecordBatch:
        """Encode a block from cross-products that also cover the preceding variants it is linked to."""
        block_index, products = item
        preceding_count = boundaries[block_index] - link_starts[block_index]
        links = extract_links(products, preceding_count, link_starts[block_index])
        repair_matrix(products[preceding_count:, preceding_count:])
        return encode_ld_block(
            block_chromosomes[block_index],
            block_index,
            len(products) - preceding_count,
            pack_correlations(products, preceding_count),
            links,
        )

    transaction.write_from_tasks(
        "blocks",
        correlation_source.compute_cross_products(link_starts, boundaries[1:]).map(encode_block),
        "none",
    )
    block_sizes = np.diff(boundaries)
    block_by_variant = np.repeat(np.arange(len(block_sizes)), block_sizes)
    transaction.write(
        "variants",
        (
            frame.with_columns(
                variant=pl.int_range(variant_slice.start, variant_slice.stop),
                block=block_by_variant[variant_slice],
            )
            for variant_slice, frame in iter_with_row_slices(correlation_source.iter_variant_frames())
        ),
    )
    summary: LdBlocksSummary = {
        "samples": correlation_source.sample_count,
        "variants": len(block_by_variant),
        "blocks": len(block_sizes),
        "largest_block": int(block_sizes.max()),
    }
    return LdMetadata(len(block_by_variant), correlation_source.sample_count), summary


def _find_block_boundaries(
    panel: GenotypePanel,
    predefined_boundaries: dict[str, np.ndarray] | None,
    max_block_size: int | None,
    blocks_path: PathInput | None,
) -> np.ndarray:
    """Return the index of each block's first variant, followed by the variant count.

    `predefined_boundaries` holds the positions from `blocks_path` by chromosome. Chromosomes and predefined
    blocks are split further if they are too large.
    """
    pos = panel.variants["pos"].to_numpy()
    chrom_runs = panel.variants["chrom"].rle().struct.unnest()
    chrom_boundaries = np.cumsum([0, *chrom_runs["len"]])
    fixed_boundaries = [chrom_boundaries]
    if predefined_boundaries is not None:
        require(
            set(chrom_runs["value"]) & predefined_boundaries.keys(),
            f"{blocks_path} has no block on the panel's chromosomes. Give blocks for them, or omit --blocks.",
        )
        for chrom, start, stop in zip(
            chrom_runs["value"], chrom_boundaries, chrom_boundaries[1:], strict=False
        ):
            fixed_boundaries.append(
                start + np.searchsorted(pos[start:stop], predefined_boundaries.get(chrom, []))
            )
    boundaries = np.unique(np.concatenate(fixed_boundaries))
    total_bases = int((pos[chrom_boundaries[1:] - 1] - pos[chrom_boundaries[:-1]]).astype(np.int64).sum())
    max_block_size = max_block_size or (
        MAX_PREDEFINED_BLOCK_SIZE
        if predefined_boundaries is not None
        else get_default_block_size(len(pos), total_bases)
    )
    max_unsplit_size = (
        max_block_size if predefined_boundaries is not None else min(max_block_size, _MAX_UNSPLIT_VARIANTS)
    )
    return split_oversized_blocks(panel, boundaries, max_unsplit_size, max_block_size)


def split_oversized_blocks(
    correlation_source: CorrelationSource, boundaries: np.ndarray, max_unsplit_size: int, max_block_size: int
) -> np.ndarray:
    """Return `boundaries`, with new ones where LD is weakest in each block of over `max_unsplit_size`.

    Such a block is split into blocks of at most `max_block_size` variants.
    """
    oversized_blocks = [
        (start, stop) for start, stop in pairwise(boundaries) if stop - start > max_unsplit_size
    ]
    if not oversized_blocks:
        return boundaries
    sample_count = correlation_source.sample_count
    band_width = max(1, max_block_size // 3)
    noise_r2 = compute_noise_r2(sample_count)
    windows = [
        (window_start, min(window_start + 3 * band_width, stop))
        for start, stop in oversized_blocks
        for window_start in range(start, stop, 2 * band_width)
    ]
    starts, stops = np.array(windows).T
    split_costs = np.zeros(boundaries[-1])
    for window_index, window_costs in (
        correlation_source.compute_cross_products(starts, stops)
        .map(lambda item: (item[0], compute_boundary_costs(item[1], 2 * band_width, band_width, noise_r2)))
        .collect()
    ):
        split_costs[starts[window_index] : stops[window_index]] += window_costs
    added_boundaries = [
        start + choose_block_boundaries(split_costs[start:stop], max_block_size, sample_count)
        for start, stop in oversized_blocks
    ]
    return np.unique(np.concatenate([boundaries, *added_boundaries]))
