"""The steps of a genotype import without Spark, and writers of VCF and BGEN files."""

import struct
from collections import Counter
from types import SimpleNamespace

import numpy as np
import polars as pl

from prs_spark.engine.importers.listing import merge_file_listings
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE

VCF_FORMAT_FIELDS = {"GT": "1,Type=String", "DS": "A,Type=Float", "HDS": "2,Type=Float", "GP": "G,Type=Float"}


def load_genotype_files(
    *paths, field=None, sample_path=None, call_filters=None, chunk_rows=64, autosome_count=22, **options
):
    """Read and validate `paths` as an import does.

    Return the listing, its variants, their dosages `(variants, samples)`, the samples' sex codes and the
    number of calls that each filter removed. `options` are passed to `merge_file_listings`.
    """
    files = open_genotypes(
        [str(path) for path in paths], sample_path and str(sample_path), field, call_filters
    )
    for file in files:
        file.autosome_count = autosome_count
    listings = (pl.concat([file.list_records(region) for region in file.list_regions()]) for file in files)
    listing = merge_file_listings(files, listings, 1, **options)
    dosage_chunks = []
    removed_calls = Counter()
    for split in listing.splits:
        sample_order = listing.sample_order_by_file[split.file_index]
        chunks = files[split.file_index].read_genotypes(split.records, chunk_rows, removed_calls)
        for genotypes in split.allele_map.transform_stream(chunks, removed_calls):
            ordered = genotypes if sample_order is None else genotypes.select_samples(sample_order)
            dosage_chunks.append(ordered.to_float_dosages())
    dosages = np.concatenate(dosage_chunks)
    is_called = ~np.isnan(dosages)
    moments = np.stack([is_called.sum(axis=1), np.nansum(dosages, axis=1), np.nansum(dosages**2, axis=1)])
    has_only_hard_calls = (~is_called | (dosages % 1 < 0.5 / DOSAGE_SCALE)).all(axis=1)
    listing.validate_reference_calls(
        lambda row_indices: (moments[:, row_indices], has_only_hard_calls[row_indices]),
        ~listing.failed_filter_mask,
    )
    sex_codes = listing.samples["sex"].fill_null(0).to_list()
    return SimpleNamespace(
        listing=listing,
        variants=pl.concat(listing.variants),
        dosages=dosages,
        sex=sex_codes,
        removed_calls=+removed_calls,
    )


def format_vcf(records):
    """Return the text of a VCF.

    Each of `records` is 'chrom pos ref alt format call...', optionally preceded by 'FILTER=x' or 'END=n'.
    """
    rows = []
    for record in records:
        fields = record.split()
        prefix = fields.pop(0) if "=" in fields[0] else "."
        filter_and_info = (
            [prefix.removeprefix("FILTER="), "."] if prefix.startswith("FILTER") else [".", prefix]
        )
        rows.append([*fields[:2], ".", *fields[2:4], ".", *filter_and_info, *fields[4:]])
    sample_ids = [f"s{index}" for index in range(len(rows[0]) - 9)]
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={name}>" for name in dict.fromkeys(row[0] for row in rows)),
        '##INFO=<ID=END,Number=1,Type=Integer,Description="">',
        *(
            f'##FORMAT=<ID={name},Number={declaration},Description="">'
            for name, declaration in VCF_FORMAT_FIELDS.items()
        ),
        "\t".join(["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *sample_ids]),
        *map("\t".join, rows),
    ]
    return "\n".join(lines) + "\n"


def write_vcf_records(path, records):
    path.write_text(format_vcf(records))
    return path


def build_vcf_records(format_keys, calls, chrom="1", start_position=5_000_000, position_step=100):
    """Return one record for `format_vcf` per row of `calls`, which are strings `(variants, samples)`."""
    return [
        f"{chrom} {start_position + position_step * index} A G {format_keys} {' '.join(row)}"
        for index, row in enumerate(calls)
    ]


def format_gt_calls(dosages):
    """Convert `dosages` to unphased GT strings. Any value but 0, 1 or 2 becomes a missing call."""
    return np.select([dosages == 0, dosages == 1, dosages == 2], ["0/0", "0/1", "1/1"], "./.")


def encode_bgen_v11(probabilities):
    """Encode genotype `probabilities` `(variants, samples, 3)` as an uncompressed BGEN 1.1 file."""
    variant_count, sample_count, _ = np.shape(probabilities)
    data = struct.pack("<4I4sI", 20, 20, variant_count, sample_count, b"bgen", 1 << 2)
    for variant_index, variant_probabilities in enumerate(probabilities):
        data += struct.pack("<I", sample_count)
        for identifier in (b"v", b"rs%d" % variant_index, b"1"):
            data += struct.pack("<H", len(identifier)) + identifier
        data += struct.pack("<IIcIc", variant_index + 1, 1, b"A", 1, b"G")
        data += np.rint(np.array(variant_probabilities) * 32768).astype("<u2").tobytes()
    return data
