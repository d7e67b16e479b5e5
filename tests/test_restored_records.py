"""Tombstones, holds and cases that are newer than the backup which a restore goes back to."""

from datetime import timedelta

import pytest
from support import (
    TWO_PURPOSES,
    in_review,
    keyring_copy,
    officers,
    readable_in,
    restored,
    said,
    store_files,
    texts,
    unzipped,
    use_policy,
)

from secure_memory import errors


@pytest.mark.parametrize(("purpose", "has_sales"), [(None, True), ("sales", True), ("sales", False)])
def test_a_later_tombstone_is_laid_again(vault, tmp_path, travel, purpose, has_sales):
    use_policy(vault, TWO_PURPOSES + '[erasure]\ntombstone = "30 days"')
    vault.memory("acme", "alice").add("s1", said("support"))
    vault.backups.create(tmp_path / "old")
    vault.memory("acme", "alice", purpose="sales").add_many("s1", [said("sales")] * has_sales)
    vault.keys.rotate("acme")
    vault.erase("acme", "alice", purpose=purpose)
    with restored(vault, "old")[0] as again:
        with pytest.raises(errors.Erased):
            again.memory("acme", "alice", purpose="sales").add("s1", said("late"))
        assert texts(again.memory("acme", "alice")) == (["support"] if purpose else [])
        assert len(unzipped(again.export("acme", "alice"))["about.json"]["tombstones"]) == 1
        travel(days=30)
        assert again.apply_retention("acme").records == 1
        with restored(again, "old", "third")[0] as third:
            assert third.memory("acme", "alice", purpose="sales").add("s1", said("afresh"))
            assert third.audit.deep_check("acme").passed


def test_holds_and_restrictions_are_rebuilt_or_named_and_the_ledger_has_none_of_their_words(vault, memory, tmp_path):
    memory.add("s1", said("known"))
    vault.backups.create(tmp_path / "old")
    users = ("alice", "newcomer")
    holds = [vault.holds.place("acme", user, reason="Zorvathine.").id for user in users]
    cases = [vault.cases.approve("acme", in_review(vault, user, "objection", note="Zorvathine.")).id for user in users]
    erasure = in_review(vault, "alice", "erasure")
    vault.cases.search_mentions("acme", erasure, ["Zorvathine"])
    vault.cases.approve("acme", erasure)
    assert readable_in(keyring_copy(vault), "Zorvathine", "Passport", *users) == []
    again, report = restored(vault, "old")
    with again:
        assert (report.unmatched_holds, report.unmatched_restrictions) == (holds[1:], cases[1:])
        assert [hold.user for hold in again.holds.list("acme")] == ["alice", None]
        rebuilt = {(case.id, case.user, case.state) for case in again.cases.list("acme")}
        assert rebuilt == {(cases[0], "alice", "completed"), (erasure, "alice", "approved")}


def test_a_hold_keeps_to_its_person_when_their_last_store_goes(vault, tmp_path):
    use_policy(vault, TWO_PURPOSES)
    vault.memory("acme", "alice").add("s1", said("support"))
    vault.backups.create(tmp_path / "old")
    vault.holds.place("acme", "alice", reason="A suit.", purpose="sales")
    vault.erase("acme", "alice", purpose="support")
    with restored(vault, "old")[0] as again:
        again.memory("acme", "alice", purpose="sales").add("s1", said("sales"))
        with pytest.raises(errors.OnHold):
            again.erase("acme", "alice")


def test_a_waiting_erasure_still_finishes(vault, tmp_path, travel):
    vault.policies.set("acme", "eu-bank")
    vault.memory("acme", "alice", purpose="orders").add("s1", said("ok"))
    vault.backups.create(tmp_path / "old")
    dana, omar = officers(vault)
    case = omar.cases.approve("acme", in_review(dana, "alice", "erasure")).id
    with restored(vault, "old")[0] as again:
        assert again.cases.resume("acme", case).state == "partly_completed"
        travel(days=5 * 366)
        again.run_scheduled()
        assert (again.cases.get("acme", case).state, store_files(again)) == ("completed", [])
        assert again.holds.restrictions("acme") == []


def test_an_access_case_is_open_again_and_keeps_its_data_until_it_ends(vault, memory, tmp_path, travel):
    memory.remember("Away today.", ttl=timedelta(days=1))
    vault.backups.create(tmp_path / "old")
    case = vault.cases.open("acme", "alice", "access")
    vault.cases.open("acme", "newcomer", "access")
    travel(days=2)
    with restored(vault, "old")[0] as again:
        assert list(again._authority.standing.marks) == [case.id]
        [rebuilt] = again.cases.list("acme", include_closed=False)
        assert (rebuilt.id, rebuilt.due_at, again.apply_retention("acme").deleted) == (case.id, case.due_at, {})
        again.cases.withdraw("acme", case.id, note="By letter.")
        assert again.apply_retention("acme").deleted == {"entries": 1}


def test_a_freeze_follows_its_case_back_and_forth(vault, memory, tmp_path, travel):
    memory.remember("Away today.", ttl=timedelta(days=1))
    case = vault.cases.open("acme", "alice", "access")
    vault.backups.create(tmp_path / "open")
    vault.cases.withdraw("acme", case.id, note="By letter.")
    vault.backups.create(tmp_path / "closed")
    travel(days=2)
    with restored(vault, "open")[0] as again:
        assert again.apply_retention("acme").spared_stores == 1
        with restored(again, "closed", "third")[0] as third:
            assert unzipped(third.export("acme", "alice"))["about.json"]["stores"][0]["counts"]["entries"] == 0
