"""The learner: every update that one batch feeds, each over micro-batches of token trees."""

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from burnish.core.errors import Interrupted
from burnish.core.protocols import Role, State, Weights
from burnish.core.records import Learnt, Metrics
from burnish.core.seeds import derive_seed
from burnish.core.targets import Array, Scores, Targets, distinct
from burnish.core.tree import tree_sizes
from burnish.kernels.shards import local
from burnish.learner.microbatch import Budget, MicrobatchRunner, Models, mini_batches
from burnish.learner.optimiser import Optimiser, Part
from burnish.learner.settings import OptimSettings
from burnish.losses.reduce import Loss, Terms, masked_reduce
from burnish.losses.settings import CriticSettings
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh
from burnish.runtime.system import collecting_seldom
from burnish.runtime.threads import Compute, Stop

LOGP, ADVANTAGE, MASKED, CLIPPED = range(4)  # the rows of marks, which are [4, targets] and NaN where no pass was made
_POWERS = 10.0 ** np.arange(16.0)
Tally = tuple[float, dict[str, float], Array]  # a rank's loss, its statistics, and marks that are NaN elsewhere


def empty_token_stats(count: int) -> Array:
    return np.full((4, count), np.nan, np.float32)


def token_stats_of(logp: Tensor, targets: Targets[Tensor], terms: Terms) -> Tensor:
    known, no = terms.statistics, torch.zeros_like(logp, dtype=torch.bool)
    rows = logp, known.get("_advantage", targets.advantage), ~known.get("_kept", ~no), known.get("clipped", no)
    return torch.stack([row.detach().float() for row in rows])


def accumulated(earlier: Array, later: Array) -> Array:
    """A token keeps the numbers of its first update, and is masked or clipped if it was in any."""
    first = np.where(np.isnan(earlier), later, earlier)
    return np.concatenate([first[:MASKED], np.fmax(earlier, later)[MASKED:]])


@collecting_seldom()
def note_on_calls(targets: Targets[Array], token_stats: Array, sampled: bool) -> None:
    advantage = np.where(np.isnan(token_stats[ADVANTAGE]), targets.advantage, token_stats[ADVANTAGE])
    seen = (
        _rounded(token_stats[LOGP] - targets.sampler_logp, 2)
        if sampled
        else _rounded(token_stats[LOGP].astype(float), 3)
    )
    starts = np.flatnonzero(np.diff(targets.call, prepend=-1)).tolist()
    if not starts:
        return
    # Each question is put to all the calls at once, since a step of many turns has tens of thousands.
    trained, finite = np.logical_or.reduceat(targets.weight, starts), np.logical_and.reduceat(np.isfinite(seen), starts)
    varied = np.maximum.reduceat(advantage, starts) != np.minimum.reduceat(advantage, starts)
    firsts = _rounded(advantage[starts], 3).tolist()
    masked, clipped = (np.logical_or.reduceat(token_stats[row] == 1, starts) for row in (MASKED, CLIPPED))
    for at, rows in enumerate(map(slice, starts, [*starts[1:], None])):
        if not trained[at]:
            continue
        learnt = Learnt()
        if sampled:
            own = _rounded(advantage[rows], 3).tolist() if varied[at] else [firsts[at]]
            learnt["advantage"] = own if len(set(own)) > 1 else own[:1]
        if finite[at]:
            learnt["drift" if sampled else "logp"] = seen[rows].tolist()
        if masked[at]:
            learnt["masked"] = np.flatnonzero(token_stats[MASKED, rows] == 1).tolist()
        if clipped[at]:
            learnt["clipped"] = np.flatnonzero(token_stats[CLIPPED, rows] == 1).tolist()
        targets.calls[targets.call[rows.start]].learnt = learnt


def _rounded(values: Array, digits: int) -> Array:
    """To significant digits. A whole number over a power of ten is written with no more than those."""
    size = np.floor(np.log10(np.clip(np.abs(values), 1e-12, 10.0 ** (digits - 1))))
    scale = _POWERS[(digits - 1 - np.nan_to_num(size)).astype(np.intp)]
    return np.round(values * scale) / scale


