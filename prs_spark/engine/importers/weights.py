"""Import of scoring files as one weights dataset."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.summary_types import ImportWeightsSummary
from prs_spark.datasets.weights import (
    NULL_FIT_COLUMNS,
    NULL_POSTERIOR_COLUMNS,
    WeightMatrixMetadata,
    WeightsDataset,
    WeightsMetadata,
)
from prs_spark.engine.importers.scoring_files import (
    BlockLoader,
    ParsedScoringFile,
    ParseResult,
    ScoringFileParser,
    fetch_parsed_block,
    parse_in_tasks,
    parse_inline,
)
from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.sites import HUMAN_AUTOSOME_COUNT, parse_build_option, validate_autosome_count
from prs_spark.formats.weights.reader import (
    ModelLabel,
    ScoringFile,
    get_file_stem,
    list_scoring_files,
    sanitise_model_name,
)
from prs_spark.planning import rates
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.prefetch import prefetch
from prs_spark.runtime.progress import create_progress_bar, log_stage, track_task_progress
from prs_spark.store.exchange import BlockReader
from prs_spark.store.layout import RowSelection
from prs_spark.store.table_io import TaskInput
from prs_spark.store.transaction import DatasetTransaction, conform_to_schema

logger = logging.getLogger(__name__)

_MAX_INLINE_BYTES = 1 << 30  # of text, which the driver parses in about 20 s
_MAX_CONCURRENT_LOOKUPS = 16  # of file sizes


@dataclass(frozen=True)
class WeightsOptions:
    build: str | None = None
    column: Mapping[str, str] | None = None
    chain: str | None = None
    autosome_count: int = HUMAN_AUTOSOME_COUNT

    def __post_init__(self) -> None:
        validate_autosome_count(self.autosome_count)


class _BlockAssignment(NamedTuple):
    """A parsed block of a file, with its weight matrix and its row numbers in the weights dataset."""

    file_index: int
    block_index: int
    matrix_index: int
    row_range: range


@dataclass
class _WeightsImportState:
    """The models, weight matrices and messages that accumulate as the files are registered in order."""

    model_rows: list[dict[str, Any]] = field(default_factory=list)
    matrix_metadata: list[WeightMatrixMetadata] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    column_mapping_counts: Counter[str] = field(default_factory=Counter)
    row_count: int = 0
    rejected_file_count: int = 0

    def register_files(
        self, paths: list[str], parse_results: list[ParseResult], first_file: int = 0
    ) -> list[_BlockAssignment]:
        """Register one scoring file, or the files of one PRS-CS run, and assign row numbers to the blocks.

        `first_file` is the file index of `paths[0]`. If any file failed to parse, record its error, and
        return no blocks.
        """
        parsed_files = [
            parse_result for parse_result in parse_results if isinstance(parse_result, ParsedScoringFile)
        ]
        if len(parsed_files) < len(parse_results):
            self.problems.append(
                next(parse_result for parse_result in parse_results if isinstance(parse_result, str))
            )
            self.rejected_file_count += 1
            return []
        blocks_by_label = defaultdict(list)
        for file_index, parsed_file in enumerate(parsed_files, first_file):
            self.problems += parsed_file.file.problems
            for block_index, (label, row_count) in parsed_file.block_infos.items():
                if row_count:
                    label = label if parsed_file.file.model_labels else None
                    blocks_by_label[label].append((file_index, block_index, row_count))
        file = parsed_files[-1].file
        self.column_mapping_counts[file.columns_description] += 1
        self.notes.extend(f"{paths[0]}: {note}" for note in file.notes)
        assignments = []
        for label, label_blocks in blocks_by_label.items():
            first_row = self.row_count
            for file_index, block_index, row_count in label_blocks:
                row_range = range(self.row_count, self.row_count + row_count)
                assignments.append(
                    _BlockAssignment(file_index, block_index, len(self.matrix_metadata), row_range)
                )
                self.row_count += row_count
            self._register_matrix(paths[0], file, label, self.row_count - first_row)
        return assignments

    def _register_matrix(self, path: str, file: ScoringFile, label: ModelLabel, row_count: int) -> None:
        """Add the metadata of one weight matrix, and a row of the `models` table for each of its models."""
        common_columns = {
            "source": len(self.matrix_metadata),
            "variants": row_count,
            "build": file.build,
            "file": path,
        }
        common_columns["metadata"] = json.dumps(file.metadata | {"file": path})
        self.model_rows.extend(
            {"name": name, "element": model_column, **common_columns}
            for model_column, name in enumerate(file.get_model_names(label))
        )
        self.matrix_metadata.append(WeightMatrixMetadata(row_count, len(file.model_names)))

    def validate_has_models(self) -> None:
        require(
            self.model_rows, "\n".join(self.problems[:20]) or "No scoring file was given. Name at least one."
        )


def import_scoring_files(
    transaction: DatasetTransaction[WeightsDataset], paths: list[str], options: WeightsOptions
) -> WeightsDataset:
    """Parse the scoring files at `paths`, write their weights and models, and commit `transaction`.

    A file that cannot be parsed is reported as a problem. It is an error only if no model remains.
    """
    path_groups = list_scoring_files(paths)
    liftover_chain = LiftoverChain(options.chain) if options.chain else None
    parser = ScoringFileParser(
        parse_build_option(options.build), liftover_chain, options.column, options.autosome_count
    )
    import_state = _WeightsImportState()
    with ThreadPoolExecutor(_MAX_CONCURRENT_LOOKUPS) as pool:
        file_sizes = list(pool.map(_estimate_text_bytes, chain(*path_groups)))
    runs_inline = sum(file_sizes) <= _MAX_INLINE_BYTES
    logger.info(
        "Importing %d scoring files of %.1f MB %s",
        len(file_sizes),
        sum(file_sizes) / 1e6,
        "inline" if runs_inline else "in tasks",
    )
    if runs_inline:
        with log_stage("Importing weights"):
            transaction.write(
                "weights", prefetch(_concat_small_frames(_import_inline(parser, path_groups, import_state)))
            )
    else:
        with track_task_progress(transaction.executor, "Importing weights"):
            _import_in_tasks(transaction, parser, path_groups, file_sizes, import_state)
    _disambiguate_model_names(import_state.model_rows)
    transaction.write(
        "models",
        pl.DataFrame(import_state.model_rows, infer_schema_length=None).with_columns(**NULL_FIT_COLUMNS),
    )
    builds = {model["build"] for model in import_state.model_rows}
    summary: ImportWeightsSummary = {
        "models": len(import_state.model_rows),
        "files": len(path_groups),
        "refused_files": import_state.rejected_file_count,
        "variants": import_state.row_count,
        "read": [
            f"{column_mapping} ({file_count:,} files)" if file_count > 1 else column_mapping
            for column_mapping, file_count in import_state.column_mapping_counts.items()
        ],
        "notes": import_state.notes,
        "problems": import_state.problems,
    }
    return transaction.commit(
        build=builds.pop() if len(builds) == 1 else None,
        metadata=WeightsMetadata(import_state.matrix_metadata),
        summary=summary,
        options={"files": paths, **asdict(options)},
    )


def _estimate_text_bytes(path: str) -> int:
    """Estimate a file's uncompressed size. Return 0 for a missing file, which the parser reports."""
    if not files.exists(path):
        return 0
    compression_ratio = 3 if path.endswith(("gz", ".zst")) else 1
    return files.get_size(path) * compression_ratio


