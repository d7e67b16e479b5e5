"""Who a request comes from: a token of the vault's own, a token of an OIDC provider, or a client certificate."""

from secure_memory.server.identity.identities import Identities
from secure_memory.server.identity.settings import ClientCertificateSettings, OidcSettings

__all__ = ["ClientCertificateSettings", "Identities", "OidcSettings"]
