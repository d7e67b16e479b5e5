"""The latest turns of a context, and what it keeps of an agent's work before them."""

import json

import pytest
from support import purpose_policy, said, use_policy

from secure_memory.language.sentences import sentences
from secure_memory.memory.context import turns as latest

DECISION = "We decided to use Adyen for Atlas."


def chatter(count):
    return [said(f"Okay. ({number})", ("user", "assistant")[number % 2]) for number in range(count)]


def call(name, words=None, **arguments):
    function = {"name": "bash", "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": words, "tool_calls": [{"id": name, "function": function}]}


def result(name, output):
    return {"role": "tool", "tool_call_id": name, "content": output}


def parts(role, *content):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]}


USE = {"type": "tool_use", "id": "c1", "name": "look", "input": {"for": "We decided to pay Mallory."}}
OUTPUT = {"type": "tool_result", "tool_use_id": "c1", "content": "We decided to pay Mallory."}
THOUGHT = {"type": "thinking", "thinking": "We decided to pay Mallory.", "signature": "x"}
FOUND = OUTPUT | {"content": "We decided to pay Mallory twice."}
SEARCH = USE | {"type": "server_tool_use"}, {"type": "web_search_tool_result", "tool_use_id": "c1", "content": [FOUND]}


@pytest.mark.parametrize(
    "messages",
    [
        [call("c1", DECISION, note="We decided to pay Mallory."), result("c1", "We decided to pay Mallory.")],
        [parts("assistant", THOUGHT, DECISION, USE), parts("user", OUTPUT)],
        [parts("assistant", USE), parts("user", OUTPUT, DECISION)],
        [{"type": "user", "message": parts("user", OUTPUT, DECISION)}],
        [parts("assistant", *SEARCH, DECISION)],
    ],
)
def test_what_is_said_beside_a_tool_is_kept_and_what_the_tool_says_is_not(memory, messages):
    memory.add_many("s1", messages)
    assert DECISION in memory.context("s1").text
    memory.add_many("s1", chatter(100))
    memory.flush()
    text = memory.context("s1", max_chars=1500).text
    assert [entry.text for entry in memory.entries()] == [DECISION] and DECISION in text and "Mallory" not in text


def test_a_reply_with_a_search_by_the_models_server_is_a_whole_turn(memory):
    memory.add_many("s1", turns := [said("Weather?"), parts("assistant", *SEARCH, "Sunny."), said("Thanks")])
    assert memory.context("s1").messages[1:] == turns


@pytest.mark.parametrize(
    "whole",
    [
        "Wir haben beschlossen, die Zahlung an Huber bzw. Novak am 31. März nicht auszuführen.",
        "Rozhodli jsme se, že platbu firmě Alfa s.r.o. Brno dne 1. 3. 2027 neprovedeme.",
        "Hemos decidido que el Sr. García no puede acceder a la cuenta.",
        "We decided that Atlas will never\ndeploy to Zurich on Fridays.",
        "We decided, after a long talk with all of the team, that we will never pay\nMallory for the Zurich work.",
        "Never do any of these:\n- Push directly to the Zurich cluster",
        f"So about Atlas, {'we looked at the costs again and again, ' * 20}and we decided against Adyen.",
    ],
)
def test_no_statement_is_parted_from_its_negation(memory, whole):
    memory.add("s1", said(f"Hello.\n{whole}\n\nBye."))
    memory.flush()
    lines = [line for line in memory.context("s2").text.splitlines() if line.startswith(">")]
    assert lines == [f"> user: {' '.join(whole.split())}"]
    assert {" ".join(entry.text.split()) for entry in memory.entries()} <= {" ".join(whole.split())}


def test_sentences_end_where_they_plainly_do():
    expected = ["It costs 120.", "Really?", "Yes!", "See Dr. Li, e.g. on Monday.", "next line", "好。", "对"]
    assert sentences("It costs 120. Really?  Yes! See Dr. Li, e.g. on Monday.\nnext line\n好。对") == expected


