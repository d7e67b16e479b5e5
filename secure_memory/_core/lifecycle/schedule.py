"""The work that each tenant's policy puts on a schedule."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from secure_memory._base import clock
from secure_memory._core.access.permissions import LOCAL, Request
from secure_memory._core.control.database import Sql
from secure_memory._core.control.sealed_rows import SealedRows
from secure_memory._core.gate.gate import Gate
from secure_memory._core.keys.decisions import Tenant
from secure_memory._core.lifecycle import tenants
from secure_memory._core.lifecycle.rotation import Keys
from secure_memory._core.proof.audit import Audit
from secure_memory.errors import Damaged, Refused, TenantRemoved, VaultError

_RETRY_AFTER = timedelta(minutes=10)
_CLOCKS_DIFFER = timedelta(minutes=1)


@dataclass(frozen=True, slots=True)
class TaskRun:
    """`outcome` is `ok` or an error's code."""

    tenant: str
    task: str
    outcome: str
    detail: str


class Chore(NamedTuple):
    """A task that the schedule repeats for each tenant. `perform` says what it has done."""

    name: str
    period: timedelta
    perform: Callable[[Gate, Tenant], str]


def run_scheduled(gate: Gate, chores: list[Chore]) -> list[TaskRun]:
    """Checkpoints take their turn apart, so that another caller can sign while a scan goes on for hours."""
    runs = _take_turn(gate, "schedule", lambda tasks: tasks.chores(chores))
    runs += _take_turn(gate, "checkpoints", _Tasks.signing)
    # Both turns may meet the same damage.
    return list(dict.fromkeys(runs))


def _take_turn(gate: Gate, lock: str, due: Callable[["_Tasks"], Iterator[TaskRun]]) -> list[TaskRun]:
    runs: list[TaskRun] = []
    with gate.control.lock(lock, wait=False) as is_our_turn:
        if not is_our_turn:
            return []
        gate.control.refresh()
        for tenant in list(gate.control.decided.tenants.values()):
            try:
                runs += due(_Tasks(gate, tenant))
            except (Damaged, Refused) as error:
                # One tenant's damage must not stop the others' work.
                runs.append(TaskRun(tenant.name, "schedule", error.code, str(error)))
    return runs


class _Tasks:
    def __init__(self, gate: Gate, tenant: Tenant) -> None:
        self._gate, self._control, self._tenant, self._now = gate, gate.control, tenant, clock.now()
        with self._control.database.read() as sql:
            runs = self._rows(sql).all()
        last = {task: (datetime.fromisoformat(run["at"]), run["failed"]) for task, run in runs.items()}
        # A run in the future was under a wrong clock, and must not put the next one off.
        self._last = {task: run for task, run in last.items() if run[0] <= self._now + _CLOCKS_DIFFER}

    def chores(self, others: list[Chore]) -> Iterator[TaskRun]:
        name, periods, keys = self._tenant.name, self._tenant.policy.keys, Keys(self._gate, LOCAL)
        if self._tenant.is_removed:
            # A removal that was interrupted before its keys were destroyed.
            if not self._tenant.has_no_keys:
                yield TaskRun(name, "remove", "ok", tenants.remove(self._gate, name).id)
            return
        with self._control.database.read() as sql:
            epoch, since = self._control.catalog.epoch_and_start(sql, self._tenant.id)
        time = self._control.time.read()
        if time.is_doubted:
            # Only this is put off, so the other tasks are due as soon as the clock is set or confirmed.
            yield from self._if_due("clock", self._now, self._clock)
            return
        # An epoch that began in the future is replaced, which also starts the wait for retirement afresh.
        is_misdated = since > time.now + timedelta(days=1)
        # Retiring comes before rotating, which would put it off again.
        if periods.retire_after and max(1, self._tenant.retired_below) < epoch:
            due = periods.retire_after.after(since)
            yield from self._if_due("retire", due, lambda: f"Retired the epochs before {keys.retire(name).epoch}.")
        if periods.rotate_every:
            due = self._now if is_misdated else periods.rotate_every.after(since)
            yield from self._if_due("rotate", due, lambda: f"Began epoch {keys.rotate(name).epoch}.")
        for task, period, perform in others:
            # A run that failed does not count.
            at, failed = self._last.get(task, (self._now, True))
            yield from self._if_due(
                task, self._now if failed else at + period, partial(perform, self._gate, self._tenant)
            )

    def signing(self) -> Iterator[TaskRun]:
        if not self._tenant.is_removed:
            last = self._last.get("checkpoint")
            due = self._tenant.policy.audit.checkpoint_every.after(last[0]) if last else self._now
            yield from self._if_due("checkpoint", due, self._checkpoint)

    def _if_due(self, task: str, due: datetime, perform: Callable[[], str]) -> Iterator[TaskRun]:
        at, failed = self._last.get(task, (self._now, False))
        if due <= self._now and not (failed and self._now < at + _RETRY_AFTER):
            yield self._perform(task, perform)

    def _clock(self) -> str:
        self._control.time.read().require_believed()
        return "The clock is believed."

    def _checkpoint(self) -> str:
        """The text goes to the server's log, which is one way for checkpoints to leave the vault."""
        witnessed = Audit(self._gate, LOCAL).collect_cosignatures(self._tenant.name)
        failures = [f"Witness {name}: {cause}\n" for name, cause in witnessed.failures.items()]
        return "".join([*failures, witnessed.checkpoint])

    def _perform(self, task: str, perform: Callable[[], str]) -> TaskRun:
        try:
            run = TaskRun(self._tenant.name, task, "ok", perform())
        except VaultError as error:
            run = TaskRun(self._tenant.name, task, error.code, str(error))
        fields = {"at": clock.to_text(clock.now()), "failed": run.outcome != "ok"}
        request = Request(LOCAL, self._tenant.name, "schedule")
        with suppress(TenantRemoved):
            self._control.transact(request, lambda transaction: self._rows(transaction.sql).put(task, fields))
        return run

    def _rows(self, sql: Sql) -> SealedRows:
        return SealedRows(sql, self._control.keyring.mac_key, self._tenant.id, "task")
