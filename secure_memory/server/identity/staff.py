"""A staff member is one person, also where the provider has more than one subject for them."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from secure_memory._core.access.external import KIND, ExternalCaller, Unmapped
from secure_memory._core.access.permissions import Caller, Request
from secure_memory._core.access.sessions import Session
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.control.sealed_rows import SealedRows
from secure_memory.crypto import sealing
from secure_memory.errors import Unauthenticated
from secure_memory.server.identity.settings import OidcSettings
from secure_memory.vault import Vault

ACCOUNT = "subject:"


@dataclass(frozen=True, slots=True, kw_only=True)
class Member(ExternalCaller):
    """`subject_account` is the account by the token's own subject, under which they may be on record too."""

    subject_account: str


class Staff:
    def __init__(self, settings: OidcSettings) -> None:
        self._settings = settings
        # By tenant: how many revocations have been seen, and the labels of the provider's staff among them.
        self._revoked: dict[str, tuple[int, dict[str, str]]] = {}

    def view(self, vault: Vault, external: ExternalCaller | Unmapped) -> Vault:
        control = vault._control
        if not isinstance(external, Member):
            return vault.acting_as(external)
        if control.ledger.has_grown():
            control.refresh()
        if tenant_id := control.decided.tenant_ids.get(external.tenant):
            ids = [_id_of(control, tenant_id, external, name) for name in (external.account, external.subject_account)]
            on_record = [fields["label"] for fields in _rows(control, tenant_id, ids).values()]
            # Open cases know their authors by label, so nobody gets a new one.
            external = replace(external, label=next(iter(on_record), external.label))
            revoked = [found for found in ids if found in control.decided.revoked]
            revoked += self._barring(control, tenant_id, [external.label, *on_record], external.readmitted)
            _refuse(control, tenant_id, revoked)
        return vault.acting_as(external)

    def require_not_revoked(self, vault: Vault, session: Session) -> None:
        """The gate knows only of the credential that began the session."""
        control, caller, console = vault._control, session.caller, self._settings.console
        if console and caller.tenant_id and caller.label and caller.expires_at:
            readmitted = self._settings.readmitted(caller.expires_at - timedelta(minutes=console.session_minutes))
            revoked = self._barring(control, caller.tenant_id, [caller.label], readmitted)
            if revoked and self._labels(control, caller.tenant_id, [caller.id]):
                _refuse(control, caller.tenant_id, revoked)

    def _barring(
        self, control: ControlPlane, tenant_id: str, labels: list[str], readmitted: frozenset[str]
    ) -> list[str]:
        """Two accounts with one label are one person, so revoking either bars both."""
        seen, revoked = self._revoked.get(tenant_id, (0, {}))
        if seen != len(control.decided.revoked):
            ids = list(control.decided.revoked)
            self._revoked[tenant_id] = len(ids), (revoked := self._labels(control, tenant_id, ids))
        return [found for found, label in revoked.items() if label in labels and found not in readmitted]

    def _labels(self, control: ControlPlane, tenant_id: str, ids: list[str]) -> dict[str, str]:
        """Of those among the credentials that are the provider's staff."""
        return {
            found: fields["label"]
            for found, fields in _rows(control, tenant_id, ids).items()
            if fields.get("issuer") == self._settings.issuer and fields["account"].startswith(ACCOUNT)
        }


def _id_of(control: ControlPlane, tenant_id: str, member: Member, account: str) -> str:
    key = control.keyring.mac_key
    found = sealing.mac(key, "vouched", tenant_id, member.issuer, account)[:8].hex()
    while found in member.readmitted:
        found = sealing.mac(key, "readmitted", found)[:8].hex()
    return found


def _rows(control: ControlPlane, tenant_id: str, ids: list[str]) -> dict[str, dict[str, Any]]:
    with control.database.glance() as sql:
        rows = SealedRows(sql, control.keyring.mac_key, tenant_id, KIND)
        return {found: fields for found in ids if (fields := rows.get(found))}


def _refuse(control: ControlPlane, tenant_id: str, revoked: list[str]) -> None:
    """The log names the revoked credential, which is the one to readmit."""
    if revoked:
        tenant = control.decided.tenants[tenant_id].name
        with control.logging_refusals(Request(Caller(revoked[0], tenant_id=tenant_id), tenant, "authenticate")):
            raise Unauthenticated("The credential has expired or was revoked.")
