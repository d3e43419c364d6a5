"""One `score` command on a gVCF and a directory of PGS Catalog scoring files.

The genome is random, with the chromosome lengths of GRCh38. It has 10 million common variants, of which 10%
are indels, and the gVCF has GATK's fields. `MODEL_SIZES` lists the variant count of each model.
"""

from pathlib import Path

import numpy as np
import polars as pl
from common import PeakMemoryMonitor, parse_arguments, print_measurements, time_prs_spark, warm_page_cache
from xopen import xopen

_LENGTHS_MB = [
    242,
    198,
    190,
    182,
    171,
    159,
    145,
    138,
    134,
    135,
    133,
    114,
    107,
    102,
    90,
    83,
    80,
    59,
    64,
    47,
    51,
]
# In base pairs. Chromosome 1 has its exact length, and the others are rounded.
CHROMOSOME_LENGTHS = [248_956_422, *(length_mb * 10**6 for length_mb in _LENGTHS_MB)]
MODEL_SIZES = [*np.geomspace(10, 100_000, 84).astype(int), *[1_100_000] * 15, 6_600_000]
COMMON_VARIANT_COUNT = 10_000_000
LINE_COUNT = 30_000_000
HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tperson\n"
NUCLEOTIDES = pl.Series(list("ACGT"))


