"""Running tasks on Spark through `mapInArrow`, which every kind of Spark session has."""

import logging
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema
from threadpoolctl import threadpool_limits

from prs_spark.runtime.executor import CLOSURE_TRANSPORT, Executor, ProgressCounter, TaskGraph
from prs_spark.runtime.machine import get_configured_core_count
from prs_spark.runtime.record_batches import RecordBatches, group_consecutive_batches
from prs_spark.runtime.workers import prepare_for_next_task, raise_mmap_threshold

logger = logging.getLogger(__name__)

_MAX_INLINE_PARAMETER_BYTES = 1 << 19
_CLOSURE_CHUNK_BYTES = 1 << 20
_ROW_ID_STRIDE = 1 << 33  # the increment of monotonically_increasing_id from one partition to the next
_MAX_CONNECT_CLOSURE_BYTES = 48 << 20  # a query has several closures, and is limited to 128 MB
_DEFAULT_CONNECT_CORE_COUNT = 64  # Spark Connect does not report its core count
_HASH_PARTITIONS_PER_TASK = 4  # so that few tasks' rows fall into one partition


class SparkExecutor(Executor):
    name = "spark"

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    @property
    def spark(self) -> SparkSession:
        return self._spark

    @cached_property
    def is_connect(self) -> bool:
        return not hasattr(self.spark, "sparkContext")

    @cached_property
    def spark_version(self) -> str:
        return self.spark.version

    @property
    def parallelism(self) -> int:
        """The cluster's core count, or `spark.prs.parallelism` if set, since a cluster may autoscale."""
        default = (
            get_configured_core_count(_DEFAULT_CONNECT_CORE_COUNT)
            if self.is_connect
            else self.spark.sparkContext.defaultParallelism
        )
        return int(self.get_spark_conf("spark.prs.parallelism", str(default)))

    @cached_property
    def has_shared_mounts(self) -> bool:
        if self.is_connect:
            return False
        return self.spark.sparkContext._jsc.hadoopConfiguration().get("fs.defaultFS").startswith("file:")

    @cached_property
    def has_shared_local_disk(self) -> bool:
        return self.has_shared_mounts and (self.spark.sparkContext.master or "").partition("[")[0] == "local"

    def get_spark_conf(self, key: str, default: str) -> str:
        try:
            return self.spark.conf.get(key, default) or default
        except PySparkException:  # serverless compute rejects reads of settings that it does not define
            return default

    def map_tasks(self, task_parameters: Sequence[Any], holds_gil: bool = False) -> "SparkTaskGraph":
        logger.debug("Planning %d Spark tasks", len(task_parameters))
        # The parameters are mostly integer sequences, which compress well.
        pickled_parameters = [
            zlib.compress(pickle.dumps(parameter, protocol=5), 1) for parameter in task_parameters
        ]
        task_ids = self.spark.range(0, len(pickled_parameters), 1, max(len(pickled_parameters), 1))
        # Sending small parameters in the closure saves the Spark job that a join needs.
        if sum(map(len, pickled_parameters)) < _MAX_INLINE_PARAMETER_BYTES:
            task_graph = SparkTaskGraph(self, partial(_select_pickles, pickled_parameters), task_ids)
        else:
            table = pa.table(
                {
                    "id": np.arange(len(pickled_parameters)),
                    "pickle": pa.array(pickled_parameters, pa.binary()),
                }
            )
            task_graph = SparkTaskGraph(
                self, _read_pickles, task_ids.join(F.broadcast(arrow_to_spark_frame(self.spark, table)), "id")
            )
        return task_graph.map(lambda pickled: pickle.loads(zlib.decompress(pickled)))

    def create_progress_counter(self) -> ProgressCounter:
        if self.is_connect:
            return lambda: (0, 0)
        tracker = self.spark.sparkContext.statusTracker()
        stage_ids: set[int] = set()

        def count_tasks() -> tuple[int, int]:
            stage_ids.update(tracker.getActiveStageIds())
            stages = [info for stage_id in stage_ids if (info := tracker.getStageInfo(stage_id))]
            return sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages)

        return count_tasks


