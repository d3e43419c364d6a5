"""Lifting positions over to another genome build, with a UCSC chain file."""

import os
import re
from typing import TextIO

import numpy as np
import polars as pl

from prs_spark import temporary
from prs_spark.errors import InputError, require
from prs_spark.formats.sites import BUILD_BY_CHR1_LENGTH, normalise_chromosomes, recognise_build
from prs_spark.formats.text.limits import validate_row_limit
from prs_spark.formats.text.streams import read_lines

COMPLEMENT = {"A": "T", "C": "G", "G": "C", "T": "A"}
_REPEAT_LENGTH = 100  # the maximum distance in bases between an indel and the equivalent gap in a chain
_MAX_LINES = 5_000_000  # chains between human builds have under a million
_HEADER_PATTERN = re.compile(
    r"chain \S+ ([!-~]+) (\d{1,10}) \+ (\d{1,10}) (\d{1,10}) "
    r"([!-~]+) (\d{1,10}) [+-] (\d{1,10}) (\d{1,10})( \S+)?",
    re.ASCII,
)
_SEGMENT_PATTERN = re.compile(r"(\d{1,10})(?: (\d{1,10}) (\d{1,10}))?", re.ASCII)


def _write_validated_copy(path: str, output: TextIO) -> list[list[str]]:
    """Write the chains of `path` to `output` in canonical form, and return the fields of their headers.

    Reject the file unless the segments and gaps of each chain sum to the spans in its header.
    """
    headers: list[list[str]] = []
    remaining_bases: list[int] = []  # of the current chain, on the source and the target
    for line_number, line in enumerate(read_lines(path), 1):
        validate_row_limit(path, line_number, _MAX_LINES)
        fields = line.split(None, 13)
        if not fields or fields[0].startswith("#"):
            continue
        text = " ".join(fields)
        if not remaining_bases and (header := _HEADER_PATTERN.fullmatch(text)):
            # The contig size, start and stop, on the source and on the target.
            spans = [list(map(int, header.group(2, 3, 4))), list(map(int, header.group(6, 7, 8)))]
            is_valid = all(start <= stop <= size < 1 << 31 for size, start, stop in spans)
            remaining_bases = [stop - start for _, start, stop in spans]
            headers.append(fields)
            output.write(f"chain 0 {' '.join(fields[2:12])} {len(headers)}\n")
        elif remaining_bases and (segment := _SEGMENT_PATTERN.fullmatch(text)):
            size, *gaps = (int(value) for value in segment.groups("0"))
            remaining_bases = [span - size - gap for span, gap in zip(remaining_bases, gaps, strict=True)]
            is_last_segment = len(fields) == 1
            is_valid = remaining_bases == [0, 0] if is_last_segment else min(remaining_bases) >= 0
            remaining_bases = [] if is_last_segment else remaining_bases
            output.write("\t".join(fields) + ("\n\n" if is_last_segment else "\n"))
        elif not headers and line_number < 10 and fields[0] != "chain":  # a title
            continue
        else:
            is_valid = False
        if not is_valid:
            require(headers, _format_not_chain_message(path))
            raise InputError(f"{path} is a corrupt chain file, at line {line_number}. Download it again.")
    require(headers, _format_not_chain_message(path))
    require(not remaining_bases, f"{path} is a truncated chain file. Download it again.")
    return headers


def _format_not_chain_message(path: str) -> str:
    return f"{path} is not a UCSC chain file. Give one such as hg19ToHg38.over.chain.gz."


def _infer_build(headers: list[list[str]], contig_field_index: int) -> str | None:
    """Return the build that the length of chromosome 1 in the chain `headers` identifies, or None.

    In a header, the contig's length follows its name, which is at `contig_field_index`.
    """
    for fields in headers:
        if fields[contig_field_index] in ("1", "chr1"):
            return BUILD_BY_CHR1_LENGTH.get(fields[contig_field_index + 1])
    return None


