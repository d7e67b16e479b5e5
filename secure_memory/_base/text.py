"""Small helpers for text."""

import re
import unicodedata
from itertools import groupby
from typing import Literal

_MANY_OF = {"entry": "entries", "match": "matches", "person": "people", "summary": "summaries", "witness": "witnesses"}
_JUDGES = {"words": "from the wording", "model": "by the local model", "language_model": "by the language model"}
_CERTAIN = {"key": "certain: stored under the same key", "correction": "certain: a correction"}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else _MANY_OF.get(noun, noun + 's')}"


def judged(judge: str, certainty: float) -> str:
    """Who linked two statements, and how surely."""
    return _CERTAIN.get(judge) or f"judged {_JUDGES.get(judge, judge)}, {certainty:.0%} sure"


# Combining marks are neither letters nor spaces. The two kana signs are letters that decompose into marks.
_LONG_RUN = re.compile(r"(?:[^\w\s\x00-\u02ff\u2100-\u2bff]|[\uff9e\uff9f]){32,}")


def normalize(form: Literal["NFC", "NFKD"], text: str) -> str:
    """As `unicodedata.normalize`, which sorts a run of marks in quadratic time unless it is in order already."""

    def in_order(run: re.Match[str]) -> str:
        decomposed = "".join(unicodedata.normalize("NFD" if form == "NFC" else form, mark) for mark in run[0])
        stretches = groupby(decomposed, lambda mark: not unicodedata.combining(mark))
        return "".join(mark for _, marks in stretches for mark in sorted(marks, key=unicodedata.combining))

    return text if text.isascii() else unicodedata.normalize(form, _LONG_RUN.sub(in_order, text))
