"""This module runs programs on this machine: in bubblewrap or, only when asked, with nothing but resource limits."""

import contextlib
import functools
import json
import math
import os
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from burnish.core.errors import BurnishError
from burnish.runtime import system
from burnish.runtime.jobs import cores

START_SECONDS = 60
POLL_SECONDS = 0.1  # This is the least time between two readings of a program's processor time.
MB = 2**20
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_LAUNCH = Path(__file__).with_name("launch.py").read_text(encoding="utf-8")
_SYSTEM = ["/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache"]
_SYSTEM += ["/bin", "/lib", "/lib64", "/etc/alternatives"]
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "2"}
_ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1", "PYTHONINTMAXSTRDIGITS": "0"}
_ALTERNATIVES = "Or set url to an HTTP sandbox, or unprotected = true to run the model's code with all your rights."


class SandboxFailed(BurnishError):
    """SandboxFailed means that the sandbox itself failed, and not the program in it."""


@dataclass(frozen=True)
class Limits:
    """Limits holds the resources that one program may use."""

    seconds: float  # This is processor time, for all of a program's processes together.
    memory_mb: int  # This applies to each process, and to the private folder.
    processes: int  # Threads count too.
    output_mb: int  # This applies to the output, and to each file.

    @property
    def wall_seconds(self) -> float:
        """Return the limit on wall time, for a program that sleeps or blocks. It is wide enough for a busy machine."""
        return max(10 * self.seconds, 5)


@dataclass(frozen=True)
class Outcome:
    """An Outcome is the exit status and the output of a program that has ended."""

    status: int
    stdout: str
    stderr: str
    timed_out: bool = False
    output_full: bool = False

    @property
    def clean(self) -> bool:
        return self.status == 0 and not (self.timed_out or self.output_full)


