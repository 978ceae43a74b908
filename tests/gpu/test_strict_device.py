"""What the strict device must do, and must refuse. The other tests mean little on it unless these hold."""

import pytest
import torch

from tests.support.gpu import BF16, GPU, strict_only

pytestmark = strict_only
triton = pytest.importorskip("triton")
tl = triton.language


def test_tensors_are_plain_ones_with_real_arithmetic():
    x = torch.arange(6.0, device=GPU).view(2, 3).requires_grad_()
    (x @ x.T).sum().backward()
    assert type(x) is torch.Tensor and x.is_cuda and x.grad.tolist() == [[6, 10, 14]] * 2
    assert torch.empty(3, device=GPU).isnan().all()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.mm(x[None], x[:, None].bfloat16(), out_dtype=torch.float32),
        lambda x: torch.empty(2**40, device=GPU),
    ],
)
def test_what_a_card_refuses_is_refused(wrong):
    with pytest.raises((RuntimeError, TypeError, IndexError)):
        wrong(torch.ones(3, device=GPU))


def test_a_graph_only_records_and_then_replays_on_its_addresses():
    x, weight, graph = torch.ones(3, device=GPU), torch.ones(3, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x.add_(1) * weight).sum()
        for waiting in (y.item, x.nonzero, lambda: torch.tensor([1], device=GPU)):
            with pytest.raises(RuntimeError, match="capturing"):
                waiting()
    assert x.tolist() == [1] * 3
    x.fill_(2)
    graph.replay()
    assert y.item() == 9
    del weight
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@triton.jit
def square(address, output, SIZE: tl.constexpr):
    place = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    matrix = tl.load(tl.load(address).to(tl.pointer_type(tl.bfloat16)) + place)
    tl.store(output + place, tl.dot(matrix, matrix).to(tl.bfloat16))


def test_the_interpreter_multiplies_and_rounds_bf16_and_refuses_memory_that_is_not_allocated():
    matrix = torch.randint(-99, 99, (16, 16)).to(GPU, BF16)
    address, output = torch.tensor([matrix.data_ptr()], device=GPU), torch.empty_like(matrix)
    square[(1,)](address, output, 16)
    assert torch.equal(output, (matrix.float() @ matrix.float()).bfloat16())
    with pytest.raises(ValueError, match="cpu tensor"):
        square[(1,)](address.cpu(), output, 16)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        square[(1,)](address, output, 32)
    del matrix
    with pytest.raises(RuntimeError, match="illegal memory access"):
        square[(1,)](address, output, 16)
