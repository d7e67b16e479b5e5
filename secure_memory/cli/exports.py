"""A person's copy of their data, the keys to which it can be sealed, and their entries as Markdown."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_memory import new_recipient, open_sealed
from secure_memory._base.files import read_bytes
from secure_memory.cli import output, saved
from secure_memory.cli.options import OnlyPurpose, Purpose, Tenant, User, group, open_memory, open_vault
from secure_memory.crypto.recipients import Recipient

if TYPE_CHECKING:
    from secure_memory import Vault

commands = typer.Typer()
recipients = group(commands, "recipient", "For whoever receives a sealed export. These need no vault.")

Out = Annotated[Path, typer.Option(help="Write the zip to this new file, for its owner alone.", metavar="FILE.zip")]
RecipientKey = Annotated[
    Path | None, typer.Option(help="Seal the zip to this public key, from `recipient create`.", metavar="KEYFILE")
]


@commands.command()
def export(
    tenant: Tenant,
    user: User,
    out: Out,
    purpose: OnlyPurpose = None,
    portable: Annotated[bool, typer.Option("--portable", help="Only what the person provided; no inferences.")] = False,
    recipient: RecipientKey = None,
) -> None:
    """Export all that is held about a person, as JSON and a readable page.

    Someone unknown gets a copy that says that nothing is held. To review the copy first, or to track a deadline, open
    a case instead.
    """
    save_copy(out, recipient, lambda v, key: v.export(tenant, user, purpose=purpose, portable=portable, recipient=key))


def save_copy(out: Path, key_file: Path | None, make: Callable[["Vault", str | None], bytes]) -> None:
    key = None
    if key_file:
        key = saved.read_text(key_file, "public key")
        with saved.naming(key_file):
            Recipient(key)
    with open_vault() as vault, saved.new_file(out) as file, output.progress("Exporting"):
        size = file.write(make(vault, key))
    protection = "Its recipient opens it with `recipient open`." if key else "It is not encrypted."
    output.report({"file": out, "bytes": size, "is_sealed": bool(key)}, f"The copy is saved in {out}. {protection}")


@recipients.command()
def create(
    secret: Annotated[Path, typer.Option(help="Write the secret key to this new file.", metavar="FILE")],
    public: Annotated[Path, typer.Option(help="Write the public key to this new file.", metavar="FILE")],
) -> None:
    """Make a key pair. Send the public key to whoever makes the export, and keep the secret one."""
    # The inner file appears first, so there is never a public key without its secret.
    with saved.new_file(public) as public_file, saved.new_file(secret) as secret_file:
        for file, key in zip((secret_file, public_file), new_recipient(), strict=True):
            file.write(f"{key}\n".encode())
    output.report({"secret": secret, "public": public}, f"Send {public}. Keep {secret} to yourself.")


@recipients.command("open")
def open_copy(
    file: Annotated[Path, typer.Argument(help="The sealed export.", metavar="FILE")],
    key: Annotated[Path, typer.Option(help="The secret key, from `recipient create`.", metavar="KEYFILE")],
    out: Out,
) -> None:
    """Open a sealed export. If any of it was altered, nothing is written."""
    secret, sealed = saved.read_text(key, "secret key"), read_bytes(file, "sealed export")
    with saved.new_file(out) as opened, saved.naming(key):
        size = opened.write(open_sealed(sealed, secret))
    output.report({"file": out, "bytes": size, "is_sealed": False}, f"The copy is saved in {out}. It is not encrypted.")


@commands.command()
def notes(
    tenant: Tenant,
    user: User,
    out: Annotated[Path, typer.Option(help="A new or empty directory.", metavar="DIR")],
    purpose: Purpose = None,
) -> None:
    """Write a person's current entries as Markdown notes with an index, which `import` reads again.

    The notes are not encrypted, and erasure does not reach them.
    """
    with open_memory(tenant, user, purpose) as memory:
        count = memory.export_notes(out)
    output.report({"notes": count, "directory": out}, f"Wrote {output.counted(count, 'note')} and an index to {out}.")
