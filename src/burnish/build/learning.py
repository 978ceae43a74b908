"""Wiring the learner, and the other models that a method needs."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.build.actor import Site
from burnish.build.clustering import has_ranks, portable
from burnish.build.hardware import (
    check_memory,
    compute_dtype,
    offloads,
    reporting_out_of_memory,
    round_budget,
    using_hardware,
)
from burnish.build.sampling import load_policy, open_files, tuning, write_adapter, write_merged
from burnish.cluster.learners import LearnerProxy, spawn_ranks
from burnish.cluster.remote import Spawn
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import Learner, Role
from burnish.core.records import Group, Metrics
from burnish.kernels.device import Trace, device_of, free_memory, is_out_of_memory, measuring
from burnish.kernels.head import KEPT_LOGITS
from burnish.kernels.shards import local
from burnish.learner.learner import TreeLearner
from burnish.learner.microbatch import Budget, Models
from burnish.loop.recorder import RunHooks
from burnish.losses.policy import PolicyLoss
from burnish.losses.reduce import Loss
from burnish.losses.supervised import Divergence, ImitationLoss, PreferenceLoss
from burnish.models.experts import Routers
from burnish.models.files import ModelFiles
from burnish.models.footprint import activation_bytes_per_token
from burnish.models.lora import without_adapters
from burnish.models.policy import Critic, Policy
from burnish.models.tier import decoder_layers
from burnish.models.writing import write_trained
from burnish.parallel.fsdp import Sharded
from burnish.parallel.mesh import SINGLE_PROCESS, DistributedMesh, Mesh, is_cut_off
from burnish.report.display import exact_episodes
from burnish.report.findings import MOST_DRIFT, Watch
from burnish.runtime.threads import Compute, Stop
from burnish.store.episodes import encode_groups

ACTIVATION_SHARE = 0.7  # of the memory left beside the weights, their gradient and Adam's moments
GATHERED_COPIES = 4  # of a rank's weights that are in use: the weights, their gradient, and a buffer for each
RANKS_NEED = {"model", "teacher", "seed", "precision", "threads", "kernels", "cluster"}
RANKS_NEED |= {"rollout", "optim", "loss", "advantage", "critic", "learner"}
RANKS_NEED |= {"method", "dpo", "distill", "lora", "vision", "experts", "chat", "tasks_format", "commits"}


@dataclass(frozen=True)
class Learning:
    config: Config  # with the learner's budget chosen
    learner: Learner[Any]
    frozen: Mapping[Any, str]  # the fingerprints of the frozen models
    files: ModelFiles
    policy: Policy | None  # if the learner is in this process

    def hooks(
        self,
        summarise: Callable[[list[Group], int], Metrics],
        evaluate: Callable[[], Awaitable[tuple[Metrics, list[Group]]]] | None,
    ) -> RunHooks[list[Group]]:
        config = self.config
        return RunHooks(
            summarise=summarise,
            encode=encode_groups,
            example=lambda groups: groups[0].episodes[0].reply,
            save_model=self._save,
            usage=partial(pipeline_usage, task="image-text-to-text") if self.files.processor else pipeline_usage,
            evaluate=evaluate,
            evaluate_every=config.eval.every,
            watch=Watch(config.steps, MOST_DRIFT[config.precision] if config.sampler.fp8 == "off" else math.inf),
            measure=partial(measuring, self.policy.device if self.policy else torch.device("cpu")),
            trace=Trace() if config.profile else None,
            show=partial(exact_episodes, self.files.detokenise),
            also_save={"adapter": self._save_adapter} if config.lora.rank else {},
        )

    def _save(self, folder: Path) -> None:
        if self.config.lora.rank:
            write_merged(self.files, self.config, self.learner.weights(), folder)
        elif self.policy is None:
            write_trained(self.files, self.learner.weights(), folder)
        else:
            self.files.save(self.policy.network, folder)

    def _save_adapter(self, folder: Path) -> None:
        write_adapter(self.files, self.config, self.learner.weights(), folder)


def pipeline_usage(model: str, task: str = "text-generation") -> str:
    return f"from transformers import pipeline\ngenerate = pipeline({task!r}, model={model!r})"


def open_companions(config: Config, files: ModelFiles) -> dict[Role, ModelFiles]:
    """The files of each model besides the policy, checked without their weights."""
    if config.experts.balance:
        Routers(files.skeleton)
    kl = config.loss.kl
    companions: dict[Role, ModelFiles] = {"reference": files} if kl.coef and kl.target == "reference" else {}
    named: dict[Role, str | None] = {"teacher": config.teacher, "critic": config.critic.model}
    vision = config.vision if files.processor else None
    for role, name in named.items():
        if name is not None:
            companions[role] = ModelFiles.open(name, vision, None, files.first_format, config.commits.get(name))
            _check_companion(role, companions[role], files, config)
    return companions


def load_learner(
    config: Config, policy: Policy | None, companions: Mapping[Role, ModelFiles], site: Site, stop: Stop
) -> Learning:
    """The policy is needed only where there are no ranks."""
    if site.spawn is not None and has_ranks(config):
        chosen, ranks, frozen = build_ranks(portable(config), site.spawn, site.compute, stop)
        return Learning(config.model_copy(update={"learner": chosen.learner}), ranks, frozen, site.files, None)
    assert policy is not None
    models = build_models(config, site.files, policy, companions, lambda files, role: load_policy(files, config, role))
    config, learner = build_learner(config, models, site.compute, stop)
    frozen = {role: model.fingerprint() for role, model in models.frozen.items()}
    return Learning(config, learner, frozen, site.files, policy)


def build_loss(config: Config) -> Loss:
    if config.method == "dpo":
        return PreferenceLoss(config.dpo)
    if config.supervised:
        return ImitationLoss(config.distill.weight if config.method == "distill" else 0.0)
    return PolicyLoss(config.loss, config.critic if config.has_critic else None)


def build_learner(
    config: Config, models: Models, compute: Compute, stop: Stop, mesh: Mesh = SINGLE_PROCESS
) -> tuple[Config, TreeLearner]:
    """The learner, and the config with its budget chosen."""
    device = device_of(models.policy.device)
    for model in (*models.trained, *models.frozen.values()) if device.warms_up else ():
        model.warm_up(learns=model in models.trained)
    fitting, saturating = min(mesh.all_gather(_fitting_tokens(models, mesh))), device.saturating_tokens
    tokens = config.learner.token_budget or round_budget(max(fitting, 256), device.most_tokens)
    learner = TreeLearner(
        models,
        build_loss(config),
        config.optim,
        config.critic,
        budget=Budget(tokens, {None: fitting, True: 0, False: math.inf}[config.learner.recompute], saturating),
        seed=config.seed,
        compute=compute,
        stop=stop,
        mesh=mesh,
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
    ranks = spawn_ranks(spawn, config.cluster, theirs.device, Path(config.out), partial(_load_rank, theirs))
    proxy = LearnerProxy(ranks, stop, config.rollout.stall_minutes)
    settings, fingerprints = proxy.note
    return config.model_copy(update={"learner": settings}), proxy, fingerprints


def _load_rank(
    config: Config, mesh: DistributedMesh, compute: Compute, stop: Stop, stack: contextlib.ExitStack
) -> tuple[TreeLearner, Any]:
    """With this rank's part of every model."""
    stack.enter_context(using_hardware(config))
    files = open_files(config)
    companions = open_companions(config, files)
    mesh.agreed(partial(check_memory, config, files, companions, mesh.neighbours))
    load = partial(_load_shard, config, mesh)
    with reporting_out_of_memory(config):
        models = build_models(config, files, load(files, "policy"), companions, load)
        chosen, learner = build_learner(config, models, compute, stop, mesh)
    return learner, (chosen.learner, {role: model.fingerprint() for role, model in models.frozen.items()})


