"""This program runs math-verify. For each line of JSON it writes "+" once the task's answer is read, then "1" or "0".

It forks a server and waits. The system kills a server that spends its time limit, however deep in C it is. This process
then answers "0" for it and forks another, with everything already imported. Both end when stdin closes.
"""

import contextlib
import json
import logging
import os
import re
import resource
import signal
import sys
import warnings
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from burnish.rewards.notation import Number, read_number

MOST_BYTES = 4 * 2**30
DIGITS = 60
# Units are already gone. math-verify would take the m of 4 m, or the t of 2 t, for one.
_NOTATION = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
_CONFIG = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NOTATION)]
Read = tuple[Number | None, list[Any]]  # A Read is a value as a plain number (or None), and math-verify's parse of it.


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    answers, sys.stdout = os.dup(1), sys.stderr
    _equal(_read(r"\frac{x}{2}"), _read(r"\sqrt{2} x"))  # Warm up, as the first use takes seconds.
    while True:
        if not os.fork():
            _serve(answers)
        if not os.wait()[1]:
            return
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, b"0")


def _serve(answers: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            gold, offered, ordered, seconds = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # This is CPU time, so load changes no score.
            wanted = [_read(value) for value in gold]
            os.write(answers, b"+")
            try:
                right = _paired(wanted, [_read(value) for value in offered], ordered) or _equal_as_sets(gold, offered)
            except Exception:
                right = False
            signal.setitimer(signal.ITIMER_PROF, 0)
            os.write(answers, b"1" if right else b"0")
    os._exit(0)


def _paired(gold: list[Read], offered: list[Read], ordered: bool) -> bool:
    """Return whether each of the key's values is offered, as often as the key has it, and nothing else is."""
    if len(gold) == 1:
        return all(_equal(gold[0], value) for value in offered)
    if len(gold) != len(offered):
        return False
    if ordered:
        return all(map(_equal, gold, offered))
    for wanted in gold:
        if (found := next((index for index, value in enumerate(offered) if _equal(wanted, value)), None)) is None:
            return False
        del offered[found]
    return True


def _equal_as_sets(gold: list[str], offered: list[str]) -> bool:
    """Compare lists of unequal length, one of which may hold a set, a tuple, a union or a plus-or-minus sign."""
    shorter = min(gold, offered, key=len)
    holds_several = re.search(r"\\(?:pm|mp|cup|\{)|^\(", " ".join(shorter))
    if len(gold) == len(offered) or len(set(gold)) < len(gold) or not holds_several:
        return False
    return _equal(_read_all(gold), _read_all(offered))


def _read_all(values: list[str]) -> Read:
    """Read a list as one value. Inequalities in one variable are the union of their intervals."""
    parsed = [_read(value)[1][0] for value in values]
    if all(isinstance(each, sympy.And | sympy.Rel) and not isinstance(each, sympy.Eq) for each in parsed):
        return None, [sympy.Union(*(each.as_set() for each in parsed))]
    return _read(", ".join(values))


def _read(latex: str) -> Read:
    number = read_number(latex)
    if number is not None and "%" not in latex:
        value = sympy.Rational(*(number.value * number.scale).as_integer_ratio())
        return number, [sympy.Float(value) if number.last_place else value]
    return number, parse(rf"\boxed{{{latex}}}", _CONFIG, extraction_mode="first_match", parsing_timeout=None)


def _equal(gold: Read, offered: Read) -> bool:
    """Return whether two values are equal. Numbers decide, as math-verify rounds to six places and drops tiny ones."""
    first, second = _sorted_numbers(gold), _sorted_numbers(offered)
    if first is not None and second is not None and len(first) == len(second):
        if not all(map(_same, first, second)):
            return False
        if all(number or _is_number(parsed[0]) for number, parsed in (gold, offered)):
            return True
    return verify(gold[1], offered[1], allow_set_relation_comp=True, timeout_seconds=None)


def _sorted_numbers(value: Read) -> list[Number] | None:
    number, parsed = value
    if number:
        return [number]
    numbers = _numbers(parsed[0]) if parsed else None
    return numbers and sorted(numbers, key=lambda each: each.value * each.scale)


def _same(first: Number, second: Number) -> bool:
    near = abs(first.value - second.value) * 10 ** (DIGITS - 5) <= abs(first.value)
    return first.matches(second) or (near and (first.endless or second.endless))


def _is_number(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and bool(parsed.is_number)


def _numbers(parsed: Any) -> list[Number] | None:
    """Return the real numbers in a value, a set, an interval or a matrix, or None if it holds anything else."""
    if isinstance(parsed, sympy.Eq) and parsed.lhs.is_Symbol:
        return _numbers(parsed.rhs)
    if isinstance(parsed, sympy.FiniteSet | sympy.Tuple | sympy.Interval | sympy.MatrixBase):
        parts = [_numbers(part) for part in (parsed.args[:2] if isinstance(parsed, sympy.Interval) else parsed)]
        return None if None in parts else [number for part in parts for number in part or ()]
    if not _is_number(parsed) or parsed.has(sympy.UnevaluatedExpr):  # An UnevaluatedExpr is a percentage.
        return None
    if parsed.is_Float:
        return [read_number(str(parsed).rstrip("0") if "e" not in str(parsed) else str(parsed)) or Number(Fraction(0))]
    exact = parsed.xreplace({atom: sympy.Rational(str(atom)) for atom in parsed.atoms(sympy.Float)}).doit()
    if exact.is_Rational:
        return [Number(Fraction(exact.p, exact.q))]
    rough = exact.evalf(DIGITS)
    return [Number(Fraction(str(rough)), endless=True)] if rough.is_Float else None


if __name__ == "__main__":
    main()
