"""A tenant's audit log in the control database. Each event's row holds the tree nodes that it completes."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from secure_memory._core.control.database import Sql
from secure_memory.crypto.sealing import NotAuthentic
from secure_memory.errors import ControlDamaged
from secure_memory.verify import events, merkle

_FIELDS = {"action", "credential", "detail", "outcome", "purpose", "sealed", "time"}
_PAGE_BYTES, _PAGE_EVENTS = 4 * 2**20, 2000
# A log's size, its last hash, and the nodes that end at each of its newest sizes.
_Tip = tuple[int, str, dict[int, list[bytes]]]


class Log:
    def __init__(self, sql: Sql, tenant_id: str) -> None:
        self._sql, self._tenant = sql, tenant_id

    def head(self) -> tuple[int, str]:
        """The log's size, and the hash of its last event."""
        query = "SELECT seq, CAST(hashes AS BLOB) FROM events WHERE tenant = ? ORDER BY seq DESC LIMIT 1"
        last = self._sql.execute(query, (self._tenant,)).fetchone()
        return (last[0] + 1, last[1][: merkle.HASH_BYTES].hex()) if last else (0, events.NO_PREVIOUS)

    @property
    def size(self) -> int:
        return self.head()[0]

    def append(self, event: events.Event, audit_key: bytes | None = None, private: object = None) -> int:
        # The jobs of one commit append in turn, so each finds the head and the newest nodes where the last left them.
        tip: _Tip = self._sql.memo.get(self._tenant) or (*self.head(), {})
        seq, previous, recent = tip

        def subtree(level: int, end: int) -> bytes:
            return recent[end][level] if end in recent else self.subtree(level, end)

        if audit_key:
            event.sealed = events.seal_private(audit_key, seq, private)
            self._sql.execute("INSERT INTO event_links VALUES (?, ?, ?)", (self._tenant, events.link(audit_key), seq))
        line = event.line(seq, previous)
        nodes = recent[seq + 1] = merkle.completed_by(seq, merkle.leaf_hash(line), subtree)
        self._sql.execute("INSERT INTO events VALUES (?, ?, ?, ?)", (self._tenant, seq, b"".join(nodes), line))
        self._sql.memo[self._tenant] = seq + 1, nodes[0].hex(), recent
        return seq

    def subtree(self, level: int, end: int) -> bytes:
        query = "SELECT CAST(hashes AS BLOB) FROM events WHERE tenant = ? AND seq = ?"
        row = self._sql.execute(query, (self._tenant, end - 1)).fetchone()
        node: bytes = row[0][level * merkle.HASH_BYTES :][: merkle.HASH_BYTES] if row else b""
        if len(node) != merkle.HASH_BYTES:
            raise ControlDamaged(f"Event {end - 1} of the audit log is missing or damaged.")
        return node

    def root(self, size: int) -> bytes:
        return merkle.root(size, self.subtree)

    def page(self, start: int, stop: int) -> list[bytes]:
        """The first few megabytes of the lines in a range, so that no reader holds the database for long."""
        query = "SELECT seq, CAST(line AS BLOB) FROM events WHERE tenant = ? AND seq >= ? AND seq < ? ORDER BY seq"
        lines: list[bytes] = []
        room = _PAGE_BYTES
        for seq, line in self._sql.execute(query, (self._tenant, start, min(stop, start + _PAGE_EVENTS))):
            if seq != start + len(lines) or room < 0:
                break
            lines.append(line)
            room -= len(line)
        if start < stop and not lines:
            raise ControlDamaged(f"Event {start} of the audit log is missing.")
        return lines

    def since(self, time: str) -> range:
        """The events from a time on, unless the clock has been set back across it."""
        every = range(self.size)
        return every[bisect_left(every, time, key=lambda seq: parse_event(self.page(seq, seq + 1)[0], seq)["time"]) :]

    def about(self, audit_key: bytes, span: range | None = None) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each event of one store, with its opened private part."""
        query = """SELECT e.seq, e.line FROM event_links l CROSS JOIN events e ON e.tenant = l.tenant
            AND e.seq = l.seq WHERE l.tenant = ? AND l.link = ? AND l.seq >= ? AND l.seq < ? ORDER BY l.seq"""
        span = range(2**62) if span is None else span
        for seq, line in self._sql.execute(query, (self._tenant, events.link(audit_key), span.start, span.stop)):
            event = parse_event(line, seq)
            try:
                yield event, events.open_private(audit_key, seq, event["sealed"])
            except (NotAuthentic, ValueError, TypeError):
                raise ControlDamaged(f"Event {seq} was edited.") from None

    def unlink(self, audit_key: bytes) -> None:
        self._sql.execute(
            "DELETE FROM event_links WHERE tenant = ? AND link = ?", (self._tenant, events.link(audit_key))
        )

    def unlink_some(self) -> bool:
        """For a removed tenant. Return whether any links were left."""
        some = "SELECT link, seq FROM event_links WHERE tenant = ? LIMIT 10000"
        delete = f"DELETE FROM event_links WHERE tenant = ? AND (link, seq) IN ({some})"
        return bool(self._sql.execute(delete, (self._tenant, self._tenant)).rowcount)

    def note_receipt(self, receipt_id: str, seq: int) -> None:
        self._sql.execute("INSERT INTO receipts VALUES (?, ?) ON CONFLICT DO NOTHING", (receipt_id, seq))

    def event_of(self, receipt_id: str) -> int:
        for (seq,) in self._sql.execute("SELECT seq FROM receipts WHERE id = ?", (receipt_id,)).fetchall():
            return int(seq)
        raise ControlDamaged("A receipt's row is missing.")


def parse_event(line: bytes, seq: int) -> dict[str, Any]:
    with suppress(ValueError):
        event = orjson.loads(line)
        if isinstance(event, dict) and event.keys() >= _FIELDS and isinstance(event["detail"], dict):
            return event
    raise ControlDamaged(f"Event {seq} was edited.")
