"""The scope of a breach: what one credential read between two times."""

from collections import Counter
from dataclasses import dataclass

from secure_memory._core.access.permissions import Request
from secure_memory._core.gate.gate import Gate
from secure_memory._core.proof.checkpointing import events_by


@dataclass(frozen=True, slots=True)
class BreachScope:
    """`records_by_user` counts distinct items. Operations on people erased since can no longer be attributed."""

    people: int
    records: int
    operations: int
    operations_on_erased_people: int
    records_by_user: dict[str, int]
    other_actions: dict[str, int]


def scope(gate: Gate, request: Request, credential: str, since: str, until: str) -> BreachScope:
    tenant_id, on_stores, others = gate.control.precheck(request).id, set[int](), Counter[str]()
    # The whole log is read, since a clock that was set back leaves times out of order.
    for event in events_by(gate.control, tenant_id, credential):
        if since <= event["time"] < until:
            if event["sealed"]:
                on_stores.add(event["seq"])
            else:
                others[event["action"] + ("" if event["outcome"] == "ok" else f" ({event['outcome']})")] += 1
    by_user, attributed = Counter[str](), 0
    span = range(min(on_stores, default=0), max(on_stores, default=0) + 1)
    for store_id in gate.store_ids(tenant_id) if on_stores else ():
        user, uses = gate.uses(store_id, span)
        uses = [use for use in uses if use.seq in on_stores]
        attributed += len(uses)
        if read := {item for use in uses for item in use.items}:
            by_user[user] += len(read)
    gate.control.transact(request, lambda transaction: transaction.log(detail={"people": len(by_user)}))
    operations = len(on_stores)
    return BreachScope(len(by_user), by_user.total(), operations, operations - attributed, dict(by_user), dict(others))
