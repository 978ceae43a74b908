"""Planning how a language model's run uses its machines, and refusing a run that cannot fit in their memory."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from burnish.cluster.remote import Spawn
from burnish.cluster.setup import open_cluster
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Role
from burnish.core.settings import ClusterSettings
from burnish.kernels.device import (
    device_of,
    free_memory,
    is_out_of_memory,
)
from burnish.kernels.plan import Plan, choose_plan, using_plan
from burnish.language.config import LanguageConfig
from burnish.language.model import OpenModel
from burnish.learner.moments import check_offload, moment_bytes
from burnish.models.files import ModelFiles
from burnish.models.footprint import packed_bytes
from burnish.models.frozen import copy_bytes, frozen_bytes
from burnish.models.lora import Adapters, adapts_experts
from burnish.models.setup import ModelLoader
from burnish.parallel.layout import adapters_of_a_rank, check_layout
from burnish.parallel.tensor import count_repeated
from burnish.report.display import Display
from burnish.runtime.jobs import cores

WORKING_BYTES = 2**28  # the least for a cache and activations


@contextlib.contextmanager
def machines(
    config: LanguageConfig, model: OpenModel, display: Display, must_fit: bool = True
) -> Iterator[tuple[Plan, Spawn | None]]:
    """Choose a plan and put it to use. Yield it, with the function that starts its processes if it has any."""
    asked, learns = config.cluster, model.companions is not None
    check = partial(check_memory, config.without_inputs(), files=model.files, companions=model.companions)
    if not (asked.used if learns else asked.samplers or asked.env_workers or asked.address):
        plan = plan_one_process(config, display)
        if must_fit:
            check(plan)
        with reporting_out_of_memory(config, plan), using_plan(plan):
            yield plan, None
        return

    def needs(plan: Plan) -> tuple[int, int]:
        ranks = plan.cluster.world_size if learns and plan.has_ranks else 0
        return ranks, 0 if config.sampler.url else plan.cluster.samplers

    choose = partial(_plan_cluster, config.without_inputs(), check, learns)
    with open_cluster(asked, config.device, choose, config.rollout.stall_minutes, needs) as (plan, spawn):
        has_ranks = learns and plan.has_ranks
        has_a_model = not plan.cluster.samplers or (learns and not has_ranks)
        computes = has_a_model and not (plan.traits.takes_gpu and has_ranks)
        with reporting_out_of_memory(config, plan), using_plan(plan) if computes else contextlib.nullcontext():
            yield plan, spawn


def plan_one_process(config: LanguageConfig, display: Display) -> Plan:
    """Return the plan of a run that stays in this process."""
    # A resumed run's kernels were chosen on some machine, and must not strand it on one that cannot build them.
    kernels = "auto" if config.resume and config.kernels == "native" else config.kernels
    return choose_plan(config.device, config.precision, config.threads, kernels, display.say)


def _plan_cluster(config: LanguageConfig, check: Callable[[Plan], None], learns: bool, asked: ClusterSettings) -> Plan:
    """Return a checked plan for a cluster. It has sampler replicas wherever the main process could not sample."""
    plan, cluster = plan_one_process(config, Display(quiet=True)), asked
    on_gpu = plan.traits.takes_gpu
    if not asked.samplers and (asked.env_workers or (not config.sampler.url and (on_gpu or not learns))):
        if learns and on_gpu and not config.sampler.url:
            cluster = asked.model_copy(update={"placement": "together", "samplers": asked.world_size})
        else:
            cluster = asked.model_copy(update={"samplers": 1})
    if config.sampler.transfer == "broadcast" and config.sampler.kind != "embedded":
        _check_broadcast(config, cluster, on_gpu, learns)
    if config.threads is None and cluster.address is None:  # The processes share this machine's cores.
        learners, samplers = cluster.world_size if learns else 0, max(cluster.samplers, 1)
        at_once = config.rollout.max_lag and cluster.placement == "apart"
        busy = learners + samplers if at_once else max(learners, samplers)
        plan = replace(plan, threads=max(min(cores(), plan.threads) // busy, 1))
    check(plan := replace(plan, cluster=cluster))
    return plan


def _check_broadcast(config: LanguageConfig, cluster: ClusterSettings, on_gpu: bool, learns: bool) -> None:
    if on_gpu and (cluster.takes_turns or not learns):
        raise BurnishError(
            "A broadcast leaves from a learner, on a GPU that is not the engine's. Unset sampler.transfer or, in "
            'training, set cluster.samplers or sampler.url with cluster.placement at "apart".'
        )
    if cluster.address and cluster.samplers and not config.sampler.url:
        raise BurnishError(
            "An engine that burnish starts listens only on loopback, where a learner on another node cannot reach it. "
            "Start the engines yourself and set sampler.url, or unset sampler.transfer."
        )


@contextlib.contextmanager
def reporting_out_of_memory(config: LanguageConfig, plan: Plan) -> Iterator[None]:
    """Name the cause where memory runs out and no budget can give way, as when weights load."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BurnishError) or not is_out_of_memory(error):
            raise
        raise BurnishError(
            f"{config.model} ran out of memory on {plan.device} ({first_line(error).partition('. ')[0]}). See "
            f"whether another program holds some, or {_ways_to_fit(config, plan, {}, plan.device)}."
        ) from error


