"""Write a Qwen3.5 with random weights, for benchmarks on a machine that cannot have the published ones.

Its heads have the published sizes, and three layers in four are recurrent. With `--width 1024 --layers 24` its layers
are those of Qwen3.5-0.8B. The vocabulary is the tokenizer's, and so a fifth of the published one.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, Qwen3_5ForCausalLM, Qwen3_5TextConfig

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(folder: Path, width: int, layers: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(width // 512, 1),
        linear_num_key_heads=width // 64,
        linear_num_value_heads=width // 64,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    Qwen3_5ForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qwen3_5", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, choices=[256, 512, 1024], default=512)
    parser.add_argument("--layers", type=int, choices=range(4, 25, 4), default=24)
    write(**vars(parser.parse_args()))
