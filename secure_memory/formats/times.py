"""Times as files spell them. Nothing is guessed: a spelling has one reading or is refused."""

import re
from datetime import UTC, datetime, timedelta, timezone

from secure_memory._base import clock, inputs
from secure_memory.errors import InvalidInput

_ADVICE = "Write it as 2026-12-25T14:30:00Z."
# `fromisoformat` alone takes any character before the hour, and so reads 2026-03-01+02:00 as two o'clock.
_ISO = re.compile(r"\d{4}(-\d\d-|\d\d|-?W\d\d-?)\d\d?([T ]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)?(Z|[+-]\d\d(:?[0-5]\d)?)?)?")
_NUMBER = re.compile(r"\d{9,19}(\.\d+)?")
_CLOCK = re.compile(
    r"""(?:(?<=\d)t|(?<![\d:]))(?P<hour>\d\d?)
        (?: :(?P<minute>\d\d) (?: :(?P<second>\d\d) (?:[.,](?P<fraction>\d+))? )? (?!\d) | (?=\ ?[ap]\.?m\b) )
        (?:\ ?(?P<half>[ap])\.?m\b\.?)?
        (?:\ ?(?:gmt|utc)?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?(?!\d)
            (?:\ utc|\ ?\([a-z ]+\)|\[[\w/+-]+\])?
          |\ ?(?P<zone>z|utc?|gmt|[emp][sd]t|cdt|ces?t)\b)?""",
    re.VERBOSE,
)
# CST, IST and BST each name several zones, and so are missing.
_ZONE_HOURS = {"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "cet": 1, "cest": 2}
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_FILLER = re.compile(r"\b(at|on|of|(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?)\b|(?<=\d)(st|nd|rd|th)\b")
_DATE_PART = re.compile(r"[0-9]+|[a-z]+|[^ ,./-]")
# From 1979 to 2286. In so narrow a range the size tells the unit, and 20260301 or a duration is no time.
_EPOCH_SECONDS = (3 * 10**8, 10**10)
_MAX_CHARS = 100


def read_time(value: object) -> datetime:
    """Read a string or a Unix time. Without a zone it is UTC. Raises InvalidInput, which never quotes the value."""
    try:
        if isinstance(value, str) and len(value) <= _MAX_CHARS:
            moment = _from_text(" ".join(value.split()))
        elif isinstance(value, int | float):
            moment = _from_epoch(value)
        else:
            raise ValueError
    except InvalidInput:
        raise
    except ValueError:
        raise InvalidInput(f"The time cannot be read. {_ADVICE}") from None
    return inputs.check_time(moment if moment.tzinfo else moment.replace(tzinfo=UTC), "at")


def seconds_of(value: object) -> float | None:
    """For putting messages in order. A time that cannot be read is refused later, where its line is known."""
    try:
        return read_time(value).timestamp() if value else None
    except InvalidInput:
        return None


def _from_epoch(count: float) -> datetime:
    least, most = _EPOCH_SECONDS
    for per_second in (1, 10**3, 10**6, 10**9):
        if least * per_second <= count < most * per_second:
            whole, fraction = divmod(count, 1)
            return clock.from_micros(int(whole) * 10**6 // per_second + round(fraction * 10**6 / per_second))
    raise ValueError


def _from_text(text: str) -> datetime:
    if _ISO.fullmatch(text):
        return datetime.fromisoformat(text)
    if _NUMBER.fullmatch(text):
        return _from_epoch(float(text) if "." in text else int(text))
    text = text.lower()
    time = _CLOCK.search(text)
    if not time:
        return datetime(*_date(text), tzinfo=UTC)
    year, month, day = _date(f"{text[: time.start()]} {text[time.end() :]}")
    hour = int(time["hour"])
    if time["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if time["half"] == "p" else 0)
    if time["sign"]:
        offset = timedelta(hours=int(time["hours"]), minutes=int(time["minutes"] or 0)) * int(time["sign"] + "1")
    else:
        offset = timedelta(hours=_ZONE_HOURS.get(time["zone"], 0))
    micros = int((time["fraction"] or "")[:6].ljust(6, "0"))
    return datetime(
        year, month, day, hour, int(time["minute"] or 0), int(time["second"] or 0), micros, timezone(offset)
    )


def _date(text: str) -> tuple[int, int, int]:
    first, second, third = parts = _DATE_PART.findall(_FILLER.sub(" ", text))
    if len(first) == 4 and first.isdigit():
        year, month, day = parts
    elif len(third) != 4:
        raise ValueError
    elif first in _MONTHS or (second not in _MONTHS and int(second) > 12):
        month, day, year = parts
    elif second in _MONTHS or int(first) > 12 or int(first) == int(second):
        day, month, year = parts
    else:
        raise InvalidInput(f"The date is ambiguous: day and month could be either way round. {_ADVICE}")
    if len(day) > 2 or (month not in _MONTHS and len(month) > 2):
        raise ValueError
    return int(year), _MONTHS.get(month) or int(month), int(day)
