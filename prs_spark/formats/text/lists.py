"""Reading a list of IDs. Lines are read independently, so none is dropped for its number of fields."""

import polars as pl

from prs_spark.errors import require
from prs_spark.formats.text.limits import validate_row_limit
from prs_spark.formats.text.streams import list_sheets, read_blocks, split_block_lines
from prs_spark.formats.text.table_source import LINE_COLUMN

_COMMENT_PATTERN = r'(^[\s"]*|\s)#([\s#].*)?$'  # but #12 is an ID


def read_list_lines(path: str, max_rows: int) -> tuple[str | None, pl.DataFrame]:
    """Return the sheet that contains the list (None for text), and its entries as the columns `line text`.

    Comments and blank lines are removed. More than `max_rows` lines are an error.
    """
    sheet_lines = [(sheet, _read_sheet(path, sheet, max_rows)) for sheet in list_sheets(path) or [None]]
    non_empty_sheet_lines = [(sheet, lines) for sheet, lines in sheet_lines if len(lines)]
    require(
        len(non_empty_sheet_lines) < 2,
        f"{path} has entries on several sheets "
        f"({', '.join(str(sheet) for sheet, _ in non_empty_sheet_lines)}). Put the entire list, and nothing "
        "else, on one sheet.",
    )
    return (non_empty_sheet_lines or sheet_lines)[0]


def _read_sheet(path: str, sheet: str | None, max_rows: int) -> pl.DataFrame:
    """Return the columns `line text`, without comments, blank lines, or duplicates within a block."""
    frames = []
    line_count = 0
    for block in read_blocks(path, sheet):
        validate_row_limit(path, line_count + block.count(b"\n"), max_rows)
        frame = split_block_lines(block).to_frame("text").with_row_index(LINE_COLUMN, line_count + 1)
        line_count += len(frame)
        # Concatenating two files leaves the second one's byte-order mark at the start of a line.
        text = pl.col("text").str.strip_chars_start("\ufeff").str.replace(_COMMENT_PATTERN, "")
        frame = frame.unique("text", keep="first", maintain_order=True)
        frames.append(frame.with_columns(text).filter(pl.col("text").str.contains(r'[^\s,;|"]')))
    return pl.concat(frames)
