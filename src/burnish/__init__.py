"""Post-train language models with reinforcement learning."""

from burnish import envs, rewards, tools
from burnish.api import evaluate, train
from burnish.chat.chat import Chat
from burnish.chat.reply import Reply
from burnish.chat.settings import ChatSettings
from burnish.chat.tools import ToolError
from burnish.cluster.settings import ClusterSettings
from burnish.core.errors import BurnishError
from burnish.core.records import Episode
from burnish.core.settings import RolloutSettings
from burnish.credit.settings import AdvantageSettings
from burnish.data.settings import DataSettings
from burnish.gateway.settings import GatewaySettings
from burnish.learner.settings import LearnerSettings, OptimSettings
from burnish.losses.settings import CorrectionSettings, CriticSettings, KLSettings, LossSettings
from burnish.losses.tokens import Tokens
from burnish.rollout.curriculum import Progress
from burnish.rollout.settings import DomainSettings, EvalSettings
from burnish.run import Run
from burnish.samplers.settings import SamplerSettings
from burnish.store.settings import CheckpointSettings

__all__ = [
    "AdvantageSettings",
    "BurnishError",
    "Chat",
    "ChatSettings",
    "CheckpointSettings",
    "ClusterSettings",
    "CorrectionSettings",
    "CriticSettings",
    "DataSettings",
    "DomainSettings",
    "Episode",
    "EvalSettings",
    "GatewaySettings",
    "KLSettings",
    "LearnerSettings",
    "LossSettings",
    "OptimSettings",
    "Progress",
    "Reply",
    "RolloutSettings",
    "Run",
    "SamplerSettings",
    "Tokens",
    "ToolError",
    "envs",
    "evaluate",
    "rewards",
    "tools",
    "train",
]
