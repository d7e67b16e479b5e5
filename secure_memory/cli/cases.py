"""A person's request, from its receipt to its proof."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Annotated

import typer

from secure_memory._base import clock
from secure_memory.cli import exports, output
from secure_memory.cli.opening import open_vault
from secure_memory.cli.options import OnlyPurpose, Tenant, User, group, text_option, time_option
from secure_memory.privacy.cases.desk import Cases
from secure_memory.privacy.cases.model import Case, CaseKind

commands = typer.Typer()
cases = group(commands, "case", "People's requests, from receipt to proof. Each step prints the ones that may follow.")

CaseId = Annotated[str, typer.Argument(help="The case's id.", metavar="CASE")]

_NEXT = {
    "received": "confirm-identity, request-identity",
    "identity_pending": "confirm-identity",
    "approved": "resume",
    "executing": "resume",
    "awaiting_release": "export, release",
    "partly_completed": "plan, resume",
}
_NEXT_IN_REVIEW = {
    "access": "holdings, search, mentions, review, withhold, approve",
    "portability": "holdings, withhold, approve",
    "rectification": "holdings, correct, approve",
    "erasure": "plan, search, mentions, review, approve",
}


def take(step: Callable[[Cases], Case], label: str = "Working") -> None:
    with open_vault() as vault, output.progress(label):
        case = step(vault.cases)
    report(case)


def report(case: Case) -> None:
    output.report(case, _described(case), passed=case.history[-1].step != "failed")


def _described(case: Case) -> Iterator[output.Shown]:
    optional = ["purpose", "acknowledge_by", "is_extended", "outcome", "search_terms", "stores_searched", "mentions"]
    given = [name for name in (*optional, "withheld_terms", "receipts") if getattr(case, name)]
    yield output.fields(case, "id", "kind", "user", "state", "received_at", "due_at", *given)
    yield from (f"Kept: {line}" for line in case.kept)
    yield from (output.quoted(["Correction of", planned.entry_id], planned.text) for planned in case.corrections)
    yield from ("", output.table(case.history, "at", "by", "step", "note"))
    in_review = _NEXT_IN_REVIEW.get(case.kind, "holdings, approve")
    if following := in_review if case.state == "in_review" else _NEXT.get(case.state):
        yield from ("", f"Next: {following}.")


@cases.command("open")
def open_case(
    kind: Annotated[
        CaseKind,
        typer.Argument(help="access, portability, rectification, restriction, objection or erasure.", metavar="KIND"),
    ],
    tenant: Tenant,
    user: User,
    purpose: OnlyPurpose = None,
    received_at: Annotated[datetime | None, time_option("When it arrived, if not now.")] = None,
    note: Annotated[str | None, text_option("How it arrived, or what it asks.")] = None,
) -> None:
    """Record a request. Its deadlines count from its receipt, by the calendar of that time's zone."""
    take(lambda desk: desk.open(tenant, user, kind, purpose=purpose, received_at=received_at, note=note))


@cases.command("list")
def list_cases(
    tenant: Tenant, only_open: Annotated[bool, typer.Option("--open", help="Leave out closed cases.")] = False
) -> None:
    """List cases by due date, open ones first."""
    with open_vault() as vault:
        found = vault.cases.list(tenant, include_closed=not only_open)
    today = clock.now().date()
    rows = [output.as_dict(case) | {"is_overdue": case.is_open and case.due_at.date() < today} for case in found]
    output.report({"cases": rows}, output.table(rows, "id", "kind", "user", "state", "due_at", "is_overdue"))


@cases.command()
def show(case: CaseId, tenant: Tenant) -> None:
    """Show a case with its history and the ids of its receipts."""
    with open_vault() as vault:
        found = vault.cases.get(tenant, case)
    output.report(found, _described(found))


@cases.command()
def request_identity(case: CaseId, tenant: Tenant, note: Annotated[str, text_option("What was asked for.")]) -> None:
    """Record that proof of identity was asked for. The clock keeps running."""
    take(lambda desk: desk.request_identity(tenant, case, note=note))


@cases.command()
def confirm_identity(case: CaseId, tenant: Tenant, method: Annotated[str, text_option("How it was checked.")]) -> None:
    """Record that the person is who they say, which begins the review."""
    take(lambda desk: desk.confirm_identity(tenant, case, method=method))


@cases.command()
def extend(case: CaseId, tenant: Tenant, reason: Annotated[str, text_option("Why it takes longer.")]) -> None:
    """Put the due date off by the policy's extension: once, and only before it has passed."""
    take(lambda desk: desk.extend(tenant, case, reason=reason))


@cases.command()
def approve(
    case: CaseId, tenant: Tenant, note: Annotated[str, text_option("A note for the history.")] = "Approved."
) -> None:
    """Approve a case and carry it out at once. An erasure cannot be undone.

    Where the policy wants two people, whoever opened an erasure or reviewed its mentions cannot approve it: each
    officer sets SECURE_MEMORY_TOKEN to a credential of their own. If carrying it out fails, the history says why, with
    exit 1.
    """
    take(lambda desk: desk.approve(tenant, case, note=note), "Carrying out")


@cases.command()
def resume(case: CaseId, tenant: Tenant) -> None:
    """Try again an approved case that failed or had to wait. The server does this by itself."""
    take(lambda desk: desk.resume(tenant, case), "Carrying out")


@cases.command()
def export(case: CaseId, tenant: Tenant, out: exports.Out, recipient: exports.RecipientKey = None) -> None:
    """Write the copy for an approved access or portability case. The vault keeps none."""
    exports.save_copy(out, recipient, lambda vault, key: vault.cases.export(tenant, case, recipient=key))


@cases.command()
def release(case: CaseId, tenant: Tenant, note: Annotated[str, text_option("How it was handed over.")]) -> None:
    """Record that the copy was handed over, which completes the case."""
    take(lambda desk: desk.release(tenant, case, note=note))


@cases.command()
def refuse(case: CaseId, tenant: Tenant, reason: Annotated[str, text_option("Why it is refused.")]) -> None:
    """Close a case as refused."""
    take(lambda desk: desk.refuse(tenant, case, reason=reason))


@cases.command()
def withdraw(case: CaseId, tenant: Tenant, note: Annotated[str, text_option("How the person withdrew it.")]) -> None:
    """Close a case as withdrawn."""
    take(lambda desk: desk.withdraw(tenant, case, note=note))
