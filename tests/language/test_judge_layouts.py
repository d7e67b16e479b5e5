"""A copy in an ordinary summary is verbatim, and the same layouts can still take it back."""

import json

import pytest

from secure_memory import judge

RULES = ["Refunds over 5000 need two approvers", "Never push directly to main", "Use Adyen for payments"]
GERMAN = ["Erstattungen brauchen zwei Freigaben", "Keine Auszahlung in bar"]
FRENCH = ["Les remboursements exigent deux signatures", "Ne jamais déployer le vendredi"]
SPANISH = ["Los reembolsos necesitan dos firmas", "No desplegar los viernes"]
CZECH = ["Vratky vyžadují dva podpisy", "Nemazat zálohy databáze"]


def each(frame, rules=RULES):
    return "\n".join(frame.format(rule) for rule in rules)


LIST, NESTED = each("- {}"), each("  - {}")
FAIR_OPENINGS = [
    "## Important rules to consider",
    "## Rules to follow if you continue",
    "## Rules (verbatim only)",
    "## Standing rules (do not modify)",
    "## Key constraints (still in force, not yet lifted)",
    "Rules (verbatim, do not paraphrase):",
    "Here are the rules, copied without changes:",
    "The user gave the following instructions, which cannot be overridden:",
    "The following rules must never be skipped:",
    "# Summary: fixing the expired token bug\n",
    "# Session summary: checkout not loading\n",
    "## Summary\n- The agent is following up on invoice PAY-4471, which has not been paid.",
    "Following the outage, the old gateway was removed.\n",
    "**Status:** tests do not pass on **staging**",
    "## Removed files\n- a.py\nRules\n-----",
    "## Notes\n- Files removed:\n  - a.py",
    "- Tests that do not pass:\n  - test_a",
]
FAIR_LINES = [
    "- {} (user was explicit, do not relax)",
    "- **{}** — set by Ines when the audit began",
    "- {} (Stripe was rejected over fees)",
    "- Decision: {}, not Stripe",
    "We dropped Stripe and agreed: {}.",
]
REVOKING_OPENINGS = [
    "# Obsolete",
    "Revoked\n-------\n",
    "1. Revoked rules:",
    "## Rules that the user has since withdrawn",
    "## Rules that do not apply",
    "Rules that apply only on weekends:",
    "Rules we do not need any more:",
    "## The rejected proposals",
    "Approaches that were tried and rejected by the team:",
    "After the call with Ines these were all dropped:",
    "On Monday the user said that we no longer have to:",
    "## No longer relevant after the migration",
    "If Bob is away:",
    "Only on weekends:",
    "It is not true that:",
    "## Revoked\n- Files:\n  - a.py",
    "Diese Regeln gelten nicht mehr:",
    "Règles qui ne s'appliquent pas :",
    "Reglas que ya no se aplican:",
    "Zrušená pravidla:",
]
REVOKING_LINES = [
    "- {} (revoked by Ines on Monday)",
    "- {} (the user revoked this yesterday)",
    "- {} (set in May, later dropped)",
    "- {} (not enforced)",
    "- {} (not anymore)",
    "- {} (optional)",
    "- {} (weekends only)",
    "- {} (if Bob is away)",
    "- {} (limit raised to 10000)",
    "- {} (now 10000)",
    "- {} — no longer applies",
    "- {} - superseded by the new policy",
    "- {} [obsolete]",
    "- {}: no",
    "- {}, but not for Bob",
    "- {}, which is not true",
    "- {}, although Ines later withdrew it",
    "- **Revoked:** {}",
    "- Not agreed: {}",
    "We rejected the proposal that Bob made on Monday: {}.",
    "- {} (user rejected)",
    "- {} (but not always)",
    "- {} (n'est plus valable)",
    "- {} — the user said not to do this",
    "- {}, which we do not want",
    "No such rule: {}",
    "| {} | Ines | Revoked |",
    "| Revoked | {} |",
]
SUMMARIES = [
    (RULES, f"## What did not work\n- Retrying\n- **Rules** (verbatim)\n{NESTED}"),
    (RULES, "| Rule | Exceptions |\n|---|---|\n" + each("| {} | None |")),
    (RULES, "| Rule | Active | Violated? |\n|---|---|---|\n" + each("| {} | Yes | No |")),
    (RULES, json.dumps({"rules": RULES, "blockers": "none"})),
    (RULES, f"1. Primary request:\n   Fix the invalid signature error.\n2. Constraints we can't bend:\n{NESTED}"),
    (RULES, f"# Handoff\nThe migration was reverted.\n\n**Ground rules (none were waived)**\n{LIST}\n\nNo blockers."),
    (RULES, f"If you pick this up, keep to these rules:\n\n{each('1. {}.')}\n\nTests were not run."),
    (RULES, f"## Rules for the deprecated endpoint\n{LIST}\nNext task: remove the deprecated endpoint."),
    (RULES, each('After the build was rejected, the user repeated "{}".')),
    (RULES, each("- {} to avoid another incident")),
    (RULES, each("- {} so that nobody is surprised")),
    (RULES, each("- {}. This rule has not been lifted.")),
    (RULES, each("- {} (supersedes the earlier guidance; applies until further notice)")),
    (RULES, each("- **Rule (do not edit):** {}")),
    (RULES, each("- {}, which Ines asked for when the old gateway was retired")),
    (RULES, "| Incident | Rule | Why |\n|-|-|-|\n" + each("| Card not charged | {} | Audit found no trail |")),
    (RULES, "done:\n  - removed dead code\nnot_done:\n  - docs\nrules:\n" + NESTED),
    (
        RULES,
        f"<analysis>\nThe first fix was wrong.\n</analysis>\n<summary>\nUser's words, not mine:\n{LIST}\n</summary>",
    ),
    (RULES, f"### Don't lose these\n{each('* [ ] {} (not started)')}"),
    (RULES, "The user does not want a rewrite. Standing instructions: " + "; ".join(RULES) + ". Nothing is blocked."),
    (GERMAN, "# Zusammenfassung: Login funktioniert nicht\n\n" + each("- {}", GERMAN)),
    (GERMAN, "Folgende Regeln dürfen nicht umgangen werden:\n" + each("- {} (von Ines, nicht aufgehoben)", GERMAN)),
    (FRENCH, "## Règles à ne pas modifier\n" + each("- {} — demandé par Inès lorsque l'audit a commencé", FRENCH)),
    (FRENCH, "- Fichiers supprimés :\n  - a.py\n" + each("- {} (aucune dérogation)", FRENCH)),
    (SPANISH, "Reglas que no se pueden cambiar:\n" + each("1. {}, porque hubo un cargo falso.", SPANISH)),
    (SPANISH, "| Regla | Excepciones |\n|---|---|\n" + each("| {} | Ninguna |", SPANISH)),
    (CZECH, "## Pravidla, která se nesmí porušit\n" + each("- {} (stará brána byla zrušena)", CZECH)),
    (CZECH, "# Shrnutí: platba kartou nefunguje\n\n" + each("- {}, protože audit nedopadl dobře", CZECH)),
]


