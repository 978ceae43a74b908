"""Rows from CSV, TSV and plain text. Every cell stays the text that was typed."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from burnish.core.errors import BadTask, BurnishError
from burnish.core.references import suffix_of
from burnish.data.bad_rows import Doubtful
from burnish.data.files import LARGEST_ROW, TOO_LARGE, excerpt, open_text
from burnish.data.names import TableRow, plain_name

HEAD = 40  # the rows among which the header is sought
_SAMPLE = 2**16
_NO_DELIMITER = "\x1f"
_FORCED_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is kept from dropping zeros
_TOTAL = re.compile(r"\W*(grand )?totals?\W*(\d[\W\d]*)", re.IGNORECASE)


def text_rows(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A table; or, from a .txt file that has no header, a prompt for each line."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    with open_text(path) as file:
        start = file.read(_SAMPLE)
        file.seek(0)
        declared = re.match(r'"?sep=(.)"?[,;\t ]*\n', start, re.IGNORECASE)
        dialect, headed = _dialect(start[declared.end() :] if declared else start, declared and declared[1], wanted)
        lines = _lines(file, path)
        if suffix_of(path) == ".txt" and not headed:
            prompts = (line.strip().lstrip("\ufeff") for line in lines)
            yield from ((f"{path}, line {number}", text) for number, text in enumerate(prompts, 1) if text)
        else:
            skipped = len(list(itertools.islice(lines, bool(declared))))
            yield from table_rows(_records(lines, dialect, skipped, path), wanted)


def table_rows(
    records: Iterator[tuple[str, list[str]]], wanted: Collection[str], margin: bool = False
) -> Iterator[tuple[str, Any]]:
    """The rows below the header, less empty ones and its repeats. With `margin`, cells beyond it are only notes."""
    records = (record for record in records if any(map(str.strip, record[1])))
    head = list(itertools.islice(records, HEAD))
    if not head:
        return
    first, _ = _find_header([cells for _, cells in head], wanted)
    where, header = head[first]
    names = [plain_name(cell) for cell in header]
    while not names[-1]:
        names.pop()
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BurnishError(f"{where}: two columns are called {twice[0]}. Rename one.")
    for place, cells in head[:first]:
        if _filled(cells) >= _filled(header):
            yield (
                place,
                Doubtful(f"this row is above the header ({where}). Move it below if it is a task, or remove it."),
            )
    needed = max((index + 1 for index, name in enumerate(names) if name in wanted), default=1)
    for (place, cells), following in itertools.pairwise(itertools.chain(head[first + 1 :], records, [("", [])])):
        if len(cells) != len(names):
            if not margin and (len(cells) < needed or _filled(cells[len(names) :])):
                count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
                fault = BadTask(
                    f"this row has {count}, but the header has {len(names)}. It ends with {excerpt(cells[-1])}. Put "
                    "double quotes around a cell that holds the delimiter or a line break, and remove lines that are "
                    "not tasks."
                )
                yield place, fault
                continue
            cells = [*cells, *[""] * len(names)][: len(names)]
            if not _filled(cells):
                continue
        if cells[-1] != header[len(names) - 1] or list(map(plain_name, cells)) != names:
            row = TableRow(zip(names, cells, strict=True))
            row.pop("", None)  # a column with no name is an index, or a margin
            if not following[0] and _TOTAL.fullmatch(" ".join(cells)):
                yield place, Doubtful("this may be a row of totals. Remove it, or if it is a task, move it up.", row)
            else:
                yield place, row


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: Sequence[list[str]], wanted: Collection[str]) -> tuple[int, int]:
    """Its index, and how many of its names are known. With none, it is the first row that is as full as most."""
    filled = list(map(_filled, head))
    known = [len({plain_name(cell) for cell in cells if len(cell) < 200} & set(wanted)) for cells in head]
    if any(known):
        best = max(range(len(head)), key=lambda index: (known[index], min(filled[index], 2), -index))
        if known[best] < filled[best]:  # it may be a task with cells such as "problem", under a header as full
            best = next(index for index in range(best + 1) if known[index] and filled[index] >= filled[best])
        return best, known[best]
    usual = max(Counter(filled).items(), key=lambda pair: pair[::-1])[0]
    return next(index for index, count in enumerate(filled) if count >= usual), 0


def _dialect(start: str, declared: str | None, wanted: Collection[str]) -> tuple[dict[str, Any], bool]:
    """The one under which the header has the most known names, and then the most rows are as wide as it.

    Also whether that is surely a header, as against a line of prose that has such a name between its commas.
    """
    trials = []
    for delimiter in declared or ",;\t|":
        reader = csv.reader(io.StringIO(start.replace("\0", "")), delimiter=delimiter, skipinitialspace=True)
        head = list(itertools.islice((cells for cells in reader if any(map(str.strip, cells))), HEAD)) or [[""]]
        first, known = _find_header(head, wanted)
        width = len(head[first])
        regular = sum(len(cells) == width for cells in head[first:]) / len(head) * (width > 1)
        named = (re.escape(cell) for cell in head[first][1:2] if cell)
        spaced = any(re.search(rf'{re.escape(delimiter)} +"?{cell}', start) for cell in named)
        spaced = spaced and not re.search(rf"{re.escape(delimiter)}\"", start)
        dialect = {"delimiter": delimiter if width > 1 else _NO_DELIMITER, "skipinitialspace": spaced}
        if delimiter == "\t" and width > 1 and _quotes_are_text(start, width):
            dialect["quoting"] = csv.QUOTE_NONE
        headed = known > 1 or (known > 0 and (first == 0 or (delimiter == "\t" and width > 1)))
        trials.append(((known, regular, width), dialect, headed and (first == 0 or regular > 0.5 or known == width)))
    return max(trials, key=lambda trial: trial[0])[1:]


def _quotes_are_text(start: str, width: int) -> bool:
    """TSV is often written with no quoting. Then each line is a whole row, and its quotes do not work as CSV's do."""
    lines = [line for line in start.split("\n")[: -1 if len(start) > _SAMPLE - 100 else None] if line.strip()]
    if any(line.count("\t") != width - 1 for line in lines):
        return False
    try:
        return len(list(csv.reader(lines, delimiter="\t", strict=True))) < len(lines)
    except csv.Error:
        return True


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW), ""), 1):
        if len(line) == LARGEST_ROW:
            raise BurnishError(f"{path}, line {number}: {TOO_LARGE}")
        if line != "\x1a":  # an old mark for the end of a file
            yield line


def _records(
    lines: Iterator[str], dialect: dict[str, Any], skipped: int, path: Path
) -> Iterator[tuple[str, list[str]]]:
    reader, name, line = csv.reader(lines, strict=True, **dialect), str(path), skipped + 1
    try:
        for cells in reader:
            yield f"{name}, line {line}", [_unforced(cell) if cell[:2] == '="' else cell for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        quotes = 'a quoted cell does not end where it should. Quote the whole cell, and write a " inside it as "".'
        raise BurnishError(f"{name}, line {line}: {TOO_LARGE if 'limit' in str(error) else quotes}") from None


def _unforced(cell: str) -> str:
    return match[1] if (match := _FORCED_TEXT.fullmatch(cell)) else cell
