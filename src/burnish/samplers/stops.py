"""Every sampler ends its replies by the rule in this module."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from burnish.core.records import Call, StopReason


@dataclass(frozen=True)
class Stops:
    """A Stops ends a reply at one of the stop `ids`, at a stop string, or at the limit on its tokens."""

    ids: Collection[int]
    detokenise: Callable[[list[int]], str]

    def reason(self, call: Call) -> StopReason | None:
        """Return why the reply ends at its newest token, or None if it goes on."""
        if call.sampled_ids[-1] in self.ids:
            return "token"
        if stops := call.sampling.stop:
            # A token holds at least one byte. One more token is read, since the first of a fragment may decode oddly.
            tail = self.detokenise(call.sampled_ids[-max(len(stop.encode()) for stop in stops) - 1 :])
            if any(stop in tail for stop in stops) and any(s in self.detokenise(call.sampled_ids) for s in stops):
                return "string"
        return "length" if len(call.sampled_ids) >= call.sampling.max_tokens else None