class TreeLearner:
    def __init__(
        self,
        models: Models,
        loss: Loss,
        optim: OptimSettings,
        critic: CriticSettings,
        *,
        budget: Budget,
        seed: int,
        compute: Compute,
        stop: Stop,
        mesh: Mesh = SINGLE_PROCESS,
    ) -> None:
        self._policy, self._loss, self._optim, self._seed = models.policy, loss, optim, seed
        self._compute, self._stop, self._mesh, self._models = compute, stop, mesh, models
        self._microbatches = MicrobatchRunner(models, budget, self._check_for_stop, mesh)
        self._optimisers = {metric: Optimiser(parts, optim, mesh) for metric, parts in _parts(models, critic).items()}
        self.steps = self.updates = 0
        self._moved = False  # whether this step has made an update
        self._token_stats = empty_token_stats(0)

    async def step(self, samples: Targets[Array]) -> Metrics:
        metrics = await self._compute(self._step, samples)
        note_on_calls(samples, *self.token_stats())
        return metrics

    def token_stats(self) -> tuple[Array, bool]:
        """Of the last step's tokens, and whether those were sampled."""
        return self._token_stats, self._loss.sampled

    async def score(self, role: Role, targets: Targets[Array]) -> Scores[Array]:
        return await self._compute(self._score, role, targets)

    def weights(self) -> Weights:
        return self._policy.weights()

    def state_dict(self) -> State:
        return {"steps": self.steps, **self._tensors()}

    def load_state_dict(self, state: State) -> None:
        self.steps = state["steps"]
        for name, tensor in self._tensors().items():
            local(tensor).copy_(local(state[name]))

    @torch.enable_grad()
    def backward(self, targets: Targets[Array]) -> tuple[Metrics, Array]:
        """Give the parameters the loss's gradient. Also gives the marks of the rows that got a pass."""
        self._drop_gradient()
        preview = self._tensor(self._microbatches.score("policy", targets).logp) if self._loss.needs_preview else None
        divisors = self._loss.divisors(targets.map(self._tensor), preview)
        passed, eligible = self._worth_a_pass(targets), targets.eligible
        episodes = len(distinct(targets.episode[eligible]))
        # Figures stay on the device until the last pass, so that the host packs a micro-batch while a GPU works.
        figures: list[tuple[str, Tensor]] = []
        stats_by_rows: list[tuple[Array, Tensor]] = []
        for rows, scores, balance in self._microbatches.training(targets.select(passed)):
            if not len(rows):
                self._mesh.agreed(lambda: None)
                (0 * (scores.logp if scores.value is None else scores.logp + scores.value)).sum().backward()
                continue
            columns = targets.select(passed[rows]).map(self._tensor)
            terms = self._mesh.agreed(partial(self._loss, scores, columns, divisors))
            total = terms.loss.sum()
            if balance is not None:
                total = total + self._models.balance * balance.sum() / episodes
                figures.append(("_balance", balance.detach().sum().double() / episodes))
            drift = {"drift": (scores.logp - columns.sampler_logp).abs()} if self._loss.sampled else {}
            for name, values in (drift | terms.statistics).items():
                figures.append((name, masked_reduce(values.detach().double(), columns.eligible, reduction="sum")))
            figures.append(("_loss", total.detach()))
            stats_by_rows.append((passed[rows], token_stats_of(scores.logp, columns, terms)))
            total.backward()
        loss, sums, token_stats = reduce(
            _joined, self._mesh.all_gather_dp(_tally(figures, stats_by_rows, len(eligible)))
        )
        skipped = targets.select(np.setdiff1d(np.flatnonzero(eligible), passed, assume_unique=True))
        own = {"loss": loss} | ({"balance": sums.pop("_balance")} if "_balance" in sums else {})
        return own | self._loss.report(sums, int(eligible[passed].sum()), skipped), token_stats

    def _step(self, targets: Targets[Array]) -> Metrics:
        optim, rate = self._optim, self._optim.rate(self.steps)
        seeds = [derive_seed(self._seed, "epoch", self.steps, epoch) for epoch in range(optim.epochs)]
        plan = [rows for seed in seeds for rows in mini_batches(targets, optim.minibatches, seed)]
        start = self._start_of_later_rows(targets, plan)
        reports: list[Metrics] = []
        self._token_stats = empty_token_stats(len(targets.call))
        try:
            for rows in plan:
                part = (targets if start is None or not reports else replace(targets, start_logp=start)).select(rows)
                report, token_stats = self._microbatches.within_memory(partial(self._clipped_gradient, part))
                self._token_stats[:, rows] = accumulated(self._token_stats[:, rows], token_stats)
                if start is not None and not reports:
                    start[rows] = np.where(np.isnan(token_stats[LOGP]), start[rows], token_stats[LOGP])
                reports.append(report)
                self._update(rate)
        finally:
            self._moved = False
            self._drop_gradient()
        self.steps += 1
        means = {name: fmean(report.get(name, 0) for report in reports) for report in reports for name in report}
        if self._loss.sampled:  # later updates differ from the sampler on purpose
            means["drift"] = reports[0].get("drift", 0.0)
        return means | {
            "lr": rate,
            "trained_tokens": int(targets.eligible.sum()),
            **tree_sizes(targets.calls),
        }

    def _start_of_later_rows(self, targets: Targets[Array], plan: list[Array]) -> Array | None:
        """The starting log-probabilities that the first update will not give for free; None if none are needed."""
        if len(plan) == 1 or not self._loss.needs_start or targets.start_logp is not None:
            return None
        needed = np.full(len(targets.call), self._loss.needs_preview) | self._loss.active(targets)
        needed[plan[0]] &= self._loss.needs_preview & ~self._loss.active(targets)[plan[0]]
        start, rows = targets.sampler_logp.copy(), targets.whole_episodes(needed)
        start[rows] = self._score("policy", targets.select(rows)).logp
        return start

    def _clipped_gradient(self, targets: Targets[Array]) -> tuple[Metrics, Array]:
        report, token_stats = self.backward(targets)
        return report | {metric: optimiser.clip() for metric, optimiser in self._optimisers.items()}, token_stats

    def _update(self, rate: float) -> None:
        self.updates, self._moved = self.updates + 1, True
        for optimiser in self._optimisers.values():
            optimiser.update(rate)

    def _score(self, role: Role, targets: Targets[Array]) -> Scores[Array]:
        return self._microbatches.within_memory(partial(self._microbatches.score, role, targets))

    def _drop_gradient(self) -> None:
        for model in self._models.trained + self._models.teachers:
            model.scope.release()
        for optimiser in self._optimisers.values():
            optimiser.drop_gradient()

    def _worth_a_pass(self, targets: Targets[Array]) -> Array:
        """The rows of the episodes that can give a gradient; or else of one, so that drift is always measured."""
        eligible = targets.eligible
        active = eligible if self._models.balance else self._loss.active(targets)
        return targets.whole_episodes(active if active.any() else eligible & (eligible.cumsum() == 1))

    def _check_for_stop(self) -> None:
        # Once the weights have moved, only the whole step can be saved.
        if not self._moved and any(self._mesh.all_gather(self._stop.signal is not None)):
            raise Interrupted

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for each in self._optimisers.values() for name, tensor in each.tensors().items()}

    def _tensor(self, column: Array) -> Tensor:
        dtype = torch.float32 if column.dtype.kind == "f" else None
        return torch.as_tensor(column, dtype=dtype, device=self._policy.device)


