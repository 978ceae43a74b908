"""This module turns a layer into a config, and explains each mistake in words."""

import difflib
import os
from collections.abc import Collection
from operator import attrgetter
from typing import Any, TypeVar, get_origin

from pydantic import ValidationError

from burnish.config.base import Layer, RunConfig
from burnish.config.layers import canonical, merge, nest
from burnish.core.errors import BurnishError, suggestion
from burnish.core.plain import lookup
from burnish.store.folder import trained_model

AnyConfig = TypeVar("AnyConfig", bound=RunConfig)
Kinds = Collection[type[RunConfig]]
MOST_SHOWN = 4
_ELSEWHERE = {  # what other libraries call a setting, where no spelling would lead to ours
    "learning_rate": "optim.lr",
    "lr_scheduler_type": "optim.schedule",
    "num_generations": "rollout.group_size",
    "batch_size": "rollout.groups",
    "max_length": "rollout.max_episode_tokens",
    "num_train_epochs": "epochs",
    "r": "lora.rank",
    "target_modules": "lora.targets",
    "max_completion_length": "rollout.max_tokens",
    "output_dir": "out",
    "dataset": "tasks",
    "system_prompt": "data.system",
    "prompt_template": "data.template",
    "train_dataset": "tasks",
    "eval_dataset": "eval.tasks",
    "reward_funcs": "reward",
    "beta": "loss.kl.coef",
    "kl_coef": "loss.kl.coef",
    "delta": "loss.dual_clip",
    "epsilon": "loss.eps_low",
    "epsilon_high": "loss.eps_high",
    "clip_ratio": "loss.eps_low",
    "loss_agg_mode": "loss.aggregation",
    "scale_rewards": "advantage.scale",
    "num_iterations": "optim.epochs",
    "ppo_epochs": "optim.epochs",
    "pretrain": "model",
    "train_files": "tasks",
    "peft_config": "lora.rank",
    "use_vllm": "sampler.kind",
    "device_mapping": "cluster.learners",
    "max_seq_length": "rollout.max_episode_tokens",
    "random_state": "seed",
    "loss_type": "loss.objective",
    "adv_estimator": "advantage.estimator",
    "custom_reward_function": "reward",
    "total_epochs": "epochs",
    "total_training_steps": "steps",
    **dict.fromkeys(("adam_beta1", "adam_beta2"), "optim.betas"),
    **dict.fromkeys(("save_steps", "save_freq"), "checkpoint.every"),
    **dict.fromkeys(("eval_steps", "test_freq"), "eval.every"),
    **dict.fromkeys(("val_files", "validation"), "eval.tasks"),
    **dict.fromkeys(("rollout_batch_size", "train_batch_size"), "rollout.groups"),
    **dict.fromkeys(("n", "num_return_sequences_in_group"), "rollout.group_size"),
    **dict.fromkeys(("response_length", "max_response_length"), "rollout.max_tokens"),
}
_SPLIT = (
    "A step has rollout.groups tasks with rollout.group_size replies each, and burnish splits it to fit the memory. "
    "Set those two."
)
_NO_EQUAL = {  # other libraries' settings whose value must not be copied to any of ours
    **dict.fromkeys(("per_device_train_batch_size", "gradient_accumulation_steps"), _SPLIT),
    **dict.fromkeys(("ppo_micro_batch_size", "ppo_micro_batch_size_per_gpu"), _SPLIT),
    "ppo_mini_batch_size": "Set optim.minibatches to the number of updates in a step, which is rollout.groups over it.",
    "max_prompt_length": "No prompt is ever cut. Remove it, or bound prompt and reply by rollout.max_episode_tokens.",
    "logging_steps": "Every step is logged. Remove it.",
    "report_to": "Set sinks.wandb or sinks.tensorboard, or remove it.",
}
_IPO = (
    "Elsewhere that name has stood for two masks. DPPO's follows the sign of the advantage, and keeps the updates that "
    "lead back to the sampler: set loss.dppo_mask_low and loss.dppo_mask_high. IPO's drops a token that moved too far "
    'either way, whatever its advantage: set those two, and loss.dppo_mask = "ipo".'
)


