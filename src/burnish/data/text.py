"""This module reads the text files that people save (CSV, TSV, plain lines and JSON), in constant memory.

`wanted` holds the column names by which a header or a row is recognised.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import logging
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from burnish.core.errors import BadTask, BurnishError, first_line, suggestion
from burnish.core.references import suffix_of
from burnish.data.dialogue import ROLES, is_turn
from burnish.data.names import ANSWERS, PROMPTS, TableRow, column, plain_name

Rows = Iterator[tuple[str, Any]]  # Each row comes after its place, such as "tasks.csv, line 3".
Records = Iterator[tuple[str, list[str]]]  # These are the lines of a table: a place, and the cells.
log = logging.getLogger("burnish")
CHUNK = 2**20
LARGEST_ROW = 32 * 2**20
DEEPEST_ROW = 64
TOO_LARGE = f"this row is larger than {LARGEST_ROW >> 20} MB. Shorten it, or keep its bulk in a file of its own."
TOO_DEEP = f"this row is nested more than {DEEPEST_ROW} levels deep. Flatten it."
# chardet chooses among these. It has one code page for Latin letters, since a short file cannot tell several apart.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"),
    *("cp1251", "koi8-r", "koi8-u", "cp866", "mac-cyrillic", "iso8859-5", "cp1253", "iso8859-7", "cp1255", "cp1256"),
    *("iso8859-6", "cp874", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
# Windows-1252 text never has these bytes: ones that it lacks, a word in another script, or some UTF-8.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}|[\xc2\xc3\xce\xcf][\x80-\xbf]|[\xe2\xef][\x80-\xbf]{2}"
)
HEAD = 40  # The header is sought among this many rows.
_SAMPLE = 2**16
_NO_DELIMITER = "\x1f"
_FORCED = re.compile(r'\A="([^"]*)"\Z')  # This form keeps a spreadsheet from dropping zeros.
_TOTAL = re.compile(r"\W*(grand )?totals?\W*(\d[\W\d]*)", re.IGNORECASE)
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # Files that were joined keep their byte-order marks.
_FIRST_MESSAGE = re.compile(r'\[\s*(\{)\s*"(?:role|from|content|value)"')


class Doubtful(BadTask):
    """A Doubtful line of a table may or may not be a task. `row` is what runs of format 1 took it for, if anything."""

    def __init__(self, message: str, row: object = None) -> None:
        super().__init__(message)
        self.row = row


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, and unpack it if it is gzip."""
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise BurnishError(f"{path} is a pipe, which could not be read again on resume. Save it as a file.")
            packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            opened: Any = gzip.GzipFile(fileobj=file) if packed else file
            yield opened
    except FileNotFoundError:
        neighbours = [other.name for other in path.parent.glob("*")]
        raise BurnishError(f"{path} does not exist. Check the path.{suggestion(path.name, neighbours)}") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise BurnishError(f"{path} cannot be read: {cause}. Name a file that you can read.") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a file as text in its detected encoding, with every line end read as a newline."""
    with open_bytes(path) as file:
        encoding = _encoding(file, path)
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            where = f"{path}, line {_first_line_not_utf8(file)[0]}: this" if encoding == "utf-8-sig" else path
            name = encoding.removesuffix("-sig").upper()
            raise BurnishError(f"{where} is not whole {name} text. Save the file as UTF-8.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def excerpt(line: str) -> str:
    """Return the start of a line in quotes, with invisible characters escaped."""
    return repr(line if len(line) <= 50 else line[:47] + "...")


def _encoding(file: IO[bytes], path: Path) -> str:
    """Return a file's encoding. A code page is announced, and refused if chardet is in doubt about it."""
    import chardet

    # chardet reads at most 200 KB, so it is shown the file from the first block that is not ASCII.
    start = file.read(_SAMPLE)
    blocks = itertools.chain([start], iter(lambda: file.read(_SAMPLE), b""))
    sample = next((block for block in blocks if not block.isascii()), start) + file.read(CHUNK)
    guess = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    encoding = guess["encoding"] or "cp1252"  # chardet names none for binary data.
    if encoding.startswith(("utf-16", "utf-32")):
        return encoding
    if b"\0" in start[:4096]:
        raise BurnishError(f"{path} is not text. Save the file as UTF-8.")
    if sample.isascii() or encoding.startswith("utf-8"):
        return "utf-8-sig"
    number, text = _first_line_not_utf8(file)
    file.seek(0)
    if not any(map(_NOT_WESTERN.search, iter(lambda: file.read(CHUNK), b""))):
        encoding = "cp1252"  # A few accents fit any code page: chardet takes the Italian word "è" for Russian.
    elif encoding == "cp1252" or guess["confidence"] < chardet.MINIMUM_THRESHOLD:
        raise BurnishError(
            f"{path}, line {number}: this is not UTF-8, and the file is not all Windows-1252. Save the file as UTF-8."
        )
    name, shown = encoding.replace("cp125", "Windows-125"), text.decode(encoding, "replace")
    log.warning("%s is not UTF-8, so it is read as %s. Line %d then has %r.", path, name, number, shown)
    return encoding


