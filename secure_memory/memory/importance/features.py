"""From a short text to rows of the weight table: hashed n-grams, named cues and shapes, and pairs of the named."""

import re
from functools import cache
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from secure_memory.memory.importance.cues import Cues
from secure_memory.memory.search.terms import fold, words_of

_OPENERS = ["question_word", "negation", "condition", "instruction", "everyday_request", "self", "we"]
_SENSITIVE = {"illness", "treatment", "body", "belief", "politics", "trade_union", "sexuality", "origin", "genetic"}
_PERSONAL = {"self", "own", "person"}
SHAPES = [
    "bias",
    "from_user",
    "from_assistant",
    "from_tool",
    "very_short",
    "short",
    "medium_length",
    "long",
    "question",
    "ends_in_question",
    "exclamation",
    "colon",
    "number",
    "machine_text",
    "proper_name",
    "sensitive_term",
    "about_a_person",
    *(f"opens_with_{cue}" for cue in _OPENERS),
]
# The features before this one hold for nearly every text, and so explain nothing.
FIRST_REASON = SHAPES.index("from_assistant")
_LENGTHS = ["very_short"] * 4 + ["short"] * 4 + ["medium_length"] * 20 + ["long"]
_DIGIT = re.compile(r"\d")
_MACHINE = re.compile(r"[{}=\[\]|\\_<>]")
_NAME = re.compile(r" (?<=[a-z,] )[A-Z][a-z]")

# The table's rows: the named features, then their pairs, then the hash buckets.
NAMED = 80
_FIRST_BUCKET = NAMED + NAMED * NAMED
_BUCKET_BITS = 15
ROWS = _FIRST_BUCKET + 2**_BUCKET_BITS
_PAIR_ROWS = NAMED + np.arange(NAMED * NAMED).reshape(NAMED, NAMED)
_SPEAKER = [row for row, name in enumerate(SHAPES) if name.startswith("from_")]
SPEAKER_ROWS = np.concatenate((_SPEAKER, _PAIR_ROWS[_SPEAKER], _PAIR_ROWS[:, _SPEAKER]), axis=None)
_MIX = np.uint32(0x9E3779B1)
_SHIFT = np.uint32(32 - _BUCKET_BITS)
# What one occurrence counts for. The n-grams' share is divided by the root of their number.
_NAMED_VALUE, _PAIR_VALUE, _WORD_VALUE, _LETTER_VALUE = 0.8, 0.1, 1.0, 2.0


class Features(NamedTuple):
    """Rows and their values. The rows begin with `named`."""

    rows: NDArray[np.intp]
    values: NDArray[np.float32]
    named: list[int]


@cache
def _cues() -> Cues:
    return Cues()


@cache
def names() -> list[str]:
    """The names of the first rows."""
    return SHAPES + _cues().names


@cache
def _row_by_name() -> dict[str, int]:
    return {name: row for row, name in enumerate(names())}


def _named(text: str, words: list[str], line: str, speaker: str) -> list[int]:
    shapes = ["bias", "from_" + speaker, _LENGTHS[min(len(words), len(_LENGTHS) - 1)]]
    if "?" in text:
        shapes.append("ends_in_question" if text.rstrip().endswith("?") else "question")
    if "!" in text:
        shapes.append("exclamation")
    if ":" in text:
        shapes.append("colon")
    if _DIGIT.search(text):
        shapes.append("number")
    if _MACHINE.search(text):
        shapes.append("machine_text")
    if _NAME.search(text):
        shapes.append("proper_name")
    cues = _cues().find(words, line)
    if cues & _SENSITIVE:
        shapes.append("sensitive_term")
        if cues & _PERSONAL:
            shapes.append("about_a_person")
    shapes += [f"opens_with_{cue}" for cue in _cues().find(words[:1], line) if cue in _OPENERS]
    return sorted(map(_row_by_name().__getitem__, (*shapes, *cues)))


def features_of(text: str, speaker: str) -> Features:
    """`speaker` is user, assistant or tool."""
    words = words_of(fold(text))
    line = f" {' '.join(words)} "
    named = _named(text, words, line, speaker)
    singles = np.array(named)
    pairs = _PAIR_ROWS.take(singles, 0).take(singles, 1).ravel()

    # The empty words at both ends let a bigram say that a word opens or closes the text.
    unigrams = np.array([1, *map(crc32, map(str.encode, words)), 2], np.uint32)
    bigrams = unigrams[:-1] * _MIX + unigrams[1:]
    # Read with a stride of one byte, each 32-bit integer is a character 4-gram.
    letters = line.encode().ljust(4)
    fours = np.ndarray(len(letters) - 3, "<u4", letters, strides=(1,))
    threes = fours >> 8
    fives = fours[:-1] * _MIX + fours[1:]
    buckets = (np.concatenate((unigrams, bigrams, threes, fours, fives)) * _MIX >> _SHIFT) + _FIRST_BUCKET

    word_count = len(unigrams) + len(bigrams)
    letter_count = len(buckets) - word_count
    # Saying the same again is no further evidence.
    variety = len(set(words)) / len(words) if words else 1
    word_value = _WORD_VALUE * (variety / word_count) ** 0.5
    letter_value = _LETTER_VALUE * (variety / letter_count) ** 0.5
    values = [_NAMED_VALUE, _PAIR_VALUE, word_value, letter_value]
    counts = [len(named), len(pairs), word_count, letter_count]
    return Features(np.concatenate((singles, pairs, buckets)), np.array(values, np.float32).repeat(counts), named)
