"""The choice reward: how replies conclude, and how data sets give the right option."""

import asyncio

import pytest

from burnish import rewards
from burnish.core.errors import BadTask
from tests.support.tasks import surveyed

CHOOSE_B = [
    "Option A ignores friction, and option C has the wrong units. Therefore B is correct.",
    "Pipe A takes 3 hours and pipe C takes 6, so together they take 2.\nB",
    "Vitamin C is no help.\nAnswer - B", "Vitamin C is no help. Answer \u2013 (B)",
    "Vitamin C is no help.\n**Answer**\nB",
    "Vitamin C is no help. ANSWER: $B$", "Not vitamin C. The answer is option B", "Point C is too far. Hence, B.",
    "Point C is too far, so the right statement is (B).", "C fails here. I'll go with B.",
    "B is the correct answer, since vitamin C is no help.", "Option B (Lyon) is correct. Option C names a port.",
    "A. Paris\nB. Lyon\nC. Nice\n\nB", "B. Lyon\n\nOption A names the capital.", "Point C is too far.\n\n**B. Lyon**",
    "The solution is acidic, as tube A shows. Therefore B is correct.", "The result is 2 hours for pipe A.\nB",
    "The answer is B. Statement A is correct only in part.", "Statement A is correct, and so is C. Therefore, B.",
    "Between A and C lies the right one, which is why the correct choice is B",
    '{"reason": "C is a port", "answer": "B"}',
    "Option A is incorrect. Option B is correct. Option C is incorrect.", "Point C is too far. So it must be B.",
    "To answer A would be wrong. The answer is B.", "The answer is (B). Vitamin C is no help.", "The answer is b.",
]  # fmt: skip
CHOOSE_NONE = [
    "A is correct. B is correct.", "A or B is correct.", "Therefore A or B.", "Hm.\nA\nB", "Hm.\nA, B",
    "Answer - A or B",
    "B\nor maybe C", "It could be A. It could be B.", "A and B are correct.", "Therefore B is not correct.",
    "Therefore A. Therefore B.", "Neither A nor B is correct.", "I do not think that B is correct.", "So B, C",
    "Is it true that A is correct? Or that B is correct?", "A. Paris\nB. Lyon\nC. Nice\nD. Metz",
]  # fmt: skip


def rewarded(reply, task):
    return asyncio.run(rewards.choice(reply, task)) == 1


@pytest.mark.parametrize("reply", CHOOSE_B + CHOOSE_NONE)
def test_a_conclusion_chooses_one_letter_and_a_hedge_none(reply):
    chosen = [letter for letter in "ABCD" if rewarded(reply, {"answer": letter})]
    assert chosen == (["B"] if reply in CHOOSE_B else [])


@pytest.mark.parametrize(
    ("keys", "options", "letters"),
    [
        ([1, 0, 2], ["x", "y", "z"], "BAC"),
        (["1", "0"], ["x", "y", "z"], "BA"),
        ([1, 3, 2], ["x", "y", "z"], "ACB"),
        ([1, 2], ["x", "y", "z"], "BC"),
        ([1, 2] * 50, None, "AB" * 50),
        ([2, 8], [8, 4, 2], "CA"),
        (["2", "0"], ["2", "5", "7"], "CA"),
        (["2", "1"], {"text": ["x", "y"], "label": ["1", "2"]}, "BA"),
        (["y"], "['x', 'y']", "B"),
    ],
)
def test_a_key_that_is_a_number_follows_the_convention_of_its_column(keys, options, letters):
    tasks = surveyed(rewards.choice, [{"answer": key, "choices": options} for key in keys])
    assert "".join(letter for task in tasks for letter in "ABC" if rewarded(letter, task)) == letters


def test_a_reply_may_use_the_rows_own_labels():
    task = {"answer": "2", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}
    assert [rewarded(f"The answer is {label}.", task) for label in "12"] == [False, True]


@pytest.mark.parametrize(("keys", "cause"), [([0, 3], "neither from 0 nor from 1"), (["E"], "a choice's letter")])
def test_a_key_that_names_no_option_for_certain_is_refused(keys, cause):
    tasks = surveyed(rewards.choice, [{"answer": key, "choices": ["x", "y", "z"]} for key in keys])
    with pytest.raises(BadTask, match=cause):
        rewards.choice.check(tasks[0])
