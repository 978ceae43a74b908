"""Router replay makes a mixture's routers choose given experts, which they then weigh as they would their own choice.

No family has code here. A router runs its stock `forward` under a torch function mode, which sees the `topk` over all
experts (or, in Phi-MoE, each `max`) and can answer in its place. `find_routing` checks that on a small random copy.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from burnish.core.errors import BurnishError, first_line
from burnish.core.routes import TreeRoutes
from burnish.core.targets import Array
from burnish.models.files import quiet_transformers
from burnish.models.parity import agree, shrunken_copy, with_small_experts
from burnish.models.rungs import replacing_forward
from burnish.models.tier import body_of, decoder_layers

_TOP_K, _MAX = (torch.topk, Tensor.topk), (torch.max, Tensor.max)
_PROBE = [5, 9, 14, 3, 22, 7, 11, 4, 19, 8, 27]


@dataclass(frozen=True)
class Routing:
    """A Routing describes a model's routers. Routes have a column for each, in this order."""

    names: tuple[str, ...]  # of the routers' modules
    layers: tuple[int, ...]  # the number of each router's decoder layer
    depth: int  # the number of decoder layers, dense ones included
    experts: int
    chosen: int  # for each token; 0 if the model does not say
    by_max: bool  # whether a router chooses one expert at a time, and not all by one `topk`

    @property
    def dtype(self) -> type[np.integer[Any]]:
        return np.uint8 if self.experts <= 256 else np.int16


class Choice(TorchFunctionMode):
    """A Choice notes the experts that one call of a router picks. For the `known` rows, it picks the `given` ones."""

    def __init__(self, routing: Routing, given: Tensor | None = None, known: Tensor | None = None) -> None:
        super().__init__()
        self._routing, self._given, self._known = routing, given, known
        self._columns: list[Tensor] = []
        self._masked: tuple[Tensor, Tensor] | None = None  # the last result of `masked_fill`, and its input

    @property
    def experts(self) -> Tensor:
        """Return the experts that were picked, [rows, chosen]."""
        return torch.cat(self._columns, 1) if self._routing.by_max else self._columns[-1]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, by_max = function(*args, **kwargs or {}), self._routing.by_max
        if function is Tensor.masked_fill:
            self._masked = result, args[0]
        is_choice = function in (_MAX if by_max else _TOP_K) and isinstance(result, tuple)
        if not is_choice or args[0].shape[-1] != self._routing.experts:
            return result
        scores, own = args[0], result[1].reshape(args[0].shape[:-1].numel(), -1)
        self._columns.append(own)
        if self._given is None or self._known is None:
            return result
        given = self._given[:, len(self._columns) - 1, None] if by_max else self._given
        if given.shape[1] != own.shape[1]:  # This ranks the experts within one group.
            return result
        if self._masked and self._masked[0] is scores:  # A given expert may be in a group that was masked out.
            scores = self._masked[1]
        self._columns[-1] = torch.where(self._known[:, None], given.long(), own)
        picked = self._columns[-1].view(*scores.shape[:-1], -1)
        return type(result)((scores.gather(-1, picked).view_as(result[0]), picked.view_as(result[1])))


