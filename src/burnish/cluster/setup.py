"""Planning a run on a cluster, and reserving its devices."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from burnish.cluster.ray import Cluster
from burnish.cluster.remote import Spawn
from burnish.core.settings import ClusterSettings
from burnish.kernels.device import refuse_named_gpu, wants_gpu
from burnish.kernels.plan import Plan


@contextlib.contextmanager
def open_cluster(
    settings: ClusterSettings,
    device: str,
    choose: Callable[[ClusterSettings], Plan],
    stall_minutes: float | None,
    needs: Callable[[Plan], tuple[int, int]],
) -> Iterator[tuple[Plan, Spawn]]:
    """Start or join Ray, and yield the run's plan and the function that starts its processes.

    Args:
        settings: The layout that the user asked for.
        device: The setting of that name, which may be "auto".
        choose: Makes the plan and checks it. It is called on a machine such as the learners will have.
        stall_minutes: How long to wait for the devices.
        needs: Returns how many ranks and how many samplers of a plan need a device.
    """
    refuse_named_gpu(device)
    cluster, patience = Cluster(settings), stall_minutes and 60 * stall_minutes
    plan = choose(settings) if cluster.private else None
    with cluster:
        if plan is None:
            joined = settings.model_copy(update={"address": settings.address or "auto"})
            plan = cluster.ask(partial(choose, joined), wants_gpu(device, cluster.gpus), patience)
        cluster.place(*needs(plan), plan.cluster.placement == "together", plan.traits.takes_gpu, patience)
        yield plan, cluster.spawn
