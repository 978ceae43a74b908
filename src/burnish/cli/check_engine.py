"""This module is `burnish check-engine`, which compares a live vLLM or SGLang engine with plain transformers."""

import asyncio
import secrets
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.core.protocols import Weights
from burnish.core.records import Call, Request
from burnish.core.targets import Array, Targets
from burnish.kernels.linear import DOWN, UP
from burnish.kernels.plan import choose_plan
from burnish.language.config import LanguageConfig
from burnish.language.model import open_files
from burnish.language.workers import sampler_setup
from burnish.models.files import ModelFiles
from burnish.models.lora import Adapters
from burnish.report.display import Display
from burnish.runtime.threads import Compute
from burnish.samplers.check import TOKENS, check_against, difference, probe
from burnish.samplers.remote import RemoteSampler
from burnish.samplers.server import Generation
from burnish.samplers.setup import prompt_ids, tolerance
from burnish.store.weights import WeightStore

TEMPERATURE = 0.7  # at 1, an engine that ignores it would pass
LONG_REPLY = 512


def examine(config: LanguageConfig, display: Display) -> None:
    files, compute = open_files(config), Compute()
    setup = sampler_setup(config, choose_plan(config.device, config.precision, config.threads, "torch"), files)
    with ExitStack() as stack:
        try:
            Path(config.out or ".").mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="check-engine-", dir=config.out or "."))
        except OSError as error:
            raise BurnishError(f"{config.out or '.'} cannot be written: {error.strerror}. Set --out.") from None
        weight_store = setup.open_weight_store(Path(folder).absolute())
        samplers = setup.open_engines(compute, weight_store, stack)
        network = files.load_network(torch.device("cpu"))  # the engine may have taken all of the GPU
        for sampler in samplers:
            sampler.limits = replace(sampler.limits, restarts=0, return_seconds=0)
            compute.run(_Examination(config, files, network, sampler, weight_store, compute, display.say).run())


