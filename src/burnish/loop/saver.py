"""When a run is checkpointed, and which checkpoints stay."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.core.protocols import Learner, State, Stateful
from burnish.core.records import Metrics
from burnish.report.findings import merit
from burnish.store.checkpoints import Checkpoints
from burnish.store.settings import CheckpointSettings


class Saver:
    """Saves the state as it stood at the last whole step, even if the next step has begun."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        settings: CheckpointSettings,
        learner: Learner[Any],
        model_step: int | None,
        comparable_from: int,
        **others: Stateful,
    ) -> None:
        """The checkpoint of `model_step` stays until the model is replaced. The best is from `comparable_from` on."""
        self._checkpoints, self._settings, self._learner = checkpoints, settings, learner
        self._model_step, self._comparable_from = model_step, comparable_from
        self._seams: Mapping[str, Stateful] = {"learner": learner, **others}
        self._states: dict[str, State] = {}
        self._updates = learner.updates
        self._saved_at = time.monotonic()
        self.step = self.saved_step = 0

    def restore(self, step: int) -> None:
        if step:
            self._checkpoints.restore(step, self._seams)
        self.saved_step = step
        self.mark(step)

    def mark(self, step: int) -> None:
        """A step is whole. Its tensors are not copied, so the mark holds only until the next update begins."""
        self._states = {name: seam.state_dict() for name, seam in self._seams.items()}
        self.step, self._updates = step, self._learner.updates

    def due(self, evals: Sequence[Metrics]) -> bool:
        every, minutes = self._settings.every, self._settings.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return bool(every and self.step % every == 0) or overdue or self.step in self._best(evals)

    def save(self, evals: Sequence[Metrics]) -> None:
        if self.step != self.saved_step and self._updates == self._learner.updates:
            self._checkpoints.save(self.step, self._states)
            self.saved_step, self._saved_at = self.step, time.monotonic()
        self._checkpoints.prune(self._settings.keep, spare=[*self._best(evals), self._model_step or 0])

    def model_replaced(self, evals: Sequence[Metrics]) -> None:
        self._model_step = None
        self._checkpoints.prune(self._settings.keep, spare=self._best(evals))

    def _best(self, evals: Sequence[Metrics]) -> list[int]:
        candidates = {step for step in (*self._checkpoints.steps(), self.step) if step >= self._comparable_from}
        scored = [row for row in evals if self._settings.best is not False and row["step"] in candidates]
        return [int(max(scored, key=merit)["step"])] if scored else []
