"""This module implements `Server` for vLLM. The routes that control vLLM exist only in its development mode."""

import asyncio
import base64
import io
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from burnish.core.errors import BurnishError
from burnish.core.records import Request
from burnish.samplers import vllm_guard
from burnish.samplers.server import PROBE_SECONDS, EngineLost, EngineNeeds, Generation, Server, truncates

GUARD = "burnish_guard"  # the name under which a started engine imports vllm_guard.py
RESETS = 50  # attempts to empty the prefix cache
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts


class Vllm(Server):
    """This client speaks vLLM's HTTP API. It notices a restart by the weights' label, or else by the start time."""

    name = "vLLM"
    control_fix = "Check that it is vLLM, and start it with VLLM_SERVER_DEV_MODE=1."
    logp_fix = "Start it with --logprobs-mode processed_logprobs."
    mask_fix = "Start a release that has --return-sampling-mask with that flag"
    lora_fix = "Start it with --enable-lora, --max-lora-rank at least lora.rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
    lora_routes = "/v1"
    plain_routing_flag = "--moe-backend triton"
    share_flag, share_is_of_total = "--gpu-memory-utilization", True
    _has_labels = False
    _start_time = ""
    _start_time_query: asyncio.Task[str] | None = None

    def arguments(self, model: str, needs: EngineNeeds) -> list[str]:
        arguments = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--dtype", needs.dtype]
        arguments += ["--middleware", f"{GUARD}.RequireKey", "--logprobs-mode", "processed_logprobs"]
        arguments += ["--generation-config", "vllm", "--disable-uvicorn-access-log"]
        if needs.context_length:
            arguments += ["--max-model-len", str(needs.context_length)]
        if needs.truncates:
            arguments.append("--return-sampling-mask")
        if self.routing:
            arguments.append("--enable-return-routed-experts")
        if needs.broadcast:
            arguments += ["--weight-transfer-config", '{"backend": "nccl"}']
        if needs.shares_gpu:
            arguments += ["--enable-sleep-mode", self.share_flag, str(needs.memory_share)]
        if needs.lora_rank:
            rank = next((size for size in LORA_RANKS if size >= needs.lora_rank), needs.lora_rank)
            arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
        return arguments

    def environment(self, cache: Path) -> dict[str, str]:
        own = {"VLLM_CACHE_ROOT": str(cache), "VLLM_API_KEY": self.key, "VLLM_HOST_IP": "127.0.0.1"}
        own |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.adapts else {}
        (importable := cache.absolute() / "guard").mkdir(exist_ok=True)
        shutil.copyfile(vllm_guard.__file__, importable / f"{GUARD}.py")
        own["PYTHONPATH"] = os.pathsep.join(filter(None, (str(importable), os.environ.get("PYTHONPATH"))))
        own["VLLM_USE_RUST_FRONTEND"] = "0"  # The Rust front end could not run the guard middleware.
        return own | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}

    async def connect(self) -> bool:
        await self.ask("/health", seconds=PROBE_SECONDS)
        asleep = (await self.ask("/is_sleeping"))["is_sleeping"]
        await self.ask("/v1/models")  # This tests the key: vLLM guards this route, and none of the others here.
        self._has_labels = await self.ask_if_there("/weight_info") is not None
        if not self._has_labels:
            self._start_time = await self._read_start_time()
        return bool(asleep)

    async def generate(self, name: str, request: Request, stop_ids: Collection[int]) -> Generation:
        sampling = request.sampling
        # An engine that returns masks refuses temperature 0, so greedy sampling is then sent as top-k of 1.
        best_of_one = sampling.temperature == 0 and sampling.top_k is not None
        fields = {
            **{"n": 1, "max_tokens": sampling.max_tokens, "min_tokens": 0, "seed": request.seed, "logprobs": 0},
            "temperature": 1.0 if best_of_one else sampling.temperature,
            **{"top_k": 1 if best_of_one else sampling.top_k or 0, "top_p": sampling.top_p, "min_p": 0.0},
            **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
            **{"stop": list(sampling.stop), "stop_token_ids": sorted(stop_ids), "ignore_eos": True},
            "skip_special_tokens": False,
        }
        if self.routing and request.routes_from:
            fields["routed_experts_prompt_start"] = request.routes_from
        body: dict[str, Any] = {"request_id": name} | ({"return_weight_versions": True} if self._has_labels else {})
        body |= {"model": self.adapter} if self.adapts else {}
        if truncates(request):  # Only this route returns the ids that top-k kept.
            body |= {"token_ids": request.context_ids, "sampling_params": fields}
            choice = (await self.ask("/inference/v1/generate", body, None))["choices"][0]
            logp = [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content") or []]
        else:
            body |= fields | {"prompt": request.context_ids, "return_token_ids": True}
            choice = (await self.ask("/v1/completions", body, None))["choices"][0]
            logp = (choice["logprobs"] or {}).get("token_logprobs") or []
        if choice["finish_reason"] == "error":
            raise EngineLost(f"{self} failed in the middle of a reply")
        if choice["token_ids"] and self._has_labels:
            self.require_label([span["version"] for span in choice["weight_versions"] or []])
        elif choice["token_ids"]:
            await self.require_same()
        npy = choice.get("routed_experts") if self.routing else None
        routes = np.load(io.BytesIO(base64.b64decode(npy)), allow_pickle=False) if npy else None
        return Generation(choice["finish_reason"], choice["token_ids"] or [], logp, choice.get("sampling_mask"), routes)

    async def _read_start_time(self) -> str:
        found = re.search(r"^process_start_time_seconds (\S+)", await self.ask("/metrics"), re.MULTILINE)
        if found is None:
            raise BurnishError(
                f"{self} neither labels its weights nor says when it started, so a restart would go unnoticed. "
                "Start it with --api-server-count 1, or use a newer release."
            )
        return found[1]

    async def require_same(self) -> None:
        if self._has_labels:
            return self.require_label([(await self.ask("/weight_info"))["weight_version"]])
        # Replies that end together share one query, but never a query that began before they ended.
        start_time = self._start_time
        if self._start_time_query is not None and not self._start_time_query.done():
            await asyncio.wait([self._start_time_query])
        if self._start_time_query is None or self._start_time_query.done():
            self._start_time_query = asyncio.create_task(self._read_start_time())
        if await asyncio.shield(self._start_time_query) != start_time:
            raise EngineLost(f"{self} was restarted, and has lost its weights")

    async def abort(self, name: str | None = None) -> None:
        names = [f"cmpl-{name}-0", f"generate-tokens-{name}"] if name else []
        await self.ask("/abort_requests", {"request_ids": names}, PROBE_SECONDS)

    async def pause(self) -> None:
        await self.ask("/pause?mode=abort", {})

    async def resume(self, label: str) -> None:
        for _ in range(RESETS):
            answer = await self.ask("/reset_prefix_cache?reset_external=true", {})
            if not answer or answer["success"]:
                break
            await asyncio.sleep(0.1)
        else:
            raise EngineLost(f"{self} would not empty its cache, which the old weights filled")
        if self._has_labels:
            await self.ask("/update_weight_version", {"new_version": label})
        await self.ask("/resume", {})
        self.label = label

    async def read(self, folder: Path) -> None:
        await self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    async def sleep(self) -> None:
        await self.ask(f"/sleep?level={1 if self.adapts else 2}&mode=abort", {})

    async def wake(self, weights: bool) -> None:
        await self.ask(f"/wake_up?tags={'weights' if weights else 'kv_cache'}", {})
