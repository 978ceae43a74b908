"""The math reward's keys: the convention of their column, and those that are refused before a run."""

import asyncio

import pytest

from burnish import rewards
from burnish.core.errors import BadTask
from tests.support.tasks import surveyed


def first_of(*keys):
    return surveyed(rewards.math, [{"answer": key} for key in keys])[0]


def rewarded(task, *replies):
    return [reply for reply in replies if asyncio.run(rewards.math(f"The answer is {reply}.", task))]


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        ("0,25", "0.25", "25"),
        ("0,125", "0.125", "125"),
        ("-0,75", "-0.75", "0.75"),
        ("1250,5", "1250.5", "12505"),
        ("1.250,5", "1250.5", "1.2505"),
        ("1\xa0250,5", "1,250.5", "250.5"),
        ("1.250.000", "1250000", "1.25"),
        ("12,50 €", "12.5", "1250"),
        ("R$ 12,50", "12.5", "50"),
        ("12,5 %", "12.5%", "5%"),
        ("3,5 kg", "3.5", "5"),
        ("1'250", "1250", "250"),
        ("($1,250.00)", "-1250", "1250"),
        ("1.25E+03", "1250", "1.25"),
        (r"0{,}25", "0.25", "25"),
        ("Ein Viertel.\n#### 0,25", "0.25", "25"),
    ],
)
def test_a_number_that_shows_its_own_convention_needs_no_column(key, right, wrong):
    for task in ({"answer": key}, first_of(key)):
        rewards.math.check(task)
        assert rewarded(task, right, wrong) == [right]


@pytest.mark.parametrize(
    ("column", "right", "wrong"),
    [
        (["1,250", "0,25"], "1.25", "1250"),
        (["1,250", "0.25"], "1250", "1.25"),
        (["1,250", "7"], "1250", "1.25"),
        (["1.250", "12,50 €"], "1250", "1.25"),
        (["1.250", "7"], "1.25", "1250"),
        (["2,5", "0,25"], "2.5", "2 and 5"),
        (["2,5", "0,25"], "2,5", "5,2"),
        (["2,5", r"\frac{1}{2}"], "5 and 2", "2.5"),
        (["1250", "0,25"], "1.250", "1,25"),
        ([1.125, "0,25"], "1.125", "1125"),
        ([[1.125], "0,25"], "1.125", "1125"),
        (["(4)", "(1,250.00)"], "-4", "4"),
        (["(1,250)", "($3)"], "-1250", "1250"),
        (["(1,250)", "(2,3)"], "(1, 250)", "-1250"),
        (["(12,50)", "(0,05)"], "-12.5", "12.5"),
    ],
)
def test_a_number_follows_the_convention_of_its_column(column, right, wrong):
    rewards.math.check(task := first_of(*column))
    assert rewarded(task, right, wrong) == [right]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (["2,5", "7"], "Write 2.5 or 2, 5"),
        (["2,5", "0,25", "0.5"], "Write 2.5 or 2, 5"),
        (["1,250", "0,25", "0.5"], "both decimal points and decimal commas"),
        (["1.250", "0,25", "0.5"], "both decimal points and decimal commas"),
        (["(4)", "7"], "Write -4"),
        (["(1,250)", "7"], "Write -1,250"),
        (["proof"], "missing"),
        (["#DIV/0!"], "missing"),
        (["\frac{1}{2}"], "control character"),
        ([r"\frac{1}{2"], "no reply could earn 1"),
        (["$$"], "missing"),
        (["x+" * 11_000 + "1"], "even the answer itself"),
        (["There are 9 eggs.\nTwice that is 18, in 1 day."], "marks no result"),
        ([{"value": 3}], "Make it a number or text"),
    ],
)
def test_a_key_that_is_ambiguous_or_could_never_earn_1_is_refused(column, cause):
    with pytest.raises(BadTask, match=cause):
        rewards.math.check(first_of(*column))


def test_a_run_that_began_with_unmarked_solutions_still_grades_by_their_last_value():
    assert rewarded({"answer": "There are 9 eggs.\nTwice that is 18."}, "9", "18") == ["18"]


def test_a_list_gives_alternatives_unless_the_row_asks_for_all():
    assert rewarded({"answer": ["2", "3"]}, "2", "3", "2 and 3") == ["2", "3"]
    assert rewarded({"answer": ["2", "3"], "is_multiple_answer": True}, "2", "3", "2 and 3") == ["2 and 3"]
