"""The match log: each weight's matched variant and allele orientation, or its exclusion reason."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from prs_spark.datasets.base import SITE_COLUMNS
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.weight_matrices import WeightMatrixInfo
from prs_spark.datasets.weights import WeightRowReader, iter_row_range_frames
from prs_spark.engine.scoring.target import ScoringTarget
from prs_spark.planning.cluster import partition_by_cost
from prs_spark.scoring.terms import WeightMatrix
from prs_spark.store.exchange import BlockReader, ExchangeStore
from prs_spark.store.layout import RowSelection
from prs_spark.store.table_io import TaskInput
from prs_spark.store.transaction import DatasetTransaction, conform_to_schema
from prs_spark.variants.matching import MatchResult, format_exclusion_reasons

MATCH_LOG_MODES = ("brief", "full", "none")
LOG_PARTITION_KEY = -2  # of the exchange blocks in which tasks return log rows

# The brief log of a weight matrix with more weights (rows x models) holds only its atypical rows.
_MAX_FULLY_LOGGED_WEIGHTS = 20_000
_MAX_LOW_OVERLAP_ROWS = 10_000  # logged rows of such a matrix, if under half of its rows matched
_WRITE_SECONDS_PER_ROW = 1e-6

# Weight matrices, each with its result of `MatchLogBuilder.select_logged_rows`.
type LoggedRows = list[tuple[WeightMatrixInfo, pl.DataFrame]]


@dataclass(frozen=True)
class MatchLogBuilder:
    mode: str  # brief, full or none
    has_stored_variant_ids: bool  # False if the variant IDs are those of a temporary cohort

    def _should_log_every_weight(self, matrix_info: WeightMatrixInfo) -> bool:
        return (
            self.mode == "full"
            or matrix_info.total_row_count * matrix_info.row_range.model_count <= _MAX_FULLY_LOGGED_WEIGHTS
        )

    def select_logged_rows(
        self,
        matrix_info: WeightMatrixInfo,
        weight_matrix: WeightMatrix,
        match_result: MatchResult,
        target: ScoringTarget,
    ) -> pl.DataFrame:
        """Return the match results of the rows to log, with their row numbers in the weights dataset."""
        if self.mode == "none":
            row_indices = np.arange(0)
        elif self._should_log_every_weight(matrix_info):
            row_indices = np.arange(len(match_result.exclusion_reasons))
        else:
            row_indices = _find_atypical_rows(match_result, weight_matrix.row_signatures != 0)
        target_indices = match_result.target_indices[row_indices]
        return pl.DataFrame(
            {
                "row": matrix_info.row_range.row_indices.start + row_indices,
                "number": matrix_info.row_offset + row_indices + 1,
                "reason": match_result.exclusion_reasons[row_indices],
                "variant": target.get_variant_ids(target_indices).astype(np.int32),
                "matched_pos": target.variants.get_positions(target_indices),
                "swapped": match_result.is_swapped[row_indices],
                "flipped": match_result.is_flipped[row_indices],
                "by_id": match_result.is_matched_by_id[row_indices],
            }
        )

    def iter_log_frames(self, read_rows: WeightRowReader, logged_rows: LoggedRows) -> Iterator[pl.DataFrame]:
        """Yield the rows of the `match_log` table for `logged_rows`.

        The weights are read again with `read_rows`, because matching retains only hashes of IDs and alleles.
        """
        logged_rows = [
            (matrix_info, match_results) for matrix_info, match_results in logged_rows if len(match_results)
        ]
        row_ranges = [
            matrix_info.row_range[: match_results["row"][-1] + 1 - matrix_info.row_range.row_indices.start]
            for matrix_info, match_results in logged_rows
        ]
        for weight_rows, matrix_slices in iter_row_range_frames(
            read_rows, row_ranges, [*SITE_COLUMNS, "weights"]
        ):
            first_row, last_row = weight_rows["row"][0], weight_rows["row"][-1]
            match_results = []
            model_names: list[str] = []
            for matrix_index, _ in matrix_slices:
                matrix_info, matrix_results = logged_rows[matrix_index]
                start, stop = matrix_results["row"].search_sorted(pl.Series([first_row, last_row + 1]))
                logs_each_model = (
                    self._should_log_every_weight(matrix_info) or matrix_info.row_range.model_count == 1
                )
                match_results.append(
                    matrix_results[start:stop].with_columns(
                        model_offset=pl.lit(len(model_names), pl.Int64), per_model=logs_each_model
                    )
                )
                model_names += matrix_info.model_names
            log_rows = _explode_weights(pl.concat(match_results).join(weight_rows, "row"))
            model_keys = pl.Series([zlib.crc32(name.encode()) >> 1 for name in model_names], dtype=pl.Int32)
            yield self._format_log_rows(
                log_rows.with_columns(
                    model=pl.Series(model_names).gather(log_rows["model_offset"]),
                    model_key=model_keys.gather(log_rows["model_offset"]),
                )
            )

    def _format_log_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        is_matched = pl.col("reason") == 0
        return rows.select(
            *("model", "model_key", *SITE_COLUMNS),
            pl.when(is_matched).then(pl.col("swapped", "flipped", "by_id")),
            row="number",
            weight=pl.col("weight").fill_nan(None),
            matched=is_matched,
            variant=pl.when(is_matched & self.has_stored_variant_ids).then("variant"),
            matched_pos=pl.when(is_matched).then(pl.col("matched_pos").replace(0, None)),
            reason=format_exclusion_reasons(rows["reason"].to_numpy()),
        )


def _find_atypical_rows(match_result: MatchResult, has_weight: np.ndarray) -> np.ndarray:
    """Return the weighted rows that were dropped, or are in the minority on strand flip or match by ID."""
    is_used = match_result.is_used
    used_count = np.count_nonzero(is_used)
    is_atypical = ~is_used
    for flags in (match_result.is_flipped, match_result.is_matched_by_id):
        majority_value = 2 * np.count_nonzero(flags & is_used) > used_count
        is_atypical |= flags != majority_value
    row_indices = np.flatnonzero(is_atypical & has_weight)
    return row_indices[:_MAX_LOW_OVERLAP_ROWS] if 2 * used_count < len(is_used) else row_indices


def _explode_weights(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row per nonzero weight where `per_model` is set, and otherwise one row with a null weight."""
    weights = pl.when("per_model").then("weights").otherwise(pl.lit([None], rows.schema["weights"]))
    exploded = (
        rows.select("model_offset", weight=weights)
        .with_row_index("row_index")
        .with_columns(model_offset=pl.col("model_offset") + pl.int_ranges(pl.col("weight").list.len()))
        .explode("model_offset", "weight")
        .filter(pl.col("weight").ne_missing(0))
    )
    repeated_rows = rows.drop("weights", "model_offset")[exploded["row_index"]]
    return repeated_rows.hstack(exploded.drop("row_index")).sort("model_offset", "row")


