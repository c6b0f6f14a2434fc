"""A table as people save it, read as text with its row numbers."""

import codecs
import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demur.system.errors import DemurError
from demur.system.files import restore_text

TABLE_ENDINGS = (".csv", ".tsv", ".xlsx")
_HEADER_SEARCH_ROWS = 30
_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Sheet:
    """The cells below a header.

    Args:
        header: the column names, tidied by `tidy_name`.
        rows: each row that is not empty, by its number in a spreadsheet program. One may be longer than the header.
        titles: the column names as they are written.
    """

    header: list[str]
    rows: dict[int, list[str]]
    titles: list[str]

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows.values()]

    def title(self, index: int) -> str:
        """What to call a column in a message."""
        title = " ".join(self.titles[index].split())
        return f'"{title}"' if title else f"column {index + 1}"


def tidy_name(name: str) -> str:
    """ "Patient ID", "patient-id" and "PatientID" are all "patient_id"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def read_sheet(path: Path, is_header: Callable[[list[str]], bool], expected: str) -> Sheet:
    """Read CSV, TSV or xlsx from its header down.

    Args:
        is_header: tells the header from a title above it, and with that the right delimiter or worksheet.
        expected: what the header must have, for the error when none is found.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DemurError(f"{path} could not be read: {error.strerror}") from error
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise DemurError(f"{path} is in Excel's old format or has a password; save it as xlsx or CSV")

    workbook = content.startswith(b"PK\x03\x04")
    found = [
        (sum(map(bool, row)), grid, index)
        for grid in (_worksheets(content, path) if workbook else _delimited(content, path))
        for index, row in enumerate(grid[:_HEADER_SEARCH_ROWS])
        if is_header([tidy_name(cell) for cell in row])
    ]
    if not found:
        raise DemurError(f"{path} has no header row with {expected}; add one")
    width, grid, index = max(found, key=lambda candidate: candidate[0])
    if workbook and any(other is not grid and cells > 1 for cells, other, _ in found):
        raise DemurError(f"{path} has such a table on several sheets; join them, or save the one to use by itself")
    header = [tidy_name(cell) for cell in grid[index]]
    below = enumerate(grid[index + 1 :], start=index + 2)
    rows = {number: row + [""] * (len(header) - len(row)) for number, row in below if any(row)}
    for number, row in rows.items():
        swallowed = (line for cell in row if "\n" in cell for line in cell.splitlines()[1:])
        if not workbook and any(max(map(line.count, _DELIMITERS)) >= width - 1 for line in swallowed):
            raise DemurError(f"{path}, row {number}: a quotation mark is left open, and hides later rows; remove it")
    return Sheet(header, rows, grid[index])


def _delimited(content: bytes, path: Path) -> Iterator[list[list[str]]]:
    text = _decode(content, path)
    for delimiter in _DELIMITERS:
        if delimiter != "," and delimiter not in text:
            continue
        try:
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            yield [[restore_text(cell.strip()) for cell in row] for row in rows]
        except csv.Error as error:
            raise DemurError(f"{path} is not a valid CSV file ({error}); look for a stray quotation mark") from error


def _decode(content: bytes, path: Path) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if utf16 else ("utf-8-sig", "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise DemurError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")


def _worksheets(content: bytes, path: Path) -> list[list[list[str]]]:
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
        return [_grid(sheet) for sheet in workbook.worksheets]
    except Exception as error:  # zip, XML and openpyxl each have their own
        raise DemurError(f"{path} is not a readable xlsx workbook; save it again, or as CSV") from error


def _grid(sheet: Any) -> list[list[str]]:
    """A cell that is merged over several rows, as a patient's over both knees, holds for each of them."""
    grid = [[_cell_text(cell) for cell in row] for row in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:
        for row in grid[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    return grid


def _cell_text(cell: Any) -> str:
    """What the cell shows: the number 7 in the format 000 is "007"."""
    value = cell.value
    if isinstance(value, float) and abs(value) >= 1e15:  # Excel keeps 15 digits, so the rest are lost
        return f"{value:.14E}"
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value).strip()
