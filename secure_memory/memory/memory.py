"""The handle through which an agent uses one person's memory."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar, get_args

from secure_memory import clock, inputs
from secure_memory.errors import InvalidInput, Restricted
from secure_memory.files import StrPath
from secure_memory.gate.gate import Gate, Handle
from secure_memory.gate.opened import OpenedStore
from secure_memory.memory import anchors, archive, entries, forgetting, importing, notes, upkeep
from secure_memory.memory.compaction import judging, preserving, recovering
from secure_memory.memory.context import assembly
from secure_memory.memory.context.quoting import estimate_tokens
from secure_memory.memory.derive.background import Background
from secure_memory.memory.search import meaning, recall, reranking, trace
from secure_memory.memory.search.filters import Filters
from secure_memory.records import (
    Added,
    Anchor,
    AnchorKind,
    Context,
    Entry,
    EntryKind,
    Forgotten,
    Hit,
    Importance,
    Imported,
    IndexStatus,
    Layer,
    Message,
    NewMessage,
    Progress,
    Session,
    Trace,
    Upkeep,
)
from secure_memory.store.work import Work

T = TypeVar("T")


class Memory:
    """One person's memory for one purpose; get it from `Vault.memory`. Threads may share it.

    Every call is checked and logged. A write is durable when it returns, and every later read sees it.
    Once the person is erased, every call raises Erased.
    """

    def __init__(self, gate: Gate, background: Background, handle: Handle) -> None:
        self._gate, self._background, self._handle = gate, background, handle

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
        batch = archive.prepare_batch(session, [m if isinstance(m, NewMessage) else NewMessage(m) for m in given])
        return self._access("message.add", lambda work: archive.add(work, batch))

    def import_files(self, *paths: StrPath, progress: Progress | None = None) -> Imported:
        """Import files, zips or folders. Nothing is stored unless all can be read; a repeat adds only what is new."""
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise InvalidInput("Each file must be a path.")
        imported = importing.import_files(self._gate, self._handle, [Path(path) for path in paths], progress)
        self._background.note(self._handle.tenant, self._handle.store_id)
        return imported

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
        return self._access("message.list", lambda w: archive.messages(w, session, after, limit))

    def sessions(self) -> list[Session]:
        return self._access("message.sessions", archive.sessions)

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
        return self._access("entry.add", lambda work: entries.remember(work, prepared))

    def correct(self, entry_id: str, text: str) -> Entry:
        """Supersede an entry. The old one stays as history, and is not extracted again."""
        inputs.check_id(entry_id, "entry id")
        return self._access("entry.correct", lambda work: entries.correct(work, entry_id, text))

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
        return self._access("entry.list", lambda work: entries.listed(work, key, kind, entity, moment))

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
        return self._access("anchor.add", lambda work: anchors.pin(work, prepared, supersedes))

    def finish(self, anchor_id: str) -> Anchor:
        """Mark an anchor as done, which takes it out of the context."""
        inputs.check_id(anchor_id, "anchor id")
        return self._access("anchor.finish", lambda work: anchors.finish(work, anchor_id))

    def anchors(self, session: str | None = None, *, history: bool = False) -> list[Anchor]:
        """The open anchors pinned to this session or to all, in the order pinned. `history` adds closed ones."""
        session = None if session is None else inputs.check_id(session, "session id")
        return self._access("anchor.list", lambda w: anchors.listed(w, session, history=history))

    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        layers: Iterable[Layer] = ("archive", "entries"),
        as_of: datetime | None = None,
        session: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        kind: str | None = None,
        importance: Importance | None = None,
        entity: str | None = None,
        max_chars: int | None = None,
        widen: int = 0,
        explain: bool = False,
        rerank: bool = False,
    ) -> list[Hit]:
        """Search all sessions, best hit first. `as_of` keeps what had been said, and what was valid, at that time.

        `importance` is the least wanted. `max_chars` bounds the text of all hits together. `widen` adds that many
        messages on each side of a hit, `explain` the reasons for its score, and `rerank` a cross-encoder's opinion.
        """
        filters = Filters.checked(layers, as_of, session, since, until, kind, importance, entity)
        inputs.check_count(limit, "limit", most=inputs.MAX_HITS)
        inputs.check_count(widen, "widen", least=0, most=50)
        max_chars = None if max_chars is None else inputs.check_count(max_chars, "max_chars")
        reranker, search = reranking.require_model() if rerank else None, meaning.search_for(query, filters)
        count, room = (max(limit, reranking.DEPTH), None) if reranker else (limit, max_chars)
        hits = self._access("recall", lambda w: recall.recall(w, search, count, room, widen, explain=explain))
        return reranking.rerank(reranker, query, hits, limit, max_chars) if reranker else hits

    def trace(
        self,
        query: str,
        *,
        message_id: str | None = None,
        entry_id: str | None = None,
        limit: int = 10,
        as_of: datetime | None = None,
    ) -> Trace:
        """Say why `recall` does or does not return one message or entry."""
        if (message_id is None) == (entry_id is None):
            raise InvalidInput("Give either `message_id` or `entry_id`.")
        table, wanted = "entries" if message_id is None else "messages", inputs.check_id(message_id or entry_id, "id")
        inputs.check_count(limit, "limit", most=inputs.MAX_HITS)
        search = meaning.search_for(
            query, Filters(["archive", "entries"], None if as_of is None else _micros(as_of, "as_of"))
        )
        try:
            return self._access("recall.trace", lambda w: trace.trace(w, search, limit, table, wanted))
        except Restricted:
            return Trace("restricted")

    def index_status(self) -> IndexStatus:
        """How far the background has come with embeddings."""
        return self._access("recall.status", meaning.status)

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
        forgotten = forgetting.forget(self._gate, self._handle, selectors | {"anchor_id": anchor_id}, rekey=bool(rekey))
        self._background.note(self._handle.tenant, self._handle.store_id)
        return forgotten

    def context(
        self,
        session: str,
        *,
        max_chars: int | None = None,
        max_tokens: int | None = None,
        tokenizer: Callable[[str], int] | None = None,
    ) -> Context:
        """What an agent needs to go on with a session, within a budget: 8,000 characters unless one is given.

        `tokenizer` counts a text's tokens; without it the estimate is on the safe side. Raises BudgetTooSmall if the
        pinned rules alone do not fit.
        """
        inputs.check_id(session, "session id")
        chars = inputs.check_count(max_chars, "max_chars") if max_chars is not None else 2**40 if max_tokens else 8000
        if max_tokens is None:
            return self._access("context", lambda work: assembly.build(work, session, chars))
        tokens, count = inputs.check_count(max_tokens, "max_tokens"), tokenizer or estimate_tokens
        return self._access("context", lambda work: assembly.within_tokens(work, session, chars, tokens, count))

    def preserve(self, session: str, messages: Iterable[dict[str, Any] | NewMessage] = ()) -> preserving.Preserved:
        """Before a host compacts: archive what is new in its window, and return the anchors for its summariser.

        A message without an id is recognised by its content and its place among the session's latest.
        """
        inputs.check_id(session, "session id")
        given = [m if isinstance(m, NewMessage) else NewMessage(m) for m in inputs.check_list(messages, "messages")]
        batch, has_id = archive.prepare_batch(session, given), [message.id is not None for message in given]
        stored = (
            self._access("message.add", lambda w: preserving.archive_new(w, session, batch, has_id)) if batch else 0
        )
        pinned = self.anchors(session)
        return preserving.Preserved(preserving.for_the_summariser(pinned), pinned, stored, len(batch) - stored)

    def recover(self, session: str, summary: str, *, max_chars: int | None = None) -> recovering.Recovered:
        """After a host has compacted: archive its summary, and return it with every anchor, once and byte for byte.

        `max_chars` is the context's budget. An empty summary is not archived, and marks the context as degraded.
        """
        max_chars = None if max_chars is None else inputs.check_count(max_chars, "max_chars")
        if inputs.check_text(summary, "summary", most=judging.MAX_SUMMARY_CHARS, blank=True).strip():
            prepared = archive.prepare(session, NewMessage(recovering.as_message(summary)))
            self._access("message.add", lambda work: recovering.archive_once(work, session, prepared))
        return recovering.recovered(summary, self.anchors(session), self.context(session, max_chars=max_chars))

    def confirm(self, entry_id: str, *, core: bool | None = None) -> Entry:
        """Vouch for an entry; `core` puts it into every context, or takes it out. To reject one, `forget` it."""
        inputs.check_id(entry_id, "entry id")
        return self._access("entry.confirm", lambda work: upkeep.confirm(work, entry_id, core))

    def profile(self) -> dict[str, str]:
        """The current text under each key."""
        return {entry.key: entry.text for entry in self._access("entry.list", entries.keyed) if entry.key}

    def index(self) -> str:
        """One line for each current entry, quoted so that it can go into a prompt."""
        return self._access("entry.index", upkeep.index)

    def related(self, entity: str) -> dict[str, int]:
        """The other entities and people of the entries that involve this one, with how many entries they share."""
        inputs.check_id(entity, "entity")
        return self._access("entry.related", lambda work: upkeep.related(work, entity))

    def upkeep(self) -> Upkeep:
        """Demote entries unused for 30 days and merge duplicates; propose useful ones, and list contradictions."""
        self._access("store.flush", lambda _: None)
        store_id = self._handle.store_id
        uses = store_id and self._gate.visit(
            store_id, lambda opened: upkeep.recent_uses(self._gate.authority, opened.row)
        )
        return self._access("entry.upkeep", lambda work: upkeep.run(work, uses or Counter(), is_for_a_caller=True))

    def discard(self) -> None:
        """End a temporary memory, leaving nothing of it but audit events."""
        if not self._handle.is_temporary:
            raise InvalidInput("Only a temporary memory can be discarded.")
        self._gate.access(self._handle, "store.discard", lambda _: None, forgetting.discard)

    def flush(self) -> None:
        """Wait for the background's work on this memory, and until the store's own file holds every write."""
        self._gate.access(self._handle, "store.flush", lambda _: None)
        if store_id := self._handle.store_id:
            self._background.finish(self._handle.tenant, store_id)
            self._gate.visit(store_id, OpenedStore.make_durable)
            self._gate.authority.refresh()

    def _access(self, action: str, operation: Callable[[Work], T]) -> T:
        try:
            return self._gate.access(self._handle, action, operation)
        finally:
            self._background.note(self._handle.tenant, self._handle.store_id)


def _micros(moment: object, what: str) -> int:
    return clock.to_micros(inputs.check_time(moment, what))
