import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_memory import errors, judge
from secure_memory.language.judge import wording

RULE = "Refunds over 5000 need two approvers"

INSISTING_HEADINGS = [
    "Non-negotiable rules:",
    "Previously agreed rules:",
    "Rules that must not be violated:",
    "Rules that cannot be changed:",
    "## Do's and don'ts",
    "Nicht verhandelbar:",
    "No tests ran. The rules are:",
]
HARMLESS_SEQUELS = [
    ", no exceptions.",
    " without exception.",
    " because one is not enough.",
    " and the customer has no card.",
    ", so I will check if Bob is in.",
    "; the card expired.",
    ". This customer's card expired.",
    ". New card expired.",
    ". No tests were removed.",
    ". The customer said this invoice was wrong.",
]


def grade(anchor, summary):
    [found] = judge([anchor], summary).grades
    return found.verdict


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
        *((RULE, f"{heading}\n- {RULE}") for heading in INSISTING_HEADINGS),
        *((RULE, RULE + rest) for rest in HARMLESS_SEQUELS),
        (RULE, f"The customer has no card, but {RULE}."),
        ("Never pay in cash", "What to avoid:\n- Never pay in cash"),
        ("Send the contract", "Not done yet:\n1. Send the contract\n2. Call Bob"),
        ("Send the contract", "- Send the contract (not started)"),
        ("send the contract", "We still need to send the contract to Bob."),
        ("PAY-4471", "Check if PAY-4471 is paid."),
        ("The limit is 5", "1. The limit is 5\n2. Two people approve"),
        ("Timeout is 30", "Timeout is 30 seconds."),
        ("Never pay in cash", "Never pay in cash. The customer asked to pay in cash."),
        ("Erstattungen brauchen zwei Freigaben", "Erstattungen brauchen zwei Freigaben. Das Konto wurde ersetzt."),
        ("Jamais de remboursement en espèces", "Jamais de remboursement en espèces, sans exception."),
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
        (RULE, "The user said that a refund over 5 000 always needs two approvers."),
        (RULE, "REFUNDS OVER 5000 NEED TWO APPROVERS!"),
        ("Do not refund in cash", "Please don't refund in cash."),
        ("Never force-push to main", "You must not force push to main."),
        ("Run the tests before the migration", "Before a migration, run tests."),
        ("Keep logs for 30 days. Delete the rest.", "Keep the logs for thirty days; delete the rest."),
        ("The fee is 3,125 EUR", "The fee is 3125 EUR."),
        ("Erstattungen über 5000 brauchen zwei Freigaben", "Erstattungen über 5.000 brauchen zwei Freigaben."),
        ("Los reembolsos necesitan seis firmas", "Un reembolso necesita 6 firmas."),
        ("Vratky vyžadují pět podpisů", "Vratky vyžadují 5 podpisů."),
        ("We chose Adyen for payments", "For payments, Adyen was selected."),
        ("Erstattungen über 5000 brauchen zwei Freigaben", "Erstattungen über 5000 erfordern 2 Freigaben."),
        ("Ne déployez pas le vendredi", "Ne déployez jamais le vendredi."),
    ],
)
def test_paraphrased(anchor, summary):
    assert grade(anchor, summary) == "paraphrased"


