"""Fit how the evidence of a change is weighed. Run this file after the other two.

It needs the default models installed. The held-out stories and lives, which neither judge has learned from, go through
real stores, so that the pairs are those that a judge really meets.
"""

import json
import random
import tempfile
from datetime import UTC, datetime, timedelta
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from change_data import OUTDATING, TRAINING, everyday_talk, lives, stories

from secure_memory import NewMessage, Vault
from secure_memory._base import clock
from secure_memory.language import models
from secure_memory.language.change import weighing, words
from secure_memory.memory.derive import judges, pairing

SEED, START, MOST_STORIES, LIVES_TOGETHER, PENALTY = 14, datetime(2025, 1, 10, tzinfo=UTC), 12, 6, 0.1
# Real chats change far less often than these lives do.
WEIGHT_OF_TALK = 4
# How many lines are said in one go.
SITTINGS = (5, 5, 10, 30)


class Line(NamedTuple):
    """`outdates` has the numbers of the earlier lines, each with the words that no longer hold."""

    text: str
    outdates: dict[int, str]
    weight: float = 1


def stores_of_stories(chance):
    """A few facts from different areas among unrelated talk, and later one statement on each."""
    waiting = [(story, *later) for story in stories() if story.is_held_out for later in story.later]
    waiting.sort(key=lambda one: (one[0].language, chance.random()))
    talk = [line.split("|")[0] for line in TRAINING.with_name("unrelated.txt").read_text("utf-8").splitlines()]
    while waiting:
        chosen = [*{one[0].area: one for one in waiting[: chance.randint(2, MOST_STORIES)]}.values()]
        waiting = [one for one in waiting if one not in chosen]
        others = chance.sample(talk, 10) + chance.sample(everyday_talk(), 4)
        lines = [Line(chance.choice(story.was), {}) for story, *_ in chosen]
        later = [
            Line(text, {n: lines[n].text} if label in OUTDATING else {}) for n, (_, label, text) in enumerate(chosen)
        ]
        yield [*lines, *(Line(text, {}) for text in others), *later]


def stores_of_lives():
    """Each alone, and several after each other for a large store."""
    some = [life for life in lives() if life.is_held_out]
    groups = [some[start :: len(some) // LIVES_TOGETHER] for start in range(len(some) // LIVES_TOGETHER)]
    for group in [[life] for life in some] + groups:
        lines = []
        for life in group:
            start, numbers = len(lines), range(len(life.lines))
            lines += [Line(life.said(n), {}, WEIGHT_OF_TALK if life.style in ("talk", "chat") else 1) for n in numbers]
            for earlier, later in combinations(numbers, 2):
                if life.label(earlier, later) == "replaces":
                    lines[start + later].outdates[start + earlier] = life.fact(earlier)
        yield lines


def met_in(memory, lines):
    """Each pair that comes before a judge, whether it is a change, and how much it counts."""
    sitting = random.Random(lines[-1].text).choice(SITTINGS)
    times = [START + timedelta(days=7 * (number // sitting), minutes=number) for number in range(len(lines))]
    for start in range(0, len(lines), sitting):
        said = zip(lines[start : start + sitting], times[start:], strict=False)
        memory.add_many(f"s{start}", [NewMessage({"role": "user", "content": one.text}, None, at) for one, at in said])
    with mock.patch.object(pairing, "judged", return_value=[]) as judged:
        memory.flush()
    numbers = {clock.to_micros(at): number for number, at in enumerate(times)}
    for meeting in (one for call in judged.call_args_list for queue in call.args[0] for one in queue[:3]):
        line = lines[numbers[meeting.later.at]]
        fact, stated = map(
            words.content_words, (line.outdates.get(numbers[meeting.earlier.at], ""), meeting.pair.earlier)
        )
        is_change = 2 * len(fact & stated) >= min(len(fact), len(stated)) > 0
        yield meeting.pair, is_change, 1 if is_change else line.weight


def met(embedder):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(models, "embedder", return_value=embedder),
        Vault.create(Path(folder, "vault"), keyring=Path(folder, "keys")) as vault,
    ):
        vault.create_tenant("acme")
        every = [*stores_of_stories(random.Random(SEED)), *stores_of_lives()]
        return [one for n, lines in enumerate(every) for one in met_in(vault.memory("acme", str(n)), lines)]


def fit(examples):
    """Logistic regression, by Newton's method."""
    found, wanted, counts = zip(*examples, strict=True)
    values, weights = np.array([[*one.values()] for one in found], float), np.zeros(len(found[0]))
    for _ in range(25):
        chances = 1 / (1 + np.exp(-values @ weights))
        slope = values.T @ ((chances - wanted) * counts) + PENALTY * weights
        curve = (values.T * chances * (1 - chances) * counts) @ values + PENALTY * np.eye(len(weights))
        weights -= np.linalg.solve(curve, slope)
    return dict(zip(found[0], weights.round(3).tolist(), strict=True))


def with_evidence(pairs):
    return [
        (weighing.evidence(pair, float(words.chances(pair.earlier, pair.statement).sum())), *rest)
        for pair, *rest in pairs
    ]


def fit_all(by_topics, by_meaning):
    weights, examples = {"topics": fit(with_evidence(by_topics))}, with_evidence(by_meaning)
    weights["meaning"], model = fit(examples), models.change_model()
    with mock.patch.object(weighing, "shipped_weights", return_value=weights):
        asked = [
            (found | {"model": weighing.log_odds(float(model.chances(pair.earlier, pair.later).sum()))}, *rest)
            for (pair, *_), (found, *rest) in zip(by_meaning, examples, strict=True)
            if judges.is_worth_asking(pair, weighing.chance(found, "meaning"))
        ]
    return weights | {"model": fit(asked)}


if __name__ == "__main__":
    fitted = fit_all(met(None), met(models.embedder()))
    Path(weighing.__file__).with_name("weights.json").write_text(json.dumps(fitted, indent=1) + "\n")
