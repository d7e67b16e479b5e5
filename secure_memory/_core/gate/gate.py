"""The way from a person's handle to their store, which the first write creates."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from secure_memory._base import clock, crashpoints
from secure_memory._core.access import permissions
from secure_memory._core.access.permissions import Caller, Request
from secure_memory._core.control.catalog import EVERY_GENERATION, StoreRow
from secure_memory._core.control.dossiers import Dossiers, has_expired
from secure_memory._core.control.plane import Transaction
from secure_memory._core.gate.opened import Stale
from secure_memory._core.gate.stores import Decide, Stores, retrying
from secure_memory._core.keys.decisions import Tenant
from secure_memory._core.store import file
from secure_memory._core.store.folder import StoreName
from secure_memory._core.store.work import Work
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import StoreSecrets
from secure_memory.errors import ControlDamaged, Erased, MustRetain, Refused

T = TypeVar("T")


@dataclass(slots=True)
class Handle:
    """One caller's way to one person's memory for one purpose. It stays with the store that it first met."""

    caller: Caller
    tenant: str
    user: str = field(repr=False)
    purpose: str
    store_id: str | None = None
    is_temporary: bool = False

    def request(self, action: str) -> Request:
        return Request(self.caller, self.tenant, action, self.purpose, self.user)

    def choose(self, rows: list[StoreRow]) -> StoreRow | None:
        """Among the person's stores: a temporary one belongs to the handle that made it."""
        rows = [row for row in rows if row.purpose == self.purpose and bool(row.expires_at) == self.is_temporary]
        return next((row for row in rows if not self.is_temporary or row.id == self.store_id), None)


class Gate(Stores):
    def handle(self, request: Request, binding: str | None, *, is_temporary: bool = False) -> Handle:
        """Bind a handle to the person's store, if they have one, so that it notices their erasure."""
        decided = self.control.decided
        if request.tenant not in decided.tenant_ids or self.control.ledger.has_grown():
            self.control.refresh()
        tenant = decided.tenants.get(decided.tenant_ids.get(request.tenant, ""))
        purpose = request.purpose or (tenant.policy.default_purpose if tenant else "")
        handle = Handle(request.caller, request.tenant, request.user or "", purpose, binding, is_temporary)
        with self.control.logging_refusals(handle.request(request.action)):
            tenant = self.control.precheck(handle.request(request.action))
        if not binding and (row := self._find(handle, tenant)):
            handle.store_id = row.id
        return handle

    def access(self, handle: Handle, action: str, operation: Callable[[Work], T], decide: Decide[T] | None = None) -> T:
        """Run an operation on a person's store, as `perform` does."""
        request, self._last_call = handle.request(action), time.monotonic()
        with self.control.logging_refusals(request):
            return retrying(lambda: self._attempt(handle, request, operation, decide))

    def usual_store(self, handle: Handle, action: str) -> StoreRow | None:
        """The lasting store that the handle is bound to, if nothing speaks against the request so far."""
        self._last_call = time.monotonic()
        row = self._find(handle, self.control.admit(handle.request(action)))
        return row if row and row.id == handle.store_id and not row.expires_at else None

    def _attempt(self, handle: Handle, request: Request, operation: Callable[[Work], T], decide: Decide[T] | None) -> T:
        self.control.database.require_open()
        # Read first, since another thread with the same handle may make the store during the search.
        bound_to = handle.store_id
        row = self._find(handle, self.control.precheck(request))
        if bound_to and (row is None or row.id != bound_to):
            self.control.refresh()
            raise Stale if row and row.id in self.control.decided.erased else Erased
        if row is None:
            return self._with_nobody(handle, request, operation)
        if row.expires_at and row.expires_at <= clock.to_micros(clock.now()):
            raise Erased("This temporary memory has ended.")
        with self.locked(row.subject), self.opened(row.id) as opened:
            if opened.secrets.user != handle.user:
                raise ControlDamaged("An envelope holds another person's id than its row.")
            result = self.perform(opened, request, operation, decide)
        handle.store_id = row.id
        return result

    def _find(self, handle: Handle, tenant: Tenant) -> StoreRow | None:
        known = None if handle.is_temporary else self._pool.known_row((tenant.id, handle.user, handle.purpose))
        if known and known.id not in self.control.decided.erased:
            return known
        return handle.choose(self.stores_of(tenant, handle.user))

    def _with_nobody(self, handle: Handle, request: Request, operation: Callable[[Work], T]) -> T:
        """Only an operation that would store something makes a store."""
        with file.blank_work() as work:
            work.rules = self.control.precheck(request).rules_for(handle.purpose)
            result = operation(work)
            if work.has_changes:
                self._enrol(handle, request)
                raise Stale

        def still_nobody(transaction: Transaction) -> None:
            self._require_nobody(transaction, handle)
            transaction.log()

        self.control.transact(request, still_nobody)
        return result

    def _require_nobody(self, transaction: Transaction, handle: Handle) -> None:
        rows = self.control.catalog.everything_of(transaction.sql, transaction.tenant.id, handle.user)
        if handle.choose(rows):
            raise Stale
        if rows:
            permissions.check_use(self.control.decided, rows[0].subject, handle.purpose, transaction.request.action)

    def _make_file(self, name: StoreName, key: bytes) -> None:
        file.create(self.control.folder, name, key)

    def _enrol(self, handle: Handle, request: Request) -> None:
        control, secrets = self.control, StoreSecrets(sealing.new_key(), sealing.new_key(), handle.user)
        name, now = StoreName(sealing.new_id(), 1), control.time.read().now
        self._make_file(name, secrets.store_key)
        crashpoints.reach("store created")

        def register(transaction: Transaction) -> None:
            self._require_nobody(transaction, handle)
            for tombstone in Dossiers(transaction, "tombstone").of_user(handle.user):
                if tombstone.fields["purpose"] in (None, handle.purpose) and not has_expired(control, tombstone):
                    raise Erased("This user id was erased, and the policy's tombstone still blocks it.")
            rules = transaction.tenant.rules_for(handle.purpose)
            if handle.is_temporary and rules.has_minimum:
                raise MustRetain("A purpose with a legal minimum has no temporary memory.")
            expires_at = clock.to_micros(rules.temporary_for.after(now)) if handle.is_temporary else 0
            control.catalog.enrol(
                transaction.sql, transaction.tenant.id, name.id, handle.purpose, secrets, expires_at=expires_at
            )
            transaction.log("store.create")

        try:
            control.transact(request, register)
        except (Stale, Refused):
            # After any other error the commit may have gone through, and then the file is needed.
            control.folder.remove(name.id, below_generation=EVERY_GENERATION)
            raise
        handle.store_id = name.id
