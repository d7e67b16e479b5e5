"""A table of people's requests, as a ticketing system or a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from secure_memory._base.text import read_text
from secure_memory.errors import LimitExceeded, UnreadableFile

_NEEDED, _OPTIONAL = ("reference", "user", "kind", "received_at"), ("purpose", "note")
_MOST_BYTES, _MOST_REQUESTS, _MOST_TITLE_ROWS = 16 * 2**20, 10_000, 20
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")


class RequestRow(NamedTuple):
    line: int
    reference: str
    user: str
    kind: str
    received_at: datetime
    purpose: str | None
    note: str | None


def read_requests(path: Path) -> list[RequestRow]:
    """Raises UnreadableFile, which names the line and the column but no value."""
    text, requests = read_text(path, "file", most_bytes=_MOST_BYTES, to_lf=True), list[RequestRow]()
    rows, header = _after_header(text, path)
    for line, cells in rows:
        if len(requests) == _MOST_REQUESTS:
            raise LimitExceeded(f"{path} has more than {_MOST_REQUESTS:,} requests. Split it.")
        try:
            if any(cells[len(header) :]):
                raise ValueError("It has more cells than the header. Put a value with a separator in quotes.")
            if any(cells) and [*map(_column, cells)] != header:
                requests.append(_request(line, dict(zip(header, cells, strict=False))))
        except ValueError as cause:
            raise UnreadableFile(f"{path}, line {line}: {cause}") from None
    return requests


def _after_header(text: str, path: Path) -> tuple[Iterator[tuple[int, list[str]]], list[str]]:
    """The separator is the one with which a row near the top names the columns."""
    top = text.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS]
    for number, line in enumerate(top, 1):
        for separator in ",;\t|":
            header = [_column(cell) for cell in line.split(separator)]
            if set(header) >= set(_NEEDED):
                if any(header.count(name) > 1 for name in (*_NEEDED, *_OPTIONAL)):
                    raise UnreadableFile(f"{path}, line {number}: Two columns have the same name.")
                return _rows(text[len("\n".join(top[:number])) + 1 :], separator, number, path), header
    raise UnreadableFile(f"{path} has no header with the columns {', '.join(_NEEDED)}.")


def _rows(text: str, separator: str, lines_before: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((lines_before + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    except csv.Error as error:
        raise UnreadableFile(f"{path}, line {lines_before + reader.line_num}: This is no CSV: {error}.") from None


def _column(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.casefold()))


def _request(line: int, cells: dict[str, str]) -> RequestRow:
    for name in _NEEDED:
        if not cells.get(name):
            raise ValueError(f"`{name}` is empty.")
        if _ROUNDED_NUMBER.fullmatch(cells[name]):
            raise ValueError(f"A spreadsheet has rounded `{name}`. Format that column as text, and fill it again.")
    try:
        received = datetime.fromisoformat(cells["received_at"])
    except ValueError:
        raise ValueError("Write `received_at` as 2027-02-01, or as 2027-02-01T09:30+01:00.") from None
    received = received.replace(tzinfo=received.tzinfo or UTC)
    purpose, note = (cells.get(name) or None for name in _OPTIONAL)
    return RequestRow(line, cells["reference"], cells["user"], cells["kind"].casefold(), received, purpose, note)
