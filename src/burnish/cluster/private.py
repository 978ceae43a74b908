"""Starting Ray so that it contacts nothing but loopback.

Even with its usage statistics off, a head asks the cloud metadata addresses where it runs, unless its home folder has
a bootstrap config; and it learns its own address from the route to a public one, unless clusters are turned off.
"""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, need

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": INTERFACE}
EQUAL_TURNS = {"RAY_worker_niceness": "0"}  # by default its workers yield to every other program on the machine
LONGEST_TEMP = 20  # Ray puts its sockets there, and their paths may have 107 bytes
STORE_BYTES = 2**31


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for this process, since Ray keeps the token that it first wrote there."""
    home = tempfile.TemporaryDirectory(
        prefix="burnish-", dir=None if len(tempfile.gettempdir()) < LONGEST_TEMP else "/tmp"
    )
    (Path(home.name) / "ray_bootstrap_config.yaml").write_text("{}")
    return home


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def import_ray(private: bool) -> Any:
    with variables(QUIET | (LOOPBACK if private else {})):
        return need("ray", "ray", "A run with [cluster] settings")


def is_private(ray: Any) -> bool:
    """Whether the running instance is one that `start_private` made."""
    return any(node["RayletSocketName"].startswith(_home().name) for node in ray.nodes())


def start_private(ray: Any, **options: Any) -> None:
    if sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER:
        raise BurnishError(
            "Ray was imported with settings under which a local instance would listen on the network. Import it after "
            "setting RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, or start it yourself and set cluster.address."
        )
    home = _home().name
    with variables(QUIET | LOOPBACK | EQUAL_TURNS | {"HOME": home}):
        # With no CPUs to offer it starts no idle workers, and our actors ask for none.
        ray.init(
            "local", num_cpus=0, include_dashboard=False, object_store_memory=STORE_BYTES, _temp_dir=home, **options
        )
