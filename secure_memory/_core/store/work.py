"""One transaction on a store: what it changed, and the journal record that repeats the change."""

import json
import os
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgpack

from secure_memory._core.store import schema
from secure_memory._core.store.reader import AMONG, Caches, Clearance, Conditions, Reader, Row
from secure_memory.errors import NewerFormat
from secure_memory.verify.events import to_ranges

# Ids begin anew above this after each restore, so that none is handed out twice.
_INSTANCE_SHIFT = 36


def commitment(table: str, row: Row) -> bytes:
    """Salted, so that the log says nothing about a row once the row is gone. Empty columns do not count."""
    columns = [(name, row[name]) for name in sorted(row) if row[name] is not None and name != "salt"]
    return sha256(row["salt"] + msgpack.packb((table, columns))).digest()


def gone_id(table: str, public_id: str) -> int:
    return int.from_bytes(sha256(f"{table} {public_id}".encode()).digest()[:5])


class Work(Reader):
    """Changes take effect inside the open transaction, so a record is known to apply before it is journalled."""

    def __init__(
        self, connection: Any, caches: Caches, clearance: Clearance, conditions: Conditions, instances: int
    ) -> None:
        super().__init__(connection, caches, clearance, conditions)
        self._conditions, self._instances = conditions, instances
        version, *state = connection.execute("SELECT * FROM state").fetchone()
        if version > schema.VERSION:
            raise NewerFormat("The store was written by a newer version.")
        if version < schema.VERSION:
            for statement in (*schema.LATER_TABLES, f"UPDATE state SET version = {schema.VERSION}"):
                connection.execute(statement)
        self.position, next_item, self.forgets, self.removals, self.revisions = state
        self.next_item: int = max(next_item, instances - 1 << _INSTANCE_SHIFT)
        self._forgets_before = self.forgets
        self._steps: list[tuple[str, list[str] | None, list[Any]]] = []
        self._written: list[tuple[int, bytes]] = []
        self._deleted: list[int] = []
        self.has_dropped = False
        # Set by an operation that finds work for the background, which no write has announced.
        self.is_behind = False

    @property
    def has_changes(self) -> bool:
        return bool(self._steps) or self.forgets != self._forgets_before

    def following(self, clearance: Clearance) -> "Work":
        """Another operation's work in the same transaction, after this one's."""
        return Work(self._connection, self._caches, clearance, self._conditions, self._instances)

    def insert(self, table: str, rows: Sequence[Row]) -> list[int]:
        """Add items, giving each row its `id` and `salt`."""
        for row in rows:
            row["id"], row["salt"] = self.next_item, os.urandom(16)
            self.next_item += 1
        self.put(table, rows)
        return [row["id"] for row in rows]

    def update(self, table: str, item: int, **changes: Any) -> None:
        cursor = self._connection.execute(f"SELECT * FROM {table} WHERE id = ?", (item,))
        row = {column[0]: value for column, value in zip(cursor.description, cursor.fetchone(), strict=True)}
        self.put(table, [row | changes | {"salt": os.urandom(16)}])

    def put(self, table: str, rows: Sequence[Row]) -> None:
        """Write whole rows that all have the same columns, in the same order."""
        if rows:
            self._step(table, list(rows[0]), [tuple(row.values()) for row in rows])
        if table in schema.ITEM_TABLES.values():
            self._written += [(row["id"], commitment(table, row)) for row in rows]

    def delete(self, items_by_layer: dict[str, list[int]], why: str | None = None) -> None:
        """With `why`, a short hash of each message's and entry's id stays, so that a trace can tell what happened."""
        links = {*items_by_layer.get("links", ()), *self._links_of(items_by_layer.get("entries", ()))}
        for layer, items in (items_by_layer | {"links": sorted(links)}).items():
            if items:
                if why and (column := {"archive": "message_id", "entries": "entry_id"}.get(layer)):
                    table = schema.ITEM_TABLES[layer]
                    ids = self._connection.execute(
                        f"SELECT {column} FROM {table} WHERE id {AMONG}", (json.dumps(items),)
                    )
                    self.put("gone", [{"id": gone_id(table, public_id), "why": why} for (public_id,) in ids])
                is_searched = schema.ITEM_TABLES[layer] in schema.SEARCHED_TABLES
                for table in (schema.ITEM_TABLES[layer], *schema.CACHE_TABLES * is_searched):
                    self._step(table, None, items)
                self._deleted += items

    def delete_rows(self, cache_table: str, items: list[int]) -> None:
        self._step(cache_table, None, items)

    def for_the_log(self) -> dict[str, Any]:
        parts = {"put": self._written, "deleted": to_ranges(self._deleted), "read": to_ranges(self._released)}
        return {name: part for name, part in parts.items() if part}

    def finish(self) -> bytes:
        """Advance the store's position, and return the journal record for the new one."""
        self.save_state(self.position + 1)
        return bytes(msgpack.packb([schema.VERSION, self.next_item, self.forgets, self._steps]))

    def replay(self, record: bytes) -> None:
        version, *change = msgpack.unpackb(record)
        if version > schema.VERSION:
            raise NewerFormat("A journal record was written by a newer version.")
        self.next_item, self.forgets, steps = change
        for step in steps:
            self._apply(*step)
        self.save_state(self.position + 1)

    def save_state(self, position: int) -> None:
        self.position = position
        state = (schema.VERSION, position, self.next_item, self.forgets, self.removals, self.revisions)
        columns = "version, position, next_item, forgets, removals, revisions"
        self._connection.execute(f"UPDATE state SET ({columns}) = (?, ?, ?, ?, ?, ?)", state)

    def _step(self, table: str, columns: list[str] | None, values: list[Any]) -> None:
        self._apply(table, columns, values)
        self._steps.append((table, columns, values))

    def _apply(self, table: str, columns: list[str] | None, values: list[Any]) -> None:
        self.revisions += table in (*schema.DERIVED_TABLES, "links")
        if columns is None:
            self._connection.execute(f"DELETE FROM {table} WHERE id {AMONG}", (json.dumps(values),))
            self.removals += table in schema.CACHE_TABLES
        else:
            marks = ",".join("?" * len(columns))
            self._connection.executemany(
                f"INSERT OR REPLACE INTO {table} ({','.join(columns)}) VALUES ({marks})", values
            )