def _load_numbered_frames(blocks: list[_BlockAssignment], load_block: BlockLoader) -> Iterator[pl.DataFrame]:
    """Yield the rows of `blocks`, with their weight matrix index (`source`) and row number (`row`)."""
    for block in blocks:
        frame = load_block(block.file_index, block.block_index)
        yield frame.with_columns(
            source=block.matrix_index,
            row=pl.int_range(block.row_range.start, block.row_range.stop),
            **NULL_POSTERIOR_COLUMNS,
        )


def _import_inline(
    parser: ScoringFileParser, path_groups: list[list[str]], import_state: _WeightsImportState
) -> Iterator[pl.DataFrame]:
    """Yield the numbered rows of `path_groups`. Each group is parsed while the previous one is written."""

    def parse_group(paths: list[str]) -> Iterator[pl.DataFrame]:
        load_block, parse_results = parse_inline(parser, paths)
        return _load_numbered_frames(import_state.register_files(paths, parse_results), load_block)

    with create_progress_bar("Importing weights", "files") as progress_bar:
        progress_bar.total = len(path_groups)
        for frames in prefetch(map(parse_group, path_groups)):
            progress_bar.update()
            yield from frames
    import_state.validate_has_models()


def _import_in_tasks(
    transaction: DatasetTransaction[WeightsDataset],
    parser: ScoringFileParser,
    path_groups: list[list[str]],
    file_sizes: list[int],
    import_state: _WeightsImportState,
) -> None:
    """Parse the files in one job, number their rows on the driver, and write the rows in a second job."""
    exchange_store, parse_results = parse_in_tasks(
        transaction.executor, parser, list(chain(*path_groups)), file_sizes
    )
    blocks = []
    first_file = 0
    for paths in path_groups:
        blocks += import_state.register_files(
            paths, parse_results[first_file : first_file + len(paths)], first_file
        )
        first_file += len(paths)
    import_state.validate_has_models()
    costs = np.array(
        [
            len(block.row_range) * (10 + import_state.matrix_metadata[block.matrix_index].models)
            for block in blocks
        ]
    )
    task_count = exchange_store.cluster.choose_task_count(costs.sum() * rates.MATCH_WEIGHT_SECONDS)
    blocks_by_task = [blocks[block_slice] for block_slice in partition_by_cost(costs, task_count)]
    task_graph = exchange_store.map_tasks(blocks_by_task, list(map(_build_block_selection, blocks_by_task)))
    transaction.write_from_tasks(
        "weights", task_graph.flat_map(_encode_task_blocks), row_count=import_state.row_count
    )


