"""The control transaction: check against the ledger, act, and log, all in one commit."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from secure_memory._base import clock, crashpoints, files
from secure_memory._base.inputs import check_name
from secure_memory._core.access.permissions import (
    BACKGROUND,
    LOCAL,
    Caller,
    Request,
    authorize,
    check_credential,
    require_local,
)
from secure_memory._core.control import recovery, summary
from secure_memory._core.control.catalog import Catalog, StoreRow, drop_garbage, garbage, move_head
from secure_memory._core.control.database import ControlDatabase, Sql
from secure_memory._core.control.log import Log, lock_on
from secure_memory._core.control.sealed_rows import SealedRows
from secure_memory._core.control.segments import Segments
from secure_memory._core.keys.decisions import Decision, Tenant
from secure_memory._core.keys.keyring import Keyring
from secure_memory._core.keys.ledger import Ledger, RehearsedLedger
from secure_memory._core.keys.replicas import Replica
from secure_memory._core.keys.timekeeper import Timekeeper
from secure_memory._core.policy.model import Webhook
from secure_memory._core.store.folder import StoreFolder
from secure_memory._core.store.reader import Conditions
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import EpochKey
from secure_memory.errors import (
    Forbidden,
    Refused,
    StorageFailed,
    StoreDamaged,
    TenantRemoved,
    UnknownTenant,
    VaultError,
)
from secure_memory.verify.checkpoints import Signer
from secure_memory.verify.events import Event

_CAUGHT_UP = "caught up"
# What the holder of the keyring can still do in a tenant that has been removed.
_AFTER_REMOVAL = ("audit.", "receipt.", "tenant.remove")
# What shows no memory and decides nothing, and so goes on in a vault that has found itself behind.
_WHEN_OVERTAKEN = ("audit.", "breach", "check", "credential.list", "policy.read", "status")

T = TypeVar("T")


class ControlPlane:
    """The keyring, the ledger and the control database of one vault, and the transaction that keeps them in step."""

    def __init__(self, directory: Path, database: ControlDatabase, keyring: Keyring, ledger: Ledger) -> None:
        self.directory, self.database, self.keyring, self.ledger = directory, database, keyring, ledger
        self.decided = ledger.decided
        self.catalog = Catalog(keyring, self.decided)
        last_decision = datetime.fromisoformat(ledger.last.time)
        self.time = Timekeeper(
            keyring.storage, self.decided, last_decision, may_write=not isinstance(ledger, RehearsedLedger)
        )
        self.folder = StoreFolder(directory)
        self.segments = Segments(directory, lambda sql: self.rows(sql, "", "log archive"))
        # The tenants in whose logs this process may have left events without a number.
        self.unsequenced: set[str] = set()
        self._locks, self.lock = str(directory / "locks"), database.lock
        # Called inside the transaction that first sees a decision, whichever process made it.
        self.listeners: list[Callable[[Decision], None]] = []
        self.known_credentials: dict[tuple[str, str], dict[str, Any]] = {}
        # By tenant: how many revocations have been seen, and the records of its credentials among them.
        self.known_revocations: dict[str, tuple[int, dict[str, dict[str, Any]]]] = {}
        # Those of this process's settings.
        self.named_replicas: tuple[Replica, ...] = ()
        self._announced = ledger.count
        self._swept = 0

    @property
    def is_open(self) -> bool:
        return self.database.is_ours

    def commit(self, job: Callable[[Sql], T], locks: Collection[str] | None = None) -> T:
        """Run a job against a control database that has caught up with the ledger. One with `locks` decides nothing."""

        def caught_up(sql: Sql) -> tuple[T, int]:
            # Once for all the jobs of a commit, since each of them had arrived before it began.
            if _CAUGHT_UP not in sql.memo:
                self.catch_up(sql)
            return job(sql), self.ledger.count

        try:
            result, decisions = self.database.commit(caught_up, locks)
        except recovery.NeedsWholeDatabase:
            result, decisions = self.database.commit(caught_up)
        self.ledger.committed = max(self.ledger.committed, decisions)
        if decisions > self._swept or (self.ledger.is_summary_damaged and self.ledger.is_summary_due):
            self._swept = decisions
            # The keys are gone already, so what cannot be done now waits for the next decision or opening.
            with suppress(VaultError):
                self.sweep()
                self._summarise()
        return result

    def _summarise(self) -> None:
        if self.ledger.is_summary_due:
            self.ledger.lean_on_summary()
        if self.ledger.is_summary_due:
            self.commit(lambda sql: summary.save(sql, self.ledger.summary()), ["summary"])
            self.ledger.lean_on_summary()

    def log_of(self, sql: Sql, tenant_id: str) -> Log:
        return Log(sql, tenant_id, self.segments)

    def sequence(self, tenant_id: str) -> int:
        """Before a log is read. Return its size, which covers every acknowledged operation and survives a failover."""
        self.unsequenced.discard(tenant_id)
        return self.commit(lambda sql: Log(sql, tenant_id).sequence(), [lock_on(tenant_id)])

    def catch_up(self, sql: Sql) -> None:
        self.ledger.refresh()
        recovery.roll_forward(sql, self.keyring, self.ledger, self.catalog)
        for decision in self.ledger.since(self._announced) if self._announced < self.ledger.count else ():
            self._announced += 1
            if decision.kind == "keys.retire":
                self.keyring.drop_cached_epochs(decision.tenant or "", below=decision.details["below"])
            for listener in self.listeners:
                listener(decision)
        sql.memo[_CAUGHT_UP] = True

    def rows(self, sql: Sql, tenant_id: str, kind: str) -> SealedRows:
        """Those of the whole vault have no tenant's id."""
        return SealedRows(sql, self.catalog.mac_keys, tenant_id, kind)

    def signers(self, tenant_id: str) -> tuple[Signer, Signer]:
        return self.keyring.signers(tenant_id, self.decided.key_set)

    def local_lock(self, name: str, *, wait: bool = True) -> files.Lock:
        """A lock on what lies in the vault's directory. `lock` reaches other nodes too."""
        return files.Lock(f"{self._locks}/{name}", wait=wait)

    def remove_local_lock(self, name: str) -> None:
        with suppress(OSError):
            Path(self._locks, name).unlink()

    def refresh(self) -> None:
        self.commit(lambda _: None, ())

    def require_ready(self) -> None:
        self.refresh()
        if self.keyring.overtaken:
            raise copy(self.keyring.overtaken)

    def sweep(self) -> None:
        """Remove the files whose keys have been destroyed."""
        with self.database.read() as sql:
            doomed = garbage(sql)
            # An edit of this table must not be able to delete a live file.
            live = {store_id: row.generation for store_id, _ in doomed if (row := self.catalog.get(sql, store_id))}
        removed = []
        for store_id, below in doomed:
            with suppress(StorageFailed):
                self.folder.remove(store_id, below_generation=live.get(store_id, below))
                removed.append((store_id, below))
                crashpoints.reach("store files removed")
        if doomed:
            self.database.commit(lambda sql: drop_garbage(sql, removed), ["garbage"])
            self.database.scrub_log()

    def tenant_names(self, caller: Caller) -> list[str]:
        self.refresh()
        check_credential(caller, self.decided)
        return [tenant.name for tenant in self.decided.living if caller.tenant_id in (None, tenant.id)]

    def confirm_time(self, caller: Caller) -> datetime:
        require_local(caller)
        self.log_everywhere("time.confirm", {})
        return self.time.confirm()

    def count_usage(self, tenant_id: str, day: int, added: int) -> int | None:
        """Add to the bytes that all nodes have stored for a tenant on a day, and return them, unless it is over."""

        def add(sql: Sql) -> int | None:
            rows = self.rows(sql, tenant_id, "usage")
            row = rows.get("bytes") or {"day": day, "bytes": 0}
            # Around midnight another node's clock may be in tomorrow already. Any later day was a clock's mistake.
            if row["day"] == day + 1:
                return None
            total: int = added + (row["bytes"] if row["day"] == day else 0)
            if added and not self.decided.tenants[tenant_id].is_removed:
                rows.put("bytes", {"day": day, "bytes": total})
            return total

        return self.commit(add, [f"usage {tenant_id}"])

    def conditions(self, tenant_id: str, purpose: str) -> Conditions:
        time = self.time.read()
        return Conditions(self.decided.tenants[tenant_id].rules_for(purpose), time.now, time.reached)

    def admit(self, request: Request) -> Tenant:
        """Check a request against the ledger as last seen. It binds only inside a transaction."""
        check_credential(request.caller, self.decided)
        tenant_id = self.decided.tenant_ids.get(request.tenant)
        if request.caller.tenant_id not in (None, tenant_id):
            raise Forbidden("The credential is for another tenant.")
        if tenant_id is None:
            raise UnknownTenant(f"The vault has no tenant `{request.tenant}`.")
        tenant = self.decided.tenants[tenant_id]
        if tenant.is_removed and not (request.caller == LOCAL and request.action.startswith(_AFTER_REMOVAL)):
            raise TenantRemoved
        if self.keyring.overtaken and not request.action.startswith(_WHEN_OVERTAKEN):
            raise copy(self.keyring.overtaken)
        authorize(request, tenant)
        return tenant

    def precheck(self, request: Request) -> Tenant:
        """Refuse before any store is opened, but never on an outdated view of the ledger."""
        try:
            return self.admit(request)
        except Refused:
            self.refresh()
            return self.admit(request)

    def transact(self, request: Request, job: Callable[["Transaction"], T], locks: Collection[str] | None = None) -> T:
        return self.commit(lambda sql: job(Transaction(self, sql, request, self.admit(request))), locks)

    def run(
        self,
        caller: Caller,
        tenant: str,
        action: str,
        job: Callable[["Transaction"], T],
        locks: Collection[str] | None = None,
    ) -> T:
        """A whole operation on a tenant that needs one transaction."""
        request = Request(caller, check_name(tenant, "tenant"), action)
        with self.logging_refusals(request):
            return self.transact(request, job, locks)

    def permit(self, caller: Caller, tenant: str, action: str) -> Tenant:
        return self.run(caller, tenant, action, lambda transaction: transaction.tenant, ())

    def decide_for_all(
        self, sql: Sql, kind: str, details: dict[str, Any], document: dict[str, Any] | None = None
    ) -> None:
        """Like `Transaction.decide`, for the whole vault."""
        self.ledger.append(kind, None, LOCAL.id, details, document)
        self.catch_up(sql)

    def log_everywhere(self, action: str, detail: dict[str, Any]) -> None:
        """Log in every tenant what the holder of the keyring did to the whole vault."""
        self.commit(lambda sql: self.log_to_all(sql, action, detail))

    def log_to_all(self, sql: Sql, action: str, detail: dict[str, Any]) -> None:
        for tenant in self.decided.living:
            Transaction(self, sql, Request(LOCAL, tenant.name, action), tenant).log(detail=detail)

    @contextmanager
    def logging_refusals(self, request: Request) -> Iterator[None]:
        try:
            yield
        except (Refused, StoreDamaged) as refusal:
            # In the caller's own log, so that one tenant cannot write into another's.
            tenant_id = request.caller.tenant_id or self.decided.tenant_ids.get(request.tenant)
            if tenant_id and not (tenant := self.decided.tenants[tenant_id]).is_removed:
                code = refusal.code
                self.commit(lambda sql: Transaction(self, sql, request, tenant).log(outcome=code), ())
            raise


