"""What a step costs the host: processor time with a sampler and a learner that cost nothing, and bytes on disk.

Run `python -m benchmarks.host`. Everything between the model's passes is real: chats, the template, the tokenizer,
credit, splitting and packing, the step's figures, and writing the episodes.
"""

import argparse
import asyncio
import gc
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

import burnish
from benchmarks import prompts, rewards, workloads
from burnish.chat.context import RolloutContext
from burnish.chat.renderer import Renderer
from burnish.config.layers import keyword_layer
from burnish.core.records import Call, Metrics, Request
from burnish.core.targets import Array, Targets
from burnish.core.tree import pack, tree_sizes
from burnish.credit.rewards import RewardCredit
from burnish.kernels.device import keeping_freed_memory
from burnish.kinds import validate
from burnish.language.inputs import build_source, load_inputs
from burnish.learner.microbatch import micro_batches
from burnish.learner.token_stats import LOGP, empty_token_stats, note_on_calls
from burnish.rollout.evaluation import summarise_step
from burnish.rollout.runner import RolloutRunner
from burnish.runtime.threads import Compute
from burnish.store.episodes import encode_groups
from burnish.store.folder import RunFolder
from burnish.store.writer import RunWriter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, TURN_TOKENS, OBSERVATION_TOKENS, TOKEN_BUDGET = 8, 100, 40, 16_384
FRAMING_TOKENS = 10  # what the template adds to a turn, roughly
PARTS = ("turns", "step", "disk")


class FreeSampler:
    """Cuts each reply out of a prepared text, at a place that the request's seed chooses."""

    def __init__(self, text_ids: list[int], stop_id: int, reply_tokens: int) -> None:
        self._ids, self._stop_id, self._length = text_ids, stop_id, reply_tokens
        self._logp = (-np.random.default_rng(0).exponential(size=len(text_ids))).astype(np.float32).tolist()

    async def sample(self, request: Request) -> Call:
        await asyncio.sleep(0)
        start = request.seed % (len(self._ids) - self._length)
        ids, logp = self._ids[start : start + self._length - 1], self._logp[start : start + self._length]
        return Call(request.context_ids, request.sampling, [*ids, self._stop_id], logp, [0] * len(logp), None, "token")

    async def sleep(self) -> None:
        pass


def learn_for_free(targets: Targets[Array]) -> Metrics:
    """Do what the learner does around the model's passes: split, pack, count, and note each token's drift."""
    for rows, _ in micro_batches(targets, TOKEN_BUDGET, shares_prefixes=True):
        pack(targets.select(rows))
    marks = empty_token_stats(len(targets.call))
    marks[LOGP] = targets.sampler_logp + np.random.default_rng(0).normal(0, 0.01, len(targets.call))
    note_on_calls(targets, marks, sampled=True)
    return tree_sizes(targets.calls)


def step_seconds(tokenizer: Any, episodes: int, turns: int, tokens: int) -> Metrics:
    """Return the processor time, over all threads, of each phase of a step of episodes of about so many tokens."""
    text_ids = tokenizer.encode(" ".join(map(prompts.word_problem, range(400))), verbose=False)
    starts = range(0, turns * OBSERVATION_TOKENS, OBSERVATION_TOKENS)
    observations = [tokenizer.decode(text_ids[start : start + OBSERVATION_TOKENS]) for start in starts]

    async def env(chat: Any, task: Any) -> float:
        for observation in observations:
            reply = await chat.ask(f"{task['prompt']} {observation}")
        return len(reply) % 7

    tasks = [{"prompt": str(number)} for number in range(episodes // GROUP_SIZE)]
    rollout = {"groups": len(tasks), "group_size": GROUP_SIZE, "max_tokens": tokens}
    config = validate(keyword_layer({"model": "unused", "tasks": tasks, "env": env, "rollout": rollout}))
    inputs, renderer = load_inputs(config, training=True), Renderer(tokenizer, {tokenizer.eos_token_id}, {})
    sampler: Any = FreeSampler(text_ids, tokenizer.eos_token_id, tokens // turns - OBSERVATION_TOKENS - FRAMING_TOKENS)
    runner = RolloutRunner(inputs.env_specs, sampler, RolloutContext(renderer, config.rollout, config.chat, None))
    source, credit = build_source(config, inputs, runner, sampler), RewardCredit(config.advantage, config.loss)
    no_model: Any = None

    async def step(writer: RunWriter) -> Metrics:
        gc.collect()
        clock = [time.process_time()]
        groups = await source.take(0)
        clock.append(time.process_time())
        targets = await credit(groups, no_model)
        clock.append(time.process_time())
        metrics = learn_for_free(targets)
        clock.append(time.process_time())
        writer.log({"step": 1, **summarise_step(groups, 0)}, encode_groups(groups))
        clock.append(time.process_time())
        phases = dict(zip(("rollout", "credit", "packing", "storing"), np.diff(clock).tolist(), strict=True))
        return {"seconds": clock[-1] - clock[0], **phases, "episode_tokens": metrics["unique_tokens"] / episodes}

    # A run on a CPU has glibc keep freed memory.
    with tempfile.TemporaryDirectory() as folder, RunWriter(RunFolder(Path(folder))) as writer, keeping_freed_memory():
        return Compute().run(step(writer))


def bytes_for_a_token(model: str, questions: Path | None, groups: int, top_k: int | None) -> float:
    """Return the size of `episodes/` after one real step of `math-step`, over the tokens that were sampled."""
    job = workloads.math_step(model, 1, questions, groups)
    rollout = {"groups": job.groups, "group_size": job.group_size, "max_tokens": job.max_tokens, "top_k": top_k}
    with tempfile.TemporaryDirectory() as out:
        settings = {"tasks": job.tasks, "reward": rewards.hashed, "rollout": rollout, "steps": 1}
        run = burnish.train(model=model, out=out, quiet=True, **settings)
        size = sum(file.stat().st_size for file in (run.folder / "episodes").iterdir())
        return size / run.metrics()[0]["sampled_tokens"]


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="disk is the one that runs the model")
    parser.add_argument("--model", default=MODEL, help="whose tokenizer and template are used")
    parser.add_argument("--episodes", type=int, default=512, help="in a step; turns takes an eighth of them")
    parser.add_argument("--questions", type=Path, help="GSM8K's rows, for disk; by default, generated questions")
    parser.add_argument("--groups", type=int, default=8, help="for disk")
    args = parser.parse_args(words)
    tokenizer, figures = AutoTokenizer.from_pretrained(args.model), dict[str, float]()

    def timed(episodes: int, turns: int, tokens: int) -> float:
        phases = step_seconds(tokenizer, max(episodes, GROUP_SIZE), turns, tokens)
        print(f"{episodes} episodes, {turns} turns:", ", ".join(f"{name} {n:.2f}" for name, n in phases.items()))
        return phases["seconds"]

    step_seconds(tokenizer, GROUP_SIZE, 2, 2 * TURN_TOKENS)  # A first step also compiles the template.
    if "turns" in args.only:
        few, many = (min(timed(args.episodes // 8, n, n * TURN_TOKENS) for _ in range(3)) for n in (8, 80))
        figures["times_for_ten_times_the_turns"] = many / few
    for turns in (1, 80) if "step" in args.only else ():
        figures[f"seconds_with_{turns}_turns"] = timed(args.episodes, turns, 80 * TURN_TOKENS)
    for name, top_k in {"bytes": None, "bytes_with_top_k_20": 20}.items() if "disk" in args.only else ():
        figures[name] = bytes_for_a_token(args.model, args.questions, args.groups, top_k)
    print(json.dumps({name: round(figure, 2) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
