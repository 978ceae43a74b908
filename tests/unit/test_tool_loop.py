"""The tool loop: calls, their errors, their limits and their rewards."""

import asyncio
import itertools
import threading

import pytest

import burnish
from burnish.rollout.evaluation import summarise_step
from tests.support.conversations import SUM, extends
from tests.support.runs import command
from tests.support.scripted import Scripted, ids, in_turn, play, take
from tests.support.stock_templates import stock
from tests.support.tiny import save_tiny_model, tiny_network


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def played(*replies, tools=(add,), **settings):
    """One episode of a reward that is the length of the last reply."""
    settings = {"tools": list(tools), "reward": lambda reply, task: len(reply), "context": 9999} | settings
    return play(Scripted(*replies), **settings)[0]


def results(episode):
    return [message["content"] for message in episode.messages[1:] if message["role"] != "assistant"]


def test_a_call_is_run_and_the_policy_answers_in_the_same_row():
    episode = played(f"I will add. {SUM}", "three")
    (call,) = episode.messages[1]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert episode.messages[2] == {"role": "tool", "tool_call_id": call["id"], "name": "add", "content": "3"}
    assert (episode.messages[1]["content"], episode.reward, episode.outcome) == ("I will add.", 5, "finished")
    assert extends(*episode.calls[::-1])


def test_parallel_calls_run_at_once_in_a_templates_own_format_and_answer_in_order():
    tokenizer, stop_ids = stock("qwen2_5")
    both = threading.Barrier(2)

    def meet(name: str) -> dict:
        both.wait(10)
        return {"met": name}

    said = "".join(f'<tool_call>{{"name":"meet","arguments":{{"name":"{name}"}}}}</tool_call>' for name in "aé")
    sampled = [*tokenizer.encode(said), stop_ids[0]]
    episode = played(sampled, stop_ids[:1], tools=[{"name": meet, "concurrency": 2}], template=(tokenizer, stop_ids))
    assert results(episode) == ['{"met": "a"}', '{"met": "é"}']
    assert extends(*episode.calls[::-1])


def test_the_plain_protocol_may_be_chosen_over_a_templates_own():
    tokenizer, stop_ids = stock("qwen2_5")
    replies = [*tokenizer.encode(SUM), stop_ids[0]], stop_ids[:1]
    assert results(played(*replies, template=(tokenizer, stop_ids))) == []
    assert results(played(*replies, template=(tokenizer, stop_ids), chat={"tool_format": "text"})) == ["3"]


def test_a_stop_string_may_close_a_call():
    assert results(played(ids(SUM + "."), "ok", rollout={"stop": "</add>"})) == ["3"]


async def fail(how: str):
    if how == "slowly":
        await asyncio.Event().wait()
    raise {"gently": burnish.ToolError("not that"), "exit": SystemExit(3)}.get(how, KeyError(how))


@pytest.mark.parametrize(
    ("said", "words", "counted"),
    [
        ('<add>{"a": 1,</add>', "Error: ", "malformed_calls"),
        ('<tool_call>{"name": "ad", "arguments": {}}</tool_call>', "no tool ad. Did you mean add?", "tool_errors"),
        ('<add>{"a": 1}</add>', "b", "tool_errors"),
        ('<tool_call>{"name": "add"}</tool_call>', "a is missing. b is missing.", "tool_errors"),
        ("<fail>badly</fail>", "Error: KeyError: 'badly'", "tool_errors"),
        ("<fail>gently</fail>", "Error: not that", "tool_errors"),
        ("<fail>exit</fail>", "Error: SystemExit", "tool_errors"),
        ("<fail>slowly</fail>", "Error: fail ran out of time", "tool_errors"),
    ],
)
def test_what_goes_wrong_goes_back_to_the_model_and_is_counted(said, words, counted):
    settings = {"tools": [add, fail], "reward": in_turn(1), "chat": {"tool_seconds": 0.5}, "context": 9999}
    groups = take(Scripted(said, "sorry"), **settings)
    (episode,), metrics = groups[0].episodes, summarise_step(groups, 0)
    assert words in results(episode)[0]
    assert (episode.reward, episode.reply, episode.calls[1].fork) == (1, "sorry", None)
    assert metrics[counted] == metrics["malformed_calls"] + metrics["tool_errors"] == 1


