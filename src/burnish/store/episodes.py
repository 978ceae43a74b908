"""An episode as one line of JSON, and back."""

from dataclasses import asdict, replace
from typing import Any

from burnish.core.plain import as_json
from burnish.core.records import Call, Episode, Group, Sampling


def encode_groups(groups: list[Group]) -> list[dict[str, Any]]:
    return [_encode(episode) for group in groups for episode in group.episodes + group.left_out]


def decode_episode(row: dict[str, Any]) -> Episode:
    calls: list[Call] = []
    for stored in row["calls"]:
        sampling = Sampling(**stored["sampling"] | {"stop": tuple(stored["sampling"]["stop"])})
        parent = None if stored["parent"] is None else calls[stored["parent"]]
        calls.append(Call(**stored | {"sampling": sampling, "parent": parent}))
    return replace(Episode(**row), calls=calls)


def _encode(episode: Episode) -> dict[str, Any]:
    calls = [
        vars(call) | {"sampling": asdict(call.sampling), "parent": call.parent and episode.calls.index(call.parent)}
        for call in episode.calls
    ]
    theirs = {name: as_json(getattr(episode, name)) for name in ("task", "messages", "branches")}
    return vars(episode) | theirs | {"calls": calls}
