"""Creating and removing tenants."""

from secure_memory._base import crashpoints
from secure_memory._base.files import StrPath
from secure_memory._base.inputs import check_name
from secure_memory._core import policy as policies
from secure_memory._core.access.permissions import LOCAL, Request
from secure_memory._core.control.catalog import listed
from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory._core.deletion import periods
from secure_memory._core.gate.gate import Gate
from secure_memory._core.gate.opened import Stale
from secure_memory._core.gate.stores import retrying
from secure_memory._core.keys.decisions import Decision
from secure_memory._core.proof.receipts import issuer, receipt_facts
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import AlreadyExists, MustRetain, OnHold
from secure_memory.verify.receipts import Receipt


def create(control: ControlPlane, name: str, preset_or_path: StrPath) -> None:
    check_name(name, "tenant")
    text, digest = policies.read(preset_or_path)

    def decide(sql: Sql) -> None:
        if name in control.decided.tenant_ids:
            raise AlreadyExists(f"The vault has, or once had, a tenant `{name}`.")
        tenant_id = new_id()
        control.keyring.add_epoch(tenant_id)
        control.ledger.append("tenant.create", tenant_id, LOCAL.id, {"policy": digest}, {"name": name, "policy": text})
        control.catch_up(sql)

    control.commit(decide)


def remove(gate: Gate, name: str) -> Receipt:
    """The decision comes first and the keys go after it, so that no crash leaves a tenant that cannot be opened."""
    control, request = gate.control, Request(LOCAL, check_name(name, "tenant"), "tenant.remove")
    tenant_id = control.permit(LOCAL, name, request.action).id
    control.keyring.require_original()
    with control.lock(f"rotation-{tenant_id}"), control.logging_refusals(request):
        decision = retrying(lambda: _decide_to_remove(gate, request))
        crashpoints.reach("tenant removed")
        below = decision.details["receipt"]["last_epoch"] + 1
        control.keyring.destroy_epochs(tenant_id, below=below)
        purge(control, tenant_id)
        control.transact(request, lambda t: t.tenant.has_no_keys or t.decide("keys.retire", {"below": below}))
    return issuer(control, tenant_id)(decision)


def purge(control: ControlPlane, tenant_id: str) -> None:
    while control.commit(lambda sql: control.catalog.purge_some(sql, tenant_id)):
        control.sweep()


def _decide_to_remove(gate: Gate, request: Request) -> Decision:
    control = gate.control
    tenant = control.transact(request, lambda transaction: transaction.tenant)
    if tenant.is_removed:
        return next(d for d in control.ledger.decisions if (d.kind, d.tenant) == ("tenant.remove", tenant.id))

    def under_a_minimum(sql: Sql) -> set[tuple[str, int]]:
        purposes = [purpose for purpose, rules in tenant.purposes_ever.items() if rules.has_minimum]
        return {(row.id, row.head) for purpose in purposes for row in listed(sql, tenant=tenant.id, purpose=purpose)}

    checked = control.commit(under_a_minimum)
    if any(gate.inspect(store_id, lambda work: periods.protection(work, work.rules).items) for store_id, _ in checked):
        raise MustRetain

    def decide(transaction: Transaction) -> Decision:
        if transaction.tenant is not tenant or under_a_minimum(transaction.sql) - checked:
            raise Stale
        if any((mark.kind, mark.tenant) == ("hold.place", tenant.id) for mark in control.decided.marks.values()):
            raise OnHold("A legal hold keeps some of this tenant's data.")
        stores = len(control.catalog.ids(transaction.sql, tenant.id))
        kept = ["The tenant's name, policies and receipts."]
        facts = receipt_facts(transaction, "tenant", {}, stores=stores, uncounted=stores, kept=kept)
        return transaction.decide("tenant.remove", {"receipt": facts})

    return control.transact(request, decide)