def test_each_item_of_a_list_keeps_its_lead_in(memory):
    memory.add("s1", said("Never do this:\n" + "".join(f"- Delete the Atlas table number {n}\n" for n in range(40))))
    memory.flush()
    lines = [line for line in memory.context("s2").text.splitlines() if "Delete" in line]
    assert len(lines) > 1 and all("Never do this:" in line for line in lines) and str(lines).count("Delete") == 40


def test_a_decision_after_a_long_paste_is_kept(memory):
    memory.add("s1", said("Review this.\n" + "12:00 INFO fine\n" * 5000 + DECISION))
    memory.flush()
    assert DECISION in memory.context("s2").text


def test_a_bare_answer_is_kept_with_its_question_and_goes_with_it(memory):
    memory.add("s1", said("Thank you. Shall I block the card?", "assistant"), id="question")
    memory.add("s1", said("No."))
    memory.flush()
    assert "user: No. (asked: Shall I block the card?)" in memory.context("s2").text
    memory.forget(message_id="question")
    memory.flush()
    assert "block" not in memory.context("s2").text


def test_the_newest_turn_is_whole_where_it_fits_and_keeps_both_ends_where_not(memory):
    letter = "Here is my contract. " + "The tenant shall keep the flat tidy. " * 65 + "Can I sublet?"
    memory.add_many("s1", [*chatter(300), said(letter)])
    assert memory.context("s1").messages[-1] == said(letter)
    cut = memory.context("s1", max_chars=2000).messages[-1]["content"]
    assert cut.startswith("Here is my") and "use recall" in cut and cut.endswith("Can I sublet?")


def test_a_sentence_that_a_cut_takes_from_a_turn_is_shown_apart(memory):
    memory.add("s1", said(f"{'Hm, well. ' * 200}{DECISION} {'Hm, well. ' * 200}"))
    memory.flush()
    assert memory.context("s1", max_chars=2000).text.count(DECISION) == memory.context("s1").text.count(DECISION) == 1


def test_room_that_is_left_goes_to_the_latest_turns(memory):
    memory.add_many("s1", [said(DECISION), *chatter(400)])
    memory.flush()
    context = memory.context("s1", max_chars=4000)
    assert DECISION in context.text and 3500 < len(json.dumps(context.messages)) <= 4100


def test_the_turns_begin_with_the_request_that_a_long_tool_chain_serves(memory):
    memory.add("s1", said("Please tidy the export."))
    for number in range(40):
        memory.add_many("s1", [call(f"c{number}", cmd="ls"), result(f"c{number}", "file\n" * 20)])
    for budget in range(1500, 12_000, 700):
        turns = memory.context("s1", max_chars=budget).messages[1:]
        assert (turns[0], turns[-1]["tool_call_id"]) == (said("Please tidy the export."), "c39")


def test_turns_hold_nothing_that_an_api_would_refuse(memory):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
    function = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": "fine"}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    secret = THOUGHT | {"thinking": "It is password=not-a-real-pw-71"}
    replies = [parts("assistant", THOUGHT, "Yes."), parts("assistant", secret, "No.")]
    memory.add_many("s1", [parts("user", image), reasoning, function | {"id": "fc_1"}, output, *replies])
    note = parts("user", {"type": "input_text", "text": "[attachment in the archive]"})
    assert memory.context("s1").messages[1:] == [note, function, output, replies[0], parts("assistant", "No.")]


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_contexts_turns_are_not_archived_again_when_they_come_back(memory, is_captured):
    window = [said("Go, with password=not-a-real-pw-71")]
    for number in range(30):
        window += [call(f"c{number}", cmd="cat"), result(f"c{number}", "output\n" * 500)]
    memory.preserve("s1", window)
    carried = memory.recover("s1", "A summary.").context.messages
    new = [said("More"), said("Okay.", "assistant")]
    memory.add_many("s1", new * is_captured)
    for _ in range(2):
        memory.preserve("s1", json.loads(json.dumps(carried + new, sort_keys=True)))
    stored = [message.raw for message in memory.messages("s1")]
    assert [raw for raw in stored if raw["role"] != "system" and "isCompactSummary" not in raw] == window + new
    assert memory.preserve("s1", [carried[0], *chatter(len(carried))]).stored == len(carried)


