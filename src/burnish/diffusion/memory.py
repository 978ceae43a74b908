"""What a run must hold before any activation, from the configs alone."""

import torch

from burnish.core.errors import BurnishError
from burnish.diffusion.files import PipelineFiles
from burnish.diffusion.model import adapt
from burnish.diffusion.settings import RankSettings
from burnish.kernels.device import device_of, free_memory
from burnish.models.settings import LoraSettings


def needs(
    files: PipelineFiles, lora: LoraSettings, dtype: torch.dtype, training: bool, anchored: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Bytes by their use: those that are shared out among the ranks, and those of which each has a copy."""
    networks = files.skeletons()
    counts = {name: network.num_parameters() for name, network in networks.items()}
    sharded = {name: dtype.itemsize * counts.pop(name) for name in files.family.transformers}
    trained = networks[files.trained].num_parameters()
    if lora.rank:
        adapt(networks[files.trained], lora)
        sharded["the adapters and their optimiser"] = 16 * (networks[files.trained].num_parameters() - trained)
    else:
        sharded[files.trained] = 4 * trained
        sharded |= {"its gradient and Adam's moments": 12 * trained} if training else {}
        sharded |= {"the anchor's copy": 4 * trained} if anchored else {}
    return sharded, {name: dtype.itemsize * count for name, count in counts.items()}


def check_memory(name: str, sharded: dict[str, int], copied: dict[str, int], ranks: RankSettings, device: str) -> None:
    """On this machine: its host memory if all is kept there, and otherwise one GPU's."""
    on_host = device_of(device).in_host_memory or ranks.offload
    sizes = {what: size / (1 if on_host else ranks.learners) for what, size in sharded.items()}
    sizes |= {what: size * (ranks.learners if on_host else 1) for what, size in copied.items()}
    free = free_memory(torch.device("cpu" if on_host else device))
    if (total := sum(sizes.values())) > free:
        terms = " + ".join(f"{size / 1e9:.1f} for {what}" for what, size in sizes.items())
        ways = "use a larger machine" if on_host else "raise cluster.learners, set cluster.offload"
        raise BurnishError(
            f"{name} needs {total / 1e9:.1f} GB before any activation ({terms}), but {free / 1e9:.1f} GB are free on "
            f"{'the host' if on_host else 'each GPU'}. Choose a smaller model, {ways}, or use lora.rank and bf16."
        )
