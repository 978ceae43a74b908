"""The learner samples, scores and backpropagates in one pass, so all that it is given is what to draw."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError, Interrupted, first_line, kind_and_place
from burnish.core.protocols import Role, State, Weights
from burnish.core.records import Metrics, Task
from burnish.core.seeds import derive_seed
from burnish.core.targets import Array, Scores, Targets
from burnish.data.tasks import Row
from burnish.diffusion.clips import write_clip
from burnish.diffusion.family import Condition
from burnish.diffusion.model import VideoModel
from burnish.diffusion.rewards import Reward
from burnish.diffusion.settings import BackpropSettings
from burnish.diffusion.tasks import open_media
from burnish.kernels.device import is_out_of_memory, seeded
from burnish.kernels.shards import local
from burnish.learner.optimiser import Optimiser, Part
from burnish.learner.settings import OptimSettings
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh, Stranded
from burnish.runtime.threads import Compute, Stop


@dataclass(frozen=True)
class Draw:
    number: int
    row: Row
    seed: int  # of its noise
    clip: Path | None = None  # where an evaluation writes the video


class VideoLearner:
    def __init__(
        self,
        model: VideoModel,
        reward: Reward,
        loss: BackpropSettings,
        optim: OptimSettings | None,
        *,
        micro_batch: int,
        compute: Compute,
        stop: Stop,
        mesh: Mesh = SINGLE_PROCESS,
    ) -> None:
        """With no `optim` it only evaluates."""
        self.model, self._reward, self._loss, self._optim = model, reward, loss, optim or OptimSettings()
        self._micro_batch, self._compute, self._stop, self._mesh = micro_batch, compute, stop, mesh
        self._optimiser = Optimiser({"": Part(model.trained)} if optim else {}, self._optim, mesh)
        self._rewards: list[float] = []
        self.steps = self.updates = 0

    async def step(self, samples: Sequence[Draw]) -> Metrics:
        return await self._compute(self._step, samples)

    async def score(self, role: Role, targets: Targets[Array]) -> Scores[Array]:
        raise TypeError("A video model has no tokens to score.")

    async def call(self, method: str, *args: Any) -> Any:
        return await self._compute(getattr(self, method), *args)

    def weights(self) -> Weights:
        return {name: weight.detach() for name, weight in self.model.weights.items()}

    def state_dict(self) -> State:
        return {"steps": self.steps, **self._optimiser.tensors()}

    def load_state_dict(self, state: State) -> None:
        self.steps = state["steps"]
        for name, tensor in self._optimiser.tensors().items():
            local(tensor).copy_(local(state[name]))

    def rewards(self) -> list[float]:
        """Of each draw of the last step."""
        return self._rewards

    def evaluate(self, draws: Sequence[Draw]) -> list[float]:
        rewards: dict[int, float] = {}
        with torch.no_grad(), self._within_memory():
            for own, counts in self._passes(draws):
                tasks, videos, _ = self._sample(own, None)
                rewards |= self._mesh.agreed(partial(self._keep, own if counts else [], tasks, videos))
        self.model.release()
        return self._collected(rewards, draws)

    @torch.enable_grad()
    def backward(self, draws: Sequence[Draw]) -> Metrics:
        """Give the weights the loss's gradient. Its divisor is the whole batch, scored or not."""
        rewards: dict[int, float] = {}
        distances: dict[int, float] = {}
        for own, counts in self._passes(draws):
            with torch.autograd.graph.save_on_cpu() if self.model.offload else contextlib.nullcontext():
                tasks, videos, distance = self._sample(own, self._loss)
            scores, slope = self._mesh.agreed(partial(self._slope, own if counts else [], tasks, videos))
            loss = self._loss.anchor * counts * distance.sum() - (videos * slope).sum()
            (loss / len(draws)).backward()
            numbers = [draw.number for draw in own] * counts
            rewards.update(zip(numbers, scores, strict=True))
            distances.update(zip(numbers, distance.tolist() * counts, strict=True))
        self._rewards, anchor = self._collected(rewards, draws), fmean(self._collected(distances, draws))
        earned = sum(reward for reward in self._rewards if not math.isnan(reward)) / len(draws)
        return {"loss": self._loss.anchor * anchor - earned} | ({"anchor": anchor} if self._loss.anchor else {})

    def _step(self, draws: Sequence[Draw]) -> Metrics:
        rate = self._optim.rate(self.steps)
        try:
            with self._within_memory():
                metrics = self.backward(draws) | {"grad_norm": self._optimiser.clip(), "lr": rate}
            self.model.release()
            self.updates += 1
            self._optimiser.update(rate)
        finally:
            self.model.release()
            self._optimiser.drop_gradient()
        self.steps += 1
        return metrics

    @contextlib.contextmanager
    def _within_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise (Stranded if self._mesh.sharded else BurnishError)(
                "A pass ran out of memory. Lower learner.micro_batch, loss.grad_steps or the video's size or frames, "
                "or set learner.recompute or cluster.offload."
            ) from None

    def _passes(self, draws: Sequence[Draw]) -> Iterator[tuple[Sequence[Draw], bool]]:
        """This rank's micro-batches, and whether each counts: a rank with none left must still make the pass."""
        at_once = self._micro_batch * self._mesh.dp_size
        for start in range(0, len(draws), at_once):
            if any(self._mesh.all_gather(self._stop.signal is not None)):
                raise Interrupted
            own = draws[start : start + at_once][self._mesh.dp_rank :: self._mesh.dp_size]
            yield own or draws[:1], bool(own)

    def _sample(self, draws: Sequence[Draw], loss: BackpropSettings | None) -> tuple[list[Task], Tensor, Tensor]:
        tasks, pictures = self._mesh.agreed(partial(self._open, draws))
        return tasks, *self.model.sample([task["prompt"] for task in tasks], pictures, [d.seed for d in draws], loss)

    def _open(self, draws: Sequence[Draw]) -> tuple[list[Task], Condition]:
        model, tasks, firsts = self.model, [], []
        for draw in draws:
            first, reference = open_media(draw.row, model.video, model.family.needs_image)
            tasks.append(type(draw.row.task)(draw.row.task))
            if reference is not None:
                tasks[-1]["reference"] = reference.to(model.device)
            firsts += [] if first is None else [first]
        return tasks, model.condition(firsts)

    def _keep(self, draws: Sequence[Draw], tasks: list[Task], videos: Tensor) -> dict[int, float]:
        for draw, video in zip(draws, videos, strict=False):
            if draw.clip is not None:
                write_clip(video, draw.clip)
        scores = self._score(draws, tasks, videos).tolist() if draws else []
        return {draw.number: score for draw, score in zip(draws, scores, strict=True)}

    def _slope(self, draws: Sequence[Draw], tasks: list[Task], videos: Tensor) -> tuple[list[float], Tensor]:
        """The rewards, and their gradient at the videos. Taking that apart keeps one video's NaN from the others."""
        videos, slope = videos.detach().requires_grad_(), None
        scores = self._score(draws, tasks, videos.clone()) if draws else videos.new_zeros(0)
        if not (scored := ~scores.isnan()).any():
            return scores.tolist(), torch.zeros_like(videos)
        if scores.requires_grad:
            (slope,) = _as_user(draws, torch.autograd.grad, scores[scored].sum(), videos, allow_unused=True)
        if slope is None:
            raise BurnishError(
                "The reward has no gradient with respect to the videos, so nothing can be learned. Compute it from "
                "them in torch, with no detach, no_grad, item, NumPy or PIL on the way. To freeze a model, use "
                "requires_grad_(False)."
            )
        slope = slope.where(scored.to(slope.device).view(-1, 1, 1, 1, 1), 0)
        for draw, own in zip(draws, slope, strict=True):
            if not own.isfinite().all():
                raise BurnishError(
                    f"The reward's gradient is not finite for {draw.row.place}, though its value is. Look for a root, "
                    "a logarithm or a division at 0, and add a small number there."
                )
        return scores.tolist(), slope

    def _score(self, draws: Sequence[Draw], tasks: list[Task], videos: Tensor) -> Tensor:
        if not videos.isfinite().all():
            raise BurnishError(f"The video for {draws[0].row.place} is not finite. Lower optim.lr, or use fp32.")
        with seeded(derive_seed(draws[0].seed, "reward")):  # it may crop or add noise at random
            scores = _as_user(draws, self._reward, videos, tasks)
        if not (torch.is_tensor(scores) and scores.shape == (len(videos),)):
            given = f"a tensor of shape {list(scores.shape)}" if torch.is_tensor(scores) else f"{scores!r:.60}"
            raise BurnishError(
                f"The reward gave {given} for videos of shape {list(videos.shape)}. Make it give a tensor with one "
                f"number for each video, of shape [{len(videos)}]."
            )
        if scores.isinf().any():
            place = draws[int(scores.isinf().int().argmax())].row.place
            raise BurnishError(f"The reward is infinite for {place}. Bound it, or give NaN if it cannot be scored.")
        return scores.float()

    def _collected(self, own: dict[int, float], draws: Sequence[Draw]) -> list[float]:
        whole = {number: value for part in self._mesh.all_gather(own) for number, value in part.items()}
        return [whole[draw.number] for draw in draws]


def _as_user(draws: Sequence[Draw], function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    try:
        return function(*args, **keywords)
    except Exception as error:
        if isinstance(error, BurnishError) or is_out_of_memory(error):
            raise
        raise BurnishError(
            f"The reward raised {kind_and_place(error)} for {' or '.join(d.row.place for d in draws):.200}: "
            f"{first_line(error)}. Mend it, or have it give NaN for a video that it cannot score."
        ) from error
