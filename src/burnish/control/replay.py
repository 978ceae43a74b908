"""A replay buffer."""

import torch
from torch import Tensor

from burnish.control.batch import Batch
from burnish.control.spaces import Spaces


class Replay:
    """The newest real steps, in order. All its state is tensors of a fixed size, so a checkpoint reads into them."""

    def __init__(self, capacity: int, spaces: Spaces) -> None:
        seen, actions = (capacity, spaces.observation_size), (capacity, spaces.action_size)
        self._steps = Batch(
            observation=torch.zeros(seen),
            action=torch.zeros(capacity, dtype=torch.long) if spaces.discrete else torch.zeros(actions),
            reward=torch.zeros(capacity),
            next_observation=torch.zeros(seen),
            terminated=torch.zeros(capacity, dtype=torch.bool),
            returns=torch.zeros(capacity),
        )
        self._left = torch.zeros(capacity, dtype=torch.long)  # steps to the end of the episode, this one included
        self._added, self._capacity = torch.zeros((), dtype=torch.long), capacity

    def __len__(self) -> int:
        return min(int(self._added), self._capacity)

    def add(self, episodes: Batch) -> None:
        """Padded episodes, as [episodes, time]."""
        mask = episodes["mask"]
        self.add_steps(episodes.real(), mask.flip(1).cumsum(1).flip(1)[mask])

    def add_steps(self, steps: Batch, left: Tensor) -> None:
        newest = slice(-self._capacity, None)
        places = ((self._added + torch.arange(len(left))) % self._capacity)[newest]
        for name, column in steps.columns().items():
            self._steps[name][places] = column[newest]
        self._left[places] = left[newest]
        self._added += len(left)

    def sample(self, count: int) -> Batch:
        return self._steps.take(torch.randint(len(self), (count,)))

    def windows(self, count: int, length: int) -> Batch:
        """[count, length] steps in a row, padded where the episode ends sooner."""
        first, offsets = torch.randint(len(self), (count, 1)), torch.arange(length)
        steps = self._steps.take((first + offsets) % self._capacity)
        return Batch(mask=offsets < self._left[first], **steps.columns())

    def tensors(self) -> dict[str, Tensor]:
        return self._steps.columns() | {"left": self._left, "added": self._added}
