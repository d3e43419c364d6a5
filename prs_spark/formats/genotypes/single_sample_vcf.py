"""The reader for one sample's gVCF, all-sites VCF or variant-only VCF: its variants and reference calls.

Such a file has some 30 million short lines, so polars parses it. Through htslib, each line would take several
calls from Python.
"""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.genotypes.base import MAX_VARIANTS, flag_failed_filters, infer_sex_from_ploidy
from prs_spark.formats.genotypes.call_filters import (
    DEPTH_FIELDS,
    QUALITY_FIELDS,
    CallEvidence,
    CallRules,
    RemovedCalls,
    infer_sequenced_chromosomes,
    require_passing_record,
)
from prs_spark.formats.genotypes.field_concordance import FieldConcordanceCheck
from prs_spark.formats.genotypes.haploid_dosages import get_x_non_par_bounds
from prs_spark.formats.genotypes.reference_calls import (
    MISSING_REFERENCE_ADVICE,
    NON_REF_ALLELE_PATTERN,
    diagnose_from_calls,
)
from prs_spark.formats.genotypes.sample_variants import normalise_sample_variants
from prs_spark.formats.genotypes.vcf import VcfFile
from prs_spark.formats.sites import (
    HUMAN_AUTOSOME_COUNT,
    normalise_chromosomes,
    normalise_variant_ids,
    validate_chromosomes,
)
from prs_spark.kernels.genotype_codec import DOSAGE_SCALE, MISSING_DOSAGE, quantise_dosages
from prs_spark.prefetch import prefetch
from prs_spark.variants import intervals
from prs_spark.variants.normalisation import FetchBases

SAMPLE_VARIANTS_SCHEMA = pl.Schema(
    {"locus": pl.Int64, "ref": pl.String, "alt": pl.String, "id": pl.String, "dosage": pl.UInt8}
)

_VCF_COLUMNS = ["contig", "pos", "id", "ref", "alt", "qual", "filter", "info", "format", "call", "surplus"]
_NUMERIC_FIELDS = (*QUALITY_FIELDS, *DEPTH_FIELDS, "DS")
_BASES_PATTERN = "^[ACGTN]+$"
_MAX_INSPECTED_VARIANTS = 1 << 16


@dataclass(frozen=True)
class SequencedSample:
    """The variants and homozygous-reference intervals of one sample."""

    variants: pl.DataFrame  # `SAMPLE_VARIANTS_SCHEMA`, normalised and sorted by locus
    reference_bounds: np.ndarray  # the intervals in which any unlisted variant has a dosage of 0
    sex: int  # inferred from the ploidy on X; 0 if unknown
    file_type: str  # such as "gVCF", for the summary
    other_contig_record_count: int  # records outside the numbered chromosomes, X, Y and MT
    removed_calls: RemovedCalls  # a block of reference calls counts as one


