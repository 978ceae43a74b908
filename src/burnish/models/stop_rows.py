"""Making a stop token that was never trained one that can be learnt.

Tokens that pre-training never saw end with the same row in the output head, so they get the same logit whatever the
layers below do. Adapters leave the head frozen, and could never make one of them likelier than the others. Training
the head too parts the rows, but at a fine-tuning rate far too slowly.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

SAMPLED_ROWS = 4096
ALIKE = 0.05  # Rows closer than this share of the usual distance from the mean row cannot be told apart.


def distinct_rows(head: Tensor, choices: Iterable[Collection[int]]) -> dict[int, Tensor]:
    """Return new rows of `head` [vocabulary, width], by id, so that each of the `choices` has an id that can be learnt.

    A new row is the old one, moved by the usual distance between rows in a direction that only its id decides. It is
    rounded to bf16, so that every process gets the same row, whichever type it holds the head in.
    """
    sample = head[:: max(len(head) // SAMPLED_ROWS, 1)].double()
    spread = float((sample - sample.mean(0)).norm(dim=1).median())
    rows = {}
    for ids in choices:
        known = [id_ for id_ in ids if id_ < len(head)]
        if known and all(_has_twin(head, id_, ALIKE * spread) for id_ in known):
            id_ = min(known)
            signs = 2 * torch.randint(2, head.shape[1:], generator=torch.Generator().manual_seed(id_)) - 1
            rows[id_] = (head[id_].double() + signs.double() * spread / len(signs) ** 0.5).bfloat16().float()
    return rows


def _has_twin(head: Tensor, id_: int, within: float) -> bool:
    distances = torch.cdist(head[id_, None], head, compute_mode="donot_use_mm_for_euclid_dist")
    return int((distances < within).sum()) > 1
