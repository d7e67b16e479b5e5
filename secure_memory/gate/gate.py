"""The way to a person's store: find it, lock it, work on it, and release the result only after the commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from secure_memory import crashpoints
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import StoreSecrets
from secure_memory.errors import Busy, ControlDamaged, Erased, Refused, StoreDamaged
from secure_memory.gate.authority import Authority, Transaction
from secure_memory.gate.catalog import EVERY_GENERATION, StoreRow
from secure_memory.gate.opened import OpenedStore, Stale
from secure_memory.gate.pool import Pool
from secure_memory.gate.roles import Caller, Request
from secure_memory.keys.decisions import Decision, Tenant
from secure_memory.store import file
from secure_memory.store.folder import StoreName
from secure_memory.store.work import Work

_ATTEMPTS = 20

T = TypeVar("T")
Decide = Callable[[Transaction, StoreRow, T], object]


@dataclass(slots=True)
class Handle:
    """One caller's way to one person's memory for one purpose. It stays with the store that it first met."""

    caller: Caller
    tenant: str
    user: str = field(repr=False)
    purpose: str
    store_id: str | None = None


def retrying(attempt: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS):
        try:
            return attempt()
        except Stale:
            continue
    raise Busy


class Gate:
    def __init__(self, authority: Authority, most_open_stores: int) -> None:
        self.authority = authority
        self._pool = Pool(most_open_stores)
        authority.listeners.append(self._drop_cached)

    def handle(self, request: Request, binding: str | None) -> Handle:
        """Bind a handle to the person's store, if they have one, so that it notices their erasure."""
        standing = self.authority.standing
        if request.tenant not in standing.tenant_ids:
            self.authority.refresh()
        tenant = standing.tenants.get(standing.tenant_ids.get(request.tenant, ""))
        purpose = request.purpose or (tenant.policy.default_purpose if tenant else "")
        request = replace(request, purpose=purpose)
        with self.authority.logging_refusals(request):
            tenant = self.authority.precheck(request)
        handle = Handle(request.caller, request.tenant, request.user or "", purpose, binding)
        if not binding and (row := self._lookup(handle, tenant)):
            handle.store_id = row.id
        return handle

    def access(self, handle: Handle, action: str, operation: Callable[[Work], T], decide: Decide[T] | None = None) -> T:
        """Run an operation on a person's store. It may run more than once, and must change nothing else.

        `decide` runs inside the control transaction, for operations that end in the ledger.
        """
        request = Request(handle.caller, handle.tenant, action, handle.purpose, handle.user)
        with self.authority.logging_refusals(request):
            return retrying(lambda: self._attempt(handle, request, operation, decide))

    def flush(self, handle: Handle) -> None:
        self.access(handle, "store.flush", lambda _: None)
        if handle.store_id:
            self.visit(handle.store_id, OpenedStore.make_durable)
            self.authority.refresh()

    def stores_of(self, tenant: Tenant, user: str) -> list[StoreRow]:
        with self.authority.control.read() as sql:
            return self.authority.catalog.of_user(sql, tenant.id, user)

    def visit(self, store_id: str, task: Callable[[OpenedStore], T]) -> T | None:
        """Run the vault's own task on a store, under its lock. Return None if the store has been erased."""

        def attempt() -> T | None:
            with self.authority.control.read() as sql:
                row = self.authority.catalog.get(sql, store_id)
            if row is None:
                return None
            with self.authority.folder.lock(row.subject), self.opened(store_id, is_passing=True) as opened:
                opened.catch_up()
                return task(opened)

        return retrying(attempt)

    @contextmanager
    def opened(self, store_id: str, *, is_passing: bool = False) -> Iterator[OpenedStore]:
        """A store that agrees with the ledger as last seen. The caller holds the person's lock."""
        opened = self._pool.take(store_id)
        try:
            if opened is None:
                opened = OpenedStore(self.authority, self._current_row(store_id))
                opened.catch_up()
            opened.settle()
            yield opened
        except Refused:
            raise
        except BaseException as error:
            if opened:
                opened.is_usable = False
            if isinstance(error, StoreDamaged):
                # An erasure that another process finished looks like a missing file.
                self.authority.refresh()
                self._current_row(store_id)
            raise
        finally:
            if opened:
                opened.is_usable &= store_id not in self.authority.standing.erased
                self._pool.put(opened, is_passing=is_passing)

    def close(self) -> None:
        self._pool.close()
        self.authority.control.close()

    def _attempt(self, handle: Handle, request: Request, operation: Callable[[Work], T], decide: Decide[T] | None) -> T:
        self.authority.control.require_open()
        tenant = self.authority.precheck(request)
        row = self._pool.known_row((tenant.id, handle.user, handle.purpose)) or self._lookup(handle, tenant)
        if handle.store_id and (row is None or row.id != handle.store_id):
            self.authority.refresh()
            if row and row.id in self.authority.standing.erased:
                raise Stale
            raise Erased
        if row is None:
            return self._with_nobody(handle, request, operation)
        with self.authority.folder.lock(row.subject), self.opened(row.id) as opened:
            if opened.secrets.user != handle.user:
                raise ControlDamaged("An envelope holds another person's id than its row.")
            with opened.work() as work:
                position = work.position
                try:
                    result = operation(work)
                except Refused:
                    # A refusal tells something about the store too, so it must not rest on an outdated one.
                    self.authority.transact(
                        request, lambda transaction: opened.check_current(transaction.sql, position)
                    )
                    raise
                opened.commit(request, work, decide and (lambda transaction: decide(transaction, opened.row, result)))
            handle.store_id = row.id
            opened.trim_if_due()
            if decide:
                self._settle_now(opened)
            return result

    def _lookup(self, handle: Handle, tenant: Tenant) -> StoreRow | None:
        return next((row for row in self.stores_of(tenant, handle.user) if row.purpose == handle.purpose), None)

    def _settle_now(self, opened: OpenedStore) -> None:
        try:
            opened.settle()
        except Stale:
            # The decision stands, so the operation must not run again; the next opening finishes it.
            opened.is_usable = False

    def _with_nobody(self, handle: Handle, request: Request, operation: Callable[[Work], T]) -> T:
        """Only an operation that would store something makes a store."""
        with file.blank_work() as work:
            result = operation(work)
            if work.has_changes:
                self._enrol(handle, request)
                raise Stale

        def still_nobody(transaction: Transaction) -> None:
            rows = self.authority.catalog.of_user(transaction.sql, transaction.tenant.id, handle.user)
            if any(row.purpose == handle.purpose for row in rows):
                raise Stale
            transaction.log()

        self.authority.transact(request, still_nobody)
        return result

    def _enrol(self, handle: Handle, request: Request) -> None:
        authority, secrets = self.authority, StoreSecrets(sealing.new_key(), sealing.new_key(), handle.user)
        name = StoreName(sealing.new_id(), 1)
        file.create(authority.folder, name, secrets.store_key)
        crashpoints.reach("store created")

        def register(transaction: Transaction) -> None:
            tenant_id = transaction.tenant.id
            siblings = authority.catalog.of_user(transaction.sql, tenant_id, handle.user)
            if any(row.purpose == handle.purpose for row in siblings):
                raise Stale
            subject = siblings[0].subject if siblings else sealing.new_id()
            row = StoreRow(name.id, tenant_id, subject, handle.purpose, name.generation)
            authority.catalog.add(transaction.sql, authority.catalog.sealed(row, secrets, transaction.epoch))
            transaction.log("store.create")

        try:
            authority.transact(request, register)
        except (Stale, Refused):
            # After any other error the commit may have gone through, and then the file is needed.
            authority.folder.remove(name.id, below_generation=EVERY_GENERATION)
            raise

    def _current_row(self, store_id: str) -> StoreRow:
        with self.authority.control.read() as sql:
            if row := self.authority.catalog.get(sql, store_id):
                return row
        raise Stale

    def _drop_cached(self, decision: Decision) -> None:
        if decision.kind in ("erase", "forget"):
            self._pool.discard(decision.details.get("stores") or [decision.details.get("store", "")])
