"""Our losses and advantages, against results computed by the peers' own code.

Each case goes from settings through the objects that training uses. BURNISH_VECTORS names another file of cases.
"""

import asyncio
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from burnish.core.targets import Scores, Targets
from burnish.losses.reduce import masked_reduce
from burnish.rollout.source import fill_batch
from tests.support import REPOSITORY
from tests.support.methods import call, configure, credit, evaluate_loss, group, loss_of, scored

VECTORS = json.loads(Path(os.environ.get("BURNISH_VECTORS") or REPOSITORY / "tests/data/vectors.json").read_text())
CASES = {case["id"]: case for case in VECTORS["cases"]}


def arrays(case):
    return {name: np.array(column) for name, column in VECTORS["batches"][case["batch"]].items()}


def loss(spec, batch):
    spec = dict(spec)
    if spec["objective"] == "distill":
        spec |= {"objective": "ipo", "delta_high": 1, "adv_tau": 0, "teacher_tau": 1}
    if spec["aggregation"] == "none":  # it divides by nothing, so we refuse a choice of divisor
        spec.pop("denominator", None)
    # Our masks always measure against the sampler, so a case that anchors them elsewhere has that as its sampler.
    sampler = spec["anchor"] if "delta_low" in spec else "rollout"
    spec = ({"kl_tau": 0} if "delta_low" in spec else {}) | spec
    config = configure(loss=spec, **{"teacher": "t"} if spec.get("teacher_tau") else {})
    shape, flat = batch["mask"].shape, {name: torch.tensor(column).double().flatten() for name, column in batch.items()}
    episode, logp = torch.arange(shape[0]).repeat_interleave(shape[1]), flat["new"].requires_grad_()
    targets = Targets(
        *([], episode, episode, episode, episode),
        weight=flat["mask"],
        advantage=flat["advantages"],
        sampler_logp=flat[sampler],
        start_logp=flat["old"],
        reference_logp=flat["ref"],
        teacher_logp=flat["ref"],
    )
    value = evaluate_loss(loss_of(config), Scores(logp, entropy=torch.zeros_like(logp)), targets).loss
    value.sum().backward()
    return {"loss": value.detach().view(shape if value.ndim else ()), "grad": logp.grad.view(shape)}


def kl(spec, batch):
    only_kl = {"objective": "clip", "anchor": "old", "aggregation": "none", "adv_tau": 0}
    return loss(only_kl | {"kl": spec | {"coef": 1}}, batch)


def rejection(spec, batch):
    settings = {"objective": "logp", "aggregation": "none", "correction": spec | {"mode": "reject"}}
    return {"mask": -loss(settings, batch | {"advantages": np.ones(batch["mask"].shape)})["grad"]}


def reduction(spec, batch):
    batch = {name: torch.tensor(column).double() for name, column in batch.items()}
    mask = batch["mask"].bool() & (not spec.get("all_masked"))
    if "nan_in" in spec:
        batch[spec["nan_in"]][~mask] = torch.nan
    values = batch["loss"].requires_grad_()
    masks = mask, batch["second_mask"] if spec.get("two_masks") else None
    weights = batch["weights"] if spec.get("weighted") else None
    value = masked_reduce(values, *masks, weights=weights, reduction=spec["reduction"])
    value.sum().backward()
    return {"loss": value.detach(), "grad": values.grad}


def advantage(spec, batch):
    spec = dict(spec)
    bounds = spec.pop("keep_mean_between", None)
    episodes = [scored(reward, call(mask.sum())) for reward, mask in zip(batch["rewards"], batch["mask"], strict=True)]
    groups = [group(*np.array(episodes)[batch["group"] == number]) for number in np.unique(batch["group"])]
    rollout = {"dynamic": True, "keep_mean_between": bounds, "max_rounds": 1} if bounds else {}
    config = configure(advantage=spec, rollout=rollout)
    if bounds:
        asyncio.run(fill_batch(lambda _: asyncio.sleep(0, groups), config.rollout))
    targets = credit(config, groups)
    by_call = {targets.calls[number]: value for number, value in zip(targets.call, targets.advantage, strict=True)}
    return {"advantages": [by_call.get(episode.calls[0]) for episode in episodes]}


def token_advantage(spec, batch):
    """Each token is a reply with a score of its own, and a masked one is a reply that is not the policy's."""
    rows = zip(batch["token_rewards"], batch["mask"], strict=True)
    episodes = [scored(0, *(call(reward=r, trained=bool(m)) for r, m in zip(*row, strict=True))) for row in rows]
    mask = batch["mask"].astype(bool)
    values = Scores(None, value=batch["values"][mask])
    targets = credit(configure(advantage=spec), [group(*episodes)], lambda *_: asyncio.sleep(0, values))
    result = {"advantages": np.zeros(mask.shape), "returns": np.zeros(mask.shape)}
    result["advantages"][mask], result["returns"][mask] = targets.advantage, targets.returns
    return result


def step_advantage(spec, batch):
    if spec["estimator"] == "gigpo":
        assert spec["over"] == "group"
        spec = {name: value for name, value in spec.items() if name != "over"}
    calls = [
        call(reward=reward, state=state) for reward, state in zip(batch["step_reward"], batch["state"], strict=True)
    ]
    groups = {number: group() for number in batch["group"]}
    for trajectory in np.unique(batch["trajectory"]):
        rows = sorted(np.flatnonzero(batch["trajectory"] == trajectory), key=batch["step"].__getitem__)
        episode = scored(batch["episode_reward"][rows[0]], *(calls[row] for row in rows))
        groups[batch["group"][rows[0]]].episodes.append(episode)
    targets = credit(configure(advantage=spec), list(groups.values()))
    order = [targets.calls.index(each) for each in calls]
    return {"advantages": targets.advantage[order], "returns": targets.returns[order]}


