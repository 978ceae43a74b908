"""This module reads a task's answer for the math reward. That answer is called the key, as in "answer key".

A worked solution gives its box or its marked last line. That part, or a short key, is then read whole: as a number in
the convention of its column, as a list of formulas, or as words.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from burnish.core.errors import BadTask
from burnish.core.records import Task
from burnish.data.names import ANSWERS, as_data, column
from burnish.rewards import notation
from burnish.rewards.base import answer_of, notes_of, question_of
from burnish.rewards.final_answer import final_answer, spelt
from burnish.rewards.marks import SAID, boxed, closing, tags

OPTION = re.compile(r"(?:\\text\{ ?)?(?:\(|(?=.[)}]?$))(?P<letter>[A-J])\)?(?: ?\})? ?(?P<rest>.*)")
_NOTE = "math.convention"
_LONGEST_PHRASE = 120  # A key in words with more characters than this is a worked solution.
_MARK = re.compile(rf"^(?:#### ?|A: )|{SAID}[\s:*]*", re.IGNORECASE)
_NAME = re.compile(r"(?:\\?[a-zA-Z]+ ?)++(?:_\{[^=]*\}|_\w)?(?:\([^()]*\))? ?(?==)")
_NO_ANSWER = re.compile(r"(?i)proof|not ?found|n/a|nan|null|#[A-Z/0]+[!?]?|[-?$. ]*")
_LOST_BACKSLASH = re.compile(r"[\a\b\f\v]|\t(?:imes|ext|heta|an\b)|\right")
_SURE_UNIT = re.compile(r"(?:cm|mm|km|kg)(?:\^\{[23]\}|/[hs])?$")
_CONDITION = re.compile(r"(?i)\b(?:all|any|every|no|not|if|when|unless|except|multiples?|divisible)\b")

# _CELL matches a spreadsheet's cell: a number with its sign, currency and unit, which accountants may put in brackets.
_CELL = re.compile(
    r"(?P<bracket>\()?(?P<before>[-+\u2212]?(?:R?\$|[€£¥₹]) ?-?|[-+\u2212]?)"
    r"(?P<digits>\d(?:[\d.,]|[ '\xa0\u202f]\d{3})*)"
    r"(?<![.,])(?P<after> ?[%€£¥₹]| [^\W\d_]{1,20}[²³]?(?:/\w+)?|(?<!\$) \$)?(?(bracket)\))"
)
_PLAIN = re.compile(r"-?[0-9]{1,99}(?:\.(?![0-9]{3}$)[0-9]{1,99})?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # With either mark, such a number may also be a decimal.
_LAKHS = re.compile(r"^[1-9]\d?(?:,\d\d)+,\d{3}(?=(?:\.\d+)?$)")  # India groups digits like this.
_UNIT_IN_BRACKETS = re.compile(r"^(-?[\d.,/]+) \([a-zA-Z]{3,}(?: [a-zA-Z]+){0,2}\)$")  # ASDiv writes "5 (apples)".
_PAIR = re.compile(r"\d+,\d+")
_DECIMAL_COMMA = re.compile(
    r"\d{1,3}(?:[. '\xa0\u202f]\d{3})+,\d+|\d{1,3}(?:\.\d{3}){2,}|0,\d\d+|\d+,0\d+|\d{4,},\d\d?"
)


class Convention(NamedTuple):
    """A Convention says how a column of answers writes its numbers."""

    decimal_mark: str  # This is "." or ",". It is "" if the column shows neither, and "mixed" if it shows both.
    negative_brackets: bool
    has_formulas: bool


@dataclass(frozen=True)
class Key:
    """A Key is one way to read a task's answer."""

    text: str
    values: tuple[str, ...] = ()  # The values are in LaTeX. A key in words has none.
    number: notation.Number | None = None  # This is set if the key's only value is a plain number.
    unit: str = ""
    ordered: bool = False  # The values belong to different variables, so their order matters.
    is_equation: bool = False  # The key is like x + y = 5, of which one side alone is no answer.
    decimal_comma: bool = False  # The key has a decimal comma, so a reply may write one too.
    doubt: str = ""  # This says why the reading is only a guess. A new run does not start on a guess.


def is_plain_number(answer: Any) -> bool:
    """Return, quickly, whether a key is a number that every convention reads alike, alone or after ####."""
    if not isinstance(answer, str):
        return type(answer) is int or (type(answer) is float and math.isfinite(answer))
    return _PLAIN.fullmatch(answer.rpartition("\n#### ")[2]) is not None


