"""This module fits the Gated DeltaNet layers of Qwen3.5 and Qwen3-Next to the fast tier, and sizes their state."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.kernels.linear import side_by_side
from burnish.kernels.pointwise import rms_norm
from burnish.kernels.recurrent import DeltaShape, StateLayout, gated_norm

# These map each family's `model_type` to the prefix of its classes' names.
HYBRIDS = {"qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe", "qwen3_next": "Qwen3Next"}
RECURRENT = "linear_attention"  # the entry of `layer_types` for a Gated DeltaNet layer


def recurrent_layers(text: Any) -> int:
    """Count the layers whose state the fast tier caches, from a text config. Any other family has none."""
    return text.layer_types[: text.num_hidden_layers].count(RECURRENT) if text.model_type in HYBRIDS else 0


def delta_shape(text: Any) -> DeltaShape:
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    return DeltaShape(*heads, text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim)


def state_bytes(text: Any) -> int:
    """Return the size of the state that a hybrid's recurrent layers have for one sequence, however long it is."""
    return 4 * layers * delta_shape(text).size if (layers := recurrent_layers(text)) else 0


def state_tokens(text: Any, cache_dtype: torch.dtype) -> int:
    """Return how many tokens' keys and values take as much memory as one state, or 0 for a model with no state."""
    if not (layers := recurrent_layers(text)):
        return 0
    numbers = 2 * max(text.num_hidden_layers - layers, 1) * text.num_key_value_heads * text.head_dim
    return -(-state_bytes(text) // (cache_dtype.itemsize * numbers))


class CentredRMSNorm(nn.Module):
    """CentredRMSNorm is a mixin that runs, as one kernel, a norm whose weight is stored less 1."""

    weight: Tensor
    eps: float
    output_dtype = torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, 1 + self.weight, self.eps, self.output_dtype)


class GatedDeltaNet(nn.Module):
    """GatedDeltaNet is a mixin that has a StateLayout mix a layer's tokens, and fuses what comes before and after."""

    state_index: int  # the layer's place among the recurrent ones

    def forward(self: Any, hidden_states: Tensor, *, state_layout: StateLayout, **_: Any) -> Tensor:
        inputs, gate, beta, rate = self._projections(hidden_states.squeeze(0))
        log_decay = -self.A_log.exp() * F.softplus(rate.float() + self.dt_bias)
        weight = self.conv1d.weight.squeeze(1)
        mixed = state_layout.mix(self.state_index, inputs, weight, log_decay, beta.float().sigmoid())
        return self.out_proj(gated_norm(mixed, gate, self.norm.weight, self.norm.variance_epsilon))[None]

    def _projections(self: Any, x: Tensor) -> list[Tensor]:
        """Return the convolution's inputs, the output's gate, and the logits of beta and of the rate of decay."""
        if hasattr(self, "in_proj_qkv"):
            # The widest has a product of its own, so that its gradient is not copied to lie beside the others'.
            gates = side_by_side(x, [self.in_proj_z, self.in_proj_b, self.in_proj_a])
            return [self.in_proj_qkv(x), *gates.split([self.value_dim, self.num_v_heads, self.num_v_heads], 1)]
        # Qwen3-Next stores them for one key head after another.
        values, by_head = self.value_dim // self.num_k_heads, (self.num_k_heads, -1)
        wide = self.in_proj_qkvz(x).unflatten(1, by_head).split([self.head_k_dim] * 2 + [values] * 2, 2)
        parts = [part.flatten(1) for part in (*wide, *self.in_proj_ba(x).unflatten(1, by_head).chunk(2, 2))]
        return [torch.cat(parts[:3], 1), *parts[3:]]
