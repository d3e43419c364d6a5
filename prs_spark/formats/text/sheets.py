"""Excel workbooks as tab-separated text. A sheet may have titles and notes, so it is parsed like text."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

from prs_spark.errors import require

_MAX_SHEETS = 200
_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit
# A workbook's XML compresses 5- to 20-fold, and needs far more memory than text.
_EXEMPT_XML_BYTES = 4 << 20
_MAX_XML_EXPANSION_RATIO = 50
_MAX_XML_BYTES = 1 << 30


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return "xl/workbook.xml" in archive.namelist()


def _open_workbook(path: str, raw_stream: IO[bytes]) -> Any:
    """Open the workbook read-only with openpyxl, after checking its decompressed size."""
    import openpyxl  # slow to import, and seldom needed

    with zipfile.ZipFile(raw_stream) as archive:
        xml_bytes = sum(member.file_size for member in archive.infolist())
    require(
        xml_bytes
        <= min(
            _MAX_XML_BYTES, _EXEMPT_XML_BYTES + _MAX_XML_EXPANSION_RATIO * raw_stream.seek(0, io.SEEK_END)
        ),
        f"{path} decompresses to over {_MAX_XML_EXPANSION_RATIO} times its size, or to over "
        f"{_MAX_XML_BYTES >> 30} GB. If it is the right file, save its table as CSV.",
    )
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        return openpyxl.load_workbook(raw_stream, read_only=True, data_only=True, keep_links=False)


def list_visible_sheets(path: str, raw: IO[bytes]) -> list[str]:
    """Return the names of the sheets that are not hidden."""
    with closing(_open_workbook(path, raw)) as workbook:
        require(
            len(workbook.worksheets) <= _MAX_SHEETS,
            f"{path} has over {_MAX_SHEETS} sheets. Save one as a separate file.",
        )
        return [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def iter_sheet_lines(path: str, raw: IO[bytes], sheet_name: str | None) -> Iterator[bytes]:
    """Yield a tab-separated line for each row of the sheet `sheet_name`, or of the first sheet if None."""
    with closing(_open_workbook(path, raw)) as workbook:
        sheet = workbook.worksheets[0] if sheet_name is None else workbook[sheet_name]
        sheet.reset_dimensions()  # some writers declare too few rows
        for row_number, row in enumerate(sheet.iter_rows(), 1):
            require(row_number <= _MAX_SHEET_ROWS, f"{path} has more rows than Excel allows. Save it again.")
            yield _format_tsv_line([_format_cell(cell) for cell in row])


def _format_cell(cell: Any) -> str:
    """Return the value of the openpyxl `cell` as text, with any leading zeros of its number format."""
    if cell.value is None:
        return ""
    if type(cell.value) not in (int, float):
        return str(cell.value)
    text = str(cell.value).removesuffix(".0")
    # The ID 007 may be stored as the number 7 with the format 000.
    return text.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else text


def _format_tsv_line(fields: list[str]) -> bytes:
    """Encode `fields` as one tab-separated line, with line breaks in them replaced by spaces."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", lineterminator="").writerow(fields)
    return buffer.getvalue().replace("\r", " ").replace("\n", " ").encode() + b"\n"
