"""This module holds the video learner, which samples, scores and backpropagates in one pass."""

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
from burnish.core.protocols import State, Weights
from burnish.core.records import Metrics, Task
from burnish.core.seeds import derive_seed
from burnish.data.tasks import Row
from burnish.diffusion.config import BackpropSettings, DiffusionConfig
from burnish.diffusion.model import VideoModel
from burnish.diffusion.rewards import find_reward
from burnish.diffusion.tasks import open_media, write_clip
from burnish.diffusion.wan import Condition
from burnish.kernels.device import is_out_of_memory, seeded
from burnish.kernels.plan import Plan
from burnish.kernels.shards import local
from burnish.learner.optimiser import Optimiser, Part
from burnish.parallel.mesh import Mesh, Stranded
from burnish.runtime.threads import Compute, Stop


@dataclass(frozen=True)
class Draw:
    """A Draw is one video to generate: a task, and the seed of its noise."""

    number: int
    row: Row
    seed: int
    clip: Path | None = None  # where an evaluation writes the video


class VideoLearner:
    """A VideoLearner raises a differentiable reward by gradient ascent. Without `training`, it only evaluates."""

    def __init__(
        self, config: DiffusionConfig, plan: Plan, training: bool, mesh: Mesh, compute: Compute, stop: Stop
    ) -> None:
        built_in, reward = find_reward(config.reward)
        self._reward = mesh.agreed(reward) if built_in else reward
        self.model = VideoModel(config, plan, mesh)
        self._loss, self._micro_batch = config.loss, config.learner.micro_batch
        self._optim = config.optim.over(config.steps)
        self._compute, self._stop, self._mesh = compute, stop, mesh
        self._optimiser = Optimiser({"": Part(self.model.trained)} if training else {}, self._optim, mesh, config.seed)
        self._rewards: list[float] = []
        self.steps = self.updates = 0

    async def step(self, samples: Sequence[Draw]) -> Metrics:
        return await self._compute(self._step, samples)

    async def call(self, method: str, *args: Any) -> Any:
        """Run the named method on the compute thread."""
        return await self._compute(getattr(self, method), *args)

    def weights(self) -> Weights:
        return {name: weight.detach() for name, weight in self.model.weights.items()}

    def state_dict(self) -> State:
        return {**self.plain_state(), **self._optimiser.tensors()}

    def plain_state(self) -> State:
        return {"steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        self.steps = state["steps"]
        for name, tensor in self._optimiser.tensors().items():
            local(tensor).copy_(local(state[name]))

    def rewards(self) -> list[float]:
        """Return the reward of each draw of the last step."""
        return self._rewards

    def evaluate(self, draws: Sequence[Draw]) -> list[float]:
        rewards: dict[int, float] = {}
        with torch.no_grad(), self._within_memory():
            for batch, is_real in self._microbatches(draws):
                tasks, videos, _ = self._sample(batch, None)
                rewards |= self._mesh.agreed(partial(self._write_and_score, batch if is_real else [], tasks, videos))
        self.model.release()
        return self._gather(rewards, draws)

    @torch.enable_grad()
    def backward(self, draws: Sequence[Draw]) -> Metrics:
        """Add the loss's gradient to the weights. The loss is divided by the number of draws, scored or not."""
        rewards: dict[int, float] = {}
        distances: dict[int, float] = {}
        for batch, is_real in self._microbatches(draws):
            with torch.autograd.graph.save_on_cpu() if self.model.offload else contextlib.nullcontext():
                tasks, videos, distance = self._sample(batch, self._loss)
            to_score = batch if is_real else []
            scores, gradient = self._mesh.agreed(partial(self._reward_gradient, to_score, tasks, videos))
            anchor_weight = self._loss.anchor if is_real else 0.0
            loss = anchor_weight * distance.sum() - (videos * gradient).sum()
            (loss / len(draws)).backward()
            if is_real:
                numbers = [draw.number for draw in batch]
                rewards.update(zip(numbers, scores, strict=True))
                distances.update(zip(numbers, distance.tolist(), strict=True))
        self._rewards, anchor = self._gather(rewards, draws), fmean(self._gather(distances, draws))
        mean_reward = sum(reward for reward in self._rewards if not math.isnan(reward)) / len(draws)
        return {"loss": self._loss.anchor * anchor - mean_reward} | ({"anchor": anchor} if self._loss.anchor else {})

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
            error_class = Stranded if self._mesh.sharded else BurnishError
            raise error_class(
                "A pass ran out of memory. Lower learner.micro_batch, loss.grad_steps or the video's size or frames, "
                "or set learner.recompute or cluster.offload."
            ) from None

    def _microbatches(self, draws: Sequence[Draw]) -> Iterator[tuple[Sequence[Draw], bool]]:
        """Yield this rank's micro-batches and whether each is real. A rank with no draws left runs a dummy pass."""
        at_once = self._micro_batch * self._mesh.dp_size
        for start in range(0, len(draws), at_once):
            if any(self._mesh.all_gather(self._stop.signal is not None)):
                raise Interrupted
            batch = draws[start : start + at_once][self._mesh.dp_rank :: self._mesh.dp_size]
            yield batch or draws[:1], bool(batch)

    def _sample(self, draws: Sequence[Draw], loss: BackpropSettings | None) -> tuple[list[Task], Tensor, Tensor]:
        tasks, pictures = self._mesh.agreed(partial(self._load_inputs, draws))
        return tasks, *self.model.sample([task["prompt"] for task in tasks], pictures, [d.seed for d in draws], loss)

    def _load_inputs(self, draws: Sequence[Draw]) -> tuple[list[Task], Condition]:
        model, tasks, first_frames = self.model, [], []
        for draw in draws:
            first, reference = open_media(draw.row, model.video, model.family.needs_image)
            tasks.append(type(draw.row.task)(draw.row.task))
            if reference is not None:
                tasks[-1]["reference"] = reference.to(model.device)
            if first is not None:
                first_frames.append(first)
        return tasks, model.condition(first_frames)

    def _write_and_score(self, draws: Sequence[Draw], tasks: list[Task], videos: Tensor) -> dict[int, float]:
        for draw, video in zip(draws, videos, strict=False):
            if draw.clip is not None:
                write_clip(video, draw.clip)
        scores = self._score(draws, tasks, videos).tolist() if draws else []
        return {draw.number: score for draw, score in zip(draws, scores, strict=True)}

    def _reward_gradient(self, draws: Sequence[Draw], tasks: list[Task], videos: Tensor) -> tuple[list[float], Tensor]:
        """Return the rewards and their gradient at the videos. A separate backward keeps a NaN to its own video."""
        videos, gradient = videos.detach().requires_grad_(), None
        scores = self._score(draws, tasks, videos.clone()) if draws else videos.new_zeros(0)
        if not (scored := ~scores.isnan()).any():
            return scores.tolist(), torch.zeros_like(videos)
        if scores.requires_grad:
            (gradient,) = _call_user(draws, torch.autograd.grad, scores[scored].sum(), videos, allow_unused=True)
        if gradient is None:
            raise BurnishError(
                "The reward has no gradient with respect to the videos, so nothing can be learned. Compute it from "
                "them in torch, with no detach, no_grad, item, NumPy or PIL on the way. To freeze a model, use "
                "requires_grad_(False)."
            )
        gradient = gradient.where(scored.to(gradient.device).view(-1, 1, 1, 1, 1), 0)
        for draw, video_gradient in zip(draws, gradient, strict=True):
            if not video_gradient.isfinite().all():
                raise BurnishError(
                    f"The reward's gradient is not finite for {draw.row.place}, though its value is. Look for a root, "
                    "a logarithm or a division at 0, and add a small number there."
                )
        return scores.tolist(), gradient

    def _score(self, draws: Sequence[Draw], tasks: list[Task], videos: Tensor) -> Tensor:
        if not videos.isfinite().all():
            raise BurnishError(f"The video for {draws[0].row.place} is not finite. Lower optim.lr, or use fp32.")
        with seeded(derive_seed(draws[0].seed, "reward")):  # The reward may crop or add noise at random.
            scores = _call_user(draws, self._reward, videos, tasks)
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

    def _gather(self, values: dict[int, float], draws: Sequence[Draw]) -> list[float]:
        """Gather every rank's values, and return them in the order of `draws`."""
        whole = {number: value for part in self._mesh.all_gather(values) for number, value in part.items()}
        return [whole[draw.number] for draw in draws]


def _call_user(draws: Sequence[Draw], function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    try:
        return function(*args, **keywords)
    except Exception as error:
        if isinstance(error, BurnishError) or is_out_of_memory(error):
            raise
        raise BurnishError(
            f"The reward raised {kind_and_place(error)} for {' or '.join(d.row.place for d in draws):.200}: "
            f"{first_line(error)}. Mend it, or have it give NaN for a video that it cannot score."
        ) from error
