"""The handle through which an agent uses one person's memory."""

from secure_memory._core.deletion import forgetting, periods
from secure_memory._core.gate.opened import OpenedStore
from secure_memory.errors import InvalidInput
from secure_memory.memory.calls.archive import ArchiveCalls
from secure_memory.memory.calls.context import ContextCalls
from secure_memory.memory.calls.entries import EntryCalls
from secure_memory.memory.calls.recall import RecallCalls
from secure_memory.records import Forgotten


class Memory(ArchiveCalls, EntryCalls, RecallCalls, ContextCalls):
    """One person's memory for one purpose; get it from `Vault.memory`. Threads may share it.

    Every call is checked and logged. A write is durable when it returns, and every later read sees it.
    Once the person is erased, every call raises Erased.
    """

    @property
    def binding(self) -> str | None:
        """A random id of the store that this handle has met. Pass it to `Vault.memory` to continue the handle."""
        return self._handle.store_id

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

    def discard(self) -> None:
        """End a temporary memory, leaving nothing of it but audit events."""
        if not self._handle.is_temporary:
            raise InvalidInput("Only a temporary memory can be discarded.")
        self._gate.access(self._handle, "store.discard", periods.require_none_protected, forgetting.discard)

    def flush(self) -> None:
        """Wait for the background's work on this memory, and until the store's own file holds every write."""
        self._gate.access(self._handle, "store.flush", lambda _: None)
        if store_id := self._handle.store_id:
            self._background.finish(self._handle.tenant, store_id)
            self._gate.visit(store_id, OpenedStore.make_durable)
            self._gate.control.refresh()
