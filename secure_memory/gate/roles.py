"""Who may do what."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from secure_memory import clock
from secure_memory.errors import Forbidden, Unauthenticated, UnknownPurpose
from secure_memory.keys.decisions import Standing, Tenant

Role = Literal["agent", "dpo", "auditor", "operator"]

# An action is allowed by its whole name, or by the part before the dot. Anything else is for LOCAL alone:
# whoever could issue credentials could issue an agent's, and read content.
_ALLOWED: dict[Role, set[str]] = {
    "agent": {"memory", "message", "entry", "anchor", "recall", "forget", "store.flush"},
    "dpo": {"policy.read", "erase", "receipt", "audit.key"},
    "auditor": {"policy.read", "audit", "receipt", "check"},
    "operator": {"policy.read", "keys", "check", "audit.key", "credential.list", "credential.revoke"},
}


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of a credential. Where `purposes` or `user` is None, it covers all."""

    id: str
    role: Role | None = None
    tenant_id: str | None = None
    purposes: list[str] | None = None
    user: str | None = field(default=None, repr=False)
    expires_at: datetime | None = None


# Whoever opened the vault holds its keyring, so no role could bind them.
LOCAL = Caller("local")


@dataclass(frozen=True, slots=True)
class Request:
    caller: Caller
    tenant: str
    action: str
    purpose: str | None = None
    user: str | None = field(default=None, repr=False)


def check_credential(caller: Caller, standing: Standing) -> None:
    if caller.id in standing.revoked or (caller.expires_at and caller.expires_at <= clock.now()):
        raise Unauthenticated("The credential has expired or was revoked.")


def authorize(request: Request, tenant: Tenant) -> None:
    caller, action = request.caller, request.action
    if caller.role:
        if not {action, action.partition(".")[0]} & _ALLOWED[caller.role]:
            raise Forbidden(f"The role `{caller.role}` does not allow `{action}`.")
        if caller.user is not None and request.user != caller.user:
            raise Forbidden("The credential is for another user.")
        if caller.purposes is not None and request.purpose not in caller.purposes:
            raise Forbidden("The credential is for other purposes.")
    # What was stored for a purpose that the policy has since dropped must still be erasable.
    if request.purpose is not None and request.purpose not in tenant.policy.purposes and action != "erase":
        raise UnknownPurpose


def require_local(caller: Caller) -> None:
    """Credentials belong to one tenant, so none can act on the whole vault."""
    if caller != LOCAL:
        raise Forbidden("Only the holder of the keyring can do this.")
