"""Stand-ins for vLLM and SGLang: their routes and their traps, over a real tiny model."""

import asyncio
import base64
import copy
import functools
import io
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from aiohttp import web
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.store.weights import Stored
from tests.support.routes import stock_routes


@functools.cache
def _read(model):
    return AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)


class StandIn:
    """`old` is the earlier of the two releases whose contracts are known. `raw` leaves out the temperature."""

    def __init__(self, model, *, old=False, raw=False, masks=False, key="", port=0, lora=False, routes=False):
        self.lora, self.reports_routes, self.routes_are_zero = lora, routes, False
        self.model, self.old, self.raw, self.masks, self.key, self.port = model, old, raw, masks, key, port
        self.tokenizer = _read(model)[0]
        self.asked, self.aborted, self.running = [], [], {}
        self.hold_at = None  # replies wait at this many tokens
        self.spoil = lambda reply: None
        self.deaf = ()  # routes that answer but do nothing

    def start(self):
        self.network = copy.deepcopy(_read(self.model)[1])
        self.label, self.born, self.cache, self.paused, self.asleep = "default", time.time(), {}, False, set()
        self.adapters, self.backed_up = {}, False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def stop(self):
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    async def _listen(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, request):
        body = (await request.json() if request.can_read_body else {}) | dict(request.query)
        self.asked.append((request.path, body))
        route = getattr(self, request.path.replace("/", "_"), None)
        if route is None or (self.old and request.path in self.NEW):
            raise web.HTTPNotFound
        self.admit(request.path, self.key and request.headers.get("Authorization") == f"Bearer {self.key}")
        answer = {"success": True} if request.path in self.deaf else await route(body)
        return web.Response(text=answer) if isinstance(answer, str) else web.json_response(answer or {})

    def routes(self):
        return [path for path, _ in self.asked]

    async def generate(self, name, context, limit, fields, stop_ids, seed, adapter=None):
        assert not self.asleep
        if adapter is not None and adapter not in self.adapters:
            raise web.HTTPNotFound(text=f"The model `{adapter}` does not exist.")
        if len(context) + limit > self.network.config.max_position_embeddings:
            raise web.HTTPBadRequest(text="This model's maximum context length is 256 tokens")
        reply = self.running[name] = SimpleNamespace(
            ids=[], logp=[], untruncated=[], kept=[], end=None, label=self.label
        )
        generator = torch.Generator().manual_seed(seed)
        try:
            while reply.end is None:
                if self.hold_at is not None and len(reply.ids) >= self.hold_at:
                    reply.released = asyncio.Event()
                    await reply.released.wait()
                    continue
                self._draw(reply, context, fields, generator, adapter)
                if reply.ids[-1] in stop_ids or any(s in self.tokenizer.decode(reply.ids) for s in fields["stop"]):
                    reply.end = "stop"
                elif len(reply.ids) == limit:
                    reply.end = "length"
                await asyncio.sleep(0)
        finally:
            del self.running[name]
        self.spoil(reply)
        return reply

    @torch.no_grad()
    def _draw(self, reply, context, fields, generator, adapter):
        ids = (*context, *reply.ids)
        if (adapter, ids) not in self.cache:  # as stale as a real one, until it is reset
            self.cache[adapter, ids] = self.adapters.get(adapter, self.network)(torch.tensor([ids])).logits[0, -1]
        raw, temperature = self.cache[adapter, ids], fields["temperature"]
        logits = raw / (temperature or 1)
        top, kept = logits.topk(1 if temperature == 0 else fields["top_k"] if fields["top_k"] > 0 else len(logits))
        inside = top.softmax(0).cumsum(0) - top.softmax(0) < fields["top_p"] + 1e-6
        top, kept = top[inside].log_softmax(0), kept[inside]
        column = int(torch.multinomial(top.exp(), 1, generator=generator))
        token = int(kept[column])
        reply.ids.append(token)
        reply.kept.append(kept.tolist())
        reply.logp.append(float(raw.log_softmax(0)[token] if self.raw else top[column]))
        reply.untruncated.append(float((raw if self.raw else logits).log_softmax(0)[token]))

    def routed_experts(self, context, reply, start):
        """Return [tokens, every layer, chosen] from `start` on, which an old release ignores. Dense layers are 0."""
        if not (self.reports_routes and reply.ids):
            return None
        routed = stock_routes(self.network, context + reply.ids[:-1])[0 if self.old else start :]
        layers = self.network.model.layers
        routes = np.zeros((len(routed), len(layers), routed.shape[-1]), np.int32)
        routes[:, [hasattr(layer.mlp, "experts") for layer in layers]] = 0 if self.routes_are_zero else routed
        return routes

    def abort(self, chosen):
        for name, reply in self.running.items():
            if chosen(name):
                self.aborted.append(name)
                reply.end = "abort"
                getattr(reply, "released", asyncio.Event()).set()

    @torch.no_grad()
    def take(self, weights):
        assert not self.running and "weights" not in self.asleep
        for name, tensor in weights.items():
            if not name.endswith("_scale"):
                self.network.get_parameter(name).copy_(tensor.float() * weights.get(f"{name}_scale", 1))

    @torch.no_grad()
    def fall_asleep(self, tags, backed_up=False):
        assert not self.running and not self.asleep
        self.asleep = set(tags)
        for parameter in self.network.parameters() if "weights" in tags and not backed_up else ():
            parameter.zero_()

    async def load_adapter(self, body):
        """By peft, from the base as it now is."""
        from peft import PeftModel

        assert "weights" not in self.asleep
        if not self.lora or body["lora_name"] in self.adapters:
            raise web.HTTPBadRequest(text="LoRA is not enabled, or the name is taken")
        self.adapters[body["lora_name"]] = PeftModel.from_pretrained(copy.deepcopy(self.network), body["lora_path"])

    async def unload_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise web.HTTPBadRequest(text="There is no such adapter")

    async def join(self, body, name):
        """Through torch's own making of a group, as SGLang does."""

        def join():
            rank, size = body["rank_offset"], body["world_size"]
            store = dist.TCPStore(body["master_address"], body["master_port"], size, False)
            make = dist.distributed_c10d._new_process_group_helper
            timeout = dist.default_pg_timeout
            return make(size, rank, [], dist.Backend("gloo"), dist.PrefixStore(name, store), name, timeout=timeout)[0]

        self.group = await asyncio.to_thread(join)

    async def receive(self, names, dtypes, shapes):
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            await asyncio.to_thread(self.group.broadcast([tensor]).wait)
            self.take({name: tensor})

    async def _health(self, body):
        return ""

    async def _update_weight_version(self, body):
        self.label = body["new_version"]


