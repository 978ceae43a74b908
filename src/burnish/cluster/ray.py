"""This module starts or joins Ray, reserves devices, and starts each process on its device.

Even with its usage statistics off, a head asks the cloud metadata addresses where it runs, unless its home folder has
a bootstrap config; and it learns its own address from the route to a public one, unless clusters are turned off.
`start_private` prevents both. Ray itself restarts a dead sampler or environment worker, and repeats its open calls.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from burnish.cluster.remote import Factory, Host, Outcome, Remote, Role, Surroundings
from burnish.core.errors import BurnishError, Died, first_line, need
from burnish.core.settings import ClusterSettings

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": INTERFACE}
NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}  # By default, Ray's workers yield to every other program.
LONGEST_TEMP = 20  # Ray puts its sockets in the temporary folder, and a socket's path may have only 107 bytes.
STORE_BYTES = 2**31
log = logging.getLogger("burnish")
MOST_CALLS = 1_000_000  # the most calls that an actor holds open
ENDING_SECONDS = 10
QUIET_SECONDS = 30  # A longer wait for devices is reported.
_OPTIONS = {"logging_level": logging.ERROR, "log_to_driver": True}


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """Return the process's only temporary home folder for Ray, which keeps using the token it first wrote there."""
    parent = None if len(tempfile.gettempdir()) < LONGEST_TEMP else "/tmp"
    home = tempfile.TemporaryDirectory(prefix="burnish-", dir=parent)
    (Path(home.name) / "ray_bootstrap_config.yaml").write_text("{}")
    return home


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def import_ray(private: bool) -> Any:
    with variables(QUIET | (LOOPBACK if private else {})):
        return need("ray", "ray", "A run with [cluster] settings")


def is_private(ray: Any) -> bool:
    """Return whether the running instance of Ray is one that `start_private` made."""
    return any(node["RayletSocketName"].startswith(_home().name) for node in ray.nodes())


def start_private(ray: Any, **options: Any) -> None:
    if sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER:
        raise BurnishError(
            "Ray was imported with settings under which a local instance would listen on the network. Import it after "
            "setting RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, or start it yourself and set cluster.address."
        )
    home = _home().name
    with variables(QUIET | LOOPBACK | NORMAL_PRIORITY | {"HOME": home}):
        options |= {"include_dashboard": False, "object_store_memory": STORE_BYTES, "_temp_dir": home}
        ray.init("local", num_cpus=0, **options)  # With no CPUs it starts no idle workers, and our actors ask for none.


