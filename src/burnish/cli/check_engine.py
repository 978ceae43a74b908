"""`burnish check-engine`: the settings that it takes."""

from burnish.config.layers import Layer, keyword_layer, leaves, lookup, merge
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.display.display import Display

TAKEN = ("out", "precision", "device", "rollout.top_k", "rollout.top_p", "rollout.max_episode_tokens")
ABOUT = """\
It compares ids and log-probabilities with plain transformers, tries stops and an abort, and changes the weights and
puts them back. An engine at --sampler.url is left with the weights of MODEL, so do not check one that a run is using.

It takes the --sampler settings, --precision, --device, --rollout.top-k, --rollout.top-p and
--rollout.max-episode-tokens, as `burnish train --help` lists them. The weights pass through a temporary folder in
--out (by default, here), which the engine must see at the same path. With --lora.rank it is given adapters instead."""


def check_engine(sources: list[str], settings: Layer) -> None:
    named = sources + ([settings.pop("model")] if "model" in settings else [])
    if len(named) != 1:
        raise BurnishError("Name the one model that the engine serves. Usage: burnish check-engine MODEL")
    for name, _ in leaves():
        if name not in TAKEN and not name.startswith(("sampler.", "lora.")) and lookup(settings, name) is not None:
            raise BurnishError(f"--{name.replace('_', '-')} has no effect on this check. Leave it out.")
    # A config must name tasks and a reward, although the check reads neither.
    config = validate(merge({"tasks": ["unused"], "reward": "exact"}, keyword_layer({"model": named[0]}), settings))
    if config.sampler.kind == "embedded":
        raise BurnishError("Say which engine to check: --sampler.kind vllm, or --sampler.kind sglang.")

    from burnish.build.engine_check import examine

    examine(config, Display())
