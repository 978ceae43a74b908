"""Episodes come back from their compact files exactly as they were, and take little room."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import burnish
from burnish.core.records import Call, Episode, Group, Sampling
from burnish.store import durable
from burnish.store.best import export_best
from burnish.store.episodes import StepReader, encode_groups
from burnish.store.folder import RunFolder
from burnish.store.writer import RunWriter
from burnish.viewer.episodes import episode, rows
from burnish.viewer.reading import Confined
from tests.support.viewed import awkward_groups, groups_of, said, writing, written


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.episodes.iterdir()}


def sampled(count, seed=0, vocabulary=150_000, top_k=None):
    rng = np.random.default_rng(seed)
    ids, logp = rng.integers(vocabulary, size=count).tolist(), -rng.exponential(size=count).astype(np.float32)
    kept = top_k and [rng.integers(vocabulary, size=rng.integers(1, top_k + 1)).tolist() for _ in ids]
    learnt = {"advantage": [0.5], "drift": rng.normal(0, 0.01, count).round(3).tolist(), "clipped": [0]}
    return Call([5, 6, 7], Sampling(count, top_k=top_k), ids, logp.tolist(), [3] * count, kept, learnt=learnt)


def test_every_field_and_number_comes_back_exactly(tmp_path):
    odd = Call([2**40], Sampling(9, stop=("x",)), [1, 2, 3, 4], [0.1, -0.0, -math.inf, 1e300], [-1] * 4, [[], [1]] * 2)
    odd.learnt, odd.reward, odd.state = {"advantage": [math.nan, 0.1, 0.0, -0.0], "masked": [1, 3]}, 0.0, ""
    calls = [sampled(500, top_k=20), odd, Call([], Sampling(1), parent=odd, shared=2, learnt={}, kept_ids=[])]
    strange = Episode({}, 0, messages=["junk", said("assistant", "")], calls=calls, reward=0.0, tools=[{"name": "f"}])
    groups = [*groups_of(1), *awkward_groups(), Group(0, [strange, Episode({}, 0)])]
    with RunWriter(folder := RunFolder(tmp_path)) as writer:
        writer.log({"step": 1}, encode_groups(groups))
        expected = json.loads(json.dumps(encode_groups(groups), default=writer._keep))
    read = StepReader(folder, folder.episodes_file(1)).rows()
    assert json.dumps(read, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_a_task_its_prompt_and_its_tools_are_stored_once_in_a_run(tmp_path):
    def group():
        task, asked = {"tests": "T" * 50_000}, said("user", "P" * 50_000)
        first = Call(np.random.default_rng(0).integers(2**16, size=50_000).tolist(), Sampling(1), [1], [-1.0], [0])
        members = [Episode(task, 0, 0, [asked], [first], tools=[{"description": "D" * 50_000}]) for _ in range(8)]
        return encode_groups([Group(0, members)])

    for step in (1, 2):  # The second writer is that of a resumed run.
        with RunWriter(folder := RunFolder(tmp_path)) as writer:
            writer.log({"step": step}, group())
            writer.log({"step": step}, group(), evaluation=True)
    sizes = {name: len(data) for name, data in contents(folder).items()}
    assert 150_000 < sizes.pop("tasks.jsonl") < 151_000
    assert max(sizes.values()) < 110_000
    lines, shared = (pd.read_json(path, lines=True) for path in (folder.episodes_file(2), folder.shared_file))
    assert list(shared.set_index("id").task[lines.task]) == [{"tests": "T" * 50_000}] * 8


@pytest.mark.parametrize(("top_k", "most"), [(None, 10), (20, 60)])
def test_the_numbers_of_a_token_take_few_bytes(top_k, most, tmp_path):
    members = [Episode({}, 0, calls=[sampled(110, seed, top_k=top_k)]) for seed in range(64)]
    with RunWriter(folder := RunFolder(tmp_path)) as writer:
        writer.log({"step": 1}, encode_groups([Group(0, members)]))
    assert len(contents(folder)["step-000001.npz"]) < most * 64 * 110


def test_steps_that_are_done_again_after_a_kill_leave_the_same_files(tmp_path):
    def log(writer, step):
        member = Episode({"prompt": str(step)}, step, messages=[said("user", str(step))], calls=[sampled(4, step)])
        writer.log({"step": step}, encode_groups([Group(step, [member])]))

    with RunWriter(folder := RunFolder(tmp_path)) as writer:
        log(writer, 1)
        after_one = contents(folder)
        log(writer, 2)
        unbroken = contents(folder)
        writer.rewind(1)
        assert contents(folder) == after_one
        log(writer, 2)
        assert contents(folder) == unbroken
    durable.append(folder.shared_file, '{"id":1,"st')
    with RunWriter(folder) as writer:
        writer.rewind(2)
    assert contents(folder) == unbroken


def test_steps_of_the_first_format_and_new_ones_are_read_alike(tmp_path):
    folders = [RunFolder(written(tmp_path / name, steps=3)) for name in ("new", "mixed")]
    for step in (1, 2):
        folders[1].episodes_file(step).write_text(durable.json_lines(encode_groups(groups_of(step))))
        folders[1].episodes_file(step).with_suffix(".npz").unlink()

    def seen(folder):
        run, confined = burnish.Run(folder.path), Confined(folder.path)
        export_best(folder, best := tmp_path / f"{folder.path.name}.jsonl")
        found = [
            row for text in ("", "café", "m3") for step in (1, 3) for row in rows(confined, f"step-{step:06}", text)
        ]
        shown = [episode(confined, row.pop("id")) | {"id": None} for row in found]
        stored = [encode_groups([Group(0, run.episodes(step))]) for step in (1, 2, 3)]
        return found, shown, stored, best.read_text(), pd.DataFrame(run.tokens(1)).to_csv()

    assert seen(folders[0]) == seen(folders[1])


def test_tokens_are_a_table(tmp_path):
    run = burnish.Run(written(tmp_path / "run", steps=1))
    table, call = pd.DataFrame(run.tokens(1)), run.episodes(1)[2].calls[0]
    own = table[table.episode == 2]
    assert len(table) == sum(each.sampled_tokens for each in run.episodes(1))
    assert (list(own.id), list(own.sampler_logp), set(own.advantage)) == (call.sampled_ids, call.sampler_logp, {0.5})
    assert pd.DataFrame(run.tokens(0, evaluation=True)).drift.isna().all()


@pytest.mark.parametrize("name", ["step-000001.npz", "tasks.jsonl"])
@pytest.mark.parametrize("harm", ["cut", "deleted", "linked"])
def test_a_file_that_is_damaged_is_named_and_one_outside_the_run_is_not_served(name, harm, tmp_path):
    with writing(tmp_path / "run", steps=1) as writer:
        path = writer.folder.episodes / name
    outside = path.rename(tmp_path / name)
    if harm == "linked":
        path.symlink_to(outside)
    else:
        if harm == "cut":
            path.write_bytes(outside.read_bytes()[20:])
        with pytest.raises(burnish.BurnishError, match=f"{name} is missing or damaged"):
            burnish.Run(tmp_path / "run").episodes(1)
    assert episode(Confined(tmp_path / "run"), "step-000001:0") is None
