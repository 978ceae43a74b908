"""The `nemo_gym` environment talks to NeMo Gym over HTTP. Gym's agent calls our gateway, or we call Gym's tools.

Gym's servers are found through its head server. It writes rollouts as the items of OpenAI's Responses API.
"""

import asyncio
import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal
from urllib.parse import quote, urlsplit

from pydantic import Field

from burnish.chat.chat import Chat, context_of
from burnish.chat.messages import Refused, Reply, normalised
from burnish.chat.tools import Tool, ToolError, run_calls
from burnish.core.errors import BadTask, BurnishError, suggestion
from burnish.core.records import Message, Schema, Task, as_conversation, text_of
from burnish.envs.base import Environment
from burnish.runtime.http import LOOPBACK, Received, Service, ServiceFailed, Url

AGENT, RESOURCES, ENVIRONMENT = "responses_api_agents", "resources_servers", "environment_servers"
PLAIN_AGENTS = ("simple_agent", "gymnasium_agent")  # burnish can run these agents' loops in their place.
HEAD_SECONDS, CLOSING_SECONDS = 60.0, 10.0
Json = dict[str, Any]
KINDS = ("message", "reasoning", "function_call", "function_call_output")
REQUEST = "responses_create_params"
GYMNASIUM_STEPS = 10  # This is the default of Gym's own agent.
RESERVED = ("seed_session", "verify", "close_session", "aggregate_metrics")


@dataclass(frozen=True)
class Server:
    """A Server is one of Gym's agents, resources servers or environment servers, as the head's config lists it."""

    name: str
    kind: str
    program: str
    url: str
    settings: Mapping[str, Any]

    def uses(self, role: str) -> str | None:
        return (self.settings.get(role) or {}).get("name")


@dataclass(frozen=True)
class Gym:
    """A Gym holds the servers of a running NeMo Gym, and the URL at which it calls the policy."""

    servers: Mapping[str, Server]
    policy_url: Any

    def runner(self, name: str | None) -> Server:
        """Return the server whose /run route plays a row."""
        server = self._named(name)
        if server.kind == RESOURCES:
            agents = [each for each in self._of(AGENT) if each.uses("resources_server") == server.name]
            if len(agents) != 1:
                raise BurnishError(
                    f"{len(agents)} of Gym's agents use {server.name}. Name one as nemo_gym.server, or set "
                    'nemo_gym.driver = "burnish".'
                )
            server = agents[0]
        # Such an environment server runs the episode itself, and its agent may have no /run that works.
        fronts = (each for each in self._of(ENVIRONMENT) if each.program == "single_agent_turn_legacy")
        return next((each for each in fronts if each.uses("agent_server") == server.name), server)

    def resources(self, name: str | None) -> tuple[Server, int | None]:
        """Return the server that holds a row's tools and verifier, and its agent's limit on replies."""
        server = self._named(name)
        resources = server.uses("resources_server")
        if server.kind == ENVIRONMENT:
            server = self._named(server.uses("agent_server"))
        if server.kind == RESOURCES:
            return server, None
        resources = resources or server.uses("resources_server")
        if server.program not in PLAIN_AGENTS or resources is None:
            raise BurnishError(
                f'{server.name} ({server.program}) has a loop of its own. Set nemo_gym.driver = "gym", or name a '
                "resources server as nemo_gym.server."
            )
        return self._named(resources), server.settings.get("max_steps")

    def _of(self, kind: str) -> list[Server]:
        return [server for server in self.servers.values() if server.kind == kind]

    def _named(self, name: str | None) -> Server:
        choices = self._of(AGENT) or self._of(RESOURCES)
        if name is None and len(choices) == 1:
            return choices[0]
        if name is not None and name in self.servers:
            return self.servers[name]
        cause = "The row has no agent_ref" if name is None else f"Gym has no server called {name}"
        raise BurnishError(
            f"{cause}.{suggestion(name or '', self.servers)} "
            f"Set nemo_gym.server to one of: {', '.join(server.name for server in choices)}."
        )


