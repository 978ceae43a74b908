"""The traced figures as a table."""

from collections.abc import Callable, Iterator, Mapping

from benchmarks.roofline.job import LENGTHS, MAX_TOKENS, Figures


def _share(kind: str) -> Callable[[Figures], str]:
    return lambda figures: f"{figures.learning_shares.get(kind, 0):.0%}"


ROWS: dict[str, Callable[[Figures], str]] = {
    "Replies decoded together, the mean": lambda figures: f"{figures.decoded_together:.0f}",
    "GB moved for a sampled token": lambda figures: f"{figures.gb_per_token:.3f}",
    "Launches in a decoding pass": lambda figures: f"{figures.launches}",
    "Graphs recorded": lambda figures: f"{figures.graphs}",
    "Waits for the device in a burst": lambda figures: f"{figures.waits_per_burst:.1f}",
    "Tokens in the cache": lambda figures: f"{figures.cache_tokens:,}",
    "Sampling, at least, s": lambda figures: f"{figures.sampling_seconds:.1f}",
    "  of which reading weights and keys": lambda figures: f"{figures.sampling_floor_seconds:.1f}",
    "Peak while sampling, GB": lambda figures: f"{figures.sampling_peak_gb:.1f}",
    "Learning, at least, s": lambda figures: f"{figures.learning_seconds:.1f}",
    "  in matrix products": _share("products"),
    "  in attention": _share("attention"),
    "  in fused kernels": _share("fused"),
    "  in the rest": _share("other"),
    "The learner's MFU, at most": lambda figures: f"{figures.mfu_bound:.0%}",
    "Peak while learning, GB": lambda figures: f"{figures.learning_peak_gb:.1f}",
}


def table(traced: Mapping[str, Figures]) -> Iterator[str]:
    yield f"Traced: {len(LENGTHS)} replies of at most {MAX_TOKENS:,} tokens, with a mean of {LENGTHS.mean():,.0f}."
    yield f"{'Qwen3':38}" + "".join(f"{size:>10}" for size in traced)
    for name, show in ROWS.items():
        yield f"{name:38}" + "".join(f"{show(figures):>10}" for figures in traced.values())
