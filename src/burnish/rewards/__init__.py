"""These are the built-in rewards. Await one as `math(reply, task)`, or give it arguments first: `math(timeout=2)`."""

from burnish.rewards.base import Reward
from burnish.rewards.boxes import IoU
from burnish.rewards.choices import Choice
from burnish.rewards.code_reward import Code
from burnish.rewards.ifeval_reward import IFEval
from burnish.rewards.judges import Judge, RewardModel
from burnish.rewards.math_reward import Math
from burnish.rewards.text import Exact, Format, Length, Repetition
from burnish.rewards.trl_adapter import TRL

choice, code, exact, ifeval, iou, judge, math = Choice(), Code(), Exact(), IFEval(), IoU(), Judge(), Math()
format, length, repetition, reward_model, trl = Format(), Length(), Repetition(), RewardModel(), TRL()

_ALL = choice, code, exact, format, ifeval, iou, judge, length, math, repetition, reward_model, trl
BUILT_IN: dict[str, Reward] = {reward.name: reward for reward in _ALL}
__all__ = list(BUILT_IN)
