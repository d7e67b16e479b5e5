"""A freeze keeps what an open access request asks for from expiring."""

from datetime import datetime
from functools import partial

from secure_memory._core.access.permissions import Request
from secure_memory._core.control.dossiers import Dossier, Dossiers, lift_mark, marks_in_force, place_mark, survey
from secure_memory._core.control.plane import ControlPlane, Transaction
from secure_memory.privacy.cases.model import COPYING, OPEN, load, outline


def place(transaction: Transaction, case_id: str) -> None:
    # Someone else may have closed the case by now, and then nothing would ever lift this.
    if _is_needed(case := load(transaction, case_id)):
        place_mark(transaction, "freeze", case, outline(case, with_progress=False))


def reconcile(control: ControlPlane, request: Request) -> None:
    """Cases are in the database and freezes in the ledger, so a crash or a restore can part them."""
    for case in survey(control, request, "case"):
        if _is_needed(case) and case.row.id not in control.decided.marks:
            control.transact(request, partial(place, case_id=case.row.id))
    control.transact(request, _lift_needless)


def _is_needed(case: Dossier) -> bool:
    return case.fields["kind"] in COPYING and case.fields["state"] in OPEN


def _lift_needless(transaction: Transaction) -> None:
    """A request whose record is lost or damaged still needs an answer, so its freeze lasts while that may take."""
    periods = transaction.tenant.policy.requests
    for case_id, placed in marks_in_force(transaction, "freeze").items():
        case = Dossiers(transaction, "case").if_sound(case_id)
        latest_answer = periods.answer_within.then(periods.extension, datetime.fromisoformat(placed.time))
        if not (_is_needed(case) if case else transaction.control.time.read().reached < latest_answer):
            lift_mark(transaction, case_id)