@dataclass
class SingleSampleVcfReader:
    """A single-use reader that accumulates the records of one sample.

    With `fetch_bases`, reference calls are stored only as intervals, since their REF can be looked up.
    """

    rules: CallRules
    field_name: str | None
    fetch_bases: FetchBases | None
    build: str | None
    autosome_count: int = HUMAN_AUTOSOME_COUNT
    _removed_calls: RemovedCalls = field(default_factory=Counter)
    _heterozygous_deletions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # bounds
    _serialised_variants: list[bytes] = field(default_factory=list)  # compressed Arrow IPC frames
    _called_bounds: list[np.ndarray] = field(default_factory=list)
    _uncalled_bounds: list[np.ndarray] = field(default_factory=list)
    _format_keys: set[str] = field(default_factory=set)  # every FORMAT key seen so far
    _path_by_chromosome: dict[str, str] = field(default_factory=dict)
    # The numbers of haploid and diploid calls on X.
    _x_ploidy_counts: np.ndarray = field(default_factory=lambda: np.zeros((2, 1), int))
    _has_reference_blocks: bool = False
    _has_passing_record: bool = False
    _reference_record_count: int = 0
    _variant_count: int = 0
    _other_contig_record_count: int = 0

    def read_sample(self, files: Sequence[VcfFile]) -> SequencedSample:
        """Read one sample from `files`, of which no two may hold the same chromosome."""
        for file in files:
            concordance_check = FieldConcordanceCheck(file.path, "Name the right one with --field.")
            text_blocks = prefetch(file.iter_text_blocks())
            parsed_blocks = filter(len, map(partial(self._parse_records, file.path), text_blocks))
            for records in prefetch(map(partial(self._classify_calls, file.path), prefetch(parsed_blocks))):
                self._add_records(file.path, records, concordance_check)
            concordance_check.validate_totals()
        path = files[0].path
        require(
            self._serialised_variants,
            f"{path} holds no variants on a numbered chromosome, X, Y or MT. Exclude it.",
        )
        require_passing_record(path, self._has_passing_record or self.rules.keep_filtered)
        self.rules.validate_format_fields(path, self._format_keys)
        variants = pl.concat(map(pl.read_ipc, self._serialised_variants))
        self._serialised_variants = []
        variants, altered_bounds = normalise_sample_variants(variants, self.fetch_bases, self._removed_calls)
        self._uncalled_bounds.append(altered_bounds)
        called_bounds = intervals.union_intervals(self._called_bounds)
        file_type = "gVCF" if self._has_reference_blocks else "VCF of listed sites"
        # The gaps in a gVCF were not sequenced, so they are never taken as reference calls.
        if self.rules.absent_is_reference and not self._has_reference_blocks:
            file_type = "variant-only VCF"
            contigs = pl.Series([name for file in files for name in file.declared_contigs], dtype=pl.String)
            declared_chromosomes = set(normalise_chromosomes(contigs, autosome_count=self.autosome_count))
            called_bounds = intervals.get_chromosome_bounds(
                infer_sequenced_chromosomes(
                    set(self._path_by_chromosome), declared_chromosomes, len(variants)
                )
            )
        elif not self._reference_record_count:
            _require_reference_calls(path, variants)
        reference_bounds = intervals.subtract_intervals(
            called_bounds, intervals.union_intervals(self._uncalled_bounds)
        )
        sex = int(infer_sex_from_ploidy(*self._x_ploidy_counts)[0])
        return SequencedSample(
            variants, reference_bounds, sex, file_type, self._other_contig_record_count, +self._removed_calls
        )

    def _parse_records(self, path: str, block: bytes) -> pl.DataFrame:
        """Parse the VCF text `block`, and return its records on a numbered chromosome, X, Y or MT.

        The result has `_VCF_COLUMNS` as strings, and `chrom`, `number` (the integer position) and `locus`.
        """
        records = pl.read_csv(
            io.BytesIO(b"\n" + block),
            has_header=False,
            separator="\t",
            quote_char=None,
            encoding="utf8-lossy",  # annotators write Latin-1 into INFO
            schema=dict.fromkeys(_VCF_COLUMNS, pl.String),
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            raise_if_empty=False,
        )
        require(
            not records["contig"].str.starts_with("#CHROM").any(),
            f"{path} has a second header. Join VCFs with bcftools concat.",
        )
        records = records.filter(
            ~pl.col("contig").str.starts_with("#")
            & (pl.col("pos").is_not_null() | (pl.col("contig").str.strip_chars() != ""))
        )
        records = records.with_columns(
            chrom=normalise_chromosomes(records["contig"], autosome_count=self.autosome_count),
            number=pl.col("pos").cast(pl.Int64, strict=False),
        )
        is_complete = pl.all_horizontal(pl.col("number", "ref", "alt", "format", "call").is_not_null())
        has_surplus_field = (pl.col("surplus").str.strip_chars() != "").fill_null(False)
        malformed_records = records.filter(~is_complete | has_surplus_field)
        if len(malformed_records):
            raise InputError(
                f"{path} is truncated or is not valid VCF: the record at "
                f"{malformed_records['contig'][0][:40]}:{malformed_records['pos'][0]} is not the 10 fields "
                "of one sample, with tabs between them and an integer position. Correct it."
            )
        validate_chromosomes(path, records["contig"], records["number"], self.autosome_count)
        located_records = records.with_columns(
            locus=intervals.encode_locus(pl.col("chrom"), pl.col("number"))
        ).drop_nulls("locus")
        self._other_contig_record_count += len(records) - len(located_records)
        for chrom in located_records["chrom"].unique():
            require(
                self._path_by_chromosome.setdefault(chrom, path) == path,
                f"{self._path_by_chromosome[chrom]} and {path} both hold chromosome {chrom} of one sample. "
                "Exclude one file, or give the samples distinct names.",
            )
        return located_records

    def _build_field_expressions(self, path: str, records: pl.DataFrame) -> dict[str, pl.Expr]:
        """Return expressions that extract GT, FT, LEN and `_NUMERIC_FIELDS` by each record's FORMAT."""
        keys_by_format = {format_text: format_text.split(":") for format_text in records["format"].unique()}
        self._format_keys.update(*keys_by_format.values())
        require(
            all("GT" in keys for keys in keys_by_format.values()),
            f"{path} has records without GT. Call their genotypes first, or import one sample at a time.",
        )
        expressions = {}
        for name in ("GT", "FT", "LEN", *_NUMERIC_FIELDS):
            index_by_format = {
                format_text: keys.index(name) for format_text, keys in keys_by_format.items() if name in keys
            }
            field_index = pl.col("format").replace_strict(
                index_by_format, default=None, return_dtype=pl.Int64
            )
            text = (
                pl.col("call").list.get(field_index, null_on_oob=True)
                if index_by_format
                else pl.lit(None, pl.String)
            )
            expressions[name] = text.cast(pl.Float32, strict=False) if name in _NUMERIC_FIELDS else text
        return expressions

    def _classify_calls(self, path: str, records: pl.DataFrame) -> pl.DataFrame:
        """Parse and filter the call of each of `records`.

        Returns:
            `records` with further columns, including `first` and `second` (the allele indices), `ploidy`,
            `no_alt` (ALT is a placeholder), `good` (the call is present and passes the filters) and `stop`
            (the first locus after the record).
        """
        records = records.with_columns(
            pl.col("call").str.strip_chars_end().str.split(":"), failed=flag_failed_filters(records["filter"])
        )
        records = records.with_columns(**self._build_field_expressions(path, records))
        parsed_gt_by_text = {
            text: _parse_gt(path, text, records) for text in records["GT"].drop_nulls().unique()
        }
        distinct_alts = records["alt"].unique()
        placeholder_alts = distinct_alts.filter(
            distinct_alts.str.contains(rf"(?i)^(\.|{NON_REF_ALLELE_PATTERN})$")
        )
        end_position = pl.col("info").str.extract(r"(?:^|;)END=(\d+)").cast(pl.Int64, strict=False)
        # VCF 4.5 gives a block's length in LEN, and deprecates END.
        end_position = pl.coalesce(
            end_position, pl.col("number") + pl.col("LEN").cast(pl.Int64, strict=False) - 1
        )
        gt_columns = {}
        for index, name in enumerate(("first", "second", "ploidy")):
            value_by_text = {text: parsed_gt[index] for text, parsed_gt in parsed_gt_by_text.items()}
            gt_columns[name] = pl.col("GT").replace_strict(value_by_text, default=-1, return_dtype=pl.Int32)
        records = records.with_columns(
            **gt_columns,
            no_alt=pl.col("alt").is_in(placeholder_alts.implode()),
            end=pl.col("locus")
            + (end_position - pl.col("number") + 1).clip(
                0, (1 << intervals.POSITION_BITS) - pl.col("number")
            ),
            stop=pl.col("locus") + pl.col("ref").str.len_bytes(),
        )
        is_reference = (pl.col("first") == 0) & (pl.col("second") == 0)
        records = records.with_columns(
            is_reference=is_reference,
            is_called=(pl.min_horizontal("first", "second") >= 0) & (is_reference | ~pl.col("no_alt")),
            stop=pl.when("no_alt").then(pl.max_horizontal("end", "stop")).otherwise("stop"),
        )
        evidence = records.select(
            "is_called",
            "is_reference",
            quality=pl.coalesce(QUALITY_FIELDS),
            depth=pl.coalesce(DEPTH_FIELDS),
            is_imputed=pl.col("DS").is_not_null()
            | pl.col("GT").is_in([text for text in parsed_gt_by_text if "|" in text[1:]]).fill_null(False),
            is_polyploid=pl.col("ploidy") > 2,
            has_failed_filter="failed",
            has_failed_ft=flag_failed_filters(records["FT"]),
            is_hemizygous=self._find_hemizygous(records),
        )
        is_removed = self.rules.apply_filters(
            CallEvidence(**{column.name: column.to_numpy() for column in evidence}), self._removed_calls
        )
        return records.with_columns(good=pl.col("is_called") & ~pl.Series(is_removed))

    def _find_hemizygous(self, records: pl.DataFrame) -> pl.Series:
        """Flag the haploid calls within the REF of a heterozygous record, as Strelka writes them."""
        spanning_records = records.filter(
            pl.col("first") != pl.col("second"), pl.col("is_called"), pl.col("stop") > pl.col("locus") + 1
        )
        deletion_bounds = _compute_bounds(spanning_records.select("stop", locus=pl.col("locus") + 1))
        deletion_bounds = intervals.union_intervals([self._heterozygous_deletions, deletion_bounds])
        # Deletions that extend beyond the last record are carried over to the next block.
        carry_index = deletion_bounds.searchsorted(records["locus"][-1], "right") & ~1
        self._heterozygous_deletions = deletion_bounds[carry_index:]
        is_hemizygous = (records["ploidy"] == 1).to_numpy(writable=True)
        is_hemizygous[is_hemizygous] = intervals.contains_loci(
            deletion_bounds, records["locus"].to_numpy()[is_hemizygous]
        )
        return pl.Series(is_hemizygous)

    def _add_records(
        self, path: str, records: pl.DataFrame, concordance_check: FieldConcordanceCheck
    ) -> None:
        """Accumulate the variants, called intervals and ploidy counts of the classified `records`."""
        is_usable = pl.col("good")
        self._has_passing_record |= not records["failed"].all()
        non_par_records = records.filter(
            is_usable,
            pl.col("number").is_between(*get_x_non_par_bounds(self.build, in_every_build=True)),
            chrom="X",
        )
        self._x_ploidy_counts += [[(non_par_records["ploidy"] == ploidy).sum()] for ploidy in (1, 2)]
        self._called_bounds.append(_compute_bounds(records.filter(is_usable)))
        self._uncalled_bounds.append(_compute_bounds(records.filter(~is_usable)))

        reference_records = records.filter("no_alt")
        self._reference_record_count += len(reference_records)
        is_block = pl.col("stop") > pl.col("locus") + pl.col("ref").str.len_bytes()
        require(
            self.fetch_bases or reference_records.filter(is_block).is_empty(),
            f"{path} is a gVCF, whose reference blocks do not list their bases. Add --fasta, with the "
            "reference that it was called against.",
        )
        self._has_reference_blocks |= not reference_records.filter(
            is_block | (pl.col("alt") != ".")
        ).is_empty()
        frames = [self._explode_alt_alleles(path, records.filter(~pl.col("no_alt")), concordance_check)]
        # With a FASTA, one reference record is stored if the first block has no variant, since a cohort
        # needs at least one variant.
        if not self.fetch_bases or not self._serialised_variants:
            reference_records = (
                reference_records.head(int(frames[0].is_empty())) if self.fetch_bases else reference_records
            )
            dosage = pl.when(is_usable).then(0).otherwise(MISSING_DOSAGE)
            frames.append(
                reference_records.select(
                    "locus", pl.col("ref").str.to_uppercase(), alt=None, id="id", dosage=dosage
                )
            )
        variants = pl.concat(frame.cast(SAMPLE_VARIANTS_SCHEMA) for frame in frames).rechunk()
        self._variant_count += len(variants)
        require(
            self._variant_count <= MAX_VARIANTS // 10,
            f"{path} lists over {MAX_VARIANTS // 10:,} sites. Add --fasta.",
        )
        self._serialised_variants.append(
            _serialise_frame(variants.with_columns(normalise_variant_ids(variants["id"])))
        )

    def _explode_alt_alleles(
        self, path: str, records: pl.DataFrame, concordance_check: FieldConcordanceCheck
    ) -> pl.DataFrame:
        """Return `locus ref alt id dosage`, with one row per non-symbolic ALT allele of `records`."""
        alleles = records.select(
            *("contig", "pos", "locus", "id", "first", "second", "ploidy", "DS", "good", "stop", "end"),
            ref=pl.col("ref").str.to_uppercase(),
            alt=pl.col("alt").str.to_uppercase().str.split(","),
        )
        alt_count = pl.col("alt").list.len()
        if len(invalid_records := alleles.filter(pl.max_horizontal("first", "second") > alt_count)):
            raise InputError(
                f"{path}: the variant at {invalid_records['contig'][0]}:{invalid_records['pos'][0]} has a "
                "call of an allele that ALT does not list. Correct or remove it."
            )
        alleles = (
            alleles.with_row_index("record")
            .with_columns(allele=pl.int_ranges(1, alt_count + 1))
            .explode("alt", "allele")
        )
        copies = (pl.col("first") == pl.col("allele")).cast(pl.Float32) + (
            pl.col("second") == pl.col("allele")
        )
        alleles = alleles.with_columns(copies=copies, spelt=pl.col("alt").str.contains(_BASES_PATTERN))

        # If a call includes a symbolic allele such as * or <DEL>, its number of REF copies is unknown.
        called_symbolic_alleles = alleles.filter(~pl.col("spelt"), pl.col("copies") > 0)
        deletion_end = pl.when(pl.col("good") & pl.col("alt").str.starts_with("<DEL")).then("end")
        self._uncalled_bounds.append(
            _compute_bounds(
                called_symbolic_alleles.with_columns(stop=pl.max_horizontal("stop", deletion_end))
            )
        )
        is_usable = pl.col("good") & ~pl.col("record").is_in(called_symbolic_alleles["record"].implode())
        alleles = alleles.filter("spelt").with_columns(copies=pl.when(is_usable).then("copies"))
        return alleles.select(
            "locus", "ref", "alt", "id", dosage=self._encode_dosages(path, alleles, concordance_check)
        )

    def _encode_dosages(
        self, path: str, alleles: pl.DataFrame, concordance_check: FieldConcordanceCheck
    ) -> np.ndarray:
        """Return the dosage byte of each of `alleles`: from DS in a diploid, biallelic call, else from GT."""
        copies = alleles["copies"].to_numpy(writable=True)
        if self.field_name != "GT" and alleles["DS"].count():
            has_unambiguous_ds = (
                pl.col("copies").is_not_null() & (pl.col("ploidy") == 2) & pl.col("record").is_unique()
            )
            ds_values = (
                alleles.select(pl.when(has_unambiguous_ds).then("DS")).to_series().to_numpy(writable=True)
            )
            if self.field_name is None:
                concordance_check.compare_fields(
                    ("DS", "GT"),
                    ds_values[None],
                    copies[None],
                    f"{alleles['contig'][0]}:{alleles['pos'][0]} or later",
                    is_hard_call=True,
                )
            copies = np.where(np.isnan(ds_values), copies, ds_values)
        dosages = np.empty(len(alleles), np.uint8)
        require(
            quantise_dosages(copies, dosages),
            f"{path} holds a dosage outside 0 to 2. Correct or remove that variant.",
        )
        return dosages


