import json
from datetime import datetime, timedelta

import pytest
from support import (
    TWO_PURPOSES,
    decrypted_pages,
    edit_control,
    in_review,
    officers,
    readable_in,
    reopen,
    restored,
    said,
    store_files,
    store_key,
    texts,
    unzipped,
    use_policy,
    verified_events,
)

from secure_memory import errors
from secure_memory._base import clock
from secure_memory._core.deletion import erasure
from secure_memory.privacy.export import package


@pytest.fixture
def gdpr(vault):
    vault.policies.set("acme", "gdpr")
    return officers(vault)


def test_deadlines_follow_the_calendar_and_extend_once(vault, gdpr, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: datetime.fromisoformat("2027-02-10T12:00Z"))
    cases = vault.cases
    late = cases.open("acme", "alice", "access", received_at=datetime.fromisoformat("2027-02-01T00:30+02:00"))
    early = cases.open("acme", "bob", "access", received_at=datetime.fromisoformat("2027-01-31T09:00Z"))
    overdue = cases.open("acme", "carol", "access", received_at=datetime.fromisoformat("2026-12-01T09:00Z"))
    assert [f"{case.due_at:%F}" for case in cases.list("acme")] == ["2027-01-01", "2027-02-28", "2027-03-01"]
    assert f"{cases.extend('acme', early.id, reason='Complex.').due_at:%F}" == "2027-04-30"
    for case in (early, overdue):
        with pytest.raises(errors.IllegalState):
            cases.extend("acme", case.id, reason="Again.")
    assert cases.request_identity("acme", late.id, note="Asked by post.").due_at == late.due_at
    with pytest.raises(errors.InvalidInput):
        cases.open("acme", "alice", "access", received_at=datetime.fromisoformat("2027-03-01T00:00Z"))


def test_an_erasure_takes_two_people_and_refusals_are_logged(vault, memory, gdpr):
    dana, omar = gdpr
    memory.add("s1", said("hello"))
    for caller in (vault, dana):
        with pytest.raises(errors.ApprovalRequired):
            caller.erase("acme", "alice")
    case = dana.cases.open("acme", "alice", "erasure").id
    with pytest.raises(errors.IllegalState):
        omar.cases.approve("acme", case)
    dana.cases.confirm_identity("acme", case, method="Passport shown.")
    with pytest.raises(errors.ApprovalRequired):
        dana.cases.approve("acme", case)
    with pytest.raises(errors.IllegalState):
        dana.cases.resume("acme", case)
    [planned] = omar.cases.plan("acme", case).stores
    assert (planned.erase, planned.retain, texts(memory)) == ({"archive": 1}, {}, ["hello"])

    done = omar.cases.approve("acme", case)

    assert (done.state, done.is_open, store_files(vault)) == ("completed", False, [])
    assert [step.by for step in done.history if step.step in ("opened", "approved")] == ["dana", "omar"]
    [receipt] = [omar.receipts.get("acme", found) for found in done.receipts]
    assert receipt.production and any("Records of requests" in line for line in receipt.kept)
    refusals = [event["outcome"] for event in verified_events(vault) if event["action"] == "case.approved"]
    assert refusals == ["illegal_state", "approval_required", "ok"]
    assert texts(vault.memory("acme", "alice")) == []


@pytest.mark.parametrize("user", ["nobody", "%", "*", "al%"])
def test_an_unknown_person_gets_a_recorded_nothing_held(vault, memory, user):
    memory.add("s1", said("hello"))
    access, erasure = (
        vault.cases.approve("acme", in_review(vault, user, kind), confirm_unknown=True)
        for kind in ("access", "erasure")
    )
    assert (access.outcome, erasure.outcome, erasure.state) == ("Nothing held.", "Nothing held.", "completed")
    assert unzipped(vault.cases.export("acme", access.id))["about.json"]["stores"] == []
    assert (len(store_files(vault)), texts(memory)) == (1, ["hello"])


