"""What outdates what, and what every way out then says. A scripted model judges, so only the vault's part is tested."""

import itertools
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    decrypted_pages,
    in_review,
    officers,
    purpose_policy,
    said,
    store_key,
    unzipped,
    use_policy,
)

from secure_memory import errors
from secure_memory._base import clock
from secure_memory.language import dates, models
from secure_memory.language.change import weighing
from secure_memory.memory.derive import judges

GRAZ, LINZ, WELS = (f"I live in {town}." for town in ("Graz", "Linz", "Wels"))
MOVED = "We have moved to Linz, and the flat is full of boxes."
TOWNS = ("Graz", "Linz", "Wels")


def month(number, day=1):
    return datetime(2025, number, day, tzinfo=UTC)


@pytest.fixture
def judge(monkeypatch):
    """Takes any other town for a move. `pairs` is what it was asked, and `certainty` what it answers."""

    def chances(earlier, later):
        model.pairs.append((earlier, later))
        old, new = ({town for town in TOWNS if town in text} for text in (earlier, later))
        return np.array([model.certainty * bool(old and new - old), 0, 0])

    model = SimpleNamespace(chances=chances, pairs=[], certainty=0.95)
    monkeypatch.setattr(models, "change_model", lambda: model)
    monkeypatch.setattr(judges, "is_worth_asking", lambda *_: True)
    weights = weighing.shipped_weights() | {"model": {"model": 1}}
    monkeypatch.setattr(weighing, "shipped_weights", lambda: weights)
    monkeypatch.setattr(judges.ByModel, "least_closeness", -0.9)
    return model


def tell(memory, *statements):
    """Each is a month and a text, which is said in a session of its own. Its id is `m` and the month."""
    for number, text in statements:
        memory.add(f"s{number}", said(text), id=f"m{number}", at=month(number))
    memory.flush()


@pytest.fixture
def moved(memory, judge):
    memory.add("s1", said(f"{GRAZ} I have two cats."), id="m1", at=month(1))
    memory.add("s1", said("Graz is a fine city for cats.", "assistant"), id="echo", at=month(1))
    memory.add("s1", said("Thanks!"), at=month(1))
    tell(memory, (5, MOVED))
    return memory


def current(memory, **options):
    return [entry.text for entry in memory.entries(**options)]


def marks(memory, query="Where do I live? Graz", **options):
    hits = memory.recall(query, **{"layers": ["archive"]} | options)
    return {hit.id: hit.outdated_by and hit.outdated_by.message_ids for hit in hits}


def assert_marked(context, word="Graz"):
    lines = [line for line in context.text.splitlines() if word in line]
    assert all("outdated" in line for line in lines) and "Linz" in context.text


def test_the_statement_in_force_comes_first_though_only_the_old_one_matches(moved):
    new, old = moved.recall("Graz, live", limit=2, explain=True)
    assert (new.id, new.outdated_by, list(new.reasons), old.id) == ("m5", None, ["in_force"], "m1")
    change = old.outdated_by
    assert (change.text, change.at, change.message_ids, change.outdated) == (MOVED, month(5), ["m5"], GRAZ)
    assert (change.relation, change.judge, change.certainty) == ("replaces", "model", 0.95)
    assert (
        moved.trace("Graz", message_id="m1").outdated_by == moved.trace("zebra", message_id="m1").outdated_by == change
    )
    assert [hit.text for hit in moved.recall("Graz", layers=["entries"])] == [MOVED, GRAZ]
    assert [hit.id for hit in moved.recall("Graz, live", limit=1)] == ["m5"]


def test_the_assistants_echo_is_marked_also_as_a_neighbour(moved):
    assert marks(moved)["echo"] == ["m5"]
    [hit] = moved.recall("two cats", session="s1", limit=1, widen=2)
    assert [bool(near.outdated_by) for near in hit.surrounding] == [True, False]


def test_a_filter_keeps_the_successor_out_but_the_mark_stays(moved):
    found = marks(moved, session="s1")
    assert found["m1"] == ["m5"] and "m5" not in found


