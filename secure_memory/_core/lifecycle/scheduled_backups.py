"""The backup directory: a proven backup daily and after a rotation, a drill after a retirement, and pruning."""

import os
from datetime import timedelta
from pathlib import Path

from secure_memory._base import clock, files
from secure_memory._base.text import counted
from secure_memory._core.access.permissions import LOCAL
from secure_memory._core.control.catalog import epochs
from secure_memory._core.gate.gate import Gate
from secure_memory._core.keys.replicas import Replica
from secure_memory._core.lifecycle import catching_up, copies, mending, owed
from secure_memory._core.lifecycle.backups import Backups
from secure_memory._core.lifecycle.known_backups import SCHEDULED, Backup, forget_backup, known_backups, scheduled_in
from secure_memory._core.proof.checkpointing import keep_up
from secure_memory.errors import BackupDamaged, DiskFull, StorageFailed, VerificationFailed

EVERY = timedelta(days=1)
_KEPT = 8
# Less than a day, or a daily job that starts a moment early would skip every other backup.
_FRESH_FOR = EVERY - timedelta(hours=1)
_DRILLS = ".drills"


def _present(backups: list[Backup]) -> list[Backup]:
    return [one for one in backups if os.path.isfile(one.path)]  # noqa: PTH113


class ScheduledBackups:
    def __init__(self, gate: Gate, place: Replica) -> None:
        self._gate, self._control, self._backups, self._place = gate, gate.control, Backups(gate, LOCAL), place

    def is_due(self) -> bool:
        control, now = self._control, clock.now()
        if owed.has(control, "backup"):
            return True
        with control.database.glance() as sql:
            current = {control.decided.tenants[tenant_id].name: epoch for tenant_id, epoch in epochs(sql).items()}
        # One that is dated ahead was made under a wrong clock.
        fresh = [one for one in self._own()[-1:] if now - _FRESH_FOR < one.begun_at <= now and one.epochs == current]
        # A mirror that is away must not have a backup taken every few minutes.
        can_prove = bool(self._usable_mirror())
        return bool(current) and not any(one.is_proven or not can_prove for one in _present(fresh))

    def take(self) -> str:
        control, mirror = self._control, self._usable_mirror()
        self._place.require_not_ahead(control.keyring.storage, control.keyring.vault_id, ())
        catching_up.mend_replicas(control.keyring, filter(None, [mirror, self._place]))
        for tenant in control.decided.living:
            # A store without its envelope would be left out.
            mending.mend_from_known_backups(self._gate, tenant.id)
        # So that a rollback behind this backup will show, whatever happens next.
        keep_up(control)
        names = [path.name for path in scheduled_in(self._place.path)]
        serial = int(names[-1].split("-")[1]) + 1 if names else 1
        path = self._place.path / f"{SCHEDULED}{serial:06}-{clock.now():%Y%m%dT%H%M%S}.bak"
        self._prune(_KEPT - 1)
        try:
            made = self._backups.create(path)
        except (DiskFull, StorageFailed):
            # The backup is put together in the vault's directory, whose disk may be the one at fault.
            files.write_atomically(control.directory / "locks" / "room", bytes(2**20))
            control.remove_local_lock("room")
            with self._place.named_errors():
                raise
        mirror = self._usable_mirror()
        try:
            checked = self._backups.check(path, keyring_copy=mirror.path if mirror else None)
            if mirror and not checked.is_proven:
                raise BackupDamaged("A store that the vault can read does not open in its new backup.")
        except BaseException:
            self._delete(made)
            raise
        owed.clear(control, "backup")
        lacking = f", without {counted(len(checked.unreadable_stores), 'damaged store')}" * bool(
            checked.unreadable_stores
        )
        return f"{'Proved' if mirror else 'Checked'} a backup of {counted(made.stores, 'store')}{lacking}."

    def is_drill_due(self, tenant_id: str) -> bool:
        return bool(self._to_drill(tenant_id, _present(self._own())))

    def drill(self, tenant_id: str) -> str:
        """Try to read the erased from the first backup of the epoch just retired, and keep the signed report."""
        name, path = self._control.decided.tenants[tenant_id].name, self._report(tenant_id)
        reports = self._backups.drill(self._to_drill(tenant_id, _present(self._own()))[0].path).reports
        [report] = (report for report in reports if report.tenant == name)
        # One that has failed remains due.
        path = path if report.passed else path.with_suffix(".failed.json")
        with self._place.named_errors(), files.named_os_errors():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            files.write_atomically(path, report.to_json().encode())
        if not report.passed:
            raise VerificationFailed(f"The drill has failed. Its report is {path}.")
        return f"None of {counted(report.erasures_tried, 'erasure')} can be read from a backup that held their people."

    def _report(self, tenant_id: str) -> Path:
        tenant = self._control.decided.tenants[tenant_id]
        return self._place.path / _DRILLS / f"{tenant.name}-epoch-{tenant.retired_below}.json"

    def _to_drill(self, tenant_id: str, present: list[Backup]) -> list[Backup]:
        """The first backup of the epoch last retired, until a drill of it has passed."""
        tenant = self._control.decided.tenants[tenant_id]
        # An interrupted rotation skips a number.
        last = max((n for one in present if (n := one.epochs.get(tenant.name, 0)) < tenant.retired_below), default=0)
        first = [one for one in present if one.epochs.get(tenant.name) == last][:1]
        return first if first and not os.path.isfile(self._report(tenant_id)) else []  # noqa: PTH113

    def _usable_mirror(self) -> Replica | None:
        mirror = copies.of_kind(self._control, "mirror")
        return mirror if mirror not in self._control.keyring.replicate() else None

    def _own(self) -> list[Backup]:
        """Oldest first. No other file is ever deleted."""
        known, stem = known_backups(self._control), str(self._place.path / SCHEDULED)
        return [one for one in known if one.path.startswith(stem)]

    def _prune(self, count: int) -> None:
        """Keep the newest, the last proven, the first of each unretired epoch, and the last to hold what is lost."""
        known, kept = self._own(), set[str]()
        present = _present(known)
        kept.update(one.id for one in [*present[-count:], *[one for one in present if one.is_proven][-1:]])
        for tenant in self._control.decided.living:
            by_epoch = {one.epochs.get(tenant.name, 0): one.id for one in reversed(present)}
            kept.update(backup for epoch, backup in by_epoch.items() if epoch >= max(1, tenant.retired_below))
            kept.update(one.id for one in self._to_drill(tenant.id, present))
        lacking = {one.id: {*one.unreadable_stores, *one.lost_segments} for one in present}
        for name in lacking[present[-1].id] if present else ():
            kept.update([one.id for one in present if name not in lacking[one.id]][-1:])
        for backup in (one for one in known if one.id not in kept):
            self._delete(backup)

    def _delete(self, backup: Backup) -> None:
        with self._place.named_errors(), files.named_os_errors():
            Path(backup.path).unlink(missing_ok=True)
        forget_backup(self._control, backup.id)
