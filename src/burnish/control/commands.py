"""This module trains, evaluates and exports a control policy."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.control import source
from burnish.control.batch import Batch
from burnish.control.config import ON_POLICY, ControlConfig, NetworkSettings
from burnish.control.credit import GaeCredit, HindsightCredit
from burnish.control.demonstrations import Demonstrations, read_demonstrations
from burnish.control.learner import CloningLearner, ControlLearner, OdtLearner, OnPolicyLearner, RedqLearner
from burnish.control.policies import Policy, Shape, make_policy, read_policy, write_policy
from burnish.control.source import Collector, make_envs
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError
from burnish.core.records import Metrics
from burnish.core.references import is_reference, resolve
from burnish.core.seeds import derive_seed
from burnish.data.sources import rows_from_function
from burnish.kernels.device import Trace, measuring, seeded
from burnish.kernels.plan import using_threads
from burnish.loop.job import Job, RunStep
from burnish.loop.recorder import Parts, RunHooks
from burnish.loop.resume import Identity
from burnish.loop.run import run
from burnish.report.display import Display, describe_scores
from burnish.runtime.threads import Compute, Stop
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder

USAGE = """from burnish.control import load
agent = load({!r})
action = agent.act(observation)"""


def train(config: ControlConfig, job: Job) -> None:
    """Start or resume a control run, and train it to its last step."""
    with using_threads(config.threads), ExitStack() as stack:
        collector = _collector(config, config.rollout.envs, stack)
        evaluator = _collector(config, config.eval.episodes, stack)
        if config.method == "redq" and collector.spaces.discrete:
            raise BurnishError("redq needs continuous actions, and this environment's are Discrete. Use ppo.")
        rows = rows_from_function("tasks", config.tasks)
        demos = None if rows is None else read_demonstrations(rows, collector.spaces, config.method == "odt")
        with seeded(derive_seed(config.seed, "policy")):
            policy = _policy(config, collector.spaces)
        config = _fitted_to(policy.shape, config)
        listed = {"tasks": rows} if isinstance(rows, list) and not isinstance(config.tasks, str) else {}
        identity = Identity({"tasks": demos.fingerprint() if demos else ""}, listed=listed)
        run(config, identity, job, lambda _: _assemble(config, policy, collector, evaluator, demos))


def evaluate(config: ControlConfig, display: Display, at: RunStep | None, rows: Path | None) -> Metrics:
    """Score the saved policy in `config.model`, with no training."""
    if config.model is None:
        raise BurnishError("There is no policy to evaluate. Name a run, or a saved policy by --model FOLDER.")
    with using_threads(config.threads), ExitStack() as stack:
        collector = _collector(config, config.eval.episodes, stack)
        scores, _ = source.evaluate(collector, _policy(config, collector.spaces), config.eval.greedy, config.seed)
    display.say(f"reward {describe_scores(scores)}")
    return scores


def write_checkpoint(config: ControlConfig, folder: RunFolder, step: int, to: Path, adapter: bool, dtype: str) -> None:
    """Write a checkpoint as a saved policy. Its shape was stored with it, so the environment is not needed."""
    checkpoints = Checkpoints(folder.checkpoints)
    policy = make_policy(Shape.read(checkpoints.plain(step)["learner"]["shape"]))
    weights = {f"weights/policy.{name}": tensor for name, tensor in policy.state_dict().items()}
    checkpoints.read_tensors(step, {"learner": weights})
    write_policy(policy, to)


def _collector(config: ControlConfig, count: int, stack: ExitStack) -> Collector:
    arguments: dict[str, Any] = dict(config.env) if isinstance(config.env, dict) else {"name": config.env}
    name = arguments.pop("name")
    env = resolve("env", name) if isinstance(name, str) and is_reference(name) else name
    envs = make_envs(env, arguments, count, config.rollout.max_episode_steps)
    return Collector(stack.enter_context(closing(envs)))


def _shape(config: ControlConfig, spaces: Spaces) -> Shape:
    shape = Shape(spaces, config.network.width, config.network.depth, squashed=config.method in ("redq", "odt"))
    if config.method == "odt":
        return replace(shape, context=config.odt.context, target_return=config.odt.target_return or 0)
    return shape


def _policy(config: ControlConfig, spaces: Spaces) -> Policy:
    """Return the saved policy that `config.model` names, or else a new policy."""
    if config.model is None:
        return make_policy(_shape(config, spaces))
    policy = read_policy(Path(config.model))
    if policy.shape.spaces != spaces:
        raise BurnishError(f"{config.model} was trained on other observations or actions. Set env to its own.")
    if config.odt.target_return is not None:
        policy.shape = replace(policy.shape, target_return=config.odt.target_return)
    return policy


def _fitted_to(shape: Shape, config: ControlConfig) -> ControlConfig:
    """Check that the policy suits the config, and return the config with the policy's size for all networks."""
    wanted = _shape(config, shape.spaces)
    if (shape.context, shape.squashed) != (wanted.context, wanted.squashed):
        raise BurnishError(
            f"{config.model} is not the kind of policy that {config.method} trains with these settings. One from "
            "redq or odt goes on only with that method and odt.context; the other methods share theirs."
        )
    for name in sorted(config.network.model_fields_set):
        if (given := getattr(config.network, name)) != (own := getattr(shape, name)):
            raise BurnishError(f"network.{name} is {given}, but the policy in {config.model} has {own}. Set it so.")
    return config.model_copy(update={"network": NetworkSettings(width=shape.width, depth=shape.depth)})


def _learner(config: ControlConfig, policy: Any, demos: Demonstrations | None, compute: Compute) -> ControlLearner:
    if config.method in ON_POLICY:
        return OnPolicyLearner(policy, config, compute)
    if config.method == "redq":
        return RedqLearner(policy, config, compute)
    if config.method == "odt":
        return OdtLearner(policy, config, compute, demos)
    assert demos is not None
    return CloningLearner(policy, config, compute, demos)


def _credit(config: ControlConfig, learner: ControlLearner) -> GaeCredit | HindsightCredit:
    if not isinstance(learner, OnPolicyLearner):
        return HindsightCredit()
    lam = 1 if config.method == "reinforce" else config.advantage.lam
    curiosity = config.rnd.weight if config.method == "rnd" else 0
    return GaeCredit(config.advantage.gamma, lam, curiosity, learner.score_observations)


def _assemble(
    config: ControlConfig, policy: Policy, collector: Collector, evaluator: Collector, demos: Demonstrations | None
) -> Parts[Batch, Batch]:
    compute = Compute()
    with seeded(derive_seed(config.seed, "learner")):
        learner = _learner(config, policy, demos, compute)
    hooks = RunHooks[Batch](
        summarise=lambda episodes, _: source.summarise(episodes),
        encode=partial(source.encode, spaces=collector.spaces),
        save_model=partial(write_policy, policy),
        usage=USAGE.format,
        evaluate=partial(compute, source.evaluate, evaluator, policy, config.eval.greedy, config.seed),
        evaluate_every=config.eval.every,
        measure=partial(measuring, torch.device("cpu")),
        trace=Trace() if config.profile else None,
    )
    episodes = source.EpisodeSource(collector, policy, config.rollout.min_steps, config.seed, compute)
    return Parts(config, episodes, _credit(config, learner), learner, hooks, compute, Stop())
