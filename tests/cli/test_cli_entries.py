"""Entries and anchors."""

from cli_support import ALICE
from support import said


def test_each_option_of_remember_reaches_the_entry(cli, memory, travel):
    memory.add("s1", said("We chose Adyen."), id="m1")
    options = "--message-id m1 --importance low --rationale Fees --evidence Minutes --by Bob --core --live-state"
    entry = cli(f"remember Adyen {ALICE} {options} --entity Adyen --entity Acme --json --ttl", "2 days").json
    expected = {"message_ids": ["m1"], "importance": "low", "rationale": "Fees", "evidence": "Minutes", "by": "Bob"}
    assert entry.items() >= (expected | {"tier": "core", "live_state": True}).items()
    assert sorted(entry["entities"]) == ["Acme", "Adyen"]
    assert "number with a unit" in cli(f"remember Adyen {ALICE} --ttl 2", exits=2).err
    travel(hours=47)
    assert entry["id"] in cli(f"entries {ALICE} --entity Acme").out
    travel(hours=2)
    assert cli("retention --tenant acme --json").json["deleted"] == {"entries": 1}


def test_an_anchor_is_pinned_superseded_and_finished(cli, vault):
    def listed(options):
        return [(found["text"], found["status"]) for found in cli(f"anchors {ALICE} --json {options}").json["anchors"]]

    cli(f"pin Always {ALICE}")
    step = f"{ALICE} --session s1 --kind progress --json"
    first = cli(f"pin Begun {step} --evidence Log --verify make").json
    assert (first["kind"], first["evidence"], first["verify"]) == ("progress", "Log", "make")
    second = cli(f"pin Halfway {step} --supersedes {first['id']}").json
    assert listed("") == [("Always", "open")]
    assert "is done" in cli(f"finish {second['id']} {ALICE}").out
    assert listed("--session s1 --history") == [("Always", "open"), ("Begun", "superseded"), ("Halfway", "done")]
