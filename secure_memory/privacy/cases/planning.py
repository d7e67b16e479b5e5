"""What an erasure may take from each of a person's stores today, and why the rest must stay."""

from secure_memory._core.control.catalog import StoreRow
from secure_memory._core.control.dossiers import Dossier
from secure_memory._core.deletion import periods
from secure_memory._core.gate.gate import Gate
from secure_memory._core.store.reader import Reader
from secure_memory.privacy.cases.model import PlannedStore


def stores_in_scope(gate: Gate, case: Dossier) -> list[StoreRow]:
    rows = gate.stores_of(gate.control.decided.tenants[case.row.tenant], case.user)
    return [row for row in rows if case.fields["purpose"] in (None, row.purpose)]


def plan_store(gate: Gate, row: StoreRow) -> PlannedStore | None:
    """A hold comes before a legal minimum, and that before the request."""

    def plan(work: Reader) -> PlannedStore:
        counts = {layer: count for layer, count in work.counts().items() if count}
        if gate.control.decided.marks_on(row.subject, row.purpose, "hold"):
            return PlannedStore(row.purpose, {}, counts, "Legal hold", None)
        protection = periods.protection(work, work.rules)
        if not protection.items:
            return PlannedStore(row.purpose, counts, {}, None, None)
        erase = {layer: len(items) for layer, items in periods.unprotected(work, protection.items).items() if items}
        retain = {layer: left for layer, count in counts.items() if (left := count - erase.get(layer, 0))}
        return PlannedStore(row.purpose, erase, retain, protection.basis, protection.until)

    return gate.inspect(row.id, plan)


def blocking_plan(gate: Gate, row: StoreRow) -> PlannedStore | None:
    """The plan of a store that cannot go whole. Any other is not opened, so a damaged one can still be erased."""
    decided = gate.control.decided
    is_held = decided.marks_on(row.subject, row.purpose, "hold")
    plan = plan_store(gate, row) if is_held or decided.tenants[row.tenant].rules_for(row.purpose).has_minimum else None
    return plan if plan and plan.basis else None


def why_kept(plan: PlannedStore) -> str:
    counts = ", ".join(f"{count} in {layer}" for layer, count in plan.retain.items()) or "the store"
    until = f"until {plan.until:%Y-%m-%d}" if plan.until else "until it is lifted"
    return f"For the purpose {plan.purpose}, {counts}: {plan.basis}, {until}. It is restricted, and erased then."
