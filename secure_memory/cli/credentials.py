"""Credentials for the HTTP API and for SECURE_MEMORY_TOKEN."""

from datetime import timedelta
from typing import Annotated

import typer

from secure_memory._core.access.permissions import Role
from secure_memory.cli import output
from secure_memory.cli.opening import open_vault
from secure_memory.cli.options import Tenant, group, period_option

commands = typer.Typer()
credentials = group(commands, "credential", "Credentials, each with one role in one tenant.")


@credentials.command()
def create(
    tenant: Tenant,
    role: Annotated[Role, typer.Option(help="What its holder may do.")],
    label: Annotated[str | None, typer.Option(help="A name to know it by.", metavar="NAME")] = None,
    purpose: Annotated[
        list[str] | None, typer.Option(help="Narrow an agent to this purpose. Repeatable.", metavar="NAME")
    ] = None,
    user: Annotated[str | None, typer.Option(help="Narrow an agent to this person.", metavar="ID")] = None,
    lifetime: Annotated[timedelta | None, period_option('How long it lasts, if not "90 days".')] = None,
) -> None:
    """Issue a credential. Its token alone goes to stdout, and is shown only this once."""
    with open_vault() as vault:
        issued = vault.credentials.create(
            tenant, role, label=label, purposes=purpose or None, user=user, lifetime=lifetime or timedelta(days=90)
        )
    output.report(issued, issued.token or "")
    output.show(f"Credential {issued.id} ({role}) lasts until {issued.expires_at:%Y-%m-%d}.", stderr=True)


@credentials.command("list")
def list_credentials(tenant: Tenant) -> None:
    """List a tenant's credentials. The vault does not keep their tokens."""
    with open_vault() as vault:
        found = vault.credentials.list(tenant)
    columns = ("id", "role", "label", "purposes", "is_for_one_user", "issuer", "account", "expires_at", "is_revoked")
    output.report({"credentials": found}, output.table(found, *columns))


@credentials.command()
def revoke(id: Annotated[str, typer.Argument(help="The credential's id.", metavar="ID")], tenant: Tenant) -> None:
    """Revoke a credential, at once and in every process."""
    with open_vault() as vault:
        vault.credentials.revoke(tenant, id)
    output.report({"id": id, "is_revoked": True}, f"Revoked credential {id}.")
