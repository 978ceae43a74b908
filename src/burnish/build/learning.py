"""Wiring the learner, and the other models that a method needs."""

import contextlib
import math
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.build.actor import Actor
from burnish.build.hardware import check_memory, offloads, round_budget, using_hardware
from burnish.build.sampling import compute_dtype, load_policy
from burnish.cluster.learners import LearnerProxy
from burnish.cluster.rank import Rank
from burnish.cluster.remote import Spawn
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Learner, Role
from burnish.core.threads import Compute, Stop
from burnish.kernels.head import KEPT_LOGITS
from burnish.kernels.machine import free_memory
from burnish.kernels.shards import local
from burnish.learner.learner import TreeLearner
from burnish.learner.passes import Budget, Models
from burnish.learner.team import ALONE, Ranks, Team, is_cut_off, join
from burnish.losses.policy import PolicyLoss
from burnish.models.critic import Critic
from burnish.models.files import ModelFiles
from burnish.models.footprint import activation_bytes_per_token
from burnish.models.policy import Policy
from burnish.models.sharding import Sharded
from burnish.models.shrink import decoder_layers

SATURATING_TOKENS = {"cpu": 512, "cuda": 8192}  # a larger micro-batch is no faster
MOST_TOKENS = {"cpu": 2**14, "cuda": 2**17}
ACTIVATION_SHARE = 0.7  # of the memory left beside the weights, their gradient and Adam's moments
GATHERED_COPIES = 4  # of a rank's weights that are in use: the weights, their gradient, and a buffer for each
RANKS_NEED = {"model", "teacher", "seed", "precision", "threads", "kernels", "cluster"}
RANKS_NEED |= {"rollout", "optim", "loss", "advantage", "critic", "learner"}


def open_companions(config: Config, files: ModelFiles) -> dict[Role, ModelFiles]:
    """The files of each model besides the policy, checked without their weights."""
    kl = config.loss.kl
    companions: dict[Role, ModelFiles] = {"reference": files} if kl.coef and kl.target == "reference" else {}
    named: dict[Role, str | None] = {"teacher": config.teacher, "critic": config.critic.model}
    for role, name in named.items():
        if name is not None:
            companions[role] = ModelFiles.open(name)
            _check_companion(role, companions[role], files, config)
    return companions


def load_companions(actor: Actor, companions: Mapping[Role, ModelFiles]) -> Models:
    assert actor.policy is not None
    return _models(
        actor.config, actor.policy, {role: load_policy(files, actor.config) for role, files in companions.items()}
    )


def build_learner(
    config: Config, models: Models, compute: Compute, stop: Stop, team: Team = ALONE
) -> tuple[Config, TreeLearner]:
    """The learner, and the config with its budget chosen."""
    policy, fitting = models.policy, min(team.everyone(_fitting_tokens(models, team)))
    saturating = SATURATING_TOKENS[policy.device.type]
    tokens = config.learner.token_budget or round_budget(max(fitting, 256), MOST_TOKENS[policy.device.type])
    learner = TreeLearner(
        models,
        PolicyLoss(config.loss, config.critic if config.has_critic else None),
        config.optim,
        config.critic,
        budget=Budget(tokens, {None: fitting, True: 0, False: math.inf}[config.learner.recompute], saturating),
        seed=config.seed,
        compute=compute,
        stop=stop,
        team=team,
    )
    return config.model_copy(update={"learner": config.learner.model_copy(update={"token_budget": tokens})}), learner


def build_ranks(
    config: Config, spawn: Spawn, compute: Compute, stop: Stop
) -> tuple[Config, Learner[Any], dict[str, str]]:
    """The config with its budget chosen, the ranks as one learner, and the frozen models' fingerprints by role."""
    assert config.out is not None
    # The tasks and the user's other functions stay behind: they may be large, or refuse to be pickled.
    theirs = Config.model_construct(
        **{name: getattr(config, name) for name in RANKS_NEED}, device=torch.device(config.device).type
    )
    rendezvous = Path(config.out).absolute() / f".rendezvous-{uuid.uuid4().hex}"
    for stale in rendezvous.parent.glob(".rendezvous-*"):  # of ranks that died
        stale.unlink(missing_ok=True)
    ranks = [
        spawn("learner", index, partial(_make_rank, theirs, rendezvous, index))
        for index in range(config.cluster.learners * config.cluster.tensor_parallel)
    ]
    proxy = LearnerProxy(ranks, stop, config.rollout.stall_minutes)
    settings, fingerprints = proxy.note
    return config.model_copy(update={"learner": settings}), proxy, fingerprints


