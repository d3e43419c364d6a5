"""Rewriting of a cohort's shards: without some samples, merged with others, or in a newer format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.chunk_scan import ChunkScanner
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import (
    UNPLACED_CHROMOSOME,
    CohortMetadata,
    ShardMetadata,
    get_sample_offsets_by_shard,
)
from prs_spark.datasets.shard_scan import scan_samples
from prs_spark.datasets.windows import ShardGenotypes, encode_genotype_rows
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.stats.genotype_chunk import GenotypeChunk
from prs_spark.store.transaction import DatasetTransaction

_GENOTYPES_PER_TILE = 1 << 23
_MERGE_SECONDS_PER_GENOTYPE = 2e-9


@dataclass(frozen=True)
class _GenotypeRowEncoder:
    """A task function that encodes genotypes as rows of the `genotypes` table, partitioned by chromosome."""

    chromosomes: list[str]
    chrom_indices: np.ndarray  # each variant's index in `chromosomes`
    should_compress: bool

    @staticmethod
    def from_cohort(cohort: CohortDataset) -> "_GenotypeRowEncoder":
        variant_chromosomes = (
            cohort.read("variants", ["variant", "chrom"])
            .sort("variant")["chrom"]
            .fill_null(UNPLACED_CHROMOSOME)
        )
        chromosomes = variant_chromosomes.unique().sort()
        chrom_indices = chromosomes.search_sorted(variant_chromosomes).cast(
            pl.UInt16 if len(chromosomes) < 1 << 16 else pl.UInt32
        )
        return _GenotypeRowEncoder(
            chromosomes.to_list(), chrom_indices.to_numpy(), cohort.meta.compression != "none"
        )

    def __call__(self, shard_chunks: Iterable[ShardGenotypes]) -> Iterator[pa.RecordBatch]:
        chromosome_chunks = chain.from_iterable(map(self._split_by_chromosome, shard_chunks))
        return encode_genotype_rows(chromosome_chunks, self.should_compress)

    def _split_by_chromosome(self, chunk: ShardGenotypes) -> Iterator[tuple[str, ShardGenotypes]]:
        chrom_indices = self.chrom_indices[chunk.variant_indices]
        return (
            (self.chromosomes[index], chunk.take_rows(chrom_indices == index))
            for index in np.unique(chrom_indices)
        )


def rewrite_shards(
    transaction: DatasetTransaction[CohortDataset],
    retained_samples: pl.DataFrame,
    shard_groups: Sequence[Sequence[int]],
) -> CohortMetadata:
    """Rewrite each of `shard_groups` as one shard with a new ID, and return the cohort's new metadata.

    Args:
        transaction: A transaction that extends the cohort.
        retained_samples: All samples that the cohort retains, in its order. Only shards in `shard_groups` may
            have lost any.
        shard_groups: Groups of consecutive shard IDs. Other shards are not rewritten.
    """
    cohort = transaction.base_dataset
    assert cohort
    offsets_by_shard = get_sample_offsets_by_shard(retained_samples)
    shard_groups = [[shard for shard in group if shard in offsets_by_shard] for group in shard_groups]
    shard_groups = [group for group in shard_groups if group]
    new_id_by_shard = {
        shard: cohort.meta.next_shard + group_index
        for group_index, group in enumerate(shard_groups)
        for shard in group
    }
    encoder = _GenotypeRowEncoder.from_cohort(cohort)
    variant_ids = np.arange(cohort.meta.variants)
    unmerged_offsets = {group[0]: offsets_by_shard[group[0]] for group in shard_groups if len(group) == 1}
    if unmerged_offsets:
        renumbered_chunks = scan_samples(cohort, variant_ids, unmerged_offsets).map(
            lambda chunk: replace(chunk, shard_id=new_id_by_shard[chunk.shard_id])
        )
        transaction.write_from_tasks("genotypes", renumbered_chunks.map_partitions(encoder), "none")
    for group in shard_groups:
        if len(group) == 1:
            continue
        scanner = ChunkScanner.from_cohort(cohort, retained_samples.filter(pl.col("shard").is_in(group)))
        chunks = scanner.split_into_chunks(variant_ids, seconds_per_genotype=_MERGE_SECONDS_PER_GENOTYPE)
        merged_chunks = scanner.scan_chunks(chunks, _MERGE_SECONDS_PER_GENOTYPE).flat_map(
            partial(_merge_shard_genotypes, new_id_by_shard[group[0]], len(chunks[0]))
        )
        transaction.write_from_tasks("genotypes", merged_chunks.map_partitions(encoder), "none")
    retained_samples = retained_samples.with_columns(pl.col("shard").replace(new_id_by_shard))
    retained_samples = retained_samples.with_columns(slot=pl.int_range(pl.len()).over("shard"))
    transaction.overwrite_table("samples", retained_samples)
    shards = _build_shard_metadata(cohort.meta.shards, offsets_by_shard, new_id_by_shard)
    transaction.active_partitions["genotypes"]["shard"] = sorted(shard.shard for shard in shards)
    return replace(cohort.meta, shards=shards, next_shard=cohort.meta.next_shard + len(shard_groups))


def _merge_shard_genotypes(
    shard_id: int, variants_per_chunk: int, indexed_chunk: tuple[int, GenotypeChunk]
) -> Iterator[ShardGenotypes]:
    """Yield the genotypes of a chunk that spans several shards, as those of the one shard `shard_id`.

    A variant is stored if any of the merged shards stored it. The samples of the others are missing there.
    """
    chunk_index, chunk = indexed_chunk
    is_stored = np.zeros(chunk.variant_count, bool)
    for _, fragments in chunk.shards:
        for row_indices, _ in fragments:
            is_stored[row_indices] = True
    for tile_slice, dosages in chunk.iter_dosage_tiles(_GENOTYPES_PER_TILE):
        if len(stored_rows := np.flatnonzero(is_stored[tile_slice])):
            yield ShardGenotypes(
                shard_id,
                chunk_index * variants_per_chunk + tile_slice.start + stored_rows,
                PackedGenotypes.from_dosages(dosages[stored_rows]),
            )


def _build_shard_metadata(
    old_shards: list[ShardMetadata], offsets_by_shard: dict[int, np.ndarray], new_id_by_shard: dict[int, int]
) -> list[ShardMetadata]:
    """Return the metadata of the shards after a rewrite, without those that have no samples left."""
    shard_by_id: dict[int, ShardMetadata] = {}
    for old_shard in old_shards:
        if old_shard.shard in new_id_by_shard:
            new_id = new_id_by_shard[old_shard.shard]
            merged_shard = shard_by_id.get(new_id, ShardMetadata(new_id, 0, []))
            batches = sorted({*merged_shard.batches, *old_shard.batches})
            shard_by_id[new_id] = ShardMetadata(
                new_id, merged_shard.samples + len(offsets_by_shard[old_shard.shard]), batches
            )
        elif old_shard.shard in offsets_by_shard:
            shard_by_id[old_shard.shard] = old_shard
    return list(shard_by_id.values())