@dataclass(frozen=True)
class SparkTaskGraph(TaskGraph):
    input_frame: DataFrame  # each partition's batches are the input of a task

    def to_frame(self, schema: pa.Schema) -> DataFrame:
        """Return the items, which are record batches, as a DataFrame."""
        task_graph = self._attach_large_closure()
        task_function = task_graph.task_function

        def run_task(batches: RecordBatches) -> Iterator[pa.RecordBatch]:
            raise_mmap_threshold()
            with threadpool_limits(1):
                for batch in task_function(batches):
                    yield batch.cast(schema)  # Spark does not check the types
            prepare_for_next_task()

        return task_graph.input_frame.mapInArrow(run_task, from_arrow_schema(schema))

    def collect(self) -> list[Any]:
        pickled_graph = self.map(lambda item: pa.record_batch({"item": [pickle.dumps(item, protocol=5)]}))
        items = pickled_graph.to_frame(pa.schema({"item": pa.binary()})).toArrow()["item"]
        return [pickle.loads(item.as_buffer()) for item in items]

    def group_by_key(
        self,
        schema: pa.Schema,
        key_column: str,
        sort_columns: Sequence[str],
        group_count: int,
        task_count: int,
    ) -> "SparkTaskGraph":
        rows = self.to_frame(schema)
        task_id = F.expr(f"int(bigint({key_column}) * {task_count} div {group_count})")
        if hasattr(DataFrame, "repartitionById") and not str(self.executor.spark_version).startswith("4.0"):
            rows = rows.repartitionById(task_count, task_id)
        else:
            rows = rows.repartition(_HASH_PARTITIONS_PER_TASK * task_count, task_id)
        return SparkTaskGraph(
            self.executor,
            partial(group_consecutive_batches, key_column),
            rows.sortWithinPartitions(key_column, *sort_columns),
        )

    def _attach_large_closure(self) -> "SparkTaskGraph":
        """Return an equivalent task graph whose closure fits the query size limit of Spark Connect.

        A large task function is pickled, and its chunks are joined to the first input row of each task.
        """
        assert isinstance(self.executor, SparkExecutor)
        if not self.executor.is_connect:
            return self
        pickled_closure = cloudpickle.dumps(self.task_function)
        if len(pickled_closure) < _MAX_CONNECT_CLOSURE_BYTES:
            return self
        chunks = CLOSURE_TRANSPORT.get(_upload_closure)(self.executor, pickled_closure)
        chunks = chunks.toDF("_start", "_piece").withColumn("_first", F.lit(True))
        marked_rows = self.input_frame.withColumn(
            "_first", F.monotonically_increasing_id() % _ROW_ID_STRIDE == 0
        )
        joined_rows = marked_rows.join(F.broadcast(chunks), "_first", "left")
        # The join repeats the first row for each chunk. Only the first copy retains the row's values.
        is_original = F.expr("coalesce(_start, 0) = 0")
        columns = [F.when(is_original, F.col(name)).alias(name) for name in self.input_frame.columns]
        input_frame = joined_rows.select("_start", "_piece", *columns)
        return SparkTaskGraph(
            self.executor, partial(_run_attached_closure, len(pickled_closure)), input_frame
        )


def to_spark_frame(task_graph: TaskGraph, schema: pa.Schema) -> DataFrame:
    """Return the items of `task_graph`, which are record batches of `schema`, as a DataFrame."""
    assert task_graph.executor.spark and isinstance(task_graph, SparkTaskGraph)
    return task_graph.to_frame(schema)


def _select_pickles(pickled_parameters: list[bytes], batches: RecordBatches) -> Iterator[bytes]:
    """Yield the pickled parameter of each task ID in `batches`."""
    return (pickled_parameters[task_id] for batch in batches for task_id in batch["id"].to_pylist())


def _read_pickles(batches: RecordBatches) -> Iterator[pa.Buffer]:
    """Yield the pickled parameters that were joined to the rows of `batches`."""
    return (pickled.as_buffer() for batch in batches for pickled in batch["pickle"])


def _upload_closure(executor: Executor, pickled_closure: bytes) -> DataFrame:
    """Return `pickled_closure` as a DataFrame of byte offsets and chunks: the default `CLOSURE_TRANSPORT`."""
    chunk_starts = range(0, len(pickled_closure), _CLOSURE_CHUNK_BYTES)
    chunks = [pickled_closure[start : start + _CLOSURE_CHUNK_BYTES] for start in chunk_starts]
    return arrow_to_spark_frame(executor.spark, pa.table({"start": chunk_starts, "piece": chunks}))


def _run_attached_closure(closure_byte_count: int, batches: RecordBatches) -> Iterable[Any]:
    """Reassemble the task function that `_attach_large_closure` joined to `batches`, and run it on them."""
    pickled_closure = bytearray(closure_byte_count)
    remaining_bytes = closure_byte_count
    batches = iter(batches)
    buffered_batches = []
    for batch in batches:
        chunks = batch.select(["_start", "_piece"]).drop_null()
        for start, chunk in zip(chunks["_start"].to_pylist(), chunks["_piece"].to_pylist(), strict=True):
            pickled_closure[start : start + len(chunk)] = chunk
            remaining_bytes -= len(chunk)
        buffered_batches.append(batch.filter(batch["_start"].fill_null(0).to_numpy() == 0))
        if not remaining_bytes:
            input_batches = (
                input_batch.drop_columns(["_start", "_piece"])
                for input_batch in chain(buffered_batches, batches)
                if len(input_batch)
            )
            return pickle.loads(pickled_closure)(input_batches)
    assert not buffered_batches, "a task received an incomplete closure"
    return ()


def arrow_to_spark_frame(spark: SparkSession, table: pa.Table) -> DataFrame:
    """Convert `table` with an explicit schema, which Spark Connect cannot infer from an empty table."""
    return spark.createDataFrame(table, from_arrow_schema(table.schema))


def union_preserving_partitions(frames: Sequence[DataFrame]) -> DataFrame:
    """Return the union of `frames`, in which each of their partitions remains a separate task."""
    if len(frames) > 1:
        # From 4.1 on, Spark would merge frames that each have a single partition into one task.
        empty_frame = frames[0].sparkSession.range(0, 1, 1, 2).where("id < 0")
        frames = [
            *frames,
            empty_frame.select(
                [F.lit(None).cast(field.dataType).alias(field.name) for field in frames[0].schema]
            ),
        ]
    return union_all(frames)


def union_all(frames: Sequence[DataFrame]) -> DataFrame:
    """Return the union of `frames` as a balanced tree, since Spark Connect limits the depth of a plan."""
    if len(frames) == 1:
        return frames[0]
    midpoint = len(frames) // 2
    return union_all(frames[:midpoint]).unionByName(union_all(frames[midpoint:]))
