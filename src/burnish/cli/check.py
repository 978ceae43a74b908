"""This module validates the settings of `burnish check` and `burnish check-engine`, before torch is imported."""

from burnish.config.base import Layer
from burnish.config.layers import keyword_layer, merge
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.settings import AXIS_SETTINGS, count_and_card
from burnish.language.config import LanguageConfig, TrainerConfig
from burnish.report.display import Display

FOR_A_MODEL: tuple[str, ...] = ("precision", "device", "chat.template", "chat.tool_format", "lora.", "vision.")
FOR_A_MODEL += ("method", "teacher", "critic.model", "loss.kl.", "yarn_factor", "max_memory_gb", "learner.")
FOR_A_MODEL += ("optim.moments", "optim.offload", "optim.betas", "optim.epochs", "optim.minibatches")
FOR_A_MODEL += ("rollout.group", "rollout.max_tokens", "rollout.max_episode_tokens", "rollout.max_turns")
FOR_A_MODEL += ("sampler.max_batch", "sampler.cache_tokens")
FOR_A_CLUSTER = tuple(f"cluster.{name}" for name in (*AXIS_SETTINGS, "pipeline_chunks", "offload", "gpus"))
FOR_AN_ENGINE: tuple[str, ...] = ("out", "precision", "device", "sampler.", "lora.")
FOR_AN_ENGINE += ("rollout.top_k", "rollout.top_p", "rollout.max_episode_tokens")
ABOUT_A_MODEL = """\
It reads no weights, and with --gpu it needs only the model's config.json. It takes the settings that bear on memory, as
`burnish train --help` lists them: --method, --precision, --max-memory-gb, --yarn-factor, --teacher, --critic.model,
--loss.kl.coef, --optim.moments, --optim.offload, --rollout.groups, --rollout.group-size, --rollout.max-tokens,
--rollout.max-episode-tokens, --rollout.max-turns, --sampler.max-batch, --sampler.cache-tokens, and the --lora and
--learner settings. It also takes --device, --chat.template, --chat.template-kwargs, --chat.tool-format and --vision.
With several cards, as in --gpu 8xH100, it proposes a layout, and takes --cluster.offload and the axes to keep."""
ABOUT_AN_ENGINE = """\
It compares ids and log-probabilities with plain transformers, tries stops and an abort, and changes the weights and
puts them back. An engine at --sampler.url is left with the weights of MODEL, so do not check one that a run is using.

It takes the --sampler settings, --precision, --device, --rollout.top-k, --rollout.top-p and
--rollout.max-episode-tokens, as `burnish train --help` lists them. The weights pass through a temporary folder in
--out (by default, here), which the engine must see at the same path. With --lora.rank it is given adapters instead."""


def check(sources: list[str], settings: Layer, gpu: str | None = None, host_memory: str | None = None) -> None:
    count, card = count_and_card(gpu or "")
    if count > 1:
        return _check_cluster(sources, settings, f"{count}x{card}", host_memory)
    config = _config("check", sources, settings, FOR_A_MODEL)
    if gpu is not None:
        from burnish.cli.check_memory import check_gpu

        return check_gpu(config, card, host_memory, Display())
    if host_memory is not None:
        raise BurnishError("--host-memory describes the machine of --gpu. Add that, or leave it out.")

    from burnish.cli.check_model import check_model

    check_model(config, Display())


def _check_cluster(sources: list[str], settings: Layer, gpus: str, host_memory: str | None) -> None:
    if host_memory is not None or lookup(settings, "cluster.gpus") is not None:
        raise BurnishError("With several cards in --gpu, leave out --host-memory and --cluster.gpus.")
    taken = tuple(name for name in FOR_A_MODEL + FOR_A_CLUSTER if not name.startswith("sampler."))
    config = _config("check", sources, merge(settings, {"cluster": {"gpus": gpus}}), taken)

    from burnish.cli.check_cluster import check_cluster

    check_cluster(config, Display())


def check_engine(sources: list[str], settings: Layer) -> None:
    config = _config("check-engine", sources, settings, FOR_AN_ENGINE)
    if config.sampler.kind == "embedded":
        raise BurnishError("Say which engine to check: --sampler.kind vllm, or --sampler.kind sglang.")

    from burnish.cli.check_engine import examine

    examine(config, Display())


def _config(command: str, sources: list[str], settings: Layer, taken: tuple[str, ...]) -> LanguageConfig:
    named = sources + ([settings.pop("model")] if "model" in settings else [])
    if len(named) != 1:
        raise BurnishError(f"Name one model. Usage: burnish {command} MODEL")
    for name, _ in TrainerConfig.leaves():
        if not name.startswith(taken) and lookup(settings, name) is not None:
            raise BurnishError(f"--{name.replace('_', '-')} has no effect on this check. Leave it out.")
    return validate(TrainerConfig, merge(keyword_layer({"model": named[0]}), settings))