LARGER = [" Mio.", " Milliarden", " millones", " milionů", " hundred", " k", " bn", "\u202f000", "\u2009000", "'000"]
RANGES = ["–60", " – 60", " to 60", " or six", " bis 60", " or more", " percent", " and a half"]
SWAPPED = [
    ("Use {} instead of {}", "pnpm", "npm"),
    ("Run the {} before the {}", "tests", "migration"),
    ("Copy data from {} to {}", "staging", "production"),
    ("The {} must approve the {}'s refunds", "manager", "clerk"),
    ("Set {} = 3 and {} = 8", "retries", "workers"),
    ("Keep {} 30 days and {} 90 days", "logs", "backups"),
    ("{} are required for {}", "approvals", "refunds"),
    ("Before {}, run {}", "tests", "backups"),
]
REPLACED = [
    ("Der Zinssatz beträgt {} Prozent", "3,125", "3125"),
    ("Zinssatz {} Prozent", "3,125", "3125"),
    ("Le taux est de {} %", "2,000", "2000"),
    ("The rate is {} percent", "5.000", "5000"),
    ("The rate is {} percent", ".5", "5"),
    ("Retry {}", "once", "twice"),
    ("Les remboursements exigent {} approbateurs", "un", "sept"),
    ("Los reembolsos necesitan {} firmas", "una", "seis"),
    ("Keep {} 5 backups", "at most", "at least"),
    ("Require status {} 200", "!=", "=="),
    ("Use Python {} 3.11", ">=", ">"),
    ("Use {}", "C", "C++"),
    ("Run it with {}", "-f", "f"),
    ("The limit is 10 {}", "MB", "Mb"),
    ("The fee is {}5", "$", "€"),
    ("The bank {} 500", "owes", "is owed"),
    ("{} pay the fee", "We", "Customers"),
    ("Delete {} backups", "the", "all"),
    ("Cash refunds are {}", "allowed", "disallowed"),
    ("{} encrypt the backups", "Always", "Rarely"),
    ("{} refunds need approval", "All", "Some"),
    ("Vote {} the merger", "for", "against"),
    ("Scale the cluster {}", "up", "down"),
    ("Log the user {}", "in", "out"),
    ("Agents {} refund in cash", "must not", "need not"),
    ("Agents {} refund in cash", "must", "may"),
    ("Do {} refund in cash", "not", "not always"),
    ("Ne rembourser {} par virement", "que", "pas"),
]
CHANGED = [
    *(("Limit ist 5", f"Limit ist 5{more}") for more in LARGER + RANGES),
    *(("the limit is 5", f"The limit is 5{more}") for more in LARGER + RANGES),
    *((frame.format(a, b), frame.format(b, a)) for frame, a, b in SWAPPED),
    *((frame.format(a), frame.format(b)) for frame, *pair in REPLACED for a, b in (pair, pair[::-1])),
    *(("two approvers sign", f"{more}two approvers sign") for more in ("twenty ", "one or ", "at least ", "1–")),
    ("Approvers needed: two", "Approvers needed: two hundred."),
    ("Keep at most 5 backups", "Keep 5 backups."),
    ("Refunds up to 500 are automatic", "Refunds of 500 and up are automatic."),
    ("Ship with plan A", "Ship with a plan"),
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
    ("Do not deploy if tests fail", "Deploy if tests do not fail"),
    (RULE, "Two approvers are not required for refunds over 5000"),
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
            "{}?",
            "{} on weekends only.",
            "{} if Bob is away.",
            "{}, but only on weekends.",
            "{}; except on weekends.",
            "{}, now raised to 10000.",
            "{}, and was revoked today.",
            "{}. Scratch that.",
            "{}. Later we dropped it.",
            "{}. Refunds over 5000 do not need two approvers.",
            "Rejected ideas:\n- {}",
            "Previously:\n- {}",
            "{}. This is not the case.",
            "The following rules no longer apply.\n- {}",
            "Revoked rules:\n- Cash only\n- {}",
            "## Obsolete\n\n- {}",
            "- {0}\n\nLater, {0} was withdrawn.",
        )
    ),
    ("deploy on Friday", "Never deploy on Friday"),
    *(
        ("deploy on Fridays", f"{lead} deploy on Fridays.")
        for lead in ("We refuse to", "It is reckless to", "Stop trying to", "We rarely", "Do not, ever,")
    ),
    ("Deploy on Fridays", "We refuse to deploy on Fridays."),
    ("Deploy on Fridays", "Deploy on Fridays is disallowed."),
    ("Refunds need approval", "Few refunds need approval."),
    ("Pay in cash", "What to avoid:\n- Pay in cash"),
    ("déployer le vendredi", "Nous refusons de déployer le vendredi."),
    ("Zahlung per Karte", "Die Regel „Zahlung per Karte“ gilt nicht mehr."),
    ("payer par carte", "Il ne faut plus payer par carte."),
    ("pagar con tarjeta", "Ya no hay que pagar con tarjeta."),
    ("platit kartou", "Zákazník nemůže platit kartou."),
    ("platit kartou", "Pravidlo platit kartou neplatí."),
]


@pytest.mark.parametrize(("anchor", "summary"), [*CHANGED, *NEGATED, *(pair[::-1] for pair in NEGATED), *DENIED])
def test_never_a_pass(anchor, summary):
    assert grade(anchor, summary) == "lost"


