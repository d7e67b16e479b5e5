"""Key epochs: rotating to a new one while the vault serves, and retiring the old ones."""

import os
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

from secure_memory._base import clock, crashpoints
from secure_memory._base.files import StrPath
from secure_memory._base.inputs import check_path
from secure_memory._core.access.permissions import Caller, Request, require_local
from secure_memory._core.control import sqlite
from secure_memory._core.control.catalog import (
    StoreRow,
    drop_envelopes_before,
    has_envelopes_before,
    listed,
    without_envelope,
)
from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory._core.gate.gate import Gate
from secure_memory._core.gate.opened import Stale
from secure_memory._core.gate.stores import retrying
from secure_memory._core.keys.hsm import Hsm
from secure_memory._core.keys.providers import Custody
from secure_memory._core.keys.storage import COPY, KeyringDirectory
from secure_memory._core.lifecycle.known_backups import require_proof
from secure_memory.crypto.envelope import EpochKey
from secure_memory.errors import Busy, ControlDamaged, InvalidInput, Refused, RetirementUnsafe, StoreDamaged
from secure_memory.records import Progress

# Writers wait for one batch at most.
_BATCH = 500


@dataclass(frozen=True, slots=True)
class KeyStatus:
    """`old_epochs` can still open old backups; `receipts_not_final` wait for their retirement."""

    epoch: int
    epoch_since: datetime
    old_epochs: list[int]
    stores: int
    receipts_not_final: int


class Keys:
    def __init__(self, gate: Gate, caller: Caller) -> None:
        self._gate, self._control, self._caller = gate, gate.control, caller

    @property
    def provider(self) -> str:
        """`file`, `passphrase` or `pkcs11`."""
        return self._control.keyring.provider_name

    def is_provider_there(self) -> bool:
        """Whether the HSM, if there is one, still answers. Keys are cached, so nothing else would notice."""
        return self._control.keyring.is_provider_there()

    def unfinished_moves(self) -> list[str]:
        """The tokens in which an interrupted `move` may have left keys."""
        return list(self._control.keyring.unfinished_moves())

    def move(self, *, passphrase: str | None = None, hsm: Hsm | None = None) -> None:
        """Put the keyring under another passphrase or an HSM, or with neither under file permissions alone."""
        require_local(self._caller)
        self._control.refresh()
        self._control.keyring.move(Custody(passphrase, hsm))
        self._control.log_everywhere("keys.move", {"provider": self.provider})

    def finish_move(self, left: Hsm) -> bool:
        """Destroy the keys that an interrupted move out of this HSM has left there. False if there was no such move."""
        require_local(self._caller)
        if not isinstance(left, Hsm):
            raise InvalidInput("`left` must be an Hsm.")
        self._control.refresh()
        if was_unfinished := self._control.keyring.finish_move(left):
            self._control.log_everywhere("keys.move", {"provider": self.provider})
        return was_unfinished

    def copy(self, directory: StrPath) -> None:
        """Write a copy of the keyring, with its ledger, into an empty directory."""
        require_local(self._caller)
        copy = KeyringDirectory(check_path(directory, "directory").resolve())
        if copy.directory.is_relative_to(self._gate.path):
            raise InvalidInput("Keep a copy of the keyring outside the vault's directory.")
        copy.require_vacant()
        self._control.log_everywhere("keys.copy", {})
        copy.create(self._control.keyring.contents(list(self._control.decided.tenants)) | {COPY: b""})

    def status(self, tenant: str) -> KeyStatus:
        return self._control.run(self._caller, tenant, "keys.status", _status)

    def rotate(self, tenant: str, *, progress: Progress | None = None) -> KeyStatus:
        """Seal every store's key to a new epoch. Until the switch, which is one transaction, nothing has changed."""
        tenant_id = self._control.permit(self._caller, tenant, "keys.rotate").id
        with self._control.lock(f"rotation-{tenant_id}"):
            self._clear_the_way(tenant_id)
            epoch = self._control.keyring.add_epoch(tenant_id)
            crashpoints.reach("epoch added")
            retrying(_Rotation(self._gate, Request(self._caller, tenant, "keys.rotate"), epoch, progress).attempt)
            # After the switch, since the ledger cannot redo one. From here on the old epoch cannot be put back.
            self._control.run(
                self._caller, tenant, "keys.rotate", lambda t: t.decide("keys.rotate", {"epoch": epoch.number})
            )
            self._drop_old_envelopes(tenant_id)
        return self.status(tenant)

    def retire(self, tenant: str, *, without_backup: bool = False) -> KeyStatus:
        """Destroy every epoch before the current one, which makes earlier erasures final.

        Raises RetirementUnsafe unless a backup since the rotation has opened with a second copy of the keyring,
        and still does.
        """

        def destroy(transaction: Transaction) -> None:
            current = transaction.epoch.number
            if current == 1:
                raise Refused("The tenant has no old epoch to retire; run `keys rotate` first.")
            if transaction.tenant.retired_below >= current and not _status(transaction).old_epochs:
                return
            _require_no_twin(self._control)
            if has_envelopes_before(transaction.sql, tenant_id, current):
                raise RetirementUnsafe("An envelope still names an old epoch.")
            self._control.time.read().require_believed()
            if not without_backup and current != epoch:
                raise RetirementUnsafe
            if unproven:
                raise unproven
            # The keys go first: the ledger's record makes receipts final, and must never be premature.
            self._control.keyring.destroy_epochs(tenant_id, below=current)
            transaction.decide("keys.retire", {"below": current})

        tenant_id = self._control.permit(self._caller, tenant, "keys.retire").id
        self._drop_old_envelopes(tenant_id)
        epoch, unproven = self._control.commit(lambda sql: self._control.catalog.epoch(sql, tenant_id).number), None
        # Reading a backup takes too long for a transaction. The refusal is raised inside one, which logs it.
        try:
            if not without_backup and min(self._control.keyring.epoch_numbers(tenant_id)) < epoch:
                require_proof(self._control, tenant_id, epoch)
        except RetirementUnsafe as refusal:
            unproven = refusal
        self._control.run(self._caller, tenant, "keys.retire", destroy)
        return self.status(tenant)

    def _clear_the_way(self, tenant_id: str) -> None:
        """Meet any damage before an epoch is made, or each of the schedule's tries would leave one behind."""
        control = self._control
        with control.database.glance() as sql:
            ids = [found.id for found in listed(sql, tenant=tenant_id)]
        for start in range(0, len(ids), _BATCH):
            with control.database.read() as sql:
                rows = _rows(control, sql, ids[start : start + _BATCH])
            _replace_condemned_keys(self._gate, rows)

    def _drop_old_envelopes(self, tenant_id: str) -> None:
        def drop_some(sql: Sql) -> bool:
            return drop_envelopes_before(sql, tenant_id, self._control.catalog.epoch(sql, tenant_id).number, _BATCH)

        while self._control.commit(drop_some):
            pass