def test_a_fault_outside_the_policy_is_not_scored():
    def look(word: str):
        raise burnish.BurnishError("The index is gone. Mend it.")

    with pytest.raises(burnish.BurnishError, match=r"No episode .* The index is gone"):
        played("<look>a</look>", tools=[look])


def test_the_limit_on_calls_is_announced_and_the_episode_is_still_scored():
    episode = played(SUM * 2, chat={"max_tool_calls": 3})
    assert results(episode)[:3] == ["3"] * 3
    assert results(episode)[3] == "Error: this call was not run.\nNo tool calls are left. Answer now."
    assert (len(episode.calls), episode.counts["tool_successes"]) == (3, 3)
    assert (episode.outcome, episode.reward) == ("truncated", 0)
    assert played(SUM, "ok", chat={"max_tool_calls": 1}).outcome == "finished"
    assert len(played("<add>{</add>", chat={"max_tool_calls": 2}).calls) == 3


def test_the_limit_on_turns_ends_the_loop():
    episode = played(SUM, rollout={"max_turns": 2})
    assert (len(episode.calls), episode.outcome, episode.reward) == (2, "truncated", 0)


def test_a_long_result_loses_its_middle():
    def count(to: int) -> str:
        return "".join(map(str, range(to)))

    episode = played('<count>{"to": 10}</count>', "ok", tools=[count], chat={"max_result_chars": 4})
    assert results(episode) == ["01\n[6 characters left out]\n89"]


def test_tool_rewards_are_a_named_part_of_the_total():
    rates = {"call": 100, "success": 10, "error": -1}
    episode = played(SUM + "<add>{}</add>", "<add>{</add>", "ok", chat={"tool_rewards": rates})
    assert (episode.rewards, episode.reward) == ({"reward": 2, "tools": 208}, 210)


def test_with_schemas_the_calls_are_the_environments_to_answer():
    async def env(chat, task):
        schemas = [{"name": "add", "parameters": {"type": "object", "properties": {}}}]
        (call,) = (await chat.ask("hi", tools=schemas)).tool_calls
        await chat.ask({"role": "tool", "tool_call_id": call["id"], "content": "3"}, tools=schemas)
        return call["function"]["arguments"]["b"]

    episode = played(SUM, "three", env=env, reward=None, chat={"tool_rewards": {"call": 10}})
    assert (episode.rewards, extends(*episode.calls[::-1])) == ({"reward": 2, "tools": 10}, True)


def test_an_ask_may_turn_the_runs_tools_off():
    async def env(chat, task):
        return await chat.ask("hi", tools=[]) == SUM

    assert played(SUM, env=env, reward=None).reward == 1


@pytest.mark.parametrize(
    ("tools", "words"),
    [([add, add], "Two tools are called add"), (["pyhton"], "Did you mean python?"), ([7], "function")],
)
def test_wrong_tools_are_explained(tools, words):
    with pytest.raises(burnish.BurnishError, match=words):
        played(tools=tools)


def test_tools_train_from_the_command_line_and_resume(tmp_path, monkeypatch):
    answers = itertools.cycle(["3", "4"])
    sampler = Scripted(lambda prompt: next(answers) if "<result>3" in prompt else SUM, network=tiny_network())
    sampler.install(monkeypatch)
    (tmp_path / "mine.py").write_text("def add(a: int, b: int, more: int):\n    return a + b + more\n")
    (tmp_path / "tasks.csv").write_text("prompt,answer\n1+2,3\n")
    monkeypatch.chdir(tmp_path)
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=2000)
    flags = "--tasks tasks.csv --reward exact --tools mine.py:add --tools.more 0 --steps 1 --rollout.groups 1 --out run"
    assert command("train", "--model", model, "--precision", "fp32", *flags.split()) == 0
    assert command("resume", "run", "--steps", 2) == 0
    first, second = burnish.Run("run").metrics()
    assert (first["reward"], first["turns"], first["tool_calls"], second["tool_successes"]) == (0.5, 2, 8, 8)
    assert first["drift"] < 1e-4 < first["grad_norm"]
