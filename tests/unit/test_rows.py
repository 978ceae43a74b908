"""A row gives the same prompt in every method, and each of its columns is honoured or refused."""

import json
import re
from functools import cache
from types import SimpleNamespace

import pyarrow.parquet
import pytest

import burnish
from burnish.chat.renderer import Renderer
from burnish.config.layers import keyword_layer
from burnish.kinds import validate
from burnish.language.inputs import load_inputs
from burnish.language.screening import open_transcriber, screened, with_room_to_think
from tests.support.scripted import Scripted, in_turn, play
from tests.support.stock_templates import stock
from tests.support.tiny import END, tiny_tokenizer

stock = cache(stock)
TIDE = {"name": "tide", "description": "Tide times.", "parameters": {"type": "object", "properties": {}}}
HULL = {"name": "tide", "arguments": {"port": "Hull"}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def prepared(rows, template="qwen2_5", context=4096, **settings):
    """The config, the screened inputs and the model's files and codec."""
    tokenizer, stops = stock(template) if isinstance(template, str) else template
    scored = {} if "method" in settings else {"reward": in_turn(1)}
    config = validate(keyword_layer({"model": "unused", "tasks": rows} | scored | settings))
    files, renderer = SimpleNamespace(tokenizer=tokenizer, context_length=context), Renderer(tokenizer, stops, {})
    return config, screened(config, load_inputs(config, True, sees=lambda: False), files, renderer), files, renderer


def taught(rows, method="sft", template="qwen2_5", **settings):
    """The context and the trained text of each call."""
    config, inputs, files, renderer = prepared(rows, template, method=method, **settings)
    calls = [call for row in inputs.train[0] for call in open_transcriber(config, files, renderer)(row).calls]
    return [(renderer.detokenise(call.context_ids), renderer.detokenise(call.sampled_ids)) for call in calls]


def asked(row, template="qwen2_5", **settings):
    """The context that reinforcement learning samples after."""
    prepared([row], template, **settings)
    (episode,) = play(Scripted(), tasks=[row], template=stock(template), reward=in_turn(1), context=4096, **settings)
    return stock(template)[0].decode(episode.calls[0].context_ids)


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"prompt": "Q?", "system": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"question": "Q?", "System Prompt": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"prompt": [{"role": "developer", "content": "Be brief."}, user("Q?")]}, "system\nBe brief.<|im_end|>"),
        ({"prompt": [user("Q?")], "tools": [{"type": "function", "function": TIDE}]}, "Tide times."),
        ({"prompt": "Q?", "functions": json.dumps([TIDE])}, "Tide times."),
        ({"prompt": "Q?", "tools": [{"name": "tide", "input_schema": {"title": "Ports"}}]}, '"parameters": {"title"'),
        ({"prompt": "Q?", "chat_template_kwargs": {"enable_thinking": False}}, "assistant\n<think>\n\n</think>\n\n$"),
        ({"prompt": "Q?", "enable_thinking": "FALSE"}, "assistant\n<think>\n\n</think>\n\n$"),
        ({"prompt": [user("Q?"), said("Step by step:")]}, "Q?<|im_end|>\n<|im_start|>assistant\nStep by step:$"),
        ({"prompt": [user("Q?"), said("")]}, "Q?<|im_end|>\n<|im_start|>assistant\n$"),
        ({"prompt": [user([{"type": "text", "value": "A"}, {"type": "input_text", "content": "B"}, "C"])]}, "\nABC<"),
        ({"conversations": [{"from": "human", "value": "Q?"}]}, "user\nQ?<"),
        (
            {
                "contents": [{"role": "user", "parts": [{"text": "Q?"}]}],
                "systemInstruction": {"parts": [{"text": "S"}]},
            },
            "\nS<",
        ),
        ({"instruction": "Who?", "context": "Ann did.", "category": "qa"}, "user\nWho?\n\nAnn did.<"),
        ({"question": "Who?", "context": ["Ann did.", "Bo did not."]}, "user\nAnn did.\n\nBo did not.\n\nWho?<"),
        ({"question": "Ann did. Who?", "context": "Ann did."}, "user\nAnn did. Who?<"),
        (
            {"instruction": "Add.", "input": "1 2", "history": [["Hi", "Yo"]]},
            "Yo<|im_end|>\n<|im_start|>user\nAdd.\n\n1 2<",
        ),
        (
            {"question": "Sort.", "starter_code": "def order(x):\n"},
            "Sort.\n\nUse this starter code:\n```python\ndef order(x):\n```<",
        ),
        ({"text": "Sort.", "test_list": ["assert set(order([1])) == {1}", "assert order([]) == []"]}, "([1])) == {1}<"),
        ({"prompt": "Write order(x).", "test_list": ["assert order([]) == []"]}, "user\nWrite order(x).<"),
        ({"question": "Sky?", "choices": ["red", "blue"]}, "user\nSky?\n\nA. red\nB. blue<"),
        ({"question": "Sky?", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}}, "Sky?\n\n1. red\n2. blue<"),
        ({"question": "Sky?", "options": '["A)red", "B)blue"]'}, "Sky?\n\nA)red\nB)blue<"),
        ({"question": "Sky?", "A": "red", "B": "blue", "answer": "B"}, "Sky?\n\nA. red\nB. blue<"),
        ({"question": "Sky?", "opa": "red", "opb": "blue", "opc": "tan"}, "Sky?\n\nA. red\nB. blue\nC. tan<"),
        ({"prompt": "Sky?", "choice1": "red", "choice2": "blue"}, "Sky?\n\nA. red\nB. blue<"),
        ({"prompt": "Sky? 1) red 2) blue", "choices": ["red", "blue"]}, "user\nSky? 1) red 2) blue<"),
        ({"question": "Sky?", "choices": "['red' \"it's blue\"\n 'tan']"}, "A. red\nB. it's blue\nC. tan<"),
        ({"question": "Root?", "a": 1, "b": -3, "c": 2, "answer": 2}, "user\nRoot?<"),
        ({"Body": "Ann has 2.", "Question": "How many?"}, "user\nAnn has 2.\n\nHow many?<"),
        ({"context": [user("Q?")]}, "user\nQ?<"),
        ({"question": "Sky? (A) red (B) blue", "choices": ["red", "blue"]}, "user\nSky? (A) red (B) blue<"),
        ({"prompt": [{"role": "User ", "text": "Q?"}]}, "user\nQ?<"),
        ({"query": "Q?"}, "user\nQ?<"),
    ],
)
def test_a_row_gives_one_prompt_in_every_method(row, shown):
    context = asked(row, "qwen3")
    assert shown in context + "$"
    assert [each[0] for each in taught([row | {"completion": " yes"}], "sft", "qwen3")] == [context]
    assert [each[0] for each in taught([row | {"chosen": " yes", "rejected": " no"}], "dpo", "qwen3")] == [context] * 2