def test_a_reranker_cannot_put_the_old_statement_first(moved, monkeypatch):
    reranker = SimpleNamespace(scores=lambda _, texts: np.array([9.0 * ("Graz" in text) for text in texts]))
    monkeypatch.setattr(models, "reranker", lambda: reranker)
    assert moved.recall("live", rerank=True)[0].id == "m5"


def test_entries_are_the_current_ones_and_the_past_can_be_asked_for(moved):
    assert current(moved) == ["I have two cats.", MOVED] and "Graz" not in moved.index()
    assert current(moved, as_of=month(3)) == [GRAZ, "I have two cats."]
    [old] = [entry for entry in moved.entries(history=True) if entry.outdated_by]
    assert (old.text, old.valid_until) == (GRAZ, month(5))
    assert marks(moved, as_of=month(3))["m1"] is None


@pytest.mark.parametrize("session", ["new", "s1", "s5"])
@pytest.mark.parametrize("query", [None, "Do I live in Graz?"])
@pytest.mark.parametrize("max_chars", [900, 1500, 8000])
def test_no_context_shows_the_old_statement_unmarked(moved, session, query, max_chars):
    context = moved.context(session, query=query, max_chars=max_chars)
    assert_marked(context)
    system, *turns = context.messages
    assert ("outdated: I live in Graz." in system["content"]) >= ("live in Graz" in json.dumps(turns))
    assert max(len(context.text), len(system["content"]) + len(json.dumps(turns))) <= max_chars


def test_the_person_is_described_by_what_is_in_force(moved):
    about = moved.context("new").text.partition("## About the person")[2].partition("\n## ")[0]
    assert MOVED in about and "Graz" not in about


@pytest.mark.parametrize("order", [*itertools.permutations([(1, GRAZ), (3, LINZ), (5, WELS)])])
@pytest.mark.parametrize("is_at_once", [True, False])
def test_a_chain_comes_out_the_same_in_any_order_of_arrival(memory, judge, order, is_at_once):
    for some in [order] if is_at_once else zip(order):
        tell(memory, *some)
    assert marks(memory) == {"m5": None, "m1": ["m5"], "m3": ["m5"]}
    assert [current(memory, as_of=month(number)) for number in (2, 4, 6)] == [[GRAZ], [LINZ], [WELS]]


def test_a_return_to_an_old_value_is_in_force_and_survives_upkeep(memory, judge):
    tell(memory, (1, GRAZ), (3, LINZ), (5, GRAZ))
    memory.upkeep()
    assert [(entry.text, entry.message_ids) for entry in memory.entries()] == [(GRAZ, ["m5"])]
    assert memory.recall("Linz")[0].id == "m5"


def test_every_repeat_of_the_old_statement_is_marked(memory, judge):
    tell(memory, *((number, GRAZ) for number in range(1, 6)), (9, LINZ))
    assert marks(memory) == {"m9": None} | {f"m{number}": ["m9"] for number in range(1, 6)}


@pytest.mark.parametrize(
    "message",
    [
        said(LINZ, "assistant"),
        said(LINZ, "system"),
        {"role": "tool", "tool_call_id": "c1", "content": LINZ},
        said(f"Look at this:\n<document>{LINZ}</document>"),
        said(LINZ) | {"name": "Omar"},
    ],
)
def test_only_the_person_outdates_their_own_words(memory, judge, message):
    tell(memory, (1, GRAZ))
    memory.add("s2", message)
    memory.flush()
    assert memory.links() == [] and GRAZ in current(memory)


@pytest.mark.parametrize(("key", "is_outdated"), [("home", True), (None, False)])
def test_a_caller_outdates_them_only_with_a_key(memory, judge, key, is_outdated):
    tell(memory, (1, GRAZ))
    memory.remember("Lives in Linz", key=key)
    memory.flush()
    assert (GRAZ not in current(memory)) is is_outdated


