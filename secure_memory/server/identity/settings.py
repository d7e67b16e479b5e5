"""The `[oidc]` and `[client_certificates]` tables of the settings file."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class OidcSettings(_Table):
    issuer: str
    audience: str


class ClientCertificateSettings(_Table):
    ca_file: Path
    required: bool = True
