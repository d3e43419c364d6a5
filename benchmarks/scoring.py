"""Import and scoring, compared with plink2 and gnomon on the same cores.

--format is bed for hard calls, or pgen for dosages. gnomon reads only bed files, and is much slower than
plink2 above 16 models. plink2 omits eight samples, because a sample count that is a power of two causes cache
set conflicts in its sums.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from cohorts import write_bed, write_pgen, write_weights
from common import (
    PeakMemoryMonitor,
    Session,
    clear_directory,
    create_executor,
    get_blas_kernel,
    get_size_bytes,
    parse_arguments,
    print_measurements,
    time_call,
    time_plink2,
    time_process,
    time_prs_spark,
    warm_page_cache,
)
from europeans import EuropeanPopulation

import prs_spark
from prs_spark import Dataset

RSIDS = pl.format("rs{}", pl.int_range(pl.len()))


def time_score_step(
    executor: Session, cohort: Path, weights: Dataset, run_count: int = 3
) -> tuple[float, Dataset]:
    """Return the median seconds of `score`, from stored inputs to the commit, and the scores dataset."""
    output_path = cohort.with_name("scores")
    times = []
    for _ in range(run_count):
        clear_directory(output_path)
        warm_page_cache(cohort)
        times.append(time_call(lambda: prs_spark.score(executor, cohort, weights=weights, out=output_path)))
    return float(np.median(times)), prs_spark.info(executor, output_path)


def warm_up(executor: Session, data_directory: Path) -> None:
    for source in (
        write_bed(data_directory / "tiny.bed", 1024, 4096),
        write_pgen(data_directory / "few.pgen", 1024, 4096),
    ):
        for model_count in (1, 16):
            weights = write_weights(data_directory / "tiny.txt", 4096, model_count)
            prs_spark.score(executor, source, weights=weights, out=clear_directory(data_directory / "scores"))


def time_gnomon(bed: Path, weights: Path) -> float:
    warm_page_cache(bed)
    elapsed_seconds = time_process(
        sys.executable, "-c", "import gnomon, sys; gnomon.score(*sys.argv[1:])", weights, bed.with_suffix("")
    )
    for output in bed.parent.glob(f"{bed.stem}*.sscore"):
        output.unlink()
    return elapsed_seconds


class ReferenceScorers:
    """plink2 and gnomon on `source`, a bed or a pgen. plink2 omits the last eight samples."""

    def __init__(self, source: Path, sample_count: int) -> None:
        self._source = source
        self._is_bed = source.suffix == ".bed"
        self._prefix = source.with_name(f"plink2_{source.stem}")
        self._omitted = source.with_name("omitted.txt")
        self._omitted.write_text("".join(f"s{n} s{n}\n" for n in range(sample_count - 8, sample_count)))
        self.pgen = self._prefix.with_suffix(".pgen") if self._is_bed else source

    def time_conversion(self) -> float:
        """Convert the bed to the pgen that plink2 scores, and return the seconds."""
        inputs = ["--bfile", self._source.with_suffix(""), "--remove", self._omitted]
        return time_plink2(*inputs, "--make-pgen", "--out", self._prefix)

    def time_scoring(self, weights_file: Path, model_count: int) -> dict[str, float]:
        """Return each peer's seconds for the `model_count` models of `weights_file`."""
        inputs = ["--bpfile", self._source.with_suffix(""), "--remove", self._omitted]
        if self._is_bed:
            inputs = ["--pfile", self._prefix]
            if not self._prefix.with_suffix(".psam").exists():
                self.time_conversion()
        warm_page_cache(self.pgen)
        columns = f"4-{3 + model_count}" if model_count > 1 else 4
        score_options = [weights_file, 1, 2, "header", "cols=+scoresums", "--score-col-nums", columns]
        peer_seconds = {"plink2": time_plink2(*inputs, "--score", *score_options, "--out", self._prefix)}
        if self._is_bed and model_count <= 16:
            run_count = 2 if model_count == 1 else 1
            peer_seconds["gnomon"] = min(time_gnomon(self._source, weights_file) for _ in range(run_count))
        return peer_seconds

    def compute_disagreement(self, scores: Dataset) -> float:
        """Return the largest difference between the first model of `scores` and plink2's last run, in SDs."""
        expected = pl.read_csv(self._prefix.with_suffix(".sscore"), separator="\t")["SCORE1_SUM"].to_numpy()
        actual = scores.read("scores", ["sample", "score"], {"model_index": [0]}).sort("sample")["score"]
        return abs(actual.to_numpy()[: len(expected)] - expected).max() / expected.std()


