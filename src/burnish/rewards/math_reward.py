"""The `math` reward compares plain numbers itself, and sends all other answers to math-verify in `math_worker`.

A task's answer is called the key, as in "answer key". A worked solution gives its box or its marked last line. That
part, or a short key, is then read whole: as a number in the convention of its column, as formulas, or as words.
"""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask, BurnishError
from burnish.core.records import Task
from burnish.data.names import ANSWERS, as_data, column
from burnish.rewards import notation
from burnish.rewards.base import Reward, answer_of, notes_of, question_of
from burnish.rewards.final_answer import SAID, boxed, closing, final_answer, spelt, tags, tail
from burnish.rewards.text import says
from burnish.runtime import system
from burnish.runtime.jobs import Workers, cores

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
_ARITHMETIC = re.compile(r"(?:[-+*/^(){}\d., ]|\\(?:times|cdot|div|[dt]?frac))+")
_UNWORKED = re.compile(r"[\d)}] ?(?:[-+*]|\\times|\\cdot|\\div)|\d \d")
_METRIC = re.compile(r"[kcm]?[mgl](?:\^\{[23]\})?")
_BOUNDS = {  # A bound is an answer only to a question that asks for it.
    "at least ": re.compile(r"(?i)\b(?:minim|smallest|fewest|(?<!at )least)"),
    "at most ": re.compile(r"(?i)\b(?:maxim|largest|greatest|the most)"),
}
_BASE = re.compile(r"(?<![\w\\])\d[\dA-F]*+_\{")
_workers, _per_thread = Workers(min(cores(), 8)), threading.local()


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


class GraderFailed(BurnishError):
    """GraderFailed means that the math-verify process itself failed, through no fault of an answer."""


class Math(Reward):
    """Give 1 if the reply's final answer is mathematically equal to the task's answer."""

    name = "math"
    timeout: float = Field(default=5.0, gt=0)

    def survey(self, tasks: Iterable[Task]) -> Mapping[str, Any]:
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

    def check(self, task: Task) -> None:
        if is_plain_number(answer_of(task, self.name)):
            return
        for key in keys_of(task):
            if key.doubt:
                raise BadTask(key.doubt)
            if key.number is None and _verdict(rf"\boxed{{{key.text}}}", key, {}) is not True:
                raise BadTask(
                    f"no reply could earn 1, since even the answer itself, {key.text!r:.60}, earns 0 in a box. "
                    "Make it a number, a formula or a few words."
                )

    async def score(self, reply: Reply, task: Task) -> float:
        for key in keys_of(task):
            for text in {str(reply), with_decimal_points(reply)} if key.decimal_comma else [reply]:
                verdict = _verdict(text, key, task)
                if isinstance(verdict, list):
                    ordered = key.ordered and not any("=" in value for value in verdict)
                    verdict = await _workers(_compare, key.values, verdict, ordered, self.timeout)
                if verdict:
                    return 1.0
        return 0.0


def _verdict(reply: str, key: Key, task: Task) -> bool | list[str]:
    """Return whether the reply is right, or the values that it offers if only math-verify can tell."""
    if not key.values:
        return _says_words(tail(reply), key.text)
    question = question_of(task)
    for bound, asks in _BOUNDS.items():
        if bound in reply and asks.search(question):
            reply = reply.replace(bound, "")
    values = final_answer(reply, numeric=key.number is not None)
    if key.ordered and len(values) == 1:  # A point such as (1, 2) gives the values of x=1, y=2.
        point = re.fullmatch(r"\(([^()]*)\)", values[0].rpartition("=")[2].strip())
        values = notation.split(point[1]) if point else values
    offered = [_as_compared(value, key, question) for value in values]
    gold, written = notation.squeezed(", ".join(key.values)), notation.squeezed(", ".join(offered))
    if written == gold:
        return True
    if not 0 < len(offered) <= len(key.values) + 20 or not all(offered):
        return False
    if _BASE.search(gold) or _BASE.search(written):  # math-verify would drop a number's base.
        return sorted(map(notation.squeezed, offered)) == sorted(map(notation.squeezed, key.values))
    asked = re.sub(r"[\s{}]", "", question)
    if any(_evades(value, gold, key.number is not None, asked) for value in offered):
        return False
    if key.number is not None and all(numbers := [notation.read_number(value) for value in offered]):
        implied = [scale for name, scale in notation.SCALES.items() if name in asked.lower()]
        return all(each and each.matches(key.number, implied) for each in numbers)
    has_words = any(notation.has_prose(notation.unwrapped(value)) for value in offered)
    if has_words or (key.is_equation and "=" not in written):
        return False  # math-verify would read only a part of such a value.
    return offered


