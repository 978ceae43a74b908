"""A judge and a reward model that run in this process."""

import copy
import functools
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Cache

from burnish.core.errors import BadTask, BurnishError, suggestion
from burnish.core.records import Message, text_of
from burnish.models.files import ModelFiles, reading_model
from burnish.models.loading import require_no_spare_tensor
from burnish.models.source import Source
from burnish.models.tokenizer import load_corrected

LEAST_ROOM = 16  # tokens that a prompt must leave for the reply, in a reward model's context


class LocalJudge:
    def __init__(self, name: str, device: str) -> None:
        self._files = ModelFiles.open(name)
        if not self._files.tokenizer.chat_template:
            raise BurnishError(f"The judge {name} has no chat template. Choose an instruction-tuned model.")
        self._network = self._files.load_network(torch.device(device))

    @torch.no_grad()
    def chances(self, prompt: str, options: list[str]) -> list[float] | None:
        """That its whole reply is each option, given that it is one of them. None if the prompt does not fit."""
        tokenizer, network = self._files.tokenizer, self._network
        messages = [{"role": "user", "content": _as_text(prompt, tokenizer)}]
        text = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(ids) + 8 > (self._files.context_length or 2**31):
            return None
        read = network(torch.tensor([ids], device=network.device), use_cache=True, logits_to_keep=1)
        spelt, scores = [tokenizer.encode(option, add_special_tokens=False) for option in options], []
        for own in spelt:
            logp = read.logits[0, -1:].log_softmax(-1)
            longer = [other[len(own)] for other in spelt if other != own and other[: len(own)] == own]
            if own[1:] or longer:
                cache = {name: copy.deepcopy(part) for name, part in read.items() if isinstance(part, Cache)}
                more = network(torch.tensor([own], device=network.device), **cache).logits[0]
                logp = torch.cat([logp, more.log_softmax(-1)])
            scores.append(logp[range(len(own)), own].sum() + (1 - logp[-1, longer].exp().sum()).log())  # 1 is not 10
        return torch.stack(scores).softmax(0).tolist()


class Classifier:
    def __init__(self, name: str, device: str) -> None:
        with reading_model(name):
            source = Source.named(name)
            self._tokenizer = load_corrected(functools.partial(source.load, AutoTokenizer))
            loaded = source.load(AutoModelForSequenceClassification, dtype=torch.float32, output_loading_info=True)
        self._network, self._name = loaded[0].to(device).eval(), name
        if missing := sorted(loaded[1]["missing_keys"]):
            raise BurnishError(
                f"{name} has no trained {missing[0]}, so its scores would be random. "
                "Choose a sequence-classification model."
            )
        # Many reward models still hold the language model's head, or the pooler, which no score goes through.
        spare = [key for key in loaded[1]["unexpected_keys"] if not {"lm_head", "pooler"} & {*key.split(".")}]
        require_no_spare_tensor(name, {"unexpected_keys": spare}, without_encoder=False)
        positions = getattr(self._network.config.get_text_config(), "max_position_embeddings", 2**31)
        self._longest = min(self._tokenizer.model_max_length, positions)

    def column(self, positive: str | None) -> int | None:
        """Of the class whose probability is the score; None if the one output is."""
        labels = {label: int(index) for index, label in self._network.config.id2label.items()}
        if len(labels) == 1 and positive is None:
            return None
        if positive not in labels:
            hint = suggestion(positive or "", labels)
            raise BurnishError(
                f"{self._name} has the classes {', '.join(labels)}. Name the good one in positive.{hint}"
            )
        return labels[positive]

    def check_room(self, messages: list[Message]) -> None:
        """Refuse a prompt that leaves no room for a reply. One that has few bytes is not tokenised."""
        if 2 * len(str(messages).encode(errors="replace")) < self._longest - LEAST_ROOM - 256:
            return
        if (length := self._encode(messages, "")["input_ids"].shape[1]) > self._longest - LEAST_ROOM:
            raise BadTask(
                f"its prompt is {length} tokens long to the reward model {self._name}, which reads {self._longest}. "
                "Shorten it, or choose a reward model with a longer context."
            )

    @torch.no_grad()
    def scores(self, messages: list[Message], reply: str, positive: str | None) -> list[float]:
        """Return the reply's score; or, if it does not fit, those of overlapping pieces that cover all of it."""
        inputs = self._encode(messages, reply)
        if inputs["input_ids"].shape[1] > self._longest:
            self.check_room(messages)
            middle, overlap = len(reply) // 2, len(reply) // 20
            halves = reply[: middle + overlap], reply[middle - overlap :]
            return [score for half in halves for score in self.scores(messages, half, positive)]
        logits = self._network(**{name: ids.to(self._network.device) for name, ids in inputs.items()}).logits[0]
        column = self.column(positive)
        return [float(logits[0] if column is None else logits.softmax(0)[column])]

    def _encode(self, messages: list[Message], reply: str) -> dict[str, torch.Tensor]:
        tokenizer, reply = self._tokenizer, _as_text(reply, self._tokenizer)
        if not tokenizer.chat_template:
            question = "\n\n".join(map(text_of, messages))
            return dict(tokenizer([question], [reply], return_tensors="pt", verbose=False))
        text = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": reply}], tokenize=False)
        return {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False, verbose=False)])}


load_judge, load_classifier = functools.lru_cache(2)(LocalJudge), functools.lru_cache(2)(Classifier)


def _as_text(text: str, tokenizer: Any) -> str:
    """With a space inside anything that the tokenizer would take for a control token."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text