def test_a_case_is_sealed_survives_restart_and_rotation_and_dies_at_its_own_expiry(vault, tmp_path, travel):
    case = vault.cases.open("acme", "canary-user", "access", note="canary-note").id
    vault.keys.rotate("acme")
    vault.keys.retire("acme", without_backup=True)
    vault.create_tenant("other")
    vault.close()
    assert readable_in(tmp_path, "canary") == []
    with reopen(vault) as again:
        with pytest.raises(errors.NotFound):
            again.cases.get("other", case)
        travel(days=2000)
        again.confirm_time()
        assert again.apply_retention("acme").records == 0
        assert again.cases.withdraw("acme", case, note="By phone.").history[0].note == "canary-note"
        travel(days=3 * 366)
        again.confirm_time()
        assert (again.apply_retention("acme").records, again.cases.list("acme")) == (1, [])
        assert edit_control(again, "SELECT count(*) FROM sealed_rows WHERE kind = 'dossier'") == [(0,)]


@pytest.mark.parametrize("kind", ["restriction", "objection"])
def test_restricted_data_is_stored_and_never_used_until_lifted_with_a_notice(vault, kind):
    use_policy(vault, TWO_PURPOSES)
    sales, support = (vault.memory("acme", "alice", purpose=purpose) for purpose in ("sales", "support"))
    case = vault.cases.approve("acme", in_review(vault, "alice", kind, purpose="sales"), confirm_unknown=True)
    for _ in range(2):
        for call in (lambda: sales.recall("x"), sales.entries, sales.anchors, sales.sessions, lambda: texts(sales)):
            with pytest.raises(errors.Restricted):
                call()
        sales.add("s1", said("We decided to move the launch to March."))
    with pytest.raises(errors.Restricted):
        sales.forget(message_id="unknown")
    sales.flush()
    held = unzipped(vault.export("acme", "alice"))
    assert (len(held["sales/archive.json"]), held["sales/entries.json"], texts(support)) == (2, [], [])
    with pytest.raises(errors.InvalidInput):
        vault.holds.lift_restriction("acme", case.id, notice=" ")
    vault.holds.lift_restriction("acme", case.id, notice="Letter of 2 May.")
    assert (len(texts(sales)), vault.cases.get("acme", case.id).history[-1].note) == (2, "Letter of 2 May.")


def test_a_rectification_supersedes_the_entry(vault, memory):
    wrong = memory.remember("Lives in Graz", key="home")
    case = in_review(vault, "alice", "rectification")
    with pytest.raises(errors.NotFound):
        vault.cases.correct("acme", case, "unknown", text="Lives in Linz")
    vault.cases.correct("acme", case, wrong.id, text="Lives in Linz")
    assert memory.entries() == [wrong]
    assert vault.cases.approve("acme", case).state == "completed"
    assert [hit.text for hit in memory.recall("lives")] == ["Lives in Linz"]
    assert [entry.status for entry in memory.entries(key="home", history=True)] == ["corrected", "confirmed"]


def test_a_hold_restricts_at_once_and_the_erasure_finishes_by_itself(vault, memory, gdpr):
    dana, omar = gdpr
    memory.add("s1", said("hello"))
    hold = dana.holds.place("acme", "alice", reason="Litigation.")
    case = in_review(dana, "alice", "erasure")
    assert dana.cases.plan("acme", case).stores[0].basis == "Legal hold"
    waiting = omar.cases.approve("acme", case)
    assert (waiting.state, waiting.receipts, "Legal hold" in waiting.kept[0]) == ("partly_completed", [], True)
    with pytest.raises(errors.Restricted):
        texts(memory)
    with pytest.raises(errors.IllegalState):
        dana.holds.lift_restriction("acme", case, notice="Told.")
    vault.run_scheduled()
    assert dana.cases.get("acme", case).history == waiting.history
    for officer in gdpr:
        officer.holds.lift("acme", hold.id)
    vault.run_scheduled()
    done = dana.cases.get("acme", case)
    assert (done.state, done.kept, len(done.receipts), store_files(vault)) == ("completed", [], 1, [])


