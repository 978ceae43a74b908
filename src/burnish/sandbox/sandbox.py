"""The arguments of whatever runs code, and running it where they say."""

from typing import Any

from pydantic import Field

from burnish.runtime.http import FIRST_WAIT, Service, ServiceFailed
from burnish.runtime.jobs import Workers, cores
from burnish.sandbox.local import MB, Box, Limits, Outcome, find_box

workers = Workers(cores())  # More at once would be no faster, and would come nearer to their wall limits.


class Sandbox(Service):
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

    async def run(self, source: str, stdin: str = "") -> Outcome:
        if self.url is None:
            return await workers(lambda: self.box.run(source, stdin, self.limits))
        body = {"language": "python", "code": source, "stdin": stdin, "run_timeout": self.timeout}
        return await self.post(
            "/run_code", body | {"memory_limit_MB": self.memory_mb}, self.timeout + 60, self._outcome
        )

    def _outcome(self, answer: Any) -> Outcome:
        """As SandboxFusion answers."""
        if answer["status"] not in ("Success", "Failed"):
            raise ServiceFailed(f"{answer['status']}, {answer.get('message')!s:.150}", wait=FIRST_WAIT)
        result = answer["run_result"]
        stdout, stderr = result.get("stdout") or "", result.get("stderr") or ""
        late, full = result["status"] == "TimeLimitExceeded", len(stdout) >= self.output_mb * MB
        status = result.get("return_code")
        return Outcome(1 if status is None else status, stdout, stderr, "time" if late else "output" if full else None)
