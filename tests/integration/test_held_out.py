"""Held out means never trained on, judged by what the model is shown."""

import json
import os

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import burnish
from burnish.config.layers import keyword_layer
from burnish.kinds import validate
from burnish.language.inputs import load_inputs
from tests.support.scripted import in_turn


def split(tasks, **settings):
    """The tasks that are trained on, and those that are evaluated on."""
    scored = {} if settings.keys() & {"method", "env", "domains"} else {"reward": in_turn(1)}
    inputs = load_inputs(validate(keyword_layer({"model": "unused", "tasks": tasks} | scored | settings)), True)
    return [[row.task for each in sets for row in each] for sets in (inputs.train, inputs.held_out)]


def column(tasks, name="prompt"):
    return [task[name] for task in tasks]


@given(st.lists(st.integers(0, 11), min_size=2, max_size=40), st.integers(1, 12))
def test_no_prompt_is_on_both_sides_and_a_smaller_hold_out_is_never_trained_on(numbers, count):
    rows = [{"prompt": f"task {number}", "row": row} for row, number in enumerate(numbers)]
    try:
        train, held = split(rows, eval={"hold_out": count})
    except burnish.BurnishError as error:
        assert "Hold out fewer" in str(error) and count + max(map(numbers.count, numbers)) > len(rows)
        return
    assert len(held) == count and train and not {*column(train)} & {*column(held)}
    assert {*column(train), *column(held)} == {*column(rows)}
    for smaller in range(1, count):
        assert not {*column(split(rows, eval={"hold_out": smaller})[1])} & {*column(train)}


def test_a_file_that_repeats_each_prompt_holds_out_as_many_different_ones_as_were_asked_for(caplog):
    train, held = split(
        [{"prompt": f"task {number % 50}", "row": number} for number in range(500)], eval={"hold_out": 7}
    )
    assert (len({*column(held)}), len(train)) == (7, 430) and "63 rows repeat a held-out task" in caplog.text


@pytest.mark.parametrize("method", ["grpo", "sft", "dpo"])
def test_rows_that_show_what_is_evaluated_on_are_not_trained_on(method, caplog):
    replies = {"completion": "a", "chosen": "a", "rejected": "b"}
    same = [{"question": "Two and  two? "}, {"prompt": [{"role": "user", "content": "Two and two?"}], "source": "x"}]
    others = [{"prompt": "Two and two?", "system": "In French."}, {"prompt": "Three?"}]
    rows = [row | replies | {"row": number} for number, row in enumerate(same + others)]
    settings = {"reward": in_turn(1)} if method == "grpo" else {}
    evaluated = [{"prompt": "Two and two?", "completion": "c", "chosen": "c", "rejected": "d"}]
    train, _ = split(rows, method=method, eval={"tasks": evaluated}, **settings)
    assert column(train, "row") == [2, 3] and "2 of the 4 training tasks are also evaluated on" in caplog.text


def chat(*texts, **first_reply):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [messages[0], messages[1] | first_reply, *messages[2:]], "id": "/".join(texts)}


def test_conversations_are_the_same_by_their_question_and_not_by_a_greeting_or_a_mark():
    greeted = [chat("Hi there!", "Hello.", f"Question {number}?", "Answer.") for number in range(9)]
    assert list(map(len, split(greeted, method="sft", eval={"hold_out": 2}))) == [7, 2]
    held = chat("Peru?", "Lima.", "Chile?", "Santiago.")
    same = [
        chat("Peru?", "Lima!"),
        chat("Peru?", "Lima.", "Chile?", "Santiago.", weight=0),
        chat("Peru?", "Lima.", "Why?", "So."),
    ]
    assert column(split([*same, greeted[0]], method="sft", eval={"tasks": [held, greeted[1]]})[0], "id") == [
        greeted[0]["id"]
    ]
    train, evaluated = split([*same, held, greeted[0]], method="sft", eval={"hold_out": 1})
    assert {each["id"][:4] for each in train}.isdisjoint(each["id"][:4] for each in evaluated)


def test_an_environments_rows_are_compared_whole_and_only_with_its_own():
    async def first(chat, task): ...

    async def second(chat, task): ...

    rows = [{"prompt": "Play.", "seed": seed} for seed in range(3)]
    assert column(split(rows, env=first, eval={"tasks": [{"seed": 1, "prompt": "Play."}]})[0], "seed") == [0, 2]
    domains = {"a": {"env": first, "tasks": rows}, "b": {"env": second, "tasks": rows, "eval_tasks": rows[:1]}}
    assert column(split(None, domains=domains)[0], "seed") == [0, 1, 2, 1, 2]


def test_a_score_on_the_training_tasks_is_called_that(settings, capsys):
    run = burnish.train(**settings | {"steps": 1, "eval": {"tasks": settings["tasks"]}})
    assert [row["trained_on"] for row in run.evals()] == [5, 5]
    assert "It is a training score: 5 of the tasks are trained on" in capsys.readouterr().out


