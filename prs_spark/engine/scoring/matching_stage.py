"""Variant matching for all models of a run, by `_SplitMatcher.match_split`, in tasks or on the driver.

Tasks divide a large weight matrix into chunks. Matching infers the strand and the build once per file, so the
chunks' results are accepted only if their inferences agree and they share no variant. Otherwise that matrix
is matched again inline on the driver, where a matrix is never divided.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import combinations, count, groupby
from operator import add, itemgetter

import numpy as np
import polars as pl
import pyarrow as pa

from prs_spark.datasets.weight_matrices import (
    WEIGHT_MATRIX_COLUMNS,
    ModelFingerprints,
    WeightMatrixInfo,
    read_weight_matrices,
)
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.engine.scoring.match_diagnostics import MatchDiagnostics
from prs_spark.engine.scoring.match_log import LOG_PARTITION_KEY, LoggedRows, MatchLogBuilder
from prs_spark.engine.scoring.model_matcher import MatrixMatchResult, ModelMatcher
from prs_spark.engine.scoring.summation import ScoreSummation
from prs_spark.engine.scoring.target import ScoringTarget
from prs_spark.engine.scoring.term_blocks import BlockManifest, TermPacker
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.planning.matching import estimate_split_count, plan_matching
from prs_spark.prefetch import prefetch
from prs_spark.runtime.executor import Executor
from prs_spark.scoring.terms import ScoreTerms, WeightMatrix, find_other_alt_alleles
from prs_spark.spill import MemmapAllocator
from prs_spark.store.backends import choose_common_io
from prs_spark.store.checksums import VerifiedProjection
from prs_spark.store.exchange import BlockReader, ExchangeBlock, ExchangeStore
from prs_spark.store.snapshot import batches_to_frame, create_count_mismatch_error
from prs_spark.store.table_io import ScanSplit, SelectionReader, TableIO, TaskInput, TaskSpec
from prs_spark.variants.bitmap import VariantBitmap
from prs_spark.variants.matching import ExclusionReason, MatchResult

logger = logging.getLogger(__name__)

_RESULT_PARTITION_KEY = -1
_RESULTS_PER_READ = 512
_ROWS_PER_BATCH = 1 << 15

type WeightMatrixKey = tuple[int, int]  # (dataset index, index of the weight matrix in that dataset)
type MatchedMatrixCallback = Callable[[WeightMatrixInfo, WeightMatrix, MatrixMatchResult], None]
type DrawsCallback = Callable[[WeightsDataset, WeightMatrixInfo, WeightMatrix, MatrixMatchResult], None]


@dataclass(frozen=True)
class _MatchingSplit:
    """Rows that are matched and packed together: small weight matrices, a large one, or a chunk of one."""

    producer_id: int  # of its exchange blocks
    dataset_index: int
    matrix_infos: list[WeightMatrixInfo]

    @property
    def relative_size(self) -> float:
        """The size of the split, as a multiple of the maximum split size."""
        return sum(
            estimate_split_count(len(matrix_info.row_range.row_indices), matrix_info.row_range.model_count)
            for matrix_info in self.matrix_infos
        )


@dataclass(frozen=True)
class _ChunkResult:
    """The match result of a weight matrix or of a chunk of one. Each list has one element per target."""

    producer_id: int
    diagnostics: MatchDiagnostics
    inferences: list[list[bool]]  # of the strand and the build
    variant_bitmaps: list[VariantBitmap]  # variants that a chunk references; empty for a full matrix


@dataclass(frozen=True)
class _SplitResult:
    chunks: list[_ChunkResult]  # by weight matrix of the split
    manifests: list[BlockManifest]  # by target


@dataclass(frozen=True)
class MatchingStageResult:
    diagnostics_by_matrix: dict[WeightMatrixKey, MatchDiagnostics] = field(default_factory=dict)
    task_log_row_counts: dict[int, int] = field(default_factory=dict)  # by producer ID
    inline_logs: dict[WeightsDataset, LoggedRows] = field(default_factory=dict)


@dataclass(frozen=True)
class _SplitMatcher:
    matcher: ModelMatcher
    packers: list[TermPacker]  # by target
    log_builder: MatchLogBuilder

    def match_split(
        self,
        split: _MatchingSplit,
        weight_matrices: Iterator[tuple[WeightMatrix, ModelFingerprints]],
        targets: Sequence[ScoringTarget],
        allocator: MemmapAllocator,
        on_matched: MatchedMatrixCallback | None = None,
    ) -> Generator[ExchangeBlock, None, tuple[_SplitResult, LoggedRows]]:
        """Match the weight matrices of `split` to `targets`, and yield the exchange blocks of their terms.

        It consumes one item of `weight_matrices` per matrix of `split`, and passes each match to
        `on_matched`. The generator's return value is the result of the split and the rows to log.
        """
        chunk_results = []
        logged_rows: LoggedRows = []
        terms_by_target = [list[ScoreTerms]() for _ in targets]
        for matrix_info in split.matrix_infos:
            weight_matrix, fingerprints = next(weight_matrices)
            matrix_match = self.matcher(matrix_info, weight_matrix, fingerprints, targets, allocator)
            logged_rows.append(
                (
                    matrix_info,
                    self.log_builder.select_logged_rows(
                        matrix_info, weight_matrix, matrix_match.matches[0], targets[0]
                    ),
                )
            )
            if on_matched:
                on_matched(matrix_info, weight_matrix, matrix_match)
            inferences = [match.file_decisions for match in matrix_match.matches]
            variant_bitmaps = (
                []
                if matrix_info.is_full_matrix
                else list(map(_find_referenced_variants, targets, matrix_match.matches))
            )
            chunk_results.append(
                _ChunkResult(split.producer_id, matrix_match.diagnostics, inferences, variant_bitmaps)
            )
            for target_terms, matrix_terms in zip(terms_by_target, matrix_match.terms_by_target, strict=True):
                target_terms += matrix_terms
            del weight_matrix, matrix_match  # only the terms are needed for packing
        manifests = [BlockManifest(split.producer_id) for _ in targets]
        for target_index, pack_terms in enumerate(self.packers):
            yield from pack_terms(
                targets[target_index], terms_by_target[target_index], manifests[target_index]
            )
        return _SplitResult(chunk_results, manifests), logged_rows


@dataclass(frozen=True)
class _MatchingTask:
    """Fetches the inputs of `match_split` in a task, and serialises its results."""

    split_matcher: _SplitMatcher
    projections: list[VerifiedProjection]  # by dataset
    targets: list[ScoringTarget]  # without their variants
    variant_block_counts: list[int]  # by target

    def __call__(self, task_item: tuple[TaskInput, BlockReader]) -> Iterator[ExchangeBlock]:
        task_input, fetch_blocks = task_item
        for split in task_input.parameters:
            yield from self._run_split(split, task_input.random_access_inputs[0], fetch_blocks)

    def _run_split(
        self, split: _MatchingSplit, fetch_rows: SelectionReader, fetch_blocks: BlockReader
    ) -> Iterator[ExchangeBlock]:
        """Match `split`, and yield the exchange blocks of its terms, its log rows and its result."""
        allocator = MemmapAllocator()
        read_rows = partial(_read_weights, self.projections[split.dataset_index], fetch_rows)
        loaded_matrices = deque(read_weight_matrices(read_rows, split.matrix_infos, allocator))
        targets = [
            target.restrict_to_queries(
                (
                    block.deserialise()
                    for block in fetch_blocks({"partition_key": [target_index]}, block_count)
                ),
                [weight_matrix.keys for weight_matrix, _ in loaded_matrices],
            )
            for target_index, (target, block_count) in enumerate(
                zip(self.targets, self.variant_block_counts, strict=True)
            )
        ]
        # Popping frees each weight matrix once it is matched.
        matrix_queue = (loaded_matrices.popleft() for _ in split.matrix_infos)
        result, logged_rows = yield from self.split_matcher.match_split(
            split, matrix_queue, targets, allocator
        )
        log_frames = list(self.split_matcher.log_builder.iter_log_frames(read_rows, logged_rows))
        if log_row_count := sum(map(len, log_frames)):
            yield ExchangeBlock.from_object(
                LOG_PARTITION_KEY, split.producer_id, split.producer_id, pl.concat(log_frames)
            )
        yield ExchangeBlock.from_object(
            _RESULT_PARTITION_KEY, split.producer_id, split.producer_id, (result, log_row_count)
        )


class MatchingStage:
    """Matches `weights_datasets` to `targets`, and adds each target's terms to its element of `summations`.

    All `summations` must share one exchange store.
    """

    def __init__(
        self,
        weights_datasets: Sequence[WeightsDataset],
        matcher: ModelMatcher,
        targets: Sequence[ScoringTarget],
        summations: Sequence[ScoreSummation],
        log_builder: MatchLogBuilder,
    ) -> None:
        self._datasets = weights_datasets
        self._targets = targets
        self._summations = summations
        self._executor = summations[0].cohort.executor
        self._exchange_store = summations[0].exchange_store
        self._split_matcher = _SplitMatcher(
            matcher, [summation.packer for summation in summations], log_builder
        )
        self._producer_ids = count()
        self._result = MatchingStageResult()

    def match_all_models(
        self,
        matrix_infos: Sequence[Sequence[WeightMatrixInfo]],
        has_draws: Sequence[bool],
        on_draws: DrawsCallback,
    ) -> MatchingStageResult:
        """Match the weight matrices of `matrix_infos`, which like `has_draws` has one element per dataset.

        The matrices of a dataset with posterior draws are always matched inline, and passed to `on_draws`.
        """
        if not self._datasets:
            return self._result
        distributable_infos = [
            [] if dataset_has_draws else dataset_infos
            for dataset_infos, dataset_has_draws in zip(matrix_infos, has_draws, strict=True)
        ]
        io = choose_common_io([dataset.io for dataset in self._datasets])
        matrix_shapes = [
            (matrix_info.total_row_count, matrix_info.row_range.model_count)
            for dataset_infos in distributable_infos
            for matrix_info in dataset_infos
        ]
        variant_count = sum(len(target.variant_index.keys) for target in self._targets)
        plan = plan_matching(matrix_shapes, variant_count, io.cluster)
        task_count = plan.task_count if plan.task_count and _has_same_polars_version(self._executor) else 0
        logger.info(
            "Matching plan: %d weight matrices against %d variants, %s, estimated %.2f s",
            sum(map(len, matrix_infos)),
            variant_count,
            f"in {task_count} tasks" if task_count else "inline",
            plan.wall_seconds,
        )
        if task_count:
            self._match_in_tasks(io, distributable_infos, task_count)
        self._exchange_store.put_blocks(self._match_inline(matrix_infos, has_draws, on_draws))
        return self._result

    def _match_inline(
        self,
        matrix_infos: Sequence[Sequence[WeightMatrixInfo]],
        has_draws: Sequence[bool],
        on_draws: DrawsCallback,
    ) -> Iterator[ExchangeBlock]:
        """Match the matrices without a result on the driver, and yield their terms' exchange blocks."""
        for dataset_index, dataset in enumerate(self._datasets):
            pending_infos = [
                matrix_info
                for matrix_info in matrix_infos[dataset_index]
                if (dataset_index, matrix_info.row_range.matrix_index)
                not in self._result.diagnostics_by_matrix
            ]
            if not pending_infos:
                continue
            on_matched = partial(on_draws, dataset) if has_draws[dataset_index] else None
            allocator = MemmapAllocator()
            matrix_stream = prefetch(
                read_weight_matrices(dataset.read_rows, pending_infos, MemmapAllocator(), use_prefetch=True)
            )
            for split in self._create_splits(dataset_index, pending_infos, divide_matrices=False):
                result, logged_rows = yield from self._split_matcher.match_split(
                    split, matrix_stream, self._targets, allocator, on_matched
                )
                self._result.inline_logs.setdefault(dataset, []).extend(logged_rows)
                self._result.diagnostics_by_matrix.update(
                    (key, chunk.diagnostics) for key, chunk in self._register_result(split, result)
                )

    def _match_in_tasks(
        self, io: TableIO, matrix_infos: Sequence[Sequence[WeightMatrixInfo]], task_count: int
    ) -> None:
        """Match `matrix_infos` in about `task_count` tasks.

        A weight matrix with inconsistent chunks gets no result, and its exchange blocks are invalidated.
        """
        splits = [
            split
            for dataset_index, dataset_infos in enumerate(matrix_infos)
            for split in self._create_splits(dataset_index, dataset_infos, divide_matrices=True)
        ]
        projections = [
            dataset.create_projection("weights", ["row", *WEIGHT_MATRIX_COLUMNS])
            for dataset in self._datasets
        ]
        task_specs = []
        for dataset_index, dataset in enumerate(self._datasets):
            dataset_splits = [split for split in splits if split.dataset_index == dataset_index]
            costs = np.array([split.relative_size for split in dataset_splits])
            scan = dataset.create_scan("weights", projections[dataset_index].scan_columns)
            for task_slice in partition_by_cost(costs, round(task_count * len(dataset_splits) / len(splits))):
                task_splits = dataset_splits[task_slice]
                first_info, last_info = task_splits[0].matrix_infos[0], task_splits[-1].matrix_infos[-1]
                row_range = range(
                    first_info.row_range.row_indices.start, last_info.row_range.row_indices.stop
                )
                task_specs.append(
                    TaskSpec(task_splits, random_access_inputs=[ScanSplit(scan, {"row": row_range})])
                )
        variant_store = ExchangeStore(self._executor)
        block_counts = [0] * len(self._targets)

        def iter_variant_blocks() -> Iterator[ExchangeBlock]:
            for target_index, target in enumerate(self._targets):
                for block_number, variants in enumerate(target.iter_variant_chunks(), 1):
                    block_counts[target_index] = block_number
                    yield ExchangeBlock.from_object(target_index, block_number, 0, variants)

        variant_store.put_blocks(iter_variant_blocks())
        empty_targets = [replace(target, variants=target.variants[np.arange(0)]) for target in self._targets]
        task_function = _MatchingTask(self._split_matcher, projections, empty_targets, block_counts)
        task_graph = variant_store.assign_tasks(
            io, task_specs, [{}] * len(task_specs), _ROWS_PER_BATCH
        ).flat_map(task_function)
        self._exchange_store.put_blocks_from_tasks(task_graph)
        for matrix_key, keyed_chunks in groupby(self._read_task_results(splits), itemgetter(0)):
            chunks = [chunk for _, chunk in keyed_chunks]
            if _are_chunks_consistent(chunks):
                self._result.diagnostics_by_matrix[matrix_key] = reduce(
                    add, (chunk.diagnostics for chunk in chunks)
                )
                continue
            logger.info(
                "The chunks of weight matrix %d of dataset %d are inconsistent: matching it inline",
                *matrix_key[::-1],
            )
            for chunk in chunks:
                self._result.task_log_row_counts.pop(chunk.producer_id, None)
                for summation in self._summations:
                    summation.invalidated_producer_ids.add(chunk.producer_id)

    def _read_task_results(
        self, splits: list[_MatchingSplit]
    ) -> Iterator[tuple[WeightMatrixKey, _ChunkResult]]:
        """Yield the chunks' results in order. The producer ID of each of `splits` is its index."""
        for start in range(0, len(splits), _RESULTS_PER_READ):
            producer_ids = range(start, min(start + _RESULTS_PER_READ, len(splits)))
            blocks = self._exchange_store.read_blocks(
                {"partition_key": [_RESULT_PARTITION_KEY], "block_key": producer_ids}, len(producer_ids)
            )
            for block in sorted(blocks, key=lambda block: block.producer_id):
                result, log_row_count = block.deserialise()
                if log_row_count:
                    self._result.task_log_row_counts[block.producer_id] = log_row_count
                yield from self._register_result(splits[block.producer_id], result)

    def _register_result(
        self, split: _MatchingSplit, result: _SplitResult
    ) -> list[tuple[WeightMatrixKey, _ChunkResult]]:
        """Add the block manifests of `result` to the summations, and return its chunks with their keys."""
        for summation, manifest in zip(self._summations, result.manifests, strict=True):
            summation.manifests.append(manifest)
        matrix_keys = [
            (split.dataset_index, matrix_info.row_range.matrix_index) for matrix_info in split.matrix_infos
        ]
        return list(zip(matrix_keys, result.chunks, strict=True))

    def _create_splits(
        self, dataset_index: int, matrix_infos: Iterable[WeightMatrixInfo], divide_matrices: bool
    ) -> list[_MatchingSplit]:
        """Group consecutive small weight matrices into splits.

        A large matrix is one split, or is divided into several if `divide_matrices` is set.
        """
        groups: list[list[WeightMatrixInfo]] = []
        remaining_capacity = 0.0
        for matrix_info in matrix_infos:
            relative_size = estimate_split_count(
                matrix_info.total_row_count, matrix_info.row_range.model_count
            )
            if groups and relative_size <= remaining_capacity:
                groups[-1].append(matrix_info)
                remaining_capacity -= relative_size
                continue
            if divide_matrices and relative_size > 1:
                rows_per_chunk = -(-matrix_info.total_row_count // int(np.ceil(relative_size)))
                groups += [
                    [
                        replace(
                            matrix_info,
                            row_range=matrix_info.row_range[start : start + rows_per_chunk],
                            row_offset=start,
                        )
                    ]
                    for start in range(0, matrix_info.total_row_count, rows_per_chunk)
                ]
            else:
                groups.append([matrix_info])
            remaining_capacity = 1 - relative_size
        return [_MatchingSplit(next(self._producer_ids), dataset_index, group) for group in groups]


def _has_same_polars_version(executor: Executor) -> bool:
    """Return whether the tasks run the driver's version of polars.

    Variant keys hold polars hashes, and a Spark Connect client's version may differ from its executors'.
    """
    return executor.map_tasks([None]).map(lambda _: pl.__version__).collect() == [pl.__version__]


def _are_chunks_consistent(chunks: list[_ChunkResult]) -> bool:
    """Return whether all `chunks` infer the same strand and build, and no two reference the same variant."""
    return all(
        first.inferences == second.inferences
        and not any(map(VariantBitmap.intersects, first.variant_bitmaps, second.variant_bitmaps))
        for first, second in combinations(chunks, 2)
    )


def _read_weights(
    projection: VerifiedProjection, fetch_rows: SelectionReader, columns: list[str], row_range: range
) -> pl.DataFrame:
    """Read `columns` of the `weights` table in a task, verifying the checksums and the row count."""
    column_types = WeightsDataset.layouts["weights"].columns
    schema = pa.schema({name: column_types[name] for name in columns})
    frame = batches_to_frame(
        (batch.select(columns) for batch in projection.verify_checksums(fetch_rows({"row": row_range}))),
        schema,
    )
    if len(frame) != len(row_range):
        raise create_count_mismatch_error(projection.dataset_label, "weights", len(frame), len(row_range))
    return frame


def _find_referenced_variants(target: ScoringTarget, match: MatchResult) -> VariantBitmap:
    """Return the variants at which a row of another chunk would be a duplicate.

    A row on the REF allele of a multiallelic site references every ALT allele of that site.
    """
    row_mask = (match.target_indices >= 0) & np.isin(
        match.exclusion_reasons,
        [
            ExclusionReason.USED,
            ExclusionReason.NO_CALLS,
            ExclusionReason.CONFLICTING_DUPLICATE,
            ExclusionReason.NOT_FOUND,
        ],
    )
    _, other_alleles = find_other_alt_alleles(
        target.variant_index, match.target_indices[row_mask & target.variant_index.is_multiallelic_ref(match)]
    )
    return VariantBitmap.from_variant_ids(
        target.get_variant_ids(np.concatenate([match.target_indices[row_mask], other_alleles]))
    )
