"""Each Triton kernel gives what its twin gives, on shapes and rules that the models of the other tests do not have."""

import numpy as np
import pytest
import torch

from burnish.core.tree import build_tree
from burnish.kernels.attention import AttentionParams, TreeLayout, tree_attention
from burnish.kernels.cache import Pool, Prompt, places, slots_of
from burnish.kernels.cuda import flex, paged, products
from burnish.kernels.matmul import grouped_gradient_, grouped_product
from burnish.kernels.paged import (
    BlockTable,
    CachedReply,
    DecodeLayout,
    ExtendLayout,
    Extension,
    decode_attention,
    extend_attention,
)
from burnish.models.decoder import graph_size
from tests.support.gpu import BF16, FP32, GPU, error_of

TOLERANCE = {FP32: 1e-5, BF16: 6e-3}
# The type, key heads, query heads for each, the sizes of keys and of values, the window, the soft cap, and sinks.
ATTENTIONS = {
    "qwen3": (BF16, 2, 2, 128, 128, None, None, False),
    "smollm2": (BF16, 1, 3, 64, 64, None, None, False),
    "gemma2": (BF16, 1, 2, 256, 256, 40, 5.0, False),
    "gpt-oss": (BF16, 1, 8, 64, 64, 33, None, True),
    "deepseek": (BF16, 2, 1, 192, 128, None, None, False),
    "one key head": (BF16, 1, 20, 80, 80, 1, None, False),
    "everything": (FP32, 2, 3, 24, 8, 70, 3.0, True),
}


class Attention:
    """A pool that is random throughout, and a source of rows for it."""

    def __init__(self, case, lengths):
        self.dtype, self.kv_heads, self.group, self.dim, self.value_dim, window, cap, sinks = ATTENTIONS[case]
        self.generator, self.pool = torch.Generator().manual_seed(0), Pool()
        sinks = self.random(self.kv_heads * self.group).float() if sinks else None
        self.rule = AttentionParams(2 * self.dim**-0.5, window, cap, sinks)
        self.pages = [self.pool.take(length)[::-1] for length in lengths]
        self.pool.reserve()
        slots = slots_of(range(self.pool.pages))
        self.pool.write(0, *self.rows(len(slots))[1:], *places(slots, GPU))

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).to(GPU, self.dtype)

    def rows(self, count):
        """Each is part of a wider tensor, as a fused layer's are."""
        shapes = (self.kv_heads * self.group, self.dim), (self.kv_heads, self.dim), (self.kv_heads, self.value_dim)
        return [self.random(count, heads + 2, dim)[:, 1:-1] for heads, dim in shapes]


@pytest.mark.parametrize(
    ("case", "small", "programs"),
    [*((case, False, 8) for case in ATTENTIONS), ("smollm2", True, 10**4), ("everything", False, 1)],
)
def test_paged_decoding(monkeypatch, case, small, programs):
    """The last two cases split the keys into the most parts, and into the fewest."""
    monkeypatch.setattr(paged, "PROGRAMS", programs)

    def decode(form):
        at = Attention(case, [130, 32, 1, 128, 64, 32, 64, 32])
        prompts = [Prompt(length, pages) for length, pages in zip((130, 32, 1), at.pages, strict=False)]
        written, outputs = zip((0, 1, 0, 2, 2), at.pages[3:], (97, 31, 0, 32, 0), strict=True), []
        seats = [(prompts[prompt], pages, count) for prompt, pages, count in written]
        for step in range(2):
            block_table = BlockTable.of([CachedReply(*seat[:2], seat[2] + step) for seat in seats], 1, GPU, graph_size)
            outputs.append(
                form(*at.rows(6), at.rule, DecodeLayout(at.pool, block_table), 0)[:5]
            )  # The last is a filler.
        return torch.cat(outputs), [stored[1:] for stored in at.pool._layers[0]]

    ours, stored = decode(lambda *arguments: paged.decode_attention(*arguments, small=small))
    expected, expected_stored = decode(decode_attention.twin)
    assert all(map(torch.equal, stored, expected_stored))
    assert max(map(error_of, ours, expected)) < TOLERANCE[ours.dtype]