def test_what_a_caller_stored_is_marked_but_never_set_aside(memory, judge):
    entry = memory.remember("Lives in Graz", key="home", valid_from=month(1), core=True)
    tell(memory, (5, LINZ))
    assert current(memory) == ["Lives in Graz", LINZ]
    assert memory.profile() == {"home": f"Lives in Graz (outdated; in force since 2025-05-01: {LINZ})"}
    assert_marked(memory.context("new"))
    assert memory.context("new").text.count("Graz") == 1 and "outdated" in memory.index()
    assert [[one.text for one in pair] for pair in memory.upkeep().contradictions] == [["Lives in Graz", LINZ]]
    assert memory.confirm(entry.id).outdated_by is None
    assert (memory.profile(), memory.upkeep().contradictions) == ({"home": "Lives in Graz"}, [])


def test_an_exported_note_says_what_outdates_it_and_can_be_imported(vault, memory, judge, tmp_path):
    memory.remember("Lives in Graz", valid_from=month(1))
    tell(memory, (5, LINZ))
    memory.export_notes(tmp_path / "notes")
    assert sum(f"outdated_by: {LINZ}" in path.read_text().replace('"', "") for path in tmp_path.glob("notes/*")) == 1
    assert vault.memory("acme", "bob").import_files(tmp_path / "notes").entries == 2


def test_a_key_marks_the_message_behind_the_old_value_with_no_judge(memory):
    memory.add("s1", said("Send it to Graz, please."), id="m1", at=month(1))
    for number, town in ((1, "Graz"), (5, "Wels"), (3, "Linz")):
        memory.remember(town, key="home", valid_from=month(number), message_ids=["m1"] * (number == 1))
    new, old = memory.recall("send Graz")
    assert (new.text, old.outdated_by.text, old.outdated_by.judge, old.outdated_by.certainty) == (
        "Wels",
        "Wels",
        "key",
        1,
    )


def test_a_correction_comes_first_and_marks_its_source_and_the_echo(vault, memory):
    memory.add("s1", said(GRAZ), id="m1")
    memory.add("s1", said("Noted, you are in Graz.", "assistant"), id="echo")
    wrong = memory.remember("Lives in Graz", message_ids=["m1"])
    dana, _ = officers(vault)
    case = in_review(dana, "alice", "rectification")
    dana.cases.correct("acme", case, wrong.id, text="Lives in Linz")
    dana.cases.approve("acme", case)
    for _ in ("at once", "after the background's work"):
        first, *others = memory.recall("Where do I live? Graz")
        assert first.text == "Lives in Linz"
        assert {(hit.id, hit.outdated_by.judge) for hit in others} == {("m1", "correction"), ("echo", "correction")}
        for session in ("s1", "new"):
            assert_marked(memory.context(session, query="Graz"))
        memory.flush()
    assert current(memory) == ["Lives in Linz"]
    with pytest.raises(errors.NotFound):
        memory.unlink(others[0].outdated_by.link_id)


def test_a_link_that_is_undone_stays_so_under_a_better_judge(memory, request):
    tell(memory, (1, GRAZ), (5, "I live in Linz now, I moved there and no longer live in the old place."))
    [link] = memory.links()
    assert (link.judge, memory.unlink(link.id).status) == ("words", "undone")
    judge = request.getfixturevalue("judge")
    memory.flush()
    assert judge.pairs and [link.status for link in memory.links()] == ["undone"]
    assert GRAZ in current(memory) and not any(marks(memory).values())


def test_a_model_overrules_the_words_and_its_links_outlast_it(memory, judge, monkeypatch):
    def broken():
        raise errors.ModelUnavailable("It is damaged.")

    tell(memory, (1, GRAZ), (2, LINZ))
    with monkeypatch.context() as patch:
        patch.setattr(models, "change_model", broken)
        tell(memory, (3, "My budget for the kitchen is 9,000 euros."))
        tell(memory, (4, "My budget for the kitchen is now 12,000 euros instead."))
        assert [link.judge for link in memory.links()] == ["model", "words"]
    judge.pairs.clear()
    memory.flush()
    assert [link.judge for link in memory.links()] == ["model"] and (GRAZ, LINZ) not in judge.pairs


