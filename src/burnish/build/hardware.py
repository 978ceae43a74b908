"""Choosing how to use the machine, and refusing what cannot fit on it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping

import torch

from burnish.config.schema import Config
from burnish.core.errors import BurnishError
from burnish.core.protocols import Role
from burnish.display.display import Display
from burnish.kernels import compiler, native
from burnish.kernels.machine import free_memory, has_native_bf16, keeping_freed_memory
from burnish.models.files import ModelFiles
from burnish.models.splitting import count_repeated

log = logging.getLogger("burnish")
WORKING_BYTES = 2**28  # the least for a cache and activations


def choose_hardware(config: Config, display: Display) -> Config:
    name = config.device if config.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BurnishError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs. Set device to cpu.")
    precision = config.precision if config.precision != "auto" else "bf16" if has_native_bf16(device) else "fp32"
    threads = config.threads or torch.get_num_threads()
    kernels = _choose_kernels(config, device, display)
    return config.model_copy(update={"device": name, "precision": precision, "threads": threads, "kernels": kernels})


def _choose_kernels(config: Config, device: torch.device, display: Display) -> str:
    if config.kernels == "torch" or device.type == "cuda":
        return "torch" if config.kernels == "torch" else "native"
    try:
        seconds = compiler.build().compile_seconds
    except compiler.BuildFailed as error:
        if config.kernels == "native" and not config.resume:  # a stored choice must not strand a run
            raise BurnishError(f"kernels is native, but {error}. Install gcc, or set kernels to torch.") from None
        log.warning("Running on plain torch, which is slower, because %s. Install gcc, or set kernels to torch.", error)
        return "torch"
    if seconds:
        display.say(f"Compiled the CPU kernels in {seconds:.1f} s. That is done once on a machine.")
    return "native"


@contextlib.contextmanager
def using_hardware(config: Config) -> Iterator[None]:
    before, device = torch.get_num_threads(), torch.device(config.device)
    torch.set_num_threads(config.threads or before)
    try:
        with (
            keeping_freed_memory(),
            native.using(compiler.build() if config.kernels == "native" and device.type == "cpu" else None),
            torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
        ):
            yield
    finally:
        torch.set_num_threads(before)


def check_memory(
    config: Config, files: ModelFiles, companions: Mapping[Role, ModelFiles] | None = None, neighbours: int = 0
) -> None:
    """Before any weights load. With no companions given, the model is only to be sampled from.

    A rank gives the number of `neighbours` on its machine, itself included. Only ranks can check a running cluster.
    A model that tensor parallelism cannot split is refused here too.
    """
    cluster, device, share = config.cluster, config.device, 1.0
    peers = 1 if companions is None else cluster.tensor_parallel
    counts = {
        role: each.count_parameters() + count_repeated(each.skeleton, peers)
        for role, each in {"policy": files, **(companions or {})}.items()
    }
    if companions is not None and cluster.has_ranks:
        if cluster.address is not None and not neighbours:
            return
        ranks, device = cluster.learners * cluster.tensor_parallel, "cpu" if offloads(config) else device
        share = ((neighbours or ranks) if device == "cpu" else 1) / ranks
    weights, ways = 4 * counts["policy"], ["choose a smaller model"]
    needs = {"its fp32 weights": weights}
    if companions is not None:
        needs |= {"their gradient": weights, "Adam's moments": 2 * weights}
        for role in companions:
            needs[f"the {role}"] = (16 if role == "critic" else 4) * counts[role]
            ways.append(
                {"reference": "set loss.kl.coef to 0", "critic": "unset critic.model"}.get(role, "drop the teacher")
            )
    if share < 1:
        needs = {f"{share:.0%} of {what}": int(share * size) for what, size in needs.items()}
    needs["the least working memory"] = WORKING_BYTES
    if sum(needs.values()) > (free := free_memory(torch.device(device))):
        ways += ["set device to cpu"] if device != "cpu" else []
        ways += ["add cluster.learners on more devices"] if companions is not None and cluster.has_ranks else []
        terms = " + ".join(f"{size / 1e9:.1f} for {what}" for what, size in needs.items())
        raise BurnishError(
            f"{config.model} needs {sum(needs.values()) / 1e9:.1f} GB ({terms}), but {free / 1e9:.1f} GB are free on "
            f"{device}. Free some memory, use a larger machine, or {', or '.join(ways)}."
        )


def offloads(config: Config) -> bool:
    """Whether the learners' state is in host memory, as it must be if they take turns with samplers."""
    return config.cluster.offload or (config.cluster.placement == "together" and config.cluster.samplers > 0)


def round_budget(fitting: float, most: int) -> int:
    """Down to a power of two, so that small changes in the free memory choose the same budget."""
    return most if fitting >= most else 1 << (max(int(fitting), 1).bit_length() - 1)
