"""Genotype and weight files for the benchmarks."""

import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import pgenlib
import polars as pl
from europeans import EuropeanPopulation

from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE, pack_hard_calls

BED_BYTE_LOOKUP = np.array([3, 2, 0, 1])[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3] @ [1, 4, 16, 64]


def make_variant_table(variant_count: int) -> pl.DataFrame:
    """Return `variant_count` A/G variants, divided evenly among 22 chromosomes."""
    index = pl.int_range(variant_count)
    frame = pl.select(
        chrom=index * 22 // variant_count + 1,
        pos=index * 10 + 1000,
        effect_allele=pl.lit("A"),
        other_allele=pl.lit("G"),
    )
    return frame.with_columns(variant_id=pl.format("{}:{}", "chrom", "pos"))


def _map_regions(
    function: Callable, population: EuropeanPopulation, sample_count: int, variant_count: int
) -> Iterator:
    regions = population.list_regions(variant_count)
    with ThreadPool() as pool:
        yield from pool.imap(partial(function, population, sample_count), regions)


def _encode_bed_region(population: EuropeanPopulation, sample_count: int, region: tuple[int, int]) -> bytes:
    calls = b"".join(
        pack_hard_calls(chunk).tobytes() for chunk in population.iter_dosages(sample_count, region)
    )
    return calls.translate(BED_BYTE_LOOKUP.astype(np.uint8).tobytes())


