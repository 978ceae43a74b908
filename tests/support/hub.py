"""A stand-in for the Hugging Face hub on loopback, with the routes that an upload takes."""

import base64
import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

TOKEN = "token-of-the-stand-in"


def repository(private, **files):
    return SimpleNamespace(private=private, files=files, commits=[])


@contextlib.contextmanager
def stand_in_hub():
    """Yield a hub, with its `url` and its `repositories` by name. Weights go through LFS, as on the real one."""
    hub, blobs = SimpleNamespace(repositories={}, read_only=False), {}

    def answer(path, body):
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            if hub.read_only:
                return 403, {"error": "You don't have the rights to create a model"}
            asked = json.loads(body)
            name, private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, repository(private or asked.get("private", False)))
            return status, {"url": f"{hub.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            places = [each | {"actions": {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}} for each in objects]
            return 200, {"transfer": "basic", "objects": places}
        route = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/(preupload|commit)/main)?(\?.*)?", path)
        if not route or (found := hub.repositories.get(route[1])) is None:
            return 404, {"error": "Repository not found"}
        if route[2] == "preupload":
            names = [each["path"] for each in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".gguf")) else "regular" for name in names}
            return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}
        if route[2] == "commit":
            header, *entries = (json.loads(line)["value"] for line in body.splitlines())
            found.commits.append(header["summary"])
            for entry in entries:
                found.files[entry["path"]] = (
                    blobs[entry["oid"]] if "oid" in entry else base64.b64decode(entry["content"])
                )
            return 200, {"commitUrl": f"{hub.url}/{route[1]}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return 200, {
            "id": route[1],
            "private": found.private,
            "siblings": [{"rfilename": each} for each in found.files],
        }

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT":
                blobs[self.path.removeprefix("/lfs/")], status, reply = body, 200, {}
            elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
                status, reply = 401, {"error": "Invalid credentials in Authorization header"}
            else:
                status, reply = answer(self.path, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
