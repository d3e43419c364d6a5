"""An LD reference panel: each block's correlations as an int16 lower triangle, in fragments of 64 KiB."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.base import SITE_COLUMNS, Dataset, TableAttribute
from prs_spark.datasets.ld_fragments import FRAGMENT_BYTES, count_block_fragments
from prs_spark.datasets.variants import VariantArrays
from prs_spark.methods.core.ld import LINK_DTYPE
from prs_spark.runtime.record_batches import RecordBatches, split_by_key
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.layout import BINARY, DOUBLE, INT, STRING, TableLayout
from prs_spark.store.table_io import TableScan
from prs_spark.variants.keys import KEY_COLUMNS

_TRIANGLE_COLUMNS = ["block", "piece", "size", "triangle"]
_BLOCKS_PER_LINK_READ = 200  # bounds the driver's memory in `read_links`


@dataclass(frozen=True)
class LdMetadata:
    variants: int  # the variant count
    samples: int  # the number of samples from which LD was estimated


class LdPanel(Dataset):
    """An LD reference panel, as `ld` and `import_ld` return it.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        variants: One row per variant in genome order, with its LD block, effect allele frequency and genotype
            SD.
        blocks: Each block's correlations below the diagonal, as int16 r x 32,767, in fragments of 64 KiB.
    """

    kind = "ld"
    layouts: ClassVar = {
        "variants": TableLayout(
            {"variant": INT, **SITE_COLUMNS, "site": INT, "block": INT, "frequency": DOUBLE, "sd": DOUBLE},
            skipping_columns=("variant",),
            row_index_column="variant",
        ),
        "blocks": TableLayout(
            {"chrom": STRING, "block": INT, "piece": INT, "size": INT, "triangle": BINARY, "links": BINARY},
            partition_columns=("chrom",),
            skipping_columns=("block",),
            checksum_groups={
                "links_checksum": ("chrom", "block", "piece", "links"),
                "checksum": ("block", "piece", "size", "triangle"),
            },
        ),
    }

    variants = TableAttribute()
    blocks = TableAttribute()

    @cached_property
    def meta(self) -> LdMetadata:
        """The typed metadata of the dataset."""
        return LdMetadata(**self.raw_metadata)

    def read_variants(self) -> VariantArrays:
        """Read all variants of the panel into compact arrays on the driver."""
        frames = self.iter_sorted("variants", ["variant", *KEY_COLUMNS, "site"])
        default_columns = {"par": pl.lit(False), "batch": pl.lit(0), "excluded": pl.lit(None, pl.String)}
        return VariantArrays.from_frames(
            (frame.with_columns(**default_columns) for frame in frames), self.meta.variants, self.build
        )

    def create_triangle_scan(self, block_indices: np.ndarray) -> tuple[TableScan, VerifiedProjection]:
        """Return a scan of the sorted `block_indices`, and the projection that `assemble_triangles` needs."""
        self.verify_row_count("blocks")
        projection = self.create_projection("blocks", _TRIANGLE_COLUMNS)
        return self.create_scan("blocks", projection.scan_columns, {"block": block_indices}), projection

    def read_links(self, block_indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each block's correlations with variants of earlier blocks, as `LINK_DTYPE` records.

        They are read on the driver.
        """
        for start in range(0, len(block_indices), _BLOCKS_PER_LINK_READ):
            rows = self.read(
                "blocks", ["links"], {"block": block_indices[start : start + _BLOCKS_PER_LINK_READ]}
            )
            yield from (np.frombuffer(link_bytes, LINK_DTYPE) for link_bytes in rows["links"].drop_nulls())


def encode_ld_block(
    chrom: str, block_index: int, variant_count: int, triangle: np.ndarray, links: np.ndarray
) -> pa.RecordBatch:
    """Encode one LD block as rows of the `blocks` table, with one row per fragment of `triangle`.

    `triangle` has the int16 correlations below the diagonal. `links`, the correlations with variants of
    earlier blocks, are stored in the first row.
    """
    fragment_count = count_block_fragments(variant_count)
    offsets = np.minimum(np.arange(fragment_count + 1) * FRAGMENT_BYTES, triangle.nbytes).astype(np.int32)
    fragments = pa.Array.from_buffers(
        pa.binary(), fragment_count, [None, pa.py_buffer(offsets), pa.py_buffer(triangle)]
    )
    columns = [
        [chrom] * fragment_count,
        [block_index] * fragment_count,
        list(range(fragment_count)),
        [variant_count] * fragment_count,
        fragments,
        [links.tobytes()] + [None] * (fragment_count - 1),
    ]
    return pa.record_batch(columns, schema=LdPanel.layouts["blocks"].schema)


def assemble_triangles(
    projection: VerifiedProjection, batches: RecordBatches
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each block's index and int16 triangle as soon as all of its fragments have been read."""
    fragments_by_block: dict[int, dict[int, pa.Buffer]] = defaultdict(dict)
    for batch in projection.verify_checksums(batches):
        for block_rows in split_by_key(batch, "block"):
            block_index = block_rows["block"][0].as_py()
            fragments_by_block[block_index] |= {
                fragment_index: fragment.as_buffer()
                for fragment_index, fragment in zip(
                    block_rows["piece"].to_pylist(), block_rows["triangle"], strict=True
                )
            }
            if len(fragments_by_block[block_index]) == count_block_fragments(block_rows["size"][0].as_py()):
                yield block_index, _concat_fragments(fragments_by_block.pop(block_index))


def _concat_fragments(fragments_by_index: dict[int, pa.Buffer]) -> np.ndarray:
    """Join the fragments of an LD block in index order, and return its int16 triangle."""
    return np.frombuffer(b"".join(fragment for _, fragment in sorted(fragments_by_index.items())), np.int16)