def _first_line_not_utf8(file: IO[bytes]) -> tuple[int, bytes]:
    """Return the number of the first line that is not UTF-8, and its bytes around the fault."""
    file.seek(0)
    for number, line in enumerate(file, 1):
        try:
            line.decode()
        except UnicodeDecodeError as error:
            return number, line[max(error.start - 12, 0) : error.start + 12].strip()
    return 1, b""


def text_rows(path: Path, wanted: Collection[str]) -> Rows:
    """Yield the rows of a table, or each line as a prompt if the file is a .txt with no header."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    with open_text(path) as file:
        start = file.read(_SAMPLE).replace("\0", "")
        file.seek(0)
        declared = re.match(r'"?sep=(.)"?[,;\t ]*\n', start, re.IGNORECASE)
        start = start[declared.end() :] if declared else start
        delimiters = [declared[1]] if declared else _fitting_delimiters(start, wanted)
        dialect, headed = _dialect(start, delimiters[0], wanted)
        lines = _lines(file, path)
        if suffix_of(path) == ".txt" and not headed:
            prompts = (line.strip().lstrip("\ufeff") for line in lines)
            yield from ((f"{path}, line {number}", text) for number, text in enumerate(prompts, 1) if text)
        else:
            if len(delimiters) > 1 and dialect["delimiter"] != _NO_DELIMITER:
                _refuse_ambiguous(start, delimiters, path)
            skipped = 1 if declared else 0
            lines = itertools.islice(lines, skipped, None)
            yield from table_rows(_records(lines, dialect, skipped, path), wanted)


def table_rows(records: Records, wanted: Collection[str], margin: bool = False) -> Rows:
    """Yield the rows below the header, without empty ones and its repeats. With `margin`, extra cells are ignored."""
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
            doubt = Doubtful(f"this row is above the header ({where}). Move it below if it is a task, or remove it.")
            yield place, doubt
    needed = max((index + 1 for index, name in enumerate(names) if name in wanted), default=1)
    for (place, cells), following in itertools.pairwise(itertools.chain(head[first + 1 :], records, [("", [])])):
        if len(cells) != len(names):
            if not margin and (len(cells) < needed or _filled(cells[len(names) :])):
                count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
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
            row.pop("", None)  # A column with no name is an index, or a margin.
            if not following[0] and _TOTAL.fullmatch(" ".join(cells)):
                yield place, Doubtful("this may be a row of totals. Remove it, or if it is a task, move it up.", row)
            else:
                yield place, row


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: Sequence[list[str]], wanted: Collection[str]) -> tuple[int, int]:
    """Return the header's index and its count of known names. Failing any, it is the first row as full as most."""
    filled = list(map(_filled, head))
    known = [len({plain_name(cell) for cell in cells if len(cell) < 200} & set(wanted)) for cells in head]
    if any(known):
        best = max(range(len(head)), key=lambda index: (known[index], min(filled[index], 2), -index))
        if known[best] < filled[best]:  # It may be a task with a cell such as "problem", below the real header.
            best = next(index for index in range(best + 1) if known[index] and filled[index] >= filled[best])
        return best, known[best]
    usual = max(Counter(filled).items(), key=lambda pair: pair[::-1])[0]
    return next(index for index, count in enumerate(filled) if count >= usual), 0


def _head(start: str, delimiter: str) -> list[list[str]]:
    """Return the first rows that are not empty, as a delimiter would split them."""
    reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
    return list(itertools.islice(filter(_filled, reader), HEAD)) or [[""]]