def check_memory(
    config: LanguageConfig,
    plan: Plan,
    files: ModelFiles,
    companions: Mapping[Role, ModelFiles] | None = None,
    neighbours: int = 0,
) -> None:
    """Refuse a run that cannot fit, before any weights load. With `companions` None, the model is only sampled from.

    A rank gives the number of `neighbours` on its machine, itself included. Only ranks can check a running cluster.
    A model that the cluster's axes cannot split, or that cannot take the adapters, is refused here too.
    """
    device, ranks, here = plan.device, 1, 1
    on_ranks = companions is not None and plan.cluster.has_ranks
    if companions is not None:
        check_offload(config.optim, [], device, plan.has_ranks)
    if on_ranks:
        check_layout([each.skeleton for each in (files, *(companions or {}).values())], plan.cluster)
        ranks, device = plan.cluster.world_size, torch.device("cpu") if plan.offloads else device
        here = (neighbours or ranks) if device_of(device).in_host_memory else 1
    needs = memory_needs(config, plan, files, companions, here, ranks)
    if on_ranks and plan.cluster.address is not None and not neighbours:
        return
    if sum(needs.values()) > (free := free_memory(device)):
        terms = " + ".join(f"{size / 1e9:.1f} for {what}" for what, size in needs.items())
        if companions is not None and adapts_experts(files, config.lora):
            terms += "; with lora.experts set to false, the adapters would be far smaller"
        raise BurnishError(
            f"{config.model} needs {sum(needs.values()) / 1e9:.1f} GB ({terms}), but {free / 1e9:.1f} GB are free on "
            f"{device}. Free some memory, use a larger machine, or {_ways_to_fit(config, plan, companions, device)}."
        )


