"""Wiring whatever samples in this process, and the way by which weights reach samplers in others."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from burnish.build.engines import open_engines
from burnish.build.hardware import compute_dtype, round_budget
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Role, Sampler, Weights
from burnish.core.threads import Compute
from burnish.kernels import fp8
from burnish.kernels.adapters import adapter_weights
from burnish.kernels.machine import free_memory
from burnish.models.files import ModelFiles
from burnish.models.footprint import cache_bytes_per_token, decoding_bytes
from burnish.models.frozen import load_frozen
from burnish.models.lora import Adapters, Tuning
from burnish.models.policy import Policy
from burnish.models.writing import write_trained
from burnish.samplers.embedded import EmbeddedSampler
from burnish.samplers.engine import Engine
from burnish.samplers.pool import Pool
from burnish.store.chain import check_base
from burnish.store.folder import RunFolder
from burnish.store.weights import Shelf, write_weights

CACHE_SHARE = 0.25  # of the free memory
LORA_CACHE_SHARE = 0.5  # of what is left of it, since no gradient or moments of the whole model are to come
MOST_CACHE_TOKENS = {"cpu": 2**15, "cuda": 2**20}


def tuning(files: ModelFiles, config: Config, role: Role = "policy") -> Tuning | None:
    """None where whole models are trained."""
    if config.lora.rank is None:
        return None
    adapters = Adapters(files, config.lora) if role in ("policy", "critic") else None
    return Tuning(compute_dtype(config), adapters, config.seed)


def load_policy(files: ModelFiles, config: Config, role: Role = "policy") -> Policy:
    device, held = torch.device(config.device), tuning(files, config, role)
    network = held.attach(load_frozen(files, device, held.dtype), device) if held else files.load_network(device)
    try:
        return Policy(network, compute_dtype(config), plain=config.kernels == "torch")
    except (AttributeError, TypeError, ValueError, RuntimeError, LookupError) as error:
        raise BurnishError(
            f"{files.name} ({files.config.model_type}) cannot be run as a body and an output head: "
            f"{first_line(error)}. Choose another model."
        ) from error


def embed(
    config: Config, files: ModelFiles, policy: Policy, compute: Compute, takes_turns: bool
) -> tuple[Config, EmbeddedSampler]:
    """The config has the sampler's budget chosen."""
    room, mode = CACHE_SHARE * free_memory(policy.device), config.sampler.fp8
    if adapter := adapter_weights(policy.network):
        coming = 2 * sum(weight.nbytes for weight in adapter.values())
        coming += decoding_bytes(files.skeleton, policy.dtype, policy.device.type, config.kernels == "native")
        room, mode = LORA_CACHE_SHARE * (free_memory(policy.device) - coming), "off"
        for name, weight in policy.network.named_parameters() if config.sampler.fp8 != "off" else ():
            if name not in adapter and fp8.applies(name, weight):  # once, and never the adapters, as in an engine
                weight.copy_(fp8.rounded(weight.float(), config.sampler.fp8))
    fitting = room / cache_bytes_per_token(policy)
    cache_tokens = config.sampler.cache_tokens or round_budget(fitting, MOST_CACHE_TOKENS[policy.device.type])
    engine = Engine(policy, files.stop_ids, files.detokenise, config.sampler.max_batch, cache_tokens)
    settings = config.sampler.model_copy(update={"cache_tokens": cache_tokens})
    return config.model_copy(update={"sampler": settings}), EmbeddedSampler(engine, compute, takes_turns, mode)


def open_replica(config: Config, folder: Path, compute: Compute, stack: ExitStack) -> tuple[Sampler, Shelf]:
    """A sampler that holds weights of its own."""
    files = ModelFiles.open(config.model, config.vision)
    shelf = open_shelf(config, files, folder)
    if config.sampler.kind != "embedded":
        return Pool(open_engines(config, files, compute, shelf, stack)), shelf
    return embed(config, files, load_policy(files, config), compute, config.cluster.placement == "together")[1], shelf


def open_shelf(config: Config, files: ModelFiles, folder: Path) -> Shelf:
    if config.sampler.kind == "embedded":
        return Shelf(folder, lambda weights, path: write_weights(weights.items(), path))
    write = partial(write_model, files, dtype=compute_dtype(config), mode=config.sampler.fp8)
    if config.lora.rank is None:
        return Shelf(folder, write)

    def write_base(path: Path) -> None:
        write(dict(load_frozen(files, torch.device("cpu"), compute_dtype(config)).named_parameters()), path)

    return Shelf(folder, Adapters(files, config.lora).write, None if config.sampler.fp8 == "off" else write_base)


def write_adapter(files: ModelFiles, config: Config, adapter: Weights, folder: Path) -> None:
    """A folder that peft loads."""
    Adapters(files, config.lora).write(adapter, folder)


def write_merged(files: ModelFiles, config: Config, adapter: Weights, folder: Path) -> None:
    """A folder that plain transformers loads. The base is read again from its files, a tensor at a time."""
    if config.out is not None and (run := RunFolder(Path(config.out))).holds_run:
        check_base(run, config.model)
    write_trained(files, {}, folder, change=partial(Adapters(files, config.lora).merged, adapter=dict(adapter)))


def write_model(
    files: ModelFiles, weights: Weights, folder: Path, dtype: torch.dtype = torch.float32, mode: str = "off"
) -> None:
    """A folder that transformers and the engines load. `mode` is that of sampler.fp8."""
    whole: list[str] = []
    folder.mkdir(exist_ok=True)
    write_weights(fp8.as_checkpoint(files.as_published(weights), mode, dtype, whole), folder)
    files.describe(folder, dtype, **{} if mode == "off" else {"quantization_config": fp8.description(mode, whole)})