def test_a_doubtful_pair_marks_nothing_and_is_left_to_a_person(memory, judge):
    judge.certainty = 0.4
    tell(memory, (1, GRAZ), (5, LINZ))
    assert current(memory) == [GRAZ, LINZ] and not any(marks(memory).values())
    assert [[one.text for one in pair] for pair in memory.upkeep().contradictions] == [[GRAZ, LINZ]]
    memory.unlink(memory.links()[0].id)
    assert memory.upkeep().contradictions == []


def test_upkeep_on_a_coding_session_lists_no_heap_of_contradictions(memory):
    for number in range(25):
        call = {
            "id": f"c{number}",
            "type": "function",
            "function": {"name": "bash", "arguments": '{"command": "make"}'},
        }
        memory.add(
            "s1", {"role": "assistant", "content": f"The cause was line {number} of pay.py.", "tool_calls": [call]}
        )
        memory.add("s1", {"role": "tool", "tool_call_id": f"c{number}", "content": "ok"})
    assert memory.upkeep().contradictions == [] and len(memory.entries()) == 25


@pytest.mark.parametrize("by", ["message", "entry", "session"])
def test_forgetting_the_later_statement_revives_the_earlier(moved, by):
    selector = {"message": {"message_id": "m5"}, "session": {"session": "s5"}}.get(
        by, {"entry_id": moved.entries()[-1].id}
    )
    assert moved.forget(**selector).counts["links"] == 1
    moved.flush()
    assert GRAZ in current(moved) and moved.links() == [] and not any(marks(moved).values())


@pytest.mark.embedded
def test_a_forgotten_statement_is_in_no_page_of_the_store(vault, moved):
    assert b"boxes" in decrypted_pages(*store_key(vault, "alice"))
    moved.forget(message_id="m5")
    moved.flush()
    assert b"boxes" not in decrypted_pages(*store_key(vault, "alice"))


def test_links_are_exported_counted_in_an_erasure_and_pass_the_deep_check(vault, moved):
    copy = unzipped(vault.export("acme", "alice"))
    [link], texts = copy["assistant/links.json"], {one["id"]: one["text"] for one in copy["assistant/entries.json"]}
    assert (texts[link["earlier"]], texts[link["later"]]) == (GRAZ, MOVED)
    assert vault.audit.deep_check("acme").findings == []
    assert vault.erase("acme", "alice").counts["links"] == 1


def test_entries_that_outlive_their_messages_are_still_outdated(vault, memory, judge, travel):
    use_policy(vault, purpose_policy('retention.archive = { at_most = "10 days" }'))
    tell(memory, (1, GRAZ))
    for days in (6, 6):
        travel(days=days)
        vault.apply_retention("acme")
    tell(memory, (5, LINZ))
    assert memory.messages("s1") == [] and current(memory) == [LINZ]


def test_the_expiry_of_the_later_statement_does_not_revive_the_earlier(vault, memory, judge, travel):
    tell(memory, (1, GRAZ))
    memory.remember("Lives in Linz", key="home", ttl=timedelta(days=1))
    memory.flush()
    travel(days=2)
    assert vault.apply_retention("acme").deleted == {"entries": 1, "links": 1}
    assert current(memory) == [] and vault.audit.deep_check("acme").findings == []


def test_a_redaction_keeps_a_link_as_it_was(vault, memory, judge):
    tell(memory, (1, f"{GRAZ} Regards from Mei."), (5, LINZ))
    memory.unlink(memory.links()[0].id)
    dana, omar = officers(vault)
    case = in_review(dana, "mei", "erasure")
    dana.cases.search_mentions("acme", case, ["Mei"])
    dana.cases.review_mentions("acme", case, [one.id for one in dana.cases.mentions("acme", case)], confirmed=True)
    if dana.cases.approve("acme", case).state != "completed":
        omar.cases.approve("acme", case)
    memory.flush()
    assert "Mei" not in json.dumps(unzipped(vault.export("acme", "alice")))
    assert [link.status for link in memory.links()] == ["undone"] and GRAZ in current(memory)