def shaping(spec, batch):
    settings = {"mean": "none", "scale": "none", "overlong_buffer": spec["buffer"], "overlong_factor": spec["factor"]}
    episodes = [scored(0, call(length, spec["max_length"])) for length in batch["lengths"]]
    targets = credit(configure(advantage=settings), [group(*episodes)])
    return {"penalty": targets.advantage[targets.position == 0]}


KINDS = {
    kind.__name__: kind
    for kind in (loss, kl, rejection, reduction, advantage, token_advantage, step_advantage, shaping)
}


def numbers(result):
    """None, for a dropped group, and "nan" both become NaN."""
    return {name: np.array(np.asarray(value).tolist(), dtype=float) for name, value in result.items()}


def peer(case):
    return numbers(CASES[case]["expected"] if isinstance(case, str) else case["expected"])


# For each case in which a peer is wrong, the right result, worked out without our code.


def cispo_keeps_every_gradient(case, batch):
    spec, mask = case["spec"], batch["mask"]
    weight = np.exp(batch["new"] - batch["rollout"]).clip(1 - spec["eps_low"], 1 + spec["eps_high"])
    divisor = {"token_mean": mask.sum(), "sequence_mean": mask.sum(1, keepdims=True) * len(mask), "none": 1}
    grad = -weight * batch["advantages"] * mask / divisor[spec["aggregation"]]
    return {"grad": grad, "loss": np.sum(grad * batch["new"], axis=() if spec["aggregation"] == "none" else None)}


def kl_divides_by_eligible_tokens(case, batch):
    without, padding = peer("torchrl.grpo.token_mean"), batch["mask"].size / batch["mask"].sum()
    return {name: without[name] + (value - without[name]) * padding for name, value in peer(case).items()}


def masked_tokens_do_not_leak(case, batch):
    grad = peer(case)["grad"] * batch["mask"]
    return {"grad": grad, "loss": np.sum(grad * batch["new"])}


def bounds_test_the_weight(case, batch):
    weight = np.exp(batch["old"] - batch["rollout"])
    return {"mask": batch["mask"] * (case["spec"]["low"] <= weight) * (weight <= case["spec"]["high"])}


def states_are_compared_within_a_task(case, batch):
    returns, rewards = peer(case)["returns"], batch["episode_reward"]
    same_task = batch["group"][:, None] == batch["group"]
    same_state, first = same_task & (batch["state"][:, None] == batch["state"]), same_task & (batch["step"] == 0)
    advantages = rewards - first @ rewards / first.sum(1) + returns - same_state @ returns / same_state.sum(1)
    return {"returns": returns, "advantages": advantages}


def times(factor):
    return lambda case, batch: {name: value * factor(batch) for name, value in peer(case).items()}


def as_in(other):
    return lambda case, batch: peer(other)


RULES = {
    **{f"torchrl.cispo.{name}": cispo_keeps_every_gradient for name in ("token_mean", "prompt_mean", "none")},
    "torchrl.grpo.edge.prompt_mean": times(lambda batch: len(batch["mask"]) / batch["mask"].any(1).sum()),
    "torchrl.kl_to_ref.padded": kl_divides_by_eligible_tokens,
    "torchrl.kl_to_inference.padded": kl_divides_by_eligible_tokens,
    "torchrl.dapo.class": as_in("torchrl.dapo.token_mean"),
    "torchrl.reduce.mean.weighted.all_masked": as_in("torchrl.reduce.mean.all_masked"),
    "torchrl.reduce.mean.weighted.nan_weights": as_in("torchrl.reduce.mean.weighted"),
    "verl.dual_clip.constant.old": times(lambda batch: 1 / batch["mask"].any(1).sum()),
    "verl.reject.token.asymmetric": bounds_test_the_weight,
    "verl.adv.grpo.singleton": times(lambda batch: np.bincount(batch["group"])[batch["group"]] > 1),
    "verl.adv.reinforce_pp.gap.old": as_in("verl.adv.reinforce_pp.gap"),
    "nemo.adv.loo_scaled": as_in("verl.adv.grpo"),
    "roll.topr.token_mean": masked_tokens_do_not_leak,
    "roll.gigpo.shared_states": states_are_compared_within_a_task,
}


def agree(ours, theirs):
    return all(
        ours[name].shape == value.shape and np.allclose(ours[name], value, rtol=1e-6, atol=1e-9, equal_nan=True)
        for name, value in theirs.items()
    )


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    ours = numbers(KINDS[case["kind"]](case["spec"], arrays(case)))
    if "peer_deviates" not in case:
        assert agree(ours, peer(case)), (ours, peer(case))
        return
    assert "raises" in case["expected"] or not agree(ours, peer(case)), case["peer_deviates"]
    assert all(np.isfinite(value).all() for value in ours.values())
    if name in RULES or "BURNISH_VECTORS" not in os.environ:
        right = numbers(RULES[name](case, arrays(case)))
        assert agree(ours, right), (ours, right)
