"""What the tests of LoRA share."""

import copy

import torch
from peft import PeftModel

from burnish.kernels.linear import adapter_weights


def shake(network, seed=0):
    """A new adapter adds nothing, and gives its first factor no gradient."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in adapter_weights(network).items():
        if "lora_B" in name:
            weight.copy_(0.03 * torch.randn(weight.shape, generator=generator))


def by_peft(stock, folder):
    """The stock model with that adapter, with no code of ours in it."""
    return PeftModel.from_pretrained(copy.deepcopy(stock), folder, is_trainable=True).eval()
