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

from demur.errors import DemurError

TABLE_ENDINGS = (".csv", ".tsv", ".xlsx")
_HEADER_SEARCH_ROWS = 30


@dataclass(frozen=True)
class Sheet:
    """The cells below a header.

    Args:
        header: the column names, tidied by `tidy_name`.
        rows: each row that is not empty, by its number in a spreadsheet program. One may be longer than the header.
    """

    header: list[str]
    rows: dict[int, list[str]]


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

    best: tuple[int, list[list[str]], int] | None = None
    for grid in _worksheets(content, path) if content.startswith(b"PK\x03\x04") else _delimited(content, path):
        for index, row in enumerate(grid[:_HEADER_SEARCH_ROWS]):
            width = sum(map(bool, row))
            if (best is None or width > best[0]) and is_header([tidy_name(cell) for cell in row]):
                best = (width, grid, index)
    if best is None:
        raise DemurError(f"{path} has no header row with {expected}; add one")
    _, grid, index = best
    header = [tidy_name(cell) for cell in grid[index]]
    rows = enumerate(grid[index + 1 :], start=index + 2)
    return Sheet(header, {number: row + [""] * (len(header) - len(row)) for number, row in rows if any(row)})


def _delimited(content: bytes, path: Path) -> Iterator[list[list[str]]]:
    text = _decode(content, path)
    for delimiter in ",;\t":
        if delimiter != "," and delimiter not in text:
            continue
        try:
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            yield [[cell.strip() for cell in row] for row in rows]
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
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
        return [[[_cell_text(cell) for cell in row] for row in sheet.iter_rows()] for sheet in workbook.worksheets]
    except Exception as error:  # zip, XML and openpyxl each have their own
        raise DemurError(f"{path} is not a readable xlsx workbook; save it again, or as CSV") from error


def _cell_text(cell: Any) -> str:
    """What the cell shows: the number 7 in the format 000 is "007"."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value).strip()
