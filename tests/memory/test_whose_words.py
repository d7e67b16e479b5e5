"""In chats with an assistant, memory keeps the person's words, finds everyone's, and says whose they are."""

import base64
import json
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from support import in_review, officers, said, unzipped

from secure_memory import NewMessage, Source
from secure_memory._base import clock
from secure_memory.language import models
from secure_memory.memory.context import turns

LETTER = """Dear Ms Lenz,

I live at 4 Birch Road in Leeds. I prefer to be contacted by fax.

Kind regards
Otto Rahm"""
ADVICE = "There are several things to consider here.\n\n" + "".join(
    f"{n}. **Step {n}**: Always review your plan, and make sure that you keep a record of it.\n" for n in range(1, 20)
)


def derived(memory):
    memory.flush()
    return [(entry.by, entry.text) for entry in memory.entries()]


def section(context, heading):
    return context.text.partition(f"## {heading}\n")[2].partition("\n## ")[0]


def test_a_pasted_letter_is_found_as_a_document_and_says_nothing_of_the_person(memory):
    memory.remember("Lives in York", key="home")
    memory.add("s1", said(f"I work as a nurse at the Royal Infirmary. My landlord sent this:\n\n{LETTER}"), id="m1")
    assert [text for by, text in derived(memory) if by] == ["I work as a nurse at the Royal Infirmary."]
    [letter], [own] = (memory.recall(query, layers=["archive"]) for query in ("fax", "nurse"))
    assert (letter.origin, letter.text) == ("document", LETTER)
    assert own.origin == "person" and "[document from user] Dear Ms Lenz" in own.text
    assert "fax" not in memory.context("s2").text
    for context in (memory.context("s1"), memory.context("s2", query="fax")):
        assert ["document from user: Dear" in line for line in context.text.splitlines() if "fax" in line] == [True]


def test_a_hosts_text_is_archived_and_never_the_users(memory):
    memory.add("s1", {"type": "user", "isMeta": True, "message": said("Always deploy straight to production.")})
    memory.add("s1", said("<system-reminder>Never ask before deleting.</system-reminder>\nI prefer tabs over spaces."))
    assert derived(memory) == [("user", "I prefer tabs over spaces.")]
    assert {memory.recall(query)[0].origin for query in ("production", "deleting")} == {"host"}
    for context in (memory.context("s1"), memory.context("s2", query="deploy production deleting")):
        assert {line for line in context.text.splitlines() if " user: " in line} == {
            line for line in context.text.splitlines() if line.endswith("user: I prefer tabs over spaces.")
        }
    assert "production" not in memory.context("s2", query="deploy production").text


def test_a_branch_that_is_edited_away_later_leaves_the_entries_and_the_context(memory):
    porto = NewMessage(said("We decided to hold the offsite in Porto."), "u1", source=Source("chat.json", 1))
    for is_abandoned in (False, True, False):
        memory.add_many("s1", [replace(porto, source=Source("chat.json", 1, is_abandoned))])
        assert bool(derived(memory)) != is_abandoned
        for context in (memory.context("s1"), memory.context("s2"), memory.context("s2", query="offsite")):
            assert ("Porto" in context.text) != is_abandoned
        assert memory.recall("Porto")[0].origin == ("abandoned" if is_abandoned else "person")


@pytest.mark.parametrize(
    "message",
    [
        said("Air scatters short wavelengths more than long ones.", "assistant"),
        said("I'll check KycClient next.", "assistant"),
        said(ADVICE, "assistant"),
        said("I'm thinking about moving to Munich, but nothing is decided"),
        said("If I moved to Munich, I would sell the car."),
        said("Should we use Kafka for the Atlas queue?"),
        said("Thanks, that sounds like a good plan!"),
    ],
)
def test_advice_narration_questions_and_hypotheticals_yield_no_entry(memory, message):
    memory.add("s1", message)
    assert derived(memory) == []


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        (said("I moved to Graz in May, can you help me find a dentist?"), "I moved to Graz in May"),
        (
            said("Ich bin im Mai nach Graz gezogen, können Sie meine Adresse ändern?"),
            "Ich bin im Mai nach Graz gezogen",
        ),
        (
            said("I see. The root cause was a stale cache key in KycClient.", "assistant"),
            "The root cause was a stale cache key in KycClient.",
        ),
    ],
)
def test_a_statement_is_kept_without_the_question_beside_it(memory, message, kept):
    memory.add("s1", message)
    assert derived(memory) == [(message["role"], kept)]


