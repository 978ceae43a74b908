"""torch's operators on the card. Each is checked as CUDA would check it, and then runs the CPU's kernel."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strict_cuda.memory import CPU, GPU, on_host
from strict_cuda.state import Launch, card

aten = torch.ops.aten
SEQUENCES = (list, tuple)
INDEXING = {"index", "index_put_", "_index_put_impl_"}  # their indices may be on the host
METADATA = {"resize_", "set_", "is_set_to", "_unsafe_view", "record_stream"}
# CUDA has kernels of its own for these, where a CPU build would fall back on generic code.
OWN_KERNEL = {"aten::copy_", "aten::convolution_backward", "aten::_grouped_mm"}
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def _wide_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if left.dtype != right.dtype or dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"cuBLAS cannot multiply {left.dtype} by {right.dtype} into {dtype}")
    return (left.float() @ right.float()).to(dtype)


def _wide_sum(
    total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, *, beta: float = 1, out: Tensor
) -> Tensor:
    product = _wide_product(left, right, dtype)
    return out.copy_(product + beta * total if beta else product)


ONLY_ON_CUDA: dict[Any, Callable[..., Any]] = {
    aten.mm.dtype: _wide_product,
    aten.mm.dtype_out: lambda left, right, dtype, *, out: out.copy_(_wide_product(left, right, dtype)),
    aten.addmm.dtype_out: _wide_sum,
    aten._conv_depthwise2d.default: lambda x, weight, _, bias, *steps: torch.conv2d(x, weight, bias, *steps, len(x[0])),
    aten.histc.default: lambda x, *args, **kwargs: torch.histc(x.float(), *args, **kwargs).to(x.dtype),
}


@dataclass(frozen=True)
class Facts:
    """What an operator's schema says."""

    name: str
    moves_data: bool
    reads_values: bool  # whether its result or its result's shape depends on values, which the host must wait for
    arguments: tuple[str, ...]
    tensor_arguments: tuple[bool, ...]
    changed: tuple[str, ...]  # the arguments that it writes
    outs: tuple[str, ...]
    returned: tuple[str | None, ...]  # for each result, the argument that it is, or None if it is new


@functools.cache
def _facts(op: Any) -> Facts:
    schema = op._schema
    name = schema.name.split("::")[1]
    changed = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    by_alias = {frozenset(each.alias_info.before_set): each.name for each in changed}
    return Facts(
        name,
        moves_data=not (op.is_view or name in METADATA),
        reads_values=bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)),
        arguments=tuple(each.name for each in schema.arguments),
        tensor_arguments=tuple(str(each.type) == "Tensor" for each in schema.arguments),
        changed=tuple(each.name for each in changed),
        outs=tuple(each.name for each in schema.arguments if each.is_out),
        returned=tuple(
            each.alias_info and by_alias.get(frozenset(each.alias_info.before_set)) for each in schema.returns
        ),
    )


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, SEQUENCES):
            found += tensors_in(value)
    return found


def _mapped(change: Callable[[Tensor], Any], value: Any, device: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, SEQUENCES):
        return tuple(_mapped(change, item, device) for item in value)
    return device if isinstance(value, torch.device) else value


def _check(facts: Facts, args: tuple[Any, ...], tensors: list[Tensor]) -> bool:
    """Raise where CUDA would, and count what stalls the host. Return whether the host reads a result."""
    name, hosts = facts.name, [each for each in tensors if not each.is_cuda]
    if name == "copy_":
        if hosts and args[2:] == (True,) and hosts[0].is_pinned():  # The host does not wait for such a copy.
            card.counts["overlapped copies"] += 1
            return False
        if hosts:
            card.stall("uploads" if args[0].is_cuda else "waits", name)
        return not args[0].is_cuda
    indices = tensors_in(args[1]) if name in INDEXING else []
    takes_scalars = name in INDEXING or not name.startswith(("index_", "gather", "scatter", "cat", "embedding"))
    for each in hosts:
        if any(each is index for index in indices):
            card.stall("uploads", name)
        elif each.ndim or not takes_scalars or (each is args[0] and name.endswith("_")):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    if name == "_grouped_mm" and not (card.capability == 90 and args[0].dtype == torch.bfloat16):
        card.stall("waits", name)  # torch loops over the groups
    if waits := any(index.dtype == torch.bool for index in indices) if indices else facts.reads_values:
        card.stall("waits", name)
    return waits


