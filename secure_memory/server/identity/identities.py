"""From what a request presents to the vault as that caller sees it."""

from dataclasses import dataclass
from typing import Any

from fastapi import Request

from secure_memory.errors import Unauthenticated
from secure_memory.server.identity.settings import ClientCertificateSettings, OidcSettings
from secure_memory.vault import Vault


@dataclass(frozen=True, slots=True, repr=False)
class Presented:
    token: str


class Identities:
    def __init__(self, oidc: OidcSettings | None, certificates: ClientCertificateSettings | None) -> None:
        self._oidc, self._certificates = oidc, certificates

    def presented(self, request: Request) -> Presented:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("The request has no `Authorization: Bearer` header.")
        return Presented(token.strip())

    def view(self, vault: Vault, presented: Presented) -> Vault:
        return vault.acting_as(presented.token)

    def uvicorn_options(self) -> dict[str, Any]:
        return {}