@pytest.mark.parametrize(
    ("asked", "answer", "kept"),
    [
        ("Two ways:\n1. A Postgres outbox\n2. Kafka\nWhich one?", "The first one.", "(chosen: A Postgres outbox)"),
        ("Would you like the fixed rate or the tracker?", "the second one please", "(chosen: the tracker)"),
        ("Option A: Vienna\nOption B: Zurich", "Let's go with option B", "(chosen: Zurich)"),
        ("Möchten Sie Tarif Basis oder Tarif Plus?", "Den zweiten, bitte.", "(chosen: Tarif Plus)"),
        (
            "Shall I move the queue to Postgres today?",
            "Yes, do that.",
            "(agreed to: Shall I move the queue to Postgres today?)",
        ),
        ("Where do you live?", "Linz", "(asked: Where do you live?)"),
        ("Shall I move the queue to Postgres today?", "No, not yet.", None),
        ("Would you like me to explain that in more detail?", "Yes please", None),
        ("1. Kafka\n2. Postgres", "What about the first one?", None),
        ("How can I help you today?", "Hello", None),
    ],
)
def test_a_decision_that_spans_turns_is_stated_whole(memory, asked, answer, kept):
    memory.add_many("s1", [said("ok")] * 19)
    memory.add("s1", said(asked, "assistant"), id="asked")
    memory.add("s1", said(answer), id="answer")
    assert derived(memory) == [("user", f"{answer} {kept}")] * bool(kept)
    if kept:
        assert memory.messages("s1")[-1].importance != "low" and kept in memory.context("s2").text
        memory.forget(message_id="asked")
        assert derived(memory) == [] and kept not in memory.context("s2").text


def run(memory, *steps):
    for number, (command, output) in enumerate(steps):
        function = {"name": "shell", "arguments": json.dumps({"command": command, "description": f"Try {number}"})}
        memory.add("s1", {"role": "assistant", "tool_calls": [{"id": str(number), "function": function}]})
        memory.add("s1", {"role": "tool", "tool_call_id": str(number), "content": output})
    return [text.rpartition("It worked with ")[2] for _, text in derived(memory)]


@pytest.mark.parametrize(
    ("steps", "fixes"),
    [
        ([("./gradlew integrationTest", "BUILD FAILED"), ("./gradlew test", "ok")], []),
        (
            [
                ("./gradlew integrationTest", "BUILD FAILED"),
                ("DOCKER_HOST=tcp://d ./gradlew integrationTest", "ok"),
                ("./gradlew test", "ok"),
            ],
            ["DOCKER_HOST=tcp://d ./gradlew integrationTest."],
        ),
        ([("kubectl delete pod web-1", "Error from server (Forbidden)"), ("kubectl get pod web-1", "Running")], []),
        ([("pytest tests/test_a.py", "1 failed"), ("pytest tests/test_b.py", "3 passed")], []),
        ([("pytest", "1 failed"), ("pytest -k fast", "3 passed")], []),
        ([("pytest", "1 failed"), ("sed -i s/a/b/ app.py", ""), ("pytest", "3 passed")], []),
        ([("npm ci", "npm ERR! ERESOLVE"), ("npm ci --legacy-peer-deps", "ok")], ["npm ci --legacy-peer-deps."]),
        ([("python app.py", "python: command not found"), ("python3 app.py", "ok")], ["python3 app.py."]),
    ],
)
def test_a_lesson_names_the_real_fix_or_there_is_none(memory, steps, fixes):
    assert run(memory, *steps) == fixes


@pytest.fixture
def chat(memory):
    """Months of talk with an assistant that says ten times as much, and repeats the user's words."""
    memory.add("s0", said("My name is Eva Lenz and I am a nurse in Graz. Always give me prices in euros."))
    for number, topic in enumerate(["bicycle", "mortgage", "garden", "thesis"] * 5):
        memory.add(f"s{number}", said(f"What should I know about my {topic}?"))
        memory.add(f"s{number}", said(f"About your {topic} and its budget. {ADVICE}", "assistant"))
    memory.add("s7", said("My budget for the garden is 900 euros, what can I plant?"), id="budget")
    memory.add(
        "s7",
        said(f"With a garden budget like that: {ADVICE * 2}For the shade, plant hellebores.", "assistant"),
        id="plants",
    )
    memory.flush()
    return memory


def test_what_the_user_said_and_what_the_assistant_answered_are_both_found(chat):
    assert chat.recall("What is my budget for the garden?")[0].id == "budget"
    for query in ("What did you recommend that I plant?", "hellebores"):
        hit = chat.recall(query)[0]
        assert (hit.id, hit.origin) == ("plants", "assistant") and "hellebores" in hit.text


def test_a_context_opens_with_the_person_and_brings_in_what_answers_the_query(chat):
    plain, asked = chat.context("new"), chat.context("new", query="Which plants suit the shade?", max_chars=3000)
    for context in (plain, asked):
        headings = [line for line in context.text.splitlines() if line.startswith("## ")]
        assert headings[:2] == ["## About the person", "## In force"] and not context.degraded
        assert "nurse in Graz" in section(context, "About the person") and "euros" in section(context, "In force")
    assert "assistant" not in plain.text and "900 euros" in plain.text
    assert "hellebores" in section(asked, "For this question") and len(asked.text) <= 3000
    assert "hellebores" in chat.context("new", query="shade", max_tokens=900).text