def _iter_uncertain_dosages(
    population: EuropeanPopulation, sample_count: int, region: tuple[int, int]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield each variant's hard calls, and the probability (in 255ths) moved to an adjacent genotype.

    That probability is nonzero for about 10% of the calls.
    """
    rng = np.random.default_rng(region)
    pool_size = 64 * max(sample_count, 32_768)
    uncertainty = (np.minimum(rng.exponential(20, pool_size), 127) * (rng.random(pool_size) < 0.1)).astype(
        np.uint8
    )
    for chunk in population.iter_dosages(sample_count, region):
        for dosages in chunk:
            yield dosages, uncertainty[rng.integers(pool_size - sample_count) :][:sample_count]


def _encode_bgen_region(
    population: EuropeanPopulation, sample_count: int, region: tuple[int, int]
) -> list[bytes]:
    """Return each variant's compressed BGEN block, with 8-bit probabilities as in UK Biobank."""
    blocks = []
    for dosages, uncertainty in _iter_uncertain_dosages(population, sample_count, region):
        is_hom_ref, is_het, is_hom_alt = dosages == 0, dosages == DOSAGE_SCALE, dosages == 2 * DOSAGE_SCALE
        probabilities = np.stack(
            [
                is_hom_ref * ~uncertainty + is_het * uncertainty,
                is_het * ~uncertainty + (is_hom_ref | is_hom_alt) * uncertainty,
            ],
            axis=1,
        )
        ploidy = (dosages == MISSING_DOSAGE) * np.uint8(128) + np.uint8(2)
        payload = (
            struct.pack("<IHBB", sample_count, 2, 2, 2)
            + ploidy.tobytes()
            + b"\0\x08"
            + probabilities.tobytes()
        )
        blocks.append(struct.pack("<I", len(payload)) + zlib.compress(payload, 1))
    return blocks


def write_bim_and_fam(path: Path, sample_count: int, variant_count: int) -> None:
    bim = make_variant_table(variant_count).select(
        "chrom", "variant_id", pl.lit(0), "pos", "effect_allele", "other_allele"
    )
    bim.write_csv(path.with_suffix(".bim"), separator="\t", include_header=False)
    path.with_suffix(".fam").write_text("".join(f"s{n}\ts{n}\t0\t0\t0\t-9\n" for n in range(sample_count)))


def write_bed(
    path: Path, sample_count: int, variant_count: int, population: EuropeanPopulation | None = None
) -> Path:
    """Write hard calls as a bed with a .bim and a .fam, unless the files exist."""
    if not path.with_suffix(".fam").exists():
        with path.open("wb") as file:
            file.write(b"\x6c\x1b\x01")
            file.writelines(
                _map_regions(
                    _encode_bed_region,
                    population or EuropeanPopulation(path.parent),
                    sample_count,
                    variant_count,
                )
            )
        write_bim_and_fam(path, sample_count, variant_count)
    return path


def write_pgen(
    path: Path, sample_count: int, variant_count: int, population: EuropeanPopulation | None = None
) -> Path:
    """Write the dosages of `write_bgen` as a pgen with a .bim and a .fam, unless the files exist."""
    if not path.with_suffix(".fam").exists():
        population = population or EuropeanPopulation(path.parent)
        with pgenlib.PgenWriter(
            bytes(path), sample_count, variant_count, False, dosage_present=True
        ) as writer:
            for region in population.list_regions(variant_count):
                for dosages, uncertainty in _iter_uncertain_dosages(population, sample_count, region):
                    direction = np.int8(1) - np.int8(2) * (dosages > 0)
                    float_dosages = dosages / np.float32(DOSAGE_SCALE) + (
                        uncertainty.view(np.int8) * direction
                    ) / np.float32(255)
                    float_dosages[dosages == MISSING_DOSAGE] = -9
                    writer.append_dosages(float_dosages)
        write_bim_and_fam(path, sample_count, variant_count)
    return path


def write_bgen(
    path: Path, sample_count: int, variant_count: int, population: EuropeanPopulation | None = None
) -> Path:
    """Write dosages as a BGEN file with a .sample file, unless the files exist."""
    if not path.with_suffix(".sample").exists():
        with path.open("wb") as file:
            file.write(struct.pack("<IIII4sI", 20, 20, variant_count, sample_count, b"bgen", 1 | 2 << 2))
            regions = _map_regions(
                _encode_bgen_region,
                population or EuropeanPopulation(path.parent),
                sample_count,
                variant_count,
            )
            blocks = (block for region in regions for block in region)
            for (chrom, pos, alt, ref, name), block in zip(
                make_variant_table(variant_count).rows(), blocks, strict=True
            ):
                identifiers = b"".join(
                    struct.pack("<H", len(text)) + text.encode() for text in (name, name, str(chrom))
                )
                file.write(
                    identifiers
                    + struct.pack("<IHIcIcI", pos, 2, 1, ref.encode(), 1, alt.encode(), len(block))
                    + block
                )
        path.with_suffix(".sample").write_text(
            "ID_1 ID_2 missing\n0 0 0\n" + "".join(f"s{n} s{n} 0\n" for n in range(sample_count))
        )
    return path


def write_vcf(path: Path, sample_count: int, variant_count: int, population: EuropeanPopulation) -> Path:
    """Write the hard calls of `write_bed` as an uncompressed VCF with the field GT."""
    genotypes = np.full(256, b"\t./.")
    genotypes[[0, DOSAGE_SCALE, 2 * DOSAGE_SCALE]] = b"\t0/0", b"\t0/1", b"\t1/1"
    chunks = (
        chunk
        for region in population.list_regions(variant_count)
        for chunk in population.iter_dosages(sample_count, region)
    )
    rows = (row for chunk in chunks for row in genotypes.view(np.uint32)[chunk])
    columns = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
    columns += [f"s{index}" for index in range(sample_count)]
    with path.open("wb") as file:
        file.write(("##fileformat=VCFv4.2\n" + "\t".join(columns) + "\n").encode())
        for (chrom, pos, alt, ref, name), row in zip(
            make_variant_table(variant_count).rows(), rows, strict=True
        ):
            file.write(f"{chrom}\t{pos}\t{name}\t{ref}\t{alt}\t.\t.\t.\tGT".encode() + row.tobytes() + b"\n")
    return path


def write_weights(
    path: Path, variant_count: int, model_count: int, term_count: int | None = None, seed: int = 0
) -> Path:
    """Write a scoring file that plink2, gnomon and prs-spark all read. It is dense without `term_count`."""
    rng = np.random.default_rng(seed)
    table = make_variant_table(variant_count).select("variant_id", "effect_allele", "other_allele")
    table = table[np.sort(rng.choice(variant_count, term_count, replace=False))] if term_count else table
    weights = pl.DataFrame(
        rng.normal(0, 0.01, (len(table), model_count)).round(6),
        [f"m{n}" for n in range(model_count)],
        orient="row",
    )
    table.hstack(weights).write_csv(path, separator="\t")
    return path
