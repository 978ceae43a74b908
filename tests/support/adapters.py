"""What the tests of LoRA share."""

import copy

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from burnish.kernels.linear import adapter_weights

EVERYWHERE = ("all-linear", "embed_tokens", "lm_head")


def shake(network, seed=0):
    """A new adapter adds nothing, and gives its first factor no gradient."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in adapter_weights(network).items():
        if "lora_B" in name:
            weight.copy_(0.03 * torch.randn(weight.shape, generator=generator))
        elif not weight.any():  # An embedding's adapter starts the other way round.
            weight.copy_(torch.randn(weight.shape, generator=generator))


def with_adapter(network, **options):
    """The network with an adapter that changes its outputs."""
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options
    with torch.random.fork_rng():
        torch.manual_seed(0)
        adapted = get_peft_model(network, LoraConfig(**settings))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
    return adapted.eval()


def by_peft(stock, folder):
    """The stock model with that adapter, with no code of ours in it."""
    return PeftModel.from_pretrained(copy.deepcopy(stock), folder, is_trainable=True).eval()
