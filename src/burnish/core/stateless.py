from burnish.core.protocols import State


class Stateless:
    """A source or a credit that leaves nothing in a checkpoint."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
