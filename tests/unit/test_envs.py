"""The adapter: what the model is shown, how its replies are read, and the real GEM, Gymnasium and reasoning-gym."""

import random
import re
import subprocess
import sys

import numpy as np
import pytest

from burnish.core.errors import BurnishError
from burnish.envs import sokoban, stepped
from tests.support import REPOSITORY
from tests.support.envs import Echo, play, shown


class Counter:
    def __init__(self, task, goal=3):
        self.at, self.goal = task.get("start", 0), goal

    def reset(self, seed):
        return f"at{self.at}", {"env_instruction": "RULES", "prefix": "before0", "suffix": "after0"}

    def step(self, action):
        self.at += 1
        info = {"prefix": f"before{self.at}", "suffix": f"after{self.at}", "success": np.bool_(self.at == self.goal)}
        info |= {"metrics": {"at": self.at, "odd": self.at % 2 == 1}, "metrics_agg_mode": {"odd": "first"}}
        return f"at{self.at}", float(action), self.at == self.goal, False, info | {"note": "text"}


class AsyncCounter(Counter):
    async def reset(self, seed):
        return super().reset(seed)

    async def step(self, action):
        return super().step(action)


async def async_factory(task):
    return AsyncCounter(task)


@pytest.mark.parametrize(
    "make",
    [Counter, AsyncCounter, async_factory, lambda row: async_factory(row), Counter({}), f"{__file__}:Counter"],
    ids=["sync", "async", "async factory", "lambda", "instance", "file"],
)
def test_steps_are_scored_and_summed(make):
    [episode], prompts = play(stepped(make=make), "1", "2", "4")
    assert episode.reward == 7
    assert [call.reward for call in episode.calls] == [1, 2, 4]
    assert [call.state for call in episode.calls] == [f"before{n}\n\nat{n}\n\nafter{n}" for n in range(3)]
    assert prompts[2].startswith(prompts[1]) and prompts[2].count("RULES") == 1


def test_a_factory_gets_the_task_and_its_arguments():
    [episode], _ = play(stepped(make=Counter, args={"goal": 7}), "1", tasks=[{"start": 5}])
    assert episode.reward == 2


@pytest.mark.parametrize(("window", "earlier"), [(0, []), (1, ["at1"]), (5, ["at0", "at1"])])
def test_a_window_keeps_the_rules_and_only_the_latest_prefix_and_suffix(window, earlier):
    [episode], prompts = play(stepped(make=Counter, window=window), "1")
    words = ["RULES", *(f"{word}{n}" for n in range(3) for word in ("before", "at", "after"))]
    assert [word for word in words if word in prompts[2]] == ["RULES", *earlier, "before2", "at2", "after2"]
    assert shown(episode) == shown(play(stepped(make=Counter), "1")[0][0])  # the record is whole


@pytest.mark.parametrize("window", [None, 0])
def test_examples_follow_the_rules_and_are_not_calls(window):
    [episode], prompts = play(stepped(make=Counter, window=window, instruction="MINE", examples=[("eg", "9")]), "1")
    assert all(prompt.count("MINE\n\neg") == 1 == prompt.count("MINE") for prompt in prompts)
    assert len(episode.calls) == 3 and "RULES" not in prompts[0]


def test_an_action_is_found_anywhere_and_a_reply_without_one_costs_a_turn():
    env = stepped(make=Counter, action_pattern=r"<a>(\d+)</a>", format_penalty=0.5, max_turns=3)
    [episode], prompts = play(env, "Not <a>9</a> but <A>2</A>, I think", "no idea", "<a>1</a>")
    assert [call.reward for call in episode.calls] == [2, -0.5, 1] and episode.reward == 2.5
    assert "no valid action" in prompts[2]
    assert (episode.logs["at"], episode.logs["ended"], episode.logs["parsed"]) == (2, 0, pytest.approx(2 / 3))


def test_an_episode_without_one_action_counts_against_the_success_rate():
    [episode], _ = play(sokoban(max_turns=2), "pass")
    assert episode.logs == {"success": 0, "parsed": 0, "ended": 0}


@pytest.mark.parametrize(("mode", "value"), {"mean": 2, "sum": 6, "min": 1, "max": 3, "first": 1, "last": 3}.items())
def test_numeric_info_becomes_float_metrics(mode, value):
    [episode], _ = play(stepped(make=Counter, aggregate={"at": mode}), "1")
    assert episode.logs == {"at": value, "odd": 1, "success": 1, "parsed": 1, "ended": 1}
    assert {type(number) for number in episode.logs.values()} == {float}


def test_past_the_limits_the_score_so_far_stands():
    [episode], _ = play(stepped(make=Counter), "2", rollout={"max_turns": 2})
    assert (episode.reward, episode.outcome, len(episode.calls)) == (4, "truncated", 2)


def test_the_manual_s_example_is_won_by_following_its_hints():
    manual = REPOSITORY.joinpath("docs/environments.md").read_text()
    exec(re.search(r"```python\n(import random.*?)```", manual, re.S)[1], names := {})
    [episode], _ = play(names["env"], "5", "Is it 2?", "3")
    assert (shown(episode)[1:], episode.reward) == (["Lower.", "Higher.", "Right."], 1)


def test_a_group_shares_the_seed_of_its_task_or_of_its_draw():
    episodes, _ = play(stepped(make=Echo), tasks=[{"seed": "7"}, {"n": 1}], rollout={"groups": 4, "group_size": 3})
    seeds = {(episode.draw, episode.task_id, shown(episode)[0]) for episode in episodes}
    assert len(seeds) == 4
    assert [seed for _, task, seed in seeds if task == 0] == ["7", "7"]
    assert len({seed for _, task, seed in seeds if task == 1}) == 2