def _load_shards(config: Config, team: Ranks) -> Models:
    """This rank's part of every model."""
    files = ModelFiles.open(config.model)
    companions = open_companions(config, files)
    team.agreed(partial(check_memory, config, files, companions, team.neighbours))
    policy = _load_shard(files, config, team)
    return _models(config, policy, {role: _load_shard(each, config, team) for role, each in companions.items()})


def _make_rank(config: Config, rendezvous: Path, index: int, compute: Compute, stack: contextlib.ExitStack) -> Rank:
    def build(compute: Compute, stop: Stop, tick: Callable[[], None]) -> tuple[TreeLearner, Any]:
        cluster = config.cluster
        stack.enter_context(using_hardware(config))
        stack.callback(rendezvous.unlink, missing_ok=True)  # not sooner, since NCCL connects a group at its first use
        join(rendezvous, index, cluster.learners * cluster.tensor_parallel, config.device)
        team = Ranks(config.device, cluster.tensor_parallel, tick)
        models = _load_shards(config, team)
        chosen, learner = build_learner(config, models, compute, stop, team)
        return learner, (chosen.learner, {role: model.fingerprint() for role, model in models.frozen.items()})

    return Rank(index, build, compute)


def _load_shard(files: ModelFiles, config: Config, team: Ranks) -> Policy:
    try:
        holder = Sharded(files, team.mesh, team.world, offloads(config), team.tick)
        return Policy(holder.network, compute_dtype(config), plain=config.kernels == "torch", holder=holder)
    except (AttributeError, TypeError, ValueError, RuntimeError, LookupError) as error:
        if is_cut_off(error):
            raise
        raise BurnishError(
            f"{files.name} ({files.config.model_type}) cannot be run in shards: {first_line(error)}. "
            "Train it in one process, or without cluster.tensor_parallel, or choose another model."
        ) from error


def _models(config: Config, policy: Policy, frozen: dict[Role, Policy]) -> Models:
    body = frozen.pop("critic", policy)
    return Models(policy, Critic(body, shared=body is policy) if config.has_critic else None, frozen)


def _fitting_tokens(models: Models, team: Team) -> float:
    """How many tokens' activations fit beside all else that training will allocate."""
    device, networks = models.policy.device, [model.network for model in models.trained]
    weights = [weight for network in networks for weight in network.parameters() if local(weight).device == device]
    fixed = 3 * sum(local(weight).numel() for weight in weights)
    fixed += KEPT_LOGITS * networks[0].get_output_embeddings().weight.numel()
    for network in networks if team.sharded else ():
        layers = [sum(weight.numel() for weight in layer.parameters()) for layer in decoder_layers(network)]
        fixed += GATHERED_COPIES * (network.num_parameters() - sum(layers) + max(layers, default=0))
    free = free_memory(device) // (team.neighbours if device.type == "cpu" else 1)
    per_token = 0
    for model in models.trained:
        per_token += model.holder(partial(activation_bytes_per_token, model))
        model.holder.release()
    return ACTIVATION_SHARE * (free - 4 * fixed) / per_token


def _check_companion(role: Role, other: ModelFiles, policy: ModelFiles, config: Config) -> None:
    ours, theirs = policy.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if differing := [token for token, id_ in ours.items() if theirs.get(token) != id_]:
        raise BurnishError(
            f"The {role} {other.name} and the policy disagree on the ids of {len(differing)} tokens, such as "
            f"{min(differing)!r}. Choose a {role} with the policy's tokenizer."
        )
    sizes = [files.config.get_text_config().vocab_size for files in (other, policy)]
    if sizes[0] < sizes[1]:
        raise BurnishError(f"The {role} has {sizes[0]} ids, but the policy can sample {sizes[1]}. Choose a larger one.")
    longest = min(policy.context_length or math.inf, config.rollout.max_episode_tokens or math.inf)
    if (other.context_length or math.inf) < longest:
        raise BurnishError(
            f"The {role} has a context of {other.context_length}, and an episode could be longer. "
            f"Set rollout.max_episode_tokens to at most that."
        )