def test_a_legal_minimum_keeps_only_what_it_must_and_only_so_long(vault, travel):
    vault.policies.set("acme", "eu-bank")
    dana, omar = officers(vault)
    service, orders = (vault.memory("acme", "alice", purpose=purpose) for purpose in ("service", "orders"))
    service.add("s1", said("hello"))
    orders.add("s1", said("ok"), id="order")
    orders.remember("zorvathine")
    with pytest.raises(errors.MustRetain):
        orders.forget(message_id="order")
    case = in_review(dana, "alice", "erasure")
    [planned] = [store for store in dana.cases.plan("acme", case).stores if store.purpose == "orders"]
    assert (planned.erase, planned.retain, planned.basis) == ({"entries": 1}, {"archive": 1}, "MiFID II Art. 16(7)")
    assert planned.until.year == clock.now().year + 5

    waiting = omar.cases.approve("acme", case)

    receipts = [omar.receipts.get("acme", found) for found in waiting.receipts]
    assert [receipt.scope for receipt in receipts] == ["purpose", "items"]
    assert all("MiFID II" in " ".join(receipt.kept) for receipt in receipts)
    assert b"zorvathine" not in decrypted_pages(*store_key(vault, "alice"))
    travel(days=5 * 365 - 2)
    vault.confirm_time()
    assert vault.cases.resume("acme", case).receipts == waiting.receipts
    travel(days=5)
    vault.run_scheduled()
    assert (vault.cases.get("acme", case).state, store_files(vault)) == ("completed", [])


def test_a_failure_is_recorded_and_retried(vault, memory, monkeypatch):
    def fail(*_, **__):
        raise errors.DiskFull

    memory.add("s1", said("hello"))
    with monkeypatch.context() as patch:
        patch.setattr(erasure, "destroy_stores", fail)
        failed = vault.cases.approve("acme", in_review(vault, "alice", "erasure"))
    assert (failed.state, failed.is_open, failed.history[-1].step) == ("executing", True, "failed")
    assert vault.cases.resume("acme", failed.id).state == "completed"


@pytest.fixture
def gossip(vault):
    vault.memory("acme", "bob").add("s1", said("I am Řehoř Quill."))
    alice = vault.memory("acme", "alice")
    alice.add("s1", said("first"))
    alice.add("s1", said("Lunch was good.\nŘehoř Quill is on leave. See you."), id="about")
    alice.add("s1", said("last"))
    alice.remember("Stands in for REHOR QUILL", key="cover for rehor quill")
    alice.pin("s1", "Be kind. Do not call Řehoř Quill.")
    vault.memory("acme", "carol").add("s1", said("The other Rehor Quill is a painter."))


def reviewed(vault, kind):
    case = in_review(vault, "bob", kind)
    assert vault.cases.search_mentions("acme", case, ["rehor quill"]).stores_searched == 2
    with pytest.raises(errors.IllegalState):
        vault.cases.approve("acme", case)
    for mention in vault.cases.mentions("acme", case):
        vault.cases.review_mentions("acme", case, [mention.id], confirmed="painter" not in mention.passages[0])
    return case


def test_confirmed_mentions_are_redacted_and_a_restore_does_not_bring_them_back(vault, memory, gossip, tmp_path):
    vault.backups.create(tmp_path / "before")
    old_key, case = store_key(vault, "alice")[1], reviewed(vault, "erasure")

    done = vault.cases.approve("acme", case)

    assert done.state == "completed" and done.mentions["dismissed"] == 1
    assert texts(memory) == ["first", "Lunch was good.\n[redacted] See you.", "last"]
    assert (memory.anchors("s1")[0].text, memory.recall("lunch")[0].id) == ("Be kind. [redacted]", "about")
    path, key = store_key(vault, "alice")
    assert key != old_key and b"quill" not in decrypted_pages(path, key).lower()
    assert texts(vault.memory("acme", "carol")) == ["The other Rehor Quill is a painter."]
    assert "(terms: 1, other stores: 2) missed" in " ".join(vault.receipts.get("acme", done.receipts[-1]).kept)
    assert vault.audit.deep_check("acme").passed
    with restored(vault, "before")[0] as again:
        assert texts(again.memory("acme", "alice")) == ["first", "last"]


