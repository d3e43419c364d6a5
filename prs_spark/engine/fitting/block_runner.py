"""Execution of a method's function on each block of an LD panel, in tasks."""

import logging
import pickle
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.engine.fitting.request_batching import submit_request
from prs_spark.errors import require
from prs_spark.methods.core.aligned_gwas import BlockPass, LdBlock, MarginalStatistics
from prs_spark.methods.core.annotations import VariantAnnotations
from prs_spark.planning.blocks import plan_block_tasks
from prs_spark.spill import ByteSpillBuffer
from prs_spark.store.backends import choose_common_io
from prs_spark.store.exchange import BlockReader, ExchangeBlock, ExchangeStore, stream_results
from prs_spark.store.table_io import TaskInput, TaskSpec

logger = logging.getLogger(__name__)

MISSING_BLOCKS_MESSAGE = "Rows are missing from the blocks table of an LD dataset. Run `ld` again."
_ROWS_PER_BATCH = 64
_MAX_BUFFERED_RESULT_BYTES = 128 << 20  # in memory, while batched passes consume their results in turn


@dataclass(frozen=True)
class BlockRequest:
    """The inputs of one pass for one LD block."""

    will_regularise: bool
    variant_data: Any
    marginals: MarginalStatistics
    reader_data: Any  # from the runner's `_get_reader_data`


# In a task, a reader yields each block's index and a factory. The factory takes the block's requests by pass
# index, and yields each pass index with its `LdBlock`.
LdBlockFactory = Callable[[dict[int, BlockRequest]], Iterator[tuple[int, LdBlock]]]
LdBlockReader = Callable[[TaskInput], Iterator[tuple[int, LdBlockFactory]]]


@dataclass(frozen=True)
class _PassSpec:
    """A `BlockPass` as tasks receive it.

    Each of its arrays is a partition of the exchange store, in which the block key is the LD block index.
    """

    function: Callable[[LdBlock], Any]
    will_regularise: bool
    marginals_partition_key: int
    extra_partition_key: int | None
    annotations_partition_key: int | None


@dataclass(frozen=True)
class LdTaskSpec:
    """The LD blocks of one task, and the number of exchange blocks that hold their inputs."""

    block_indices: list[int]
    first_result_index: int  # of the task's first block, among the blocks of all tasks
    exchange_block_count: int