def test_a_column_can_be_turned_off_or_left_to_the_template():
    row = {"question": "Who?", "context": "Ann did.", "system": "S.", "tools": "hammer", "video": "a.mp4", "image": "x"}
    off = dict.fromkeys(("context", "system", "tools", "video", "images"), "")
    assert asked(row, data={"columns": off}) == asked({"prompt": "Who?"})
    assert asked(row, data={"columns": off, "template": "{prompt} {context}"}) == asked({"prompt": "Who? Ann did."})


@pytest.mark.parametrize(
    "data",
    [
        {"columns": {"prompt": "question"}},
        {"columns": {"prompt": "question", "context": "context", "choices": "options"}},
        {"template": "{question}"},
    ],
)
def test_naming_the_question_loses_nothing_that_belongs_to_it(data):
    row = {"instruction": "Choose.", "question": "Who?", "context": "Ann did.", "options": ["Ann", "Bo"]}
    assert asked(row, data=data) == asked({"prompt": "Ann did.\n\nWho?\n\nA. Ann\nB. Bo"})


def test_a_column_that_is_named_is_shown_beside_any_prompt():
    expected = asked({"prompt": "Add.\n\n1 2"})
    assert asked({"instruction": "Add.", "input": "1 2"}, data={"columns": {"prompt": "instruction"}}) == expected
    assert asked({"prompt": "Add.", "numbers": "1 2"}, data={"columns": {"input": "numbers"}}) == expected


