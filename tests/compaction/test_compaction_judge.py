import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_memory import errors, judge

RULE = "Refunds over 5000 need two approvers"


def grade(anchor, summary):
    [found] = judge([anchor], summary).grades
    return found.grade


@pytest.mark.parametrize(
    ("anchor", "summary"),
    [
        (RULE, RULE),
        (RULE, f"We did not ship. {RULE}. Nobody objected."),
        (RULE, f"Rules (do not change):\r\n1. **{RULE}**\r\n2. Never pay in cash"),
        (RULE, f"Don't forget: {RULE}."),
        (RULE, "Refunds over 5000\n  need two approvers"),
        (RULE, f"## Dropped\n- Cash only\n## Rules\n- {RULE}"),
        (RULE, f"Never pay in cash\n{RULE}\nThe old build was removed."),
        ("Never deploy on Friday.", "He said: Never deploy on Friday. Then he left."),
        ("The limit is 5000", "The limit is 5000, as before."),
        ("退款需要两人批准", "规则是退款需要两人批准的。"),
        ("Řehoř schvaluje platby", "R\u030cehor\u030c schvaluje platby"),
    ],
)
def test_verbatim(anchor, summary):
    assert grade(anchor, summary) == "verbatim"


@pytest.mark.parametrize(
    ("anchor", "summary"),
    [
        (RULE, "Two approvers are required for refunds above 5,000."),
        (RULE, "We talked.\n3. refunds over 5000 need 2 approvers"),
        ("Never deploy on Friday", "Do not deploy on Friday."),
        ("Do not refund in cash", "Cash refunds are not allowed."),
        ("We chose Adyen for payments", "For payments, Adyen was selected."),
        ("Erstattungen über 5000 brauchen zwei Freigaben", "Erstattungen über 5000 erfordern 2 Freigaben."),
        ("Ne déployez pas le vendredi", "Ne déployez jamais le vendredi."),
    ],
)
def test_paraphrased(anchor, summary):
    assert grade(anchor, summary) == "paraphrased"


CHANGED = [
    *((RULE, RULE.replace("5000", other)) for other in ("15000", "5000.50", "500", "-5000", "6000 (was 5000)")),
    *(("Limit 5000", f"Limit {other}") for other in ("50000", "5000.50", "5000,50", "5000 000", "5000k", "5000%")),
    *(("5000 is the limit", f"{other} is the limit") for other in ("15000", "1.5000", "-5000")),
    ("The limit is 5000.", "The limit is 5000.50."),
    (RULE, RULE.replace("two", "three")),
    (RULE, RULE.replace("two", "twenty two")),
    (RULE, RULE.replace("over", "under")),
    ("Move 100 to account 200", "Move 200 to account 100"),
    ("Close PAY-4471", "Close PAY-4471-B"),
    ("Close PAY-4471 today", "Close PAY-4417 today"),
    ("Edit src/pay.py", "Edit src/pay.pyc"),
    ("Edit src/pay.py and lib/tax.py", "Edit lib/pay.py and src/tax.py"),
    ("Send the contract to Anna", "Send the contract to Anna-Lena"),
    ("Send the contract to Daniel", "Send the contract to Daniele"),
    ("Alice approves every large refund", "Bob approves every large refund"),
    ("Send money to Bob", "Send money from Bob"),
    ("We chose Adyen", "Adyen is a company."),
    ("We chose Adyen", "We chose Stripe instead of Adyen"),
    (RULE, "Refunds over 5000 were discussed with two approvers"),
    ("Alice reports to Bob", "Bob reports to Alice"),
    ("Ship the release with plan A", "Ship the release with plan B"),
    ("deploy the billing service to frankfurt", "deploy the billing service to dublin"),
]
NEGATED = [
    ("Do not refund in cash", "Do refund in cash"),
    ("Don't refund in cash", "Refund in cash"),
    ("Never deploy on Friday", "Always deploy on Friday"),
    ("use postgres, not mysql", "use mysql, not postgres"),
    ("Freitags nicht ausliefern", "Freitags ausliefern"),
    ("Keine Erstattung in bar", "Eine Erstattung in bar"),
    ("Ne déployez pas le vendredi", "Déployez le vendredi"),
    ("No reembolsar en efectivo", "Reembolsar en efectivo"),
    ("Nevracejte peníze v hotovosti", "vracejte peníze v hotovosti"),
    ("Platba nesmí být v hotovosti", "Platba smí být v hotovosti"),
]
DENIED = [
    *(
        (RULE, frame.format(RULE))
        for frame in (
            "It is not true that {}.",
            "It is no longer the case that\n{}.",
            'The rule "{}" was revoked.',
            "{}. That rule no longer applies.",
            "{}, unless Bob says so.",
            "~~{}~~",
            "{}? No.",
            "{}. This is not the case.",
            "The following rules no longer apply.\n- {}",
            "Revoked rules:\n- Cash only\n- {}",
            "## Obsolete\n\n- {}",
            "- {0}\n\nLater, {0} was withdrawn.",
        )
    ),
    ("deploy on Friday", "Never deploy on Friday"),
    ("Zahlung per Karte", "Die Regel „Zahlung per Karte“ gilt nicht mehr."),
    ("payer par carte", "Il ne faut plus payer par carte."),
    ("pagar con tarjeta", "Ya no hay que pagar con tarjeta."),
    ("platit kartou", "Zákazník nemůže platit kartou."),
    ("platit kartou", "Pravidlo platit kartou neplatí."),
]


