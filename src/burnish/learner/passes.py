"""Running the models over a batch, a micro-batch at a time."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch

from burnish.core.errors import BurnishError
from burnish.core.protocols import Role
from burnish.core.targets import Array, Scores, Targets
from burnish.core.tree import Batch, Tree, build_tree, pack
from burnish.kernels.machine import is_out_of_memory
from burnish.learner.split import Piece, deal, micro_batches
from burnish.learner.team import ALONE, Stranded, Team
from burnish.models.critic import Critic
from burnish.models.policy import Policy

log = logging.getLogger("burnish")
T = TypeVar("T")
FILLER = [1, 2]  # what a rank reads to keep in step with the others


@dataclass(frozen=True)
class Models:
    policy: Policy
    critic: Critic | None = None
    frozen: Mapping[Role, Policy] = field(default_factory=dict)

    @property
    def trained(self) -> list[Policy]:
        return [self.policy] if self.critic is None or self.critic.shared else [self.policy, self.critic.body]


@dataclass(frozen=True)
class Budget:
    tokens: int
    recompute_above: float = math.inf
    saturating: float = math.inf  # a larger micro-batch is no faster


class Passes:
    def __init__(self, models: Models, budget: Budget, between: Callable[[], None], team: Team = ALONE) -> None:
        self._models, self._budget, self._between, self._team = models, budget, between, team
        self._in_hand = 0, False, False  # the last micro-batch: its tokens, and whether it could be split or recomputed

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do some passes; if memory runs out, do them all again on a smaller budget, which then stays."""
        while True:
            self._in_hand = 0, False, False
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            tokens, divisible, recomputable = self._in_hand  # out here, the failed attempt's tensors are gone
            if self._team.sharded:
                raise Stranded(
                    f"A learner ran out of memory on a micro-batch of {tokens} tokens. Lower learner.token_budget or "
                    "rollout.max_episode_tokens, set learner.recompute or cluster.offload, or add learners."
                )
            if divisible:
                self._budget = replace(self._budget, tokens=tokens // 2)
            elif recomputable:
                self._budget = replace(self._budget, recompute_above=tokens // 2)
            else:
                raise BurnishError(
                    f"There is not enough memory to train on one episode of {tokens} tokens, even with activation "
                    "checkpointing. Lower rollout.max_episode_tokens, choose a smaller model, or free some memory."
                )
            remedy = "split further" if divisible else "computed again in the backward pass"
            log.warning("A micro-batch of %d tokens ran out of memory. From now on, such are %s.", tokens, remedy)

    def training(self, targets: Targets[Array]) -> Iterator[tuple[Array, Scores[torch.Tensor]]]:
        """Each of this rank's micro-batches: its rows in `targets`, and its differentiable scores.

        One with no rows is filler, which needs a backward pass all the same.
        """
        policy, critic = self._models.policy, self._models.critic
        for rows, tokens, batch in self._split(targets, self._models.trained):
            recompute = tokens > self._budget.recompute_above
            hidden, scores = policy.read(batch, recompute)
            if critic is not None:
                value = critic.head(hidden if critic.shared else critic.body.hidden(batch, recompute))
                scores = replace(scores, value=value)
            yield rows, scores
        for model in self._models.trained:
            model.holder.sum_gradients()
        self._team.sum_gradients(critic.head.parameters() if critic else ())

    @torch.no_grad()
    def score(self, role: Role, targets: Targets[Array]) -> Array:
        """The critic's values, or another model's log-probabilities."""
        critic = self._models.critic if role == "critic" else None
        model = critic.body if critic else self._models.policy if role == "policy" else self._models.frozen[role]
        scores = np.zeros(len(targets.call))
        try:
            for rows, _, batch in self._split(targets, [model]):
                scores[rows] = (critic.head(model.hidden(batch)) if critic else model(batch).logp).cpu().numpy()
        finally:
            model.holder.release()
        return np.sum(self._team.by_share(scores), 0)

    def _split(self, targets: Targets[Array], models: list[Policy]) -> Iterator[tuple[Array, int, Batch]]:
        by_path = not all(model.tier.shares_prefixes for model in models)  # a pass for each sequence
        for pieces in self._rounds(targets, models[0].tier.shares_prefixes, by_path):
            self._between()
            rows, tokens = pieces[self._team.share]
            divisible = len(rows) > 0 and bool(targets.episode[rows[0]] != targets.episode[rows[-1]])
            self._in_hand = tokens, divisible, torch.is_grad_enabled() and tokens <= self._budget.recompute_above
            batch = pack(targets.select(rows)) if len(rows) else _filler()
            if by_path and self._team.sharded:
                paths = len(batch.tree.leaf_paths())
                batch = replace(batch, tree=_padded(batch.tree, max(self._team.everyone(paths)) - paths))
            yield rows, tokens, batch

    def _rounds(self, targets: Targets[Array], shares_prefixes: bool, by_path: bool) -> Iterable[list[Piece]]:
        budget = self._budget
        if not self._team.sharded:
            return ([piece] for piece in micro_batches(targets, budget.tokens, shares_prefixes, budget.saturating))
        # A layer's whole gradient is held until its last pass is done, so there should be as few as an episode allows.
        return deal(targets, 1 if by_path else budget.tokens, shares_prefixes, self._team.shares)


def _filler() -> Batch:
    first = np.zeros(1, dtype=np.int64)
    return Batch(build_tree([FILLER]), rows=first, labels=first, temperature=np.ones(1), kept_ids=None)


def _padded(tree: Tree, count: int) -> Tree:
    """With some more sequences, which predict nothing."""
    for _ in range(count):
        path = len(tree.ids) + np.arange(len(FILLER))
        columns = (tree.ids, FILLER), (tree.depth, path - path[0]), (tree.end, np.full(len(path), path[-1] + 1))
        ids, depth, end = map(np.concatenate, columns)
        tree = Tree(ids, depth, end, [*tree.paths, path])
    return tree