def _serialise_frame(frame: pl.DataFrame) -> bytes:
    """Return `frame` as compressed Arrow IPC, so that its strings do not retain the entire text block."""
    return frame.write_ipc(None, compression="lz4", compat_level=pl.CompatLevel.oldest()).getvalue()


def _compute_bounds(records: pl.DataFrame) -> np.ndarray:
    """Return the bounds of the union of the intervals from `locus` to `stop` in `records`."""
    return intervals.merge_intervals(records["locus"].to_numpy(), records["stop"].to_numpy())


def _parse_gt(path: str, text: str, records: pl.DataFrame) -> tuple[int, int, int]:
    """Return the first allele, last allele and ploidy of the GT value `text`.

    An allele is -1 if it is missing or the call is polyploid. `records` only locates an invalid value.
    """
    alleles = text.strip().lstrip("|/").replace("|", "/").split("/")
    if all(allele == "." or (allele.isdecimal() and len(allele) < 9) for allele in alleles):
        first_allele, last_allele = (
            -1 if allele == "." or len(alleles) > 2 else int(allele) for allele in (alleles[0], alleles[-1])
        )
        return first_allele, last_allele, len(alleles)
    record_label = "{}:{}".format(*records.filter(GT=text).select("contig", "pos").row(0))
    raise InputError(
        f"{path} is not valid VCF: the GT at {record_label} is {text[:20]!r}. Correct or remove it."
    )


