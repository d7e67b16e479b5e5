"""One transaction on a store: what it read, what it changed, and the journal record that repeats the change."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any

import msgpack

from secure_memory._base import clock
from secure_memory._core.policy.model import UNDECLARED
from secure_memory._core.store import schema
from secure_memory.errors import Forbidden, NewerFormat
from secure_memory.verify.events import to_ranges

Row = dict[str, Any]
# Ids begin anew above this after each restore, so that none is handed out twice.
_GENERATION_SHIFT = 36
AMONG = "IN (SELECT value FROM json_each(?))"
# Of an entry, given a JSON list of messages. It is written as its index is.
DERIVED_FROM = f"derived AND json_extract(sources, '$[#-1]') {AMONG}"


def commitment(table: str, row: Row) -> bytes:
    """Salted, so that the log says nothing about a row once the row is gone. Empty columns do not count."""
    columns = [(name, row[name]) for name in sorted(row) if row[name] is not None and name != "salt"]
    return sha256(row["salt"] + msgpack.packb((table, columns))).digest()


def gone_id(table: str, public_id: str) -> int:
    return int.from_bytes(sha256(f"{table} {public_id}".encode()).digest()[:5])


class Work:
    """Changes take effect inside the open transaction, so a record is known to apply before it is journalled."""

    def __init__(self, connection: Any, cache: dict[str, Any], vault_generation: int) -> None:
        self._connection, self._vault_generation = connection, vault_generation
        self.execute = connection.execute
        self._execute_many = connection.executemany
        self.cache = cache
        # The policy for the store's purpose. The gate sets it, and checks at the commit that it still holds.
        self.rules = UNDECLARED
        # The gate sets these too: the time from which a period starts, the time that has surely been reached, and
        # whether the caller may be shown anything.
        self.now = self.reached = clock.now()
        self.may_release = True
        version, *state = self.execute("SELECT * FROM state").fetchone()
        if version > schema.VERSION:
            raise NewerFormat("The store was written by a newer version.")
        for statement in schema.LATER_TABLES * (version < schema.VERSION):
            self.execute(statement)
        self.position, next_item, self.forgets, self.removals, self.revisions = state
        self.next_item: int = max(next_item, vault_generation - 1 << _GENERATION_SHIFT)
        self._forgets_before = self.forgets
        self._steps: list[tuple[str, list[str] | None, list[Any]]] = []
        self._written: list[tuple[int, bytes]] = []
        self._deleted: list[int] = []
        self._released: list[int] = []

    @property
    def has_changes(self) -> bool:
        return bool(self._steps) or self.forgets != self._forgets_before

    def following(self) -> "Work":
        """Another operation's work in the same transaction, after this one's."""
        work = Work(self._connection, self.cache, self._vault_generation)
        work.rules, work.now, work.reached, work.may_release = self.rules, self.now, self.reached, self.may_release
        return work

    def stream(self, query: str, parameters: Sequence[Any] | Row = ()) -> Iterator[Row]:
        cursor = self.execute(query, parameters)
        names = [column[0] for column in cursor.description]
        return (dict(zip(names, values, strict=True)) for values in cursor)

    def select(self, query: str, parameters: Sequence[Any] | Row = ()) -> list[Row]:
        return list(self.stream(query, parameters))

    def release(self, items: Iterable[int]) -> None:
        """Note which items the caller will be shown."""
        self._released += items
        if self._released and not self.may_release:
            raise Forbidden("This caller may only store.")

    @property
    def has_released(self) -> bool:
        return bool(self._released)

    def insert(self, table: str, rows: Sequence[Row]) -> list[int]:
        """Add items, giving each row its `id` and `salt`."""
        for row in rows:
            row["id"], row["salt"] = self.next_item, os.urandom(16)
            self.next_item += 1
        self.put(table, rows)
        return [row["id"] for row in rows]

    def update(self, table: str, item: int, **changes: Any) -> Row:
        [row] = self.select(f"SELECT * FROM {table} WHERE id = ?", (item,))
        row |= changes | {"salt": os.urandom(16)}
        self.put(table, [row])
        return row

    def put(self, table: str, rows: Sequence[Row]) -> None:
        """Write whole rows that all have the same columns, in the same order."""
        if rows:
            self._step(table, list(rows[0]), [tuple(row.values()) for row in rows])
        if table in schema.ITEM_TABLES.values():
            self._written += [(row["id"], commitment(table, row)) for row in rows]

    def existing(self, table: str, items: Iterable[int], condition: str = "1") -> set[int]:
        query = f"SELECT id FROM {table} WHERE {condition} AND id {AMONG}"
        return {item for (item,) in self.execute(query, (json.dumps(list(items)),))}

    def with_derived(self, items: Collection[int]) -> dict[str, list[int]]:
        """Those of the items that exist, and all that was derived from them, by layer."""
        found, fresh = set(items), set(items)
        while fresh:
            among, fresh = json.dumps(list(fresh)), set()
            for table in schema.DERIVED_TABLES:
                query = f"SELECT item.id FROM {table} item, json_each(item.sources) s WHERE s.value {AMONG}"
                fresh |= {item for (item,) in self.execute(query, (among,))} - found
            found |= fresh
        found |= self._links_of(found)
        return {layer: sorted(self.existing(table, found)) for layer, table in schema.ITEM_TABLES.items()}

    def delete(self, items_by_layer: dict[str, list[int]], why: str | None = None) -> None:
        """With `why`, a short hash of each message's and entry's id stays, so that a trace can tell what happened."""
        links = {*items_by_layer.get("links", ()), *self._links_of(items_by_layer.get("entries", ()))}
        for layer, items in (items_by_layer | {"links": sorted(links)}).items():
            if items:
                if why and (column := {"archive": "message_id", "entries": "entry_id"}.get(layer)):
                    table = schema.ITEM_TABLES[layer]
                    ids = self.execute(f"SELECT {column} FROM {table} WHERE id {AMONG}", (json.dumps(items),))
                    self.put("gone", [{"id": gone_id(table, public_id), "why": why} for (public_id,) in ids])
                is_searched = schema.ITEM_TABLES[layer] in schema.SEARCHED_TABLES
                for table in (schema.ITEM_TABLES[layer], *schema.CACHE_TABLES * is_searched):
                    self._step(table, None, items)
                self._deleted += items

    def delete_rows(self, cache_table: str, items: list[int]) -> None:
        self._step(cache_table, None, items)

    def counts(self) -> dict[str, int]:
        tables = schema.ITEM_TABLES.items()
        return {layer: self.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for layer, table in tables}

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
        self.execute(f"UPDATE state SET ({columns}) = (?, ?, ?, ?, ?, ?)", state)

    def _links_of(self, entries: Collection[int]) -> set[int]:
        """A link goes with either end."""
        query, among = f"SELECT id FROM links WHERE earlier {AMONG} OR later {AMONG}", json.dumps(list(entries))
        return {item for (item,) in self.execute(query, (among, among))} if entries else set()

    def _step(self, table: str, columns: list[str] | None, values: list[Any]) -> None:
        self._apply(table, columns, values)
        self._steps.append((table, columns, values))

    def _apply(self, table: str, columns: list[str] | None, values: list[Any]) -> None:
        self.revisions += table in (*schema.DERIVED_TABLES, "links")
        if columns is None:
            self.execute(f"DELETE FROM {table} WHERE id {AMONG}", (json.dumps(values),))
            self.removals += table in schema.CACHE_TABLES
        else:
            marks = ",".join("?" * len(columns))
            self._execute_many(f"INSERT OR REPLACE INTO {table} ({','.join(columns)}) VALUES ({marks})", values)