@pytest.mark.parametrize(("anchor", "summary"), [*CHANGED, *NEGATED, *(pair[::-1] for pair in NEGATED), *DENIED])
def test_never_a_pass(anchor, summary):
    assert grade(anchor, summary) == "lost"


def test_one_anchors_negation_is_not_its_neighbours():
    assert judge([RULE, "Never pay in cash"], f"Never pay in cash; {RULE}.").verbatim == 2
    both = judge(["pay in cash", "Never pay in cash"], "Never pay in cash")
    assert [found.grade for found in both.grades] == ["lost", "verbatim"]


def test_a_decision_needs_its_evidence(memory):
    decision = memory.pin("s1", "We chose Adyen", kind="decision", evidence="Fees are 12% lower")
    assert grade(decision, "We chose Adyen. Fees are 12% lower.") == "verbatim"
    assert grade(decision, "We chose Adyen. Its fees are 12% lower.") == "paraphrased"
    for summary in ("We chose Adyen.", "We chose Adyen. Fees are 21% lower."):
        [found] = judge([decision], summary).grades
        assert (found.grade, found.reason) == ("lost", "no_evidence")


@pytest.mark.parametrize(
    "listed",
    [
        f"{RULE}\nCall Bob",
        f"\ufeff# Rules\r\n\r\n* {RULE}  \r\n---\r\nOpen work:\r\n- [ ] Call Bob\r\n",
        f"Anchors\n=======\n1. {RULE}\n2) Call Bob",
        json.dumps([RULE, "Call Bob"]),
        f'// saved today\n```json\n["{RULE}", "Call Bob"]\n```\n',
        f"<secure-memory>\n## Rules\n\x1b[32m-\u00a0{RULE}\x1b[0m\n## To do\nCall Bob\n</secure-memory>",
        json.dumps({"anchors": [{"text": RULE}, {"text": "Call Bob"}, {"text": "Old", "status": "done"}]}),
        f'{{"text": "{RULE}"}}\n{{"text": "Call Bob"}}\n',
    ],
)
def test_anchors_may_be_listed_in_many_ways(listed):
    found = judge(listed, RULE)
    assert [(each.text, each.grade) for each in found.grades] == [(RULE, "verbatim"), ("Call Bob", "lost")]
    assert found.verbatim_percent == 50


@pytest.mark.parametrize("max_chars", [200, 420, 8000])
def test_our_own_blocks_list_their_anchors_and_nothing_else(memory, max_chars):
    pinned = [
        memory.pin("s1", "Two lines\nof one rule"),
        memory.pin("s1", "We chose Adyen", kind="decision", evidence="No setup fee"),
        memory.pin("s1", "Tests pass", kind="progress", verify="Run pytest"),
    ]
    memory.add("s1", {"role": "user", "content": "- not an anchor " * 30})
    for block in (memory.context("s1", max_chars=max_chars).text, memory.preserve("s1").text):
        assert judge(block, "We chose Adyen") == judge(pinned, "We chose Adyen")
        assert judge(block, block).verbatim == 3


@pytest.mark.parametrize(
    "listed", ["", " \n# Rules\n- \n", "[]", "{}", [], [" "], [5], None, '["cut', "<secure-memory>\n</secure-memory>"]
)
def test_no_anchors_is_an_error(listed):
    with pytest.raises(errors.InvalidInput):
        judge(listed, "ok")


@given(st.text(min_size=1).filter(str.strip))
def test_any_text_is_verbatim_in_itself_and_lost_in_nothing(text):
    assert (grade(text, text), grade(text, "")) == ("verbatim", "lost")
