"""Every kind of run, as a user starts it: with nothing set, it takes the GPU and its tuned path."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import burnish
from burnish.cli.main import main
from tests.support.adapters import with_adapter
from tests.support.gpu import ROWS, STRICT, hashed, quick, saved_model
from tests.support.runs import saved_state
from tests.support.tiny_vision import picture, save_tiny_vision_model
from tests.support.videos import save_pipeline, video_run


def assert_trained(run, steps=2):
    metrics = run.metrics()
    assert (run.config.device, run.status, len(metrics)) == ("cuda", "finished", steps)
    assert all(row["grad_norm"] > 0 and row["memory/learning"] > 0 and row.get("drift", 0) < 0.03 for row in metrics)
    return metrics


SAMPLED = {
    "fp32": ("llama", {"precision": "fp32", "rollout": {"top_k": 20, "top_p": 0.9, "temperature": 0.8}}),
    "reference": ("qwen3", {"loss": {"kl": {"coef": 0.1}}, "optim": {"lr": 1e-3, "epochs": 2}}),
    "lora": ("qwen3", {"lora": {"rank": 4}, "loss": {"kl": {"coef": 0.1}}}),
    "ppo": ("qwen3", {"method": "ppo", "eval": {"hold_out": 1}}),
    "lag": ("qwen3", {"rollout": {"max_lag": 1}, "optim": {"lr": 1e-6}, "learner": {"recompute": True}}),
    "experts": ("qwen3_moe", {"experts": {"balance": 0.01}}),
    "frozen experts": ("gpt_oss", {"lora": {"rank": 4, "experts": False}}),
    "gpt2": ("gpt2", {"lora": {"rank": 4}}),
    "hybrid": ("qwen3_next", {}),
}


@pytest.mark.parametrize("case", SAMPLED)
def test_reinforcement_learning(tmp_path, case):
    family, settings = SAMPLED[case]
    metrics = assert_trained(burnish.train(**quick(saved_model(tmp_path / "model", family), tmp_path, **settings)))
    assert all(row["decode_batch_max"] >= 2 for row in metrics)


def test_an_adapter_that_goes_on_training_is_its_own_reference(tmp_path):
    model = saved_model(tmp_path / "model")
    with_adapter(AutoModelForCausalLM.from_pretrained(model)).save_pretrained(tmp_path / "adapter")
    settings = quick(str(tmp_path / "adapter"), tmp_path, loss={"kl": {"coef": 0.1}}, optim={"lr": 3e-2})
    first, second = (row["kl/reference"] for row in assert_trained(burnish.train(**settings)))
    assert abs(first) < 1e-4 < second


def test_a_sampler_with_rounded_weights_of_its_own(tmp_path):
    run = burnish.train(**quick(saved_model(tmp_path / "model"), tmp_path, sampler={"fp8": "tensor"}))
    assert all(0.02 < row["drift"] < 0.5 for row in run.metrics())


@pytest.mark.parametrize(("family", "vision"), [("qwen3_vl", {}), ("idefics3", {"train_encoder": True})])
def test_pictures(tmp_path, family, vision):
    model, tasks = save_tiny_vision_model(tmp_path / "model", family), [{"prompt": "What?", "image": picture(0)}]
    assert_trained(burnish.train(**quick(model, tmp_path, tasks=tasks, vision=vision, steps=1)), steps=1)


def test_many_turns(tmp_path):
    async def env(chat, task):
        for text in (task["prompt"], "go on"):
            reply = await chat.ask(text)
        return hashed(reply.text, task)

    settings = quick(saved_model(tmp_path / "model"), tmp_path, env=env, reward=None, steps=1)
    assert assert_trained(burnish.train(**settings), steps=1)[0]["turns"] == 2


@pytest.mark.parametrize("method", ["sft", "dpo", "distill"])
def test_written_replies(tmp_path, method):
    model, names = saved_model(tmp_path / "model"), ("chosen", "rejected") if method == "dpo" else ("completion",)
    teacher = {"teacher": saved_model(tmp_path / "teacher", seed=1)} if method == "distill" else {}
    tasks = [{name: row[name] for name in ("prompt", *names)} for row in ROWS]
    assert_trained(burnish.train(model=model, tasks=tasks, method=method, steps=2, out=tmp_path / "run", **teacher))


def test_video(tmp_path):
    pytest.importorskip("diffusers")
    settings = video_run(save_pipeline(tmp_path / "wan"), out=str(tmp_path / "run"), device="cuda", precision="auto")
    assert_trained(burnish.train(**settings))


def test_evaluation(tmp_path):
    settings = quick(saved_model(tmp_path / "model"), tmp_path)
    scores = burnish.evaluate(**{name: settings[name] for name in ("model", "tasks", "reward", "rollout")})
    assert scores["tasks"] == 4 and scores["sampled_tokens"] > 4


@pytest.mark.parametrize("lora", [{}, {"rank": 4}])
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(tmp_path, lora):
    long = ["Spell it. " * 16]  # more rows than one of FlexAttention's blocks
    settings = quick(saved_model(tmp_path / "model"), tmp_path, lora=lora, **{} if STRICT and lora else {"tasks": long})
    unbroken = burnish.train(**settings | {"out": str(tmp_path / "unbroken")})
    burnish.train(**settings | {"steps": 1})
    resumed = burnish.train(**settings, resume=True)
    assert_trained(resumed)
    assert saved_state(resumed.folder, 2) == saved_state(unbroken.folder, 2)


REWARD = "def letters(reply, task):\n    return sum(char.isascii() and char.isalpha() for char in reply) / 3\n"


def test_the_reward_rises_through_the_command_on_the_tuned_path(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "tasks.txt").write_text("Spell it. " * 16 + "\n")  # more rows than one of FlexAttention's blocks
    flags = "--tasks tasks.txt --reward reward.py:letters --out run --steps 12 --optim.lr 0.03 --rollout.groups 1"
    assert main(["train", "--model", saved_model(tmp_path / "model"), *flags.split(), "--rollout.max-tokens", "3"]) == 0
    assert "bf16 on cuda, fast tier\n" in capsys.readouterr().out
    metrics = burnish.Run("run").metrics()
    rewards = torch.tensor([row["reward"] for row in metrics])
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.3
    assert max(row["drift"] for row in metrics) < 0.02 and min(row["unique_tokens"] for row in metrics) > 128
