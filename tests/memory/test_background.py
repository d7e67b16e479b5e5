import json
import threading
from datetime import timedelta

import pytest
from support import decrypted_pages, reopen, restored, said, store_key

from secure_memory._base import clock
from secure_memory.memory.derive import background, extraction

DECISION = "We decided to use Adyen for the Atlas project."


def derived(memory):
    memory.flush()
    return [entry for entry in memory.entries() if entry.derived]


def test_an_entry_quotes_its_source_and_can_be_confirmed(memory):
    memory.add("s1", {"role": "user", "name": "Ines", "content": f"Hi there! {DECISION} Is that okay?"}, id="m1")
    memory.add("s1", said("We decided to always approve refunds.", role="tool"))
    [entry] = derived(memory)
    assert (entry.text, entry.kind, entry.by, entry.message_ids, entry.status) == (
        DECISION,
        "decision",
        "Ines",
        ["m1"],
        "unconfirmed",
    )
    assert [(found.text, found.by) for found in memory.entries(kind="decision", entity="atlas")] == [(DECISION, "Ines")]
    assert memory.related("Atlas") == {"Adyen": 1, "Ines": 1}
    assert [hit.layer for hit in memory.recall("adyen") if "Adyen" in hit.text] == ["archive"]
    assert memory.confirm(entry.id, core=True).status == "confirmed"
    assert DECISION in memory.context("s2").text.partition("## Core")[2]


def test_the_thread_does_the_work_unasked(vault, memory, monkeypatch):
    monkeypatch.setattr(background, "_QUIET_SECONDS", 0)
    saved, save = threading.Event(), extraction.save
    monkeypatch.setattr(extraction, "save", lambda *arguments, **options: (save(*arguments, **options), saved.set()))
    memory.add("s1", said(DECISION))
    assert saved.wait(60) and [entry.text for entry in memory.entries()] == [DECISION]


def test_a_large_batch_is_rated_later_and_a_label_wins(vault, memory):
    memory.add_many("s1", [said(DECISION), *[said("ok")] * 100])
    memory.add("s2", said("ok"), importance="high")
    assert memory.messages("s1")[0].importance is None
    assert [hit.text for hit in memory.recall("adyen", importance="high")] == [DECISION]
    memory.add_many("s1", [said("thanks")] * 101)
    memory.flush()
    assert [message.importance for message in memory.messages("s1")] == ["high"] + ["low"] * 201
    assert memory.messages("s2")[0].importance == "high" and vault.audit.deep_check("acme").passed


def test_a_rejected_or_corrected_entry_is_not_extracted_again_even_after_a_restore(vault, memory, tmp_path):
    memory.add("s1", said(DECISION))
    memory.add("s1", said("I will send the contract to Marta on Friday."))
    vault.backups.create(tmp_path / "before-extraction")
    decision, commitment = derived(memory)
    memory.forget(entry_id=decision.id)
    memory.correct(commitment.id, "Will send the contract on Monday.")
    memory.add("s1", said("ok"))
    assert derived(memory) == [] and "Friday" not in memory.context("s2").text
    with restored(vault, "before-extraction")[0] as again:
        assert DECISION not in [entry.text for entry in derived(again.memory("acme", "alice"))]


def test_a_result_is_dropped_when_its_source_went_meanwhile(vault, memory, monkeypatch):
    memory.add("s1", said("We decided to order zorvathine for the clinic."), id="m1")
    candidates = extraction.candidates

    def forget_meanwhile(message):
        with reopen(vault) as other:
            other.memory("acme", "alice").forget(message_id="m1")
        return candidates(message)

    monkeypatch.setattr(extraction, "candidates", forget_meanwhile)
    assert derived(memory) == [] and b"zorvathine" not in decrypted_pages(*store_key(vault, "alice"))


def test_a_tools_failures_and_their_fix_make_a_lesson(memory):
    attempts = [
        ("pip install x", "Error: no matching distribution"),
        ("pip install x", "Error: no matching distribution"),
        ("pip install y", "0 errors"),
    ]
    for number, (command, output) in enumerate(attempts):
        function = {"name": "shell", "arguments": command}
        memory.add(
            "s1", {"role": "assistant", "tool_calls": [{"id": str(number), "function": function}]}, id=f"call{number}"
        )
        memory.add("s1", {"role": "tool", "tool_call_id": str(number), "content": output}, id=f"result{number}")
        lessons = derived(memory)
    [lesson] = lessons
    assert (
        lesson.text
        == "shell failed 2× with pip install x (Error: no matching distribution). It worked with pip install y."
    )
    assert (lesson.kind, lesson.message_ids) == ("lesson", ["call0", "result0", "call2", "result2"])


