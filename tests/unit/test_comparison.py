"""Comparing two files of rows."""

import itertools
import json
import math

import pandas
import pytest

import burnish
from burnish import BurnishError, Pair
from burnish.comparison import paired_interval
from tests.support.runs import command


def rows(rewards, **more):
    """A row for each reward of each task. `rewards` maps a prompt to its reward, or to a list of them."""
    each = ((prompt, given if isinstance(given, list) else [given]) for prompt, given in rewards.items())
    return [{"prompt": prompt, "reply": f"to {prompt}", "reward": one} | more for prompt, own in each for one in own]


@pytest.fixture
def saved(tmp_path):
    def save(*files):
        paths = [tmp_path / f"{name}.jsonl" for name in "ab"]
        for path, own in zip(paths, files, strict=True):
            path.write_text("".join(json.dumps(row) + "\n" for row in own))
        return paths

    return save


def pairs(rose, fell, same):
    return [Pair("", a, b, [], []) for a, b in [(0, 1)] * rose + [(1, 0)] * fell + [(1, 1)] * same]


def test_the_interval_is_of_the_changes_and_so_sees_a_small_steady_gain(saved):
    before, after = {"a": 10, "b": 20, "c": 30, "d": 40, "e": 50}, {"e": 55, "d": 44, "c": 33, "b": 22, "a": 11}
    found = burnish.compare(*saved(rows(before), rows(after)))
    assert (found.a, found.b, found.difference, found.tasks) == (30, 33, 3, 5)
    assert (found.low, found.high) == pytest.approx((1.0371, 4.9629), abs=1e-4)
    assert [pair.prompt for pair in found.flipped] == list("edcba")


def test_more_samples_of_the_same_tasks_do_not_narrow_the_interval(saved):
    before, after = {"a": [0, 1], "b": [0, 0], "c": [1, 1]}, {"a": [1, 1], "b": [1, 0], "c": [1, 1]}
    few = burnish.compare(*saved(rows(before), rows(after)))
    many = burnish.compare(*saved(rows(before) * 20, rows(after) * 7))
    assert (few.low, few.high) == pytest.approx((1 / 3 - 4.303 / 6, 1 / 3 + 4.303 / 6))
    assert (many.tasks, many.low, many.high) == (3, few.low, few.high)


@pytest.mark.parametrize(
    ("counts", "expected"), [((1, 7, 13), (-0.5084, -0.0134)), ((0, 0, 20), (-0.126, 0.126)), ((9, 0, 0), (0.4784, 1))]
)
def test_the_interval_of_right_and_wrong_answers(counts, expected):
    assert paired_interval(pairs(*counts)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("rises", "falls"), [(0.05, 0.0), (0.1, 0.02), (0.3, 0.3), (0.6, 0.1)])
def test_that_interval_covers_the_true_difference_in_95_percent_of_all_outcomes(rises, falls):
    count, covered = 30, 0.0
    for rose, fell in itertools.product(range(count + 1), repeat=2):
        if (same := count - rose - fell) >= 0:
            ways = math.comb(count, rose) * math.comb(count - rose, fell)
            low, high = paired_interval(pairs(rose, fell, same))
            covered += (low <= rises - falls <= high) * ways * rises**rose * falls**fell * (1 - rises - falls) ** same
    assert covered > 0.94


def test_one_task_shows_no_difference(saved):
    found = burnish.compare(*saved(rows({"a": 0.2}), rows({"a": 0.9})))
    assert (found.low, found.high) == (-math.inf, math.inf)


def test_a_failed_episode_is_counted_and_is_never_a_zero(saved):
    after = rows({"a": [1, None], "b": [None, math.nan], "c": 1}) + rows({"c": 0}, outcome="failed")
    found = burnish.compare(*saved(rows({"a": 1, "b": 1, "c": 1}), after))
    assert (found.tasks, found.difference, found.flipped, found.failed) == (2, 0, [], (0, 4))
    assert "Tasks left out: 1 with no score in A or in B.\nFailed episodes, which are in no mean: 0 in A, 4" in str(
        found
    )


