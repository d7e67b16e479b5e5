"""A store on a node of a cluster: a file made from snapshot and journal, which lasts only while it is open."""

import shutil
import time
from collections.abc import Container

from secure_memory import files
from secure_memory.control import journal, snapshots
from secure_memory.control.database import Sql
from secure_memory.control.postgres import PostgresControl
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import StoreDamaged, StoreMissing
from secure_memory.gate.authority import Authority
from secure_memory.gate.catalog import StoreRow
from secure_memory.gate.opened import OpenedStore, Overtaken, Stale
from secure_memory.store import file
from secure_memory.store.folder import CacheFolder, StoreName

# A snapshot is the whole file, so a large store takes one more rarely.
_FILE_BYTES_PER_RECORD, _FILE_BYTES_PER_JOURNAL_BYTE = 4096, 2


def claim_on(subject: str) -> str:
    return f"person {subject}"


class CachedStore(OpenedStore):
    def __init__(self, authority: Authority, control: PostgresControl, row: StoreRow, claimed: Container[str]) -> None:
        self._control, self._claimed, self._connections_made = control, claimed, control.connections_made
        self.used_at = time.monotonic()
        super().__init__(authority, row, CacheFolder(authority.directory / new_id()))

    def catch_up(self) -> None:
        self.used_at = time.monotonic()
        with self._control.glance() as sql:
            head, self._durable, _ = self._positions(sql)
        if head != self._position:
            try:
                super().catch_up()
            except StoreDamaged:
                # Another node has trimmed the journal. If the damage is real, the next opening names it.
                raise Stale from None

    def check_current(self, sql: Sql, position: int, *, is_write: bool = False) -> int:
        head, _, events = self._positions(sql)
        subject = self.row.subject
        if head != position or (
            is_write and subject not in self._claimed and self._control.is_locked(sql, claim_on(subject))
        ):
            raise Overtaken
        return events

    def close(self) -> None:
        self.is_usable = False
        self.file.close()
        shutil.rmtree(self._folder.directory, ignore_errors=True)

    def _open(self) -> None:
        name, key = self.row.name, self.secrets.store_key
        try:
            # One view, since another node may replace the snapshot and trim the journal at any moment.
            with self._control.read() as sql, files.named_os_errors():
                _, self._durable, _ = self._positions(sql)
                if not snapshots.load(sql, name.id, self._folder.prepare(name)):
                    if self._durable:
                        raise StoreMissing
                    file.create(self._folder, name, key)
                self._open_file(sql)
        except BaseException:
            shutil.rmtree(self._folder.directory, ignore_errors=True)
            raise

    def _save(self, *, scrub: bool) -> None:
        """Replace the snapshot. Until then the old one and the journal hold whatever has been deleted since."""
        name, position, copy = self.row.name, self._position, self._folder.directory / "snapshot"

        def replace(sql: Sql) -> None:
            self._require_same_server()
            if journal.trim(sql, name.id, name.generation, position):
                snapshots.save(sql, name.id, copy)

        try:
            self.file.checkpoint(scrub=scrub)
            self.file.copy(copy)
            self._authority.commit(replace)
        finally:
            copy.unlink(missing_ok=True)
        self._durable, self._untrimmed_bytes = position, 0

    def _is_trim_due(self) -> bool:
        if not super()._is_trim_due():
            return False
        size = self._folder.path(self.row.name).stat().st_size
        records = self._position - self._durable
        return max(records * _FILE_BYTES_PER_RECORD, self._untrimmed_bytes * _FILE_BYTES_PER_JOURNAL_BYTE) >= size

    def _keep_exported(self, sql: Sql, name: StoreName) -> None:
        snapshots.save(sql, name.id, self._folder.path(name))

    def _positions(self, sql: Sql) -> tuple[int, int, int]:
        self._require_same_server()
        return super()._positions(sql)

    def _require_same_server(self) -> None:
        if self._connections_made != self._control.connections_made:
            raise Stale
