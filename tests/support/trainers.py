"""What the tests of `burnish.Trainer` share."""

import torch
from safetensors.torch import load_file

from burnish.kernels.shards import whole
from tests.support.runs import varied

TASKS = [{"prompt": f"task {number}"} for number in range(5)]
ROWS = [{"prompt": "one", "completion": "uno"}, {"prompt": "number two", "completion": "dos, no tres"}]
PAIRS = [{"prompt": "one", "chosen": "uno", "rejected": "no"}, {"prompt": "two", "chosen": "dos", "rejected": "tres"}]


def quick(**changes):
    """Return settings that `train` and `Trainer` both take."""
    return {
        "precision": "fp32",
        "device": "cpu",
        "threads": 1,
        "quiet": True,
        "rollout": {"groups": 2, "group_size": 3, "max_tokens": 4} | changes.pop("rollout", {}),
        "optim": {"lr": 1e-2, "warmup_steps": 2} | changes.pop("optim", {}),
    } | changes


def take_steps(trainer, steps, **scoring):
    """Run the manual's loop, from the Trainer's own step, and return each step's metrics."""
    return [
        trainer.forward_backward(trainer.rollout(batch, **scoring or {"reward": varied})) | trainer.optim_step()
        for batch in trainer.batches(TASKS, steps=steps, start=trainer.step)
    ]


def weights_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {name: weight for file in files for name, weight in load_file(file).items()}


def weights_of(trainer):
    return {name: whole(weight).clone() for name, weight in trainer.learner.weights().items()}


def assert_identical(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def assert_moved(weights, start):
    assert any(not torch.equal(weights[name], start[name]) for name in start)
