"""What the background makes of a store that format 1's extractor has mined."""

from itertools import count

import pytest
from lasting.history import ALICE
from lasting.lasting_support import contents, differences

from secure_memory.memory.derive.steps import Steps

pytestmark = pytest.mark.parametrize("home", ["v1"], indirect=True)
STATED = {
    "We decided to use Adyen as our payment provider.",
    "I always want my statements on paper.",
    "I prefer marzipan to chocolate.",
}


class Killed(BaseException):
    pass


def assert_upgraded(vault, old):
    alice = vault.memory("acme", ALICE)
    before = old.expected["vault"]["tenants"]["acme"]["people"][ALICE]
    now = contents(vault, {"acme": [ALICE]})["tenants"]["acme"]["people"][ALICE]
    kept = {entry["id"]: entry for entry in now["service/entries.json"]}
    for entry in before["service/entries.json"]:
        expected = entry | {"status": "retired", "valid_until": kept[entry["id"]]["valid_until"]}
        assert differences(expected if entry["derived"] else entry, kept[entry["id"]]) == []
    assert [message["raw"] for message in now["service/archive.json"]] == [
        message["raw"] for message in before["service/archive.json"]
    ]
    derived = [entry.text for entry in alice.entries() if entry.derived]
    assert set(derived) >= STATED and len(derived) == len(set(derived))
    context = alice.context("a new session")
    assert "on paper" in context.text.partition("## In force")[2] and not context.degraded
    assert [hit.origin for hit in alice.recall("412.50 EUR", limit=1)] == ["tool"]
    assert vault.audit.deep_check("acme").findings == []


def test_it_is_mined_again_and_loses_nothing(old):
    with old.open() as vault:
        assert vault.memory("acme", ALICE).context("a new session").degraded
        vault.memory("acme", ALICE).flush()
        assert_upgraded(vault, old)


@pytest.mark.parametrize("read", ["recall", "context"])
def test_the_schedule_upgrades_a_store_that_a_short_process_has_only_read(old, read):
    with old.open() as vault:
        getattr(vault.memory("acme", ALICE), read)("Adyen")
    with old.open() as vault:
        assert "Caught up with 1 store." in [run.detail for run in vault.run_scheduled()]
        assert not vault.memory("acme", ALICE).context("a new session").degraded


def test_an_upgrade_that_is_cut_off_after_every_step_comes_to_the_same(old, monkeypatch):
    commit = Steps.commit

    def once(steps, action, operation):
        result, has_changed = commit(steps, action, lambda work: (operation(work), work.has_changes))
        if has_changed:
            raise Killed
        return result

    for steps in count():
        with old.open() as vault, monkeypatch.context() as patch:
            patch.setattr(Steps, "commit", once)
            try:
                vault.memory("acme", ALICE).flush()
            except Killed:
                assert steps < 20
                continue
            assert steps >= 3
            assert_upgraded(vault, old)
            return
