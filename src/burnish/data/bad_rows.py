"""The rows that cannot be used. They stop a run before it starts, or with data.skip_bad_rows are counted by cause."""

import logging
import re
from collections import Counter

from burnish.core.errors import BadTask, BurnishError, UnwantedRow

log = logging.getLogger("burnish")
MOST_COUNTED = 1000  # when the run will be refused anyway
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'?|"[^"]*"?|\[.*|\{.*|\s*\(.*|\d+""")


class Doubtful(BadTask):
    """A line of a table that may or may not be a task. `row` is the task that runs of format 1 took it for, if any."""

    def __init__(self, message: str, row: object = None) -> None:
        super().__init__(message)
        self.row = row


class BadRows:
    def __init__(self, source: str, skip: bool | None = None, can_skip: bool = True) -> None:
        self._source, self._skip, self._can_skip = source, bool(skip), can_skip
        self.causes: Counter[str] = Counter()
        self._places: dict[str, str] = {}  # the first of each cause
        self._first, self._faults = "", 0  # of those that are not left out at the data's own wish

    def add(self, place: str, error: BurnishError, usable: int) -> None:
        """Count a row. `usable` rows have come before it."""
        cause = _PARTICULARS.sub("", re.split(r"\.(?: |$)|; ", str(error))[0]).strip(" ,:")
        cause = " ".join(cause.split())[:100]
        self.causes[cause] += 1
        self._places.setdefault(cause, place)
        if not isinstance(error, UnwantedRow):
            self._first, self._faults = self._first or f"{place}: {error}", self._faults + 1
            if self._faults == MOST_COUNTED and not self._skip:
                self._refuse(f"At least {MOST_COUNTED:,} rows", usable)

    def settle(self, usable: int) -> None:
        """Refuse, or say what was left out, now that every row has been seen."""
        total = usable + self.causes.total()
        if self._faults and not (self._skip and usable):
            self._refuse(f"{self._faults:,} of {total:,} rows", usable)
        if self.causes:
            counts = (
                f"{count:,} as {cause} (first {self._places[cause]})" for cause, count in self.causes.most_common(8)
            )
            if not usable:
                raise BurnishError(f"Every row of {self._source} is left out: {'; '.join(counts)}. Give it others.")
            log.warning(
                "%d of the %d rows of %s are left out: %s.", self.causes.total(), total, self._source, "; ".join(counts)
            )

    def _refuse(self, how_many: str, usable: int) -> None:
        """If no row is usable, the fault is in the settings, and leaving rows out would mend nothing."""
        offer = " To leave them out, set data.skip_bad_rows = true." * self._can_skip
        raise BurnishError(self._first + (f" {how_many} cannot be used.{offer}" if usable else "")) from None
