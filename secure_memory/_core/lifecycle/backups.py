"""Making, checking and drilling backups. A backup spans all tenants, so it takes the holder of the keyring."""

from dataclasses import replace
from pathlib import Path

from secure_memory._base.files import StrPath
from secure_memory._base.inputs import check_path
from secure_memory._core.access.permissions import Caller, require_local
from secure_memory._core.gate.gate import Gate
from secure_memory._core.keys.ledger import RehearsedLedger
from secure_memory._core.lifecycle import drill, restore, snapshot
from secure_memory._core.lifecycle.backup_file import Manifest
from secure_memory._core.lifecycle.known_backups import Backup, known_backups, remember_backup
from secure_memory.errors import BackupForeign, NotFound
from secure_memory.records import Progress


class Backups:
    def __init__(self, gate: Gate, caller: Caller) -> None:
        self._gate, self._control, self._caller = gate, gate.control, caller

    def create(self, path: StrPath, *, progress: Progress | None = None) -> Backup:
        """Write one consistent, encrypted file, which holds no provider key. A damaged store is left out and named."""
        require_local(self._caller)
        file = check_path(path, "backup")
        return self._record("backup.create", file, snapshot.write_backup(self._gate, file, progress), None)

    def check(self, path: StrPath, *, keyring_copy: StrPath | None = None, progress: Progress | None = None) -> Backup:
        """Restore a backup in isolation and open every store.

        With `keyring_copy` that copy is used instead of the vault's keyring, which proves the backup for `keys.retire`.
        """
        require_local(self._caller)
        copy = None if keyring_copy is None else check_path(keyring_copy, "keyring copy")
        keyring = self._control.keyring.open_copy(copy) if copy else self._control.keyring
        plan = restore.Plan(
            check_path(path, "backup"),
            keyring,
            accept_older_ledger=bool(copy),
            accept_abandoned=True,
            progress=progress,
        )
        with (
            snapshot.scratch(self._control, "check") as directory,
            restore.rehearsal(plan, directory / "restored", RehearsedLedger.open(keyring)) as rehearsed,
        ):
            manifest, unreadable = rehearsed.manifest, rehearsed.restored.unreadable_stores
        self._control.refresh()
        # A vault restored from our backup, as for staging, has our id and keys but a history of its own.
        if rehearsed.last_decision not in self._control.ledger.hashes:
            raise BackupForeign("The backup or the copy of the keyring is of a vault that has parted from this one.")
        checked = self._record("backup.check", plan.backup, manifest, None if unreadable else copy)
        return replace(checked, unreadable_stores=unreadable)

    def drill(self, path: StrPath | None = None) -> drill.Drill:
        """Try a backup, by default the newest known. It fails while an erased person can be read from it."""
        known = self.list()
        if path is None and not known:
            raise NotFound("The vault knows of no backup; run `backup` first.")
        return drill.drill(self._gate, check_path(known[-1].path if path is None else path, "backup"))

    def list(self) -> list[Backup]:
        """The backups that this vault made or checked, oldest first."""
        require_local(self._caller)
        return known_backups(self._control)

    def _record(self, action: str, path: Path, manifest: Manifest, proven_with: Path | None) -> Backup:
        self._control.log_everywhere(action, {"backup": manifest["id"], "proven": bool(proven_with)})
        return self._control.commit(lambda sql: remember_backup(self._control, sql, path, manifest, proven_with))
