"""This module is `burnish check --gpu 8xH100`, and prints the layout that a run would take on several cards."""

import math
from collections.abc import Iterator

from burnish.cli.check_memory import RUNGS, open_shapes, step_line
from burnish.core.errors import BurnishError, first_line
from burnish.kernels.device import CONTEXT_BYTES
from burnish.language.config import LanguageConfig
from burnish.language.layouts import ClusterJob, RankLayout, choose_layout, engines_of
from burnish.language.trace import FEW_LAYERS, RankTrace, trace_rank, why_untraced
from burnish.report.display import Display, printable

Columns = list[dict[str, int]]  # for each stage that is shown, its bytes by what they are for


def check_cluster(config: LanguageConfig, display: Display) -> None:
    """Say how a run would use the cards of `cluster.gpus`. Raise the run's own refusal if no layout fits."""
    if config.device != "auto":
        raise BurnishError("--gpu says which device to plan for. Leave out --device.")
    if config.optim.offload:
        raise BurnishError("optim.offload is for one GPU. On several, set cluster.offload instead.")
    config, files, companions = open_shapes(config)
    job = ClusterJob.of(config, files, companions or {}, config.cluster.offload)
    lora = f"LoRA of rank {config.lora.rank}" if config.lora.rank else "every weight"
    display.say(f"{config.model}: {files.config.model_type}, {files.count_parameters():,} parameters")
    display.say(f"{config.method}, {lora}, in {job.plan.precision}, on {job.count} GPUs of {job.card.gigabytes:.3g} GB")
    layout = choose_layout(job)
    sections = {"Layout": _layout_lines(layout), "A rank of each kind of stage": _rank_lines(layout)}
    for title, lines in (sections | ({} if config.supervised else {"Samplers": _sampler_lines(job)})).items():
        display.say(f"\n{title}")
        for line in lines:
            display.say(f"  {printable(line)}".rstrip())
    display.say("\nNone of these figures has been compared with a real GPU. A GB is 10^9 bytes.")


def _layout_lines(layout: RankLayout) -> Iterator[str]:
    rounds, tokens, rung = layout.micro_batches
    yield str(layout)
    if layout.moments != (layout.job.config.optim.moments or "fp32"):
        yield "To fit in memory, Adam's moments are kept in 8 bits (optim.moments)."
    yield step_line(layout.job.step)
    passes = f"{rounds} micro-batches" if rounds > 1 else "one micro-batch"
    yield f"In an update, a rank runs {passes} of {tokens:,} tokens, with {RUNGS[rung]}."


def _rank_lines(layout: RankLayout) -> Iterator[str]:
    job, traces = layout.job, list[RankTrace]()
    if not (obstacle := why_untraced(layout)):
        try:
            traces = [trace_rank(layout, cut) for cut in layout.cuts]
        except Exception as error:  # A family's own code may need numbers, which fake tensors lack.
            obstacle = first_line(error)
    columns = []
    for number, cut in enumerate(layout.cuts):
        column = {"the runtime": CONTEXT_BYTES}
        for role in job.models:
            if traces and role == "policy":
                column |= _traced(traces[number], layout.shard(role, cut) if job.offloads else None)
            else:
                column[f"the {role}, calculated"] = (
                    layout.shard(role, cut) + layout.gathered(role, cut) + layout.activations(role)
                )
        total = sum(column.values())
        columns.append(column | {"in all": total, "left over": int(1e9 * job.card.gigabytes) - total})
    yield from _table("GB on the GPU", layout, columns)
    if not traces:
        yield f"The policy is not traced ({obstacle}), so its traffic is unknown."
        return
    if job.offloads:
        yield from _table("GB on the host", layout, [{"its shard": x.weights + x.gradient + x.moments} for x in traces])
    yield ""
    yield from _table("GB sent for a micro-batch", layout, [x.sent | {"in all": sum(x.sent.values())} for x in traces])
    yield ""
    yield f"The policy is traced on a fake process group. Layers that are alike are scaled up from {FEW_LAYERS + 1}."
    if job.sizes["policy"].experts:
        yield "Tokens are taken to spread evenly over the experts. A rank whose experts are popular needs more."
    if any(column["left over"] < 0 for column in columns):
        raise BurnishError(f"The trace of {layout} does not fit the cards. Lower learner.token_budget, or name more.")


def _traced(trace: RankTrace, adapters: int | None) -> dict[str, int]:
    """Return a rank's parts on its GPU. If its shard is offloaded, only some bytes of `adapters` stay there."""
    shard = {"its shard of the weights": trace.weights, "the gradient": trace.gradient, "Adam's moments": trace.moments}
    return (shard if adapters is None else {"the adapters": adapters}) | {
        "gathered weights and activations": trace.working
    }


def _sampler_lines(job: ClusterJob) -> Iterator[str]:
    cards, replies = engines_of(job)
    engines = math.ceil(job.step.replies / replies)
    where = "as one of cluster.samplers" if cards == 1 else "and you start it yourself and name it in sampler.url"
    yield f"A vLLM or SGLang engine takes {cards} more card{'s' * (cards > 1)}, {where}."
    yield f"It has room for {replies:,} such episodes, so a whole step is decoded together on {engines * cards}."


def _table(title: str, layout: RankLayout, columns: Columns) -> Iterator[str]:
    yield f"{title:<34}" + "".join(f"{f'stage {cut.stage + 1}':>10}" for cut in layout.cuts)
    for what in dict.fromkeys(what for column in columns for what, size in column.items() if size):
        yield f"{what:<34}" + "".join(f"{column.get(what, 0) / 1e9:>10.1f}" for column in columns)
