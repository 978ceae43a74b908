"""Putting a solution to its tests, so that it can neither read them nor write the result."""

import contextlib
import functools
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.core.errors import BadTask
from burnish.sandbox import wire
from burnish.sandbox.examiner import BROKEN, NOT_PLAIN
from burnish.sandbox.local import Outcome
from burnish.sandbox.sandbox import Sandbox, workers

GRACE_SECONDS = 2  # for pytest to start
SHARED = "Set let_code_see_tests = true to run them beside the solution, which could then read them and fake a pass."


async def call(sandbox: Sandbox, source: str, prelude: str, name: str, calls: Sequence[Any]) -> list[Any] | None:
    """What a function returns for each (arguments, keywords); None if it fails on any."""
    program = _program("solution") + f"solution.answer_calls({source!r}, {prelude!r}, {name!r})"
    outcome = await sandbox.run(program, wire.dumps(list(calls), _refuse))
    with contextlib.suppress(Exception):  # whatever it wrote, that is the solution's doing
        results = wire.loads(outcome.stdout, lambda _: object())
        if outcome.clean and isinstance(results, list) and len(results) == len(calls):
            return results
    return None


async def examine(
    sandbox: Sandbox, source: str, prelude: str, tests: str, entry_point: str | None, use_pytest: bool, shared: bool
) -> bool:
    proof = secrets.token_hex()

    def examiner(get: str) -> str:
        return f"examiner.examine({tests!r}, {entry_point!r}, {use_pytest}, {get}, {proof!r})"

    if shared:
        get = f"__import__('functools').partial(solution.find, solution.load({source!r}, {prelude!r}))"
        outcome = await sandbox.run(_program("solution", "examiner") + examiner(get))
        if outcome.status != BROKEN:
            return outcome.clean and outcome.stderr.endswith(proof)
        # The solution could have given that status itself, so the tests are asked alone.
        outcome = await sandbox.run(_program("examiner") + examiner("lambda _: None"))
        if outcome.status != BROKEN:
            return False
    else:
        outcome = await workers(_examine_apart, sandbox, source, prelude, examiner, GRACE_SECONDS * use_pytest)
    if outcome.status == NOT_PLAIN:
        kind = outcome.stderr[-60:].rpartition("\n")[2]
        raise BadTask(f"The tests pass a {kind} to the solution, which is not plain data. {SHARED}")
    if outcome.status == BROKEN:
        raise BadTask(f"The tests cannot be run: {outcome.stderr[-200:]}.")
    return outcome.clean and outcome.stderr.endswith(proof)


def _examine_apart(sandbox: Sandbox, source: str, prelude: str, examiner: Any, grace: float) -> Outcome:
    limits = replace(sandbox.limits, seconds=sandbox.timeout + grace)
    with contextlib.ExitStack() as programs:
        with contextlib.ExitStack() as pipes:  # closed here, so that each side sees the other end
            (asked, asks), (answered, answers) = ends = os.pipe(), os.pipe()
            for descriptor in (*ends[0], *ends[1]):
                pipes.callback(os.close, descriptor)
            theirs = _program("solution") + f"solution.serve({source!r}, {prelude!r}, {asked}, {answers})"
            ours = _program("examiner") + examiner(f"examiner.Link({answered}, {asks}).get")
            tests = programs.enter_context(sandbox.box.started(ours, "", limits, (answered, asks)))
            programs.enter_context(sandbox.box.started(theirs, "", limits, (asked, answers)))
        return tests.finish()


@functools.cache
def _program(*modules: str) -> str:
    """Source that makes these modules of this package, for a Python that does not have it."""
    lines = ["import sys, types"]
    for name in ("wire", *modules):
        source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
        lines += [f"{name} = sys.modules['burnish.sandbox.{name}'] = types.ModuleType({name!r})"]
        lines += [f"exec({source!r}, vars({name}))"]
    return "\n".join([*lines, ""])


def _refuse(value: Any) -> int:
    raise BadTask(f"A test's argument is a {type(value).__name__}. Make it plain data.")
