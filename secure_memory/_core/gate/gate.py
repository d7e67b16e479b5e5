"""The gate: the only way from the rest of the program to a person's store. It has three entrances.

    serve      A caller's operation, through a handle. It is always checked and logged, and shows nothing in quarantine.
    work_on    The work of an officer, the schedule or the background on a store. It is checked and logged too.
    inspect    A look at counts, times and ids. It gets no content, keeps no change, and is not logged.

Open stores, their keys, locks and retries stay behind it. Its other methods open no store for the caller: they find
stores in the catalog, and read what the log says about one.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from secure_memory._base import clock, crashpoints
from secure_memory._core.access import permissions
from secure_memory._core.access.permissions import BACKGROUND, Caller, Request
from secure_memory._core.control import catalog
from secure_memory._core.control.catalog import EVERY_GENERATION, StoreRow
from secure_memory._core.control.dossiers import Dossiers, has_expired
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory._core.gate.opened import Change, OpenedStore, Stale
from secure_memory._core.gate.passage import Decide, Passage, Task, left_undone_on_trouble, pass_all
from secure_memory._core.gate.stores import Stores, lock_name, retrying
from secure_memory._core.keys.decisions import Tenant
from secure_memory._core.store import file
from secure_memory._core.store.folder import StoreName
from secure_memory._core.store.reader import Clearance, Reader
from secure_memory._core.store.work import Work
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import StoreSecrets
from secure_memory.errors import (
    ControlDamaged,
    Damaged,
    Erased,
    Forbidden,
    MustRetain,
    Refused,
    StorageFailed,
    VaultError,
)
from secure_memory.records import Progress
from secure_memory.verify.events import from_ranges

T = TypeVar("T")
BEING_MADE = "new-"
_BUSY_SECONDS, _REST_PER_WORK, _LONGEST_REST_SECONDS = 0.1, 9, 0.2


@dataclass(slots=True)
class Handle:
    """One caller's way to one person's memory for one purpose. It stays with the store that it first met."""

    gate: "Gate"
    caller: Caller
    tenant: str
    user: str = field(repr=False)
    purpose: str
    store_id: str | None = None
    is_temporary: bool = False
    # Saves the first call a second search. Opening the store reads its row anew.
    found: StoreRow | None = field(default=None, repr=False)

    def request(self, action: str) -> Request:
        return Request(self.caller, self.tenant, action, self.purpose, self.user)

    def choose(self, rows: list[StoreRow]) -> StoreRow | None:
        """Among the person's stores: a temporary one belongs to the handle that made it."""
        rows = [row for row in rows if row.purpose == self.purpose and bool(row.expires_at) == self.is_temporary]
        return next((row for row in rows if not self.is_temporary or row.id == self.store_id), None)

    def call(self, action: str, operation: Callable[[Work], T], decide: Decide[T] | None = None) -> T:
        """A single call is a batch of one."""
        call = Call(self.request(action), operation, decide, handle=self)
        self.gate.serve([call])
        return call.result


@dataclass(slots=True, kw_only=True)
class Call(Task[T]):
    handle: Handle


class Use(NamedTuple):
    """An event about a store, with the items that it released."""

    seq: int
    at: datetime
    action: str
    credential: str
    items: list[int]
    is_write: bool


