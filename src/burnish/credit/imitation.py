"""Credit for what a data set holds: every token of a demonstration counts alike, and a preference has a sign."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from burnish.chat.labelling import within, written_call
from burnish.core.protocols import Role, Score, Stateless
from burnish.core.records import Episode, Group
from burnish.core.targets import Array, Targets, sampled_targets
from burnish.store import durable
from burnish.store.folder import read_lines


class ImitationCredit(Stateless):
    """An ImitationCredit makes a target of every token of the rows' replies. A loss with no reference needs no more."""

    async def __call__(self, groups: Sequence[Group]) -> Targets[Array]:
        return written_targets(_episodes(groups))


class PreferenceCredit(ImitationCredit):
    """A PreferenceCredit adds the reference model's log-probabilities to pairs, for DPO.

    The reference is the policy before its first update, so a run scores every pair then and keeps no second model.
    The scores are saved in `file`. A resumed run reuses those whose `stamp`, a digest of their inputs, is the same.
    """

    def __init__(self, rows: int, file: Path | None = None, stamp: str = "") -> None:
        self._sums = np.full((rows, 2), np.nan)  # by task id, of the chosen side and the rejected one
        self._file, self._stamp = file, stamp
        if file is not None and file.exists():
            lines = [line for line in read_lines(file) if line.get("stamp") == stamp]
            for line in lines:
                self._sums[line["task_ids"]] = line["logp"]
            durable.replace_file(file, durable.json_lines(lines))  # less a line that a kill cut short

    def knows(self, task_id: int) -> bool:
        return not np.isnan(self._sums[task_id, 0])

    async def score_reference(self, groups: Sequence[Group], score: Score, role: Role = "policy") -> None:
        """Score the pairs with the model in `role`, as it is now, and keep the result as the reference's."""
        began, episodes = time.perf_counter(), _episodes(groups)
        targets, ids = written_targets(episodes), [episode.task_id for episode in episodes]
        logp = (await score(role, targets)).logp
        self._sums[ids] = np.bincount(_sides(targets), logp, 2 * len(ids)).reshape(-1, 2)
        if self._file is not None:
            line = {"stamp": self._stamp, "task_ids": ids, "logp": self._sums[ids].tolist()}
            durable.append(self._file, durable.json_lines([line | {"seconds": time.perf_counter() - began}]))

    async def __call__(self, groups: Sequence[Group]) -> Targets[Array]:
        """Return the pairs' targets. Only a side's total matters, so each of its tokens gets an equal share of that."""
        episodes = _episodes(groups)
        targets = written_targets(episodes)
        sides, sums = _sides(targets), self._sums[[episode.task_id for episode in episodes]].ravel()
        return replace(targets, reference_logp=sums[sides] / np.bincount(sides)[sides])


class KTOCredit(ImitationCredit):
    """A KTOCredit adds the reference's log-probabilities to labelled replies, and an estimate of the KL divergence.

    The estimate gives each row's prompt the reply of the row before it, and takes the mean log-ratio of the policy to
    the reference on those, or 0 if that is negative. It is made here, over a whole batch, before the learner splits it.
    """

    def __init__(self, score: Score, limit: float = math.inf) -> None:
        """Take `limit` as the most tokens in a prompt and a reply together."""
        self._score, self._limit = score, limit

    async def __call__(self, groups: Sequence[Group]) -> Targets[Array]:
        episodes = _episodes(groups)
        targets = written_targets(episodes)
        reference, kl = await self._score("reference", targets), await self._estimate_kl(episodes)
        return replace(targets, reference_logp=reference.logp, baseline=np.full(len(targets.call), kl))

    async def _estimate_kl(self, episodes: Sequence[Episode]) -> float:
        calls = [episode.calls[0] for episode in episodes if episode.calls]
        if not calls[1:]:  # A lone row has no other reply to be given.
            return 0.0
        swapped = (
            written_call(call.context_ids, calls[at - 1].sampled_ids, call.media) for at, call in enumerate(calls)
        )
        cut = filter(None, (within(call, self._limit) for call in swapped))
        targets = written_targets([Episode({}, 0, calls=[call]) for call in cut])
        policy, reference = await self._score("policy", targets), await self._score("reference", targets)
        return max(float((policy.logp - reference.logp).sum()) / len(calls), 0.0)


class MarginCredit(ImitationCredit):
    """A MarginCredit adds to each pair the margin by which its row says that the chosen reply should win."""

    async def __call__(self, groups: Sequence[Group]) -> Targets[Array]:
        episodes = _episodes(groups)
        targets, margins = written_targets(episodes), np.array([episode.task["margin"] for episode in episodes])
        return replace(targets, baseline=margins[targets.episode])


def written_targets(episodes: Sequence[Episode]) -> Targets[Array]:
    """Return targets for replies that were given. The advantage is -1 on a rejected reply, and otherwise 1."""
    targets = sampled_targets(episodes)
    signs = np.array([call.reward or 1.0 for call in targets.calls])
    return replace(targets, advantage=signs[targets.call], sampler_logp=np.zeros(len(targets.call)))


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _sides(targets: Targets[Array]) -> Array:
    return 2 * targets.episode + (targets.advantage < 0)
