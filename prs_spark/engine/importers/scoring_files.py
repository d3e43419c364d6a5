"""Parsing of scoring files into blocks of rows. `ScoringFileParser.parse_split` is the task function.

A block's rows cannot be numbered until all earlier files are validated, so blocks are buffered: in a spill
buffer if the function runs inline, and as exchange blocks if it runs in tasks. Several tasks share a very
large file.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from prs_spark.errors import InputError
from prs_spark.formats import files
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.sites import resolve_build
from prs_spark.formats.text.table_source import ALL_BLOCKS, BlockStride
from prs_spark.formats.weights.columns import MAX_MODELS
from prs_spark.formats.weights.reader import ModelLabel, ScoringFile, ScoringFileCounts
from prs_spark.planning import rates
from prs_spark.planning.cluster import ClusterSpec, balance_tasks
from prs_spark.runtime.executor import Executor
from prs_spark.spill import FrameSpillBuffer
from prs_spark.store.exchange import BlockReader, ExchangeBlock, ExchangeStore

logger = logging.getLogger(__name__)

_MIN_BYTES_PER_SPLIT = 256 << 20  # of text, to justify a separate task
_MAX_SPLITS_PER_FILE = 8  # each must still read the whole file
_RESULT_PARTITION_KEY = -1  # of the exchange blocks that hold a `ParseResult`


@dataclass(frozen=True)
class ParsedScoringFile:
    """The result of parsing a scoring file, or one split of it."""

    file: ScoringFile
    value_counts: list[ScoringFileCounts]
    block_infos: dict[int, tuple[ModelLabel, int]]  # by block index: its model label and row count


ParseResult = ParsedScoringFile | str  # a string is the error message
type BlockLoader = Callable[[int, int], pl.DataFrame]  # by file index and block index


@dataclass(frozen=True)
class ScoringFileSplit:
    """The blocks of one file that one reader parses."""

    path: str
    file_index: int
    stride: BlockStride = ALL_BLOCKS


@dataclass(frozen=True)
class ParsedBlock:
    """Rows of one file that share a model label."""

    block_index: int
    frame: pl.DataFrame


@dataclass(frozen=True)
class ScoringFileParser:
    build: str | None
    liftover_chain: LiftoverChain | None
    column_overrides: Mapping[str, str] | None
    autosome_count: int

    def parse_split(self, split: ScoringFileSplit) -> Iterator[ParsedBlock | ParseResult]:
        """Yield the blocks of `split`, and then its `ParseResult`."""
        path, stride = split.path, split.stride
        block_infos = {}
        try:
            file = ScoringFile.open(path, self.column_overrides)
            file.autosome_count = self.autosome_count
            file.build = resolve_build(path, file.build, self.build)
            liftover_chain = (
                self.liftover_chain
                if self.liftover_chain and self.liftover_chain.is_lift_needed(path, file.build)
                else None
            )
            value_counts = ScoringFileCounts()
            for read_index, frames_by_label in enumerate(file.iter_rows_by_model(value_counts, stride)):
                first_block_index = (read_index * stride.step + stride.offset) * MAX_MODELS
                for block_index, (label, frame) in enumerate(frames_by_label.items(), first_block_index):
                    if liftover_chain:
                        frame = liftover_chain.lift_sites(frame).with_columns(
                            term=pl.coalesce("unlifted", "term")
                        )
                        frame = frame.drop("unlifted")
                    block_infos[block_index] = label, len(frame)
                    yield ParsedBlock(block_index, frame)
        except InputError as error:
            yield str(error)
        else:
            yield ParsedScoringFile(
                replace(file, build=liftover_chain.target_build if liftover_chain else file.build),
                [value_counts],
                block_infos,
            )


def _merge_parse_results(split_results: Iterable[ParseResult]) -> ParseResult:
    """Merge and validate the results of one file's splits. Return the first error message, if any."""
    parsed_splits = []
    for parse_result in split_results:
        if isinstance(parse_result, str):
            return parse_result
        parsed_splits.append(parse_result)
    value_counts = [counts for parsed_split in parsed_splits for counts in parsed_split.value_counts]
    block_infos = dict(
        sorted(block for parsed_split in parsed_splits for block in parsed_split.block_infos.items())
    )
    try:
        parsed_splits[0].file.validate_totals(value_counts)
    except InputError as error:
        return str(error)
    return ParsedScoringFile(parsed_splits[0].file, value_counts, block_infos)


