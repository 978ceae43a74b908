"""The sampler and the gradient of a diffusion run, against the stock pipeline."""

import math

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from burnish import BurnishError
from burnish.diffusion.config import VideoSettings
from tests.support.videos import assert_same, draws, gradient, redness, save_pipeline, stock, stock_video, video_learner

IMAGE = "WanImageToVideoPipeline"
ALONE = {"transformer_2": None, "boundary_ratio": None}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("wan"))


def sampled(learner, batch, training=False):
    return learner._sample(batch, learner._loss if training else None)[1]


def test_the_schedule_is_the_published_one():
    assert VideoSettings().sigmas == pytest.approx([1, 0.972, 0.938, 0.893, 0.833, 0.75, 0.625, 0.417, 0], abs=6e-4)


def with_clip_embeddings():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    return ALONE | {
        "transformer": {"image_dim": 8, "added_kv_proj_dim": 24},
        "image_encoder": transformers.CLIPVisionModel(
            transformers.CLIPVisionConfig(**tower, image_size=8, patch_size=4)
        ),
        "image_processor": transformers.CLIPImageProcessorPil(size=8, crop_size=8),
    }


def like_the_5b():
    vae = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    return ALONE | {"vae": vae | {"base_dim": 4}, "transformer": {"in_channels": 16}, "expand_timesteps": True}


@pytest.mark.parametrize("parts", [dict, with_clip_embeddings, like_the_5b])
def test_image_to_video_matches_the_stock_pipeline(tmp_path, parts):
    folder = save_pipeline(tmp_path / "model", IMAGE, **parts())
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    picture.save(tmp_path / "first.png")
    size = {"height": 32, "width": 32}
    learner = video_learner(folder, video=size, learner={"recompute": True})
    ours = sampled(learner, draws("a cat", image=str(tmp_path / "first.png")), training=True)
    assert_close(ours[0], stock_video(stock(folder), "a cat", 7, image=picture, **size), atol=1e-4, rtol=0)


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_the_videos_and_the_gradient_are_those_of_the_stock_pipeline_with_its_graph_cut(wan, guidance):
    video = {"guidance": guidance, "negative_prompt": "dull"} if guidance > 1 else {}
    learner, pipeline, batch = video_learner(wan, video=video), stock(wan), draws("a", "bbb")
    keywords = {"graph_from": 2, "guidance_scale": guidance, "negative_prompt": "dull"}
    videos = torch.stack([stock_video(pipeline, draw.row.task["prompt"], draw.seed, **keywords) for draw in batch])
    assert_close(sampled(learner, batch), videos, atol=1e-4, rtol=0)
    rewards = redness(videos, [draw.row.task for draw in batch])
    (-rewards.mean()).backward()
    metrics, ours, grads = gradient(learner, batch)
    assert (metrics["loss"], ours) == (pytest.approx(-rewards.mean().item()), pytest.approx(rewards.tolist()))
    assert_same(grads, {name: weight.grad for name, weight in pipeline.transformer_2.named_parameters()})


def test_only_the_low_noise_transformer_trains_and_only_the_last_steps_keep_a_graph(wan):
    learner, passes = video_learner(wan, video={"steps": 8}, loss={"grad_steps": 4}), []
    for name, network in learner.model.transformers.items():
        network.register_forward_hook(
            lambda _, args, out, name=name: passes.append((name, round(args[1].item()), out[0].grad_fn is not None))
        )
    learner.backward(draws("a"))
    assert passes == [
        *(("transformer", time, False) for time in (1000, 972, 938)),
        ("transformer_2", 893, False),
        *(("transformer_2", time, True) for time in (833, 750, 625, 417)),
    ]
    pipeline = learner.model.pipeline
    for frozen in (learner.model.transformers["transformer"], pipeline.vae, pipeline.text_encoder):
        assert all(weight.grad is None and not weight.requires_grad for weight in frozen.parameters())
    assert all(weight.grad.any() for weight in learner.model.trained.parameters())


def test_the_boundary_is_the_models_own(tmp_path):
    folder = save_pipeline(tmp_path, boundary_ratio=0.625)  # on the last step, which is then the high-noise one's
    assert_close(sampled(video_learner(folder), draws("a"))[0], stock_video(stock(folder), "a", 7), atol=1e-4, rtol=0)