def _fitting_delimiters(start: str, wanted: Collection[str]) -> list[str]:
    """Return the delimiters that give the header the most known names, then the most rows of its width, then cells.

    CleverCSV knows nothing of headers or of titles above them. Left to choose, it may split at the commas of prose.
    """
    fits = {}
    for delimiter in ",;\t|":
        head = _head(start, delimiter)
        first, known = _find_header(head, wanted)
        width = len(head[first])
        regular = sum(len(cells) == width for cells in head[first:]) / len(head) if width > 1 else 0
        fits[delimiter] = known, regular, width
    return [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]


def _refuse_ambiguous(start: str, delimiters: list[str], path: Path) -> None:
    """Refuse a table that several delimiters fit equally well, if CleverCSV prefers another to the first."""
    import clevercsv

    found = clevercsv.Detector().detect("\n".join(start.split("\n")[:HEAD]), delimiters)
    if found and found.delimiter in delimiters[1:]:
        fix = "Name it in a new first line: sep= and then the character"
        raise BurnishError(f"The delimiter of {path} could be {delimiters[0]!r} or {found.delimiter!r}. {fix}.")


def _dialect(start: str, delimiter: str, wanted: Collection[str]) -> tuple[dict[str, Any], bool]:
    """Return the arguments of `csv.reader`, and whether the file surely has a header.

    In a file with no header, a line of prose may have a column's name between two commas.
    """
    head = _head(start, delimiter)
    first, known = _find_header(head, wanted)
    header, width = head[first], len(head[first])
    if width == 1:
        return {"delimiter": _NO_DELIMITER}, known > 0 and first == 0
    escaped = re.escape(delimiter)
    spaced = header[1] and re.search(rf'{escaped} +"?{re.escape(header[1])}', start) and f'{delimiter}"' not in start
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": bool(spaced)}
    if delimiter == "\t" and _quotes_are_text(start, width):
        dialect["quoting"] = csv.QUOTE_NONE
    is_named = known > 1 or (known > 0 and (first == 0 or delimiter == "\t"))
    is_regular = sum(len(cells) == width for cells in head[first:]) > len(head) / 2
    return dialect, is_named and (first == 0 or is_regular or known == width)


def _quotes_are_text(start: str, width: int) -> bool:
    """Return whether a TSV was written with no quoting: each line is a whole row, and its quotes break CSV's rules."""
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
        if line != "\x1a":  # DOS programs end a file with this character.
            yield line


def _records(lines: Iterator[str], dialect: dict[str, Any], skipped: int, path: Path) -> Records:
    """Yield the place and the cells of each CSV record. `skipped` lines came before `lines`."""
    reader, name, line = csv.reader(lines, strict=True, **dialect), str(path), skipped + 1
    try:
        for cells in reader:
            yield f"{name}, line {line}", [_FORCED.sub(r"\1", cell) if cell[:2] == '="' else cell for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        quotes = 'a quoted cell does not end where it should. Quote the whole cell, and write a " inside it as "".'
        raise BurnishError(f"{name}, line {line}: {TOO_LARGE if 'limit' in str(error) else quotes}") from None


def json_rows(path: Path, wanted: Collection[str]) -> Rows:
    """Yield the rows of a JSON file, which may hold lines, an array, or one object with the rows inside."""
    with open_text(path) as file:
        rows = _JsonStream(file, path).rows()
        first = list(itertools.islice(rows, 2))
        if len(first) == 1 and (inner := _rows_within(first[0][1], wanted, path)) is not None:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(inner, 1))
        else:
            yield from itertools.chain(first, rows)