class LiftoverChain:
    """A validated chain file, with its source and target builds where they can be inferred."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        from liftover import ChainFile  # imported lazily: it loads an HTTP client, which slows startup

        self.path = os.path.expanduser(file)
        # The library does not validate its input, so it reads a validated copy.
        with temporary.temporary_directory() as directory:
            copy_path = os.path.join(directory, "checked.chain")
            with open(copy_path, "w", encoding="utf-8") as output:
                headers = _write_validated_copy(self.path, output)
            self._chains = ChainFile(copy_path, one_based=True)
        # Infer the builds from the length of chromosome 1, or else from a file name such as hg19ToHg38.
        name_match = re.match(r"(\w+?)_?to_?(\w+)", os.path.basename(self.path), re.IGNORECASE)
        source_name, target_name = name_match.groups() if name_match else (None, None)
        self.source_build = _infer_build(headers, contig_field_index=2) or recognise_build(source_name)
        self.target_build = _infer_build(headers, contig_field_index=7) or recognise_build(target_name)
        contigs = pl.Series(sorted({fields[2] for fields in headers}))
        self._contig_by_chromosome = dict(zip(normalise_chromosomes(contigs), contigs, strict=True))

    def is_lift_needed(self, path: str, build: str | None) -> bool:
        """Return whether the file `path`, which is on `build`, must be lifted over.

        The result is False if `build` is the chain's target. A build that is neither its source nor its
        target is an error.
        """
        require(
            build is None or self.source_build is None or build in (self.source_build, self.target_build),
            f"{path} is on {build}, but {self.path} lifts from {self.source_build}. Give the chain from "
            f"{build}.",
        )
        return build is None or build != self.target_build

    def _find_build_differences(self, sites: pl.DataFrame) -> pl.Series:
        """Return a mask of the indels in `sites` at which the two builds differ.

        They differ if the chain has a gap within the indel's alleles, or a gap of the indel's length within
        `_REPEAT_LENGTH` bases. A gap shows as a change in the shift from source to target position.
        """
        allele_lengths = pl.col("effect_allele", "other_allele").str.len_bytes()
        indels = sites.with_row_index("index").select(
            "index",
            "chrom",
            "pos",
            long=pl.max_horizontal(allele_lengths),
            short=pl.min_horizontal(allele_lengths),
        )
        indels = indels.filter(
            pl.col("long") > pl.col("short"), pl.col("chrom").is_in(list(self._contig_by_chromosome))
        )
        builds_differ = np.zeros(len(sites), bool)
        for index, chrom, pos, long_length, short_length in indels.drop_nulls().iter_rows():
            chain = self._chains[self._contig_by_chromosome[chrom]]
            probe_positions = (
                pos,
                pos + long_length,
                max(1, pos - _REPEAT_LENGTH),
                pos + long_length + _REPEAT_LENGTH,
            )
            shifts = [
                hits[0][1] - position if len(hits := chain[position]) == 1 else None
                for position in probe_positions
            ]
            gap_lengths = {abs(shift - (shifts[0] or 0)) for shift in shifts if shift is not None}
            builds_differ[index] = shifts[1] != shifts[0] or long_length - short_length in gap_lengths
        return pl.Series(builds_differ)

    def lift_sites(self, sites: pl.DataFrame) -> pl.DataFrame:
        """Return the normalised `sites` at their target positions, with the reason in `unlifted` on failure.

        On a reversed segment, a SNP's alleles are complemented. An indel there would need the reference
        sequence, so it is not lifted. Neither is an indel in which the two builds differ: its REF and ALT are
        swapped, which its alleles do not show.
        """
        hits_by_site = (
            self._chains[self._contig_by_chromosome[chrom]][pos]
            if pos and chrom in self._contig_by_chromosome
            else ()
            for chrom, pos in zip(sites["chrom"], sites["pos"], strict=True)
        )
        schema = {"contig": pl.String, "pos": pl.Int32, "strand": pl.String}
        target_positions = pl.DataFrame(
            [hits[0] if len(hits) == 1 else (None,) * 3 for hits in hits_by_site], schema, orient="row"
        )
        chrom = normalise_chromosomes(target_positions["contig"])
        is_reversed = (target_positions["strand"] == "-").fill_null(False)
        alleles = pl.col("effect_allele", "other_allele")
        is_snp = pl.all_horizontal(alleles.is_null() | alleles.is_in(list(COMPLEMENT)))
        unlifted_reason = (
            pl.when(pl.col("pos").is_null())
            .then(None)
            .when(target_positions["pos"].is_null() | (chrom != sites["chrom"]))
            .then(pl.lit("not lifted over"))
            .when(is_reversed & ~is_snp)
            .then(pl.lit("indel on a reversed segment"))
            .when(self._find_build_differences(sites))
            .then(pl.lit("indel in which the builds differ"))
        )
        is_lifted = pl.col("unlifted").is_null()
        return sites.with_columns(unlifted=unlifted_reason).with_columns(
            pl.when(is_lifted & is_reversed).then(alleles.replace(COMPLEMENT)).otherwise(alleles).name.keep(),
            pos=pl.when(is_lifted).then(target_positions["pos"]).otherwise("pos"),
        )