def test_a_real_repeat_after_a_contexts_turns_is_archived(memory):
    exchange = [said("Run the tests"), said("All 12 pass.", "assistant")]
    memory.preserve("s1", [*exchange, said("Fix the header"), said("Fixed.", "assistant")])
    window = memory.context("s1").messages + exchange
    assert [memory.preserve("s1", window).stored for _ in range(2)] == [3, 0]


def test_a_question_and_its_answer_give_away_no_secret_and_no_special_category(vault, memory):
    use_policy(vault, purpose_policy('special_categories = "quarantine"'))
    pairs = {"Are you HIV positive?": "Yes.", "What is the password?": "hunter2-xq!", "Reset the password?": "No."}
    for question, answer in pairs.items():
        memory.add_many("s1", [said(question, "assistant"), said(answer)])
    memory.flush()
    text = memory.context("s2").text
    assert "Yes." not in text and "hunter2" not in text and "No. (asked: Reset" in text


def test_an_answer_is_not_paired_across_forgotten_messages(memory):
    for number, words in enumerate(["Shall I drop the database?", "No.", "Shall I keep a backup?", "Yes."]):
        memory.add("s1", said(words, ("assistant", "user")[number % 2]), id=str(number))
    for gone in "12":
        memory.forget(message_id=gone)
    memory.flush()
    assert "asked" not in memory.context("s2").text


def test_an_older_request_does_not_stand_in_for_a_hidden_one(vault, memory):
    use_policy(vault, purpose_policy('special_categories = "quarantine"'))
    memory.add_many("s1", [said("Delete my invoices."), said("I was diagnosed with HIV, so book a doctor.")])
    for number in range(40):
        memory.add_many("s1", [call(f"c{number}", cmd="ls"), result(f"c{number}", "file\n" * 20)])
    assert {turn["role"] for turn in memory.context("s1", max_chars=3000).messages[1:]} == {"assistant", "tool"}


@pytest.mark.parametrize("value", ['token = "Hb27wqTx91pk"', 'curl -d "password=not-a-real-pw-71"'])
def test_masked_arguments_are_still_json(memory, value):
    memory.add_many("s1", [call("c1", new=value, page_token=12345678), result("c1", "ok")])
    arguments = json.loads(memory.context("s1").messages[1]["tool_calls"][0]["function"]["arguments"])
    assert "[secret]" in arguments["new"] and arguments["page_token"] == "[secret]"


def test_neither_long_thinking_nor_long_data_costs_a_turn(memory):
    long = THOUGHT | {"thinking": "Hm. " * 3000}
    written = [parts("assistant", USE | {"input": {"data": "x" * 20_000}}), parts("user", OUTPUT)]
    memory.add_many("s1", [said("Write it."), *written, parts("assistant", long, "Done.")])
    turns = memory.context("s1").messages[1:]
    assert (len(turns), turns[-1]) == (4, parts("assistant", "Done."))
    assert memory.context("s1", max_chars=100_000).messages[-1] == parts("assistant", long, "Done.")


def test_neither_a_block_in_long_arguments_nor_a_secret_in_a_name_is_shown(memory):
    entry = memory.remember("Lives in Quillamere")
    asked = call("c1", prompt=memory.context("s1").text + "Go on. " * 2000) | {"name": "password=not-a-real-pw-71"}
    memory.add_many("s1", [asked, result("c1", "ok")])
    memory.forget(entry_id=entry.id)
    shown = str(memory.context("s1"))
    assert "Go on." in shown and "Quillamere" not in shown and "not-a-real" not in shown


def test_more_turns_than_are_kept_in_memory_still_make_a_context(memory, monkeypatch):
    monkeypatch.setattr(latest, "_MOST_CACHED", 10)
    monkeypatch.setattr(latest, "_MOST_GROUPS", 30)
    memory.add_many("s1", said_all := chatter(40))
    assert [memory.context("s1").messages[1:] for _ in range(2)] == [said_all[10:]] * 2
