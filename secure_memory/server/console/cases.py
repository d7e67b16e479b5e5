"""The data protection officer's cases, from receipt to proof."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast, get_args

from fastapi import Response

from secure_memory._base import clock
from secure_memory._core.policy.model import CaseKind
from secure_memory.errors import Damaged, InvalidInput, NotFound, UnknownPerson
from secure_memory.privacy.cases.model import (
    BEFORE_APPROVAL,
    COPYING,
    OPEN,
    UNFINISHED,
    Case,
    days_left,
    has_current_copy,
)
from secure_memory.privacy.export.holdings import Holding
from secure_memory.records import Change, Entry, Judge, Relation
from secure_memory.server.console.visit import Routes, Slice, Visit, download

routes = Routes()

_NEWEST_MESSAGES = 200
_REVIEWABLE = (*OPEN, "partly_completed")
# The steps that take one text: the library's method, its argument, and what the next page says.
_NOTED_STEPS = {
    "request_identity": ("note", "The request for proof of identity is recorded. The clock keeps running."),
    "confirm_identity": ("method", "Identity confirmed. The case is in review."),
    "extend": ("reason", "The due date is extended. Tell the person, and give the reason."),
    "refuse": ("reason", "The request is refused. Tell the person why, and how to complain."),
    "withdraw": ("note", "The request is withdrawn."),
    "release": ("note", "The copy is released, and the case completed."),
    "approve": ("note", "The case is approved."),
    "resume": (None, "The case was tried again."),
}


def _legal_steps(case: Case, is_barred: bool, may_extend: bool) -> set[str]:
    """What to offer now. The library decides again when a step is taken."""
    state, kind = case.state, case.kind
    in_review, may_close = state == "in_review", state in (*BEFORE_APPROVAL, "awaiting_release")
    is_ready = "undecided" not in case.mentions and (kind != "rectification" or bool(case.corrections))
    steps = {
        "request_identity": state == "received",
        "confirm_identity": state in ("received", "identity_pending"),
        "extend": may_extend and case.is_open and not case.is_extended and days_left(case.due_at) >= 0,
        "refuse": may_close,
        "withdraw": may_close,
        "search": in_review and kind in ("access", "erasure"),
        "withhold": kind in COPYING and state in ("in_review", "awaiting_release"),
        "correct": in_review and kind == "rectification",
        "approve": in_review and is_ready and not is_barred,
        "resume": state in UNFINISHED,
        "export": state == "awaiting_release",
        "release": state == "awaiting_release",
    }
    return {step for step, is_legal in steps.items() if is_legal}


@routes.get("/cases")
def case_list(visit: Visit) -> Response:
    every, shown = visit.vault.cases.list(visit.tenant), visit.form.text("show")
    groups = {
        "open": [case for case in every if case.is_open],
        "waiting": [case for case in every if case.state == "partly_completed"],
        "closed": [case for case in reversed(every) if case.state not in _REVIEWABLE],
    }
    shown = shown if shown in groups else "open"
    return visit.page(
        "cases.html",
        groups=groups,
        shown=shown,
        listed=Slice.of(groups[shown], visit.form.number("page")),
        days_left={case.id: days_left(case.due_at) for case in groups["open"]},
        kinds=get_args(CaseKind),
        purposes=visit.vault.policies.purposes(visit.tenant),
    )


@routes.post("/cases")
def open_case(visit: Visit) -> Response:
    form = visit.form
    if form.time("received") > clock.now():
        raise InvalidInput("The day of receipt cannot lie in the future. The console's days are UTC.")
    case = visit.vault.cases.open(
        visit.tenant,
        form.text("user"),
        cast(CaseKind, form.text("kind")),
        purpose=form.optional("purpose"),
        received_at=form.time("received"),
        note=form.optional("note"),
        reference=form.optional("reference"),
    )
    return visit.done("The case is open.", f"/cases/{case.id}")


@routes.get("/cases/{case_id}")
def case_page(visit: Visit, case_id: str) -> Response:
    case = visit.vault.cases.get(visit.tenant, case_id)
    plan = damage = None
    # One damaged store must not keep the officer from the case, least of all from erasing that store.
    try:
        plan = visit.vault.cases.plan(visit.tenant, case_id) if case.state in _REVIEWABLE else None
    except Damaged as error:
        damage = error
    holds = visit.vault.holds.list(visit.tenant) if case.state == "partly_completed" else []
    in_the_way = [one for one in holds if one.user == case.user and len({one.purpose, case.purpose} - {None}) < 2]
    return _page(visit, "case.html", case, plan=plan, damage=damage, holds=in_the_way)


@routes.get("/cases/{case_id}/memory")
def memory_page(visit: Visit, case_id: str) -> Response:
    stores = visit.vault.cases.holdings(visit.tenant, case_id, newest_messages=_NEWEST_MESSAGES).stores
    number, layer = visit.form.number("store"), visit.form.text("layer")
    number = number if number < len(stores) else 0
    layer = layer if layer in ("archive", "links", "anchors", "summaries", "lookups") else "entries"
    chains = _chains(stores[number]) if stores else []
    items = getattr(stores[number], layer) if stores and layer != "links" else chains
    return _page(
        visit,
        "memory.html",
        visit.vault.cases.get(visit.tenant, case_id),
        stores=stores,
        number=number,
        layer=layer,
        listed=Slice.of(items[::-1], visit.form.number("page")),
        changes=sum(map(len, chains)),
        outdated=_outdated_messages(stores[number]) if stores else {},
        messages={message.id: message for message in stores[number].archive} if stores else {},
    )


@routes.get("/cases/{case_id}/mentions")
def mentions_page(visit: Visit, case_id: str) -> Response:
    found = sorted(visit.vault.cases.mentions(visit.tenant, case_id), key=lambda one: one.verdict != "undecided")
    case = visit.vault.cases.get(visit.tenant, case_id)
    return _page(visit, "mentions.html", case, listed=Slice.of(found, visit.form.number("page")))


@routes.post("/cases/{case_id}/search")
def search(visit: Visit, case_id: str) -> Response:
    terms, progress = visit.form.lines("terms"), visit.note_progress
    case = visit.vault.cases.search_mentions(visit.tenant, case_id, terms, progress=progress)
    return visit.done(f"Searched: {case.history[-1].note}", f"/cases/{case_id}/mentions")


@routes.post("/cases/{case_id}/review")
def review(visit: Visit, case_id: str) -> Response:
    ids, verdict = visit.form.values.get("mention"), visit.form.text("verdict")
    if not ids or verdict not in ("confirmed", "dismissed"):
        raise InvalidInput("Select at least one match, then confirm or dismiss.")
    visit.vault.cases.review_mentions(visit.tenant, case_id, ids, confirmed=verdict == "confirmed")
    return visit.done(f"{len(ids)} {verdict}.")


@routes.post("/cases/{case_id}/withhold")
def withhold(visit: Visit, case_id: str) -> Response:
    case = visit.vault.cases.withhold(visit.tenant, case_id, visit.form.lines("terms"))
    return visit.done("The copy will leave out those sentences." if case.withheld_terms else "Nothing is withheld.")


@routes.post("/cases/{case_id}/correct")
def correct(visit: Visit, case_id: str) -> Response:
    visit.vault.cases.correct(visit.tenant, case_id, visit.form.text("entry"), text=visit.form.text("text"))
    return visit.done("The correction is planned. It is made when the case is approved.")


@routes.post("/cases/{case_id}/export")
def export(visit: Visit, case_id: str) -> Response:
    recipient = visit.form.optional("recipient")
    copy = visit.vault.cases.export(visit.tenant, case_id, recipient=recipient)
    return download(copy, f"copy-{case_id[:8]}.zip{'.sealed' if recipient else ''}")


@routes.post("/cases/{case_id}/{step}")
def take_step(visit: Visit, case_id: str, step: str) -> Response:
    if step not in _NOTED_STEPS:
        raise NotFound("A case has no such step.")
    argument, notice = _NOTED_STEPS[step]
    arguments: dict[str, Any] = {argument: visit.form.text("note")} if argument else {}
    if step == "approve":
        arguments["revision"] = visit.form.number("revision") if visit.form.optional("revision") else None
        arguments["confirm_unknown"] = bool(visit.form.text("confirm_unknown"))
    with naming_similar_ids(visit, lambda: visit.vault.cases.get(visit.tenant, case_id).user):
        case: Case = getattr(visit.vault.cases, step)(visit.tenant, case_id, **arguments)
    if case.history[-1].step == "failed":
        notice += " Carrying it out failed; see Proof below."
    elif case.state == "partly_completed":
        notice += " Some data must still be kept; see Proof below."
    return visit.done(notice)


@contextmanager
def naming_similar_ids(visit: Visit, user: Callable[[], str]) -> Iterator[None]:
    """Only for the officer's own page: no other error names a user id."""
    try:
        yield
    except UnknownPerson as error:
        similar = visit.vault.cases.similar_ids(visit.tenant, user())
        found = f"Did you mean {' or '.join(f'“{one}”' for one in similar[:5])}?" if similar else "No id is similar."
        raise UnknownPerson(f"{error} {found} To go on with this id, tick the box.") from None


