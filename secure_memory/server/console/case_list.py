"""Finding cases, and opening one."""

from datetime import datetime
from typing import cast, get_args

from fastapi import Response

from secure_memory._base import clock
from secure_memory._core.policy.model import CaseKind
from secure_memory.errors import VaultError
from secure_memory.privacy.cases.model import Case, CaseState, days_left
from secure_memory.server.console.visit import Form, Routes, Slice, Visit, logged
from secure_memory.server.console.wording import plainly

routes = Routes()


@routes.get("/cases")
def case_list(visit: Visit) -> Response:
    every, filters, shown = visit.vault.cases.list(visit.tenant), visit.filters(), visit.form.text("show")
    groups = _grouped(_matching(visit, filters) if filters.values else every)
    shown = shown if shown in groups else "open"
    return visit.page(
        "cases.html",
        groups=groups,
        shown=shown,
        filters=filters,
        listed=Slice.of(groups[shown], visit.form.number("page")),
        days_left=days_left,
        days=[days_left(case.due_at) for case in every if case.is_open],
        waiting=len(_grouped(every)["waiting"]),
        kinds=get_args(CaseKind),
        states=get_args(CaseState),
        purposes=visit.vault.policies.purposes(visit.tenant),
    )


@routes.post("/cases/filter")
def filter_cases(visit: Visit) -> Response:
    return visit.narrow(("state", "kind", "due", "reference"), "show=all")


@routes.post("/cases")
def open_case(visit: Visit) -> Response:
    form, cases, now = visit.form, visit.vault.cases, clock.now()
    case = cases.open(
        visit.tenant,
        form.text("user"),
        cast(CaseKind, form.text("kind")),
        purpose=form.optional("purpose"),
        # At this time of day, since the library lets tomorrow's midnight pass for today in another time zone.
        received_at=datetime.combine(form.time("received").date(), now.timetz()),
        note=form.optional("note"),
        reference=form.optional("reference"),
    )
    notice = "The case is open." if case.history[0].at >= now else "This request has a case already. Here it is."
    try:
        if further := [one for one in form.lines("ids") if one not in case.other_ids]:
            cases.cover(visit.tenant, case.id, [*case.other_ids, *further], revision=case.revision)
    except VaultError as error:
        # The form must not stay, or sending it again would open a second case.
        notice += f" The further ids were not taken in. {plainly(logged(error))}"
    return visit.done(notice, f"/cases/{case.id}")


def _matching(visit: Visit, filters: Form) -> list[Case]:
    state, kind = cast(CaseState | None, filters.optional("state")), cast(CaseKind | None, filters.optional("kind"))
    found = visit.vault.cases.list(visit.tenant, state=state, kind=kind, reference=filters.optional("reference"))
    # By the day that the list shows, which is that of the case's own time zone.
    last_day = filters.time("due").date() if filters.optional("due") else None
    return [case for case in found if not last_day or case.due_at.date() <= last_day]


def _grouped(cases: list[Case]) -> dict[str, list[Case]]:
    groups = {
        "open": [case for case in cases if case.is_open],
        "waiting": [case for case in cases if case.state == "partly_completed"],
        "closed": [case for case in reversed(cases) if not case.is_open and case.state != "partly_completed"],
    }
    return groups | {"all": [case for group in groups.values() for case in group]}
