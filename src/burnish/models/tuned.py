"""Fused layers for the families that are built like Llama. Parameters stay as they are, and the parity check rules."""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.attention import Layout, Rule
from burnish.kernels.device import Device
from burnish.kernels.embedding import Embedding
from burnish.kernels.linear import Linear, Mode, after_swiglu, side_by_side
from burnish.kernels.pointwise import HeadNorms, rms_norm, split_heads
from burnish.models.grouped_experts import GroupedExperts

# By name, and not by shape: a layer that looks the same may differ only at positions that no short probe reaches.
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")


def adopt_products(network: Any, dtype: torch.dtype, device: Device) -> Mode:
    """Have the linear layers of any family, and its experts where the device groups them, multiply in `dtype`."""
    mode = Linear.adopt(network, dtype)
    for module in network.modules():
        if device.groups_experts and GroupedExperts.suits(module):
            _mix_in(GroupedExperts, module)
            module.compute_dtype, module.mode = dtype, mode
    return mode


def tune(network: Any, activation_dtype: torch.dtype) -> None:
    """Give the network's own layers a faster `forward`. A norm gives `activation_dtype` if only they read it."""
    Embedding.adopt(network.get_input_embeddings())
    for module in network.modules():
        for fused in (RMSNorm, MLP, Attention):
            if type(module).__name__ in (family + fused.__name__ for family in FAMILIES) and fused.suits(module):
                _mix_in(fused, module)
    for layer in network.modules():
        for norm, reader in (("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp")):
            if isinstance(getattr(layer, reader, None), Attention | MLP) and hasattr(layer, norm):
                getattr(layer, norm).output_dtype = activation_dtype


def _mix_in(ours: type, module: nn.Module) -> None:
    if not isinstance(module, ours):
        module.__class__ = type(f"Tuned{type(module).__name__}", (ours, type(module)), {})


class RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float
    output_dtype = torch.float32

    @staticmethod
    def suits(module: Any) -> bool:
        return True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon, self.output_dtype)


class MLP(nn.Module):
    @staticmethod
    def suits(module: Any) -> bool:
        return module.config.hidden_act == "silu"

    def forward(self: Any, x: Tensor) -> Tensor:
        return after_swiglu(side_by_side(x, [self.gate_proj, self.up_proj]), self.down_proj)


class Attention(nn.Module):
    @staticmethod
    def suits(module: Any) -> bool:
        return True

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, token_layout: Layout, **_: Any
    ) -> tuple[Tensor, None]:
        layers, rows = [self.q_proj, self.k_proj, self.v_proj], hidden_states.shape[1]
        heads = side_by_side(hidden_states, layers).view(rows, -1, self.head_dim)
        norms = None
        if hasattr(self, "q_norm"):
            norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, self.q_norm.variance_epsilon)
        cos, sin = (angles[0] for angles in position_embeddings)
        query, key, value = split_heads(heads, self.k_proj.out_features // self.head_dim, cos, sin, norms)
        # Llama's own layer ignores a window in the config.
        window = getattr(self.config if self.config.model_type == "mistral" else self, "sliding_window", None)
        mixed = token_layout.attend(self, query, key, value, Rule(self.scaling, window))
        return side_by_side(mixed.reshape(1, rows, -1), [self.o_proj]), None