def test_an_early_stop_decodes_the_estimate_of_the_clean_video_and_an_evaluation_goes_on(wan):
    learner = video_learner(wan, loss={"stop_after": 3, "grad_steps": 1})
    # A scheduler's last step is to 0, so this one ends with x - sigma * v.
    early, whole = stock_video(stock(wan, (1, 0.75, 0.5)), "a", 7), stock_video(stock(wan), "a", 7)
    assert_close(sampled(learner, draws("a"), training=True)[0], early, atol=1e-4, rtol=0)
    assert learner.evaluate(draws("a")) == pytest.approx([whole[0].mean().item()], abs=1e-6)
    assert (early - whole).abs().max() > 0.01


def test_checkpointing_and_the_micro_batch_change_memory_and_not_the_gradient(wan):
    def measured(**learner):
        ready, kept = video_learner(wan, learner=learner), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t.detach(), lambda t: t):
            return *gradient(ready, draws("a", "?", "ccc")), sum(kept)

    metrics, rewards, expected, kept = measured(micro_batch=3)
    again, same, grads, fewer = measured(micro_batch=2, recompute=True)
    assert_same(grads, expected)
    assert (again, same) == (pytest.approx(metrics, rel=1e-4), pytest.approx(rewards, nan_ok=True))
    assert fewer < kept * 0.6


def test_a_video_that_cannot_be_scored_adds_nothing(wan):
    learner = video_learner(wan)
    _, rewards, grads = gradient(learner, draws("a", "?"))
    assert math.isnan(rewards[1])
    assert_same(grads, {name: grad / 2 for name, grad in gradient(learner, draws("a"))[2].items()})


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_the_anchor_starts_at_zero_and_then_is_the_distance_from_the_base(wan, lora):
    learner, base, gaps = video_learner(wan, lora=lora, loss={"anchor": 3.0}), stock(wan).transformer_2, []
    assert learner._step(draws("a"))["anchor"] == 0

    def compare(_, args, output):
        if output[0].requires_grad:
            with torch.no_grad():
                wanted = base(*args).sample
            gaps.append((output[0] - wanted).square().mean() / (2 * (args[1][0] / 1000) ** 2))

    with learner.model.trained.register_forward_hook(compare):
        video = sampled(learner, draws("a"), training=True)
    loss = 3.0 * sum(gaps) / 2 - video[0, 0].mean()
    expected = dict(zip(learner.model.weights, torch.autograd.grad(loss, learner.model.weights.values()), strict=True))
    metrics, _, grads = gradient(learner, draws("a"))
    assert metrics["anchor"] == pytest.approx(sum(gaps).item() / 2, rel=1e-4) and metrics["anchor"] > 0
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same(grads, expected)
    assert all(("lora_" in name) == bool(lora) for name in grads)


def test_bf16_keeps_the_trained_weights_in_fp32_and_points_the_same_way(wan):
    learners = [video_learner(wan, precision=name, lora={"rank": 2}, loss={"anchor": 1.0}) for name in ("bf16", "fp32")]
    (metrics, _, rough), (_, _, exact) = (gradient(learner, draws("a")) for learner in learners)
    assert learners[0].model.trained.proj_out.weight.dtype == torch.bfloat16 and metrics["anchor"] == 0
    rough, exact = (torch.cat([grad.flatten() for grad in grads.values()]) for grads in (rough, exact))
    assert rough.dtype == torch.float32 and 0.8 < torch.cosine_similarity(rough, exact, dim=0) < 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda videos, _: videos.detach().mean((1, 2, 3, 4)), "no gradient with respect to the videos"),
        (lambda videos, _: videos.detach().mean((1, 2, 3, 4)).requires_grad_(), "no gradient with respect to"),
        (lambda videos, _: videos.mean(), r"shape \[\] for videos of shape \[1, 3, 5, 16, 16\]"),
        (lambda videos, _: [0.5], r"gave \[0.5\]"),
        (lambda videos, _: videos.mean((1, 2, 3, 4)) / 0, "infinite for row 0"),
        (lambda videos, _: (0 * videos).sum((1, 2, 3, 4)).sqrt(), "gradient is not finite for row 0"),
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), "ran out of memory. Lower learner.micro_batch"),
        (lambda _, tasks: tasks[0]["colour"], r"KeyError \(test_diffusion.py, line \d+\) for row 0: 'colour'"),
    ],
)
def test_a_reward_that_cannot_train_says_why(wan, reward, message):
    with pytest.raises(BurnishError, match=message):
        video_learner(wan, reward=reward, video={"steps": 2}, loss={"grad_steps": 1})._step(draws("a"))
