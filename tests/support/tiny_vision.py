"""Tiny random vision-language models with their stock processors, and pictures to show them."""

import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from burnish.core.images import Picture, Placed
from burnish.models.vision import without_video
from tests.support.tiny import END, EOT, VOCABULARY, tiny_tokenizer

_TEXT = {
    "vocab_size": VOCABULARY + 16,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": END,
    "pad_token_id": END,
}
_LLAMA = _TEXT | {"model_type": "llama"}
_THREE_AXES = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_DELTA = {
    "rope_parameters": _THREE_AXES["rope_parameters"] | {"partial_rotary_factor": 1.0},
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_VIT = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}
_SQUARE = _VIT | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_GRID = _VIT | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
_LEARNED = _GRID | {"num_position_embeddings": 16}
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _qwen(processor, text, vision):
    return {
        "config": {"text_config": text, "vision_config": vision},
        "tokens": _QWEN,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": (processor, {}),
        "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}}),
    }


# The first of a family's tokens is the one that features replace; `written` is what its template writes for a picture.
FAMILIES = {
    "idefics3": {
        "config": {"text_config": _LLAMA, "vision_config": _SQUARE, "scale_factor": 2},
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_ROWS],
        "written": "<image>",
        "processor": ("Idefics3", {"image_seq_len": 4}),
        "images": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    },
    "llava": {
        "config": {
            "text_config": _LLAMA | {"num_key_value_heads": 2},
            "vision_config": _SQUARE | {"model_type": "clip_vision_model"},
        },
        "tokens": ["<image>"],
        "written": "<image>\n",
        "processor": (
            "Llava",
            {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        ),
        "images": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
    },
    "qwen2_vl": _qwen("Qwen2VL", _THREE_AXES, _GRID | {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", _THREE_AXES, _GRID | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen("Qwen3VL", _THREE_AXES, _LEARNED | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": _qwen("Qwen3VL", _TEXT | _DELTA, _LEARNED),
    "gemma3": {
        "config": {
            "text_config": _TEXT | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _SQUARE | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "names": ["image_token", "boi_token", "eoi_token"],
        "written": "<start_of_image>",
        "processor": ("Gemma3", {"image_seq_length": 4}),
        "images": ("Gemma3", {"size": {"height": 16, "width": 16}}),
    },
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m['role'] }}|>{% if m['content'] is string %}{{ m['content'] }}"
    "{% else %}{% for part in m['content'] %}{% if part['type'] == 'image' %}{{ 'PICTURE' }}"
    "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def picture(seed, size=(24, 16)):
    """A PNG of noise, `size` being its width and height."""
    pixels, file = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return Picture(file.getvalue())


def stock_processor(family):
    """Only it has the chat template, and not its tokenizer."""
    made, tokenizer = FAMILIES[family], tiny_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": made["tokens"]})
    tokenizer._set_model_specific_special_tokens(dict(zip(made.get("names", []), made["tokens"], strict=False)))
    (name, options), (images_name, images_options) = made["processor"], made["images"]
    return without_video(getattr(transformers, f"{name}Processor"))(
        image_processor=getattr(transformers, f"{images_name}ImageProcessorPil")(**images_options),
        tokenizer=tokenizer,
        chat_template=TEMPLATE.replace("PICTURE", made["written"]),
        **options,
    )


def tiny_vision_network(family="idefics3", seed=0):
    """A stock model with eager attention."""
    config = AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]["config"]))
    config.image_token_id = VOCABULARY
    if FAMILIES[family]["tokens"] is _QWEN:
        config.video_token_id, config.vision_start_token_id = VOCABULARY + 1, VOCABULARY + 2
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        for weight in network.parameters():
            if weight.ndim > 1 and not weight.any():  # Gemma 3's projector, which would make all pictures alike
                torch.nn.init.normal_(weight, std=0.2)
    return network


def save_tiny_vision_model(folder, family="idefics3", seed=0):
    network = tiny_vision_network(family, seed)
    network.generation_config.eos_token_id = [END, EOT]
    network.save_pretrained(folder)
    stock_processor(family).save_pretrained(folder)
    return str(folder)


def context(processor, *parts):
    """The ids and media of texts, ids and pictures in a row, by `ModelFiles.processor`."""
    ids, media = [], []
    for part in parts:
        if isinstance(part, Picture):
            own = processor.expand(part).ids
            media.append(Placed(len(ids), len(ids) + len(own), part))
            ids += own
        else:
            ids += processor.tokenizer.encode(part, add_special_tokens=False) if isinstance(part, str) else part
    return ids, tuple(media)
