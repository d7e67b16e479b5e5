"""Lengths of time as a policy writes them, counted by the calendar."""

import calendar
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from dateutil.relativedelta import relativedelta

_MONTHS = {"month": 1, "year": 12}
_DAYS = {"second": 1 / 86_400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1, "business day": 7 / 5, "week": 7}
_PERIOD = re.compile(rf"([0-9]{{1,6}}) ?({'|'.join([*_DAYS, *_MONTHS])})s?")
_LONGEST_DAYS = 200 * 366


@dataclass(frozen=True, slots=True)
class Period:
    count: int
    unit: str

    @classmethod
    def parse(cls, text: object) -> "Period":
        match = _PERIOD.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if not match:
            raise ValueError('a period is a number with a unit, such as "30 days", "1 month" or "5 years"')
        period = cls(int(match[1]), match[2])
        if not 0 < period.mean_days <= _LONGEST_DAYS:
            raise ValueError("a period must be above zero and at most 200 years")
        return period

    def __str__(self) -> str:
        return f"{self.count} {self.unit}{'' if self.count == 1 else 's'}"

    @property
    def mean_days(self) -> float:
        """For comparing periods; deadlines use `after`."""
        return self.count * (_MONTHS[self.unit] * 365.25 / 12 if self.unit in _MONTHS else _DAYS[self.unit])

    def then(self, more: "Period", start: datetime) -> datetime:
        """The end of this period and another. Three months from 31 January end on 30 April, not on the 28th."""
        if self.unit == more.unit:
            return Period(self.count + more.count, self.unit).after(start)
        return more.after(self.after(start))

    def after(self, start: datetime) -> datetime:
        """A month later is the same day of the next month, or that month's last day."""
        if self.unit != "business day":
            return start + relativedelta(None, None, **{f"{self.unit}s": self.count})
        for _ in range(self.count):
            start += timedelta(days={calendar.FRIDAY: 3, calendar.SATURDAY: 2}.get(start.weekday(), 1))
        return start