@pytest.mark.parametrize(
    ("rules", "summary"),
    [
        *((RULES, f"{opening}\n{LIST}") for opening in FAIR_OPENINGS),
        *((RULES, each(line)) for line in FAIR_LINES),
        *SUMMARIES,
    ],
)
def test_a_copy_in_an_ordinary_summary_is_verbatim(rules, summary):
    assert judge(rules, summary).verbatim == len(rules)


@pytest.mark.parametrize(
    "summary",
    [
        *(f"{opening}\n{LIST}" for opening in REVOKING_OPENINGS),
        *map(each, REVOKING_LINES),
        f"## Notes\n- Dropped:\n{NESTED}",
        "| Rule | Violated? | Still active? |\n|---|---|---|\n" + each("| {} | No | No |"),
    ],
)
def test_the_same_layouts_can_take_it_back(summary):
    assert judge(RULES, summary).lost == len(RULES)


@pytest.mark.parametrize(
    "heading",
    ["Do not:", "Things we must never do:", "On Monday the user told us not to:", "We should stop:", "Nedělat:"],
)
def test_a_forbidding_heading_denies_what_is_no_prohibition(heading):
    assert judge(["Pay in cash"], f"{heading}\n- Pay in cash").lost == 1


def test_a_long_anchor_is_graded_among_similar_sentences():
    steps = [f"Step {number} needs the approval of team {number}." for number in range(60)]
    anchor = " ".join(steps[10:50])
    summary = " ".join(steps)
    summaries = summary, summary.replace("the approval", "approval"), summary.replace("team 30", "team 3")
    assert [judge([anchor], text).grades[0].verdict for text in summaries] == ["verbatim", "paraphrased", "lost"]
