"""The `code` reward: whether the Python in a reply passes all of a task's tests."""

import ast
import base64
import contextlib
import json
import math
import pickletools
import re
import warnings
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask
from burnish.core.records import Task
from burnish.data.names import ANSWERS, column
from burnish.rewards.base import Reward, question_of
from burnish.sandbox import trial
from burnish.sandbox.sandbox import Sandbox

_TESTS = ("tests", "test_cases", "test_list", "test", "input_output", "verification_info.test_cases", *ANSWERS)
_SUITES = ("public_test_cases", "private_test_cases", "public_tests", "private_tests", "generated_tests")
_FUNCTION = ("entry_point", "fn_name", "function_name", "func_name", "test_case_function")
_INPUT, _OUTPUT = ("args", "input", "stdin"), ("output", "expected", "expected_output", "stdout", "expected_stdout")
LARGEST_SUITE = 2**28  # bytes, once it is unpacked
_FORMS = 'Give it "tests": asserts, a pytest file, or a list of {"input": ..., "output": ...}.'
_ONE_PROCESS = {"capsys", "capfd", "caplog", "monkeypatch", "patch", "redirect_stdout", "tempfile"}
_DECIMAL = re.compile(r"-?\d{1,30}(?:\.\d+)?(?:e[-+]?\d{1,2})?")


@dataclass
class Tests:
    function: str | None = None
    streams: list[tuple[str, str]] = field(default_factory=list)  # stdin, and the stdout expected
    calls: list[tuple[list[Any], dict[str, Any], list[Any]]] = field(default_factory=list)  # with each right result
    script: str = ""
    use_pytest: bool = False
    names: set[str] = field(default_factory=set)  # that the script uses
    stub: str = ""  # the prompt, if it is Python that ends with the function's head
    prelude: str = ""  # the imports and helpers that the task gives, to the solution and to the tests alike


def read_tests(task: Task) -> Tests:
    given, function = _suites(task) or _json(column(task, *_TESTS)), column(task, *_FUNCTION)
    if isinstance(metadata := _json(column(task, "metadata")), dict):
        function = function or column(metadata, *_FUNCTION)
    if given is None and column(task, "inputs", *_INPUT) is not None:
        given = dict(task)
        if function and isinstance(given.get("args"), str):  # cells of a table, which are all text
            given |= {name: _json(given[name], scalars=True) for name in ("args", "kwargs", *_OUTPUT) if name in given}
    wrapped = isinstance(given, dict) and "inputs" in given
    if isinstance(given, dict):
        function = function or column(given, *_FUNCTION)
        inputs, outputs = _json(given.get("inputs")), _json(given.get("outputs"))
        if wrapped and not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise BadTask("its tests' inputs and outputs are not two lists of one length. Mend them.")
        given = [{"input": a, "output": b} for a, b in zip(inputs, outputs, strict=True)] if wrapped else [given]
        wrapped = wrapped and all(isinstance(each, list) and len(each) == 1 for each in outputs)  # as in some of APPS
    cases = given if isinstance(given, list | tuple) else [] if given is None else [given]
    tests, script = Tests(None if function is None else str(function).strip()), []
    _add_prelude(tests, task, cases)
    for case in cases:
        text = column(case, "assert_code", "code") if isinstance(case, dict) else case
        if isinstance(text, str):
            script.append(text)
        elif isinstance(case, dict):
            _add_case(tests, case, wrapped)
        else:
            raise BadTask(f"a test is {case!r:.60}. {_FORMS}")
    if script:
        setup = column(task, "test_setup_code", "test_imports") or []
        _add_script(tests, "\n".join([*([setup] if isinstance(setup, str) else setup), *script]))
    if not (tests.streams or tests.calls or tests.script):
        raise BadTask(f"this row has no tests (its fields: {', '.join(map(str, task)):.150}). {_FORMS}")
    return tests


def _suites(task: Task) -> list[Any]:
    """LiveCodeBench's and CodeContests' cases, which are in several columns."""
    cases: list[Any] = []
    for name in _SUITES:
        suite = _json(column(task, name)) or []
        try:
            if isinstance(suite, str):  # a pickled text, which is read without being run
                pickled = zlib.decompressobj().decompress(base64.b64decode(suite), LARGEST_SUITE)
                suite = json.loads(next(text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)))
            if isinstance(suite, dict):
                suite = [{"input": a, "output": b} for a, b in zip(suite["input"], suite["output"], strict=True)]
            cases += suite
        except (ValueError, KeyError, TypeError, StopIteration, zlib.error):
            raise BadTask(f"its {name} cannot be read, or are over {LARGEST_SUITE >> 20} MB. {_FORMS}") from None
    return cases