def validate(kind: type[AnyConfig], layer: Layer, others: Kinds = (), chosen: Layer | None = None) -> AnyConfig:
    """Return the config of a layer, or raise a BurnishError that explains its mistakes.

    Args:
        kind: The class of the config.
        layer: The settings.
        others: Other kinds of run, so that an error can say when a setting belongs to one of them.
        chosen: The settings that are refused if they would never be read. By default, these are all of `layer`.
    """
    layer = canonical(layer, kind.ALIASES)
    for name in ("model", "teacher", "critic.model"):
        if isinstance(given := lookup(layer, name), str | os.PathLike):
            layer = merge(layer, nest(name, trained_model(given)))
    try:
        config = kind.model_validate(kind.expand(layer))
    except ValidationError as error:
        # A misspelt name is often why another setting is missing, so it comes first.
        mistakes = sorted(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        explained = dict.fromkeys(_explain(mistake, kind, others) for mistake in mistakes)
        raise BurnishError("\n".join(list(explained)[:MOST_SHOWN])) from None
    for name, needed in config.unread().items():
        if lookup(layer if chosen is None else chosen, name) is not None and attrgetter(name)(config) not in (None, {}):
            raise BurnishError(
                f"{name} is set, but {getattr(config, 'method', 'a run')} with these settings never reads it: it "
                f"applies only when {needed}. Remove it, or change that."
            )
    return config.settle(layer)


def unknown_setting(name: str, kind: type[RunConfig], others: Kinds = ()) -> str:
    """Return the message for a name that is no setting of this kind of run, with the likeliest one that is."""
    known, own = list(kind.fields_around(name)), kind.KIND
    owners = [other.KIND for other in others if any(f"{each}.".startswith(f"{name}.") for each, _ in other.leaves())]
    if owners and own not in owners:
        return f"{name} is a setting of {' and '.join(owners)} runs, but kind is {own}. Remove it, or change kind."
    section, _, last = name.rpartition(".")
    if name in known:
        return f"{name} is written as one name, but {last} goes inside the section {section}."
    if last in ("ipo_mask_low", "ipo_mask_high", "ipo_threshold"):
        return f"There is no setting {name}. {_IPO}"
    if last in _NO_EQUAL and "rollout.groups" in known:
        return f"There is no setting {name}. {_NO_EQUAL[last]}"
    namesakes = [setting for setting in known if setting.rpartition(".")[2] == last or setting == _ELSEWHERE.get(last)]
    flag = "" if own == RunConfig.model_fields["kind"].default else f" --kind {own}"
    by_last = {setting.rpartition(".")[2]: setting for setting in reversed(known)}
    near = difflib.get_close_matches(last, by_last, n=1, cutoff=0.75)
    if namesakes:
        hint = f" Did you mean {' or '.join(namesakes)}?"
    elif near and "." not in name:
        hint = f" Did you mean {by_last[near[0]]}?"
    else:
        hint = suggestion(name, [*known, *kind.sections()])
    return f"There is no setting {name}.{hint or f' `burnish train{flag} --help` lists them all.'}"


def _explain(mistake: Any, kind: type[RunConfig], others: Kinds) -> str:
    """Return one of pydantic's errors as a sentence that names the setting and says how to mend it."""
    path = [str(part) for part in mistake["loc"]]
    fields = kind.fields_around(".".join(path))
    is_a_domain = path[:1] == ["domains"] and (len(path) == 2 or path[2:3] == ["[key]"])
    if is_a_domain and mistake["type"] != "value_error":
        wanted = "a section, named with letters, digits, - and _"
        return f"domains.{path[1]} should be {wanted}. Give it tasks and a reward."
    if mistake["type"] == "extra_forbidden":
        return unknown_setting(".".join(path), kind, others)
    prefixes = (".".join(path[:end]) for end in range(len(path), 0, -1))
    settings = (prefix for prefix in prefixes if prefix in fields and (prefix != "domains" or not path[1:]))
    name = next(settings, ".".join(path))
    meaning = fields[name].description if name in fields else ""
    if mistake["type"] == "missing" and len(path) == name.count(".") + 1:
        return f"{name} is not set. {meaning}"
    if mistake["type"] == "value_error":
        return f"{name}: {mistake['ctx']['error']}." if name else f"{mistake['ctx']['error']}."
    if mistake["type"] == "model_type":
        return f"{name} is a section. Give it settings, such as {next(f for f in fields if f.startswith(name + '.'))}."
    reason = "it needs more values" if mistake["type"] == "missing" else mistake["msg"]
    reason = reason.replace("Input should", "it should")
    if name in fields and get_origin(fields[name].annotation) is dict:
        name = ".".join(path[: name.count(".") + 2])
    return f"{name} is {mistake['input']!r:.60}, but {reason[0].lower()}{reason[1:]}. {meaning}".strip()
