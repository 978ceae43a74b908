"""Has a release write small runs of every kind, and records how that release goes on with each.

In a checkout of the release, with this file copied into it:

    PYTHONPATH=src:. python write.py /path/to/tests/stored/format-N.tar.xz

The rows are those that a later release is likeliest to read differently.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import burnish

ROOT = Path("/tmp/burnish-stored")  # Runs hold absolute paths, so a test puts its own folder in the place of this.
STORED_STEPS, ALL_STEPS = 2, 4
PARTS = """def varied(reply, task):
    return sum(map(ord, reply)) % 17 / 17 + (task.get("answer") == "by hand")


def redness(videos, tasks):
    return videos[:, 0].flatten(1).mean(1)
"""
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|system|>{{ tools[0].function.name }}<|end|>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ mood }}{% endif %}"
)
TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {}}}


def turns(*texts, **last):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


FILES = {
    "rl.jsonl": [
        {"prompt": "one", "system": "Be brief.", "solution": "by hand", "final_answer": "1"},
        {"prompt": turns("two"), "tools": [TOOL], "chat_template_kwargs": {"mood": "!"}},
        {"prompt": turns("three", "It is")},
        {"instruction": "four", "context": "a passage"},
        {"question": "five", "starter_code": "def five():"},
        {"messages": turns("six", "6")},
        {"prompt": [{"role": "user", "content": [{"type": "text", "value": "seven"}, {"type": "text", "text": "7"}]}]},
        {"prompt": "<|user|>eight<|end|>", "image": "none.png"},
    ],
    "repeats.jsonl": [{"prompt": f"task {number % 3}", "source": number} for number in range(9)],
    "set/main/train.jsonl": [{"question": f"q{number}", "answer": "a"} for number in range(3)],
    "set/socratic/train.jsonl": [{"question": f"q{number}", "answer": "why? a"} for number in range(3)],
    "set/main/test.jsonl": [{"question": "q0", "answer": "a"}, {"question": "new", "answer": "a"}],
    "sft.jsonl": [
        {"messages": [*turns("one", "wrong", loss=False), *turns("again", "right")]},
        {"prompt": "two", "completion": "bad", "label": False, "system": "Be brief."},
        {"prompt": turns("three", "It is"), "completion": [{"role": "assistant", "content": " 3"}]},
        {"instruction": "four", "context": "a passage", "response": "4"},
        {"messages": turns("five", "Looking.", function_call={"name": "tide", "arguments": "{}"}), "functions": [TOOL]},
        {"conversations": [{"from": "human", "value": "six"}, {"from": "gpt", "value": "6"}], "tools": [TOOL]},
        {"instruction": "seven", "input": "more", "output": "7", "history": [["before", "then"]]},
        {"messages": turns("eight", "8"), "chat_template_kwargs": {"mood": ""}},
        {"messages": turns("nine", "9", weight=1)},
    ],
    "dpo.jsonl": [
        {"messages": turns("one", "yes"), "chosen": "yes", "rejected": "no"},
        {"prompt": "two", "chosen": "yes", "rejected": "no", "system": "Be brief."},
        {"chosen": turns("three", "yes"), "rejected": turns("three", "no")},
        {"chosen": "Human: four Assistant: yes", "rejected": "Human: four Assistant: no"},
    ],
}
COMMON = {"steps": STORED_STEPS, "quiet": True, "checkpoint": {"keep": 1}}
LANGUAGE = COMMON | {"model": "model", "precision": "fp32", "device": "cpu", "threads": 1, "optim": {"lr": 1e-2}}
SAMPLED = LANGUAGE | {"reward": "parts.py:varied", "rollout": {"groups": 4, "group_size": 2, "max_tokens": 3}}
RUNS = {
    "rl": SAMPLED | {"tasks": "rl.jsonl", "eval": {"tasks": [{"prompt": "held"}, {"prompt": "out"}], "every": 2}},
    "leaking": SAMPLED | {"tasks": "repeats.jsonl", "eval": {"hold_out": 2, "every": 2}},
    "merged": SAMPLED | {"tasks": "set", "eval": {"tasks": "set", "every": 2}, "data": {"template": "Say {prompt}"}},
    "ppo-lora": SAMPLED | {"tasks": ["a", "bb", "ccc"], "method": "ppo", "lora": {"rank": 2}},
    "ranks": SAMPLED | {"tasks": ["a", "bb", "ccc"], "cluster": {"learners": 2}},
    "sft": LANGUAGE | {"method": "sft", "tasks": "sft.jsonl", "rollout": {"groups": 4}, "eval": {"hold_out": 1}},
    "dpo": LANGUAGE | {"method": "dpo", "tasks": "dpo.jsonl", "rollout": {"groups": 2}},
    "diffusion": LANGUAGE
    | {"kind": "diffusion", "model": "wan", "tasks": ["a", "bb", "ccc"], "reward": "parts.py:redness", "batch": 2}
    | {"loss": {"grad_steps": 2}, "video": {"height": 16, "width": 16, "frames": 5, "steps": 4}, "lora": {"rank": 2}},
    "control": COMMON
    | {"kind": "control", "env": "CartPole-v1", "method": "ppo", "network": {"width": 8, "depth": 1}}
    | {"rollout": {"envs": 2}, "eval": {"episodes": 2}},
}


def summary(run):
    """What a later release must repeat: each step's figures, and what each episode was shown and was taught."""

    def shown(step, evaluation):
        episodes = run.episodes(step, evaluation=evaluation) if run.config.kind == "language" else []
        return [[each.task_id, [[call.context_ids, call.sampled_ids] for call in each.calls]] for each in episodes]

    def figures(row):
        return {name: row[name] for name in ("reward", "loss", "grad_norm") if name in row}

    return {
        "steps": [figures(row) | {"episodes": shown(row["step"], False)} for row in run.metrics()],
        "evals": [figures(row) | {"episodes": shown(row["step"], True)} for row in run.evals()],
    }


def main(archive):
    from tests.support.tiny import save_tiny_model
    from tests.support.videos import save_pipeline

    ROOT.mkdir()
    os.chdir(ROOT)
    save_tiny_model(ROOT / "model", template=TEMPLATE, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    save_pipeline(ROOT / "wan")
    Path("parts.py").write_text(PARTS)
    for name, rows in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = {}
    for name, settings in RUNS.items():
        folder = burnish.train(**settings, out=f"runs/{name}").folder
        shutil.copytree(folder, "kept")
        expected[name] = summary(burnish.train(out=folder, resume=True, steps=ALL_STEPS, quiet=True))
        shutil.rmtree(folder)
        Path("kept").rename(folder)
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as file:
        file.add(
            ".",
            filter=lambda each: None if "__pycache__" in each.name else each.replace(uname="", gname="", deep=False),
        )
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
