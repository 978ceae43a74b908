"""This module splits a model's layers for tensor parallelism, by the plan that transformers has for the model."""

import re
from collections import defaultdict
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from burnish.core.errors import BurnishError
from burnish.kernels.shards import Split
from burnish.models.tier import decoder_layers
from burnish.parallel.experts import routed_experts

BY_OUTPUTS, BY_INPUTS, ON_EACH_HEAD = "colwise", "rowwise", "replicated_with_grad_allreduce"


def plan_split(network: Any, ways: int) -> dict[nn.Module, str]:
    """Return the style of each layer to split. A block, such as attention, is split entirely or else stays whole."""
    text, decoder = network.config.get_text_config(), network.get_decoder()
    patterns = getattr(text, "base_model_tp_plan", None) or {}
    blocks: dict[str, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in decoder.named_modules():
        if style := patterns.get(re.sub(r"\.\d+(?=\.)", ".*", name)):
            blocks[name.rpartition(".")[0]][module] = style
    plan: dict[nn.Module, str] = {}
    for name, styles in blocks.items():
        if _is_plain(decoder.get_submodule(name), styles):
            plan |= styles
    advice = "Use cluster.learners instead, which shards any model"
    if not plan:
        raise BurnishError(
            f"cluster.tensor_parallel is {ways}, but transformers has no plan that splits the layers of a "
            f"{text.model_type} model by rows and columns. {advice}."
        )
    heads = {name: getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads")}
    sizes = {f"{name} = {size}": size for name, size in heads.items() if size}
    for module, style in plan.items():
        if isinstance(module, nn.Linear) and style == BY_OUTPUTS:
            sizes[f"a layer's width of {module.out_features}"] = module.out_features
    for what, size in sizes.items():
        if size % ways:
            raise BurnishError(f"cluster.tensor_parallel is {ways}, which does not divide {what}. {advice}.")
    return plan


def count_repeated(network: Any, ways: int, deals_experts: bool = False) -> int:
    """Count the parameters that ranks hold beyond one copy: what is not split in a layer is held `ways` times."""
    if ways == 1:
        return 0
    split = {weight for module in plan_split(network, ways) for weight in module.parameters() if weight.ndim > 1}
    split |= {weight for module in routed_experts(network) if deals_experts for weight in module.parameters()}
    unsplit = {weight for layer in decoder_layers(network) for weight in layer.parameters()} - split
    return (ways - 1) * sum(weight.numel() for weight in unsplit)


def _is_plain(block: nn.Module, styles: dict[nn.Module, str]) -> bool:
    """Return whether the plan covers all of a block's parameters, with layers split by outputs and then by inputs."""
    linear = {style for module, style in styles.items() if isinstance(module, nn.Linear)}
    others = {style for module, style in styles.items() if not isinstance(module, nn.Linear)}
    covered = {parameter for module in styles for parameter in module.parameters()}
    return linear == {BY_OUTPUTS, BY_INPUTS} and others <= {ON_EACH_HEAD} and covered == set(block.parameters())


def split_layers(network: Any, mesh: DeviceMesh) -> list[nn.Module]:
    """Make the planned weights DTensors. Return the per-head norms, of whose gradients each rank has only a part."""
    plan: dict[Any, str] = plan_split(network, mesh.size())
    for layer, style in plan.items():
        if style == ON_EACH_HEAD:
            continue
        layer.split = Split(mesh.get_group(), by_outputs=style == BY_OUTPUTS)
        axes = {"weight": 0, "bias": 0} if style == BY_OUTPUTS else {"weight": 1}
        for name, axis in axes.items():
            if (parameter := getattr(layer, name)) is not None:
                part = distribute_tensor(parameter, mesh, [Shard(axis)], src_data_rank=None)
                setattr(layer, name, nn.Parameter(part, parameter.requires_grad))
        layer.out_features, layer.in_features = layer.weight.to_local().shape
    return [module for module, style in plan.items() if style == ON_EACH_HEAD]
