"""Files with one row per sample, and matching their rows to a cohort's samples by ID."""

import re
from collections.abc import Iterable, Iterator
from statistics import median_low

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.text.arrow_tables import ArrowTable, open_arrow_table
from prs_spark.formats.text.limits import MAX_SAMPLE_ROWS
from prs_spark.formats.text.lists import read_list_lines
from prs_spark.formats.text.parsing import SEPARATORS, find_text_table, match_arrow_table
from prs_spark.formats.text.table_source import FORMULA_ESCAPE_PATTERN, LINE_COLUMN, TableSource
from prs_spark.formats.text.text_table import TextTable, split_fields

NO_FAMILY = "0"
MALE = 1
FEMALE = 2

_FID_HEADERS = ("fid", "id_1", "family_id", "familyid", "family")
_IID_HEADERS = (
    *("iid", "id_2", "individual_id", "sample_id", "sampleid", "sample", "id"),
    *("eid", "f_eid", "participant_eid", "person_id", "participant_id", "subject_id"),
)
_TITLE_WORDS = {"list", "of", "to", "for", "the", "with", "that", "who"}  # these occur only in titles

# A column of a sample list: true if a row's FID and IID were identified by position, without a header.
IS_POSITIONAL_COLUMN = "is_positional"

SampleListEntry = tuple[int, str | None, str | None, bool]  # line number, FID, IID, is_positional


def parse_sex_codes(text: pl.Series) -> pl.Series:
    """Return 1 for male, 2 for female, and null for any other value of `text`."""
    code_by_text = dict.fromkeys(["1", "M", "MALE", "MALES", "MAN", "MEN"], MALE)
    code_by_text |= dict.fromkeys(["2", "F", "FEMALE", "FEMALES", "WOMAN", "WOMEN"], FEMALE)
    return (
        text.str.to_uppercase()
        .str.strip_suffix(".0")
        .replace_strict(code_by_text, default=None, return_dtype=pl.Int32)
    )


def has_sample_id_column(column_names: list[str]) -> bool:
    """Return whether the normalised `column_names` include a column of sample IDs."""
    return any(name in column_names for name in (*_IID_HEADERS, "id_1"))


def find_id_columns(table: TableSource) -> dict[str, int]:
    """Return the column indices of `fid` and `iid`, where present. A single ID column is used as `iid`."""
    fid_index = table.find_column(*_FID_HEADERS)
    iid_index = table.find_column(*_IID_HEADERS)
    if iid_index is None and fid_index is not None:
        return {"iid": fid_index}
    return {name: index for name, index in {"fid": fid_index, "iid": iid_index}.items() if index is not None}


