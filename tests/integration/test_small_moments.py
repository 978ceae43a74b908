"""Runs with 8-bit moments resume, branch and export, and a checkpoint's moments never change their form."""

import pytest

import burnish
from burnish import BurnishError
from tests.support.runs import command, files, saved_state, small_run
from tests.support.tiny import save_tiny_model

SMALL = {"lr": 1e-2, "moments": "8bit"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.slow
def test_a_run_with_a_critic_resumes_branches_and_exports_exactly(model, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.store.tensors.MAPPED_BYTES", 1000)  # so that matrices are read in parts
    settings = small_run(model, method="ppo", optim=SMALL, eval={}, steps=2, checkpoint={"every": 1}, quiet=True)
    whole, half = tmp_path / "whole", tmp_path / "half"
    burnish.train(**settings, out=whole)
    first = burnish.train(**settings | {"steps": 1}, out=half)
    assert command("export", whole, tmp_path / "export", "--step", 1) == 0
    assert files(tmp_path / "export")["model.safetensors"] == files(first.model)["model.safetensors"]
    with pytest.raises(BurnishError, match=r'moments in 8bit.*Set optim.moments to "8bit"'):
        burnish.train(**settings | {"optim": {"moments": "fp32"}}, out=half, resume=True)
    assert command("resume", half, "--steps", 2) == command("branch", whole, tmp_path / "branch", "--step", 1) == 0
    state = saved_state(whole, 2)
    assert saved_state(half, 2) == state == saved_state(tmp_path / "branch", 2)
    packed = [name for name in state if name.startswith("learner/moments/")]
    assert packed and all(2 * len(state[name]) == len(state[name.replace("moments", "weights")]) for name in packed)


def test_a_trainer_refuses_a_checkpoint_with_the_other_moments(model, tmp_path):
    with burnish.Trainer(model, device="cpu", precision="fp32") as trainer:
        trainer.save(tmp_path)
    with (
        burnish.Trainer(model, device="cpu", precision="fp32", optim=SMALL) as trainer,
        pytest.raises(BurnishError, match=r'moments in fp32.*Set optim.moments to "fp32"'),
    ):
        trainer.load(tmp_path)