def simulate_chromosome(
    chrom: int, length: int, genome_fraction: float, genome_line_count: int, rng: np.random.Generator
) -> tuple[bytes, pl.DataFrame, pl.DataFrame]:
    """Return a chromosome's FASTA entry, its common variants with their dosages, and its gVCF lines."""
    bases = rng.integers(4, size=length + -length % 60, dtype=np.uint8)
    sequence = np.frombuffer(b"ACGT", np.uint8)[bases]
    fasta_lines = np.column_stack(
        [sequence.reshape(-1, 60), np.full(len(sequence) // 60, 10, np.uint8)]
    ).tobytes()
    fasta_entry = f">chr{chrom}\n".encode() + fasta_lines[: length + length // 60] + b"\n"

    pos = np.unique(rng.integers(1, length // 4, int(COMMON_VARIANT_COUNT * genome_fraction))) * 4
    frequency = rng.beta(0.7, 1.6, len(pos)).clip(0.01, 0.99)
    ref = NUCLEOTIDES[bases[pos - 1]]
    inserted = ref + NUCLEOTIDES[(bases[pos] + 1) % 4]
    alt = inserted.zip_with(
        pl.Series(rng.random(len(pos)) < 0.1),
        NUCLEOTIDES[(bases[pos - 1] + rng.integers(1, 4, len(pos))) % 4],
    )
    variants = pl.DataFrame(
        {"chrom": chrom, "pos": pos, "ref": ref, "alt": alt, "frequency": frequency.round(4)}
    )
    variants = variants.with_columns(copies=rng.binomial(2, frequency))

    non_reference = variants.filter(pl.col("copies") > 0)
    block_boundaries = rng.integers(
        1, length, max(0, int(genome_line_count * genome_fraction) - 2 * len(non_reference))
    )
    starts = np.unique(
        np.concatenate([[1], block_boundaries, non_reference["pos"], non_reference["pos"] + 1])
    )
    depth = pl.Series(rng.poisson(30, len(starts)))
    frame = pl.DataFrame(
        {"pos": starts, "end": np.append(starts[1:] - 1, length), "base": NUCLEOTIDES[bases[starts - 1]]}
    )
    frame = frame.with_columns(depth=depth, gq=rng.integers(1, 100, len(starts))).join(
        non_reference, "pos", "left", maintain_order="left"
    )
    is_variant = pl.col("alt").is_not_null()
    call = pl.when(copies=1).then(pl.lit("0/1")).otherwise(pl.lit("1/1"))
    records = frame.select(
        pl.lit(f"chr{chrom}"),
        "pos",
        id=pl.lit("."),
        ref="base",
        alt=pl.coalesce(pl.col("alt") + ",<NON_REF>", pl.lit("<NON_REF>")),
        qual=pl.when(is_variant).then(pl.lit("512.64")).otherwise(pl.lit(".")),
        filter=pl.lit("."),
        info=pl.when(is_variant)
        .then(
            pl.format(
                "BaseQRankSum=0.5;DP={};ExcessHet=0;MLEAC=1,0;MLEAF=0.5,0;MQRankSum=0;RAW_MQandDP=1{}00,{}",
                "depth",
                "end",
                "depth",
            )
        )
        .otherwise(pl.format("END={}", "end")),
        format=pl.when(is_variant).then(pl.lit("GT:AD:DP:GQ:PL:SB")).otherwise(pl.lit("GT:DP:GQ:MIN_DP:PL")),
        call=pl.when(is_variant)
        .then(pl.format("{}:14,16,0:{}:99:520,0,4{},560,500,1060:7,7,8,8", call, "depth", "gq"))
        .otherwise(pl.format("0/0:{}:{}:{}:0,{},9{}", "depth", "gq", "depth", "gq", "depth")),
    )
    return fasta_entry, variants, records


def write_inputs(directory: Path, line_count: int, scale: float = 1.0) -> None:
    """Write all inputs. `scale` multiplies the genome's length, `line_count` and the models' sizes."""
    (directory / "catalog").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    variant_tables = []
    with (directory / "genome.fa").open("wb") as fasta, xopen(directory / "person.g.vcf.gz", "wb") as gvcf:
        gvcf.write(HEADER.encode())
        for index, length in enumerate(CHROMOSOME_LENGTHS, 1):
            fasta_entry, variants, records = simulate_chromosome(
                index, int(length * scale), scale * length / sum(CHROMOSOME_LENGTHS), line_count, rng
            )
            fasta.write(fasta_entry)
            gvcf.write(records.write_csv(separator="\t", include_header=False, quote_style="never").encode())
            variant_tables.append(variants)
    variants = pl.concat(variant_tables).with_columns(rsID=pl.format("rs{}", pl.int_range(pl.len())))
    hapmap_indices = rng.choice(
        np.flatnonzero(variants["alt"].str.len_bytes() == 1), int(1_200_000 * scale), replace=False
    )
    expected_scores = {}
    for index, size in enumerate((max(10, int(size * scale)) for size in MODEL_SIZES), 1):
        eligible = hapmap_indices if 100_000 * scale < size < len(hapmap_indices) else len(variants)
        rows = variants[np.sort(rng.choice(eligible, size, replace=False))]
        is_swapped = pl.Series(rng.random(size) < 0.5)
        weights = rng.normal(0, 0.01, size).round(6)
        expected_scores[f"PGS{index:06}"] = weights @ np.where(is_swapped, 2 - rows["copies"], rows["copies"])
        model = rows.select(
            "rsID",
            chr_name="chrom",
            chr_position="pos",
            effect_allele=rows["ref"].zip_with(is_swapped, rows["alt"]),
            other_allele=rows["alt"].zip_with(is_swapped, rows["ref"]),
            effect_weight=weights,
        )
        with xopen(directory / f"catalog/PGS{index:06}.txt.gz", "wb") as file:
            file.write(
                f"#pgs_id=PGS{index:06}\n#genome_build=GRCh38\n".encode()
                + model.write_csv(separator="\t").encode()
            )
    pl.DataFrame(expected_scores).write_csv(directory / "truth.csv")


def main() -> None:
    options = parse_arguments(__doc__, lines=LINE_COUNT)
    directory = options.data / f"gvcf{options.lines}"
    if not (directory / "truth.csv").exists():
        write_inputs(directory, options.lines)
    warm_page_cache(directory)
    output_path = directory / "scores.tsv"
    genotype_arguments = [directory / "person.g.vcf.gz", "--fasta", directory / "genome.fa"]
    with PeakMemoryMonitor() as memory_monitor:
        elapsed_seconds = time_prs_spark(
            "score",
            *genotype_arguments,
            "--weights",
            directory / "catalog",
            "--out",
            output_path,
            "--overwrite",
        )
    expected_scores = pl.read_csv(directory / "truth.csv")
    max_error = abs(
        pl.read_csv(output_path, separator="\t")[expected_scores.columns].to_numpy()
        - expected_scores.to_numpy()
    ).max()
    print_measurements(
        f"{sum(MODEL_SIZES):,} weights",
        seconds=elapsed_seconds,
        GB=memory_monitor.total_gb,
        worker=memory_monitor.worker_gb,
        error=max_error,
    )


if __name__ == "__main__":
    main()
