"""This module holds what all control learners share: their optimisers, metrics and checkpoint state."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean

from torch import Tensor, nn

from burnish.control.batch import Batch
from burnish.control.losses import Loss
from burnish.control.policies import Policy
from burnish.core.protocols import State, Weights
from burnish.core.records import Metrics
from burnish.core.seeds import derive_seed
from burnish.kernels.device import seeded
from burnish.learner.optimiser import Optimiser, Part
from burnish.learner.settings import OptimSettings
from burnish.runtime.threads import Compute


@dataclass(frozen=True)
class TrainingSetup:
    """Training holds what every control learner needs: the optimiser's settings, a seed and the compute thread."""

    optim: OptimSettings
    seed: int
    compute: Compute


class ControlLearner(ABC):
    """A ControlLearner owns everything that a control run changes, so its state is a complete checkpoint."""

    def __init__(self, training: TrainingSetup, policy: Policy, **networks: nn.Module) -> None:
        self._training, self._networks = training, nn.ModuleDict({"policy": policy, **networks})
        self._shape = asdict(policy.shape)  # stored so that a checkpoint can be exported with no environment
        self._optimisers: list[Optimiser] = []
        self._stored: Mapping[str, Tensor] = {}  # further tensors for the checkpoint, such as a replay buffer
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self.updates = self._steps_taken = 0

    async def step(self, samples: Batch) -> Metrics:
        return await self._training.compute(self._step, samples)

    def weights(self) -> Weights:
        return self._networks["policy"].state_dict()

    def state_dict(self) -> State:
        state: State = {f"weights/{name}": tensor for name, tensor in self._networks.state_dict().items()}
        for optimiser in self._optimisers:
            state |= optimiser.tensors()
        state |= {f"stored/{name}": tensor for name, tensor in self._stored.items()}
        return state | {"steps": self._steps_taken, "shape": self._shape}

    def load_state_dict(self, state: State) -> None:
        self._steps_taken = state["steps"]

    @abstractmethod
    def _learn(self, episodes: Batch) -> None:
        """Make a step's updates."""

    def _step(self, episodes: Batch) -> Metrics:
        self.updates += 1  # The count must rise before any weight changes.
        self._metrics.clear()
        self._metrics["lr"].append(self._lr)
        with seeded(derive_seed(self._training.seed, "learn", self._steps_taken)):
            self._learn(episodes)
        self._steps_taken += 1
        return {name: fmean(values) for name, values in self._metrics.items()}

    @property
    def _lr(self) -> float:
        return self._training.optim.rate(self._steps_taken)

    def _add_optimiser(self, *names: str) -> Optimiser:
        parts = {f"{name}.": Part(self._networks[name]) for name in names}
        self._optimisers.append(Optimiser(parts, self._training.optim))
        return self._optimisers[-1]

    def _update(self, loss: Loss, *optimisers: Optimiser) -> None:
        """Backpropagate the loss, step the given optimisers, and record the loss's metrics."""
        total = loss.total
        total.backward()
        squares = 0.0
        for optimiser in optimisers:
            squares += optimiser.clip() ** 2
            optimiser.update(self._lr)
            optimiser.drop_gradient()
        self._metrics["grad_norm"].append(squares**0.5)
        metrics = {"loss": total} | {f"loss/{name}": term for name, term in loss.terms.items()} | loss.metrics
        for name, value in metrics.items():
            self._metrics[name].append(value.item())
