"""The audit commands that need no vault."""

from pathlib import Path
from typing import Annotated

import typer

from secure_memory import verify_drill_report, verify_export
from secure_memory.cli import output, saved
from secure_memory.cli.backups import described_drill
from secure_memory.cli.options import KeyFile
from secure_memory.cli.serve import Host, Port
from secure_memory.errors import UnreadableFile
from secure_memory.verify.ocsf import to_ocsf
from secure_memory.verify.verifier import EVENTS_FILE
from secure_memory.verify.witness import witness_key

commands = typer.Typer()

ExportDirectory = Annotated[Path, typer.Argument(help="What `audit export` wrote.", metavar="DIR")]


@commands.command()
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


@commands.command()
def verify_drill(file: Annotated[Path, typer.Argument(help="The report.", metavar="FILE")], key: KeyFile) -> None:
    """Check the signatures of a drill's report. Needs no vault.

    A true report of a failed drill also gives exit 1.
    """
    signed = verify_drill_report(saved.read_text(file, "report"), saved.read_key(key))
    output.report(
        {"verified": True, "passed": signed.passed, "report": signed},
        output.marked("ok", "The report's signatures hold."),
        described_drill(signed),
        passed=signed.passed,
    )


@commands.command()
def ocsf(
    directory: ExportDirectory,
    tenant: Annotated[str | None, typer.Option(help="Label each event with this tenant.", metavar="NAME")] = None,
) -> None:
    """Print an export's events as OCSF for a SIEM. Needs no vault.

    The output is one line of JSON for each event, with or without --json. This verifies nothing: `audit verify` does.
    """
    if not (directory / EVENTS_FILE).is_file():
        raise UnreadableFile(f"{directory} is not an export: it has no file {EVENTS_FILE}.")
    with (directory / EVENTS_FILE).open("rb") as lines:
        output.write_json_lines(to_ocsf(lines, tenant=tenant))


@commands.command()
def witness(
    state: Annotated[Path, typer.Option(help="Where the witness keeps its key and what it has seen.", metavar="DIR")],
    name: Annotated[str, typer.Option("--name", help="Its name, such as auditor.example.", metavar="NAME")],
    key: Annotated[
        list[Path] | None, typer.Option(help="Cosign for the log with this key. Repeatable.", metavar="KEYFILE")
    ] = None,
    print_key: Annotated[
        bool, typer.Option("--print-key", help="Only print its public key, for a policy and for `audit verify`.")
    ] = False,
    host: Host = "127.0.0.1",
    port: Port = 8771,
) -> None:
    """Run a witness, which cosigns only checkpoints that extend those it has seen. Needs no vault."""
    if print_key:
        text = witness_key(state, name=name)
        output.report_exactly({"name": name, "key": text}, text + "\n")
        return
    from secure_memory.server.witness import serve_witness

    serve_witness(state, [saved.read_key(path) for path in key or ()], name=name, host=host, port=port)