async def discover(url: str) -> Gym | None:
    """Return the Gym whose head is at `url`, or None. Call it for each episode, as ports change when Gym restarts."""

    def read(received: Received) -> Gym | None:
        return None if received.status == 404 else _read_config(received.json(), url)

    try:
        return await Service(url=url).fetch("/global_config_dict_yaml", None, HEAD_SECONDS, read)
    except ServiceFailed as error:
        raise ServiceFailed(f"NeMo Gym at {error} Gym must be running first.", error.status) from None


@lru_cache(maxsize=8)
def _read_config(text: str, head: str) -> Gym:
    import yaml  # type: ignore[import-untyped]

    try:
        config = yaml.safe_load(text)
        found = [
            Server(name, kind, program, _address(head, settings["host"], settings["port"]), settings)
            for name, instance in config.items()
            for kind in (AGENT, RESOURCES, ENVIRONMENT)
            if isinstance(instance, dict) and isinstance(instance.get(kind), dict)
            for program, settings in instance[kind].items()
            if "port" in settings
        ]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        found = []
    if not found:  # The text holds API keys, so no message may quote it.
        raise ServiceFailed("its answer lists no server of NeMo Gym's", 400)
    return Gym({server.name: server for server in found}, config.get("policy_base_url"))


def _address(head: str, host: str, port: int) -> str:
    """Return a server's URL. A loopback or wildcard host in Gym's config stands for the head's machine."""
    host = urlsplit(head).hostname or host if host in (*LOOPBACK, "0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Session:
    """A Session is one rollout's link to its state on a server, by cookie. Requests change it, so none is retried."""

    def __init__(self, url: str, concurrency: int, timeout: float) -> None:
        import aiohttp

        self._service, self._timeout = Service(url=url, attempts=1, concurrency=concurrency), timeout
        self._cookies = aiohttp.CookieJar(unsafe=True)  # A safe jar ignores cookies from an IP address.
        self._in_order = asyncio.Lock()

    async def post(self, route: str, body: Any, read: Callable[[Any], Any] = lambda answer: answer) -> Any:
        return await self._request(route, body, lambda received: read(received.json()))

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        received = await self._request(f"/{quote(name, safe='')}", arguments, lambda received: received)
        if received.status >= 400:  # Gym's tools refuse their arguments with an HTTP error.
            raise ToolError(received.text)
        return received.text

    async def close(self, route: str) -> None:
        """Ask the server to end the session. Most hold nothing and refuse, which does not affect the score."""
        with contextlib.suppress(ServiceFailed, TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self.post(route, {})

    async def _request(self, route: str, body: Any, read: Callable[[Received], Any]) -> Any:
        async with self._in_order:
            try:
                return await self._service.fetch(route, body, self._timeout, read, self._cookies)
            except ServiceFailed as error:
                raise ServiceFailed(f"NeMo Gym's {route} at {error}", error.status) from None


def input_of(request: Mapping[str, Any]) -> list[Json]:
    """Return a request's items, with its instructions joined to any leading system messages, as Gym joins them."""
    items = as_conversation(request["input"])
    if not request.get("instructions"):
        return items
    system = [request["instructions"]]
    while items and items[0].get("role") in ("system", "developer"):
        system.append(text_of(items.pop(0)))
    return [{"role": "system", "content": "\n\n".join(system)}, *items]


def schemas_of(request: Mapping[str, Any]) -> list[Schema]:
    keys = ("name", "description", "parameters")
    return [
        {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}
        for tool in request.get("tools") or ()
    ]


def kind_of(item: Mapping[str, Any]) -> str:
    return item.get("type") or "message"


def as_messages(items: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return the items as messages, one for each reply. Items of kinds that are not in KINDS are skipped."""
    messages: list[Message] = []
    for item in items:
        kind, role = kind_of(item), item.get("role")
        if kind == "function_call_output":
            result = text_of({"content": item["output"]})
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        elif kind == "message" and role != "assistant":
            messages.append({"role": "system" if role == "developer" else item["role"], "content": text_of(item)})
        elif kind in KINDS:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            reply = messages[-1]
            if kind == "function_call":
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                reply.setdefault("tool_calls", []).append(call)
            elif kind == "reasoning":
                reply["reasoning_content"] = text_of({"content": item.get("summary")})
            else:
                reply["content"] += text_of(item)
    return messages


def as_response(request: Mapping[str, Any], messages: Sequence[Message], truncated: bool) -> Json:
    """Return the replies and the tools' results as the Responses object that a verifier reads."""
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": time.time(),
        "model": "policy",
        "status": "incomplete" if truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
        "output": [item for message in messages for item in _as_items(message)],
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
    }


def _as_items(message: Message) -> list[Json]:
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output", "id": _new_id("fco"), "status": "completed", **result}]
    items: list[Json] = []
    calls = message.get("tool_calls", ())
    if reasoning := message.get("reasoning_content"):
        items += [{"type": "reasoning", "id": _new_id("rs"), "summary": [{"type": "summary_text", "text": reasoning}]}]
    if message["content"] or not (items or calls):
        parts = [{"type": "output_text", "text": message["content"], "annotations": []}]
        header = {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": "completed"}
        items += [{**header, "content": parts}]
    for call in calls:
        name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
        items += [{"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}]
    return items


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class GymMasked(BurnishError):
    """GymMasked means that Gym marked a rollout's reward as not to be trained on."""


class GymJudgeFailed(GymMasked):
    """GymJudgeFailed means that Gym could not score a rollout because its judge failed."""


class GymCallUnknown(BurnishError):
    """GymCallUnknown means that Gym's rollout cannot be matched with the calls that this run sampled."""


class NemoGym(Environment):
    """Play an environment of NeMo Gym. The tasks are the rows of its JSONL files."""

    name: ClassVar[str] = "nemo_gym"

    url: Url | None = None
    """The URL of Gym's head server; or of the agent if Gym drives, or of the resources server if burnish does."""
    driver: Literal["gym", "burnish"] = "gym"
    """Which side runs an episode's loop: Gym's agent, or burnish."""
    server: str | None = None
    """The agent, environment server or resources server, in place of each row's agent_ref."""
    components: bool = False
    """Use reward_components as named rewards, in place of Gym's total. Otherwise they are only logged."""
    max_steps: int | None = Field(default=None, ge=1)
    """The most replies when burnish drives. By default, the limit of Gym's agent."""
    concurrency: int = Field(default=256, ge=1)
    """The most requests in flight to one server."""
    timeout: float = Field(default=1800.0, gt=0)
    """The seconds allowed for one request. When Gym drives, that is a whole episode."""

    def prepare(self) -> None:
        if self.max_steps and self.driver == "gym":
            raise BurnishError("When Gym drives, nemo_gym.max_steps does nothing. Set max_steps on Gym's agent.")
        with ThreadPoolExecutor(1) as thread:  # The calling thread may already run a notebook's event loop.
            gym = thread.submit(asyncio.run, self._discover()).result()
        if gym and self.server:
            (gym.runner if self.driver == "gym" else gym.resources)(self.server)

    def check(self, task: Task) -> None:
        request = task.get(REQUEST)
        if not isinstance(request, dict) or not isinstance(request.get("input"), str | list):
            raise BadTask(f'this is not a row of NeMo Gym\'s. Give it {{"{REQUEST}": {{"input": ...}}}}.')
        if not isinstance(task.get("agent_ref") or {}, dict):
            raise BadTask('its agent_ref is not an object. Write it as {"name": ...}.')
        try:
            items, tools = input_of(request), request.get("tools") or ()
            parts = [part for item in items if isinstance(item.get("content"), list) for part in item["content"]]
            if others := {part["type"] for part in parts} - {"input_text", "output_text"}:
                raise BadTask(f"its input has a part of the type {min(others)}, which would be lost. Use only text.")
            if self.driver == "burnish":
                _check_playable(request, {*map(kind_of, items)} - {*KINDS} | {tool["type"] for tool in tools})
        except (LookupError, TypeError, AttributeError, Refused) as error:
            raise BadTask(f"its input or tools are not in the form of the Responses API ({error!r:.120}).") from None

    async def play(self, chat: Chat, task: Task) -> Any:
        gym, name = await self._discover(), self.server or (task.get("agent_ref") or {}).get("name")
        name = name or task.get("task_source")
        if self.driver == "gym":
            _check_gateway(chat, gym, str(self.url))
            session = Session(gym.runner(name).url if gym else str(self.url), self.concurrency, self.timeout)
            return await self._run(chat, task, session)
        server, steps = gym.resources(name) if gym else (None, None)
        session = Session(server.url if server else str(self.url), self.concurrency, self.timeout)
        chat.messages += normalised(as_messages(input_of(task[REQUEST])))
        try:
            await session.post("/seed_session", task)
        except ServiceFailed as error:
            if error.status != 404:
                raise
        else:
            try:
                return await self._call_and_verify(chat, task, session, self.max_steps or steps)
            finally:
                await session.close("/close_session")
        return await _reset_and_step(chat, task, session, self.max_steps or steps or GYMNASIUM_STEPS)

    async def _discover(self) -> Gym | None:
        if self.url is None:
            raise BurnishError("nemo_gym needs a url. Start Gym and give its head's, such as http://127.0.0.1:11000.")
        gym = await discover(self.url)
        if gym is None and self.server:
            raise BurnishError(f"{self.url} is not Gym's head, so it cannot find {self.server}. Give the head's url.")
        return gym

    async def _run(self, chat: Chat, task: Task, session: Session) -> Any:
        """Let Gym's agent run the episode. The token ids in its answer serve only to find our record of each call."""
        context = context_of(chat)

        def read(result: Json) -> Any:
            response = result.get("response") or result.get("_ng_failure_partial_response") or {}
            output = response.get("output") or []
            calls = [item for item in output if item.get("generation_token_ids")]
            known = [context.claim(call["prompt_token_ids"], call["generation_token_ids"]) for call in calls]
            chat.messages += as_messages(input_of(result.get(REQUEST) or task[REQUEST]) + output)
            if result.get("truncated") or response.get("incomplete_details"):
                context.episode.outcome = "truncated"
            reward = self._reward(chat, result)
            if not all(known):
                raise GymCallUnknown(
                    f"{known.count(False)} of the {len(known)} calls in Gym's rollout were not sampled by this run. "
                    "Point Gym's policy_base_url at this run's gateway alone."
                )
            if not known:
                raise GymCallUnknown(
                    "Gym's rollout has no token ids. Start Gym with vllm_model_for_training.yaml, use an agent that "
                    "keeps them, and see that the prompt fits the model's context."
                )
            return reward

        identity = {"_ng_task_index": context.episode.task_id, "_ng_rollout_id": uuid.uuid4().hex}
        return await session.post("/run", task | identity, read)

    async def _call_and_verify(self, chat: Chat, task: Task, session: Session, steps: int | None) -> Any:
        """Run the loop of Gym's simple_agent. Unlike `chat.ask`, it limits the replies, which verifiers rely on."""
        context, start = context_of(chat), len(chat.messages)
        tools = {
            (name := schema["function"]["name"]): Tool(schema, partial(session.call_tool, name), timed=True)
            for schema in schemas_of(task[REQUEST])
        }
        for step in itertools.count(1):
            reply = await _ask(chat, task)
            if reply.truncated or not reply.tool_calls:
                break
            exhausted = not context.tool_uses_left
            chat.messages += await run_calls(context, tools, reply.tool_calls, ())
            if exhausted or step == steps:
                break
        response = as_response(task[REQUEST], chat.messages[start:], reply.truncated)
        return await session.post("/verify", task | {"response": response}, partial(self._reward, chat))

    def _reward(self, chat: Chat, result: Json) -> Any:
        failure, settings = result.get("_ng_failure_class"), result.get("instance_config")
        if failure or result.get("mask_sample") or (isinstance(settings, dict) and settings.get("mask_sample")):
            kind = failure or result.get("failure_kind") or "mask_sample"
            reasons = map(result.get, ("failure_reason", "_ng_failure_message", "_ng_failure_judge_error"))
            reason = next(filter(None, reasons), "it gave no reason")
            error = GymJudgeFailed if kind == "judge_failed" else GymMasked
            raise error(f"Gym could not score it ({kind}: {reason!s:.200}). See Gym's log.")
        parts = result.get("reward_components") or {}
        if self.components and parts:
            return parts
        chat.log(**parts)
        return result["reward"]


async def _reset_and_step(chat: Chat, task: Task, session: Session, steps: int) -> float:
    """Run the loop of Gym's gymnasium_agent, and return the total reward."""

    def observe(state: Json) -> Json:
        results = (state.get("info") or {}).get("tool_outputs") or ()
        chat.messages += as_messages([result | {"type": "function_call_output"} for result in results])
        if state.get("observation"):
            chat.messages += [{"role": "user", "content": state["observation"]}]
        return state

    info = (await session.post("/reset", task, observe)).get("info") or {}
    scored, score, total = Reply(), 0.0, 0.0
    try:
        for _ in range(steps):
            reply = await _ask(chat, task)
            action: Json = {"response": as_response(task[REQUEST], chat.messages[-1:], reply.truncated)}
            if info.get("supports_step_idempotency"):
                action["_ng_step_request_id"] = uuid.uuid4().hex
            reward, state = await session.post("/step", task | action, lambda got: (got["reward"] + 0.0, observe(got)))
            # Past the episode's limits replies are empty, and what they earn goes to the last real reply.
            scored, score = (reply, reward) if reply.tokens else (scored, score + reward)
            scored.score(score)
            total += reward
            if state.get("terminated") or state.get("truncated"):
                break
    finally:
        if info.get("supports_explicit_close"):
            await session.close("/close")
    if not state.get("terminated"):
        context_of(chat).episode.outcome = "truncated"
    return total


async def _ask(chat: Chat, task: Task) -> Reply:
    limit = context_of(chat).max_tokens
    max_tokens = min(task[REQUEST].get("max_output_tokens") or limit, limit)
    return await chat.ask(tools=schemas_of(task[REQUEST]), max_tokens=max_tokens)


def _check_playable(request: Json, kinds: set[str]) -> None:
    normalised(as_messages(input_of(request)))
    unplayable = [f"an item or tool of the type {kind}" for kind in sorted(kinds - {"function"})]
    if request.get("tools") and (request.get("tool_choice") or "auto") != "auto":
        unplayable.append("a tool_choice")
    if unplayable:
        raise BadTask(f'it has {unplayable[0]}, which burnish cannot drive. Remove it, or set nemo_gym.driver = "gym".')
    if taken := {tool["name"] for tool in request.get("tools") or ()} & {*RESERVED}:
        raise BadTask(f"its tool {min(taken)} would let the policy call a route of Gym's own. Rename it.")


def _check_gateway(chat: Chat, gym: Gym | None, head: str) -> None:
    shared_context = context_of(chat).rollout_context.shared_context
    if shared_context is None:
        raise BurnishError(
            "When Gym drives, its model server calls this run under one key. Set gateway.port and "
            'gateway.shared_key_env to fit its policy_base_url and policy_api_key, or set nemo_gym.driver = "burnish".'
        )
    # Gym would retry a closed port for ever, so a wrong port is refused now.
    theirs, ours = urlsplit(str(gym and gym.policy_url)), urlsplit(shared_context.open().base_url)
    if {theirs.hostname, urlsplit(head).hostname} <= {*LOOPBACK} and not theirs.netloc.endswith(f":{ours.port}"):
        raise BurnishError(
            f"Gym's policy_base_url is on another port than this run's gateway, which has {ours.port}. "
            "Set gateway.port to that of Gym's policy_base_url."
        )
