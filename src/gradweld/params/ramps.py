"""A rate's way from where it stands: down to 0, or onto another schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gradweld import schedules


class Ramp(NamedTuple):
    # The rate from which it starts, after `start` updates.
    rate: float
    start: int
    length: int
    # Whether it leads to 0, and not to the schedule.
    cools: bool

    @classmethod
    def onto(cls, schedule: Callable[[int], float], rate: float, start: int) -> Ramp | None:
        """As long as the schedule's warm-up, but over by the time that the schedule ends."""
        if not isinstance(schedule, schedules.Schedule):
            return None
        length, end = schedules.warmup_of(schedule), schedules.total_of(schedule)
        if end is not None and schedule(end) == 0:
            length = min(length, end - start)
        return cls(rate, start, length, False) if length > 0 else None

    def around(self, schedule: Callable[[int], float]) -> schedules.Schedule:
        end = self.start + self.length
        if self.cools:
            return schedules.warmup_stable_decay(self.rate, 0, end, self.length)
        total = max(schedules.last_change(schedule) or 0, end)
        line = {"value": self.rate, "after": self.start, "length": self.length, "total": total}
        return schedules.Schedule("joined", _joined, {"schedule": schedule, **line}, None)


def _joined(
    n: int, schedule: Callable[[int], float], value: float, after: int, length: int, total: int
) -> float:
    share = max(n - after + 1, 0) / (length + 1)
    return schedule(n) if share >= 1 else value + share * (schedule(n) - value)