def survey_keys(tasks: Iterable[Task]) -> dict[str, Any]:
    """Return the convention that a column of keys shows, as a note for its tasks."""
    signs: Counter[str] = Counter()
    for task in tasks:
        answer = column(task, *ANSWERS)
        for text in answer if isinstance(answer, list | tuple) else [answer]:
            if not isinstance(text, str) or text.isdigit():
                continue
            if _PLAIN.fullmatch(text):
                signs["."] += "." in text
            elif not (text := _final_part(text)).isdigit():
                signs.update(_signs(text))
    point, comma = signs["."] + signs["formula"], signs[","]
    if point > 20 * comma:
        mark = "."
    elif comma > 20 * signs["."] and comma >= signs["formula"]:
        mark = ","
    else:
        mark = "mixed" if comma else ""
    return {_NOTE: Convention(mark, signs["()"] > 0, signs["formula"] > 0)}


def _signs(text: str) -> list[str]:
    """Return what one key proves: its decimal mark, that brackets make it negative, or that it is a formula."""
    if not (cell := _CELL.fullmatch(text)):
        return ["formula"] if re.search(r"[\\^=]|\$.+\$|\d, ?-?\d", text) else []
    digits, has_unit = cell["digits"], bool(cell["after"] or cell["before"].strip("-+\u2212"))
    if cell["bracket"] and not has_unit and _PAIR.fullmatch(digits) and not re.search(r",0\d$", digits):
        return [] if _THOUSANDS.fullmatch(digits) else ["formula"]
    if _THOUSANDS.fullmatch(digits) or not re.search("[.,]", digits):
        mark = ""
    elif _DECIMAL_COMMA.fullmatch(digits) or (has_unit and _PAIR.fullmatch(digits)):
        mark = ","
    elif notation.read_number(digits):
        mark = "."
    else:
        return [] if _PAIR.fullmatch(digits) else ["formula"]
    return [mark, "()"] if cell["bracket"] and (mark or has_unit) else [mark]


def keys_of(task: Task) -> list[Key]:
    """Return every reading of the task's answer that earns 1. A list gives alternatives."""
    answer = answer_of(task, "math")
    if isinstance(answer, str) and answer.startswith(("['", '["')):  # A CSV file holds a list as text.
        answer = as_data(answer)
    answers = answer if isinstance(answer, list | tuple) else [answer]
    if any(isinstance(each, dict | list) for each in answers):
        raise BadTask(f"the answer is {answer!r:.60}. Make it a number or text, or point data.columns.answer into it.")
    texts = [notation.as_text(each) for each in answers]
    if len(texts) > 1 and str(column(task, "is_multiple_answer")).lower() == "true":  # This column is OlympiadBench's.
        texts = [", ".join(texts)]
    convention = notes_of(task).get(_NOTE) if isinstance(answers[0], str) else None  # A float has no convention.
    variables = variables_asked(question_of(task)) if re.search(r"\d ?[a-zA-Z]", texts[0][:20]) else frozenset()
    return [key for text in texts for key in _readings(text, convention and Convention(*convention), variables)]


@lru_cache(1024)
def variables_asked(question: str) -> frozenset[str]:
    """Return the letters that a question's formulas use as variables."""
    formulas = re.findall(r"\$(?!\d[\d.,]* [a-z])([^$]{1,200})\$|\\\((.{1,200}?)\\\)", question)
    return frozenset(notation.variables_of(notation.tidy(" ".join(map("".join, formulas)))))


def with_decimal_points(text: str) -> str:
    """Return a text whose numbers have decimal commas, with points for those and no marks between thousands."""
    number = r"(?<![\d.,])(?:[1-9]\d{0,2}(?:[. '\xa0\u202f]\d{3})++(?:,\d++)?|\d++,\d++)(?![.,]?\d)"
    return re.sub(number, lambda found: re.sub(r"[^\d,]", "", found[0]).replace(",", "."), text)


def _final_part(text: str) -> str:
    """Return the box, the tags or the marked last line of a worked solution, and all of any other key."""
    text = tagged[-1][2] if (tagged := tags(text)) else text
    if boxes := boxed(text):
        numbers = [notation.read_number(notation.tidy(box)) for box in boxes]  # One number may be boxed twice.
        return ", ".join({number or box: box for number, box in zip(numbers, boxes, strict=True)}.values())
    last_line = text.strip().rpartition("\n")[2].removesuffix("I hope it is correct.")
    if (marks := list(_MARK.finditer(last_line))) and (marked := last_line[marks[-1].end() :].strip()):
        return marked.removesuffix(".")
    return text.strip()


