"""Import of single-sample VCFs and gVCFs as one batch.

The first job parses each sample's files, and stores the calls as exchange blocks by genome bin. Later jobs
each read all samples' blocks of a bin: to list the union of their variants, to build every sample's calls at
those variants, and to write each sample's reference call intervals.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets import reference_calls
from prs_spark.engine.importers.shuffled_source import ShuffledGenotypeSource
from prs_spark.errors import require
from prs_spark.formats.genotypes.base import LISTING_SCHEMA, RecordRange
from prs_spark.formats.genotypes.call_filters import RemovedCalls
from prs_spark.formats.genotypes.single_sample_vcf import SingleSampleVcfReader, split_into_bins
from prs_spark.formats.genotypes.vcf import VcfFile
from prs_spark.formats.samples import NO_FAMILY
from prs_spark.kernels.genotype_codec import MISSING_DOSAGE
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.planning import rates
from prs_spark.planning.cluster import ClusterSpec, balance_tasks, partition_by_cost
from prs_spark.runtime.executor import Executor, TaskGraph
from prs_spark.runtime.progress import track_task_progress
from prs_spark.store.exchange import BlockReader, ExchangeBlock, ExchangeStore, stream_results
from prs_spark.store.layout import RowSelection
from prs_spark.store.table_io import TaskInput
from prs_spark.variants.intervals import REGION_BITS, contains_loci, decode_locus

logger = logging.getLogger(__name__)

MAX_SAMPLES_PER_IMPORT = 32_768

_RESULT_PARTITION_KEY = -1  # of the exchange blocks that hold a `_ParseTaskResult`
# log2 of a bin's width in bases times the sample count. A bin then holds about 13 million variant calls.
_SAMPLE_LOCI_PER_BIN_LOG2 = 33
_MAX_BIN_WIDTH_LOG2 = 25
_MAX_PENDING_ROWS = 1 << 21
_GENOTYPES_PER_CHUNK = 1 << 25
_VARIANT_KEY_COLUMNS = ["locus", "ref", "alt"]


@dataclass(frozen=True)
class _ParseTaskResult:
    """The sexes and counts that one parsing task returns to the driver."""

    sex_by_sample: dict[int, int]  # by sample index
    file_type_counts: Counter[str]
    other_contig_record_count: int
    removed_calls: RemovedCalls
    block_counts_by_bin: Counter[int]
    variant_counts_by_bin: Counter[int]


def _parse_samples(
    create_reader: Callable[[], SingleSampleVcfReader],
    bin_width_log2: int,
    files_by_sample: list[tuple[int, list[VcfFile]]],
) -> Iterator[ExchangeBlock]:
    """Parse each sample's files, and yield an exchange block per sample and genome bin.

    A block's partition key is its bin index, and its block key is its sample index. The last block holds the
    task's `_ParseTaskResult`.
    """
    sex_by_sample = {}
    file_type_counts, block_counts, variant_counts = Counter[str](), Counter[int](), Counter[int]()
    other_contig_count = 0
    removed_calls: RemovedCalls = Counter()
    for sample_index, sample_files in files_by_sample:
        sample_calls = create_reader().read_sample(sample_files)
        sex_by_sample[sample_index] = sample_calls.sex
        file_type_counts[sample_calls.file_type] += 1
        other_contig_count += sample_calls.other_contig_record_count
        removed_calls += sample_calls.removed_calls
        for bin_index, variants, reference_intervals in split_into_bins(sample_calls, bin_width_log2):
            block_counts[bin_index] += 1
            variant_counts[bin_index] += len(variants)
            yield ExchangeBlock.from_object(
                bin_index,
                sample_index,
                0,
                (variants.to_arrow(compat_level=pl.CompatLevel.oldest()), reference_intervals),
            )
    yield ExchangeBlock.from_object(
        _RESULT_PARTITION_KEY,
        files_by_sample[0][0],
        0,
        _ParseTaskResult(
            sex_by_sample, file_type_counts, other_contig_count, removed_calls, block_counts, variant_counts
        ),
    )


class _GenomeBin:
    """All samples' calls in one genome bin. `variants` is the sorted union of their variants."""

    def __init__(self, blocks: Iterator[ExchangeBlock]) -> None:
        self._calls_by_sample = {}
        frames = []
        for block in blocks:
            table, reference_intervals = block.deserialise()
            frame = pl.DataFrame(table).with_columns(key=pl.struct(_VARIANT_KEY_COLUMNS).hash())
            called_rows = frame.filter(pl.col("dosage") != MISSING_DOSAGE)
            self._calls_by_sample[block.block_key] = (
                called_rows["key"].to_numpy(),
                called_rows["dosage"].to_numpy(),
                reference_intervals,
            )
            frames.append(frame.drop("dosage"))
            if sum(map(len, frames[1:])) > _MAX_PENDING_ROWS:
                frames = [self._deduplicate_variants(frames)]
        variants = self._deduplicate_variants(frames)
        # A record without an ALT allele needs no variant if another sample has a SNP at its locus.
        snps = variants.filter(pl.col("alt").str.len_bytes() == 1, pl.col("ref").str.len_bytes() == 1)
        self.variants = variants.filter(
            pl.col("alt").is_not_null() | ~pl.col("locus").is_in(snps["locus"].implode())
        )

    @staticmethod
    def _deduplicate_variants(frames: list[pl.DataFrame]) -> pl.DataFrame:
        """Return the distinct variants of `frames`, sorted. Duplicates keep the smallest non-null ID."""
        rows = pl.concat(frames).sort("locus", "key", "id", nulls_last=True)
        rows = rows.filter(pl.col("key").ne_missing(pl.col("key").shift()))
        return rows.sort(_VARIANT_KEY_COLUMNS)

    def iter_genotypes(self, variant_slice: slice, sample_count: int) -> Iterator[PackedGenotypes]:
        """Yield all samples' genotypes at the `variant_slice` of `variants`, in chunks.

        A sample without a call at a variant has dosage 0 inside its reference intervals, and is otherwise
        missing.
        """
        loci = self.variants["locus"].to_numpy()
        keys = self.variants["key"].to_numpy()
        key_order = keys.argsort()
        calls_by_sample = {}
        for sample_index, (sample_keys, dosages, _) in self._calls_by_sample.items():
            row_indices = key_order[keys.searchsorted(sample_keys, sorter=key_order).clip(max=len(keys) - 1)]
            matched_indices = np.flatnonzero(keys[row_indices] == sample_keys)
            matched_indices = matched_indices[row_indices[matched_indices].argsort()]
            calls_by_sample[sample_index] = row_indices[matched_indices], dosages[matched_indices]
        variants_per_chunk = max(32, _GENOTYPES_PER_CHUNK // sample_count)
        for start in range(variant_slice.start, variant_slice.stop, variants_per_chunk):
            stop = min(start + variants_per_chunk, variant_slice.stop)
            chunk_dosages = np.full((sample_count, stop - start), MISSING_DOSAGE, np.uint8)
            for sample_index, (row_indices, dosages) in calls_by_sample.items():
                _, _, reference_intervals = self._calls_by_sample[sample_index]
                chunk_dosages[sample_index, contains_loci(reference_intervals, loci[start:stop])] = 0
                call_slice = slice(*row_indices.searchsorted([start, stop]))
                chunk_dosages[sample_index, row_indices[call_slice] - start] = dosages[call_slice]
            yield PackedGenotypes.from_dosages(chunk_dosages.T)


def _list_bin_variants(
    block_counts_by_bin: Counter[int], task_item: tuple[TaskInput, BlockReader]
) -> Iterator[tuple[int, pa.Table]]:
    """Yield the variants of each of a task's bins, with the bin's rank among all bins.

    A variant's locator has its bin index in the high 32 bits, and its row in the bin in the low 32 bits.
    """
    task_input, fetch_blocks = task_item
    for result_index, bin_index in task_input.parameters:
        variants = _GenomeBin(
            fetch_blocks({"partition_key": [bin_index]}, block_counts_by_bin[bin_index])
        ).variants
        frame = variants.select(
            "locus", "id", "ref", "alt", locator=(bin_index << 32) + pl.int_range(pl.len())
        )
        yield result_index, frame.to_arrow(compat_level=pl.CompatLevel.oldest())


def _read_bin_genotypes(
    block_counts_by_bin: Counter[int], sample_count: int, task_item: tuple[TaskInput, BlockReader]
) -> tuple[Any, Iterator[PackedGenotypes], RemovedCalls]:
    """Return one item of `SingleSampleVcfBatch.build_read_tasks`.

    Its count of removed calls is empty, because the parsing job has already counted them.
    """
    task_input, fetch_blocks = task_item
    records, task_parameters = task_input.parameters
    bin_indices, starts, row_counts = np.unique(records.locators >> 32, return_index=True, return_counts=True)
    first_rows = records.locators[starts] & 0xFFFFFFFF

    def iter_genotypes() -> Iterator[PackedGenotypes]:
        for bin_index, first_row, row_count in zip(
            bin_indices.tolist(), first_rows.tolist(), row_counts.tolist(), strict=True
        ):
            yield from _GenomeBin(
                fetch_blocks({"partition_key": [bin_index]}, block_counts_by_bin[bin_index])
            ).iter_genotypes(slice(first_row, first_row + row_count), sample_count)

    return task_parameters, iter_genotypes(), Counter()


class SingleSampleVcfBatch(ShuffledGenotypeSource):
    """A genotype source of single-sample VCFs, in which a sample may have one file per chromosome.

    The constructor runs the parsing job, with a new reader from `create_reader` for each sample.
    """

    has_known_ref = True
    is_normalised = True

    def __init__(
        self, executor: Executor, vcfs: list[VcfFile], create_reader: Callable[[], SingleSampleVcfReader]
    ) -> None:
        files_by_sample = defaultdict[str, list[VcfFile]](list)
        for file in vcfs:
            files_by_sample[file.first_sample_names[0]].append(file)
        self.path = vcfs[0].path + (f" (and {len(vcfs) - 1:,} more)" if len(vcfs) > 1 else "")
        require(
            len(files_by_sample) <= MAX_SAMPLES_PER_IMPORT,
            f"{self.path} hold {len(files_by_sample):,} samples. Import {MAX_SAMPLES_PER_IMPORT:,} at a "
            "time, and add the others with --append.",
        )
        self._sample_names = list(files_by_sample)
        bin_width_log2 = int(
            np.clip(
                _SAMPLE_LOCI_PER_BIN_LOG2 - len(files_by_sample).bit_length(),
                REGION_BITS,
                _MAX_BIN_WIDTH_LOG2,
            )
        )
        costs = [
            sum(file.size_bytes for file in sample_files) * rates.GVCF_BYTE_SECONDS
            for sample_files in files_by_sample.values()
        ]
        sample_indices_by_task, _ = balance_tasks(
            costs, ClusterSpec(executor.parallelism).choose_task_count(sum(costs))
        )
        task_specs = [
            [
                (sample_index, files_by_sample[self._sample_names[sample_index]])
                for sample_index in sample_indices
            ]
            for sample_indices in sample_indices_by_task
        ]
        self._exchange_store = ExchangeStore(executor)
        with track_task_progress(executor, "Reading sequences"):
            logger.info(
                "Parsing %d files of %d samples in %d tasks", len(vcfs), len(files_by_sample), len(task_specs)
            )
            self._exchange_store.put_blocks_from_tasks(
                executor.map_tasks(task_specs).flat_map(
                    partial(_parse_samples, create_reader, bin_width_log2)
                )
            )
        self._parse_results = [
            block.deserialise()
            for block in self._exchange_store.read_blocks(
                {"partition_key": [_RESULT_PARTITION_KEY]}, len(task_specs)
            )
        ]
        self._block_counts_by_bin: Counter[int] = sum(
            (result.block_counts_by_bin for result in self._parse_results), Counter()
        )
        self.removed_calls: RemovedCalls = sum(
            (result.removed_calls for result in self._parse_results), Counter()
        )

    def read_samples(self) -> pl.DataFrame:
        return pl.DataFrame({"fid": NO_FAMILY, "iid": self._sample_names}).with_columns(
            sex=pl.lit(None, pl.Int32)
        )

    def infer_sex(self, chrom: str, records: RecordRange, reported_sex: np.ndarray) -> np.ndarray:
        """Return the sexes that the parsing job inferred, for as many samples as `reported_sex` has."""
        sex_by_sample = {
            sample_index: sex
            for result in self._parse_results
            for sample_index, sex in result.sex_by_sample.items()
        }
        return np.array([sex_by_sample[sample_index] for sample_index in range(len(reported_sex))])

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        file_type_counts: Counter[str] = sum(
            (result.file_type_counts for result in self._parse_results), Counter()
        )
        description = {
            "samples": ", ".join(
                f"{sample_count:,} from a {file_type}"
                for file_type, sample_count in sorted(file_type_counts.items())
            )
        }
        if other_contig_count := sum(result.other_contig_record_count for result in self._parse_results):
            description["left out"] = f"{other_contig_count:,} records on contigs other than the chromosomes"
        return description

    def _build_bin_tasks(self, rows_by_bin: Counter[int]) -> TaskGraph:
        """Return tasks over consecutive bins, balanced by `rows_by_bin`.

        A task's parameters are (rank among all bins, bin index) pairs.
        """
        bin_indices = sorted(rows_by_bin)
        costs = np.array([rows_by_bin[bin_index] for bin_index in bin_indices]) * rates.MATCH_ROW_SECONDS
        bin_slices = partition_by_cost(costs, self._exchange_store.cluster.choose_task_count(costs.sum()))
        task_specs = [list(enumerate(bin_indices))[bin_slice] for bin_slice in bin_slices]
        return self._exchange_store.map_tasks(
            task_specs, [_select_partition_range(bin_indices[bin_slice]) for bin_slice in bin_slices]
        )

    def list_records(self, region: str | None) -> pl.DataFrame:
        rows_by_bin: Counter[int] = sum(
            (result.variant_counts_by_bin for result in self._parse_results), Counter()
        )
        estimated_bytes = 60 * np.array([rows_by_bin[bin_index] for bin_index in sorted(rows_by_bin)])
        site = decode_locus(pl.col("locus"))
        frames = (
            pl.DataFrame(table)
            .with_columns(contig=site["chrom"], pos=site["pos"])
            .select(LISTING_SCHEMA.names())
            for table in stream_results(
                self._build_bin_tasks(rows_by_bin).flat_map(
                    partial(_list_bin_variants, self._block_counts_by_bin)
                ),
                estimated_bytes,
            )
        )
        return pl.concat(frames).cast(LISTING_SCHEMA)

    def build_read_tasks(
        self, task_specs: Sequence[tuple[RecordRange, Any]], rows_per_chunk: int
    ) -> TaskGraph:
        block_selections = [
            _select_partition_range(records.locators[[0, -1]] >> 32) for records, _ in task_specs
        ]
        return self._exchange_store.map_tasks(task_specs, block_selections).map(
            partial(_read_bin_genotypes, self._block_counts_by_bin, len(self._sample_names))
        )

    def build_reference_call_tasks(self, batch: int, sample_ids: np.ndarray) -> TaskGraph:
        """Return tasks that yield the rows of the `reference_calls` table for `batch`.

        `sample_ids` has the cohort's ID of each sample, or -1 for an excluded sample.
        """
        block_counts = self._block_counts_by_bin

        def iter_interval_rows(task_item: tuple[TaskInput, BlockReader]) -> Iterator[pa.RecordBatch]:
            task_input, fetch_blocks = task_item
            for _, bin_index in task_input.parameters:
                blocks = (
                    block
                    for block in fetch_blocks({"partition_key": [bin_index]}, block_counts[bin_index])
                    if sample_ids[block.block_key] >= 0
                )
                yield reference_calls.encode_reference_intervals(
                    batch, ((int(sample_ids[block.block_key]), block.deserialise()[1]) for block in blocks)
                )

        rows_by_bin = Counter(
            {bin_index: 10_000 * block_count for bin_index, block_count in block_counts.items()}
        )
        return (
            self._build_bin_tasks(rows_by_bin)
            .flat_map(iter_interval_rows)
            .map_partitions(partial(filter, len))
        )


def _select_partition_range(bin_indices: Sequence[int] | np.ndarray) -> RowSelection:
    """Return a selection of the exchange blocks from the first to the last of the sorted `bin_indices`."""
    return {"partition_key": range(bin_indices[0], bin_indices[-1] + 1)}