class LdBlockRunner(ABC):
    """A `BlockMapper` whose tasks each receive a range of LD blocks and only those blocks' statistics.

    `block_by_variant` holds each variant's block index, indexed by `MarginalStatistics.variant_ids`.
    """

    def __init__(self, panels: Sequence[LdPanel], block_by_variant: np.ndarray) -> None:
        self.block_by_variant = block_by_variant
        self._io = choose_common_io([panel.io for panel in panels])
        self._exchange_store = ExchangeStore(panels[0].executor)
        self._partition_keys = count()
        # Later passes reuse these inputs. Each maps to its partition key and the block indices uploaded.
        self._uploaded_blocks = WeakKeyDictionary[
            MarginalStatistics | VariantAnnotations, tuple[int, list[int]]
        ]()

    @abstractmethod
    def _get_reader_data(self, block_index: int, block_marginals: MarginalStatistics) -> Any:
        """Return what the block reader needs for `block_index` besides `block_marginals`."""

    @abstractmethod
    def _build_tasks(self, task_specs: list[LdTaskSpec]) -> tuple[list[TaskSpec], LdBlockReader]:
        """Return a task for each of `task_specs`, and the reader that loads LD blocks in those tasks."""

    def get_variant_slice(self, first_block: int, last_block: int) -> slice:
        """Return the slice of the variants in blocks `first_block` to `last_block`, inclusive."""
        block_bounds = np.array([first_block, last_block + 1], self.block_by_variant.dtype)
        return slice(*np.searchsorted(self.block_by_variant, block_bounds).tolist())

    def __call__(self, request: BlockPass) -> Iterator[tuple[slice, Any]]:
        return submit_request(self._run_passes, request) if len(request.marginals) else iter(())

    def _run_passes(self, requests: list[BlockPass]) -> list[Iterator[tuple[slice, Any]]]:
        """Run all `requests` in one job. Return each one's (row slice, result) pairs in block order."""
        row_slices_by_pass = [request.get_rows_by_block() for request in requests]
        block_indices = np.array(sorted(set().union(*row_slices_by_pass)))
        block_sizes = np.zeros((len(requests), len(block_indices)), int)
        for pass_sizes, row_slices in zip(block_sizes, row_slices_by_pass, strict=True):
            pass_sizes[np.searchsorted(block_indices, list(row_slices))] = [
                row_slice.stop - row_slice.start for row_slice in row_slices.values()
            ]
        blocks_by_partition = dict[int, list[int]]()
        pass_specs = [
            self._upload_pass_inputs(request, row_slices, blocks_by_partition)
            for request, row_slices in zip(requests, row_slices_by_pass, strict=True)
        ]
        self._exchange_store.retain_partitions(
            [*blocks_by_partition, *(partition_key for partition_key, _ in self._uploaded_blocks.values())]
        )
        exchange_block_counts = Counter(
            block for uploaded in blocks_by_partition.values() for block in uploaded
        )
        candidate_counts = np.array([request.candidate_count for request in requests])
        task_specs = [
            LdTaskSpec(
                block_indices[task_slice].tolist(),
                task_slice.start,
                sum(exchange_block_counts[block] for block in block_indices[task_slice]),
            )
            for task_slice in plan_block_tasks(block_sizes, candidate_counts, self._io.cluster)
        ]
        logger.info(
            "Passing over %d LD blocks for %d candidates in %d tasks",
            len(block_indices),
            candidate_counts.sum(),
            len(task_specs),
        )
        tasks, reader = self._build_tasks(task_specs)
        exchange_selections = [
            {
                "partition_key": sorted(blocks_by_partition),
                "block_key": range(task_spec.block_indices[0], task_spec.block_indices[-1] + 1),
            }
            for task_spec in task_specs
        ]
        task_graph = self._exchange_store.assign_tasks(self._io, tasks, exchange_selections, _ROWS_PER_BATCH)
        result_widths = np.array([request.result_width for request in requests])
        results = stream_results(
            task_graph.flat_map(partial(_run_block_task, reader, pass_specs, sorted(blocks_by_partition))),
            4 * result_widths @ block_sizes,
        )
        if len(requests) == 1:
            return [
                zip(
                    row_slices_by_pass[0].values(),
                    (result_by_pass[0] for result_by_pass in results),
                    strict=True,
                )
            ]
        return [
            zip(row_slices.values(), pass_results, strict=True)
            for row_slices, pass_results in zip(
                row_slices_by_pass, _group_results_by_pass(results), strict=True
            )
        ]

    def _upload_pass_inputs(
        self, request: BlockPass, row_slices: dict[int, slice], blocks_by_partition: dict[int, list[int]]
    ) -> _PassSpec:
        """Upload the inputs of `request` that are not yet in the exchange store.

        `row_slices` maps each block index to its rows of `request.marginals`. All exchange blocks that the
        tasks will need are recorded in `blocks_by_partition`.
        """

        def upload_blocks(cache_key: Any, block_indices: list[int], get_payload: Callable[[int], Any]) -> int:
            """Upload the blocks not yet stored for `cache_key`, and return their partition key."""
            cached_upload = None if cache_key is None else self._uploaded_blocks.get(cache_key)
            partition_key, uploaded_indices = cached_upload or (next(self._partition_keys), [])
            new_indices = sorted(set(block_indices).difference(uploaded_indices))
            self._exchange_store.put_blocks(
                ExchangeBlock.from_object(partition_key, block_index, 0, get_payload(block_index))
                for block_index in new_indices
            )
            blocks_by_partition[partition_key] = uploaded_indices + new_indices
            if cache_key is not None:
                self._uploaded_blocks[cache_key] = partition_key, uploaded_indices + new_indices
            return partition_key

        def get_block_statistics(block_index: int) -> tuple[MarginalStatistics, Any]:
            block_marginals = request.marginals[row_slices[block_index]]
            return block_marginals, self._get_reader_data(block_index, block_marginals)

        def get_block_annotations(
            annotations: VariantAnnotations, block_index: int
        ) -> tuple[int, np.ndarray]:
            """Return the ID of the block's first variant, and its annotations (annotations, variants)."""
            variant_slice = self.get_variant_slice(block_index, block_index)
            return variant_slice.start, annotations.get_standardised_values(variant_slice).astype(np.float16)

        block_indices = list(row_slices)
        marginals_key = upload_blocks(request.marginals, block_indices, get_block_statistics)
        variant_data_key = annotations_key = None
        variant_data = request.variant_data
        if variant_data is not None:
            variant_data_key = upload_blocks(
                None, block_indices, lambda block_index: variant_data[row_slices[block_index]]
            )
        annotations = request.annotations
        if annotations is not None:
            annotations_key = upload_blocks(
                annotations, block_indices, partial(get_block_annotations, annotations)
            )
        return _PassSpec(
            request.function, request.regularises_blocks, marginals_key, variant_data_key, annotations_key
        )


