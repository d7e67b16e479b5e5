"""Gathering the small calls that arrive during one commit, to serve them in one thread with the next.

Threads of their own would spend more time handing each other the interpreter than working.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from secure_memory._base.logs import log
from secure_memory._core.gate.gate import Call
from secure_memory.errors import DatabaseUnavailable
from secure_memory.server.served_vault import loggable
from secure_memory.server.sharing import Workers

# A batch holds its people's locks, so this bounds how long their other calls wait.
_MOST = 32
# After this the next batch begins beside one that is waiting, for a person's lock or for the database.
_STUCK_SECONDS = 0.25

# A request that turns out to need a thread of its own gives the job for that.
Prepared = Call[Any] | Callable[[], bytes]
_Request = tuple[Callable[[], Prepared], asyncio.Future[Prepared]]


class Batches:
    """Only the event loop calls this. Each lane has its own, so that tenants share threads as ever."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._waiting: dict[Hashable, list[_Request]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def add(self, lane: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        """`prepare` runs in the thread. Unless its call comes back done, nothing has happened."""
        answer: asyncio.Future[Prepared] = asyncio.get_running_loop().create_future()
        if lane not in self._waiting:
            self._waiting[lane] = []
            self._start(self._serve(lane))
        self._waiting[lane].append((partial(copy_context().run, prepare), answer))
        return await answer

    async def _serve(self, lane: Hashable) -> None:
        waiting = self._waiting[lane]
        while batch := waiting[:_MOST]:
            del waiting[:_MOST]
            await asyncio.wait([self._start(self._answer(lane, batch))], timeout=_STUCK_SECONDS)
        del self._waiting[lane]

    async def _answer(self, lane: Hashable, batch: list[_Request]) -> None:
        loop = asyncio.get_running_loop()

        def serve() -> None:
            outcomes = {answer: _prepared(prepare) for prepare, answer in batch}
            calls = {answer: call for answer, call in outcomes.items() if isinstance(call, Call)}
            # Whoever has no part in the commit neither waits for it nor gets its error.
            if others := {answer: outcomes[answer] for answer in outcomes if answer not in calls}:
                loop.call_soon_threadsafe(_tell, others)
            if served := list(calls.values()):
                # The loop then answers while this thread writes the files, which needs no interpreter.
                served[0].handle.gate.serve(served, partial(loop.call_soon_threadsafe, _tell, calls))

        try:
            await self._workers.run(lane, serve)
        except Exception as error:
            if all(answer.done() for _, answer in batch):
                # The journal has the writes, and no request is left to report this.
                log.error("batch.unfinished", **loggable(error))
            _tell({answer: error for _, answer in batch})

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        # Without the request id of whoever came first.
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)
        return task


def _tell(outcomes: Mapping[asyncio.Future[Prepared], Prepared | Exception]) -> None:
    for answer, outcome in outcomes.items():
        if not answer.done():
            answer.set_exception(outcome) if isinstance(outcome, Exception) else answer.set_result(outcome)


def _prepared(prepare: Callable[[], Prepared]) -> Prepared | Exception:
    try:
        return prepare()
    except DatabaseUnavailable:
        # Each of the others would wait as long for the same.
        raise
    except Exception as error:
        return error
