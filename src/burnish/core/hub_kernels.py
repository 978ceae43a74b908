"""This module keeps bitsandbytes, which peft imports wherever it is installed, from running code from the hub."""

import contextlib
import importlib
import importlib.util
import logging
import sys
from typing import Any


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, with the `kernels` package hidden. It would fetch a kernel with that."""
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    modules: dict[str, Any] = sys.modules
    before, log = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"] = None
    log.addFilter(hush := lambda _: False)  # It would advise installing that package.
    try:
        with contextlib.suppress(Exception):  # Whatever needs it will report a broken one.
            importlib.import_module("bitsandbytes")
    finally:
        log.removeFilter(hush)
        del modules["kernels"]
        modules.update({} if before is None else {"kernels": before})
