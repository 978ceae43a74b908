"""Rows, settings and targets for small runs that learn from a data set."""

import asyncio
from functools import cache

import numpy as np
from transformers import AutoTokenizer

from burnish.core.records import Episode, Group
from burnish.credit.imitation import ImitationCredit, PreferenceCredit
from tests.support import ranks
from tests.support.conversations import said, user

WORDS = ["a", "hello there", "no", "one two three four", "hm, well", "so it is"]
TALKS = [
    [user(f"ask {word}"), said(WORDS[-at]), *[user("more"), said(word)] * (at % 2)] for at, word in enumerate(WORDS)
]
ROWS = {
    "sft": [{"messages": messages} for messages in TALKS],
    "dpo": [
        {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": [said(f"{WORDS[at - 2]}!")]}
        for at, messages in enumerate(TALKS)
    ],
}
ROWS |= dict.fromkeys(("orpo", "simpo"), ROWS["dpo"])
ROWS["reward_model"] = [row | {"margin": at / 4} for at, row in enumerate(ROWS["dpo"])]
# The replies begin alike and most are desirable, so a step makes them likelier after any prompt, and the KL is above 0.
ROWS["kto"] = [
    {"prompt": row["prompt"], "completion": [said(f"well then, {WORDS[at]}")], "label": at % 3 > 0}
    for at, row in enumerate(ROWS["dpo"])
]


def small(model, method, out, **changes):
    """Each step has every row."""
    hardware = {"precision": "fp32", "device": "cpu", "threads": 1, "quiet": True}
    learning = {"tasks": ROWS[method], "rollout": {"groups": len(WORDS)}, "optim": {"lr": 1e-2}}
    return {"model": model, "method": method, "out": str(out)} | hardware | learning | changes


@cache
def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


def written_targets_of(method):
    """With lengths of all kinds, and for DPO a reference that is not the policy."""
    random, groups = np.random.default_rng(0), ranks.uneven_groups((2, 4, 2, 2))
    episodes = [episode for group in groups for episode in group.episodes]
    if method == "sft":
        return asyncio.run(ImitationCredit()(groups))
    for number, episode in enumerate(episodes):
        for call in episode.calls:
            call.reward = (-1.0) ** number
    pairs = [Group(at, [Episode({}, at, calls=episodes[2 * at].calls + episodes[2 * at + 1].calls)]) for at in range(5)]
    credit = PreferenceCredit(5)
    credit._sums[:] = random.normal(-40, 5, (5, 2))
    return asyncio.run(credit(pairs))
