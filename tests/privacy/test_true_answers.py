"""What a completed request says has happened, has happened."""

import io
import zipfile
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import decrypted_pages, edit_control, in_review, officers, restored, said, store_key, texts, unzipped

from secure_memory import errors
from secure_memory._base import clock

PASSAGES = [
    "My neighbour Tobias Brandt was fired from {} in Erlangen.",
    "Tobias Brandt was arrested on Dec. 3 for fraud at {}.",
    "Tobias Brandt lives at Ringstr. 14 beside {}.",
    "Tobias Brandt has the account Kto. 4471 at {}.",
    "We decided that Tobias Brandt, who has been on leave since the spring, is\nmoving to {} for good.",
    "I work with Tobias Brandt, and I prefer that we meet at {}.",
]


def as_message(memory, text, word):
    memory.add("s1", said(text))


def as_speaker(memory, text, word):
    memory.add("s1", said(f"I prefer to work at {word}. We decided on that.") | {"name": "Tobias Brandt"})


def as_entry(memory, text, word):
    memory.remember(
        text, key=f"news_{word.lower()}", entities=[word], rationale=f"Heard at {word}.", metadata={"at": word}
    )


def as_superseded_entry(memory, text, word):
    memory.remember(text, key="topic", entities=[word], message_ids=[memory.add("s1", said("Hello."))])
    memory.remember("That is over.", key="topic")


def as_entry_without_the_name(memory, text, word):
    memory.remember(f"Someone has to do with {word}.", message_ids=[memory.add("s1", said(text))])


def as_anchor(memory, text, word):
    memory.pin("s1", text, evidence=f"Ask {word}.")


WAYS = [as_message, as_speaker, as_entry, as_superseded_entry, as_entry_without_the_name, as_anchor]


def test_a_word_of_a_withheld_or_redacted_passage_is_in_no_byte_of_the_copy_or_the_store(vault):
    numbers = iter(range(1000))

    @settings(max_examples=12)
    @given(st.sampled_from(PASSAGES), st.sampled_from(["{}", "I have two cats. {}", "{} I have two cats."]))
    @example(PASSAGES[4], "{}")
    def check(passage, frame):
        user = f"user-{next(numbers)}"
        memory, words = vault.memory("acme", user), [f"Zorv{letter}thix" for letter in "aeiouy"]
        memory.add("s1", said("My own bank is Sparkasse."))
        for store, word in zip(WAYS, words, strict=True):
            store(memory, frame.format(passage.format(word)), word)
        memory.flush()
        access = in_review(vault, user, "access")
        vault.cases.approve("acme", access)
        assert all(word in str(unzipped(vault.cases.export("acme", access))) for word in words)
        vault.cases.withhold("acme", access, ["Tobias"])
        with zipfile.ZipFile(io.BytesIO(vault.cases.export("acme", access))) as copy:
            held = b"".join(map(copy.read, copy.namelist())).lower()
        assert [word for word in words if word.lower().encode() in held] == []
        assert b"sparkasse" in held and (b"two cats" in held) == (frame != "{}")

        erasure = in_review(vault, "tobias", "erasure")
        vault.cases.search_mentions("acme", erasure, ["Tobias"])
        found = [mention.id for mention in vault.cases.mentions("acme", erasure)]
        vault.cases.review_mentions("acme", erasure, found, confirmed=True)
        assert vault.cases.approve("acme", erasure).state == "completed"
        memory.flush()
        shown = str([memory.context("s1"), memory.entries(history=True), unzipped(vault.export("acme", user))]).lower()
        assert [word for word in words if word.lower() in shown or memory.recall(word)] == []
        assert "sparkasse" in shown and ("two cats" in shown) == (frame != "{}")
        if "database" not in vault.site:
            assert b"zorv" not in decrypted_pages(*store_key(vault, user)).lower()

    check()


def test_a_speakers_passages_are_their_messages(vault, memory):
    as_speaker(memory, "", "Siemens")
    case = in_review(vault, "tobias", "access")
    vault.cases.search_mentions("acme", case, ["Tobias"])
    assert vault.cases.mentions("acme", case)[0].passages == [
        "Tobias Brandt: I prefer to work at Siemens. We decided on that."
    ]


