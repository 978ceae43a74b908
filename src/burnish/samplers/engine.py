"""Continuous batching: waiting requests join the batch as soon as there is room, and finished replies leave it."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from burnish.core.errors import BurnishError
from burnish.core.media import keyed
from burnish.core.protocols import Weights
from burnish.core.records import Call, Request, Sampling
from burnish.core.targets import Array
from burnish.kernels.draw import Drawn, draw
from burnish.kernels.layout import PAGE
from burnish.kernels.machine import is_out_of_memory
from burnish.models.decoder import LONGEST_BURST
from burnish.models.policy import Policy
from burnish.models.tier import BurstDecoder, Decoder
from burnish.samplers.stops import Stops

log = logging.getLogger("burnish")


@dataclass(frozen=True)
class _Running:
    call: Call
    piece: Call  # what the decoder sees: the same, or after a change of weights, only the rest of the reply
    distribution: Sampling
    shared_pages: set[int]
    own_tokens: int
    uniform: Array  # a random number for each position


class Engine:
    """Synchronous, and for one thread. It keeps the cache of finished calls until it rests."""

    def __init__(
        self,
        policy: Policy,
        stop_ids: Collection[int],
        detokenise: Callable[[list[int]], str],
        max_batch: int,
        cache_tokens: int,
    ) -> None:
        self._policy, self._stops = policy, Stops(stop_ids, detokenise)
        self._max_batch, self._cache_tokens = max_batch, cache_tokens
        # Tokens drawn before the host looks at them. What a reply draws past its end is thrown away, so a CPU, which
        # has nothing to wait for, looks at each.
        self.burst = LONGEST_BURST if policy.device.type == "cuda" else 1
        self._version = 0
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, _Running] = {}
        self._begun: dict[Request, Call] = {}  # of the waiting requests that were interrupted
        self._shapes = {name: tensor.shape for name, tensor in policy.weights().items()}
        self._copied = False  # whether its weights are a copy, and not the learner's own
        self._decoder: Decoder | None = None
        self._conversing = False  # whether, since the last rest, requests have come that one turn does not explain
        self._roomy = True  # until memory runs out; after that the cache never grows for the sake of finished calls

    @torch.no_grad()
    def step(self, arrived: list[Request], cancelled: Collection[Request] = ()) -> dict[Request, Call]:
        """Sample a burst of tokens for every reply in the batch, and give back those that ended.

        After an error, every request is forgotten.
        """
        self._receive(arrived)
        self.cancel(cancelled)
        try:
            self._admit()
            with self._policy.decoding():
                ended = self._sample() if self._running else {}
        except Exception as error:
            running, self._running, self._decoder = self._running, {}, None
            if is_out_of_memory(error) and (len(running) > 1 or (self._conversing and self._roomy)):
                self._start_again_with_fewer(running)
                return {}
            self._waiting.clear()
            self._begun.clear()
            if not is_out_of_memory(error):
                raise
            raise BurnishError(
                "There is not enough memory to sample even one reply. Lower rollout.max_tokens, shorten the prompts, "
                "or free some memory."
            ) from error
        self._leave(ended, finished=True)
        return ended

    def cancel(self, requests: Collection[Request]) -> None:
        if requests:
            self._waiting = deque(request for request in self._waiting if request not in requests)
            self._begun = {request: call for request, call in self._begun.items() if request not in requests}
            self._leave([request for request in self._running if request in requests], finished=False)

    def rest(self) -> None:
        """Give up the cache and any decoding copy of the weights. Replies in flight will read their tokens again."""
        self._policy.forget_decoding_weights()
        self._begun |= {request: state.call for request, state in self._running.items()}
        self._waiting.extendleft(reversed(self._running))
        self._running, self._decoder, self._conversing = {}, None, False

    def vacate(self) -> None:
        """As `rest`; and if the next `load` will replace every weight, give those up too."""
        self.rest()
        for parameter in map(self._policy.network.get_parameter, self._shapes) if self._copied else ():
            parameter.data = parameter.new_empty(0)
        if self._copied and self._policy.device.type == "cuda":
            torch.cuda.empty_cache()

    @torch.no_grad()
    def load(self, weights: Weights, version: int) -> None:
        """The weights are read once and in their own order, since they may be on their way from elsewhere."""
        self.rest()
        own, wrong = dict(self._policy.network.named_parameters()), self._shapes.keys() ^ set(weights)
        if isinstance(weights, dict) and not wrong:  # all at hand, so they can be checked before any is copied
            wrong = {name for name, shape in self._shapes.items() if weights[name].shape != shape}
        for name, weight in () if wrong else weights.items():
            if weight.shape != self._shapes[name]:
                wrong = {name}
                break
            if own[name].data_ptr() != weight.data_ptr():
                own[name].data = own[name].data if own[name].numel() else own[name].new_empty(weight.shape)
                own[name].copy_(weight)
                self._copied = True
        if wrong:
            raise BurnishError(
                f"The weights for the sampler do not fit its model: {min(wrong)} is missing, unknown or of another "
                "shape. Give it every parameter of the same model."
            )
        self._version = version

    def _receive(self, arrived: list[Request]) -> None:
        """One-turn tasks come at once, to an idle engine, and continue nothing. The cache does not grow for them."""
        if arrived and not self._conversing and self._decoder is not None:
            continuing = (self._decoder.continues(keyed(each.context_ids, each.media)) for each in arrived)
            self._conversing = bool(self._running or self._waiting) or any(continuing)
        self._waiting.extend(arrived)

    def _admit(self) -> None:
        """First come, first served, while the cache could hold every reply at its longest. One is always let in.

        Finished calls do not count, because they give way.
        """
        if not self._waiting or len(self._running) >= self._max_batch:
            return
        pages: set[int] = set().union(*(state.shared_pages for state in self._running.values()))
        tokens = sum(state.own_tokens for state in self._running.values())
        while self._waiting and len(self._running) < self._max_batch:
            request = self._waiting[0]
            call = piece = self._begun.get(request) or Call(request.context_ids, request.sampling, media=request.media)
            if call.sampled_ids:
                left = replace(request.sampling, max_tokens=request.sampling.max_tokens - len(call.sampled_ids))
                piece = Call(request.context_ids + call.sampled_ids, left, media=request.media)
            shared, own = self._policy.tier.cache_needed(piece.context_keys, piece.sampling.max_tokens)
            pages |= shared
            tokens += own
            if self._running and tokens + PAGE * len(pages) > self._cache_tokens:
                return
            uniform = np.random.default_rng(request.seed).random(request.sampling.max_tokens)
            self._begun.pop(request, None)
            distribution = replace(request.sampling, max_tokens=0, stop=())
            self._running[self._waiting.popleft()] = _Running(call, piece, distribution, shared, own, uniform)

    def _leave(self, requests: Collection[Request], finished: bool) -> None:
        for request in requests:
            assert self._decoder is not None
            self._decoder.leave(self._running.pop(request).piece, finished)

    def _start_again_with_fewer(self, running: Collection[Request]) -> None:
        """The replies in flight have their seeds, so they draw the same tokens again."""
        self._max_batch, self._roomy = max(len(running) // 2, 1), False
        log.warning("The sampler ran out of memory, and now decodes at most %d replies together.", self._max_batch)
        self._waiting.extendleft(reversed(list(running)))

    def _sample(self) -> dict[Request, Call]:
        requests, states = list(self._running), list(self._running.values())
        by_distribution: dict[Sampling, list[int]] = {}
        for row, state in enumerate(states):
            by_distribution.setdefault(state.distribution, []).append(row)
        ended = {}
        for rows, burst in zip(by_distribution.values(), self._draw_burst(states, by_distribution), strict=True):
            ids, logp = (
                torch.stack(column, 1).tolist() for column in zip(*((x.ids, x.logp) for x in burst), strict=True)
            )
            kept = [x.kept_ids.tolist() for x in burst if x.kept_ids is not None]
            for index, row in enumerate(rows):
                call, piece = states[row].call, states[row].piece
                if self._extend(call, ids[index], logp[index], [sets[index] for sets in kept]):
                    ended[requests[row]] = call
                if piece is not call:
                    piece.sampled_ids = call.sampled_ids[len(piece.new_ids) - len(call.new_ids) :]
        return ended

    def _draw_burst(self, states: list[_Running], by_distribution: dict[Sampling, list[int]]) -> list[list[Drawn]]:
        """For each distribution, the draws of its rows at each token. Only the first token waits for the host."""
        decoder = self._decoder = self._decoder or self._policy.tier.decoder(self._cache_tokens)
        if self._conversing and self._roomy:
            decoder.expect_returns()
        ahead = [state.uniform[len(state.call.sampled_ids) :] for state in states]
        length = min(self.burst, *map(len, ahead)) if self.burst > 1 and isinstance(decoder, BurstDecoder) else 1
        uniform = torch.as_tensor(np.array([numbers[:length] for numbers in ahead]).T, device=self._policy.device)
        members = [torch.tensor(rows, device=uniform.device) for rows in by_distribution.values()]
        bursts: list[list[Drawn]] = [[] for _ in members]
        ids = uniform.new_zeros(len(states), dtype=torch.int64)
        hidden = decoder.step([state.piece for state in states])
        for position in range(length):
            if position and isinstance(decoder, BurstDecoder):
                hidden = decoder.advance(ids)
            logits = self._policy.logits(hidden)
            for sampling, rows, burst in zip(by_distribution, members, bursts, strict=True):
                burst.append(draw(logits[rows] if members[1:] else logits, uniform[position][rows], sampling))
                ids = ids.index_copy(0, rows, burst[-1].ids)
        return bursts

    def _extend(self, call: Call, ids: list[int], logp: list[float], kept_ids: list[list[int]]) -> bool:
        """Add a burst to a reply, up to its end. True if it ended."""
        for position, token in enumerate(ids):
            if not math.isfinite(logp[position]):
                raise BurnishError(
                    "The model's logits are not finite. Train again with a lower optim.lr, or a higher temperature."
                )
            call.sampled_ids.append(token)
            call.sampler_logp.append(logp[position])
            call.versions.append(self._version)
            if kept_ids:
                call.kept_ids = call.kept_ids or []
                call.kept_ids.append([id_ for id_ in kept_ids[position] if id_ >= 0])
            if reason := self._stops.reason(call):
                call.stop_reason = reason
                return True
        return False
