"""This module runs the model of a `judge` or a `reward_model` in this process."""

import copy
import functools
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Cache

from burnish.chat.labelling import Labeller
from burnish.chat.renderer import Frame, Renderer
from burnish.core.errors import BadTask, BurnishError, suggestion
from burnish.core.records import Message, is_begun, text_of
from burnish.models.files import ModelFiles, reading_model
from burnish.models.loading import require_no_spare_tensor
from burnish.models.reward_model import TEMPLATE_DATE, RewardModelFiles
from burnish.models.source import Source
from burnish.models.tier import SCORE
from burnish.models.tokenizer import load_corrected
from burnish.models.yarn import with_yarn
from burnish.store.folder import ADAPTER_CONFIG, fingerprint_weights, trained_model

LEAST_ROOM = 16  # A prompt must leave this many tokens for the reply, in a reward model's context.
PLAIN = Frame()  # of a conversation with no tools and no template variables


class LocalJudge:
    """A LocalJudge is a chat model that weighs a fixed set of replies by their probabilities, without sampling."""

    def __init__(self, name: str, device: str) -> None:
        self._files = with_yarn(ModelFiles.open(trained_model(name)), None)
        if not self._files.tokenizer.chat_template:
            raise BurnishError(f"The judge {name} has no chat template. Choose an instruction-tuned model.")
        self._network = self._files.load_network(torch.device(device))

    @torch.no_grad()
    def probs(self, prompt: str, options: list[str]) -> list[float] | None:
        """Return each option's probability as the reply, normalised over them, or None if the prompt does not fit."""
        tokenizer, network = self._files.tokenizer, self._network
        chat = [{"role": "user", "content": _escape_special_tokens(prompt, tokenizer)}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, enable_thinking=False)
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(ids) + 8 > (self._files.context_length or 2**31):
            return None
        output = network(torch.tensor([ids], device=network.device), use_cache=True, logits_to_keep=1)
        option_ids, scores = [tokenizer.encode(option, add_special_tokens=False) for option in options], []
        for tokens in option_ids:
            logp = output.logits[0, -1:].log_softmax(-1)
            longer = [other[len(tokens)] for other in option_ids if other != tokens and other[: len(tokens)] == tokens]
            if tokens[1:] or longer:
                cache = {name: copy.deepcopy(part) for name, part in output.items() if isinstance(part, Cache)}
                more = network(torch.tensor([tokens], device=network.device), **cache).logits[0]
                logp = torch.cat([logp, more.log_softmax(-1)])
            # The second term is the probability that the reply does not go on to a longer option, as from 1 to 10.
            scores.append(logp[range(len(tokens)), tokens].sum() + (1 - logp[-1, longer].exp().sum()).log())
        return torch.stack(scores).softmax(0).tolist()


