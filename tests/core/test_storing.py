"""An operation that may only store returns nothing that was stored before."""

from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import in_review, officers, purpose_policy, said, use_policy

from secure_memory import errors
from secure_memory._base import clock

EARLIER, THEN = "zorvathine", datetime(2031, 5, 6, tzinfo=UTC)
_users = count()
WORDS, KINDS = st.sampled_from(["Call the bank", "Be brief"]), st.sampled_from(["rule", "todo", "progress"])
CALLS = st.one_of(
    st.tuples(st.just("pin"), WORDS, KINDS, st.sampled_from([None, 0, 1, 4])),
    st.tuples(
        st.sampled_from(["add", "add_many", "remember", "preserve", "recover", "flush"]), WORDS, KINDS, st.none()
    ),
)


def stocked(memory):
    pinned = [
        memory.pin("s1", text, kind=kind, evidence=EARLIER, verify=EARLIER)
        for text in ("Call the bank", "Be brief")
        for kind in ("rule", "todo", "progress")
    ]
    memory.finish(pinned[1].id)
    memory.add("s1", said("Call the bank") | {"note": EARLIER}, id="m1")
    memory.remember(EARLIER, key="home", valid_from=THEN, metadata={"note": EARLIER})
    return pinned


def result_of(memory, pinned, name, text, kind, supersedes):
    calls = {
        "pin": lambda: memory.pin("s1", text, kind=kind, supersedes=supersedes and pinned[supersedes].id),
        "add": lambda: memory.add("s1", said(text), id="m1"),
        "add_many": lambda: memory.add_many("s1", [said(text)]),
        "remember": lambda: memory.remember(text, key="home", message_ids=["m1"]),
        "preserve": lambda: memory.preserve("s1", [said(text)]),
        "recover": lambda: memory.recover("s1", text),
        "flush": memory.flush,
    }
    try:
        return repr(calls[name]())
    except errors.VaultError as error:
        return str(error)


@pytest.mark.parametrize("barrier", ["restriction", "readers"])
def test_whoever_may_not_read_learns_nothing_by_storing(vault, barrier):
    use_policy(vault, purpose_policy(*['readers = ["someone-else"]'] * (barrier == "readers")))
    agent = vault.acting_as(vault.credentials.create("acme", "agent", label="writer").token)
    officer = officers(vault)[0]

    @settings(max_examples=15)
    @given(st.lists(CALLS, min_size=4, max_size=8))
    def check(calls):
        user = f"user{next(_users)}"
        pinned = stocked(vault.memory("acme", user))
        if barrier == "restriction":
            officer.cases.approve("acme", in_review(officer, user, "restriction"))
        stored_before = [EARLIER, repr(THEN), "'done'", *(repr(anchor.stored_at) for anchor in pinned)]
        for call in calls:
            shown = result_of(agent.memory("acme", user), pinned, *call)
            assert [value for value in stored_before if value in shown] == []

    check()


def test_what_a_write_shows_to_a_reader_counts_as_read(vault, memory):
    pinned, credential = stocked(memory), vault.credentials.create("acme", "agent")
    agents = vault.acting_as(credential.token).memory("acme", "alice")
    again = agents.pin("s1", "Call the bank", kind="todo")
    assert (again.id, again.status, again.evidence) == (pinned[1].id, "done", None)
    assert agents.remember("Lives in Linz", key="home").valid_until == THEN
    span = {"since": clock.now() - timedelta(hours=1), "until": clock.now() + timedelta(hours=1)}
    assert vault.breach_scope("acme", credential.id, **span).records_by_user == {"alice": 2}
