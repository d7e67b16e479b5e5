"""Who a request comes from: a token of the vault's own, a token of an OIDC provider, or a client certificate."""

import ssl
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from fastapi import Request

from secure_memory._core.access.sessions import Session
from secure_memory.errors import Unauthenticated
from secure_memory.server.identity import certificates as client_certificates
from secure_memory.server.identity.certificates import Certificate
from secure_memory.server.settings.serving import ClientCertificateSettings, OidcSettings
from secure_memory.vault import Vault


@dataclass(frozen=True, slots=True, repr=False)
class Bearer:
    token: str


Presented = Bearer | Certificate


class Identities:
    def __init__(self, oidc: OidcSettings | None, certificates: ClientCertificateSettings | None) -> None:
        """Connects to nothing: a provider that is away must not keep the server from starting."""
        self._certificates = certificates
        self._caller_of_token = self.sign_in = None
        self._oidc = oidc
        if oidc:
            # Their libraries are slow to import, and most servers need none of them.
            from secure_memory.server.identity import claims, provider, sign_in

            issuer = provider.OidcProvider(oidc)
            self._caller_of_token = partial(claims.caller_of_access_token, issuer)
            self.sign_in = sign_in.SignIn(issuer, oidc.console) if oidc.console else None

    def presented(self, request: Request) -> Presented:
        """An `Authorization` header decides alone, even if it is wrong and the connection has a certificate."""
        certificate: Certificate | None = request.scope.get("state", {}).get(client_certificates.STATE)
        if certificate and "authorization" not in request.headers:
            # A browser shows its certificate by itself, whichever site's page sends the request.
            if "origin" in request.headers or "sec-fetch-site" in request.headers:
                raise Unauthenticated("From a browser, a client certificate does not stand in for a bearer token.")
            return certificate
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("The request has no `Authorization: Bearer` header.")
        return Bearer(token.strip())

    def view(self, vault: Vault, presented: Presented) -> Vault:
        """Raises Unauthenticated, Forbidden for someone without a role, or IssuerUnavailable."""
        if isinstance(presented, Certificate):
            assert self._certificates
            return vault.acting_as(client_certificates.caller_of(self._certificates, presented))
        if self._caller_of_token and not presented.token.startswith("sm1_"):
            return vault.acting_as(self._caller_of_token(presented.token))
        return vault.acting_as(presented.token)

    def view_of_session(self, vault: Vault, session: Session) -> Vault:
        view = vault.acting_as(session)
        if self._oidc and self._oidc.console and session.caller.expires_at:
            began = session.caller.expires_at - timedelta(minutes=self._oidc.console.session_minutes)
            vault.sessions.require_not_barred(session, self._oidc.issuer, self._oidc.readmitted(began))
        return view

    def uvicorn_options(self) -> dict[str, Any]:
        if not (settings := self._certificates):
            return {}
        client_certificates.trusting(settings.ca_file, "client_certificates")
        demand = ssl.CERT_REQUIRED if settings.required else ssl.CERT_OPTIONAL
        return {"ssl_ca_certs": str(settings.ca_file), "ssl_cert_reqs": demand}