class Gate(Stores):
    def __init__(self, control: ControlPlane, most_open_stores: int) -> None:
        super().__init__(control, most_open_stores)
        self._last_call, self._under_way = 0.0, list[None]()
        # Told of the tenant and the store after each call.
        self.on_call: Callable[[str, str | None], None] = lambda *_: None

    def serve(self, calls: Sequence[Call[Any]], answer: Callable[[], object] = lambda: None) -> None:
        """The entrance for callers. The calls share one commit, and `answer` is called as soon as that is durable.

        A single call is done when this returns, or raises. Of several, those are left undone that would have to wait
        or be refused, so that they hold up no other.
        """
        self._under_way.append(None)
        try:
            if len(calls) != 1:
                self._attempt(calls, answer)
                return
            with self.control.logging_refusals(calls[0].request):
                retrying(lambda: self._attempt(calls, answer))
        finally:
            self._last_call = time.monotonic()
            self._under_way.pop()
            for call in calls:
                self.on_call(call.handle.tenant, call.handle.store_id if call.is_done else None)

    def idle_seconds(self) -> float:
        """How long no caller has been served."""
        return 0.0 if self._under_way else time.monotonic() - self._last_call

    def work_on(
        self, request: Request, store_id: str, operation: Callable[[Work], T], decide: Decide[T] | None = None
    ) -> T | None:
        """The entrance for the vault's own work. Return None if the store has been erased."""

        def perform(opened: OpenedStore) -> T:
            if opened.row.tenant != self.control.decided.tenant_ids.get(request.tenant):
                raise Forbidden("The store belongs to another tenant.")
            if request.caller is BACKGROUND:
                # Its looks reach no commit, where this is otherwise checked.
                permissions.check_use(self.control.decided, opened.row.subject, opened.row.purpose, request.action)
            return self.perform(opened, request, operation, decide)

        return self.visit(store_id, perform)

    def inspect(self, store_id: str, look: Callable[[Reader], T]) -> T | None:
        """The entrance for inspection without content. Return None if the store has been erased."""

        def perform(opened: OpenedStore) -> T:
            with opened.work(Clearance("none")) as work:
                return look(work)

        return self.visit(store_id, perform)

    def handle(self, request: Request, binding: str | None, *, is_temporary: bool = False) -> Handle:
        """Bind a handle to the person's store, if they have one, so that it notices their erasure."""
        decided = self.control.decided
        if request.tenant not in decided.tenant_ids or self.control.ledger.has_grown():
            self.control.refresh()
        tenant = decided.tenants.get(decided.tenant_ids.get(request.tenant, ""))
        purpose = request.purpose or (tenant.policy.default_purpose if tenant else "")
        handle = Handle(self, request.caller, request.tenant, request.user or "", purpose, binding, is_temporary)
        with self.control.logging_refusals(handle.request(request.action)):
            tenant = self.control.precheck(handle.request(request.action))
        if not binding and (row := self._find(handle, tenant)):
            handle.store_id, handle.found = row.id, row
        return handle

    def stores_of(self, tenant: Tenant, user: str) -> list[StoreRow]:
        try:
            with self.control.database.read() as sql:
                return self.control.catalog.of_user(sql, tenant.id, user)
        except ControlDamaged:
            # A tenant that another process has removed, or a key that it has replaced, looks like damage.
            self.control.refresh()
            with self.control.database.read() as sql:
                return self.control.catalog.of_user(sql, tenant.id, user)

    def store_ids(self, tenant_id: str) -> list[str]:
        with self.control.database.read() as sql:
            return self.control.catalog.ids(sql, tenant_id)

    def each_store(self, tenant_id: str, task: Callable[[str], object], progress: Progress | None) -> list[str]:
        """Give a task each store's id, resting while callers are at work. Return those that cannot be read."""
        store_ids, unreadable = self.store_ids(tenant_id), []
        for done, store_id in enumerate(store_ids, 1):
            began = time.monotonic()
            try:
                task(store_id)
            except (Damaged, StorageFailed):
                unreadable.append(store_id)
            if progress:
                progress(done, len(store_ids))
            if self.idle_seconds() < time.monotonic() - began + _BUSY_SECONDS:
                time.sleep(min(_LONGEST_REST_SECONDS, _REST_PER_WORK * (time.monotonic() - began)))
        return unreadable

    def waiting(self, tenant_id: str, most: int) -> list[tuple[str, datetime]]:
        """The stores in which any process has left work for the background. Oldest first."""
        with self.control.database.glance() as sql:
            return [(store_id, clock.from_micros(since)) for store_id, since in catalog.waiting(sql, tenant_id, most)]

    def end_waiting(self, store_id: str, position: int, began: datetime) -> None:
        """The background, which `began` then, has finished a store up to a position. It goes with the next commit."""
        micros = clock.to_micros(began)
        self.control.database.defer(lambda sql: catalog.end_waiting(sql, store_id, position, micros), [store_id])

    def user_of(self, store_id: str) -> str:
        """Empty if the store has been erased."""
        with self.control.database.read() as sql:
            row = self.control.catalog.get(sql, store_id)
            return self.control.catalog.open(row).user if row else ""

    def uses(self, store_id: str, among: range | datetime | None = None) -> tuple[str, list[Use]]:
        """A store's user id, and what the log says about it: among some events, since a time, or ever."""
        with self.control.database.read() as sql:
            if not (row := self.control.catalog.get(sql, store_id)):
                return "", []
            log, secrets = self.control.log_of(sql, row.tenant), self.control.catalog.open(row)
            span = log.since(clock.to_text(among)) if isinstance(among, datetime) else among
            return secrets.user, [_use(*found) for found in log.about(secrets.audit_key, span)]

    def make_durable(self, store_id: str) -> None:
        """Have the store's own file hold every write, so that the journal can drop them."""
        self.visit(store_id, OpenedStore.make_durable)
        self.control.refresh()

    def _attempt(self, calls: Sequence[Call[Any]], answer: Callable[[], object]) -> None:
        self.control.database.require_open()
        is_alone, by_store = len(calls) == 1, dict[str, tuple[StoreRow, list[Call[Any]]]]()
        # Step 2: find each store, lock it and open it.
        for call in calls:
            with left_undone_on_trouble(is_alone=is_alone):
                if row := self._store_for(call):
                    by_store.setdefault(row.id, (row, []))[1].append(call)
                elif is_alone:
                    self._serve_without_store(call)
        self._look_ahead(by_store)
        with ExitStack() as held:
            passages = []
            for row, its_calls in by_store.values():
                # Among several stores, one that meets trouble lets go of its lock at once.
                with left_undone_on_trouble(is_alone=is_alone), nullcontext(held) if is_alone else ExitStack() as stack:
                    if self._take_turn(stack, row, may_wait=len(its_calls) == len(calls)):
                        opened = stack.enter_context(self.opened(row.id))
                        if any(call.handle.user != opened.secrets.user for call in its_calls):
                            raise ControlDamaged("An envelope holds another person's id than its row.")
                        passages.append(Passage(stack, self.control, opened, its_calls))
                        if not is_alone:
                            held.enter_context(stack.pop_all())

            def bind_and_answer() -> None:
                for store_id, (_, its_calls) in by_store.items():
                    for call in its_calls:
                        call.handle.store_id = store_id if call.is_done else call.handle.store_id
                answer()

            pass_all(self.control, passages, is_alone=is_alone, answer=bind_and_answer)

    def _look_ahead(self, store_ids: Collection[str]) -> None:
        """These are about to be opened."""

    def _take_turn(self, stack: ExitStack, row: StoreRow, *, may_wait: bool) -> bool:
        """Whoever holds several locks must not wait for one, or two holders could wait for each other."""
        if may_wait:
            stack.enter_context(self.locked(row.subject))
            return True
        # A node opens a store over the network, which the others are not to wait for.
        is_at_hand = not self.is_node or self._pool.has(row.id)
        return is_at_hand and stack.enter_context(self.control.local_lock(lock_name(row.subject), wait=False))

    def _store_for(self, call: Call[Any]) -> StoreRow | None:
        # Read first, since another thread with the same handle may make the store during the search.
        bound_to = call.handle.store_id
        row = self._find(call.handle, self.control.precheck(call.request))
        if bound_to and (row is None or row.id != bound_to):
            self.control.refresh()
            raise Stale if row and self.control.decided.is_erased(row.id) else Erased
        if row and row.expires_at and row.expires_at <= clock.to_micros(clock.now()):
            raise Erased("This temporary memory has ended.")
        return row

    def _find(self, handle: Handle, tenant: Tenant) -> StoreRow | None:
        known, handle.found = handle.found, None
        if not handle.is_temporary:
            known = self._pool.known_row((tenant.id, handle.user, handle.purpose)) or known
        if known and not self.control.decided.is_erased(known.id):
            return known
        return handle.choose(self.stores_of(tenant, handle.user))

    def _serve_without_store(self, call: Call[Any]) -> None:
        """Run the operation on an empty store in memory. If it stores something, that is a new store's first record."""
        control, handle = self.control, call.handle
        conditions = control.conditions(control.precheck(call.request).id, handle.purpose)
        clearance = permissions.clearance_for(call.request, may_release=True)
        with file.blank_work(clearance, conditions, control.decided.instances) as work:
            result = call.operation(work)
            if work.has_changes:
                with self._making_a_store() as name:
                    self._create_store(call, work, name)
            else:
                control.transact(call.request, lambda transaction: _still_without_store(transaction, handle).log(), ())
        call.result, call.is_done = result, True

    @contextmanager
    def _making_a_store(self) -> Iterator[StoreName]:
        """After a crash the lock's file is left, and tells of a store's file that may have no row."""
        name = StoreName(sealing.new_id(), 1)
        with self.control.local_lock(BEING_MADE + name.id):
            try:
                yield name
            except (Stale, Refused):
                # After any other error the commit may have gone through, and then the file is needed.
                self.control.folder.remove(name.id, below_generation=EVERY_GENERATION)
                self.control.remove_local_lock(BEING_MADE + name.id)
                raise
            self.control.remove_local_lock(BEING_MADE + name.id)

    def _create_store(self, call: Call[Any], work: Work, name: StoreName) -> None:
        control, handle = self.control, call.handle
        secrets = StoreSecrets(sealing.new_key(), sealing.new_key(), handle.user)
        change, rules = Change(work, name.id, secrets), work.rules
        self._make_file(name, secrets.store_key)
        crashpoints.reach("store created")

        def register(transaction: Transaction) -> StoreRow:
            if rules is not _still_without_store(transaction, handle).tenant.rules_for(handle.purpose):
                raise Stale
            for tombstone in Dossiers(transaction, "tombstone").of_user(handle.user):
                if tombstone.fields["purpose"] in (None, handle.purpose) and not has_expired(control, tombstone):
                    raise Erased("This user id was erased, and the policy's tombstone still blocks it.")
            if handle.is_temporary and rules.has_minimum:
                raise MustRetain("A purpose with a legal minimum has no temporary memory.")
            ends = clock.to_micros(rules.temporary_for.after(work.now)) if handle.is_temporary else 0
            row = control.catalog.enrol(
                transaction.sql, transaction.tenant.id, name.id, handle.purpose, secrets, expires_at=ends
            )
            transaction.log("store.create")
            change.record(transaction, 0)
            return row

        # The database shows its locks, so this one's name must not tell whom it is for.
        person = sealing.mac(control.keyring.key_set(0).mac, "lock", handle.tenant, handle.user).hex()
        row = control.transact(call.request, register, [person])
        handle.store_id = name.id
        # Opening applies the record. If that fails, the write is safe in the journal.
        with suppress(VaultError, Stale), self.locked(row.subject), self.opened(row.id):
            pass

    def _make_file(self, name: StoreName, key: bytes) -> None:
        file.create(self.control.folder, name, key)


def _still_without_store(transaction: Transaction, handle: Handle) -> Transaction:
    """Raise Stale if the person has got a store meanwhile. A restriction holds also for someone without one."""
    control = transaction.control
    rows = control.catalog.everything_of(transaction.sql, transaction.tenant.id, handle.user)
    if handle.choose(rows):
        raise Stale
    if rows:
        permissions.check_use(control.decided, rows[0].subject, handle.purpose, transaction.request.action)
    return transaction


def _use(event: dict[str, Any], private: dict[str, Any]) -> Use:
    at, items = datetime.fromisoformat(event["time"]), [*from_ranges(private.get("read", ()))]
    return Use(event["seq"], at, event["action"], event["credential"], items, "position" in private)
