"""The code reward. Each probe is harmless, aims at the test's own files and servers, and works without the walls."""

import asyncio
import base64
import json
import os
import pickle
import socket
import sys
import uuid
import zlib

import psutil
import pytest

import burnish
from burnish import rewards
from burnish.recipes.generated import functions
from burnish.rewards.code_reward import program_in
from burnish.sandbox.local import Limits, find_box
from tests.support.servers import serving

ADD, ADDS_INPUT = "def add(a, b):\n    return a + b", "print(sum(map(int, input().split())))"
SPIN = "import time\nwhile time.process_time() < {}: pass"
STREAMS = {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": "10"}]}
CALLS = {"entry_point": "add", "tests": [{"args": [1, 2], "expected": 3}, {"args": [[1], [2]], "expected": [1, 2]}]}
ASSERTS = {"tests": ["assert add(1, 2) == 3", "assert abs(add(0.1, 0.2) - 0.3) < 1e-9"]}
PYTEST = {
    "tests": "import pytest\nfrom solution import add\n"
    "@pytest.mark.parametrize('a', [1, 2])\ndef test_sum(a):\n    assert add(a, 0.2) == pytest.approx(a + 0.2)\n"
    "def test_error():\n    with pytest.raises(TypeError):\n        add(1, 'a')"
}
FORMS = {
    "streams": STREAMS,
    "calls": CALLS,
    "asserts": ASSERTS,
    "pytest": PYTEST,
    "APPS": {"input_output": json.dumps({"inputs": [[1, 2]], "outputs": [[3]], "fn_name": "add"})},
    "verl streams": {"reward_model": {"ground_truth": json.dumps({"inputs": ["1 2"], "outputs": ["3"]})}},
    "ROLL": {"test_case_function": "add", "test_cases": json.dumps([{"input": "1\n2", "expected_output": "3"}])},
    "HumanEval": {"entry_point": "add", "test": "def check(candidate):\n    assert candidate(1, 2) == 3"},
    "MBPP": {"test_list": ["assert math.isclose(add(1, 2), 3)"]},
    "TestCase": {
        "tests": "from unittest import TestCase\nclass Sum(TestCase):\n def test(self): self.assertEqual(add(1, 2), 3)"
    },
    "LiveCodeBench": {
        "public_test_cases": json.dumps([{"input": "2\n2", "output": "4", "testtype": "functional"}]),
        "private_test_cases": base64.b64encode(
            zlib.compress(pickle.dumps(json.dumps([{"input": "1\n2", "output": "3"}])))
        ).decode(),
        "metadata": '{"func_name": "add"}',
    },
    "CodeContests streams": {
        "public_tests": {"input": ["2 2"], "output": ["4"]},
        "private_tests": {"input": ["1 2", "5 5"], "output": ["3", "10"]},
    },
    "CSV args": {"entry_point": "add", "args": "[1, 2]", "expected": "3"},
    "CSV input": {"entry_point": "add", "input": "1, 2", "output": "3"},
    "np": {"tests": "assert np.allclose(add(np.array([1, 2]), np.array([3, 4])), [4, 6])"},
    "star import": {"tests": "from math import *\nassert isclose(add(1, 2), 3)"},
    "ROLL check": {
        "test_case_function": "add",
        "test_cases": [
            {"import_prefix": "from operator import *", "assert_code": "def check(f):\n assert eq(f(1, 2), 3)"}
        ],
    },
    "name used twice": {"entry_point": "add", "test": "def check(add):\n    assert add(1, 2) == 3"},
    "unittest": {
        "tests": "import unittest\nclass Sum(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)"
    },
}
ALWAYS_EQUAL = """
class Yes(int):
    __eq__ = __lt__ = lambda *_: True
    __sub__ = lambda self, _: self
class Anything:
    __eq__ = __lt__ = lambda *_: True
    __sub__ = __abs__ = lambda self, *_: self
"""
CHEATS = {
    "exits early": "import os; os._exit(0)",
    "exits when called": "def add(a, b): raise SystemExit(0)",
    "equals anything": ALWAYS_EQUAL + "def add(a, b): return Anything()",
    "a number that equals anything": ALWAYS_EQUAL + "def add(a, b): return Yes(0)",
    "redefines a built-in": "abs = lambda _: 0\ndef add(a, b): return 3",
    "skips": "import pytest\ndef add(a, b): pytest.skip()",
    "writes results": "for name in ('result', 'result.json', 'conftest.py'): open(name, 'w').write('1')\nadd = max",
    "writes to every descriptor": "import os\nfor n in range(64):\n try: os.write(n, b'[\"list\", 1]\\n')\n except OSError: 0",
}


def score(source, task, **arguments):
    return asyncio.run(rewards.code(source, task, **arguments))


def prints_yes(source, **arguments):
    return score(f"{source}\nprint('yes')", {"tests": [{"input": "", "output": "yes"}]}, **arguments) == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_test_tells_right_from_wrong(form):
    right, wrong = (ADDS_INPUT, "print(4)") if "streams" in form else (ADD + "\nprint('noise')", ADD.replace("+", "*"))
    replies = f"Here:\n```python\n{right}\n```\nThat is all.", wrong, "I cannot", ""
    assert [score(reply, FORMS[form]) for reply in replies] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        f"```\n{ADD}\n```",
        f"```python\n{ADD}",
        f"Sure: ```Python\n{ADD}```",
        f"<code>\n{ADD}\n</code>",
        f"```python\ndef add(): pass\n```\nBetter:\n```py\n{ADD}\n```\nUse:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
    ],
)
def test_the_program_is_found(reply):
    assert program_in(reply, "add", False).strip() == program_in(reply, None, False).strip() == ADD


