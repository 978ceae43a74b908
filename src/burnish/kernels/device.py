"""What differs between a CPU and a GPU, as facts that other packages read in place of asking which one they have."""

from dataclasses import dataclass

import torch

from burnish.core.errors import BurnishError


@dataclass(frozen=True)
class Device:
    """The traits of one type of device."""

    takes_gpu: bool  # whether a process that computes on it needs a GPU from Ray, which an engine may have to share
    in_host_memory: bool  # whether every process on a machine draws on the same memory
    collectives: str  # the back end of torch.distributed
    # In bf16 a GPU keeps one bf16 copy of the weights, and passes bf16 between the products of a layer. A CPU rounds
    # the operands of each product as it packs them, and everything else stays in fp32.
    copies_weights: bool
    groups_experts: bool  # whether experts run as grouped products of ours, and not as transformers would run them
    keys_by_token: bool  # whether a page of the cache holds one key after another, or one dimension after another
    warms_up: bool  # whether kernels are built on first use, so that a small step must come before the first
    burst: int  # tokens that are drawn before the host looks at them; those past a reply's end are thrown away
    prefill_tokens: int  # in one pass over new contexts
    cache_share: float  # of the memory that is free while sampling
    most_cache_tokens: int
    saturating_tokens: int  # a larger micro-batch is no faster
    most_tokens: int  # in a micro-batch
    head_logits: int  # that the output head holds at once, unless its tile would then be narrower than the next
    narrowest_head_tile: int
    compared_logits: int  # that a student and a teacher each hold at once

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the type of what passes between a layer's products. The residual stream is always fp32."""
        return dtype if self.copies_weights else torch.float32


DEVICES = {
    "cpu": Device(
        takes_gpu=False,
        in_host_memory=True,
        collectives="gloo",
        copies_weights=False,
        groups_experts=False,
        keys_by_token=False,
        warms_up=False,
        burst=1,
        prefill_tokens=2048,
        cache_share=0.4,
        most_cache_tokens=2**15,
        saturating_tokens=512,
        most_tokens=2**14,
        head_logits=2**21,  # so that they stay in the processor's cache
        narrowest_head_tile=384,
        compared_logits=2**23,
    ),
    "cuda": Device(
        takes_gpu=True,
        in_host_memory=False,
        collectives="cpu:gloo,cuda:nccl",
        copies_weights=True,
        groups_experts=True,
        keys_by_token=True,
        warms_up=True,
        burst=16,
        prefill_tokens=8192,
        cache_share=0.85,
        most_cache_tokens=2**22,
        saturating_tokens=8192,
        most_tokens=2**17,
        head_logits=0,  # Every tile is as wide as the next figure, since each width is another kernel to compile.
        narrowest_head_tile=8192,
        compared_logits=2**26,
    ),
}


def device_of(place: torch.device | str) -> Device:
    return DEVICES[torch.device(place).type if isinstance(place, str) else place.type]


def choose_device(asked: str) -> str:
    """Return the name of the device that a setting asks for. "auto" is a GPU if there is one."""
    name = asked if asked != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BurnishError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs. Set device to cpu.")
    return name


def refuse_named_gpu(asked: str) -> None:
    """Refuse a GPU's number for a run on a cluster."""
    if asked.startswith("cuda:"):
        raise BurnishError(
            "On a cluster, Ray chooses each process's GPU. Set device to cuda, and CUDA_VISIBLE_DEVICES."
        )


def wants_gpu(asked: str, cluster_gpus: float) -> bool:
    """Return whether a run takes GPUs from a cluster that has this many."""
    return cluster_gpus > 0 if asked == "auto" else device_of(asked).takes_gpu
