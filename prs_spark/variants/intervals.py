"""Sets of half-open genomic intervals, as `bounds`: a sorted array of alternating start and stop loci.

A locus encodes a chromosome and a position in one integer. Loci are stored, so they contain no hash, and
exist only on numbered chromosomes, X, Y and MT.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

POSITION_BITS = 28  # the longest chromosome has 249 million bases
REGION_BITS = 20

_CODE_BY_CHROMOSOME = {str(code): code for code in range(1, 100)} | {"X": 100, "Y": 101, "MT": 102}
_CHROMOSOME_BY_CODE = {code: name for name, code in _CODE_BY_CHROMOSOME.items()}


def encode_locus(chrom: pl.Expr, pos: pl.Expr) -> pl.Expr:
    """Return the locus of the normalised `chrom` and `pos`, or null if either cannot be encoded."""
    chromosome_code = chrom.replace_strict(_CODE_BY_CHROMOSOME, default=None, return_dtype=pl.Int64)
    return pl.when(pos.is_between(1, (1 << POSITION_BITS) - 1)).then(
        chromosome_code * (1 << POSITION_BITS) + pos
    )


def decode_locus(locus: pl.Expr) -> dict[str, pl.Expr]:
    """Return expressions for the `chrom` and `pos` of `locus`."""
    chrom = (locus // (1 << POSITION_BITS)).replace_strict(_CHROMOSOME_BY_CODE, return_dtype=pl.String)
    return {"chrom": chrom, "pos": (locus % (1 << POSITION_BITS)).cast(pl.Int32)}


def is_on_chromosome_y(loci: np.ndarray) -> np.ndarray:
    return loci >> POSITION_BITS == _CODE_BY_CHROMOSOME["Y"]


def get_chromosome_bounds(chromosomes: set[str]) -> np.ndarray:
    """Return the bounds that cover all positions of `chromosomes`."""
    codes = [_CODE_BY_CHROMOSOME[name] for name in chromosomes & _CODE_BY_CHROMOSOME.keys()]
    starts = np.array(codes, np.int64) << POSITION_BITS
    return merge_intervals(starts + 1, starts + (1 << POSITION_BITS))


def merge_intervals(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the bounds of the union of the intervals from `starts` to the exclusive `stops`."""
    order = np.flatnonzero(stops > starts)
    order = order[np.argsort(starts[order], kind="stable")]
    starts = starts[order]
    max_stops = np.maximum.accumulate(stops[order])
    gap_indices = np.flatnonzero(starts[1:] > max_stops[:-1])
    return np.concatenate(
        [
            starts[:1],
            np.column_stack([max_stops[gap_indices], starts[gap_indices + 1]]).ravel(),
            max_stops[-1:],
        ]
    )


def union_intervals(bounds_arrays: list[np.ndarray]) -> np.ndarray:
    bounds = np.concatenate([np.empty(0, np.int64), *bounds_arrays])
    return merge_intervals(bounds[::2], bounds[1::2])


def contains_loci(bounds: np.ndarray, loci: np.ndarray) -> np.ndarray:
    """Flag the `loci` that lie within an interval of `bounds`."""
    return (bounds.searchsorted(loci, "right") & 1).astype(bool)


def subtract_intervals(bounds: np.ndarray, excluded_bounds: np.ndarray) -> np.ndarray:
    """Return the bounds of the loci that are in `bounds` and not in `excluded_bounds`."""
    edges = np.sort(np.concatenate([bounds, excluded_bounds]), kind="stable")
    is_inside = contains_loci(bounds, edges) & ~contains_loci(excluded_bounds, edges)
    return edges[np.diff(is_inside, prepend=False)]


def split_by_region(bounds: np.ndarray, region_bits: int = REGION_BITS) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and clipped bounds of each region of 2^`region_bits` loci that `bounds` overlap."""
    region_bounds = merge_intervals(bounds[::2] >> region_bits, (bounds[1::2] - 1 >> region_bits) + 1)
    for start_region, stop_region in region_bounds.reshape(-1, 2).tolist():
        for region in range(start_region, stop_region):
            start_locus = region << region_bits
            stop_locus = region + 1 << region_bits
            # Both indices are rounded to even values, so that the slice holds complete intervals.
            start_index = bounds.searchsorted(start_locus, "right") & ~1
            stop_index = bounds.searchsorted(stop_locus, "left") + 1 & ~1
            yield region, bounds[start_index:stop_index].clip(start_locus, stop_locus)
