"""A summary's sentences and headings, and what stands around a passage in it."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from secure_memory.memory.compaction import listing, numerals, wording
from secure_memory.memory.search import terms

Span = tuple[int, int]

LINE_START = re.compile(rf"(?:[ \t]*+>)*+(?:{listing.BULLET})?[ \t]*")
_BREAK = re.compile(
    r"(?<!\b[A-Z])(?<!\b[DM]r)(?<!\bM[rs]s)[.!?][\"'”’)*]*\s+(?![a-z])|[。！？]|\n(?![ \t]*[a-zà-ž(])|\n\n"
)
_HEADING = re.compile(
    r"^[ \t>]*+(?:#.*|\*\*.*\*\*|.*:\**+"
    r"|.{0,200}\b(?i:following|folgenden?|suivante?s|siguientes|následující)\b.{0,200})[ \t]*+$",
    re.MULTILINE,
)
_PARAGRAPH = re.compile(rf"\n\n(?!\n|{listing.BULLET})")
_BLANK = re.compile(r"\s*")
_LAST_WORD = re.compile(r"(?:\b(that|dass|que|že|to|not|never|longer|is|was|the)|,)[ \t]*$")
# What would make the first or last word of an anchor part of a longer word or identifier.
_NOT_AFTER = r"(?<![^\W_])(?<![^\W_][-_./@])"
_NOT_BEFORE = r"(?![^\W_]|[-_./@+#]+[^\W_]|\+)"
_SPACED = re.compile(rf"[^\W_{terms.UNSPACED}]")
_REACH_CHARS = 1000


class Place(NamedTuple):
    """A passage with its heading, the rest of its sentence, and the next sentence unless that stands apart."""

    heading: str
    before: str
    passage: str
    after: str
    following: str
    is_cut: bool

    def is_revoked(self) -> bool:
        return wording.is_revoked(self.heading, self.before, self.after, self.following)

    def is_denied(self) -> bool:
        return wording.is_denied(self.heading, self.before, self.passage, self.after)

    def is_done(self) -> bool:
        return "[x]" in self.before.lower() or wording.says_done(f"{self.heading} {self.before.rpartition(':')[0]}")


def count_sentences(text: str) -> int:
    return len(_BREAK.findall(text.strip())) + 1


class Layout:
    def __init__(self, text: str, wanted: Iterable[str]) -> None:
        self.text = text
        self.copies = {part: [found.span() for found in _pattern_of(part).finditer(text)] for part in wanted}
        self._quoted = sorted(span for spans in self.copies.values() for span in spans)
        self._starts = [0, *(found.end() for found in _BREAK.finditer(text) if not self._runs_on(found)), len(text) + 1]
        self._headings = [found.span() for found in _HEADING.finditer(text)]
        self._paragraphs = [found.start() for found in _PARAGRAPH.finditer(text)]

    def sentences(self) -> list[Span]:
        """Without their bullets."""
        bare = ((_end_of(LINE_START, self.text, start), end) for start, end in pairwise(self._starts))
        return [(start, end) for start, end in bare if self.text[start:end].strip()]

    def place(self, start: int, end: int) -> Place:
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)
        opening, closing = max(self._starts[first], start - _REACH_CHARS), min(self._starts[last], end + _REACH_CHARS)
        following = self.unquoted(closing, min(self._starts[min(last + 1, len(self._starts) - 1)], end + _REACH_CHARS))
        is_apart = re.match(rf"{listing.BULLET}|[#>]", following) or following.rstrip(" *\n").endswith(":")
        parts = [self.text[opening:start], self.text[start:end], self.text[end:closing]]
        # The passage's own full stop may be a decimal point here.
        is_decimal = re.match(r"\d[.,]\d", self.text[max(start, end - 2) : end + 1])
        is_cut = bool(is_decimal) or numerals.is_cut(*map(numerals.fold, parts))
        before, after = self.unquoted(opening, start), self.unquoted(end, closing)
        return Place(self._heading_of(start), before, parts[1], after, "" if is_apart else following, is_cut)

    def unquoted(self, start: int, end: int) -> str:
        """Without the anchors that stand there whole, since one rule's `never` says nothing about its neighbour."""
        pieces = []
        for number in range(bisect_right(self._quoted, (start, 0)), bisect_right(self._quoted, (end, 0))):
            if (span := self._quoted[number])[1] <= end:
                pieces.append(self.text[start : span[0]])
                start = max(start, span[1])
        return " ".join([*pieces, self.text[start:end]])

    def _heading_of(self, at: int) -> str:
        if not (above := bisect_right(self._headings, at, key=lambda span: span[1])):
            return ""
        start, end = self._headings[above - 1]
        # A heading's list ends where a paragraph begins.
        content = _end_of(_BLANK, self.text, end, end + _REACH_CHARS)
        if bisect_right(self._paragraphs, content) < bisect_right(self._paragraphs, at):
            return ""
        # Only the last sentence of a line that ends in a colon introduces the list.
        if self.text[end - 1] == ":":
            start = max(start, self._starts[bisect_right(self._starts, end - 1) - 1])
        return self.unquoted(max(start, end - _REACH_CHARS), end)

    def _runs_on(self, found: re.Match[str]) -> bool:
        """Whether a line was wrapped in the middle of its sentence."""
        is_before_an_item = re.match(rf"{listing.BULLET}|[#\n]", self.text[found.end() : found.end() + 20])
        before = self.text[max(0, found.start() - 20) : found.start()]
        return found[0] == "\n" and not is_before_an_item and bool(_LAST_WORD.search(before))


def _end_of(pattern: re.Pattern[str], text: str, start: int, limit: int | None = None) -> int:
    found = pattern.match(text, start, limit or len(text))
    return found.end() if found else start


def _pattern_of(text: str) -> re.Pattern[str]:
    """Finds the text with any white space, but not as part of a longer word."""
    words = text.split()
    before = _NOT_AFTER * bool(_SPACED.match(words[0][0]))
    after = _NOT_BEFORE * bool(_SPACED.match(words[-1][-1]))
    return re.compile(before + r"\s+".join(map(re.escape, words)) + after)
