"""The chunked head gives the plain result without ever holding all the logits."""

import pytest
import torch

from burnish.kernels import head
from burnish.kernels.head import Head, HeadInputs, LogitTransform, chunked_head
from tests.support.numeric import change_device, peak_bytes

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 2.0)])
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("entropy", [False, True])
def test_chunks_give_the_plain_result(monkeypatch, transform, truncated, entropy):
    change_device(monkeypatch, head_logits=1, narrowest_head_tile=384)
    monkeypatch.setattr(head, "KEPT_LOGITS", 0.5)  # one tile is kept, and two are computed again
    torch.manual_seed(0)
    rows, vocabulary = 7, 2 * 384 + 37
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, 8), (vocabulary, 8), (vocabulary,))]
    kept = torch.stack([torch.randperm(vocabulary)[:5] for _ in range(rows)])
    labels, temperature, mix = kept[:, 2].clone(), torch.rand(rows) + 0.5, torch.randn(2, rows)
    kept[0] = -1

    logits = torch.nn.functional.linear(*inputs) * transform.scale
    logits = (logits if transform.softcap is None else (logits / 2).tanh() * 2) / temperature[:, None]
    if truncated:
        allowed = torch.zeros(rows, vocabulary, dtype=torch.bool).scatter(1, kept.clamp(min=0), True)
        logits = logits.masked_fill(~(allowed | (kept[:, :1] < 0)), -1e9)
    plain = torch.distributions.Categorical(logits=logits)
    expected = torch.stack([plain.log_prob(labels), plain.entropy()][: 1 + entropy])

    head_inputs = HeadInputs(labels, temperature, kept if truncated else None)
    hidden, weight, bias = inputs
    ours = torch.stack(chunked_head(hidden, Head(weight, weight, bias, transform), head_inputs)[: 1 + entropy])
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-5)
    gradients = torch.autograd.grad((expected * mix[: 1 + entropy]).sum(), inputs)
    (ours * mix[: 1 + entropy]).sum().backward()
    torch.testing.assert_close([tensor.grad for tensor in inputs], gradients, atol=5e-5, rtol=1e-4)


@pytest.mark.slow
def test_logits_for_all_tokens_never_exist_at_once():
    vocabulary = 100_000
    weight = torch.randn(vocabulary, 4, requires_grad=True)

    def train(rows):
        vectors = chunked_head(
            torch.randn(rows, 4, requires_grad=True), Head(weight, weight), HeadInputs(torch.arange(rows))
        )
        sum(vectors).sum().backward()

    few, many = (peak_bytes(train, rows) for rows in (200, 800))
    assert many < 1.1 * few < 4 * 200 * vocabulary / 2
