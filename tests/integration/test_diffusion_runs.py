"""Whole diffusion runs: learning, resuming, exporting, and what is refused."""

import sys
from signal import SIGKILL

import pytest
import torch
from torch.testing import assert_close

import burnish
from burnish import BurnishError
from burnish.config.layers import read_layer
from burnish.diffusion import commands
from burnish.diffusion.tasks import read_clip
from burnish.kinds import validate
from tests.support.runs import command, files, in_process, killed_after, outcome
from tests.support.videos import save_pipeline, stock, stock_video, video_run

HELD_OUT = {"eval": {"tasks": ["d"], "every": 0}}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("wan"))


@pytest.mark.slow
def test_a_checkpoint_is_evaluated_as_it_was_in_the_run_and_no_clip_is_written(wan, tmp_path):
    kept = {"eval": {"tasks": ["d"], "every": 1}, "checkpoint": {"every": 1}, "lora": {"rank": 2}}
    run = burnish.train(**video_run(wan, out=tmp_path / "run", **kept))
    before, own = files(run.folder), [row["reward"] for row in run.evals()]
    assert [burnish.evaluate(run, step=step)["reward"] for step in (0, 1)] == pytest.approx(own[:2], abs=1e-5)
    assert min(abs(own[1] - own[0]), abs(own[1] - own[2])) > 1e-4 and files(run.folder) == before


def test_the_tiny_recipe_learns_at_fixed_noise(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    evals = burnish.train("wan-tiny", steps=4, out=tmp_path / "run").evals()
    assert evals[-1]["reward"] > evals[0]["reward"] + 0.02


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"rank": 2, "alpha": 6, "targets": ["to_v", "ffn.net.2"]}])
def test_what_a_run_writes_gives_its_last_video_in_the_stock_pipeline(wan, tmp_path, lora):
    seen = []

    def reward(videos, tasks):
        seen.append(videos.detach()[0])
        return videos[:, 0].mean((1, 2, 3))

    run = burnish.train(**video_run(wan, reward=reward, lora=lora, out=tmp_path / "run", **HELD_OUT))
    (before,), (after,) = (run.episodes(step, evaluation=True) for step in (0, 2))
    assert before["seed"] == after["seed"] and after["reward"] == pytest.approx(seen[-1][0].mean().item())
    assert len({row["seed"] for step in (1, 2) for row in run.episodes(step)}) == 4
    assert_close(stock_video(stock(wan), "d", before["seed"]), seen[0], atol=1e-4, rtol=0)
    pipelines = [stock(run.model)]
    if lora:
        pipelines.append(stock(wan))
        pipelines[1].load_lora_weights(
            run.folder / "adapter", weight_name="pytorch_lora_weights.safetensors", load_into_transformer_2=True
        )
    for pipeline in pipelines:
        assert_close(stock_video(pipeline, "d", after["seed"]), seen[-1], atol=1e-4, rtol=0)
    assert (seen[-1] - seen[0]).abs().max() > 0.01
    for row, video in ((before, seen[0]), (after, seen[-1])):
        clip = read_clip(str(run.folder / row["clip"]), 16, 16, 99)
        assert_close(clip.mean((2, 3)), video.mean((2, 3)), atol=0.03, rtol=0)
    assert burnish.evaluate(run, reward=reward)["reward"] == pytest.approx(after["reward"], abs=1e-5)

    written = {"model": files(run.model), "adapter": files(run.folder / "adapter")}
    burnish.train(**video_run(wan, reward=reward, lora=lora, out=run.folder, resume=True, steps=3, **HELD_OUT))
    assert files(run.model) != written["model"]
    for name, flags in (("model", []), ("adapter", ["--adapter"]))[: 1 + bool(lora)]:
        assert command("export", run.folder, tmp_path / name, "--step", 2, *flags) == 0
        assert files(tmp_path / name) == written[name]


def test_a_killed_run_resumes_bit_for_bit_and_notices_another_base(tmp_path):
    folder = save_pipeline(tmp_path / "model")
    own = {"reward": "tests.support.videos:noisy_redness", "checkpoint": {"every": 2}, "loss": {"anchor": 1.0}}
    settings = video_run(folder, steps=4, **own, **HELD_OUT)
    burnish.train(**settings, out=tmp_path / "whole")
    assert in_process(tmp_path / "log", killed_after, 3, settings | {"out": tmp_path / "killed"}).status == -SIGKILL
    assert burnish.Run(tmp_path / "killed").status == "interrupted"
    assert command("resume", tmp_path / "killed") == 0
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")
    save_pipeline(folder, vae={"base_dim": 4})
    with pytest.raises(BurnishError, match=r"The weights in .* have changed"):
        burnish.train(out=tmp_path / "killed", resume=True, steps=5)


