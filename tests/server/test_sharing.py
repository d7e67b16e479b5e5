"""The rule by which threads, places and bytes are shared."""

import asyncio
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_memory.errors import Busy
from secure_memory.server.settings.model import Settings
from secure_memory.server.sharing import Shared, Workers


def taken(shared, holder):
    while shared.take(holder):
        pass
    return shared.held_by(holder)


def test_by_default_one_tenant_gets_64_threads_and_those_who_come_later_get_some():
    shared = Shared(Settings().server.threads)
    assert [taken(shared, holder) for holder in "abcd"] == [64, 21, 7, 2]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-60, 60).filter(bool))))
def test_the_books_balance_and_never_pass_the_capacity(steps):
    shared, held = Shared(100), Counter()
    for holder, amount in steps:
        if amount < 0:
            shared.give_back(holder, back := min(-amount, held[holder]))
            held[holder] -= back
        elif shared.take(holder, amount):
            held[holder] += amount
        assert shared.used == held.total() <= 100
        assert shared.held_by(holder) == held[holder] <= shared.most_for_one
    assert len(shared._held) == len(+held)


def test_a_free_thread_goes_round_those_who_wait_and_a_cancelled_request_keeps_none():
    async def play():
        workers, order, go = Workers("test", 1, 100, 30), [], threading.Event()
        first = asyncio.create_task(workers.visit("a", go.wait))
        tasks = [asyncio.create_task(workers.visit(who, lambda who=who: order.append(who))) for who in "aaaabbcd"]
        await asyncio.sleep(0)
        assert workers.queued == 8
        tasks[-1].cancel()
        await asyncio.wait(tasks[-1:])
        go.set()
        await asyncio.gather(first, *tasks[:-1])
        assert "".join(order) == "abcabaa"
        assert (workers.queued, workers.threads.used, workers.places.used) == (0, 0, 0)

    asyncio.run(play())


def test_a_request_that_waits_too_long_is_refused_and_never_run():
    async def play():
        workers, ran, go = Workers("test", 1, 100, 0.01), [], threading.Event()
        first = asyncio.create_task(workers.visit("a", go.wait))
        await asyncio.sleep(0)
        try:
            with pytest.raises(Busy):
                await workers.visit("a", lambda: ran.append("late"))
        finally:
            go.set()
        await first
        await workers.visit("a", lambda: ran.append("next"))
        assert (ran, workers.queued, workers.threads.used) == (["next"], 0, 0)

    asyncio.run(play())