@pytest.mark.parametrize(("case", "small"), [*((case, False) for case in ATTENTIONS), ("smollm2", True)])
def test_paged_extension(case, small):
    spans = [(129, 130), (0, 5), (60, 95)]

    def extend(form):
        at = Attention(case, [stop for _, stop in spans])
        pairs = zip(spans, at.pages, strict=True)
        extensions = [Extension((0,) * stop, Prompt(stop, pages), start, {}) for (start, stop), pages in pairs]
        return form(*at.rows(41), at.rule, ExtendLayout(at.pool, extensions, GPU), 0)

    ours = extend(lambda *arguments: paged.extend_attention(*arguments, small=small))
    assert max(map(error_of, ours, extend(extend_attention.twin))) < TOLERANCE[ours.dtype]


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("sizes", [[0, 130, 1, 0, 64, 0], [3], [1, 1, 1, 0, 1]])
def test_grouped_products(dtype, sizes):
    torch.manual_seed(0)
    ends = torch.tensor(sizes).cumsum(0).to(GPU, torch.int32)
    rows, grads, stack = (
        torch.randn(shape).to(GPU, dtype) for shape in ((sum(sizes), 72), (sum(sizes), 136), (len(sizes), 136, 72))
    )
    for left, matrices in ((rows, stack.mT), (grads, stack)):
        expected = grouped_product.twin(left.float(), matrices.float(), ends)
        for form in (products.triton_product, products.grouped_product):
            assert max(map(error_of, form(left, matrices, ends), expected)) < TOLERANCE[dtype]
    totals = []
    for form in (products.grouped_gradient_, grouped_gradient_.twin):
        total = form(grads, rows, ends, torch.full(stack.shape, torch.nan, device=GPU), False)
        totals.append(form(grads.flip(0), rows, ends, total, True))
    assert error_of(*totals) < 1e-5


@pytest.mark.parametrize(("attempt", "window"), [(0, None), (0, 150), (1, 7)])
def test_flex_attention_and_its_gradient(attempt, window):
    tree, results = build_tree([[0] * shared + [shared] * own for shared, own in ((100, 190), (130, 5), (20, 90))]), []
    for form in (lambda *arguments: flex.tree_attention(*arguments, attempt=attempt), tree_attention.twin):
        torch.manual_seed(0)
        fused, weights = (torch.randn(len(tree.ids), heads, 16).to(GPU, BF16) for heads in (8, 4))
        output = form(*fused.requires_grad_().split([4, 2, 2], 1), AttentionParams(0.25, window), TreeLayout(tree, GPU))
        results.append((output, *torch.autograd.grad(output, fused, weights)))
    assert max(map(error_of, *results)) < 1e-2


@pytest.mark.parametrize("seed", range(20))
def test_the_lists_of_blocks_are_those_of_the_dense_mask(seed):
    rng = np.random.default_rng(seed)
    tree = build_tree([[0] * rng.integers(400) + [own] * rng.integers(1, 400) for own in range(1, rng.integers(2, 6))])
    end, depth = flex.in_whole_blocks(tree)
    rows, window = np.arange(len(end)), rng.choice([2**30, 1, 130, 300])
    dense = (rows <= rows[:, None]) & (rows[:, None] < end) & (depth[:, None] - depth < window)
    assert len(rows) % flex.BLOCK == 0 and (dense[len(tree.ids) :] == np.eye(len(rows))[len(tree.ids) :]).all()
    starts = rows[:: flex.BLOCK]
    some, whole = (kind.reduceat(kind.reduceat(dense, starts), starts, 1) for kind in (np.logical_or, np.logical_and))
    listed, listed_whole = flex.visible_blocks(end, depth, window)
    assert (listed >= some).all() and (window < 2**30 or (listed == some).all())
    assert (listed_whole == np.tril(whole, -1)).all()
