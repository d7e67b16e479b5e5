"""Grading anchors against a summary. It reads words, and asks the change model where that is installed."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import accumulate, groupby
from typing import Literal

from secure_memory._base import inputs
from secure_memory._base.logs import log
from secure_memory._base.text import normalize
from secure_memory.errors import ModelUnavailable
from secure_memory.language import languages, models
from secure_memory.language.judge import layout, listing, paraphrases, wording
from secure_memory.records import Anchor

Verdict = Literal["verbatim", "paraphrased", "lost"]
MAX_SUMMARY_CHARS = 2**24
_BEST_RUNS = 4
# `recover` waits for the model, whose time grows with the pairs of an anchor and a sentence, and with their length.
_PAIRS_PER_ANCHOR, _MOST_PAIRS, _MOST_BYTES, _BYTES_READ_OF_A_PAIR = 3, 16, 2400, 500
_LIKELY_CHANGE = 0.95
_HEADS = re.compile(r"\A#|:[*\s]*+\Z")


@dataclass(frozen=True, slots=True)
class Grade:
    """A lost anchor has a `reason`: missing, changed, negation_changed, denied, qualified or no_evidence."""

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
    So is a copy with an unknown remark on it, and one that the change model, if installed, finds taken back later.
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
    changed = grader.changed_later({grade.text for grade in grades if grade.verdict != "lost"})
    return [replace(grade, verdict="lost", reason="denied") if grade.text in changed else grade for grade in grades]


def _normal(text: str) -> str:
    return re.sub(r"\r\n?", "\n", normalize("NFC", listing.as_typed(text)))


class _Grader:
    def __init__(self, summary: layout.Layout) -> None:
        self._summary = summary
        self._sentences = summary.sentences()
        self._keys: dict[paraphrases.Reader, list[tuple[str, ...]]] = {}
        self._found: dict[str, tuple[paraphrases.Statement, int]] = {}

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
        if upheld := [place for place in whole if not place.is_denied()]:
            if any(place.is_qualified() for place in upheld):
                return "lost", "qualified"
            if any(statement.is_contradicted_by(self._summary.unquoted(*span)) for span in near):
                return "lost", "negation_changed"
            self._found[wanted] = statement, spans[0][1]
            return "verbatim" if copies else "paraphrased", None
        if places:
            return "lost", "denied" if whole else "changed"
        if not near:
            return "lost", "missing"
        is_negated_alike = (wording.negations(self._summary.text[a:b]) == wording.negations(wanted) for a, b in near)
        return "lost", "changed" if any(is_negated_alike) else "negation_changed"

    def changed_later(self, kept: set[str]) -> set[str]:
        """Those that the change model finds replaced, ended or corrected. Each has its closest sentence read first."""
        changed: set[str] = set()
        pairs = sorted((rank, text, later) for text in kept for rank, later in enumerate(self._closest(text)))
        spent = accumulate(min(len(f"{a}{b}".encode(errors="replace")), _BYTES_READ_OF_A_PAIR) for _, a, b in pairs)
        try:
            if pairs and (model := models.change_model()):
                for (_, text, later), size in zip(pairs[:_MOST_PAIRS], spent, strict=False):
                    if size <= _MOST_BYTES and model.chances(text, later).sum() >= _LIKELY_CHANGE:
                        changed.add(text)
        except ModelUnavailable as error:
            log.warning("model.unusable", code=error.code)
        return changed

    def _closest(self, kept: str) -> list[str]:
        """The next sentence, and later ones that share words with the anchor. None is a heading or holds an anchor."""
        (statement, behind), summary = self._found[_normal(kept)], self._summary
        wanted, first = set(statement.keys) - languages.EVERY_STOP_WORD, bisect_left(self._sentences, (behind, 0))
        shared = (len(wanted.intersection(keys)) for keys in self._keys[statement.reader][first + 1 :])
        scored = zip([len(wanted) + 1, *shared], self._sentences[first:], strict=False)
        read = ((score, summary.text[a:b], summary.unquoted(a, b)) for score, (a, b) in scored if score)
        free = ((score, text.strip()) for score, text, rest in read if text == rest and not _HEADS.search(text))
        return [text for _, text in nlargest(_PAIRS_PER_ANCHOR, free)]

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
