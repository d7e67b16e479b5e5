"""Issuing receipts. Each is built afresh from the ledger and the log, so it always shows the current state."""

from collections.abc import Callable

from secure_memory import clock
from secure_memory.audit import merkle
from secure_memory.audit.checkpoints import encode
from secure_memory.audit.receipts import OUT_OF_REACH, Receipt, sign_document
from secure_memory.control.log import Log
from secure_memory.errors import ControlDamaged, NotFound
from secure_memory.gate.authority import Authority, Transaction
from secure_memory.gate.roles import Caller
from secure_memory.inputs import check_id
from secure_memory.keys.decisions import Decision
from secure_memory.privacy.checkpointing import sign_checkpoint


class Receipts:
    def __init__(self, authority: Authority, caller: Caller) -> None:
        self._authority, self._caller = authority, caller

    def get(self, tenant: str, receipt_id: str) -> Receipt:
        """Issue a receipt again, with its current state."""
        check_id(receipt_id, "receipt id")

        def find(transaction: Transaction) -> Decision:
            decision = self._authority.standing.receipts.get(receipt_id)
            if not decision or decision.tenant != transaction.tenant.id:
                raise NotFound("The tenant has no receipt with this id.")
            return decision

        decision = self._authority.run(self._caller, tenant, "receipt.get", find)
        return issuer(self._authority, decision.tenant or "")(decision)

    def list(self, tenant: str) -> list[Receipt]:
        """Every receipt of the tenant, oldest first."""
        decisions, issue = unsigned(self, tenant)
        return [*map(issue, decisions)]


def unsigned(view: Receipts, tenant: str) -> tuple[list[Decision], Callable[[Decision], Receipt]]:
    """For a page that shows a few of many. Not a method, which would make decisions public."""
    authority = view._authority
    tenant_id = authority.permit(view._caller, tenant, "receipt.list").id
    decisions = [found for found in tuple(authority.standing.receipts.values()) if found.tenant == tenant_id]
    authority.refresh()
    return decisions, issuer(authority, tenant_id)


def issuer(authority: Authority, tenant_id: str) -> Callable[[Decision], Receipt]:
    """Issues receipts for decisions that have been committed, all under one checkpoint."""
    checkpoint, note = sign_checkpoint(authority, tenant_id)

    def issue(decision: Decision) -> Receipt:
        facts = decision.details["receipt"]
        with authority.control.read() as sql:
            row = sql.execute("SELECT seq FROM receipts WHERE id = ?", (facts["id"],)).fetchone()
            if not row:
                raise ControlDamaged("A receipt's row is missing.")
            log = Log(sql, tenant_id)
            [line] = log.page(row[0], row[0] + 1)
            proof = merkle.inclusion_proof(row[0], checkpoint.size, log.subtree)
        document = facts | {
            "version": 1,
            "tenant": authority.standing.tenants[tenant_id].name,
            "erased_at": decision.time,
            "state": "final" if authority.standing.is_final(decision) else "effective",
            "issued_at": clock.to_text(clock.now()),
            "out_of_reach": OUT_OF_REACH,
            "event": line.decode(),
            "inclusion_proof": [encode(step) for step in proof],
            "checkpoint": note,
        }
        return Receipt(**sign_document("receipt", document, authority.keyring.signers(tenant_id)))

    return issue