def _load_shard(config: Config, mesh: DistributedMesh, files: ModelFiles, role: Role) -> Policy:
    try:
        dtype, held = compute_dtype(config), tuning(files, config, role)
        scope = Sharded(files, mesh.device_mesh, mesh.world, offloads(config), mesh.tick, dtype, held)
        return Policy(scope.network, dtype, scope=scope)
    except (AttributeError, TypeError, ValueError, RuntimeError, LookupError) as error:
        if is_cut_off(error) or is_out_of_memory(error):
            raise
        raise BurnishError(
            f"{files.name} ({files.config.model_type}) cannot be run in shards: {first_line(error)}. "
            "Train it in one process, or without cluster.tensor_parallel, or choose another model."
        ) from error


def build_models(
    config: Config,
    files: ModelFiles,
    policy: Policy,
    companions: Mapping[Role, ModelFiles],
    load: Callable[[ModelFiles, Role], Policy],
) -> Models:
    frozen = {
        role: without_adapters(policy) if role == "reference" and config.lora.rank else load(each, role)
        for role, each in companions.items()
    }
    body = frozen.pop("critic", policy)
    return Models(
        policy,
        Critic(body, shared=body is policy) if config.has_critic else None,
        frozen,
        Divergence(config.distill, _count_ids(files)) if config.method == "distill" else None,
        config.experts.balance,
    )


def _count_ids(files: ModelFiles) -> int:
    """Those that are not padding."""
    return min(max(files.tokenizer.get_vocab().values()) + 1, files.config.get_text_config().vocab_size)


def _fitting_tokens(models: Models, mesh: Mesh) -> float:
    """How many tokens' activations fit beside all else that training will allocate."""
    device, networks = models.policy.device, [model.network for model in models.trained]
    weights = [weight for network in networks for weight in network.parameters() if local(weight).device == device]
    fixed = 3 * sum(local(weight).numel() for weight in weights if weight.requires_grad)
    fixed += KEPT_LOGITS * networks[0].get_output_embeddings().weight.numel()
    for network in networks if mesh.sharded else ():
        layers = [sum(weight.numel() for weight in layer.parameters()) for layer in decoder_layers(network)]
        fixed += GATHERED_COPIES * (network.num_parameters() - sum(layers) + max(layers, default=0))
    free = free_memory(device) // (mesh.neighbours if device_of(device).in_host_memory else 1)
    per_token = 0
    for model in models.trained:
        per_token += model.scope(partial(activation_bytes_per_token, model))
        model.scope.release()
    return ACTIVATION_SHARE * (free - 4 * fixed) / per_token


def _check_companion(role: Role, other: ModelFiles, policy: ModelFiles, config: Config) -> None:
    ours, theirs = policy.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if differing := [token for token, id_ in ours.items() if theirs.get(token) != id_]:
        raise BurnishError(
            f"The {role} {other.name} and the policy disagree on the ids of {len(differing)} tokens, such as "
            f"{min(differing)!r}. Choose a {role} with the policy's tokenizer."
        )
    if (size := other.config.get_text_config().vocab_size) < _count_ids(policy):
        raise BurnishError(f"The {role} has {size} ids, but the tokenizer has {_count_ids(policy)}. Choose another.")
    if policy.processor is not None and other.processor is None:
        raise BurnishError(f"The {role} {other.name} cannot see pictures, as the policy does. Choose one that can.")
    longest = min(policy.context_length or math.inf, config.rollout.max_episode_tokens or math.inf)
    if (other.context_length or math.inf) < longest:
        raise BurnishError(
            f"The {role} has a context of {other.context_length}, and an episode could be longer. "
            f"Set rollout.max_episode_tokens to at most that."
        )
