"""A LangGraph item as a keyed entry: the address is its key, the value its metadata, and the value's words its text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from secure_memory._base import clock, inputs
from secure_memory.errors import NotFound, OnHold
from secure_memory.integrations.wire.calls import AnyMemory
from secure_memory.records import Entry

_PREFIX, _WRITER = "langgraph:", "langgraph"
# Renewing is a write and a deletion, too much for every read.
_SHARE_OF_TTL_BEFORE_RENEWAL = 0.1


@dataclass(frozen=True, slots=True)
class Stored:
    entry: Entry
    namespace: tuple[str, ...]
    key: str
    value: dict[str, Any]
    created_at: datetime


def key_for(namespace: tuple[str, ...], key: str) -> str:
    """Keys are never masked, so an address stays as it is even where it looks like a card number."""
    address = json.dumps([*namespace, key], ensure_ascii=False, separators=(",", ":"))
    return inputs.check_id(_PREFIX + address, "namespace with its key")


def read(memory: AnyMemory, key: str | None = None) -> list[Stored]:
    """The current items by namespace, oldest first. The person's other entries are passed over."""
    found = filter(None, map(_as_stored, memory.entries(key=key, kind="fact")))
    return sorted(found, key=lambda stored: (stored.namespace, stored.created_at))


def _as_stored(entry: Entry) -> Stored | None:
    if not entry.key or not entry.key.startswith(_PREFIX) or "value" not in entry.metadata:
        return None
    *namespace, key = json.loads(entry.key.removeprefix(_PREFIX))
    # A correction has a new text and the old metadata. What was found wrong must not be served on.
    value = {"text": entry.text} if entry.corrects else entry.metadata["value"]
    return Stored(entry, tuple(namespace), key, value, clock.from_micros(entry.metadata["created_at"]))


def _text_of(value: dict[str, Any]) -> str:
    """All of a value, since the policy's checks and the search for mentions read an entry's text."""
    return "\n".join(_lines("", value)).strip() or "{}"


def _lines(label: str, value: Any) -> Iterator[str]:
    if not isinstance(value, dict | list):
        yield f"{label}{value}"
        return
    if label:
        yield label
    for name, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
        yield from _lines(name and f"{name}: ", item)


def write(memory: AnyMemory, key: str, value: dict[str, Any], ttl: timedelta | None, *, is_indexed: bool) -> None:
    """The new version comes first and the old ones go afterwards, so that a crash loses neither."""
    earlier = memory.entries(key=key, history=True)
    current = next((old for old in earlier if old.valid_until is None and "created_at" in old.metadata), None)
    metadata = {
        "value": value,
        "created_at": current.metadata["created_at"] if current else clock.to_micros(clock.now()),
        "ttl_seconds": ttl and ttl.total_seconds(),
        "is_indexed": is_indexed,
    }
    new = memory.remember(_text_of(value), key=key, metadata=metadata, by=_WRITER, ttl=ttl)
    try:
        for old in earlier:
            with suppress(NotFound):
                memory.forget(entry_id=old.id)
    except OnHold:
        # What must be kept would be current again once the new version has expired. This ends it for good.
        if ttl:
            just_before = new.valid_from - timedelta(microseconds=1)
            memory.remember("Replaced.", key=key, valid_from=just_before, valid_until=new.valid_from)


def delete(memory: AnyMemory, key: str) -> None:
    with suppress(NotFound):
        memory.forget(key=key)


def renew(memory: AnyMemory, entry: Entry) -> None:
    """Start an item's time to live again. The copy is valid from the same time, so it cannot displace a newer value."""
    # A copy of a correction would bring back the old value in its metadata.
    if entry.corrects or not (seconds := entry.metadata["ttl_seconds"]):
        return
    ttl = timedelta(seconds=seconds)
    if clock.now() - entry.stored_at < ttl * _SHARE_OF_TTL_BEFORE_RENEWAL:
        return
    copy = memory.remember(
        entry.text, key=entry.key, valid_from=entry.valid_from, metadata=entry.metadata, by=entry.by, ttl=ttl
    )
    try:
        with suppress(OnHold):
            memory.forget(entry_id=entry.id)
    except NotFound:
        # It was deleted, overwritten or renewed since it was read, and the copy must not bring it back.
        with suppress(NotFound):
            memory.forget(entry_id=copy.id)
