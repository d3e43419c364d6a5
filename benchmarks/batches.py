"""Scoring a cohort of many small batches, before and after `upgrade`, compared with a single batch."""

from pathlib import Path

import numpy as np
from cohorts import write_bed, write_weights
from common import clear_directory, create_executor, parse_arguments, print_measurements, time_call
from scoring import time_score_step, warm_up

import prs_spark


def write_batch(batch_path: Path, source_bed: Path, variant_count: int, sample_range: range) -> Path:
    """Copy `sample_range` of `source_bed` to `batch_path`. Its bounds must be multiples of 4."""
    calls = np.memmap(source_bed, mode="r", offset=3).reshape(variant_count, -1)
    batch_path.write_bytes(
        b"\x6c\x1b\x01" + calls[:, sample_range.start // 4 : sample_range.stop // 4].tobytes()
    )
    batch_path.with_suffix(".bim").write_bytes(source_bed.with_suffix(".bim").read_bytes())
    fam_lines = source_bed.with_suffix(".fam").read_text().splitlines(keepends=True)
    batch_path.with_suffix(".fam").write_text("".join(fam_lines[sample_range.start : sample_range.stop]))
    return batch_path


def main() -> None:
    options = parse_arguments(__doc__, batches=31, samples=1000, variants=131_072)
    data_directory = options.data
    sample_count = options.batches * options.samples
    source_bed = write_bed(
        data_directory / f"{sample_count}x{options.variants}.bed", sample_count, options.variants
    )
    executor = create_executor()
    warm_up(executor, data_directory)
    weights_file = write_weights(data_directory / "models1.txt", options.variants, 1)
    weights = prs_spark.import_weights(
        executor, weights_file, out=clear_directory(data_directory / "weights")
    )

    cohort = data_directory / "cohort"
    prs_spark.import_genotypes(executor, source_bed, out=clear_directory(cohort))
    print_measurements("one batch", score=time_score_step(executor, cohort, weights)[0])
    clear_directory(cohort)
    for start in range(0, sample_count, options.samples):
        batch = write_batch(
            data_directory / "batch.bed", source_bed, options.variants, range(start, start + options.samples)
        )
        prs_spark.import_genotypes(executor, batch, out=cohort, append=start > 0)
    print_measurements(f"{options.batches} batches", score=time_score_step(executor, cohort, weights)[0])
    upgrade_seconds = time_call(lambda: prs_spark.upgrade(executor, cohort))
    print_measurements(
        "upgraded", upgrade=upgrade_seconds, score=time_score_step(executor, cohort, weights)[0]
    )


if __name__ == "__main__":
    main()
