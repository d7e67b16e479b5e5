"""A linear model over `features`, applied to a message sentence by sentence."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from secure_memory.errors import InvalidInput
from secure_memory.memory.importance.features import features_of
from secure_memory.memory.importance.named import FIRST_REASON, named_features
from secure_memory.records import Importance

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
_LEVELS = [("low", "medium", "high").index(importance) for importance, _ in CLASSES]
_EVERY_CLASS = range(len(CLASSES))
# A tool reports. It cannot order, decide, promise or want anything, nor claim a place among the high.
_TOOL_CLASSES = [number for number, (level, kind) in enumerate(CLASSES) if level != "high" and kind != "preference"]
_SPEAKERS = {"user": "user", "system": "user", "developer": "user", "assistant": "assistant"}
# Losing an important message costs more than keeping an idle one, so low must win by a margin.
_LOW_DISCOUNT = 0.6
# Likewise a missed special category costs more than a false alarm. Given evidence, this is a probability of about 0.38.
_SPECIAL_LOGIT = -0.5
# Every further sentence is another chance of a false alarm, so a longer text needs stronger evidence, up to a point.
_DOUBT_FROM_CHARS, _DOUBT_UNTIL_CHARS = 80, 1000
_LOW_DOUBT, _SPECIAL_DOUBT = 0.8, 0.6
_SHORTEST_WINDOW, _LONGEST_WINDOW, _OVERLAP = 12, 320, 120
_END_CHARS = 2000
# The full stop of an ordinal (9. Mai) or of a short title (Dr. Shah) ends no sentence.
_BREAK = re.compile(r"[.!?](?<! \d\.)(?<! \d\d\.)(?<! [A-Z]\.)(?<! [DMS]r\.)(?<! Mrs\.)\s|[\n。]")
_LETTER = re.compile(r"[^\W_]")


@dataclass(frozen=True, slots=True)
class Classification:
    """What `classify` found. `reasons` are names of features, never words of the text."""

    importance: Importance
    score: float
    kind: Kind
    special_category: bool
    reasons: tuple[str, ...]


class _Window(NamedTuple):
    logits: list[float]
    named: list[int]
    has_evidence: bool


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
    return _is_special(_windows(shipped_weights(), text, "user"), _doubt(text))


@cache
def shipped_weights() -> Weights:
    with files(__package__).joinpath("weights.npy").open("rb") as file:
        weights: Weights = np.load(file, allow_pickle=False).astype(np.float32)
    weights.flags.writeable = False
    return weights


def speaker_of(role: str) -> str:
    return _SPEAKERS.get(role, "tool")


def classify_with(weights: Weights, text: str, role: str) -> Classification:
    """A message is as important as its most important sentence."""
    if len(text) > 2 * _END_CHARS:
        text = f"{text[:_END_CHARS]}\n{text[-_END_CHARS:]}"
    speaker, doubt = speaker_of(role), _doubt(text)
    windows = list(_windows(weights, text, speaker))
    if not windows:
        return Classification("low", 0.0, "none", False, ("no_words",))
    allowed = _TOOL_CLASSES if speaker == "tool" else _EVERY_CLASS
    score, chosen, named = max([(*_rate(logits, allowed, doubt), named) for logits, named, _ in windows])
    importance, kind = CLASSES[chosen]
    support = sorted([(weights.item(row, chosen), row) for row in named if row >= FIRST_REASON], reverse=True)
    reasons = tuple([named_features().names[row] for weight, row in support[:3] if weight > 0]) or ("wording",)
    return Classification(importance, score, kind, _is_special(windows, doubt), reasons)


def _pieces(text: str) -> Iterator[str]:
    """Sentences and lines. Tiny ones join the next, and long ones are cut with an overlap."""
    start = 0
    while start < len(text):
        end = start + _LONGEST_WINDOW
        if found := _BREAK.search(text, start + _SHORTEST_WINDOW, end):
            end = found.end()
        yield text[start:end]
        start = end if found or end >= len(text) else end - _OVERLAP


def _windows(weights: Weights, text: str, speaker: str) -> Iterator[_Window]:
    for piece in _pieces(text):
        if _LETTER.search(piece):
            rows, values, named, has_evidence = features_of(piece, speaker)
            yield _Window(values.dot(weights.take(rows, 0)).tolist(), named, has_evidence)


def _doubt(text: str) -> float:
    return math.log(max(min(len(text), _DOUBT_UNTIL_CHARS) / _DOUBT_FROM_CHARS, 1))


def _is_special(windows: Iterable[_Window], doubt: float) -> bool:
    least = _SPECIAL_LOGIT + _SPECIAL_DOUBT * doubt
    return any(window.has_evidence and window.logits[-1] > least for window in windows)


def _rate(logits: list[float], allowed: Sequence[int], doubt: float) -> tuple[float, int]:
    """A window's score and class."""
    top = max(map(logits.__getitem__, allowed))
    shares = [0.0, 0.0, 0.0]
    for number in allowed:
        shares[_LEVELS[number]] += math.exp(logits[number] - top)
    shares[0] *= _LOW_DISCOUNT * math.exp(_LOW_DOUBT * doubt)
    level = shares.index(max(shares))
    chosen = max([number for number in allowed if _LEVELS[number] == level], key=logits.__getitem__)
    # Each level has a third of the scale, so sorting by score never contradicts the level.
    return round((level + (shares[1] / 2 + shares[2]) / sum(shares)) / 3, 4), chosen
