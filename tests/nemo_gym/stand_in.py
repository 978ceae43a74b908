"""NeMo Gym's servers on loopback, with the requests and answers that were seen on version 0.7.0."""

import asyncio
import contextlib
import json
import socket
import threading
import uuid
from types import SimpleNamespace

import aiohttp
import yaml
from aiohttp import web

from burnish.chat.messages import TOKEN_FIELDS

KEY = "a-key-for-the-whole-run"
SERVERS = {
    "counter": ("resources_servers", "example_session_state_mgmt", {}),
    "quiz": ("resources_servers", "example_multi_turn_gymnasium", {}),
    "counter_agent": ("responses_api_agents", "simple_agent", {"resources_server": {"name": "counter"}}),
    "hasty_agent": ("responses_api_agents", "simple_agent", {"resources_server": {"name": "counter"}, "max_steps": 1}),
    "quiz_agent": ("responses_api_agents", "gymnasium_agent", {"resources_server": {"name": "quiz"}, "max_steps": 5}),
    "own_agent": ("responses_api_agents", "hermes_agent", {}),
    "relay": ("environment_servers", "legacy_agent", {"agent_server": {"name": "quiz_agent"}}),
    "turn": ("environment_servers", "single_agent_turn_legacy", {"agent_server": {"name": "hasty_agent"}}),
}


class StandIn:
    """`edits` holds, by route, a function from the usual answer to another, or to a status and another."""

    def __init__(self):
        self.sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in ["head", *SERVERS]}
        self.ports = {name: each.getsockname()[1] for name, each in self.sockets.items()}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.policy_port = free.getsockname()[1]
        self.requests, self.edits, self._sessions = [], {}, {}

    def url(self, name="head"):
        return f"http://127.0.0.1:{self.ports[name]}"

    def bodies(self, route):
        return [request.body for request in self.requests if request.route == route]

    @property
    def posted(self):
        return [(request.server, request.route) for request in self.requests if request.body is not None]

    async def handle(self, request):
        server = next(name for name, port in self.ports.items() if port == request.url.port)
        body = await request.json() if request.method == "POST" else None
        self.requests.append(SimpleNamespace(server=server, route=request.path, body=body))
        cookie = request.cookies.get("session") or f"{uuid.uuid4().hex}==.signed"
        answer = await self._answer(server, request.path, body, self._sessions.setdefault(cookie, {}))
        answer = self.edits.get(request.path, lambda usual: usual)(answer)
        status, answer = answer if isinstance(answer, tuple) else (200, answer)
        response = web.json_response(answer, status=status)
        response.set_cookie("session", cookie)
        return response

    async def _answer(self, server, route, body, session):
        match server, route:
            case "head", "/global_config_dict_yaml":
                return self._config()
            case "counter", "/seed_session":
                session["count"] = body["initial_count"]
                return {}
            case "counter", "/increment_counter" if "count" in body:
                session["count"] += body["count"]
                return {"success": True}
            case "counter", "/increment_counter" | "/close_session":
                return 422, {"detail": [{"type": "missing", "msg": "Field required"}]}
            case "counter", "/verify":
                return body | {"reward": float(session["count"] == body["expected_count"]), "mask_sample": False}
            case "quiz", "/reset":
                session["left"] = list(body["follow_ups"])
                return {"observation": None, "info": {}}
            case "quiz", "/step":
                over = not session["left"]
                reward = float(body["expected_answer"] in json.dumps(body["response"]["output"])) if over else 0.25
                observation = None if over else session["left"].pop(0)
                return {"observation": observation, "reward": reward, "terminated": over, "truncated": False}
            case _, "/run":
                return await self._run(body)
        return 404, {"detail": "Not Found"}

    def _config(self):
        config = {"policy_base_url": f"http://127.0.0.1:{self.policy_port}/v1", "policy_api_key": KEY}
        for name, (kind, program, settings) in SERVERS.items():
            config[name] = {kind: {program: settings | {"host": "0.0.0.0", "port": self.ports[name]}}}
        return yaml.safe_dump(config)

    async def _run(self, row):
        """Gym's gymnasium_agent and its model server, on the quiz."""
        messages, output = list(row["responses_create_params"]["input"]), []
        fixed = {"model": "policy", "logprobs": True, "top_logprobs": 0, "return_tokens_as_token_ids": True}
        url = f"http://127.0.0.1:{self.policy_port}/v1/chat/completions"
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}, raise_for_status=True) as client:
            for follow_up in [*row["follow_ups"], None]:
                response = await client.post(url, json=fixed | {"messages": messages})
                said = (await response.json())["choices"][0]["message"]
                reply = {"role": "assistant"} | {name: said[name] for name in TOKEN_FIELDS}
                asked = [{"role": "user", "content": follow_up}] if follow_up else []
                messages += [reply | {"content": said["content"]}, *asked]
                parts = [{"type": "output_text", "text": said["content"], "annotations": []}]
                output += [reply | {"type": "message", "status": "completed", "content": parts}, *asked]
        return {
            "responses_create_params": row["responses_create_params"],
            "response": {"object": "response", "output": output, "incomplete_details": None},
            "reward": float(row["expected_answer"] in said["content"]),
            "mask_sample": False,
        }


@contextlib.contextmanager
def standing_in():
    gym, loop = StandIn(), asyncio.new_event_loop()
    app = web.Application()
    app.router.add_route("*", "/{route:.*}", gym.handle)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    for each in gym.sockets.values():
        loop.run_until_complete(web.SockSite(runner, each).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield gym
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