def _page(visit: Visit, template: str, case: Case, **context: Any) -> Response:
    policy = visit.vault.policies.in_force(visit.tenant)
    wants_two = case.kind == "erasure" and policy.approvals.erasure > 1
    is_barred = wants_two and visit.vault.caller.identity in case.authors
    return visit.page(
        template,
        case=case,
        steps=_legal_steps(case, is_barred, bool(policy.requests.deadline_for(case.kind).extension)),
        last={step.step: step for step in case.history},
        days_left=days_left(case.due_at),
        has_copy=has_current_copy(case),
        wants_two=wants_two,
        is_barred=is_barred,
        is_reviewable=case.state in _REVIEWABLE,
        **context,
    )


_LONGEST_CHAIN = 50


class Step(NamedTuple):
    """One change in the timeline of a store."""

    earlier: Entry
    later: Entry
    relation: Relation = "replaces"
    judge: Judge = "key"
    certainty: float = 1.0
    status: str = "active"


def _chains(store: Holding) -> list[list[Step]]:
    """Each step goes on from the one before, and the latest chain is last. A link that marks nothing stands alone."""
    found: list[list[Step]] = []
    ending_in: dict[str, list[Step]] = {}
    for step in sorted(_steps(store), key=lambda step: step.later.valid_from):
        chain = ending_in.pop(step.earlier.id, []) if step.status == "active" else []
        found += [chain] * (not chain)
        chain.append(step)
        if step.status == "active" and len(chain) < _LONGEST_CHAIN:
            ending_in.setdefault(step.later.id, chain)
    return sorted(found, key=lambda chain: chain[-1].later.valid_from)


def _steps(store: Holding) -> Iterator[Step]:
    entries = {entry.id: entry for entry in store.entries}
    for link in store.links:
        yield Step(entries[link.earlier], entries[link.later], link.relation, link.judge, link.certainty, link.status)
    # A key needs no stored link, and a correction has one.
    latest: dict[str, Entry] = {}
    for entry in store.entries:
        if entry.key:
            if (earlier := latest.get(entry.key)) and earlier.status != "corrected":
                yield Step(earlier, entry)
            latest[entry.key] = entry


def _outdated_messages(store: Holding) -> dict[str, list[Change]]:
    """By message id. A source that both entries share says the new thing too, unless that is a correction."""
    found = defaultdict(list)
    for entry in store.entries:
        for source in entry.message_ids:
            if (change := entry.outdated_by) and (change.judge == "correction" or source not in change.message_ids):
                found[source].append(change)
    return dict(found)
