"""This module runs a GPU's code on fake tensors, which have shapes and no numbers, and counts what it holds and sends.

The fake tensors say that they are on the CPU, so no GPU and no CUDA build is needed. Each kernel that only a GPU has is
replaced by a stand-in that allocates and saves what the kernel does.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from burnish.kernels import attention, linear, matmul, pointwise, seam
from burnish.kernels.device import DEVICES
from burnish.kernels.shards import local

COLLECTIVES = {
    "_allgather_base_": "gathering weights",
    "_reduce_scatter_base_": "summing gradients",
    "allreduce_": "within split layers",
    "allgather_": "within split layers",
    "alltoall_base_": "exchanging tokens",
}


class Meter(TorchDispatchMode):
    """A Meter keeps the peak of the tensors' bytes in each `phase`, and the bytes that each kind of collective sends.

    Attributes:
        answer: What the host gets when it reads a number from a tensor. While that is None, reading one is an error.
    """

    def __init__(self) -> None:
        super().__init__()
        self.phase, self.peaks, self.sent = "", Counter[str](), Counter[str]()
        self.answer: int | None = None
        self._storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]()

    @property
    def held(self) -> int:
        """Return the bytes that are held now. They are summed afresh, since FSDP resizes a storage in place."""
        return sum(storage.nbytes() for storage in self._storages.values())

    def hold(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                storage = local(tensor).untyped_storage()
                self._storages[id(storage)] = storage

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # It comes back here as operations on its shard.
            return NotImplemented
        if func is torch.ops.aten._local_scalar_dense.default and self.answer is not None:
            return self.answer
        result = func(*args, **kwargs or {})
        if func.namespace == "c10d":
            self._count(func.overloadpacket.__name__, args)
        elif func.namespace != "prim" and not func.is_view:
            self.hold(tree_leaves(result))
            self.peaks[self.phase] = max(self.peaks[self.phase], self.held)
        return result

    def _count(self, name: str, args: Any) -> None:
        """Count what a rank sends in a ring: all shares but its own, and in an all-reduce twice."""
        ranks = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))).size()
        size = max(sum(x.nbytes for x in tree_leaves(each) if isinstance(x, Tensor)) for each in args)
        self.sent[COLLECTIVES.get(name, name)] += size * (1 + (name == "allreduce_")) * (ranks - 1) // ranks


@contextlib.contextmanager
def fake_ranks(rank: int, size: int) -> Iterator[None]:
    """Make this process one rank of a group whose other ranks do not exist, and to which nothing is sent."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # Importing it registers the back end.

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_gpu() -> Iterator[None]:
    """Make new tensors fake, and give the CPU a GPU's traits and kernels. Nothing else in the process may compute."""
    traits, kernels = DEVICES["cpu"], _stand_ins()
    DEVICES["cpu"] = DEVICES["cuda"]
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), seam.using(kernels):
            yield
    finally:
        DEVICES["cpu"] = traits


class _Fused(torch.autograd.Function):
    """_Fused stands for a kernel that saves only its inputs, and whose output has some shape and type."""

    @staticmethod
    def forward(ctx: Any, shape: Any, dtype: torch.dtype, saves_output: bool, *inputs: Tensor) -> Tensor:
        output, ctx.count = inputs[0].new_empty(shape, dtype=dtype), len(inputs)
        ctx.save_for_backward(*inputs, *[output] * saves_output)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(each.new_empty(each.shape) for each in ctx.saved_tensors[: ctx.count])


def _split_heads(heads: Tensor, kv_heads: int, _cos: Tensor, _sin: Tensor, norms: pointwise.HeadNorms | None) -> Any:
    turned = _Fused.apply(heads.shape, heads.dtype, False, heads, *(norms or ())[:2])
    return turned.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    shape = *query.shape[:2], value.shape[2]
    return _Fused.apply(shape, query.dtype, True, query.clone(), key.clone(), value.clone())


def _stand_ins() -> seam.KernelSet:
    from burnish.kernels.cuda import products  # It brings torch's compiler with it, which is slow to import.

    forms: dict[Any, Callable[..., Any]] = {
        linear.project_layers: products.project_layers,
        matmul.multiply: lambda _left, _right, total, *_: total,
        matmul.logits_of: lambda hidden, weight, _: hidden.new_empty(len(hidden), len(weight), dtype=torch.float32),
        matmul.grouped_product: lambda rows, matrices, _: rows.new_empty(len(rows), matrices.shape[2]),
        matmul.grouped_gradient_: lambda _left, _right, _ends, total, _: total,
        pointwise.rms_norm: lambda x, weight, _, dtype: _Fused.apply(x.shape, dtype, False, x, weight),
        pointwise.swiglu: lambda x: _Fused.apply((*x.shape[:-1], x.shape[-1] // 2), x.dtype, False, x),
        pointwise.split_heads: _split_heads,
        pointwise.softmax_sums: lambda logits: logits.new_empty(3, len(logits)),
        pointwise.softmax_gradient: lambda logits, *rest: torch.empty_like(logits, dtype=rest[-1]),
        attention.tree_attention: _attention,
    }
    return seam.KernelSet(forms, lambda _: True)
