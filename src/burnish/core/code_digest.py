"""A code digest is a hash of what a user's function does, by which a resumed run notices that the function was edited.

The digest covers the function's compiled code, and the user's own constants and functions that it names. It ignores
comments, the file's path, the rest of the file, installed packages and any files that the function reads.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_digest(functions: Iterable[Any]) -> str:
    """Return a digest of these functions, prefixed with the version of the Python that compiled them."""
    seen: set[int] = set()
    facts = [fact for function in functions for fact in _facts(function, seen, given=True)]
    return f"{sys.implementation.cache_tag}:{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def was_edited(was: str, now: str) -> bool:
    """Return whether two digests are known to be of different code. Digests from two Python versions never are."""
    return was != now and was.partition(":")[0] == now.partition(":")[0]


def _facts(value: Any, seen: set[int], given: bool = False) -> Iterator[Any]:
    """Yield what describes a value. Lists and dicts are passed over, since they often hold a function's state."""
    if type(value) in (bool, int, float, str):
        yield value
    elif type(value) is tuple:
        yield [fact for item in value for fact in _facts(item, seen)]
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, partial):
            numbers = [item for item in (*value.args, *value.keywords.values()) if not isinstance(item, str | tuple)]
            yield from _facts(value.func, seen, given)
            yield [fact for item in numbers for fact in _facts(item, seen)]
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield from _facts(value.__func__, seen, given)
            yield from _facts(getattr(value, "__self__", None), seen)
        elif isinstance(value, FunctionType):
            if _is_own(value.__module__, value.__code__.co_filename, given):
                yield from _function_facts(value, seen)
            yield from _facts(vars(value).get("__wrapped__"), seen, given)
        else:
            for kind in (value if isinstance(value, type) else type(value)).__mro__:
                if _is_own(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None), given):
                    methods = (each for each in vars(kind).values() if callable(each) or isinstance(each, classmethod))
                    yield [fact for method in methods for fact in _facts(method, seen, given)]


def _function_facts(function: FunctionType, seen: set[int]) -> Iterator[Any]:
    codes = list(_codes(function.__code__))
    for code in codes:
        constants = (each for each in code.co_consts if not isinstance(each, CodeType))
        shown = [sorted(map(repr, each)) if isinstance(each, frozenset) else repr(each) for each in constants]
        yield code.co_code, code.co_names, shown
    instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
    state = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    names = [name for code in codes for name in code.co_names if name not in state]
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [each for each in used if isinstance(each, ModuleType)]:
        if (file := vars(module).get("__file__")) and _is_own(module.__name__, file):
            used += [vars(module)[name] for name in names if name in vars(module)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:  # Text in a closure may be a secret, so it is left out, as is text that a partial binds.
            used += [] if name in state or isinstance(cell.cell_contents, str | tuple) else [cell.cell_contents]
        except ValueError:  # The variable has no value yet.
            continue
    for value in (*used, function.__defaults__, tuple((function.__kwdefaults__ or {}).values())):
        yield from _facts(value, seen)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_own(module: str | None, file: str | None, given: bool = False) -> bool:
    """Return whether code is the user's own. A function `given` in a setting counts as such even if it is installed."""
    package = (module or "").partition(".")[0]
    if package == "burnish" or package in sys.stdlib_module_names:
        return False
    return given or not (file or "").startswith(_INSTALLED)
