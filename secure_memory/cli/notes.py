"""A person's entries as Markdown."""

from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import output
from secure_memory.cli.opening import open_memory
from secure_memory.cli.options import Purpose, Tenant, User

commands = typer.Typer()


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
