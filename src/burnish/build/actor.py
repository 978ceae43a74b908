"""The model and all that samples from it, which training and evaluation both need."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from burnish.build.hardware import round_budget
from burnish.build.inputs import Inputs
from burnish.chat.codec import Codec
from burnish.chat.settings import ChatSettings
from burnish.chat.stage import Venue
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Sampler
from burnish.core.threads import Compute
from burnish.data.tasks import Row
from burnish.display.display import Display
from burnish.gateway.server import Gateway
from burnish.kernels.machine import free_memory
from burnish.models.files import ModelFiles
from burnish.models.footprint import cache_bytes_per_token
from burnish.models.policy import Policy
from burnish.rollout.evaluation import Evaluation
from burnish.rollout.player import Player
from burnish.samplers.embedded import EmbeddedSampler
from burnish.samplers.engine import Engine

CACHE_SHARE = 0.25  # of the free memory
MOST_CACHE_TOKENS = {"cpu": 2**15, "cuda": 2**20}


@dataclass(frozen=True)
class Actor:
    config: Config  # with the sampler's budget chosen
    policy: Policy
    sampler: Sampler
    player: Player
    evaluation: Evaluation | None


def open_model(config: Config, inputs: Inputs) -> tuple[ModelFiles, Codec]:
    """Everything that can be checked without the weights."""
    files = ModelFiles.open(config.model)
    codec = open_codec(files, config.chat)
    asked = (tasks for tasks in inputs.train + inputs.held_out if inputs.scoring[tasks.domain].asks_prompt)
    _check_prompts_fit([row for tasks in asked for row in tasks.suspects()], codec, files.context_length)
    return files, codec


def open_codec(files: ModelFiles, settings: ChatSettings) -> Codec:
    return Codec(files.tokenizer, files.stop_ids, settings.template_kwargs, settings.tool_format == "text")


def load_policy(files: ModelFiles, config: Config) -> Policy:
    network = files.load_network(torch.device(config.device))
    try:
        return Policy(
            network, torch.bfloat16 if config.precision == "bf16" else torch.float32, plain=config.kernels == "torch"
        )
    except (AttributeError, TypeError, ValueError, RuntimeError, LookupError) as error:
        raise BurnishError(
            f"{files.name} ({files.config.model_type}) cannot be run as a body and an output head: "
            f"{first_line(error)}. Choose another model."
        ) from error


def load_sampler(
    config: Config, files: ModelFiles, codec: Codec, compute: Compute, display: Display
) -> tuple[Config, Policy, Sampler]:
    """The config has the sampler's budget chosen."""
    policy = load_policy(files, config)
    network = policy.network
    tier = f"{policy.tier.name} tier" + (f" ({policy.tier_reason})" if policy.tier_reason else "")
    size = f"{network.num_parameters() / 1e6:,.{0 if network.num_parameters() > 1e7 else 2}f}M parameters"
    display.say(f"{config.model}: {size}, {config.precision} on {config.device}, {tier}")
    fitting = CACHE_SHARE * free_memory(policy.device) / cache_bytes_per_token(policy)
    cache_tokens = config.sampler.cache_tokens or round_budget(fitting, MOST_CACHE_TOKENS[policy.device.type])
    engine = Engine(policy, files.stop_ids, codec.detokenise, config.sampler.max_batch, cache_tokens)
    settings = config.sampler.model_copy(update={"cache_tokens": cache_tokens})
    return config.model_copy(update={"sampler": settings}), policy, EmbeddedSampler(engine, compute)


@contextlib.contextmanager
def acting(
    config: Config, inputs: Inputs, files: ModelFiles, codec: Codec, compute: Compute, display: Display
) -> Iterator[Actor]:
    with Gateway(config.gateway, config.model) as gateway:
        config, policy, sampler = load_sampler(config, files, codec, compute, display)
        player = Player(inputs.rules, sampler, Venue(codec, config.rollout, config.chat, files.context_length, gateway))
        sets = inputs.held_out
        yield Actor(
            config,
            policy,
            sampler,
            player,
            Evaluation(player, inputs.judge, sets, config.eval, config.rollout, config.seed) if sets else None,
        )


def _check_prompts_fit(rows: Sequence[Row], codec: Codec, context_length: int | None) -> None:
    """A token holds at least a byte, so only long prompts are tokenised, and short plain ones are not even rendered."""
    limit, frame = context_length or 2**63, None
    for row in rows:
        prompt = row.task["prompt"]
        try:
            if not isinstance(prompt, str):
                codec.require_template()
            elif frame is not None and 2 * _size(prompt) + frame < limit:
                continue
            text = codec.render([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
            frame = _size(text) if isinstance(prompt, str) and frame is None else frame
        except BurnishError as error:
            raise BurnishError(f"{row.place}: {error}") from None
        if _size(text) + 2 >= limit and (length := len(codec.encode(text))) >= limit:
            raise BurnishError(
                f"{row.place}: the prompt is {length} tokens long, which leaves no room for a reply in the model's "
                f"context of {limit}. Shorten it, or choose a model with a longer context."
            )


def _size(text: str) -> int:
    return len(text.encode())
