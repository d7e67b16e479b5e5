"""Storing and reading messages."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from secure_memory._base import inputs
from secure_memory._base.files import StrPath
from secure_memory.errors import InvalidInput
from secure_memory.memory import archive, importing
from secure_memory.memory.calls.base import Calls
from secure_memory.records import Added, Importance, Imported, Message, NewMessage, Progress, Session


class ArchiveCalls(Calls):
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
        with self._background.standing_back():
            imported = importing.import_files(self._gate, self._handle, [Path(path) for path in paths], progress)
        self._background.note(self._handle.tenant, self._handle.store_id)
        return imported

    def messages(self, session: str, *, after: str | None = None, limit: int | None = None) -> list[Message]:
        """A session's messages in the order stored, from the one following the id `after`."""
        inputs.check_id(session, "session id")
        after = None if after is None else inputs.check_id(after, "message id")
        limit = None if limit is None else inputs.check_count(limit, "limit")
        return self._access("message.list", lambda w: archive.messages(w, session, after, limit))

    def sessions(self) -> list[Session]:
        return self._access("message.sessions", archive.sessions)