@pytest.mark.parametrize("names_its_revision", [True, False])
def test_an_approval_fails_if_the_verdicts_changed_after_the_plan_was_read(vault, memory, names_its_revision):
    memory.add_many("s1", [said("Bob called."), said("Bob left.")])
    dana, omar = officers(vault)
    case = in_review(dana, "bob", "erasure")
    dana.cases.search_mentions("acme", case, ["Bob"])
    first, second = (mention.id for mention in dana.cases.mentions("acme", case))
    dana.cases.review_mentions("acme", case, [first], confirmed=True)
    dana.cases.review_mentions("acme", case, [second], confirmed=False)
    plan = omar.cases.plan("acme", case)
    dana.cases.review_mentions("acme", case, [second], confirmed=True)
    with pytest.raises(errors.IllegalState, match="changed since you read"):
        omar.cases.approve("acme", case, revision=plan.revision if names_its_revision else None)
    assert (plan.mentions_to_redact, texts(memory)) == (1, ["Bob called.", "Bob left."])
    plan = omar.cases.plan("acme", case)
    assert omar.cases.approve("acme", case, revision=plan.revision if names_its_revision else None).state == "completed"


def test_asking_to_lift_a_hold_never_lifts_it(vault):
    vault.policies.set("acme", "gdpr")
    dana, omar = officers(vault)
    hold = dana.holds.place("acme", "alice", reason="A dispute.", confirm_unknown=True)
    assert dana.holds.lift("acme", hold.id, only_ask=True).is_in_force
    with pytest.raises(errors.IllegalState):
        omar.holds.lift("acme", hold.id, only_ask=True)
    assert not omar.holds.lift("acme", hold.id).is_in_force


def test_a_correction_that_was_overtaken_is_reported_and_can_be_planned_again(vault, memory):
    home, pet = memory.remember("Lives in Gratz", key="home"), memory.remember("Has a kat")
    case = in_review(vault, "alice", "rectification")
    for entry, text in ((home, "Lives in Graz"), (pet, "Has a cat")):
        vault.cases.correct("acme", case, entry.id, text=text)
    again = memory.remember("Lives in Gratz, Austria", key="home")
    with pytest.raises(errors.IllegalState, match="Not made: 1 correction"):
        vault.cases.approve("acme", case)
    assert vault.cases.get("acme", case).state == "in_review"
    vault.cases.correct("acme", case, again.id, text="Lives in Graz")
    assert vault.cases.approve("acme", case).state == "completed"
    assert [entry.text for entry in memory.entries()] == ["Has a cat", "Lives in Graz"]


def test_under_quarantine_an_explicit_write_is_refused_and_the_old_value_stays(vault, memory):
    vault.policies.set("acme", "gdpr")
    old, case = memory.remember("Feels fine", key="health"), in_review(vault, "alice", "rectification")
    for write in (
        lambda text: memory.remember(text, key="health"),
        lambda text: memory.remember(text, core=True),
        lambda text: memory.correct(old.id, text),
        lambda text: vault.cases.correct("acme", case, old.id, text=text),
    ):
        with pytest.raises(errors.SpecialCategoryRefused):
            write("I was diagnosed with diabetes.")
    assert [entry.text for entry in memory.entries()] == ["Feels fine"]


def test_no_erasure_overtakes_an_approved_copy_and_no_release_lacks_one(vault, memory):
    memory.add("s1", said("I live in Graz."))
    access, erasure = (in_review(vault, "alice", kind) for kind in ("access", "erasure"))
    vault.cases.approve("acme", access)
    assert vault.cases.plan("acme", erasure).copies_due == [access]
    for refused in (
        lambda: vault.cases.approve("acme", erasure),
        lambda: vault.erase("acme", "alice"),
        lambda: vault.cases.release("acme", access, note="By post."),
    ):
        with pytest.raises(errors.IllegalState, match="copy"):
            refused()
    vault.cases.export("acme", access)
    vault.cases.withhold("acme", access, ["Bob"])
    with pytest.raises(errors.IllegalState, match="copy"):
        vault.cases.release("acme", access, note="By post.")
    assert "Graz" in str(unzipped(vault.cases.export("acme", access)))
    assert vault.cases.approve("acme", erasure).state == vault.cases.release("acme", access, note="By post.").state


