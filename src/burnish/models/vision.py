"""What a model's body reads: ids and positions and, for a model that sees, pictures' features in place of some ids."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.images import Picture, Placed
from burnish.core.targets import Array
from burnish.core.tree import Tree
from burnish.models.tier import body_of
from burnish.models.vision_encoder import Encoder


def processor_of(network: Any) -> Any:
    """That which `ModelFiles` gave a network that sees, or None."""
    return getattr(network, "picture_processor", None)


@dataclass(frozen=True)
class Rows:
    """The tokens of one pass."""

    ids: Tensor  # [rows]
    positions: Tensor  # [axes, rows]
    pictured: Tensor | None = None  # [rows], true where a feature stands in for the id
    features: Tensor | None = None  # [pictured rows, levels, width]

    def select(self, rows: Array) -> "Rows":
        index = torch.as_tensor(rows, device=self.ids.device)
        if self.pictured is None or self.features is None or not (pictured := self.pictured[index]).any():
            return Rows(self.ids[index], self.positions[:, index])
        features = self.features[(self.pictured.cumsum(0) - 1)[index][pictured]]
        return Rows(self.ids[index], self.positions[:, index], pictured, features)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        ids, positions = torch.cat([part.ids for part in parts]), torch.cat([part.positions for part in parts], 1)
        if not (features := [part.features for part in parts if part.features is not None]):
            return cls(ids, positions)
        pictured = [torch.zeros_like(p.ids, dtype=torch.bool) if p.pictured is None else p.pictured for p in parts]
        return cls(ids, positions, torch.cat(pictured), torch.cat(features))


class Sight:
    """Lays out rows for a model's body, and runs it on them. A model of text only has one too, and refuses pictures."""

    def __init__(self, network: Any) -> None:
        self._network, self._body, self.device = network, body_of(network), network.device
        self._processor = processor_of(network)
        self._encoder = Encoder(network, self._processor)
        self.axes = 3 if self._processor and hasattr(self._body, "get_rope_index") else 1

    def rows(self, tree: Tree, first: int = 0) -> Rows:
        """Those of a tree from `first` on. A picture that lies before it is not encoded."""
        ids, positions = (self._tensor(column[..., first:]) for column in (tree.ids, self.positions(tree)))
        if not (shown := [placed for placed in tree.media if placed.end > first]):
            return Rows(ids, positions)
        features = self._encoder.features(placed.picture for placed in shown)
        pictured, parts = np.zeros(len(tree.ids), dtype=bool), []
        for placed in shown:
            own = np.array(self._processor.expand(placed.picture).ids) == self._processor.feature_id
            if own.sum() != len(features[placed.picture]):
                raise BurnishError(
                    f"The processor gives a picture {own.sum()} tokens, but the model gives it "
                    f"{len(features[placed.picture])} features. Make the sizes in vision.processor agree with "
                    "the model, and with vision.processor.image_seq_len if it has that."
                )
            pictured[placed.start : placed.end] = own
            parts.append(features[placed.picture][int(pictured[placed.start : first].sum()) :])
        return Rows(ids, positions, self._tensor(pictured[first:]), torch.cat(parts))

    def positions(self, tree: Tree) -> Array:
        """[axes, rows]. Where there are three axes, a picture takes fewer positions than it has tokens."""
        positions = np.tile(tree.depth, (self.axes, 1))
        for placed in tree.media:
            if self._processor is None:
                raise BurnishError(
                    f"There are pictures, but this {self._network.config.model_type} model was opened for text only. "
                    "Choose a vision-language model; Qwen3.5 and Gemma 3 also need vision.enabled = true."
                )
            if tuple(tree.ids[placed.start : placed.end].tolist()) != self._processor.expand(placed.picture).ids:
                raise BurnishError(
                    f"A picture's tokens are not those that the processor of this {self._network.config.model_type} "
                    "model gives it. Every model of a run must have the same processor: set whatever differs "
                    "between theirs in vision.processor, which applies to them all."
                )
            if self.axes > 1:
                own = self._own_positions(placed.picture)
                positions[:, placed.start : placed.end] = positions[0, placed.start] + own[:, :-1]
                positions[:, placed.end : tree.end[placed.start]] += own[0, -1] - (placed.end - placed.start)
        return positions

    def shift(self, media: Sequence[Placed]) -> int:
        """By how much the positions of the tokens after some pictures differ from their depths."""
        owns = [self._own_positions(placed.picture) for placed in media if self.axes > 1]
        return sum(int(own[0, -1]) - (own.shape[1] - 1) for own in owns)

    def read(self, rows: Rows, positioned: bool = True, **arguments: Any) -> Any:
        """The body's output for a batch of one. Unless `positioned`, the rows are a whole sequence."""
        if positioned or self.axes > 1:
            arguments["position_ids"] = rows.positions[:, None] if self.axes > 1 else rows.positions
        if rows.pictured is None or rows.features is None:
            return self._body(input_ids=rows.ids[None], **arguments)
        embedded = self._network.get_input_embeddings()(rows.ids.masked_fill(rows.pictured, 0))
        first, *deeper = rows.features.to(embedded.dtype).unbind(1)
        arguments["inputs_embeds"] = embedded.index_put((rows.pictured,), first)[None]
        if deeper:  # Qwen3-VL's deep stack, which only the language model takes
            arguments |= {"visual_pos_masks": rows.pictured[None], "deepstack_visual_embeds": deeper}
            return self._network.get_decoder()(**arguments)
        if "token_type_ids" in inspect.signature(self._body.forward).parameters:  # Gemma 3's mask is made from them
            arguments["token_type_ids"] = rows.pictured[None].long()
        return self._body(**arguments)

    def _own_positions(self, picture: Picture) -> Array:
        """[3, tokens + 1]: the model's own, for a picture at the start of a sequence and one token of text after it."""
        outline = self._processor.outline(picture)
        ids = torch.tensor([[*outline.expansion.ids, -1]])
        kinds = (ids == self._processor.feature_id).int()
        positions, _ = self._body.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=outline.grid)
        return positions[:, 0].numpy()

    def _tensor(self, column: Array) -> Tensor:
        return torch.as_tensor(column, device=self.device)
