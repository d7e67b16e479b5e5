"""From a provider's token to a tenant, a role and a user, by the operator's settings."""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from joserfc.errors import ExpiredTokenError
from joserfc.jwt import JWTClaimsRegistry

from secure_memory._base import clock, inputs
from secure_memory._core.access.external import STAFF, ExternalCaller, StaffMember, Unmapped
from secure_memory.errors import Forbidden, InvalidInput, LimitExceeded, Unauthenticated
from secure_memory.server.identity.provider import LEEWAY_SECONDS, MALFORMED, OidcProvider
from secure_memory.server.settings.serving import Grant, OidcSettings

Claims = dict[str, Any]

# RFC 9068's mark of an access token.
_ACCESS_TYPES = ("at+jwt", "application/at+jwt")
# These hold several values in one string, parted by spaces. In any other claim a space is part of a name.
_SCOPES = ("scope", "scp")
# Entra has a `sub` for each application. Okta's access token has the login there, and its ID token's `sub` as `uid`.
# Other providers mean other things by these names, so each counts only beside a second claim of its maker's.
_BETTER_THAN_SUB = {"oid": "tid", "uid": "cid"}
SEVERAL_SUBJECTS = (
    "The identity provider gives one person several subjects, so one officer could count as two."
    " Set `oidc.subject_claim` to a claim that is the same in all of a person's tokens."
)


def caller_of_access_token(provider: OidcProvider, unverified_token: str) -> ExternalCaller | Unmapped:
    settings = provider.settings
    # 1. The issuer signed it.
    token = provider.verify(unverified_token)
    # 2. It is an access token. The same keys sign ID tokens, which every client of the provider gets to see.
    is_typed = str(token.header.get("typ")).lower() in _ACCESS_TYPES
    if not is_typed and not (settings.access_token_claim and _claim(token.claims, settings.access_token_claim)):
        raise Unauthenticated("The token is not an access token.")
    # 3. It is for this vault, and valid now.
    try:
        try:
            _validate(settings, token.claims, clock.now().timestamp())
        except ExpiredTokenError:
            # If nothing else is wrong with it, the gate refuses it, and logs that in its tenant.
            _validate(settings, token.claims, token.claims["exp"])
        issued_at, expires_at = (datetime.fromtimestamp(token.claims[name], UTC) for name in ("iat", "exp"))
    except (*MALFORMED, OSError):
        raise Unauthenticated("The token's issuer, audience or times are not what this server accepts.") from None
    # 4. The settings give it one role in one tenant.
    return caller_of(provider, token.claims, settings.role_claim, settings.roles.values(), issued_at, expires_at)


def _validate(settings: OidcSettings, claims: Claims, now: float) -> None:
    JWTClaimsRegistry(
        int(now),
        LEEWAY_SECONDS,
        iss={"essential": True, "value": settings.issuer},
        aud={"essential": True, "value": settings.audience},
        iat={"essential": True},
        exp={"essential": True},
    ).validate(claims)


def caller_of(
    provider: OidcProvider,
    claims: Claims,
    role_claim: str,
    wanted: Collection[Grant],
    issued_at: datetime,
    expires_at: datetime,
) -> ExternalCaller | Unmapped:
    settings = provider.settings
    tenant, readmitted = _tenant(settings, claims), settings.readmitted(issued_at)
    grants = {
        grant for value in _values(claims, role_claim) if (grant := settings.roles.get(value)) in wanted and grant
    }
    if len(grants) != 1:
        # Picking one could hand an agent the powers of the officer who is chatting with it.
        return Unmapped(tenant, f"The claim `{role_claim}` gives {'more than one' if grants else 'no'} role here.")
    [grant] = grants
    role = "agent" if grant == "agent_for_one_user" else grant
    try:
        if role != "agent":
            lasting = _lasting_claim(settings, claims)
            if lasting == "sub" and provider.has_only_pairwise_subjects():
                raise Forbidden(SEVERAL_SUBJECTS)
            account, by_subject = (STAFF + _text(claims, name) for name in (lasting, settings.subject_claim))
            label = _text(claims, settings.label_claim or lasting)
            return StaffMember(
                tenant,
                role,
                settings.issuer,
                account,
                label,
                expires_at,
                readmitted=readmitted,
                subject_account=by_subject,
            )
        # The log knows an agent by its client alone, since its subject may be someone who is later erased.
        label = _text(claims, settings.client_claim)
        user = _text(claims, settings.user_claim) if grant == "agent_for_one_user" else None
        purposes = _values(claims, settings.purposes_claim) if settings.purposes_claim else None
    except Forbidden as refusal:
        return Unmapped(tenant, str(refusal))
    if user == label:
        return Unmapped(tenant, "A token for one user must name a user other than its client.")
    account = f"client:{label}"
    return ExternalCaller(
        tenant, role, settings.issuer, account, label, expires_at, purposes, user, readmitted=readmitted
    )


def person_in(settings: OidcSettings, claims: Claims) -> object:
    return _claim(claims, _lasting_claim(settings, claims))


def _lasting_claim(settings: OidcSettings, claims: Claims) -> str:
    """The claim that names a person in the same way in every token."""
    if settings.subject_claim != "sub":
        return settings.subject_claim
    return next((name for name, mark in _BETTER_THAN_SUB.items() if name in claims and mark in claims), "sub")


def _tenant(settings: OidcSettings, claims: Claims) -> str:
    if settings.tenant:
        return settings.tenant
    named = _text(claims, settings.tenant_claim or "")
    if settings.tenants is not None and named not in settings.tenants:
        raise Forbidden("The credential is for a tenant that this vault does not have.")
    return (settings.tenants or {}).get(named, named)


def _claim(claims: Claims, name: str) -> Any:
    """A claim by its whole name, which may be a URL, or else by a path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for step in name.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return found


def _text(claims: Claims, name: str) -> str:
    with suppress(InvalidInput, LimitExceeded):
        return inputs.check_id(_claim(claims, name), "claim")
    raise Forbidden(f"The token's claim `{name}` is missing, or not printable text.")


def _values(claims: Claims, name: str) -> list[str]:
    found = _claim(claims, name)
    if isinstance(found, str):
        return found.split() if name in _SCOPES else [found]
    return [value for value in found if isinstance(value, str)] if isinstance(found, list) else []