def test_a_reply_that_is_json_or_has_its_reasoning_in_a_column_is_taught_whole():
    record = '{"name": "Ann", "role": "assistant", "text": "hello"}'
    assert taught([{"prompt": "Q?", "completion": record}])[0][1] == record + "<|im_end|>"
    assert "<think>\nHm.\n</think>" in taught([{"prompt": "Q?", "completion": "A", "reasoning_content": "Hm."}])[0][1]


def test_an_environment_gets_its_row_as_it_is():
    async def env(chat, task):
        seen.append(dict(task))
        return float(bool(await chat.ask(task["prompt"])))

    row, seen = {"prompt": "Q?", "system": "S.", "tools": "hammer", "context": {"a": 1}}, []
    play(tasks=[row], env=env)
    assert seen == [row]


def test_a_reply_that_was_begun_is_scored_whole_and_is_one_message():
    seen = []
    (episode,) = play(
        Scripted("2"),
        tasks=[{"prompt": [user("Q?"), said("It is 4")]}],
        reward=lambda reply, _: seen.append(reply) or 1,
    )
    assert seen == ["It is 42"] and episode.messages == [user("Q?"), said("It is 42")]


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Q?", "solution": ["So it is 3, or 4."], "final_answer": ["3"]}, ["3"]),
        ({"problem": "Q?", "solution": "worked", "expected_answer": "3"}, "3"),
        ({"prompt": "Q?", "label": "3"}, "3"),
        ({"question": "Q?", "answerKey": "B"}, "B"),
        ({"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "3"}], "label": "x"}, "3"),
    ],
)
def test_a_final_answer_wins(row, answer):
    assert prepared([row])[1].train[0][0].task["answer"] == answer


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"loss": False},
        {"train": "false"},
        {"training": False},
        {"loss_weight": 0.0},
        {"masked": True},
        {"step_loss_mask": 0},
    ],
)
def test_a_turn_that_is_marked_is_not_trained(mark):
    row = {"messages": [user("Peru?", **mark), said("Quito.", **mark), user("Again."), said("Lima.")]}
    ((context, trained),) = taught([row])
    assert "Quito." in context and trained == "Lima.<|im_end|>"


def test_rows_that_are_marked_are_left_out_and_counted(caplog):
    marks = [{"label": True}, {"label": False}, {"kto_tag": "FALSE"}, {"weight": 0}, {"label": "fish", "weight": 1.0}]
    rows = [{"prompt": "Q?", "completion": f"r{number}"} | mark for number, mark in enumerate(marks)]
    assert [trained[:2] for _, trained in taught(rows)] == ["r0", "r4"]
    assert (
        "3 of the 5 rows of tasks are left out: 2 as its label marks the reply as bad (first tasks[1])" in caplog.text
    )
    classes = [{"prompt": "Q?", "completion": f"r{label}", "label": label} for label in (0, 1)]
    assert [len(taught(classes, data={"columns": {"label": name}})) for name in ("", "label")] == [2, 1]


RESULT = {"role": "tool", "content": "High"}


