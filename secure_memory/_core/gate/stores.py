"""Behind the gate: locking and opening a store. Only the core uses what is here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from secure_memory._core.access.permissions import BACKGROUND, Request
from secure_memory._core.control.catalog import StoreRow
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.gate.opened import OpenedStore, Overtaken, Stale
from secure_memory._core.gate.passage import Decide, Passage, Task, pass_all
from secure_memory._core.gate.pool import Pool
from secure_memory._core.keys.decisions import ERASING, Decision
from secure_memory._core.store.work import Work
from secure_memory.errors import Busy, Refused, StoreDamaged

_ATTEMPTS, _LOCK_DIGITS = 20, 3


T = TypeVar("T")


def lock_name(subject: str) -> str:
    return subject[:_LOCK_DIGITS]


def retrying(attempt: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS):
        try:
            return attempt()
        except Stale:
            continue
    raise Busy


class Stores:
    def __init__(self, control: ControlPlane, most_open_stores: int) -> None:
        self.control, self.path, self.is_node = control, control.directory, False

        self._turnstiles: dict[str, threading.Lock] = {}
        self._pool = Pool(most_open_stores)
        control.listeners.append(self._drop_cached)

    @contextmanager
    def locked(self, subject: str) -> Iterator[None]:
        """One lock for all of a person's stores. People share 4,096 of them, so hold only one at a time."""
        name = lock_name(subject)
        with ExitStack() as stack:
            # Whoever waits holds the turnstile, or a busy thread would take the lock again before they had woken.
            with self._turnstiles.setdefault(name, threading.Lock()):
                stack.enter_context(self.control.local_lock(name))
            yield

    def visit(self, store_id: str, task: Callable[[OpenedStore], T]) -> T | None:
        """Run a task of the core on a store, under its lock. Return None if the store has been erased."""

        def attempt() -> T | None:
            if not (row := self._row(store_id)):
                return None
            with self.locked(row.subject), self.opened(store_id, is_passing=True, catch_up=True) as opened:
                return task(opened)

        return retrying(attempt)

    def perform(
        self, opened: OpenedStore, request: Request, operation: Callable[[Work], T], decide: Decide[T] | None = None
    ) -> T:
        """Take one operation through the gate. The background leaves no event if it changes and shows nothing."""
        task = Task(request.for_purpose(opened.row.purpose), operation, decide)
        with ExitStack() as stack:
            passage = Passage(stack, self.control, opened, [task])
            if request.caller is BACKGROUND and passage.is_idle:
                passage.hand_over()
            else:
                pass_all(self.control, [passage], is_alone=True)
        return task.result

    @contextmanager
    def opened(self, store_id: str, *, is_passing: bool = False, catch_up: bool = False) -> Iterator[OpenedStore]:
        """A store that agrees with the ledger as last seen. The caller holds the person's lock.

        On one machine an open store is behind only after another process's crash, which its next commit notices.
        `catch_up` is for whoever reads it without one.
        """
        opened = self._pool.take(store_id)
        try:
            if opened is None:
                opened = self._open(self._current_row(store_id))
            elif catch_up or self.is_node:
                opened.catch_up()
            opened.settle()
            yield opened
        except (Refused, Overtaken):
            raise
        except BaseException as error:
            if opened:
                opened.is_usable = False
            if isinstance(error, StoreDamaged):
                # An erasure that another process finished looks like a missing file.
                self.control.refresh()
                self._current_row(store_id)
            raise
        finally:
            if opened:
                opened.is_usable &= opened.is_settled
                self._pool.put(opened, is_passing=is_passing)

    def close(self) -> None:
        self._pool.close()
        self.control.database.close()

    def _open(self, row: StoreRow) -> OpenedStore:
        return OpenedStore(self.control, row, self.control.folder)

    def _row(self, store_id: str) -> StoreRow | None:
        with self.control.database.glance() as sql:
            return self.control.catalog.get(sql, store_id)

    def _current_row(self, store_id: str) -> StoreRow:
        if row := self._row(store_id):
            return row
        raise Stale

    def _drop_cached(self, decision: Decision) -> None:
        if decision.kind in ERASING:
            self._pool.discard_where(lambda opened: not opened.is_settled)