def memory_needs(
    config: LanguageConfig,
    plan: Plan,
    files: ModelFiles,
    companions: Mapping[Role, ModelFiles] | None,
    here: int = 1,
    ranks: int = 1,
) -> dict[str, int]:
    """Return the bytes needed, by what they are for, on a device that `here` of the ranks use."""
    peers, dealt = 1 if companions is None else plan.cluster.mesh_shape["tensor"], plan.cluster.deals_experts
    models: dict[Role, ModelFiles] = {"policy": files, **(companions or {})}
    repeated = {role: count_repeated(each.skeleton, peers, dealt) for role, each in models.items()}
    if config.lora.rank is None:
        shared, own = _whole_models(config, plan, models, repeated, trains=companions is not None), dict[str, int]()
    else:
        shared, own = _adapted_models(config, plan, models, repeated, trains=companions is not None)
    if here < ranks:
        shared = {f"{here / ranks:.0%} of {what}": size * here // ranks for what, size in shared.items()}
    return shared | {what: here * size for what, size in own.items()} | {"the least working memory": WORKING_BYTES}


def _whole_models(
    config: LanguageConfig, plan: Plan, models: Mapping[Role, ModelFiles], repeated: Mapping[Role, int], trains: bool
) -> dict[str, int]:
    """Return the needs of a run with no adapters. A CPU sampler's packed weights never exist beside the gradient."""
    dtype, device, network = plan.dtype, plan.traits, models["policy"].skeleton
    counts = {role: each.count_parameters() + repeated[role] for role, each in models.items()}
    keeps_copies = not (trains and plan.cluster.has_ranks)  # Ranks gather a layer at a time instead.
    copies = {role: copy_bytes(each.skeleton, dtype, device) * keeps_copies for role, each in models.items()}

    def moments(role: Role, count: int) -> int:
        """Return the size of the moments of `count` trained weights, among which are any that ranks repeat."""
        trained = [weight for weight in models[role].skeleton.parameters() if weight.requires_grad]
        return moment_bytes(trained, config.optim).device * count // sum(weight.numel() for weight in trained)

    needs = {"its fp32 weights": 4 * counts.pop("policy")}
    if copies["policy"]:
        needs[f"their {plan.precision} copy"] = copies["policy"]
    if trains:
        gradient = needs["its fp32 weights"] - sum(4 * x.numel() for x in network.parameters() if not x.requires_grad)
        needs |= {"their gradient": gradient, "Adam's moments": moments("policy", gradient // 4)}
    for role, count in counts.items():
        if role == "critic":
            needs["the critic"] = 8 * count + moments(role, count) + copies[role]
        elif ModelLoader(plan, config.lora).is_frozen(role):
            needs[f"the {role}"] = _frozen_bytes(models[role], plan) + dtype.itemsize * repeated[role]
        else:
            needs[f"the {role}"] = 4 * count
    return needs


def _adapted_models(
    config: LanguageConfig, plan: Plan, models: Mapping[Role, ModelFiles], repeated: Mapping[Role, int], trains: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the needs of a LoRA run: those that the ranks share out, and those that each has in full."""
    dtype, device, network = plan.dtype, plan.traits, models["policy"].skeleton
    bases = {
        "its frozen weights" if role == "policy" else f"the {role}": _frozen_bytes(each, plan)
        + dtype.itemsize * repeated[role]
        for role, each in models.items()
        if role != "reference"  # That is the policy's own base.
    }
    adapters = [Adapters(models[role], config.lora) for role in models.keys() & {"policy", "critic"}]
    count = sum(adapters_of_a_rank(each.shapes, plan.cluster if trains else ClusterSettings()) for each in adapters)
    own = {"the adapters, their gradient and Adam's moments": 16 * count} if trains else {"the adapters": 4 * count}
    if "reference" in models and models["policy"].trains_adapter:
        own["the reference's adapters"] = 4 * Adapters(models["policy"], config.lora).count_parameters()
    if not (config.supervised or plan.cluster.samplers) and config.sampler.kind == "embedded":
        native, nf4 = plan.kernels == "native", models["policy"].nf4_weights
        own["the sampler's packed copy"] = packed_bytes(network, dtype, device, native, nf4)
        if trains and config.sampler.fp8 != "off":
            bases["the sampler's rounded base"] = bases["its frozen weights"]
    if models["policy"].nf4_weights:  # Each rank holds such a base whole.
        own = {"its frozen weights": bases.pop("its frozen weights")} | own
    return bases, {what: size for what, size in own.items() if size}  # A GPU packs nothing.


def _frozen_bytes(files: ModelFiles, plan: Plan) -> int:
    return frozen_bytes(files.skeleton, plan.dtype, plan.traits, files.nf4_weights)


def _ways_to_fit(
    config: LanguageConfig, plan: Plan, companions: Mapping[Role, ModelFiles] | None, device: torch.device
) -> str:
    """Return the changes of settings that would make a run need less memory, as a list in words."""
    learns, roles, has_lora = companions is not None, companions or {}, config.lora.rank is not None
    cluster = config.cluster
    splits_weights = cluster.mesh_shape["tensor"] * cluster.mesh_shape["pipeline"] > 1 or cluster.deals_experts
    bars_nf4 = config.sampler.fp8 != "off" or splits_weights or cluster.offload
    ways = {
        "choose a smaller model": True,
        "set lora.rank": learns and not has_lora,
        "set precision to bf16": learns and has_lora and plan.precision == "fp32",
        "set lora.base to nf4": learns and has_lora and not config.lora.base and not bars_nf4,
        "set loss.kl.coef to 0": "reference" in roles and not has_lora and not config.supervised,
        "unset critic.model": "critic" in roles,
        "choose a smaller teacher": "teacher" in roles,
        "set device to cpu": not device_of(device).in_host_memory,
        "add cluster.learners on more devices": learns and plan.cluster.has_ranks,
    }
    return ", or ".join(way for way, helps in ways.items() if helps)
