"""Ranks with no Ray. They are forked from one process that has made the slow imports, so eight start in a second."""

import contextlib
import inspect
import multiprocessing
import pickle
import traceback
from datetime import timedelta

from burnish.core.errors import Died
from burnish.parallel import mesh
from burnish.runtime.threads import Compute

PATIENCE = timedelta(seconds=90)  # for each collective, so that ranks that are out of step fail and do not hang


class Forked:
    """A Remote that takes one call at a time."""

    def __init__(self, role, index, factory):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preload"])
        self.name, (self._pipe, theirs) = f"{role} {index}", context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory), daemon=True)
        self._process.start()
        theirs.close()

    def submit(self, method, *args):
        with contextlib.suppress(OSError):  # An earlier error has ended it.
            self._pipe.send_bytes(pickle.dumps((method, args)))
        return self._result

    def _result(self):
        try:
            value, error = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise Died(f"The process of {self.name} died.") from None
        if error is not None:
            raise error
        return value

    def kill(self):
        self._process.kill()


def _serve(pipe, factory):
    mesh.NEVER, compute = PATIENCE, Compute()
    served = factory(compute, contextlib.ExitStack())
    while True:
        method, args = pickle.loads(pipe.recv_bytes())
        try:
            value = getattr(served, method)(*args)
            answer = compute.run(value) if inspect.iscoroutine(value) else value, None
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = None, error
        pipe.send_bytes(pickle.dumps(answer))


@contextlib.contextmanager
def forking():
    """Yield a Spawn whose processes end with the block."""
    started = []

    def spawn(*place):
        started.append(Forked(*place))
        return started[-1]

    try:
        yield spawn
    finally:
        for remote in started:
            remote.kill()


def in_place_of_ray(monkeypatch, spawn):
    """Have runs start their processes with this Spawn, and start no Ray."""

    @contextlib.contextmanager
    def open_cluster(settings, _, choose, *__):
        yield choose(settings), spawn

    monkeypatch.setattr("burnish.language.plan.open_cluster", open_cluster)