class Cluster:
    """A Cluster starts or joins Ray when it is entered, spawns processes there, and ends them when it is left."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._settings, self._ray = settings, import_ray(settings.address is None)
        self._owns = not self._ray.is_initialized()
        # An instance that the user's program has joined may be any cluster.
        self.private = settings.address is None and (self._owns or is_private(self._ray))
        self._stack = contextlib.ExitStack()
        self._places: dict[tuple[Role, int], dict[str, Any]] = {}
        self._actors: list[Any] = []

    def __enter__(self) -> Self:
        ray, address = self._ray, self._settings.address
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        environment = {"HOME": str(Path.home())} if self.private else {}
        self._surroundings = Surroundings(str(Path.cwd()), import_path, environment)
        if self._owns:
            self._stack.callback(ray.shutdown)
            try:
                with variables(QUIET):
                    ray.init(address, **_OPTIONS) if address else start_private(ray, **_OPTIONS)
            except (ConnectionError, ValueError, RuntimeError, OSError, ray.exceptions.RayError) as error:
                self._stack.close()
                fix = "Check that `ray status` reaches it, or unset cluster.address" if address else "Check its install"
                action = "reached" if address else "started"
                raise BurnishError(f"Ray could not be {action}: {first_line(error)}. {fix}.") from error
        return self

    def __exit__(self, *_: object) -> None:
        """Clean up on a thread: Ray's calls block if its head has gone, as after a signal to the process group."""
        ending = threading.Thread(target=self._stack.close, daemon=True)
        self._stack.callback(self._end_processes)
        ending.start()
        ending.join(2 * ENDING_SECONDS)

    def _end_processes(self) -> None:
        ray, actors, self._actors = self._ray, self._actors, []
        if actors:
            ends = [actor.end.options(max_task_retries=0).remote() for actor in actors]
            ray.wait(ends, num_returns=len(ends), timeout=ENDING_SECONDS)
        for actor in actors:
            ray.kill(actor)

    @property
    def gpus(self) -> int:
        return int(self._ray.cluster_resources().get("GPU", 0))

    def ask(self, function: Callable[[], Any], gpu: bool, patience: float | None) -> Any:
        """Run a function on a node like those that the learners will have, and return its result."""
        self._places["learner", -1] = {"num_gpus": int(gpu)}
        try:
            answer = self.spawn("learner", -1, lambda *_: function).submit("__call__")
            if gpu:
                self._wait_for_gpus(1, self._actors[-1].__ray_ready__.remote(), patience)
            return answer()
        finally:
            self._end_processes()

    def _wait_for_gpus(self, count: int, ready: Any, patience: float | None) -> None:
        if not self._ray.wait([ready], timeout=QUIET_SECONDS)[0]:
            log.warning("Waiting for the cluster to have %d GPUs free; it has %d in all.", count, self.gpus)
            if not self._ray.wait([ready], timeout=patience)[0]:
                raise BurnishError(f"The run waited for {count} GPUs, and the cluster did not give them. Add nodes.")

    def place(self, ranks: int, samplers: int, together: bool, gpu: bool, patience: float | None) -> None:
        """Reserve the devices all at once, so that two runs cannot each hold half of what they need."""
        together = together and ranks > 0
        count = ranks if together else ranks + samplers
        if not count:
            return
        if gpu and self.private and count > self.gpus:
            raise BurnishError(
                f"{ranks} learners and {samplers} samplers need {count} GPUs, but this machine has {self.gpus}. Lower "
                'cluster.learners or cluster.samplers, or set cluster.placement to "together".'
            )
        # On GPUs, neighbouring ranks share a node. With none, nothing else would keep them from all sharing one.
        bundle = {"GPU": 1} if gpu else {"memory": 2**20}
        group = self._ray.util.placement_group([bundle] * count, "PACK" if gpu else "SPREAD")
        self._stack.callback(self._ray.util.remove_placement_group, group)
        self._wait_for_gpus(count if gpu else 0, group.ready(), patience)
        sharing = 1 + -(-samplers // ranks) if together else 1
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        fraction = (10_000 // sharing) / 10_000 if gpu else 0.0
        roles: list[tuple[Role, int]] = [("learner", n) for n in range(ranks)]
        roles += [("sampler", n) for n in range(samplers)]
        for number, role in enumerate(roles):
            self._places[role] = {"num_gpus": fraction, "scheduling_strategy": strategy(group, number % count)}

    def spawn(self, role: Role, index: int, factory: Factory) -> Remote:
        restarts = 0 if role == "learner" else self._settings.restarts
        try:
            pickled = self._ray.cloudpickle.dumps(factory)
        except Exception as error:
            raise BurnishError(
                f"Your functions cannot be sent to another process: {first_line(error)}. "
                'Name each as "file.py:function", which every process loads for itself.'
            ) from error
        retries = -1 if restarts else 0  # -1 means no limit.
        options = {"num_cpus": 0, "max_concurrency": MOST_CALLS, "max_restarts": restarts, "max_task_retries": retries}
        place = self._places.get((role, index), {"scheduling_strategy": "SPREAD"})
        self._actors.append(self._ray.remote(Host).options(**options, **place).remote(self._surroundings, pickled))
        return _Actor(f"{role} {index}", self._actors[-1], restarts)


class _Actor:
    def __init__(self, name: str, handle: Any, restarts: int, reports: bool = True) -> None:
        self.name, self._handle, self._restarts, self._reports = name, handle, restarts, reports
        self._processes = set[int]()
        self._caller, self._calls = uuid.uuid4().hex, itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Actor, (self.name, self._handle, self._restarts, False)  # Only the main process reports a death.

    async def call(self, method: str, *args: Any) -> Any:
        import ray

        reference = self._start(method, args)
        try:
            return self._result(await reference)
        except ray.exceptions.RayError as error:
            raise self._died(error) from error
        except asyncio.CancelledError:
            if self._restarts and ray.is_initialized():  # A learner's calls are collective, so none may be skipped.
                ray.cancel(reference)
            raise

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        import ray

        reference = self._start(method, args)

        def result() -> Any:
            try:
                return self._result(ray.get(reference))
            except ray.exceptions.RayError as error:
                raise self._died(error) from error

        return result

    def _start(self, method: str, args: tuple[Any, ...]) -> Any:
        from ray import cloudpickle

        turn = (self._caller, next(self._calls)) if self.name.startswith("learner") else None
        return self._handle.call.remote(method, cloudpickle.dumps(args), turn)

    def _result(self, outcome: Outcome) -> Any:
        if self._reports and self._processes and outcome.process not in self._processes:
            log.warning("The process of %s died. Another has taken its place, and its work is done again.", self.name)
        self._processes.add(outcome.process)
        for warning in outcome.warnings:
            log.warning("%s", warning)
        if outcome.error is not None:
            raise outcome.error
        return outcome.value

    def _died(self, error: Exception) -> Died:
        again = f" more than {self._restarts} times" if self._restarts else ""
        cause = ", as its node ran out of memory" if type(error).__name__ == "OutOfMemoryError" else ""
        return Died(f"The process of {self.name} died{again}{cause}. See its node's logs, or raise cluster.restarts.")
