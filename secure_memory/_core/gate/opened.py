"""An open store, and the steps that keep it in agreement with the journal, the log and the ledger."""

from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from secure_memory._base import crashpoints
from secure_memory._core.access.permissions import BACKGROUND, Request
from secure_memory._core.control import journal
from secure_memory._core.control.catalog import Listing, StoreRow, listed_among, trim_journal
from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory._core.store import selection
from secure_memory._core.store.file import StoreFile
from secure_memory._core.store.folder import StoreFolder, StoreName
from secure_memory._core.store.reader import Clearance
from secure_memory._core.store.work import Work
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import StoreSecrets
from secure_memory.errors import ControlDamaged, StorageFailed, StoreAhead, VaultError

_TRIM_RECORDS, _TRIM_BYTES = 256, 4 * 2**20
# Key generations begin anew above this after each restore, so that one name never has two keys.
_INSTANCE_SHIFT = 20


class Stale(Exception):
    """Another process got in between the preparation and the transaction. Start again."""


class Overtaken(Stale):
    """Another node wrote first. The open store is only behind, and can catch up."""


def next_generation(control: ControlPlane, row: StoreRow) -> int:
    return max(row.generation + 1, control.decided.instances - 1 << _INSTANCE_SHIFT)


class Change:
    """An operation's work, ready for the log and the journal. A read has nothing `sealed`."""

    def __init__(self, work: Work, store_id: str, secrets: StoreSecrets) -> None:
        self.work, self._store_id, self._audit_key = work, store_id, secrets.audit_key
        self.before, self._private, self.sealed = work.position, work.for_the_log(), b""
        if work.has_changes:
            self.sealed = journal.seal(secrets.store_key, store_id, self.before + 1, work.finish())
            self._private["position"] = work.position

    def record(self, transaction: Transaction, events_so_far: int) -> None:
        head, is_behind = self.work.position, self.work.is_behind
        transaction.log_for_store(
            self._store_id, self._audit_key, head, events_so_far, self._private, is_behind=is_behind
        )
        if self.sealed:
            journal.append(transaction.sql, self._store_id, self.work.position, self.sealed)