def test_a_mention_under_someone_elses_hold_waits(vault, memory, gossip):
    hold = vault.holds.place("acme", "alice", reason="Litigation.")
    case = reviewed(vault, "erasure")
    assert vault.cases.approve("acme", case).state == "partly_completed"
    assert "Quill" in texts(memory)[1]
    vault.holds.lift("acme", hold.id)
    assert vault.cases.resume("acme", case).state == "completed"
    assert "Quill" not in texts(memory)[1]


def test_confirmed_mentions_are_disclosed_and_go_with_the_one_who_said_them(vault, gossip):
    case = reviewed(vault, "access")
    with pytest.raises(errors.IllegalState):
        vault.cases.export("acme", case)
    vault.cases.approve("acme", case)
    disclosed = unzipped(vault.cases.export("acme", case))["mentions.json"]
    assert "Řehoř Quill is on leave." in disclosed and not any(
        "painter" in text or "Lunch" in text for text in disclosed
    )
    vault.erase("acme", "alice")
    assert unzipped(vault.cases.export("acme", case))["mentions.json"] == []


@pytest.mark.parametrize("term", ["", "%", "*", ".*", "a"])
def test_a_wildcard_is_no_search_term(vault, term):
    with pytest.raises(errors.InvalidInput):
        vault.cases.search_mentions("acme", in_review(vault, "bob", "erasure"), [term])


def test_breach_scope_counts_what_one_credential_read_between_two_times(vault, travel):
    stolen, other = (vault.credentials.create("acme", "agent") for _ in range(2))
    for user in ("alice", "bob", "carol", "dave"):
        vault.memory("acme", user).add_many("s1", [said("apple"), said("birch")])
    thief = vault.acting_as(stolen.token)
    texts(thief.memory("acme", "dave"))
    travel(hours=1)
    since = clock.now()
    for user in ("alice", "alice", "carol"):
        texts(thief.memory("acme", user))
    thief.memory("acme", "bob").messages("s1", limit=1)
    texts(vault.acting_as(other.token).memory("acme", "dave"))
    with pytest.raises(errors.Forbidden):
        thief.erase("acme", "bob")
    vault.erase("acme", "carol")
    scope = officers(vault)[0].breach_scope("acme", stolen.id, since=since, until=since + timedelta(hours=1))
    assert (scope.people, scope.records, scope.records_by_user) == (2, 3, {"alice": 2, "bob": 1})
    assert (scope.operations, scope.operations_on_erased_people, scope.other_actions) == (
        4,
        1,
        {"erase (forbidden)": 1},
    )


def test_redaction_reaches_tool_arguments_and_keys_and_spares_the_other_persons_entries(vault, memory):
    function = {"name": "mail", "arguments": json.dumps({"body": "Hello,\nŘehoř Quill is away", "to": "ann"})}
    memory.add(
        "s1", {"role": "assistant", "tool_calls": [{"id": "c1", "function": function}], "seen": {"Rehor Quill": 1}}
    )
    memory.add("s1", said("We decided to use Adyen for Atlas. Rehor Quill is away."), id="m1")
    memory.remember("Budget is 40k", message_ids=["m1"])
    memory.remember("Provider is Adyen. Rehor Quill agreed.", message_ids=["m1"])
    memory.flush()
    memory.forget(entry_id=next(entry.id for entry in memory.entries(kind="decision")))
    case = in_review(vault, "bob", "erasure")
    vault.cases.search_mentions("acme", case, ["Rehor Quill"])
    vault.cases.review_mentions(
        "acme", case, [found.id for found in vault.cases.mentions("acme", case)], confirmed=True
    )
    assert vault.cases.approve("acme", case).state == "completed"
    memory.flush()
    assert [(e.text, e.message_ids) for e in memory.entries()] == [
        ("Budget is 40k", ["m1"]),
        ("Provider is Adyen. [redacted]", ["m1"]),
    ]
    arguments = memory.messages("s1")[0].raw["tool_calls"][0]["function"]["arguments"]
    assert json.loads(arguments) == {"body": "Hello,\n[redacted]", "to": "ann"}
    assert b"quill" not in decrypted_pages(*store_key(vault, "alice")).lower()


