"""Run this file to fit the topics and cues of change that need no installed model."""

from itertools import chain
from pathlib import Path

import numpy as np
from change_data import OUTDATING, everyday_talk, lives, pairs_of_lives, stories

from secure_memory.language.change import words

SEED, STEPS, BATCH, SHARPNESS, ROUNDS, RATE, DROPOUT = 14, 700, 256, 6, 6, 0.02, 0.3


def fit_topics(known, random):
    """A story's statements are drawn together, and away from the others in a batch. Unseen words keep random rows."""
    table = random.normal(0, 0.5 * words.TOPIC_SIZE**-0.5, (words.TOPIC_ROWS, words.TOPIC_SIZE)).astype(np.float32)
    sides = [
        [
            [*map(words.topic_rows, texts)]
            for texts in (story.was, [*story.labelled(*OUTDATING, "same"), story.question])
        ]
        for story in known
    ]
    for life in (life for life in lives() if not life.is_held_out):
        for key in sorted({key for key, _ in life.lines if key[-1] not in "-="}):
            numbers = [number for number, (other, _) in enumerate(life.lines) if other.rstrip("=") == key]
            first, *others = [words.topic_rows(life.fact(number)) for number in numbers]
            sides += [[[first], others]] * bool(others)
    # A word of a single story would only learn that story.
    counts = np.bincount(
        [row for sides_of_one in sides for row in set(chain(*chain(*sides_of_one)))], minlength=len(table)
    )
    for _ in range(STEPS):
        chosen = [sides[number] for number in random.choice(len(sides), BATCH, replace=False)]
        # Without dropout a story would be told by its rare words alone.
        bags = [
            [row for row in story[side][random.integers(len(story[side]))] if random.random() > DROPOUT] or [0]
            for side in (0, 1)
            for story in chosen
        ]
        rows, sizes = np.concatenate(bags), np.array([len(bag) for bag in bags])
        sums = np.add.reduceat(table[rows], np.cumsum(sizes) - sizes)
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        earlier, later = np.split(vectors := sums / lengths, 2)
        odds = np.exp(SHARPNESS * earlier @ later.T)
        errors = odds / odds.sum(1, keepdims=True) - np.eye(BATCH, dtype=np.float32)
        slopes = np.concatenate([errors @ later, errors.T @ earlier])
        slopes = (slopes - vectors * (slopes * vectors).sum(1, keepdims=True)) / lengths
        np.subtract.at(table, rows, 0.1 * np.repeat(slopes, sizes, axis=0) * (counts[rows, None] > 2))
    return table


def fit_cues(known, random):
    """Softmax regression by averaged stochastic gradient descent, with dropout on the features."""
    pairs = pairs_of_lives([life for life in lives() if not life.is_held_out], SEED, share=3)
    pairs += [
        (earlier, later, label)
        for story in known
        for earlier in story.was
        for label, later in [*story.later, *(("same", other) for other in story.was if other != earlier)]
    ]
    # Most of what people say changes nothing.
    pairs += [(known[random.integers(len(known))].was[0], text, "unrelated") for text in everyday_talk()]
    cases = [
        (np.array(words.cue_rows(earlier, later)), OUTDATING.index(label) + 1 if label in OUTDATING else 0)
        for earlier, later, label in pairs
    ]
    weights = np.zeros((words.CUE_ROWS, 1 + len(OUTDATING)), np.float32)
    total = np.zeros_like(weights)
    for _ in range(ROUNDS):
        for rows, label in (cases[number] for number in random.permutation(len(cases))):
            rows, value = rows[random.random(len(rows)) > DROPOUT], words.value_of_each(rows)
            odds = np.exp(value * weights[rows].sum(0))
            weights[rows] -= RATE * value * (odds / odds.sum() - (np.arange(len(odds)) == label))
        total += weights
    return total / ROUNDS * (1 - DROPOUT)


def fit():
    known, random = [story for story in stories() if not story.is_held_out], np.random.default_rng(SEED)
    topics = fit_topics(known, random)
    return words.Weights(
        np.rint(topics * 127 / np.abs(topics).max()).astype(np.int8), fit_cues(known, random).astype("f2")
    )


if __name__ == "__main__":
    np.savez_compressed(Path(words.__file__).with_name("weights.npz"), **fit()._asdict())
