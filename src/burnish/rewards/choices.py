"""The `choice` reward grades replies to multiple-choice questions."""

import re
from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Any

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask
from burnish.core.records import Task
from burnish.data.names import ANSWERS, as_data, column, is_blank, option_columns
from burnish.rewards.base import Reward, answer_of, notes_of
from burnish.rewards.final_answer import DENIED, hedges, marked, tail
from burnish.rewards.text import normalised

_NOTE = "choice.numbers"
_ENOUGH_ROWS = 100  # A column of this many answers with no 0 among them is taken to count from 1.
_LETTER = re.compile(
    r"(?a)(?<![\w'\u2019.-])([A-Z]|(?<=or )[a-z](?! \w))(?![\w'\u2019-]|\.[a-zA-Z]\b)"
    r"(?![)*]{0,3} is(?: wrong| incorrect| not|n't))"
)
_ARTICLE = re.compile(r"\b[AI](?= (?!(?:or|and|is|as|because|since|maybe|seems|looks)\b)[a-z])")
_CHOSEN = re.compile(
    r"(?i:\b(?:(?:correct|best|right) (?:option|choice|statement|one)(?: is|:)|I(?:'ll|'d| will| would)? "
    r"(?:choose|pick|select|go with)))"
    r"|(?i:\banswer)[* ]{0,3}(?:[-\u2013\u2014]>?|\u2192|=>|(?=[\s*(]{1,4}[A-Z]\b(?! [a-z])))"
)
_NOT_A_MARK = re.compile(r"\b(?i:solutions?|result)\b(?![* ]{0,3}(?:is|:)[\s*(:]{1,5}(?:[Oo]ption )?[A-Z]\b(?! [a-z]))")
_NAMED = r"(?:(?i:option|choice) )?[*($]{0,4}\b[A-Z]\b[*)$]{0,4}"
_SEVERAL = rf"{_NAMED}(?:(?:,? or |,? and |, ?|/){_NAMED}){{0,9}}"
_AFFIRMED = re.compile(
    rf"({_SEVERAL})(?: \([^()\n]{{1,80}}\))? (?:is|are|must be) (?:the )?(?:only |most )?"
    r"(?:correct|right|best|answer)\b"
)
_DOUBTED = re.compile(r"(?i)(?:\b(?:not|nor|if|whether)|n't)(?: [a-z]+){0,2} $")
_CONCLUDED = re.compile(
    rf"\b(?i:therefore|thus|hence|so)\b(?:[,:]? |[^.\n]{{1,60}}? (?:is|be|it's):? )"
    rf"({_SEVERAL}(?:[.:)*][^\n]{{0,80}})?)\s*\Z"
)
_LONE_LETTER = re.compile(rf"\W{{0,4}}{_SEVERAL}\W{{0,4}}")
_LISTED_OPTION = re.compile(r"\W{0,4}(?:Option )?[A-Z](?:[.):*]|$)")


class Choice(Reward):
    """Give 1 if the reply chooses the right option and no other."""

    name = "choice"

    def survey(self, tasks: Iterable[Task]) -> Mapping[str, Any]:
        """Find whether numeric answers count the options from 0 or from 1, or are the text of an option."""
        possible: list[str] = []
        count = 0
        for task in tasks:
            answer = column(task, *ANSWERS)
            if _is_number(answer) and (readings := _readings(answer, _options(task)[0])):
                possible = [name for name in possible if name in readings] if count else list(readings)
                count += 1
        if count >= _ENOUGH_ROWS and possible[:2] == ["from 0", "from 1"]:
            possible = ["from 1"]
        return {_NOTE: possible[0] if possible else "mixed"} if count else {}

    def check(self, task: Task) -> None:
        _right_letter(task, *_options(task))

    async def score(self, reply: Reply, task: Task) -> float:
        options, labels = _options(task)
        letter, text = _right_letter(task, options, labels), tail(reply).strip()
        letters = set(ascii_uppercase[: len(options) or max(10, ord(letter) - 64)])
        for passages, is_marked in _conclusions(text):
            chosen = [_letters(each, letters, options, labels, is_marked) for each in set(passages)]
            if any(chosen):
                return float(set().union(*chosen) == {letter})
        return 0.0


def _options(task: Task) -> tuple[list[str], list[str]]:
    """Return the text of each option, and the labels that the row gives them, as ARC's rows do."""
    options = as_data(column(task, "choices", "options"))
    labels: list[Any] = []
    if isinstance(options, dict):
        labels = options.get("label", []) if "text" in options else list(options)
        options = options.get("text", list(options.values()))
    if not isinstance(options, list | tuple):
        options = [task[key] for key in option_columns(tuple(task)) if not is_blank(task[key])]
    texts = list(map(str, options[:26]))
    pairs = zip(ascii_uppercase, texts, strict=False)
    lettered = [re.match(rf"\s*\(?{letter}\s*[).:]\s*", text) for letter, text in pairs]
    if all(lettered):  # AGIEval and AQuA begin each option's text with its letter.
        texts = [found.string[found.end() :] for found in lettered if found]
    return texts, list(map(str, labels[:26]))


