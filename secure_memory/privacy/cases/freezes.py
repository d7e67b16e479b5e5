"""A freeze keeps what an open access request asks for from expiring."""

from datetime import datetime
from functools import partial

from secure_memory import clock
from secure_memory.gate.authority import Authority, Transaction
from secure_memory.gate.dossiers import Dossier, Dossiers, survey
from secure_memory.gate.roles import Request
from secure_memory.privacy.cases.model import COPYING, OPEN, load
from secure_memory.privacy.dossiers import lift_mark, marks_in_force, place_mark


def place(transaction: Transaction, case_id: str) -> None:
    # Someone else may have closed the case by now, and then nothing would ever lift this.
    if _is_needed(case := load(transaction, case_id)):
        place_mark(transaction, "freeze", case)


def reconcile(authority: Authority, request: Request) -> None:
    """Cases are in the database and freezes in the ledger, so a crash or a restore can part them."""
    for case in survey(authority, request, "case"):
        if _is_needed(case) and case.row.id not in authority.standing.marks:
            authority.transact(request, partial(place, case_id=case.row.id))
    authority.transact(request, _lift_overdue)


def _is_needed(case: Dossier) -> bool:
    return case.fields["kind"] in COPYING and case.fields["state"] in OPEN


def _lift_overdue(transaction: Transaction) -> None:
    """A request whose case a restore lost must still be answered, so its freeze lasts as long as that may take."""
    periods = transaction.tenant.policy.requests
    for case_id, mark in marks_in_force(transaction, "freeze").items():
        latest_answer = periods.answer_within.then(periods.extension, datetime.fromisoformat(mark.time))
        if latest_answer <= clock.now() and not Dossiers(transaction, "case").get(case_id):
            lift_mark(transaction, case_id)
