"""This module starts an engine's process for the user. That process ends with this one, however this one ends."""

import fcntl
import itertools
import os
import secrets
import shlex
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import IO

from burnish.core.errors import BurnishError
from burnish.runtime import system
from burnish.runtime.system import cache_folder
from burnish.samplers.server import EngineNeeds, Server
from burnish.samplers.settings import SamplerSettings

# This shell kills its group when the engine exits, or when its input closes, as it does even if we are killed.
GUARD = '("$@" </dev/null; echo "It exited with status $?."; kill -9 0) & read -r _; kill -9 0'
LINES_SHOWN = 12


class Launcher:
    """A Launcher starts, restarts and ends the process of one engine."""

    def __init__(
        self,
        server: Server,
        settings: SamplerSettings,
        needs: EngineNeeds,
        model: str,
        gpu: int = 0,
        choose_memory: Callable[[], float] | None = None,
    ) -> None:
        self._server, self._needs, self._model, self._gpu = server, needs, model, gpu
        self._arguments = shlex.split(settings.args)
        python = shutil.which(Path(settings.python or sys.executable).expanduser())
        if python is None:
            raise BurnishError(
                f"sampler.python is {settings.python}, which is not a program. "
                f"Name the bin/python of the environment that has {server.name}."
            )
        flags = {word.partition("=")[0].replace("_", "-") for word in self._arguments}
        if taken := flags & {"--host", "--port", "--uds", "--api-key", "--admin-api-key"}:
            raise BurnishError(f"sampler.args has {min(taken)}, which burnish chooses. Leave it out.")
        self._choose_memory = None if server.share_flag in flags else choose_memory
        self._python = Path(python).absolute()
        self._cache, self._claim = _claim_folder(settings.kind)
        self.log = self._cache / "engine.log"
        self._child: Popen[bytes] | None = None

    def start(self, folder: Path | None) -> None:
        """End any earlier process, and start the engine on the weights in `folder`, or else on the model's files."""
        self._end()
        if self._choose_memory is not None:  # The GPU fraction is chosen once, now that the learner has its memory.
            self._needs = replace(self._needs, memory_share=self._choose_memory())
            self._choose_memory = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._server.url, self._server.key = f"http://127.0.0.1:{port}", secrets.token_hex(16)
        command = [str(self._python), *self._server.arguments(str(folder or self._model), self._needs)]
        command += ["--host", "127.0.0.1", "--port", str(port), *self._arguments]
        guarded, environment = ["sh", "-c", GUARD, "sh", *command], self._environment()
        with self.log.open("wb") as log:
            self._child = system.start(guarded, env=environment, stdin=PIPE, stdout=log, stderr=STDOUT)

    def _environment(self) -> dict[str, str]:
        defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        own = {
            "PATH": os.pathsep.join((str(self._python.parent), *os.get_exec_path())),  # for the engine's own tools
            "TRITON_CACHE_DIR": str(self._cache / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(self._cache / "inductor"),
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if self._gpu:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(self._gpu + 1)))
            own["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[self._gpu :])
        return defaults | dict(os.environ) | own | self._server.environment(self._cache)

    @property
    def alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def log_tail(self) -> str:
        lines = self.log.read_text(errors="replace").replace(self._server.key, "[key]").strip().splitlines()
        return "\n".join([f"Its log, {self.log}, ends:", *(f"  {line:.300}" for line in lines[-LINES_SHOWN:])])

    def _end(self) -> None:
        child, self._child = self._child, None
        if child is not None and child.stdin is not None:
            system.end(child)
            child.stdin.close()

    def close(self) -> None:
        self._end()
        self._claim.close()


def _claim_folder(kind: str) -> tuple[Path, IO[str]]:
    """Lock the first unused cache folder. Two engines must not compile into one, but later runs may reuse it."""
    for number in itertools.count():
        folder = cache_folder() / "engines" / f"{kind}-{number}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)  # The engine runs code from here, and may write its key to its log.
            claim = (folder / "claim").open("w")
        except OSError as error:
            raise BurnishError(f"{folder} cannot be written: {error.strerror}. Set XDG_CACHE_HOME.") from None
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            claim.close()
    return folder, claim
