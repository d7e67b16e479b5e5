"""A linear model over `features`, applied to a message window by window."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from secure_memory.errors import InvalidInput
from secure_memory.memory.importance.features import features_of, names

Importance = Literal["high", "medium", "low"]
Kind = Literal["rule", "decision", "commitment", "fact", "preference", "lesson", "none"]
Weights = NDArray[np.float32]

# The weight table has a column for each of these, and a last one for special-category data.
CLASSES: list[tuple[Importance, Kind]] = [
    ("high", "rule"),
    ("high", "decision"),
    ("high", "commitment"),
    ("high", "fact"),
    ("medium", "fact"),
    ("medium", "preference"),
    ("medium", "lesson"),
    ("low", "none"),
]
_EVERY_CLASS = range(len(CLASSES))
# A tool reports. It cannot order, decide, promise or want anything, nor claim a place among the high.
_TOOL_CLASSES = [CLASSES.index(label) for label in [("medium", "fact"), ("medium", "lesson"), ("low", "none")]]
_SPEAKERS = {"user": "user", "system": "user", "developer": "user", "assistant": "assistant"}
# Losing an important message costs more than keeping an idle one, so low must win by a margin.
_LOW_DISCOUNT = 0.7
_SPECIAL_LOGIT = -1.0
_WINDOW_CHARS = 320
_END_CHARS = 2000
_BREAK = re.compile(r"(?<=[.!?])\s+|\n\s*")


@dataclass(frozen=True, slots=True)
class Classification:
    """What `classify` found. `reasons` are names of features, never words of the text."""

    importance: Importance
    score: float
    kind: Kind
    special_category: bool
    reasons: tuple[str, ...]


def classify(text: str, role: str = "user") -> Classification:
    """Rate a message. Text from a tool, or from an unknown role, is at most a medium fact or lesson.

    Of a text over 4,000 characters only the two ends are read; `special_category_of` reads all of it.
    Raises InvalidInput unless both arguments are strings.
    """
    if not isinstance(text, str) or not isinstance(role, str):
        raise InvalidInput("The text and the role must be strings.")
    return classify_with(shipped_weights(), text, role)


def special_category_of(text: str) -> bool:
    """Whether any part of the text seems to hold GDPR Art. 9 data about a person. Time grows with the length."""
    if not isinstance(text, str):
        raise InvalidInput("The text must be a string.")
    weights = shipped_weights()
    return any(_rate(weights, window, "user").special_category for window in _windows(text))


@cache
def shipped_weights() -> Weights:
    with files(__package__).joinpath("weights.npy").open("rb") as file:
        weights: Weights = np.load(file, allow_pickle=False).astype(np.float32)
    weights.flags.writeable = False
    return weights


def speaker_of(role: str) -> str:
    return _SPEAKERS.get(role, "tool")


def classify_with(weights: Weights, text: str, role: str) -> Classification:
    if len(text) <= _WINDOW_CHARS:
        return _rate(weights, text, speaker_of(role))
    if len(text) > 2 * _END_CHARS:
        text = f"{text[:_END_CHARS]}\n{text[-_END_CHARS:]}"
    rated = [_rate(weights, window, speaker_of(role)) for window in _windows(text)]
    best = max(rated, key=lambda window: window.score)
    special = any(window.special_category for window in rated)
    return Classification(best.importance, best.score, best.kind, special, best.reasons)


def _windows(text: str) -> Iterator[str]:
    if len(text) <= _WINDOW_CHARS:
        yield text
        return
    for sentence in _BREAK.split(text):
        for start in range(0, max(len(sentence) - _WINDOW_CHARS // 2, 1), _WINDOW_CHARS // 2):
            yield sentence[start : start + _WINDOW_CHARS]


def _rate(weights: Weights, text: str, speaker: str) -> Classification:
    rows, values, named = features_of(text, speaker)
    table = weights.take(rows, 0)
    logits = (values @ table).tolist()
    allowed = _TOOL_CLASSES if speaker == "tool" else _EVERY_CLASS
    top = max(logits[number] for number in allowed)
    shares: dict[Importance, float] = {"low": 0.0, "medium": 0.0, "high": 0.0}
    for number in allowed:
        shares[CLASSES[number][0]] += math.exp(logits[number] - top)
    shares["low"] *= _LOW_DISCOUNT
    importance = max(shares, key=shares.__getitem__)
    chosen = max((number for number in allowed if CLASSES[number][0] == importance), key=logits.__getitem__)
    # Each level has a third of the scale, so sorting by score never contradicts the level.
    expected = (shares["high"] + shares["medium"] / 2) / sum(shares.values())
    score = (list(shares).index(importance) + expected) / 3
    support = sorted(zip(table[1 : len(named), chosen].tolist(), named[1:], strict=True), reverse=True)
    reasons = tuple(names()[row] for weight, row in support[:3] if weight > 0) or ("wording",)
    return Classification(importance, round(score, 4), CLASSES[chosen][1], logits[-1] > _SPECIAL_LOGIT, reasons)