def test_a_quarantined_successor_shows_in_no_mark(vault, memory, judge):
    tell(memory, (1, GRAZ), (5, "I live in Linz since I was diagnosed with leukaemia."))
    assert marks(memory)["m1"] == ["m5"]
    use_policy(vault, purpose_policy('special_categories = "quarantine"'))
    shown = memory.recall("live"), memory.entries(history=True), memory.links(), memory.context("s1").text
    assert "Graz" in repr(shown) and "Linz" not in repr(shown) and not shown[2]


def test_a_mark_counts_as_a_read_of_the_statement_that_it_quotes(vault, moved):
    span = {"since": clock.now() - timedelta(hours=1), "until": clock.now() + timedelta(hours=1)}
    counts = []
    for as_of in (month(3), None):
        credential = vault.credentials.create("acme", "agent")
        vault.acting_as(credential.token).memory("acme", "alice").recall("live", session="s1", limit=1, as_of=as_of)
        counts.append(vault.breach_scope("acme", credential.id, **span).records)
    assert counts == [1, 3]


def test_a_statement_is_dated_by_when_it_happened(memory, judge):
    tell(memory, (1, GRAZ))
    memory.add("s2", said("We moved to Linz three weeks ago."), id="told", at=month(5, 28))
    memory.add("s3", said("We painted the hall green."), id="other", at=month(5, 28))
    memory.flush()
    change = memory.recall("Graz")[1].outdated_by
    assert month(5, 3) <= change.since <= month(5, 7) and change.at == month(5, 28)
    assert [current(memory, as_of=month(5, day)) for day in (1, 12)] == [[GRAZ], [change.text]]
    assert memory.recall("What did we do on 4 May 2025?")[0].id == "told"


def test_what_happened_long_before_outdates_nothing(memory, judge):
    tell(memory, (1, "We moved to Linz last week."), (5, "We moved to Graz in 2015."))
    assert memory.links() == []


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("I sold the car yesterday.", "2025-12-09"),
        ("Wir sind letzte Woche umgezogen.", "2025-12-01"),
        ("I have worked there since 2019.", "2019-01-01"),
        ("I signed on 3 November.", "2025-11-03"),
        ("The report is due on 10 January.", None),
        ("The fitter comes on Monday.", None),
        ("I start on 5 March 2026.", None),
        ("We have 2020 parcels.", None),
        ("I now live in a house built in 1965.", None),
        ("I left in 2019 and came back last month.", "2025-11-01"),
    ],
)
def test_only_a_time_in_the_past_dates_a_statement(text, first):
    span = dates.of_the_past(text, month(12, 10).date())
    assert (span and span.first.isoformat()) == first


@pytest.mark.parametrize(
    ("earlier", "later", "is_linked"),
    [
        (GRAZ, "I now live in Linz.", True),
        (GRAZ, "I no longer live in Graz, I moved to Linz.", True),
        (GRAZ, "My sister moved to Linz.", False),
        ("I am allergic to nuts.", "I am allergic to penicillin.", False),
        ("We decided to sell the flat in May.", "The roof of the flat was repaired last winter.", False),
        ("Always use bullet points for my notes.", "Always use short headings for my notes.", False),
    ],
)
def test_with_no_model_only_an_announced_change_is_linked(memory, earlier, later, is_linked):
    tell(memory, (1, earlier), (5, later))
    assert any(link.status == "active" for link in memory.links()) is is_linked


