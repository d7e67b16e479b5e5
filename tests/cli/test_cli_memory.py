"""Storing, reading, forgetting and erasing."""

import io
import json
import os
import pty
from pathlib import Path

import pytest
from cli_support import ALICE
from questions import BURIED, FAX, OTHERS_WORDS, QUESTION, bury, for_the_question
from support import TWO_PURPOSES, said, texts, use_policy

from secure_memory import verify_receipt
from secure_memory.cli import memory as memory_commands


def test_a_broken_file_is_named_with_its_line_and_nothing_is_imported(cli, vault):
    Path("good.jsonl").write_text(json.dumps(said("fine")))
    Path("bad.jsonl").write_text(json.dumps(said("fine")) + '\n{"role": oops}\n')
    assert "bad.jsonl, line 2" in cli(f"import good.jsonl bad.jsonl {ALICE}", exits=1).err
    assert cli(f"sessions {ALICE} --json").json == {"sessions": []}
    done = cli(f"import good.jsonl {ALICE}")
    assert (done.out, done.err) == ("Imported 1 message; skipped 0 already stored.\n", "")


def test_the_context_answers_a_query(cli, memory):
    bury(memory)
    assert BURIED not in cli(f"context {ALICE} --session s1").out
    assert BURIED in for_the_question(cli(f"context {ALICE} --session s1 --query", QUESTION).out)


@pytest.mark.parametrize(("message", "label"), [*OTHERS_WORDS, (said(FAX), "Ann")])
def test_hits_and_messages_say_whose_words_they_are(cli, memory, message, label):
    memory.add("s1", message | {"name": "Ann"}, id="m1")
    for command in ("recall fax --layer archive", "messages"):
        assert cli(f"{command} {ALICE}").out.endswith(f"  m1  {label}\n    {FAX}\n")


def test_purposes_are_kept_and_erased_apart(cli, vault):
    Path("two.toml").write_text(TWO_PURPOSES)
    Path("chat.jsonl").write_text(json.dumps(said("an offer")))
    assert cli("policy set two.toml --tenant acme --json").json["policy"] == "two"
    cli(f"import chat.jsonl {ALICE} --purpose sales")
    cli(f"remember complaint {ALICE}")
    assert "an offer" in cli(f"recall offer {ALICE} --purpose sales").out
    assert cli(f"recall offer {ALICE}").out == "Nothing was found.\n"
    assert cli(f"erase {ALICE} --purpose sales --yes --json").json["scope"] == "purpose"
    assert cli(f"recall offer {ALICE} --purpose sales --json").json == {"hits": []}
    assert "complaint" in cli(f"recall complaint {ALICE}").out


def test_an_empty_purpose_does_not_erase_them_all(cli, vault):
    use_policy(vault, TWO_PURPOSES)
    vault.memory("acme", "alice").add("s1", said("kept"))
    cli(f"erase {ALICE} --yes --purpose=", exits=2)
    assert texts(vault.memory("acme", "alice")) == ["kept"]


def test_messages_are_paged(cli, memory):
    for session, name in [("s1", "a"), ("s1", "b"), ("s2", "c"), ("s2", "d")]:
        memory.add(session, said(name), id=name)

    def ids(words):
        return "".join(message["id"] for message in cli(f"messages {ALICE} --json {words}").json["messages"])

    pages = ["", "--limit 2", "--limit 3", "--session s2", "--session s2 --after c"]
    assert [*map(ids, pages)] == ["abcd", "ab", "abc", "cd", "d"]
    cli(f"messages {ALICE} --after c", exits=2)


def test_entries_are_remembered_recalled_as_of_a_time_and_forgotten(cli, memory, monkeypatch):
    def found(words=""):
        return [hit["text"] for hit in cli(f"recall lives {ALICE} --json {words}").json["hits"]]

    cli(f"remember {ALICE} --key home --valid-from 2020-01-01T00:30+02:00", "Lives in Graz")
    monkeypatch.setattr("sys.stdin", io.StringIO("Lives in Linz\n"))
    entry = cli(f"remember - {ALICE} --key home --kind person --valid-from 2020-06-01 --json").json
    assert (entry["kind"], entry["valid_from"]) == ("person", "2020-06-01T00:00:00Z")
    assert (found(), found("--as-of 2019-12-31T23:00Z")) == (["Lives in Linz"], ["Lives in Graz"])
    assert found("--layer archive") == []

    cli(f"forget {ALICE}", exits=2)
    gone = cli(f"forget {ALICE} --key home --rekey --json").json
    assert (gone["counts"]["entries"], found()) == (2, [])
    assert gone["receipt_id"] in cli("receipt list --tenant acme").out
    cli(f"forget {ALICE} --key home", exits=1)


