"""What the tests of router replay share."""

import numpy as np
import torch

from burnish.models.replay import find_routing
from burnish.samplers.embedded import EmbeddedEngine
from burnish.samplers.stops import Stops


@torch.no_grad()
def stock_routes(network, ids):
    """Return what each experts module of a stock model receives for a sequence, [tokens, modules, chosen]."""
    received, modules = [], [each for each in network.modules() if type(each).__name__.endswith("Experts")]
    hooks = [each.register_forward_pre_hook(lambda _, args: received.append(args[1])) for each in modules]
    network(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(received, 1).numpy()


def reported(call):
    return np.concatenate(call.routes.pieces)


def assert_stock_routes(network, call):
    expected = stock_routes(network, call.context_ids + call.sampled_ids[:-1])[call.routes.start :]
    np.testing.assert_array_equal(np.sort(reported(call)), np.sort(expected))


def reporting_engine(policy, stock, max_batch=64, cache_tokens=10**5):
    return EmbeddedEngine(policy, Stops((), str), max_batch, cache_tokens, find_routing(stock)[0])
