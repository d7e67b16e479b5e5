"""Legal holds, restrictions, and the scope of a breach."""

from datetime import datetime
from typing import Annotated

import typer

from secure_memory._base import clock
from secure_memory.cli import output
from secure_memory.cli.opening import open_vault
from secure_memory.cli.options import OnlyPurpose, Tenant, User, group, text_option, time_option

commands = typer.Typer()
holds = group(commands, "hold", "Legal holds, which keep a person's data from erasure, forgetting and expiry.")
restrictions = group(commands, "restriction", "Restrictions, which keep data stored but unused. A case imposes one.")


@holds.command()
def place(
    tenant: Tenant,
    user: User,
    reason: Annotated[str, text_option("Why the data must be kept.")],
    purpose: OnlyPurpose = None,
) -> None:
    """Place a hold on a person's data, present and future."""
    with open_vault() as vault:
        hold = vault.holds.place(tenant, user, reason=reason, purpose=purpose)
    output.report(hold, f"Placed hold {hold.id}.")


@holds.command("list")
def list_holds(tenant: Tenant) -> None:
    """List the holds in force, oldest first."""
    with open_vault() as vault:
        found = vault.holds.list(tenant)
    columns = ("id", "user", "purpose", "placed_at", "lift_requested_by", "reason")
    output.report({"holds": found}, output.table(found, *columns))


@holds.command()
def lift(id: Annotated[str, typer.Argument(help="The hold's id.", metavar="ID")], tenant: Tenant) -> None:
    """Lift a hold. Where the policy wants two people, the first asks and the second lifts, with this same command.

    An erasure that waited for it is finished by the server, by `run-scheduled` or by `case resume`.
    """
    with open_vault() as vault:
        hold = vault.holds.lift(tenant, id)
    waiting = output.marked("advice", "The hold is still in force, until a second person runs this command.")
    output.report(hold, waiting if hold.is_in_force else output.marked("ok", "The hold is lifted."))


@restrictions.command("list")
def list_restrictions(tenant: Tenant) -> None:
    """List the restrictions in force. Each has the id of the case that imposed it."""
    with open_vault() as vault:
        found = vault.holds.restrictions(tenant)
    output.report({"restrictions": found}, output.table(found, "id", "user", "purpose", "placed_at"))


@restrictions.command("lift")
def lift_restriction(
    id: Annotated[str, typer.Argument(help="The restriction's id.", metavar="ID")],
    tenant: Tenant,
    notice: Annotated[str, text_option("How the person was told beforehand.")],
) -> None:
    """Lift a restriction. One that waits for an erasure ends only with it."""
    with open_vault() as vault:
        vault.holds.lift_restriction(tenant, id, notice=notice)
    output.report({"id": id, "is_in_force": False}, "The restriction is lifted.")


@commands.command()
def breach(
    tenant: Tenant,
    credential: Annotated[str, typer.Option(help="The credential's id, from `credential list`.", metavar="ID")],
    since: Annotated[datetime, time_option("From this time on.")],
    until: Annotated[datetime | None, time_option("Before this time, if not up to now.")] = None,
) -> None:
    """Show whose data one credential read between two times, and how many records."""
    with open_vault() as vault, output.progress("Reading the log"):
        scope = vault.breach_scope(tenant, credential, since=since, until=until or clock.now())
    people = [{"user": user, "records": count} for user, count in scope.records_by_user.items()]
    totals = output.fields(scope, "people", "records", "operations", "operations_on_erased_people", "other_actions")
    output.report(scope, totals, ["", output.table(people, "user", "records")] if people else [])