def _says_words(reply: str, words: str) -> bool:
    """Return whether the reply's boxes, or else its marked or last formula, say these words."""

    def plain(text: str) -> str:
        return notation.unwrapped(notation.tidy(text)).replace("$", "").strip()

    def same(text: str) -> bool:
        return notation.squeezed(plain(text)) == notation.squeezed(plain(words)) or says(plain(text), plain(words))

    if boxes := boxed(reply):
        return all(map(same, boxes))
    return same(reply) or same(", ".join(final_answer(reply)))


def _as_compared(value: str, key: Key, question: str) -> str:
    """Return an offered value without what the key lacks: an option's letter, a name, a modulus and a unit."""
    if option := OPTION.fullmatch(value):
        value = option["letter"] if re.fullmatch("[A-J]", key.values[0]) else option["rest"] or value
    if key.number is not None:
        value = re.sub(r"\\pmod ?\{?\d+\}?$", "", value).replace(r"\equiv", "=").strip()
        if (base := re.fullmatch(r"(\d+)_\{(\d+)\}", value)) and re.search(rf"base[- $]*{base[2]}\b", question):
            value = base[1]
    if "=" in value and not any("=" in wanted for wanted in key.values):
        *_, exact, value = (side.strip() for side in value.split("="))
        approximates = re.fullmatch(r"-?\d*\.\d+", value) and re.search(r"[\\/]", key.values[0])
        if approximates and not notation.variables_of(exact):
            value = exact  # Compare the exact side, and not the decimal that approximates it.
    has_variables = key.number is None and notation.variables_of(" ".join(key.values))
    bare, unit = notation.without_unit(value, None if has_variables else variables_asked(question))
    is_another = unit != key.unit and _METRIC.fullmatch(unit) and _METRIC.fullmatch(key.unit)
    return "" if is_another else bare


def _evades(value: str, gold: str, numeric: bool, asked: str) -> bool:
    """Return whether a value is an unfinished sum or the question's own formula. These do not count as answers."""
    bare = re.sub(r"[\s{}]", "", value)
    if bare == re.sub(r"[\s{}]", "", gold):
        return False
    undone = numeric and _ARITHMETIC.fullmatch(value) and _UNWORKED.search(value) and not notation.read_number(value)
    formula = bare in asked and re.search(r"[\w)][-+*/^!(]|\\sqrt", bare)
    return bool(undone or (formula and re.search(rf"(?<![\d.]){re.escape(bare)}(?!\d)", asked)))


def _compare(gold: tuple[str, ...], offered: list[str], ordered: bool, seconds: float) -> bool:
    """Ask math-verify whether the values are right. This runs on a worker thread, and each has its own process."""
    for _ in range(2):  # Try again once, in case something killed the process.
        child: Any = getattr(_per_thread, "child", None) or _start_worker()
        _per_thread.child = child
        with contextlib.suppress(OSError):
            child.stdin.write(json.dumps([gold, offered, ordered, seconds]).encode() + b"\n")
            began = child.stdout.read(1)
            if began not in (b"+", b""):  # The time ran out before the "+" that follows the reading of the key.
                shown = f"{', '.join(gold)!r:.60}"
                raise BadTask(f"The task's own answer, {shown}, cannot be read in {seconds:g} s. Simplify it.")
            if began and (verdict := child.stdout.read(1)):
                return verdict == b"1"
        _per_thread.child = None
        system.end(child)
        child.communicate()
    raise GraderFailed("The process that runs math-verify ended. Check that it can be imported.")


def _start_worker() -> subprocess.Popen[bytes]:
    """Start `math_worker` in a fresh Python, which unlike multiprocessing's never imports the user's script."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    return system.start(
        [sys.executable, "-P", "-m", "burnish.rewards.math_worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
    )
