"""This program runs in the solution's sandbox and does what the tests ask. It is not trusted, and holds no test."""

import builtins
import operator
import os
import sys
import types
from typing import Any

from burnish.sandbox.wire import dumps, loads


def load(source: str, prelude: str) -> dict[str, Any]:
    """Run the solution and return its names. Its output is discarded, and code under `__main__` does not run."""
    os.dup2(nothing := os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(nothing, 1)
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec("from typing import *", vars(module))
    exec(prelude, vars(module))
    exec(compile(source, "solution.py", "exec"), vars(module))
    return vars(module)


def find(names: dict[str, Any], name: str) -> Any:
    return names[name] if name in names or "Solution" not in names else getattr(names["Solution"](), name)


def answer_calls(source: str, prelude: str, name: str) -> None:
    """Call the function `name` with each set of arguments on stdin, and write the results to stdout."""
    calls, results = loads(sys.stdin.read(), int), open(os.dup(1), "w")  # noqa: PTH123, SIM115
    names = load(source, prelude)
    print(dumps([find(names, name)(*args, **keywords) for args, keywords in calls], id), file=results, flush=True)
    os._exit(0)


def serve(source: str, prelude: str, reading: int, writing: int) -> None:
    """Answer the requests of `examiner.Link` until its pipe closes."""
    names, objects = load(source, prelude), dict[int, Any]()

    def number(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    def get(name: str) -> Any:
        found = find(names, name)
        is_error = isinstance(found, type) and issubclass(found, Exception)
        return (None, _lineage(found)) if is_error else (found, None)

    actions: dict[str, Any] = {"get": get, "call": lambda function, /, *args, **keywords: function(*args, **keywords)}
    actions |= {"method": lambda target, name, *args: getattr(target, name)(*args)}
    actions |= {"operator": lambda target, name, other: getattr(operator, name)(target, other)}
    with open(reading) as requests, open(writing, "w") as answers:
        for line in requests:
            action, args, keywords = loads(line, objects.__getitem__)
            try:
                answer = [None, (actions.get(action) or getattr(builtins, action))(*args, **keywords)]
            except Exception as error:
                answer = [_lineage(type(error)), str(error)]
            after = args if action == "call" else []
            same = [place for place, each in enumerate(after) if each is answer[1]]
            print(dumps([*answer, after, same], number), file=answers, flush=True)


def _lineage(error: type) -> list[str]:
    return [kind.__name__ for kind in error.__mro__]
