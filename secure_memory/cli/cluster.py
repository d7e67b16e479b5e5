"""Moving an embedded vault into PostgreSQL."""

import os

import typer

from secure_memory import Vault
from secure_memory.cli import opening, output
from secure_memory.errors import Forbidden, InvalidInput
from secure_memory.server.settings import Settings, Sources, secret
from secure_memory.server.settings.model import check_url

commands = typer.Typer()

_NEW = opening.PREFIX + "NEW_"


@commands.command()
def migrate() -> None:
    """Move this embedded vault and its keyring into two empty PostgreSQL databases, with the audit log intact.

    Their URLs come from `SECURE_MEMORY_NEW_DATABASE` and `SECURE_MEMORY_NEW_KEYRING`, or the `_FILE` form of either.
    The keyring must be under an HSM. The embedded vault stops serving for good; if interrupted, run this again.
    """
    if opening.TOKEN in os.environ:
        raise Forbidden("Only the holder of the keyring can do this.")
    new, old = Sources(None, os.environ, _NEW).load(Settings), opening.vault_arguments()
    database = secret(new.database, new.database_file, "database", check_url)
    keyring = secret(new.keyring, new.keyring_file, "keyring", check_url)
    if not (database and keyring):
        raise InvalidInput(f"Name the two databases in {_NEW}DATABASE and {_NEW}KEYRING.")
    if "database" in old:
        raise InvalidInput("The settings name a cluster already.")
    if not old["hsm"]:
        raise InvalidInput("A cluster needs an HSM. Move the keyring there first: `keys move --to pkcs11`.")
    with output.progress("Moving") as progress:
        moved = Vault.migrate(
            old["path"],
            keyring=old["keyring"],
            hsm=old["hsm"],
            new_database=database,
            new_keyring=keyring,
            progress=progress,
        )
    output.report(
        moved,
        output.fields(moved),
        "Next: point the settings at the cluster, make a backup, then delete the old vault and keyring directories.",
        passed=not moved.unreadable_stores,
    )