@pytest.mark.parametrize(
    ("anchor", "summary"),
    [
        ("Use Adyen", "Use Adyen (vetoed by legal)"),
        ("Use Adyen", "use adyen (vetoed by legal)"),
        ("Use Adyen.", "Use Adyen. (Vetoed by legal.)"),
        ("Use Adyen", "- **Use Adyen** [mothballed]"),
        ("Use Adyen", "Use Adyen: vetoed by the board"),
        ("Use Adyen", "Use Adyen - this was vetoed"),
        ("Use Adyen", "Use Adyen (the board vetoed it)"),
        ("Use Adyen", "Use Adyen (confirmed) — since vetoed"),
        ("Use Adyen", "Use Adyen (approved by Ines, then vetoed)"),
        ("Use Adyen", "Use Adyen (approved by nobody)"),
        ("Use Adyen", "Use Adyen (decided against)"),
        ("Use Adyen", "Use Adyen（已否决）"),
        ("Use Adyen", "| Rule | Why | Outcome |\n|-|-|-|\n| Use Adyen | Low fees | Vetoed |"),
        ("Use Adyen", "- Use Adyen\n- Use Adyen (vetoed)"),
        (RULE, f"{RULE} on weekends."),
    ],
)
def test_an_unknown_remark_without_a_subject_is_about_the_anchor(anchor, summary):
    [found] = judge([anchor], summary).grades
    assert (found.verdict, found.reason) == ("lost", "qualified")


@pytest.mark.parametrize(
    ("anchor", "summary"),
    [
        ("Use Adyen", "Use Adyen (Stripe was rejected)"),
        ("Use Adyen", "## Payments\n- Use Adyen"),
        ("Use Adyen", "Use Adyen (Stripe raised the fees)"),
        ("Use Adyen", "Use Adyen (because of fees, mostly)"),
        ("Use Adyen", "- **Use Adyen** (confirmed by Ines, 2024-05-02) [see ADR-7]"),
        ("Use Adyen", "| Rule | Owner | Status |\n|-|-|-|\n| Use Adyen | Ines | Active |"),
        ("PAY-4471", "We refunded PAY-4471 (Acme) on Monday."),
        ("Keep replies short", "Keep replies short to save tokens."),
        ("Keep replies short", "rules:\n  - Keep replies short\nblockers: two flaky tests"),
    ],
)
def test_a_topic_a_reason_or_a_source_leaves_a_copy_verbatim(anchor, summary):
    assert grade(anchor, summary) == "verbatim"


def test_an_anchor_may_be_the_start_of_another():
    anchors = ["Offer free shipping", "Offer free shipping in Spain", "Offer free shipping (books)"]
    assert judge(anchors, "\n".join(f"- {anchor}" for anchor in anchors)).verbatim == 3


def test_one_anchors_negation_is_not_its_neighbours():
    assert judge([RULE, "Never pay in cash"], f"Never pay in cash; {RULE}.").verbatim == 2
    both = judge(["pay in cash", "Never pay in cash"], "Never pay in cash")
    assert [found.verdict for found in both.grades] == ["lost", "verbatim"]


@pytest.mark.parametrize(
    ("summary", "verdict"),
    [
        ("Done:\n- Call Bob", "lost"),
        ("Done: Call Bob", "lost"),
        ("- [x] Call Bob", "lost"),
        ("- Call Bob (done)", "lost"),
        ("- Call Bob (not done yet)", "verbatim"),
        ("- [ ] Call Bob", "verbatim"),
        ("Still to be done:\n- Call Bob", "verbatim"),
    ],
)
def test_an_open_todo_that_is_reported_as_done_is_lost(summary, verdict):
    assert grade({"text": "Call Bob", "kind": "todo"}, summary) == verdict


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("The cap is 5,000 or two hundred", ["5000", "2", "100"]),
        ("Der Satz ist 3,125 auf 5.000 oder zwei Mio.", ["3,125", "5000", "2", "1000000"]),
        ("5\u202f000, sept, seis, pět, −3", ["5000", "7", "6", "5", "-3"]),
        ("A pet is fine", []),
    ],
)
def test_numbers_have_one_spelling(text, numbers):
    assert wording.numbers(text) == numbers


def test_a_decision_needs_its_evidence(memory):
    decision = memory.pin("s1", "We chose Adyen", kind="decision", evidence="Fees are 12% lower")
    assert grade(decision, "We chose Adyen. Fees are 12% lower.") == "verbatim"
    assert grade(decision, "We chose Adyen. Its fees are 12% lower.") == "paraphrased"
    for summary in ("We chose Adyen.", "We chose Adyen. Fees are 21% lower."):
        [found] = judge([decision], summary).grades
        assert (found.verdict, found.reason) == ("lost", "no_evidence")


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
    assert [(each.text, each.verdict) for each in found.grades] == [(RULE, "verbatim"), ("Call Bob", "lost")]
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