@pytest.mark.parametrize(("answer", "exits"), [("yes\n", 0), ("y\n", 0), ("\n", 1), ("yesterday\n", 1), ("\x04", 1)])
def test_erase_asks_at_a_terminal(cli, vault, memory, monkeypatch, answer, exits):
    memory.add("s1", said("hello"))
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", 0) as keyboard, os.fdopen(theirs) as terminal:
        keyboard.write(answer.encode())
        monkeypatch.setattr("sys.stdin", terminal)
        assert "Erase alice from acme" in cli(f"erase {ALICE} --receipt r.json", exits=exits).err
    assert texts(vault.memory("acme", "alice")) == ["hello"] * exits
    assert Path("r.json").exists() == (not exits)


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"], ids=["usual locale", "C locale"])
def test_piped_text_in_another_encoding_is_refused(cli, memory, monkeypatch, errors):
    piped = io.BytesIO("Lives in Zürich".encode("latin-1"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped, "utf-8", errors))
    assert "is not utf-8" in cli(f"remember - {ALICE}", exits=2).err
    assert memory.entries() == []


def test_erase_takes_no_answer_from_a_pipe(cli, memory, monkeypatch):
    memory.add("s1", said("hello"))
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    assert "--yes" in cli(f"erase {ALICE}", exits=1).err
    assert texts(memory) == ["hello"]


@pytest.mark.parametrize(("path", "exits"), [("taken", 1), ("link", 1), (".", 1), ("", 1), ("absent/r.json", 3)])
def test_nobody_is_erased_unless_the_receipt_can_be_saved(cli, memory, path, exits):
    memory.add("s1", said("hello"))
    Path("taken").write_text("an earlier receipt")
    Path("link").symlink_to("nowhere")
    cli(f"erase {ALICE} --yes --receipt", path, exits=exits)
    assert (texts(memory), Path("taken").read_text()) == (["hello"], "an earlier receipt")


def test_a_receipt_that_fails_to_save_can_be_issued_again(cli, vault, memory, monkeypatch):
    memory.add("s1", said("hello"))
    real_fsync = os.fsync

    def fsync(descriptor):
        if Path("r.json").exists() and os.path.samestat(os.fstat(descriptor), Path("r.json").stat()):
            raise OSError(5, "Input/output error")
        real_fsync(descriptor)

    with monkeypatch.context() as broken:
        broken.setattr(os, "fsync", fsync)
        message = cli(f"erase {ALICE} --yes --receipt r.json --json", exits=3).json["message"]
    assert message.startswith("The erasure is done")
    cli(message.split("`")[1].removeprefix("secure-memory"))
    assert verify_receipt(Path("FILE").read_text(), vault.audit.key("acme")).counts["archive"] == 1


def test_erasing_a_mistyped_id_says_so(cli, memory):
    memory.add("s1", said("hello"))
    assert "similar-ids" in cli("erase --tenant acme --user Alice --yes", exits=1).err
    assert cli("similar-ids --tenant acme --user Alice").out.strip() == "'alice'"
    assert "Nothing was stored under this" in cli("erase --tenant acme --user Alice --yes --confirm-unknown").out
    assert "Erased." in cli(f"erase {ALICE} --yes").out


def test_a_small_import_is_rated_at_once_and_a_large_one_by_flush(cli, vault, monkeypatch):
    monkeypatch.setattr(memory_commands, "_MOST_FLUSHED", 1)
    Path("one.jsonl").write_text('{"role": "user", "content": "We decided to use Adyen for payments."}\n')
    Path("two.jsonl").write_text(Path("one.jsonl").read_text() + '{"role": "user", "content": "Thanks."}\n')
    assert "flush" not in cli(f"import one.jsonl {ALICE}").out
    assert "Adyen" in cli(f"entries {ALICE}").out
    bob = "--tenant acme --user bob"
    assert "Next: `flush`" in cli(f"import two.jsonl {bob}").out and cli(f"entries {bob} --json").json["entries"] == []
    cli(f"flush {bob}")
    assert "Adyen" in cli(f"entries {bob}").out


def test_upkeep_shows_what_waits_for_review_until_it_is_settled(cli, memory):
    first, second, _ = (memory.remember(text).id for text in ("Rent is 900", "Rent is 950", "rent is 900."))
    shown = cli(f"upkeep {ALICE}").out
    assert "may outdate" in shown and "Rent is 950" in shown and len(memory.entries()) == 2
    cli(f"confirm {first} --core {ALICE}")
    cli(f"correct {second} Parking {ALICE}")
    assert [(entry.text, entry.tier) for entry in memory.entries()] == [
        ("Rent is 900", "core"),
        ("Parking", "normal"),
    ]
    assert json.loads(cli(f"upkeep {ALICE} --json").out)["contradictions"] == []
