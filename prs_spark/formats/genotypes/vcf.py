"""The reader for VCF and BCF files, through htslib."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, count, islice, repeat
from typing import Any

import cyvcf2
import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats import files
from prs_spark.formats.genotypes import vcf_limits
from prs_spark.formats.genotypes.base import LISTING_SCHEMA, GenotypeFile, RecordRange, flag_failed_filters
from prs_spark.formats.genotypes.call_filters import DEPTH_FIELDS, QUALITY_FIELDS, CallRules, RemovedCalls
from prs_spark.formats.genotypes.haploid_dosages import (
    HaploidDosageScaler,
    PloidyObservation,
    get_x_non_par_bounds,
)
from prs_spark.formats.genotypes.vcf_fields import GENOTYPE_FIELDS, CallFilterContext, VcfRecordDecoder
from prs_spark.formats.samples import NO_FAMILY
from prs_spark.formats.sites import BUILD_BY_CHR1_LENGTH, recognise_build
from prs_spark.kernels.genotype_matrix import PackedGenotypes

warnings.filterwarnings("ignore", "no intervals found")  # cyvcf2, on a declared contig without records

BGZF_EOF_MARKER = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_MAX_UNDECLARED_CONTIGS = 5000  # declaring each costs htslib a pass over the header
_GVCF_RECORD_PATTERN = rb"(?i)[\t,]<(NON_REF|\*|X)>\t|\t\.\t[^\t]*\t[^\t]*\t([^\t]*;)?END="
_LISTING_WITH_FILTER_SCHEMA = pl.Schema([*LISTING_SCHEMA.items(), ("filter", pl.String)])


def infer_build_from_header(header: str) -> str | None:
    """Return the genome build from the length of chromosome 1 in `header`, or else its assembly name."""
    if length_match := re.search(r"##contig=<ID=(?:chr)?1,[^>\n]{0,999}length=(\d+)", header):
        return BUILD_BY_CHR1_LENGTH.get(length_match[1])
    assembly_match = re.search(r"##contig=<[^>\n]{0,999}assembly=\"?([\w./]+)", header)
    return recognise_build(assembly_match[1]) if assembly_match else None


def _has_complete_ending(path: str) -> bool:
    """Return whether the file at `path` ends with a complete call or, if bgzipped, with the EOF marker.

    htslib reports no error when a file is truncated between BGZF blocks, or inside its last call.
    """
    first_bytes = files.read_range(path, 0, 14)
    last_bytes = files.read_range(path, max(0, files.get_size(path) - 1024), 1024)
    if first_bytes.startswith(b"##") and not last_bytes.endswith(b"\n"):
        return re.search(rb"\t(\S*[/|]\S*\t[^\s/|]*|\S*[/|:,])$", last_bytes) is None
    return first_bytes[12:] != b"BC" or last_bytes.endswith(BGZF_EOF_MARKER)


def _enumerate_selected_records(
    records: Iterator[Any], selection: Iterable[bool]
) -> Iterator[tuple[int, Any]]:
    """Yield the line index and record of each line that `selection` flags.

    Errors on other lines are ignored: they may be empty lines, which htslib rejects.
    """
    for line_index, is_selected in enumerate(selection):
        if not is_selected:
            with suppress(Exception):
                next(records)
        elif (record := next(records, None)) is None:
            return
        else:
            yield line_index, record


def _format_alt(record: Any) -> str:
    """Return the comma-separated ALT alleles of `record`, with `<*>` for a reference block without any."""
    if alt_alleles := record.ALT:
        return ",".join(alt_alleles)
    end_position = str(record.INFO.get("END"))
    return "<*>" if end_position.isdigit() and int(end_position) >= record.POS + len(record.REF) else ""


class VcfFile(GenotypeFile):
    """A reader of a VCF or BCF file. Several tasks can share it only if it has an up-to-date index."""

    needs_single_contig_reads = True
    has_known_ref = True

    def __init__(self, path: str, field: str | None, rules: CallRules) -> None:
        require(
            field in (None, *GENOTYPE_FIELDS),
            f"--field {field} is unknown. Use one of {', '.join(GENOTYPE_FIELDS)}.",
        )
        self.path = path
        self.size_bytes = files.get_size(path)
        self._field = field
        self._rules = rules
        self._blanks_are_reference = False
        # An index older than its file may describe an earlier version of it.
        # A remote file's index is not found here, so such a file is never split.
        index_paths = [path + suffix for suffix in (".csi", ".tbi") if os.path.exists(path + suffix)]
        self.is_splittable = bool(index_paths) and all(
            os.path.getmtime(index_path) >= os.path.getmtime(path) for index_path in index_paths
        )
        self._haploid_scaler = HaploidDosageScaler(path)
        vcf_limits.validate_header(path)
        require(_has_complete_ending(path), f"{path} is truncated. Copy or download it again.")
        with self._open(start_only=True) as reader:
            header = reader.raw_header
            self._sample_count = len(reader.samples)
            self.first_sample_names: list[str] = reader.samples[:2]
        self.build = infer_build_from_header(header)
        # Only short names are stored, since thousands of decoy contigs would be pickled with every file.
        self.declared_contigs = re.findall(r"##contig=<ID=([^,>\n]{1,5})[,>]", header)
        numeric_fields = re.findall(r"##FORMAT=<ID=(\w+),[^>\n]*Type=(?:Integer|Float)", header)
        self._numeric_fields = set(numeric_fields) & {*QUALITY_FIELDS, *DEPTH_FIELDS}
        self._has_phred_gp = re.search(r"(?i)##FORMAT=<ID=GP,[^\n]*phred", header) is not None
        self._reads_ds = field in (None, "DS") and "##FORMAT=<ID=DS," in header

    @contextmanager
    def _open(self, start_only: bool = False, **reader_options: Any) -> Iterator[Any]:
        """Open a cyvcf2 reader and convert its errors. `start_only` limits a remote fetch to the start."""
        cyvcf2.cyvcf2.set_htslib_log_level(0)
        try:
            with (
                files.open_local_copy(
                    self.path, [(0, vcf_limits.MAX_HEADER_BYTES)] if start_only else None
                ) as local_path,
                closing(cyvcf2.VCF(local_path, **reader_options)) as reader,
            ):
                if self.contigs and not self.is_splittable:
                    self._declare_contigs(reader)
                yield reader
        except InputError:
            raise
        except Exception as error:  # cyvcf2 raises the base class `Exception`
            raise InputError(
                f"{self.path} is truncated or is not valid VCF or BCF ({error}). Check it with bcftools view."
            ) from error

    def _declare_contigs(self, reader: Any) -> None:
        """Add the listed contigs that the file's header omits to the header of `reader`.

        Otherwise cyvcf2 misses a parsing error in the first record of an undeclared contig, and crashes.
        """
        undeclared_contigs = set(self.contigs) - set(
            re.findall(r"##contig=<ID=([^,>\n]+)", reader.raw_header)
        )
        require(
            len(undeclared_contigs) <= _MAX_UNDECLARED_CONTIGS,
            f"{self.path} has {len(undeclared_contigs):,} contigs that its header lacks. Index it with "
            "tabix.",
        )
        for contig in undeclared_contigs:
            reader.add_to_header(f"##contig=<ID={contig}>")

    def read_samples(self) -> pl.DataFrame:
        with self._open(start_only=True) as reader:
            require(reader.samples, f"{self.path} has no samples. Give a VCF with genotypes.")
            return pl.DataFrame({"fid": NO_FAMILY, "iid": reader.samples}).with_columns(
                sex=pl.lit(None, pl.Int32)
            )

    def is_gvcf(self) -> bool:
        """Return whether the first records of this single-sample file include a gVCF record."""
        return re.search(_GVCF_RECORD_PATTERN, next(self.iter_text_blocks(), b"")) is not None

    def iter_text_blocks(self) -> Iterator[bytes]:
        """Yield the records as VCF text, in blocks of complete lines of several megabytes."""
        if not self.path.lower().endswith(".bcf"):
            yield from vcf_limits.iter_record_blocks(self.path)
            return
        with self._open() as reader:
            while block := "".join(map(str, islice(reader, 100_000))):
                yield block.encode()

    def list_regions(self) -> list[str | None]:
        if not self.is_splittable:
            return [None]
        with self._open() as reader:
            return [name for name in reader.seqnames if next(reader(name), None) is not None]

    def list_records(self, region: str | None) -> pl.DataFrame:
        """Validate and list the records of `region`. A record's `locator` is its line index in the region."""
        self._rules.validate_format_fields(self.path, self._numeric_fields)
        # The tool that built an index has parsed every record, so only the first needs validation.
        scan_result = vcf_limits.validate_records(
            self.path, self._sample_count, only_first=region is not None
        )
        self.contigs = [contig.decode() for contig in scan_result.contigs]
        selection = (
            region is not None or line_index not in scan_result.empty_line_indices for line_index in count()
        )
        with self._open(samples=[]) as reader:
            records = reader if region is None else reader(region)
            rows = self._iter_listing_rows(_enumerate_selected_records(records, selection))
            frames = [_LISTING_WITH_FILTER_SCHEMA.to_frame()]
            while chunk := list(islice(rows, 100_000)):
                frames.append(pl.DataFrame(chunk, _LISTING_WITH_FILTER_SCHEMA, orient="row"))
        listing = pl.concat(frames)
        return listing.with_columns(failed=flag_failed_filters(listing["filter"])).drop("filter")

    def _iter_listing_rows(self, records: Iterator[tuple[int, Any]]) -> Iterator[tuple[Any, ...]]:
        """Yield a listing row per record. Raise `InputError` if their text is far larger than the file."""
        remaining_bytes = (64 << 20) + 20 * files.get_size(self.path)
        for line_index, record in records:
            row = (
                record.CHROM,
                record.POS,
                record.ID,
                record.REF,
                _format_alt(record),
                line_index,
                record.FILTER,
            )
            remaining_bytes -= len(row[0]) + len(row[2] or "") + len(row[3]) + len(row[4]) + len(row[6] or "")
            if remaining_bytes < 0:
                raise vcf_limits.build_expansion_error(self.path)
            yield row

    def _create_decoder(self, reader: Any, removed_calls: RemovedCalls | None = None) -> VcfRecordDecoder:
        """Return a decoder for the records of `reader`, which counts filtered calls in `removed_calls`."""
        filter_context = CallFilterContext(
            self._rules,
            self._numeric_fields,
            self._blanks_are_reference,
            self.autosome_count,
            Counter() if removed_calls is None else removed_calls,
        )
        field_names = [self._field] if self._field else list(GENOTYPE_FIELDS)
        if self._has_phred_gp and not self._field:
            field_names.remove("GP")
        return VcfRecordDecoder(self.path, reader.samples, field_names, self._haploid_scaler, filter_context)

    def _iter_records(self, reader: Any, records: RecordRange) -> Iterator[Any]:
        """Return an iterator over the cyvcf2 records that `records` selects.

        If the file is indexed, `records` must include every record at its first position.
        """
        first_locator = int(records.locators[0])
        selection = np.zeros(int(records.locators[-1]) - first_locator + 1, bool)
        selection[records.locators - first_locator] = True
        if self.is_splittable:
            region_records = reader(f"{records.contig}:{max(records.first_pos, 1)}-{records.last_pos}")
            selected_records = _enumerate_selected_records(
                (record for record in region_records if records.first_pos <= record.POS), selection
            )
        else:
            selected_records = _enumerate_selected_records(
                reader, chain(repeat(False, first_locator), selection)
            )
        return (record for _, record in selected_records)

    def infer_sex(self, chrom: str, records: RecordRange, reported_sex: np.ndarray) -> np.ndarray:
        if chrom != "X" and not self._reads_ds:
            return np.zeros_like(reported_sex)
        with self._open() as reader:
            observations = self._iter_ploidy_observations(chrom, reader, records)
            return self._haploid_scaler.infer_scale_and_sex(
                chrom, observations, reported_sex, self.build, reader.samples
            )

    def _iter_ploidy_observations(
        self, chrom: str, reader: Any, records: RecordRange
    ) -> Iterator[PloidyObservation]:
        """Yield the position, GT and DS of each record. DS is omitted in the pseudo-autosomal regions."""
        decoder = self._create_decoder(reader)
        non_par_start, non_par_end = get_x_non_par_bounds(self.build, in_every_build=False)
        for record in self._iter_records(reader, records):
            has_relevant_ds = (
                self._reads_ds
                and "DS" in record.FORMAT
                and (chrom != "X" or non_par_start <= record.POS <= non_par_end)
            )
            yield (
                record.POS,
                decoder.read_calls(record),
                decoder.read_numeric_field(record, "DS").T if has_relevant_ds else None,
            )

    def inspect_fields(self, records: RecordRange) -> dict[str, str]:
        """Describe the genotype fields and haploid scales in use, from the first `records`.

        With --absent-is-reference, this also decides whether `./.` means 0/0: it does unless `records` have
        more 0/0 calls than missing ones.
        """
        field_names: set[str] = set()
        reference_call_count = missing_call_count = 0
        # Only the start of a remote file is fetched, and it may end inside a record.
        with suppress(InputError), self._open(start_only=True) as reader:
            decoder = self._create_decoder(reader)
            for record in self._iter_records(reader, records):
                field_names.update(decoder.get_readable_fields(record)[:1])
                if self._rules.absent_is_reference and (calls := decoder.read_calls(record)) is not None:
                    reference_call_count += int((calls.max(axis=1) == 0).sum())
                    missing_call_count += int((calls.max(axis=1) < 0).sum())
        field_summary = {"field": ", ".join(sorted(field_names, key=GENOTYPE_FIELDS.index)) or "unknown"}
        if self._rules.absent_is_reference:
            self._blanks_are_reference = reference_call_count <= missing_call_count
            field_summary["./."] = (
                "0/0, as in a merge" if self._blanks_are_reference else "missing, since the file states 0/0"
            )
        for chrom, max_dosage in self._haploid_scaler.max_dosage_by_chromosome.items():
            summary_key = "male X" if chrom == "X" else chrom
            field_summary[summary_key] = "DS from 0 to 1, doubled" if max_dosage == 1 else "DS from 0 to 2"
        return field_summary

    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        return self._encode_dosages(
            self._iter_dosages(records, removed_calls), self._sample_count, rows_per_chunk
        )

    def _iter_dosages(self, records: RecordRange, removed_calls: RemovedCalls) -> Iterator[np.ndarray]:
        with self._open() as reader:
            decoder = self._create_decoder(reader, removed_calls)
            yield from decoder.iter_dosages(self._iter_records(reader, records))