@dataclass
class _Examination:
    config: LanguageConfig
    files: ModelFiles
    network: Any
    sampler: RemoteSampler
    weight_store: WeightStore
    compute: Compute
    say: Callable[[str], None]

    async def run(self) -> None:
        self.context = prompt_ids(self.files)
        self.sampling = replace(self.config.rollout.sampling, max_tokens=TOKENS, temperature=TEMPERATURE)
        self.base = {name: tensor.detach() for name, tensor in self.network.named_parameters()}
        self.adapters = Adapters(self.files, self.config.lora) if self.config.lora.rank else None
        self.own: Weights = {k: torch.zeros(v) for k, v in self.adapters.shapes.items()} if self.adapters else self.base
        await self._load(self.own, 0)
        self.say(f"{self.sampler.server} took the weights of {self.config.model}.")
        for name, check in {
            "ids": self._ids,
            "log-probabilities": self._logp,
            "stops": self._stops,
            "abort": self._abort,
            "weight change": self._change,
        }.items():
            try:
                self.say(f"ok  {name}: {await check()}")
            except BurnishError as error:
                raise BurnishError(f"The check of {name} failed. {error}") from None

    async def _ids(self) -> str:
        """Check that greedy tokens are the model's, as they are only if the engine read the very ids that were sent."""
        call = await self.sampler.sample(Request(self.context, replace(self.sampling, temperature=0), 0))
        logp = (await self.compute(_logits, self.network, call)).log_softmax(-1)
        gap = float((logp.amax(-1) - logp[range(len(logp)), call.sampled_ids]).mean())
        fault = f"chose tokens that are {gap:.3g} below the model's likeliest"
        self._require(gap <= tolerance(self.config.sampler), fault)
        return f"{len(logp)} greedy tokens are the model's likeliest, to {gap:.1e}"

    async def _logp(self) -> str:
        calls = await probe(self.sampler, self.context, self.sampling)
        found = await check_against(calls, self._logp_of, type(self.sampler.server), tolerance(self.config.sampler))
        return f"they differ from those of transformers by {found:.1e} on average, at temperature {TEMPERATURE}"

    async def _stops(self) -> str:
        """Check stop tokens and strings on the engine itself, since our sampler would make up for a late stop."""
        server, detokenise = self.sampler.server, self.sampler.stops.detokenise
        greedy = replace(self.sampling, temperature=0)

        async def reply(stop_ids: list[int], *stop: str) -> Generation:
            request = Request(self.context, replace(greedy, stop=stop), 0)
            return await server.generate(secrets.token_hex(16), request, stop_ids)

        ids = (await reply([])).ids
        token = ids[len(ids) // 2]
        stopped = await reply([token])
        self._require(stopped.ids == ids[: ids.index(token) + 1], "did not end a reply with its stop token")
        text = next((text for token in ids if (text := detokenise([token]).strip()).isascii() and text), None)
        if text is None:
            return "a stop token ends a reply. The model wrote no text to try as a stop string"
        end = next(count for count in range(1, len(ids) + 1) if text in detokenise(ids[:count]))
        stopped = await reply([], text)  # it may run a step past the string, which the sampler cuts off
        self._require((stopped.end, stopped.ids[:end]) == ("stop", ids[:end]), "did not end a reply at its stop string")
        return "a stop token and a stop string each end a reply, and stay in its ids"

    async def _abort(self) -> str:
        sampler, stops = self.sampler, self.sampler.stops
        length = min(LONG_REPLY, (self.files.context_length or 2**20) - len(self.context) - TOKENS)
        handed = await self._handed(self.own, 1)
        sampler.stops = replace(stops, ids=())
        try:
            request = Request(self.context, replace(self.sampling, max_tokens=length), 0)
            long = asyncio.create_task(sampler.sample(request))
            await sampler.sample(Request(self.context, self.sampling, 1))  # by its end, the long one has begun
            await sampler.update_weights(handed, 1)
            call = await long
        finally:
            sampler.stops = stops
        before = call.versions.count(0)
        self._require(0 < before < length, "did not give back the beginning of a reply that was aborted")
        await check_against([call], self._logp_of, type(sampler.server), tolerance(self.config.sampler))
        return f"a reply was cut off at token {before}, and went on to {len(call.versions)} under the next version"

    async def _change(self) -> str:
        """Check that new weights take effect. The prompt stays the same, so that a cache that was kept would show."""
        generator, adapters = torch.Generator().manual_seed(0), self.adapters
        whole = changed = dict(self.own)
        for name, tensor in self.own.items():
            if tensor.ndim > 1:
                changed[name] = tensor + self._spread(name) * torch.randn(tensor.shape, generator=generator)
        if adapters:
            whole = {name: adapters.merged(name, each, changed) for name, each in self.base.items()}
        try:
            await self._load(changed, 2)
            calls = await probe(self.sampler, self.context, self.sampling)
        finally:
            await self._load(self.own, 3)
        stale = await difference(calls, self._logp_of)
        fresh = await difference(calls, lambda targets: self._logp_of(targets, whole))
        self._require(fresh < stale / 4, f"is {fresh:.3g} from the new weights, and {stale:.3g} from the old")
        await self._logp()
        return f"it is {fresh:.1e} from the new weights and {stale:.1e} from the old, which it now has again"

    def _spread(self, name: str) -> float:
        """Return the spread of the noise that moves a matrix by half its own spread."""
        if name.endswith(DOWN):
            return len(self.own[name]) ** -0.5
        return float(self.base[name.replace(UP, ".weight")].std()) / 2 / (self.adapters.scale if self.adapters else 1)

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise BurnishError(f"{self.sampler.server} {fault}. Check that it was started for this model; see its log.")

    async def _handed(self, weights: Weights, version: int) -> Weights:
        by_disk = self.config.sampler.transfer != "broadcast"
        return await self.compute(self.weight_store.put, weights, version) if by_disk else weights

    async def _load(self, weights: Weights, version: int) -> None:
        await self.sampler.update_weights(await self._handed(weights, version), version)

    async def _logp_of(self, targets: Targets[Array], weights: Weights | None = None) -> Array:
        return await self.compute(plain_logp, self.network, targets, weights)


def plain_logp(network: Any, targets: Targets[Array], weights: Weights | None = None) -> Array:
    """Return the log-probability of every token of the targets' calls, under the network's own weights or others."""
    found = []
    for call in targets.calls:
        for position, row in enumerate(_logits(network, call, weights) / call.sampling.temperature):
            total = (row[call.kept_ids[position]] if call.kept_ids else row).logsumexp(0)
            found.append(row[call.sampled_ids[position]] - total)
    return torch.stack(found).numpy()


@torch.no_grad()
def _logits(network: Any, call: Call, weights: Weights | None = None) -> torch.Tensor:
    ids = torch.tensor([call.context_ids + call.sampled_ids[:-1]])
    return torch.func.functional_call(network, dict(weights or {}), (ids,)).logits[0, -len(call.sampled_ids) :].float()