def test_breach_scope_has_listings_writes_and_local_access_and_names_its_gaps(vault, memory):
    memory.add("s1", said("Hello."))
    stolen, span = vault.credentials.create("acme", "agent"), {"since": clock.now() - timedelta(1)}
    thief, span["until"] = vault.acting_as(stolen.token), clock.now() + timedelta(1)
    thief.memory("acme", "alice").sessions()
    thief.memory("acme", "bob").add("s1", said("Planted."))
    # The purge that follows is the vault's own work, and no operator's.
    other = vault.acting_as(vault.credentials.create("acme", "agent").token).memory("acme", "carol")
    other.forget(message_id=other.add("s1", said("Never mind.")))
    scope = vault.breach_scope("acme", stolen.id, **span)
    assert (scope.records_by_user, scope.writes_by_user, scope.gaps) == ({"alice": 0}, {"bob": 1}, [])
    local = vault.breach_scope("acme", "local", **span)
    assert local.writes_by_user == {"alice": 1} and "keyring" in local.gaps[0]

    vault.backups.create(vault.path.parent / "backup")
    with restored(vault, "backup")[0] as again:
        assert ["restore" in gap for gap in again.breach_scope("acme", stolen.id, **span).gaps] == [True]


@pytest.mark.parametrize(
    ("statement", "parameters", "gap"),
    [
        ("UPDATE events SET line = ? WHERE seq = 1", [b"garbled"], "edited"),
        ("DELETE FROM events WHERE seq = 1", [], "Event 1 of the audit log is missing"),
        ("DELETE FROM events WHERE seq = (SELECT max(seq) FROM events)", [], "rolled back"),
    ],
)
def test_breach_scope_over_a_damaged_log_says_so(vault, memory, statement, parameters, gap):
    stolen = vault.credentials.create("acme", "agent")
    for _ in range(6):
        vault.acting_as(stolen.token).memory("acme", "alice").add("s1", said("Hello."))
    vault.audit.checkpoint("acme")
    edit_control(vault, statement, *parameters)
    scope = vault.breach_scope("acme", stolen.id, since=clock.now() - timedelta(1), until=clock.now() + timedelta(1))
    assert gap in " ".join(scope.gaps)


def test_a_case_can_be_extended_until_its_day_ends_where_it_was_received(vault, monkeypatch):
    pacific = timezone(timedelta(hours=-8))
    received = clock.now().astimezone(pacific).replace(hour=23) - timedelta(days=1)
    first, second = (vault.cases.open("acme", "alice", "access", received_at=received) for _ in range(2))
    monkeypatch.setattr(clock, "now", lambda: (first.due_at - timedelta(hours=3)).astimezone(UTC))
    assert vault.cases.extend("acme", first.id, reason="Complex.").is_extended
    monkeypatch.setattr(clock, "now", lambda: (second.due_at + timedelta(hours=2)).astimezone(UTC))
    with pytest.raises(errors.IllegalState, match="overdue"):
        vault.cases.extend("acme", second.id, reason="Complex.")


@pytest.mark.parametrize(("kind", "days"), [("restriction", 21), ("objection", 21), ("erasure", 45)])
def test_deadlines_are_per_kind(vault, kind, days):
    vault.policies.set("acme", "ccpa")
    today = datetime.now(UTC)
    case = vault.cases.open("acme", "alice", kind, received_at=today - timedelta(days=today.weekday()))
    assert (case.due_at - case.received_at).days == days
    if kind == "erasure":
        assert vault.cases.extend("acme", case.id, reason="Complex.").is_extended
    else:
        with pytest.raises(errors.IllegalState, match="no extension"):
            vault.cases.extend("acme", case.id, reason="Complex.")
    assert "objection are answered within 15 business days" in vault.policies.explain("acme")
