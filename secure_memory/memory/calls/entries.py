"""Writing, reading and tending entries."""

import os
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, get_args

from secure_memory._base import inputs
from secure_memory._base.files import StrPath
from secure_memory.errors import InvalidInput
from secure_memory.memory import changes, entries, notes, upkeep
from secure_memory.memory.calls.base import Calls
from secure_memory.records import Entry, EntryKind, Importance, Link, Upkeep


class EntryCalls(Calls):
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
            kind=kind,
            key=key,
            valid_from=valid_from,
            valid_until=valid_until,
            message_ids=message_ids,
            metadata=metadata,
            importance=importance,
            rationale=rationale,
            evidence=evidence,
            by=by,
            entities=entities,
            core=core,
            live_state=live_state,
            ttl=ttl,
        )
        entries.refuse_secret_key(prepared)
        return self._access("entry.add", lambda work: entries.remember(work, prepared))

    def correct(self, entry_id: str, text: str) -> Entry:
        """Supersede an entry with another text. The old one stays as history, and is not extracted again."""
        inputs.check_id(entry_id, "entry id")
        return self._access("entry.correct", lambda work: entries.correct(work, entry_id, text))

    def confirm(self, entry_id: str, *, core: bool | None = None) -> Entry:
        """Vouch that an entry holds; `core` puts it into every context, or takes it out. To reject it, `forget` it."""
        inputs.check_id(entry_id, "entry id")
        return self._access("entry.confirm", lambda work: upkeep.confirm(work, entry_id, core))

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
        moment = None if as_of is None else inputs.check_micros(as_of, "as_of")
        return self._access("entry.list", lambda work: entries.listed(work, key, kind, entity, moment, history=history))

    def links(self) -> list[Link]:
        """Which entries were judged to outdate which, the doubtful and the undone included."""
        return self._access("entry.list", lambda work: changes.listed(work, hides_special=work.rules.hides_special))

    def unlink(self, link_id: str) -> Link:
        """Undo a wrong link, so that it no longer outdates the earlier entry. It is not made again."""
        inputs.check_id(link_id, "link id")
        return self._access("entry.unlink", lambda work: changes.undo(work, link_id))

    def profile(self) -> dict[str, str]:
        """The current text under each key. A claim about live state is followed by its mark and age."""
        return self._access("entry.list", entries.profile)

    def index(self) -> str:
        """A block for a prompt, with one quoted line for each current entry; empty if there are none."""
        return self._access("entry.index", upkeep.index)

    def related(self, entity: str) -> dict[str, int]:
        """The other entities and people of the entries that involve this one, with how many entries they share."""
        inputs.check_id(entity, "entity")
        return self._access("entry.related", lambda work: upkeep.related(work, entity))

    def upkeep(self) -> Upkeep:
        """Demote entries unused for 30 days and merge duplicates; propose useful ones, and list doubtful changes."""
        self._access("store.flush", lambda _: None)
        if store_id := self._handle.store_id:
            self._background.finish(self._handle.tenant, store_id)
        uses = store_id and self._gate.visit(store_id, lambda opened: upkeep.recent_uses(self._gate.control, opened))
        return self._access("entry.upkeep", lambda work: upkeep.run(work, uses or Counter(), is_for_a_caller=True))

    def export_notes(self, directory: StrPath) -> int:
        """Write the current entries as Markdown, unencrypted, into a new or empty directory, and return how many."""
        if not isinstance(directory, str | os.PathLike):
            raise InvalidInput("The directory must be a path.")
        return notes.export(self._gate, self._handle, Path(directory))
