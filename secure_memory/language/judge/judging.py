"""Grading anchors against a summary. It reads words, not meaning, and in doubt says `lost`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import nlargest
from itertools import accumulate, groupby
from typing import Literal

from secure_memory._base import inputs
from secure_memory._base.text import normalize
from secure_memory.language.judge import layout, listing, paraphrases, wording
from secure_memory.records import Anchor

Verdict = Literal["verbatim", "paraphrased", "lost"]
MAX_SUMMARY_CHARS = 2**24
_BEST_RUNS = 4


@dataclass(frozen=True, slots=True)
class Grade:
    """A lost anchor has a `reason`: missing, changed, negation_changed, denied or no_evidence."""

    text: str
    kind: str | None
    verdict: Verdict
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
    verdicts = [found.verdict for found in grades]
    verbatim, paraphrased = verdicts.count("verbatim"), verdicts.count("paraphrased")
    return Judgement(grades, verbatim, paraphrased, len(grades) - verbatim - paraphrased, 100 * verbatim / len(grades))


def grade_all(anchors: list[listing.Listed], summary: str) -> list[Grade]:
    wanted = {_normal(part) for anchor in anchors for part in (anchor.text, anchor.evidence) if part}
    grader, grades = _Grader(layout.Layout(_normal(summary), wanted)), []
    for anchor in anchors:
        verdict, reason = grader.grade(_normal(anchor.text), is_todo=anchor.kind == "todo")
        if verdict != "lost" and anchor.evidence and anchor.kind in (None, "decision"):
            support, _ = grader.grade(_normal(anchor.evidence))
            if support != "verbatim":
                verdict, reason = support, "no_evidence" if support == "lost" else None
        grades.append(Grade(anchor.text, anchor.kind, verdict, reason))
    return grades


def _normal(text: str) -> str:
    return re.sub(r"\r\n?", "\n", normalize("NFC", listing.as_typed(text)))


class _Grader:
    def __init__(self, summary: layout.Layout) -> None:
        self._summary = summary
        self._sentences = summary.sentences()
        self._keys: dict[paraphrases.Reader, list[tuple[str, ...]]] = {}

    def grade(self, wanted: str, *, is_todo: bool = False) -> tuple[Verdict, str | None]:
        statement = paraphrases.Statement(wanted)
        near = list(self._passages_like(statement, layout.count_sentences(wanted)))
        copies = self._summary.copies[wanted]
        spans = copies or [
            (start + first, start + last)
            for start, end in near
            for first, last in statement.places_in(self._summary.text[start:end])
        ]
        places = {self._summary.place(*span) for span in spans}
        whole = [place for place in places if not place.is_cut]
        # Having the words once more elsewhere does not take a revocation back.
        if any(place.is_revoked() or (is_todo and place.is_done()) for place in whole):
            return "lost", "denied"
        if any(not place.is_denied() for place in whole):
            if any(statement.is_contradicted_by(self._summary.unquoted(*span)) for span in near):
                return "lost", "negation_changed"
            return "verbatim" if copies else "paraphrased", None
        if places:
            return "lost", "denied" if whole else "changed"
        if not near:
            return "lost", "missing"
        is_negated_alike = (wording.negations(self._summary.text[a:b]) == wording.negations(wanted) for a, b in near)
        return "lost", "changed" if any(is_negated_alike) else "negation_changed"

    def _passages_like(self, statement: paraphrases.Statement, length: int) -> Iterator[layout.Span]:
        """Runs of that many sentences that have half of the statement's words."""
        if (reader := statement.reader) not in self._keys:
            read = (reader.words(self._summary.text[start:end]) for start, end in self._sentences)
            self._keys[reader] = [tuple(word.key for word in words) for words in read]
        wanted = set(statement.keys)
        shared = [wanted.intersection(keys) for keys in self._keys[reader]]
        totals = [0, *accumulate(map(len, shared))]
        scores = {at: totals[min(at + length, len(shared))] - totals[at] for at, keys in enumerate(shared) if keys}
        # A long statement has as many overlapping runs as sentences, and to read them all takes quadratic time.
        overlapping = (starts for _, starts in groupby(scores, lambda at: at // length))
        for first in (at for starts in overlapping for at in nlargest(_BEST_RUNS, starts, scores.__getitem__)):
            run = shared[first : first + length]
            if len(set().union(*run)) * 2 >= len(wanted):
                yield self._sentences[first][0], self._sentences[first + len(run) - 1][1]
