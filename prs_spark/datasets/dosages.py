"""The dosages of selected variants as a Spark DataFrame, with one row per sample and variant."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort_tables import CohortTables
from prs_spark.datasets.implied_calls import prepare_imputation_sites, scan_imputed_dosages
from prs_spark.formats import files
from prs_spark.formats.frames import convert_to_table
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.store.layout import DOUBLE, STRING

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_SCHEMA = pa.schema({"fid": STRING, "iid": STRING, **SITE_COLUMNS, "dosage": DOUBLE})
_BATCH_SIZE = 1 << 18
_SECONDS_PER_ROW = 300e-9


def build_dosage_frame(cohort: CohortTables, variants: Any, keep: Any) -> "DataFrame":
    """Build the lazy DataFrame of `CohortDataset.dosages`, which describes `variants` and `keep`."""
    from prs_spark.runtime.spark_executor import to_spark_frame

    # A list or a DataFrame is registered under a placeholder path, so that the file readers can parse it.
    paths_by_option = {}
    in_memory_tables = {}
    for option, argument in {"variants": variants, "keep": keep}.items():
        if argument is None or isinstance(argument, str | os.PathLike):
            paths_by_option[option] = files.to_optional_path(argument)
        else:
            paths_by_option[option] = table_name = f"<{option} list>"
            in_memory_tables[table_name] = convert_to_table(table_name, option, argument)
    with files.register_in_memory_tables(in_memory_tables):
        samples = cohort.read_samples(paths_by_option["keep"])
        variant_indices = cohort.select_usable_variants(paths_by_option["variants"])
    site_columns = ["variant", "batch", "site", *SITE_COLUMNS]
    sites = cohort.read("variants", site_columns, {"variant": variant_indices}).sort("variant")
    if cohort.has_implied_calls:
        imputation_sites = prepare_imputation_sites(cohort, [sites.rename({"variant": "stored"})])
        dosage_tiles = scan_imputed_dosages(cohort, samples, imputation_sites)
    else:
        scanner = ChunkScanner.from_cohort(cohort, samples)
        variant_chunks = scanner.split_into_chunks(variant_indices, seconds_per_genotype=_SECONDS_PER_ROW)
        dosage_tiles = scanner.scan_chunks(variant_chunks, _SECONDS_PER_ROW).flat_map(
            partial(_iter_dosage_tiles, len(variant_chunks[0]))
        )
    to_long_format = partial(
        _iter_long_format_batches,
        samples.select("fid", "iid").to_arrow(),
        sites.select(list(SITE_COLUMNS)).to_arrow(),
    )
    return to_spark_frame(dosage_tiles.flat_map(to_long_format), _SCHEMA)


def _iter_dosage_tiles(
    chunk_size: int, indexed_chunk: tuple[int, GenotypeChunk]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a chunk's dosages in (variants, samples) tiles, each with the index of its first site.

    `chunk_size` is the number of variants in every chunk but the last.
    """
    chunk_index, chunk = indexed_chunk
    for variant_slice, dosages in chunk.iter_dosage_tiles(_BATCH_SIZE):
        yield chunk_index * chunk_size + variant_slice.start, dosages


def _iter_long_format_batches(
    samples: pa.Table, sites: pa.Table, tile: tuple[int, np.ndarray]
) -> Iterator[pa.RecordBatch]:
    """Convert a tile of encoded dosages to record batches with one row per variant and sample.

    `tile` is the row in `sites` of its first variant, and the dosages as (variants, samples).
    """
    first_site_index, dosages = tile
    flat_dosages = dosages.ravel()
    for start in range(0, len(flat_dosages), _BATCH_SIZE):
        encoded = flat_dosages[start : start + _BATCH_SIZE]
        variant_offsets, sample_indices = np.divmod(np.arange(start, start + len(encoded)), len(samples))
        label_columns = [
            *samples.take(sample_indices).columns,
            *sites.take(first_site_index + variant_offsets).columns,
        ]
        dosage_column = pa.array(encoded / DOSAGE_SCALE, mask=encoded == MISSING_DOSAGE)
        yield from pa.table([*label_columns, dosage_column], names=_SCHEMA.names).to_batches()
