"""This module has the base class of the built-ins that run code."""

from typing import Any

from pydantic import Field

from burnish.core.references import BuiltIn
from burnish.runtime.http import FIRST_WAIT, Service, ServiceFailed
from burnish.runtime.jobs import Workers, cores
from burnish.sandbox.local import MB, Box, Limits, Outcome, exceeded_limit, find_box

workers = Workers(cores())  # More programs at once would be no faster, and would near their limits on wall time.


class Sandbox(BuiltIn, Service):
    """A Sandbox holds the limits on a program, and runs it on this machine or in the HTTP sandbox at `url`."""

    timeout: float = Field(default=10.0, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    processes: int = Field(default=16, ge=1)
    output_mb: int = Field(default=16, ge=1)
    unprotected: bool = False

    @property
    def limits(self) -> Limits:
        return Limits(self.timeout, self.memory_mb, self.processes, self.output_mb)

    @property
    def box(self) -> Box:
        return find_box(self.unprotected)

    def prepare(self) -> None:
        if self.url is None:
            _ = self.box  # This raises if the machine has no sandbox.

    async def run(self, source: str, stdin: str = "") -> Outcome:
        if self.url is None:
            return await workers(lambda: self.box.run(source, stdin, self.limits))
        body = {"language": "python", "code": source, "stdin": stdin, "run_timeout": self.timeout}
        body["memory_limit_MB"] = self.memory_mb
        return await self.post("/run_code", body, self.timeout + 60, self._outcome)

    def _outcome(self, answer: Any) -> Outcome:
        """Read an answer in the format of SandboxFusion's /run_code."""
        if answer["status"] not in ("Success", "Failed"):
            raise ServiceFailed(f"{answer['status']}, {answer.get('message')!s:.150}", wait=FIRST_WAIT)
        result = answer["run_result"]
        stdout, stderr = result.get("stdout") or "", result.get("stderr") or ""
        late, full = result["status"] == "TimeLimitExceeded", len(stdout) >= self.output_mb * MB
        status = result.get("return_code")
        return Outcome(1 if status is None else status, stdout, stderr, exceeded_limit(late, full))
