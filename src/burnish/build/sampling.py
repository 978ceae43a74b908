"""Wiring whatever samples in this process, and the way by which weights reach samplers in others."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from burnish.build.engines import open_engines
from burnish.build.hardware import compute_dtype, held_frozen, round_budget
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Role, Sampler, Weights
from burnish.kernels import fp8
from burnish.kernels.adapters import adapter_weights
from burnish.kernels.device import device_of, free_memory, is_out_of_memory
from burnish.models.files import ModelFiles
from burnish.models.footprint import cache_bytes_per_token, packed_bytes
from burnish.models.frozen import load_frozen
from burnish.models.lora import Adapters, Tuning
from burnish.models.policy import Policy
from burnish.models.writing import write_trained
from burnish.runtime.threads import Compute
from burnish.samplers.embedded import EmbeddedSampler
from burnish.samplers.engine import Engine
from burnish.samplers.pool import Pool
from burnish.store.folder import RunFolder, check_base
from burnish.store.weights import WeightStore, write_weights

LOGIT_COPIES = 3  # that drawing a token holds at once
PREFILL_WIDTHS = 32  # numbers in fp32 that a token of a prompt holds at once, in widths of the residual stream


def open_files(config: Config, learns: bool = True) -> ModelFiles:
    """Open the run's model. Every process of a run does so here, so that all have the same prompts and weights."""
    first_format = config.tasks_format == 1
    template, commit = config.chat.given_template, config.commits.get(config.model)
    files = ModelFiles.open(config.model, config.vision, template, first_format, commit)
    return replace(files, must_learn=_stops_to_learn(config, files)) if learns and not first_format else files


def _stops_to_learn(config: Config, files: ModelFiles) -> tuple[frozenset[int], ...]:
    if config.method in ("sft", "distill"):
        taught = (files.end_of_turn, files.tokenizer.eos_token_id)  # after a message, and after plain text
        return tuple(frozenset({id_}) for id_ in dict.fromkeys(taught) if id_ is not None)
    # Here any stop token will do, and the starting policy is changed only if it could never learn one.
    return (files.stop_ids,) if config.lora.rank else ()


def tuning(files: ModelFiles, config: Config, role: Role = "policy") -> Tuning | None:
    """None where a model keeps fp32 weights that could learn."""
    if not held_frozen(config, role):
        return None
    adapters = Adapters(files, config.lora) if role in ("policy", "critic") else None
    return Tuning(compute_dtype(config), adapters, config.seed)


def load_policy(files: ModelFiles, config: Config, role: Role = "policy") -> Policy:
    device, held = torch.device(config.device), tuning(files, config, role)
    network = held.attach(load_frozen(files, device, held.dtype), device) if held else files.load_network(device)
    try:
        return Policy(network, compute_dtype(config))
    except (AttributeError, TypeError, ValueError, RuntimeError, LookupError) as error:
        if is_out_of_memory(error):
            raise
        raise BurnishError(
            f"{files.name} ({files.config.model_type}) cannot be run as a body and an output head: "
            f"{first_line(error)}. Choose another model."
        ) from error


def embed(config: Config, files: ModelFiles, policy: Policy, compute: Compute, takes_turns: bool) -> EmbeddedSampler:
    """Return a sampler of the policy, with its kernels checked. Its cache has no bound until `bound_cache`."""
    mode = config.sampler.fp8
    if (adapter := adapter_weights(policy.network)) and mode != "off":
        for name, weight in policy.network.named_parameters():
            if name not in adapter and fp8.applies(name, weight):  # once, and never the adapters, as in an engine
                weight.copy_(fp8.rounded(weight.float(), mode))
        mode = "off"
    engine = Engine(policy, files.stop_ids, files.detokenise, config.sampler.max_batch)
    if device_of(policy.device).warms_up:
        engine.warm_up()
    return EmbeddedSampler(engine, compute, takes_turns, mode)


def bound_cache(config: Config, sampler: EmbeddedSampler) -> Config:
    """Give the sampler its budget, and return the config with it. All that is held while sampling must be loaded."""
    policy, settings = sampler.engine.policy, config.sampler
    device, head = device_of(policy.device), policy.network.get_output_embeddings()
    free = free_memory(policy.device) - packed_bytes(policy.network, policy.dtype, device, config.kernels == "native")
    working = LOGIT_COPIES * settings.max_batch * head.out_features
    working += PREFILL_WIDTHS * device.prefill_tokens * head.in_features
    room = min(device.cache_share * free, max(free - 4 * working, free / 2))
    fitting = round_budget(room / cache_bytes_per_token(policy), device.most_cache_tokens, digits=4)
    sampler.engine.scheduler.most_tokens = tokens = settings.cache_tokens or fitting
    return config.model_copy(update={"sampler": settings.model_copy(update={"cache_tokens": tokens})})


def open_replica(config: Config, folder: Path, compute: Compute, stack: ExitStack) -> tuple[Sampler, WeightStore]:
    """A sampler that holds weights of its own."""
    files = open_files(config)
    weight_store = open_weight_store(config, files, folder)
    if config.sampler.kind != "embedded":
        return Pool(open_engines(config, files, compute, weight_store, stack)), weight_store
    sampler = embed(config, files, load_policy(files, config), compute, config.cluster.placement == "together")
    bound_cache(config, sampler)
    return sampler, weight_store


def open_weight_store(config: Config, files: ModelFiles, folder: Path) -> WeightStore:
    if config.sampler.kind == "embedded":
        return WeightStore(folder, lambda weights, path: write_weights(weights.items(), path))
    write = partial(write_model, files, dtype=compute_dtype(config), mode=config.sampler.fp8)
    if config.lora.rank is None:
        return WeightStore(folder, write)

    def write_base(path: Path) -> None:
        write(dict(load_frozen(files, torch.device("cpu"), compute_dtype(config)).named_parameters()), path)

    as_stored = config.sampler.fp8 == "off" and not (files.new_rows or files.has_adapter)
    return WeightStore(folder, Adapters(files, config.lora).write, None if as_stored else write_base)


def write_adapter(files: ModelFiles, config: Config, adapter: Weights, folder: Path) -> None:
    """A folder that peft loads."""
    Adapters(files, config.lora).export(adapter, folder)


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
