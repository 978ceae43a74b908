"""The slow imports, made once in the process that test processes are forked from."""

import gc
import importlib

for module in (
    "tests.conftest",
    "tests.support.runs",
    "burnish.language.rl",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
):
    importlib.import_module(module)
# The first model that a process loads would compile a thousand patterns for this table.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
