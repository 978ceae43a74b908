"""What an H100 can do, and the least work that a step is."""

from typing import Any

BANDWIDTH = 3.0e12  # bytes a second, as a copy reaches
PRODUCT_RATES = {"torch.bfloat16": 700e12, "torch.float32": 50e12}  # operations a second, as cuBLAS reaches
ATTENTION_RATE = 350e12
LAUNCH_SECONDS = 2e-6
PEAK_RATE = 989e12  # the data sheet's, in bf16, by which MFU is defined


def count_matrices(config: Any) -> int:
    """Return the parameters that a dense model multiplies by: its layers' matrices and its output head."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    return config.hidden_size * (config.num_hidden_layers * (heads + 3 * config.intermediate_size) + config.vocab_size)


def learning_operations(config: Any, tokens: int, pairs: int, frozen: bool) -> int:
    """Return what MFU counts: the products of a forward and a backward pass, with nothing computed twice.

    `tokens` counts a shared prompt once, and `pairs` are those of a query and a key that it sees. A `frozen` matrix has
    no gradient of its own.
    """
    attention = 12 * pairs * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return (4 if frozen else 6) * count_matrices(config) * tokens + attention


def decoding_bytes(config: Any, passes: int, pairs: int) -> int:
    """Return the least that decoding reads, in bf16: the matrices once in each pass, and each key that a query sees."""
    for_a_key = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return 2 * (count_matrices(config) * passes + for_a_key * pairs)
