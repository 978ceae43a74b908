"""Eight turns as a tree, and as one row for each call: the same sampler, learner and lengths on both sides."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks import child
from benchmarks.records import Cost, Job, Turns
from benchmarks.workloads import OBSERVATION_TOKENS, TURNS
from burnish.core.records import Call, Episode, Request, Sampling
from burnish.core.targets import sampled_targets
from burnish.kernels.device import device_of
from burnish.kernels.plan import choose_plan, using_plan
from burnish.kinds import validate
from burnish.language.workers import learner_setup
from burnish.learner.microbatch import Models
from burnish.models.files import ModelFiles
from burnish.runtime.threads import Compute, Stop
from burnish.samplers.embedded import EmbeddedEngine
from burnish.samplers.stops import Stops

T = TypeVar("T")


def play(
    engine: EmbeddedEngine, prompts: list[list[int]], job: Job, turns: int, marks: Iterator[int] | None
) -> list[Episode]:
    """With `marks`, each call starts with a token of its own, so nothing can be shared: each is an episode too."""
    rng, words = random.Random(job.seed), [token for prompt in prompts for token in prompt]
    contexts = [prompt for prompt in prompts for _ in range(job.group_size)]
    episodes = [Episode({}, 0) for _ in contexts]
    for _ in range(turns):
        marked = ([next(marks), *ids[1:]] if marks else ids for ids in contexts)
        requests = [Request(ids, Sampling(job.max_tokens), rng.getrandbits(32)) for ids in marked]
        ended: dict[Request, Call] = engine.step(requests)
        while len(ended) < len(requests):
            ended |= engine.step([])
        for number, request in enumerate(requests):
            episodes[number].calls.append(ended[request])
            contexts[number] = contexts[number] + ended[request].sampled_ids + rng.choices(words, k=OBSERVATION_TOKENS)
    engine.sleep()
    return [Episode({}, 0, calls=[call]) for episode in episodes for call in episode.calls] if marks else episodes


def measure(job: Job, folder: Path) -> Turns:
    settings = {"model": job.model, "tasks": job.tasks, "reward": job.reward}
    config, files, compute = validate(settings), ModelFiles.open(job.model), Compute()
    setup = learner_setup(config, choose_plan())
    chats = [[{"role": "user", "content": task["prompt"]}] for task in job.tasks]
    prompts = files.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with using_plan(setup.loader.plan):
        policy, rows = setup.loader.load(files), []
        engine = EmbeddedEngine(
            policy, Stops((), str), config.sampler.max_batch, device_of(policy.device).most_cache_tokens
        )
        learner = setup.build(Models(policy), compute, Stop())
        embedding = policy.network.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, ids: rows.append(ids[0].numel()))

        def timed(work: Callable[[], T]) -> tuple[T, float, int]:
            rows.clear()
            began = time.perf_counter()
            result = work()
            child.wait_for_device()
            return result, time.perf_counter() - began, sum(rows)

        def step(prompts: list[list[int]], turns: int, marks: Iterator[int] | None = None) -> Cost:
            episodes, sampling_seconds, sampling_tokens = timed(lambda: play(engine, prompts, job, turns, marks))
            targets = sampled_targets(episodes)
            targets = replace(targets, advantage=np.where(targets.episode % 2, 1.0, -1.0))
            metrics, training_seconds, training_tokens = timed(lambda: compute.run(learner.step(targets)))
            unique = int(metrics["unique_tokens"])
            return Cost(unique, sampling_tokens, sampling_seconds, training_tokens, training_seconds, metrics["drift"])

        step(prompts[:1], 2)  # a first step also pays for touching the optimiser's memory
        return Turns(step(prompts, TURNS), step(prompts, TURNS, itertools.cycle(range(len(embedding.weight)))))


if __name__ == "__main__":
    child.answer(measure)
