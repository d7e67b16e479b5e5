"""The Memory page's timeline. Everyone in it is invented."""

import re
from datetime import UTC, datetime

import pytest
from moves import NEW, OLD, judge, move
from support import in_review, said

HOSTILE = "Works at <img src=x onerror=alert(1)>"


@pytest.fixture
def page(vault):
    memory = vault.memory("acme", "marta.lindner")
    move(memory)
    memory.add("last", said("I now live in Vienna."), at=datetime(2025, 2, 10, tzinfo=UTC))
    judge(memory, {(NEW, "I now live in Vienna."): ("replaces", 0.96)})
    for month, text in enumerate(("Plays tennis", "Plays squash", "Drinks coffee", "Drinks green tea"), 1):
        memory.remember(text, valid_from=datetime(2023, month, 5, tzinfo=UTC))
    unsure = {
        ("Plays tennis", "Plays squash"): ("replaces", 0.55),
        ("Drinks coffee", "Drinks green tea"): ("ends", 0.7),
    }
    judge(memory, unsure)
    memory.unlink(next(link.id for link in memory.links() if link.relation == "ends"))
    memory.remember("Works at a bakery", key="job", valid_from=datetime(2022, 1, 3, tzinfo=UTC))
    memory.remember("Works at Voest", key="job", valid_from=datetime(2022, 9, 1, tzinfo=UTC))
    return f"/cases/{in_review(vault, 'marta.lindner', 'access')}/memory"


def words(html):
    return " ".join(re.sub("<[^>]*>", " ", html).split())


def test_the_timeline_has_chains_in_order_and_tells_doubtful_and_undone_links_apart(page, plain):
    shown = words(plain().get(f"{page}?layer=links").text)
    assert "Changes (5)" in shown
    assert (
        f"1 Mar 2024 {OLD} Outdated "
        f"1 Jun 2024 {NEW} Replaces the one above · judged by the local model, 90% sure Outdated "
        "10 Feb 2025 I now live in Vienna. Replaces the one above · judged by the local model, 96% sure In force Undone"
    ) in shown
    assert re.search("Undone .* Drinks coffee In force .* Would end .* Doubtful .* Plays tennis In force", shown)
    assert "bakery Outdated 1 Sep 2022 Works at Voest Replaces the one above · certain: stored under the same" in shown


@pytest.mark.parametrize("layer", ["entries", "archive"])
def test_outdated_entries_and_messages_are_marked(page, plain, layer):
    items = map(words, plain().get(f"{page}?layer={layer}").text.split("<li>"))
    [old] = [item for item in items if OLD in item]
    assert "In force since 10 Feb 2025 · judged by the local model, 90% sure I now live in Vienna." in old
    assert "Outdated" in old


def test_a_correction_marks_its_source_stays_text_and_is_counted(vault, plain):
    memory, officer = vault.memory("acme", "alice"), plain()
    memory.add("s1", said("I work at Voest."), id="m1")
    memory.correct(memory.remember("Works at Voest", key="job", message_ids=["m1"]).id, HOSTILE)
    case = f"/cases/{in_review(vault, 'alice', 'erasure')}"
    for layer in ("entries", "archive", "links"):
        html = officer.get(f"{case}/memory?layer={layer}").text
        assert "certain: a correction" in html and "Changes (1)" in html
        assert "Works at &lt;img" in html and HOSTILE not in html
    assert "2 entries, 1 link " in words(officer.get(case).text)
    officer.post(f"{case}/approve", note="Agreed.")
    assert "1 link" in words(officer.get("/receipts").text).replace("1 links", "")


@pytest.mark.browser
def test_the_timeline_in_a_browser(page, arrive, picture):
    hana = arrive("h.weiss").sign_in()
    hana.visit(page)
    hana.follow("Changes")
    hana.sees("Doubtful", "Undone", "I now live in Vienna.")
    assert hana.main.locator(".chain").first.locator("time").all_inner_texts() == [
        "1 Mar 2024",
        "1 Jun 2024",
        "10 Feb 2025",
    ]
    picture(hana, "changes")
