"""This module copies a run's metrics to TensorBoard and W&B.

Each sink works through a queue on a thread of its own, so none can hold a run up, except for a while at its end.
"""

import logging
import queue
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from burnish.core.errors import first_line, need
from burnish.core.records import Metrics
from burnish.store.settings import SinkSettings

log = logging.getLogger("burnish")
CLOSING_SECONDS = 60


class TensorBoard:
    """This sink writes TensorBoard's event files in the run folder."""

    def __init__(self, folder: Path, start: int) -> None:
        need("tensorboard", "tensorboard", "sinks.tensorboard")
        writer = need("torch.utils.tensorboard", "tensorboard", "sinks.tensorboard").SummaryWriter
        self._writer = writer(str(folder / "tensorboard"), purge_step=start + 1 if start else 0, flush_secs=10)

    def write(self, step: int, figures: Metrics) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandB:
    """This sink logs to Weights & Biases. A resumed run keeps its W&B id."""

    def __init__(self, folder: Path, project: str, settings: Mapping[str, Any]) -> None:
        wandb, id_file = need("wandb", "wandb", "sinks.wandb"), folder / "wandb" / "id"
        if not id_file.is_file():
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(uuid.uuid4().hex)
        entity, _, name = project.rpartition("/")
        quiet = wandb.Settings(silent=True, console="off")
        own = {"id": id_file.read_text(), "resume": "allow", "reinit": "create_new", "dir": folder, "settings": quiet}
        self._run = wandb.init(entity=entity or None, project=name, name=folder.name, config=settings, **own)
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resume may.

    def write(self, step: int, figures: Metrics) -> None:
        self._run.log({"step": step, **figures})

    def close(self, failed: bool) -> None:
        self._run.finish(int(failed))


class Sinks:
    """This context manager runs the chosen sinks, and sends each step's metrics to all of them."""

    def __init__(self, chosen: SinkSettings, folder: Path, start: int, settings: Mapping[str, Any]) -> None:
        self._threads: list[_SinkThread] = []
        if chosen.tensorboard:
            self._threads.append(_SinkThread("TensorBoard", lambda: TensorBoard(folder, start)))
        if project := chosen.wandb:
            self._threads.append(_SinkThread("W&B", lambda: WandB(folder, project, settings)))

    def write(self, figures: Metrics, prefix: str = "") -> None:
        named = {prefix + name: value for name, value in figures.items() if name != "step"}
        for thread in self._threads:
            thread.jobs.put((int(figures["step"]), named))

    def __enter__(self) -> "Sinks":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for thread in self._threads:
            thread.jobs.put(kind is not None)
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)
            if thread.is_alive():
                log.warning("%s has not answered for %d s, and may lack the last steps.", thread.name, CLOSING_SECONDS)


class _SinkThread(threading.Thread):
    def __init__(self, name: str, opener: Callable[[], TensorBoard | WandB]) -> None:
        super().__init__(name=name, daemon=True)
        self.jobs: queue.SimpleQueue[tuple[int, Metrics] | bool] = queue.SimpleQueue()
        self._open = opener

    def run(self) -> None:
        try:
            sink = self._open()
            while not isinstance(job := self.jobs.get(), bool):
                sink.write(*job)
            sink.close(job)  # The last job is a bool, which says whether the run failed.
        except Exception as error:
            log.warning("%s failed, and the run goes on without it: %s.", self.name, first_line(error))
