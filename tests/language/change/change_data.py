"""The invented, model-labelled stories of change that the pair model learns from.

A story has one fact in two wordings (`was`), a question about it (`ask`), and later statements under their labels.
A life has many statements by one person. Those with one key are about one attribute, `key=` repeats its value, and
those marked `-` neither outdate nor are outdated. Without lives, a model sees change in any two lines on one project.
Where a life's lines are whole turns of a chat, braces mark the words that the key is about.
"""

import random
import re
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

TRAINING = Path(__file__).with_name("training")
OUTDATING = ("replaces", "ends", "corrects")
_TALK = Path(__file__).parents[1] / "statements" / "training"


class Story(NamedTuple):
    language: str
    area: str
    question: str
    was: list[str]
    later: list[tuple[str, str]]

    @property
    def is_held_out(self):
        """A twelfth is never trained on, so that thresholds can be chosen on it."""
        return crc32(self.question.encode() + self.was[0].encode()) % 12 == 0

    def labelled(self, *labels):
        return [text for label, text in self.later if label in labels]


def stories():
    for path in sorted(TRAINING.glob("*.txt")):
        for block in path.read_text("utf-8").strip().split("\n\n"):
            heading, *rest = block.splitlines()
            lines = [tuple(line.split("|", 1)) for line in rest]
            [question], was = ([text for label, text in lines if label == wanted] for wanted in ("ask", "was"))
            later = [line for line in lines if line[0] not in ("ask", "was")]
            yield Story(path.name[:2], heading[2:].partition("/")[0], question, was, later)


class Life(NamedTuple):
    name: str
    lines: list[tuple[str, str]]
    style: str

    @property
    def is_held_out(self):
        return crc32(self.name.encode()) % (4 if self.has_turns else 12) == 0

    @property
    def has_turns(self):
        return self.style in ("chat", "asking")

    def said(self, number):
        return re.sub("[{}]", "", self.lines[number][1])

    def fact(self, number):
        """The words that a line's key is about."""
        return (re.findall("{(.*)}", self.lines[number][1]) or [self.said(number)])[0]

    def sentences(self, number):
        """Each with whether it holds the fact."""
        if not self.has_turns:
            return [(self.said(number), True)]
        parts = re.findall(r"(?:{.*}|.)+?(?:[.!?]+ |$)", self.lines[number][1])
        return [(re.sub("[{}]", "", part).strip(), "{" in part) for part in parts]

    def label(self, earlier, later):
        """For two of its lines, by their numbers."""
        key = self.lines[later][0].rstrip("=")
        if key == "-" or key != self.lines[earlier][0].rstrip("="):
            return "aside"
        return "replaces" if any(other == key for other, _ in self.lines[earlier + 1 : later + 1]) else "same"

    def pairs(self, chance, share):
        """Those about one attribute, and for each line `share` of the earlier sentences that are most like it."""
        before = []
        for later in range(len(self.lines)):
            text, others = self.said(later), []
            words = _words(text)
            for earlier, sentence, holds_fact, its_words in before:
                if holds_fact and (label := self.label(earlier, later)) != "aside":
                    yield chance.choice([sentence, self.fact(earlier)]), text, label
                else:
                    others.append((-len(its_words & words) / (4 + len(its_words)), chance.random(), sentence))
            alike = sorted(others)[: max(5, 2 * share)]
            yield from ((sentence, text, "aside") for *_, sentence in chance.sample(alike, min(len(alike), share)))
            before += [(later, *one, _words(one[0])) for one in self.sentences(later)]


def _words(text):
    return set(re.findall(r"\w{4}", text.lower()))


def lives():
    for path in sorted(TRAINING.glob("lives/*.txt")):
        for block in path.read_text("utf-8").strip().split("\n\n"):
            heading, *rest = block.splitlines()
            yield Life(heading, [tuple(line.split("|", 1)) for line in rest], path.name.split("-")[1])


def pairs_of_lives(some, seed, share=1):
    chance = random.Random(seed)
    return [pair for life in some for pair in life.pairs(chance, share)]


def everyday_talk():
    paths = sorted(_TALK.glob("*.txt"))
    lines = (line.split("|", 2) for path in paths for line in path.read_text("utf-8").splitlines())
    return [text for _, role, text in lines if role == "u"]


def pairs(some, seed):
    """One round of (earlier, later, label). Each round pairs the statements differently."""
    chance = random.Random(seed)
    talk = everyday_talk()
    for story in some:
        changes, new = story.labelled(*OUTDATING), story.labelled("replaces")
        for number, (label, text) in enumerate(story.later):
            yield story.was[(number + seed) % len(story.was)], text, label
        strangers = [other for other in some if other.language == story.language and other.area != story.area]
        yield chance.choice(story.was), chance.choice(chance.choice(strangers).labelled(*OUTDATING)), "unrelated"
        # In a store, a change meets every statement on the subject, and all sorts of talk.
        options = [
            (story.labelled("aside", "other"), changes, "aside"),
            (story.labelled("aside"), story.labelled("aside", "same", "other"), "aside"),
            (new, story.was[:1], "replaces"),
            (story.was, story.was, "same"),
            (talk, changes, "unrelated"),
            (story.was, talk, "unrelated"),
        ]
        for earlier, later, label in chance.sample([option for option in options if all(option[:2])], 2):
            if (pair := (chance.choice(earlier), chance.choice(later)))[0] != pair[1]:
                yield *pair, label
