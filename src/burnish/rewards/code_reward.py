"""The `code` reward reads a task's tests in the formats of common data sets, and runs a reply's Python against them."""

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
from burnish.sandbox.sandbox import SHARED, Sandbox, call_each, examine

_TESTS = ("tests", "test_cases", "test_list", "test", "input_output", "verification_info.test_cases", *ANSWERS)
_SUITES = ("public_test_cases", "private_test_cases", "public_tests", "private_tests", "generated_tests")
_FUNCTION = ("entry_point", "fn_name", "function_name", "func_name", "test_case_function")
_INPUT, _OUTPUT = ("args", "input", "stdin"), ("output", "expected", "expected_output", "stdout", "expected_stdout")
LARGEST_SUITE = 2**28  # The size is in bytes, after unpacking.
_FORMS = 'Give it "tests": asserts, a pytest file, or a list of {"input": ..., "output": ...}.'
_ONE_PROCESS = {"capsys", "capfd", "caplog", "monkeypatch", "patch", "redirect_stdout", "tempfile"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DECIMAL = re.compile(r"-?\d{1,30}(?:\.\d+)?(?:e[-+]?\d{1,2})?")


@dataclass
class Tests:
    """Tests holds a task's test cases, in three forms: stdin and stdout, calls of `function`, and a script."""

    function: str | None = None
    streams: list[tuple[str, str]] = field(default_factory=list)  # Each is a stdin and the expected stdout.
    calls: list[tuple[list[Any], dict[str, Any], list[Any]]] = field(default_factory=list)  # args, kwargs, good results
    script: str = ""  # This is the source of the assert statements or of the pytest file.
    use_pytest: bool = False
    names: set[str] = field(default_factory=set)  # The script uses these names and does not define them.
    stub: str = ""  # This is the prompt, if the prompt is Python that ends with the function's signature.
    prelude: str = ""  # The task gives these imports and helpers to both the solution and the tests.


def read_tests(task: Task) -> Tests:
    given, function = _suites(task) or _decoded(column(task, *_TESTS)), column(task, *_FUNCTION)
    if isinstance(metadata := _decoded(column(task, "metadata")), dict):
        function = function or column(metadata, *_FUNCTION)
    if given is None and column(task, "inputs", *_INPUT) is not None:
        given = dict(task)
        if function and isinstance(given.get("args"), str):  # The cells of a table are all text.
            for name in given.keys() & {"args", "kwargs", *_OUTPUT}:
                given[name] = _decoded(given[name], scalars=True)
    wrapped = isinstance(given, dict) and "inputs" in given
    if isinstance(given, dict):
        function = function or column(given, *_FUNCTION)
        inputs, outputs = _decoded(given.get("inputs")), _decoded(given.get("outputs"))
        if wrapped and not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise BadTask("its tests' inputs and outputs are not two lists of one length. Mend them.")
        given = [{"input": a, "output": b} for a, b in zip(inputs, outputs, strict=True)] if wrapped else [given]
        wrapped = wrapped and all(isinstance(each, list) and len(each) == 1 for each in outputs)  # APPS may do this.
    if not isinstance(given, list | tuple):
        given = [] if given is None else [given]
    tests, script = Tests(None if function is None else str(function).strip()), []
    _add_prelude(tests, task, given)
    for case in given:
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
    """Return the test cases of a LiveCodeBench or CodeContests row, which spreads them over several columns."""
    cases: list[Any] = []
    for name in _SUITES:
        suite = _decoded(column(task, name)) or []
        try:
            if isinstance(suite, str):  # This is a pickled string. It is read without running the pickle.
                pickled = zlib.decompressobj().decompress(base64.b64decode(suite), LARGEST_SUITE)
                suite = json.loads(next(text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)))
            if isinstance(suite, dict):
                suite = [{"input": a, "output": b} for a, b in zip(suite["input"], suite["output"], strict=True)]
            cases += suite
        except (ValueError, KeyError, TypeError, StopIteration, zlib.error):
            raise BadTask(f"its {name} cannot be read, or are over {LARGEST_SUITE >> 20} MB. {_FORMS}") from None
    return cases