@dataclass(slots=True)
class Transaction:
    """An admitted request, inside the control transaction."""

    control: ControlPlane
    sql: Sql
    request: Request
    tenant: Tenant

    @property
    def epoch(self) -> EpochKey:
        return self.control.catalog.epoch(self.sql, self.tenant.id)

    def rows(self, kind: str) -> SealedRows:
        return self.control.rows(self.sql, self.tenant.id, kind)

    def webhook_secret(self, receiver: Webhook) -> bytes:
        """Derived, so that no policy, backup or log holds it."""
        key = self.control.catalog.mac_keys[0]
        return sealing.mac(key, "webhook secret", self.tenant.id, receiver.url, receiver.secret_version)

    def stores_of(self, user: str) -> list[StoreRow]:
        return self.control.catalog.of_user(self.sql, self.tenant.id, user)

    def log(self, action: str | None = None, detail: dict[str, Any] | None = None, *, outcome: str = "ok") -> None:
        Log(self.sql, self.tenant.id).append(self._event(action, outcome, detail or {}))

    def log_for_store(
        self,
        store_id: str,
        audit_key: bytes,
        head: int,
        events: int,
        private: dict[str, Any],
        *,
        is_behind: bool = False,
    ) -> None:
        """Log an event that only the store's audit key ties to it, after its `events` so far, and move its head."""
        is_news = is_behind or ("position" in private and self.request.caller is not BACKGROUND)
        move_head(self.sql, store_id, head, events + 1, clock.to_micros(clock.now()) if is_news else 0)
        Log(self.sql, self.tenant.id).append(self._event(None, "ok", {}), audit_key, private | {"count": events + 1})

    def _event(self, action: str | None, outcome: str, detail: dict[str, Any]) -> Event:
        self.control.unsequenced.add(self.tenant.id)
        request, policy, time = self.request, self.tenant.policy_hash, clock.to_text(clock.now())
        operator = self.control.ledger.operator if request.caller is LOCAL else None
        action, credential = action or request.action, request.caller.id
        return Event(action, credential, policy, time, outcome, self.purpose, detail, operator=operator)

    def decide(self, kind: str, details: dict[str, Any], document: dict[str, Any] | None = None) -> Decision:
        """Record a decision and carry it out. Call it last: nothing after it can undo it."""
        details = {"policy": self.tenant.policy_hash, "purpose": self.purpose, "case": self.request.case} | details
        decision = self.control.ledger.append(kind, self.tenant.id, self.request.caller.id, details, document)
        self.control.catch_up(self.sql)
        return decision

    @property
    def purpose(self) -> str | None:
        """An undeclared purpose is the caller's own text, which stays out of the log."""
        return self.request.purpose if self.request.purpose in self.tenant.policy.purposes else None
