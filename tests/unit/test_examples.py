"""Rows of demonstrations and of pairs, in each form that data sets have."""

import csv
import json

import pyarrow.parquet
import pytest

from burnish import BurnishError
from burnish.language.inputs import load_inputs
from tests.support.conversations import TOOLS, said, user
from tests.support.methods import configure

SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [user("Hi"), said("Hello"), user("Bye"), said("So long")]


def read(rows, method="sft", **settings):
    config = configure(method, tasks=rows if isinstance(rows, list) else str(rows), **settings)
    return [row.task for row in load_inputs(config, training=True).train[0]]


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"messages": TALK}, TALK[:1], TALK[1:]),
        ({"prompt": "Hi", "messages": TALK}, TALK[:1], TALK[1:]),
        ({"prompt": TALK}, TALK[:1], TALK[1:]),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, TALK[:3], TALK[3:]),
        ({"messages": TALK[:3], "answer": 12}, TALK[:3], [said("12")]),
        ({"Prompt": "Hi", "Completion": " Hello"}, "Hi", [said(" Hello")]),
        ({"question": "Hi", "response": '{"name": "x"}'}, "Hi", [said('{"name": "x"}')]),
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, "Add\n\n1, 2", [said("3")]),
        (
            {
                "instruction": "Bye",
                "input": "",
                "output": "So long",
                "system": "Be brief.",
                "history": [["Hi", "Hello"]],
            },
            [SYSTEM, *TALK[:3]],
            TALK[3:],
        ),
        (
            {"conversations": shared(("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"))},
            [SYSTEM, TALK[0]],
            TALK[1:2],
        ),
        ({"messages": [said("Welcome"), *TALK[:2]]}, [said("Welcome"), TALK[0]], TALK[1:2]),
        ({"messages": [TALK[0], said("No", weight=0), *TALK[2:]]}, [TALK[0], said("No", weight=0), TALK[2]], TALK[3:]),
        ({"messages": [TALK[0], said("4", thinking="so")]}, TALK[:1], [said("4", reasoning_content="so")]),
    ],
)
def test_each_form_of_demonstration_becomes_a_prompt_and_a_completion(row, prompt, completion):
    (task,) = read([row | {"id": 7}])
    assert (task["prompt"], task["completion"], task["id"]) == (prompt, completion, 7)


def test_columns_a_system_prompt_and_a_template_apply_as_for_tasks():
    data = {"columns": {"prompt": "q", "completion": "a.text"}, "system": "Be brief.", "template": "Q: {prompt}"}
    (task,) = read([{"q": "Hi", "a": {"text": "Hello"}, "answer": "no"}], data=data)
    assert (task["prompt"], task["completion"]) == ([SYSTEM, user("Q: Hi")], [said("Hello")])


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}, "Hi"),
        ({"prompt": TALK[:1], "chosen": [said("Hello")], "rejected": [said("Go")]}, TALK[:1]),
        ({"chosen": TALK[:2], "rejected": [TALK[0], said("Go")]}, TALK[:1]),
        ({"prompt": "Hi", "chosen": TALK[:2], "rejected": [TALK[0], said("Go")], "messages": TALK[:2]}, TALK[:1]),
        ({"system": "Be brief.", "question": "Hi", "chosen": "Hello", "rejected": "Go"}, [SYSTEM, TALK[0]]),
        (
            {"conversations": shared(("human", "Hi")), "chosen": shared(("gpt", "Hello"))[0], "rejected": "Go"},
            TALK[:1],
        ),
    ],
)
def test_each_form_of_pair_becomes_a_prompt_and_two_sides(row, prompt):
    (task,) = read([row], "dpo")
    assert (task["prompt"], task["chosen"], task["rejected"]) == (prompt, [said("Hello")], [said("Go")])


def test_two_texts_with_no_prompt_part_between_words():
    (task,) = read([{"chosen": "The sky is blue.", "rejected": "The sky is black."}], "dpo")
    assert (task["prompt"], task["chosen"], task["rejected"]) == ("The sky is", [said(" blue.")], [said(" black.")])


def test_tool_calls_read_alike_from_sharegpt_jsonl_csv_and_parquet(tmp_path):
    def row(name, arguments):
        call = {"id": "call00100", "type": "function", "function": {"name": name, "arguments": arguments}}
        result = {"role": "tool", "content": "wet", "tool_call_id": "call00100"}
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        messages = [user("Rain?"), said("", tool_calls=[call]), result, said("Yes")]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    rows = [row("weather", {"city": "Oslo"}), row("clock", {"zone": "UTC"})]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, each.values()) for each in rows)])
    expected = [
        {"prompt": each["messages"][:1], "completion": each["messages"][1:], "tools": each["tools"]} for each in rows
    ]
    for name in ("a.jsonl", "a.csv", "a.parquet"):
        assert read(tmp_path / name) == expected, name
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = shared(("human", "Rain?"), ("function_call", call), ("observation", "wet"), ("gpt", "Yes"))
    assert read([{"conversations": turns, "tools": json.dumps([rows[0]["tools"][0]["function"]])}]) == expected[:1]


@pytest.mark.parametrize(
    ("method", "row", "cause"),
    [
        ("sft", {"messages": [SYSTEM, user("Hi")]}, "no assistant turn"),
        ("sft", {"messages": [user("Hi"), said(" ")]}, "no assistant turn"),
        ("sft", {"prompt": "Hi", "completion": ""}, "no assistant turn"),
        ("sft", {"completion": "Hello"}, "has no prompt"),
        ("sft", {"text": "Hi", "completion": "Hello"}, "has no prompt"),
        ("sft", {"prompt": "Hi", "completion": TALK}, "data.columns.messages"),
        ("sft", "Hi", "Make each row an object"),
        ("sft", {"messages": "Hi"}, "not valid JSON"),
        ("sft", {"messages": ["Hi", "Hello"]}, "a list of messages"),
        ("sft", {"conversations": shared(("alice", "Hi"))}, "is from 'alice'"),
        ("sft", {"prompt": "Hi", "answer": "4", "solution": "2 + 2"}, "data.columns.completion"),
        ("sft", {"messages": TALK, "tools": "weather"}, "list of schemas"),
        ("sft", {"messages": [user("Hi"), said("", tool_calls="weather")]}, "a tool call is"),
        ("sft", {"messages": [user("Hi"), said("a", weight=0.5)]}, "the weight 0.5"),
        ("dpo", {"prompt": "Hi", "chosen": "a", "rejected": "a"}, "are equal"),
        ("dpo", {"chosen": TALK, "rejected": TALK}, "are equal"),
        ("dpo", {"prompt": "Hi", "chosen": "a"}, "no rejected reply"),
        ("dpo", {"chosen": "Yes", "rejected": "No"}, "has no prompt"),
        ("dpo", {"chosen": TALK, "rejected": TALK[:2]}, "do not part at a reply"),
        ("dpo", {"chosen": TALK[:2], "rejected": TALK[2:]}, "do not part at a reply"),
    ],
)
def test_a_row_that_cannot_be_learnt_from_is_reported_with_its_line(tmp_path, method, row, cause):
    good = {"prompt": "Hi", "completion": "a", "chosen": "a", "rejected": "b", "tools": TOOLS}
    (file := tmp_path / "rows.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(row)}\n")
    with pytest.raises(BurnishError, match=f"rows.jsonl, line 2: .*{cause}"):
        read(file, method)