def _add_prelude(tests: Tests, task: Task, cases: Collection[Any]) -> None:
    """Set `tests.prelude` and `tests.stub` from the task's `import_prefix` and from a prompt that is Python."""
    prefixes = [column(each, "import_prefix") for each in (task, *cases) if isinstance(each, dict)]
    tests.prelude = next((str(prefix) for prefix in prefixes if prefix), "")
    # A HumanEval prompt has helpers that a reply need not repeat, and must not replace in the tests.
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
        tests.streams.append((_stream_text(value).replace("\r\n", "\n"), _stream_text(result)))
        return
    results = [result, *(result if may_be_wrapped and isinstance(result, list) and len(result) == 1 else [])]
    if isinstance(value, str) and "args" not in case:  # The arguments and the result are written as text.
        value, results = _parse_arguments(value), [*results, _decoded(result, scalars=True)]
    keywords = value if isinstance(value, dict) else case.get("kwargs") or {}
    if value is None or value is keywords:
        value = []
    tests.calls.append((list(value) if isinstance(value, list | tuple) else [value], keywords, results))


def _stream_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(str, value))
    return "" if value is None else str(value)


def _parse_arguments(text: str) -> list[Any]:
    """Parse a call's arguments from JSON lines or comma-separated Python. Any other text is one argument."""
    with contextlib.suppress(ValueError, RecursionError):
        return list(map(json.loads, text.strip().split("\n")))
    written = _decoded(f"[{text}]") if text.strip() else None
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
    statements = [node for node in tree.body if not isinstance(node, _DEFINITIONS)]
    run_on_import = [node for statement in statements for node in ast.walk(statement)]
    if "check" in defined - used and not tests.use_pytest:
        if tests.function is None:
            raise BadTask('its tests define check, but no function is named. Give the row an "entry_point".')
        script += f"\ncheck({tests.function})"
    elif not tests.use_pytest and not re.search(r"assert|raise", script):
        raise BadTask(f"its tests assert nothing: {script!r:.60}. {_FORMS}")
    elif not tests.use_pytest and not any(isinstance(node, ast.Assert | ast.Call) for node in run_on_import):
        raise BadTask("its tests are never run, so any reply would pass. Call them, or name them test_...")
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    tests.names = used - defined | attributes & {"patch", "redirect_stdout"}
    if tests.prelude and (tests.function or "").isidentifier():  # A star import may have shadowed the function.
        helpers.append(f"from solution import {tests.function}")
    tests.script = "\n".join([*helpers, script])


def _decoded(value: Any, scalars: bool = False) -> Any:
    if isinstance(value, str) and (scalars or value.lstrip().startswith(("[", "{"))):
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return read(value)
    return value


class Code(Reward, Sandbox):
    """Give 1 if the Python in the reply passes all of the task's tests, in a sandbox."""

    name = "code"
    let_code_see_tests: bool = False

    def check(self, task: Task) -> None:
        self._tests(task)

    async def score(self, reply: Reply, task: Task) -> float:
        tests = self._tests(task)
        self.prepare()
        source = program_in(reply, tests.function, bool(tests.streams), tests.names)
        if not source.strip():
            return 0.0
        if tests.stub and not re.search(rf"(?m)^\S.*\b{tests.function}\b", source) and source.lstrip("\n")[:1] in " \t":
            source = f"{tests.stub}\n{source}"  # The reply is only a function's body, which continues the prompt.
        return float(await self._passes(source, tests))

    async def _passes(self, source: str, tests: Tests) -> bool:
        for stdin, expected in tests.streams:
            outcome = await self.run(source, stdin)
            if not outcome.clean or not _same_output(outcome.stdout, expected):
                return False
        if tests.calls and tests.function:
            results = await call_each(self, source, tests.prelude, tests.function, [call[:2] for call in tests.calls])
            pairs = zip(results or (), tests.calls, strict=False)
            if results is None or not all(any(_alike(got, each) for each in call[2]) for got, call in pairs):
                return False
        script = tests.prelude, tests.script, tests.function, tests.use_pytest, self.let_code_see_tests
        return not tests.script or await examine(self, source, *script)

    def _tests(self, task: Task) -> Tests:
        tests = read_tests(task)
        if tests.script and self.url is not None and not self.let_code_see_tests:
            raise BadTask(f"an HTTP sandbox cannot keep assert or pytest cases from the solution. {SHARED}")
        if (shared := tests.names & _ONE_PROCESS - {tests.function}) and not self.let_code_see_tests:
            raise BadTask(f"its tests use {min(shared)}, which does not reach another process. {SHARED}")
        return tests