class Vllm(StandIn):
    kind, NEW = "vllm", ("/weight_info", "/update_weight_version")
    development = True
    _v1_load_lora_adapter, _v1_unload_lora_adapter = StandIn.load_adapter, StandIn.unload_adapter

    def admit(self, path, has_key):
        if path.startswith(("/v1", "/inference")):
            if self.key and not has_key:
                raise web.HTTPUnauthorized
        elif not self.development and path not in ("/health", "/metrics"):
            raise web.HTTPNotFound

    async def _sample(self, name, context, fields, body):
        if self.paused:
            raise web.HTTPServiceUnavailable
        if self.masks and not (fields["temperature"] and fields["top_k"]):
            raise web.HTTPBadRequest(text="sampling distribution replay requires temperature > 0 and top_k > 0")
        stop_ids = fields["stop_token_ids"] + [self.tokenizer.eos_token_id] * (not fields.get("ignore_eos"))
        limit = fields.get("max_tokens", 16)
        reply = await self.generate(name, context, limit, fields, stop_ids, fields["seed"], body.get("model"))
        if self.old and reply.end == "stop" and reply.ids[-1] not in stop_ids:  # tokens past a stop string
            reply.ids, reply.logp = [*reply.ids, 9], [*reply.logp, -1.0]
        choice = {"token_ids": reply.ids, "finish_reason": reply.end}
        if (routes := self.routed_experts(context, reply, fields.get("routed_experts_prompt_start", 0))) is not None:
            np.save(file := io.BytesIO(), routes.astype(np.uint8))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        if body.get("return_weight_versions") and not self.old:
            choice["weight_versions"] = [{"version": reply.label, "start": 0, "end": len(reply.ids)}]
        return reply, choice

    async def _v1_completions(self, body):
        reply, choice = await self._sample(f"cmpl-{body['request_id']}-0", body["prompt"], body, body)
        choice["logprobs"] = None if body.get("logprobs") is None else {"token_logprobs": reply.logp}
        return {"choices": [choice if body.get("return_token_ids") else choice | {"token_ids": None}]}

    async def _inference_v1_generate(self, body):
        name = f"generate-tokens-{body['request_id']}"
        reply, choice = await self._sample(name, body["token_ids"], body["sampling_params"], body)
        choice["logprobs"] = {"content": [{"logprob": logp} for logp in reply.logp]}
        return {"choices": [choice | ({} if self.old else {"sampling_mask": reply.kept if self.masks else None})]}

    async def _v1_models(self, body):
        return {"data": []}

    async def _metrics(self, body):
        return f"# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {self.born}\n"

    async def _weight_info(self, body):
        return {"weight_version": self.label}

    async def _abort_requests(self, body):
        self.abort(lambda name: not body["request_ids"] or name in body["request_ids"])

    async def _pause(self, body):
        self.paused, self.refusals = True, 1

    async def _resume(self, body):
        self.paused = False

    async def _reset_prefix_cache(self, body):
        self.refusals -= 1  # blocks are still held at first, and the status is 200 all the same
        if self.refusals < 0:
            self.cache.clear()
        return {"success": self.refusals < 0}

    async def _collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        self.take(Stored(Path(body["kwargs"]["weights_path"])))

    async def _is_sleeping(self, body):
        return {"is_sleeping": bool(self.asleep)}

    async def _sleep(self, body):
        self.fall_asleep({"weights", "kv_cache"}, backed_up=body["level"] == "1")

    async def _wake_up(self, body):
        self.asleep.discard(body["tags"])

    async def _get_world_size(self, body):
        return {"world_size": 1}

    async def _init_weight_transfer_engine(self, body):
        await self.join(body["init_info"], f"vllm-{self.port}")

    async def _start_weight_update(self, body):
        self.updating = True

    async def _update_weights(self, body):
        assert self.updating and self.paused
        await self.receive(*map(body["update_info"].get, ("names", "dtype_names", "shapes")))

    async def _finish_weight_update(self, body):
        self.updating = False


