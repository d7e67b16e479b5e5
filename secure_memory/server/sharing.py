"""Sharing what is scarce, so that nobody can take all of it. Only the event loop calls this, so nothing is locked."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from secure_memory.errors import Busy

T = TypeVar("T")


class Shared:
    """Each holder may have twice what it leaves free: two thirds alone, less as others come, and some stays free."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self.used = capacity, 0
        self._held: dict[Hashable, int] = {}
        self.most_for_one = 2 * capacity // 3

    def held_by(self, holder: Hashable) -> int:
        return self._held.get(holder, 0)

    def take(self, holder: Hashable, amount: int = 1) -> bool:
        held, left = self._held.get(holder, 0), self._capacity - self.used - amount
        if left < 0 or (held and held + amount > 2 * left):
            return False
        self._held[holder] = held + amount
        self.used += amount
        return True

    def give_back(self, holder: Hashable, amount: int = 1) -> None:
        self.used -= amount
        if held := self._held.pop(holder, 0) - amount:
            self._held[holder] = held


class Workers:
    """Threads, and a bounded queue before them. A thread that comes free goes to whoever has the fewest."""

    def __init__(self, name: str, threads: int, most_requests: int, wait_seconds: float) -> None:
        self._executor, self._wait_seconds = ThreadPoolExecutor(threads, f"secure-memory-{name}"), wait_seconds
        self.threads, self.places = Shared(threads), Shared(most_requests)
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @property
    def queued(self) -> int:
        return sum(map(len, self._waiting.values()))

    def enter(self, holder: Hashable) -> None:
        """Take a place among the requests under way, until `leave`."""
        if not self.places.take(holder):
            raise Busy("The server has too many requests under way.")

    def leave(self, holder: Hashable) -> None:
        self.places.give_back(holder)

    async def visit(self, holder: Hashable, job: Callable[[], T]) -> T:
        self.enter(holder)
        try:
            return await self.run(holder, job)
        finally:
            self.leave(holder)

    async def run(self, holder: Hashable, job: Callable[[], T]) -> T:
        """For a request that has a place."""
        if holder in self._waiting or not self.threads.take(holder):
            await self._wait_for_turn(holder)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, contextvars.copy_context().run, job)
        finally:
            self._pass_on(holder)

    async def _wait_for_turn(self, holder: Hashable) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(holder, deque()).append(turn)
        try:
            # Unlike a plain await, this never cancels the future, so a turn cannot be given to a request that has left.
            await asyncio.wait([turn], timeout=self._wait_seconds)
            if not turn.done():
                raise Busy("The request waited too long for its turn.")
        except BaseException:
            if turn.done():
                self._pass_on(holder)
            else:
                self._dequeue(holder, turn)
            raise

    def _pass_on(self, holder: Hashable) -> None:
        self.threads.give_back(holder)
        while self._waiting and self.threads.take(neediest := min(self._waiting, key=self.threads.held_by)):
            turn = self._waiting[neediest][0]
            self._dequeue(neediest, turn)
            turn.set_result(None)
            # Among equals, it goes to the back.
            if neediest in self._waiting:
                self._waiting[neediest] = self._waiting.pop(neediest)

    def _dequeue(self, holder: Hashable, turn: asyncio.Future[None]) -> None:
        self._waiting[holder].remove(turn)
        if not self._waiting[holder]:
            del self._waiting[holder]