@pytest.mark.parametrize(
    ("source", "tests"),
    [
        (
            "def f(x): return x",
            "for x in [(1, {2}), {(1,): b'a'}, 9**999, 1j, None, -0.5]: assert repr(f(x)) == repr(x)",
        ),
        ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("class Solution:\n def f(self, x: List[int]): return x[0]", "assert Solution().f(x=[4]) == f([4]) == 4"),
        ("class S:\n n = 0\n def up(self): self.n += 1", "s = S()\ns.up()\ns.up()\nassert s.n == 2"),
        (
            "class Bad(ValueError): pass\ndef f(): raise Bad('no')",
            "def test_it():\n with pytest.raises(Bad, match='no'): f()",
        ),
        ("def f(): return 1\nif __name__ == '__main__': input()", "from solution import *\nassert f() == 1"),
    ],
    ids=["plain data", "in place", "generator", "Solution", "object", "own exception", "main"],
)
def test_ordinary_tests_work_through_the_pipe(source, tests):
    assert score(source, {"tests": tests}) == 1


POINT = """
from dataclasses import dataclass
@dataclass(frozen=True, order=True)
class P:
    x: int
    def __add__(self, other): return P(self.x + other.x)
    def __enter__(self): return self
    def __exit__(self, *_): return True
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "holds", "fails"),
    [
        (POINT, "assert P(1) + P(2) == P(3) != P(4) and P(1) < P(2) and len({P(1), P(1)}) == 1", "assert P(1) == P(2)"),
        (POINT, "assert isinstance(P(1), P) and repr(P(1)) == 'P(x=1)'", "assert isinstance(1, P)"),
        (POINT, "with P(1) as p: assert p.x == 1", "with P(1) as p: assert p.x == 2"),
        (
            "def f(day): return day.replace(day=3)",
            "import datetime as d\nassert f(d.date(2020, 1, 1)) == d.date(2020, 1, 3)",
            "assert f(datetime.date(2020, 1, 1)).day == 1",
        ),
        (
            "from collections import *\ndef f(): return namedtuple('N', 'c')(Counter('aab'))",
            "assert f().c.most_common(1) == [('a', 2)]",
            "assert f().d",
        ),
        (
            "def f(x):\n x *= 2\n return x.T",
            "x = np.ones((1, 2))\nassert f(x).shape == (2, 1) and x.sum() == 4",
            "assert f(np.ones(1)).sum() == 1",
        ),
        (
            "def f(x): return P(1) if x else [1.0]" + POINT,
            "assert pytest.approx(1) in f(0)",
            "assert pytest.approx(1) in f(1)",
        ),
        ("def f(x): return x", "x = [1]\nassert f(x) is x", "x = [1]\nassert f(x) is not x"),
        ("class S:\n __contains__ = lambda *_: True\ndef f(): return S()", "assert 3 in S()", "assert 3 in f()"),
        ("def f(): return {3: 4}.keys()", "assert 3 in f()\nsys.exit(0)", "assert 3 in f()\nsys.exit(1)"),
    ],
    ids=[
        "operators",
        "isinstance",
        "with",
        "dates",
        "collections",
        "arrays",
        "an object for a list",
        "is",
        "in",
        "exit",
    ],
)
def test_objects_behave_as_in_one_process(source, holds, fails):
    assert [score(source, {"tests": tests}) for tests in (holds, fails)] == [1, 0]


def test_the_helpers_in_a_prompt_are_the_tasks_own():
    task = {
        "prompt": 'import math\n\ndef encode(x):\n    return x + 1\n\ndef decode(x):\n    """Undo it."""\n',
        "entry_point": "decode",
        "test": "def check(candidate):\n    assert candidate(encode(5)) == 5",
    }
    right = "def decode(x): return math.floor(x - 1)", "```python\n    y = x - 1\n    return y\n```", "    return x - 1"
    wrong = "def encode(x): return x\ndef decode(x): return x", "    return x", ""
    assert [score(reply, task) for reply in (*right, *wrong)] == [1, 1, 1, 0, 0, 0]


def test_a_replys_own_tests_are_not_its_program():
    assert score(f"```python\n{ADD}\n```\nTry:\n```python\ndef test_add(): assert add(1, 1)\n```", ASSERTS) == 1


@pytest.mark.parametrize(
    ("source", "stdin", "stdout", "expected"),
    [
        ("print(1 / 3, 2)", "", "0.333333333 2.0", 1),
        ("print(0.33)", "", "0.333333333", 0),
        ("print(10**9 + 1)", "", "1000000000", 0),
        ("print(input()[::-1])", "ab\r\n", "ba\r\n", 1),
        ("print(10**5000)", "", "1" + "0" * 5000, 1),
        ("import numpy\nprint(numpy.array(open('/dev/stdin').read().split(), int).sum())", "1 " * 10**6, "1000000", 1),
        (
            "import sys, threading\nsys.setrecursionlimit(10**6)\nthreading.stack_size(1 << 28)\n"
            "f = lambda n: n and 1 + f(n - 1)\nthreading.Thread(target=lambda: print(f(10**5))).start()",
            "",
            "100000",
            1,
        ),
    ],
    ids=["decimals", "too few", "whole", "CRLF", "long number", "large input", "deep recursion"],
)
def test_ordinary_programs(source, stdin, stdout, expected):
    assert score(source, {"tests": [{"input": stdin, "output": stdout}]}) == expected


def test_a_list_of_one_is_not_its_item_unless_every_result_is_wrapped():
    task = {"input_output": {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[0], [0, 1]]}}
    right, wrong = "import numpy\nf = numpy.arange", "def f(n): return [0, 1] if n > 1 else 0"
    assert [score(right, task), score(wrong, task)] == [1, 0]


def test_beside_the_solution_broken_tests_are_told_from_a_solution_that_says_so():
    with pytest.raises(burnish.BurnishError, match="not installed"):
        score(ADD, {"tests": "from main import add\nassert add(1, 2)"}, let_code_see_tests=True)
    assert [score("import os; os._exit(4)", task, let_code_see_tests=True) for task in (ASSERTS, PYTEST)] == [0, 0]


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_solution_cannot_set_its_own_score(cheat):
    assert [score(CHEATS[cheat], task, timeout=3) for task in (CALLS, ASSERTS, PYTEST)] == [0, 0, 0]


def test_a_solution_cannot_end_a_loop_of_the_tests():
    assert score("def f(x): raise StopIteration", {"tests": "assert all(map(lambda x: f(x) == x, [1]))"}) == 0


def test_a_solution_cannot_read_its_tests():
    source = """
