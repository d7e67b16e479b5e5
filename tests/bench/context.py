"""What survives compaction, and how fast a context comes. Run: python tests/bench/context.py [NAME...]"""

import json
import random
import re
import threading
from pathlib import Path

from harness import DATA, fresh_vault, main, seconds, spread

RULES = ["Refunds over 5000 need two approvers", "Never e-mail card numbers", "Answer Mr Okafor in French only"]
# Written for this benchmark. No four words in a row are in the classifier's training set.
DECISIONS = [
    "Right, enough going round in circles: the {0} contract goes to {1}.",
    "Having chewed on it all week we're dropping {1} and keeping the {0} work in house.",
    "Final call from the board is that {0} moves to {1} next quarter.",
    "We went back and forth, but {1} gets the {0} account.",
    "So {0} stays where it is and {1} is off the table.",
    "The vote came out for {1}, so {0} runs there from now on.",
    "As for {0}, {1} it is, and I won't revisit that.",
    "No more debate, {0} ships through {1}.",
    "We landed on {1} for {0} in the end.",
    "Consider {1} signed off as our partner for {0}.",
]
TOPICS = [
    "payroll",
    "catering",
    "hosting",
    "freight",
    "cleaning",
    "printing",
    "insurance",
    "billing",
    "travel",
    "storage",
]
VENDORS = ["Norvik", "Tessaly", "Brumo", "Kaldera", "Ostrel", "Vinmark", "Peloran", "Dravik", "Sulent", "Marrow"]
ROUNDS, SHARE = 20, 0.4


def conversations():
    for path in sorted(DATA.glob("locomo/*.messages.jsonl")):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        yield [{name: line[name] for name in ("role", "name", "content")} for line in lines]


def names_in(text):
    """The measure's own rule, not the product's: a capitalised word after a lower-case one, or a planted id."""
    return set(re.findall(r"(?<=[a-z,] )[A-Z][a-z]{2,}\b|\bREF-\d{4}\b", text))


def four_words(text):
    words = re.findall(r"[\w']+", text.lower())
    return {tuple(words[start : start + 4]) for start in range(len(words) - 3)}


def planted(messages, chance):
    topics, vendors = chance.sample(TOPICS, 10), chance.sample(VENDORS, 10)
    decisions = [form.format(*pair) for form, *pair in zip(DECISIONS, topics, vendors, strict=True)]
    for text in [*decisions, *(f"By the way, the ticket is REF-{chance.randint(1000, 9999)}." for _ in range(10))]:
        messages.insert(chance.randrange(len(messages)), {"role": "user", "content": text})
    return decisions


def newest_only(messages, budget):
    return "\n".join(message["content"] for message in messages)[-budget:]


def in_sentence(name, text):
    """A speaker's label does not count, nor a name that stands alone."""
    return bool(re.search(rf"\w,? {name}\b|\b{name}(?:'s)?,? \w", re.sub(r"(?m)^> [^:\n]*: ", "", text)))


def retention():
    """Each conversation arrives in 20 parts, with a compaction to 40% of all that was said so far after each."""
    chance, counts = random.Random(1), {}
    training = "\n".join(
        path.read_text() for path in Path(__file__).parents[1].glob("language/importance/training/**/*.txt")
    )
    assert not four_words("\n".join(DECISIONS)) & four_words(training)

    def count(what, found):
        counts.setdefault(what, []).extend(found)

    with fresh_vault() as vault:
        for number, messages in enumerate(conversations()):
            memory, decisions = vault.memory("acme", str(number)), planted(messages, chance)
            for rule in RULES:
                memory.pin("s1", rule)
            for turn in range(1, ROUNDS + 1):
                said = messages[: len(messages) * turn // ROUNDS]
                memory.add_many("s1", said[len(messages) * (turn - 1) // ROUNDS :])
                memory.flush()
                budget = int(SHARE * sum(len(message["content"]) for message in said))
                context = memory.context("s1", max_chars=budget).text
                memory.add("s1", {"role": "system", "content": context})
                count("anchors verbatim, every round", [context.count(rule) == 1 for rule in RULES])
            names = sorted({name for message in messages for name in names_in(message["content"])})
            tail, entries = newest_only(messages, budget), "\n".join(entry.text for entry in memory.entries())
            in_context = [in_sentence(name, context) for name in names]
            with_entries = [found or in_sentence(name, entries) for name, found in zip(names, in_context, strict=True)]
            recalled = ["\n".join(hit.text for hit in memory.recall(name)) for name in names]
            count("names: newest messages alone", [in_sentence(name, tail) for name in names])
            count("names: context alone", in_context)
            count("names: with entries", with_entries)
            count(
                "names: with the archive",
                [a or in_sentence(n, b) for n, a, b in zip(names, with_entries, recalled, strict=True)],
            )
            count("decisions: newest messages alone", [decision in tail for decision in decisions])
            count("decisions: context alone", [decision in context for decision in decisions])
    for what, found in counts.items():
        print(f"{what}: {100 * sum(found) / len(found):.1f}% of {len(found)}")


def speed():
    messages = ([message for conversation in conversations() for message in conversation] * 6)[:16_000]
    with fresh_vault() as vault:
        memory = vault.memory("acme", "alice")
        memory.pin("s1", RULES[0])
        memory.add_many("s1", messages)
        print(f"background work on 16,000 messages: {seconds(memory.flush):.1f} s")
        print(f"first context: {seconds(memory.context, 's1') * 1e3:.0f} ms")
        alone = [seconds(memory.context, "s1") for _ in range(300)]

        print(f"context of 8,000 characters at 16,000 messages: {spread(alone)}")
        for pause, title in ((0.005, "every 5 ms"), (0, "without a pause")):
            done, writes = threading.Event(), []
            (writer := threading.Thread(target=keep_adding, args=(memory, messages, pause, done, writes))).start()
            beside = [done.wait(0.005) or seconds(memory.context, "s1") for _ in range(1000)]
            done.set()
            writer.join()
            print(f"the same while a thread adds {title}: {spread(beside)}\nthose adds: {spread(writes)}")


def keep_adding(memory, messages, pause, done, durations):
    while not done.wait(pause):
        durations.append(seconds(memory.add, "s1", messages[len(durations) % len(messages)]))


if __name__ == "__main__":
    main(retention, speed)
