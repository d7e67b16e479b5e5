"""What the background keeps of model-labelled coding sessions and service chats. Run: python tests/bench/entries.py

They were written apart from the product, and nothing is fitted on them. `--show` prints the entries.
"""

import json
import sys
from pathlib import Path

from harness import fresh_vault

from secure_memory import NewMessage

SESSIONS = Path(__file__).parents[1] / "language" / "statements" / "sessions.jsonl"


def share(name, answers):
    print(f"{name}: {sum(answers)} of {len(answers)} ({sum(answers) / len(answers):.1%})")


def main(memory):
    sessions = [json.loads(line) for line in SESSIONS.read_text("utf-8").splitlines()]
    for session in sessions:
        name = session["name"]
        memory.add_many(name, [NewMessage(raw, f"{name} {n}") for n, raw in enumerate(session["messages"])])
    memory.flush()
    entries, found, low, recalled = memory.entries(history=True), [], [], {}
    for session in sessions:
        name, messages = session["name"], memory.messages(session["name"])
        for wanted in session["lasting"]:
            said = " ".join(entry.text for entry in entries if f"{name} {wanted['message']}" in entry.message_ids)
            found.append(wanted["quote"].strip(".") in said)
        low += [messages[number].importance == "low" for number in session["important"]]
        for question in session["questions"]:
            hits = {hit.id for hit in memory.recall(question["question"], layers=["archive"])}
            for number in question["evidence"]:
                recalled.setdefault(messages[number].raw["role"], []).append(f"{name} {number}" in hits)
    share("The person's lasting statements that are in an entry", found)
    share("Important messages called low", low)
    share("Entries that are not the person's", [entry.by != "user" for entry in entries])
    for role, answers in recalled.items():
        share(f"Evidence among the first 10 hits, {role}", answers)
    for entry in entries if "--show" in sys.argv else ():
        print(f"{entry.by}, {entry.kind}: {entry.text}")


if __name__ == "__main__":
    with fresh_vault() as vault:
        main(vault.memory("acme", "alice"))