def write_task_logs(
    transaction: DatasetTransaction[ScoresDataset],
    exchange_store: ExchangeStore,
    row_counts_by_producer: dict[int, int],
) -> None:
    """Write the `match_log` table in tasks, from the exchange blocks that the matching tasks produced."""
    if not row_counts_by_producer:
        return
    producer_ids = sorted(row_counts_by_producer)
    row_counts = np.array([row_counts_by_producer[producer_id] for producer_id in producer_ids])
    task_slices = partition_by_cost(
        row_counts, exchange_store.cluster.choose_task_count(row_counts.sum() * _WRITE_SECONDS_PER_ROW)
    )
    block_selections: list[RowSelection] = [
        {"partition_key": [LOG_PARTITION_KEY], "block_key": producer_ids[task_slice]}
        for task_slice in task_slices
    ]
    transaction.write_from_tasks(
        "match_log",
        exchange_store.map_tasks(block_selections, block_selections).flat_map(_read_log_batches),
        row_count=int(row_counts.sum()),
    )


def _read_log_batches(task_item: tuple[TaskInput, BlockReader]) -> Iterator[pa.RecordBatch]:
    task_input, fetch_blocks = task_item
    for block in fetch_blocks(task_input.parameters, len(task_input.parameters["block_key"])):
        yield from conform_to_schema(
            block.deserialise(), ScoresDataset.layouts["match_log"].schema
        ).to_batches()


def drop_outdated_logs(
    transaction: DatasetTransaction[ScoresDataset], input_model_names: list[str], sync: bool
) -> None:
    """Drop the stored log rows of `input_model_names`, which an update logs again.

    The other models' rows are retained if their scores are, that is, unless `sync` is set.
    """
    existing_scores = transaction.base_dataset
    if existing_scores is None or "match_log" not in transaction.active_partitions:
        return
    retained_names = set() if sync else set(existing_scores.meta.models) - set(input_model_names)
    if retained_names >= set(existing_scores.read("matches", ["model"])["model"]):
        return
    del transaction.active_partitions["match_log"]
    if retained_names:
        retained_name_array = pa.array(sorted(retained_names))
        retained_batches = existing_scores.scan_in_tasks("match_log").map(
            lambda batch: batch.filter(pc.is_in(batch["model"], retained_name_array))
        )
        transaction.write_from_tasks("match_log", retained_batches)
