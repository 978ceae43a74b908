"""Tiny Wan pipelines, and the stock pipeline as an oracle for them."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from burnish.data.tasks import Row
from burnish.diffusion.commands import load_learner
from burnish.kernels.plan import choose_plan
from burnish.kernels.shards import whole
from burnish.kinds import validate

SIZE = {"height": 16, "width": 16, "frames": 5}
SMALL = {"vae": {"base_dim": 3}, "transformer": {"num_layers": 1}}


def save_pipeline(folder, kind="WanPipeline", vae=(), transformer=(), **parts):
    from burnish.diffusion import tiny

    vae, transformer = SMALL["vae"] | dict(vae), SMALL["transformer"] | dict(transformer)
    pipeline = tiny.pipeline(kind, vae=vae, transformer=transformer, **parts)
    for name, weight in pipeline.vae.named_parameters():  # or else every video is much the same
        weight.data *= 0.1 if name.endswith("bias") else 1
    pipeline.save_pretrained(folder)
    return str(folder)


def redness(videos, tasks):
    """Weighted by the task, so that it matters which video is which. The task "?" cannot be scored."""
    weights = torch.tensor([torch.nan if task["prompt"] == "?" else len(task["prompt"]) for task in tasks])
    return weights.to(videos.device) * videos[:, 0].flatten(1).mean(1)


def noisy_redness(videos, tasks):
    return redness(videos * torch.rand_like(videos), tasks)


def video_run(model, **changes):
    """Keywords for a run. Of its four sampler steps the last two, at 833 and 625, are the low-noise transformer's."""
    return {
        "kind": "diffusion",
        "model": model,
        "tasks": ["a", "bb", "ccc"],
        "reward": "tests.support.videos:redness",
        "steps": 2,
        "batch": 2,
        "precision": "fp32",
        "device": "cpu",
        "threads": 1,
        "loss": {"grad_steps": 2} | changes.pop("loss", {}),
        "video": SIZE | {"steps": 4} | changes.pop("video", {}),
        "optim": {"lr": 1e-2},
        "learner": {"micro_batch": 2, "recompute": False} | changes.pop("learner", {}),
    } | changes


def video_learner(model, spawn=None, folder=None, **changes):
    config = validate(video_run(model, **changes))
    plan = replace(choose_plan(config.device, config.precision, config.threads, "torch"), cluster=config.cluster.layout)
    return load_learner(config, plan, True, spawn, folder, ExitStack())[0]


def draws(*prompts, **columns):
    from burnish.diffusion.learner import Draw

    return [Draw(n, Row(n, {"prompt": text, **columns}, f"row {n}"), 7 + n) for n, text in enumerate(prompts)]


def assert_same(grads, expected):
    scale = max(grad.abs().max() for grad in expected.values())
    assert scale > 0
    assert_close(grads, expected, atol=1e-4 * scale, rtol=0)


def gradient(learner, batch):
    """The metrics, the rewards and each weight's whole gradient."""
    metrics = learner.backward(batch) | {"grad_norm": learner._optimiser.clip()}
    grads = {name: whole(weight.grad).clone() for name, weight in learner.model.weights.items()}
    learner._optimiser.drop_gradient()
    return metrics, learner.rewards(), grads


def gradient_after_a_step(learner, batch):
    """By then a fresh adapter's first factor has a gradient too, and so has the anchor."""
    learner.evaluate(batch[:1])
    learner._step(batch)
    return gradient(learner, batch)


def rank_gradient_after_a_step(rank, batch):
    return gradient_after_a_step(rank._learner, batch)


def stock(folder, sigmas=(1, 0.75, 0.5, 0.25)):
    """With a scheduler that shifts these by 5."""
    from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler

    class Given(FlowMatchEulerDiscreteScheduler):
        def set_timesteps(self, _, device):
            super().set_timesteps(sigmas=list(sigmas), device=device)

    pipeline = DiffusionPipeline.from_pretrained(folder)
    pipeline.scheduler = Given(shift=5.0)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_video(pipeline, prompt, seed, graph_from=None, **keywords):
    """[3, T, H, W]. Without its no_grad, the pipeline's own code keeps a graph from the step `graph_from`."""

    def cut(_, step, __, tensors):
        return {"latents": tensors["latents"].detach()} if step + 1 == graph_from else {}

    keywords = {"height": 16, "width": 16, "num_frames": 5, "guidance_scale": 1.0, "output_type": "pt"} | keywords
    generator = torch.Generator().manual_seed(seed)
    with torch.set_grad_enabled(graph_from is not None):
        call = type(pipeline).__call__.__wrapped__
        frames = call(pipeline, prompt=prompt, generator=generator, callback_on_step_end=cut, **keywords).frames
    return 2 * frames[0].transpose(0, 1) - 1


def assert_same_on_two_ranks(spawn, folder, lora):
    """Of three videos, so that one rank makes an idle pass; and one cannot be scored."""
    wan, batch = save_pipeline(folder / "wan"), draws("a", "?", "ccc")
    # With a tiny eps, Adam turns rounding errors into whole steps.
    settings = {"lora": lora, "loss": {"anchor": 1.0}, "optim": {"lr": 1e-2, "eps": 1e-3}}
    learner = video_learner(wan, **settings)
    metrics, rewards, expected = gradient_after_a_step(learner, batch)
    layout = {"cluster": {"learners": 2, "offload": bool(lora)}, "learner": {"micro_batch": 1, "recompute": True}}
    ranks = video_learner(wan, spawn, folder, **settings | layout)
    for theirs, scores, grads in spawn.on_each(rank_gradient_after_a_step, batch):
        assert (theirs, scores) == (pytest.approx(metrics, rel=1e-4), pytest.approx(rewards, rel=1e-4, nan_ok=True))
        assert_same(grads, expected)
    assert_same(dict(ranks.weights()), learner.weights())
