"""Importing a gzipped GWAS and matching it to a cohort of its variants, compared with `zcat | wc -l`."""

from pathlib import Path

import numpy as np
import polars as pl
from common import (
    PeakMemoryMonitor,
    clear_directory,
    parse_arguments,
    print_measurements,
    time_process,
    time_prs_spark,
    warm_page_cache,
)
from scipy.special import ndtr
from xopen import xopen

SAMPLE_COUNT = 64


def write_files(gwas: Path, bed: Path, variant_count: int) -> None:
    """Write a cohort, and a GWAS that has half of its alleles swapped and is shuffled within chromosomes."""
    rng, bases = np.random.default_rng(0), pl.Series(["A", "C", "G", "T", "ATT"])
    with (
        xopen(gwas, "wb", threads=0) as gwas_file,
        bed.open("wb") as bed_file,
        bed.with_suffix(".bim").open("wb") as bim_file,
    ):
        bed_file.write(b"\x6c\x1b\x01")
        for chrom, variant_ids in enumerate(np.array_split(np.arange(variant_count), 22), 1):
            chromosome_size, first_allele_indices = len(variant_ids), rng.integers(5, size=len(variant_ids))
            a1, a2 = (
                bases.gather(first_allele_indices),
                bases.gather((first_allele_indices + rng.integers(1, 5, chromosome_size)) % 5),
            )
            sites = pl.DataFrame(
                {
                    "chrom": chrom,
                    "id": variant_ids,
                    "cm": 0,
                    "pos": np.arange(chromosome_size) * 250 + 1,
                    "a1": a1,
                    "a2": a2,
                }
            )
            sites = sites.with_columns(id=pl.format("rs{}", "id"))
            sites.write_csv(bim_file, separator="\t", include_header=False)
            bed_file.write(
                rng.choice(
                    np.array([0xAF, 0xFB, 0xBE, 0xE3], np.uint8), chromosome_size * SAMPLE_COUNT // 4
                ).tobytes()
            )
            is_swapped, z = pl.Series(rng.random(chromosome_size) < 0.5), rng.normal(size=chromosome_size)
            frequency = rng.normal(0.2, 0.01, chromosome_size)
            rows = sites.select(
                chromosome="chrom",
                base_pair_location="pos",
                effect_allele=a2.zip_with(is_swapped, a1),
                other_allele=a1.zip_with(is_swapped, a2),
                beta=z * 0.004,
                standard_error=0.004,
                effect_allele_frequency=np.where(is_swapped, 1 - frequency, frequency),
                p_value=2 * ndtr(-abs(z)),
                rsid="id",
                n=rng.integers(400_000, 450_000, chromosome_size),
            )
            text = rows[rng.permutation(chromosome_size)].write_csv(
                separator="\t", include_header=chrom == 1, float_precision=7
            )
            gwas_file.write(text.encode())
    bed.with_suffix(".fam").write_text("".join(f"s{n} s{n} 0 0 0 -9\n" for n in range(SAMPLE_COUNT)))


def main() -> None:
    options = parse_arguments(__doc__, variants=11_000_000)
    data_directory = options.data
    gwas, bed = (
        data_directory / f"gwas{options.variants}.tsv.gz",
        data_directory / f"{SAMPLE_COUNT}x{options.variants}.bed",
    )
    if not bed.with_suffix(".fam").exists():
        write_files(gwas, bed, options.variants)
    time_prs_spark("import-genotypes", bed, "--out", clear_directory(data_directory / "cohort"))
    warm_page_cache(gwas)
    zcat_seconds = time_process("sh", "-c", 'zcat "$0" | wc -l', gwas)
    with PeakMemoryMonitor() as memory_monitor:
        process_seconds = time_prs_spark(
            "import-sumstats",
            gwas,
            "--cohort",
            data_directory / "cohort",
            "--out",
            clear_directory(data_directory / "sumstats"),
        )
    print_measurements(
        "import and match",
        zcat=zcat_seconds,
        allowed=5 * zcat_seconds + 90,
        whole_process=process_seconds,
        driver_gb=memory_monitor.driver_gb,
    )


if __name__ == "__main__":
    main()
