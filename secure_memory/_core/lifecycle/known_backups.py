"""What the vault remembers of its backups, and whether the proof of one still holds."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.control.sealed_rows import SealedRows
from secure_memory._core.keys.ledger import RehearsedLedger
from secure_memory._core.keys.storage import KEYRING
from secure_memory._core.lifecycle import backup_file
from secure_memory._core.lifecycle.backup_file import Manifest
from secure_memory.errors import ControlDamaged, InvalidInput, RetirementUnsafe, UnreadableFile, VaultError

SCHEDULED = "scheduled-"


@dataclass(frozen=True, slots=True)
class Backup:
    """`epochs` has each tenant's key epoch, and `lost_segments` the log's files that were missing or damaged.

    A backup is proven once it has opened with a second copy of the keyring, for as long as both stay where they were.
    """

    id: str
    path: str
    begun_at: datetime
    stores: int
    unreadable_stores: list[str]
    epochs: dict[str, int]
    is_proven: bool
    lost_segments: list[str]


def known_backups(control: ControlPlane) -> list[Backup]:
    rows = control.commit(lambda sql: _rows(control, sql).all(), ())
    by_time = sorted(map(_backup, rows.values()), key=lambda found: found.begun_at)
    # Scheduled ones take their places in the order of their numbers.
    numbered = iter(sorted((one for one in by_time if _name(one).startswith(SCHEDULED)), key=_name))
    return [next(numbered) if _name(one).startswith(SCHEDULED) else one for one in by_time]


def _name(backup: Backup) -> str:
    return backup.path.rpartition("/")[2]


def scheduled_in(directory: Path) -> list[Path]:
    """Oldest first. A name begins with a serial number, since the clock may have been wrong."""
    with suppress(OSError):
        return sorted(directory.glob(f"{SCHEDULED}{'[0-9]' * 6}-*.bak"))
    return []


def file_or_newest(backup: Path) -> Path:
    if not os.path.isdir(backup):  # noqa: PTH112
        return backup
    if not (found := scheduled_in(backup)):
        raise UnreadableFile(f"There is no scheduled backup in {backup}. Mount it, or name a backup's file.")
    for other in backup.iterdir():
        with suppress(OSError):
            is_later = other.is_file() and other not in found and other.stat().st_mtime > found[-1].stat().st_mtime
            if (
                is_later
                and not other.name.startswith(".")
                and backup_file.vault_of(other) == (backup_file.vault_of(found[-1]) or b"")
            ):
                raise InvalidInput(f"{other} seems newer than the scheduled {found[-1]}. Name one of the two.")
    return found[-1]


def has_newer(control: ControlPlane, directory: Path) -> bool:
    """Whether the newest backup there is one that the control database has never heard of. It changes nothing."""
    names = set()
    with suppress(ControlDamaged), control.database.read() as sql:
        names = {_path(row["path"]).name for row in _rows(control, sql).all().values()}
    return any(path.name not in names for path in scheduled_in(directory)[-1:])


def remember_backup(
    control: ControlPlane,
    sql: Sql,
    path: Path,
    manifest: Manifest,
    proven_with: Path | None,
    unreadable: Sequence[str] = (),
) -> Backup:
    rows = _rows(control, sql)
    row = rows.get(manifest["id"]) or {"proven_with": None}
    row |= {"path": bytes(path.resolve()), "manifest": manifest}
    row |= {"unreadable": sorted({*manifest["unreadable"], *row.get("unreadable", ()), *unreadable})}
    rows.put(manifest["id"], row := row | ({"proven_with": bytes(proven_with.resolve())} if proven_with else {}))
    return _backup(row)


def forget_backup(control: ControlPlane, backup_id: str) -> None:
    control.commit(lambda sql: _rows(control, sql).delete(backup_id))


def require_proof(control: ControlPlane, tenant_id: str, epoch: int) -> Path:
    """Read a proven backup of this epoch again, with the copy that proved it, and return where that copy lies."""
    name, cause = control.decided.tenants[tenant_id].name, None
    for row in control.commit(lambda sql: _rows(control, sql).all(), ()).values():
        if row.get("proven_with") and row["manifest"]["epochs"].get(name) == epoch:
            try:
                copy = control.keyring.open_copy(_path(row["proven_with"]))
                RehearsedLedger.open(copy)
                is_same_key = copy.epoch(tenant_id, epoch).key_id == control.keyring.epoch(tenant_id, epoch).key_id
                if is_same_key and backup_file.read_through(_path(row["path"]), copy) == row["manifest"]:
                    return _path(row["proven_with"])
                cause = "The proven backup, or the copy of the keyring that proved it, has been replaced by another."
            except VaultError as error:
                cause = f"The proof of a backup no longer holds. {error}"
    raise RetirementUnsafe(cause)


def _rows(control: ControlPlane, sql: Sql) -> SealedRows:
    return control.rows(sql, "", "backup")


def _path(name: bytes) -> Path:
    return Path(name.decode(errors="surrogateescape"))


def _backup(row: dict[str, Any]) -> Backup:
    manifest, path, copy = row["manifest"], _path(row["path"]), row.get("proven_with")
    is_proven = bool(copy and os.path.isfile(path) and os.path.isfile(_path(copy) / KEYRING))  # noqa: PTH113
    begun_at, epochs = datetime.fromisoformat(manifest["begun_at"]), manifest["epochs"]
    unreadable, lost = row.get("unreadable", manifest["unreadable"]), manifest.get("lost_segments", [])
    return Backup(manifest["id"], str(path), begun_at, manifest["stores"], unreadable, epochs, is_proven, lost)
