"""This module implements `Server` for SGLang. The routes that control SGLang need its admin key."""

import base64
from collections.abc import Collection
from pathlib import Path

import numpy as np

from burnish.core.records import Request
from burnish.samplers.server import PROBE_SECONDS, EngineNeeds, Generation, Server, truncates

# The admin key leaves generation open to all. The key for generation can only be an argument, and any user can read a
# process's arguments, so this script adds that argument once the process runs.
START = (
    "import os, runpy, sys; sys.argv += ['--api-key', os.environ['SGLANG_ADMIN_API_KEY']]; "
    "runpy.run_module('sglang.launch_server', run_name='__main__', alter_sys=True)"
)
HELD_BACK = 8  # tokens of its context that SGLang lets no request fill
CACHE_TAGS = ["kv_cache", "cuda_graph"]  # SGLang's names for its memory, apart from the weights


class Sglang(Server):
    """This client speaks SGLang's native HTTP API."""

    name = "SGLang"
    control_fix = "Check that it is SGLang, and start it with SGLANG_ADMIN_API_KEY set to a key."
    logp_fix = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB."
    mask_fix = "Use a release that has return_sampling_mask"
    lora_fix = "Start it with --enable-lora, --max-lora-rank at least lora.rank, and --lora-target-modules all."
    plain_routing_flag = "--moe-runner-backend triton"
    share_flag, share_is_of_total = "--mem-fraction-static", False
    _drops_weights = True
    _asleep = False  # SGLang has no route that tells this, and crashes if it is woken twice.

    def arguments(self, model: str, needs: EngineNeeds) -> list[str]:
        arguments = ["-c", START, "--model-path", model, "--dtype", needs.dtype]
        arguments += ["--sampling-defaults", "openai", "--skip-server-warmup", "--log-level-http", "warning"]
        if needs.context_length:
            arguments += ["--context-length", str(needs.context_length + HELD_BACK)]
        if self.routing:
            arguments.append("--enable-return-routed-experts")
        if needs.shares_gpu:
            arguments += ["--enable-memory-saver", self.share_flag, str(needs.memory_share)]
        if needs.lora_rank:
            arguments += ["--enable-lora", "--max-lora-rank", str(needs.lora_rank)]
            arguments += ["--lora-target-modules", *needs.lora_targets]
            if needs.shares_gpu:
                arguments.append("--enable-weights-cpu-backup")
        return arguments

    def environment(self, cache: Path) -> dict[str, str]:
        own = {"SGLANG_CACHE_DIR": str(cache), "SGLANG_ADMIN_API_KEY": self.key, "SGLANG_HOST_IP": "127.0.0.1"}
        # Its ranks would otherwise meet at a port that is open on every interface.
        (rendezvous := cache / "rendezvous").unlink(missing_ok=True)
        own["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{rendezvous.absolute()}"
        return own | {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}

    async def connect(self) -> bool:
        if (await self.ask("/model_info", seconds=PROBE_SECONDS))["weight_version"] != self.label:
            self._asleep = False
            await self.ask("/continue_generation", {})  # A run that was killed may have left the engine paused.
            await self.ask("/health", seconds=PROBE_SECONDS)
        return self._asleep

    async def require_same(self) -> None:
        self.require_label([(await self.ask("/model_info"))["weight_version"]])

    async def generate(self, name: str, request: Request, stop_ids: Collection[int]) -> Generation:
        sampling, masked = request.sampling, truncates(request)
        fields = {
            **{"n": 1, "max_new_tokens": sampling.max_tokens, "min_new_tokens": 0, "sampling_seed": request.seed},
            **{"temperature": sampling.temperature, "top_k": sampling.top_k or -1, "top_p": sampling.top_p},
            **{"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
            **{"stop": list(sampling.stop), "stop_token_ids": sorted(stop_ids), "skip_special_tokens": False},
            "ignore_eos": False,  # True would ignore the stop ids too.
        }
        body = {"rid": name, "input_ids": request.context_ids, "sampling_params": fields, "return_logprob": True}
        body |= {"lora_path": self.adapter} if self.adapts else {}
        body |= {"return_routed_experts": True} if self.routing else {}
        body |= {"routed_experts_start_len": request.routes_from} if self.routing and request.routes_from else {}
        answer = await self.ask("/generate", body | ({"return_sampling_mask": True} if masked else {}), None)
        ids, meta = answer.get("output_ids") or [], answer["meta_info"]
        if ids:
            self.require_label([meta["weight_version"]])
        if masked:  # The ordinary log-probabilities leave out top-k and top-p.
            logp = meta.get("output_token_sampling_logprobs") or []
        else:
            logp = [entry[0] for entry in meta.get("output_token_logprobs") or []]
        routes = np.frombuffer(base64.b64decode(flat), "<i4") if (flat := meta.get("routed_experts")) else None
        return Generation(meta["finish_reason"]["type"], ids, logp, meta.get("output_token_sampling_mask"), routes)

    async def abort(self, name: str | None = None) -> None:
        await self.ask("/abort_request", {"rid": name} if name else {"abort_all": True}, PROBE_SECONDS)

    async def pause(self) -> None:
        await self.ask("/pause_generation", {"mode": "abort"})

    async def resume(self, label: str) -> None:
        await self.ask(f"/flush_cache?timeout={PROBE_SECONDS}", {})
        await self.ask("/update_weight_version", {"new_version": label, "abort_all_requests": False})
        await self.ask("/continue_generation", {})
        self.label = label

    async def read(self, folder: Path) -> None:
        await self.ask("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})

    async def sleep(self) -> None:
        await self.ask(f"/flush_cache?timeout={PROBE_SECONDS}", {})  # This waits for the engine to be idle, as it must.
        # With no copy on the host, a base that is released comes back as noise.
        self._drops_weights = not self.adapts or bool((await self.ask("/server_info")).get("enable_weights_cpu_backup"))
        tags = ["weights", *CACHE_TAGS] if self._drops_weights else CACHE_TAGS
        await self.ask("/release_memory_occupation", {"tags": tags})
        self._asleep = True

    async def wake(self, weights: bool) -> None:
        if self._drops_weights or not weights:
            await self.ask("/resume_memory_occupation", {"tags": ["weights"] if weights else CACHE_TAGS})
        self._asleep = weights
