"""The `exact`, `format`, `length` and `repetition` rewards need nothing but the text of a reply."""

import re
import unicodedata
from typing import Literal, Self

import regex
from pydantic import Field, field_validator, model_validator

from burnish.chat.messages import END_THINK, THINK, Reply
from burnish.core.errors import BadTask
from burnish.core.records import Task
from burnish.data.names import column
from burnish.rewards.base import Reward, answer_of
from burnish.rewards.final_answer import LONGEST, hedges, marked
from burnish.rewards.notation import as_text


def normalised(text: str) -> str:
    """Return a text without case, articles or punctuation. The signs that tell -5 from 5, or C++ from C, stay."""
    text = unicodedata.normalize("NFKC", text).casefold().lstrip("# ")
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|['\u2018\u2019]|(?<=[^\W\d])\.(?=[^\W\d])", "", text)
    text = re.sub(r"(?<=\d)\*(?=\d)", "\xd7", text)
    brackets = "" if re.search(r"[(\[]-?[\d.]+, ?-?[\d.]+[)\]]", text) else r"()\[\]"  # Intervals keep theirs.
    punctuation = rf"[,;!?\"\u201c\u201d«»{brackets}{{}}*_`。]|[.:](?!\d)|(?<=[^\W\d]{{2}})-|-(?=[^\W\d]{{2}})"
    words = re.sub(punctuation, " ", text).split()
    return " ".join([word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:])


def says(reply: str, answer: str, strict: bool = False) -> bool:
    """Return whether the whole reply, or everything that it marks as its answer, is the text `answer`."""

    def same(text: str) -> bool:
        return text.strip() == answer.strip() or (not strict and normalised(text) == plain != "")

    def stated(text: str) -> bool:
        """Return whether a text opens with the answer, and no other guess (a hedge or a lone word) follows."""
        ends = list(re.finditer(r"\. |,? (?:because|since) ", text))[: answer.count(". ") + 1]
        rests = [text[end.end() :] for end in ends if same(text[: end.start()])]
        guesses_again = (hedges(" ".join(rest.split()[:4])) or re.match(r"\w+\.", rest) for rest in rests)
        return same(text) or not all(guesses_again)

    answer = re.sub(r"^\\text\w*\{(.*)\}$", r"\1", answer)
    plain, whole = normalised(answer), len(reply) <= len(answer) + LONGEST
    return (whole and same(reply)) or (bool(offered := marked(reply)) and all(map(stated, set(offered))))


class Exact(Reward):
    """Give 1 if the reply is the task's answer. Case, articles and punctuation are ignored unless `strict` is set."""

    name = "exact"
    strict: bool = False

    def check(self, task: Task) -> None:
        self._answers(task)

    async def score(self, reply: Reply, task: Task) -> float:
        return float(any(says(reply, answer, self.strict) for answer in self._answers(task)))

    def _answers(self, task: Task) -> list[str]:
        answer = answer_of(task, self.name)
        if isinstance(answer, dict):  # SQuAD and Search-R1 keep their answers in a dict.
            answer = column(answer, "target", "text", "aliases") or answer
        answers = answer if isinstance(answer, list | tuple) else [answer]
        if any(isinstance(each, dict | list) for each in answers):
            raise BadTask(f"the answer is {answer!r:.60}. Make it text or a list of texts.")
        return list(map(as_text, answers))


class Format(Reward):
    """Give -1 if the reply is empty, its think tags are malformed, or it lacks `pattern`. Otherwise give 0."""

    name = "format"
    pattern: str | None = None
    think: bool = False

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            regex.compile(pattern or "")
        except regex.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern

    async def score(self, reply: Reply, task: Task) -> float:
        whole = reply.whole.lstrip()
        tags = whole.count(THINK), whole.count(END_THINK)  # The prompt may have opened the reasoning.
        closed = tags == (0, 1) or (tags == (1, 1) and whole.startswith(THINK))
        if not reply.strip() or not (closed or (tags == (0, 0) and not self.think)):
            return -1.0
        try:
            return 0.0 if regex.search(self.pattern or "", reply.strip(), regex.DOTALL, timeout=0.25) else -1.0
        except TimeoutError:
            return -1.0


def _words(text: str) -> list[str]:
    """Split a text into words. A Chinese character is one, as are 30 others, so omitting spaces escapes no penalty."""
    return re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]{1,30}", text)


class Length(Reward):
    """Penalise a long reply, from 0 at the length `start` to -1 at the length `limit`."""

    name = "length"
    start: int = Field(default=0, ge=0)
    limit: int = Field(default=500, ge=1)
    unit: Literal["words", "characters", "tokens"] = "words"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.start >= self.limit:
            raise ValueError("the penalty rises from start to limit, so set limit above start")
        return self

    async def score(self, reply: Reply, task: Task) -> float:
        if self.unit == "tokens" and reply.tokens:
            size = reply.tokens
        else:
            size = len(reply if self.unit == "characters" else _words(reply))
        return 0.0 - min(max(size - self.start, 0) / (self.limit - self.start), 1.0)


class Repetition(Reward):
    """Penalise a reply by the fraction of its word n-grams that are repeats."""

    name = "repetition"
    n: int = Field(default=3, ge=1)

    async def score(self, reply: Reply, task: Task) -> float:
        words = _words(reply.lower())
        ngrams = [tuple(words[start : start + self.n]) for start in range(len(words) - self.n + 1)]
        return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0
