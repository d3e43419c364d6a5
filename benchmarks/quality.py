"""`qc` and `export` compared with plink2 on a pgen: QC statistics, relatedness, and export to bed."""

import filecmp
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
from cohorts import BED_BYTE_LOOKUP, write_bed, write_bim_and_fam
from common import (
    PeakMemoryMonitor,
    Session,
    clear_directory,
    create_executor,
    parse_arguments,
    print_measurements,
    time_call,
    time_plink2,
    time_prs_spark,
    warm_page_cache,
)

import prs_spark
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE, pack_hard_calls

_RUN_COUNT = 3
_SHORT_STEP_RUN_COUNT = 9  # single runs of a second or two differ by a third


def write_families(path: Path, sample_count: int, variant_count: int) -> Path:
    """Write a bed of unlinked variants with array-like frequencies and 0.5% missing calls.

    Three ancestries make up 85%, 10% and 5% of the samples. One sample in ten shares 2% to 100% of one
    haplotype with the previous sample, and one in 500 is a duplicate.
    """
    if path.with_suffix(".fam").exists():
        return path
    rng = np.random.default_rng(0)
    ancestry_sizes = np.diff(np.rint(np.array([0, 0.85, 0.95, 1]) * sample_count).astype(int))
    relative_indices = np.arange(1, sample_count, 10)
    ibd_fractions = 2 ** -rng.uniform(0, 5.6, len(relative_indices))
    with path.open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for start in range(0, variant_count, 500):
            chunk_size = min(500, variant_count - start)
            ancestral_frequencies = 0.01 + 0.49 * rng.random((chunk_size, 1)) ** 1.5 * np.ones(3)
            allele_thresholds = (
                (65_535 * rng.beta(10 * ancestral_frequencies, 10 * (1 - ancestral_frequencies)))
                .astype(np.uint16)
                .repeat(ancestry_sizes, axis=1)
            )
            first_haplotypes, second_haplotypes = (
                rng.integers(65_536, size=allele_thresholds.shape, dtype=np.uint16) < allele_thresholds
                for _ in range(2)
            )
            ibd_indices = relative_indices[rng.random(len(relative_indices)) < ibd_fractions]
            first_haplotypes[:, ibd_indices] = first_haplotypes[:, ibd_indices - 1]
            dosages = (first_haplotypes.view(np.uint8) + second_haplotypes) * np.uint8(DOSAGE_SCALE)
            dosages[:, 5::500] = dosages[:, 4::500]
            dosages.ravel()[rng.integers(dosages.size, size=dosages.size // 200)] = MISSING_DOSAGE
            file.write(
                pack_hard_calls(dosages).tobytes().translate(BED_BYTE_LOOKUP.astype(np.uint8).tobytes())
            )
    write_bim_and_fam(path, sample_count, variant_count)
    return path


def prepare_inputs(executor: Session, bed: Path) -> tuple[Path, list[object]]:
    """Import `bed` and convert it to a pgen. Return the cohort's path and plink2's file options."""
    cohort = bed.with_suffix("")
    if not cohort.exists():
        prs_spark.import_genotypes(executor, bed, out=cohort)
    if not bed.with_suffix(".psam").exists():
        time_plink2("--bfile", cohort, "--make-pgen", "--out", cohort)
    warm_page_cache(cohort)
    warm_page_cache(bed.with_suffix(".pgen"))
    return cohort, ["--pfile", cohort, "--out", bed.with_name("peer")]


def read_tsv(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, separator="\t", infer_schema_length=None)


def measure_process(*options: object) -> dict[str, float]:
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark(*options)
    return {"whole process": elapsed_seconds, "worker GB": memory_monitor.worker_gb}


def measure_statistics(executor: Session, bed: Path) -> None:
    cohort, plink2_options = prepare_inputs(executor, bed)
    output_path = bed.with_name("qc")
    run_qc = partial(prs_spark.qc, executor, cohort, relatives=False, out=output_path, overwrite=True)
    variants = run_qc().read("variants").sort("variant")
    samples = prs_spark.info(executor, output_path).read_samples()
    time_plink2_qc = partial(time_plink2, *plink2_options, "--freq", "--missing", "--hardy", "--het")
    alternating_times = [(time_call(run_qc), time_plink2_qc()) for _ in range(_SHORT_STEP_RUN_COUNT)]
    measurements = dict(zip(["step", "plink2"], np.median(alternating_times, axis=0), strict=True))
    print_measurements(
        "statistics",
        **measurements,
        **measure_process("qc", cohort, "--no-relatives", "--out", clear_directory(output_path)),
    )
    pairs = {
        "frequency": (variants["frequency"], "afreq", "ALT_FREQS"),
        "variant missingness": (1 - variants["call_rate"], "vmiss", "F_MISS"),
        "P": (variants["hwe_p"], "hardy", "P"),
        "sample missingness": (1 - samples["call_rate"], "smiss", "F_MISS"),
        "F": (samples["inbreeding"], "het", "F"),
    }
    max_differences = {
        name: (actual - read_tsv(bed.with_name(f"peer.{suffix}"))[column]).abs().max()
        for name, (actual, suffix, column) in pairs.items()
    }
    print_measurements("largest differences", **max_differences)


def measure_relatives(executor: Session, bed: Path, with_plink2: bool) -> None:
    cohort, plink2_options = prepare_inputs(executor, bed)
    output_path = bed.with_name("qc")
    run_qc = partial(prs_spark.qc, executor, cohort, out=output_path, overwrite=True)
    measurements = measure_process("qc", cohort, "--out", clear_directory(output_path))
    print_measurements("relatives", step=time_call(run_qc), **measurements)
    if not with_plink2:
        return
    qc_dataset = prs_spark.info(executor, output_path)
    failed_ids = qc_dataset.read("variants").filter(pl.col("failed") != "rare")["id"]
    bed.with_name("failed.txt").write_text("\n".join([*failed_ids, "none"]))
    king_options = [
        "--exclude",
        bed.with_name("failed.txt"),
        "--make-king-table",
        "--king-table-filter",
        2**-4.5,
    ]
    elapsed_seconds = time_plink2(*plink2_options, *king_options)
    plink2_pairs = read_tsv(bed.with_name("peer.kin0")).select(IID1="IID2", IID2="IID1", KINSHIP="KINSHIP")
    shared_pairs = qc_dataset.read("relatives").join(plink2_pairs, ["IID1", "IID2"])
    max_difference = (shared_pairs["kinship"] - shared_pairs["KINSHIP"]).abs().max()
    print_measurements(
        "relatives",
        plink2=elapsed_seconds,
        plink2_pairs=len(plink2_pairs),
        prs_spark_pairs=len(qc_dataset.read("relatives")),
        shared_pairs=len(shared_pairs),
        difference=max_difference,
    )


def measure_export(executor: Session, bed: Path) -> None:
    cohort, plink2_options = prepare_inputs(executor, bed)
    output_path = bed.with_name("exported.bed")
    times: dict[str, list[float]] = {"step": [], "plink2": []}
    for _ in range(_RUN_COUNT):
        output_path.unlink(missing_ok=True)
        times["plink2"].append(time_plink2(*plink2_options, "--make-bed"))
        bed.with_name("peer.bed").unlink()
        times["step"].append(
            time_call(partial(prs_spark.export, executor, cohort, out=output_path, overwrite=True))
        )
    output_path.unlink()
    measurements = measure_process("export", cohort, "--out", output_path, "--overwrite")
    is_identical = filecmp.cmp(output_path, bed, shallow=False)
    output_path.unlink()
    print_measurements(
        "bed",
        **{name: median(seconds) for name, seconds in times.items()},
        **measurements,
        identical=is_identical,
    )


def main() -> None:
    options = parse_arguments(
        __doc__,
        size=131_072,
        people=50_000,
        parts=["statistics", "export", "relatives"],
        peer=1,
    )
    executor = create_executor()
    for part in options.parts:
        size = options.people if part == "relatives" else options.size
        if part == "relatives":
            measure_relatives(
                executor, write_families(options.data / f"families{size}.bed", size, 50_000), options.peer
            )
        else:
            {"statistics": measure_statistics, "export": measure_export}[part](
                executor, write_bed(options.data / f"{size}x{size}.bed", size, size)
            )


if __name__ == "__main__":
    main()
