"""A stock language model, as the sampler and the learner use it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.core.errors import BurnishError
from burnish.core.targets import Array, Scores
from burnish.core.tree import Batch
from burnish.kernels import native
from burnish.kernels.adapters import adapter_weights
from burnish.kernels.head import Question, Squash, chunked_head, logits_of
from burnish.kernels.linear import Linear
from burnish.kernels.shards import whole
from burnish.kernels.two_heads import Compare, Head, compared
from burnish.models.files import quiet_transformers
from burnish.models.general import GeneralTier
from burnish.models.parity import agree, choose_tier
from burnish.models.shrink import decoder_layers

T = TypeVar("T")


class Holder:
    """Of a network's parameters. This one has them all at hand."""

    def __call__(self, work: Callable[[], T]) -> T:
        """Whatever reads the parameters is done in here. What needs a gradient is among the tensors that it gives."""
        return work()

    def release(self) -> None:
        """Passes are over, so the parameters may be changed or saved."""

    def sum_gradients(self) -> None:
        """After an update's last backward pass."""


class Policy(nn.Module):
    """Takes over an fp32 network. Its parameters keep their stock names and shapes."""

    def __init__(
        self, network: Any, dtype: torch.dtype = torch.float32, *, plain: bool = False, holder: Holder | None = None
    ) -> None:
        super().__init__()
        self.holder = holder or Holder()
        self.holder(partial(self._take_over, network, dtype, plain))
        self.holder.release()

    def _take_over(self, network: Any, dtype: torch.dtype, plain: bool) -> None:
        self.network, self.dtype, self.device = network.eval(), dtype, network.device
        self._squash = _find_squash(network)
        self.tier, self.tier_reason = choose_tier(network, dtype, plain)
        self._mode = Linear.adopt(network, dtype)

    def forward(self, batch: Batch, *, recompute: bool = False) -> Scores[Tensor]:
        return self.read(batch, recompute)[1]

    def read(self, batch: Batch, recompute: bool = False) -> tuple[Tensor, Scores[Tensor]]:
        """The hidden states, and the head's vectors for them."""

        def body_and_head() -> tuple[Tensor, Tensor, Tensor]:
            hidden = self._hidden(batch, recompute)
            return hidden, *self._head(hidden, batch)

        hidden, logp, entropy = self.holder(body_and_head)
        return hidden, Scores(logp, entropy)

    def study(self, batch: Batch, recompute: bool, teacher: "Policy", compare: Compare) -> Scores[Tensor]:
        """With the divergence from a teacher, whose holder must not be released before the backward pass."""

        def body_and_head() -> tuple[Tensor, Tensor]:
            return compared(self._as_head(batch, recompute), lesson, self._tensor(batch.labels), compare)

        with torch.no_grad():
            lesson = teacher.holder(partial(teacher._as_head, batch, False))
        logp, divergence = self.holder(body_and_head)
        return Scores(logp, divergence=divergence)

    def hidden(self, batch: Batch, recompute: bool = False) -> Tensor:
        """The state that predicts each target. `recompute` trades a second pass for most of the activations' memory."""
        return self.holder(partial(self._hidden, batch, recompute))

    def _hidden(self, batch: Batch, recompute: bool) -> Tensor:
        with self._recomputing() if recompute else contextlib.nullcontext():
            tree = replace(batch.tree, ids=self._known(batch.tree.ids))
            return self.tier.hidden(tree).index_select(0, self._tensor(batch.rows))

    def _as_head(self, batch: Batch, recompute: bool) -> Head:
        head = self.network.get_output_embeddings()
        return Head(self._hidden(batch, recompute), head.weight, head.bias, self._squash, self.dtype)

    def _known(self, ids: Array, layer: Any = None) -> Array:
        """A policy with a more padded vocabulary may sample an id that this model lacks. It is read as its last."""
        return np.minimum(ids, len((layer or self.network.get_input_embeddings()).weight) - 1)

    def _head(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        head = self.network.get_output_embeddings()
        question = Question(
            labels=self._tensor(self._known(batch.labels, head)),
            temperature=None if (batch.temperature == 1).all() else self._tensor(batch.temperature).float(),
            kept_ids=None if batch.kept_ids is None else self._tensor(self._known(batch.kept_ids, head)),
            squash=self._squash,
            dtype=self.dtype,
        )
        return chunked_head(hidden, head.weight, head.bias, question)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary], for sampling."""
        head = self.network.get_output_embeddings()
        if native.serves(hidden) or self.dtype == torch.float32:
            return self._squash.apply_(head(hidden))
        if head not in self._mode.copies:
            self._mode.copies[head] = head.weight.to(self.dtype) if hidden.is_cuda else head.weight
        logits = logits_of(hidden, self._mode.copies[head], self.dtype)
        return self._squash.apply_(logits if head.bias is None else logits + head.bias)

    def weights(self) -> dict[str, Tensor]:
        """The live parameters, or only the adapters if it has any. A tied one appears once."""
        parameters = self.network.named_parameters()
        return adapter_weights(self.network) or {name: parameter.detach() for name, parameter in parameters}

    def fingerprint(self) -> str:
        """Of a sample of each weight of the base. A frozen one is rounded, since a run in bf16 holds it so."""
        adapters, digest = adapter_weights(self.network), hashlib.sha256()
        for weight in (weight for name, weight in self.network.named_parameters() if name not in adapters):
            sample = whole(weight.detach()).flatten()[:256]
            digest.update((sample if weight.requires_grad else sample.bfloat16()).float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def forget_decoding_weights(self) -> None:
        self._mode.copies.clear()

    def decoding(self) -> contextlib.AbstractContextManager[None]:
        """Within this, layers may use copies of their weights, which last until `forget_decoding_weights`."""
        return self._mode.using_copies()

    def _tensor(self, column: Any) -> Tensor:
        return torch.as_tensor(column, device=self.device)

    @contextlib.contextmanager
    def _recomputing(self) -> Iterator[None]:
        # The stock switch acts only in training mode, which would turn dropout on.
        layers = decoder_layers(self.network)
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward


@torch.no_grad()
def _find_squash(network: Any) -> Squash:
    """Find what follows the output projection, by trying what the config suggests against the model's own logits."""
    text, head = network.config.get_text_config(), network.get_output_embeddings()
    if isinstance(head, nn.Linear):
        ids = [[1, 2, 3]]
        with quiet_transformers():
            stock = network(input_ids=torch.tensor(ids, device=network.device), use_cache=False).logits[0]
            projected = head(GeneralTier(network).run(ids, use_cache=False).last_hidden_state[0])
        factors = [getattr(text, name, None) for name in ("logit_scale", "logits_scaling", "lm_head_multiplier")]
        caps = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        softcap = next(filter(None, (getattr(text, name, None) for name in caps)), None)
        for scale in (1.0, *(scale for factor in factors if factor for scale in (factor, 1 / factor))):
            if agree(Squash(scale, softcap).apply_(projected.clone()), stock):
                return Squash(scale, softcap)
    raise BurnishError(
        f"The output head of this {text.model_type} model is more than a projection with a scale and a soft cap, "
        "or its weights are not finite, so it cannot be trained exactly. Choose another model."
    )
