"""A bounded pool of idle open stores. A store in use is out of the pool, so nothing can close it."""

import threading
from collections.abc import Callable

from secure_memory._core.control.catalog import StoreRow
from secure_memory._core.gate.opened import OpenedStore

_MOST_CACHED_BYTES = 200 * 2**20
# A tenant's id, a user id and a purpose.
Address = tuple[str, str, str]


class Pool:
    def __init__(self, most_stores: int) -> None:
        self._most_stores = most_stores
        self._mutex = threading.Lock()
        self._idle: dict[str, OpenedStore] = {}
        self._cached: dict[str, int] = {}
        self._rows: dict[Address, StoreRow] = {}

    def known_row(self, address: Address) -> StoreRow | None:
        return self._rows.get(address)

    def has(self, store_id: str) -> bool:
        return store_id in self._idle

    def take(self, store_id: str) -> OpenedStore | None:
        """Its row stays known until `put`, so that a second caller goes straight to the queue for it."""
        with self._mutex:
            self._cached.pop(store_id, None)
            return self._idle.pop(store_id, None)

    def put(self, opened: OpenedStore, *, is_passing: bool = False) -> None:
        """A store that was opened in passing, by a scan of everyone, does not push out those in real use."""
        evicted = []
        with self._mutex:
            if not opened.is_usable or (is_passing and len(self._idle) >= self._most_stores):
                evicted.append(opened)
                self._forget_row(opened)
            else:
                self._idle[opened.row.id] = opened
                if not opened.row.expires_at:
                    self._rows[_address(opened)] = opened.row
            while len(self._idle) > self._most_stores:
                evicted.append(self._idle[oldest := next(iter(self._idle))])
                self._remove(oldest)
            self._bound_caches(opened)
        for store in evicted:
            store.close()

    def discard_where(self, is_unwanted: Callable[[OpenedStore], bool]) -> None:
        with self._mutex:
            unwanted = [opened for opened in self._idle.values() if is_unwanted(opened)]
            for opened in unwanted:
                self._remove(opened.row.id)
        for opened in unwanted:
            opened.is_usable = False
            opened.close()

    def close(self) -> None:
        self._most_stores = 0
        for store_id in list(self._idle):
            with self._mutex:
                opened = self._remove(store_id)
            if opened:
                opened.close()

    def _bound_caches(self, newest: OpenedStore) -> None:
        """The store last used keeps its caches whatever their size, or it could never answer quickly."""
        if newest.row.id in self._idle:
            self._cached[newest.row.id] = sum(kept.nbytes for cache in newest.file.caches for kept in cache.values())
        if sum(self._cached.values()) > _MOST_CACHED_BYTES:
            for store_id in list(self._cached)[:-1]:
                self._idle[store_id].file.clear_caches()
                del self._cached[store_id]
                if sum(self._cached.values()) <= _MOST_CACHED_BYTES:
                    break

    def _remove(self, store_id: str) -> OpenedStore | None:
        self._cached.pop(store_id, None)
        if opened := self._idle.pop(store_id, None):
            self._forget_row(opened)
        return opened

    def _forget_row(self, opened: OpenedStore) -> None:
        if (known := self._rows.get(_address(opened))) and known.id == opened.row.id:
            del self._rows[_address(opened)]


def _address(opened: OpenedStore) -> Address:
    return opened.row.tenant, opened.secrets.user, opened.row.purpose
