"""Wiring vLLM and SGLang as samplers."""

import os
import shlex
from contextlib import ExitStack
from functools import partial

import torch

from burnish.build.engine_memory import memory_share
from burnish.config.schema import Config
from burnish.core.errors import BurnishError
from burnish.core.protocols import Sampler, Score
from burnish.core.targets import Array, Targets
from burnish.kernels.device import device_of
from burnish.models.files import ModelFiles
from burnish.models.lora import Adapters
from burnish.runtime.threads import Compute
from burnish.samplers.broadcast import Broadcast, vllm_collectives
from burnish.samplers.check import FP8_TOLERANCE, TOLERANCE, check_against, probe
from burnish.samplers.launch import Launcher
from burnish.samplers.remote import Limits, RemoteSampler
from burnish.samplers.server import Needs, Server, allow_connections
from burnish.samplers.sglang import Sglang
from burnish.samplers.stops import Stops
from burnish.samplers.vllm import Vllm
from burnish.store.weights import WeightStore

SERVERS: dict[str, type[Vllm] | type[Sglang]] = {"vllm": Vllm, "sglang": Sglang}
PROMPT = "Here is a list of unusual things:"


def open_engines(
    config: Config, files: ModelFiles, compute: Compute, weight_store: WeightStore, stack: ExitStack
) -> list[RemoteSampler]:
    """One for each URL, or one that is started at its first `load` and ends with the stack."""
    settings, device = config.sampler, torch.device(config.device)
    sleeps = config.cluster.placement == "together" or not (settings.url or config.cluster.samplers)
    targets = Adapters(files, config.lora).targets if config.lora.rank else []
    needs = Needs(
        dtype="bfloat16" if config.precision == "bf16" else "float32",
        context_length=min(filter(None, (files.context_length, config.rollout.max_episode_tokens)), default=None),
        truncates=config.rollout.top_k is not None,
        broadcast=settings.transfer == "broadcast",
        shares_gpu=sleeps and device_of(device).takes_gpu,
        lora_rank=config.lora.rank,
        lora_targets=tuple(sorted({name.rpartition(".")[2] for name in targets})),
    )
    if needs.broadcast:
        _check_broadcast(settings.kind, device, needs)
    limits = Limits(config.cluster.restarts, allow_connections(len(settings.url) or 1))

    if revision := files.source.revision:  # vLLM and SGLang have the same flag for it.
        settings = settings.model_copy(update={"args": f"--revision {shlex.quote(revision)} {settings.args}"})

    def open_one(server: Server) -> RemoteSampler:
        launcher = None
        if not settings.url:
            share = partial(memory_share, server, files, needs, settings.fp8 != "off", device)
            model, gpu = files.source.path, device.index or 0
            launcher = Launcher(server, settings, needs, model, gpu, share if needs.shares_gpu else None)
            stack.callback(launcher.close)
        dtype = getattr(torch, needs.dtype)
        broadcast = Broadcast(server, compute, device, dtype, files.as_published) if needs.broadcast else None
        stops = Stops(files.stop_ids, files.detokenise)
        return RemoteSampler(
            server, stops, compute, weight_store, limits, launcher=launcher, broadcast=broadcast, sleeps=sleeps
        )

    key = _key(settings.api_key_env)
    return [open_one(SERVERS[settings.kind](url, key, adapts=bool(targets))) for url in settings.url or ("",)]


async def check_engines(config: Config, files: ModelFiles, sampler: Sampler, score: Score) -> None:
    """Compare each engine with the learner, whose weights it must have just loaded."""

    async def logp_of(targets: Targets[Array]) -> Array:
        return (await score("policy", targets)).logp

    settings = config.sampler
    for group in range(config.cluster.samplers or len(settings.url) or 1) if settings.kind in SERVERS else ():
        calls = await probe(sampler, prompt_ids(files), config.rollout.sampling, group)
        await check_against(calls, logp_of, SERVERS[settings.kind], tolerance(config))


def prompt_ids(files: ModelFiles) -> list[int]:
    return list(files.tokenizer.encode(PROMPT))


def tolerance(config: Config) -> float:
    return TOLERANCE if config.sampler.fp8 == "off" else FP8_TOLERANCE


def _key(variable: str | None) -> str:
    key = os.environ.get(variable or "", "").strip()
    if variable and not key:
        raise BurnishError(f"sampler.api_key_env names {variable}, which is not set. Put the engine's key in it.")
    return key


def _check_broadcast(kind: str, device: torch.device, needs: Needs) -> None:
    if needs.lora_rank:
        raise BurnishError("An engine reads adapters from a folder, not from a broadcast. Unset sampler.transfer.")
    if needs.shares_gpu:
        raise BurnishError(
            "NCCL cannot join two processes on one GPU, so an engine that shares the learner's cannot take a "
            "broadcast. Set sampler.transfer to disk."
        )
    if kind == "vllm":
        if not device_of(device).takes_gpu:
            raise BurnishError("vLLM takes a broadcast only over NCCL, from a GPU. Set sampler.transfer to disk.")
        vllm_collectives()