@lru_cache(4096)  # Every reply of a group has the same key.
def _readings(whole: str, convention: Convention | None, variables: frozenset[str]) -> list[Key]:
    text = _final_part(whole)
    text = _LAKHS.sub(lambda found: found[0].replace(",", ""), _UNIT_IN_BRACKETS.sub(r"\1", text))
    option = OPTION.fullmatch(notation.tidy(text).strip("$ "))
    if cell := _CELL.fullmatch(text):
        keys = _read_cell(cell, convention, variables)
    elif option and ("\\text" in option[0] or not option["rest"]):
        keys = [_read(part, variables) for part in (option["letter"], option["rest"]) if part]
    else:
        keys = [_read(text, variables, is_latex=r"\boxed" in whole)]
    if closing(text + "}", 0) != len(text) and not keys[0].doubt:
        doubt = f"no reply could earn 1, since the braces of the answer {text!r:.60} do not match. Correct them."
        return [replace(keys[0], doubt=doubt)]
    if _NO_ANSWER.fullmatch(text):
        return [replace(keys[0], doubt=f"the answer is {text!r}, which stands for a missing one. Give the real one.")]
    if _LOST_BACKSLASH.search(whole):
        doubt = f"the answer {whole!r:.60} has a control character in place of a backslash. In JSON, write \\\\ for \\."
        return [replace(keys[0], doubt=doubt)]
    return keys


def _read_cell(cell: re.Match[str], convention: Convention | None, variables: frozenset[str]) -> list[Key]:
    """Read a number as its column writes numbers. With no column to go by, 2,5 is both 2.5 and two values."""
    text, digits, signs = cell[0], cell["digits"], _signs(cell[0])
    mark, negative_brackets, has_formulas = convention or Convention("", False, True)
    if cell["bracket"]:
        if negative_brackets or "()" in signs:
            text, signs = "-" + text[1:-1], _signs(text[1:-1])
        elif digits.isdigit() or (_THOUSANDS.fullmatch(digits) and not has_formulas):
            raise BadTask(f"the answer {text} may be a negative number. Write -{digits}, or leave out the brackets.")
        else:
            return [_read(text, variables)]
    as_point = _read(re.sub(r"^(-?)R?\$ ?|'", r"\1", text), variables)
    if digits.isdigit() and mark != ",":
        return [as_point]
    as_comma = replace(_read(with_decimal_points(re.sub(r"R?\$ ?", "", text)), variables), decimal_comma=True)
    if "," in signs or mark == ",":
        return [as_comma, as_point] if mark == "." and as_point.number is None else [as_comma]
    if not signs and mark != ".":
        doubt = f"the answer {text} may be one number or two. Write {as_comma.text} or {text.replace(',', ', ')}."
        return [replace(as_point, doubt=doubt), as_comma]
    if mark == "mixed" and _THOUSANDS.fullmatch(digits):
        doubt = f"the answer {text} is ambiguous, as its column has both decimal points and decimal commas. Use one."
        return [replace(as_point, doubt=doubt)]
    return [as_point]


def _read(text: str, variables: frozenset[str], is_latex: bool = False) -> Key:
    """Read a key whole. In LaTeX, bare letters are variables, but for a few such as cm."""
    if number := notation.read_number(text):
        return Key(text, (text,), number)
    is_latex = is_latex or bool(re.search(r"[\\{]|\$.+\$|^\d+[a-zA-Z](?:\^\d)?$", text))
    parts = []
    for value in notation.split(notation.tidy(text)):
        only_variables = is_latex and not notation.has_prose(value) and not _SURE_UNIT.search(value)
        parts.append(notation.without_unit(value, None if only_variables else variables))
    values = [notation.unwrapped(value) for value, _ in parts]
    if any(notation.has_prose(value) or (value.isalpha() and len(value) > 1 and "$" not in text) for value in values):
        return _read_words(text)
    names = {name[0].strip() for value in values if (name := _NAME.match(value))}
    if len(names) == len(values) > 1 and all(re.fullmatch(r"x_\{?\d\}?", name) for name in names):  # These are roots.
        return Key(text, tuple(value.partition("=")[2].strip() for value in values))
    left, _, right = values[0].rpartition("=") if len(values) == 1 else ("", "", "")
    if (not notation.variables_of(left) or names) and (number := notation.read_number(right)):
        return Key(text, (right.strip(),), number, parts[0][1])
    return Key(text, tuple(value for value, _ in parts), ordered=len(names) > 1, is_equation=bool(left and not names))


def _read_words(text: str) -> Key:
    """Read a key that has words. It stands for a value only if it spells one, or is a sentence that states just one."""
    is_long = len(text) > _LONGEST_PHRASE or "\n" in text
    is_sentence = text.endswith(".") and len(text.split()) > 3 and not _CONDITION.search(text)
    is_spelt = re.fullmatch(r"[a-zA-Z-]+", text) and spelt(text.lower())
    if not (is_long or is_sentence or is_spelt) or not (values := final_answer(text)):
        key = Key(text)
    elif is_long or is_spelt or len(re.findall(r"\d[\d.,]*", text.rpartition("=")[2])) == 1:
        key = replace(_read(", ".join(values), frozenset(), is_latex=True), text=", ".join(values))
    else:
        key, is_long = Key(text), True
    if not is_long:
        return key
    doubt = (
        f"the answer {text!r:.60} is a worked solution that marks no result. Put the result in \\boxed{{}} or on a "
        "last line after ####, or name a column of final answers in data.columns.answer."
    )
    return replace(key, doubt=doubt)
