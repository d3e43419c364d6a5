"""The reader for BGEN 1.1 to 1.3. The format has no REF, so the first allele is taken as REF."""

import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from bgen import BgenReader

from prs_spark import temporary
from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.genotypes.base import (
    LISTING_SCHEMA,
    MAX_SAMPLES,
    MAX_VARIANTS,
    PLOIDY_RECORD_COUNT,
    GenotypeFile,
    RecordRange,
    compute_phased_dosages,
    compute_unphased_dosages,
    infer_sex_from_ploidy,
)
from prs_spark.formats.genotypes.call_filters import CallFilter, RemovedCalls
from prs_spark.formats.samples import (
    NO_FAMILY,
    find_id_columns,
    has_sample_id_column,
    normalise_sample_ids,
    parse_sex_codes,
)
from prs_spark.formats.text.parsing import find_table
from prs_spark.kernels.genotype_matrix import PackedGenotypes

_MAX_HEADER_BYTES = 256 << 20  # including the sample IDs
_MIN_RECORD_BYTES = 16
_CHUNK_BYTES = 16 << 20
_SAMPLE_IDS_FLAG = 1 << 31  # a bit of the header's flags field


def read_sample_file(path: str) -> pl.DataFrame:
    """Read `fid iid sex` from an Oxford .sample file, which starts with a line of names and one of types."""
    table = find_table(path, is_header=has_sample_id_column)
    if table is None:
        raise InputError(
            f"{path} is not a .sample file. It must start with the lines 'ID_1 ID_2 missing', '0 0 0'."
        )
    column_indices = find_id_columns(table)
    if (sex_column := table.find_column("sex")) is not None:
        column_indices["sex"] = sex_column
    samples = table.read(column_indices)
    samples = normalise_sample_ids(
        path, samples[1:] if len(samples) and samples["iid"][0] == "0" else samples
    )
    return samples.select(
        "fid",
        "iid",
        sex=parse_sex_codes(samples["sex"]) if "sex" in column_indices else pl.lit(None, pl.Int32),
    )


def _validate_header(path: str) -> None:
    """Reject implausible sizes in the header of `path`, since the bgen library allocates them unchecked."""
    fixed_header = files.read_range(path, 0, 20)
    require(
        len(fixed_header) == 20 and fixed_header[16:] in (b"bgen", bytes(4)),
        f"{path} is truncated or is not a BGEN file. Copy it again.",
    )
    data_offset, header_length, variant_count, sample_count = struct.unpack("<4I", fixed_header[:16])
    require(
        0 < sample_count <= MAX_SAMPLES
        and variant_count <= MAX_VARIANTS
        and data_offset <= _MAX_HEADER_BYTES,
        f"{path} claims {sample_count:,} samples, {variant_count:,} variants and a header of {data_offset:,} "
        f"bytes. The limits are {MAX_SAMPLES:,}, {MAX_VARIANTS:,} and {_MAX_HEADER_BYTES >> 20} MB: it must "
        "be corrupt.",
    )
    corrupt_message = f"{path} is truncated or corrupt: its header does not fit its size. Copy it again."
    require(
        20 <= header_length <= data_offset
        and data_offset + variant_count * _MIN_RECORD_BYTES <= files.get_size(path),
        corrupt_message,
    )
    has_sample_ids = files.read_range(path, header_length, 4)[-1] >> 7
    require(not has_sample_ids or header_length + 2 * sample_count <= data_offset, corrupt_message)


def _is_reordered(embedded_ids: list[str], listed_ids: list[str]) -> bool:
    """Return whether most of `listed_ids` occur in `embedded_ids`, and some of those in a different row."""
    row_by_id = {sample_id: row for row, sample_id in enumerate(embedded_ids)}
    is_in_same_row = [
        row_by_id[sample_id] == row for row, sample_id in enumerate(listed_ids) if sample_id in row_by_id
    ]
    return len(is_in_same_row) > len(listed_ids) / 2 and not all(is_in_same_row)