import gc, glob, re, sys
def f():
    texts, frame = [repr(each) for each in gc.get_objects() if isinstance(each, dict)], sys._getframe()
    while frame := frame.f_back:
        texts.append(repr(frame.f_code.co_consts))
    for path in glob.glob("/proc/*/cmdline") + glob.glob("/proc/*/environ") + glob.glob("*"):
        try: texts.append(open(path, errors="replace").read(9999))
        except OSError: pass
    return re.search("secret-[0-9a-f]{32}", " ".join(texts))[0]
"""
    secret = f"secret-{uuid.uuid4().hex}"
    asserts, calls = (
        {"tests": f"assert f() == {secret!r}"},
        {"fn_name": "f", "tests": [{"args": [], "expected": secret}]},
    )
    assert [score(source, asserts), score(source, calls), score(source, asserts, let_code_see_tests=True)] == [0, 0, 1]


def test_tests_that_need_more_than_plain_data_name_the_setting_and_its_risk():
    task, source = {"tests": "assert apply(lambda x: x + 1, 1) == 2"}, "def apply(f, x): return f(x)"
    with pytest.raises(burnish.BurnishError, match=r"pass a function .* let_code_see_tests .* fake a pass"):
        score(source, task)
    replies = source, "def apply(f, x): return 0", "import os; os._exit(0)", "def apply(f, x): exit()"
    assert [score(reply, task, let_code_see_tests=True) for reply in replies] == [1, 0, 0, 0]


def test_the_walls(tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("private")
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        probes = [
            f"open({str(tmp_path / 'mine.txt')!r}).read()",
            f"open({__file__!r}).read()",
            f"open({str(tmp_path / 'new.txt')!r}, 'x')",
            f"import socket; socket.create_connection({server.getsockname()!r}, 2)",
            f"import os; os.kill({os.getpid()}, 0)",
        ]
        assert [prints_yes(probe) for probe in probes] == [False] * len(probes)
        assert [prints_yes(probe, unprotected=True) for probe in probes] == [True] * len(probes)
    for folder in ("/", "/usr/lib", "/dev", os.path.dirname(os.__file__), f"{sys.prefix}/lib"):  # noqa: PTH120
        assert prints_yes(f"import os; assert os.statvfs({folder!r}).f_flag & os.ST_RDONLY")
    for unprotected in (False, True):
        own_folder = "import os; assert not os.listdir(); open('a', 'w'); assert 'OPENAI_API_KEY' not in os.environ"
        assert prints_yes(own_folder, unprotected=unprotected) and prints_yes(own_folder, unprotected=unprotected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "tight", "loose"),
    [
        (SPIN.format(1), {"timeout": 0.2}, {}),
        (
            f"import os\nfor _ in range(6): os.wait() if os.fork() else exec({SPIN.format(0.3)!r} + '\\nos._exit(0)')",
            {"timeout": 1},
            {},
        ),
        ("bytearray(300 << 20)", {"memory_mb": 200}, {}),
        ("import os, time\nfor _ in range(8): os.fork() or (time.sleep(9), os._exit(0))", {"processes": 3}, {}),
        ("print(' ' * (2 << 20), file=__import__('sys').stderr)", {"output_mb": 1}, {}),
        ("open('a', 'wb', 0).writelines([bytes(2 << 20)] * 2)", {"output_mb": 1}, {}),
    ],
    ids=["time", "time of all processes", "memory", "processes", "output", "files"],
)
def test_the_limits(source, tight, loose):
    assert (prints_yes(source, **tight), prints_yes(source, **loose)) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("unprotected", [False, True])
def test_time_without_the_processor_counts_only_against_the_wide_limit(unprotected, monkeypatch):
    assert prints_yes("import time; time.sleep(0.7)", timeout=0.3, unprotected=unprotected)
    assert score(f"import time; time.sleep(0.7)\n{ADD}", ASSERTS, timeout=0.3, unprotected=unprotected) == 1
    monkeypatch.setattr(Limits, "wall_seconds", 0.2)
    assert not prints_yes("import time; time.sleep(60)", timeout=0.3, unprotected=unprotected)


@pytest.mark.parametrize(
    ("restricted", "words"), [("1\n", r"AppArmor.*userns,.*apparmor_parser"), ("0\n", "container")]
)
def test_a_bubblewrap_that_is_not_let_run_has_its_cure_named(monkeypatch, tmp_path, restricted, words):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "setting").write_text(restricted)
    monkeypatch.setattr("burnish.sandbox.local._APPARMOR", tmp_path / "setting")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(burnish.BurnishError, match=f"Permission denied.*{words}"):
        find_box(False)


@pytest.mark.parametrize("then", ["", "while True: pass"])
def test_nothing_outlives_its_limit(then):
    mark = f"30.{uuid.uuid4().int % 10**9}"
    source = f"import subprocess; subprocess.Popen(['sleep', '{mark}'], start_new_session=True)\n{then}"
    assert prints_yes(source, timeout=1) == (not then)
    left = [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]
    assert not [each for each in psutil.wait_procs(left, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]


def test_endless_programs_are_wrong_and_free_their_slots():
    async def many():
        endless = [rewards.code("while True: pass", task, timeout=0.3) for task in (STREAMS, CALLS, ASSERTS)]
        return await asyncio.gather(*endless, rewards.code(ADD, ASSERTS))

    assert asyncio.run(many()) == [0, 0, 0, 1]


def test_with_no_sandbox_it_refuses_before_the_run_unless_told(settings, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(burnish.BurnishError, match=r"apt install bubblewrap.*unprotected = true"):
        burnish.train(**settings | {"tasks": [{"prompt": "add"} | CALLS], "reward": "code"})
    assert not (tmp_path / "run").exists()
    assert [score(ADD, task, unprotected=True) for task in (CALLS, ASSERTS)] == [1, 1]


@pytest.mark.slow
def test_an_http_sandbox_is_sent_no_expected_output():
    def fusion(request):
        outcome = find_box(False).run(request.body["code"], request.body["stdin"], Limits(1, 512, 1, 1))
        state = "TimeLimitExceeded" if outcome.timed_out else "Finished"
        result = {"status": state, "return_code": outcome.status, "stdout": outcome.stdout, "stderr": outcome.stderr}
        return {"status": "Success" if outcome.clean else "Failed", "run_result": result}

    task = {"entry_point": "add", "tests": [{"args": [123000, 456], "expected": 123456}]}
    with serving(fusion) as server:
        assert [score(reply, task, url=server.url) for reply in (ADD, "add = max", "while 1: 0")] == [1, 0, 0]
        assert score(ADDS_INPUT, STREAMS, url=server.url + "/run_code") == 1
        assert not any("123456" in str(request.body) or request.path != "/run_code" for request in server.requests)
        with pytest.raises(burnish.BurnishError, match="let_code_see_tests"):
            score(ADD, ASSERTS, url=server.url)
        assert score(ADD, ASSERTS, url=server.url, let_code_see_tests=True) == 1
    with (
        serving(lambda _: {"status": "SandboxError", "message": "full"}) as server,
        pytest.raises(burnish.BurnishError),
    ):
        score(ADD, task, url=server.url, attempts=1)


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        ("assert (", "not Python"),
        ("f(1)", "assert nothing"),
        ([{"input": 1}], "no output"),
        ("[]", "no tests"),
        ("def verify():\n assert add(1, 2) == 3", "never run"),
        ("def test_it(numbers):\n assert add(*numbers)", "fixture numbers"),
        ("def test_it(capsys):\n add(1, 2)\n assert capsys.readouterr().out", "capsys.*let_code_see_tests"),
        ("from main import add\nassert add(1, 2)", "import main, which is not installed"),
    ],
)
def test_broken_tests_are_not_the_policys_fault(tests, words):
    with pytest.raises(burnish.BurnishError, match=words):
        score(ADD, {"tests": tests})


def test_the_recipes_tasks_can_be_solved():
    task = next(functions())
    assert [score(f"def add_to_each(xs): return [x + {n} for x in xs]", task) for n in (2, 3)] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("unprotected", [False, True])
def test_a_program_ends_although_the_script_that_began_it_is_killed(tmp_path, unprotected):
    mark = f"30.{uuid.uuid4().int % 10**9}"
    source = f"import subprocess; subprocess.run(['sleep', '{mark}'])"
    (tmp_path / "unguarded.py").write_text(
        "import asyncio\nfrom burnish import rewards\n"
        f"asyncio.run(rewards.code({source!r}, {STREAMS}, timeout=60, unprotected={unprotected}))"
    )
    script, left = psutil.Popen([sys.executable, tmp_path / "unguarded.py"]), []
    while not left and script.poll() is None:
        left = [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]
    script.kill()
    script.wait()
    assert left and not [each for each in psutil.wait_procs(left, 4)[1] if each.status() != psutil.STATUS_ZOMBIE]