def test_other_tasks_are_refused_unless_the_shared_ones_are_asked_for(saved, capsys):
    files = saved(rows({"a": 0, "b": 0, "c": 1, "d": 1}), rows({"b": 1, "a": 0, "z": 0}))
    assert command("compare", *files) == 2
    assert f"2 are in both, 2 only in {files[0]} and 1 only in {files[1]}, such as 'c'" in capsys.readouterr().err
    assert command("compare", *files, "--shared") == 0
    assert capsys.readouterr().out.splitlines() == [
        "reward 0.000 in A, 0.500 in B: +0.500 (95% interval -0.563 to +1.000, 2 tasks)",
        "The interval includes 0, so these tasks do not show a difference.",
        "Tasks left out: 2 only in A, 1 only in B.",
        "Rose: 1 of 2",
        "  0 -> 1  b",
        "Fell: 0 of 2",
    ]


def test_the_command_lists_ten_flips_or_all_and_obeys_no_control_character(saved, capsys):
    prompts = [f"task\x1b[2J {number}" for number in range(12)]
    files = saved(rows(dict.fromkeys(prompts, 1)), rows(dict.fromkeys(prompts, 0)))
    for flags, listed in (([], 10), (["--all"], 12)):
        assert command("compare", *files, *flags) == 0
        out = capsys.readouterr().out
        assert (out.count("1 -> 0"), "\x1b" in out, "B's reward is lower" in out) == (listed, False, True)


def test_domains_and_named_rewards(saved):
    def file(style):
        return rows({"a": 0, "b": style}, domain="x") + rows({"c": 1, "d": 1}, domain="y", **{"reward/style": style})

    files = saved(file(0), file(0.5))
    assert {name: each.difference for name, each in burnish.compare(*files).domains.items()} == {"x": 0.25, "y": 0}
    style = burnish.compare(*files, metric="reward/style")
    assert (style.tasks, style.difference, style.left_out["unscored"], style.failed) == (2, 0.5, 2, (0, 0))
    with pytest.raises(BurnishError, match="Did you mean reward/style"):
        burnish.compare(*files, metric="reward/styel")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_rows_that_went_through_pandas_compare_alike(saved, tmp_path, suffix):
    def file(*rewards):
        asked = ([{"role": "user", "content": f"is it {number}, or\n'not'?"}] for number in range(3))
        return [{"prompt": prompt, "reply": "no", "reward": each} for prompt, each in zip(asked, rewards, strict=True)]

    a, b = saved(file(0, 0.5, 1), file(1, 0.25, None))
    getattr(pandas.read_json(b, lines=True)[::-1], f"to_{suffix}")(tmp_path / f"b.{suffix}")
    assert burnish.compare(a, tmp_path / f"b.{suffix}") == burnish.compare(a, b)
    assert burnish.compare(a, b).difference == 0.375


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ('{"prompt": "a", "reward": 1}\n{"prompt": "b", "rew', "line 2"),
        ('{"prompt": "a", "reward": "0,5"}', "line 1: its reward is '0,5'"),
        ('{"prompt": "a", "reward": 1}\n{"reward": 1}', "line 2: this row has no prompt"),
        ('{"prompt": "a", "answer": 1}', "has a reward. Its columns are prompt, answer"),
        ('{"prompt": "a", "reward": 1}\n7', "line 2: this is 7"),
    ],
)
def test_a_file_that_is_not_an_evaluations_rows_is_refused(saved, text, message):
    a, b = saved(rows({"a": 1}), [])
    b.write_text(text)
    with pytest.raises(BurnishError, match=message):
        burnish.compare(a, b)


def test_a_name_that_is_no_file_is_refused(tmp_path):
    for name, message in ((tmp_path, "is not a file"), (tmp_path / "gone", "does not exist")):
        with pytest.raises(BurnishError, match=f"{message}.*--rows"):
            burnish.compare(name, name)