@dataclass(frozen=True)
class Box:
    """A Box runs programs under the bubblewrap command line `bwrap`. If that is empty, they run unprotected."""

    bwrap: tuple[str, ...] = ()
    changes_user: bool = False
    sizes_folders: bool = False

    def run(self, source: str, stdin: str, limits: Limits) -> Outcome:
        with self.started(source, stdin, limits) as program:
            return program.finish()

    @contextlib.contextmanager
    def started(self, source: str, stdin: str, limits: Limits, pipes: Sequence[int] = ()) -> Iterator["Program"]:
        """Start a program that inherits `pipes`, and time it from when it is ready. Kill all its processes on exit."""
        with contextlib.ExitStack() as stack:
            try:
                texts = self._job(source, limits), stdin, "", ""
                job, *streams = (stack.enter_context(_file(text)) for text in texts)
                folder = "/tmp" if self.bwrap else stack.enter_context(tempfile.TemporaryDirectory(prefix="burnish-"))
                ready_read, ready_write = os.pipe()
                stack.callback(os.close, ready_read)
                lifeline, lifeline_write = os.pipe()  # The system closes our end however this process dies.
                stack.callback(os.close, lifeline_write)
                descriptors = job.fileno(), ready_write, lifeline
                with os.fdopen(ready_write, "wb"), os.fdopen(lifeline, "rb"):
                    python = sys.executable, "-s", "-P", "-B", "-c", _LAUNCH, *map(str, descriptors)
                    child = system.start(
                        [*self._command(limits), *python],
                        **dict(zip(("stdin", "stdout", "stderr"), streams, strict=True)),
                        pass_fds=(*descriptors, *pipes),
                        cwd="/" if self.bwrap else folder,
                        env=_ENVIRONMENT | {"HOME": folder, "TMPDIR": folder},
                    )
            except OSError as error:
                raise SandboxFailed(f"The sandbox could not be started: {error}. Check the machine's limits.") from None
            stack.callback(system.end, child)
            waiting = select.poll()
            waiting.register(ready_read, select.POLLIN)
            if not (waiting.poll(1000 * START_SECONDS) and (start_up := os.read(ready_read, 64))):
                raise SandboxFailed((_text(streams[2], 2000).strip().splitlines() or ["it did not start"])[-1])
            program = Program(child, streams[1], streams[2], limits, float(start_up))
            stack.callback(program.ended.set)
            yield program

    def _job(self, source: str, limits: Limits) -> str:
        rlimits = {"RLIMIT_AS": limits.memory_mb * MB, "RLIMIT_FSIZE": limits.output_mb * MB, "RLIMIT_CORE": 0}
        rlimits |= {"RLIMIT_CPU": math.ceil(limits.seconds) + 2, "RLIMIT_NOFILE": 64}
        if self.bwrap:  # Outside bubblewrap, this limit would count all of the user's processes.
            rlimits["RLIMIT_NPROC"] = limits.processes + 1
        user = 2**30 + secrets.randbelow(2**29) if self.changes_user else 0
        return json.dumps({"source": source, "limits": rlimits, "user": user, "unprotected": not self.bwrap})

    def _command(self, limits: Limits) -> list[str]:
        if not self.bwrap:
            return []
        options = ["--perms", "1777"] if self.changes_user else []
        if self.sizes_folders:
            options += ["--size", str(limits.memory_mb * MB)]
        folders = [*options, "--tmpfs", "/tmp", "--dev", "/dev", *options, "--tmpfs", "/dev/shm"]
        program, *arguments = self.bwrap
        return [program, *folders, *arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


class Program:
    """A Program is a running child. A thread reads its clocks until `ended` is set, and kills it if its time is up."""

    def __init__(
        self, child: subprocess.Popen[bytes], stdout: IO[bytes], stderr: IO[bytes], limits: Limits, start_up: float
    ) -> None:
        # `start_up` is the processor time that Python took to start, which is not charged to the program.
        self._child, self._streams, self._most = child, (stdout, stderr), limits.output_mb * MB
        self._timed_out, self.ended = False, threading.Event()
        threading.Thread(target=self._watch_time, args=(limits, start_up), daemon=True).start()

    def finish(self) -> Outcome:
        status = self._child.wait()
        full = any(os.fstat(stream.fileno()).st_size >= self._most for stream in self._streams)
        stdout, stderr = (_text(stream, self._most) for stream in self._streams)
        return Outcome(status, stdout, stderr, self._timed_out, full)

    def _watch_time(self, limits: Limits, start_up: float) -> None:
        deadline, left = time.monotonic() + limits.wall_seconds, limits.seconds
        at_once = min(limits.processes, cores())
        while left > 0 and time.monotonic() < deadline:
            if self.ended.wait(max(left / at_once, POLL_SECONDS)):  # It cannot use up its time any sooner.
                return
            left = limits.seconds + start_up - _processor_seconds(self._child.pid)
        self._timed_out = True
        system.kill(self._child)


def _processor_seconds(pid: int) -> float:
    """Return the processor time of a process and all of its descendants, with those that have ended."""
    seconds, processes = 0.0, []
    with contextlib.suppress(psutil.Error):
        processes = [root := psutil.Process(pid), *root.children(recursive=True)]
    for process in processes:  # Parents come first, so a child that ends meanwhile is not counted twice.
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def find_box(unprotected: bool) -> Box:
    return Box() if unprotected else _bubblewrap(shutil.which("bwrap"))


@functools.cache
def _bubblewrap(program: str | None) -> Box:
    """Return a Box with the first set of bubblewrap's options that this machine allows."""
    if program is None:
        raise SandboxFailed(
            "Running a model's code needs a sandbox, and bubblewrap is not installed. Install it: `apt install "
            f"bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`. {_ALTERNATIVES}"
        )
    sized = "--size" in subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
    namespaces = [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    bwrap = [program, *namespaces, "--die-with-parent", "--new-session", *_mounts(), "--cap-drop", "ALL"]
    for changes_user in (True, False) if os.geteuid() == 0 else (False,):
        user = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if changes_user else ["--unshare-user-try"]
        for proc in (["--proc", "/proc"], []):  # A container may forbid mounting /proc again.
            box = Box((*bwrap, *user, *proc), changes_user, sized)
            try:
                outcome = box.run("import decimal", "", Limits(START_SECONDS, 512, 1, 1))
            except SandboxFailed as error:
                outcome = Outcome(1, "", str(error))
            if outcome.clean:
                return box
    reason = outcome.stderr.strip()[-150:]
    raise SandboxFailed(f"bubblewrap cannot run here ({reason}). {_namespace_advice(program)} {_ALTERNATIVES}")


def _namespace_advice(program: str) -> str:
    """Return how to let bubblewrap make namespaces. Ubuntu, from 24.04 on, allows that only to a listed program."""
    if not (_APPARMOR.is_file() and _APPARMOR.read_text().strip() == "1"):
        return "Allow user namespaces, in a container too."
    profile = f'abi <abi/4.0>, profile burnish-bwrap "{Path(program).resolve()}" flags=(unconfined) {{ userns, }}'
    return (
        "AppArmor restricts user namespaces here. Allow them for bubblewrap alone: "
        f"`echo '{profile}' | sudo tee /etc/apparmor.d/burnish-bwrap && "
        "sudo apparmor_parser -r /etc/apparmor.d/burnish-bwrap`."
    )


def _mounts() -> list[str]:
    """Return the options that mount programs and libraries, and none of the other folders where projects may live."""
    prefixes = {sys.prefix, sys.base_prefix, str(Path(sys.executable).resolve().parents[1])}
    python = [f"{prefix}/{part}" for prefix in sorted(prefixes) for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
    shown = [path for path in map(Path, dict.fromkeys([*_SYSTEM, *python])) if path.exists()]
    # The parent folders are made explicitly, since those that bubblewrap would make are closed to another user.
    parents = sorted({parent for path in shown for parent in path.parents[:-1]})
    mounts = [word for parent in parents for word in ("--dir", parent)]
    mounts += [word for path in shown for word in ("--ro-bind", path, path)]
    for private in (Path.cwd(), Path(__file__).parents[1]):  # Hide burnish too: its recipes hold expected outputs.
        if any(path in private.parents for path in shown):
            mounts += ["--tmpfs", private, "--remount-ro", private]
    return list(map(str, mounts))


def _file(text: str) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    file.write(text.encode(errors="replace"))
    file.seek(0)
    os.fchmod(file.fileno(), 0o666)  # The file has no name, and /dev/stdin opens it again as the sandbox's user.
    return file


def _text(file: IO[bytes], most: int) -> str:
    return os.pread(file.fileno(), min(most, os.fstat(file.fileno()).st_size), 0).decode(errors="replace")