def normalise_sample_ids(path: str, frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with `NO_FAMILY` for every missing `fid`. Reject a row without an `iid`."""
    if frame["iid"].has_nulls():
        line_number = frame.filter(pl.col("iid").is_null())[LINE_COLUMN][0]
        raise InputError(
            f"{path}, line {line_number}: the sample ID is empty, or the line's fields are not separated as "
            "the header's are. Fix or remove the line."
        )
    return frame.with_columns(
        fid=pl.col("fid").fill_null(NO_FAMILY) if "fid" in frame.columns else pl.lit(NO_FAMILY)
    )


def validate_unique_samples(path: str, samples: pl.DataFrame) -> None:
    """Reject `samples`, which were read from `path`, if a pair of `fid` and `iid` occurs more than once."""
    duplicates = samples.filter(samples.select("fid", "iid").is_duplicated())
    if len(duplicates):
        raise InputError(
            f"{path} lists sample {duplicates['iid'][0]} (family {duplicates['fid'][0]}) more than once. "
            "Give each sample one row and a unique ID."
        )


def read_sample_list(path: str) -> pl.DataFrame:
    """Return the distinct samples in the list `path`, as the columns `fid iid is_positional`.

    Without a header, a line has only an IID, or starts with FID and IID. Any line may name a withdrawn
    participant, so an apparent title is not dropped: the entire line becomes an ID that matches no sample.
    """
    arrow_table = open_arrow_table(path)
    has_header, entries = _read_arrow_entries(arrow_table) if arrow_table else _read_text_entries(path)
    schema = {LINE_COLUMN: pl.Int64, "fid": pl.String, "iid": pl.String, IS_POSITIONAL_COLUMN: pl.Boolean}
    frame = pl.DataFrame(list(entries), schema, orient="row")
    require(
        has_header or len(frame), f"{path} lists no samples. Write one sample per line: IID, or FID and IID."
    )
    frame = frame.with_columns(
        pl.col("fid", "iid").replace("", None).str.replace(FORMULA_ESCAPE_PATTERN, "$1")
    )
    return (
        normalise_sample_ids(path, frame)
        .drop(LINE_COLUMN)
        .unique(["fid", "iid"], keep="first", maintain_order=True)
    )


def is_empty_list(path: str) -> bool:
    """Return whether `path` is a text file or workbook with only blank lines and comments."""
    return not open_arrow_table(path) and read_list_lines(path, MAX_SAMPLE_ROWS)[1].is_empty()


def _read_text_entries(path: str) -> tuple[bool, Iterable[SampleListEntry]]:
    """Return whether the list `path` has a header, and its entries."""
    sheet, lines = read_list_lines(path, MAX_SAMPLE_ROWS)
    table = find_text_table(path, sheet, _is_list_header, None)
    if table and (table.has_consistent_width or not _is_ambiguous_header(table.normalised_names)):
        return True, _parse_entries_with_header(table, lines)
    return False, _parse_headerless_entries(path, lines.rows())


def _read_arrow_entries(source: ArrowTable) -> tuple[bool, Iterable[SampleListEntry]]:
    """Return whether `source` has a header, and its entries. Without one, the IDs are the first columns."""
    table = match_arrow_table(source, _is_list_header, lambda _: True)
    if table is None:
        return False, []
    if not table.has_header:
        frame = table.read({str(index): index for index in range(min(len(table.first_fields), 2))})
        return False, (_build_entry(line, list(filter(None, ids))) for line, *ids in frame.iter_rows())
    ids = find_id_columns(table)
    # The other columns distinguish a row without an ID, which is an error, from an empty row.
    other_indices = {
        str(index): index for index in range(len(table.first_fields)) if index not in ids.values()
    }
    entries = (
        frame.select(LINE_COLUMN, "fid" if "fid" in ids else pl.lit(None).alias("fid"), "iid", pl.lit(False))
        for frame in table.iter_chunks(
            ids | other_indices, max_rows=MAX_SAMPLE_ROWS, typed_columns=other_indices
        )
    )
    return True, pl.concat(entries).iter_rows()


def _is_list_header(column_names: list[str]) -> bool:
    """Return whether the normalised `column_names` are the header of a sample list rather than a title."""
    return "iid" in column_names or (
        has_sample_id_column(column_names[:2]) and not _TITLE_WORDS & set(column_names)
    )


def _is_ambiguous_header(column_names: list[str]) -> bool:
    """Return whether `column_names` match a header only through "sample" or "id", which titles also use."""
    has_only_id_words = set(column_names) <= {"sample", "id", "ids"}
    unambiguous_headers = {*_IID_HEADERS, "id_1"} - {"sample", "id"}
    return not has_only_id_words and not set(column_names) & unambiguous_headers


def _split_list_line(line: str) -> list[str]:
    """Split `line` into its non-empty fields, at the first of `SEPARATORS` that it contains."""
    for separator in SEPARATORS[:-1]:
        if separator in line:
            fields = [field for field in split_fields(line, separator) if field]
            # If the separator only pads the line, the IDs are separated by whitespace.
            if len(fields) == 1 and _is_fid_iid_pair(fields[0].split()):
                return fields[0].split()
            return fields
    return split_fields(line, " ")


def _is_fid_iid_pair(fields: list[str]) -> bool:
    """Return whether `fields` certainly start with FID and IID: the first is 0, or equals the second."""
    return len(fields) > 1 and fields[0] in (fields[1], NO_FAMILY)


def _build_entry(line_number: int, fields: list[str]) -> SampleListEntry:
    """Build an entry from the first two of `fields` as FID and IID, or from a single field as IID."""
    if len(fields) > 1:
        return line_number, fields[0], fields[1], True
    return line_number, None, "".join(fields), False


def _parse_headerless_entries(path: str, lines: list[tuple[int, str]]) -> Iterator[SampleListEntry]:
    """Yield an entry for each (line number, text) in `lines`. An apparent title becomes a single IID.

    Reject a line that seems to list several samples, as its fields differ only in their digits.
    """
    leading_rows = [_split_list_line(text) for _, text in lines[:1000]]
    median_width = median_low(map(len, leading_rows)) if len(leading_rows) > 1 else 1
    # Two words are usually FID and IID, but may be a title if the first line differs from the others.
    is_first_line_distinct = len(lines) > 1 and (
        median_width != 2 or lines[1][0] > lines[0][0] + 1 or all(map(_is_fid_iid_pair, leading_rows[1:]))
    )
    for line_number, text in lines:
        fields = _split_list_line(text)
        may_be_heading = (
            is_first_line_distinct and line_number == lines[0][0] and not _is_title(leading_rows[1])
        )
        is_unusually_wide = len(fields) > 2 and len(fields) != median_width and len(lines) > 1
        if (
            (may_be_heading or is_unusually_wide)
            and not _is_fid_iid_pair(fields)
            and len(fields) > 1
            and _is_title(fields)
        ):
            yield _build_entry(line_number, [" ".join(fields)])
        elif len(fields) in (1, median_width) or _is_fid_iid_pair(fields):
            yield _build_entry(line_number, fields)
        else:
            id_formats = {re.sub(r"\d+", "0", field) for field in fields}
            is_fam_row = len(fields) == 6 and fields[4] in ("0", "1", "2")
            require(
                len(fields) <= 2 or len(id_formats) > 1 or is_fam_row,
                f"{path}, line {line_number}: this seems to list several samples. Write one sample per line.",
            )
            yield _build_entry(line_number, fields)


def _is_title(fields: list[str]) -> bool:
    """Return whether `fields` look like a title. Read as FID and IID, 'Table 1' would select sample 1."""
    return re.match(r"#|[A-Z][a-z]+:? (\d{1,4}\b(?! \S*\d)|[a-z]{2,}\b)", " ".join(fields)) is not None


def _parse_entries_with_header(table: TextTable, lines: pl.DataFrame) -> Iterator[SampleListEntry]:
    """Yield an entry for each row of `lines` (`line text`), using the ID columns of `table`'s header."""
    id_indices = find_id_columns(table)
    header_line_number = len(table.preamble) + 1
    for line_number, text in lines.iter_rows():
        separator = table.separator if table.separator in text else " "
        fields = split_fields(text, separator)
        if (
            line_number == header_line_number
            or [field.lstrip("\ufeff") for field in fields] == table.first_fields
        ):
            continue
        if line_number < header_line_number:  # a title, unless lists were concatenated or sorted
            fields = _split_list_line(text)
            if len(fields) == 1 or _is_fid_iid_pair(fields):
                yield _build_entry(line_number, fields)
            elif not _is_title(fields):
                yield _build_entry(line_number, fields if len(fields) == 2 else [" ".join(fields)])
        elif len(table.first_fields) == 1 or (separator == " " and len(fields) == 1):
            yield _build_entry(line_number, _split_list_line(text))
        else:
            # With whitespace as the separator, an extra or missing field shifts all later fields.
            require(
                separator != " " or len(fields) == len(table.first_fields) or max(id_indices.values()) < 2,
                f"{table.path}, line {line_number}: expected {len(table.first_fields)} fields, as on line "
                f"{header_line_number}. Fix that line.",
            )
            ids = {name: fields[index] for name, index in id_indices.items() if index < len(fields)}
            yield line_number, ids.get("fid"), ids.get("iid"), False


def _validate_positional_ids(
    path: str, inexact_rows: pl.DataFrame, listed_samples: pl.DataFrame, samples: pl.DataFrame
) -> None:
    """Reject a line whose first field was read as a FID, but is the IID of a sample that no line selects.

    `inexact_rows` are the headerless rows of `listed_samples` that match none of `samples` in both FID and
    IID. The FID column of `samples` is named `family`.
    """
    fid = pl.col("fid")
    iids = samples["iid"].implode()
    is_relative = fid.is_in(samples["family"].implode()) & ~pl.col("iid").is_in(iids)  # of a known family
    ambiguous_rows = inexact_rows.filter(
        fid != NO_FAMILY, fid.is_in(iids), ~fid.is_in(listed_samples["iid"].implode()), ~is_relative
    )
    if len(ambiguous_rows):
        first_field, second_field = ambiguous_rows.select("fid", "iid").row(0)
        raise InputError(
            f"{path}: the line that starts with {first_field} and {second_field} is ambiguous, because "
            f"{first_field} is a sample's IID and stands in the position of the FID. Write one sample per "
            "line, or add a header that names the columns, such as FID IID."
        )


def locate_samples(path: str, listed_samples: pl.DataFrame, samples: pl.DataFrame) -> np.ndarray:
    """Return, for each row of `listed_samples`, its row index in `samples`, or -1 if it has no match.

    IIDs must be equal, and so must FIDs where both sides have one. IDs are compared in Unicode NFC.
    """
    normalised_ids = pl.col("fid", "iid").cast(pl.String).str.normalize("NFC")
    listed_ids = listed_samples.select(normalised_ids).with_row_index("listed")
    sample_ids = samples.select(normalised_ids).rename({"fid": "family"}).with_row_index("found")
    exact_matches = listed_ids.join(sample_ids, left_on=["fid", "iid"], right_on=["family", "iid"])
    inexact_rows = listed_ids.join(exact_matches, "listed", how="anti")
    if IS_POSITIONAL_COLUMN in listed_samples.columns:
        is_positional = listed_samples[IS_POSITIONAL_COLUMN].gather(inexact_rows["listed"])
        _validate_positional_ids(path, inexact_rows.filter(is_positional), listed_ids, sample_ids)
    iid_matches = pl.concat(
        [
            inexact_rows.filter(pl.col("fid") == NO_FAMILY).join(sample_ids.drop("family"), "iid"),
            inexact_rows.join(sample_ids.filter(pl.col("family") == NO_FAMILY).drop("family"), "iid"),
        ]
    ).join(exact_matches, "found", how="anti")
    ambiguous_matches = iid_matches.filter(pl.col("listed").is_duplicated() | pl.col("found").is_duplicated())
    if len(ambiguous_matches):
        raise InputError(
            f"{path}: the IID {ambiguous_matches['iid'][0]} occurs in several families. Give FID and IID on "
            "both sides."
        )
    sample_indices = np.full(len(listed_samples), -1)
    for matches in (exact_matches, iid_matches):
        sample_indices[matches["listed"].to_numpy()] = matches["found"].to_numpy()
    return sample_indices


def locate_samples_or_raise(
    path: str,
    listed_samples: pl.DataFrame,
    samples: pl.DataFrame,
    samples_label: str = "the cohort",
    advice: str = "",
) -> np.ndarray:
    """Return the indices of `locate_samples`, but raise if no listed sample matches.

    The error message calls `samples` by `samples_label`, and ends with `advice`.
    """
    sample_indices = locate_samples(path, listed_samples, samples)
    require(len(listed_samples), f"{path} lists no samples. Write one sample per line.")
    listed_example, expected_example = (
        f"{ids['fid'][0]} {ids['iid'][0]}".removeprefix(f"{NO_FAMILY} ") for ids in (listed_samples, samples)
    )
    require(
        (sample_indices >= 0).any(),
        f"None of the samples in {path} is in {samples_label}: the file has IDs such as '{listed_example}', "
        f"and {samples_label} '{expected_example}'. Use its IDs.{advice}",
    )
    return sample_indices
