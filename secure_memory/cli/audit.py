"""The audit commands that read the vault."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import auditor, output
from secure_memory.cli.opening import open_vault
from secure_memory.cli.options import Tenant, group, time_option
from secure_memory.errors import Refused
from secure_memory.verify.checkpoints import Note

commands = typer.Typer()
audit = group(commands, "audit", "The audit log: export it, and verify it without the vault.")
audit.add_typer(auditor.commands)

_OWN_SIGNATURES = 2
First = Annotated[int, typer.Option("--from", help="The first event's number.", metavar="N")]


@audit.command()
def key(tenant: Tenant) -> None:
    """Print the log's public keys. An auditor must get them separately from any export."""
    with open_vault() as vault:
        text = vault.audit.key(tenant)
    output.report_exactly({"tenant": tenant, "key": text}, text)


@audit.command()
def checkpoint(tenant: Tenant) -> None:
    """Print a fresh signed checkpoint. Whoever keeps it can later detect a rollback or fork."""
    with open_vault() as vault:
        text = vault.audit.checkpoint(tenant)
    signed = Note.parse(text).unverified
    output.report_exactly({"tenant": tenant, "origin": signed.origin, "size": signed.size, "checkpoint": text}, text)


@audit.command()
def export(
    tenant: Tenant,
    out: Annotated[Path, typer.Option(help="A new or empty directory.", metavar="DIR")],
    first: First = 0,
) -> None:
    """Write the events, and a checkpoint that covers exactly them."""
    with open_vault() as vault, output.progress("Exporting") as progress:
        size = vault.audit.export(tenant, out, first=first, progress=progress)
    output.report(
        {"directory": out, "first": first, "size": size, "events": size - first},
        f"Exported {output.counted(size - first, 'event')} to {out}. To go on from there later, pass --from {size}.",
    )


@audit.command("list")
def list_events(
    tenant: Tenant,
    first: First = 0,
    limit: Annotated[int, typer.Option(help="The most events to show.", metavar="N")] = 100,
    action: Annotated[str | None, typer.Option(help="Only this action, such as `recall`.", metavar="NAME")] = None,
    outcome: Annotated[str | None, typer.Option(help="Only `ok`, or this error code.", metavar="CODE")] = None,
    credential: Annotated[str | None, typer.Option(help="Only this credential's events.", metavar="ID")] = None,
    purpose: Annotated[str | None, typer.Option(help="Only this purpose.", metavar="NAME")] = None,
    since: Annotated[datetime | None, time_option("Only events from this time on.")] = None,
    until: Annotated[datetime | None, time_option("Only events before this time.")] = None,
) -> None:
    """List the events that match every filter given, oldest first."""
    with open_vault() as vault:
        page = vault.audit.events(
            tenant,
            first=first,
            limit=limit,
            action=action,
            outcome=outcome,
            credential=credential,
            purpose=purpose,
            since=since,
            until=until,
        )
    shown = output.table(page.events, "seq", "time", "action", "outcome", "credential", "purpose")
    output.report(page, shown, [] if page.next is None else f"The log goes on: pass --from {page.next}.")


@audit.command()
def cosign(tenant: Tenant) -> None:
    """Print a fresh checkpoint, cosigned by the policy's witnesses. One that does not cosign gives exit 1."""
    with open_vault() as vault:
        result = vault.audit.collect_cosignatures(tenant)
    if not result.failures and len(Note.parse(result.checkpoint).signatures) == _OWN_SIGNATURES:
        raise Refused("The tenant's policy names no witness. Add one, then run `policy set`.")
    output.show((f"The witness {name} {cause}." for name, cause in result.failures.items()), stderr=True)
    output.report_exactly(result, result.checkpoint, passed=not result.failures)


@audit.command()
def deep_check(tenant: Tenant) -> None:
    """Compare every store with the log's commitments, which takes the keys. Any finding gives exit 1."""
    with open_vault() as vault, output.progress("Checking") as progress:
        result = vault.audit.deep_check(tenant, progress=progress)
    output.report(
        result,
        output.verdict(result.passed, f"The stores and the log {'agree' if result.passed else 'disagree'}."),
        output.fields(result, "events", "stores", "items"),
        output.table(result.findings, "store", "problem") if result.findings else [],
        passed=result.passed,
    )
