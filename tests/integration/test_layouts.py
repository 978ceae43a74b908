"""The planner for several cards chooses a layout that the run accepts, and traces what each rank holds and sends."""

import json
import re
from dataclasses import replace

import pytest
import torch

from burnish import BurnishError
from burnish.cli.check_memory import open_shapes
from burnish.config.stored import to_toml
from burnish.core.settings import AXIS_SETTINGS, ClusterSettings
from burnish.kernels.plan import Plan
from burnish.language import plan
from burnish.language.config import LanguageConfig, TrainerConfig
from burnish.language.layouts import ClusterJob, RankLayout, choose_layout, engines_of, with_layout
from burnish.language.trace import trace_rank
from tests.support.runs import command

NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads moe_intermediate_size"
SHAPES = {
    "32B": (5120, 25600, 64, 64, 8),
    "30B-A3B": (2048, 6144, 48, 32, 4, 768),
    "235B-A22B": (4096, 12288, 94, 64, 4, 1536),
    "shallow": (2048, 6144, 2, 32, 4, 768),
}
STEP = {"groups": 64, "max_tokens": 4096}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Return folders that hold only the config.json of a Qwen3."""
    folders = {name: tmp_path_factory.mktemp("shape") for name in SHAPES}
    for name, sizes in SHAPES.items():
        own = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8} if sizes[5:] else {}
        common = {"model_type": "qwen3", "head_dim": 128, "vocab_size": 8192 if name == "shallow" else 151936}
        config = common | own | dict(zip(NAMES.split(), sizes, strict=False))
        (folders[name] / "config.json").write_text(json.dumps(config))
    return folders


def job_of(folder, gpus, rollout=STEP, **cluster):
    config, files, others = open_shapes(TrainerConfig(model=folder, rollout=rollout, cluster={"gpus": gpus, **cluster}))
    return ClusterJob.of(config, files, others, offloads=False)


@pytest.mark.slow
def test_a_config_is_enough_to_propose_and_trace_a_layout(shapes, capsys):
    assert (
        command("check", shapes["30B-A3B"], "--gpu", "8xH100", "--rollout.groups", 64, "--rollout.max-tokens", 4096)
        == 0
    )
    text = capsys.readouterr().out
    assert "30,532,122,624 parameters" in text and "cluster.learners = 8, cluster.expert_parallel = 4\n" in text
    weights, total = (float(re.search(rf"{row} +(\S+)", text)[1]) for row in ("its shard of the weights", "in all"))
    assert weights == pytest.approx(4 * 30.53 / 8, abs=0.1)
    # Beside the shard there are the two ends with their gradient, the layers' inputs, and less than as much again.
    least = 0.75 + 4 * weights + (8 * 2 * 151936 * 2048 + 48 * 4296 * 2048 * 4) / 1e9
    assert least < total < least + 4
    assert "engine takes 1 more card," in text
    assert command("check", shapes["32B"], "--gpu", "2x80GB") == 2
    assert "No layout of" in capsys.readouterr().err


@pytest.mark.slow
def test_the_worked_plans_of_the_other_two_models(shapes):
    for name, gpus, axes, moments_and_cards in [
        ("32B", "8xH100", {"learners": 4, "pipeline_parallel": 2}, ("8bit", 2)),
        (
            "235B-A22B",
            "64xH100",
            {"learners": 4, "context_parallel": 2, "pipeline_parallel": 8, "expert_parallel": 8},
            ("fp32", 8),
        ),
    ]:
        layout = choose_layout(job := job_of(shapes[name], gpus))
        assert (layout.axes, layout.moments, engines_of(job).cards) == (axes, *moments_and_cards)


@pytest.mark.slow
def test_traced_memory_falls_as_each_axis_says(shapes):
    job = job_of(shapes["shallow"], "2xH100", {"groups": 1, "group_size": 1, "max_tokens": 32568})
    sizes = job.sizes["policy"]

    def traced(**axes):
        cluster = ClusterSettings(**dict.fromkeys(AXIS_SETTINGS, 1) | axes)
        layout = RankLayout(job, cluster, "fp32")
        trace = trace_rank(layout, layout.cuts[0])
        assert trace.weights + trace.gradient + trace.moments == pytest.approx(
            layout.shard("policy", layout.cuts[0]), rel=0.01
        )
        return trace

    data, experts = traced(learners=2), traced(learners=2, expert_parallel=2)
    context, pipeline = traced(context_parallel=2), traced(pipeline_parallel=2)
    assert data.weights == pytest.approx(4 * job.models["policy"].count_parameters() / 2, rel=0.01)
    assert data.sent["summing gradients"] == pytest.approx(data.weights, rel=0.01)
    assert experts.sent["summing gradients"] == pytest.approx(data.sent["summing gradients"] - 4 * sizes.experts)
    assert experts.sent["exchanging tokens"] == pytest.approx(2 * 4 * 32768 * 8 * 2048 * 2 / 2, rel=0.01)
    assert context.working < 0.65 * data.working and pipeline.working < 0.75 * data.working
    assert traced(tensor_parallel=2, expert_parallel=2).working < 0.65 * experts.working
    assert pipeline.layers == 1 and pipeline.sent["between stages"] == 32768 * 2048 * 4


def test_a_run_keeps_the_axes_that_are_set_and_stores_the_others(shapes):
    job, said = (
        job_of(shapes["32B"], "32xH100", tensor_parallel=2, pipeline_parallel=1, context_parallel=1, samplers=1),
        [],
    )
    chosen = with_layout(job.config, job.models["policy"], {}, said.append)
    assert said == ["The layout for 32xH100 is cluster.learners = 16, cluster.tensor_parallel = 2."]
    assert "learners = 16" in to_toml(chosen) and chosen.optim.moments == "fp32"
    assert with_layout(chosen, None, {}, said.append) is chosen
    for axes, refusal in [
        ({"tensor_parallel": 16}, "does not divide num_key_value_heads"),
        ({"expert_parallel": 2}, "model is dense"),
        ({"learners": 3}, "no layout of that many has cluster.learners = 3"),
    ]:
        config = job.config.model_copy(update={"cluster": ClusterSettings(gpus="32xH100", **axes)})
        with pytest.raises(BurnishError, match=refusal):
            choose_layout(replace(job, config=config))


def test_ranks_that_learn_from_rows_get_no_samplers_on_their_gpus(monkeypatch):
    monkeypatch.setattr(plan, "plan_one_process", lambda *_: Plan(torch.device("cuda"), "bf16", 1, "native"))
    for settings, samplers in [({"method": "sft"}, 0), ({"reward": "math"}, 2)]:
        config = LanguageConfig(model="any", tasks="rows.jsonl", cluster={"learners": 2}, **settings)
        assert plan._plan_cluster(config, lambda planned: planned, True, config.cluster).cluster.samplers == samplers
