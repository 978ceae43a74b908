"""This module finds a reply's final answer. The policy writes the text, so every search for a mark is linear.

`marked` finds what any reply marks as final. `final_answer` reads maths, and reads prose if there is no box or tag.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from burnish.rewards.notation import NUMBER, SCALE, SYMBOL, has_prose, split, tidy, unwrapped

LONGEST = 20_000  # An answer is sought in this many characters at the end of a reply.
BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
SAID = (
    r"(?:\b(?=[ars])(?<!this )(?<!that )(?:answers?|result|solutions?)\b(?: (?:to|for) [^.:\n]{1,60}?)?[*_\" ]{0,4}"
    r"(?:(?:is|are|would be|will be|should be|must be)\b|[:=])|答案[是为:\uff1a])"
)
DENIED = re.compile(
    r"(?i)(?:(?:not|n['\u2019]t|never|\bnor)(?: be| equal(?: to)?| think(?: that)?)?"
    r"|(?:more|less|fewer|greater) than) [$*(]*$"
)
RETRACTION = re.compile(
    r"(?i)\b(?:wait\W{1,3}no|no\W{1,3}wait|actually, (?:no|rec[ao]\w+)|(?:i made a|my) mistake"
    r"|(?:wait|no|oops)\W{1,3}(?:that|this)(?: is| was|'s) wrong)\b"
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|either|(?:could|might|may)(?: also)? be)\b", re.I)
_SECOND_GUESS = re.compile(r"(?im)\A[\s$*.,(]{0,9}(?:or\b.+|(?:maybe|perhaps|possibly)\b.{1,20}$)")
_SAID = re.compile(SAID, re.IGNORECASE)
_LINE = re.compile(r".*(?:\n\W{0,3}[A-Z][.)*]{0,3}$)*", re.MULTILINE)  # Lone letters below a line belong to it.
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.IGNORECASE | re.DOTALL)
_MOST = 200  # At most this many listed values are read on each side of the answer.
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELT = {word: value for value, word in enumerate(f"{_WORDS} seventeen eighteen nineteen".split())}
_SPELT |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_MARK = re.compile(rf"(?i:{SAID})|(?P<line>^ ?(?:####|A:))", re.MULTILINE)
_LABEL = re.compile(r"(?m)^ ?(?:\d{1,2}[.)]|\(?[a-hA-H][.)]) (?=\S)|(?:(?<=Option)|(?<=Guess)|(?<=Answer)) \d(?=:)")
_WORKING = re.compile(r"\([^(),]*\d ?(?:[-+*/]|\\times)[^(),]*\)$")  # This is working in brackets, after its result.
_TWO_ROOTS = re.compile(r"(\w)=-?[\d.]+\1=-?[\d.]+")  # Two equations, as x=1 and x=2, give one variable plain numbers.
_GOES_ON = re.compile(r"(?i)\b(?:so|thus|therefore|get|gives)\b[^\n\d]{0,60}\d")
_FILLER = re.compile(r"(?i)(?:[\s:*_$`\"']|\b(?:about|approximately|exactly|therefore|thus|then|just|equal to)\b)*")
_MATH = re.compile(
    r"\$\$([^$]{1,999})\$\$|\\\[(.{1,999}?)\\\]|\\\((.{1,999}?)\\\)|(?<!\d)\$([^$\n]{1,999})\$(?!\d)"
    r"|(\\begin\{[pb]matrix\}.{1,999}?\\end\{[pb]matrix\})",
    re.DOTALL,
)
_BOUND_BEFORE = re.compile(r"(?i)(?:\b(?:at least|at most|up to|over|under|above|below)|[<>]|\\[lgn]eq?) ?[$*(]*$")
_BOUND_AFTER = re.compile(r"[$*]*(?:\+(?! ?\S)|(?: \w+)? (?:or (?:more|less|fewer|so)|at (?:least|most))\b)")
_POWER = r"(?:\^\{-?\d\}|\$\^\{\d\}\$)"
_UNIT = re.compile(rf"(?<=[\d$}}]) ?(?:{SYMBOL}|[a-z]{{4,12}}(?=\^))\b{_POWER}?(?:/[a-z]+{_POWER}?)?(?! ?[-+=^])")

# A formula in plain text is made of terms that touch or have operators between them.
_OPERATOR = r"[-+/^=<>]|\*(?!\*)|(?<=\d):(?=\d)|\\(?:times|cdot|div|[lgn]eq?)(?![a-z])"
_PIECE = (
    rf"{NUMBER}(?: ?(?:{SCALE})\b)?|\\text\{{[^{{}}:]{{0,40}}\}}|(?!{_OPERATOR}|\\text)\\[a-zA-Z]++"
    r"|(?<![a-zA-Z'\u2019\\])[a-zA-Z](?![a-zA-Z'\u2019\d])"
    r"|(?<=\d)(?:[abc]{2,3}|[xyz]{2,3})\b|(?<=[\w}])_| ?%|(?<=\d)!(?=\S)"
)
_TERM = _PIECE
for _ in range(4):  # Brackets may be nested this deep.
    _TERM = rf"{_PIECE}|(?:\\?\{{|[(\[])(?:{_TERM}|{_OPERATOR}|[ ,$])++(?:\\?\}}|[)\]])"
_BETWEEN = rf"[ $]{{0,3}}+(?:(?:{_OPERATOR})[ $]{{0,3}}+){{1,3}}+| (?=\\|[a-z][\^_])|(?<=[a-z]{{2}}) "
_FORMULA = re.compile(rf"(?:(?<![a-zA-Z-])-\$?)?(?<![a-zA-Z])(?![ %])(?:{_TERM})(?:(?:{_BETWEEN})?(?:{_TERM}))*+")


def tail(text: str) -> str:
    """Return the end of a reply, without any number that the cut would leave half read."""
    return text if len(text) <= LONGEST else text[-LONGEST:].lstrip("0123456789.,")


def hedges(gap: str) -> bool:
    """Return whether the text between two values offers the second as another guess."""
    return len(gap.split()) <= 7 and _HEDGE.search(gap) is not None


def joins(gap: str) -> bool:
    """Return whether the text between two marked answers makes a list of them."""
    rest = _SAID.sub("", gap)
    return hedges(rest) or words(rest) <= {"and", "the", "final", "my", "a"}


def words(text: str) -> set[str]:
    return set(re.findall(r"(?<![\\a-z])[^\W\d_]+", text.lower()))


def closing(text: str, start: int) -> int | None:
    """Return the index at which the brace just before `start` is closed, or None if it never is."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.start()
    return None


