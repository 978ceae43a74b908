"""What the adapter gives a reward function that was written for TRL."""

import asyncio

import pytest

from burnish import rewards
from burnish.data.names import TableRow
from tests.support.scripted import Scripted, ids, play


@pytest.mark.parametrize("setting", ["reward", "group_reward"])
def test_reasoning_that_was_never_closed_is_not_closed_for_it(setting):
    def closed(completions):
        return ["</think>" in each for each in completions]

    replies = Scripted("<think>hm</think>4", "<think>hm")
    assert [episode.reward for episode in play(replies, rollout={"group_size": 2}, **{setting: closed})] == [1, 0]


def test_a_function_that_is_annotated_to_take_messages_gets_them_for_a_prompt_that_is_text():
    def length(completions: list[list[dict[str, str]]], prompts):
        return [len(completions[0][0]["content"] + prompts[0][0]["content"])]

    assert asyncio.run(rewards.trl(length)("abc", {"prompt": "q"})) == 4


def test_a_column_answers_to_its_header_as_typed():
    def right(completions, Gold):
        return [completions == Gold]

    assert asyncio.run(rewards.trl(right)("4", TableRow(prompt="q", gold="4"))) == 1


CALL = '<add>{"a": 1, "b": 2}</add>'
EXAMPLE = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]


def add(a: int, b: int) -> int:
    return a + b


@pytest.mark.parametrize("setting", ["reward", "group_reward"])
@pytest.mark.parametrize("examples", [[], EXAMPLE])
def test_it_sees_every_turn_after_the_prompt(setting, examples):
    def used_tools(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [sum(turn["role"] == "tool" for turn in completion) for completion in completions]

    seen, tasks = [], [{"prompt": [*examples, {"role": "user", "content": "1+2"}]}]
    (episode,) = play(Scripted(CALL, "three"), tasks=tasks, tools=[add], context=None, **{setting: used_tools})
    ((asking, result, answer), all_ids), (first, last) = seen[0], episode.calls
    assert asking["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert (result["name"], result["content"], answer) == ("add", "3", {"role": "assistant", "content": "three"})
    assert (first.context_ids + all_ids, episode.reward) == (last.context_ids + last.sampled_ids, 1)


def test_for_a_prompt_that_is_text_every_turn_is_in_the_text():
    def keep(completions):
        seen.extend(completions)
        return [0]

    seen = []
    play(Scripted(CALL, "three"), tools=[add], reward=keep, context=None)
    assert seen == ['<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>\n3\nthree']


def test_an_environment_may_hand_it_an_earlier_reply():
    async def env(chat, task):
        first = await chat.ask("one")
        await chat.ask("two")
        return await rewards.trl(
            lambda completions, completion_ids: [(completions, completion_ids[0][:-1]) == (["a"], ids("a"))]
        )(first, task)

    assert play(Scripted("a", "b"), env=env)[0].reward == 1
