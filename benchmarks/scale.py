"""Whole-process time and memory of `ld` and `fit` as the variants grow, and on one dense chromosome."""

from pathlib import Path

import numpy as np
import polars as pl
from common import PeakMemoryMonitor, clear_directory, parse_arguments, print_measurements, time_prs_spark

from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.simulation.population import PopulationModel

BED_BYTE_LOOKUP = np.array([3, 2, 0, 1])[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3] @ [1, 4, 16, 64]


def write_study(
    directory: Path, variant_count: int, density: int, sample_count: int, h2: float, n: float
) -> None:
    """Write panel genotypes, and a GWAS of sample size `n` drawn from their LD with 1% causal variants.

    `density` regions are interleaved, so that LD spans `density` times as many variants.
    """
    directory.mkdir(exist_ok=True)
    population, rng, statistics_by_chunk = PopulationModel(variant_count), np.random.default_rng(0), []
    with (directory / "panel.bed").open("wb") as bed:
        bed.write(b"\x6c\x1b\x01")
        for first_region in range(0, population.region_count, density):
            calls = [
                population.simulate_calls(first_region + k, 0, np.zeros(sample_count)) for k in range(density)
            ]
            genotypes = PackedGenotypes(
                np.stack(calls, axis=1).reshape(-1, calls[0].shape[1]), 2, sample_count
            )
            bed.write(BED_BYTE_LOOKUP.astype(np.uint8)[genotypes.data].tobytes())
            x = genotypes.to_centred_dosages(genotypes.sum_moments()[1] / sample_count)
            sd = np.maximum(x.std(axis=1), 1e-3)
            effects = (
                rng.normal(0, np.sqrt(h2 / (0.01 * variant_count)), len(x)) * (rng.random(len(x)) < 0.01) / sd
            )
            y = effects.astype(np.float32) @ x + rng.normal(
                0, np.sqrt(sample_count / n), sample_count
            ).astype(np.float32)
            statistics_by_chunk.append([x @ y / sample_count / sd**2, 1 / (sd * np.sqrt(n))])
    beta, se = np.hstack(statistics_by_chunk)
    variant_index, variants_per_chromosome = (
        pl.int_range(variant_count),
        variant_count if density > 1 else -(-variant_count // 22),
    )
    sites = pl.select(
        CHR=variant_index // variants_per_chromosome + 1,
        POS=(variant_index % variants_per_chromosome + 1) * 2500 // density,
        EA=pl.lit("A"),
        NEA=pl.lit("G"),
    )
    sites.with_columns(BETA=beta, SE=se, N=n).write_csv(directory / "gwas.tsv", separator="\t")
    bim = sites.select("CHR", pl.lit(".").alias("id"), 0, "POS", "EA", "NEA")
    bim.write_csv(directory / "panel.bim", separator="\t", include_header=False)
    (directory / "panel.fam").write_text("".join(f"s{k} s{k} 0 0 0 -9\n" for k in range(sample_count)))


def main() -> None:
    options = parse_arguments(__doc__, variants=[110_592, 1_105_920], dense=[133_120], samples=2000)
    runs = [(variant_count, 1, ["auto"]) for variant_count in options.variants]
    runs += [(variant_count, 10, ["ridge", "lassosum", "ldpred2-auto"]) for variant_count in options.dense]
    for variant_count, density, methods in filter(lambda run: run[0], runs):
        directory = options.data / f"scale{variant_count}_{density}"
        if not (directory / "panel.fam").exists():
            write_study(
                directory,
                variant_count,
                density,
                options.samples,
                0.5 * variant_count / (1_105_920 * density),
                300_000,
            )
        commands = {"ld": ["ld", directory / "panel.bed", "--out", clear_directory(directory / "ld")]}
        for method in methods:
            inputs = ["--sumstats", directory / "gwas.tsv", "--ld", directory / "ld"]
            commands[method] = [
                "fit",
                "--method",
                method,
                *inputs,
                "--out",
                clear_directory(directory / method),
            ]
        for name, command in commands.items():
            with PeakMemoryMonitor() as memory_monitor:
                elapsed_seconds = time_prs_spark(*command)
            print_measurements(
                f"{variant_count:,} variants at density {density}, {name}",
                seconds=elapsed_seconds,
                worker=memory_monitor.worker_gb,
                driver=memory_monitor.driver_gb,
            )


if __name__ == "__main__":
    main()