def _require_reference_calls(path: str, variants: pl.DataFrame) -> None:
    """Reject the file at `path` if its leading `variants` indicate a variant-only VCF."""
    dosages = variants["dosage"][:_MAX_INSPECTED_VARIANTS].to_numpy()
    copies = np.where(dosages == MISSING_DOSAGE, 0, dosages / DOSAGE_SCALE)
    site_ids = variants["locus"][:_MAX_INSPECTED_VARIANTS].rle_id().to_numpy()
    moment_sums = np.array([dosages != MISSING_DOSAGE, copies, copies**2])
    diagnosis = diagnose_from_calls(moment_sums, copies % 1 == 0, site_ids, 1)
    require(
        not diagnosis, f"{path} {diagnosis}. Scores need the reference calls too. {MISSING_REFERENCE_ADVICE}"
    )


def split_into_bins(sample: SequencedSample, bin_bits: int) -> Iterator[tuple[int, pl.DataFrame, np.ndarray]]:
    """Yield the index, variants and reference bounds of each non-empty bin of 2^`bin_bits` loci."""
    variant_bins = sample.variants["locus"].to_numpy() >> bin_bits
    bounds_by_bin = dict(intervals.split_by_region(sample.reference_bounds, bin_bits))
    for bin_index in sorted({*bounds_by_bin, *variant_bins[np.diff(variant_bins, prepend=-1) != 0].tolist()}):
        start, stop = variant_bins.searchsorted([bin_index, bin_index + 1]).tolist()
        yield (
            bin_index,
            sample.variants[start:stop],
            bounds_by_bin.get(bin_index, sample.reference_bounds[:0]),
        )
