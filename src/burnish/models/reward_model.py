"""This module opens a model as a reward model: the stock sequence classifier of its family, with one output.

Such a model has a `score` layer in the place of the output head. A language model is given a new one.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from datetime import date
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from burnish.core.errors import BurnishError
from burnish.models.files import ModelFiles, is_classifier, reading_model
from burnish.models.tier import SCORE

# Under this key, config.json or an adapter's header has the date that the chat template was given.
TEMPLATE_DATE = "burnish_template_date"


@dataclass(frozen=True)
class RewardModelFiles(ModelFiles):
    """RewardModelFiles loads a sequence classifier, from the files of one or from those of a language model."""

    CLASSIFIES: ClassVar[bool] = True
    today: date | None = None  # the date that the chat template is given in training

    @property
    def has_trained_head(self) -> bool:
        return is_classifier(self.config) or self._adapters_head is not None

    @property
    def trained_on(self) -> date | None:
        """Return the date that the chat template was given, or None if burnish did not train this model."""
        written = self.adapter.metadata() if self.adapter else vars(self.config)
        return date.fromisoformat(written[TEMPLATE_DATE]) if TEMPLATE_DATE in written else None

    @property
    def pad_id(self) -> int | None:
        """Return the token that transformers passes over when it seeks a conversation's last token."""
        own, of_tokenizer = getattr(self.config.get_text_config(), "pad_token_id", None), self.tokenizer.pad_token_id
        return own if is_classifier(self.config) or of_tokenizer is None else of_tokenizer

    def for_training(self, today: date) -> Self:
        """Return these files with the date of a run. Refuse a model that cannot be trained as a reward model."""
        if self.processor is not None:
            raise BurnishError(
                f"A reward model reads only text, and {self.name} is opened to see pictures. Remove any [vision] "
                "settings, or choose a model that has a text-only form."
            )
        files = replace(self, today=today)
        if len(dict(files.skeleton.named_parameters()).get(SCORE, ())) != 1:
            raise BurnishError(
                f"{self.name} is a classifier that does not end in one score. Choose a language model, or a reward "
                "model with one output."
            )
        return files

    @cached_property
    def skeleton(self) -> Any:
        return self.empty_network()

    def empty_network(self) -> Any:
        return self._classifier(super().empty_network() if is_classifier(self.config) else self._base.empty_network())

    def load_network(
        self, device: torch.device, narrow: Collection[str] = (), dtype: torch.dtype = torch.bfloat16
    ) -> Any:
        load = super().load_network if is_classifier(self.config) else self._base.load_network
        return self._classifier(load(device, narrow, dtype))

    def divert_weights(self, take: Callable[[str, Tensor], None]) -> Any:
        if is_classifier(self.config):
            head = self._adapters_head

            def take_newest(name: str, weight: Tensor) -> None:
                take(name, head if name == SCORE and head is not None else weight)

            return self._classifier(super().divert_weights(take_newest))
        base, given = self._base.skeleton, set[str]()
        ours = {base.get_parameter(name): name for name, _ in self.skeleton.named_parameters() if name != SCORE}

        def take_body(name: str, weight: Tensor) -> None:
            # A tied embedding may be read under the name of the output head, which is otherwise left out.
            own_name = ours.get(base.get_parameter(name))
            if own_name is not None and (own_name == name or own_name not in given):
                given.add(own_name)
                take(own_name, weight)

        network = self._classifier(self._base.divert_weights(take_body))
        take(SCORE, network.score.weight.detach())
        return network

    @property
    def _loader(self) -> Any:
        return AutoModelForSequenceClassification

    @property
    def _adapters_head(self) -> Tensor | None:
        return None if self.adapter is None else self.adapter.score

    @cached_property
    def _base(self) -> ModelFiles:
        """Return the same files as those of a language model."""
        return ModelFiles(**{field.name: getattr(self, field.name) for field in fields(ModelFiles)})

    def _classifier(self, network: Any) -> Any:
        """Return a network as a classifier, with a config that says how its conversations are read."""
        network = network if is_classifier(self.config) else self._with_new_head(network)
        if self._adapters_head is not None:
            network.score.weight = nn.Parameter(self._adapters_head.to(network.device, copy=True))
        network.generation_config, network.config.get_text_config().pad_token_id = None, self.pad_id
        if self.today is not None:
            setattr(network.config, TEMPLATE_DATE, str(self.today))
        return network

    def _with_new_head(self, network: Any) -> Any:
        """Return a classifier that has a language model's body. Its random head is the same in every process."""
        config, prefix = network.config, network.base_model_prefix
        config.num_labels, classifier = 1, None
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            with reading_model(self.name), torch.device("meta"):
                classifier = self._loader.from_config(copy.deepcopy(config))
        body = {name for name, _ in network.base_model.named_parameters(prefix)}
        if classifier is None or dict(classifier.named_parameters()).keys() != {*body, SCORE}:
            raise BurnishError(
                f"transformers has no sequence classifier that is a {config.model_type} model with a score layer, so "
                f"{self.name} cannot become a reward model. Choose another family, such as Llama or Qwen."
            )
        width = classifier.score.in_features
        head = torch.randn(1, width, generator=torch.Generator("cpu").manual_seed(0), device="cpu") * width**-0.5
        classifier.config, classifier.score.weight = config, nn.Parameter(head.to(network.device))
        setattr(classifier, prefix, network.base_model)
        return self._prepared(classifier)
