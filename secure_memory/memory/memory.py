"""The handle through which an agent uses one person's memory."""

import os
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, get_args

from secure_memory import clock, inputs
from secure_memory.errors import InvalidInput
from secure_memory.files import StrPath
from secure_memory.gate.gate import Gate, Handle
from secure_memory.memory import anchors, archive, entries, forgetting, importing, notes
from secure_memory.memory.search import recall
from secure_memory.records import (
    Added,
    Anchor,
    AnchorKind,
    Entry,
    EntryKind,
    Forgotten,
    Hit,
    Importance,
    Imported,
    Layer,
    Message,
    NewMessage,
    Progress,
    Session,
)


class Memory:
    """One person's memory for one purpose; get it from `Vault.memory`. Threads may share it.

    Every call is checked and logged. A write is durable when it returns, and every later read sees it.
    Once the person is erased, every call raises Erased.
    """

    def __init__(self, gate: Gate, handle: Handle) -> None:
        self._gate, self._handle = gate, handle

    @property
    def binding(self) -> str | None:
        """A random id of the store that this handle has met. Pass it to `Vault.memory` to continue the handle."""
        return self._handle.store_id

    def add(
        self,
        session: str,
        message: dict[str, Any],
        *,
        id: str | None = None,
        at: datetime | None = None,
        importance: Importance | None = None,
    ) -> str:
        """Archive a message and return its id. `at` is when it was said.

        A repeat of an id with the same session and content is skipped; any other raises MessageConflict.
        """
        return self.add_many(session, [NewMessage(message, id, at, None, importance)]).ids[0]

    def add_many(self, session: str, messages: Iterable[dict[str, Any] | NewMessage]) -> Added:
        """Archive all of the messages or none. Wrap one in NewMessage to give its id or time."""
        inputs.check_id(session, "session id")
        given = inputs.check_list(messages, "messages")
        batch = archive.prepare_batch(session, (m if isinstance(m, NewMessage) else NewMessage(m) for m in given))
        return self._gate.access(self._handle, "message.add", lambda work: archive.add(work, batch))

    def import_files(self, *paths: StrPath, progress: Progress | None = None) -> Imported:
        """Import files, zips or folders. Nothing is stored unless all can be read; a repeat adds only what is new."""
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise InvalidInput("Each file must be a path.")
        return importing.import_files(self._gate, self._handle, [Path(path) for path in paths], progress)

    def export_notes(self, directory: StrPath) -> int:
        """Write the current entries as Markdown, unencrypted, into a new or empty directory, and return how many."""
        if not isinstance(directory, str | os.PathLike):
            raise InvalidInput("The directory must be a path.")
        return notes.export(self._gate, self._handle, Path(directory))

    def messages(self, session: str, *, after: str | None = None, limit: int | None = None) -> list[Message]:
        """A session's messages in the order stored, from the one following the id `after`."""
        inputs.check_id(session, "session id")
        after = None if after is None else inputs.check_id(after, "message id")
        limit = None if limit is None else inputs.check_count(limit, "limit")
        return self._gate.access(self._handle, "message.list", lambda w: archive.messages(w, session, after, limit))

    def sessions(self) -> list[Session]:
        return self._gate.access(self._handle, "message.sessions", archive.sessions)

    def remember(
        self,
        text: str,
        *,
        kind: EntryKind = "fact",
        key: str | None = None,
        valid_from: datetime | None = None,
        valid_until: datetime | None = None,
        message_ids: Iterable[str] = (),
        metadata: dict[str, Any] | None = None,
        importance: Importance | None = None,
        rationale: str | None = None,
        evidence: str | None = None,
        by: str | None = None,
        entities: Iterable[str] = (),
        core: bool = False,
        live_state: bool = False,
        ttl: timedelta | None = None,
    ) -> Entry:
        """Store an entry. With a `key` it supersedes by `valid_from`; it is forgotten with any of its `message_ids`.

        `core` loads it into every context. `live_state` marks a claim that may have gone stale. `ttl` deletes it.
        """
        prepared = entries.prepare(
            text,
            kind,
            key,
            valid_from,
            valid_until,
            message_ids,
            metadata,
            importance,
            rationale,
            evidence,
            by,
            entities,
            core,
            live_state,
            ttl,
        )
        return self._gate.access(self._handle, "entry.add", lambda work: entries.remember(work, prepared))

    def correct(self, entry_id: str, text: str) -> Entry:
        """Supersede an entry. The old one stays as history, and is not extracted again."""
        inputs.check_id(entry_id, "entry id")
        return self._gate.access(self._handle, "entry.correct", lambda work: entries.correct(work, entry_id, text))

    def entries(
        self,
        *,
        key: str | None = None,
        kind: EntryKind | None = None,
        entity: str | None = None,
        as_of: datetime | None = None,
        history: bool = False,
    ) -> list[Entry]:
        """The entries valid now or at `as_of`, oldest first. `history` gives every version instead."""
        key = None if key is None else inputs.check_id(key, "key")
        kind = None if kind is None else inputs.check_choice(kind, "kind", get_args(EntryKind))
        entity = None if entity is None else inputs.check_id(entity, "entity")
        if history and as_of is not None:
            raise InvalidInput("Give `as_of` or `history`, not both.")
        moment = None if history else _micros(clock.now() if as_of is None else as_of, "as_of")
        return self._gate.access(
            self._handle, "entry.list", lambda work: entries.listed(work, key, kind, entity, moment)
        )

    def pin(
        self,
        session: str | None,
        text: str,
        *,
        kind: AnchorKind = "rule",
        evidence: str | None = None,
        verify: str | None = None,
        supersedes: str | None = None,
    ) -> Anchor:
        """Pin text to a session, or with None to all. `verify` says how to check progress; `supersedes` is an id.

        Pinning the same text again changes nothing, so it cannot reopen what has been finished or superseded.
        """
        prepared = anchors.prepare(session, text, kind, evidence, verify)
        supersedes = None if supersedes is None else inputs.check_id(supersedes, "anchor id")
        return self._gate.access(self._handle, "anchor.add", lambda work: anchors.pin(work, prepared, supersedes))

    def finish(self, anchor_id: str) -> Anchor:
        """Mark an anchor as done, which takes it out of the context."""
        inputs.check_id(anchor_id, "anchor id")
        return self._gate.access(self._handle, "anchor.finish", lambda work: anchors.finish(work, anchor_id))

    def anchors(self, session: str | None = None, *, history: bool = False) -> list[Anchor]:
        """The open anchors pinned to this session or to all, in the order pinned. `history` adds closed ones."""
        session = None if session is None else inputs.check_id(session, "session id")
        return self._gate.access(self._handle, "anchor.list", lambda w: anchors.listed(w, session, history=history))

    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        layers: Iterable[Layer] = ("archive", "entries"),
        as_of: datetime | None = None,
    ) -> list[Hit]:
        """Search all sessions, best hit first. `as_of` keeps what had been said, and what was valid, at that time."""
        inputs.check_text(query, "query", most=inputs.MAX_QUERY_CHARS, blank=True)
        inputs.check_count(limit, "limit", most=inputs.MAX_HITS)
        wanted = [inputs.check_choice(name, "layers", get_args(Layer)) for name in inputs.check_list(layers, "layers")]
        moment, now = None if as_of is None else _micros(as_of, "as_of"), clock.to_micros(clock.now())
        return self._gate.access(self._handle, "recall", lambda w: recall.recall(w, query, limit, wanted, moment, now))

    def forget(
        self,
        *,
        message_id: str | None = None,
        session: str | None = None,
        entry_id: str | None = None,
        key: str | None = None,
        anchor_id: str | None = None,
        rekey: bool = False,
    ) -> Forgotten:
        """Delete one message, session, entry, key or anchor, with all that was derived from it, or raise NotFound.

        `rekey` also gives the store a new key and issues a receipt, so that copies in backups can be made unreadable.
        """
        selectors = {"message_id": message_id, "session": session, "entry_id": entry_id, "key": key}
        return forgetting.forget(self._gate, self._handle, selectors | {"anchor_id": anchor_id}, rekey=bool(rekey))

    def discard(self) -> None:
        """End a temporary memory, leaving nothing of it but audit events."""
        if not self._handle.is_temporary:
            raise InvalidInput("Only a temporary memory can be discarded.")
        self._gate.access(self._handle, "store.discard", lambda _: None, forgetting.discard)

    def flush(self) -> None:
        """Wait until the store's own file holds every acknowledged write, and the journal none."""
        self._gate.flush(self._handle)


def _micros(moment: object, what: str) -> int:
    return clock.to_micros(inputs.check_time(moment, what))
