"""Wiring whatever samples in this process, and the way by which weights reach samplers in others."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from burnish.build.engines import open_engines
from burnish.build.hardware import round_budget
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Sampler, Weights
from burnish.core.threads import Compute
from burnish.kernels import fp8
from burnish.kernels.machine import free_memory
from burnish.models.files import ModelFiles
from burnish.models.footprint import cache_bytes_per_token
from burnish.models.policy import Policy
from burnish.samplers.embedded import EmbeddedSampler
from burnish.samplers.engine import Engine
from burnish.samplers.pool import Pool
from burnish.store.weights import Shelf, write_weights

CACHE_SHARE = 0.25  # of the free memory
MOST_CACHE_TOKENS = {"cpu": 2**15, "cuda": 2**20}


def compute_dtype(config: Config) -> torch.dtype:
    return torch.bfloat16 if config.precision == "bf16" else torch.float32


def load_policy(files: ModelFiles, config: Config) -> Policy:
    network = files.load_network(torch.device(config.device))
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
    fitting = CACHE_SHARE * free_memory(policy.device) / cache_bytes_per_token(policy)
    cache_tokens = config.sampler.cache_tokens or round_budget(fitting, MOST_CACHE_TOKENS[policy.device.type])
    engine = Engine(policy, files.stop_ids, files.detokenise, config.sampler.max_batch, cache_tokens)
    settings = config.sampler.model_copy(update={"cache_tokens": cache_tokens})
    return config.model_copy(update={"sampler": settings}), EmbeddedSampler(engine, compute, takes_turns, settings.fp8)


def open_replica(config: Config, folder: Path, compute: Compute, stack: ExitStack) -> tuple[Sampler, Shelf]:
    """A sampler that holds weights of its own."""
    files = ModelFiles.open(config.model)
    shelf = open_shelf(config, files, folder)
    if config.sampler.kind != "embedded":
        return Pool(open_engines(config, files, compute, shelf, stack)), shelf
    return embed(config, files, load_policy(files, config), compute, config.cluster.placement == "together")[1], shelf


def open_shelf(config: Config, files: ModelFiles, folder: Path) -> Shelf:
    if config.sampler.kind == "embedded":
        return Shelf(folder, lambda weights, path: write_weights(weights.items(), path))
    return Shelf(folder, partial(write_model, files, dtype=compute_dtype(config), mode=config.sampler.fp8))


def write_model(
    files: ModelFiles, weights: Weights, folder: Path, dtype: torch.dtype = torch.float32, mode: str = "off"
) -> None:
    """A folder that transformers and the engines load. `mode` is that of sampler.fp8."""
    whole: list[str] = []
    folder.mkdir(exist_ok=True)
    write_weights(fp8.as_checkpoint(files.as_published(weights), mode, dtype, whole), folder)
    files.describe(folder, dtype, **{} if mode == "off" else {"quantization_config": fp8.description(mode, whole)})
