"""This module reads and writes a model's files, with errors that say what to do."""

import contextlib
import copy
import hashlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from burnish.core.errors import BurnishError
from burnish.kernels.device import device_of, release_heap_gaps
from burnish.kernels.nf4 import NF4, widened
from burnish.models import loading, opening, quantised
from burnish.models import tokenizer as tokenization
from burnish.models.adapter import PlainLora, StoredAdapter, head_names, is_tied
from burnish.models.opening import is_classifier, not_a_language_model, quiet_transformers, reading_model
from burnish.models.settings import VisionSettings
from burnish.models.source import TEKKEN, Source
from burnish.models.tier import head_of
from burnish.models.tokenizer import TOKENIZER_CONFIG, load_corrected
from burnish.models.vision import PictureProcessor, encoder_parameters, has_encoder, processor_files
from burnish.store.folder import fingerprint_weights


class _StopLoading(BaseException):
    """_StopLoading ends a load early. It is not an Exception, since transformers would catch that."""


@dataclass(frozen=True)
class ModelFiles:
    """ModelFiles holds a model's config, tokenizer and stop tokens, and loads its weights when asked."""

    CLASSIFIES: ClassVar[bool] = False  # whether the model is loaded as a sequence classifier
    name: str
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]
    generation: Any  # its eos_token_id holds all of the stop tokens
    source: Source  # of the weights, which for an adapter are its base's
    processor: PictureProcessor | None = None  # None for a model that reads only text
    train_encoder: bool = False
    unread: Mapping[str, str] = field(default_factory=dict)  # the files of an unused processor, copied on saving
    tokenizer_files: Mapping[str, bytes] = field(default_factory=dict)  # the files that transformers does not save
    own_template: Any = None  # the chat template that the model came with
    end_of_turn: int | None = None  # the stop token with which the template ends a reply
    must_learn: tuple[frozenset[int], ...] = ()  # Training must be able to teach one stop token of each of these sets.
    first_format: bool = False  # whether to read the model as stored runs of format 1 did
    adapter: StoredAdapter | None = None
    trains_adapter: bool = False  # whether that adapter goes on training. Otherwise it is merged as the weights load
    base_config: Any = None  # of an adapter's base. While the adapter is merged, `config` describes the result
    commits: Mapping[str, str] = field(default_factory=dict)  # of the model and of its base on the hub, by name
    yarn_factor: float | None = None  # if `config` has YaRN that the model's own files do not
    published_nf4: Mapping[str, Any] | None = None  # the quantization_config of files that are in nf4 themselves
    quantises: bool = False  # whether the weights are rounded to nf4 as they load, as lora.base asks

    @classmethod
    def open(
        cls,
        name: str,
        vision: VisionSettings | None = None,
        template: str | None = None,
        first_format: bool = False,
        commits: Mapping[str, str] | None = None,
        kept: str | None = None,
    ) -> Self:
        """Read all but the weights. A `template`, as chat.template gives it, takes the place of the model's own.

        What is on the hub is read at its commit among `commits`, or else at the one that its name stands for now. A
        model that is `kept` in a folder is read from there.
        """
        adapter, base, source = opening.locate(name, kept or name, commits or {})
        vision = vision or VisionSettings()
        with reading_model(base):
            config = opening.read_config(base, source)
            scores = is_classifier(config) or (adapter is not None and adapter.config.get("task_type") == "SEQ_CLS")
            if scores and not (cls.CLASSIFIES or first_format):
                raise not_a_language_model(name)
            source, processor = source.pinned(), None
            described_weights = source.read_config().get("quantization_config")
        with reading_model(name):
            text = opening.with_file(TOKENIZER_CONFIG, adapter, source)
            if adapter and vision.enabled is None and any("language_model." in key for key in adapter.tensors):
                vision = vision.model_copy(update={"enabled": True})  # Its layers have other names in a text-only form.
            if opening.uses_vision(name, config, vision):
                described = text if processor_files(text) else source
                processor = PictureProcessor(described, config, vision.processor, fix_pattern=not first_format)
                tokenizer = processor.tokenizer
                if described != text:
                    tokenization.take_template(name, tokenizer, text)
            else:
                options = {} if text == source else {"config": config}
                tokenizer = load_corrected(partial(text.load, AutoTokenizer, **options), fix_pattern=not first_format)
            unread = processor_files(source) if processor is None and has_encoder(config) else {}
            originals, own_template = tokenization.original_files(text), tokenizer.chat_template
            if not tokenizer.encode("a 1", add_special_tokens=False):
                raise BurnishError(f"The model {name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
            if not first_format:
                opening.forget_default_eos(source, config, tokenizer.eos_token_id)
            stopping = opening.with_file("generation_config.json", adapter, source)
            if stopping.find("generation_config.json") is None:
                generation: Any = GenerationConfig.from_model_config(config)
            else:
                generation = GenerationConfig.from_pretrained(stopping.path, revision=stopping.revision or "main")
            stops = opening.declared_stops(generation, config, config.get_text_config(), tokenizer)
            if template is not None:
                tokenizer.chat_template = tokenization.find_template(template)
                originals.pop(TEKKEN, None)  # Where transformers can read that file, it ignores any template.
        if template is not None and not first_format:
            tokenization.check_template(tokenizer, stops)
        end = None if first_format else tokenization.end_of_turn(tokenizer, stops)
        if end is not None and end not in stops:
            stops.append(end)
        generation.eos_token_id = stops if len(stops) > 1 else next(iter(stops), None)
        pinned = {name: adapter.source if adapter else None, base: source}
        files = cls(
            *(name, config, tokenizer, frozenset(stops), generation, source),
            processor=processor,
            train_encoder=vision.train_encoder,
            unread=unread,
            tokenizer_files=originals,
            own_template=own_template,
            end_of_turn=end,
            first_format=first_format,
            adapter=adapter,
            commits={key: each.revision for key, each in pinned.items() if each is not None and each.revision},
            published_nf4=described_weights if loading.is_nf4(described_weights) else None,
        )
        if adapter is not None:
            config = adapter.fit(config, files.skeleton)
            files = replace(files, config=config, base_config=files.config)
        if not first_format and len(tokenizer) > getattr(config.get_text_config(), "vocab_size", 0):
            tokenization.require_embeddings(name, tokenizer, len(files.skeleton.get_input_embeddings().weight), stops)
        return files

    @property
    def context_length(self) -> int | None:
        text = self.config.get_text_config()
        rope, longest = getattr(text, "rope_parameters", None) or {}, getattr(text, "max_position_embeddings", None)
        if rope.get("rope_type") == "longrope":
            # Beyond this, every position's rotation depends on the longest sequence in the batch.
            return rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
        if rope.get("rope_type") == "yarn" and rope.get("factor") and longest:
            # Model cards have users add YaRN to a config, and leave max_position_embeddings as it was.
            return max(longest, int(rope["factor"] * (rope.get("original_max_position_embeddings") or longest)))
        return longest

    def detokenise(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def fingerprint(self) -> str:
        """Return a digest of the vocabulary, the chat template and the stop tokens."""
        template = self.own_template if self.first_format else self.tokenizer.chat_template
        parts = sorted(self.tokenizer.get_vocab().items()), template, sorted(self.stop_ids)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @property
    def sources(self) -> list[Source]:
        """Return where the model's files are: its adapter's, if it has one, and then those of its weights."""
        return [self.source] if self.adapter is None else [self.adapter.source, self.source]

    def weights_fingerprint(self) -> str | None:
        """Return what identifies the weights, wherever they lie: a commit or a digest, and a digest of any adapter."""
        own = self.source.revision or fingerprint_weights(self.source.path)
        return own if self.adapter is None or self.adapter.beside_weights else f"{own}+{self.adapter.fingerprint}"

    def first_weights_fingerprint(self) -> str:
        """Return the fingerprint that format 1 took of a model that it held in fp32. The weights are read for it."""
        samples: dict[str, Tensor] = {}
        self.divert_weights(lambda name, weight: samples.update({name: weight.detach().flatten()[:256].clone()}))
        digest = hashlib.sha256()
        for name, weight in self.skeleton.named_parameters():
            # A tied weight may have been read under another of its names.
            names = (key for key, each in self.skeleton.named_parameters(remove_duplicate=False) if each is weight)
            sample = samples[name if name in samples else next(key for key in names if key in samples)]
            digest.update((sample if weight.requires_grad else sample.bfloat16()).float().numpy().tobytes())
        return digest.hexdigest()

    def count_parameters(self) -> int:
        return self.skeleton.num_parameters()

    @cached_property
    def skeleton(self) -> Any:
        """Return the model on the meta device, where its weights take no memory."""
        with reading_model(self.name), torch.device("meta"):
            return self._prepared(self._loader.from_config(copy.deepcopy(self.config)))

    def empty_network(self) -> Any:
        """Return a new network as `load_network` would give it, but on the meta device."""
        with reading_model(self.name), torch.device("meta"):
            return self._prepared(self._loader.from_config(copy.deepcopy(self.config), **self._as_trained))

    def load_network(
        self, device: torch.device, narrow: Collection[str] = (), dtype: torch.dtype = torch.bfloat16
    ) -> Any:
        """Return the stock model, with dropout off for good. It is in fp32, but for the weights named `narrow`.

        Those are in nf4 if they are among `nf4_weights`, and otherwise in `dtype`. Each weight takes its type and goes
        to its device as it is read, so the host never holds a whole copy.
        """

        def place(name: str, parameter: nn.Parameter) -> nn.Parameter:
            release_heap_gaps()  # Each weight is read in fp32, and the next seldom fits the gap that this leaves.
            weight = self._as_run(name, parameter.data, device)
            if name not in narrow or name not in self.nf4_weights:
                weight = widened(weight).to(device, dtype if name in narrow else parameter.dtype)
            return loading.holding(parameter, weight.on(device) if isinstance(weight, NF4) else weight.to(device))

        is_changed = narrow or self.plain_lora or self.quantises or self.published_nf4
        as_read = device_of(device).in_host_memory and not is_changed
        placing = contextlib.nullcontext() if as_read else loading.intercepting(type(self.skeleton), place)
        rows, network = self.new_rows, self._read(placing)
        for id_, row in rows.items():
            network.get_output_embeddings().weight.data[id_] = row
        return self._prepared(network.to(device))

    def divert_weights(self, take: Callable[[str, Tensor], None]) -> Any:
        """Hand each of `load_network`'s weights to `take`, in fp32, and return a network that has only the buffers."""
        rows = self.new_rows

        def take_with_rows(name: str, weight: Tensor) -> None:
            is_head = (rows or self.plain_lora) and self._is_head(name)  # A tied weight may be read under either name.
            own_name = f"{head_names(self.skeleton)[0]}.weight" if is_head else name
            weight = widened(self._as_run(own_name, weight, weight.device))
            take(name, with_rows(weight, rows) if is_head else weight)

        return self._read(loading.diverting(type(self.skeleton), take_with_rows))

    @cached_property
    def new_rows(self) -> dict[int, Tensor]:
        """Return the output head's rows, by id, that are replaced on loading.

        They are those of the model's adapter, and those without which `must_learn` could not be learnt.
        """
        rows = dict(self.plain_lora.rows) if self.plain_lora else {}
        if self.must_learn:
            head = self.plain_lora.adapted_head(self.read_head()) if self.plain_lora else self.read_head()
            rows |= loading.distinct_rows(with_rows(head, rows), self.must_learn)
        return rows

    def read_head(self) -> Tensor:
        """Return the output head's weight, without the new rows and without the factors of a plain adapter."""
        found = []

        def look(name: str, weight: Tensor) -> None:
            if self._is_head(name):
                found.append(self.plain_lora.base(name, weight) if self.plain_lora else weight)
                raise _StopLoading

        with contextlib.suppress(_StopLoading):
            self._read(loading.diverting(type(self.skeleton), look))
        return found[0]

    @property
    def merges_adapter(self) -> bool:
        """Return whether an adapter is merged into the weights as they load, so that no files hold those weights."""
        return self.adapter is not None and not self.trains_adapter

    @property
    def nf4_weights(self) -> set[str]:
        """Name the weights that are held in nf4 when the model is frozen."""
        return self._quantisable if self.quantises or (self.published_nf4 and not self.merges_adapter) else set()

    @cached_property
    def _quantisable(self) -> set[str]:
        return quantised.nf4_weights(self.name, self.skeleton, self.published_nf4)

    def _as_run(self, name: str, weight: Tensor, device: torch.device) -> Tensor:
        """Return a stored weight as the run has it: with any adapter merged in, and then in nf4 if that is asked."""
        if (plain := self.plain_lora) and self.merges_adapter:
            weight = plain.merged(name, self._under_adapter(name, weight))
        elif plain:
            weight = plain.base(name, weight)
        return self._in_nf4(name, weight, device) if self.quantises else weight

    def _under_adapter(self, name: str, weight: Tensor) -> Tensor:
        """Return, in fp32, the numbers that the model's adapter was trained on."""
        return widened(self._in_nf4(name, weight, weight.device) if self.adapter and self.adapter.on_nf4 else weight)

    def _in_nf4(self, name: str, weight: Tensor, device: torch.device) -> Tensor:
        # A published checkpoint has chosen its own linear layers, but transformers cannot quantise a stack of experts.
        if isinstance(weight, NF4) or name not in self._quantisable or (self.published_nf4 and weight.ndim == 2):
            return weight
        return quantised.quantised(self.skeleton, name, weight, device)

    @cached_property
    def plain_lora(self) -> PlainLora | None:
        """Return the model's adapter, unless only peft can merge it: it is more than plain LoRA, or unties the head."""
        if self.adapter is None or is_tied(self.config) != is_tied(self.base_config):
            return None
        return None if self.adapter.beyond_lora(self.skeleton) else PlainLora(self.adapter, self.skeleton)

    def _is_head(self, name: str) -> bool:
        return self.skeleton.get_parameter(name) is head_of(self.skeleton).weight

    def _read(self, hook: AbstractContextManager[None]) -> Any:
        """Return the network with its weights, each of which is loaded within `hook`."""
        if self.adapter is None or self.plain_lora:
            return self._read_from(self.config, hook)

        def restore(name: str, parameter: nn.Parameter) -> nn.Parameter:
            return loading.holding(parameter, self._under_adapter(name, parameter.data))

        with reading_model(self.name):
            # transformers has no switch for leaving an adapter out, so it is told to look where there is none.
            own, nowhere = opening.read_config(self.name, self.source), {"subfolder": "no-adapter"}
            options = {"adapter_kwargs": nowhere} if self.adapter.beside_weights else {}
            as_trained = loading.intercepting(type(self.skeleton), restore)
            merged = self.adapter.merged_by_peft(self._read_from(own, as_trained, **options), self.config)
        config, weights, text = merged.config, merged.state_dict(), self.config.get_text_config()
        if self.yarn_factor:
            config = opening.with_positions(config, text.rope_parameters, text.max_position_embeddings)
        with reading_model(self.name), hook:
            return type(merged).from_pretrained(None, config=config, state_dict=weights, **self._as_trained)

    def _read_from(self, config: Any, hook: AbstractContextManager[None], **options: Any) -> Any:
        options["use_kernels"] = False  # Otherwise transformers would fetch kernels from the hub for a model on a GPU.
        options["ignore_mismatched_sizes"] = True  # Mismatches then go into the report, which is checked below.
        options |= {"config": copy.deepcopy(config), **self._as_trained}
        with reading_model(self.name):
            if self.published_nf4:
                with torch.device("meta"):
                    empty = self._loader.from_config(options.pop("config"))
                empty.config._attn_implementation = empty.config._experts_implementation = None
                with quantised.published_weights(self.name, self.source) as weights, hook:
                    given = {"config": empty.config, "state_dict": weights, "output_loading_info": True}
                    network, report = type(empty).from_pretrained(None, **given, **options)
            else:
                with hook:
                    network, report = self.source.load(self._loader, output_loading_info=True, **options)
        loading.require_every_weight(self.name, report)
        if not self.first_format:
            without_encoder = has_encoder(self.config) and not has_encoder(network.config)
            loading.require_no_spare_tensor(self.name, report, without_encoder)
        return network

    @property
    def _loader(self) -> Any:
        text_only = self.processor is None and opening.is_causal(self.config)
        return AutoModelForCausalLM if text_only else AutoModelForImageTextToText

    @property
    def _as_trained(self) -> dict[str, Any]:
        # The default attention ignores a soft cap.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None) is not None
        return {"dtype": torch.float32, "attn_implementation": "eager" if capped else None}

    def _prepared(self, network: Any) -> Any:
        network.picture_processor = self.processor
        if self._loader is AutoModelForImageTextToText and not self.train_encoder:
            for parameter in encoder_parameters(network):
                parameter.requires_grad_(False)
        return network.eval()

    def save(self, network: Any, folder: Path) -> None:
        """Write a folder that plain transformers loads."""
        with quiet_transformers():
            # A config may hold sampling flags that transformers loads but refuses to save; they must not cost a model.
            generation, network.generation_config = network.generation_config, GenerationConfig()
            try:
                network.save_pretrained(folder)
            finally:
                network.generation_config = generation
            self.save_tokenizer(folder)

    def as_published(self, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield weights as the family's own checkpoints name and store them, for example with experts one by one."""
        for _, layer in itertools.groupby(weights.items(), lambda named: re.findall(r"\.\d+\.", named[0])[:1]):
            yield from revert_weight_conversion(self.skeleton, dict(layer)).items()

    def describe(self, folder: Path, dtype: torch.dtype, **more: Any) -> None:
        """Write all of a model's folder but its weights."""
        config = copy.deepcopy(self.skeleton.config)
        vars(config).pop("quantization_config", None)  # It describes the source's weights, not the written ones.
        config.update({"dtype": dtype, "architectures": [type(self.skeleton).__name__], **more})
        for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
            part.dtype = dtype
        with quiet_transformers():
            config.save_pretrained(folder)
            self.save_tokenizer(folder)

    def save_tokenizer(self, folder: Path) -> None:
        """Write all that turns messages into ids and ends a reply: the tokenizer, its template and the stop tokens."""
        self.generation.to_json_file(folder / "generation_config.json")
        for name, content in self.tokenizer_files.items():
            (folder / name).write_bytes(content)
        save = self.tokenizer.save_pretrained if self.processor is None else self.processor.save
        save(folder)
        if self.unread and has_encoder(self.skeleton.config):
            for name, text in self.unread.items():
                (folder / name).write_text(text, encoding="utf-8")


def with_rows(head: Tensor, rows: Mapping[int, Tensor]) -> Tensor:
    return head.index_copy(0, torch.tensor(list(rows)), torch.stack(list(rows.values()))) if rows else head
