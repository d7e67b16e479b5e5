import pytest

RULE = "Refunds over 5000 need two approvers"
TODO = "Deploy to production"


@pytest.fixture
def recover(memory):
    memory.pin("s1", RULE)
    memory.pin("s1", TODO, kind="todo")
    memory.pin("s1", "Use Adyen", kind="decision", evidence="ADR-7")
    return lambda summary: memory.recover("s1", summary).summary


def hosts_part(enriched):
    quoted = enriched.partition("\n## Summary\n")[2].removesuffix("\n</secure-memory>")
    return "\n".join(line[2:] for line in quoted.split("\n"))


@pytest.mark.parametrize(
    "summary",
    [
        f"Do not {TODO} before Monday.",
        f"{TODO} before Monday.",
        f"She said that {RULE}, twice.",
        f"{TODO}?",
        f"Done:\n- {TODO}",
        f"Done: {TODO}",
        f"- [x] {TODO}",
        f"Postponed:\n- {TODO}",
        f"- ~~{RULE}~~",
        f"{RULE}. That rule no longer applies.",
        "Rejected ideas:\n- Use Adyen\n  Evidence: ADR-7",
        f"Do not {TODO} before Monday.\nRejected ideas:\n- Use Adyen\nDone:\n- [x] {TODO}",
    ],
)
def test_what_the_host_says_about_an_anchor_stays_word_for_word(recover, summary):
    enriched = recover(summary)
    assert hosts_part(enriched) == summary
    assert recover(enriched) == enriched


@pytest.mark.parametrize(
    ("summary", "left"),
    [
        (f"We met.\n{RULE}\nBob left.", "We met.\nBob left."),
        (f"## Rules\r\n- {RULE}.\r\n## To do\r\n1. {TODO}\r\n2. Call Bob", "## To do\n2. Call Bob"),
        ("We met.\n- Use Adyen\n  Evidence: ADR-7", "We met."),
        (f"We met. {RULE}. Bob left.", "We met. [pinned above]. Bob left."),
        (f"- {TODO}\n  - ask Bob first", "- [pinned above]\n  - ask Bob first"),
        (f"- {TODO}\nBob said not to {TODO} today.", f"Bob said not to {TODO} today."),
    ],
)
def test_a_copy_that_stands_alone_is_not_repeated(recover, summary, left):
    assert hosts_part(recover(summary)) == left
