"""The scope of a breach: what one credential read between two times."""

from dataclasses import dataclass

from secure_memory._core.access.permissions import Request
from secure_memory._core.control.log import Log, parse_event
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.proof.checkpointing import read_lines
from secure_memory.verify import events


@dataclass(frozen=True, slots=True)
class BreachScope:
    """`records_by_user` counts distinct items. Operations on people erased since can no longer be attributed."""

    people: int
    records: int
    operations: int
    operations_on_erased_people: int
    records_by_user: dict[str, int]
    other_actions: dict[str, int]


def scope(control: ControlPlane, request: Request, credential: str, since: str, until: str) -> BreachScope:
    tenant_id = control.precheck(request).id
    with control.database.read() as sql:
        size, store_ids = Log(sql, tenant_id).size, control.catalog.ids(sql, tenant_id)
    on_stores: set[int] = set()
    others: dict[str, int] = {}
    # The whole log is read, since a clock that was set back leaves times out of order.
    for seq, line in enumerate(read_lines(control, tenant_id, 0, size)):
        if credential.encode() in line:
            event = parse_event(line, seq)
            if event["credential"] == credential and since <= event["time"] < until:
                if event["sealed"]:
                    on_stores.add(seq)
                else:
                    action = event["action"] + ("" if event["outcome"] == "ok" else f" ({event['outcome']})")
                    others[action] = others.get(action, 0) + 1

    by_user: dict[str, int] = {}
    attributed, span = 0, range(min(on_stores), max(on_stores) + 1) if on_stores else None
    for store_id in store_ids if span else ():
        with control.database.read() as sql:
            if row := control.catalog.get(sql, store_id):
                secrets = control.catalog.open(row)
                about = Log(sql, tenant_id).about(secrets.audit_key, span)
                parts = [private for event, private in about if event["seq"] in on_stores]
                attributed += len(parts)
                if read := {item for private in parts for item in events.from_ranges(private.get("read", ()))}:
                    by_user[secrets.user] = by_user.get(secrets.user, 0) + len(read)
    control.transact(request, lambda transaction: transaction.log(detail={"people": len(by_user)}))
    return BreachScope(
        len(by_user), sum(by_user.values()), len(on_stores), len(on_stores) - attributed, by_user, others
    )