def import_with_rsids(executor: Session, source: Path) -> Path:
    """Import `source` with IDs rs0, rs1 and so on. Its own IDs are read as positions."""
    renamed = source.with_stem("rsids")
    for suffix in (source.suffix, ".fam"):
        renamed.with_suffix(suffix).unlink(missing_ok=True)
        renamed.with_suffix(suffix).symlink_to(source.with_suffix(suffix).resolve())
    bim = pl.read_csv(source.with_suffix(".bim"), separator="\t", has_header=False)
    bim.with_columns(RSIDS.alias(bim.columns[1])).write_csv(
        renamed.with_suffix(".bim"), separator="\t", include_header=False
    )
    cohort = clear_directory(source.with_name("rsid_cohort"))
    prs_spark.import_genotypes(executor, renamed, out=cohort)
    return cohort


def measure_id_layout(executor: Session, cohort: Path, weights_file: Path, model_count: int) -> None:
    """Report `score` for the same weights in plink2's layout, in which every row is matched by ID."""
    id_file = weights_file.with_name("by_id.txt")
    weights_table = pl.read_csv(weights_file, separator="\t")
    weights_table.select(RSIDS.alias("ID"), pl.col("effect_allele").alias("A1"), r"^m\d+$").write_csv(
        id_file, separator="\t"
    )
    weights = prs_spark.import_weights(
        executor, id_file, out=clear_directory(cohort.with_name("weights_by_id"))
    )
    with PeakMemoryMonitor(psutil.Process()) as memory_monitor:
        step_seconds, _ = time_score_step(executor, cohort, weights, 1)
    print_measurements(f"{model_count} models by ID", step=step_seconds, driver_gb=memory_monitor.python_gb)


def main() -> None:
    options = parse_arguments(
        __doc__, samples=131_072, variants=131_072, format="bed", models=[1, 16, 128], runs=3
    )
    data_directory = options.data
    is_hard_calls = options.format == "bed"
    name = f"{'' if is_hard_calls else 'dosages'}{options.samples}x{options.variants}.{options.format}"
    source = (write_bed if is_hard_calls else write_pgen)(
        data_directory / name, options.samples, options.variants
    )
    print_measurements(
        "patterns among 300 samples", **EuropeanPopulation(data_directory).count_distinct_patterns()
    )
    print(f"plink2's BLAS kernel: {get_blas_kernel()}")
    executor = create_executor()
    warm_up(executor, data_directory)

    cohort = clear_directory(data_directory / "cohort")
    peers = ReferenceScorers(source, options.samples)
    warm_page_cache(source)
    measurements = {"step": time_call(lambda: prs_spark.import_genotypes(executor, source, out=cohort))}
    if is_hard_calls:
        measurements["plink2"] = peers.time_conversion()
    print_measurements(
        "import",
        **measurements,
        pgen_gb=get_size_bytes(peers.pgen) / 1e9,
        table_gb=get_size_bytes(cohort) / 1e9,
    )

    rsid_cohort = import_with_rsids(executor, source)
    for model_count in options.models:
        weights_file = write_weights(
            data_directory / f"models{model_count}.txt", options.variants, model_count
        )
        weights = prs_spark.import_weights(
            executor, weights_file, out=clear_directory(data_directory / "weights")
        )
        measurements = peers.time_scoring(weights_file, model_count)
        fastest_peer_seconds = min(measurements.values())
        with PeakMemoryMonitor(psutil.Process()) as memory_monitor:
            time_score_step(executor, cohort, weights, 1)
        measurements["step"], scores = time_score_step(executor, cohort, weights, options.runs)
        measurements["peak_gb"] = memory_monitor.total_gb
        measurements["disagreement"] = peers.compute_disagreement(scores)
        measurements["whole_process"] = time_prs_spark(
            "score", cohort, "--weights", weights.path, "--out", clear_directory(data_directory / "scores")
        )
        print_measurements(
            f"{model_count} models",
            **measurements,
            times_as_fast=fastest_peer_seconds / measurements["whole_process"],
        )
        measure_id_layout(executor, rsid_cohort, weights_file, model_count)


if __name__ == "__main__":
    main()
