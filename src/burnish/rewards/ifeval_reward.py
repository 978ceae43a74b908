"""The `ifeval` reward reads the checks that a task names, and applies them to a reply."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask, first_line, suggestion
from burnish.core.plain import as_json
from burnish.core.records import Task
from burnish.data.names import ANSWERS, as_data, column
from burnish.rewards.base import Reward, question_of
from burnish.rewards.ifeval_checks import BY_ID, CHECKS

_CHECKS = CHECKS | BY_ID
_ARGUMENTS = {
    "keywords": "keyword_list",
    "keyword": "word",
    "nth_paragraph": "i",
    "prompt_to_repeat": "original_prompt",
    "section_spliter": "section_splitter",
}
_FORM = 'Give it a "ground_truth" such as {"func_name": "validate_no_commas"}, or a list of those.'


class IFEval(Reward):
    """Give 1 if the reply follows all of the task's instructions, or with `partial`, the fraction that it follows."""

    name = "ifeval"
    partial: bool = False

    def check(self, task: Task) -> None:
        _checks_of(task)

    async def score(self, reply: Reply, task: Task) -> float:
        followed = [bool(reply.strip()) and check(reply) for check in _checks_of(task)]
        return sum(followed) / len(followed) if self.partial else float(all(followed))


def _checks_of(task: Task) -> list[Callable[[str], bool]]:
    if isinstance(ids := _cell(task, "instruction_id_list"), list):
        given = _paired(ids, _cell(task, "kwargs"))
    else:
        given = _cell(task, "ground_truth", *ANSWERS, "checks")
        given = given if isinstance(given, list) else [given]
        if len(given) == 1 and isinstance(given[0], dict) and isinstance(given[0].get("instruction_id"), list):
            given = _paired(given[0]["instruction_id"], given[0].get("kwargs"))  # This is open-instruct's format.
    if not given or not all(isinstance(each, dict) and isinstance(each.get("func_name"), str) for each in given):
        raise BadTask(f"this row names no check. {_FORM}")
    return [_bind_check(each, task) for each in given]


def _paired(ids: list[Any], arguments: Any) -> list[dict[str, Any]]:
    """Return each of the benchmark's ids with its arguments."""
    arguments = arguments or [{}] * len(ids)
    paired = isinstance(arguments, list) and len(arguments) >= len(ids)
    if not (paired and all(isinstance(each or {}, dict) for each in arguments)):
        raise BadTask(f"its kwargs are {arguments!r:.60}. Give one object for each in instruction_id_list.")
    return [{"func_name": id_, **(each or {})} for id_, each in zip(ids, arguments, strict=False)]


def _bind_check(given: dict[str, Any], task: Task) -> Callable[[str], bool]:
    if (name := given["func_name"]) not in _CHECKS:
        raise BadTask(f"there is no check called {name}.{suggestion(name, _CHECKS) or ' The manual lists them.'}")
    arguments = {_common_name(key): value for key, value in given.items() if value is not None}
    arguments.setdefault("original_prompt", question_of(task))
    arguments.setdefault("quantifier", "exactly")
    arguments |= {key: value for key, value in given.items() if value is not None}
    taken = {key: arguments.get(key, arguments.get(_common_name(key))) for key in _parameters(name)}
    check = partial(_CHECKS[name], **{key: value for key, value in taken.items() if value is not None})
    try:
        check("1")
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise BadTask(
            f"the check {name} cannot use its arguments ({first_line(error)}). It takes {', '.join(_parameters(name))}."
        ) from None
    return check if name in BY_ID else lambda text: check(text.strip())


def _common_name(key: str) -> str:
    """Return the one name for an argument that the benchmark and Tulu's data spell differently."""
    if key.startswith("num_") or key.endswith("frequency"):
        return "N"
    return "quantifier" if key.endswith("relation") else _ARGUMENTS.get(key, key)


@cache
def _parameters(name: str) -> list[str]:
    return list(inspect.signature(_CHECKS[name]).parameters)[1:]


def _cell(task: Task, *names: str) -> Any:
    """Return a column as plain data. pandas gives a list as an array, and writes it to CSV in Python's notation."""
    return as_json(as_data(column(task, *names), scalars=True))