class Classifier:
    """A Classifier is a sequence-classification model that scores a reply to a conversation.

    One that burnish trained is given each conversation by the code that gave it those of its training.
    """

    def __init__(self, name: str, device: str) -> None:
        self._name, source = name, Source.named(trained_model(name))
        self._fingerprint = fingerprint_weights(source.path)
        self._labeller: Labeller | None = None
        with reading_model(name):
            is_stock = not source.find(ADAPTER_CONFIG) and TEMPLATE_DATE not in source.read_config()
        files = None if is_stock else with_yarn(RewardModelFiles.open(trained_model(name)), None)
        if files is None:
            self._tokenizer, self._network = _load_stock(name, source, device)
        elif files.has_trained_head:
            self._tokenizer, self._network = files.tokenizer, files.load_network(torch.device(device))
        else:
            raise _untrained(name, SCORE)
        positions = getattr(self._network.config.get_text_config(), "max_position_embeddings", 2**31)
        self._longest = min(self._tokenizer.model_max_length, positions)
        self._today = None if files is None else files.trained_on
        if files is not None and self._today:
            self._labeller = Labeller(Renderer(files.tokenizer, files.stop_ids, {}), files.tokenizer.eos_token_id)
            self._longest = files.context_length or positions

    def is_outdated(self) -> bool:
        """Return whether the model's folder has had other weights since these were loaded, as an extended run has."""
        return fingerprint_weights(trained_model(self._name)) != self._fingerprint

    def class_index(self, positive: str | None) -> int | None:
        """Return the index of the class whose probability is the score, or None if the only output is the score."""
        labels = {label: int(index) for index, label in self._network.config.id2label.items()}
        if len(labels) == 1 and positive is None:
            return None
        if positive not in labels:
            hint = suggestion(positive or "", labels)
            raise BurnishError(
                f"{self._name} has the classes {', '.join(labels)}. Name the good one in positive.{hint}"
            )
        return labels[positive]

    def check_room(self, messages: list[Message], frame: Frame = PLAIN) -> None:
        """Refuse a prompt that leaves no room for a reply. A short prompt passes without being tokenised."""
        if 2 * len(f"{messages}{frame.tools or ''}".encode(errors="replace")) < self._longest - LEAST_ROOM - 256:
            return
        if (length := self._encode(messages, "", frame)["input_ids"].shape[1]) > self._longest - LEAST_ROOM:
            raise BadTask(
                f"its prompt is {length} tokens long to the reward model {self._name}, which reads {self._longest}. "
                "Shorten it, or choose a reward model with a longer context."
            )

    @torch.no_grad()
    def scores(self, messages: list[Message], reply: str, positive: str | None, frame: Frame = PLAIN) -> list[float]:
        """Return the reply's score; or, if it does not fit, those of overlapping pieces that cover all of it."""
        inputs = self._encode(messages, reply, frame)
        if inputs["input_ids"].shape[1] > self._longest:
            self.check_room(messages, frame)
            middle, overlap = len(reply) // 2, len(reply) // 20
            halves = reply[: middle + overlap], reply[middle - overlap :]
            return [score for half in halves for score in self.scores(messages, half, positive, frame)]
        logits = self._network(**{name: ids.to(self._network.device) for name, ids in inputs.items()}).logits[0]
        index = self.class_index(positive)
        return [float(logits[0] if index is None else logits.softmax(0)[index])]

    def _encode(self, messages: list[Message], reply: str, frame: Frame) -> dict[str, torch.Tensor]:
        if self._labeller is not None:
            # A reply that the prompt begins holds that beginning already, and pictures cannot be read.
            before = [each | {"content": text_of(each)} for each in messages if not is_begun(each)]
            whole = [*before, {"role": "assistant", "content": reply}]
            return {"input_ids": torch.tensor([self._labeller.scored_ids(whole, replace(frame, today=self._today))])}
        tokenizer, reply = self._tokenizer, _escape_special_tokens(reply, self._tokenizer)
        if not tokenizer.chat_template:
            question = "\n\n".join(map(text_of, messages))
            return dict(tokenizer([question], [reply], return_tensors="pt", verbose=False))
        text = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": reply}], tokenize=False)
        return {"input_ids": torch.tensor([tokenizer.encode(text, add_special_tokens=False, verbose=False)])}


load_judge, load_classifier = functools.lru_cache(2)(LocalJudge), functools.lru_cache(2)(Classifier)


def _load_stock(name: str, source: Source, device: str) -> tuple[Any, Any]:
    """Return the tokenizer and the network of a sequence classifier of any family."""
    with reading_model(name):
        tokenizer = load_corrected(functools.partial(source.load, AutoTokenizer))
        network, report = source.load(AutoModelForSequenceClassification, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise _untrained(name, missing[0])
    # Many reward models still hold the language model's head, or the pooler, which no score goes through.
    spare = [key for key in report["unexpected_keys"] if not {"lm_head", "pooler"} & {*key.split(".")}]
    require_no_spare_tensor(name, {"unexpected_keys": spare}, without_encoder=False)
    return tokenizer, network.to(device).eval()


def _untrained(name: str, weight: str) -> BurnishError:
    fix = "Choose a sequence-classification model"
    return BurnishError(f"{name} has no trained {weight}, so its scores would be random. {fix}.")


def _escape_special_tokens(text: str, tokenizer: Any) -> str:
    """Return the text with a space inside anything that the tokenizer would read as a special token."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text
