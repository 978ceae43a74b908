"""Whether a reply follows instructions that a program can check."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from burnish.chat.reply import Reply
from burnish.core.errors import BadTask, first_line, suggestion
from burnish.core.plain import as_json
from burnish.core.records import Task
from burnish.data.names import ANSWERS, as_data, column
from burnish.rewards.base import Reward, question_of
from burnish.rewards.checks import CHECKS

# The benchmark's own names for the checks, and for their arguments.
_IDS = {
    "keywords:existence": "verify_keywords",
    "keywords:frequency": "verify_keyword_frequency",
    "keywords:forbidden_words": "validate_forbidden_words",
    "keywords:letter_frequency": "verify_letter_frequency",
    "language:response_language": "validate_response_language",
    "length_constraints:number_paragraphs": "verify_paragraph_count",
    "length_constraints:number_words": "validate_word_constraint",
    "length_constraints:number_sentences": "verify_sentence_constraint",
    "length_constraints:nth_paragraph_first_word": "validate_paragraphs",
    "detectable_content:postscript": "verify_postscript",
    "detectable_content:number_placeholders": "validate_placeholders",
    "detectable_format:number_bullet_lists": "verify_bullet_points",
    "detectable_format:title": "validate_title",
    "detectable_format:constrained_response": "validate_choice",
    "detectable_format:number_highlighted_sections": "validate_highlighted_sections",
    "detectable_format:multiple_sections": "validate_sections",
    "detectable_format:json_format": "validate_json_format",
    "combination:repeat_prompt": "validate_repeat_prompt",
    "combination:two_responses": "validate_two_responses",
    "change_case:english_capital": "validate_uppercase",
    "change_case:english_lowercase": "validate_lowercase",
    "change_case:capital_word_frequency": "validate_frequency_capital_words",
    "startend:end_checker": "validate_end",
    "startend:quotation": "validate_quotation",
    "punctuation:no_comma": "validate_no_commas",
}
_ARGUMENTS = {
    "keywords": "keyword_list",
    "keyword": "word",
    "nth_paragraph": "i",
    "prompt_to_repeat": "original_prompt",
    "section_spliter": "section_splitter",
}
_IMPLIED: dict[str, dict[str, Any]] = {
    "detectable_format:constrained_response": {"options": [f"My answer is {word}." for word in ("yes", "no", "maybe")]},
    "detectable_format:multiple_sections": {"quantifier": "at least"},
}
_FORM = 'Give it a "ground_truth" such as {"func_name": "validate_no_commas"}, or a list of those.'


class IFEval(Reward):
    name = "ifeval"
    partial: bool = False

    def check(self, task: Task) -> None:
        _checks(task)

    async def score(self, reply: Reply, task: Task) -> float:
        followed = [bool(reply.strip()) and check(reply.strip()) for check in _checks(task)]
        return sum(followed) / len(followed) if self.partial else float(all(followed))


def _checks(task: Task) -> list[Callable[[str], bool]]:
    if isinstance(ids := _cell(task, "instruction_id_list"), list):
        arguments = _cell(task, "kwargs") or [{}] * len(ids)
        paired = isinstance(arguments, list) and len(arguments) >= len(ids)
        if not (paired and all(isinstance(each or {}, dict) for each in arguments)):
            raise BadTask(f"its kwargs are {arguments!r:.60}. Give one object for each in instruction_id_list.")
        given = [{"func_name": id_, **(each or {})} for id_, each in zip(ids, arguments, strict=False)]
    else:
        given = _cell(task, "ground_truth", *ANSWERS, "checks")
    given = given if isinstance(given, list) else [given]
    if not given or not all(isinstance(each, dict) and isinstance(each.get("func_name"), str) for each in given):
        raise BadTask(f"this row names no check. {_FORM}")
    return [_check(each, task) for each in given]


def _check(given: dict[str, Any], task: Task) -> Callable[[str], bool]:
    id_ = given["func_name"]
    if (name := _IDS.get(id_, id_)) not in CHECKS:
        raise BadTask(
            f"there is no check called {id_}.{suggestion(id_, [*CHECKS, *_IDS]) or ' The manual lists them.'}"
        )
    arguments = {"original_prompt": question_of(task), **_IMPLIED.get(id_, {})}
    arguments |= {_ours(key): value for key, value in given.items() if value is not None}
    check = partial(CHECKS[name], **{key: arguments[key] for key in _parameters(name) if key in arguments})
    try:
        check("1")
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise BadTask(
            f"the check {id_} cannot use its arguments ({first_line(error)}). It takes {', '.join(_parameters(name))}."
        ) from None
    return check


def _ours(key: str) -> str:
    if key.startswith("num_") or key.endswith("frequency"):
        return "N"
    return "quantifier" if key.endswith("relation") else _ARGUMENTS.get(key, key)


@cache
def _parameters(name: str) -> list[str]:
    return list(inspect.signature(CHECKS[name]).parameters)[1:]


def _cell(task: Task, *names: str) -> Any:
    """pandas gives a list as an array, and writes it to a CSV file in Python's notation."""
    return as_json(as_data(column(task, *names), scalars=True))
