"""The gate of one process in a cluster. Nothing in its directory outlives it, or is needed by anyone else."""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from secure_memory import files
from secure_memory.control.postgres import PostgresControl
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import DatabaseUnavailable, VaultError
from secure_memory.gate.authority import Authority
from secure_memory.gate.cached import CachedStore, claim_on
from secure_memory.gate.catalog import StoreRow
from secure_memory.gate.gate import Gate
from secure_memory.gate.opened import OpenedStore, Overtaken
from secure_memory.keys.keyring import Keyring
from secure_memory.keys.ledger import Ledger
from secure_memory.store.folder import StoreName

_CACHE = "cache"
_WATCH_SECONDS, _CONTENDED_SECONDS = 1.0, 1.0
# Retention runs on one node, and the others' copies still hold what it deleted.
_IDLE_SECONDS = 600.0


@contextmanager
def own_directory(path: Path, name: str) -> Iterator[Path]:
    """A directory for this process alone. Those of processes that have died are removed first."""
    with ExitStack() as stack:
        with files.named_os_errors():
            files.make_private_directory(path)
            files.make_private_directory(path / _CACHE)
            clear_abandoned(path)
            with files.Lock(path / _CACHE):
                (directory := path / _CACHE / name).mkdir(mode=0o700)
                stack.enter_context(files.Lock(directory))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            (directory / "locks").mkdir(mode=0o700)
        yield directory


def clear_abandoned(path: Path) -> None:
    with files.named_os_errors(), files.Lock(path / _CACHE):
        for directory in (path / _CACHE).iterdir():
            # Its owner may be removing it at this moment.
            with suppress(OSError), files.Lock(directory, wait=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(directory) if directory.is_dir() else directory.unlink()


class NodeGate(Gate):
    def __init__(self, path: Path, control: PostgresControl, keyring: Keyring, most_open_stores: int) -> None:
        ledger, self._cleanup = Ledger.open(keyring), ExitStack()
        directory = self._cleanup.enter_context(own_directory(path, new_id()))
        super().__init__(Authority(directory, control, keyring, ledger), most_open_stores)
        self.path, self.is_node, self._control = path, True, control
        self._contended: dict[str, float] = {}
        self._claimed: set[str] = set()
        self._failed_at, self._closing, self._mending = 0.0, threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="secure-memory cache", daemon=True).start()

    @contextmanager
    def locked(self, subject: str) -> Iterator[None]:
        """Nodes race for a person until one loses. Then they queue, so that a busy node cannot starve the others."""
        arrived = time.monotonic()
        with super().locked(subject), ExitStack() as claim:
            # Otherwise those who queue here would each wait their full time for the same silent server.
            if self._failed_at > arrived:
                raise DatabaseUnavailable
            try:
                if self._contended.get(subject, 0) > time.monotonic():
                    claim.enter_context(self._control.lock(claim_on(subject), is_brief=True))
                    self._claimed.add(subject)
                    claim.callback(self._claimed.discard, subject)
                yield
            except Overtaken:
                self._contended[subject] = time.monotonic() + _CONTENDED_SECONDS
                raise
            except DatabaseUnavailable:
                self._failed_at = time.monotonic()
                raise

    def close(self) -> None:
        if self._control.is_ours:
            self._closing.set()
            super().close()
            with self._mending:
                self._cleanup.close()

    def _open(self, row: StoreRow) -> CachedStore:
        return CachedStore(self.authority, self._control, row, self._claimed)

    def _make_file(self, name: StoreName, key: bytes) -> None:
        """A store without a snapshot begins empty wherever it is opened."""

    def _watch(self) -> None:
        """Drop what another node has erased, also when no request comes."""
        decisions = len(self.authority.ledger.decisions)
        while not self._closing.wait(_WATCH_SECONDS):
            now = time.monotonic()
            self._contended = {subject: until for subject, until in list(self._contended.items()) if until > now}
            self._pool.discard_where(partial(_is_idle, since=now - _IDLE_SECONDS))
            with suppress(VaultError):
                self._mend_directory()
                if self.authority.ledger.has_grown():
                    self.authority.refresh()
                if (count := len(self.authority.ledger.decisions)) > decisions:
                    clear_abandoned(self.path)
                    decisions = count

    def _mend_directory(self) -> None:
        """Whoever deletes a cache expects no harm from it."""
        directory = self.authority.directory
        with self._mending:
            if not (self._closing.is_set() or (directory / "locks").is_dir()):
                self._pool.discard_where(lambda _: True)
                self._cleanup.close()
                self._cleanup.enter_context(own_directory(self.path, directory.name))


def _is_idle(opened: OpenedStore, since: float) -> bool:
    return isinstance(opened, CachedStore) and opened.used_at < since
