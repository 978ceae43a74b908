"""Where a reply ends, whichever sampler drew it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from burnish.core.records import Call, StopReason


@dataclass(frozen=True)
class Stops:
    ids: Collection[int]
    detokenise: Callable[[list[int]], str]

    def reason(self, call: Call) -> StopReason | None:
        """Why the reply ends at its newest token, if it does."""
        if call.sampled_ids[-1] in self.ids:
            return "token"
        if stops := call.sampling.stop:
            # A token holds at least one byte; the spare one takes the oddities of decoding a fragment's start.
            tail = self.detokenise(call.sampled_ids[-max(len(stop.encode()) for stop in stops) - 1 :])
            if any(stop in tail for stop in stops) and any(s in self.detokenise(call.sampled_ids) for s in stops):
                return "string"
        return "length" if len(call.sampled_ids) >= call.sampling.max_tokens else None
