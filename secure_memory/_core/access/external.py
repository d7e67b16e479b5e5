"""Callers for whom someone else vouches: an OIDC provider, or a certificate authority.

Each account there is one credential here, entered on first sight, so that it is listed, traced and revoked like
any other.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from secure_memory._core.access.permissions import Caller, Request, Role
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory._core.control.sealed_rows import SealedRows
from secure_memory._core.keys.decisions import Tenant
from secure_memory.crypto import sealing
from secure_memory.errors import Forbidden

KIND = "credential"
# In the log for whoever proved who they are and got no role. They may be an end user, so nothing of theirs is kept.
UNMAPPED = "unmapped"


@dataclass(frozen=True, slots=True)
class ExternalCaller:
    """What a checked token or certificate says. `account` and `label` are kept for good: never an end user's id."""

    tenant: str
    role: Role
    issuer: str
    account: str
    label: str
    expires_at: datetime
    purposes: list[str] | None = None
    user: str | None = field(default=None, repr=False)
    # A person who could change their label could be both approvers, so only the operator's own labels may change.
    is_label_trusted: bool = False
    # Revoked credentials whose account the operator has let in again.
    readmitted: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Unmapped:
    """Someone of this tenant whom the settings do not admit."""

    tenant: str
    reason: str


def caller_for(control: ControlPlane, external: ExternalCaller | Unmapped) -> Caller:
    if external.tenant not in control.decided.tenant_ids or control.ledger.has_grown():
        control.refresh()
    tenant = _tenant(control, external.tenant)
    if isinstance(external, Unmapped):
        with control.logging_refusals(Request(Caller(UNMAPPED, tenant_id=tenant.id), tenant.name, "authenticate")):
            raise Forbidden(external.reason)
    key = control.keyring.mac_key
    credential_id = sealing.mac(key, "vouched", tenant.id, external.issuer, external.account)[:8].hex()
    while credential_id in external.readmitted:
        credential_id = sealing.mac(key, "readmitted", credential_id)[:8].hex()
    request = Request(Caller(credential_id, tenant_id=tenant.id), tenant.name, "credential.enrol")

    def enrol(transaction: Transaction) -> dict[str, Any]:
        known = transaction.rows(KIND).get(credential_id)
        if (fields := _fields(external, known)) != known:
            transaction.rows(KIND).put(credential_id, fields)
            transaction.log(detail={"credential": credential_id, "role": external.role})
        return fields

    with control.database.glance() as sql:
        known = SealedRows(sql, key, tenant.id, KIND).get(credential_id)
    if (fields := _fields(external, known)) != known:
        fields = control.commit(lambda sql: enrol(Transaction(control, sql, request, _tenant(control, tenant.name))))
    label = fields["label"]
    return Caller(credential_id, external.role, tenant.id, external.purposes, external.user, external.expires_at, label)


def _tenant(control: ControlPlane, name: str) -> Tenant:
    tenant = control.decided.tenants.get(control.decided.tenant_ids.get(name, ""))
    if not tenant or tenant.is_removed:
        raise Forbidden("The credential is for a tenant that this vault does not have.")
    return tenant


def _fields(external: ExternalCaller, known: dict[str, Any] | None) -> dict[str, Any]:
    """Purposes, a user and an expiry belong to each token, not to the account."""
    return {
        "role": external.role,
        "label": known["label"] if known and not external.is_label_trusted else external.label,
        "purposes": None,
        "is_for_one_user": False,
        "expires_at": None,
        "issuer": external.issuer,
        "account": external.account,
    }
