"""Every setting of a language model's run."""

import logging
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from burnish.chat.settings import ChatSettings
from burnish.cluster.settings import ClusterSettings
from burnish.config.base import RunConfig, known_method
from burnish.config.presets import METHODS
from burnish.config.unread import SUPERVISED, unread
from burnish.core.errors import BurnishError
from burnish.core.references import Part, Parts, TaskSource, is_built_in
from burnish.core.settings import PathText, RolloutSettings
from burnish.credit.settings import AdvantageSettings
from burnish.data.settings import DataSettings
from burnish.gateway.settings import GatewaySettings
from burnish.learner.settings import LearnerSettings, OptimSettings
from burnish.losses.settings import CriticSettings, DistillSettings, DPOSettings, LossSettings
from burnish.models.settings import ExpertSettings, LoraSettings, VisionSettings
from burnish.rollout.settings import DomainSettings, EvalSettings
from burnish.samplers.settings import SamplerSettings

log = logging.getLogger("burnish")


class Config(RunConfig):
    """What to train, on what, and how."""

    CHOSEN = ("precision", "device", "threads", "kernels", "learner.token_budget", "sampler.cache_tokens")
    # These change how a run is watched and laid out, not what it learns.
    MAY_CHANGE: ClassVar[tuple[str, ...]] = ("epochs", "rollout.max_rounds", "rollout.stall_minutes", "eval.every")
    MAY_CHANGE += ("rollout.max_seconds",)  # which is the cure for a run that a hung reward has stalled
    MAY_CHANGE += ("cluster.", "gateway.", "learner.", "sampler.")
    MODELS = ("model", "teacher", "critic.model", "chat.template")

    model: PathText
    """A Hugging Face hub name, a model's folder, or an earlier run's."""
    tasks: TaskSource = None
    """Files (JSONL, JSON, CSV, TSV, Parquet, Arrow, XLSX, text), a folder, or OWNER/NAME:CONFIG@SPLIT on the hub."""
    reward: Parts = None
    """Scores a reply: math, code, judge, ifeval, choice, exact, ... or your "file.py:function". Several are added up.
    --reward.NAME gives the last one an argument."""
    env: Part = None
    """In place of reward, plays a whole episode: sokoban, frozen_lake, shop, nemo_gym, ... or your
    "file.py:function", which is async (chat, task) -> reward. --env.NAME gives it an argument."""
    tools: Parts = None
    """What the policy may call at each ask: python, search, mcp or your "file.py:function". --tools.NAME gives the
    last one an argument."""
    group_reward: Part = None
    """Compares a group: judge, or (episodes, task) -> a reward for each. It is added under the name "group"."""
    curriculum: Part = None
    """Chooses the next tasks from past rewards: (progress, count) -> their ids."""
    domains: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], DomainSettings] = {}  # noqa: RUF012 (pydantic copies it)
    """Kinds of task to mix. Each has .tasks or .tags, .eval-tasks, .share, .reward or .env, and .data."""
    reward_weights: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    """The weight of each named reward in the total. The default is 1, and 0 only logs it."""
    method: str = Field(default="grpo", description=f"What is learnt from, and by which loss: {', '.join(METHODS)}.")
    teacher: PathText | None = None
    """A frozen model with the same tokenizer, for distill, on_policy_distill and loss.teacher_tau."""
    epochs: float | None = Field(default=None, gt=0)
    """In place of steps, passes over the tasks. With neither, sft, dpo and distill make one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The type of matrix products; master weights are always fp32. auto is bf16 where the hardware has it."""
    kernels: Literal["auto", "native", "torch"] = "auto"
    """native (C on a CPU; Triton and graphs on a GPU) or plain torch. auto is native where it can be built."""
    data: DataSettings = DataSettings()
    rollout: RolloutSettings = RolloutSettings()
    eval: EvalSettings = EvalSettings()
    optim: OptimSettings = OptimSettings()
    loss: LossSettings = LossSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    critic: CriticSettings = CriticSettings()
    dpo: DPOSettings = DPOSettings()
    distill: DistillSettings = DistillSettings()
    lora: LoraSettings = LoraSettings()
    vision: VisionSettings = VisionSettings()
    experts: ExpertSettings = ExpertSettings()
    chat: ChatSettings = ChatSettings()
    gateway: GatewaySettings = GatewaySettings()
    sampler: SamplerSettings = SamplerSettings()
    learner: LearnerSettings = LearnerSettings()
    cluster: ClusterSettings = ClusterSettings()

    @field_validator("method")
    @classmethod
    def _known(cls, method: str) -> str:
        return known_method(method, METHODS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.reward is not None and self.env is not None:
            raise ValueError("reward and env are both set, but an env gives its own reward. Set only one")
        domains = self.whole_domains()
        for name, domain in domains.items():
            where = f" of the domain {name}" if name else ""
            by_teacher = self.loss.teacher_tau and not self.loss.adv_tau and not self.evaluates
            if not (domain.scored or self.supervised or by_teacher):
                raise ValueError(
                    f'Nothing scores the replies{where}. Set reward, such as math or "file.py:function", or set env'
                )
            sources = self.tasks, self.eval.tasks, domain.tasks, domain.eval_tasks
            if all(source is None for source in sources) and not is_built_in(domain.env):
                raise ValueError(f"tasks{where} is not set. Name a file with one task in each row")
        for name, field, source in (("tasks", "tasks", self.tasks), ("eval.tasks", "eval_tasks", self.eval.tasks)):
            if source is not None and all(getattr(each, field) is not None for each in domains.values()):
                raise ValueError(f"{name} is set, but each domain has its own. Set domains.NAME.{field} instead")
        tags = [tag for name, domain in self.domains.items() for tag in domain.tags or (name,)]
        if twice := [tag for tag in tags if tags.count(tag) > 1]:
            raise ValueError(f"Two domains have the tag {twice[0]}. Give it to one")
        self._check_the_layout()
        if (self.loss.teacher_tau or self.method == "distill") and self.teacher is None:
            who = self.method if self.method.endswith("distill") else "loss.teacher_tau"
            raise ValueError(f"{who} needs a teacher. Set teacher to a model with the same tokenizer")
        return self

    def _check_the_layout(self) -> None:
        cluster, sampler, gateway = self.cluster, self.sampler, self.gateway
        if gateway.shared_key_env and (self.rollout.max_lag or cluster.env_workers):
            raise ValueError(
                "gateway.shared_key_env serves one batch at a time, in one process. Set rollout.max_lag and "
                "cluster.env_workers to 0"
            )
        if gateway.port and cluster.env_workers > 1:
            raise ValueError("Each environment worker has a gateway, and they cannot share gateway.port. Set it to 0")
        if sampler.url and cluster.samplers > 1:
            raise ValueError("The engines at sampler.url are the replicas. Unset cluster.samplers")
        if sampler.transfer == "broadcast" and (cluster.samplers or cluster.env_workers):
            raise ValueError(
                "A broadcast leaves from the main process. Unset sampler.transfer, or else cluster.samplers and "
                "cluster.env_workers"
            )

    @property
    def supervised(self) -> bool:
        """Whether it learns from a data set, and samples nothing."""
        return self.method in SUPERVISED

    @property
    def has_critic(self) -> bool:
        return self.advantage.estimator == "gae"

    @property
    def evaluates(self) -> bool:
        own = any(domain.eval_tasks is not None for domain in self.domains.values())
        return own or self.eval.tasks is not None or self.eval.hold_out is not None

    def whole_domains(self) -> dict[str, DomainSettings]:
        """Each with what it takes from the run, tasks apart. A run with no domains is one, called ""."""
        whole = {}
        for name, own in (self.domains or {"": DomainSettings()}).items():
            player = self if own.reward is None and own.env is None else own
            data = {key: value for key, value in own.data if value is not None}
            inherited = {
                "reward": player.reward,
                "env": player.env,
                "tools": self.tools if own.tools is None else own.tools,
                "group_reward": self.group_reward if own.group_reward is None else own.group_reward,
                "reward_weights": self.reward_weights | own.reward_weights,
                "data": self.data.model_copy(update=data | {"columns": self.data.columns | own.data.columns}),
            }
            whole[name] = own.model_copy(update=inherited)
        return whole

    def unread(self) -> dict[str, str]:
        return unread(self)

    def check_for_training(self) -> None:
        trained = {name: domain for name, domain in self.whole_domains().items() if domain.share}
        if not trained:
            raise BurnishError("Every domain has a share of 0, so there is nothing to train on. Raise one.")
        needy = (name for name, domain in trained.items() if domain.tasks is None and not is_built_in(domain.env))
        for name in needy if self.tasks is None else ():
            raise BurnishError(
                f"{f'domains.{name}.' if name else ''}tasks is not set. Name a file with one task in each row."
            )
        if self.rollout.temperature == 0 or self.rollout.top_k == 1:
            name = "temperature is 0" if self.rollout.temperature == 0 else "top_k is 1"
            raise BurnishError(
                f"rollout.{name}, so every reply to a task is the same and nothing can be learned. "
                "Raise it; for greedy evaluation, set eval.temperature to 0."
            )
        if not self.supervised:
            self._check_for_a_signal()
        if self.checkpoint.best and not self.evaluates:
            raise BurnishError("checkpoint.best needs an evaluation. Set eval.tasks or eval.hold_out.")
        idle = self.eval.model_dump(exclude_defaults=True)
        if idle and not self.evaluates and self.tasks_format > 1:  # An older run must still go on.
            raise BurnishError(
                f"eval.{min(idle)} is set, but nothing is evaluated. Set eval.tasks or eval.hold_out, or remove it."
            )
        optim = self.optim
        decayed = optim.warmup_steps + (optim.decay_steps or 0)
        if optim.decay_steps and not optim.final_lr and self.epochs is None and self.steps > decayed:
            log.warning("The rate is 0 after step %d, so later steps only cost time. Set optim.final_lr.", decayed)
        super().check_for_training()

    def _check_for_a_signal(self) -> None:
        rollout, advantage, loss = self.rollout, self.advantage, self.loss
        if not (loss.adv_tau or loss.teacher_tau or loss.custom):
            raise BurnishError("loss.adv_tau is 0 and there is no teacher, so nothing would be learned. Raise it.")
        if rollout.group_size == 1 and (rollout.dynamic or (advantage.compares_within_groups and loss.adv_tau)):
            who = "dynamic sampling works" if rollout.dynamic else f"{self.method} learns"
            raise BurnishError(
                f"rollout.group_size is 1, but {who} by comparing the replies in a group. Set it to 2 or more."
            )
        by_batch = advantage.estimator == "group" and "batch" in (advantage.mean, advantage.scale)
        if by_batch and rollout.groups * rollout.group_size == 1:
            raise BurnishError(f"A step has one episode, but {self.method} compares a batch's. Raise rollout.groups.")
        if (advantage.overlong_buffer or 0) > rollout.max_tokens:
            raise BurnishError("advantage.overlong_buffer is longer than rollout.max_tokens, a whole reply. Lower it.")
        unweighted_k1 = loss.kl.applies("loss") and loss.kl.estimator == "k1" and not loss.kl.ratio_weighted
        if unweighted_k1 and self.tasks_format > 1:  # An older run must still go on.
            raise BurnishError(
                "k1 as a loss has an expected gradient of 0, so it would not hold the policy back. Set "
                "loss.kl.estimator to k3+, or loss.kl.where to reward."
            )
