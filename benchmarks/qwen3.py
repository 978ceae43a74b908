"""Qwen3's published shapes, for the benchmarks that need a model's size and not its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

VOCABULARY = 151_936
SPECIAL = ["<|end|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m['role'] }}|>{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Size:
    width: int
    inner: int
    layers: int
    heads: int
    tied: bool
    lora_rank: int | None = None
    kv_heads: int = 8


SIZES = {
    "0.6B": Size(1024, 3072, 28, 16, tied=True),
    "1.7B": Size(2048, 6144, 28, 16, tied=True),
    "8B-lora": Size(4096, 12288, 36, 32, tied=False, lora_rank=16),
}


def describe(size: Size, folder: Path, vocabulary: int = VOCABULARY, tokenizer_size: int | None = None) -> Any:
    """Write all of a model's folder but its weights, and return its config. A token's text is `w` and its id."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3Config

    words = [*SPECIAL, *(f"w{id_}" for id_ in range(len(SPECIAL), tokenizer_size or vocabulary))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token=words[-1]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    ends = {"eos_token": SPECIAL[0], "pad_token": SPECIAL[0]}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **ends).save_pretrained(folder)
    config = Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=size.width,
        intermediate_size=size.inner,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        head_dim=128,
        tie_word_embeddings=size.tied,
        max_position_embeddings=40_960,
        eos_token_id=0,
        pad_token_id=0,
    )
    config.save_pretrained(folder)
    return config
