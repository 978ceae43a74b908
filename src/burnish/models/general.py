"""The general tier uses the stock attention and KV cache, one sequence to a row. It is slower, but suits any model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from burnish.core.records import Call
from burnish.core.tree import Tree, build_tree
from burnish.models.tier import RouteRecorder, body_of
from burnish.models.vision import VisionInputs


class GeneralTier:
    """A GeneralTier is a Tier that runs each sequence of a tree through the model separately."""

    name = "general"
    shares_prefixes = False
    cache_dtype = torch.float32
    state_tokens = 0

    def __init__(self, network: Any, *, cached: bool = True, positioned: bool = False) -> None:
        """Wrap a network. With `positioned`, pass position ids, for a body that does not infer them from its cache."""
        self._body, self._device, self._cached = body_of(network), network.device, cached
        self.vision_inputs = VisionInputs(network)
        self.positioned = positioned or self.vision_inputs.axes > 1

    def run(self, ids: Any, **arguments: Any) -> Any:
        return self._body(input_ids=torch.as_tensor(ids, device=self._device), **arguments)

    def read(self, keys: list[int], use_cache: bool) -> Any:
        """Return the body's output for one whole sequence."""
        rows = self.vision_inputs.rows(build_tree([keys]))
        return self.vision_inputs.read(rows, positioned=False, use_cache=use_cache)

    def hidden(self, tree: Tree) -> Tensor:
        rows, pieces, covered = self.vision_inputs.rows(tree), [], 0
        for path in tree.leaf_paths():
            hidden = self.vision_inputs.read(rows.select(path), positioned=False, use_cache=False).last_hidden_state[0]
            pieces.append(hidden[int((path < covered).sum()) :])
            covered = path[-1] + 1
        return torch.cat(pieces)

    def decoder(self) -> "GeneralDecoder":
        return GeneralDecoder(self, self._cached)

    def cache_needed(self, context: Sequence[int]) -> tuple[set[int], int]:
        return set(), len(context)


@dataclass(eq=False)
class _PromptBatch:
    """A _PromptBatch holds calls that began together on one prompt. They stay equally long, so need no padding."""

    calls: list[Call]
    cache: dict[str, Cache]  # under the model's own keyword; empty if every step reads the whole sequence again
    start: int  # the position of a reply's first token


class GeneralDecoder:
    """A GeneralDecoder is the general tier's Decoder. It has no prefix cache, so it reads every context whole."""

    route_log: RouteRecorder | None = None

    def __init__(self, tier: GeneralTier, cached: bool) -> None:
        self._tier, self._cached = tier, cached
        self._batches: list[_PromptBatch] = []

    def leave(self, call: Call, finished: bool) -> None:
        """Do nothing, since the next step drops the row of any call that it is not given."""

    def continues(self, context: Sequence[int]) -> bool:
        return False

    def limit(self, cache_tokens: int, expects_returns: bool) -> None:
        """Do nothing, since the cache holds only the calls of the last step, which the scheduler bounds."""

    def clear(self) -> None:
        self._batches = []

    def step(self, calls: Sequence[Call], burst: int = 1) -> Tensor:
        live = set(calls)
        hidden: dict[Call, Tensor] = {}
        self._batches = [batch for batch in self._batches if live.intersection(batch.calls)]
        for batch in self._batches:
            kept = [row for row, call in enumerate(batch.calls) if call in live]
            if len(kept) < len(batch.calls):
                batch.calls = [batch.calls[row] for row in kept]
                _keep_rows(batch, kept)
            hidden.update(zip(batch.calls, self._decode(batch), strict=True))
        arrivals = defaultdict(list)
        for call in calls:
            if call not in hidden:
                arrivals[tuple(call.context_keys)].append(call)
        for keys, members in arrivals.items():
            output = self._tier.read(list(keys), self._cached)
            cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
            start = len(keys) + self._tier.vision_inputs.shift(members[0].media)
            self._batches.append(_PromptBatch(members, cache, start))
            _keep_rows(self._batches[-1], [0] * len(members))
            if self.route_log:
                self.route_log.note([(self._batches[-1], len(keys))])
                for call in members:
                    self.route_log.fork(call, self._batches[-1])
            hidden.update(dict.fromkeys(members, output.last_hidden_state[0, -1]))
        return torch.stack([hidden[call] for call in calls])

    def _decode(self, batch: _PromptBatch) -> Tensor:
        calls, vision_inputs, arguments = batch.calls, self._tier.vision_inputs, dict[str, Any](batch.cache)
        if calls[0].media and not batch.cache:
            outputs = ((self._tier.read(call.context_keys + call.sampled_ids, False), [call]) for call in calls)
            return torch.cat([self._last_rows(*pair) for pair in outputs])
        if self._tier.positioned and batch.cache:
            position = batch.start + len(calls[0].sampled_ids) - 1
            shape = vision_inputs.axes, len(calls), 1
            arguments["position_ids"] = torch.full(shape, position, device=vision_inputs.device).squeeze(0)
        ids = [call.sampled_ids[-1:] if batch.cache else call.context_ids + call.sampled_ids for call in calls]
        return self._last_rows(self._tier.run(ids, use_cache=bool(batch.cache), **arguments), calls)

    def _last_rows(self, output: Any, calls: list[Call]) -> Tensor:
        """Return each call's last hidden state from the pass that has just run, and log that token's routes."""
        if self.route_log:
            earlier = output.last_hidden_state.shape[1] - 1
            self.route_log.note(part for call in calls for part in ((None, earlier), (call, 1)))
        return output.last_hidden_state[:, -1]


def _keep_rows(batch: _PromptBatch, rows: list[int]) -> None:
    for cache in batch.cache.values():
        cache.reorder_cache(torch.LongTensor(rows))