class Mute(Echo):
    def step(self, action):
        return "done"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to play"),
        ({"make": Echo, "gem": "x"}, "make and gem"),
        ({"make": Echo, "args": {"size": 1}}, "size.*env.args"),
        ({"make": lambda: 3}, "no reset method"),
        ({"make": Mute}, "step returned 'done'"),
        ({"make": Echo, "action_pattern": "("}, "not a regular expression"),
        ({"gem": "game:GuessTheNumber-v0-eazy"}, "Did you mean game:GuessTheNumber-v0-easy"),
        ({"gymnasium": "Pendulum-v1"}, "actions are a Box"),
        ({"gymnasium": "FrozenLake-v1", "actions": ["a"]}, "1 names for 4"),
        ({"reasoning_gym": "nonsense"}, "nonsense cannot be made"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(BurnishError, match=message):
        play(stepped(**arguments))


def test_a_bad_seed_is_named():
    with pytest.raises(BurnishError, match="seed is -1"):
        play(stepped(make=Echo), tasks=[{"seed": -1}])


def test_gem_games_in_threads_play_as_each_would_alone():
    name, moves = "game:Game2048-v0-easy", [f"\\boxed{{{move}}}" for move in ("left", "up", "right", "down")]
    random.seed(5), np.random.seed(5)
    episodes, _ = play(
        stepped(gem=name, max_turns=4),
        lambda prompt: moves[prompt.count("assistant") - 1],
        tasks=[{"seed": seed} for seed in range(4)],
        rollout={"groups": 4, "group_size": 3},
    )
    assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())
    import gem

    for episode in episodes:
        alone = gem.make(name)
        boards = [alone.reset(episode.task["seed"])[1], *(alone.step(move)[4] for move in moves[:3])]
        assert all(info["suffix"].strip() in text for info, text in zip(boards, shown(episode), strict=True))
    assert len({tuple(shown(episode)) for episode in episodes}) == 4


def test_gem_keeps_its_rules_in_a_window_and_hides_its_terminal_marker():
    _, prompts = play(stepped(gem="game:GuessTheNumber-v0-easy", window=0), r"\boxed{1}", r"\boxed{3}")
    assert len(prompts) == 2 and "Guess The Number" in prompts[1] and "higher than 1" in prompts[1]
    [episode], _ = play(stepped(gem="rg:leg_counting"), r"\boxed{0}")
    assert [message["role"] for message in episode.messages] == ["user", "assistant"]


def test_importing_gem_leaves_logging_alone(tmp_path):
    (tmp_path / "gem.py").write_text("import logging\nlogging.basicConfig(level=logging.INFO)")  # as the slow real one
    code = "import logging, burnish.envs.adapter as a; a._load_gem(); print(logging.root.level, logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "30 []"


@pytest.mark.parametrize("by_id", [True, False])
def test_gymnasium_with_named_actions_and_its_text_rendering(by_id):
    import gymnasium

    args = {"is_slippery": False, "render_mode": "ansi"}
    source = (
        {"gymnasium": "FrozenLake-v1", "args": args} if by_id else {"make": gymnasium.make("FrozenLake-v1", **args)}
    )
    env = stepped(**source, actions=["Left", "Down", "Right", "Up"])
    [episode], _ = play(env, "Not up: down.", "down", "downright", "right", "DOWN", "right", "right")
    assert (episode.reward, len(episode.calls)) == (1, 7)
    assert "SFFF\n[F]HFH" in shown(episode)[1]


def test_gymnasium_with_numbered_or_text_actions():
    import gymnasium

    class Parrot(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(9)

        def reset(self, *, seed=None, options=None):
            return "hello", {}

        def step(self, action):
            return "bye", float(action == "hello"), True, False, {}

    assert play(stepped(make=Parrot), "hello")[0][0].reward == 1
    [episode], _ = play(stepped(gymnasium="FrozenLake-v1", args={"is_slippery": False}), "12", "take 2", "1")
    assert [text.split()[-1] for text in shown(episode)] == ["0", "0", "1", "5"]


@pytest.mark.parametrize("by_name", [True, False])
def test_reasoning_gym_makes_distinct_tasks_and_grades_them(by_name):
    import reasoning_gym

    args = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1, "seed": 3, "size": 300}
    data = reasoning_gym.create_dataset("chain_sum", **args)
    env = stepped(reasoning_gym="chain_sum", args=args) if by_name else stepped(make=data)
    assert sorted(task["question"] for task in env.tasks()) == sorted({entry["question"] for entry in data})
    task = env.tasks()[0]
    replies = f"So <answer>{data[task['seed']]['answer']}</answer>", "none"
    episodes, prompts = play(env, *replies, tasks=[task], rollout={"group_size": 2})
    assert sorted(episode.reward for episode in episodes) == [0, 1] and task["question"] in prompts[0]


@pytest.mark.parametrize("name", ["spiral_matrix", "countdown"])
def test_a_grader_that_evaluates_answers_is_not_given_code(name, tmp_path):
    import reasoning_gym

    right = reasoning_gym.create_dataset(name, seed=0, size=2)[1]["answer"]
    env, file = stepped(reasoning_gym=name, count=2), tmp_path / "made"
    assert play(env, f"open('{file}', 'w').close()")[0][0].reward == 0 and not file.exists()
    assert play(env, right)[0][0].reward == 1
