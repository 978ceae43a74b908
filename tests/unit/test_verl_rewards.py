"""What the adapter gives a scoring function that was written for verl."""

import numpy as np
import pytest

from burnish import BurnishError
from tests.support.scripted import Scripted, play

ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "2+2"}],
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 7},
}


def matches(solution_str, ground_truth, score=1.0):
    return score * (solution_str == ground_truth)


def test_it_gets_the_whole_reply_and_verls_columns_by_name():
    given = []

    def compute_score(ground_truth, solution_str, **others):
        given.append((solution_str, ground_truth, others))
        return 1

    play(Scripted("<think>hm</think>\n4\n"), tasks=[ROW], reward=compute_score)
    assert given == [("<think>hm</think>\n4\n", "4", {"data_source": "sums", "extra_info": {"index": 7}})]
    assert type(given[0][0]) is str


@pytest.mark.parametrize(
    ("row", "columns", "rewards"),
    [
        (ROW, {}, [1, 0]),
        (ROW | {"answer": "5"}, {}, [1, 0]),
        (ROW | {"gold": "5"}, {"answer": "gold"}, [0, 1]),
        ({"prompt": "2+3", "answer": "5"}, {}, [0, 1]),
    ],
)
def test_the_ground_truth_is_verls_own_unless_another_is_named_or_there_is_none(row, columns, rewards):
    episodes = play(
        Scripted("4", "5"), tasks=[row], reward=matches, data={"columns": columns}, rollout={"group_size": 2}
    )
    assert [episode.reward for episode in episodes] == rewards


def test_only_the_score_of_a_dict_is_the_reward_and_its_other_numbers_are_logged():
    async def graded(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": -1.0, "acc": np.bool_(True), "length": 30, "pred": "4"}

    (episode,) = play(tasks=[ROW], reward=graded)
    assert (episode.reward, episode.logs) == (-1, {"acc": 1, "length": 30})


def test_it_takes_arguments_and_threads_and_is_named_among_other_rewards():
    reward = [{"name": matches, "score": 3, "concurrency": 2}, "exact"]
    assert play(Scripted("4"), tasks=[ROW], reward=reward)[0].rewards == {"matches": 3, "exact": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": {"name": matches, "scroe": 3}}, "unexpected keyword argument 'scroe'"),
        ({"reward": lambda solution_str, ground_truth, tokenizer: 1}, "missing a required argument: 'tokenizer'"),
        ({"reward": lambda solution_str, ground_truth: {"acc": 1}}, 'no "score"'),
        ({"reward": matches, "tasks": ["no answer"]}, "this row has no answer"),
        ({"group_reward": matches}, "one reply at a time"),
    ],
)
def test_what_cannot_be_called_as_verl_would_is_refused(settings, message):
    with pytest.raises(BurnishError, match=message):
        play(**{"tasks": [ROW]} | settings)
