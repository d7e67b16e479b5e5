"""Grading anchors against a summary. It reads words, not meaning, and in doubt says `lost`."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from secure_memory import inputs
from secure_memory.memory.compaction import listing, wording
from secure_memory.memory.search import languages, terms
from secure_memory.records import Anchor

Verdict = Literal["verbatim", "paraphrased", "lost"]
MAX_SUMMARY_CHARS = 2**24

_BREAK = re.compile(
    r"(?<!\b[A-Z])(?<!\b[DM]r)(?<!\bM[rs]s)[.!?][\"'”’)*]*\s+(?![a-z])|[。！？]|\n(?![ \t]*[a-zà-ž(])|\n\n"
)
_LINE_START = re.compile(rf"^(?:[ \t]*>)*(?:{listing.BULLET})?", re.MULTILINE)
_HEADING = re.compile(
    r"^[ \t>]*+(?:#.*|\*\*.*\*\*|.*:\**+"
    r"|.{0,200}\b(?i:following|folgenden?|suivante?s|siguientes|následující)\b.{0,200})[ \t]*+$",
    re.MULTILINE,
)
_LAST_WORD = re.compile(r"(?:\b(that|dass|que|že|to|not|never|longer|is|was|the)|,)[ \t]*$")
# What would make the first or last word of an anchor part of a longer word, number or identifier.
_NOT_AFTER = r"(?<![^\W_])(?<![^\W_][-_./@])"
_NOT_BEFORE = r"(?![^\W_]|[-_./@+#]+[^\W_]|\+)"
_NOT_AFTER_FOR_A_DIGIT = r"(?<!\d[,:'’ ])(?<![-−.])"
_NOT_BEFORE_FOR_A_DIGIT = r"(?![,:'’]\d| \d{3}\b| ?%| (?i:k|thousand|[mb]illion\w*|mil|mille|tausend|tisíc)\b)"
_SPACED = re.compile(rf"[^\W_{terms.UNSPACED}]")
_REACH_CHARS = 1000


@dataclass(frozen=True, slots=True)
class Grade:
    """A lost anchor has a `reason`: missing, changed, negation_changed, denied or no_evidence."""

    text: str
    kind: str | None
    grade: Verdict
    reason: str | None


@dataclass(frozen=True, slots=True)
class Judgement:
    grades: list[Grade]
    verbatim: int
    paraphrased: int
    lost: int
    verbatim_percent: float


def judge(anchors: str | Iterable[str | Anchor], summary: str) -> Judgement:
    """Grade each anchor as verbatim, paraphrased or lost. Raises InvalidInput if there is none.

    As one string, `anchors` is a block from `preserve` or `context`, JSON, or a list with one anchor a line. Verbatim
    allows for other white space. A changed number, name or negation is lost, as is a decision without its evidence.
    """
    grades = grade_all(listing.read(anchors), inputs.check_text(summary, "summary", most=MAX_SUMMARY_CHARS, blank=True))
    verbatim, paraphrased = (sum(found.grade == wanted for found in grades) for wanted in ("verbatim", "paraphrased"))
    return Judgement(grades, verbatim, paraphrased, len(grades) - verbatim - paraphrased, 100 * verbatim / len(grades))


def grade_all(anchors: list[listing.Listed], summary: str) -> list[Grade]:
    reader, grades = _Summary(summary, anchors), []
    for anchor in anchors:
        verdict, reason = reader.grade(anchor.text)
        if verdict != "lost" and anchor.evidence and anchor.kind in (None, "decision"):
            support, _ = reader.grade(anchor.evidence)
            if support != "verbatim":
                verdict, reason = support, "no_evidence" if support == "lost" else None
        grades.append(Grade(anchor.text, anchor.kind, verdict, reason))
    return grades


def pattern_of(text: str) -> re.Pattern[str]:
    """Finds the text with any white space, but not as part of a longer word or number."""
    words = text.split()
    first, last = words[0][0], words[-1][-1]
    before = _NOT_AFTER * bool(_SPACED.match(first)) + _NOT_AFTER_FOR_A_DIGIT * first.isdigit()
    after = _NOT_BEFORE * bool(_SPACED.match(last)) + _NOT_BEFORE_FOR_A_DIGIT * last.isdigit()
    after += r"(?!\d)" * bool(re.search(r"\d[.,]$", words[-1]))
    return re.compile(before + r"\s+".join(map(re.escape, words)) + after)


def _normal(text: str) -> str:
    return re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", listing.as_typed(text)))


class _Summary:
    def __init__(self, text: str, anchors: list[listing.Listed]) -> None:
        self._text = text = _normal(text)
        wanted = {part for anchor in anchors for part in (anchor.text, anchor.evidence) if part}
        self._spans = {part: [found.span() for found in pattern_of(_normal(part)).finditer(text)] for part in wanted}
        self._quoted = sorted(span for spans in self._spans.values() for span in spans)
        ends = (found.end() for found in _BREAK.finditer(text) if not self._runs_on(found))
        self._starts = [0, *ends, len(text) + 1]
        self._headings = [found.span() for found in _HEADING.finditer(text)]
        self._claims: dict[int, list[tuple[int, int, wording.Claim]]] = {}

    def grade(self, wanted: str) -> tuple[Verdict, str | None]:
        around = [self._around(start, end) for start, end in self._spans[wanted]]
        # Having the words once more elsewhere does not take a revocation back.
        if around and (any(map(wording.revocations, around)) or all(map(wording.denies, around))):
            return "lost", "denied"
        if around:
            return "verbatim", None
        language = languages.guess(terms.words_of(terms.fold(wanted)))
        claim, reason = wording.Claim.of(_normal(wanted), language), "missing"
        for start, end, other in self._passages(language, len(_BREAK.findall(wanted.strip())) + 1):
            difference = claim.difference(other)
            if difference is None and not wording.denies(self._around(start, end)):
                return "paraphrased", None
            if reason == "missing":
                reason = difference or "denied"
        return "lost", reason

    def _runs_on(self, found: re.Match[str]) -> bool:
        """Whether a line was wrapped in the middle of its sentence."""
        is_before_an_item = re.match(rf"{listing.BULLET}|[#\n]", self._text[found.end() : found.end() + 20])
        before = self._text[max(0, found.start() - 20) : found.start()]
        return found[0] == "\n" and not is_before_an_item and bool(_LAST_WORD.search(before))

    def _passages(self, language: int, length: int) -> Iterator[tuple[int, int, wording.Claim]]:
        """Every run of that many sentences."""
        key = length * len(languages.NAMES) + language
        if key not in self._claims:
            spans = zip(self._starts, self._starts[min(length, len(self._starts) - 1) :], strict=False)
            cut = ((start, self._text[start:end].rstrip()) for start, end in spans)
            bare = ((start, start + len(text), _LINE_START.sub("", text)) for start, text in cut if text)
            self._claims[key] = [(start, end, wording.Claim.of(text, language)) for start, end, text in bare]
        return iter(self._claims[key])

    def _around(self, start: int, end: int) -> str:
        """What could deny a passage: its heading, the rest of its sentence, and a next sentence that points back."""
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)
        opening, closing = max(self._starts[first], start - _REACH_CHARS), min(self._starts[last], end + _REACH_CHARS)
        parts = [self._unquoted(opening, start), self._unquoted(end, closing)]
        following = self._unquoted(closing, min(self._starts[min(last + 1, len(self._starts) - 1)], end + _REACH_CHARS))
        is_apart = re.match(rf"{listing.BULLET}|[#>]", following) or following.rstrip(" *\n").endswith(":")
        if not is_apart and wording.revokes_the_last(following):
            parts.append(following)
        if above := bisect_right(self._headings, start, key=lambda span: span[1]):
            heading_start, heading_end = self._headings[above - 1]
            between = self._text[heading_end:opening].strip()
            # A heading's list ends where a paragraph begins.
            if not re.search(rf"\n\n(?!{listing.BULLET})", f"{between and self._text[heading_end:start].lstrip()}."):
                parts.append(self._unquoted(heading_start, heading_end))
        return " . ".join(parts)

    def _unquoted(self, start: int, end: int) -> str:
        """Without the anchors that stand there whole, since one rule's `never` says nothing about its neighbour."""
        pieces = []
        for number in range(bisect_right(self._quoted, (start, 0)), bisect_right(self._quoted, (end, 0))):
            if (span := self._quoted[number])[1] <= end:
                pieces.append(self._text[start : span[0]])
                start = max(start, span[1])
        return " ".join([*pieces, self._text[start:end]])