@contextlib.contextmanager
def recording(routing: Routing, routers: Sequence[nn.Module], note: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Call `note` with a router's number and its experts [rows, chosen], whenever one runs during the block."""

    def recorded(number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with Choice(routing) as choice:
            output = forward(*args, **kwargs)
        note(number, choice.experts)
        return output

    with contextlib.ExitStack() as undo:
        for number, router in enumerate(routers):
            undo.enter_context(replacing_forward(router, partial(recorded, number, router.forward)))
        yield


class RouterReplay:
    """A RouterReplay gives routes to a network's routers. The network may hold only some of the model's layers."""

    def __init__(self, routing: Routing, network: Any) -> None:
        self._routing, self._device = routing, network.device
        numbers = {name: number for number, name in enumerate(routing.names)}
        routers = {module: numbers[name] for name, module in network.named_modules() if name in numbers}
        found = {
            layer: {each: routers[each] for each in layer.modules() if each in routers}
            for layer in decoder_layers(network)
        }
        self._routers = {layer: own for layer, own in found.items() if own}

    @contextlib.contextmanager
    def __call__(self, routes: TreeRoutes, passes: Sequence[Array] | None = None) -> Iterator[None]:
        """Replay a tree's routes in one pass over all its rows, or in `passes` over the rows that each lists.

        Routes become an argument of a layer's call. So if `on_rung` is entered after this, recomputation has them too.
        """
        if passes is None:
            parts = [routes]
        else:  # Rows beyond the routes are filler.
            inside = [np.minimum(rows, len(routes.known) - 1) for rows in passes]
            parts = [TreeRoutes(routes.experts[rows], routes.known[rows]) for rows in inside]
        on_device = [[torch.as_tensor(column, device=self._device) for column in part] for part in parts]
        with contextlib.ExitStack() as undo:
            for layer, routers in self._routers.items():
                undo.enter_context(replacing_forward(layer, partial(self._layer, layer.forward, routers)))
                undo.enter_context(
                    layer.register_forward_pre_hook(partial(_add_routes, iter(on_device)), with_kwargs=True)
                )
            yield

    def _layer(
        self, forward: Callable[..., Any], routers: dict[nn.Module, int], *args: Any, replayed: Any, **kwargs: Any
    ) -> Any:
        experts, known = replayed
        with contextlib.ExitStack() as undo:
            for router, number in routers.items():
                choice = Choice(self._routing, experts[:, number], known)
                undo.enter_context(replacing_forward(router, partial(_under, choice, router.forward)))
            return forward(*args, **kwargs)


def _add_routes(passes: Iterator[Any], _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"replayed": next(passes)}


def _under(mode: TorchFunctionMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


_found: WeakKeyDictionary[nn.Module, tuple[Routing | None, str]] = WeakKeyDictionary()


def find_routing(skeleton: Any) -> tuple[Routing | None, str]:
    """Return a model's Routing, or else None and why it cannot be replayed. A dense model has neither."""
    if not any(map(_is_experts, skeleton.modules())):
        return None, ""
    if skeleton not in _found:
        try:
            with torch.no_grad(), quiet_transformers():
                _found[skeleton] = _checked_routing(skeleton), ""
        except Exception as error:
            _found[skeleton] = None, first_line(error)
    return _found[skeleton]


def _is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _checked_routing(skeleton: Any) -> Routing:
    if (small := shrunken_copy(skeleton) or shrunken_copy(with_small_experts(skeleton))) is None:
        raise BurnishError("no small copy of the model could be made to check it")

    def run() -> Tensor:
        return body_of(small)(input_ids=torch.tensor([_PROBE]), use_cache=False).last_hidden_state

    with _RouterSearch(small) as search, search.hooks:
        stock = run()
    if not search.found:
        raise BurnishError("its routers do not choose by the highest scores")
    kinds, (router, (experts, by_max)) = set(map(type, search.found)), next(iter(search.found.items()))
    # The real model has as many experts as this parameter of its routers has rows.
    counted = next(name for name, weight in router.named_parameters() if weight.ndim == 2 and len(weight) == experts)
    _check(small, _routing_of(small, kinds, counted, by_max), run, stock)
    return _routing_of(skeleton, kinds, counted, by_max)


class _RouterSearch(TorchFunctionMode):
    """A _RouterSearch finds the modules that rank something for each token, and hold experts or lie beside them."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.found: dict[nn.Module, tuple[int, bool]] = {}  # how many each ranks, and whether it does so by `max`
        self.hooks, self._running = contextlib.ExitStack(), list[nn.Module]()
        for module in (module for layer in decoder_layers(network) for module in layer.modules()):
            self.hooks.enter_context(module.register_forward_pre_hook(lambda own, _: self._running.append(own)))
            self.hooks.enter_context(module.register_forward_hook(self._leave))

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (*_TOP_K, *_MAX) and isinstance(result, tuple) and args[0].shape[:-1].numel() == len(_PROBE):
            around = (child for module in self._running[-2:] for child in module.children())
            if any(map(_is_experts, around)) and not _is_experts(self._running[-1]):
                self.found[self._running[-1]] = args[0].shape[-1], function in _MAX
        return result


def _routing_of(network: Any, kinds: set[type], counted: str, by_max: bool) -> Routing:
    layers, text = decoder_layers(network), network.config.get_text_config()
    layer_of = {each: number for number, layer in enumerate(layers) for each in layer.modules() if type(each) in kinds}
    routers = {name: module for name, module in network.named_modules() if module in layer_of}
    counts = {len(router.get_parameter(counted)) for router in routers.values()}
    if len(counts) != 1:
        raise BurnishError("its layers have different numbers of experts")
    stated = (getattr(text, name, None) for name in ("num_experts_per_tok", "top_k_experts"))
    chosen = getattr(next(iter(routers.values())), "top_k", None) or next(filter(None, stated), 0)
    numbers = tuple(layer_of[router] for router in routers.values())
    return Routing(tuple(routers), numbers, len(layers), counts.pop(), chosen, by_max)


def _check(small: Any, routing: Routing, run: Callable[[], Tensor], stock: Tensor) -> None:
    """Raise unless replaying a model's own routes changes nothing, and other routes are what its experts then get."""
    noted: list[tuple[int, Tensor]] = []
    with recording(routing, list(map(small.get_submodule, routing.names)), lambda *pair: noted.append(pair)):
        run()
    if sorted(number for number, _ in noted) != list(range(len(routing.names))):
        raise BurnishError("its routers do not run once for each token")
    own = torch.stack([experts for _, experts in sorted(noted, key=lambda pair: pair[0])], 1)
    other, replay, known = (own + 1) % routing.experts, RouterReplay(routing, small), np.ones(len(own), bool)
    with replay(TreeRoutes(own.numpy(), known)):
        same = run()
    received: list[Any] = []
    for module in filter(_is_experts, small.modules()):
        module.register_forward_pre_hook(lambda _, args: received.extend(args))
    with replay(TreeRoutes(other.numpy(), known)):
        changed = run()
    # Some families hand their experts no indices, and a layer that routes by a hash of the token has no router.
    indices = [each.flatten() for each in received if isinstance(each, Tensor) and each.dtype == torch.int64]
    arrived = not indices or all(any(map(column.flatten().equal, indices)) for column in other.unbind(1))
    differs = own.shape[-1] == routing.experts or not changed.equal(stock)
    if not (agree(same, stock) and arrived and differs and changed.isfinite().all()):
        raise BurnishError("a small copy of the model did not follow the routes that it was given")
