"""Taking a model and its tokenizer that are already loaded, as the setting `model`.

The pair is written to a temporary folder, from which every process then reads it as it would any other model.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from burnish.config.base import Layer
from burnish.core.errors import BurnishError
from burnish.core.references import placeholder
from burnish.store.kept import TEMPORARY

Function = TypeVar("Function", bound=Callable[..., Any])


@contextlib.contextmanager
def with_model_on_disk(settings: Layer) -> Iterator[Layer]:
    """Yield settings in which a placeholder and a temporary folder stand for a loaded model, if they have one."""
    given = settings.get("model")
    if hasattr(given, "state_dict"):
        raise BurnishError("model is a loaded model, which needs its tokenizer too. Give model=(model, tokenizer).")
    if not (isinstance(given, tuple | list) and len(given) == 2 and any(hasattr(x, "state_dict") for x in given)):
        yield settings
        return

    from burnish.models.loaded import stock_of, write_loaded

    # Near the run, its files can be linked and need no copy. The system's temporary folder may be held in memory.
    out = settings.get("out")
    near = Path(out).expanduser().absolute().parents if isinstance(out, str | os.PathLike) else ()
    places = [*[each for each in near if each.is_dir()][:1], Path.cwd()]
    place = next((each for each in places if os.access(each, os.W_OK)), None)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=place) as folder:
        write_loaded(given[0], given[1], Path(folder))
        name = placeholder(stock_of(given[0]))
        yield settings | {"model": name, "kept": {name: folder}}


def taking_loaded_models(function: Function) -> Function:
    """Let the keyword `model` of an entry point be a loaded model and its tokenizer."""

    @wraps(function)
    def called(*args: Any, **settings: Any) -> Any:
        with with_model_on_disk(settings) as on_disk:
            return function(*args, **on_disk)

    return cast(Function, called)
