"""This module writes a model that is already in memory to a folder, without changing it."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from burnish.core.errors import BurnishError, need
from burnish.models.files import quiet_transformers
from burnish.store import durable
from burnish.store.weights import ADAPTER

_LIBRARIES = ("transformers.", "peft.", "accelerate.")  # Their hooks move or record tensors, and change no output.


def stock_of(model: Any) -> Any:
    """Return the transformers model inside the wrappers of torch.compile and peft."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def write_loaded(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a model as its own folder would be. For one with an adapter, that is the adapter's, with `base/` in it."""
    model, network = getattr(model, "_orig_mod", model), stock_of(model)
    if not isinstance(network, PreTrainedModel) or not isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
        raise BurnishError(
            f"model is a pair of a {type(model).__name__} and a {type(tokenizer).__name__}. Give a transformers or "
            "peft model, and then its tokenizer or processor: model=(model, tokenizer)."
        )
    adapter = _active_adapter(model)
    base, stock = folder if adapter is None else folder / "base", _described_by_config(network)
    weights = _weights(network, stock)
    with durable.writing(folder), quiet_transformers():
        stock.generation_config = GenerationConfig()  # transformers refuses to save some flags that it loads.
        stock.save_pretrained(base, state_dict=weights)
        if (generation := getattr(network, "generation_config", None)) is not None:
            generation.to_json_file(base / "generation_config.json")
        copy.deepcopy(tokenizer).save_pretrained(base)
        if adapter is not None:
            _write_adapter(model, adapter, folder)


def _described_by_config(network: Any) -> Any:
    """Return, on the meta device, the model that transformers builds from a network's config."""
    kind, config = type(network), copy.deepcopy(network.config)
    if getattr(network, "is_quantized", False) or getattr(config, "quantization_config", None):
        raise BurnishError("The loaded model is quantised, so it cannot be trained exactly. Load it in bf16 or fp32.")
    if not kind.__module__.startswith("transformers.models.") or network.get_output_embeddings() is None:
        raise BurnishError(
            f"The loaded model is a {kind.__name__}, which is none of transformers' own language models. Load it with "
            "AutoModelForCausalLM or AutoModelForImageTextToText, and no trust_remote_code."
        )
    head, embedding = (_unwrapped(each) for each in (network.get_output_embeddings(), network.get_input_embeddings()))
    if head.weight is not embedding.weight and not head.weight.is_meta:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config._attn_implementation = None
    with torch.device("meta"), quiet_transformers():
        return kind(config)


def _weights(network: Any, stock: Any) -> dict[str, Tensor]:
    """Return a network's tensors without any adapter's, uncopied. It is refused unless they say all about it."""
    modules: dict[str, Any] = {}
    for name, expected in stock.named_modules(remove_duplicate=False):
        parent, _, last = name.rpartition(".")
        wrapped: Any = getattr(modules[parent], last, None) if name else network
        modules[name] = module = _unwrapped(wrapped)
        if type(module) is not type(expected):
            raise _unsaveable(f"{name} is a {type(module).__name__}, where its config has a {type(expected).__name__}")
        if isinstance(module, nn.ModuleList) and len(module) != len(expected):
            raise _unsaveable(f"{name} has {len(module)} parts, where its config has {len(expected)}")
        for each in (wrapped, module):
            for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values()):
                if not getattr(hook, "func", hook).__module__.startswith(_LIBRARIES):
                    raise _unsaveable(f"{name or 'forward pass'} has a hook")
    weights = {}
    for key, expected in stock.state_dict().items():
        owner, _, last = key.rpartition(".")
        if (tensor := getattr(modules[owner], last, None)) is None or tensor.shape != expected.shape:
            raise _unsaveable(f"{key} does not have the shape {tuple(expected.shape)} that its config calls for")
        if tensor.is_meta:
            raise BurnishError(f"The loaded model's {key} is offloaded. Load it with no device_map, or give its name.")
        weights[key] = tensor.detach()
    for name, module in modules.items():
        if added := [own for own, _ in module.named_parameters(name, recurse=False) if own not in weights]:
            raise _unsaveable(f"{added[0]} has no place in its config")
    return weights


def _unwrapped(module: Any) -> Any:
    """Return the stock layer around which peft has put its own, or any other module as it is."""
    while "peft" in sys.modules and type(module).__module__.startswith("peft."):
        module = module.original_module if hasattr(module, "original_module") else module.base_layer
    return module


def _unsaveable(difference: str) -> BurnishError:
    return BurnishError(
        f"The loaded model's {difference}. Only weights and the config can be saved, so another model would be "
        "trained. Undo that change, or make model.config describe it."
    )


def _active_adapter(model: Any) -> str | None:
    """Return the name of the adapter that a model applies on top of its weights, or None if it applies none."""
    if not any(type(module).__module__.startswith("peft.") for module in model.modules()):
        return None
    fix = "Call its merge_and_unload, and give the model that this returns"
    try:
        status = need("peft", "lora", "A model with an adapter").get_model_status(model)
    except (TypeError, ValueError):
        raise BurnishError("The loaded model's adapter is no change of its weights. Give its base model.") from None
    active, merged = status.active_adapters, status.merged_adapters
    wrapped = any(hasattr(module, "modules_to_save") for module in stock_of(model).modules())
    if not merged and (status.enabled is False or not active):
        return None
    if status.enabled is True and merged == active != "irregular" and not wrapped:
        return None
    if status.enabled is not True or merged or len(active) != 1 or not hasattr(model, "peft_config"):
        raise BurnishError(f"The loaded model has several active adapters, or a partly merged one. {fix}.")
    return str(active[0])


def _write_adapter(model: Any, name: str, folder: Path) -> None:
    peft, config = need("peft", "lora", "A model with an adapter"), copy.deepcopy(model.peft_config[name])
    tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    save_file({prefix + key: each.cpu().contiguous().clone() for key, each in tensors.items()}, folder / ADAPTER)
    if isinstance(config, peft.LoraConfig):
        config.init_lora_weights = True  # What PiSSA and its like do to a base is in the weights that were written.
        for path, layer in stock_of(model).named_modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer) and name in layer.scaling:
                divisor = layer.r[name] ** 0.5 if config.use_rslora else layer.r[name]
                if layer.scaling[name] != layer.lora_alpha[name] / divisor:  # The user has rescaled it.
                    config.alpha_pattern = {path: layer.scaling[name] * divisor} | config.alpha_pattern
    config.base_model_name_or_path = config.revision = None
    config.save_pretrained(folder)
