"""Checking, reading and changing policies, and applying their retention."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secure_memory._base import files
from secure_memory._core.policy import parse, prose, read
from secure_memory.cli import output
from secure_memory.cli.options import POLICY_HELP, Tenant, Yes, group, open_vault
from secure_memory.errors import InvalidInput

if TYPE_CHECKING:
    from secure_memory._core.lifecycle.tenants import PolicyChange

commands = typer.Typer()
policies = group(commands, "policy", "Policies: purposes, periods and approvals. Begin with `policy show gdpr`.")

Source = Annotated[str, typer.Argument(help=POLICY_HELP, metavar="POLICY")]
MaybeSource = Annotated[str | None, typer.Argument(help=f"{POLICY_HELP} This needs no vault.", metavar="[POLICY]")]
MaybeTenant = Annotated[str | None, typer.Option(help="Take this tenant's policy instead.", metavar="NAME")]


@policies.command()
def show(
    preset: Annotated[str, typer.Argument(help="starter, gdpr, eu-bank, hipaa or ccpa.", metavar="PRESET")],
) -> None:
    """Print a preset with its comments, to save and adapt. Needs no vault."""
    text, digest = read(preset)
    output.report_exactly({"text": text, "sha256": digest}, text)


@policies.command()
def check(policy: Annotated[str, typer.Argument(help=POLICY_HELP, metavar="FILE")]) -> None:
    """Check a policy. A mistake gives exit 1 and names its line. Needs no vault."""
    text, digest = read(policy)
    rules = parse(text)
    found = {"policy": rules.name, "production": rules.production, "purposes": list(rules.purposes), "sha256": digest}
    output.report({"valid": True} | found, output.marked("ok", "The policy is valid."), output.fields(found))


@policies.command()
def explain(policy: MaybeSource = None, tenant: MaybeTenant = None) -> None:
    """Print a policy as prose for sign-off, with the hash that audit events name."""
    if tenant is None or policy is not None:
        text, digest = read(_alone(policy, tenant))
        _report_prose(f"{prose.explain(parse(text))}\nSHA-256: {digest}\n")
        return
    with open_vault() as vault:
        _report_prose(vault.policies.explain(tenant))


@policies.command()
def record(policy: MaybeSource = None, tenant: MaybeTenant = None) -> None:
    """Print the record of processing activities (GDPR Art. 30) that follows from a policy."""
    if tenant is None or policy is not None:
        _report_prose(prose.record_of_processing(parse(read(_alone(policy, tenant))[0])))
        return
    with open_vault() as vault:
        _report_prose(vault.policies.record_of_processing(tenant))


def _alone(policy: str | None, tenant: str | None) -> str:
    if policy is None or tenant is not None:
        raise InvalidInput("Give either a policy or --tenant.")
    return policy


def _report_prose(text: str) -> None:
    output.report_text({"text": text}, text)


@policies.command()
def diff(policy: Source, tenant: Tenant) -> None:
    """Show what another policy would change, and how much it would delete. Nothing is applied."""
    with open_vault() as vault, output.progress("Counting") as progress:
        change = vault.policies.diff(tenant, policy, progress=progress)
    output.report(change, _described(change))


@policies.command("set")
def set_policy(policy: Source, tenant: Tenant, yes: Yes = False) -> None:
    """Show the diff, then replace a tenant's policy. The change is logged.

    If the new policy would delete anything, this asks first. The deleting is done by the next run of retention.
    """
    text, digest = read(policy)
    with open_vault() as vault, _copy_of(text) as copy:
        with output.progress("Counting") as progress:
            change = vault.policies.diff(tenant, copy, progress=progress)
        output.show(_described(change))
        if change.would_delete and not yes:
            output.confirm(f"Let retention delete {output.counted(sum(change.would_delete.values()), 'item')}?")
        vault.policies.set(tenant, copy)
    name = parse(text).name
    output.report(
        {"tenant": tenant, "policy": name, "sha256": digest} | output.as_dict(change),
        f"The tenant {tenant} now has the policy {name}.",
    )


@contextmanager
def _copy_of(text: str) -> Iterator[Path]:
    """What is applied must be what was shown, though the file may be edited while the question waits."""
    with tempfile.TemporaryDirectory() as directory:
        files.write_atomically(copy := Path(directory, "policy.toml"), text.encode())
        yield copy


def _described(change: "PolicyChange") -> Iterator[output.Shown]:
    styles = {"+": "green", "-": "red"}
    yield from (output.plain(line, styles.get(line[:1], "")) for line in change.changes or ["Nothing differs."])
    if change.would_delete:
        yield output.fields(change, "would_delete", "already_due")
    else:
        yield "It would delete nothing today."


@commands.command()
def retention(tenant: Tenant) -> None:
    """Delete now what has outlived its period, unless a hold, a restriction or an open request keeps it.

    The server does this by itself. A store that cannot be read is named, which gives exit 1.
    """
    with open_vault() as vault, output.progress("Applying retention") as progress:
        expired = vault.apply_retention(tenant, progress=progress)
    output.report(expired, output.fields(expired), passed=not expired.unreadable_stores)
