"""A sampler that is attached to a stand-in engine, and a check of the log-probabilities that it returns."""

import asyncio
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from burnish.core.records import Request, Sampling
from burnish.kinds import validate
from burnish.models.files import ModelFiles
from burnish.runtime.threads import Compute
from tests.support.tiny import BOS, tiny_network
from tests.support.wiring import samplers_of

CONTEXT = [BOS, 40, 41, 42]
NETWORKS = [tiny_network(seed=seed) for seed in (1, 2)]  # neither is the model that an engine starts with
files_of = cache(ModelFiles.open)


def configured(model, **layer):
    return validate({"model": model, "tasks": ["unused"], "reward": "exact", "device": "cpu"} | layer)


def rigged(config, folder, stack):
    files, compute = files_of(config.model), Compute()
    weight_store = samplers_of(config, files).open_weight_store(folder)
    (sampler,) = samplers_of(config, files).open_engines(compute, weight_store, stack)
    sampler.limits = replace(sampler.limits, poll_seconds=0.01)

    async def load(version):
        weights = dict(NETWORKS[version % 2].named_parameters())
        weights = {name: tensor.detach() for name, tensor in weights.items()}
        await sampler.update_weights(
            weight_store.put(weights, version) if config.sampler.transfer != "broadcast" else weights, version
        )

    def ask(max_tokens=8, seed=0, **sampling):
        return asyncio.create_task(sampler.sample(Request(CONTEXT, Sampling(max_tokens, **sampling), seed)))

    def run(main):
        return compute.run(asyncio.wait_for(main, 240))

    return SimpleNamespace(sampler=sampler, load=load, ask=ask, run=run, files=files, weight_store=weight_store)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@torch.no_grad()
def assert_exact(call):
    """Each token has the log-probability that the weights of its version give it."""
    ids, expected = torch.tensor([call.context_ids + call.sampled_ids]), []
    logits = [network(ids).logits[0, len(call.context_ids) - 1 :] / call.sampling.temperature for network in NETWORKS]
    for position, (token, version) in enumerate(zip(call.sampled_ids, call.versions, strict=True)):
        row = logits[version % 2][position]
        expected.append(float(row[token] - (row[call.kept_ids[position]] if call.kept_ids else row).logsumexp(0)))
    assert expected and call.sampler_logp == pytest.approx(expected, abs=1e-4)


def once(rig, **sampling):
    async def main():
        await rig.load(0)
        return await rig.ask(**sampling)

    return rig.run(main())
