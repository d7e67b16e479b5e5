"""What the vault remembers of its backups."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from secure_memory.control.database import Sql
from secure_memory.control.sealed_rows import SealedRows
from secure_memory.gate.authority import Authority
from secure_memory.lifecycle.backup_file import Manifest


@dataclass(frozen=True, slots=True)
class Backup:
    """`epochs` has each tenant's key epoch. A backup is proven once it has opened with a second copy of the keyring."""

    id: str
    path: str
    begun_at: datetime
    stores: int
    unreadable_stores: list[str]
    epochs: dict[str, int]
    is_proven: bool


def _rows(authority: Authority, sql: Sql) -> SealedRows:
    return SealedRows(sql, authority.keyring.mac_key, "", "backup")


def _backup(path: bytes, manifest: Manifest, is_proven: bool) -> Backup:
    begun_at, epochs = datetime.fromisoformat(manifest["begun_at"]), manifest["epochs"]
    name = path.decode(errors="surrogateescape")
    return Backup(manifest["id"], name, begun_at, manifest["stores"], manifest["unreadable"], epochs, is_proven)


def known_backups(authority: Authority, sql: Sql) -> list[Backup]:
    return sorted((_backup(**row) for row in _rows(authority, sql).all().values()), key=lambda found: found.begun_at)


def remember_backup(authority: Authority, sql: Sql, path: Path, manifest: Manifest, *, is_proven: bool) -> Backup:
    rows = _rows(authority, sql)
    is_proven = is_proven or bool((rows.get(manifest["id"]) or {}).get("is_proven"))
    rows.put(manifest["id"], {"path": bytes(path.resolve()), "manifest": manifest, "is_proven": is_proven})
    return _backup(bytes(path.resolve()), manifest, is_proven)