def test_a_run_is_never_scored_on_what_it_trained_on_as_if_that_were_held_out(settings, tmp_path):
    def save(name, numbers):
        (tmp_path / name).write_text("".join(f"task {number}\n" for number in numbers))
        return tmp_path / name

    run = burnish.train(**settings | {"tasks": save("a.txt", range(6)), "steps": 1, "eval": {"hold_out": 2}})
    reward = {"reward": settings["reward"]}
    assert "trained_on" not in burnish.evaluate(run, eval={"hold_out": 1}, **reward)
    assert burnish.evaluate(run, tasks=save("b.txt", range(9)), **reward)["trained_on"] == 4
    with pytest.raises(burnish.BurnishError, match="Set it to 2 or less"):
        burnish.evaluate(run, eval={"hold_out": 3}, **reward)
    save("a.txt", range(7))
    with pytest.raises(burnish.BurnishError, match="The tasks have changed"):
        burnish.evaluate(run, **reward)


def folder_of(tmp_path, *names, card=None):
    """Each file's one prompt is its name."""
    for name in names:
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"prompt": name}) + "\n")
    if card:
        (tmp_path / "set" / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n# A data set\n")
    return str(tmp_path / "set")


def declared(name, *splits):
    return {"config_name": name, "data_files": [{"split": each, "path": f"{name}/{each}-*"} for each in splits]}


def test_configs_are_never_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "1")
    names = [f"{config}/{split}-0.jsonl" for config in ("main", "socratic") for split in ("train", "test")]
    folder = folder_of(tmp_path, *names, card=[declared(name, "train", "test") for name in ("main", "socratic")])
    with pytest.raises(burnish.BurnishError, match=f"main, socratic, which are never merged.* {folder}:main$"):
        split(folder)
    assert list(map(column, split(f"{folder}:socratic", eval={"tasks": f"{folder}:main"}))) == [names[2:3], names[1:2]]
    monkeypatch.chdir(tmp_path)
    assert (
        validate(keyword_layer({"model": "m", "reward": "exact", "tasks": "set:main@test"})).tasks
        == f"{folder}:main@test"
    )
    assert column(split("set:main@test")[0]) == names[1:2]
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS and os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] == "0"


@pytest.mark.parametrize("card", [None, [declared("default", "train_prefs", "train_sft", "test_prefs")]])
def test_splits_that_begin_alike_are_never_merged(tmp_path, card):
    names = [f"default/{name}-00000-of-00001.jsonl" for name in ("train_prefs", "train_sft", "test_prefs")]
    folder = folder_of(tmp_path, *names, card=card)
    with pytest.raises(burnish.BurnishError, match=r"no train split, only .*train_prefs, train_sft"):
        split(folder)
    assert list(map(column, split(f"{folder}@train_prefs", eval={"tasks": folder}))) == [names[:1], names[2:]]


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        (["train_times.jsonl", "unit_test_questions.jsonl"], []),
        (["contest.jsonl", "training_plans.jsonl"], []),
        (["gsm8k_train.jsonl", "math-train-01.jsonl"], ["aime_test.jsonl"]),
        (["gsm8k_train_main.jsonl"], ["gsm8k_test_main.jsonl"]),
        (["train_data.jsonl"], ["testSet.jsonl"]),
        (["train_sft.jsonl"], ["test_sft.jsonl"]),
        (["train/test_scores.jsonl"], ["test/train_times.jsonl"]),
    ],
)
def test_which_files_of_a_plain_folder_are_splits(tmp_path, trained, others):
    assert column(split(folder_of(tmp_path, *trained, *others))[0]) == trained


@pytest.mark.parametrize("names", [("gsm8k_train_7473_rows", "gsm8k_test_1319_rows"), ("train_v2", "test_hard")])
def test_files_that_are_only_likely_to_be_splits_are_refused_until_one_is_named(tmp_path, names):
    folder = folder_of(tmp_path, *(f"{name}.jsonl" for name in names))
    with pytest.raises(burnish.BurnishError, match=f"{names[1]}.jsonl. .*as in {folder}@train"):
        split(folder)
    assert column(split(f"{folder}@train")[0]) == [f"{names[0]}.jsonl"]


def test_the_shards_of_several_folders_are_not_merged_with_no_card_either(tmp_path):
    folder = folder_of(tmp_path, *(f"{name}/train-00000-of-00001.jsonl" for name in ("main", "socratic")))
    with pytest.raises(burnish.BurnishError, match=f"never merged.* {folder}/main"):
        split(folder)


def test_a_file_beside_the_splits_is_not_passed_over_in_silence(tmp_path):
    folder = folder_of(tmp_path, "train.jsonl", "test.jsonl", "more.jsonl")
    with pytest.raises(burnish.BurnishError, match=f"more.jsonl. .*{folder}@train"):
        split(folder)
    assert column(split(f"{folder}@train")[0]) == ["train.jsonl"]
