"""Choosing how to use the machine, and refusing what cannot fit on it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping

import torch

from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Role
from burnish.kernels.choice import BuildFailed, build_kernels, using_kernels
from burnish.kernels.device import Device, choose_device, device_of, free_memory, has_native_bf16, is_out_of_memory
from burnish.kernels.head import KEPT_LOGITS
from burnish.models.files import ModelFiles
from burnish.models.footprint import packed_bytes
from burnish.models.frozen import copy_bytes, frozen_bytes
from burnish.models.lora import Adapters
from burnish.parallel.tensor import count_repeated
from burnish.report.display import Display

log = logging.getLogger("burnish")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WORKING_BYTES = 2**28  # the least for a cache and activations


def choose_hardware(config: Config, display: Display) -> Config:
    device = torch.device(name := choose_device(config.device))
    precision = config.precision if config.precision != "auto" else "bf16" if has_native_bf16(device) else "fp32"
    threads = config.threads or torch.get_num_threads()
    kernels = _choose_kernels(config, device, display)
    return config.model_copy(update={"device": name, "precision": precision, "threads": threads, "kernels": kernels})


def _choose_kernels(config: Config, device: torch.device, display: Display) -> str:
    if config.kernels == "torch":
        return "torch"
    try:
        seconds = build_kernels(device)
    except BuildFailed as error:
        if config.kernels == "native" and not config.resume:  # a stored choice must not strand a run
            raise BurnishError(f"kernels is native, but {error}. Install gcc, or set kernels to torch.") from None
        log.warning("Running on plain torch, which is slower, because %s. Install gcc, or set kernels to torch.", error)
        return "torch"
    if seconds:
        display.say(f"Compiled the CPU kernels in {seconds:.1f} s. That is done once on a machine.")
    if device_of(device).warms_up:
        display.say("The GPU's kernels are compiled and checked first. Torch keeps them, so later runs start sooner.")
    return "native"


@contextlib.contextmanager
def using_hardware(config: Config) -> Iterator[None]:
    before, device = torch.get_num_threads(), torch.device(config.device)
    torch.set_num_threads(config.threads or before)
    try:
        with reporting_out_of_memory(config), using_kernels(device, native=config.kernels == "native"):
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def reporting_out_of_memory(config: Config) -> Iterator[None]:
    """Name the cause where memory runs out and no budget can give way, as when weights load."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BurnishError) or not is_out_of_memory(error):
            raise
        raise BurnishError(
            f"{config.model} ran out of memory on {config.device} ({first_line(error).partition('. ')[0]}). See "
            f"whether another program holds some, or {', or '.join(_ways(config, {}, config.device))}."
        ) from error


def check_memory(
    config: Config, files: ModelFiles, companions: Mapping[Role, ModelFiles] | None = None, neighbours: int = 0
) -> None:
    """Before any weights load. With no companions given, the model is only to be sampled from.

    A rank gives the number of `neighbours` on its machine, itself included. Only ranks can check a running cluster.
    A model that tensor parallelism cannot split, or that cannot take the adapters, is refused here too.
    """
    cluster, device, ranks, here = config.cluster, config.device, 1, 1
    if companions is not None and cluster.has_ranks:
        ranks, device = cluster.learners * cluster.tensor_parallel, "cpu" if offloads(config) else device
        here = (neighbours or ranks) if device_of(device).in_host_memory else 1
    needs = memory_needs(config, files, companions, here, ranks)
    if companions is not None and cluster.has_ranks and cluster.address is not None and not neighbours:
        return
    if sum(needs.values()) > (free := free_memory(torch.device(device))):
        terms = " + ".join(f"{size / 1e9:.1f} for {what}" for what, size in needs.items())
        raise BurnishError(
            f"{config.model} needs {sum(needs.values()) / 1e9:.1f} GB ({terms}), but {free / 1e9:.1f} GB are free on "
            f"{device}. Free some memory, use a larger machine, or {', or '.join(_ways(config, companions, device))}."
        )