def program_in(reply: str, function: str | None, whole_program: bool, names: Collection[str] = ()) -> str:
    """Return the last Python block that looks like a solution, as a usage example may follow; or the whole reply."""
    lines: list[str] | None = None
    blocks, indent, language = [], 0, ""
    for line in [*reply.split("\n"), "```"]:
        if lines is None and (fence := re.search(r"(?:```+|<code>) ?([\w+]*)\s*$", line[-60:])):
            lines, language, indent = [], fence[1].lower(), len(line) - len(line.lstrip())
        elif lines is not None and line.rstrip().endswith(("```", "</code>")):
            lines.append(re.sub(r"(?:`{3,9}|</code>)$", "", line.rstrip()).removeprefix(" " * indent))
            if not language or language.startswith("py"):
                blocks.append((language.startswith("py"), "\n".join(lines)))
            lines = None
        elif lines is not None:
            lines.append(line.removeprefix(" " * indent))
    sign = r"print|stdout" if whole_program else r"(?m)^(?:def|class) "
    wanted = "|".join(map(re.escape, [function] if function else names))
    named = rf"\b(?:def|class) (?:{wanted})\b" if wanted and not whole_program else sign
    ranked = [(bool(re.search(named, text)), bool(re.search(sign, text)), python, text) for python, text in blocks]
    return max(reversed(ranked), key=lambda block: block[:3])[3] if ranked else reply


def _same_output(got: str, expected: str) -> bool:
    """Return whether two outputs match. A number that is expected with decimals is compared within a tolerance."""

    def same_word(a: str, b: str) -> bool:
        are_decimals = "." in b and _DECIMAL.fullmatch(a) and _DECIMAL.fullmatch(b)
        return _alike(float(a), float(b)) if are_decimals else a == b

    def same_line(a: str, b: str) -> bool:
        a, b = a.rstrip(), b.rstrip()
        return a == b or (a.count(" ") == b.count(" ") and all(map(same_word, a.split(" "), b.split(" "))))

    got_lines, expected_lines = got.rstrip().split("\n"), expected.rstrip().split("\n")
    return len(got_lines) == len(expected_lines) and all(map(same_line, got_lines, expected_lines))


def _alike(got: Any, expected: Any) -> bool:
    """Return whether a result is the expected one as JSON sees it: tuples and arrays are lists, and keys are text."""
    got = got.tolist() if hasattr(type(got), "tolist") else got
    if isinstance(expected, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(expected) and all(map(_alike, got, expected))
    if isinstance(expected, dict):
        if not isinstance(got, dict) or len(got) != len(expected):
            return False
        keyed = {str(key): item for key, item in got.items() if isinstance(key, int) and abs(key) < 2**64} | got
        return all(key in keyed and _alike(keyed[key], item) for key, item in expected.items())
    with contextlib.suppress(ArithmeticError):
        if isinstance(expected, float) and isinstance(got, int | float):
            return math.isclose(got, expected, rel_tol=1e-6, abs_tol=1e-9 if expected == 0 else 0)
        return bool(got == expected)
    return False
