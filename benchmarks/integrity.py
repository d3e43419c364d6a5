"""The CPU time of all checksums that a `score` step computes, relative to the time of the step."""

import time

import pyarrow as pa
from cohorts import write_bed, write_weights
from common import CORE_COUNT, clear_directory, create_executor, parse_arguments, print_measurements
from scoring import time_score_step, warm_up

import prs_spark
from prs_spark import Dataset
from prs_spark.store.checksums import hash_rows


def dictionary_encode_strings(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with dictionary-encoded strings, which is the form in which tasks hash it."""
    columns = [
        column.dictionary_encode() if column.type == pa.string() else column for column in batch.columns
    ]
    return pa.record_batch(columns, names=batch.schema.names)


def time_checksums(dataset: Dataset, table: str, checksum_columns: list[str], rows_per_batch: int) -> float:
    """Return the CPU seconds to compute `checksum_columns` of `table`.

    They are timed separately, because the step's time varies by more than this between runs.
    """
    cpu_seconds = 0.0
    for name in checksum_columns:
        columns = dataset.layouts[table].columns_by_checksum[name]
        for stored_batch in dataset.io.read(dataset.create_scan(table, columns)):
            for offset in range(0, len(stored_batch), rows_per_batch):
                batch = stored_batch[offset : offset + rows_per_batch]
                if table == "scores":
                    batch = dictionary_encode_strings(batch)
                start = time.thread_time()
                hash_rows(batch, columns)
                cpu_seconds += time.thread_time() - start
    return cpu_seconds


def main() -> None:
    options = parse_arguments(__doc__, samples=131_072, variants=131_072, models=[1, 16, 128])
    data_directory = options.data
    source = write_bed(
        data_directory / f"{options.samples}x{options.variants}.bed", options.samples, options.variants
    )
    executor = create_executor()
    warm_up(executor, data_directory)
    cohort = prs_spark.import_genotypes(executor, source, out=clear_directory(data_directory / "cohort"))
    genotype_seconds = time_checksums(cohort, "genotypes", ["checksum"], 180)
    for model_count in options.models:
        weights_file = write_weights(data_directory / f"{model_count}.txt", options.variants, model_count)
        weights = prs_spark.import_weights(
            executor, weights_file, out=clear_directory(data_directory / "weights")
        )
        step_seconds, scores = time_score_step(executor, data_directory / "cohort", weights)
        task_seconds = genotype_seconds + time_checksums(
            scores, "scores", ["checksum", "names_checksum"], 1 << 17
        )
        driver_seconds = sum(
            time_checksums(dataset, table, ["checksum"], 1 << 17)
            for dataset, table in ((cohort, "samples"), (cohort, "variants"), (weights, "weights"))
        )
        checksum_seconds = task_seconds / CORE_COUNT + driver_seconds
        print_measurements(
            f"{model_count} models",
            step=step_seconds,
            checksums=checksum_seconds,
            percent=100 * checksum_seconds / step_seconds,
        )
    clear_directory(data_directory / "cohort")


if __name__ == "__main__":
    main()
