"""Training, evaluating and exporting a control policy."""

import contextlib
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.control import source
from burnish.control.batch import Batch
from burnish.control.collector import Collector, make_envs
from burnish.control.config import ON_POLICY, ControlConfig, NetworkSettings
from burnish.control.credit import GaeCredit, HindsightCredit
from burnish.control.demonstrations import Demonstrations, read_demonstrations
from burnish.control.learner import ControlLearner, TrainingSetup
from burnish.control.off_policy import CloningLearner, OdtLearner, RedqLearner
from burnish.control.on_policy import OnPolicyLearner
from burnish.control.policies import Policy, Shape, make_policy, read_policy, write_policy
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError
from burnish.core.records import Metrics
from burnish.core.references import is_reference, resolve
from burnish.core.seeds import derive_seed
from burnish.data.sources import rows_from_function
from burnish.kernels.device import Trace, measuring, seeded
from burnish.kernels.plan import using_threads
from burnish.loop.job import Job
from burnish.loop.recorder import RunHooks
from burnish.loop.resume import Identity
from burnish.loop.run import Parts, run
from burnish.report.display import Display, describe_scores
from burnish.runtime.threads import Compute, Stop
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder

USAGE = """from burnish.control import load
agent = load({!r})
action = agent.act(observation)"""


def train(config: ControlConfig, job: Job) -> None:
    with ExitStack() as stack:
        stack.enter_context(using_threads(config.threads))
        playing, judging = (_collector(config, count, stack) for count in (config.rollout.envs, config.eval.episodes))
        spaces = playing.spaces
        if config.method == "redq" and spaces.discrete:
            raise BurnishError("redq needs continuous actions, and this environment's are Discrete. Use ppo.")
        rows = rows_from_function("tasks", config.tasks)
        shown = None if rows is None else read_demonstrations(rows, spaces, config.method == "odt")
        with seeded(derive_seed(config.seed, "policy")):
            policy = _policy(config, spaces)
        config = _fitted_to(policy.shape, config)
        identity = Identity(
            {"tasks": shown.fingerprint() if shown else ""},
            listed={"tasks": rows} if isinstance(rows, list) and not isinstance(config.tasks, str) else {},
        )
        run(config, identity, job, partial(_assemble, config, policy, playing, judging, shown))


def evaluate(config: ControlConfig, display: Display) -> Metrics:
    if config.model is None:
        raise BurnishError("There is no policy to evaluate. Name a run, or a saved policy by --model FOLDER.")
    with ExitStack() as stack:
        stack.enter_context(using_threads(config.threads))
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
    return Collector(stack.enter_context(contextlib.closing(envs)))


def _shape(config: ControlConfig, spaces: Spaces) -> Shape:
    shape = Shape(spaces, config.network.width, config.network.depth, squashed=config.method in ("redq", "odt"))
    odt = config.odt
    return (
        replace(shape, context=odt.context, target_return=odt.target_return or 0) if config.method == "odt" else shape
    )


def _policy(config: ControlConfig, spaces: Spaces) -> Policy:
    if config.model is None:
        return make_policy(_shape(config, spaces))
    policy = read_policy(Path(config.model))
    if policy.shape.spaces != spaces:
        raise BurnishError(
            f"{config.model} was trained on other observations or actions than this environment's. Set env to its own."
        )
    if config.odt.target_return is not None:
        policy.shape = replace(policy.shape, target_return=config.odt.target_return)
    return policy


def _fitted_to(shape: Shape, config: ControlConfig) -> ControlConfig:
    """Return the config with the size of a saved policy, which the other networks then take too."""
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


def _learner(
    config: ControlConfig, policy: Any, shown: Demonstrations | None, training: TrainingSetup
) -> ControlLearner:
    if config.method in ON_POLICY:
        return OnPolicyLearner(policy, training, config.method, config.loss, config.network, config.rnd)
    replay, entropy = config.replay, config.loss.target_entropy
    if config.method == "redq":
        return RedqLearner(policy, training, replay, config.redq, config.network, config.advantage.gamma, entropy)
    if config.method == "odt":
        return OdtLearner(policy, training, replay, shown, config.odt.offline_steps, entropy)
    assert shown is not None
    return CloningLearner(policy, training, replay, shown)


def _credit(config: ControlConfig, learner: ControlLearner) -> GaeCredit | HindsightCredit:
    if not isinstance(learner, OnPolicyLearner):
        return HindsightCredit()
    lam = 1 if config.method == "reinforce" else config.advantage.lam
    return GaeCredit(
        config.advantage.gamma, lam, config.rnd.weight if config.method == "rnd" else 0, learner.score_observations
    )


def _assemble(
    config: ControlConfig,
    policy: Policy,
    playing: Collector,
    judging: Collector,
    shown: Demonstrations | None,
    stack: ExitStack,
) -> Parts[Batch, Batch]:
    compute = Compute()
    with seeded(derive_seed(config.seed, "learner")):
        learner = _learner(config, policy, shown, TrainingSetup(config.optim, config.seed, compute))
    hooks = RunHooks[Batch](
        summarise=lambda episodes, _: source.summarise(episodes),
        encode=partial(source.encode, spaces=playing.spaces),
        example=lambda _: None,
        save_model=partial(write_policy, policy),
        usage=USAGE.format,
        evaluate=partial(compute, source.evaluate, judging, policy, config.eval.greedy, config.seed),
        evaluate_every=config.eval.every,
        watch=lambda _: None,
        measure=partial(measuring, torch.device("cpu")),
        trace=Trace() if config.profile else None,
    )
    episodes = source.EpisodeSource(playing, policy, config.rollout.min_steps, config.seed, compute)
    return Parts(config, episodes, _credit(config, learner), learner, hooks, compute, Stop())
