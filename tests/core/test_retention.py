from datetime import timedelta

import pytest
from support import (
    TWO_PURPOSES,
    decrypted_pages,
    edit_control,
    in_review,
    officers,
    purpose_policy,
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
from secure_memory._core.control import dossiers
from secure_memory._core.store import file

AGES = purpose_policy('retention.archive = { at_most = "1 month" }', 'retention.entries = { at_most = "1 year" }')


def test_each_layer_follows_its_own_period_counted_from_storage(vault, memory, travel):
    use_policy(vault, AGES)
    memory.add("s1", said("zorvathine"), id="m1", at=vault.keys.status("acme").epoch_since - timedelta(days=900))
    memory.remember("Outlives its message", message_ids=["m1"])
    memory.pin("s1", "Has no period")
    travel(days=27)
    vault.confirm_time()
    assert vault.apply_retention("acme").deleted == {}
    memory.add("s1", said("younger"))
    travel(days=5)
    assert vault.apply_retention("acme").deleted == {"archive": 1}
    assert (texts(memory), [(e.text, e.message_ids) for e in memory.entries()]) == (
        ["younger"],
        [("Outlives its message", [])],
    )
    assert b"zorvathine" not in decrypted_pages(*store_key(vault, "alice"))
    travel(days=366)
    vault.confirm_time()
    assert "retention" in [run.task for run in vault.run_scheduled()]
    assert (texts(memory), memory.entries(), len(memory.anchors("s1"))) == ([], [], 1)
    assert vault.audit.deep_check("acme").passed


def test_an_entry_is_hidden_when_its_ttl_ends_and_deleted_by_the_next_run(vault, memory, travel):
    memory.remember("Door code changes", ttl=timedelta(hours=1))
    assert len(memory.entries()) == 1
    travel(hours=1)
    assert memory.entries(history=True) == memory.recall("door") == []
    assert vault.apply_retention("acme").deleted == {"entries": 1}


@pytest.mark.parametrize("reason", ["hold", "restriction", "access"])
def test_nothing_expires_under_a_hold_a_restriction_or_an_open_access_request(vault, memory, travel, reason):
    use_policy(vault, AGES)
    memory.add("s1", said("old"))
    if reason == "hold":
        mark = vault.holds.place("acme", "alice", reason="Litigation.").id
    else:
        mark = vault.cases.approve("acme", in_review(vault, "alice", reason)).id
    travel(days=60)
    vault.confirm_time()
    assert (vault.apply_retention("acme").deleted, vault.apply_retention("acme").spared_stores) == ({}, 1)
    {
        "hold": lambda: vault.holds.lift("acme", mark),
        "restriction": lambda: vault.holds.lift_restriction("acme", mark, notice="Letter sent."),
        "access": lambda: vault.cases.export("acme", mark) and vault.cases.release("acme", mark, note="Sent."),
    }[reason]()
    assert vault.apply_retention("acme").deleted == {"archive": 1}


def test_a_hold_covers_future_data_outlasts_rotation_and_takes_two_to_lift(vault, memory):
    use_policy(vault, purpose_policy("[approvals]", "lifting_a_hold = 2"))
    dana, omar = officers(vault)
    hold = dana.holds.place("acme", "alice", reason="Litigation.", confirm_unknown=True)
    vault.keys.rotate("acme")
    vault.keys.retire("acme", without_backup=True)
    memory.add("s1", said("hello"), id="m1")
    for call in (lambda: vault.erase("acme", "alice"), lambda: memory.forget(message_id="m1")):
        with pytest.raises(errors.OnHold):
            call()
    assert dana.holds.lift("acme", hold.id).lift_requested_by == "dana"
    danas_other_credential = officers(vault)[0]
    with pytest.raises(errors.ApprovalRequired):
        danas_other_credential.holds.lift("acme", hold.id)
    assert [(found.user, found.reason) for found in omar.holds.list("acme")] == [("alice", "Litigation.")]
    assert not omar.holds.lift("acme", hold.id).is_in_force
    assert vault.erase("acme", "alice").counts["archive"] == 1


@pytest.mark.parametrize("has_newer", [False, True])
def test_a_restore_keeps_holds_and_restrictions_and_runs_retention(vault, tmp_path, travel, has_newer):
    use_policy(vault, AGES)
    for user in ("held", "restricted", "plain"):
        vault.memory("acme", user).add("s1", said("old"))
    vault.backups.create(tmp_path / "old")
    vault.memory("acme", "held").add("s1", said("newer"))
    hold = vault.holds.place("acme", "held", reason="Litigation.")
    vault.cases.approve("acme", in_review(vault, "restricted", "restriction"))
    newer = vault.backups.create(tmp_path / "newer").path if has_newer else None
    travel(days=60)
    vault.confirm_time()
    with restored(vault, "old", keys_from=newer)[0] as again:
        assert texts(again.memory("acme", "plain")) == []
        assert texts(again.memory("acme", "held")) == ["old", "newer"][: 1 + has_newer]
        with pytest.raises(errors.OnHold):
            again.erase("acme", "held")
        with pytest.raises(errors.Restricted):
            texts(again.memory("acme", "restricted"))
        assert [found.id for found in again.holds.list("acme")] == [hold.id]
        assert again.audit.deep_check("acme").passed


def test_a_temporary_memory_is_apart_and_leaves_only_audit_events(vault, memory, travel):
    memory.add("s1", said("lasting"))
    discarded, abandoned = (vault.memory("acme", "alice", temporary=True) for _ in range(2))
    discarded.add("s1", said("fleeting"))
    abandoned.add("s1", said("left behind"))
    assert (texts(memory), texts(discarded)) == (["lasting"], ["fleeting"])
    assert texts(vault.memory("acme", "alice", temporary=True, binding=abandoned.binding)) == ["left behind"]
    assert len(unzipped(vault.export("acme", "alice"))["about.json"]["stores"]) == 3
    discarded.discard()
    travel(days=1)
    for handle in (discarded, abandoned):
        with pytest.raises(errors.Erased):
            texts(handle)
    assert vault.apply_retention("acme").temporary_stores == 1
    assert (len(store_files(vault)), edit_control(vault, "SELECT count(*) FROM envelopes")) == (1, [(1,)])
    assert verified_events(vault) and vault.audit.deep_check("acme").passed
    vault.memory("acme", "alice", temporary=True).add("s1", said("caught by erasure"))
    assert (vault.erase("acme", "alice").stores, store_files(vault)) == (2, [])


def test_a_tombstone_blocks_the_id_until_it_expires_and_the_receipt_lists_it(vault, memory, travel):
    use_policy(vault, purpose_policy("[erasure]", 'tombstone = "30 days"'))
    memory.add("s1", said("hello"))
    assert any("tombstone" in line for line in vault.erase("acme", "alice").kept)
    vault.keys.rotate("acme")
    with pytest.raises(errors.Erased):
        vault.memory("acme", "alice").add("s1", said("late"))
    assert store_files(vault) == []
    travel(days=30)
    assert (vault.apply_retention("acme").records, edit_control(vault, "SELECT count(*) FROM envelopes")) == (1, [(0,)])
    assert vault.memory("acme", "alice").add("s1", said("afresh"))


def test_records_are_opened_outside_commits_and_destroyed_in_batches(vault, travel, monkeypatch):
    use_policy(vault, purpose_policy("[erasure]", 'tombstone = "30 days"'))
    for user in "abcde":
        vault.erase("acme", user, confirm_unknown=True)
        vault.cases.open("acme", user, "objection")
    opened_in_commits, get = [], dossiers.Dossiers.get

    def counting(self, dossier_id):
        opened_in_commits.extend([dossier_id] * (self._sql is vault._control.database._writer))
        return get(self, dossier_id)

    monkeypatch.setattr(dossiers.Dossiers, "get", counting)
    monkeypatch.setattr(dossiers, "_AT_ONCE", 2)
    assert {run.outcome for run in vault.run_scheduled()} == {"ok"}
    assert (len(vault.cases.list("acme")), opened_in_commits) == (5, [])
    travel(days=30)
    assert vault.apply_retention("acme").records == len(opened_in_commits) == 5
    assert [event["action"] for event in verified_events(vault)].count("destroy") == 3


def test_a_dropped_purpose_keeps_its_minimum_and_its_maximum(vault, memory, travel):
    use_policy(
        vault, purpose_policy('retention.archive = { at_least = "1 month", basis = "Law.", at_most = "1 year" }')
    )
    memory.add("s1", said("An order."))
    for _ in range(2):
        use_policy(vault, TWO_PURPOSES)
    for delete in (lambda: vault.erase("acme", "alice"), lambda: vault.remove_tenant("acme")):
        with pytest.raises(errors.MustRetain):
            delete()
    travel(days=370)
    vault.confirm_time()
    assert vault.policies.diff("acme", vault.path.parent / "policy.toml").would_delete == {"archive": 1}
    with reopen(vault) as again:
        assert again.apply_retention("acme").deleted == {"archive": 1}


def test_a_temporary_memory_outlasts_its_period_for_a_new_minimum(vault, travel):
    temporary = vault.memory("acme", "alice", temporary=True)
    temporary.add("s1", said("An order."))
    use_policy(vault, purpose_policy('retention.archive = { at_least = "1 month", basis = "Law." }'))
    with pytest.raises(errors.MustRetain):
        temporary.discard()
    travel(days=2)
    expired = vault.apply_retention("acme")
    assert (expired.temporary_stores, expired.spared_stores) == (0, 1)
    assert "An order." in str(unzipped(vault.export("acme", "alice")))
    travel(days=30)
    assert (vault.apply_retention("acme").temporary_stores, store_files(vault)) == (1, [])


def test_an_expired_entry_does_not_revive_the_one_that_it_superseded(vault, memory, travel):
    memory.remember("Graz", key="home")
    memory.remember("Linz", key="home", ttl=timedelta(days=1))
    travel(days=2)
    assert (vault.apply_retention("acme").deleted, memory.profile()) == ({"entries": 1}, {})


def test_forgetting_a_session_takes_the_entries_that_outlived_its_messages(vault, memory, travel):
    use_policy(vault, AGES)
    memory.add("s1", said("We decided to use Adyen for all card payments."))
    memory.flush()
    travel(days=40)
    vault.confirm_time()
    vault.apply_retention("acme")
    assert (memory.forget(session="s1").counts["entries"], memory.recall("adyen")) == (1, [])


def test_a_minimum_that_comes_into_force_during_a_run_is_kept(vault, memory, travel, monkeypatch):
    use_policy(vault, AGES)
    memory.add("s1", said("An order."))
    travel(days=40)
    vault.confirm_time()
    perform = vault._gate.perform

    def after_a_change_of_policy(*arguments):
        monkeypatch.setattr(vault._gate, "perform", perform)
        use_policy(vault, purpose_policy('retention.archive = { at_least = "5 years", basis = "Law." }'))
        return perform(*arguments)

    monkeypatch.setattr(vault._gate, "perform", after_a_change_of_policy)
    assert (vault.apply_retention("acme").deleted, texts(memory)) == ({}, ["An order."])
    assert "5 years" in vault.policies.explain("acme")


def test_a_store_that_cannot_be_opened_stops_neither_retention_nor_the_backup(vault, memory, travel, monkeypatch):
    use_policy(vault, AGES)
    barred = vault.memory("acme", "bob")
    for handle in (memory, barred):
        handle.add("s1", said("old"))
    travel(days=40)
    vault.confirm_time()
    connect = file._connect

    def refusing(path, key, name):
        if name.id == barred.binding:
            raise PermissionError
        return connect(path, key, name)

    with reopen(vault) as other:
        monkeypatch.setattr(file, "_connect", refusing)
        expired = other.apply_retention("acme")
        assert (expired.deleted, expired.unreadable_stores) == ({"archive": 1}, [barred.binding])
        left_out = other.backups.create(vault.path.parent / "backup").unreadable_stores
        assert left_out == ([] if "database" in vault.site else [barred.binding])
