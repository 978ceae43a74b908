"""Only adapters reach a sampler, and it then gives what peft gives."""

import contextlib

import numpy as np
import pytest

import burnish
from burnish import BurnishError
from burnish.cli.check_engine import plain_logp
from burnish.cli.main import main
from burnish.core.records import Episode, Request, Sampling
from burnish.core.targets import sampled_targets
from burnish.kernels import fp8
from burnish.models.files import ModelFiles
from burnish.runtime.threads import Compute
from burnish.samplers import sglang, vllm
from burnish.samplers.server import EngineNeeds
from tests.support.adapters import by_peft, shake
from tests.support.engines import Sglang, Vllm
from tests.support.ranks import config_of
from tests.support.tiny import BOS, tiny_network
from tests.support.wiring import load_policy, samplers_of, write_adapter

LORA = {"rank": 3}


def assert_follows_each_version(config, folder, before=lambda version: None):
    """Give a sampler several versions of an adapter. An engine gets them through a folder."""
    files, compute, stock = ModelFiles.open(config.model), Compute(), tiny_network().requires_grad_(False)
    for name, weight in stock.named_parameters():
        weight.copy_(
            fp8.rounded(weight, "tensor") if config.sampler.fp8 != "off" and fp8.applies(name, weight) else weight
        )
    policy = load_policy(files, config)

    async def play():
        for version in range(3):
            shake(policy.network, version)
            before(version)
            handed = policy.weights() if embedded else weight_store.put(policy.weights(), version)
            assert len(handed) == 28 and all(".lora_" in name for name in handed)
            await sampler.update_weights(handed, version)
            before(version + 0.5)
            call = await sampler.sample(Request([BOS, 40, 41], Sampling(6), 0))
            await sampler.sleep()
            write_adapter(files, config, policy.weights(), folder / "adapter")
            expected = plain_logp(by_peft(stock, folder / "adapter"), sampled_targets([Episode({}, 0, calls=[call])]))
            np.testing.assert_allclose(call.sampler_logp, expected, atol=1e-4)

    with contextlib.ExitStack() as stack:
        setup, embedded = samplers_of(config, ModelFiles.open(config.model)), config.sampler.kind == "embedded"
        weight_store = None if embedded else setup.open_weight_store(folder / "shelf")
        sampler = setup.open_replica(compute) if embedded else setup.open_engines(compute, weight_store, stack)[0]
        compute.run(play())


@pytest.mark.parametrize(("kernels", "mode"), [("native", "tensor"), ("torch", "off")], indirect=["kernels"])
def test_an_embedded_replica(kernels, model, tmp_path, mode):
    config = config_of(
        model, tmp_path, lora=LORA, sampler={"fp8": mode}, cluster={"samplers": 1, "placement": "together"}
    )
    assert_follows_each_version(config, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "mode"), [(Vllm, "tensor"), (Sglang, "off")])
def test_an_engine_that_sleeps_and_is_restarted(model, tmp_path, kind, mode):
    def before(version):
        if version == 1.5:
            engine.stop()
            engine.start().backed_up = True

    with kind(model, old=True, lora=True) as engine:
        config = config_of(model, tmp_path, lora=LORA, sampler={"kind": kind.kind, "url": engine.url, "fp8": mode})
        together = config.cluster.model_copy(update={"placement": "together"})
        assert_follows_each_version(config.model_copy(update={"cluster": together}), tmp_path, before)
        whole = {"/collective_rpc", "/update_weights_from_disk"}
        assert engine.asleep and len(engine.adapters) == 1
        assert sum(route in whole for route in engine.routes()) == (0 if mode == "off" else 2)  # once in each life


@pytest.mark.slow
def test_training_against_an_engine(settings, monkeypatch):
    monkeypatch.setattr("burnish.samplers.check.REPLIES", 1)
    rollout = {"groups": 1, "group_size": 6, "max_tokens": 6}
    with Vllm(settings["model"], lora=True) as engine:
        run = burnish.train(
            **settings | {"steps": 2, "rollout": rollout}, lora=LORA, sampler={"kind": "vllm", "url": engine.url}
        )
    assert all(row["drift"] < 1e-4 < row["grad_norm"] for row in run.metrics())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "blind", "words"), [(1, 0, "ok  weight change"), (0, 0, "--enable-lora"), (1, 1, "old")]
)
def test_check_engine(model, tmp_path, capsys, monkeypatch, lora, blind, words):
    async def load_nothing(self, body):
        self.adapters[body["lora_name"]] = self.network

    monkeypatch.setattr("burnish.cli.check_engine.LONG_REPLY", 40)
    monkeypatch.setattr("burnish.samplers.check.REPLIES", 2)
    if blind:
        monkeypatch.setattr(Sglang, "_load_lora_adapter", load_nothing)
    with Sglang(model, old=True, lora=lora) as engine:
        flags = ["--sampler.kind", "sglang", "--sampler.url", engine.url, "--precision", "fp32", "--lora.rank", "3"]
        status = main(["check-engine", model, *flags, "--out", str(tmp_path)])
    shown = capsys.readouterr()
    assert status == (2 if blind or not lora else 0) and words in (shown.err if status else shown.out)


def test_how_engines_are_started_and_what_is_refused(model, tmp_path):
    needs, server = EngineNeeds("bfloat16", None, False, False, True, 12, ("q_proj", "v_proj")), vllm.Vllm(adapts=True)
    assert " ".join(server.arguments("m", needs)).endswith("--enable-lora --max-lora-rank 16")
    assert server.environment(tmp_path)["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    ending = "--max-lora-rank 12 --lora-target-modules q_proj v_proj --enable-weights-cpu-backup"
    assert " ".join(sglang.Sglang(adapts=True).arguments("m", needs)).endswith(ending)
    config = config_of(model, tmp_path, lora=LORA, sampler={"kind": "sglang", "transfer": "broadcast"})
    files = ModelFiles.open(model)
    with pytest.raises(BurnishError, match=r"adapters from a folder.*Unset sampler\.transfer"):
        samplers_of(config, files).open_engines(
            Compute(), samplers_of(config, files).open_weight_store(tmp_path), contextlib.ExitStack()
        )
