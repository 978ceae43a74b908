"""The stock chat templates that the trl package carries, each with a tokenizer that stands in for its model's."""

import copy
import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

_MERGES = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o")]
# By the longest prefix of a template's name: the start token, then the stop tokens, of which the first is the EOS.
# They are from memory of each family's configuration, or for the newest, from how the template ends a turn.
_FAMILIES = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "diffusion_gemma": ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "gemma4": ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "glm": (None, "<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|endoftext|>", "<|call|>"),
    "idefics": ("<s>", "</s>", "<end_of_utterance>"),
    "inkling": (None, "<|content_model_end_sampling|>"),
    "laguna": ("〈|EOS|〉", "〈|EOS|〉", "</assistant>"),
    "lfm2": ("<|startoftext|>", "<|im_end|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"),
    "llava": ("<s>", "</s>"),
    "mistral": ("<s>", "</s>"),
    "muse": ("<|begin_of_text|>", "<|end_of_text|>", "<|eot|>"),
    "nemotron": ("<s>", "<|im_end|>", "</s>"),
    "olmo3": ("<|endoftext|>", "<|endoftext|>", "<|im_end|>"),
    "phi3": ("<s>", "<|endoftext|>", "<|end|>", "<|assistant|>"),
    "phi4": ("<|endoftext|>", "<|im_end|>", "<|endoftext|>"),
    "phi4_mini": ("<|endoftext|>", "<|endoftext|>", "<|end|>"),
    "qwen": (None, "<|im_end|>", "<|endoftext|>"),
    "smollm2": ("<|im_start|>", "<|im_end|>"),
    "smolvlm": ("<|im_start|>", "<end_of_utterance>"),
}
_SPECIAL = re.compile(
    r'<[|｜][\w▁"]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|<image>|<sop>'
    r"|\[(?:gMASK|/?(?:INST|THINK|ARGS|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|SYSTEM_PROMPT|MODEL_SETTINGS))\]"
)
_ADDED = re.compile(
    r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|functions|assistant)>"
    r"|<｜(?:tool▁[\w▁]+|User|Assistant)｜>|｜DSML｜|<\|(?:START|END)_RESPONSE\|>"
)
# Templates that build these from a message's role.
_UNSPELLED = {"phi4_mini": ["<|user|>", "<|system|>"], "llama3": ["<|python_tag|>"], "gptoss": ["<|constrain|>"]}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def stock(name, base=None):
    """A tokenizer with that template and its markers as tokens, and the ids that end a reply."""
    template = source(name)
    bos, *stops = _FAMILIES[max(filter(name.startswith, _FAMILIES), key=len)]
    unspelled = [token for family, tokens in _UNSPELLED.items() if name.startswith(family) for token in tokens]
    added = set(_ADDED.findall(template))
    special = {*_SPECIAL.findall(template), *unspelled, *stops, bos} - added - {None}
    if name in ("mistral", "mistral_v2", "mistral_v3", "llava_next"):
        special -= {"[INST]", "[/INST]"}  # the older models spell them out
    tokenizer = _bytes() if base is None else copy.deepcopy(base)
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in sorted(special)], True)
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in sorted(added)])
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token = bos, stops[0], stops[0]
    tokenizer.chat_template = template
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def _bytes():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)