def test_unscored_videos_are_counted_and_end_a_run_only_when_nothing_is_scored(wan, tmp_path, caplog):
    run = burnish.train(**video_run(wan, tasks=["a", "?"], batch=1, out=tmp_path / "some"))
    assert sorted((row["failed"], "reward" in row) for row in run.metrics()) == [(0, True), (1, False)]
    assert "The reward is NaN for tasks[1]" in caplog.text
    with pytest.raises(BurnishError, match="NaN for the last 16 videos"):
        burnish.train(**video_run(wan, tasks=["?"], batch=16, learner={"micro_batch": 16}, out=tmp_path / "none"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout": {"groups": 2}}, "rollout is a setting of language .*, but kind is diffusion"),
        ({"cluster": {"samplers": 1}}, "cluster.samplers is a setting of language runs"),
        ({"kind": "language"}, "is a setting of diffusion runs, but kind is language"),
        ({"optim": {"epochs": 2}}, "optim.epochs is set.*never reads it"),
        ({"lora": {"alpha": 2}}, "lora.alpha is set.*never reads it"),
        ({"video": {"negative_prompt": "dull"}}, "video.guidance is above 1"),
        ({"video": {"frames": 8}}, "a multiple of 4, plus 1. Set it to 5 or 9"),
        ({"video": {"width": 8}}, "a multiple of 16. Set it to 16"),
        ({"video": {"width": 1024}}, "32 positions"),
        ({"loss": {"grad_steps": 3}}, "takes only 2 of the 4 sampler steps"),
        ({"loss": {"stop_after": 5}}, "video.steps is 4"),
        ({"lora": {"rank": 1, "targets": ["q_proj"]}}, "no such linear layer.*attn1.to_q.*proj_out"),
        ({"reward": "math"}, "none for videos called"),
        ({"reward": "face_identity"}, "reward.detector and reward.embedder"),
        ({"reward": "similarity"}, r"tasks\[0\]: the reward similarity needs a clip or a picture"),
        ({"reward": lambda videos: videos}, r"Make it take \(videos, tasks\)"),
        ({"tasks": [{"prompt": "a", "video": "gone.mp4"}]}, r"tasks\[0\]: there is no file gone.mp4"),
        ({"tasks": [{"prompt": "a", "video": __file__}]}, "cannot be read as a clip or a picture"),
        ({"tasks": [{"words": "a"}]}, r"no prompt \(its columns: words\)"),
        ({"data": {"columns": {"answer": "a"}}}, "data.columns.answer is never read"),
    ],
)
def test_a_mistake_is_refused_before_a_run_begins(wan, tmp_path, changes, message):
    with pytest.raises(BurnishError, match=message):
        burnish.train(**video_run(wan, out=tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("module", ["diffusers", "ftfy", "peft", "av"])
def test_a_missing_package_names_the_extra(wan, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BurnishError, match=rf"needs {module}.*\[diffusion]"):
        burnish.train(**video_run(wan, lora={"rank": 1}, out=tmp_path, **HELD_OUT))


def test_a_language_model_is_no_pipeline(model, tmp_path):
    with pytest.raises(BurnishError, match=r"has no model_index\.json"):
        burnish.train(**video_run(model, out=tmp_path))


def test_memory_is_counted_from_the_configs(wan, tmp_path, monkeypatch):
    counts = {name: part.num_parameters() for name, part in stock(wan).components.items() if hasattr(part, "train")}
    needed = 4 * sum(counts.values()) + 16 * counts["transformer_2"]
    settings = video_run(wan, loss={"anchor": 1.0}, steps=1, out=tmp_path)
    monkeypatch.setattr(commands, "free_memory", lambda _: needed - 1)
    with pytest.raises(BurnishError, match="for the anchor's copy"):
        burnish.train(**settings)
    monkeypatch.setattr(commands, "free_memory", lambda _: needed)
    assert burnish.train(**settings).status == "finished"


def test_the_recipe_for_the_real_model_is_valid():
    config = validate(read_layer("wan-reward") | {"tasks": "clips.csv"})
    config.check_for_training()
    assert torch.tensor(config.video.sigmas[: config.loss.stop_after][-config.loss.grad_steps - 1]) < 0.9
