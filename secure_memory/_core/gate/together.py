"""Passing the gate with many small operations in one thread and one commit.

Threads that each do one write spend more time handing Python's interpreter to each other than working. This takes only
the usual case, a store that is open and a request that is allowed. Whatever else happens leaves that store untouched,
and its calls to `Gate.access`, which knows what to retry, refuse and log.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from secure_memory._core.access import permissions
from secure_memory._core.control.catalog import StoreRow
from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import Transaction
from secure_memory._core.gate.gate import Gate, Handle
from secure_memory._core.gate.opened import Change, OpenedStore, Stale
from secure_memory._core.store.work import Work
from secure_memory.errors import DatabaseUnavailable, Refused, VaultError

T = TypeVar("T")


@dataclass(slots=True)
class Call(Generic[T]):
    """`result` stays None unless the operation has been committed."""

    handle: Handle
    operation: Callable[[Work], T]
    result: T | None = None


@dataclass(slots=True)
class _Visit(Generic[T]):
    opened: OpenedStore
    done: list[tuple[Call[T], Change, T]] = field(default_factory=list)


def access_together(gate: Gate, action: str, calls: list[Call[T]], answer: Callable[[], None]) -> None:
    """`answer` is called once the results are durable, while the stores' own files are still to be written.

    An error before that is the database's, and like any such leaves open whether the operations took effect.
    """
    by_store: dict[str, tuple[StoreRow, list[Call[T]]]] = {}
    for call in calls:
        with _left_to_access():
            if row := gate.usual_store(call.handle, action):
                by_store.setdefault(row.id, (row, []))[1].append(call)
    visits: list[_Visit[T]] = []
    with ExitStack() as stack:
        held: set[str] = set()
        for row, its_calls in by_store.values():
            with _left_to_access(), ExitStack() as attempt:
                if gate.lock_among(stack, row.subject, held, wait=len(its_calls) == len(calls)) and gate.is_open(
                    row.id
                ):
                    visits.append(_begin(attempt, gate, row, its_calls))
                    stack.enter_context(attempt.pop_all())
        passed = gate.control.commit(lambda sql: [v for v in visits if _admit(gate, sql, action, v)]) if visits else []
        for visit in passed:
            for call, _, result in visit.done:
                call.result, call.handle.store_id = result, visit.opened.row.id
        answer()
        for visit in passed:
            visit.opened.keep(changes := [change for _, change, _ in visit.done])
            # After mere repeats the store's transaction is still open.
            if any(change.sealed for change in changes):
                visit.opened.trim_if_due()


@contextmanager
def _left_to_access() -> Iterator[None]:
    try:
        yield
    except DatabaseUnavailable:
        # Each further store would wait as long for the same.
        raise
    except (VaultError, Stale):
        pass


def _begin(stack: ExitStack, gate: Gate, row: StoreRow, calls: list[Call[T]]) -> _Visit[T]:
    opened = stack.enter_context(gate.opened(row.id))
    visit, work = _Visit[T](opened), stack.enter_context(opened.work())
    work.may_release = False
    for call in calls:
        if opened.secrets.user != call.handle.user:
            raise Stale
        work = work.following() if visit.done else work
        result = call.operation(work)
        visit.done.append((call, opened.change_of(work), result))
    return visit


def _admit(gate: Gate, sql: Sql, action: str, visit: _Visit[T]) -> bool:
    """All checks come before the first write, so that a refusal needs no rollback."""
    control, opened, first = gate.control, visit.opened, visit.done[0][1]
    try:
        requests = [call.handle.request(action) for call, _, _ in visit.done]
        transactions = [Transaction(control, sql, request, control.admit(request)) for request in requests]
        permissions.check_use(control.decided, opened.row.subject, opened.row.purpose, action)
        events = opened.check(transactions[0], first)
    except (Refused, Stale):
        return False
    for number, (transaction, (_, change, _)) in enumerate(zip(transactions, visit.done, strict=True)):
        opened.record(transaction, change, events + number)
    return True