class Sglang(StandIn):
    kind, NEW = "sglang", ("/begin_weight_update", "/end_weight_update")
    updating = False
    _load_lora_adapter, _unload_lora_adapter = StandIn.load_adapter, StandIn.unload_adapter

    def admit(self, path, has_key):
        public = path in ("/generate", "/health", "/model_info", "/server_info", "/flush_cache")
        if not (public or has_key or (self.old and not self.key)):
            raise web.HTTPUnauthorized if self.key else web.HTTPForbidden

    async def _generate(self, body):
        assert not self.paused
        fields = body["sampling_params"]
        assert fields["top_k"] == -1 or fields["top_k"] > 0
        stop_ids = [] if fields.get("ignore_eos") else [*fields["stop_token_ids"], self.tokenizer.eos_token_id]
        limit, seed = fields.get("max_new_tokens", 128), fields["sampling_seed"]
        reply = await self.generate(
            body["rid"], body["input_ids"], limit, fields, stop_ids, seed, body.get("lora_path")
        )
        meta = {"finish_reason": {"type": reply.end}, "weight_version": reply.label}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [[*pair, None] for pair in zip(reply.untruncated, reply.ids, strict=False)]
        if body.get("return_sampling_mask") and not self.old:
            meta |= {"output_token_sampling_mask": reply.kept, "output_token_sampling_logprobs": reply.logp}
        routes = self.routed_experts(body["input_ids"], reply, body.get("routed_experts_start_len", 0))
        if body.get("return_routed_experts") and routes is not None:
            meta["routed_experts"] = base64.b64encode(routes.tobytes()).decode()
        return {"output_ids": reply.ids, "meta_info": meta}

    async def _model_info(self, body):
        return {"weight_version": self.label}

    async def _server_info(self, body):
        return {"tp_size": 1, "enable_weights_cpu_backup": self.backed_up}

    async def _abort_request(self, body):
        self.abort(lambda name: body.get("abort_all") or name.startswith(body["rid"]))

    async def _pause_generation(self, body):
        self.paused = True

    async def _continue_generation(self, body):
        self.paused = False

    async def _flush_cache(self, body):
        if self.running:
            raise web.HTTPBadRequest
        self.cache.clear()
        return "Cache flushed."

    async def _update_weights_from_disk(self, body):
        self.take(Stored(Path(body["model_path"])))

    async def _release_memory_occupation(self, body):
        self.fall_asleep(body["tags"], self.backed_up)

    async def _resume_memory_occupation(self, body):
        for tag in body["tags"]:
            self.asleep.remove(tag)

    async def _init_weights_update_group(self, body):
        assert body["backend"] == "gloo"
        await self.join(body, body["group_name"])

    async def _begin_weight_update(self, body):
        self.updating = True

    async def _update_weights_from_distributed(self, body):
        assert self.old or self.updating
        await self.receive(body["names"], body["dtypes"], body["shapes"])

    async def _end_weight_update(self, body):
        self.updating = False
