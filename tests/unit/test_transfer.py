"""Weights reach a replica exactly, in pieces: over links, or as deltas in files, and again after any failure."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from burnish import BurnishError
from burnish.core.records import Request, Sampling
from burnish.kernels import fp8
from burnish.models.files import ModelFiles
from burnish.models.writing import mapped_weights
from burnish.parallel import pieces
from burnish.runtime.threads import Compute
from burnish.samplers import deltas
from tests.support.ranks import config_of
from tests.support.replicas import as_in_bf16, embedded_replicas
from tests.support.tiny import BOS, save_tiny_model, tiny_network
from tests.support.trainers import assert_identical
from tests.support.wiring import samplers_of

REQUEST = Request([BOS, 40], Sampling(2), 0)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_NUMBERS", 5000)
    monkeypatch.setattr(pieces, "MESSAGE_BYTES", 40_000)
    with ExitStack() as stack:

        def rig(model, count=1, placement="apart", address=None, **settings):
            cluster = {"samplers": count, "placement": placement, "address": address}
            config, compute = config_of(model, tmp_path, cluster=cluster, kernels="torch", **settings), Compute()
            setup = samplers_of(config, ModelFiles.open(model))
            pool, remotes = embedded_replicas(setup, count, tmp_path / "handover", compute, stack)
            return pool, remotes, lambda main: compute.run(asyncio.wait_for(main, 120))

        yield rig


def weights_of(network):
    return {name: weight.detach() for name, weight in network.named_parameters()}


def test_pieces_are_bounded_and_each_number_has_one_owner(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_NUMBERS", 10)
    weights = {"stack": torch.arange(105.0).view(3, 5, 7), "scalar": torch.tensor(2.0), "norm": torch.ones(4)}
    held = pieces.held_pieces(weights)
    assert max(map(torch.numel, held.values())) == 7 and all(at.of(weights[at.name]).equal(held[at]) for at in held)
    owned = pieces.deal([list(held), [piece for piece in held if piece.name == "stack"], []])
    assert list(map(len, owned)) == [10, 7, 0] and {*owned[0], *owned[1]} == set(held)
    for wrong in ([list(held)[1:]], [list(held), [replace(next(iter(held)), sizes=(1, 2, 7))]]):
        with pytest.raises(ValueError, match="pieces of stack overlap, or leave"):
            pieces.deal(wrong)


def test_a_delta_is_a_tenth_and_exact_and_the_whole_weights_follow_a_gap_or_damage(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(deltas, "BLOCK", 2**10)
    shape = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.02}
    network = tiny_network(**shape).bfloat16().float()
    model = save_tiny_model(tmp_path / "model", **shape)
    pool, (first, second), run = rig(model, 2, precision="bf16", sampler={"transfer": "disk"})
    optimiser, weights = torch.optim.Adam(network.parameters(), 1e-6), weights_of(network)

    def written(kind):
        return sum(path.stat().st_size for path in tmp_path.glob(f"handover/*-{kind}/*"))

    async def publish(version):
        await pool.sleep()
        ids = torch.randint(200, (4, 16), generator=torch.Generator().manual_seed(version))
        network(ids, labels=ids).loss.backward()
        optimiser.step()
        before = {name: weight.clone() for name, weight in first.weights().items()}
        await pool.update_weights(weights, version)
        for remote in (first, second):
            assert_identical(remote.weights(), as_in_bf16(weights, "disk"))
        assert not any(before[name].equal(weight) for name, weight in first.weights().items() if "mlp" in name)
        return written("delta"), written("whole")

    async def main():
        whole, _ = await publish(0)
        assert 1 < whole / (2 * network.num_parameters()) < 1.05
        for version in (1, 2):
            delta, again = await publish(version)
            assert 0 < delta < whole / 10 and not again
        await pool.sleep()
        second.die()
        assert (await publish(3))[1] == whole
        first.weights()["model.layers.1.mlp.up_proj.weight"][5, 5] += 1  # Only the checksum can tell.
        assert (await publish(4))[1] == whole
        assert not (await publish(5))[1]

    run(main())


@pytest.mark.slow
def test_a_replica_that_dies_at_any_point_samples_only_from_the_newest_weights(rig, model):
    pool, (remote,), run = rig(model, precision="bf16")
    versions = [weights_of(tiny_network(seed=seed)) for seed in range(1, 7)]

    async def assert_samples_from(version, sampling=None):
        assert set((await (sampling or pool.sample(REQUEST))).versions) == {version}
        assert_identical(remote.weights(), as_in_bf16(versions[version], "broadcast"))

    async def main():
        await pool.update_weights(versions[0], 0)
        remote.die()  # while it samples
        await assert_samples_from(0)
        await pool.sleep()
        remote.die()  # while the learner works
        waiting = asyncio.ensure_future(pool.sample(REQUEST))
        await pool.update_weights(versions[1], 1)
        await assert_samples_from(1, waiting)
        for version, fatal in enumerate((["begin"], ["receive"], ["finish"]), 2):
            remote.before = lambda method, *_, fatal=fatal: method in fatal and (fatal.clear() or remote.die())
            await pool.update_weights(versions[version], version)
            await assert_samples_from(version)
            assert not fatal
        remote.before = lambda method, *_: method == "finish" and remote.die()
        remote.die()
        with pytest.raises(BurnishError, match="The weights did not reach sampler 0"):
            await pool.sample(REQUEST)

    run(main())


def test_rounding_the_matrices_on_the_way_changes_no_bit_of_a_bf16_reply(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # With an address, a link listens where this says, as the ranks do.
    pool, (remote,), run = rig(save_tiny_model(tmp_path / "model", "qwen3"), address="auto", precision="bf16")
    weights = weights_of(tiny_network("qwen3", 1))

    async def main():
        await remote.held._sampler.update_weights(weights, 0)
        unrounded = await pool.sample(REQUEST)
        await pool.update_weights(weights, 1)
        assert not all(weight.equal(weights[name]) for name, weight in remote.weights().items())
        assert (await pool.sample(REQUEST)).sampler_logp == unrounded.sampler_logp

    run(main())


def test_a_replica_that_takes_turns_gets_its_weights_back_and_rounds_them_to_fp8_once(rig, model, tmp_path):
    pool, (remote,), run = rig(model, placement="together", precision="bf16", sampler={"fp8": "tensor"})
    own = mapped_weights(ModelFiles.open(model), tmp_path / "mapped")
    assert_identical(own, weights_of(tiny_network()))

    async def main():
        for version, weights in enumerate((weights_of(tiny_network(seed=1)), own)):
            await pool.update_weights(weights, version)
            assert_identical(remote.weights(), dict(fp8.Rounded(weights, "tensor")))
            await pool.sleep()
            assert not any(map(torch.numel, remote.weights().values()))
        with pytest.raises(BurnishError, match=r"do not fit its model: model\.norm\.weight"):
            await pool.update_weights(own | {"model.norm.weight": torch.ones(3)}, 2)

    run(main())