def memory_needs(
    config: Config, files: ModelFiles, companions: Mapping[Role, ModelFiles] | None, here: int = 1, ranks: int = 1
) -> dict[str, int]:
    """Bytes, by what they are for, on a device that `here` of the ranks use. The token budgets share what is left."""
    peers = 1 if companions is None else config.cluster.tensor_parallel
    models: dict[Role, ModelFiles] = {"policy": files, **(companions or {})}
    repeated = {role: count_repeated(each.skeleton, peers) for role, each in models.items()}
    if config.lora.rank is None:
        shared, own = _whole_models(config, models, repeated, trains=companions is not None), dict[str, int]()
    else:
        shared, own = _adapted_models(config, models, repeated, trains=companions is not None)
    if here < ranks:
        shared = {f"{here / ranks:.0%} of {what}": size * here // ranks for what, size in shared.items()}
    return shared | {what: here * size for what, size in own.items()} | {"the least working memory": WORKING_BYTES}


def _whole_models(
    config: Config, models: Mapping[Role, ModelFiles], repeated: Mapping[Role, int], trains: bool
) -> dict[str, int]:
    """What a CPU's sampler packs needs no room of its own, since that never exists beside the gradient."""
    dtype, device, network = compute_dtype(config), _computing_device(config), models["policy"].skeleton
    counts = {role: each.count_parameters() + repeated[role] for role, each in models.items()}
    keeps_copies = not (trains and config.cluster.has_ranks)  # Ranks gather a layer at a time instead.
    copies = {role: copy_bytes(each.skeleton, dtype, device) * keeps_copies for role, each in models.items()}
    needs = {"its fp32 weights": 4 * counts.pop("policy")}
    if copies["policy"]:
        needs["their bf16 copy"] = copies["policy"]
    if trains:
        gradient = needs["its fp32 weights"] - sum(4 * x.numel() for x in network.parameters() if not x.requires_grad)
        needs |= {"their gradient": gradient, "Adam's moments": 2 * gradient}
    for role, count in counts.items():
        if role == "critic":
            needs["the critic"] = 16 * count + copies[role]
        elif held_frozen(config, role):
            needs[f"the {role}"] = frozen_bytes(models[role].skeleton, dtype, device) + dtype.itemsize * repeated[role]
        else:
            needs[f"the {role}"] = 4 * count
    return needs


def held_frozen(config: Config, role: Role) -> bool:
    """Return whether a model's own weights are frozen as they load, and so held once, in the type of its products."""
    only_scores = role in ("reference", "teacher")
    return config.lora.rank is not None or (only_scores and _computing_device(config).copies_weights)


def _computing_device(config: Config) -> Device:
    return device_of(choose_device(config.device) if config.device == "auto" else config.device)


def _adapted_models(
    config: Config, models: Mapping[Role, ModelFiles], repeated: Mapping[Role, int], trains: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """What the ranks share out, and what each holds. The reference is the policy's own base."""
    dtype, device, network = compute_dtype(config), _computing_device(config), models["policy"].skeleton
    bases = {
        "its frozen weights" if role == "policy" else f"the {role}": frozen_bytes(each.skeleton, dtype, device)
        + dtype.itemsize * repeated[role]
        for role, each in models.items()
        if role != "reference"
    }
    count = sum(Adapters(models[role], config.lora).count_parameters() for role in models.keys() & {"policy", "critic"})
    own = {"the adapters" + ", their gradient and Adam's moments" * trains: (16 if trains else 4) * count}
    turns = {"the logits kept for the backward pass": 4 * KEPT_LOGITS * network.get_output_embeddings().weight.numel()}
    turns = turns if trains else {}
    if not (config.supervised or config.cluster.samplers) and config.sampler.kind == "embedded":
        turns["the sampler's packed copy"] = packed_bytes(network, dtype, device, config.kernels == "native")
        if trains and config.sampler.fp8 != "off":
            bases["the sampler's rounded base"] = bases["its frozen weights"]
    return bases, own | dict(sorted(turns.items(), key=lambda each: each[1])[-1:])  # they take turns


def _ways(config: Config, companions: Mapping[Role, ModelFiles] | None, device: str) -> list[str]:
    ways, whole = ["choose a smaller model"], config.lora.rank is None
    if companions is not None:
        ways += ["set lora.rank"] * whole + ["set precision to bf16"] * (not whole and config.precision != "bf16")
        ways += ["set loss.kl.coef to 0"] * ("reference" in companions and whole and not config.supervised)
        ways += ["unset critic.model"] * ("critic" in companions)
        ways += ["choose a smaller teacher"] * ("teacher" in companions)
    ways += ["set device to cpu"] * (not device_of(device).in_host_memory)
    return ways + ["add cluster.learners on more devices"] * (companions is not None and config.cluster.has_ranks)


def compute_dtype(config: Config) -> torch.dtype:
    return torch.bfloat16 if config.precision == "bf16" else torch.float32


def offloads(config: Config) -> bool:
    """Whether the learners' state is in host memory, as it must be if they take turns with samplers."""
    return config.cluster.offload or (config.cluster.placement == "together" and config.cluster.samplers > 0)


def round_budget(fitting: float, most: int, digits: int = 1) -> int:
    """Round down to a few binary digits, so that small changes in the free memory choose the same budget."""
    if fitting >= most:
        return most
    budget = max(int(fitting), 1)
    dropped = max(budget.bit_length() - digits, 0)
    return budget >> dropped << dropped
