"""The audit log, for the vault's operator and for an auditor who has no vault."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from secure_memory import verify_export
from secure_memory.audit.checkpoints import Note
from secure_memory.cli import output, saved
from secure_memory.cli.opening import open_vault
from secure_memory.cli.options import KeyFile, Tenant, group, time_option

commands = typer.Typer()
audit = group(commands, "audit", "The audit log: export it, and verify it without the vault.")

ExportDirectory = Annotated[Path, typer.Argument(help="What `audit export` wrote.", metavar="DIR")]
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


@audit.command()
def verify(
    directory: ExportDirectory,
    key: KeyFile,
    since: Annotated[
        Path | None, typer.Option(help="An earlier checkpoint, which the log must extend.", metavar="CHECKPOINT")
    ] = None,
    witness: Annotated[
        list[Path] | None, typer.Option(help="Demand this witness's cosignature. Repeatable.", metavar="KEYFILE")
    ] = None,
    accept_restore: Annotated[
        list[int] | None, typer.Option(help="Accept the restore that began this generation. Repeatable.", metavar="N")
    ] = None,
) -> None:
    """Verify an export, and name the first bad event and the kind of damage. Needs no vault."""
    with output.progress("Verifying"):
        log = verify_export(
            directory,
            saved.read_key(key),
            since=saved.read_checkpoint(since) if since else None,
            witnesses=[saved.read_key(path) for path in witness or ()],
            accept_restores=accept_restore or (),
        )
    output.report(
        {"verified": True, "events": log.size - log.first} | output.as_dict(log),
        output.marked("ok", f"The log holds: {output.counted(log.size - log.first, 'event')} of {log.origin}."),
        (
            output.marked(
                "advice", f"Accepted the restore at event {at.event}: at least {at.events_lost_at_least} lost."
            )
            for at in log.restores
        ),
        []
        if since
        else output.marked("advice", "Without --since, a rollback or fork of the whole log would not show."),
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
            start=first,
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
