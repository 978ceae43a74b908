"""Each kernel stands alone: it is checked before the first step, and one that fails gives way and names the cause."""

import sys

import pytest
import torch

import burnish
from burnish.kernels import cuda
from burnish.kernels.cuda import nf4
from burnish.kernels.cuda.catalogue import compiled_kernels, library_kernels
from burnish.kernels.cuda.checked import Checked
from burnish.kernels.cuda.graphs import Graphs
from burnish.kernels.device import bytes_in_use
from burnish.models import loading
from burnish.models.files import ModelFiles
from tests.support.gpu import (
    FP32,
    GPU,
    STRICT,
    fresh_kernel_set,
    hashed,
    network_of,
    policy_of,
    quick,
    saved_model,
    shared_kernel_set,
    strict_only,
)
from tests.support.numeric import engine, requests, sample
from tests.support.sampling import PROMPTS, assert_sampled_from

pytestmark = pytest.mark.falls_back
# A run of the model below never calls these. They are for 8-bit moments, a base in nf4 and recurrent layers.
UNCALLED = {"the fused 8-bit Adam", "the fused convolution", "flash-linear-attention", "the recurrent decoding"}
UNCALLED |= {each.name for each in nf4.checked_kernels()}
NAMES = [each.name for each in library_kernels() + compiled_kernels() if each.name not in UNCALLED]


def too_large(*_, **__):
    raise RuntimeError("out of resource: shared memory, Required: 148992\nand much more")


