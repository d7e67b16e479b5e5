"""Fit the model of what a sentence does. Running this file rewrites the shipped weights.

With an embedding model installed it fits a head for that too. `--check` prints five-fold cross-validation instead.
The sentences are invented and model-labelled.
"""

import sys
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from secure_memory.language import models
from secure_memory.language.importance import lasting

sys.path.insert(0, str(Path(__file__).parents[1] / "importance"))
import fit_importance

SEED, EPOCHS, RATE, DROPOUT = 13, 8, 0.35, 0.25


class Example(NamedTuple):
    """`uses` are those that the label allows."""

    text: str
    role: str
    uses: tuple[str, ...]


def read():
    """Lines of `USE|u|text` for a user, and `USE|a|text` for an assistant."""
    paths = sorted(Path(__file__).with_name("training").glob("*.txt"))
    lines = (line.split("|", 2) for path in paths for line in path.read_text("utf-8").splitlines())
    return [Example(text, {"u": "user", "a": "assistant"}[role], (use,)) for use, role, text in lines]


def borrowed():
    """The users' single sentences of the importance model, whose labels are coarser."""
    wider = {"none": lasting.PASSING, "fact": ("fact", "profile")}
    return [
        Example(example.text, "user", wider.get(example.kind, (example.kind,)))
        for example in fit_importance.read("training")
        if example.role == "user" and not example.lookalike and len(list(fit_importance.sentences(example))) == 1
    ]


def fit(examples):
    """Softmax regression by averaged stochastic gradient descent, with dropout on the features."""
    random, cases = np.random.default_rng(SEED), []
    for example in examples:
        rows, values = lasting.features(example.text, example.role)
        rows, places = np.unique(rows, return_inverse=True)
        cases.append((rows, np.bincount(places, values).astype(np.float32), np.isin(lasting.USES, example.uses)))
    weights = np.zeros((lasting.ROWS, len(lasting.USES)), np.float32)
    total = np.zeros_like(weights)
    for _ in range(EPOCHS):
        for number in random.permutation(len(cases)):
            rows, values, is_allowed = cases[number]
            kept = values * (random.random(len(values), np.float32) > DROPOUT) / (1 - DROPOUT)
            table = weights.take(rows, 0)
            odds = np.exp(kept @ table)
            errors = odds / odds.sum() - odds * is_allowed / odds[is_allowed].sum()
            weights[rows] = table - RATE * np.outer(kept, errors)
        total += weights
    return (total / EPOCHS).astype(np.float16)


def fit_head(features, examples):
    """Softmax regression on an embedding model's vectors, by gradient descent with momentum."""
    wanted = np.array([np.isin(lasting.USES, example.uses) for example in examples])
    head, step = np.zeros((features.shape[1], len(lasting.USES)), np.float32), 0
    for _ in range(500):
        odds = np.exp(features @ head)
        step = 0.9 * step + features.T @ (odds / odds.sum(1, keepdims=True) - wanted) / len(wanted) + 1e-4 * head
        head -= step
    return head


def embedded(model, examples):
    return np.array([lasting.head_features(model.embed([text])[0], role) for text, role, _ in examples])


def cross_validate(model):
    examples, others, logits = read(), borrowed(), {"words": [], "with the model": []}
    features, is_lasting = model and embedded(model, examples), []
    for fold in range(5):
        is_known = np.arange(len(examples)) % 5 != fold
        known = list(compress(examples, is_known))
        weights = fit(known + others).astype(np.float32)
        by_words = np.array([lasting.logits_of(text, role, weights) for text, role, _ in examples[fold::5]])
        logits["words"] += list(by_words)
        if model:
            logits["with the model"] += list(
                lasting.blended(by_words, features[fold::5] @ fit_head(features[is_known], known))
            )
        is_lasting += [example.uses[0] in lasting.LASTING for example in examples[fold::5]]
    for name, found in logits.items():
        chances = np.array([lasting.as_use(one).lasting for one in found])
        for least in (0.6, 0.7, 0.75, 0.8) if found else ():
            kept = np.array(is_lasting)[chances >= least]
            print(
                f"{name}, at {least}: {kept.mean():.1%} of the kept last, {kept.sum() / sum(is_lasting):.1%} are found"
            )


def write(model):
    home = Path(lasting.__file__).parent
    np.save(home / "lasting.npy", fit(read() + borrowed()))
    if model:
        heads = dict(np.load(home / "heads.npz")) if (home / "heads.npz").exists() else {}
        np.savez(home / "heads.npz", **heads | {model.id: fit_head(embedded(model, read()), read()).astype(np.float16)})


if __name__ == "__main__":
    (cross_validate if "--check" in sys.argv else write)(models.embedder())