def _build_block_selection(blocks: list[_BlockAssignment]) -> RowSelection:
    """Return a selection of exchange blocks that includes all of `blocks`, which are in file order."""
    block_indices = [block.block_index for block in blocks]
    return {
        "partition_key": range(blocks[0].file_index, blocks[-1].file_index + 1),
        "block_key": range(min(block_indices), max(block_indices) + 1),
    }


def _encode_task_blocks(task_item: tuple[TaskInput, BlockReader]) -> Iterator[pa.RecordBatch]:
    """Fetch a task's parsed blocks, and yield them as numbered rows of the `weights` table."""
    task_input, fetch_blocks = task_item
    frames = _load_numbered_frames(task_input.parameters, partial(fetch_parsed_block, fetch_blocks))
    for frame in _concat_small_frames(frames):
        yield from conform_to_schema(frame, WeightsDataset.layouts["weights"].schema).to_batches()


def _concat_small_frames(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Concatenate consecutive small `frames`, so that they do not each become a Parquet row group."""
    pending: list[pl.DataFrame] = []
    for frame in frames:
        pending.append(frame)
        if sum(map(len, pending)) >= 1 << 15:
            yield pl.concat(pending, how="vertical_relaxed", rechunk=True)
            pending = []
    if pending:
        yield pl.concat(pending, how="vertical_relaxed", rechunk=True)


def _disambiguate_model_names(model_rows: list[dict[str, Any]]) -> None:
    """Rename duplicate models in place: by their file names, and if that fails by their directory names.

    Raise if two models still have the same name.
    """
    for depth in (1, 2):
        name_counts = Counter(model["name"] for model in model_rows)
        for model in model_rows:
            if name_counts[model["name"]] > 1:
                label = get_file_stem(
                    model["file"] if depth == 1 else os.path.dirname(os.path.abspath(model["file"]))
                )
                model["name"] = sanitise_model_name(
                    label if model["name"] in label and depth == 1 else f"{label}_{model['name']}"
                )
    name, name_count = Counter(model["name"] for model in model_rows).most_common(1)[0]
    paths = [model["file"] for model in model_rows if model["name"] == name]
    require(
        name_count == 1, f"{' and '.join(paths[:2])} both hold a model named {name}. Rename or omit one file."
    )