def _is_number(answer: Any) -> bool:
    return type(answer) is int or (isinstance(answer, str) and re.fullmatch(r"[0-9]{1,9}", answer) is not None)


def _readings(answer: int | str, options: list[str]) -> dict[str, int]:
    """Return the place of the option that a number may mean under each convention, with the likeliest first."""
    as_text = {"text": options.index(str(answer))} if str(answer) in options else {}
    places = {f"from {first}": int(answer) - first for first in (0, 1)}
    places = {name: place for name, place in places.items() if 0 <= place < (len(options) or 26)}
    return as_text | places if isinstance(answer, str) else places | as_text


def _right_letter(task: Task, options: list[str], labels: list[str]) -> str:
    answer = answer_of(task, "choice")
    if isinstance(answer, str) and answer in labels:
        return chr(65 + labels.index(answer))
    if _is_number(answer) and (readings := _readings(answer, options)):
        convention = notes_of(task).get(_NOTE, next(iter(readings)))
        if convention not in readings:
            raise BadTask(
                f"the answer is {answer}, and its column counts the choices neither from 0 nor from 1 in every row. "
                "Write the answers as letters."
            )
        return chr(65 + readings[convention])
    said, named = (marked(str(answer)) or [str(answer)])[-1].strip(), str(answer) in options
    letter = re.fullmatch(r"\(?([A-Za-z])[.)]?|\(?([A-Z])[.)] .*", said)
    key = (letter[1] or letter[2]).upper() if letter else ""
    if letter and not (named and letter[2]) and ord(key) - 65 < (len(options) if len(options) > 1 else 26):
        return key
    if named:
        return chr(65 + options.index(str(answer)))
    if normalised(str(answer)) in (plain := list(map(normalised, options))):
        return chr(65 + plain.index(normalised(str(answer))))
    raise BadTask(f"the answer is {answer!r:.60}. Make it a choice's letter, its place from 0, or its text.")


def _conclusions(text: str) -> Iterable[tuple[list[str], bool]]:
    """Yield the passages in which a reply may choose, the surest first, and whether they are marked as its answer."""
    yield marked(_NOT_A_MARK.sub("it", _CHOSEN.sub("answer:", text))), True
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    first = len(lines)
    while first and _LONE_LETTER.fullmatch(lines[first - 1]):
        first -= 1
    yield lines[first:], False
    yield _CONCLUDED.findall(text[-200:]), False  # Only the last sentences can conclude.
    affirmed = [(found.start(), found[1]) for found in _AFFIRMED.finditer(text)]
    yield [passage for start, passage in affirmed if not _DOUBTED.search(text[max(start - 25, 0) : start])], False
    listed = [line for line in lines if _LISTED_OPTION.match(line)]
    opens_or_closes = len(listed) == 1 and listed[0] in (lines[0], lines[-1]) and not hedges(" ".join(lines[1:])[:20])
    yield listed if opens_or_closes and len(lines) > 1 else [], False
    yield [text], False


def _letters(text: str, letters: set[str], options: list[str], labels: list[str], is_marked: bool) -> set[str]:
    """Return the letters that a text chooses. In prose, A and I are also words."""
    if bare := re.fullmatch(r"\W*([a-zA-Z])\W*", text):
        return {bare[1].upper()}
    plain = normalised(text)
    if named := {chr(65 + index) for index, option in enumerate(options) if normalised(option) == plain}:
        return named
    if plain in labels:
        return {chr(65 + labels.index(plain))}
    for letter, option in zip(ascii_uppercase, options, strict=False):
        if len(option) > 1 and option in text:  # Beside a letter or after "or", an option's text means its letter.
            beside = rf"(\b[A-Z][.):* ]{{1,4}}\(?|\bor ){re.escape(option)}(?=[,)*\n]|\.(?!\d)| \(| or |$)"
            text = re.sub(beside, rf"\1 {letter} ", text)
    text = _ARTICLE.sub("", text.replace("_", " "))
    found = [match for match in _LETTER.finditer(text) if match[1].upper() in letters]
    found = [match for match in found if not DENIED.search(text[max(match.start() - 20, 0) : match.start()])]
    run = 1 if is_marked else len(found)
    while run < len(found):
        gap, rest = text[found[run - 1].end() : found[run].start()], text[found[run].end() : found[run].end() + 2]
        if not hedges(gap) and (re.search(r"\w", gap.replace("and", "")) or (". " in gap and re.match(" [a-z]", rest))):
            break
        run += 1
    return {match[1].upper() for match in found[:run]}