def parse_inline(parser: ScoringFileParser, paths: list[str]) -> tuple[BlockLoader, list[ParseResult]]:
    """Parse `paths` on the driver. Return a loader of their blocks, and the result of each file."""
    frame_buffer = FrameSpillBuffer()
    buffer_indices: dict[tuple[int, int], int] = {}
    parse_results = []
    for file_index, path in enumerate(paths):
        for item in parser.parse_split(ScoringFileSplit(path, file_index)):
            if isinstance(item, ParsedBlock):
                buffer_indices[file_index, item.block_index] = len(buffer_indices)
                frame_buffer.append(item.frame)
            else:
                parse_results.append(_merge_parse_results([item]))
    return lambda file_index, block_index: frame_buffer[
        buffer_indices[file_index, block_index]
    ], parse_results


def parse_in_tasks(
    executor: Executor, parser: ScoringFileParser, paths: list[str], file_sizes: list[int]
) -> tuple[ExchangeStore, list[ParseResult]]:
    """Parse `paths` in tasks. Return the exchange store that holds their blocks, and each file's result.

    A block's partition key is its file index, and its block key is its block index.
    """
    task_count = ClusterSpec(executor.parallelism).choose_task_count(
        sum(file_sizes) * rates.TEXT_BYTE_SECONDS
    )
    split_bytes = max(_MIN_BYTES_PER_SPLIT, sum(file_sizes) / task_count)
    split_counts = (
        np.clip(np.rint(np.array(file_sizes) / split_bytes), 1, _MAX_SPLITS_PER_FILE).astype(int).tolist()
    )
    splits = [
        ScoringFileSplit(
            files.to_absolute_path(paths[file_index]), file_index, BlockStride(offset, split_count)
        )
        for file_index, split_count in enumerate(split_counts)
        for offset in range(split_count)
    ]
    task_indices, _ = balance_tasks(
        [file_sizes[split.file_index] / split.stride.step for split in splits], task_count
    )
    task_splits = [[splits[index] for index in sorted(indices)] for indices in task_indices]
    logger.info("Parsing %d splits of the scoring files in %d tasks", len(splits), len(task_splits))
    exchange_store = ExchangeStore(executor)
    exchange_store.put_blocks_from_tasks(
        executor.map_tasks(task_splits).flat_map(iter).flat_map(partial(_parse_in_task, parser))
    )
    results_by_file = defaultdict(list)
    for block in sorted(
        exchange_store.read_blocks({"partition_key": [_RESULT_PARTITION_KEY]}, len(splits)),
        key=lambda block: block.producer_id,
    ):
        results_by_file[block.block_key].append(block.deserialise())

    def parse_driver_files() -> Iterator[ExchangeBlock]:
        """Yield the blocks of the files that tasks cannot access because they are on the driver's disk."""
        for file_index in [index for index in results_by_file if None in results_by_file[index]]:
            for item in parser.parse_split(ScoringFileSplit(paths[file_index], file_index)):
                if isinstance(item, ParsedBlock):
                    yield _pack_block(file_index, item)
                else:
                    results_by_file[file_index] = [item]

    exchange_store.put_blocks(parse_driver_files())
    return exchange_store, [
        _merge_parse_results(results_by_file[file_index]) for file_index in range(len(paths))
    ]


def fetch_parsed_block(fetch_blocks: BlockReader, file_index: int, block_index: int) -> pl.DataFrame:
    """Return a block that `parse_in_tasks` stored. With `fetch_blocks` bound, this is a `BlockLoader`."""
    (block,) = fetch_blocks({"partition_key": [file_index], "block_key": [block_index]}, 1)
    return pl.DataFrame(block.deserialise())


def _parse_in_task(parser: ScoringFileParser, split: ScoringFileSplit) -> Iterator[ExchangeBlock]:
    """Yield the blocks and the result of `split`. The result is None if the task cannot access the file."""
    for item in parser.parse_split(split) if files.exists(split.path) else [None]:
        if isinstance(item, ParsedBlock):
            yield _pack_block(split.file_index, item)
        else:
            yield ExchangeBlock.from_object(
                _RESULT_PARTITION_KEY, split.file_index, split.stride.offset, item
            )


def _pack_block(file_index: int, block: ParsedBlock) -> ExchangeBlock:
    return ExchangeBlock.from_object(file_index, block.block_index, 0, block.frame.to_arrow())