def _box_spans(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and contents of each complete LaTeX box."""
    at, unclosed = 0, 0
    while (box := BOX.search(text, at)) and unclosed < 20:
        if (end := closing(text, box.end())) is None:
            at, unclosed = box.end(), unclosed + 1
        else:
            at = end + 1
            yield box.start(), at, text[box.end() : end]


def boxed(text: str) -> list[str]:
    """Return the contents of the last box, after those of any boxes that are offered together with it."""
    text = re.sub(r"\\boxed ([^{\s$]+)", r"\\boxed{\1}", text)
    spans = [box for box in _box_spans(text) if box[2].strip()]

    def together(left: tuple[int, int, str], right: tuple[int, int, str]) -> bool:
        gap = text[left[1] : right[0]]
        before = re.split(r"\n|[.?!] ", text[max(left[0] - 80, 0) : left[0]])[-1]
        after = re.split(r"\n|[.?!] ", text[right[1] : right[1] + 80])[0]
        if RETRACTION.search(gap):
            return False
        if len(gap) < 80 and re.search(r"\band\b", gap) and not re.search(r"[.?!]\W*\s|\b(?:so|thus)\b", gap):
            return True  # One sentence joins the two boxes with "and".
        return joins(gap) or words(gap) <= words(f"{before} {after}")

    first = len(spans) - 1
    while first > 0 and together(spans[first - 1], spans[first]):
        first -= 1
    return [contents.strip() for _, _, contents in spans[first:]]


def tags(text: str) -> list[tuple[int, int, str]]:
    """Return the start, end and contents of each pair of <answer> tags."""
    return [(tag.start(), tag.end(), tag[1]) for tag in _TAG.finditer(text)]


def last_run(text: str, spans: list[tuple[int, int, str]]) -> list[str]:
    """Return the contents of the last span, with those of any spans and second guesses that form a list with it."""
    first = len(spans) - 1
    while first > 0 and joins(text[spans[first - 1][1] : spans[first][0]]):
        first -= 1
    return [contents for _, _, contents in spans[first:]] + _SECOND_GUESS.findall(text[spans[-1][1] :]) if spans else []


def marked(text: str) -> list[str]:
    """Return the final answer in tags, in a box or after "the answer is", with any that are offered beside it."""
    text = tail(text)
    *earlier, last = RETRACTION.split(text)
    if not earlier or not re.search(r"\w", last):
        return _marked(text)
    return _marked(last) or ([last] if _marked(text) else [])


def _marked(text: str) -> list[str]:
    if tagged := last_run(text, tags(text)):
        return [inner for contents in tagged for inner in marked(contents) or [contents]]
    if offered := last_run(text, [box for box in _box_spans(text) if box[2].strip()]):
        return [re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1", contents) for contents in offered]
    said = list(re.finditer(rf"(?:{SAID}|^####)[\s:*]*", text, re.IGNORECASE | re.MULTILINE))
    ends = [*(mark.start() for mark in said[1:]), len(text)]
    lines = [(mark, _LINE.findall(text, mark.end(), end)[0]) for mark, end in zip(said, ends, strict=False)]
    return last_run(text, [(mark.start(), mark.end() + len(line), line) for mark, line in lines])


@dataclass
class _Value:
    start: int
    end: int
    text: str
    marked: bool = False


def final_answer(text: str, numeric: bool = False) -> list[str]:
    """Return the values that a reply offers together, in LaTeX. `numeric` says that one number is expected."""
    text = tail(text)
    spans = tags(text)
    if spans and not boxed(text[spans[-1][1] :]):
        return [value for contents in last_run(text, spans) for value in final_answer(contents, numeric)]
    if boxes := boxed(text):
        boxes = [inner for contents in boxes for inner in boxed(contents) or [contents]]  # Boxes may be nested.
        *earlier, last = (_in_formula(tidy(contents), numeric) for contents in dict.fromkeys(boxes))
        return [value for values in earlier if not set(values) <= set(last) for value in values] + last
    text = re.sub(r"_(?<![\w})]_)_?([^_\n]{1,40})__?(?![\w{])", r"\1", text)  # This removes Markdown italics.
    text = tidy(text).strip()
    if not numeric and not has_prose(text) and not re.search(r"\n|^A:|#", text):
        return split(text)
    return _in_prose(text, numeric)


def _in_formula(contents: str, numeric: bool) -> list[str]:
    """Return the values in a box or a formula. Where a number is expected, words may stand around it."""
    phrase = unwrapped(contents)
    if not (numeric and has_prose(phrase)):
        return split(contents)
    phrase = _UNIT.sub(" units", phrase)
    values = [value for value in _values(phrase) if re.search(r"[\d\\]", value.text)]
    return [] if any(_is_denied(phrase, value) for value in values) else [value.text for value in values]


def _in_prose(text: str, numeric: bool) -> list[str]:
    """Return the last marked value, or else the last value, with any that are listed beside it."""
    text = text.replace(r"\boxed", "")  # Any box that is left is empty or was cut off.
    text = re.sub(r"(?:[Nn]egative|[Mm]inus) (?=\d)", "-", re.sub(r"(\d) ?x ?(?=\d)", r"\1 \\times ", text))
    text = _UNIT.sub(lambda unit: " units" if numeric or re.search(r"\w\w", unit[0]) else unit[0], text)
    if len(set(_LABEL.findall(text))) > 1:
        text = _LABEL.sub("", text)
    values = [value for value in _values(text) if not _is_denied(text, value)]
    marks = [mark for mark in _MARK.finditer(text) if not _is_intermediate(text, mark)]
    starts = {_FILLER.match(text, mark.end()).end(): mark for mark in marks}  # type: ignore[union-attr]
    for value in values:
        if mark := next((starts[at] for at in range(value.start, value.start + 3) if at in starts), None):
            rest = text[value.end : value.end + 200].partition("\n")[0]
            heading = mark["line"] and re.search(r"\d|^[.)] \w", rest)
            goes_on = mark[0].endswith(":") and _GOES_ON.search(rest.partition(". ")[0])
            sentence = re.match(r" [a-z]{2}", rest) and (value.text.isalpha() or goes_on)
            value.marked |= not (heading or sentence)
    values = [value for value in values if value.marked or re.search(r"[\d\\]", value.text)]
    if not values:
        return spelt(text.lower())
    anchor = _anchor(text, values, marks)
    later = RETRACTION.split(text[values[anchor].end :])
    if len(later) > 1 and re.search(r"\d", later[-1]):
        return _in_prose(later[-1], numeric)
    return [part for value in _listed_with(text, values, anchor) for part in _in_formula(value.text, numeric)]


def _values(text: str) -> Iterator[_Value]:
    """Yield the formulas of a text: those between LaTeX's delimiters, and those in the plain text around them."""

    def plain(start: int, end: int) -> Iterator[_Value]:
        return (_Value(*found.span(), found[0].replace("$", "")) for found in _FORMULA.finditer(text, start, end))

    at = 0
    for span in _MATH.finditer(text):
        if not has_prose(inner := next(filter(None, span.groups())).strip()) and inner.strip("*"):
            yield from plain(at, span.start())
            yield _Value(span.start(), span.end(), inner.rstrip(".,"))
            at = span.end()
    yield from plain(at, len(text))


def _is_denied(text: str, value: _Value) -> bool:
    """Return whether the text rules this value out, or gives it only as a bound."""
    before = _before(text, value, 20)
    return bool(DENIED.search(before) or _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(text, value.end))


def _is_intermediate(text: str, mark: re.Match[str]) -> bool:
    """Return whether a "Solution:" or "result" only opens the working, or gives a result along the way."""
    if not re.match(r"(?i)result|solution.*:", mark[0]) or text.endswith(("final ", "Final "), 0, mark.start()):
        return False
    rest = text[mark.end() : mark.end() + 1000].lstrip("* \n")
    return bool(_GOES_ON.search(rest) or re.search(r"\n.*\d", rest))


def spelt(text: str) -> list[str]:
    """Return the whole numbers below a hundred that a text in lower case spells out."""
    if re.search(r"hundred|thousand|illion|half|third|quarter|(?:not|n't)\b", text):
        return []
    text = re.sub(r"\b(?:no|this|that|the|which|each|any) one\b|\bone (?:of|must|can|could|would)\b", "", text)
    found = [re.split("[- ]", each) for each in re.findall(rf"(?:(?:{_TENS.replace(' ', '|')}) )?[a-z-]+", text)]
    return [str(sum(_SPELT.get(word, 0) for word in each)) for each in found if each[0] in _SPELT]


def _anchor(text: str, values: list[_Value], marks: list[re.Match[str]]) -> int:
    """Return the index of the likeliest answer: the last that is marked, or else announced, or bold, or the last."""
    if marked_at := [index for index, value in enumerate(values) if value.marked]:
        return marked_at[-1]
    indices = list(range(len(values)))
    if marks and not marks[-1]["line"]:
        start = marks[-1].end()
        line = range(start, start + len(text[start:].partition("\n")[0]))
        indices = [index for index in indices if values[index].start in line] or indices
    last = values[indices[-1]]
    sentence = [index for index in indices[-6:] if not re.search(r"\. |\n", text[values[index].end : last.start])]
    bold = [index for index in sentence if re.search(r"(?:^|\s)\*\*\$?$", _before(text, values[index], 4))]
    outside = [index for index in sentence if not re.search(r"\([^()]*$", _before(text, values[index], 80))]
    outside = [index for index in outside if not _WORKING.match(values[index].text)]
    return (bold or outside or indices)[-1]


def _listed_with(text: str, values: list[_Value], anchor: int) -> list[_Value]:
    """Return the value at index `anchor`, with the neighbouring values that form a list with it."""

    def listed(index: int, leftwards: bool) -> bool:
        left, right = values[index], values[index + 1]
        gap = re.sub(r"[$*`]", "", text[left.end : right.start])
        before = re.split(r"[\d\n]|[.?!] ", _before(text, left, 80))[-1]
        after = re.split(r"[\d\n]|[.?!] ", text[right.end : right.end + 80])[0]
        if left.marked and right.marked:
            return joins(gap) or words(gap) <= words(before + " " + after)
        if hedges(gap):
            return not (leftwards and right.marked and _MARK.search(gap))
        if leftwards and right.marked:
            return False
        if "=" in left.text + right.text:
            named = all(re.match(r"\w ?=", value.text) for value in (left, right))
            set_one_variable = _TWO_ROOTS.fullmatch((left.text + right.text).replace(" ", "")) is not None
            return named and (gap.strip() in (",", "and") or (not words(gap) and set_one_variable))
        if gap == ", " and after[:1] == " " and re.match(r"(?:In|On|At|By|After)\b", before):
            return False
        if _WORKING.match(right.text):
            return False
        if gap.strip() in ("to", "vs", "then"):
            return not before.strip() or left.marked
        if gap.strip() == ":" and before.strip():  # The left value is part of a label, such as "Day 3".
            return False
        if re.search(r"[.?!(—]|\n\n", gap) and not words(after) <= words(gap):  # A remark begins with a number.
            return False
        frame = words(before + " " + after) if re.search(r"[\n,;.?!]|\band\b", gap) else set()
        return words(gap) <= {"and", *frame}  # Nothing new is said between the two values.

    first = last = anchor
    while first > max(anchor - _MOST, 0) and listed(first - 1, leftwards=True):
        first -= 1
    while last + 1 < min(len(values), anchor + _MOST) and listed(last, leftwards=False):
        last += 1
    return values[first : last + 1]


def _before(text: str, value: _Value, length: int) -> str:
    return text[max(value.start - length, 0) : value.start]