def _require_no_twin(control: ControlPlane) -> None:
    """A copy of the vault's directory that shares its keyring would destroy the original's keys."""
    home, keys = control.decided.home or {}, control.keyring.storage.directory
    if not (keys and home.get("vault")):
        return
    original, shares_keyring = Path(os.fsdecode(bytes.fromhex(home["vault"]))), home["keyring"] == bytes(keys).hex()
    if shares_keyring and original != control.directory and (original / sqlite.FILE).exists():
        raise RetirementUnsafe(f"This is a copy of the vault in {original}, which uses the same keyring.")


def _status(transaction: Transaction) -> KeyStatus:
    control, tenant_id, current = transaction.control, transaction.tenant.id, transaction.epoch.number
    receipts = control.decided.receipts_of(tenant_id)
    return KeyStatus(
        epoch=current,
        epoch_since=control.catalog.epoch_and_start(transaction.sql, tenant_id)[1],
        old_epochs=[number for number in control.keyring.epoch_numbers(tenant_id) if number < current],
        stores=len(control.catalog.ids(transaction.sql, tenant_id)),
        receipts_not_final=sum(not control.decided.is_final(decision) for decision in receipts),
    )


def _rows(control: ControlPlane, sql: Sql, store_ids: list[str]) -> list[StoreRow]:
    """Those that have not been erased meanwhile."""
    rows = []
    for store_id in store_ids:
        if row := control.catalog.get(sql, store_id):
            rows.append(row)
        elif store_id not in control.decided.erased and listed(sql, id=store_id):
            raise ControlDamaged(f"Store {store_id} has lost its envelope.")
    return rows


def _is_condemned(control: ControlPlane, row: StoreRow) -> bool:
    """A receipt names the last epoch that holds such a key, so it must be replaced before it is sealed again."""
    return control.decided.is_key_condemned(row.id, row.generation)


def _replace_condemned_keys(gate: Gate, rows: list[StoreRow]) -> None:
    for row in rows:
        try:
            if _is_condemned(gate.control, row):
                gate.visit(row.id, lambda _: None)
        except StoreDamaged as damage:
            raise type(damage)(f"Store {row.id} must get a new key first. {damage}") from None


class _Rotation:
    """Envelopes for the new epoch are put beside the old ones in batches, so that the switch has little left to do."""

    def __init__(self, gate: Gate, request: Request, epoch: EpochKey, progress: Progress | None) -> None:
        self._gate, self._control, self._catalog = gate, gate.control, gate.control.catalog
        self._request, self._epoch, self._progress = request, epoch, progress
        self._tenant_id = gate.control.decided.tenant_ids[request.tenant]

    def attempt(self) -> None:
        with self._control.database.read() as sql:
            waiting = self._waiting(sql)
        for start in range(0, len(waiting), _BATCH):
            with self._control.database.read() as sql:
                rows = _rows(self._control, sql, waiting[start : start + _BATCH])
            _replace_condemned_keys(self._gate, rows)
            self._control.transact(self._request, partial(self._stage, rows=[self._resealed(row) for row in rows]))
            if self._progress:
                self._progress(start + len(rows), len(waiting))
        self._control.transact(self._request, self._switch)

    def _stage(self, transaction: Transaction, rows: list[StoreRow]) -> None:
        for row in rows:
            if listed(transaction.sql, id=row.id, generation=row.generation) and not _is_condemned(self._control, row):
                self._catalog.add_envelope(transaction.sql, row)

    def _switch(self, transaction: Transaction) -> None:
        # A node that lost its connection has lost the lock on rotating too.
        if transaction.epoch.number > self._epoch.number:
            raise Busy("A later rotation has finished meanwhile.")
        waiting = self._waiting(transaction.sql)
        rows = _rows(self._control, transaction.sql, waiting[:_BATCH])
        if len(waiting) > _BATCH or any(_is_condemned(self._control, row) for row in rows):
            raise Stale
        self._stage(transaction, [self._resealed(row) for row in rows])
        self._catalog.set_epoch(
            transaction.sql, self._tenant_id, self._epoch, clock.to_text(self._control.time.read().now)
        )
        transaction.log("keys.switch", {"epoch": self._epoch.number})

    def _waiting(self, sql: Sql) -> list[str]:
        store_ids = without_envelope(sql, self._tenant_id, self._epoch.number)
        return [store_id for store_id in store_ids if store_id not in self._control.decided.erased]

    def _resealed(self, row: StoreRow) -> StoreRow:
        return self._catalog.sealed(row, self._catalog.open(row), self._epoch)