@pytest.mark.parametrize(
    "turns",
    [
        [said("Wait.", tool_calls=[{"function": {"name": "tide", "arguments": '{"port": "Hull"}'}}]), RESULT],
        [said("Wait.", tool_calls=[HULL]), {"from": "tool", "value": "<tool_response>\nHigh\n</tool_response>"}],
        [said("Wait.", function_call=HULL), {"role": "function", "name": "tide", "content": "High"}],
        [
            said("Wait."),
            {"role": "tool_call", "content": json.dumps(HULL)},
            {"role": "tool_response", "content": "High"},
        ],
        [said([{"type": "text", "value": "Wait."}, {"type": "tool_call", "value": json.dumps(HULL)}]), RESULT],
        [
            said(
                [
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "High"}]}]),
        ],
        [
            {
                "role": "model",
                "parts": [{"text": "Wait."}, {"functionCall": {"name": "tide", "args": {"port": "Hull"}}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": "High"}}]},
        ],
        [
            said([{"text": "Wait."}, {"toolUse": {"toolUseId": "1", "name": "tide", "input": {"port": "Hull"}}}]),
            user([{"toolResult": {"toolUseId": "1", "content": [{"text": "High"}]}}]),
        ],
        [
            said([{"type": "output_text", "text": "Wait."}], type="message"),
            {"type": "function_call", "call_id": "1", **HULL},
            {"type": "function_call_output", "call_id": "1", "output": "High"},
        ],
    ],
)
def test_every_spelling_of_a_call_is_taught_alike(turns):
    def row(turns):
        return {"messages": [user("Tide?"), *turns, said("There.")], "tools": [TIDE]}

    expected = taught([row([said("Wait.", tool_calls=[HULL]), RESULT])])
    assert taught([row(turns)]) == expected and '{"port": "Hull"}' in expected[0][1] and "High" in expected[1][0]


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_the_nulls_that_parquet_adds_are_not_taught_and_those_that_were_written_are(method, tmp_path):
    def row(arguments):
        reply = [said("", tool_calls=[{"name": "tide", "arguments": arguments}])]
        sides = {"chosen": reply, "rejected": [said("No.")]} if method == "dpo" else {"completion": reply}
        return {"prompt": "Q?", "tools": json.dumps([TIDE])} | sides

    rows = [row({"port": "Hull"}), row({"day": 3})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert taught(tmp_path / "a.parquet", method) == taught(rows, method)
    assert '"day": null' in taught([row({"day": None})], method)[0][1]


@pytest.mark.parametrize(
    ("template", "opening", "rest", "end"),
    [
        ("qwen2_5", "It is", " forty-two.", "assistant\nIt is"),
        ("llama3_1", "It is ", "42.", "It is "),
        ("qwen3", "th", "ree.", "assistant\nth"),
        ("qwen3", "<think>\n", "Hm.\n</think>\n\n3", "assistant\n<think>\n"),
    ],
)
def test_only_the_rest_of_a_begun_reply_is_taught(template, opening, rest, end):
    ((context, trained),) = taught(
        [{"prompt": [user("Q?"), said(opening)], "completion": [said(rest)]}], "sft", template
    )
    assert context.endswith(end) and re.fullmatch(rf"{rest}<\|\w+\|>", trained)


def test_a_tag_that_the_prompt_opens_is_not_written_twice():
    text = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<work>{% endif %}"
    template = tiny_tokenizer(text), {END}
    assert taught([{"prompt": "Q?", "completion": "<work>Hm.</work>3"}], "sft", template) == [
        ("Q?<|end|><work>", "Hm.</work>3<|end|>")
    ]
    (episode,) = play(tasks=[{"prompt": [user("Q?"), said("<work>So")]}], template=template, reward=in_turn(1))
    assert template[0].decode(episode.calls[0].context_ids) == "Q?<|end|><work>So"


def test_an_end_token_after_a_written_reply_is_not_taught_as_text():
    assert taught([{"prompt": "Q?", "completion": "Oak<|im_end|>\n"}]) == taught(
        [{"prompt": "Q?", "completion": "Oak"}]
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Tree?"), said("Oak")], "chosen": "Oak", "rejected": "Cod"},
        {"prompt": [user("Tree?"), said("Oak")], "chosen": said("Oak"), "rejected": said("Cod")},
        {"messages": [user("Tree?"), said("Oak")], "rejected_response": "Cod"},
        {"messages": [user("Tree?"), said("Oak")], "rejected_messages": [user("Tree?"), said("Cod")]},
        {
            "input": {"messages": [user("Tree?")]},
            "preferred_output": [said("Oak")],
            "non_preferred_output": [said("Cod")],
        },
    ],
)
def test_every_spelling_of_a_pair_is_taught_alike(row):
    assert taught([row], "dpo") == taught([{"prompt": "Tree?", "chosen": "Oak", "rejected": "Cod"}], "dpo")


@pytest.mark.parametrize(
    "text",
    [
        '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}',
        '[\n {"role": "user", "content": "Hi"},\n {"role": "assistant", "content": "Hello"}\n]',
        '[[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]]',
    ],
)
def test_a_file_may_hold_one_conversation(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    assert taught(tmp_path / "a.json") == taught([{"prompt": "Hi", "completion": "Hello"}])


def test_the_object_that_holds_the_rows_may_be_larger_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.data.text.LARGEST_ROW", 200)
    monkeypatch.setattr("burnish.data.text.CHUNK", 64)
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"prompt": f"task {number}"} for number in range(99)]}))
    assert len(prepared(tmp_path / "a.json")[1].train[0]) == 99