class OpenedStore:
    """Use under the person's lock, except for `close`."""

    file: StoreFile

    def __init__(self, control: ControlPlane, row: StoreRow, folder: StoreFolder) -> None:
        self._control, self.row, self._folder = control, row, folder
        self.secrets = control.catalog.open(row)
        self.is_usable = True
        self._position, self._durable, self._untrimmed_bytes = row.head, row.durable, 0
        self._forgets = 0
        self._open()

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left in the file that the ledger, as last seen, has decided to remove."""
        decided = self._control.decided
        is_gone = decided.is_erased(self.row.id) or decided.tenants[self.row.tenant].is_removed
        return not is_gone and self._forgets == decided.count_forgets(self.row.id)

    def work(self, clearance: Clearance | None = None) -> AbstractContextManager[Work]:
        """A transaction on the file. It is rolled back unless `keep` is called inside it."""
        conditions = self._control.conditions(self.row.tenant, self.row.purpose)
        return self.file.work(clearance or Clearance(), conditions, self._control.decided.instances)

    def catch_up(self, *, for_certain: bool) -> None:
        """Apply the acknowledged writes that the file lacks. Where a commit will check, some may be missed."""
        with self._control.database.read() as sql:
            self._replay(sql)

    def check_current(self, sql: Sql, position: int, *, is_write: bool = False) -> int:
        """Return the number of the store's events."""
        head, _, events = self._positions(sql)
        if head != position:
            raise Stale
        return events

    def check(self, transaction: Transaction, changes: list[Change]) -> int:
        """Raise Stale unless all that the changes rest on still holds. Return the number of the store's events."""
        first = changes[0]
        events = self.check_current(transaction.sql, first.before, is_write=any(one.sealed for one in changes))
        is_settled = first.work.forgets == self._control.decided.count_forgets(self.row.id)
        if not is_settled or first.work.rules is not transaction.tenant.rules_for(self.row.purpose):
            raise Stale
        return events

    def keep(self, changes: list[Change]) -> None:
        """Commit the store's transaction, once the control transaction has its changes."""
        self._position, self._forgets = changes[-1].work.position, changes[-1].work.forgets
        if size := sum(len(change.sealed) for change in changes):
            self._untrimmed_bytes += size
            try:
                self.file.commit()
                crashpoints.reach("store committed")
            except VaultError:
                # The write is safe in the journal, so the caller may be told so. The next opening applies it.
                self.is_usable = False

    def settle(self) -> None:
        """Carry out what the ledger has decided about this store: after `forget`, a crash or a restore."""
        decided = self._control.decided
        if self._forgets < (forgets := decided.count_forgets(self.row.id)):
            with self.work() as work:
                selection.carry_out(work, self.secrets.audit_key, decided.forgets(self.row.id, work.forgets, forgets))
                self._forgets = work.forgets = forgets
                if work.has_changes:
                    # The summaries that went with the items are to be made anew.
                    work.is_behind = True
                    change = Change(work, self.row.id, self.secrets)
                    self._control.transact(
                        self.own_request("store.purge"), lambda t: change.record(t, self.check(t, [change]))
                    )
                    self.keep([change])
            if not self.is_usable:
                raise Stale
            self.file.clear_caches()
            self.make_durable(scrub=True)
            self._control.refresh()
            self._control.database.scrub_log()
        if forgets and decided.is_key_condemned(self.row.id, self.row.generation):
            self.rekey()

    def make_durable(self, *, scrub: bool = False) -> None:
        """Save the store, after which the journal may drop its records. `scrub` leaves no trace of deleted items."""
        if self.is_usable and (scrub or self._position > self._durable):
            self._save(scrub=scrub)

    def trim_if_due(self) -> None:
        if self._is_trim_due():
            with suppress(VaultError, Stale):
                self.make_durable()

    def close(self) -> None:
        with suppress(VaultError):
            self.make_durable()
        self.is_usable = False
        self.file.close()

    def rekey(self) -> None:
        control = self._control
        generation = next_generation(control, self.row)
        row, secrets = replace(self.row, generation=generation), replace(self.secrets, store_key=sealing.new_key())
        with self.work() as work:
            position = work.position
        self.file.export(row.name, secrets.store_key, self._folder)
        crashpoints.reach("store exported")

        def switch(transaction: Transaction) -> None:
            events = self.check_current(transaction.sql, position, is_write=True)
            transaction.log_for_store(row.id, secrets.audit_key, position, events, {})
            control.catalog.switch_key(transaction.sql, control.catalog.sealed(row, secrets, transaction.epoch))
            self._keep_exported(transaction.sql, row.name)

        control.transact(self.own_request("store.rekey"), switch)
        self.is_usable = False
        control.sweep()
        with suppress(StorageFailed):
            self._folder.remove(row.id, below_generation=generation)
        old_file, self.file = self.file, StoreFile(self._folder, row.name, secrets.store_key)
        old_file.close()
        self.row, self.secrets, self.is_usable = row, secrets, True
        self._position = self._durable = position

    def own_request(self, action: str) -> Request:
        return Request(BACKGROUND, self._control.decided.tenants[self.row.tenant].name, action)

    def _open(self) -> None:
        with self._control.database.read() as sql:
            self._open_file(sql)

    def _open_file(self, sql: Sql) -> None:
        self.file = StoreFile(self._folder, self.row.name, self.secrets.store_key)
        try:
            self._replay(sql)
        except BaseException:
            self.file.close()
            raise

    def _replay(self, sql: Sql) -> None:
        with self.work() as work:
            head, _, _ = self._positions(sql)
            if work.position > head:
                raise StoreAhead
            for record in journal.records(sql, self.secrets.store_key, self.row.id, after=work.position, head=head):
                work.replay(record)
                self._untrimmed_bytes += len(record)
            self.file.commit()
            self._position, self._forgets = head, work.forgets

    def _save(self, *, scrub: bool) -> None:
        name, position = self.row.name, self._position

        def trim(sql: Sql) -> None:
            # A running backup needs every record since it copied this store.
            with self._control.local_lock("backup", wait=False) as is_free:
                if is_free:
                    trim_journal(sql, name, position)
                else:
                    self._durable = min(self._durable, position - 1)

        if self.file.checkpoint(scrub=scrub):
            crashpoints.reach("store synced")
            self._durable, self._untrimmed_bytes = position, 0
            self._control.database.defer(trim, [name.id])

    def _is_trim_due(self) -> bool:
        return self._position - self._durable >= _TRIM_RECORDS or self._untrimmed_bytes >= _TRIM_BYTES

    def _keep_exported(self, sql: Sql, name: StoreName) -> None:
        """The new file already lies where it belongs."""

    def _positions(self, sql: Sql) -> tuple[int, int, int]:
        """The head, the durable position and the number of events. Raise Stale once erased or re-keyed."""
        return self._positions_in(listed_among(sql, [self.row.id]).get(self.row.id))

    def _positions_in(self, found: Listing | None) -> tuple[int, int, int]:
        if not found or found.generation != self.row.generation or self._control.decided.is_erased(self.row.id):
            raise Stale
        *_, head, durable, events = found
        if not (isinstance(head, int) and isinstance(durable, int) and isinstance(events, int)):
            raise ControlDamaged("A store's position is damaged.")
        return head, durable, events
