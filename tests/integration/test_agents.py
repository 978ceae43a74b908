"""Unchanged agents, on the real clients and frameworks, train through the gateway."""

import asyncio
import itertools
import json
import subprocess
import sys
from functools import partial

import agents
import anthropic
import openai
import pytest
import torch
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from safetensors.torch import load_file

import burnish
from tests.support.marks import slow_except
from tests.support.scripted import TOKENIZER, Scripted, play
from tests.support.tiny import END, save_tiny_model, tiny_network

CONTEXT = {"max_position_embeddings": 1024}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}
SYSTEM = "Be exact."


def add(a: int, b: int) -> str:
    """Add two numbers."""
    return str(a + b)


def run(arguments):
    return add(**json.loads(arguments))


def address(chat):
    return {"base_url": chat.base_url, "api_key": chat.api_key}


def chat_completions(chat, question, stream=False):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    ask = {"model": "gpt-4o", "tools": [{"type": "function", "function": ADD | {"strict": True}}], "temperature": 0}
    with openai.OpenAI(**address(chat)) as client:
        while True:
            if stream:
                with client.chat.completions.stream(messages=messages, **ask) as events:
                    message = events.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.create(messages=messages, **ask).choices[0].message
            if not message.tool_calls:
                return message.content
            results = [(call.id, run(call.function.arguments)) for call in message.tool_calls]
            messages += [message, *({"role": "tool", "tool_call_id": id_, "content": text} for id_, text in results)]


async def responses(chat, question):
    ask = {"model": chat.model, "instructions": SYSTEM, "tools": [{"type": "function", **ADD}], "input": question}
    async with openai.AsyncOpenAI(**address(chat)) as client:
        while True:
            async with client.responses.stream(**ask) as events:
                response = await events.get_final_response()
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            results = [
                {"type": "function_call_output", "call_id": c.call_id, "output": run(c.arguments)} for c in calls
            ]
            ask |= {"input": results, "previous_response_id": response.id}


def anthropic_runner(chat, question, stream=False):
    ask = {"model": chat.model, "max_tokens": 1024, "system": SYSTEM, "tools": [anthropic.beta_tool(add)]}
    with anthropic.Anthropic(**address(chat)) as client:
        runner = client.beta.messages.tool_runner(
            messages=[{"role": "user", "content": question}], stream=stream, **ask
        )
        return runner.until_done().content[-1].text


def langchain(chat, question, kind=ChatOpenAI, **options):
    agent = create_agent(kind(model=chat.model, **address(chat), **options), [add], system_prompt=SYSTEM)
    return agent.invoke({"messages": [{"role": "user", "content": question}]})["messages"][-1].text


async def agents_sdk(chat, question, kind=agents.OpenAIResponsesModel, stream=False):
    async with openai.AsyncOpenAI(**address(chat)) as client:
        agent = agents.Agent(
            "adder", instructions=SYSTEM, tools=[agents.function_tool(add)], model=kind(chat.model, client)
        )
        config = agents.RunConfig(tracing_disabled=True)
        if not stream:
            return (await agents.Runner.run(agent, question, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, question, run_config=config)
        assert [event async for event in result.stream_events()]
        return result.final_output


AGENTS = {
    "openai chat": chat_completions,
    "openai chat, streamed": partial(chat_completions, stream=True),
    "openai responses, async and streamed": responses,
    "anthropic": anthropic_runner,
    "anthropic, streamed": partial(anthropic_runner, stream=True),
    "langchain openai": langchain,
    "langchain openai, streamed": partial(langchain, streaming=True),
    "langchain responses": partial(langchain, use_responses_api=True),
    "langchain anthropic": partial(langchain, kind=ChatAnthropic),
    "langchain anthropic, streamed": partial(langchain, kind=ChatAnthropic, streaming=True),
    "agents sdk": agents_sdk,
    "agents sdk, streamed": partial(agents_sdk, stream=True),
    "agents sdk chat": partial(agents_sdk, kind=agents.OpenAIChatCompletionsModel),
    "agents sdk chat, streamed": partial(agents_sdk, kind=agents.OpenAIChatCompletionsModel, stream=True),
}


def as_env(agent):
    def plain(chat, task):
        return float(agent(chat, task["prompt"]) == "It is 10.")

    async def awaited(chat, task):
        return float(await agent(chat, task["prompt"]) == "It is 10.")

    return awaited if asyncio.iscoroutinefunction(agent) else plain


def spelt_oddly(text):
    """A token for each byte, which tokenising the text again would not give."""
    return [*(id_ for char in text for id_ in TOKENIZER.encode(char, add_special_tokens=False)), END]


def policy():
    """Two calls at once, then a third, then an answer that is right every other time."""
    answers = itertools.cycle(["It is 10.", "It is 11."])

    def reply(prompt):
        if "<result>10</result>" in prompt:
            return next(answers)
        if "<result>3</result>" in prompt and "<result>7</result>" in prompt:
            return '<add>{"a":3,"b":7}</add>'
        return spelt_oddly('hello\n<add>{"a":1,  "b":2}</add>\n<add>{"b":4,"a":3}</add>')

    return reply


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **CONTEXT)


