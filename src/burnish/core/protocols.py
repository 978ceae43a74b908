"""The seams. The loop is generic in what it passes along: `Groups` from source to credit, `Samples` to the learner."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, Literal, Protocol, TypeVar

from burnish.core.records import Call, Metrics, Request
from burnish.core.targets import Array, Scores, Targets

Role = Literal["policy", "reference", "teacher", "critic", "student"]  # the last is the policy, beside the teacher
Score = Callable[[Role, Targets[Array]], Awaitable[Scores[Array]]]
Weights = Mapping[str, Any]  # tensors, under their stock names
State = dict[str, Any]  # each value is a tensor, or plain JSON data
Groups_co = TypeVar("Groups_co", covariant=True)
Groups_contra = TypeVar("Groups_contra", contravariant=True)
Samples_co = TypeVar("Samples_co", covariant=True)
Samples_contra = TypeVar("Samples_contra", contravariant=True)


class Stateful(Protocol):
    """Part of a checkpoint. Tensors in the state are the live ones: a checkpoint is read straight into them."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class Sampler(Protocol):
    async def sample(self, request: Request) -> Call: ...

    async def update_weights(self, weights: Weights, version: int) -> None:
        """Sample every later token from these weights."""

    async def sleep(self) -> None:
        """The learner is about to work. One that shares its device gives up its memory, and pauses until `load`."""


class Learner(Stateful, Protocol[Samples_contra]):
    updates: int  # counted as each begins, so while it stands still the weights do too

    async def step(self, samples: Samples_contra) -> Metrics:
        """Make every update that one batch feeds."""

    async def score(self, role: Role, targets: Targets[Array]) -> Scores[Array]:
        """One model's view of the targets, with no gradient."""

    def weights(self) -> Weights: ...


class Source(Stateful, Protocol[Groups_co]):
    async def take(self, step: int) -> Groups_co: ...

    async def publish(self, learner: Learner[Any], version: int) -> None: ...


class Credit(Stateful, Protocol[Groups_contra, Samples_co]):
    async def __call__(self, groups: Groups_contra, score: Score) -> Samples_co: ...


class Stateless:
    """A source or a credit that leaves nothing in a checkpoint."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


class OnDemand(Mapping[str, Any]):
    """Each tensor is read whenever it is asked for, and is not kept."""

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