def _group_results_by_pass(block_results: Iterator[dict[int, Any]]) -> list[Iterator[Any]]:
    """Regroup `block_results`, each keyed by pass index, into one iterator of results for each pass."""
    spill_buffer = ByteSpillBuffer(_MAX_BUFFERED_RESULT_BYTES)
    buffer_indices_by_pass = defaultdict[int, list[int]](list)
    for result_by_pass in block_results:
        for pass_index, result in result_by_pass.items():
            buffer_indices_by_pass[pass_index].append(len(spill_buffer))
            spill_buffer.append(pickle.dumps(result, protocol=5))
    return [
        (pickle.loads(spill_buffer[index]) for index in buffer_indices)
        for _, buffer_indices in sorted(buffer_indices_by_pass.items())
    ]


def _run_block_task(
    read_ld_blocks: LdBlockReader,
    pass_specs: list[_PassSpec],
    partition_keys: list[int],
    item: tuple[TaskInput, BlockReader],
) -> Iterator[tuple[int, dict[int, Any]]]:
    """Apply each pass's function to the task's LD blocks. Yield (result index, results by pass index)."""
    task_input, fetch_blocks = item
    task_spec = task_input.parameters
    result_index_by_block = {
        block: result_index
        for result_index, block in enumerate(task_spec.block_indices, task_spec.first_result_index)
    }
    pending_inputs = defaultdict[int, dict[int | None, ExchangeBlock]](dict)
    for exchange_block in fetch_blocks(
        {"partition_key": partition_keys, "block_key": task_spec.block_indices},
        task_spec.exchange_block_count,
    ):
        pending_inputs[exchange_block.block_key][exchange_block.partition_key] = exchange_block
    for block_index, build_ld_blocks in read_ld_blocks(task_input):
        payload_by_partition = {
            partition_key: exchange_block.deserialise()
            for partition_key, exchange_block in pending_inputs.pop(block_index).items()
        }
        request_by_pass = {
            pass_index: BlockRequest(
                pass_spec.will_regularise,
                payload_by_partition.get(pass_spec.extra_partition_key),
                *payload_by_partition[pass_spec.marginals_partition_key],
            )
            for pass_index, pass_spec in enumerate(pass_specs)
            if pass_spec.marginals_partition_key in payload_by_partition
        }
        result_by_pass = {}
        for pass_index, block in build_ld_blocks(request_by_pass):
            partition_key = pass_specs[pass_index].annotations_partition_key
            if partition_key is not None:
                first_variant_id, annotation_values = payload_by_partition[partition_key]
                selected_values = annotation_values.take(
                    block.marginals.variant_ids - first_variant_id, axis=1
                )
                block = replace(block, annotations=selected_values.astype(np.float32))
            result_by_pass[pass_index] = pass_specs[pass_index].function(block)
            del block  # free its matrix before the next one is built
        del build_ld_blocks
        yield result_index_by_block[block_index], result_by_pass
    require(not pending_inputs, MISSING_BLOCKS_MESSAGE)
