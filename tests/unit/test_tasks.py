"""Tasks from Python, and drawing them."""

import copy
import json
from collections import Counter

import pytest

import burnish
from burnish.core.seeds import LONGEST_STORED, Shuffle
from tests.support.scripted import Scripted, in_turn, play, take


class Table:
    """Behaves as a pandas DataFrame does."""

    iterrows = None

    def __iter__(self):
        return iter(["prompt"])

    def to_dict(self, orient):
        return {"records": [{"prompt": "a"}, {"prompt": "b"}]}[orient]


@pytest.mark.parametrize(
    "make",
    [lambda: ["a", {"prompt": "b"}], lambda: iter("ab"), lambda: lambda: ("a", "b"), Table, lambda: Table],
    ids=["list", "iterator", "function", "table", "function giving a table"],
)
def test_tasks_from_python(make):
    episodes = play(tasks=make(), reward=in_turn(1), steps=2)
    assert sorted((e.task_id, e.task["prompt"]) for e in episodes) == [(0, "a"), (1, "b")]


def test_a_run_on_a_generator_of_tasks_resumes(settings):
    for steps in (1, 2):
        run = burnish.train(**settings | {"tasks": (task for task in settings["tasks"]), "steps": steps}, resume=True)
    assert len(run.metrics()) == 2


@pytest.mark.parametrize("source", ["list", "file"])
def test_rows_reach_the_template_and_the_reward_unchanged(source, tmp_path):
    def row(arguments, **more):
        call = {"role": "assistant", "content": None, "tool_calls": [{"arguments": arguments}]}
        return {"prompt": [call, {"role": "tool", "content": " x "}], **more}

    rows = [row({"z": 1, "a": None}, answer="1"), row({"z": "1", "b": [1.0, True]}, answer=1, note=None)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks, sampler, given = copy.deepcopy(rows), Scripted(), []
    play(
        sampler,
        tasks=tasks if source == "list" else tmp_path / "tasks.jsonl",
        reward=lambda reply, task: given.append(json.dumps(task)) or 1,
        template="{{ messages | tojson }}",
        rollout={"groups": 2},
    )
    # transformers itself leaves out a message's own null fields, as it will when the model is used; deeper ones stay.
    shown = [[{key: value for key, value in m.items() if value is not None} for m in row["prompt"]] for row in rows]
    assert sorted(sampler.prompts) == sorted(map(json.dumps, shown))
    assert sorted(given) == sorted(map(json.dumps, rows))
    assert tasks == rows


def test_an_environment_needs_no_prompt_in_its_rows():
    async def env(chat, task):
        return len(await chat.ask(f"level {task['level']}"))

    assert play(tasks=[{"level": 3}], env=env)[0].messages[0]["content"] == "level 3"


def drawn(count, groups, steps, **settings):
    tasks = [f"task {number}" for number in range(count)]
    return take(tasks=tasks, reward=in_turn(1), rollout={"groups": groups}, steps=steps, **settings)


@pytest.mark.parametrize(("count", "groups"), [(1, 3), (2, 5), (7, 3)])
def test_steps_are_full_and_each_pass_takes_every_task_once(count, groups):
    order = [group.task_id for group in drawn(count, groups, steps=count)]
    assert len(order) == count * groups
    for start in range(0, len(order), count):
        assert Counter(order[start : start + count]) == Counter(range(count))


def test_the_order_is_reshuffled_and_follows_the_seed_but_not_the_batch_size():
    def order(groups, seed):
        return [group.task_id for group in drawn(12, groups, steps=24 // groups, seed=seed)]

    assert order(3, seed=0) == order(8, seed=0) != order(3, seed=1)
    assert order(3, seed=0)[:12] != order(3, seed=0)[12:]


def test_no_two_replies_share_their_randomness_even_for_one_task():
    def seeds(seed):
        play(sampler := Scripted(), reward=in_turn(1), rollout={"groups": 2, "group_size": 3}, steps=2, seed=seed)
        return [request.seed for request in sampler.requests]

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1)}) == 24


@pytest.mark.slow
def test_a_long_shuffle_takes_each_place_once_and_mixes_them():
    count = LONGEST_STORED + 11
    order = [Shuffle(count, seed=1)[place] for place in range(count)]
    assert sorted(order) == list(range(count))
    assert 0.45 < sum(place < count / 2 for place in order[:2000]) / 2000 < 0.55
    assert order[:5] != [Shuffle(count, seed=2)[place] for place in range(5)]
