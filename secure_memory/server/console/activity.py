"""Events counted over time, for the chart and its table."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from secure_memory._base import clock


@dataclass(frozen=True, slots=True)
class Period:
    title: str
    unit: str
    step: timedelta
    bars: int
    label_form: str


PERIODS = {
    "day": Period("24 hours", "hour", timedelta(hours=1), 24, "%H:%M"),
    "month": Period("30 days", "day", timedelta(days=1), 30, "%d %b"),
    "year": Period("52 weeks", "week", timedelta(weeks=1), 52, "%d %b"),
}


@dataclass(slots=True)
class Bar:
    label: str
    allowed: int = 0
    refused: int = 0


class Activity:
    def __init__(self, name: str, now: datetime) -> None:
        self.name, self.period = name, PERIODS[name]
        # The first day of the calendar is a Monday, so hours, days and weeks all begin where people expect.
        last = now - (now.replace(tzinfo=None) - datetime.min) % self.period.step  # noqa: DTZ901
        self._starts = [last - self.period.step * back for back in reversed(range(self.period.bars))]
        self.bars = [Bar(start.strftime(self.period.label_form)) for start in self._starts]
        self.actions, self.credentials = Counter[str](), Counter[str]()

    def count(self, newest_first: Iterable[dict[str, Any]]) -> bool:
        """Return whether the events reached back beyond the period."""
        starts = [*map(clock.to_text, self._starts)]
        # A day's margin, since a clock that was set back leaves times out of order.
        long_before = clock.to_text(self._starts[0] - timedelta(days=1))
        for event in newest_first:
            if event["time"] < long_before:
                return True
            if place := bisect_right(starts, event["time"]):
                bar, is_allowed = self.bars[place - 1], event["outcome"] == "ok"
                bar.allowed += is_allowed
                bar.refused += not is_allowed
                self.actions[event["action"]] += 1
                self.credentials[event["credential"]] += 1
        return False

    @property
    def busiest(self) -> Bar:
        return max(self.bars, key=lambda bar: bar.allowed + bar.refused)

    @property
    def grid_step(self) -> int:
        """The smallest round number of which four reach the highest bar."""
        highest = self.busiest.allowed + self.busiest.refused
        return next(step for power in range(12) for base in (1, 2, 5) if 4 * (step := int(base * 10**power)) >= highest)