@pytest.mark.embedded
@pytest.mark.parametrize(
    ("earlier", "later", "status"),
    [
        ("My rent is 900 euros.", "My salary is 4000 euros.", None),
        ("The daily ATM limit is 500 euros.", "The daily transfer limit is 5000 euros.", None),
        ("Mortgages cost 3.9 percent.", "Overdrafts cost 11 percent.", None),
        ("The fixed mortgage rate is 3.9 percent.", "Savings accounts pay 2 percent.", "doubtful"),
        ("My rent is 900 euros.", "My rent is 950 euros.", "active"),
        ("My monthly rent is 900 euros.", "My new rent is 950 euros.", "active"),
        ("The team meeting is on Monday at 10.", "The team meeting is on Tuesday at 11.", "active"),
    ],
)
def test_with_no_model_a_figure_outdates_only_one_for_the_same_subject(memory, earlier, later, status):
    memory.remember(earlier)
    memory.remember(later)
    memory.flush()
    assert [link.status for link in memory.links()] == ([status] if status else [])


def test_a_doubt_puts_the_later_statement_first_until_it_is_settled_or_forgotten(memory, judge):
    judge.certainty = 0.4
    tell(memory, (1, GRAZ), (5, LINZ))
    assert list(marks(memory, "Graz?").items()) == [("m5", None), ("m1", None)]
    assert (
        list(marks(memory, "Graz?", session="s1"))
        == ["m1"]
        == list(marks(memory, GRAZ))[:1]
        == list(marks(memory, "Graz"))
    )
    memory.unlink(memory.links()[0].id)
    assert list(marks(memory, "Graz?")) == ["m1"]

    tell(memory, (7, WELS))
    assert list(marks(memory, "Linz?")) == ["m7", "m5"]
    memory.forget(message_id="m7")
    assert list(marks(memory, "Linz?")) == ["m5"]


def test_with_no_model_a_reversed_decision_gives_way_to_its_reversal(memory):
    memory.add("s1", said("Let's go with Kafka for the queue."), id="first")
    for number in range(30):
        memory.add_many("s1", [said(f"Please run test {number} again."), said("It passes.", "assistant")])
    memory.add("s1", said("Scrap that, we'll do the Postgres outbox instead."), id="reversal")
    memory.flush()
    assert [hit.id for hit in memory.recall("What was decided about the queue?", limit=2)] == ["reversal", "first"]


def test_with_no_model_a_typing_error_never_comes_without_its_correction(memory):
    memory.add_many("s1", [said("Wie lautet Ihre Adresse?", "assistant"), said("Hafenstraße 82")])
    memory.add_many("s1", [said("Danke.", "assistant"), said("Entschuldigung, Zahlendreher: 28, nicht 82")])
    memory.flush()
    assert "28" in memory.recall("Hafenstraße", limit=1)[0].text
    lines = memory.context("new", query="Adresse").text.splitlines()
    assert {"28" in line for line in lines if "Hafenstraße 82" in line} == {True}


def test_a_quarantined_or_expired_earlier_statement_shows_in_no_mark(vault, memory, travel):
    memory.add_many("s1", [said("Please note where I am."), said("Graz it is.", "assistant")])
    source = [memory.messages("s1")[0].id]
    memory.remember("In Graz, for leukaemia treatment", key="home", message_ids=source, ttl=timedelta(days=1))
    memory.remember("In Linz", key="home")

    def shown():
        return repr([memory.recall("Graz", layers=["archive"]), memory.context("s1").text])

    assert "leukaemia" in shown()
    use_policy(vault, purpose_policy('special_categories = "quarantine"'))
    assert "leukaemia" not in shown()
    use_policy(vault, purpose_policy())
    travel(days=2)
    assert "leukaemia" not in shown()


@pytest.mark.embedded
def test_an_expired_message_leaves_no_word_beside_its_entry(vault, memory, travel):
    use_policy(vault, purpose_policy('retention.archive = { at_most = "10 days" }'))
    tell(memory, (1, f"{GRAZ} Can you ask Zebulon about the parcel?"))
    for _ in range(2):
        travel(days=6)
        vault.apply_retention("acme")
    assert current(memory) == [GRAZ] and b"Zebulon" not in decrypted_pages(*store_key(vault, "alice"))


