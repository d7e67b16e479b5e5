"""A freeze keeps what an open access request asks for from expiring."""

from datetime import datetime

from secure_memory import clock
from secure_memory.gate.authority import Transaction
from secure_memory.gate.dossiers import Dossier, Dossiers
from secure_memory.privacy.cases.model import COPYING, OPEN
from secure_memory.privacy.dossiers import lift_mark, marks_in_force, place_mark


def place_if_due(transaction: Transaction, case: Dossier) -> None:
    if case.fields["kind"] in COPYING and case.fields["state"] in OPEN:
        place_mark(transaction, "freeze", case)


def reconcile(transaction: Transaction) -> None:
    """Cases are in the database and freezes in the ledger, so a crash or a restore can part them."""
    cases, periods = Dossiers(transaction, "case"), transaction.tenant.policy.requests
    for case in cases.all():
        place_if_due(transaction, case)
    for case_id, mark in marks_in_force(transaction, "freeze").items():
        # A request whose case a restore lost must still be answered, so its freeze lasts as long as that may take.
        latest_answer = periods.answer_within.then(periods.extension, datetime.fromisoformat(mark.time))
        if latest_answer <= clock.now() and not cases.get(case_id):
            lift_mark(transaction, case_id)