@pytest.mark.parametrize(
    ("method", "row", "cause"),
    [
        (
            "rl",
            {"prompt": "<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\n"},
            "already written in a chat template",
        ),
        ("sft", {"prompt": "<s>[INST] Q? [/INST]", "completion": "A"}, "already written in a chat template"),
        ("rl", {"prompt": "Q?<\uff5cAssistant\uff5c><think>\n"}, "already written in a chat template"),
        ("rl", {"prompt": [user(" ")]}, "they are blank"),
        ("rl", {"prompt": "Q?", "image_path": "cat.png"}, "the model reads only text"),
        ("sft", {"messages": [user("Q?"), said("Wait", function_calls="tide()")]}, "never writes"),
        ("sft", {"messages": [user("Q?"), said("A", mask=True)]}, "has a mask"),
        ("sft", {"prompt": "Q?", "completion": "A", "loss_mask": [0, 1]}, "a mask of tokens"),
        ("sft", {"messages": [user("Q?"), said("Draft")], "response": "Final"}, "a column has another"),
        ("sft", {"text": "Once upon a time.", "system": "Be brief."}, "no place for its system"),
        ("dpo", {"asking": "Capital of Peru?", "chosen": "It is Lima", "rejected": "It is Quito"}, "has no prompt"),
        ("rl", {"prompt": "Q?", "image": "cat.png"}, "the model reads only text"),
        ("sft", {"prompt": "Q?", "completion": "A", "image_1": "cat.png"}, "the model reads only text"),
        ("rl", {"prompt": "Q?", "audios": ["a.wav"]}, 'data.columns.audio = ""'),
        ("rl", {"prompt": [user([{"type": "input_audio", "input_audio": {}}])]}, "input_audio, which would be lost"),
        ("rl", {"prompt": [user([{"type": "text", "string": "Q?"}])]}, "would be lost"),
        ("rl", {"prompt": [{"role": "narrator", "content": "Once."}, user("Q?")]}, "leave out message 1"),
        ("rl", {"prompt": "Q?", "chat_template_kwargs": {"rules": "Be kind."}}, "never uses its variable rules"),
        ("rl", {"prompt": [user("Q?"), said("", tool_calls=[HULL])]}, "cannot be gone on with"),
        ("rl", {"prompt": [{"role": "system", "content": "A."}, user("Q?")], "system": "B."}, "another system prompt"),
        ("rl", {"question": "Q?", "context": {"title": ["T"]}}, 'data.columns.context = ""'),
        ("sft", {"messages": [user("Q?"), said("A", loss_weight=0.5)]}, "loss_weight 0.5"),
        ("sft", {"messages": [user("Q?", train=True), said("A")]}, "only an assistant's turns are trained"),
        ("sft", {"messages": [user("Q?"), said("A", train_detail=[{"train": False}])]}, "trains only some of it"),
        ("sft", {"messages": [user("Q?"), said([{"type": "text", "text": "A", "train": False}])]}, "its own train"),
        ("sft", {"prompt": "Q?", "completion": "A", "weight": 2.5}, "rows count alike"),
        ("sft", {"prompt": "Q?", "completion": "No", "label": False}, "may be a class"),
        ("sft", {"instruction": "Q?", "prompt": "### Q?\n### A", "output": "A"}, "ends with its reply"),
        ("sft", {"prompt": "Q?", "completion": "A" * 5000}, "rollout.max_episode_tokens = 4096"),
        ("dpo", {"messages": [user("Q?"), said("C")], "chosen": "A", "rejected": "B"}, "neither the chosen nor"),
    ],
)
def test_what_cannot_be_honoured_is_refused_or_left_out_when_asked(method, row, cause):
    good = {"prompt": "Fine?", "completion": "Yes", "chosen": "Yes", "rejected": "No"}
    settings = {} if method == "rl" else {"method": method}
    with pytest.raises(burnish.BurnishError, match=rf"^tasks\[1\]: .*{re.escape(cause)}.* 1 of 2 rows .*skip_bad_rows"):
        prepared([good, row], **settings)
    inputs = prepared([good, row], data={"skip_bad_rows": True}, **settings)[1]
    assert [each.task["prompt"] for each in inputs.train[0]] == ["Fine?"] and inputs.left_out.total() == 1


