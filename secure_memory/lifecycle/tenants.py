"""Creating and removing tenants."""

from secure_memory import crashpoints
from secure_memory.audit.receipts import Receipt
from secure_memory.control.database import Sql
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import AlreadyExists, MustRetain, OnHold
from secure_memory.files import StrPath
from secure_memory.gate.authority import Authority, Transaction
from secure_memory.gate.gate import Gate
from secure_memory.gate.opened import Stale
from secure_memory.gate.receipts import receipt_facts
from secure_memory.gate.roles import LOCAL, Request
from secure_memory.gate.stores import retrying
from secure_memory.inputs import check_name
from secure_memory.keys.decisions import Decision
from secure_memory.memory import ages
from secure_memory.privacy import policies
from secure_memory.privacy.receipts import issuer


def create(authority: Authority, name: str, preset_or_path: StrPath) -> None:
    check_name(name, "tenant")
    text, digest = policies.read(preset_or_path)

    def decide(sql: Sql) -> None:
        if name in authority.standing.tenant_ids:
            raise AlreadyExists(f"The vault has, or once had, a tenant `{name}`.")
        tenant_id = new_id()
        authority.keyring.add_epoch(tenant_id)
        authority.ledger.append(
            "tenant.create", tenant_id, LOCAL.id, {"policy": digest}, {"name": name, "policy": text}
        )
        authority.catch_up(sql)

    authority.commit(decide)


def remove(gate: Gate, name: str) -> Receipt:
    """The decision comes first and the keys go after it, so that no crash leaves a tenant that cannot be opened."""
    authority, request = gate.authority, Request(LOCAL, check_name(name, "tenant"), "tenant.remove")
    tenant_id = authority.permit(LOCAL, name, request.action).id
    authority.keyring.require_original()
    with authority.control.lock(f"rotation-{tenant_id}"), authority.logging_refusals(request):
        decision = retrying(lambda: _decide_to_remove(gate, request))
        crashpoints.reach("tenant removed")
        below = decision.details["receipt"]["last_epoch"] + 1
        authority.keyring.destroy_epochs(tenant_id, below=below)
        purge(authority, tenant_id)
        authority.transact(request, lambda t: t.tenant.has_no_keys or t.decide("keys.retire", {"below": below}))
    return issuer(authority, tenant_id)(decision)


def purge(authority: Authority, tenant_id: str) -> None:
    while authority.commit(lambda sql: authority.catalog.purge_some(sql, tenant_id)):
        authority.sweep()


def _decide_to_remove(gate: Gate, request: Request) -> Decision:
    authority = gate.authority
    tenant = authority.transact(request, lambda transaction: transaction.tenant)
    if tenant.is_removed:
        return next(d for d in authority.ledger.decisions if (d.kind, d.tenant) == ("tenant.remove", tenant.id))

    def under_a_minimum(sql: Sql) -> set[tuple[str, int]]:
        purposes = [purpose for purpose, rules in tenant.purposes_ever.items() if rules.has_minimum]
        query = "SELECT id, head FROM stores WHERE tenant = ? AND purpose = ?"
        return {tuple(row) for purpose in purposes for row in sql.execute(query, (tenant.id, purpose))}

    checked = authority.commit(under_a_minimum)
    if any(gate.peek(store_id, lambda work: ages.protection(work, work.rules).items) for store_id, _ in checked):
        raise MustRetain

    def decide(transaction: Transaction) -> Decision:
        if transaction.tenant is not tenant or under_a_minimum(transaction.sql) - checked:
            raise Stale
        if any((mark.kind, mark.tenant) == ("hold.place", tenant.id) for mark in authority.standing.marks.values()):
            raise OnHold("A legal hold keeps some of this tenant's data.")
        stores = len(authority.catalog.ids(transaction.sql, tenant.id))
        kept = ["The tenant's name, policies and receipts."]
        facts = receipt_facts(transaction, "tenant", {}, stores=stores, uncounted=stores, kept=kept)
        return transaction.decide("tenant.remove", {"receipt": facts})

    return authority.transact(request, decide)
