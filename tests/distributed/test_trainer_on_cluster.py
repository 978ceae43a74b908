"""A Trainer's loop is the same on a cluster."""

import os

import numpy as np
import pytest
import torch

import burnish
from burnish import Trainer
from tests.support.adapters import with_adapter
from tests.support.clusters import cluster  # noqa: F401
from tests.support.runs import varied
from tests.support.tiny import tiny_network, tiny_tokenizer
from tests.support.trainers import PAIRS, ROWS, TASKS, assert_identical, quick, take_steps, weights_in

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize(
    ("layout", "changes"),
    [({"learners": 2}, {"lora": {"rank": 2}}), ({"tensor_parallel": 2}, {"method": "ppo"})],
    ids=["adapters on two learners", "a critic on split layers"],
)
@pytest.mark.long
def test_several_losses_give_one_processs_update_and_a_checkpoint_moves_between_layouts(
    model, tmp_path, layout, changes
):
    settings = quick(**changes, optim={"eps": 1e-3}, learner={"token_budget": 30}, out=tmp_path)

    def update(trainer, groups):
        metrics = [
            trainer.forward_backward(groups, objective=lambda tokens: tokens.ratio * tokens.advantage),
            trainer.forward_backward(ROWS, weight=0.5),
            trainer.forward_backward(PAIRS),
        ]
        return [each["loss"] for each in metrics] + [trainer.optim_step()["grad_norm"]]

    with Trainer(model, **settings) as alone, Trainer(model, **settings, cluster=layout) as ranks:
        for _ in range(2):
            groups = alone.rollout(TASKS[:3], reward=varied)
            assert update(ranks, groups) == pytest.approx(update(alone, groups), rel=1e-3, abs=1e-5)
        expected = weights_in(alone.export(tmp_path / "alone"))
        on_ranks = weights_in(ranks.export(tmp_path / "ranks"))
        torch.testing.assert_close(on_ranks, expected, rtol=1e-3, atol=1e-5)
        np.testing.assert_allclose(ranks.score(ROWS)[1], alone.score(ROWS)[1], atol=1e-3)
        assert ranks.forward_backward(ranks.rollout(TASKS[:2], reward=varied))["drift"] < 1e-5
        ranks.load(alone.save(tmp_path / "from one"))
        assert_identical(weights_in(ranks.export(tmp_path / "loaded")), expected)
        take_steps(ranks, 3)
        alone.load(ranks.save(tmp_path / "from two"))
        assert alone.step == 3
        assert_identical(weights_in(alone.export(tmp_path / "a")), weights_in(ranks.export(tmp_path / "b")))


def test_replicas_and_workers_give_the_weights_of_train_and_take_each_calls_reward(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = quick(cluster={"samplers": 1, "env_workers": 1})
    run = burnish.train(model=model, tasks=TASKS, reward=varied, steps=2, out=tmp_path / "run", **settings)
    with Trainer(model, **settings) as trainer:
        metrics = take_steps(trainer, 2)
        assert [each["reward"] for each in metrics] == [row["reward"] for row in run.metrics()]
        torch.testing.assert_close(weights_in(trainer.export("export")), weights_in(run.model), rtol=0, atol=1e-4)
        (group,) = trainer.rollout(TASKS[:1], reward=lambda reply, task: os.getpid())
        assert group.episodes[0].reward not in (None, os.getpid()) and group.episodes[0].reward > 1
        assert trainer.sample(["a"], max_tokens=2)[0].tokens in (1, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "run"]


@pytest.mark.long
def test_ranks_go_on_from_a_loaded_adapter_which_stays_their_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pair = with_adapter(tiny_network()), tiny_tokenizer()
    with Trainer(pair, **quick()) as alone, Trainer(pair, **quick(), cluster={"learners": 2}) as ranks:
        (first,) = alone.score(ROWS[:1])
        ranks.forward_backward(ROWS)
        ranks.optim_step(lr=1e-2)
        (reference,), (trained,) = (ranks.score(ROWS[:1], model=role) for role in ("reference", "policy"))
    assert abs(reference - first).max() < 1e-4 < 1e-2 < abs(trained - first).max()
