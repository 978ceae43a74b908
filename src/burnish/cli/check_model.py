"""This module is `burnish check`, which reports on a model without reading its weights."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from burnish.chat.context import EpisodeContext, RolloutContext
from burnish.chat.history import CAUSES, Hints, NotExtended
from burnish.chat.labelling import Labeller
from burnish.chat.messages import END_THINK, Turn
from burnish.chat.renderer import Frame, Renderer
from burnish.chat.special_tokens import BREAK
from burnish.cli.check_memory import memory_lines, plan_lines
from burnish.core.errors import BurnishError
from burnish.core.records import Call, Episode, Message, Request
from burnish.core.tree import build_tree, input_ids
from burnish.kernels.plan import Plan
from burnish.language.config import LanguageConfig
from burnish.language.memory import Estimate, memory_needs
from burnish.language.model import fitted_to_model, open_model
from burnish.language.plan import estimate_here, refusal, with_savings
from burnish.language.trainer import Trainer
from burnish.models.files import ModelFiles
from burnish.models.lora import cannot_go_on, settings_of
from burnish.models.parity import choose_tier
from burnish.report.display import Display, printable

TURNS, QUESTION, REASONING, ANSWER = 8, "why " * 49 + "why", "hm " * 399 + "hm", "so " * 99 + "so"
RANK = 16  # of the adapters whose memory is given, unless another is asked for


def check_model(config: LanguageConfig, display: Display) -> None:
    model = open_model(config)
    with Trainer.from_config(fitted_to_model(config, model), model, Display(quiet=True), must_fit=False) as trainer:
        _report(trainer, display)


def _report(trainer: Trainer, display: Display) -> None:
    config, plan, files, renderer = trainer.config, trainer.plan, trainer.model.files, trainer.model.renderer
    vision = "; it sees pictures" if trainer.model.sees() else ""
    context = f", a context of {files.context_length:,} tokens" if files.context_length else ""
    display.say(f"{config.model}: {files.config.model_type}, {files.count_parameters():,} parameters{context}{vision}")
    estimate = estimate_here(config, plan, files, trainer.model.companions)
    assert estimate is not None, "a check has no cluster"
    sections = {"Adapter": _adapter(files)} if files.adapter else {}
    sections |= {
        "Tier": _tier(files, plan),
        "Stop tokens": _stops(files, renderer),
        "Chat template": _template(files, renderer),
        "History modes": _histories(files, renderer, config),
        "Memory": _memory(files, config, plan, estimate.memory.device),
        "With these settings": _planned(estimate),
    }
    for title, lines in sections.items():
        display.say(f"\n{title}")
        try:
            for line in lines:
                display.say(f"  {printable(line)}")
        except BurnishError as error:
            display.say(f"  Refused: {printable(str(error))}")


def _adapter(files: ModelFiles) -> Iterator[str]:
    yield f"Its base is {files.source.path}" + (f", at {files.source.revision}." if files.source.revision else ".")
    if obstacle := cannot_go_on(files):
        yield f"It {obstacle}, so it can only be merged into that base."
    else:
        own = settings_of(files)
        layers = ", ".join(own.targets) or "every linear layer" + ("" if own.experts else ", but no routed expert")
        yield f"It can go on training: rank {own.rank}, alpha {own.alpha:g}, on {layers}."


def _tier(files: ModelFiles, plan: Plan) -> Iterator[str]:
    # The check reads only a small copy, so this memory is never touched.
    tier, reason = choose_tier(files.empty_network().to_empty(device="cpu"), plan.dtype)
    meaning = "a shared prefix is computed once" if tier.shares_prefixes else "each sequence is computed alone"
    yield f"{tier.name}: {meaning}" + (f" ({reason})" if reason else "")


def _stops(files: ModelFiles, renderer: Renderer) -> Iterator[str]:
    stops = ", ".join(f"{files.detokenise([id_])} ({id_})" for id_ in sorted(files.stop_ids))
    yield stops or "None, so every reply runs to its limit. Set rollout.stop."
    if renderer.has_template:
        turns = [_said("user", "Q"), _said("assistant", "ANSWER"), _said("user", "QUESTION")]
        between = renderer.render(turns).rpartition("ANSWER")[2].partition("QUESTION")[0]
        if not files.stop_ids.intersection(renderer.special_tokens.encode(between, continuing=True)):
            yield f"The template ends a reply with {_plain(between)!r}, which has none of them. Set rollout.stop."


def _template(files: ModelFiles, renderer: Renderer) -> Iterator[str]:
    if not renderer.has_template:
        yield "None: a prompt is plain text, which the model continues."
        return
    yield f"One question becomes {_plain(renderer.render([_said('user', 'QUESTION')]))!r}"
    protocol = "its own way" if renderer.template.native else "by a plain-text protocol, as it has none"
    yield f"Tools are called {protocol}."
    reasons = _reasons(files, renderer)
    reply = _said("assistant", "  ANSWER  ") | ({"reasoning_content": "REASONING"} if reasons else {})
    later = renderer.render([_said("user", "Q"), reply, _said("user", "Q")])
    try:
        instructed = "INSTRUCTION" in renderer.render([_said("system", "INSTRUCTION"), _said("user", "Q")])
    except BurnishError:
        instructed = False
    kept = {
        "the reasoning of earlier turns": not reasons or "REASONING" in later,
        "the white space around a reply": "  ANSWER  " in later,
        "a system message": instructed,
    }
    dropped = [what for what, is_kept in kept.items() if not is_kept]
    yield f"It drops {', and '.join(dropped) or 'nothing of a system message or an earlier reply'}."


def _histories(files: ModelFiles, renderer: Renderer, config: LanguageConfig) -> Iterator[str]:
    renderer.require_template()
    reasons = _reasons(files, renderer)
    reply = _said("assistant", ANSWER) | ({"reasoning_content": REASONING} if reasons else {})
    call = Labeller(renderer, None).call([_said("user", QUESTION), reply], Frame())
    reasoning = " after 400 of reasoning" if reasons else ""
    yield f"{TURNS} turns, each a question of 50 words and a reply of 100{reasoning}:"
    for mode in ("template", "keep", "strict"):
        chat = config.chat.model_copy(update={"history": mode})
        try:
            calls = asyncio.run(_converse(RolloutContext(renderer, config.rollout, chat, None), call))
        except NotExtended:
            yield f"{mode:<9}stops the run at the second turn"
            continue
        rows, forks = list(map(input_ids, calls)), Counter(call.fork for call in calls if call.fork)
        branching = "".join(f"; {n} branches, as {CAUSES.get(why, 'a stop token differs')}" for why, n in forks.items())
        longest = max(map(len, rows)) + 1
        yield f"{mode:<9}{len(build_tree(rows).ids):,} tokens computed, {longest:,} in the longest context{branching}"


async def _converse(rollout_context: RolloutContext, reply: Call) -> list[Call]:
    async def sample(request: Request) -> Call:
        return replace(reply, new_ids=request.context_ids, sampling=request.sampling)

    rollout = rollout_context.rollout.model_copy(update={"max_tokens": len(reply.sampled_ids)})
    roomy = replace(rollout_context, rollout=rollout)
    context, messages, previous = EpisodeContext(roomy, Episode({}, 0), sample, 0), list[Message](), None
    for turn in range(TURNS):
        messages.append(_said("user", QUESTION))
        answer, previous = await context.exchange(Turn(list(messages)), turn, Hints(previous, own=True))
        messages.append(answer.message)
    return context.episode.calls


def _memory(files: ModelFiles, config: LanguageConfig, plan: Plan, free: int) -> Iterator[str]:
    yield f"{free / 1e9:.1f} GB are free on {config.device}. In {config.precision}, before activations and the cache:"
    rank = config.lora.rank or (files.adapter.rank if files.adapter and not cannot_go_on(files) else RANK)
    for name, adapters in {"Sampling": None, "Training every weight": None, f"LoRA of rank {rank}": rank}.items():
        if adapters and not config.lora.rank and not find_spec("peft"):
            yield "LoRA takes less. Its figure needs the extra lora."
            return
        own = config.model_copy(update={"lora": config.lora.model_copy(update={"rank": adapters})})
        needed = sum(memory_needs(own, plan, files, None if name == "Sampling" else {}).least.values())
        yield f"{name}: {needed / 1e9:.1f} GB" + (", which is more than that" if needed > free else "")


def _planned(estimate: Estimate) -> Iterator[str]:
    if not (estimate := with_savings(estimate)).fits:
        raise refusal(estimate)
    yield from plan_lines(estimate)
    yield from memory_lines(estimate)


def _reasons(files: ModelFiles, renderer: Renderer) -> bool:
    return END_THINK in str(files.tokenizer.chat_template) or bool(renderer.template.layout.markers)


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _plain(text: str) -> str:
    return text.replace(BREAK, "")
