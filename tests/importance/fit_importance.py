"""Fit the importance model: `python tests/importance/fit_importance.py` rewrites the shipped weights."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from secure_memory.memory.importance import classifier
from secure_memory.memory.importance.classifier import CLASSES, speaker_of
from secure_memory.memory.importance.features import FIRST_BUCKET, NAMED, ROWS, SPEAKER_ROWS, features_of

HERE = Path(__file__).parent
SEED, EPOCHS, RATE, DROPOUT = 6, 10, 0.4, 0.25


class Example(NamedTuple):
    text: str
    role: str
    language: str
    importance: str
    kind: str
    special: bool
    lookalike: bool = False


def read(folder):
    """Files named LANGUAGE.txt, with a message a line under headings `# IMPORTANCE KIND ROLE [special|lookalike]`."""
    examples = []
    for path in sorted((HERE / folder).rglob("*.txt")):
        for line in path.read_text("utf-8").splitlines():
            if line.startswith("# "):
                importance, kind, role, *tags = line.split()[1:]
            elif line:
                examples.append(
                    Example(line, role, path.stem, importance, kind, "special" in tags, "lookalike" in tags)
                )
    return examples


def fit(examples):
    """Softmax and logistic regression by averaged stochastic gradient descent, with dropout on the features."""
    random = np.random.default_rng(SEED)
    prepared = []
    for example in examples:
        features = features_of(example.text, speaker_of(example.role))
        rows, places = np.unique(features.rows, return_inverse=True)
        target = np.zeros(len(CLASSES) + 1, np.float32)
        target[CLASSES.index((example.importance, example.kind))] = 1
        target[-1] = example.special
        prepared.append((rows, np.bincount(places, features.values).astype(np.float32), target, features.has_evidence))
    weights = np.zeros((ROWS, len(CLASSES) + 1), np.float32)
    total = np.zeros_like(weights)
    rates = np.full_like(weights, RATE)
    # Most of the lexicon is in no example, so the special column leans on cue classes rather than on the words seen.
    rates[NAMED:FIRST_BUCKET, -1] *= 5
    rates[FIRST_BUCKET:, -1] *= 0.5
    # Whether data is special must not depend on who says it.
    rates[SPEAKER_ROWS, -1] = 0
    for _ in range(EPOCHS):
        for number in random.permutation(len(prepared)):
            rows, values, target, has_evidence = prepared[number]
            values = values * (random.random(len(values), np.float32) > DROPOUT) / (1 - DROPOUT)
            table = weights.take(rows, 0)
            odds = np.exp(values @ table)
            odds[:-1] /= odds[:-1].sum()
            # The special column is asked only where there is evidence, so it learns only there.
            odds[-1] = odds[-1] / (1 + odds[-1]) if has_evidence else target[-1]
            weights[rows] = table - np.outer(values, odds - target) * rates.take(rows, 0)
        total += weights
    return (total / EPOCHS).astype(np.float16)


if __name__ == "__main__":
    np.save(Path(classifier.__file__).with_name("weights.npy"), fit(read("training")))