def _rows_within(whole: Any, wanted: Collection[str], path: Path) -> list[Any] | None:
    """Return the rows inside a file's only object, as pandas or a wrapper writes them, or None if it is one row."""
    if not isinstance(whole, dict) or not whole:
        return None
    parts, asked = list(whole.values()), column(whole, *PROMPTS)
    if any(map(_is_conversation, parts)):
        return None
    asking = set(wanted).difference(ANSWERS) if suffix_of(path) == ".json" else PROMPTS  # JSONL is likelier one task.
    indexed = all(isinstance(part, dict) and part and part.keys() == parts[0].keys() for part in parts)
    if indexed and (all(map(str.isdigit, parts[0])) or (asked is not None and "role" not in parts[0])):
        return [{name: part[index] for name, part in whole.items()} for index in parts[0]]
    if asked is None and all(isinstance(part, dict) and _has_any(part, asking) for part in parts):
        return parts  # The rows are keyed by their ids.
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"} and _are_alike([whole["columns"]]):
        names, rows = list(map(str, whole["columns"])), whole["data"]
        if isinstance(rows, list) and _are_alike([names, *rows]):
            return [dict(zip(names, row, strict=True)) for row in rows]
    if _are_alike(parts) and (not isinstance(asked[0], dict) if asked else _has_any(whole, asking)):
        # The object holds a list for each column, and its prompts are not one conversation's messages.
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    lists = {name: part for name, part in whole.items() if isinstance(part, list) and part}
    tables = [name for name, part in lists.items() if isinstance(part[0], dict) and _has_any(part[0], wanted)]
    for name in tables:
        if isinstance(asked, str) and suffix_of(path) == ".json" and _has_any(lists[name][0], PROMPTS):
            raise BurnishError(f'{path} could be one task, or the tasks under "{name}". Make it an array of the tasks.')
    return lists[tables[0]] if len(tables) == 1 and asked is None else None


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    """Return whether something is surely a message, and not a row that has a column called role."""
    return is_turn(value) and str(value.get("role") or value.get("from")) in ROLES and not _has_any(value, PROMPTS)


def _has_any(row: dict[str, Any], wanted: Collection[str]) -> bool:
    return any(plain_name(name) in wanted for name in row)


def _are_alike(parts: list[Any]) -> bool:
    return all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)


class _JsonStream:
    """A _JsonStream reads a file's JSON values one at a time, by calling `json`'s raw_decode on a sliding buffer.

    ijson would not do: it refuses NaN, which Python writes, overflows on long integers, and gives no line numbers.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._name, self._decode = file, str(path), json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Rows:
        """Yield each value at the top of the file, or in an array there, after its place."""
        in_array, arrays, last_line = False, 0, 0
        for number in itertools.count(1):
            while (char := self._peek()) == ("]" if in_array else "[") and not self._at_conversation():
                in_array = char == "["
                arrays += in_array
                self._at += 1
            if not char:
                break
            place = f"{self._name}, line {self._line}"
            if self._line == last_line:
                place += f", row {number}"
            last_line = self._line
            if arrays > 1 and char != "{" and not self._at_conversation():
                raise BurnishError(
                    f'{place}: the rows are lists, whose cells have no names. Make each an object: {{"prompt": "..."}}.'
                )
            # A file's only value may be an object that holds all of the rows.
            value = self._value(place, math.inf if number == 1 and not in_array else LARGEST_ROW, in_array)
            yield place, {"messages": value} if _is_conversation(value) else value
        if in_array:
            raise BurnishError(f"{self._name}, line {self._line}: the array never ends. Is the file cut short?")

    def _peek(self) -> str:
        """Skip to the next value or bracket and return its first character, or "" at the end of the file."""
        while True:
            self._move(_BETWEEN.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _at_conversation(self) -> bool:
        """Return whether an array of messages begins at the cursor. Such an array is one row."""
        if not (opening := _FIRST_MESSAGE.match(self._text, self._at)):
            return False
        try:
            return _is_message(self._decode(self._text, opening.start(1))[0])
        except (ValueError, RecursionError):
            return False

    def _value(self, place: str, most: float, in_array: bool) -> Any:
        """Read the next value. A line that is not JSON gives a BadTask, if the next line begins another row."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except RecursionError:
                raise BurnishError(f"{place}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                if error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated"):  # The buffer may end here.
                    if len(self._text) - self._at > most:
                        raise BurnishError(f"{place}: {TOO_LARGE}") from None
                    if self._read_more():
                        continue
                lines = self._text.count("\n", self._at, error.pos)
                fault = self._invalid(error.msg.removesuffix(" at") + (f", {lines} lines on" if lines > 1 else ""))
                end = self._text.find("\n", self._at)
                end = len(self._text) if end < 0 else end
                if in_array or self._text[end:].lstrip("\n")[:1] not in ("{", ""):
                    raise BurnishError(f"{place}: {fault}") from None
                self._move(end)
                return fault
            except ValueError as error:  # Python refuses a number with thousands of digits.
                raise BurnishError(f"{place}: {self._invalid(str(error)[:60])}") from None
            self._move(end)
            return value

    def _invalid(self, cause: str) -> BadTask:
        start = excerpt(self._text[self._at : self._at + 60].partition("\n")[0])
        return BadTask(f"{start} is not valid JSON ({cause}). Write one JSON object on each line, or an array of them.")

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
