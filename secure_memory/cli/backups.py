"""Backups, restores, drills with their signed reports, and the move into PostgreSQL."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from secure_memory import Vault
from secure_memory._base import files
from secure_memory._core.lifecycle.gap import Gap
from secure_memory._core.lifecycle.known_backups import Backup
from secure_memory._core.lifecycle.restore import Restored
from secure_memory.cli import opening, output, saved
from secure_memory.cli.audit import described_drill
from secure_memory.cli.options import Tenant, open_vault
from secure_memory.errors import Forbidden, InvalidInput
from secure_memory.server.settings import Sources, secret
from secure_memory.server.settings.model import Settings, check_url
from secure_memory.verify.drill_report import DrillReport

commands = typer.Typer()
backups = typer.Typer(name="backup")
commands.add_typer(backups)

BackupFile = Annotated[Path, typer.Argument(help="The backup.", metavar="FILE")]


@backups.callback(invoke_without_command=True)
def backup(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="Write a backup to this new file.", metavar="FILE")] = None,
) -> None:
    """Back up the whole vault to one encrypted file, or check or list backups.

    The vault can go on serving. The keyring is not in the backup: keep a mirror of it. A store or log segment that
    cannot be read is left out and named, which gives exit 1.
    """
    if (out is None) == (context.invoked_subcommand is None):
        raise InvalidInput("Run `backup --out FILE`, `backup check FILE` or `backup list`.")
    if out is not None:
        with open_vault() as vault, output.progress("Backing up") as progress:
            made = vault.backups.create(out, progress=progress)
        _report_stores(made, "The backup is written")


@backups.command()
def check(
    file: BackupFile,
    keyring_copy: Annotated[
        Path | None, typer.Option(help="Open it with this copy of the keyring, as `keys retire` needs.", metavar="DIR")
    ] = None,
) -> None:
    """Restore a backup in isolation and open every store in it."""
    with open_vault() as vault, output.progress("Checking") as progress:
        checked = vault.backups.check(file, keyring_copy=keyring_copy, progress=progress)
    _report_stores(checked, "The backup opens")


@backups.command("list")
def list_backups() -> None:
    """List the backups that this vault made or checked, oldest first."""
    with open_vault() as vault:
        known = vault.backups.list()
    output.report({"backups": known}, output.table(known, "begun_at", "stores", "epochs", "is_proven", "path"))


@commands.command()
def restore(
    file: Annotated[Path, typer.Argument(help="The backup, or the backup directory.", metavar="FILE")],
    tenant: Annotated[str | None, typer.Option(help="Restore one person of this tenant.", metavar="NAME")] = None,
    user: Annotated[str | None, typer.Option(help="That person's user id.", metavar="ID")] = None,
    store: Annotated[str | None, typer.Option(help="Or the id of their damaged store.", metavar="ID")] = None,
    keys_from: Annotated[
        Path | None, typer.Option(help="A newer backup, for one whose key epoch is retired.", metavar="FILE")
    ] = None,
    accept_older_ledger: Annotated[
        bool,
        typer.Option(
            "--accept-older-ledger",
            help="Go on with a keyring that may lack decisions. This ends every token, and erasures must be repeated.",
        ),
    ] = False,
    accept_abandoned: Annotated[
        bool,
        typer.Option(
            "--accept-abandoned",
            help="Allow a backup that an earlier restore went back behind. Later erasures must be repeated.",
        ),
    ] = False,
) -> None:
    """Restore a backup into the empty directory that --vault names, or one person into the live vault.

    Erasures, revocations and policy changes since the backup are done again, and the vault that had the keyring stops.
    A lost keyring is taken from its mirror. With --tenant, only that person's stores go back, and the vault serves on.
    """
    _require_holder()
    if (tenant, user, store) != (None, None, None):
        if tenant is None or keys_from or accept_older_ledger or accept_abandoned:
            raise InvalidInput("To restore one person, give --tenant with --user or --store, and no other option.")
        with open_vault() as vault, output.progress("Restoring"):
            person = vault.restore_person(file, tenant, user, store=store)
        corrections = ["An agent's corrections since the backup are lost."] * ("entry.correct" in person.lost_writes)
        output.report(person, output.verdict(True, "The person is restored."), output.fields(person), corrections)
        return
    with output.progress("Restoring") as progress:
        restored = Vault.restore(
            file,
            keys_from=keys_from,
            accept_older_ledger=accept_older_ledger,
            accept_abandoned=accept_abandoned,
            progress=progress,
            **opening.vault_arguments(),
        )
    advice = _after_going_back(restored)
    if restored.unmatched_holds or restored.unmatched_restrictions:
        advice.append("The unmatched holds and restrictions protect nobody: place them again from your own records.")
    _report_stores(restored, "The vault is restored", *advice)


@commands.command()
def declare_gap() -> None:
    """Go on with a vault that was put back to an earlier state, and say so in its log. Stop every server first.

    Keys and decisions are taken from the mirror and the backup directory, so the erased stay erased. The writes since
    that state are lost: if you have a newer backup, restore that instead.
    """
    _require_holder()
    with output.progress("Catching up"):
        gap = Vault.declare_gap(**opening.vault_arguments())
    if gap.log_generations:
        output.report(
            gap, "The gap is declared, and the vault serves again.", output.fields(gap), _after_going_back(gap)
        )
    else:
        output.report(gap, "The vault is up to date, and nothing is lost.")


@commands.command()
def repeat_erasures(
    sources: Annotated[list[Path], typer.Argument(help="Receipts, and audit exports' directories.", metavar="PATH...")],
    tenant: Tenant,
) -> None:
    """Erase and forget again what a restore with an older keyring has brought back. It is safe to repeat.

    An erasure that a hold prevents, or that an earlier version made, is left out, which gives exit 1.
    """
    with open_vault() as vault, output.progress("Erasing"):
        done = vault.repeat_erasures(tenant, *sources)
    output.report(done, output.fields(done), passed=not (done.on_hold or done.not_repeatable))


def _require_holder() -> None:
    if opening.TOKEN in os.environ:
        raise Forbidden(f"Only the holder of the keyring can do this. Unset {opening.TOKEN}.")


def _after_going_back(result: Restored | Gap) -> list[str]:
    flags = ", ".join(f"--accept-restore {number} for {name}" for name, number in result.log_generations.items())
    advice = [f"Auditors must now pass to `audit verify`: {flags}."]
    if result.may_lack_decisions:
        advice.append(
            "Every token has ended. Before you issue new ones, run `repeat-erasures`, and place later holds again."
        )
    if result.reopened_cases or result.lost_cases:
        advice.append("Give the reopened and lost cases to the data protection officer.")
    return advice


def _report_stores(result: Backup | Restored, outcome: str, *advice: str) -> None:
    segments = result.lost_segments if isinstance(result, Backup) else []
    left_out = {"unreadable store": result.unreadable_stores, "lost log segment": segments}
    lost = " and ".join(output.counted(len(names), what) for what, names in left_out.items() if names)
    verdict = f"{outcome}, except for {lost}." if lost else f"{outcome}."
    output.report(result, output.verdict(not lost, verdict), output.fields(result), advice, passed=not lost)


@commands.command()
def drill(
    file: Annotated[Path | None, typer.Argument(help="The backup, if not the newest known.", metavar="[FILE]")] = None,
    report: Annotated[
        Path | None, typer.Option(help="Save each tenant's signed report in this directory.", metavar="DIR")
    ] = None,
) -> None:
    """Restore a backup in isolation, and try to read everyone erased since with every key that still exists.

    It fails while an erased person can be read, or anyone else cannot. `audit verify-drill` checks a saved report.
    """
    with open_vault() as vault, output.progress("Drilling"):
        if report:
            with files.named_os_errors():
                report.mkdir(parents=True, exist_ok=True)
        result = vault.backups.drill(file)
    paths = [_save(signed, report) for signed in result.reports if report]
    output.report(
        output.as_dict(result) | {"files": paths},
        *map(described_drill, result.reports),
        (f"Saved {path}." for path in paths),
        passed=result.passed,
    )


def _save(signed: DrillReport, directory: Path) -> Path:
    path = directory / f"drill-{signed.tenant}-{re.sub('[-:]', '', signed.drilled_at)}.json"
    with saved.reserved(path) as fill:
        fill(signed.to_json())
    return path


_NEW = opening.PREFIX + "NEW_"


@commands.command()
def migrate() -> None:
    """Move this embedded vault and its keyring into two empty PostgreSQL databases, with the audit log intact.

    Their URLs come from `SECURE_MEMORY_NEW_DATABASE` and `SECURE_MEMORY_NEW_KEYRING`, or the `_FILE` form of either.
    The keyring must be under an HSM. The embedded vault stops serving for good; if interrupted, run this again.
    """
    _require_holder()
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