def test_an_item_that_names_two_people_is_redacted_for_each_of_their_cases(vault, memory):
    both = "Quill is on leave. Marlow is abroad. See you."
    memory.add("s1", said(both))
    memory.remember(both)
    memory.pin("s1", both)
    cases = [in_review(vault, user, "erasure") for user in ("quill", "marlow")]
    for case, term in zip(cases, ("Quill", "Marlow"), strict=True):
        vault.cases.search_mentions("acme", case, [term])
        found = [mention.id for mention in vault.cases.mentions("acme", case)]
        vault.cases.review_mentions("acme", case, found, confirmed=True)

    assert [vault.cases.approve("acme", case).state for case in cases] == ["completed"] * 2

    left = [*texts(memory), *(item.text for item in (*memory.entries(), *memory.anchors("s1")))]
    assert left == ["[redacted] See you."] * 3
    assert vault.audit.deep_check("acme").passed


def test_a_search_follows_an_item_that_another_case_redacts_meanwhile(vault, memory):
    memory.add("s1", said("Quill is on leave. Marlow is abroad. See you."))
    first, second = (in_review(vault, user, "erasure") for user in ("quill", "marlow"))

    def confirm_and_approve(case):
        found = [mention.id for mention in vault.cases.mentions("acme", case)]
        vault.cases.review_mentions("acme", case, found, confirmed=True)
        assert vault.cases.approve("acme", case).state == "completed"

    vault.cases.search_mentions("acme", first, ["Quill"])
    searched = vault.cases.search_mentions("acme", second, ["Marlow"], progress=lambda *_: confirm_and_approve(first))
    assert (searched.mentions, searched.stores_searched) == ({"undecided": 1}, 1)
    confirm_and_approve(second)
    assert texts(memory) == ["[redacted] See you."]


def test_a_copy_is_not_handed_out_if_more_was_withheld_while_it_was_made(vault, memory, monkeypatch):
    memory.add("s1", said("Marlow is abroad."))
    case, export = vault.cases.approve("acme", in_review(vault, "alice", "access")).id, package.export

    def overtaken(*arguments):
        vault.cases.withhold("acme", case, ["Marlow"])
        return export(*arguments)

    monkeypatch.setattr(package, "export", overtaken)
    with pytest.raises(errors.IllegalState):
        vault.cases.export("acme", case)
    assert "Marlow" not in str(unzipped(vault.cases.export("acme", case)))


def test_a_case_that_is_closed_while_it_opens_leaves_no_freeze(vault, memory, travel, monkeypatch):
    memory.remember("Away today.", ttl=timedelta(days=1))
    run = vault._control.run

    def overtaken(*arguments):
        monkeypatch.setattr(vault._control, "run", run)
        case = run(*arguments)
        vault.cases.refuse("acme", case.row.id, reason="A duplicate.")
        return case

    monkeypatch.setattr(vault._control, "run", overtaken)
    vault.cases.open("acme", "alice", "access")
    travel(days=2)
    assert vault.apply_retention("acme").deleted == {"entries": 1}


