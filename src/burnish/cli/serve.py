"""`burnish serve`: the settings that it takes, and those that it reads from a run."""

import re
from pathlib import Path

from burnish.config.flags import describe_flags
from burnish.config.layers import Layer, keyword_layer, leaves, merge, nest
from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.settings import RolloutSettings
from burnish.report.display import Display
from burnish.store.folder import RunFolder, trained_model

MAX_TOKENS = 4096
_FROM_A_RUN = (
    *("rollout.temperature", "rollout.top_k", "rollout.top_p", "rollout.stop"),
    *("chat.template_kwargs", "chat.tool_format", "vision.enabled", "vision.processor"),
)
_OTHERS = ("model", "seed", "precision", "device", "threads", "kernels", "rollout.max_tokens", "chat.template")
_EMBEDDED = ("sampler.max_batch", "sampler.cache_tokens")
SERVED = tuple(name for name, _ in leaves() if name in _FROM_A_RUN + _OTHERS + _EMBEDDED or name.startswith("gateway."))


def describe_served() -> str:
    """The help of `burnish train`, less what a server does not take."""
    entries = re.split(r"\n(?=  --|\n)", describe_flags())
    flags = {"--" + name.replace("_", "-") for name in SERVED}
    kept = "\n".join(entry for entry in entries if entry.split()[0].removesuffix(".NAME") in flags)
    return kept.replace(f"[{RolloutSettings().max_tokens}]", f"[{MAX_TOKENS}]", 1)


def serve(sources: list[str], settings: Layer) -> None:
    named = sources + ([settings.pop("model")] if "model" in settings else [])
    if len(named) != 1:
        raise BurnishError("Name one model: a hub name, a model's folder or a run's. Usage: burnish serve MODEL")
    for name, _ in leaves():
        if name not in SERVED and lookup(settings, name) is not None:
            flag = name.replace("_", "-")
            raise BurnishError(f"--{flag} has no effect on a server. `burnish serve --help` lists those that do.")
    folder = RunFolder(Path(named[0]).expanduser().absolute())
    model = _trained(folder) if folder.holds_run else keyword_layer({"model": named[0]})
    # A config must name tasks and a reward, although a server reads neither.
    defaults = {"tasks": ["unused"], "reward": "exact", "rollout": {"max_tokens": MAX_TOKENS}}
    config = validate(merge(defaults, model, settings))

    from burnish.build.serving import run_server

    run_server(config, Display())


def _trained(folder: RunFolder) -> Layer:
    """The run's model, prompted and sampled as it was in training."""
    stored = stored_layer(folder)
    if (kind := stored.get("kind", "language")) != "language":
        raise BurnishError(f"{folder.path} is a {kind} run. Only a language model can be served.")
    kept = (nest(name, value) for name in (*_FROM_A_RUN, "tasks_format") if (value := lookup(stored, name)) is not None)
    return merge({"model": trained_model(folder.path)}, *kept)
