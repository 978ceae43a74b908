"""This module finds the answers that a reply marks as final. The policy writes the text, so every search is linear."""

import re
from collections.abc import Iterator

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
_SAID = re.compile(SAID, re.IGNORECASE)
_LINE = re.compile(r".*(?:\n\W{0,3}[A-Z][.)*]{0,3}$)*", re.MULTILINE)  # Lone letters below a line belong to it.
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.IGNORECASE | re.DOTALL)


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


def second_guess(rest: str) -> list[str]:
    """Return the text after a marked answer, in a list, if it begins by offering another answer."""
    return re.findall(r"(?im)\A[\s$*.,(]{0,9}(?:or\b.+|(?:maybe|perhaps|possibly)\b.{1,20}$)", rest)


def closing(text: str, start: int) -> int | None:
    """Return the index at which the brace just before `start` is closed, or None if it never is."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.start()
    return None


def boxes(text: str) -> Iterator[tuple[int, int, str]]:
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
    spans = [box for box in boxes(text) if box[2].strip()]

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
    return [contents for _, _, contents in spans[first:]] + second_guess(text[spans[-1][1] :]) if spans else []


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
    if offered := last_run(text, [box for box in boxes(text) if box[2].strip()]):
        return [re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1", contents) for contents in offered]
    said = list(re.finditer(rf"(?:{SAID}|^####)[\s:*]*", text, re.IGNORECASE | re.MULTILINE))
    ends = [*(mark.start() for mark in said[1:]), len(text)]
    lines = [(mark, _LINE.findall(text, mark.end(), end)[0]) for mark, end in zip(said, ends, strict=False)]
    return last_run(text, [(mark.start(), mark.end() + len(line), line) for mark, line in lines])
