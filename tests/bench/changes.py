"""Whether recall knows what has changed. Run: python tests/bench/changes.py [--help]

Each pair goes into the second and the fifth of six monthly sessions of unrelated chat, and its question is asked with
`limit=5`. It uses the installed models, so point SECURE_MEMORY_MODELS at an empty folder to measure without any.
"""

import argparse
import json
import random
import sys
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import conversations
from fit_ranker import load
from harness import fresh_vault

from secure_memory import NewMessage
from secure_memory.language import models

sys.path.insert(0, str(Path(__file__).parents[1] / "language" / "change"))
import change_data

SHARED = Path(__file__).parents[3] / "shared" / "data" / "changes" / "cases.jsonl"
UNRELATED = [
    line.split("|") for line in change_data.TRAINING.with_name("unrelated.txt").read_text("utf-8").splitlines()
]
START = datetime(2025, 1, 10, tzinfo=UTC)


def held_out():
    """One change and one near miss of each story that nothing was trained on. Thresholds were chosen on these."""
    chance = random.Random(0)
    for story in (story for story in change_data.stories() if story.is_held_out):
        for replaces in (True, False):
            later = chance.choice([text for label, text in story.later if (label in change_data.OUTDATING) == replaces])
            case = {"earlier": chance.choice(story.was), "later": later, "question": story.question}
            yield case | {"replaces": replaces, "language": story.language}


def outcomes(memory, case, chance):
    exchanges = chance.sample(UNRELATED, 24)
    for month in range(6):
        turns = [(f"u{month}-{n}", *exchange) for n, exchange in enumerate(exchanges[month::6])]
        if name := {1: "earlier", 4: "later"}.get(month):
            turns.insert(chance.randrange(5), (name, case[name], "Noted."))
        at = START + timedelta(days=30 * month)
        for name, text, reply in turns:
            said = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
            memory.add_many(f"s{month}", [NewMessage(said[0], name, at), NewMessage(said[1], None, at)])
    memory.flush()
    hits = memory.recall(case["question"], limit=5)
    first = next((id for hit in hits for id in hit.message_ids if id in ("earlier", "later")), None)
    marked = {id for entry in memory.entries(history=True) if entry.outdated_by for id in entry.message_ids}
    yield from (("Unrelated statements marked", f"u{month}-{n}" in marked) for month in range(6) for n in range(4))
    if case["replaces"]:
        yield from (("Current first", first == "later"), ("Stale first", first == "earlier"))
        yield "Replacements marked", "earlier" in marked
        yield (
            f"Replacements marked, {'English' if case['language'] == 'en' else 'other languages'}",
            "earlier" in marked,
        )
    else:
        yield from (("Near misses: right one first", first == "earlier"), ("Near misses marked", "earlier" in marked))


def pairs(vault, cases):
    found = defaultdict(list)
    for number, case in enumerate(cases):
        for name, answer in outcomes(vault.memory("acme", f"case {number}"), case, random.Random(number)):
            found[name].append(answer)
    report(found)


def report(found):
    for name, answers in sorted(found.items()):
        print(f"{name}: {sum(answers) / len(answers):.1%} ({sum(answers)} of {len(answers)})", flush=True)


def lives(vault):
    """Some 25 statements on one undertaking, of which four or five outdate another. Nothing was trained on these."""
    found = defaultdict(list)
    for count, life in enumerate(life for life in change_data.lives() if life.is_held_out):
        memory, numbers = vault.memory("acme", f"life {count}"), range(len(life.lines))
        for number in numbers:
            memory.add(f"s{number // 5}", {"role": "user", "content": life.said(number)}, id=str(number))
        memory.flush()
        marked = {id for entry in memory.entries(history=True) if entry.outdated_by for id in entry.message_ids}
        for number in numbers:
            is_outdated = any(life.label(number, later) == "replaces" for later in numbers[number + 1 :])
            found[f"Lives: {'outdated' if is_outdated else 'other'} statements marked"].append(str(number) in marked)
    report(found)


def updates(vault, folder):
    answers, linked = [], 0
    for name, messages, questions in conversations.assistant_chats(folder):
        memory = load(vault, name, messages)
        linked += sum(link.status == "active" for link in memory.links())
        for question in (question for question in questions if question["category"] == "knowledge_update"):
            hits = memory.recall(question["question"], layers=["archive"])
            first = next((hit.id for hit in hits if hit.id in question["evidence"]), None)
            answers.append(first in question["update"])
    print(f"Assistant chats: the update comes before the other evidence in {sum(answers)} of {len(answers)}")
    print(f"Assistant chats: {linked} links", flush=True)


def background(vault, folder):
    """The CPU for adding the users' messages and for all of the background's work on them."""
    chats = [[m for m in messages if m["role"] == "user"] for _, messages, _ in conversations.assistant_chats(folder)]

    def milliseconds(user, number):
        memory, start = vault.memory("acme", user), time.process_time()
        memory.add_many(f"chat {number}", [{"role": "user", "content": m["content"]} for m in chats[number]])
        memory.flush()
        return 1000 * (time.process_time() - start) / len(chats[number])

    # The first use loads the models.
    *_, alone = (milliseconds(user, -1) for user in ("first", "small"))
    each = [milliseconds("large", number) for number in range(len(chats))]
    mean = sum(len(chat) * cost for chat, cost in zip(chats, each, strict=True)) / sum(map(len, chats))
    print(f"Background CPU for a user's message: {mean:.0f} ms; by chat from {min(each):.0f} to {max(each):.0f} ms")
    print(f"The last chat alone: {alone:.0f} ms; after the nine others: {each[-1]:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="the held-out stories, instead of the shared pairs")
    parser.add_argument("--beam", type=Path, help="a folder with BEAM's chats/100K, for its updates and the CPU time")
    options = parser.parse_args()
    print("Models:", ", ".join(model.name for model in models.installed()) or "none")
    with fresh_vault() as vault:
        pairs(vault, held_out() if options.held_out else map(json.loads, SHARED.read_text("utf-8").splitlines()))
        lives(vault)
        if options.beam:
            updates(vault, options.beam)
            background(vault, options.beam)
