"""The values that go into and come out of a person's memory."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

Layer = Literal["archive", "entries"]
EntryKind = Literal["fact", "decision", "commitment", "preference", "lesson", "person", "project"]
AnchorKind = Literal["rule", "todo", "decision", "progress"]
Importance = Literal["high", "medium", "low"]
# Called during long work with the amount done and the total.
Progress = Callable[[int, int], None]


@dataclass(frozen=True, slots=True)
class Source:
    """Where an imported message stood. Lines count from 1."""

    file: str
    line: int


@dataclass(frozen=True, slots=True)
class NewMessage:
    """A message to store, with what `add` takes beside it."""

    raw: dict[str, Any]
    id: str | None = None
    at: datetime | None = None
    source: Source | None = None
    importance: Importance | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """An archived message. `raw` equals what was sent; `at` is when it was said."""

    id: str
    session: str
    raw: dict[str, Any]
    at: datetime
    stored_at: datetime
    source: Source | None
    importance: Importance
    score: float
    kind: str
    special_category: bool


@dataclass(frozen=True, slots=True)
class Added:
    """`ids` has one id for each message sent; `skipped` counts those that were already there."""

    ids: list[str]
    stored: int
    skipped: int


@dataclass(frozen=True, slots=True)
class Imported:
    """`messages` counts all that was newly stored, `entries` included; `skipped` what was already there.

    `notices` say what was left out or changed, and hold no content.
    """

    messages: int
    skipped: int
    entries: int
    notices: list[str]


@dataclass(frozen=True, slots=True)
class Session:
    id: str
    messages: int
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True, slots=True)
class Entry:
    """Something remembered. A keyed entry is valid until the next one with its key begins.

    A `derived` entry quotes its message. It, and a claim about `live_state`, is unconfirmed until confirmed.
    """

    id: str
    text: str
    kind: EntryKind
    key: str | None
    valid_from: datetime
    valid_until: datetime | None
    stored_at: datetime
    message_ids: list[str]
    metadata: dict[str, Any]
    importance: Importance
    score: float
    special_category: bool
    derived: bool
    status: Literal["confirmed", "unconfirmed", "corrected", "merged"]
    tier: Literal["core", "normal", "demoted"]
    rationale: str | None
    evidence: str | None
    by: str | None
    entities: list[str]
    live_state: bool
    expires_at: datetime | None


@dataclass(frozen=True, slots=True)
class Anchor:
    """Pinned text, for one session or, where `session` is None, for all."""

    id: str
    session: str | None
    text: str
    kind: AnchorKind
    stored_at: datetime
    status: Literal["open", "done", "superseded"] = "open"
    evidence: str | None = None
    verify: str | None = None


@dataclass(frozen=True, slots=True)
class Summary:
    session: str
    text: str
    message_ids: list[str]
    stored_at: datetime


@dataclass(frozen=True, slots=True)
class Hit:
    """A recalled message or entry. `message_ids` are the caller's ids of its source messages."""

    id: str
    layer: Layer
    text: str
    score: float
    message_ids: list[str]
    session: str | None
    at: datetime
    source: Source | None


@dataclass(frozen=True, slots=True)
class Forgotten:
    """How many items went from each layer, and the receipt where the store was re-keyed."""

    counts: dict[str, int]
    receipt_id: str | None
