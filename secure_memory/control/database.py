"""The control database in SQLite: snapshots for reading, and commits that concurrent callers share."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from secure_memory import crashpoints, files
from secure_memory.control import schema
from secure_memory.errors import ControlDamaged, VaultClosed, VaultError, VaultMissing

FILE = "control.db"
_IDLE_READERS = 4

Sql = sqlite3.Connection
T = TypeVar("T")


@dataclass(slots=True)
class _Waiting:
    job: Callable[[Sql], Any]
    result: Any = None
    error: BaseException | None = None
    is_done: bool = False


class Control:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / FILE
        self._lock_path = str(directory / "locks" / "control")
        with files.named_os_errors():
            if not self._path.is_file():
                raise VaultMissing(f"There is no vault in {directory}.")
            (directory / "locks").mkdir(mode=0o700, exist_ok=True)
        self._process: int | None = os.getpid()
        self._turn = threading.Condition()
        self._queue: list[_Waiting] = []
        self._is_committing = False
        self._readers: list[Sql] = []
        self._writer = self._connect()

    @classmethod
    def create(cls, directory: Path) -> "Control":
        files.make_private_directory(directory)
        files.create_private(directory / FILE).close()
        control = cls(directory)
        with control._named_errors():
            control._writer.executescript(f"BEGIN; {schema.TABLES} COMMIT;")
        files.sync(directory)
        return control

    def commit(self, job: Callable[[Sql], T]) -> T:
        """Run a job and make it durable. Jobs that arrive during one commit share the next."""
        self.require_open()
        mine = _Waiting(job)
        with self._turn:
            self._queue.append(mine)
            while self._is_committing and not mine.is_done:
                self._turn.wait()
            group: list[_Waiting] = []
            if not mine.is_done:
                self.require_open()
                group, self._queue, self._is_committing = self._queue, [], True
        if group:
            self._lead(group)
        if mine.error:
            raise mine.error
        return cast(T, mine.result)

    def defer(self, job: Callable[[Sql], object]) -> None:
        """Add housekeeping to the next commit. It is lost if the process dies first."""
        with self._turn:
            self._queue.append(_Waiting(job))

    @contextmanager
    def read(self) -> Iterator[Sql]:
        """One consistent view. It proves nothing about the present: only `commit` does."""
        self.require_open()
        try:
            reader = self._readers.pop()
        except IndexError:
            reader = self._connect()
        try:
            with self._named_errors():
                reader.execute("BEGIN")
                yield reader
        finally:
            reader.rollback()
            if self._process and len(self._readers) < _IDLE_READERS:
                self._readers.append(reader)
            else:
                reader.close()

    def copy_snapshot(self, snapshot: Sql, target: Path) -> None:
        files.create_private(target).close()
        with self._named_errors(), closing(sqlite3.connect(target)) as copy:
            snapshot.backup(copy)

    def scrub_log(self) -> None:
        """Empty the write-ahead log, which still holds deleted envelopes. A long reader can put this off."""
        with suppress(VaultError), self._named_errors(), closing(self._connect()) as connection:
            connection.execute("PRAGMA busy_timeout = 50")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def require_open(self) -> None:
        if self._process != os.getpid():
            raise VaultClosed

    def close(self) -> None:
        if self._queue:
            with suppress(VaultError):
                self.commit(lambda _: None)
        with self._turn:
            self._turn.wait_for(lambda: not self._is_committing)
            self._process = None
        for connection in (*self._readers, self._writer):
            connection.close()

    def _lead(self, group: list[_Waiting]) -> None:
        sql = self._writer
        try:
            # SQLite's own lock polls, and starves a process that competes with a busy one.
            with files.Lock(self._lock_path), self._named_errors():
                try:
                    sql.execute("BEGIN IMMEDIATE")
                    if len(group) == 1:
                        group[0].result = group[0].job(sql)
                    else:
                        for waiting in group:
                            self._run_apart(waiting)
                    crashpoints.reach("control about to commit")
                    sql.execute("COMMIT")
                finally:
                    sql.rollback()
            crashpoints.reach("control committed")
        except BaseException as error:
            for waiting in group:
                waiting.error = waiting.error or error
        finally:
            with self._turn:
                for waiting in group:
                    waiting.is_done = True
                self._is_committing = False
                self._turn.notify_all()

    def _run_apart(self, waiting: _Waiting) -> None:
        """One job's refusal must not fail the others; an error of the database fails them all."""
        self._writer.execute("SAVEPOINT job")
        try:
            waiting.result = waiting.job(self._writer)
        except sqlite3.OperationalError:
            raise
        except Exception as error:
            waiting.error = self._named(error) if isinstance(error, sqlite3.DatabaseError) else error
            self._writer.execute("ROLLBACK TO job")
        self._writer.execute("RELEASE job")

    def _connect(self) -> Sql:
        with self._named_errors():
            uri = f"{self._path.as_uri()}?mode=rw"
            sql = sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None, check_same_thread=False)
            sql.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA trusted_schema = OFF;"
            )
            return sql

    def _named(self, error: Exception) -> VaultError:
        return files.name_database_error(error, self._directory, ControlDamaged)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._named(error) from error