def _kernel_of(op: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
    """Return the CPU's kernel. A number that stands for a tensor reaches us unwrapped, and needs another overload."""
    pairs = zip(_facts(op).tensor_arguments, args, strict=False)
    numbers = any(wanted and not isinstance(given, Tensor) for wanted, given in pairs)
    return ONLY_ON_CUDA.get(op) or (op.overloadpacket if numbers else op)


def _call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], change: Any, device: Any) -> Callable[[], Any]:
    """Return a call of the operator on tensors of another device. It gives a tuple of results."""
    kernel, count = _kernel_of(op, args), len(_facts(op).returned)
    args, named = _mapped(change, args, device), {name: _mapped(change, kwargs[name], device) for name in kwargs}
    return (lambda: (kernel(*args, **named),)) if count == 1 else lambda: kernel(*args, **named) or ()


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple([_outline(item) for item in value]) if isinstance(value, SEQUENCES) else (type(value), value)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


_known_shapes: dict[Any, Any] = {}


def _shapes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the operator's results as tensors with no memory."""
    key = op, _outline(args), *kwargs, _outline(tuple(kwargs.values())) if kwargs else None
    if key not in _known_shapes:
        _known_shapes[key] = _call(op, args, kwargs, _on_meta, torch.device("meta"))()
    return _known_shapes[key]


def _has_values(tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Return whether a hollow card computes an operator. It does on single numbers, and integers but nf4's codes."""
    if not tensors:
        return not (kwargs.get("dtype") or torch.int64).is_floating_point
    return all(each.ndim == 0 for each in tensors) or not any(map(_is_hollow, tensors))


def _is_hollow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or (tensor.dtype == torch.uint8 and tensor.numel() >= 2**16)


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    facts = _facts(op)
    if not facts.moves_data:
        return None if facts.name == "record_stream" else op.redispatch(CPU_KEYS, *args, **kwargs)
    given = dict(zip(facts.arguments, args, strict=False)) | kwargs
    tensors = tensors_in(given.values())
    host_reads = _check(facts, args, tensors)
    unsized = [name for name in facts.outs if isinstance(given[name], Tensor) and not given[name].numel()]
    computes = not card.hollow or host_reads or _has_values(tensors, kwargs)
    at_once = computes and card.capture is None
    results = _call(op, args, kwargs, on_host, CPU)() if at_once else _shapes(op, args, kwargs)
    for name in unsized:
        given[name].resize_(results[facts.returned.index(name)].shape)

    def allocate(result: Tensor) -> Tensor:
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=GPU)

    own = [given[name] if name else _mapped(allocate, results[at], GPU) for at, name in enumerate(facts.returned)]
    new = [at for at, name in enumerate(facts.returned) if name is None or name in unsized]
    targets = list(map(on_host, tensors_in(own[at] for at in new))) if computes else []

    def store(results: Any) -> None:
        for target, result in zip(targets, tensors_in(results[at] for at in new), strict=True):
            target.copy_(result)

    work = None
    if at_once:
        store(results)
    elif computes:
        later = _call(op, args, kwargs, on_host, CPU)
        work = torch.no_grad()(lambda: store(later()))
    written = tensors_in([own[at] for at in new] + [given.get(name) for name in facts.changed])
    card.submit(Launch(facts.name, tensors, written, {}), work)
    return own[0] if len(own) == 1 else tuple(own) or None


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
        return _run(op, args, kwargs)


def register() -> None:
    fallback, overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((fallback, overrides))
    fallback.fallback(_dispatch, "CUDA")
    for name in torch._C._dispatch_get_all_op_names():
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        generic = has("CompositeExplicitAutograd") or has("CompositeExplicitAutogradNonFunctional")
        # Where the CPU has a kernel of its own, the generic one is passed over, as it is on a card.
        if name.startswith("aten::") and (name in OWN_KERNEL or (has("CPU") and generic and not has("CUDA"))):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            overrides.impl(op, functools.partial(_dispatch, op), "CUDA")