@pytest.mark.parametrize("name", slow_except(AGENTS, "openai chat", "anthropic"))
def test_an_unchanged_agent_trains(name, roomy_model, settings, monkeypatch):
    sampler = Scripted(policy(), network=tiny_network(**CONTEXT)).install(monkeypatch)
    del settings["reward"]
    rollout = {"groups": 1, "group_size": 2, "max_tokens": 80}
    run = burnish.train(
        **settings | {"model": roomy_model, "env": as_env(AGENTS[name]), "steps": 1, "rollout": rollout}
    )
    episodes, (metrics,) = run.episodes(1), run.metrics()
    assert sorted(episode.reward for episode in episodes) == [0, 1]
    for episode in episodes:
        assert len(episode.calls) == 3
        for before, after in itertools.pairwise(episode.calls):
            seen = before.context_ids + before.sampled_ids
            assert after.context_ids[: len(seen)] == seen
    assert len(sampler.requests) == 6 and all(SYSTEM in prompt for prompt in sampler.prompts)
    assert {request.sampling.temperature for request in sampler.requests} == {1}
    assert metrics["sampled_tokens"] == metrics["trained_tokens"] == sum(e.sampled_tokens for e in episodes)
    assert (metrics["forks"], metrics["dropped_tokens"]) == (0, 0)
    assert metrics["drift"] < 1e-4
    before, after = load_file(f"{roomy_model}/model.safetensors"), load_file(run.model / "model.safetensors")
    assert not any(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_that_gets_reasoning_still_extends_its_history(name):
    def thoughtful(prompt):
        return (
            "<think>Done.</think>It is 10." if "<result>10" in prompt else '<think>Hm.</think><add>{"a":3,"b":7}</add>'
        )

    (episode,) = play(Scripted(thoughtful), env=as_env(AGENTS[name]), context=1024, chat={"history": "keep"})
    first, second = episode.calls
    assert (episode.reward, second.fork) == (1, None)
    assert second.shared == len(first.context_ids + first.sampled_ids)


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "no such <tool>", "arguments": {}}</tool_call>',
        *(f'<add>{{"a": {value}}}</add>' for value in ("NaN", "1e999", r'"\ud800"', "[" * 300 + "]" * 300, "null")),
    ],
    ids=["name", "nan", "infinity", "surrogate", "nesting", "null"],
)
def test_whatever_the_policy_writes_can_be_sent_back(reply):
    """A refusal would fail the episode, and so let the policy escape its score."""

    def env(chat, task):
        ask = {"model": chat.model, "tools": [{"type": "function", "function": ADD}]}
        question = {"role": "user", "content": "hi"}
        with openai.OpenAI(**address(chat)) as client:
            message = client.chat.completions.create(messages=[question], **ask).choices[0].message
            results = [{"role": "tool", "tool_call_id": call.id, "content": "?"} for call in message.tool_calls or ()]
            client.chat.completions.create(messages=[question, message, *(results or [question])], **ask)
        return 0.0

    (episode,) = play(Scripted(reply), env=env, context=4096, rollout={"max_tokens": 1024})
    assert [call.fork for call in episode.calls] == [None, None]


def test_an_agent_in_another_process_needs_only_environment_variables():
    program = "import openai; print(openai.OpenAI().responses.create(model='m', input='hi').output_text)"

    def env(chat, task):
        variables = {"OPENAI_BASE_URL": chat.base_url, "OPENAI_API_KEY": chat.api_key}
        return float(subprocess.check_output([sys.executable, "-c", program], env=variables) == b"ok\n")

    (episode,) = play(env=env)
    assert (episode.reward, episode.reply, len(episode.calls)) == (1, "ok", 1)


def test_the_recipe_rewards_a_right_answer_and_survives_a_bad_call():
    replies = Scripted("<calculator>twenty</calculator>", "<calculator>20 + 22</calculator>", "It is 42.")
    tasks = [{"prompt": "What is 20 + 22?", "answer": 42}]
    (episode,) = play(replies, env="burnish.recipes.agent:env", tasks=tasks, context=1024)
    assert [m["content"][:5] for m in episode.messages if m["role"] == "tool"] == ["12", "Error", "42"]
    assert (episode.reward, [call.fork for call in episode.calls]) == (1, [None] * 3)
