"""Erasing a person, and the receipts that prove it."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from secure_memory import Receipt, VaultError, verify_receipt
from secure_memory.cli import output, saved
from secure_memory.cli.opening import open_vault
from secure_memory.cli.options import KeyFile, OnlyPurpose, Tenant, User, Yes, group

commands = typer.Typer()
receipts = group(commands, "receipt", "Signed receipts of erasures.")

_SAVE = "Save the signed receipt in this new file."


@commands.command()
def erase(
    tenant: Tenant,
    user: User,
    purpose: OnlyPurpose = None,
    yes: Yes = False,
    receipt: Annotated[Path | None, typer.Option(help=_SAVE, metavar="FILE")] = None,
) -> None:
    """Erase a person by destroying their keys. This cannot be undone.

    If the receipt's file exists or cannot be written, nobody is erased.
    """
    with open_vault() as vault, saved.reserved(receipt) if receipt else nullcontext() as fill:
        if not yes:
            output.confirm(f"Erase {user} from {tenant}, for {'every purpose' if purpose is None else purpose}?")
        issued = vault.erase(tenant, user, purpose=purpose)
        try:
            if fill:
                fill(issued.to_json())
        except VaultError as error:
            again = f"secure-memory receipt get {issued.id} --tenant {tenant} --out FILE"
            raise type(error)(f"The erasure is done, but its receipt was not saved. {error} Run `{again}`.") from None
    if issued.stores:
        outcome = output.marked("ok", "Erased.")
    else:
        outcome = output.marked("advice", "Nothing was stored under this user id. Ids are compared exactly.")
    output.report(issued, outcome, _described(issued), [f"The receipt is saved in {receipt}."] if receipt else [])


def _described(receipt: Receipt) -> Iterator[output.Shown]:
    names = ["id", "tenant", "scope", "purpose", "erased_at", "state", "stores", "counts", "production"]
    yield output.fields(receipt, *names, *(["uncounted_stores"] if receipt.uncounted_stores else []))
    yield from (f"Kept: {line}" for line in receipt.kept)
    yield from (f"Out of reach: {line}" for line in receipt.out_of_reach)
    if receipt.state != "final":
        yield f"It is final, with copies in backups unreadable, once key epoch {receipt.last_epoch} is retired."


@receipts.command()
def verify(file: Annotated[Path, typer.Argument(help="The receipt.", metavar="FILE")], key: KeyFile) -> None:
    """Check a receipt's signatures and its place in the log. Needs no vault."""
    receipt = verify_receipt(saved.read_text(file, "receipt"), saved.read_key(key))
    output.report(
        {"verified": True, "receipt": receipt}, output.marked("ok", "The receipt holds."), _described(receipt)
    )


@receipts.command("list")
def list_receipts(tenant: Tenant) -> None:
    """List a tenant's receipts, oldest first."""
    with open_vault() as vault:
        found = vault.receipts.list(tenant)
    output.report({"receipts": found}, output.table(found, "id", "erased_at", "scope", "state"))


@receipts.command()
def get(
    id: Annotated[str, typer.Argument(help="The receipt's id.", metavar="ID")],
    tenant: Tenant,
    out: Annotated[Path | None, typer.Option(help=_SAVE, metavar="FILE")] = None,
) -> None:
    """Issue a receipt again, with its current state. Without --out, the signed receipt goes to stdout."""
    with open_vault() as vault:
        receipt = vault.receipts.get(tenant, id)
    if out is None:
        output.print_json(receipt)
        return
    with saved.reserved(out) as fill:
        fill(receipt.to_json())
    output.report(receipt, _described(receipt), f"The receipt is saved in {out}.")
