"""Creating the vault and its tenants."""

import os
from pathlib import Path
from typing import Annotated

import typer

from secure_memory._base import inputs
from secure_memory._core import policy as policies
from secure_memory.cli import opening, output, saved
from secure_memory.cli.options import POLICY_HELP, Tenant
from secure_memory.errors import InvalidInput, VaultMissing

commands = typer.Typer()


@commands.command()
def init(
    tenant: Tenant, policy: Annotated[str, typer.Option(help=POLICY_HELP, metavar="NAME|FILE")] = "starter"
) -> None:
    """Add a tenant, creating the vault and its keyring if there is none.

    A new keyring is put under the passphrase or HSM that the environment names; without either it is a plain file.
    """
    # Checked first, so that a mistake creates nothing.
    inputs.check_name(tenant, "tenant")
    rules = policies.parse(policies.read_text(policy))
    is_new = False
    try:
        with opening.open_vault() as vault:
            vault.create_tenant(tenant, policy=policy)
    except VaultMissing:
        if opening.TOKEN in os.environ:
            raise
        is_new = True
        with opening.open_as_holder(create=True) as vault:
            vault.create_tenant(tenant, policy=policy)
    keyring = opening.shown_keyring()
    caution = "" if rules.production else ", which is not for production"
    created = [
        f"Created the vault in {'its database' if opening.database() else vault.path}.",
        f"Its keyring is in {keyring}. Keep a copy elsewhere: without it nobody can read the vault.",
    ]
    output.report(
        {"tenant": tenant, "policy": rules.name, "vault": vault.path, "keyring": keyring, "created_vault": is_new},
        created if is_new else [],
        f"Added the tenant {tenant}, with the policy {rules.name}{caution}.",
    )


@commands.command()
def remove_tenant(
    tenant: Tenant,
    receipt: Annotated[Path, typer.Option(help="Where to write the signed receipt.", metavar="FILE")],
    yes: Annotated[bool, typer.Option("--yes", help="Confirm that this cannot be undone.")] = False,
) -> None:
    """Destroy all of a tenant's keys and data, in the vault and in every backup. Its audit log remains."""
    if not yes:
        raise InvalidInput("Removing a tenant cannot be undone. Give --yes.")
    with saved.new_file(receipt) as file, opening.open_vault() as vault:
        signed = vault.remove_tenant(tenant)
        file.write(signed.to_json().encode())
    output.report(
        signed,
        f"Removed the tenant {tenant}, with {output.counted(signed.stores, 'store')}. The receipt is in {receipt}.",
        "Next: replace every copy of the keyring, which still has its keys.",
    )


@commands.command()
def tenants() -> None:
    """List the tenants."""
    with opening.open_vault() as vault:
        names = vault.tenants()
    output.report({"tenants": names}, names)