def broken(monkeypatch, names, form=too_large):
    """Have the next run take a set in which some kernels have only this form. The others are checked once a process."""
    kernels = fresh_kernel_set(True)
    for kernel, checked in kernels.tuned.items():
        if checked.name in names:
            checked.forms = [form]
        elif kernel in shared_kernel_set(True).tuned:
            checked.chosen = shared_kernel_set(True).tuned[kernel].chosen
    monkeypatch.setattr(cuda, "kernel_set", lambda _: kernels)
    return kernels


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if "runs without" in record.getMessage()]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A model that calls every kernel: one layer is dense, and the other has experts."""
    return saved_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", mlp_only_layers=[0])


@pytest.mark.parametrize("name", NAMES)
def test_one_that_does_not_build_falls_back_alone_before_the_first_step(experts, tmp_path, monkeypatch, caplog, name):
    kernels, early = broken(monkeypatch, [name]), []
    settings = quick(experts, tmp_path, steps=1)
    settings["reward"] = lambda reply, task: early.append(warnings_of(caplog)) or hashed(reply, task)
    (row,) = burnish.train(**settings).metrics()
    expected = f"without {name}, and so more slowly, because of this: RuntimeError: out of resource: shared memory"
    # The one product that torch waits for cannot be part of a graph.
    also = ["CUDA graphs"] * (name == "the experts' grouped products")
    assert expected in early[0][0] and len(early[0]) == 1 + len(also) and warnings_of(caplog) == early[0]
    assert [each.name for each in kernels.tuned.values() if each.fell_back] == [name]
    assert all(each.chosen for each in kernels.tuned.values() if each.name in NAMES)
    assert row["drift"] < 0.05 and row["grad_norm"] > 0


def test_no_kernel_is_first_checked_during_a_step(experts, tmp_path, monkeypatch):
    checks, choose, at_first_reward = [], Checked._choose, []
    monkeypatch.setattr(Checked, "_choose", lambda self, given: checks.append(self.name) or choose(self, given))
    settings = quick(experts, tmp_path, steps=1, method="ppo", loss={"kl": {"coef": 0.1}}, lora={"rank": 2})
    sample_ = burnish.samplers.embedded.EmbeddedSampler.sample

    async def noting(sampler, request):
        at_first_reward.append(len(checks))
        return await sample_(sampler, request)

    monkeypatch.setattr(burnish.samplers.embedded.EmbeddedSampler, "sample", noting)
    burnish.train(**settings, learner={"recompute": True})
    assert at_first_reward[0] == len(checks) and set(checks) == set(NAMES)


def off_by_a_little(form):
    return lambda *arguments: 1.05 * form(*arguments)


def wrong_gradient(form):
    def wrong(*arguments):
        output = form(*arguments)
        return output.detach() + 0.5 * (output - output.detach())

    return wrong


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("paged attention for decoding", off_by_a_little),
        ("FlexAttention", wrong_gradient),
        ("the fused norm", wrong_gradient),
        ("the fused SwiGLU", lambda form: lambda x: form(x) * torch.nan),
    ],
)
def test_one_that_gives_a_wrong_result_or_gradient_is_not_used(tmp_path, monkeypatch, caplog, name, spoil):
    twin = next(kernel.twin for kernel, each in fresh_kernel_set(True).tuned.items() if each.name == name)
    broken(monkeypatch, [name], spoil(twin))
    (row,) = burnish.train(**quick(saved_model(tmp_path / "model"), tmp_path, steps=1)).metrics()
    (said,) = warnings_of(caplog)
    assert f"without {name}" in said and "differs from plain torch" in said and row["drift"] < 0.02


def test_smaller_tiles_are_tried_before_the_twin(monkeypatch, caplog):
    kernels = broken(monkeypatch, [])
    decoding = next(each for each in kernels.tuned.values() if each.name == "paged attention for decoding")
    decoding.forms, decoding.chosen = [too_large, decoding.forms[1]], {}
    with cuda.using(GPU, kernels):
        sample(engine(policy_of()), requests(PROMPTS[:1], max_tokens=2))
    assert list(decoding.chosen.values()) == decoding.forms[1:] and not warnings_of(caplog)


def test_without_the_paged_kernel_graphs_go_on_and_are_recorded_again_when_the_pool_moves(monkeypatch, caplog):
    with cuda.using(GPU, broken(monkeypatch, ["paged attention for decoding"])):
        sampler = engine(policy_of("llama", FP32))
        for prompts in (PROMPTS[:2], PROMPTS[1:]):
            assert_sampled_from(network_of("llama"), sample(sampler, requests(prompts, max_tokens=4)))
            sampler.sleep()
    assert sampler._decoder._graphs._graphs and len(warnings_of(caplog)) == 1


def test_a_model_that_waits_for_the_device_runs_without_graphs(monkeypatch, caplog):
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    with cuda.using(GPU, broken(monkeypatch, [])):
        calls = sample(engine(policy_of("llama", FP32, **dynamic)), requests(PROMPTS[:2], max_tokens=4))
    assert_sampled_from(network_of("llama", **dynamic), calls)
    (said,) = warnings_of(caplog)
    assert "without CUDA graphs" in said and "synchroniz" in said


def test_a_graph_that_replays_wrongly_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    graphs, ones = Graphs(lambda x: x + 1234), torch.ones(2, device=GPU)
    assert graphs([ones]).tolist() == [1235] * 2 and "without CUDA graphs" in warnings_of(caplog)[0]


def test_with_no_triton_only_what_needs_it_falls_back(tmp_path, monkeypatch, caplog):
    for module in ("paged_kernels", "grouped_kernels"):
        monkeypatch.setitem(sys.modules, f"burnish.kernels.cuda.{module}", None)
    paged = ["paged attention for decoding", "paged attention for prefixes"]
    kernels = broken(monkeypatch, [])
    for checked in (each for each in kernels.tuned.values() if each.name in paged):
        checked.chosen = {}
    burnish.train(**quick(saved_model(tmp_path / "model"), tmp_path, steps=1))
    assert [each.name for each in kernels.tuned.values() if each.fell_back] == paged
    assert all("ModuleNotFoundError" in said for said in warnings_of(caplog))


def test_plain_torch_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Graphs, "_record", too_large)
    monkeypatch.setattr(torch, "compile", too_large)
    names = []
    monkeypatch.setattr(cuda, "compiled_kernels", lambda: names.append("compiled"))
    (row,) = burnish.train(**quick(saved_model(tmp_path / "model"), tmp_path, steps=1), kernels="torch").metrics()
    assert row["drift"] < 0.02 and not names


def out_of_memory(*_, **__):
    torch.empty(2**45, device=GPU)


@pytest.mark.parametrize("where", ["loading", "a check"])
def test_running_out_of_memory_is_reported_as_that(tmp_path, monkeypatch, caplog, where):
    settings = quick(saved_model(tmp_path / "model"), tmp_path)
    if where == "loading":
        monkeypatch.setattr(loading, "intercepting", lambda kind, _, own=loading.intercepting: own(kind, out_of_memory))
    else:
        broken(monkeypatch, ["the fused softmax's gradient"], out_of_memory)
    with pytest.raises(burnish.BurnishError, match=r"ran out of memory on cuda \(CUDA out of memory\).*lora.rank"):
        burnish.train(**settings)
    assert not warnings_of(caplog)


@strict_only
def test_a_card_that_fills_up_while_sampling_loses_no_reply(tmp_path, monkeypatch, caplog):
    from strict_cuda import memory

    with cuda.using(GPU, broken(monkeypatch, [])):
        sampler, asked = engine(policy_of("llama", FP32)), requests([[7], [8]], max_tokens=4000)
        sampler.warm_up()
        sampler.burst, sampler.stops = 2, type(sampler.stops)(range(0, 300, 3), str)
        expected = [call.sampled_ids for call in sample(sampler, asked)]
        sampler.sleep()
        monkeypatch.setattr(memory.capacity, "value", memory.used.value + 3 * 10**6)  # The pool would take 6.2 MB.
        assert [call.sampled_ids for call in sample(sampler, asked)] == expected
    assert "ran out of memory" in caplog.text


def test_weights_reach_the_card_with_no_whole_copy_on_the_host(tmp_path, monkeypatch):
    files = ModelFiles.open(
        saved_model(tmp_path / "model", num_hidden_layers=12, hidden_size=512, intermediate_size=2048)
    )
    network_of(num_hidden_layers=12, hidden_size=512, intermediate_size=2048).bfloat16().save_pretrained(files.name)
    files.load_network(GPU)  # CUDA's context and modules take host memory once.
    held, own = [], loading.intercepting

    def on_host():
        return bytes_in_use() - torch.cuda.memory_allocated() * STRICT  # The strict device's memory is the host's.

    monkeypatch.setattr(
        loading, "intercepting", lambda kind, place: own(kind, lambda *x: held.append(on_host()) or place(*x))
    )
    before, network = on_host(), files.load_network(GPU)
    assert all(tensor.is_cuda for tensor in (*network.parameters(), *network.buffers()))
    assert len(held) > 100 and max(held) - before < 0.15 * 4 * files.count_parameters()
