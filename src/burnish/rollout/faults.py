"""Reporting the episodes that could not be scored, through no fault of the policy's."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType

from burnish.core.errors import BadTask, BurnishError, first_line, suggestion
from burnish.core.records import Episode, Group
from burnish.rollout.rewards import NO_VALUE, Unscorable

log = logging.getLogger("burnish")
WARN_ABOVE = 0.05
_PACKAGE = Path(__file__).parents[1]


class Faults:
    """Marks episodes as failed, and shows the first fault of each cause."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def record(self, episode: Episode, error: BaseException) -> None:
        cause = error.args[0] if isinstance(error, Unscorable) else type(error).__name__
        if isinstance(error, Unscorable):
            explanation = error.args[1]
        elif isinstance(error, BurnishError):
            explanation = f"Task {episode.task_id}: " * isinstance(error, BadTask) + str(error)
            if cause not in self._shown:
                log.warning("An episode could not be scored, and is left out. %s", explanation)
        else:
            explanation = f"Your function raised {cause}: {first_line(error)}. Its traceback is above."
            if cause not in self._shown:
                log.warning("An episode of task %d failed, and is left out:", episode.task_id, exc_info=_theirs(error))
        self._shown.add(cause)
        episode.fail(cause, explanation)


class BatchCheck:
    """Warns if many episodes of a batch could not be scored, and stops the run if none could.

    Only its results show what a function calls its rewards, so the settings that name some are checked here too.
    """

    def __init__(self, weights: Mapping[str, Mapping[str, float]]) -> None:
        self.resumed = False  # A run that goes on has been checked, and a later batch need not show every name.
        self._weights = weights  # by domain
        self._domains: set[str] = set()  # of the episodes that have been scored
        self._names: set[str] = set()  # of their rewards

    def __call__(self, groups: Sequence[Group], batch: str) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        failed = [episode for episode in episodes if episode.failure]
        if len(failed) > WARN_ABOVE * len(episodes):
            commonest = Counter(episode.failure for episode in failed).most_common(1)[0][0]
            explanation = next(episode.error for episode in reversed(failed) if episode.failure == commonest)
            if len(failed) == len(episodes):
                raise BurnishError(f"No episode of {batch} could be scored. {explanation}")
            log.warning(
                "%d of %d episodes of %s could not be scored. %s", len(failed), len(episodes), batch, explanation
            )
        for episode in (episode for episode in episodes if episode.rewards):
            self._domains.add(episode.domain)
            self._names.update(episode.rewards)
            self._names.update(name.removeprefix(NO_VALUE) for name in episode.counts if name.startswith(NO_VALUE))
        weighted = {name for own in self._weights.values() for name in own}
        for name in sorted(weighted):
            all_seen = all(domain in self._domains for domain, own in self._weights.items() if name in own)
            begun = any(name in self._weights[domain] for domain in self._domains)
            # A rare domain may yet give this name, but one that looks misspelt does not wait for that.
            if all_seen or (begun and suggestion(name, self._names - weighted)):
                self.require_reward("reward_weights", name)

    def require_reward(self, setting: str, name: str) -> None:
        """Refuse a setting that names a reward which no episode so far has had."""
        if name not in self._names and not self.resumed:
            names = sorted(self._names)
            raise BurnishError(
                f"{setting} names {name}, but the rewards are {', '.join(names)}.{suggestion(name, names)} Correct or "
                f"remove it. If only some episodes earn {name}, return it for the others too, as 0."
                + " The weight of one domain's own reward goes in domains.NAME.reward_weights."
                * ("" not in self._weights)
            )


def _theirs(error: BaseException) -> tuple[type[BaseException], BaseException, TracebackType | None]:
    """An exception whose traceback starts at the user's function, without our frames that led there."""
    trace = error.__traceback__
    while trace and trace.tb_next and Path(trace.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE):
        trace = trace.tb_next
    return type(error), error, trace
