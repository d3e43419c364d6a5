"""Reading summary statistics from text, Parquet or a DataFrame into a common set of columns."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import polars as pl

from prs_spark.errors import InputError
from prs_spark.formats.sites import (
    HUMAN_AUTOSOME_COUNT,
    normalise_alleles,
    normalise_sites,
    parse_positional_ids,
    validate_chromosomes,
)
from prs_spark.formats.sumstats.columns import is_sumstats_header, resolve_dialect_and_columns
from prs_spark.formats.sumstats.dialects import SumstatsDialect
from prs_spark.formats.sumstats.study_metadata import StudyMetadata, read_study_metadata
from prs_spark.formats.text.arrow_tables import open_arrow_table
from prs_spark.formats.text.parsing import (
    LIST_SEPARATOR_PATTERN,
    MISSING_TOKENS,
    find_table,
    guess_header_line,
    is_missing,
    parse_numbers,
)
from prs_spark.formats.text.table_source import (
    LINE_COLUMN,
    TableSource,
    format_as_text,
    normalise_column_name,
)

SITE_FIELDS = ["chrom", "pos", "id", "effect_allele", "other_allele"]
COUNT_FIELDS = ["n", "n_cases", "n_controls", "n_effective", "n_half"]
STATISTIC_FIELDS = ["beta", "odds_ratio", "se", "z", "p", "neg_log10_p", "ci_lower", "ci_upper", "info"]
FREQUENCY_FIELDS = ["frequency", "frequency_cases", "frequency_controls"]

_CHECK_ONLY_FIELDS = ["second_beta", "chisq"]  # output only if the file has them
_NUMERIC_FIELDS = [
    *COUNT_FIELDS,
    *STATISTIC_FIELDS,
    *FREQUENCY_FIELDS,
    *_CHECK_ONLY_FIELDS,
    "log10_p",
    "count",
    "pos",
]

UNPARSABLE_NUMBER_REASON = "unreadable number"
RAGGED_ROW_REASON = "wrong number of fields"

# A row needs one field of each group. If one is valid, unparsable values in the others are ignored.
_EFFECT_FIELDS = ["beta", "odds_ratio", "z"]
_PRECISION_FIELDS = ["se", "z", "p", "neg_log10_p", "log10_p", "ci_lower", "ci_upper"]

_FIELD_BY_VCF_KEY = {
    "ES": "beta",
    "SE": "se",
    "LP": "neg_log10_p",
    "AF": "frequency",
    "SS": "n",
    "NS": "n",
    "EZ": "z",
    "SI": "info",
    "NC": "n_cases",
    "ID": "id",
}
_UNHARMONISED_CODES = ["9", "14", "15", "16", "17", "18"]


@dataclass
class UnparsableValues:
    """The first occurrence and the count of the non-numeric values in one numeric column."""

    first_line_number: int
    first_value: str
    row_count: int = 0


@dataclass(frozen=True)
class SumstatsFile:
    """An opened file of summary statistics: its dialect, the column of each field, and its metadata."""

    path: str
    header: list[str]
    dialect: SumstatsDialect
    column_indices: dict[str, int]
    study_metadata: StudyMetadata
    _table: TableSource
    unparsable_by_field: dict[str, UnparsableValues] = field(default_factory=dict)  # in the rows read so far
    autosome_count: int = HUMAN_AUTOSOME_COUNT

    @staticmethod
    def open(path: str, column_overrides: Mapping[str, str]) -> "SumstatsFile":
        """Read the header of `path` and identify its dialect and columns, applying `--column` overrides."""
        table: TableSource | None
        if arrow_table := open_arrow_table(path):
            table = replace(arrow_table, first_row_line=1)
        else:
            override_names = {normalise_column_name(column) for column in column_overrides.values() if column}
            table = find_table(
                path,
                lambda names: (
                    is_sumstats_header(names) or (len(override_names) > 1 and override_names <= set(names))
                ),
            )
            if table is None:
                raise InputError(
                    f"{path} has no header of summary statistics (it starts '{guess_header_line(path)}'). "
                    "Add one, or name its columns, as in --column id=SNP --column effect_allele=A1 --column "
                    "beta=B --column se=S"
                )
        dialect, column_indices = resolve_dialect_and_columns(path, table.first_fields, column_overrides)
        study_metadata = read_study_metadata(path, table.first_fields, table.preamble, column_indices)
        return SumstatsFile(path, table.first_fields, dialect, column_indices, study_metadata, table)

    @property
    def is_log_odds(self) -> bool:
        """Whether the header implies that effects are log odds."""
        return any(
            re.fullmatch(self.dialect.log_odds_marker or "$^", normalise_column_name(name))
            for name in self.header
        )

    def get_column_name(self, field_name: str) -> str:
        """Return the file's column name for `field_name`, or `field_name` itself if it has no column."""
        return (
            self.header[self.column_indices[field_name]] if field_name in self.column_indices else field_name
        )

    def iter_chunks(self, has_user_sample_size: bool = False) -> Iterator[pl.DataFrame]:
        """Yield rows with normalised sites, Float64 statistics, `line`, and an exclusion `reason` or null.

        With `has_user_sample_size`, an unparsable sample size does not exclude a row.
        """
        self.unparsable_by_field.clear()
        for frame in self._table.iter_unvalidated_chunks(self.column_indices, typed_columns=_NUMERIC_FIELDS):
            frame = self._derive_missing_alleles(_unpack_vcf(frame) if "format" in frame.columns else frame)
            check_fields = [name for name in _CHECK_ONLY_FIELDS if name in frame.columns]
            numbers_by_field = {
                name: parse_numbers(frame[name], is_count=name in COUNT_FIELDS)
                if name in frame.columns
                else pl.repeat(None, len(frame), dtype=pl.Float64, eager=True)
                for name in [
                    *COUNT_FIELDS,
                    *STATISTIC_FIELDS,
                    *FREQUENCY_FIELDS,
                    *check_fields,
                    "log10_p",
                    "count",
                ]
            }
            normalised_rows = normalise_sites(frame, self.dialect.code_25, self.autosome_count)
            if "chrom" in frame.columns:
                validate_chromosomes(self.path, frame["chrom"], normalised_rows["pos"], self.autosome_count)
            is_unparsable = self._flag_unparsable_rows(
                frame, numbers_by_field, normalised_rows["pos"], has_user_sample_size
            )
            if "p" in frame.columns:
                numbers_by_field["neg_log10_p"] = numbers_by_field["neg_log10_p"].fill_null(
                    _parse_neg_log10_p(frame["p"], numbers_by_field["p"])
                )
            frame = normalised_rows.with_columns(**numbers_by_field, unreadable=is_unparsable)
            yield frame.select(
                LINE_COLUMN,
                *(
                    name
                    for name in [
                        *SITE_FIELDS,
                        *COUNT_FIELDS,
                        *STATISTIC_FIELDS,
                        *FREQUENCY_FIELDS,
                        *check_fields,
                    ]
                    if name not in ("pos", "neg_log10_p", "frequency")
                ),
                pos=pl.col("pos") + int(self.study_metadata.is_zero_based),
                neg_log10_p=pl.coalesce("neg_log10_p", -pl.col("log10_p")),
                frequency=pl.coalesce("frequency", pl.col("count") / (2 * pl.col("n"))),
                reason=_build_exclusion_reason(frame.columns),
            )

    def _flag_unparsable_rows(
        self,
        frame: pl.DataFrame,
        numbers_by_field: dict[str, pl.Series],
        pos: pl.Series,
        has_user_sample_size: bool,
    ) -> pl.Expr:
        """Return an expression that is true where an unparsable value leaves a row without a required field.

        All unparsable values are counted in `unparsable_by_field`, whether or not they exclude a row.
        """
        if "pos" in frame.columns and pos.has_nulls():
            numbers_by_field = numbers_by_field | {"pos": parse_numbers(frame["pos"], is_count=True)}
        unparsable_masks = {}
        for name, values in numbers_by_field.items():
            if name in frame.columns and values.null_count() > frame[name].null_count():
                mask = values.is_null() & ~is_missing(frame[name]) & ~frame["ragged"]
                if mask.any():
                    unparsable_masks[name] = mask
                    line_number, value = frame.select(LINE_COLUMN, format_as_text(frame[name])).row(
                        mask.arg_true()[0]
                    )
                    record = self.unparsable_by_field.setdefault(
                        name, UnparsableValues(line_number, value[:40])
                    )
                    record.row_count += int(mask.sum())
        is_excluded = pl.lit(False)
        for field_group in (
            ["pos"],
            _EFFECT_FIELDS,
            _PRECISION_FIELDS,
            [] if has_user_sample_size else COUNT_FIELDS,
        ):
            if group_masks := [unparsable_masks[name] for name in field_group if name in unparsable_masks]:
                lacks_all_fields = pl.all_horizontal(numbers_by_field[name].is_null() for name in field_group)
                is_excluded |= pl.any_horizontal(group_masks) & lacks_all_fields
        return is_excluded

    def _derive_missing_alleles(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Add the allele columns that the file lacks, from chrom:pos:ref:alt, REF and ALT, or the ID."""
        if "variant" in frame.columns:
            variant_parts = (
                frame["variant"]
                .str.split_exact(":", 3)
                .struct.rename_fields(["chrom", "pos", "other_allele", "effect_allele"])
            )
            return frame.with_columns(variant_parts.struct.unnest())
        if "other_allele" in frame.columns or not ({"ref", "id"} & set(frame.columns)):
            return frame
        allele_pair = (
            frame.select(first="ref", second="alt")
            if "ref" in frame.columns
            else parse_positional_ids(frame["id"])
        )
        effect_allele = normalise_alleles(frame["effect_allele"])
        first_allele = normalise_alleles(allele_pair["first"])
        second_allele = normalise_alleles(allele_pair["second"])
        is_among_second = (
            pl.lit(second_allele)
            .str.replace_all(LIST_SEPARATOR_PATTERN, ",")
            .str.split(",")
            .list.contains(effect_allele)
        )
        return frame.with_columns(
            other_allele=pl.when(effect_allele == first_allele)
            .then(second_allele)
            .when(is_among_second)
            .then(first_allele)
        )


def _unpack_vcf(frame: pl.DataFrame) -> pl.DataFrame:
    """Split the `trait` column of a GWAS-VCF into fields.

    Absent keys are omitted from a row, so each row is split according to its FORMAT.
    """
    trait_values = pl.col("trait").str.split(":")
    format_strings = frame["format"].drop_nulls().unique().to_list()
    columns = {}
    for name in dict.fromkeys(_FIELD_BY_VCF_KEY.values()):
        index_by_format = {}
        for format_string in format_strings:
            for index, key in enumerate(format_string.split(":")):
                if _FIELD_BY_VCF_KEY.get(key) == name:
                    index_by_format[format_string] = index
        if index_by_format:
            value_index = pl.col("format").replace_strict(
                index_by_format, default=None, return_dtype=pl.Int64
            )
            columns[name] = trait_values.list.get(value_index, null_on_oob=True)
    vcf_id = pl.when(pl.col("id") != ".").then("id")
    columns["id"] = pl.coalesce(vcf_id, columns.get("id"), pl.col("annotations").str.extract(r"RSID=([^;]+)"))
    return frame.with_columns(**columns)


def _parse_neg_log10_p(text: pl.Series, p: pl.Series) -> pl.Series:
    """Return -log10 of `p`, or null for a P of 0.

    Where P is too small for a double, the result is computed from the mantissa and exponent in `text`.
    """
    neg_log10_p = -p.log10()
    if (may_underflow := (p < 1e-300).fill_null(False)).any():
        parts = (
            format_as_text(text.filter(may_underflow))
            .str.replace(",", ".")
            .str.extract_groups(r"^([\d.]+)[eE](-\d+)$")
            .struct.unnest()
        )
        mantissa, exponent = parts.cast(pl.Float64, strict=False).get_columns()
        neg_log10_p = neg_log10_p.scatter(may_underflow.arg_true(), -(mantissa.log10() + exponent))
    return neg_log10_p.set(~neg_log10_p.is_finite().fill_null(True), None)


def _build_exclusion_reason(column_names: list[str]) -> pl.Expr:
    """Return an expression for the first exclusion reason that applies to a row, or null.

    Rules that require a column outside `column_names` are skipped.
    """
    effect_allele = pl.col("effect_allele")
    other_allele = pl.col("other_allele")
    # Each rule is the column that it requires, the reason, and the condition. Every frame has LINE_COLUMN.
    rules = [
        ("ragged", RAGGED_ROW_REASON, pl.col("ragged")),
        (
            "test",
            "not an additive test",
            ~pl.col("test").str.to_uppercase().str.contains(r"^ADD(-WGR.*|-CONDTL)?$"),
        ),
        (
            "error",
            "test failed",
            ~pl.col("error").str.to_uppercase().is_in(MISSING_TOKENS) & ~pl.col("error").str.contains("="),
        ),
        ("converged", "test failed", pl.col("converged") == "0"),
        ("hm_code", "not harmonised", pl.col("hm_code").is_in(_UNHARMONISED_CODES)),
        (LINE_COLUMN, UNPARSABLE_NUMBER_REASON, pl.col("unreadable")),
        (LINE_COLUMN, "no effect", pl.coalesce("beta", "odds_ratio", "z").is_null()),
        (LINE_COLUMN, "no effect allele", effect_allele.is_null()),
        (
            LINE_COLUMN,
            "no position or ID",
            (pl.col("chrom").is_null() | pl.col("pos").is_null()) & pl.col("id").is_null(),
        ),
        (LINE_COLUMN, "both alleles the same", effect_allele == other_allele),
        (
            LINE_COLUMN,
            "several alleles in one row",
            effect_allele.str.contains("[,;|/]") | other_allele.str.contains("[,;|/]"),
        ),
    ]
    return pl.coalesce(
        pl.when(condition).then(pl.lit(reason))
        for required_column, reason, condition in rules
        if required_column in column_names
    )