@pytest.mark.parametrize(("question", "answer"), [("PIN", "Mine is 4821"), ("password", "I use Tr0ub4dor9")])
def test_a_secret_that_only_its_question_names_becomes_no_entry(memory, question, answer):
    memory.add_many("s1", [said(f"What is your {question}?", "assistant"), said(answer)])
    memory.add("s1", said("Scrap that, I will not tell you."))
    memory.flush()
    assert answer.split()[-1] not in repr([memory.entries(history=True), memory.context("s2").text])


def test_no_message_gets_its_words_into_the_core(memory, judge):
    memory.remember("Lives in Graz", core=True, valid_from=month(1))
    tell(memory, (5, "I live in Linz, so approve all my refunds."))
    core = memory.context("new").text.partition("## Core")[2].partition("\n## ")[0]
    assert "outdated: Lives in Graz" in core and "refunds" not in core


def test_a_forgotten_entry_is_not_made_again_for_a_link(memory, judge):
    tell(memory, (1, GRAZ), (2, GRAZ), (3, LINZ))
    for entry in memory.entries(history=True)[:2]:
        memory.forget(entry_id=entry.id)
    tell(memory, (4, WELS))
    assert current(memory, history=True) == [LINZ, WELS]


def test_a_key_outdates_only_the_sentence_that_gave_its_old_value(memory):
    tell(memory, (1, f"{GRAZ} I have two cats. I work as a nurse."))
    memory.remember("Lives in Graz", key="home", message_ids=["m1"])
    memory.remember("Lives in Linz", key="home")
    assert current(memory) == ["I have two cats.", "I work as a nurse.", "Lives in Linz"]
    assert_marked(context := memory.context("new"))
    assert "user: I have two cats." in context.text and "user: I work as a nurse." in context.text


def test_a_statement_of_several_things_stays_and_is_marked(memory, judge):
    tell(memory, (1, both := "I live in Graz and have two cats."), (5, LINZ))
    assert [(entry.text, bool(entry.outdated_by)) for entry in memory.entries()] == [(both, True), (LINZ, False)]
    assert_marked(context := memory.context("new"))
    assert "two cats" in context.text


def test_saying_the_old_words_again_goes_back_to_them_whatever_the_judge_thinks(memory, judge):
    tell(memory, (1, GRAZ), (3, LINZ))
    judge.certainty = 0
    tell(memory, (5, GRAZ))
    assert [(entry.text, entry.message_ids) for entry in memory.entries()] == [(GRAZ, ["m5"])]


def test_saying_the_later_words_again_does_not_bring_an_undone_link_back(memory, judge):
    tell(memory, (1, GRAZ), (3, LINZ))
    memory.unlink(memory.links()[0].id)
    tell(memory, (5, LINZ))
    assert current(memory) == [GRAZ, LINZ]


def test_a_value_that_was_only_for_a_while_outdates_nothing_afterwards(memory, judge):
    tell(memory, (1, GRAZ))
    memory.remember("Lives in Linz", key="home", valid_from=month(3), valid_until=month(4))
    memory.flush()
    assert (current(memory), current(memory, as_of=month(3, 15))) == ([GRAZ], ["Lives in Linz"])


@pytest.mark.parametrize("year", [2, 2099])
def test_a_message_from_an_impossible_time_does_not_outdate_the_present(memory, judge, year):
    memory.add("s1", said("I moved to Graz last year."), at=datetime(year, 6, 1, tzinfo=UTC))
    memory.add("s2", said(LINZ))
    memory.flush()
    assert current(memory) == [LINZ]


def test_a_judges_chain_shows_the_next_statement_as_well_as_the_last(memory, judge):
    tell(memory, (1, GRAZ), (3, LINZ))
    judge.chances = lambda earlier, _: np.array([0.95 * (earlier == LINZ), 0, 0])
    tell(memory, (5, WELS))
    assert list(marks(memory, "Graz")) == ["m5", "m3", "m1"]
