"""This module reads rows from XLSX. A cell becomes the text that would be typed to make it."""

import datetime
import re
import warnings
from collections.abc import Collection, Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

from burnish.core.errors import BurnishError, first_line, need, suggestion
from burnish.data.names import plain_name
from burnish.data.text import CHUNK, HEAD, Records, Rows, table_rows

# openpyxl gives two things as empty cells: a formula whose result was never stored, and a merged range.
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
_MERGED = re.compile(rb'<mergeCell ref="([A-Z]+\d+):[A-Z]+(\d+)"')


def sheet_rows(path: Path, name: str | None, wanted: Collection[str]) -> Rows:
    openpyxl = need("openpyxl", "data", "Reading XLSX")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")
            sheet = _choose(openpyxl.load_workbook(file, read_only=True, data_only=True), path, name, wanted)
            with sheet._get_source() as xml:
                merged = {openpyxl.utils.coordinate_to_tuple(top): last for top, last in _merged_ranges(xml, path)}
            yield from table_rows(_records(sheet, path, merged), wanted, margin=True)
    except BurnishError:
        raise
    except Exception as error:
        raise BurnishError(f"{path} cannot be read as XLSX: {first_line(error)}. Save it again, or as CSV.") from error


def _choose(book: Any, path: Path, name: str | None, wanted: Collection[str]) -> Any:
    """Return the named sheet, or else the only visible one that looks like a table of tasks."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # Some programs record them wrongly, which would lose rows.
    if name is not None:
        if name not in sheets:
            raise BurnishError(f"{path} has no sheet {name}.{suggestion(name, sheets)} It has: {', '.join(sheets)}.")
        return sheets[name]
    cells = {
        title: {plain_name(cell) for row in sheet.iter_rows(max_row=HEAD, values_only=True) for cell in row if cell}
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible"
    }
    fitting = [title for title in cells if cells[title] & set(wanted)] or [title for title in cells if cells[title]]
    if fitting[1:]:
        raise BurnishError(f"{path} has tasks on the sheets {', '.join(fitting)}. Name one: {path.name}@{fitting[0]}")
    return sheets[fitting[0]] if fitting else book.worksheets[0]


def _merged_ranges(xml: IO[bytes], path: Path) -> Iterator[tuple[str, int]]:
    """Yield the first cell and the last row of each merged range, and refuse a formula that has no stored result."""
    text = b""
    while chunk := xml.read(CHUNK):
        text = text[-(2**14) :] + chunk  # The overlap holds any formula, which has at most 8,192 characters.
        if b"<f" in text and (cell := _UNCOMPUTED.search(text)):
            raise BurnishError(
                f"{path}: the cell {cell[1].decode()} holds a formula that was never computed. Open the file in a "
                "spreadsheet and save it, or write the cell as text."
            )
        yield from ((top.decode(), int(last)) for top, last in _MERGED.findall(text))


def _records(sheet: Any, path: Path, merged: dict[tuple[int, int], int]) -> Records:
    """Yield each row's place and cells. A cell that is merged down several rows is copied into each nonempty one."""
    width = 0
    reaching: dict[int, tuple[int, str]] = {}  # This maps a column to its merged cell's last row and text.
    for number, row in enumerate(sheet.iter_rows(), 1):
        place, width = f"{path}, row {number}", max(width, len(row))
        cells = [_typed(cell, place) for cell in row] + [""] * (width - len(row))
        if merged and any(cells):
            begun = (at for at in range(width) if (number, at + 1) in merged)
            reaching |= {at: (merged[number, at + 1], cells[at]) for at in begun}
            for at, (last, text) in reaching.items():
                cells[at] = text if number <= last else cells[at]
        yield place, cells


def _typed(cell: Any, place: str) -> str:
    """Return the text that would be typed to make a cell. Errors, and dates that may be fractions, are refused."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        raise BurnishError(f"{place}: the cell {cell.coordinate} shows the error {value}. Mend its formula.")
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    form = re.sub(r'"[^"]*"|\[[^]]*]|[\\_*].', "", (cell.number_format or "").partition(";")[0])
    if isinstance(value, int | float):
        return _number(Decimal(value if isinstance(value, int) else f"{value:.15g}"), form)
    if isinstance(value, datetime.datetime):
        if not ("y" in form.lower() and "d" in form.lower()):
            raise BurnishError(
                f"{place}: the cell {cell.coordinate} holds the date {value:%Y-%m-%d}, which a spreadsheet makes of "
                "entries such as 1/2. Format the column as text, and type it again."
            )
        return str(value).removesuffix(" 00:00:00")
    return str(value) if "s" in form.lower() else str(value).removesuffix(":00")


def _number(value: Decimal, form: str) -> str:
    """Write a number with the zeros, separators and percent sign of its format, but never rounded."""
    if "?/" in form and abs((fraction := Fraction(value).limit_denominator(999)) - Fraction(value)) < 1e-12:
        return str(fraction)
    value = (100 * value if "%" in form else value).normalize()
    whole, _, part = ("" if re.search("[Ee][+-]", form) else form).partition(".")
    places = max(-int(value.as_tuple().exponent), part.count("0"))
    percent = "%" if "%" in form else ""
    if "," in whole:
        return f"{value:,.{places}f}{percent}"
    return f"{value:.{places}f}".zfill(whole.count("0") + places + bool(places)) + percent
