"""Reading a reference genome from a FASTA file sequentially. No index is required or written."""

import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import polars as pl
from xopen import xopen

from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.sites import BUILD_BY_CHR1_LENGTH, HUMAN_AUTOSOME_COUNT, normalise_chromosomes
from prs_spark.formats.text.streams import open_raw

_CHUNK_BYTES = 8 << 20
_MAX_CONTIG_LENGTH = 1 << 30
_UPPERCASE_TABLE = bytes.maketrans(b"acgtn", b"ACGTN")
_MIN_CHECKED_SITES = 200
_MAX_MISMATCH_FRACTION = 0.05  # allows for masked bases and a revised chromosome MT


def read_contigs(
    path: str, autosome_count: int = HUMAN_AUTOSOME_COUNT
) -> Iterator[tuple[str | None, bytearray]]:
    """Yield the normalised chromosome name and the upper-case bases of each contig of the FASTA `path`."""
    with open_raw(path) as raw_stream, xopen(raw_stream, "rb", threads=0) as stream:
        header_line = stream.readline(_CHUNK_BYTES).lstrip(b"\xef\xbb\xbf")
        require(
            header_line.startswith(b">"),
            f"{path} is not a FASTA file: it does not start with >. Check --fasta.",
        )
        require(
            b"\r" not in header_line.rstrip(),
            f"{path} ends its lines with CR alone. Convert it with mac2unix.",
        )
        bases = bytearray()
        while chunk := stream.read(_CHUNK_BYTES) + stream.readline(_CHUNK_BYTES):
            continuation, *new_records = (b"\n" + chunk).split(b"\n>") if b">" in chunk else [chunk]
            bases += continuation.translate(_UPPERCASE_TABLE, b" \t\r\n")
            for record in new_records:
                yield _parse_contig_name(header_line, autosome_count), bases
                header_line, _, sequence_lines = record.partition(b"\n")
                bases = bytearray(sequence_lines.translate(_UPPERCASE_TABLE, b" \t\r\n"))
            require(
                len(bases) <= _MAX_CONTIG_LENGTH,
                f"{path} has a contig of over a billion bases. Check --fasta.",
            )
        yield _parse_contig_name(header_line, autosome_count), bases


def _parse_contig_name(header_line: bytes, autosome_count: int) -> str | None:
    """Return the normalised chromosome of a FASTA `header_line`, also for RefSeq's NC_000001.11 (chr1)."""
    name = pl.Series([header_line.lstrip(b">").decode(errors="replace")]).str.extract(r"^\s*(\S+)")
    name = name.str.replace(r"^NC_0000(\d\d)\.\d+$", "$1").replace("NC_012920.1", "MT")
    return normalise_chromosomes(name, autosome_count=autosome_count)[0]


class ReferenceGenome:
    """Random access to a FASTA file, which may be compressed or remote.

    Contigs are copied to an unnamed temporary file, only when bases are first requested and only up to the
    requested contig. An instance is pickled as its path.
    """

    def __init__(self, path: str, autosome_count: int = HUMAN_AUTOSOME_COUNT) -> None:
        self.path = path
        self.autosome_count = autosome_count
        self._unread_contigs = read_contigs(path, autosome_count)
        self._extents: dict[str | None, tuple[int, int]] = {}  # offset and length in the cache file
        self._cache_file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReferenceGenome, (self.path, self.autosome_count)

    def __del__(self) -> None:
        if self._cache_file:
            self._cache_file.close()

    def __call__(self, chrom: str, start: int, stop: int) -> str:
        """Return the bases from the 1-based `start` to the exclusive `stop`, or fewer at the contig's end."""
        if self._cache_file is None:
            require(
                files.exists(self.path),
                f"The reference {self.path} is needed to left-align indels, but no longer exists. Restore "
                "it, or give its new path with --fasta.",
            )
            self._cache_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the instance)
        while chrom not in self._extents and (contig := next(self._unread_contigs, None)):
            self._extents[contig[0]] = self._cache_file.tell(), self._cache_file.write(contig[1])
            self._cache_file.flush()
        offset, length = self._extents.get(chrom, (0, 0))
        base_count = max(0, min(stop, length + 1) - start)
        return os.pread(self._cache_file.fileno(), base_count, offset + start - 1).decode("latin-1")


def infer_fasta_build(path: str) -> str | None:
    """Return the build implied by the length of the first contig if it is chromosome 1, or else None."""
    name, bases = next(read_contigs(path))
    return BUILD_BY_CHR1_LENGTH.get(str(len(bases))) if name == "1" else None


def get_bases(bases: bytearray, positions: np.ndarray) -> np.ndarray:
    """Return the bases at the 1-based `positions` as uint8 ASCII codes, with N beyond the contig's end."""
    sequence = np.frombuffer(bases or b"N", np.uint8)
    selected_bases = np.where(positions <= len(bases), sequence.take(positions - 1, mode="clip"), ord("N"))
    return selected_bases.astype(np.uint8)


class ReferenceCheck:
    """A comparison of a FASTA file with the REF alleles of sites with `chrom`, `pos` and `other_allele`."""

    def __init__(self, path: str, sites_label: str, sites: pl.DataFrame, has_known_ref: bool = True) -> None:
        """Prepare to compare the FASTA `path` with `sites`, which error messages call `sites_label`.

        Without `has_known_ref`, a site also matches if the reference has its `effect_allele`.
        """
        self._path = path
        self._sites_label = sites_label
        self._allele_columns = ["other_allele"] if has_known_ref else ["other_allele", "effect_allele"]
        self._sites = sites.drop_nulls("pos").filter(
            pl.all_horizontal(pl.col(self._allele_columns).str.contains("^[ACGT]"))
        )
        self._compared_count = self._mismatch_count = 0

    def compare_contig(self, chrom: str | None, bases: bytearray) -> None:
        """Count the sites on `chrom`, and those whose REF allele does not start with the base in `bases`."""
        sites = self._sites.filter(pl.col("chrom").eq_missing(chrom))
        first_bases = [
            np.frombuffer(sites[name].str.head(1).str.join().item().encode(), np.uint8)
            for name in self._allele_columns
        ]
        self._compared_count += len(sites)
        is_mismatch = (get_bases(bases, sites["pos"].to_numpy()) != first_bases).all(axis=0)
        self._mismatch_count += int(is_mismatch.sum())

    def validate_totals(self) -> None:
        """Reject the FASTA if it has none of the sites' chromosomes, or if too many sites mismatch."""
        require(
            self._compared_count or self._sites.is_empty(),
            f"{self._path} has none of the chromosomes of {self._sites_label}. Give --fasta the complete "
            "reference genome.",
        )
        require(
            self._mismatch_count <= _MAX_MISMATCH_FRACTION * self._compared_count,
            f"{self._path} differs from the REF allele of {self._sites_label} at {self._mismatch_count:,} "
            f"of {self._compared_count:,} sites, so it is another genome build. Give --fasta the reference "
            "that the variants were called against.",
        )

    def validate_fasta(self, autosome_count: int) -> None:
        """Compare contigs in file order until enough sites have been checked, then validate the totals."""
        for chrom, bases in read_contigs(self._path, autosome_count):
            self.compare_contig(chrom, bases)
            if self._compared_count >= min(_MIN_CHECKED_SITES, len(self._sites)):
                break
        self.validate_totals()