def _parts(models: Models, settings: CriticSettings) -> dict[str, dict[str, Part]]:
    """What is clipped together, under the name of its norm's metric."""
    policy, critic = {"": Part(models.policy.network)}, models.critic
    if critic is None:
        return {"grad_norm": policy}
    head = {"critic/head.": Part(critic.head, settings.head_lr)}
    if critic.shared:
        return {"grad_norm": policy | head}
    return {"grad_norm": policy, "critic_grad_norm": {"critic/": Part(critic.body.network, settings.lr)} | head}


def _tally(figures: list[tuple[str, Tensor]], stats_by_rows: list[tuple[Array, Tensor]], count: int) -> Tally:
    """Bring the micro-batches' figures and marks to the host, and add them up."""
    sums: dict[str, float] = defaultdict(float)
    for name, figure in figures:
        sums[name] += figure.item()
    token_stats = empty_token_stats(count)
    for rows, own in stats_by_rows:
        token_stats[:, rows] = own.cpu().numpy()
    return sums.pop("_loss", 0.0), sums, token_stats


def _joined(one: Tally, other: Tally) -> Tally:
    sums = {name: one[1].get(name, 0) + other[1].get(name, 0) for name in one[1] | other[1]}
    return one[0] + other[0], sums, np.fmax(one[2], other[2])
