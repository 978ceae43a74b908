"""The `nemo_gym` environment talks to NeMo Gym over HTTP. Gym's agent calls our gateway, or we call Gym's tools."""

import asyncio
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import Field

from burnish.chat.chat import Chat, context_of
from burnish.chat.messages import Refused, Reply, normalised
from burnish.chat.tools import Tool, run_calls
from burnish.core.errors import BadTask, BurnishError
from burnish.core.records import Task
from burnish.envs.base import Environment
from burnish.envs.nemo_items import KINDS, Json, as_messages, as_response, input_of, kind_of, schemas_of
from burnish.envs.nemo_servers import Gym, Session, discover
from burnish.runtime.http import LOOPBACK, ServiceFailed, Url

REQUEST = "responses_create_params"
GYMNASIUM_STEPS = 10  # This is the default of Gym's own agent.
RESERVED = ("seed_session", "verify", "close_session", "aggregate_metrics")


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
