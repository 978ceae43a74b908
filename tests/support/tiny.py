"""Tiny random models, and a tokenizer that needs no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<s>", "<|end|>", "<|eot|>", "<|user|>", "<|assistant|>", "<|system|>"]
BOS, END, EOT = 0, 1, 2  # END is also the padding token; EOT is a second stop token, in the generation config only
MERGES = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o")]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m['role'] }}|>{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": END,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {
    **_LLAMA,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAST = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "qwen2": {**_LLAMA, **_MIXED, "use_sliding_window": True},
    "qwen3": _LLAMA,
    "qwen3_moe": {**_LLAMA, **_EXPERTS},
    "mistral": {**_LLAMA, "sliding_window": 5},
    "gemma2": {
        **_LLAMA,
        **_MIXED,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 8,
    },
    "gemma3_text": {**_LLAMA, **_MIXED},
    "gpt_oss": {**_LLAMA, **_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {},
    "granite": {**_LLAMA, "logits_scaling": 4.0},
    "phi": _LLAMA,  # its head has a bias
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
}
GENERAL = {
    "llama4_text": {**_LLAMA, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 5},
    "lfm2": {"intermediate_size": 48, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
}
FAMILIES = FAST | GENERAL
# Most have Mamba layers. The tests that go through every family leave these out.
HYBRIDS = {
    "qwen3_5_moe_text": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "olmo_hybrid": _DELTA,
    "jamba": {**_LLAMA, **_EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {**_LLAMA, "mamba_n_heads": 8, "mamba_chunk_size": 4, "attn_layer_indices": [1]},
    "zamba2": {
        "intermediate_size": 48,
        "layers_block_type": ["mamba", "hybrid"],
        "chunk_size": 4,
    },  # a layer within a layer
    "nemotron_h": {  # its routers have a bias that is a buffer
        **_LLAMA,
        "layers_block_type": ["mamba", "attention", "moe"],
        "num_hidden_layers": 3,
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 4},
        **{"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    },
    "recurrent_gemma": {**_LLAMA, "block_types": ["recurrent", "attention"], "lru_width": 32, "logits_soft_cap": 3.0},
}


def tiny_network(family="llama", seed=0, **overrides):
    """A stock model with eager attention, which is the reference for soft caps and sinks."""
    config = AutoConfig.for_model(family, **_COMMON | (FAMILIES | HYBRIDS).get(family, {}) | overrides)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def slow_hybrid():
    """A Qwen3.5 whose states decay slowly. With the stock weights they would forget a wrong prefix in a few tokens."""
    layers = ["linear_attention", "full_attention", "linear_attention"]
    network = tiny_network("qwen3_5_text", num_hidden_layers=3, layer_types=layers)
    for name, weight in network.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-6, -1, len(weight))
    return network


def tiny_tokenizer(template=TEMPLATE):
    """Bytes and a few merges, so that "hello" has more than one spelling in ids. It adds a start token by itself."""
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def save_tiny_model(folder, family="llama", template=TEMPLATE, **overrides):
    network = tiny_network(family, **overrides)
    network.generation_config.eos_token_id = [END, EOT]
    network.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return str(folder)
