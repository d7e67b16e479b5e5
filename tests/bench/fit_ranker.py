"""Fit the ranker's weights on LoCoMo, and print Recall@10 cross-validated by conversation.

Run: python tests/bench/fit_ranker.py [--write]. With a model installed, both sets of weights are fitted.
LoCoMo was collected and annotated by Maharana et al. (2024). Nothing but these weights is learned from it.
"""

import json
import sys
from collections import defaultdict
from datetime import datetime
from importlib.resources import files

import numpy as np
from harness import DATA, fresh_vault

from secure_memory import models
from secure_memory.memory.search import ranker
from secure_memory.memory.search.filters import Filters
from secure_memory.memory.search.recall import Ranking, Search

PENALTY = 1e-3


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def load(vault, path):
    memory = vault.memory("acme", path.name)
    for line in lines(path):
        message = {name: line[name] for name in ("role", "name", "content")}
        memory.add(line["session"], message, id=line["id"], at=datetime.fromisoformat(line["at"]))
    memory.flush()
    return memory, lines(path.with_name(path.name.replace("messages", "questions")))


def examples(memory, questions, has_model):
    """For each question: the features of its candidate messages, and which of them are evidence."""

    def collect(work):
        items = dict(work.execute("SELECT message_id, id FROM messages"))
        for question in questions:
            filters = Filters(["archive"])
            search = (
                Search.checked(question["question"], filters) if has_model else Search(question["question"], filters)
            )
            ranking = Ranking(work, search)
            rows, values = ranking.features.rows, ranking.features.values
            keep = filters.allow(ranking.index, rows)
            is_evidence = np.isin(ranking.index.items[rows[keep]], [items.get(id, 0) for id in question["evidence"]])
            yield {name: value[keep] for name, value in values.items() if name not in ranker.FIXED_WEIGHTS}, is_evidence

    return memory._gate.peek(memory.binding, lambda work: list(collect(work)))


def fit(training):
    """Newton's method on the softmax likelihood of the evidence, scaled so that the weights' sizes add up to 3."""
    names = list(training[0][0])
    cases = [
        (np.stack(list(values.values()), 1).astype(float), wanted / wanted.sum())
        for values, wanted in training
        if wanted.any()
    ]
    weights = np.zeros(len(names))
    for _ in range(25):
        gradient, curvature = PENALTY * len(cases) * weights, PENALTY * len(cases) * np.eye(len(names))
        for features, wanted in cases:
            scores = features @ weights
            shares = np.exp(scores - scores.max())
            shares /= shares.sum()
            centred = features - shares @ features
            gradient -= wanted @ centred
            curvature += (centred.T * shares) @ centred
        step = np.linalg.solve(curvature, gradient)
        weights -= step / max(1, np.abs(step).max())
    return dict(zip(names, np.round(3 * weights / np.abs(weights).sum(), 3).tolist(), strict=True))


def recall_at_10(memory, question):
    hits = {hit.id for hit in memory.recall(question["question"], layers=["archive"])}
    return len(hits & set(question["evidence"])) / len(set(question["evidence"]))


def cross_validate(conversations, name):
    """Each conversation is asked through `recall`, with weights fitted on the others."""
    by_conversation = [examples(memory, questions, name == "with_model") for memory, questions in conversations]
    by_category = defaultdict(list)
    for held_out, (memory, questions) in enumerate(conversations):
        ranker.WEIGHTS[name] = fit([case for n, cases in enumerate(by_conversation) if n != held_out for case in cases])
        for question in questions:
            by_category[question["category"]].append(recall_at_10(memory, question))
    overall = 100 * np.mean([value for values in by_category.values() for value in values])
    parts = ", ".join(f"{category}: {100 * np.mean(values):.1f}" for category, values in sorted(by_category.items()))
    print(f"{name}: Recall@10 {overall:.1f} cross-validated (by category {parts})")
    ranker.WEIGHTS[name] = fit([case for cases in by_conversation for case in cases])
    print(ranker.WEIGHTS[name])


if __name__ == "__main__":
    with fresh_vault() as vault:
        conversations = [load(vault, path) for path in sorted(DATA.glob("locomo/*.messages.jsonl"))]
        if models.embedder():
            cross_validate(conversations, "with_model")
        models.embedder = lambda: None
        cross_validate(conversations, "without_model")
    if "--write" in sys.argv:
        files("secure_memory.memory.search").joinpath("weights.json").write_text(
            json.dumps(ranker.WEIGHTS, indent=2) + "\n"
        )
