"""Erasing a person, or one purpose of theirs, by destroying their stores' keys."""

from collections import Counter
from contextlib import nullcontext

from secure_memory.audit.receipts import Receipt
from secure_memory.errors import Damaged, UnknownPurpose
from secure_memory.gate.authority import Transaction
from secure_memory.gate.catalog import StoreRow
from secure_memory.gate.gate import Gate, retrying
from secure_memory.gate.opened import Stale
from secure_memory.gate.receipts import receipt_facts
from secure_memory.gate.roles import Request
from secure_memory.keys.decisions import Decision
from secure_memory.privacy.receipts import issuer
from secure_memory.store.schema import ITEM_TABLES


def erase(gate: Gate, request: Request) -> Receipt:
    with gate.authority.logging_refusals(request):
        decision = retrying(lambda: _attempt(gate, request))
    return issuer(gate.authority, decision.tenant or "")(decision)


def _attempt(gate: Gate, request: Request) -> Decision:
    authority, user = gate.authority, request.user or ""

    def in_scope(rows: list[StoreRow]) -> list[StoreRow]:
        return [row for row in rows if request.purpose in (None, row.purpose)]

    tenant = authority.precheck(request)
    rows = in_scope(gate.stores_of(tenant, user))
    if not rows and request.purpose not in (None, *tenant.policy.purposes):
        raise UnknownPurpose
    with authority.folder.lock(rows[0].subject) if rows else nullcontext():
        counted = [_count(gate, row) for row in rows]
        totals = Counter(dict.fromkeys(ITEM_TABLES, 0))
        for counts in counted:
            totals.update(counts)

        def decide(transaction: Transaction) -> Decision:
            store_ids = [row.id for row in in_scope(authority.catalog.of_user(transaction.sql, tenant.id, user))]
            if store_ids != [row.id for row in rows]:
                raise Stale
            scope = "person" if request.purpose is None else "purpose"
            facts = receipt_facts(transaction, scope, dict(totals), stores=len(rows), uncounted=counted.count(None))
            details = {"subject": rows[0].subject if rows else None, "purpose": request.purpose}
            return transaction.decide("erase", details | {"stores": store_ids, "receipt": facts})

        return authority.transact(request, decide)


def _count(gate: Gate, row: StoreRow) -> dict[str, int] | None:
    """A store that cannot be read is erased all the same."""
    try:
        with gate.opened(row.id) as opened:
            opened.catch_up()
            with opened.work() as work:
                return work.counts()
    except Damaged:
        return None
