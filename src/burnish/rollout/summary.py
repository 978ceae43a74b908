"""The figures of a set of episodes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev

from burnish.core.records import Call, Group, Metrics


def summarise(groups: Sequence[Group]) -> Metrics:
    """What training and evaluation both report. A mean is over the episodes that have the number."""
    episodes = [episode for group in groups for episode in group.episodes]
    numbers = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            numbers["reward"].append(episode.reward)
            for name, value in episode.rewards.items() if list(episode.rewards) != ["reward"] else ():
                numbers[f"reward/{name}"].append(value)
        for name, value in episode.logs.items():
            numbers[f"log/{name}"].append(value)
    sampled = episodes + [episode for group in groups for episode in group.left_out]
    failures = Counter(f"failed/{episode.failure}" for episode in sampled if episode.failure)
    forks = Counter(f"forks/{call.fork}" for episode in episodes for call in episode.calls if call.fork)
    counts: Counter[str] = Counter()
    for episode in sampled:
        counts.update({"stragglers": 1} if episode.dropped == "straggler" else episode.counts)
    return {
        **{name: fmean(values) for name, values in numbers.items()},
        "episodes": len(episodes),
        "truncated": fmean(episode.outcome == "truncated" for episode in episodes),
        "failed": failures.total(),
        **failures,
        "sampled_tokens": sum(episode.sampled_tokens for episode in sampled),
        "turns": fmean(len(episode.calls) for episode in episodes),
        "forks": forks.total(),
        **forks,
        **counts,
    }


def by_domain(groups: Sequence[Group], figures: Callable[[Sequence[Group]], Metrics]) -> Metrics:
    return {
        f"domain/{domain}/{name}": value
        for domain in sorted({group.domain for group in groups} - {""})
        for name, value in figures([group for group in groups if group.domain == domain]).items()
    }


def summarise_step(groups: Sequence[Group], version: int) -> Metrics:
    """With the books: every sampled token is trained, or dropped for a cause. `version` is that of the weights."""
    dropped: Counter[str] = Counter()
    oldest = version
    for episode in (episode for group in groups for episode in group.episodes + group.left_out):
        for call in episode.calls:
            if cause := "failed" if episode.failure else "untrained" if not call.trained else episode.dropped:
                dropped[f"dropped_tokens/{cause}"] += len(call.sampled_ids)
            else:
                oldest = min(oldest, min(call.versions, default=oldest))
    return {
        **summarise(groups),
        **by_domain(groups, summarise),
        "reward_std": pstdev(episode.reward or 0.0 for group in groups for episode in group.scored),
        "constant_groups": fmean(group.constant for group in groups),
        "dropped_tokens": dropped.total(),
        **dropped,
        "lag": version - oldest,
        **_decode_batch([call for group in groups for each in group.episodes + group.left_out for call in each.calls]),
    }


def _decode_batch(calls: Sequence[Call]) -> Metrics:
    """Return the mean and the most replies in a pass, or nothing if the embedded sampler drew none of these."""
    if not (decoded := [call for call in calls if call.company.most]):
        return {}
    mean = sum(len(call.sampled_ids) for call in decoded) / sum(call.company.passes for call in decoded)
    return {"decode_batch": round(mean, 6), "decode_batch_max": max(call.company.most for call in decoded)}
