"""Restoring a backup. All of it is rehearsed against an unwritten ledger; only then is the keyring taken over."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from secure_memory._base import clock, crashpoints, files
from secure_memory._core.access.permissions import LOCAL
from secure_memory._core.control import recovery, sqlite
from secure_memory._core.control.catalog import epochs
from secure_memory._core.control.database import Sql
from secure_memory._core.control.log import Log
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.control.recovery import check_pairing
from secure_memory._core.gate.gate import Gate
from secure_memory._core.gate.opened import OpenedStore
from secure_memory._core.keys.keyring import Keyring
from secure_memory._core.keys.ledger import RehearsedLedger
from secure_memory._core.keys.providers import Custody
from secure_memory._core.lifecycle import backup_file, opening, tenants
from secure_memory._core.lifecycle.known_backups import remember_backup
from secure_memory._core.lifecycle.reverting import revert_stores
from secure_memory._core.proof.checkpointing import kept_checkpoint
from secure_memory._core.store import file as store_file
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import BackupAbandoned, ControlDamaged, Damaged, EpochRetired, KeyringDamaged
from secure_memory.records import Progress
from secure_memory.verify.checkpoints import Checkpoint, encode
from secure_memory.verify.events import RESTORE_ACTION, Event

_STAGING, _OLDER = "restoring", "older"


@dataclass(frozen=True, slots=True)
class Restored:
    """`reverted_stores` were put back to the older backup's state; `unreadable_stores` are refused by name.

    `unmatched_holds` and `unmatched_restrictions` are on people whom the backup does not know, so they protect nobody.
    """

    log_generations: dict[str, int]
    stores: int
    decisions_replayed: int
    reverted_stores: int
    abandoned_writes: int
    unreadable_stores: list[str]
    unmatched_holds: list[str]
    unmatched_restrictions: list[str]


@dataclass(frozen=True, slots=True)
class Plan:
    backup: Path
    keyring: Keyring
    keys_from: Path | None = None
    accept_older_ledger: bool = False
    accept_abandoned: bool = False
    progress: Progress | None = None


@dataclass(frozen=True, slots=True)
class Rehearsed:
    """`last_decision` is the hash of the newest record that the keyring or the backup had."""

    gate: Gate
    manifest: backup_file.Manifest
    restored: Restored
    last_decision: str


def restore(
    plan_with: Callable[[Keyring], Plan],
    at: opening.Site,
    custody: Custody,
    apply_retention: Callable[[Gate, str], object],
) -> Restored:
    """Retention runs before the vault serves; under a doubted clock, as far as the last time that was believed."""

    def finish(gate: Gate) -> None:
        for tenant in gate.control.decided.living:
            apply_retention(gate, tenant.name)
        gate.control.refresh()

    with closing(at.keyring):
        plan = plan_with(Keyring(at.keyring, custody))
        if at.database:
            return _into_cluster(plan, at.directory, at.database, finish)
        return _into_directory(plan, at.directory, finish)


def _into_cluster(plan: Plan, directory: Path, database: str, finish: Callable[[Gate], None]) -> Restored:
    from secure_memory._core.gate.node import own_directory
    from secure_memory._core.lifecycle import cluster

    with (
        opening.new_cluster_database(database, plan.keyring.storage) as target,
        own_directory(directory, new_id()) as staging,
    ):
        ledger = RehearsedLedger.open(plan.keyring, may_be_shortened=plan.accept_older_ledger)
        with rehearsal(plan, staging / _STAGING, ledger) as rehearsed:
            finish(rehearsed.gate)
            cluster.load(rehearsed.gate.control, target, None)
        ledger.make_real()
    return rehearsed.restored


def _into_directory(plan: Plan, directory: Path, finish: Callable[[Gate], None]) -> Restored:
    staging = directory / _STAGING
    if staging.is_dir() and not (directory / sqlite.FILE).exists():
        for leftover in (directory / "stores", staging):
            shutil.rmtree(leftover, ignore_errors=True)
    with opening.undone_on_failure(directory), files.named_os_errors():
        ledger = RehearsedLedger.open(plan.keyring, may_be_shortened=plan.accept_older_ledger)
        files.make_private_directory(directory)
        with rehearsal(plan, staging, ledger, home=directory) as rehearsed:
            finish(rehearsed.gate)
        for path in (*staging.rglob("*"), staging):
            files.sync(path)
        crashpoints.reach("restore rehearsed")
        ledger.make_real()
        for name in ("stores", sqlite.FILE):
            if (staging / name).exists():
                (staging / name).rename(directory / name)
            files.sync(directory)
            crashpoints.reach("restore moved in")
        shutil.rmtree(staging)
    return rehearsed.restored


@contextmanager
def rehearsal(plan: Plan, directory: Path, ledger: RehearsedLedger, home: Path | None = None) -> Iterator[Rehearsed]:
    """Rebuild a vault in a new directory, reading the keyring and changing nothing in it."""
    newest = plan.keys_from or plan.backup
    manifest = backup_file.unpack(newest, plan.keyring, directory, plan.progress)
    if plan.accept_older_ledger:
        ledger.continue_from((directory / backup_file.LEDGER).read_bytes())
    last_decision, decisions_known = ledger.hashes[-1], _decisions_in(directory)
    (directory / backup_file.LEDGER).unlink()
    with closing(Gate(ControlPlane(directory, sqlite.SqliteControl(directory), plan.keyring, ledger), 8)) as gate:
        control = gate.control
        control.time.begin(lambda: datetime.fromisoformat(manifest["begun_at"]))
        oldest = backup_file.unpack(plan.backup, plan.keyring, directory / _OLDER) if plan.keys_from else manifest
        if not plan.accept_abandoned:
            _refuse_abandoned(ledger, manifest["begun_at"], decisions_known)
            if plan.keys_from:
                _refuse_abandoned(ledger, oldest["begun_at"], _decisions_in(directory / _OLDER))
        # A ledger that lost the record of a restore must not give out that restore's generation again.
        ledger.begin_instance(home, oldest["begun_at"])
        while _is_generation_used(control):
            ledger.begin_instance(home, oldest["begun_at"])
        replayed = control.database.commit(lambda sql: _begin_generation(control, sql))
        control.commit(lambda sql: remember_backup(control, sql, newest, manifest, None))
        for tenant in ledger.decided.tenants.values():
            if tenant.is_removed:
                tenants.purge(control, tenant.id)
        store_ids = _match_files_to_catalog(control)
        abandoned, lost = revert_stores(control, directory / _OLDER) if plan.keys_from else ([], [])
        unreadable = [store_id for store_id in store_ids if not _opens(gate, store_id) or store_id in lost]
        generations = {tenant.name: tenant.log_generation for tenant in ledger.decided.tenants.values()}
        counts = (len(store_ids), replayed, len(abandoned), sum(abandoned))
        unmatched = (_unmatched(control, kind) for kind in ("hold.place", "restriction.place"))
        restored = Restored(generations, *counts, unreadable, *unmatched)
        yield Rehearsed(gate, manifest, restored, last_decision)


def _decisions_in(unpacked: Path) -> int:
    return (unpacked / backup_file.LEDGER).read_bytes().count(b"\n")


def _refuse_abandoned(ledger: RehearsedLedger, begun_at: str, decisions_known: int) -> None:
    """The ledger names stores and items by id, so it cannot erase what the deciding vault had never held."""
    is_abandoned = False
    for decision in ledger.decisions[decisions_known:]:
        # Times that are out of order cannot show that the restore began from a later backup.
        restored_from = decision.details.get("restored_from")
        is_abandoned |= bool(
            restored_from and restored_from != begun_at and not begun_at < restored_from < decision.time
        )
        if is_abandoned and decision.kind in ("erase", "forget"):
            raise BackupAbandoned


def _unmatched(control: ControlPlane, kind: str) -> list[str]:
    living = {tenant.id for tenant in control.decided.living}
    with control.database.read() as sql:
        return [
            mark_id
            for mark_id, mark in control.decided.marks.items()
            if mark.kind == kind and mark.tenant in living
            if not control.catalog.newest_envelope_about(sql, mark.details["subject"])
        ]


def _kept(control: ControlPlane, tenant_id: str) -> Checkpoint | None:
    """A damaged one does not stop a restore, whose event then shows that there was none."""
    with suppress(KeyringDamaged):
        return kept_checkpoint(control, tenant_id)
    return None


def _is_generation_used(control: ControlPlane) -> bool:
    known = control.decided.tenants.values()
    return any((kept := _kept(control, tenant.id)) and kept.generation >= tenant.log_generation for tenant in known)


def _begin_generation(control: ControlPlane, sql: Sql) -> int:
    """Declare the restore in every tenant's log. Return how many decisions the backup has yet to carry out."""
    ledger, decided = control.ledger, control.decided
    _, done = check_pairing(sql, control.keyring, ledger)
    for tenant_id in epochs(sql):
        tenant = decided.tenants[tenant_id]
        if not tenant.is_removed and control.catalog.epoch(sql, tenant_id).number < tenant.retired_below:
            raise EpochRetired
    recovery.adopt(sql, decided.instance)
    for tenant in decided.tenants.values():
        log, kept = Log(sql, tenant.id), _kept(control, tenant.id)
        detail = {
            "generation": tenant.log_generation,
            "restored_size": log.size,
            "restored_root": encode(log.root(log.size)),
            "last_checkpoint": kept and kept.body,
            "events_lost_at_least": max(0, kept.size - log.size) if kept else 0,
        }
        log.append(Event(RESTORE_ACTION, LOCAL.id, tenant.policy_hash, clock.to_text(clock.now()), detail=detail))
    return sum(bool(decision.tenant) for decision in ledger.decisions[done:])


def _match_files_to_catalog(control: ControlPlane) -> list[str]:
    """Drop the files of stores erased or re-keyed during the backup, and make those of stores begun during it."""
    folder, catalog = control.folder, control.catalog
    strays = set(folder.directory.glob("*/*"))
    with control.database.read() as sql:
        store_ids = [store_id for tenant_id in control.decided.tenants for store_id in catalog.ids(sql, tenant_id)]
        for store_id in store_ids:
            with suppress(ControlDamaged):
                if row := catalog.get(sql, store_id):
                    if folder.path(row.name) not in strays and not row.durable:
                        store_file.create(folder, row.name, catalog.open(row).store_key)
                    strays.discard(folder.path(row.name))
    for path in strays:
        path.unlink()
    return store_ids


def _opens(gate: Gate, store_id: str) -> bool:
    """Opening a store also brings it up to the journal and carries out the ledger's forgets."""

    def check(opened: OpenedStore) -> bool:
        opened.make_durable()
        return opened.file.is_intact()

    try:
        return bool(gate.visit(store_id, check))
    except Damaged:
        return False
