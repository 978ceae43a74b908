"""The interfaces between the parts of a run.

The loop is generic in what it passes along: `Groups` go from the source to the credit, and `Samples` to the learner.
For a language model these are a list of `Group` and a `Targets`.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, Literal, Protocol, TypeVar

from burnish.core.records import Call, Metrics, Request
from burnish.core.targets import Array, Scores, Targets

# A Role names one of a run's language models. The "student" is the policy, when it is scored beside its teacher.
Role = Literal["policy", "reference", "teacher", "critic", "student"]
Score = Callable[[Role, Targets[Array]], Awaitable[Scores[Array]]]  # runs one model over targets, with no gradient
Weights = Mapping[str, Any]  # tensors, under their stock names
State = dict[str, Any]  # each value is a tensor, or plain JSON data
Groups_co = TypeVar("Groups_co", covariant=True)
Groups_contra = TypeVar("Groups_contra", contravariant=True)
Samples_co = TypeVar("Samples_co", covariant=True)
Samples_contra = TypeVar("Samples_contra", contravariant=True)


class Stateful(Protocol):
    """A Stateful is one part of a checkpoint. Its state holds the live tensors, and a checkpoint is read into those."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class Sampler(Protocol):
    """A Sampler generates tokens: it takes token ids, and returns token ids with their log-probabilities."""

    async def sample(self, request: Request) -> Call: ...

    async def update_weights(self, weights: Weights, version: int) -> None:
        """Sample every later token from these weights."""

    async def sleep(self) -> None:
        """Free memory if the learner is on the same device. Sampling then waits until `update_weights` is called."""


class Learner(Stateful, Protocol[Samples_contra]):
    """A Learner holds the weights and the optimiser, and updates them."""

    updates: int  # This is counted as each update begins, so the weights cannot change unless it does.

    async def step(self, samples: Samples_contra) -> Metrics:
        """Make every update that one batch feeds."""

    def weights(self) -> Weights: ...


class Source(Stateful, Protocol[Groups_co]):
    """A Source provides each step's batch, by rollouts or from a data set."""

    async def take(self, step: int) -> Groups_co:
        """Return the batch for a step."""

    async def publish(self, learner: Learner[Any], version: int) -> None:
        """Give the learner's weights to whatever samples. `version` is the number of steps that they have taken."""


class Credit(Stateful, Protocol[Groups_contra, Samples_co]):
    """A Credit turns a batch into what the learner trains on, such as tokens with their advantages."""

    async def __call__(self, groups: Groups_contra) -> Samples_co: ...


class Stateless:
    """Stateless is the base of a source or a credit that leaves nothing in a checkpoint."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


class OnDemand(Mapping[str, Any]):
    """An OnDemand maps names to weights. It reads each tensor whenever it is asked for, and keeps none."""

    def __init__(self, names: Collection[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
