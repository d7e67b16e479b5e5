"""Working on a store by its id: lock it, open it, and release the result only after the control commit."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from secure_memory._core.access import permissions
from secure_memory._core.access.permissions import Request
from secure_memory._core.control.catalog import StoreRow
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory._core.gate.opened import OpenedStore, Overtaken, Stale
from secure_memory._core.gate.pool import Pool
from secure_memory._core.keys.decisions import ERASING, Decision, Tenant
from secure_memory._core.store.work import Work
from secure_memory.errors import Busy, ControlDamaged, Damaged, Refused, StorageFailed, StoreDamaged, TenantRemoved
from secure_memory.records import Progress

_ATTEMPTS, _LOCK_DIGITS = 20, 3
_BUSY_SECONDS, _REST_PER_WORK, _LONGEST_REST_SECONDS = 0.1, 9, 0.2

T = TypeVar("T")
# Runs last in the control transaction, with the operation's result: for further checks, and for the ledger.
Decide = Callable[[Transaction, StoreRow, T], object]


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
        self._last_call = 0.0
        self._turnstiles: dict[str, threading.Lock] = {}
        self._pool = Pool(most_open_stores)
        control.listeners.append(self._drop_cached)

    def stores_of(self, tenant: Tenant, user: str) -> list[StoreRow]:
        try:
            with self.control.database.read() as sql:
                return self.control.catalog.of_user(sql, tenant.id, user)
        except ControlDamaged:
            # A tenant that another process has removed looks like a missing row.
            self.control.refresh()
            if self.control.decided.tenants[tenant.id].is_removed:
                raise TenantRemoved from None
            raise

    def ids(self, tenant_id: str) -> list[str]:
        with self.control.database.read() as sql:
            return self.control.catalog.ids(sql, tenant_id)

    @contextmanager
    def locked(self, subject: str) -> Iterator[None]:
        """One lock for all of a person's stores. People share 4,096 of them, so hold only one at a time."""
        name = subject[:_LOCK_DIGITS]
        with ExitStack() as stack:
            # Whoever waits holds the turnstile, or a busy thread would take the lock again before they had woken.
            with self._turnstiles.setdefault(name, threading.Lock()):
                stack.enter_context(self.control.local_lock(name))
            yield

    def lock_among(self, stack: ExitStack, subject: str, held: set[str], *, wait: bool) -> bool:
        """Add a person's lock to those held. Wait only for a sole one, or two holders could wait for each other."""
        name = subject[:_LOCK_DIGITS]
        if name not in held and stack.enter_context(self.control.local_lock(name, wait=wait)):
            held.add(name)
        return name in held

    def is_open(self, store_id: str) -> bool:
        return self._pool.has(store_id)

    def visit_all(self, tenant_id: str, task: Callable[[OpenedStore], object], progress: Progress | None) -> list[str]:
        """Visit each of a tenant's stores, resting while callers are at work. Return those that cannot be read."""
        store_ids, unreadable = self.ids(tenant_id), []
        for done, store_id in enumerate(store_ids, 1):
            began = time.monotonic()
            try:
                self.visit(store_id, task)
            except (Damaged, StorageFailed):
                unreadable.append(store_id)
            if progress:
                progress(done, len(store_ids))
            if self._last_call > began - _BUSY_SECONDS:
                time.sleep(min(_LONGEST_REST_SECONDS, _REST_PER_WORK * (time.monotonic() - began)))
        return unreadable

    def visit(self, store_id: str, task: Callable[[OpenedStore], T]) -> T | None:
        """Run the vault's own task on a store, under its lock. Return None if the store has been erased."""

        def attempt() -> T | None:
            with self.control.database.glance() as sql:
                row = self.control.catalog.get(sql, store_id)
            if row is None:
                return None
            with self.locked(row.subject), self.opened(store_id, is_passing=True, catch_up=True) as opened:
                return task(opened)

        return retrying(attempt)

    def peek(self, store_id: str, look: Callable[[Work], T]) -> T | None:
        """Look without an event, which is only right for what shows no content to anyone."""

        def task(opened: OpenedStore) -> T:
            with opened.work() as work:
                return look(work)

        return self.visit(store_id, task)

    def on_store(
        self, request: Request, store_id: str, operation: Callable[[Work], T], decide: Decide[T] | None = None
    ) -> T | None:
        """Pass the gate with an operation on a store that was not reached through a person's handle."""
        return self.visit(store_id, lambda opened: self.perform(opened, request, operation, decide))

    def perform(
        self, opened: OpenedStore, request: Request, operation: Callable[[Work], T], decide: Decide[T] | None
    ) -> T:
        """The operation may run more than once, and must change nothing but the store."""
        request, row = request.for_purpose(opened.row.purpose), opened.row

        def check_marks(transaction: Transaction) -> None:
            permissions.check_use(self.control.decided, row.subject, row.purpose, request.action)
            if work.has_released and not permissions.may_release(self.control.decided, row, request):
                raise Stale

        def check_only(transaction: Transaction) -> None:
            opened.check_current(transaction.sql, position)
            check_marks(transaction)

        with opened.work() as work:
            position, work.may_release = work.position, permissions.may_release(self.control.decided, row, request)
            try:
                result = operation(work)
            except Refused:
                # A refusal tells something about the store too, so it must not rest on an outdated one.
                self.control.transact(request, check_only)
                raise
            opened.commit(request, work, check_marks, decide and (lambda transaction: decide(transaction, row, result)))
        opened.trim_if_due()
        if decide:
            try:
                opened.settle()
            except Stale:
                # The decision stands, so the operation must not run again; the next opening finishes it.
                opened.is_usable = False
        return result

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

    def _current_row(self, store_id: str) -> StoreRow:
        with self.control.database.glance() as sql:
            if row := self.control.catalog.get(sql, store_id):
                return row
        raise Stale

    def _drop_cached(self, decision: Decision) -> None:
        if decision.kind in ERASING:
            self._pool.discard_where(lambda opened: not opened.is_settled)