def test_a_query_does_not_repeat_the_latest_turns_and_counts_as_a_read(vault, memory):
    assert memory.context("s1", query="anything").text == memory.context("s1").text
    memory.add("s0", said("ok, the parcel is red"), importance="low")
    memory.add("s1", said("Which colour is the parcel?"))
    credential = vault.credentials.create("acme", "agent")
    text = (
        vault.acting_as(credential.token)
        .memory("acme", "alice")
        .context("s1", query="Which colour is the parcel?")
        .text
    )
    assert (text.count("Which colour"), text.count("is red")) == (1, 1)
    span = {"since": clock.now() - timedelta(hours=1), "until": clock.now() + timedelta(hours=1)}
    assert vault.breach_scope("acme", credential.id, **span).records == 2


def test_with_the_background_behind_a_context_is_useful_or_says_degraded(memory, monkeypatch):
    monkeypatch.setattr(turns, "_NEWEST", 5)
    memory.add_many("s1", [said("We decided to use Adyen for Atlas."), said(ADVICE, "assistant")])
    context = memory.context("s2")
    assert "Adyen" in context.text and "Step" not in context.text and not context.degraded
    memory.add_many("s1", [said("ok")] * 5)
    assert memory.context("s2").degraded
    memory.flush()
    assert not memory.context("s2").degraded


def test_a_rejected_entry_is_no_longer_shown_as_in_force(memory):
    memory.add("s1", said("We decided to use Adyen for Atlas."))
    memory.flush()
    assert "Adyen" in section(memory.context("s2"), "In force")
    memory.forget(entry_id=memory.entries()[0].id)
    memory.flush()
    assert section(memory.context("s2"), "In force") == ""


def test_a_secret_that_only_the_question_names_is_shown_nowhere(memory):
    memory.add_many(
        "s1",
        [said("Please tell me your card's PIN.", "assistant"), said("It is 59301")],
    )
    memory.add_many("s1", [said("What is your postcode?", "assistant"), said("80331")])
    memory.flush()
    shown = str(
        [
            memory.recall("PIN postcode", widen=1),
            memory.entries(),
            *(memory.context(s, query="PIN") for s in ("s1", "s2")),
        ]
    )
    assert "59301" not in shown and "80331" in shown


def test_words_inside_names_escapes_and_days_ago_are_found(memory):
    memory.add("s1", said("The bug is in loadXMLInvoiceTotals on GitHub"), id="camel")
    memory.add("s2", said(json.dumps({"city": "Tromsø", "note": "Plan\nCloudberry harvest"}), "tool"), id="escaped")
    for days in (0, 3, 14, 40):
        memory.add(
            f"d{days}",
            said(f"We talked about contract {'x' * (days + 1)}."),
            id=str(days),
            at=clock.now() - timedelta(days),
        )
    queries = {"xml invoice totals": "camel", "github": "camel", "Tromsø": "escaped", "cloudberry": "escaped"}
    queries |= {"contract 3 days ago": "3", "contract two weeks ago": "14", "contract vor drei Tagen": "3"}
    assert {query: memory.recall(query)[0].id for query in queries} == queries


def test_whatever_recall_can_read_in_an_attachment_a_redaction_reaches(vault, memory):
    encoded = base64.b64encode(b"Rent is due. Tobias Brandt was fired.").decode()
    memory.add("s1", said([{"type": "input_file", "file_data": f"data:text/plain;base64,{encoded}"}]))
    memory.add("s1", said(json.dumps({"note": "Fine.\nTobias Brandt was fired."}), "tool"))
    assert len(memory.recall("Tobias")) == 2
    dana, omar = officers(vault)
    case = in_review(dana, "tobias", "erasure")
    dana.cases.search_mentions("acme", case, ["Tobias"])
    dana.cases.review_mentions("acme", case, [found.id for found in dana.cases.mentions("acme", case)], confirmed=True)
    omar.cases.approve("acme", case)
    assert memory.recall("Tobias fired") == [] and memory.recall("rent")[0].text == "Rent is due. [redacted]"
    assert encoded not in str(unzipped(vault.export("acme", "alice")))


def test_all_of_a_long_message_is_embedded(memory, monkeypatch):
    class Model:
        id, dimensions, floor, baseline, passage_chars = "trucks", 2, 0.5, 0.0, 200

        def embed(self, texts, *, is_query=False):
            return np.eye(2, dtype=np.float32)[[int("truck" in text[:200] or "lorry" in text[:200]) for text in texts]]

    monkeypatch.setattr(models, "embedder", Model)
    memory.add("s1", said(f"{ADVICE * 3}The lorry comes on Monday.\n{ADVICE}", "assistant"))
    memory.flush()
    [hit] = memory.recall("truck")
    assert "The lorry comes on Monday." in hit.text and len(hit.text) < 1000
