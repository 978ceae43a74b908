"""nf4's codes are those of bitsandbytes, and a product by them is the product by the widened weight."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from burnish.kernels import cpu, nf4
from burnish.kernels.cpu import native
from burnish.kernels.linear import Linear, side_by_side
from burnish.kernels.matmul import multiply, project
from burnish.kernels.nf4 import quantise, widened
from burnish.kernels.plan import using_threads
from tests.support.numeric import peak_bytes


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(params=["native", "torch"])
def kernels(request):
    with cpu.using(native.build() if request.param == "native" else None):
        yield


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("shape", [(300, 192), (7, 50)])
def test_codes_scales_and_numbers_are_those_of_bitsandbytes(monkeypatch, shape):
    monkeypatch.setattr(nf4, "CHUNK", 256 * 64)
    weight, levels = random(*shape).bfloat16().float(), torch.tensor(nf4.LEVELS)
    weight.view(-1)[:64] = 0
    weight.view(-1)[64:128] = torch.cat([(levels[1:] + levels[:-1]) / 2, levels, torch.zeros(33)])  # with every tie
    ours, (codes, state) = quantise(weight), quantize_4bit(weight, blocksize=64, quant_type="nf4")
    assert torch.equal(ours.codes.flatten()[: len(codes)], codes.flatten())
    assert torch.equal(ours.scales, state.absmax)
    assert torch.equal(widened(ours), dequantize_4bit(codes, state))
    assert torch.equal(widened(ours, torch.bfloat16), widened(ours).bfloat16())
    weight[3, 3] = torch.nan
    assert widened(quantise(weight))[3, 3].isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_by_codes_has_the_bits_of_the_widened_one_in_any_batch_and_widens_no_weight(monkeypatch, dtype):
    monkeypatch.setattr("burnish.kernels.cpu.nf4.CACHED", 0)
    with cpu.using(native.build()), using_threads(2):
        weights, rows = [quantise(random(1056, 320)), random(5, 320), quantise(random(40, 320))], random(600, 320)
        expected = project(rows, [widened(each) for each in weights], dtype)
        for count in (1, 8, 37, 600):
            assert torch.equal(project(rows[:count], weights, dtype), expected[:count])
        left = random(9, 1056)
        totals = [multiply(left, each, random(9, 320), False, dtype) for each in (weights[0], widened(weights[0]))]
        torch.testing.assert_close(*totals, rtol=0, atol=1e-3)
        assert peak_bytes(project, rows[:8], weights[:1], dtype) < weights[0].numel()


@pytest.mark.usefixtures("kernels")
def test_a_layer_keeps_nothing_wide_for_decoding_or_the_backward_pass_and_cannot_be_changed():
    layer, saved, rows = torch.nn.Linear(128, 64, bias=False), [], random(3, 128).requires_grad_()
    layer.weight = torch.nn.Parameter(quantise(layer.weight), requires_grad=False)
    mode = Linear.adopt(layer, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        side_by_side(rows, [layer]).sum().backward()
    torch.testing.assert_close(rows.grad[0], widened(layer.weight).sum(0))
    with torch.no_grad(), mode.while_decoding():
        layer(rows)
    assert not saved and not mode.packed
    with pytest.raises(TypeError, match="held in nf4"):
        layer.weight.mul_(2)
