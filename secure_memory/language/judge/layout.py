"""A summary's sentences and headings, and what stands around a passage in it."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise, zip_longest
from operator import itemgetter
from typing import NamedTuple

from secure_memory.language import terms
from secure_memory.language.judge import listing, numerals, wording
from secure_memory.language.sentences import breaks

Span = tuple[int, int]

LINE_START = re.compile(rf"(?:[ \t]*+>)*+(?:{listing.BULLET})?[ \t]*")
_GOES_ON = re.compile(r"(?<!\n\n)[ \t]*[a-zà-ž(]")
_SPACE = re.compile(r"\s*")
_LINE = re.compile(rf"^(?P<indent>[ \t>]*+)(?P<bullet>{listing.BULLET})?(?P<words>\S.*)(?P<rule>\n[-=]{{3,}}$)?", re.M)
_HEADING = re.compile(
    r"#.*|\*\*[^*]*\*\*(?: \(.*\))?|.*:\**"
    r"|.{0,200}\b(?i:the following|folgenden?|suivante?s|siguientes|následující)\b.{0,200}"
)
_APART = re.compile(rf"{listing.BULLET}|[#>]|(?<=\n)\|")
_NO_CELL = re.compile(r"\W*(?:no|nein|non|ne)\W*", re.IGNORECASE)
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
    opens_another: bool

    def is_revoked(self) -> bool:
        return wording.is_revoked(self.heading, self.before, self.after, self.following)

    def is_denied(self) -> bool:
        return wording.is_denied(self.heading, self.before, self.passage, self.after)

    def is_done(self) -> bool:
        label = self.before.rpartition(":")[0]
        return "[x]" in self.before.lower() or wording.says_done(f"{self.heading} {label}", self.after)

    def is_qualified(self) -> bool:
        return not self.opens_another and wording.is_qualified(self.before, self.passage, self.after, self.following)


def count_sentences(text: str) -> int:
    return len(_starts_in(text.strip())) + 1


def _starts_in(text: str) -> list[int]:
    """Where the sentences after the first begin. A summary's lines may be wrapped in the middle of one."""
    starts: list[int] = []
    for gap in breaks(text):
        before, after = text[max(0, gap.start() - 20) : gap.start()], text[gap.end() : gap.end() + 20]
        is_wrapped = _GOES_ON.match(text, gap.end()) or (
            _LAST_WORD.search(before) and not re.match(rf"{listing.BULLET}|[#\n]", after)
        )
        if gap[0] != "\n" or not is_wrapped:
            is_after_a_stop = gap[0] == "\n" and before.rstrip("\"'”’)* ").endswith((".", "!", "?"))
            starts.append(_end_of(_SPACE, text, gap.end()) if is_after_a_stop else gap.end())
    return sorted(set(starts))


class Layout:
    def __init__(self, text: str, wanted: Iterable[str]) -> None:
        self.text = text
        self.copies = {part: [found.span() for found in _pattern_of(part).finditer(text)] for part in wanted}
        self._quoted = sorted(span for spans in self.copies.values() for span in spans)
        self._starts = [0, *_starts_in(text), len(text) + 1]
        self._lines = list(_outline(text))

    def sentences(self) -> list[Span]:
        """Without their bullets."""
        bare = ((_end_of(LINE_START, self.text, start), end) for start, end in pairwise(self._starts))
        return [(start, end) for start, end in bare if self.text[start:end].strip()]

    def place(self, start: int, end: int) -> Place:
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)
        opening, closing = max(self._starts[first], start - _REACH_CHARS), min(self._starts[last], end + _REACH_CHARS)
        following = self.unquoted(closing, min(self._starts[min(last + 1, len(self._starts) - 1)], end + _REACH_CHARS))
        is_apart = _APART.match(self.text, closing) or following.rstrip(" *\n").endswith(":")
        parts = [self.text[opening:start], self.text[start:end], self.text[end:closing]]
        # The passage's own full stop may be a decimal point here.
        is_decimal = re.match(r"\d[.,]\d", self.text[max(start, end - 2) : end + 1])
        is_cut = bool(is_decimal) or numerals.is_cut(*map(numerals.fold, parts))
        before, after = self.unquoted(opening, start), self.unquoted(end, closing)
        line, heading, columns = self._lines[bisect_right(self._lines, start, key=itemgetter(0)) - 1]
        if columns:
            after = _with_columns(after, columns[self.text.count("|", line, end) :])
        # A longer anchor may begin with this one, and its rest is then no remark.
        is_opening = bisect_right(self._quoted, (start, end)) < bisect_right(self._quoted, (start + 1, 0))
        following = "" if is_apart else following
        return Place(self._heading(*heading), before, parts[1], after, following, is_cut, is_opening)

    def unquoted(self, start: int, end: int) -> str:
        """Without the anchors that stand there whole, since one rule's `never` says nothing about its neighbour."""
        pieces = []
        for number in range(bisect_right(self._quoted, (start, 0)), bisect_right(self._quoted, (end, 0))):
            if (span := self._quoted[number])[1] <= end:
                pieces.append(self.text[start : span[0]])
                start = max(start, span[1])
        return " ".join([*pieces, self.text[start:end]])

    def _heading(self, start: int, end: int) -> str:
        # Only the last sentence of a line that ends in a colon introduces the list.
        if self.text.endswith(":", start, end):
            start = max(start, self._starts[bisect_right(self._starts, end - 1) - 1])
        return self.unquoted(max(start, end - _REACH_CHARS), end)


def _outline(text: str) -> Iterator[tuple[int, Span, list[str]]]:
    """Each line's start, its nearest heading, and the heads of its table's columns."""
    yield 0, (0, 0), []
    above: list[tuple[tuple[int, int], Span]] = []
    columns: list[str] = []
    previous_end, is_opening = 0, False
    for line in _LINE.finditer(text):
        words, bullet = line["words"].rstrip(), line["bullet"]
        is_heading = bool(line["rule"] or _HEADING.fullmatch(words))
        # Dashes may stand below a numbered item without an indent.
        depth = len(line["indent"]), 0 if not bullet else 1 if bullet[0].isdigit() else 2
        is_paragraph = not bullet and text.count("\n", previous_end, line.start()) > 1
        # A heading's list ends where a paragraph begins, and an item heads only what is deeper.
        if is_paragraph and not is_opening:
            above.clear()
        while above and (above[-1][0] > depth or (above[-1][0] == depth and (bullet or is_heading))):
            above.pop()
        columns = (columns or words.split("|")) if words.startswith("|") else []
        yield line.start(), above[-1][1] if above else (0, 0), columns
        if is_heading:
            above.append((depth, (line.start("words"), line.start("words") + len(words))))
        previous_end, is_opening = line.end(), is_heading


def _with_columns(cells: str, columns: list[str]) -> str:
    """A `No` means `not active` in one column, and `not violated` in another. Under `Why`, a cell is a reason."""
    heads = (terms.fold(head).replace("still ", "").strip() for head in columns[: cells.count("|") + 1])
    return "|".join(
        f" not {head}" if _NO_CELL.fullmatch(cell) else f" {head} {cell}" if wording.REASON.match(head) else cell
        for cell, head in zip_longest(cells.split("|"), heads, fillvalue="")
    )


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _pattern_of(text: str) -> re.Pattern[str]:
    """Finds the text with any white space, but not as part of a longer word."""
    words = text.split()
    before = _NOT_AFTER * bool(_SPACED.match(words[0][0]))
    after = _NOT_BEFORE * bool(_SPACED.match(words[-1][-1]))
    return re.compile(before + r"\s+".join(map(re.escape, words)) + after)
