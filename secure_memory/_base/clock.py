"""The one source of the current time, and the forms in which times are stored."""

from datetime import UTC, datetime, timedelta, timezone

DAY_MICROS = 86_400 * 10**6
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def now() -> datetime:
    return datetime.now(UTC)


def to_micros(moment: datetime) -> int:
    return (moment - _UNIX_EPOCH) // _MICROSECOND


def from_micros(micros: int, utc_offset_seconds: int = 0) -> datetime:
    moment = _UNIX_EPOCH + micros * _MICROSECOND
    return moment.astimezone(timezone(timedelta(seconds=utc_offset_seconds))) if utc_offset_seconds else moment


def to_text(moment: datetime) -> str:
    """RFC 3339 in UTC, of fixed width, so that text order is time order."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
