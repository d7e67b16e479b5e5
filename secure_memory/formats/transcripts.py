"""The transcripts of Claude Code and OpenClaw: typed lines, some of which wrap a message."""

import json
import os
import sqlite3
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from secure_memory._base import inputs
from secure_memory.errors import LimitExceeded, UnreadableFile
from secure_memory.formats import blobs
from secure_memory.formats.chat import SESSION_KEYS, Record, first, time_of, word
from secure_memory.formats.naming import Found, Namer, Notice, Reading, digest, id_in
from secure_memory.formats.survey import TURN_TYPES, Fate, Queued, Survey, is_queued_command
from secure_memory.formats.text import error_at

_EVENT_TYPES = ("file-history-snapshot", "queue-operation", "api-request-blob")
_MAX_ROW_BYTES = 4 * inputs.MAX_MESSAGE_BYTES
_IS_TABLE = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'transcript_events' AND rootpage > 0"
_EVENTS = """
SELECT session_id, CAST(coalesce(event_json, event_zstd, '') AS BLOB) FROM transcript_events ORDER BY session_id, seq
"""


def shows_transcript(record: Record) -> bool:
    """Whether only a transcript has such a line. Both hosts keep gaining types of line, so few are named."""
    kind = word(record, "type")
    if kind in TURN_TYPES:
        return isinstance(record.get("message"), dict)
    return (
        kind in _EVENT_TYPES
        or "leafUuid" in record
        or (kind == "session" and "id" in record)
        or is_queued_command(record)
    )


class Transcript:
    def __init__(self, namer: Namer, reading: Reading, events: Iterable[tuple[int, Record, object]]) -> None:
        self._namer, self._reading, self._survey = namer, reading, Survey(events)
        # Queued prompts must not move the positions by which turns without an id are known.
        self._queue_namer = Namer(namer.name, namer.path)
        self._header_session: object = None

    def read(self, record: Record, place: int, line: int, session: object = None) -> Found | None:
        """The whole line is the message's `raw`, so that its links and flags are kept."""
        kind = word(record, "type")
        if kind == "session":
            self._header_session = first(record, ("id",))
        session = first(record, SESSION_KEYS, self._header_session) if session is None else session
        queue, tree = self._survey.queues[str(session)], self._survey.trees[str(session)]
        if (queued := queue.entered.get(place)) and queued.start and queued.fate is not Fate.DELIVERED:
            return self._queued(record, queued, line, session)
        # Other types of line replay or wrap a message that is no turn.
        if place in queue.echoes or not (kind in TURN_TYPES or is_queued_command(record)):
            self._reading.counts[Notice.EVENTS] += 1
            return None
        inner, name = record.get("message" if kind in TURN_TYPES else "attachment"), first(record, ("uuid", "id"))
        if not isinstance(inner, dict):
            raise error_at(self._namer.name, line, "This line has neither a `role` nor an object as its `message`.")
        namer = self._namer
        if kind not in TURN_TYPES:
            namer, name = self._queue_namer, name or f"attached-{digest(record, line)}"
        at, is_abandoned = time_of(record, time_of(inner)), str(name) in tree.abandoned
        found = namer.found(record, session=session, id=name, at=at, line=line, is_abandoned=is_abandoned)
        queued = queue.delivered.get(place)
        return replace(found, queued_id=id_in(found.session, queued.id)) if queued else found

    def _queued(self, record: Record, queued: Queued, line: int, session: object) -> Found | None:
        is_gone = queued.fate is Fate.GONE
        if queued.fate is not Fate.TAKEN and not self._reading.takes_queued:
            self._reading.counts[Notice.EVENTS if is_gone else Notice.QUEUED] += 1
            return None
        at = time_of(record)
        found = self._queue_namer.found(record, session=session, id=queued.id, at=at, line=line, is_abandoned=is_gone)
        return replace(found, queued_id=found.message.id) if is_gone else found


def read_database(
    path: Path, size: int, namer: Namer, reading: Reading | None, report: Callable[[int], None]
) -> Generator[Found, None, bool]:
    """Read OpenClaw's SQLite file, also while it runs, and return whether it was one. Rows count as lines.

    Without a `reading`, the rows are only unpacked, which checks their size.
    """
    path = path.resolve()
    log = Path(f"{path}-wal")
    size += log.stat().st_size if log.is_file() else 0
    # On a read-only medium SQLite cannot make its helper files, and nobody can be writing.
    mode = "ro" if log.exists() or os.access(path.parent, os.W_OK) else "ro&immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True)) as sql:
            sql.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_ROW_BYTES)
            sql.execute("PRAGMA trusted_schema = OFF")
            # A view could compute rows for ever.
            if not sql.execute(_IS_TABLE).fetchone():
                return False
            [rows] = sql.execute("SELECT count(*) FROM transcript_events").fetchone()
            if reading is None:
                deque(_rows(sql, namer.name, size), maxlen=0)
                return True
            transcript = Transcript(namer, reading, _events(sql, namer.name, size))
            for line, event, session in _events(sql, namer.name, size):
                report(size * line // max(rows, line))
                if found := transcript.read(event, line, line, session):
                    yield found
    except sqlite3.Error as error:
        # SQLite's own text may quote data.
        cause = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
        raise UnreadableFile(f"{namer.name}: The SQLite file cannot be read ({cause}).") from None
    return True


def _rows(sql: sqlite3.Connection, name: str, size: int) -> Iterator[tuple[int, bytearray, object]]:
    expanded = 0
    for line, (session, payload) in enumerate(sql.execute(_EVENTS), 1):
        data = _unpacked(payload, f"{name}, line {line}")
        expanded += len(data)
        blobs.check_expansion(name, size, expanded)
        yield line, data, session


def _events(sql: sqlite3.Connection, name: str, size: int) -> Iterator[tuple[int, Record, object]]:
    return ((line, _event(data, name, line), session) for line, data, session in _rows(sql, name, size))


def _unpacked(payload: bytes, name: str) -> bytearray:
    data = bytearray()
    for piece, _ in blobs.decompressed(blobs.Blob(name, len(payload), lambda: iter([(payload, 0)]))).pieces():
        data += piece
        if len(data) > _MAX_ROW_BYTES:
            raise LimitExceeded(f"{name}: The message is larger than {inputs.MAX_MESSAGE_BYTES} bytes.")
    return data


def _event(data: bytearray, name: str, line: int) -> Record:
    try:
        event: Record = json.loads(data)
    except (ValueError, RecursionError):
        event = {}
    if not word(event, "type"):
        raise error_at(name, line, "This row of `transcript_events` is not a JSON object with a `type`.")
    return event