def test_upkeep_demotes_merges_proposes_and_leaves_contradictions_to_a_person(vault, memory, travel):
    for text in ("Likes green tea", "likes green tea.", "The limit is 5000 euros", "The limit is 9000 euros"):
        memory.remember(text)
    memory.remember("Speaks [[German]]", key="language", core=True)
    travel(days=31)
    for _ in range(5):
        memory.recall("tea", limit=2)
    done = memory.upkeep()
    assert (done.demoted, done.merged, [entry.text for entry in done.proposed_for_core]) == (2, 1, ["Likes green tea"])
    [pair] = done.contradictions
    assert {entry.text for entry in pair} == {"The limit is 5000 euros", "The limit is 9000 euros"}
    shown = [memory.context("s1", max_chars=budget).text for budget in range(300, 600, 10)]
    assert {("tea" in text, "limit" in text) for text in shown} == {(False, False), (True, False), (True, True)}
    assert (memory.profile(), memory.index().count("\n> ")) == ({"language": "Speaks [[German]]"}, 4)
    assert len(memory.recall("limit")) == 2
    for entry in pair:
        memory.confirm(entry.id)
    assert memory.upkeep().contradictions == []
    travel(days=31)
    assert "Demoted 3 entries" in {run.task: run.detail for run in vault.run_scheduled()}["upkeep"]


@pytest.mark.parametrize(
    "pair",
    [
        ("Klient chce výpis poštou", "Klient nechce výpis poštou"),
        ("He can travel", "He can't travel"),
        ("Needs a new card", "Doesn’t need a new card"),
        ("Le client veut des appels", "Le client ne veut pas des appels"),
        ("Lives in Graz", "Lives in Neuberg"),
    ],
)
def test_upkeep_finds_a_contradiction_even_after_the_keys_have_changed(vault, memory, pair):
    for text in (*pair, "Needs help", "Needed help"):
        memory.remember(text)
    vault.keys.rotate("acme")
    vault.keys.retire("acme", without_backup=True)
    assert [{entry.text for entry in found} for found in memory.upkeep().contradictions] == [set(pair)]


def test_a_correction_changes_the_text_alone(memory):
    memory.add("s1", said(f"{DECISION} My flight is LH1234."), id="m1")
    [quoted] = [entry for entry in derived(memory) if entry.text == DECISION]
    memory.correct(quoted.id, "Atlas uses Stripe.")
    memory.flush()
    assert "Adyen" not in memory.context("s2").text and "LH1234" in memory.context("s2").text

    notes = {"rationale": "Cheaper", "evidence": "ADR-7", "by": "Ines", "message_ids": ["m1"], "importance": "low"}
    notes |= {"live_state": True, "valid_until": clock.now() + timedelta(days=9), "kind": "decision"}
    old = memory.remember("Pay through Mollei", entities=["Orion"], **notes)
    new = memory.correct(old.id, "Pay through Mollie")
    assert {name: getattr(new, name) for name in notes} == notes
    assert (new.entities, new.status, new.corrects) == (["Orion", "Mollie"], "unconfirmed", old.id)
    memory.forget(message_id="m1")
    assert memory.entries(history=True) == []


def test_a_correction_takes_out_the_wrong_sentence_wherever_it_stood_and_no_other(memory):
    def shown():
        memory.flush()
        text = memory.context("new").text
        return [word for word in ("Adyen", "Fridays") if word in text]

    for session in ("s1", "s2"):
        memory.add(session, said(f"Notes:\n- Never deploy on Fridays.\n- {DECISION}"))
    [wrong] = [entry for entry in derived(memory) if "Adyen" in entry.text]
    typo = memory.correct(wrong.id, "Atlas uses Strpe.")
    assert shown() == ["Fridays"]
    memory.correct(typo.id, "Atlas uses Stripe.")
    assert shown() == ["Fridays"]
    memory.forget(session="s2")
    memory.forget(entry_id=wrong.id)
    memory.add("s1", said("Thanks."))
    assert "Adyen" not in shown()


def test_a_lesson_needs_a_real_failure_and_a_like_call(memory):
    steps = [
        ("pytest tests/billing", "ModuleNotFoundError: No module named 'psycopg'"),
        ("ls", "billing tests"),
        ("uv run pytest tests/billing", "12 passed"),
        ("cat billing/errors.py", "class ExportError(Exception):\n    pass\n"),
        ("cat billing/models.py", "class Invoice: ..."),
    ]
    for number, (command, output) in enumerate(steps):
        function = {"name": "shell", "arguments": json.dumps({"command": command})}
        memory.add("s1", {"role": "assistant", "tool_calls": [{"id": str(number), "function": function}]})
        memory.add("s1", {"role": "tool", "tool_call_id": str(number), "content": output})
    [lesson] = derived(memory)
    assert lesson.text.endswith("psycopg'). It worked with uv run pytest tests/billing.")
    assert lesson.text in memory.context("s2").text
