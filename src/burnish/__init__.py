"""Post-train language models with reinforcement learning."""

import sys

if sys.platform == "win32":
    raise ImportError("burnish runs on Linux and macOS. On Windows, install it inside WSL: `wsl --install`.")

from burnish import envs, rewards, tools
from burnish.api import branch, dry_run, evaluate, train
from burnish.chat.chat import Chat
from burnish.chat.messages import Reply
from burnish.chat.settings import ChatSettings
from burnish.chat.tools import ToolError
from burnish.comparison import Comparison, Pair, compare
from burnish.core.errors import BurnishError
from burnish.core.images import Picture
from burnish.core.records import Episode, Group
from burnish.core.settings import ClusterSettings, RolloutSettings
from burnish.credit.settings import AdvantageSettings
from burnish.data.settings import DataSettings
from burnish.gateway.settings import GatewaySettings
from burnish.language.trainer import Trainer
from burnish.learner.settings import LearnerSettings, OptimSettings
from burnish.losses.settings import (
    CorrectionSettings,
    CriticSettings,
    DistillSettings,
    DPOSettings,
    KLSettings,
    KTOSettings,
    LossSettings,
    ORPOSettings,
    SimPOSettings,
)
from burnish.losses.tokens import Tokens
from burnish.models.settings import ExpertSettings, LoraSettings, VisionSettings
from burnish.rollout.settings import DomainSettings, EvalSettings
from burnish.rollout.source import Progress
from burnish.run import Run
from burnish.samplers.settings import SamplerSettings
from burnish.store.settings import CheckpointSettings, SinkSettings

__all__ = [
    "AdvantageSettings",
    "BurnishError",
    "Chat",
    "ChatSettings",
    "CheckpointSettings",
    "ClusterSettings",
    "Comparison",
    "CorrectionSettings",
    "CriticSettings",
    "DPOSettings",
    "DataSettings",
    "DistillSettings",
    "DomainSettings",
    "Episode",
    "EvalSettings",
    "ExpertSettings",
    "GatewaySettings",
    "Group",
    "KLSettings",
    "KTOSettings",
    "LearnerSettings",
    "LoraSettings",
    "LossSettings",
    "ORPOSettings",
    "OptimSettings",
    "Pair",
    "Picture",
    "Progress",
    "Reply",
    "RolloutSettings",
    "Run",
    "SamplerSettings",
    "SimPOSettings",
    "SinkSettings",
    "Tokens",
    "ToolError",
    "Trainer",
    "VisionSettings",
    "branch",
    "compare",
    "dry_run",
    "envs",
    "evaluate",
    "rewards",
    "tools",
    "train",
]