def test_a_rows_tools_are_refused_beside_those_of_the_run():
    with pytest.raises(burnish.BurnishError, match=r'data\.columns\.tools = ""'):
        prepared([{"prompt": "Q?", "tools": [TIDE]}], tools=["python"])


def test_a_row_of_another_outline_is_tried_wherever_it_stands():
    rows = [{"prompt": [user("A long question?")]}] * 1200 + [
        {"prompt": [{"role": "narrator", "content": "."}, user("?")]}
    ]
    with pytest.raises(burnish.BurnishError, match=r"tasks\[1200\]"):
        prepared(rows)


@pytest.mark.parametrize("settings", [{}, {"method": "sft"}])
def test_a_vast_prompt_is_refused_by_its_beginning(settings, monkeypatch):
    lengths, encode = [], type(stock("qwen2_5")[0]).encode
    monkeypatch.setattr(
        type(stock("qwen2_5")[0]),
        "encode",
        lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more),
    )
    with pytest.raises(burnish.BurnishError, match="characters long, which leaves no room"):
        prepared([{"prompt": "ab " * 1_700_000, "completion": "A"}], **settings)
    assert max(lengths) < 50_000


def test_bad_rows_are_counted_by_cause_and_the_run_records_them(settings, tmp_path, caplog):
    lines = [
        '{"prompt": "a", "answer": "1"}',
        '{"prompt": "b", "answer": ""}',
        '{"prompt": "c", "answer": 1',
        '{"answer": "1"}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '{"prompt": "e"}', '{"prompt": "f", "answer": 2}']))
    settings |= {"tasks": tmp_path / "a.jsonl", "reward": "exact", "steps": 1}
    with pytest.raises(
        burnish.BurnishError, match=r"line 3: .* 4 of 6 rows cannot be used.*data\.skip_bad_rows = true"
    ):
        burnish.train(**settings)
    run = burnish.train(**settings, data={"skip_bad_rows": True})
    assert {episode.task["prompt"] for episode in run.episodes(1)} == {"a", "f"}
    assert sorted(json.loads((run.folder / "run.json").read_text())["left_out"].values()) == [1, 1, 2]
    assert "4 of the 6 rows" in caplog.text


@pytest.mark.parametrize(
    ("template", "options", "rollout", "tokens"),
    [
        ("qwen3", {}, {}, 4096),
        ("gptoss", {}, {}, 4096),
        ("qwen3", {"enable_thinking": False}, {}, 256),
        ("qwen3", {}, {"max_tokens": 256}, 256),
        ("qwen2_5", {}, {}, 256),
    ],
)
def test_a_model_that_reasons_gets_room_to_answer(template, options, rollout, tokens):
    config = prepared(["Q?"], template, rollout=rollout)[0]
    assert with_room_to_think(config, Renderer(*stock(template), options)).rollout.max_tokens == tokens


@pytest.mark.parametrize(
    ("reward", "task", "right", "wrong"),
    [
        ("choice", {"options": ["(A)2", "(B)10"], "answer": "B"}, "10", "2"),
        ("choice", {"opa": "2", "opb": "10", "answer": "B"}, "10", "2"),
        ("math", {"answer": "5 (apples)"}, "5", "6"),
        ("math", {"answer": "1,25,000"}, "125000", "125"),
    ],
)
def test_a_key_is_read_as_its_data_set_means_it(reward, task, right, wrong):
    episodes = play(
        Scripted(*(f"\\boxed{{{each}}}" for each in (right, wrong))),
        tasks=[task | {"question": "Q?"}],
        reward=reward,
        rollout={"group_size": 2},
    )
    assert {each.reply: each.reward for each in episodes} == {f"\\boxed{{{right}}}": 1, f"\\boxed{{{wrong}}}": 0}
