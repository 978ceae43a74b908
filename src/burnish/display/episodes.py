"""A few episodes, as the model saw and wrote them."""

import textwrap
from collections.abc import Callable, Iterator

from burnish.core.records import Episode, Group
from burnish.display.display import printable

GROUPS = 3


def exact_episodes(detokenise: Callable[[list[int]], str], groups: list[Group]) -> Iterator[str]:
    """The best and the worst of the first groups. What the context before has shown is left out of the next."""
    for group in groups[:GROUPS]:
        ranked = sorted(group.episodes, key=lambda each: float("-inf") if each.reward is None else each.reward)
        shown: list[list[int]] = []
        for episode in dict.fromkeys([ranked[-1], ranked[0]]):
            answer = f" (its answer is {episode.task['answer']!r:.80})" if "answer" in episode.task else ""
            lines = [f"Task {episode.task_id}{answer}: {_verdict(episode)}"]
            for call in episode.calls:
                context = call.context_ids
                known = max((len(ids) for ids in shown if context[: len(ids)] == ids), default=0)
                if context[known:]:
                    lines += [f"  {'then' if known else 'prompt'}:", _quoted(detokenise(context[known:]))]
                lines += [f"  reply ({len(call.sampled_ids)} tokens):", _quoted(detokenise(call.sampled_ids))]
                shown += [context, context + call.sampled_ids]
            yield "\n".join(lines)


def _verdict(episode: Episode) -> str:
    if episode.failure:
        return printable(f"failed ({episode.error or episode.failure})")
    if episode.reward is None:
        return episode.outcome
    parts = ", ".join(f"{name} {value:.3g}" for name, value in episode.rewards.items())
    return printable(f"reward {episode.reward:.3g}{f' ({parts})' * (len(episode.rewards) > 1)}, {episode.outcome}")


def _quoted(text: str) -> str:
    lines = textwrap.indent(printable(text), "    | ", lambda _: True)
    return lines + "    |" if text.endswith("\n") else lines
