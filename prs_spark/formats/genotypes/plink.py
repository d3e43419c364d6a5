"""Readers for PLINK's bed/bim/fam and pgen/pvar/psam filesets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pgenlib
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.genotypes.base import LISTING_SCHEMA, GenotypeFile, RecordRange, flag_failed_filters
from prs_spark.formats.genotypes.call_filters import RemovedCalls
from prs_spark.formats.genotypes.field_concordance import FieldConcordanceCheck
from prs_spark.formats.samples import find_id_columns, normalise_sample_ids, parse_sex_codes
from prs_spark.formats.text.parsing import find_table, is_number, parse_numbers_strictly
from prs_spark.formats.text.table_source import LINE_COLUMN
from prs_spark.kernels.genotype_codec import HARD_CALL_BITS, recode_from_bed
from prs_spark.kernels.genotype_matrix import PackedGenotypes

PGEN_RECORDS_PER_BLOCK = 1 << 16  # records per block of a pgen file's index
# Dosages are compared with hard calls once per this many records. Comparing all would slow every import,
# to detect an inconsistency that plink2 never writes.
_COMPARISON_INTERVAL = 16


def read_psam(path: str) -> pl.DataFrame:
    """Read `fid iid sex` from a .psam file, or from a .fam file, which has no header."""
    table = find_table(
        path,
        is_header=lambda names: "iid" in names[:2] and names[0] in ("fid", "iid"),
        is_row=lambda fields: (
            len(fields) >= 5 and (is_number(fields[4]) or fields[4].upper() in ("M", "F", "U", "NA"))
        ),
    )
    if table is None:
        raise InputError(
            f"{path} lists no samples. It needs the columns FID, IID, father, mother, sex, phenotype."
        )
    column_indices = find_id_columns(table) if table.has_header else {"fid": 0, "iid": 1, "sex": 4}
    if table.has_header and (sex_column := table.find_column("sex")) is not None:
        column_indices["sex"] = sex_column
    samples = normalise_sample_ids(path, table.read(column_indices))
    return samples.select(
        "fid",
        "iid",
        sex=parse_sex_codes(samples["sex"]) if "sex" in column_indices else pl.lit(None, pl.Int32),
    )


def read_pvar(path: str) -> pl.DataFrame:
    """Read the listing of a .pvar file, or of a .bim file, whose first allele is taken as ALT."""
    table = find_table(
        path,
        is_header=lambda names: {"chrom", "pos", "ref", "alt"} <= set(names),
        is_row=lambda fields: (
            len(fields) in (5, 6) and is_number(fields[-3].replace(",", "").replace(".", ""))
        ),
    )
    if table is None:
        raise InputError(
            f"{path} lists no variants. It needs the columns chromosome, ID, cM, position, A1, A2."
        )
    last_index = len(table.first_fields) - 1
    column_indices = {"contig": 0, "id": 1, "pos": last_index - 2, "alt": last_index - 1, "ref": last_index}
    if table.has_header:
        header_indices = {
            name: table.find_column(name.replace("contig", "chrom")) for name in [*column_indices, "filter"]
        }
        column_indices = {name: index for name, index in header_indices.items() if index is not None}
    frames = [
        frame.with_columns(
            pos=parse_numbers_strictly(path, frame, "pos", is_count=True).cast(pl.Int64, strict=False)
        ).drop(LINE_COLUMN)
        for frame in table.iter_chunks(column_indices, require_full_rows=not table.has_header)
    ]
    listing = pl.concat([LISTING_SCHEMA.to_frame(), *frames], how="diagonal")
    require(len(listing), f"{path} lists no variants. Copy it again.")
    if "filter" in column_indices:
        listing = listing.with_columns(failed=flag_failed_filters(listing["filter"])).drop("filter")
    return listing.with_columns(locator=pl.int_range(pl.len()))


def _require_companion_file(path: str, *suffixes: str) -> str:
    """Return the first existing file with the stem of `path` and one of `suffixes`, or raise `InputError`."""
    stem = os.path.splitext(path)[0]
    for suffix in suffixes:
        if files.exists(stem + suffix):
            return stem + suffix
    raise InputError(f"{path} needs {os.path.basename(stem)}{suffixes[0]} beside it. Copy that file there.")


def find_sample_file(path: str) -> str | None:
    """Return the .psam or .fam beside the bed or pgen file `path`, if there is one."""
    suffixes = (".fam",) if path.lower().endswith(".bed") else (".psam", ".fam")
    return next(filter(files.exists, (os.path.splitext(path)[0] + suffix for suffix in suffixes)), None)


def _require_sample_file(path: str, shared_sample_file: str | None) -> str:
    """Return the sample file beside `path`, or else `shared_sample_file`, or raise `InputError`."""
    sample_file = find_sample_file(path) or shared_sample_file
    if sample_file is None:
        suffix = ".fam" if path.lower().endswith(".bed") else ".psam"
        expected_name = os.path.splitext(os.path.basename(path))[0] + suffix
        raise InputError(
            f"{path} needs {expected_name} beside it. Copy that file there, or name it with --sample."
        )
    return sample_file


def read_pgen_index(path: str, record_count: int, block_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Read the index entries of one block of the pgen file `path`, which has `record_count` records.

    Returns:
        The type of each record in the block, and the byte offsets of their starts and of the last one's end.
    """
    control_byte = files.read_range(path, 11, 1)[0]
    type_bits = 8 if control_byte & 4 else 4
    length_bytes = (control_byte & 3) + 1
    entry_bits = type_bits + 8 * (length_bytes + (control_byte >> 4 & 3)) + (control_byte >> 6 == 3)
    block_record_count = min(PGEN_RECORDS_PER_BLOCK, record_count - block_index * PGEN_RECORDS_PER_BLOCK)
    types_size = -(-block_record_count * type_bits // 8)
    entries_offset = (
        12
        + 8 * -(-record_count // PGEN_RECORDS_PER_BLOCK)
        + block_index * PGEN_RECORDS_PER_BLOCK * entry_bits // 8
    )
    index_bytes = files.read_range(path, entries_offset, types_size + block_record_count * length_bytes)
    record_types, encoded_lengths = np.split(np.frombuffer(index_bytes, np.uint8), [types_size])
    record_types = (
        record_types
        if type_bits == 8
        else np.column_stack([record_types & 15, record_types >> 4]).ravel().astype(np.uint8)
    )
    block_offset = int.from_bytes(files.read_range(path, 12 + 8 * block_index, 8), "little")
    record_lengths = encoded_lengths.reshape(block_record_count, -1) @ 256 ** np.arange(length_bytes)
    return record_types, block_offset + np.cumsum([0, *record_lengths])


class PlinkBedFile(GenotypeFile):
    """A reader of hard calls from a variant-major .bed file."""

    holds_gil = False
    is_listed_in_tasks = False

    def __init__(self, path: str, shared_sample_file: str | None = None) -> None:
        self.path = path
        self._variant_file = _require_companion_file(path, ".bim", ".bim.zst", ".bim.gz")
        self._sample_file = _require_sample_file(path, shared_sample_file)
        self._sample_count = len(self.read_samples())
        self._bytes_per_variant = (self._sample_count + 3) // 4

    def read_samples(self) -> pl.DataFrame:
        return read_psam(self._sample_file)

    def list_records(self, region: str | None) -> pl.DataFrame:
        listing = read_pvar(self._variant_file)
        require(
            files.read_range(self.path, 0, 3) == b"\x6c\x1b\x01",
            f"{self.path} is not a variant-major PLINK .bed file. Write it again with plink2 --make-bed.",
        )
        file_size = files.get_size(self.path)
        expected_size = 3 + len(listing) * self._bytes_per_variant
        require(
            file_size == expected_size,
            f"{self.path} has {file_size:,} bytes, but {len(listing):,} variants in the .bim and "
            f"{self._sample_count:,} samples in the .fam need {expected_size:,}. One of the three is "
            "truncated or from another set: copy them again.",
        )
        self._validate_padding(len(listing))
        has_commas = listing["alt"].str.contains(",", literal=True).any()
        return listing.with_columns(pl.col("alt").str.replace_all(",", ";")) if has_commas else listing

    def estimate_variant_count(self, sample_count: int) -> float:
        return files.get_size(self.path) // max(self._bytes_per_variant, 1)

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        return {"field": "bed calls"}

    def _validate_padding(self, variant_count: int) -> None:
        """Reject the file if the padding bits in the last byte of some sampled variants hold calls.

        This detects a .fam that is up to three lines short, which the file size does not reveal.
        """
        variant_indices = np.unique(
            np.linspace(0, variant_count - 1, 50 if files.is_remote(self.path) else 2000).astype(int)
        )
        byte_offsets = [2 + (index + 1) * self._bytes_per_variant for index in variant_indices.tolist()]
        last_bytes = np.array([files.read_range(self.path, offset, 1)[0] for offset in byte_offsets])
        calls_in_last_byte = (self._sample_count - 1) % 4 + 1
        padding_bits = last_bytes >> 2 * calls_in_last_byte
        # Most writers pad with zeros, and a few with the code for a missing call.
        has_valid_padding = not padding_bits.any() or (padding_bits == 0x55 >> 2 * calls_in_last_byte).all()
        require(
            has_valid_padding,
            f"{self.path} holds calls beyond the {self._sample_count:,} samples of its .fam, which must have "
            "lost a line. Copy the .fam again.",
        )

    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        with files.open_for_reading(self.path, 16 << 20) as file:
            file.seek(3 + int(records.locators[0]) * self._bytes_per_variant)
            for start in range(0, len(records.locators), rows_per_chunk):
                calls = np.empty(
                    (min(rows_per_chunk, len(records.locators) - start), self._bytes_per_variant), np.uint8
                )
                require(file.readinto(calls.data) == calls.size, f"{self.path} is truncated. Copy it again.")
                recode_from_bed(calls, self._sample_count)
                yield PackedGenotypes(calls, HARD_CALL_BITS, self._sample_count)


class PgenFile(GenotypeFile):
    """A reader of dosages or hard calls from a .pgen file, through pgenlib."""

    is_listed_in_tasks = False

    def __init__(self, path: str, shared_sample_file: str | None = None) -> None:
        self.path = path
        self._variant_file = _require_companion_file(path, ".pvar", ".pvar.zst", ".pvar.gz", ".bim")
        self._sample_file = _require_sample_file(path, shared_sample_file)
        self._sample_count = len(self.read_samples())
        self._record_count = 0
        self._multiallelic_records = np.empty((2, 0), np.int64)  # record indices and ALT allele counts

    def read_samples(self) -> pl.DataFrame:
        return read_psam(self._sample_file)

    def list_records(self, region: str | None) -> pl.DataFrame:
        listing = read_pvar(self._variant_file)
        alt_counts = listing["alt"].str.count_matches(",").fill_null(0).to_numpy() + 1
        self._record_count = len(listing)
        self._multiallelic_records = np.stack([np.flatnonzero(alt_counts > 1), alt_counts[alt_counts > 1]])
        with self._open(self._record_count - 1, self._record_count) as reader:
            reader.read(self._record_count - 1, np.empty(self._sample_count, np.int8))
        return listing

    def estimate_variant_count(self, sample_count: int) -> float:
        return int.from_bytes(files.read_range(self.path, 3, 4), "little")

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        return {"field": "pgen dosages, else calls"}

    def _iter_byte_ranges(self, start_record: int, stop_record: int) -> Iterator[tuple[int, int]]:
        """Yield the byte ranges needed to decode the records from `start_record` up to `stop_record`.

        These are the header, the records, and the earlier record against which the first is LD-compressed.
        """
        header = files.read_range(self.path, 0, 12)
        if header[2:7] != b"\x10" + self._record_count.to_bytes(4, "little") or header[11] & 8:  # no index
            yield 0, files.get_size(self.path)
            return
        yield 0, int.from_bytes(files.read_range(self.path, 12, 8), "little")
        for block_index in range(
            start_record // PGEN_RECORDS_PER_BLOCK, -(-stop_record // PGEN_RECORDS_PER_BLOCK)
        ):
            record_types, record_offsets = read_pgen_index(self.path, self._record_count, block_index)
            start_in_block = start_record - block_index * PGEN_RECORDS_PER_BLOCK
            base_record = np.flatnonzero(record_types[: max(start_in_block, 0) + 1] & 6 != 2)[-1]
            yield (
                int(record_offsets[base_record]),
                int(
                    record_offsets[
                        min(stop_record - block_index * PGEN_RECORDS_PER_BLOCK, len(record_offsets) - 1)
                    ]
                ),
            )

    @contextmanager
    def _open(self, start_record: int, stop_record: int) -> Iterator[pgenlib.PgenReader]:
        """Open a reader that can decode the records from `start_record` up to `stop_record`."""
        allele_offsets = None
        if self._multiallelic_records.size:
            allele_counts = np.full(self._record_count + 1, 2, np.uintp)
            allele_counts[0] = 0
            allele_counts[self._multiallelic_records[0] + 1] = self._multiallelic_records[1] + 1
            allele_offsets = np.cumsum(allele_counts, dtype=np.uintp)
        try:
            with (
                files.open_local_copy(
                    self.path, self._iter_byte_ranges(start_record, stop_record)
                ) as local_path,
                pgenlib.PgenReader(
                    os.fsencode(local_path), self._sample_count, self._record_count, None, allele_offsets
                ) as reader,
            ):
                yield reader
        except RuntimeError as error:
            raise InputError(
                f"{self.path} does not fit the {self._record_count:,} variants and {self._sample_count:,} "
                f"samples listed beside it ({' '.join(str(error).split())}). One of the three is truncated "
                "or from another set: copy them again."
            ) from error

    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        return self._encode_dosages(self._iter_dosages(records), self._sample_count, rows_per_chunk)

    def _iter_dosages(self, records: RecordRange) -> Iterator[np.ndarray]:
        """Yield the dosages (samples,) of each ALT allele of `records`. The yielded array may be reused."""
        dosages = np.empty(self._sample_count, np.float32)
        allele_pairs = np.empty(2 * self._sample_count, np.int32)
        hard_calls = np.empty((1, self._sample_count), np.int8)
        concordance_check = FieldConcordanceCheck(
            self.path, "Check it with plink2 --validate, and write it again."
        )
        with self._open(int(records.locators[0]), int(records.locators[-1]) + 1) as reader:
            for record_index, alt_count in zip(
                records.locators.tolist(), records.alt_counts.tolist(), strict=True
            ):
                if alt_count == 1:
                    reader.read_dosages(record_index, dosages)
                    if record_index % _COMPARISON_INTERVAL == 0:
                        reader.read(record_index, hard_calls[0])
                        field_names = ("the dosages", "the hard calls")
                        variant_label = f"variant {record_index + 1:,}"
                        concordance_check.compare_fields(
                            field_names,
                            dosages[None],
                            hard_calls.astype(np.float32),
                            variant_label,
                            is_hard_call=True,
                        )
                    yield dosages
                    continue
                reader.read_alleles(record_index, allele_pairs)
                for allele in range(1, alt_count + 1):
                    copies = (allele_pairs[::2] == allele).astype(np.float32) + (allele_pairs[1::2] == allele)
                    yield np.where(allele_pairs[::2] < 0, np.float32(np.nan), copies)
        concordance_check.validate_totals()