def _add_prelude(tests: Tests, task: Task, cases: Collection[Any]) -> None:
    """A prompt of HumanEval's has helpers that a reply need not repeat, and that it must not replace in the tests."""
    prefixes = [column(each, "import_prefix") for each in (task, *cases) if isinstance(each, dict)]
    tests.prelude = next((str(prefix) for prefix in prefixes if prefix), "")
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        *before, last = _parse(prompt := question_of(task)).body
        if isinstance(last, ast.FunctionDef) and last.name == tests.function:
            tests.stub, tests.prelude = prompt, "\n".join([*map(ast.unparse, before), tests.prelude])


def _add_case(tests: Tests, case: dict[str, Any], may_be_wrapped: bool) -> None:
    given, expected = ([case[name] for name in names if name in case] for names in (_INPUT, _OUTPUT))
    if not expected:
        raise BadTask(f"a test has no output: {case!r:.60}. {_FORMS}")
    value, result = (next((each for each in found if each is not None), None) for found in (given, expected))
    tests.function = tests.function or column(case, *_FUNCTION)
    if tests.function is None or case.get("stdin") is not None:
        if case.get("args") is not None:
            raise BadTask('a test has args, but no function is named. Give the row an "entry_point".')
        stdin, stdout = (
            "\n".join(map(str, x)) if isinstance(x, list) else "" if x is None else str(x) for x in (value, result)
        )
        tests.streams.append((stdin.replace("\r\n", "\n"), stdout))
        return
    results = [result, *(result if may_be_wrapped and isinstance(result, list) and len(result) == 1 else [])]
    if isinstance(value, str) and "args" not in case:  # the arguments and the result are written out
        value, results = _arguments(value), [*results, _json(result, scalars=True)]
    keywords = value if isinstance(value, dict) else case.get("kwargs") or {}
    arguments = (
        [] if value is None or value is keywords else list(value) if isinstance(value, list | tuple) else [value]
    )
    tests.calls.append((arguments, keywords, results))


def _arguments(text: str) -> list[Any]:
    """JSON on each line, or Python with commas between; or else the text is the one argument."""
    with contextlib.suppress(ValueError, RecursionError):
        return list(map(json.loads, text.strip().split("\n")))
    written = _json(f"[{text}]") if text.strip() else None
    return written if isinstance(written, list) else [text]


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _add_script(tests: Tests, script: str) -> None:
    try:
        tree = _parse(script)
        # Classes are left to the solution's side, where their objects have to be.
        helpers = [ast.unparse(node) for node in _parse(tests.prelude).body if not isinstance(node, ast.ClassDef)]
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadTask(f"its tests are not Python ({error}). {_FORMS}") from None
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    tests.use_pytest = any(name.lower().startswith("test") for name in defined - used) or any(
        isinstance(node, ast.ClassDef) and "TestCase" in "".join(map(ast.unparse, node.bases)) for node in tree.body
    )
    at_once = [
        each
        for node in tree.body
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for each in ast.walk(node)
    ]
    if "check" in defined - used and not tests.use_pytest:
        if tests.function is None:
            raise BadTask('its tests define check, but no function is named. Give the row an "entry_point".')
        script += f"\ncheck({tests.function})"
    elif not tests.use_pytest and not re.search(r"assert|raise", script):
        raise BadTask(f"its tests assert nothing: {script!r:.60}. {_FORMS}")
    elif not tests.use_pytest and not any(isinstance(node, ast.Assert | ast.Call) for node in at_once):
        raise BadTask("its tests are never run, so any reply would pass. Call them, or name them test_...")
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    tests.names = used - defined | attributes & {"patch", "redirect_stdout"}
    if tests.prelude and (tests.function or "").isidentifier():  # which a star import may have covered
        helpers.append(f"from solution import {tests.function}")
    tests.script = "\n".join([*helpers, script])


def _json(value: Any, scalars: bool = False) -> Any:
    if isinstance(value, str) and (scalars or value.lstrip().startswith(("[", "{"))):
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return read(value)
    return value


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
