"""Optional packages. A missing one names the extra that brings it."""

import importlib
from typing import Any

from burnish.core.errors import BurnishError, first_line


def need(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise BurnishError(
            f"{purpose} needs {module}, which cannot be imported ({first_line(error)}). "
            f"In burnish's checkout, install its extra: pip install '.[{extra}]'"
        ) from error
