"""The slow imports, made once in the process that test processes are forked from."""

import gc
import importlib

for module in (
    "tests.conftest",
    "tests.support.runs",
    "burnish.language.rl",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(module)
gc.freeze()
