"""Writing one consistent backup while the vault serves.

Stores are copied first and the control database last. The journal is not trimmed meanwhile, so it carries each copy
forward to the moment of the control database's snapshot. In a cluster, one view of the database holds everything.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path

from secure_memory._base import clock, crashpoints, files
from secure_memory._core.control import catalog, segments, snapshots, sqlite
from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.gate.gate import BEING_MADE, Gate
from secure_memory._core.gate.opened import OpenedStore, Stale
from secure_memory._core.gate.stores import retrying
from secure_memory._core.lifecycle import backup_file
from secure_memory._core.lifecycle.backup_file import Manifest
from secure_memory._core.proof import archiving
from secure_memory._core.store.folder import StoreName
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import AlreadyExists, Damaged, StorageFailed
from secure_memory.records import Progress

_TARGET = "target"
# Each tenant's id with its epoch, and the number of stores.
_Counted = tuple[dict[str, int], int]


@contextmanager
def scratch(control: ControlPlane, name: str) -> Iterator[Path]:
    """A working directory inside the vault, under the lock of that name."""
    directory = control.directory / "scratch" / name
    with control.local_lock(name):
        _clear(directory)
        try:
            with files.named_os_errors():
                files.make_private_directory(directory)
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def clear_abandoned_scratch(control: ControlPlane) -> None:
    """A crash leaves copies there, which an erasure would not reach."""
    for directory in (control.directory / "scratch").glob("*"):
        with control.local_lock(directory.name, wait=False) as is_abandoned:
            if is_abandoned:
                _clear(directory)
    for marker in (control.directory / "locks").glob(f"{BEING_MADE}*"):
        with suppress(FileNotFoundError), files.Lock(marker, wait=False) as is_abandoned:
            if is_abandoned:
                with control.database.glance() as sql:
                    is_registered = catalog.listed(sql, id=(store_id := marker.name.removeprefix(BEING_MADE)))
                if not is_registered:
                    control.folder.remove(store_id, below_generation=catalog.EVERY_GENERATION)
                marker.unlink()


def _clear(directory: Path) -> None:
    """With the unfinished file of a backup that was killed."""
    with suppress(OSError):
        files.remove_partials(Path(os.fsdecode((directory / _TARGET).read_bytes())))
    shutil.rmtree(directory, ignore_errors=True)


def write_backup(gate: Gate, path: Path, progress: Progress | None) -> Manifest:
    control = gate.control
    with scratch(control, "backup") as directory:
        if path.exists():
            raise AlreadyExists(f"{path} exists.")
        control.refresh()
        for tenant in control.decided.living if gate.is_node else ():
            control.sequence(tenant.id)
        if control.keyring.overtaken:
            raise copy(control.keyring.overtaken)
        files.write_atomically(directory / _TARGET, bytes(path.absolute()))
        with files.replacing(path) as file:
            keys, backup_id = control.keyring.key_set(control.decided.key_set), new_id()
            writer = backup_file.Writer(file, control.keyring.vault_id, keys, backup_id)
            manifest = _Snapshot(gate, directory, writer).write(backup_id, progress)
            crashpoints.reach("backup written")
    return manifest


def _names(sql: Sql) -> list[StoreName]:
    return [store.name for store in catalog.with_files(sql)]


class _Snapshot:
    def __init__(self, gate: Gate, directory: Path, writer: backup_file.Writer) -> None:
        self._gate, self._control, self._directory, self._writer = gate, gate.control, directory, writer
        self._handled: set[StoreName] = set()
        self._unreadable: list[str] = []

    def write(self, backup_id: str, progress: Progress | None) -> Manifest:
        begun_at = clock.to_text(clock.now())
        epochs, stores = self._copy_cluster(progress) if self._gate.is_node else self._copy_embedded(progress)
        self._move_in(self._directory / sqlite.FILE, sqlite.FILE)
        lost = self._copy_segments()
        self._control.refresh()
        with files.create_private(self._directory / backup_file.LEDGER) as ledger:
            ledger.writelines(self._control.ledger.lines())
        self._move_in(self._directory / backup_file.LEDGER, backup_file.LEDGER)
        tenants = self._control.decided.tenants
        named = {tenants[tenant_id].name: epoch for tenant_id, epoch in epochs.items()}
        manifest = Manifest(
            id=backup_id,
            begun_at=begun_at,
            epochs=named,
            stores=stores,
            unreadable=self._unreadable,
            lost_segments=lost,
        )
        self._writer.finish(manifest)
        return manifest

    def _copy_segments(self) -> list[str]:
        """Returns the lost ones, since an archive that is away must not cost everyone their backup."""
        lost = []
        for tenant_id in self._control.decided.tenants.copy():
            for name, path in archiving.segment_files(self._control, tenant_id).items():
                if path:
                    with path.open("rb") as content:
                        self._writer.add(f"{segments.FOLDER}/{name}", content)
                else:
                    lost.append(name)
        return lost

    def _copy_cluster(self, progress: Progress | None) -> _Counted:
        target = self._directory / "store"
        with self._control.database.read() as sql:
            names = _names(sql)
            for done, name in enumerate(names, 1):
                if snapshots.load(sql, name.id, target):
                    self._move_in(target, self._member(name))
                if progress:
                    progress(done, len(names))
            self._control.database.copy_snapshot(sql, self._directory / sqlite.FILE)
            return catalog.epochs(sql), len(names)

    def _copy_embedded(self, progress: Progress | None) -> _Counted:
        with self._control.database.read() as sql:
            names = _names(sql)
        for done, name in enumerate(names, 1):
            self._copy(name)
            if progress:
                progress(done, len(names))
        return retrying(self._copy_control)

    def _copy_control(self) -> _Counted:
        with self._control.database.read() as sql:
            rows = catalog.with_files(sql)
            # A store made meanwhile lies wholly in the journal; one re-keyed meanwhile must be copied again.
            late = {row.name for row in rows if row.durable} - self._handled
            if not late:
                self._control.database.copy_snapshot(sql, self._directory / sqlite.FILE)
                epochs = catalog.epochs(sql)
        if late:
            for name in late:
                self._copy(name)
            raise Stale
        return epochs, len(rows)

    def _copy(self, name: StoreName) -> None:
        target = self._directory / "store"

        def take(opened: OpenedStore) -> StoreName:
            target.unlink(missing_ok=True)
            opened.file.copy(target)
            return opened.row.name

        try:
            copied = self._gate.visit(name.id, take)
        except (Damaged, StorageFailed):
            # One damaged store must not cost everyone else their backup.
            copied = None
        if not copied:
            # Without its envelope a store looks erased, but it still has its row.
            with self._control.database.glance() as sql:
                self._unreadable += [one.id for one in catalog.listed(sql, id=name.id)]
        if copied and copied not in self._handled:
            self._move_in(target, self._member(copied))
            crashpoints.reach("store backed up")
        self._handled |= {name, copied or name}

    def _member(self, name: StoreName) -> str:
        return self._control.folder.path(name).relative_to(self._control.directory).as_posix()

    def _move_in(self, path: Path, member: str) -> None:
        with path.open("rb") as content:
            self._writer.add(member, content)
        path.unlink()