@pytest.mark.parametrize("waits_for", ["sales", "a mention"])
def test_a_waiting_erasure_leaves_alone_what_the_person_stores_afresh(vault, waits_for):
    use_policy(vault, TWO_PURPOSES)
    for purpose in ("support", "sales"):
        vault.memory("acme", "alice", purpose=purpose).add("s1", said("old"))
    vault.memory("acme", "bob", purpose="sales").add("s1", said("Quill called."))
    hold = vault.holds.place("acme", "alice" if waits_for == "sales" else "bob", reason="A suit.", purpose="sales")
    case = in_review(vault, "alice", "erasure")
    vault.cases.search_mentions("acme", case, ["Quill"])
    vault.cases.review_mentions(
        "acme", case, [found.id for found in vault.cases.mentions("acme", case)], confirmed=True
    )
    vault.cases.approve("acme", case)
    (afresh := vault.memory("acme", "alice")).add("s1", said("new"))
    assert (vault.cases.resume("acme", case).state, texts(afresh)) == ("partly_completed", ["new"])
    if waits_for == "sales":
        with pytest.raises(errors.Restricted):
            texts(vault.memory("acme", "alice", purpose="sales"))
    vault.holds.lift("acme", hold.id)
    assert (vault.cases.resume("acme", case).state, texts(afresh)) == ("completed", ["new"])
    assert (texts(vault.memory("acme", "alice", purpose="sales")), vault.holds.restrictions("acme")) == ([], [])


def test_the_last_pass_of_an_erasure_spares_a_purpose_that_begins_during_it(vault, monkeypatch):
    use_policy(vault, TWO_PURPOSES)
    vault.memory("acme", "alice", purpose="sales").add("s1", said("old"))
    hold = vault.holds.place("acme", "alice", reason="A suit.")
    case, destroy = vault.cases.approve("acme", in_review(vault, "alice", "erasure")).id, erasure.destroy_stores
    vault.holds.lift("acme", hold.id)

    def overtaken(*arguments, **options):
        vault.memory("acme", "alice").add("s1", said("new"), id="m1")
        return destroy(*arguments, **options)

    monkeypatch.setattr(erasure, "destroy_stores", overtaken)
    assert [vault.cases.resume("acme", case).state for _ in range(2)] == ["partly_completed", "completed"]
    assert (texts(vault.memory("acme", "alice")), len(store_files(vault))) == (["new"], 1)


@pytest.mark.embedded
def test_someone_elses_damaged_store_does_not_hold_up_an_erasure(vault, memory, gossip):
    case, (path, _) = reviewed(vault, "erasure"), store_key(vault, "alice")
    vault.close()
    path.unlink()
    with reopen(vault) as again:
        waiting = again.cases.approve("acme", case)
        assert (waiting.state, texts(again.memory("acme", "bob"))) == ("partly_completed", [])
        assert "damaged" in waiting.kept[0]


@pytest.mark.parametrize(("kind", "state"), [("erasure", "completed"), ("access", "awaiting_release")])
def test_a_case_outlives_its_purpose(vault, kind, state):
    case = in_review(vault, "alice", kind, purpose="assistant")
    use_policy(vault, TWO_PURPOSES)
    assert vault.cases.approve("acme", case, confirm_unknown=True).state == state
    assert kind == "erasure" or vault.cases.export("acme", case)


def test_a_damaged_case_is_named_and_stops_nothing_else(vault, memory, tmp_path):
    memory.add("s1", said("hello"))
    damaged, sound = (vault.cases.open("acme", user, "access").id for user in ("alice", "bob"))
    edit_control(vault, "UPDATE sealed_rows SET sealed = substr(sealed, 2) WHERE id = ?", damaged)
    assert [finding.store for finding in vault.audit.deep_check("acme").findings] == [damaged]
    assert [case.id for case in vault.cases.list("acme")] == [sound]
    assert {run.outcome for run in vault.run_scheduled()} == {"ok"}
    hold = vault.holds.place("acme", "alice", reason="A suit.").id
    edit_control(vault, "UPDATE sealed_rows SET sealed = substr(sealed, 2) WHERE id = ?", hold)
    assert [(found.id, found.is_in_force) for found in vault.holds.list("acme")] == [(hold, True)]
    vault.holds.lift("acme", hold)
    vault.backups.create(tmp_path / "backup")
    with restored(vault, "backup")[0] as again:
        assert again.erase("acme", "alice").stores == 1
