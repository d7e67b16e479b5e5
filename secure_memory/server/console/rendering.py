"""Templates, and the forms in which they show values. Everything that they print is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from fastapi import Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from secure_memory._base import clock
from secure_memory._base.logs import log
from secure_memory._base.text import counted, judged
from secure_memory.errors import VaultError
from secure_memory.language import reading as text
from secure_memory.server.served_vault import loggable

ROWS_A_PAGE = 50
_ONE_OF = {"archive": "message", "entries": "entry", "anchors": "anchor", "summaries": "summary", "links": "link"}


@dataclass(frozen=True, slots=True)
class Slice:
    """One page of a list. Pages count from 1."""

    rows: Sequence[Any]
    number: int
    pages: int

    @classmethod
    def of(cls, rows: Sequence[Any], number: int) -> "Slice":
        pages = max(1, -(-len(rows) // ROWS_A_PAGE))
        number = min(max(1, number), pages)
        return cls(rows[(number - 1) * ROWS_A_PAGE :][:ROWS_A_PAGE], number, pages)


def render(template: str, status: int = 200, **context: Any) -> Response:
    html = _templates.get_template(template).render(now=clock.now(), **context)
    # A message may hold half a character, which has no UTF-8 form.
    return HTMLResponse(html.encode(errors="backslashreplace"), status)


def logged(error: VaultError) -> VaultError:
    """An error that a page shows never reaches the middleware, which logs the others."""
    (log.error if error.http_status >= 500 else log.info)("console.error", **loggable(error))
    return error


def _day(moment: datetime) -> str:
    """In its own time zone, by whose calendar a deadline was counted."""
    return f"{moment.day} {moment:%b %Y}"


def _moment(value: datetime | str, form: str = "%H:%M") -> str:
    moment = (datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone(UTC)
    return f"{_day(moment)}, {moment.strftime(form)}"


def _layers(counts: dict[str, int]) -> str:
    return ", ".join(counted(number, _ONE_OF.get(layer, layer)) for layer, number in counts.items() if number)


_templates = Environment(
    loader=PackageLoader("secure_memory.server.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "day": _day,
    "moment": _moment,
    "counted": counted,
    "judged": judged,
    "layers": _layers,
    "number": "{:,}".format,
    "words": lambda name: name.replace("_", " ").capitalize(),
    "text_of": text.text_of,
    "speaker": lambda raw: text.speaker_of(raw) or text.role_of(raw),
}
