"""Entries: typed statements with their sources and their time of validity."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, get_args

from secure_memory import clock, inputs
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import InvalidInput
from secure_memory.memory import archive
from secure_memory.memory.search import index
from secure_memory.records import Entry, EntryKind
from secure_memory.store.work import Row, Work

# A keyed entry ends where the next with its key begins, whatever the order in which they arrived.
_WITH_END = """
SELECT * FROM (
    SELECT e.*, (
        SELECT min(ends) FROM (
            SELECT e.valid_until AS ends UNION ALL
            SELECT min(n.valid_from) FROM entries n WHERE n.key = e.key AND (n.valid_from, n.id) > (e.valid_from, e.id)
        )
    ) AS ends FROM entries e
)
"""
_VALID = "valid_from <= :moment AND (ends IS NULL OR ends > :moment)"


@dataclass(frozen=True, slots=True)
class Prepared:
    row: Row
    search_row: Row
    message_ids: list[str]


def prepare(
    text: str,
    kind: str,
    key: str | None,
    valid_from: datetime | None,
    valid_until: datetime | None,
    message_ids: object,
    metadata: dict[str, Any] | None,
) -> Prepared:
    now = clock.now()
    start = now if valid_from is None else inputs.check_time(valid_from, "valid_from")
    if valid_until is not None and inputs.check_time(valid_until, "valid_until") <= start:
        raise InvalidInput("`valid_until` must come after `valid_from`.")
    if not isinstance(metadata, dict | None):
        raise InvalidInput("The metadata must be a JSON object.")
    body = {"text": inputs.check_text(text, "entry"), "metadata": metadata or {}}
    row = {
        "entry_id": new_id(),
        "kind": inputs.check_choice(kind, "kind", get_args(EntryKind)),
        "key": None if key is None else inputs.check_id(key, "key"),
        "valid_from": clock.to_micros(start),
        "valid_until": valid_until and clock.to_micros(valid_until),
        "stored_at": clock.to_micros(now),
        "body": inputs.encode_object(body, "entry"),
    }
    sources = [inputs.check_id(source, "message id") for source in inputs.check_list(message_ids, "message_ids")]
    return Prepared(row, index.row_for_entry(row, body), sources)


def remember(work: Work, prepared: Prepared) -> Entry:
    row = prepared.row | {"sources": json.dumps(archive.items_of(work, prepared.message_ids))}
    items = work.insert("entries", [row])
    index.save(work, items, [prepared.search_row])
    return _entry(work, work.select(f"{_WITH_END} WHERE id = ?", items)[0])


def listed(work: Work, key: str | None, kind: str | None, moment: int | None) -> list[Entry]:
    """The entries valid at a moment, or without one all of them."""
    wanted = {"key = :key": key, "kind = :kind": kind, _VALID: moment}
    conditions = " AND ".join([condition for condition, value in wanted.items() if value is not None] or ["1"])
    parameters = {"key": key, "kind": kind, "moment": moment}
    rows = work.select(f"{_WITH_END} WHERE {conditions} ORDER BY valid_from, id", parameters)
    work.release(row["id"] for row in rows)
    return [_entry(work, row) for row in rows]


def valid_by_item(work: Work, item: int, moment: int) -> Entry | None:
    for row in work.select(f"{_WITH_END} WHERE id = :item AND {_VALID}", {"item": item, "moment": moment}):
        work.release([item])
        return _entry(work, row)
    return None


def _entry(work: Work, row: Row) -> Entry:
    body = inputs.decode_object(row["body"])
    return Entry(
        id=row["entry_id"],
        text=body["text"],
        kind=row["kind"],
        key=row["key"],
        valid_from=clock.from_micros(row["valid_from"]),
        valid_until=None if row["ends"] is None else clock.from_micros(row["ends"]),
        stored_at=clock.from_micros(row["stored_at"]),
        message_ids=archive.ids_of(work, row["sources"]),
        metadata=body["metadata"],
    )
