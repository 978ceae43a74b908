"""Whether the Python in a reply passes all of a task's tests."""

import contextlib
import math
import re
from collections.abc import Collection
from typing import Any

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask
from burnish.core.records import Task
from burnish.rewards.base import Reward
from burnish.rewards.cases import Tests, read_tests
from burnish.sandbox import trial
from burnish.sandbox.sandbox import Sandbox

_ONE_PROCESS = {"capsys", "capfd", "caplog", "monkeypatch", "patch", "redirect_stdout", "tempfile"}
_DECIMAL = re.compile(r"-?\d{1,30}(?:\.\d+)?(?:e[-+]?\d{1,2})?")


class Code(Reward, Sandbox):
    name = "code"
    let_code_see_tests: bool = False

    def prepare(self) -> None:
        if self.url is None:
            _ = self.box

    def check(self, task: Task) -> None:
        self._tests(task)

    async def score(self, reply: Reply, task: Task) -> float:
        tests = self._tests(task)
        self.prepare()
        source = program_in(reply, tests.function, bool(tests.streams), tests.names)
        if tests.stub and not re.search(rf"(?m)^\S.*\b{tests.function}\b", source) and source.lstrip("\n")[:1] in " \t":
            source = f"{tests.stub}\n{source}" * bool(source.strip())  # a body, which continues the prompt
        return float(bool(source.strip()) and await self._passes(source, tests))

    async def _passes(self, source: str, tests: Tests) -> bool:
        for stdin, expected in tests.streams:
            outcome = await self.run(source, stdin)
            if not outcome.clean or not _same_output(outcome.stdout, expected):
                return False
        if tests.calls and tests.function:
            results = await trial.call(self, source, tests.prelude, tests.function, [call[:2] for call in tests.calls])
            pairs = zip(results or (), tests.calls, strict=False)
            if results is None or not all(any(_alike(got, each) for each in call[2]) for got, call in pairs):
                return False
        script = tests.prelude, tests.script, tests.function, tests.use_pytest, self.let_code_see_tests
        return not tests.script or await trial.examine(self, source, *script)

    def _tests(self, task: Task) -> Tests:
        tests = read_tests(task)
        if tests.script and self.url is not None and not self.let_code_see_tests:
            raise BadTask(f"an HTTP sandbox cannot keep assert or pytest cases from the solution. {trial.SHARED}")
        if (shared := tests.names & _ONE_PROCESS - {tests.function}) and not self.let_code_see_tests:
            raise BadTask(f"its tests use {min(shared)}, which does not reach another process. {trial.SHARED}")
        return tests


def program_in(reply: str, function: str | None, whole_program: bool, names: Collection[str] = ()) -> str:
    """The last block of Python that is a solution, since an example of its use often follows; or else all the reply."""
    lines: list[str] | None = None
    blocks, indent, language = [], 0, ""
    for line in [*reply.split("\n"), "```"]:
        if lines is None and (fence := re.search(r"(?:```+|<code>) ?([\w+]*)\s*$", line[-60:])):
            lines, language, indent = [], fence[1].lower(), len(line) - len(line.lstrip())
        elif lines is not None and line.rstrip().endswith(("```", "</code>")):
            lines.append(re.sub(r"(?:`{3,9}|</code>)$", "", line.rstrip()).removeprefix(" " * indent))
            blocks += [(language.startswith("py"), "\n".join(lines))] if re.match(r"py|$", language) else []
            lines = None
        elif lines is not None:
            lines.append(line.removeprefix(" " * indent))
    sign = r"print|stdout" if whole_program else r"(?m)^(?:def|class) "
    wanted = "|".join(map(re.escape, [function] if function else names))
    named = rf"\b(?:def|class) (?:{wanted})\b" if wanted and not whole_program else sign
    ranked = [(bool(re.search(named, text)), bool(re.search(sign, text)), python, text) for python, text in blocks]
    return max(reversed(ranked), key=lambda block: block[:3])[3] if ranked else reply


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _same_output(got: str, expected: str) -> bool:
    """A number that is expected with decimals may be written with others."""

    def same_word(a: str, b: str) -> bool:
        return a == b or bool(
            "." in b and _DECIMAL.fullmatch(a) and _DECIMAL.fullmatch(b) and _alike(float(a), float(b))
        )

    def same_line(a: str, b: str) -> bool:
        return a == b or (a.count(" ") == b.count(" ") and all(map(same_word, a.split(" "), b.split(" "))))

    ours, theirs = _lines(expected), _lines(got)
    return len(ours) == len(theirs) and all(map(same_line, theirs, ours))


def _alike(got: Any, expected: Any) -> bool:
    """As JSON would have it, where a tuple or an array is a list and a key is text."""
    got = got.tolist() if hasattr(type(got), "tolist") else got
    if isinstance(expected, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(expected) and all(map(_alike, got, expected))
    if isinstance(expected, dict):
        if not isinstance(got, dict) or len(got) != len(expected):
            return False
        keyed = {
            str(key) if isinstance(key, int) and abs(key) < 2**64 else key: item for key, item in got.items()
        } | got
        return all(key in keyed and _alike(keyed[key], item) for key, item in expected.items())
    with contextlib.suppress(ArithmeticError):
        if isinstance(expected, float) and isinstance(got, int | float):
            return math.isclose(got, expected, rel_tol=1e-6, abs_tol=1e-9 * (expected == 0))
        return bool(got == expected)
    return False