class BgenFile(GenotypeFile):
    """A reader of dosages from the genotype probabilities of a BGEN file."""

    def __init__(self, path: str, sample_file: str | None) -> None:
        self.path = path
        _validate_header(path)
        companion_path = os.path.splitext(path)[0] + ".sample"
        self._sample_file = sample_file or (companion_path if files.exists(companion_path) else None)

    @contextmanager
    def _open(self, fetch_all: bool = False) -> Iterator[Any]:
        """Open a reader of the file.

        Unless `fetch_all`, only the header and the first record's metadata of a remote file are fetched.
        """
        prefix_bytes = int.from_bytes(files.read_range(self.path, 0, 4), "little") + (1 << 20)
        with (
            files.open_local_copy(self.path, None if fetch_all else [(0, prefix_bytes)]) as local_path,
            self._open_local_reader(local_path) as reader,
        ):
            yield reader

    @contextmanager
    def _open_local_reader(self, local_path: str) -> Iterator[Any]:
        try:
            with BgenReader(local_path, delay_parsing=True) as reader:
                yield reader
        except (ValueError, IndexError, RuntimeError, MemoryError, OverflowError) as error:
            raise InputError(f"{self.path} is truncated or corrupt ({error}). Copy it again.") from error

    def read_samples(self) -> pl.DataFrame:
        """Return `fid iid sex` from the .sample file, checked against any embedded IDs, or from those IDs."""
        with self._open() as reader:
            sample_count = reader.header.nsamples
            embedded_ids = reader.samples if reader.header.has_sample_ids else None
        if self._sample_file is None:
            require(embedded_ids, f"{self.path} holds no sample IDs. Name its .sample file with --sample.")
            return pl.DataFrame({"fid": NO_FAMILY, "iid": embedded_ids}).with_columns(
                sex=pl.lit(None, pl.Int32)
            )
        samples = read_sample_file(self._sample_file)
        require(
            len(samples) == sample_count,
            f"{self._sample_file} lists {len(samples):,} samples and {self.path} holds {sample_count:,}. "
            "Name the .sample file that belongs to it with --sample.",
        )
        id_formats = (samples["iid"], samples["fid"] + "_" + samples["iid"])  # plink2 writes the second
        require(
            not embedded_ids
            or not any(_is_reordered(embedded_ids, listed_ids.to_list()) for listed_ids in id_formats),
            f"{self._sample_file} lists the samples of {self.path} in another order. Rows are matched by "
            "order: use the original .sample file, or none.",
        )
        return samples

    def estimate_variant_count(self, sample_count: int) -> float:
        return int.from_bytes(files.read_range(self.path, 8, 4), "little")

    def _list_records_from_index(self) -> pl.DataFrame | None:
        """Return the listing of a remote file from its .bgi index, which avoids downloading the file.

        Return None if there is no index, if it does not match the file, or if it omits alleles or IDs.
        """
        if not (files.is_remote(self.path) and files.exists(f"{self.path}.bgi")):
            return None
        columns = "chromosome, position, rsid, allele1, allele2, file_start_position"
        incomplete_count_sql = "sum(number_of_alleles != 2 OR rsid IN ('', '.'))"
        totals_query = (
            f"SELECT max(file_start_position + size_in_bytes), count(*), {incomplete_count_sql} FROM Variant"
        )
        with (
            files.open_local_copy(f"{self.path}.bgi") as local_path,
            closing(sqlite3.connect(local_path)) as connection,
            suppress(sqlite3.Error),
        ):
            totals = connection.execute(totals_query).fetchone()
            if totals == (files.get_size(self.path), self.estimate_variant_count(0), 0):
                return pl.DataFrame(
                    connection.execute(f"SELECT {columns} FROM Variant").fetchall(),
                    LISTING_SCHEMA,
                    orient="row",
                ).sort("locator")
        return None

    def list_records(self, region: str | None) -> pl.DataFrame:
        """Return the listing from the .bgi index or from a scan. A record's `locator` is its byte offset."""
        if (indexed_listing := self._list_records_from_index()) is not None:
            return indexed_listing
        frames = []
        rows = []
        end_offset = 0
        with self._open(fetch_all=True) as reader:
            for variant in reader:
                ref, *alt_alleles = variant.alleles
                variant_name = variant.rsid if variant.rsid not in ("", ".") else variant.varid
                rows.append(
                    (variant.chrom, variant.pos, variant_name, ref, ",".join(alt_alleles), variant.fileoffset)
                )
                end_offset = variant.next_variant_offset
                if len(rows) == 100_000:
                    frames.append(pl.DataFrame(rows, LISTING_SCHEMA, orient="row"))
                    rows = []
        require(end_offset <= files.get_size(self.path), f"{self.path} is truncated. Copy it again.")
        return pl.concat([*frames, pl.DataFrame(rows, LISTING_SCHEMA, orient="row")])

    def _iter_variants(self, records: RecordRange) -> Iterator[Any]:
        """Yield the bgen library's variant object for each of `records`.

        The library cannot start at an offset, so each chunk of records is copied into a temporary BGEN file.
        """
        locators = records.locators
        stop_offset = files.get_size(self.path) if records.stop_locator is None else records.stop_locator
        end_offsets = np.append(locators[1:], stop_offset)
        chunk_starts = np.flatnonzero(np.diff((locators - locators[0]) // _CHUNK_BYTES, prepend=-1)).tolist()
        header_length, _, sample_count = struct.unpack("<3I", files.read_range(self.path, 4, 12))
        flags = int.from_bytes(files.read_range(self.path, header_length, 4), "little") & ~_SAMPLE_IDS_FLAG
        with (
            temporary.temporary_directory() as directory,
            files.open_for_reading(self.path, 1) as source_file,
        ):
            chunk_path = os.path.join(directory, "records.bgen")
            for start, stop in pairwise([*chunk_starts, len(locators)]):
                header = struct.pack("<4I4sI", 20, 20, stop - start, sample_count, b"bgen", flags)
                with open(chunk_path, "wb") as chunk_file:
                    chunk_file.write(header)
                    files.copy_range(
                        source_file, chunk_file, int(locators[start]), int(end_offsets[stop - 1])
                    )
                selected_offsets = set((locators[start:stop] - locators[start] + len(header)).tolist())
                with self._open_local_reader(chunk_path) as reader:
                    yield from (variant for variant in reader if variant.fileoffset in selected_offsets)

    def infer_sex(self, chrom: str, records: RecordRange, reported_sex: np.ndarray) -> np.ndarray:
        if chrom != "X":
            return np.zeros_like(reported_sex)
        if len(records.locators) > PLOIDY_RECORD_COUNT:
            stop_locator = int(records.locators[PLOIDY_RECORD_COUNT])
            records = replace(
                records, locators=records.locators[:PLOIDY_RECORD_COUNT], stop_locator=stop_locator
            )
        haploid_counts = np.zeros(len(reported_sex), int)
        diploid_counts = np.zeros(len(reported_sex), int)
        for variant in self._iter_variants(records):
            with self._translate_decode_errors(variant):
                ploidy = variant.ploidy
            haploid_counts += ploidy == 1
            diploid_counts += ploidy == 2
        return infer_sex_from_ploidy(haploid_counts, diploid_counts)

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        return {"field": "BGEN probabilities"}

    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        with self._open() as reader:
            sample_count = reader.header.nsamples
        return self._encode_dosages(self._iter_dosages(records, removed_calls), sample_count, rows_per_chunk)

    def _iter_dosages(self, records: RecordRange, removed_calls: RemovedCalls) -> Iterator[np.ndarray]:
        for variant in self._iter_variants(records):
            with self._translate_decode_errors(variant):
                yield from self._decode_variant(variant, removed_calls)

    @contextmanager
    def _translate_decode_errors(self, variant: Any) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, RuntimeError, MemoryError, OverflowError) as error:
            raise InputError(f"{self.path} is corrupt at {variant.rsid} ({error}). Copy it again.") from error

    def _decode_variant(self, variant: Any, removed_calls: RemovedCalls) -> Any:
        """Return one array of dosages (samples,) per ALT allele of `variant`. Polyploid calls are missing."""
        allele_count = len(variant.alleles)
        ploidy = variant.ploidy
        max_ploidy = ploidy.max()
        if max_ploidy > 2:
            removed_calls[CallFilter.POLYPLOID] += int(np.count_nonzero(ploidy > 2))
        if allele_count == 1:
            return [np.zeros(len(ploidy), np.float32)]
        if variant.layout == 1:  # its three probabilities may add up to less than 1
            probabilities = variant.probabilities
            with np.errstate(invalid="ignore"):
                return [
                    probabilities @ np.arange(3, dtype=np.float32) / (probabilities @ np.ones(3, np.float32))
                ]
        if allele_count == 2 and ploidy.min() == max_ploidy == 2 and not variant.is_phased:
            return [variant.alt_dosage]
        probabilities = variant.probabilities
        if variant.is_phased:
            dosages = compute_phased_dosages(probabilities, ploidy == 1, allele_count)
        else:
            dosages = compute_unphased_dosages(probabilities, ploidy == 1, allele_count)
        dosages[:, (ploidy == 0) | (ploidy > 2)] = np.nan
        return dosages
