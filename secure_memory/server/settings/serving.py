"""The settings with the tables that only a server reads."""

from secure_memory.server.identity import ClientCertificateSettings, OidcSettings
from secure_memory.server.settings import Settings


class ServerSettings(Settings):
    """A server reads `server`, `limits`, `metrics`, `oidc` and `client_certificates`; the rest opens its vault."""

    oidc: OidcSettings | None = None
    client_certificates: ClientCertificateSettings | None = None
