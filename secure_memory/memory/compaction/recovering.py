"""After a host has compacted: its summary goes into the archive, and comes back with every anchor."""

import re
from dataclasses import dataclass, replace
from typing import Any

from secure_memory._core.store import Work
from secure_memory.language import terms
from secure_memory.language.judge import judging, layout, listing
from secure_memory.language.reading import CLOSING, OPENING
from secure_memory.memory import archive
from secure_memory.memory.context.assembly import anchor_lines, anchor_text
from secure_memory.memory.context.quoting import one_line
from secure_memory.records import Anchor, Context

SUMMARY_HEADING = "## Summary"
_POINTER = "[pinned above]"
# Under any other heading, such as `Postponed:`, the anchor's place may say something new about it.
_PLAIN_HEADING = re.compile(
    r"(?:\W|\d|rules?|constraints?|to ?dos?|tasks?|decisions?|progress|summary|anchors?|notes?|reminders?|remember"
    r"|open|pending|key|important|standing|pinned|active|agreed|previously|non-negotiable|current|conversation|and"
    r"|regeln?|regles?|reglas?|pravidl[ao])*+"
)
_LONGEST_INDENT = 80
_LINE_END = re.compile(r"\.?[ \t]*+(?:\n(?![ \t]+\S)|\Z)")
_EMPTY_SECTION = re.compile(r"^## (?:Rules|To do|Decisions|Progress)\n(?=\s*(?:#|\Z))", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Recovered:
    """Go on with `summary`, which is the host's under every anchor, or with `context`.

    `grades` say what the host's summary had kept by itself. Only a Provider ever leaves `context` None.
    """

    summary: str
    context: Context | None
    grades: list[judging.Grade]


def as_message(summary: str) -> dict[str, Any]:
    return {"role": "user", "content": summary, "isCompactSummary": True}


def archive_once(work: Work, session: str, prepared: archive.Prepared) -> None:
    """The same summary with nothing said in between is a repeated call."""
    query = "SELECT raw FROM messages WHERE session = ? ORDER BY place DESC LIMIT 1"
    if work.without_seeing(lambda: work.select(query, (session,)) != [{"raw": prepared.row["raw"]}]):
        archive.add(work, [prepared])


def recovered(summary: str, anchors: list[Anchor], context: Context | None) -> Recovered:
    if context and not summary.strip():
        context = replace(context, degraded=True)
    listed = [listing.Listed(anchor.text, anchor.kind, anchor.evidence) for anchor in anchors]
    grades = judging.grade_all(listed, summary)
    kept = [anchor for anchor, grade in zip(anchors, grades, strict=True) if grade.verdict == "verbatim"]
    # Before our blocks are unwrapped, since an anchor may itself hold their delimiters.
    return Recovered(_enriched(_without_copies(re.sub(r"\r\n?", "\n", summary), kept), anchors), context, grades)


def _without_copies(summary: str, anchors: list[Anchor]) -> str:
    """Only a copy that stands alone says nothing but the anchor. Its line goes, or its sentence becomes a pointer."""
    wanted = {part for anchor in anchors for part in (anchor_text(anchor).removeprefix("- "), anchor.text)}
    found = layout.Layout(summary, wanted)
    pieces, done = [], 0
    for start, end in sorted((span for spans in found.copies.values() for span in spans), key=lambda s: (s[0], -s[1])):
        if start < done or not _stands_alone(found.place(start, end)):
            continue
        line = max(done, summary.rfind("\n", max(0, start - _LONGEST_INDENT), start) + 1)
        is_first = summary[line - 1 : line] in ("", "\n") and layout.LINE_START.fullmatch(summary, line, start)
        if is_first and (line_end := _LINE_END.match(summary, end)):
            pieces.append(summary[done:line])
            done = line_end.end()
        elif end - start > len(_POINTER):
            pieces += [summary[done:start], _POINTER]
            done = end
    return "".join([*pieces, summary[done:]])


def _stands_alone(place: layout.Place) -> bool:
    is_bare = not place.after.strip(". \t\n") and _PLAIN_HEADING.fullmatch(terms.fold(place.heading + place.before))
    return bool(is_bare) and not place.is_cut


def _enriched(summary: str, anchors: list[Anchor]) -> str:
    """Inside our block the summary is not mined when it returns, and quoted it cannot pass for a rule."""
    # The same text may be pinned both to the session and to all.
    anchors = list({anchor_text(anchor): anchor for anchor in anchors}.values())
    summary = _EMPTY_SECTION.sub("", _unwrapped(summary) + "\n")
    quoted = [_quoted(line) for line in summary.strip().splitlines()]
    lines = [*anchor_lines(anchors), *[SUMMARY_HEADING] * bool(quoted), *quoted]
    return "\n".join([OPENING, *lines, CLOSING]) if lines else ""


def _quoted(line: str) -> str:
    indent = line[: len(line) - len(line.lstrip(" \t"))]
    return f"> {indent}{one_line(line)}".rstrip()


def _unwrapped(summary: str) -> str:
    """Of an earlier block of ours, only the summary in it stays: its anchors may have been finished since."""
    kept, *blocks = summary.split(OPENING)
    parts = [kept]
    for block in blocks:
        inside, closing, after = block.partition(CLOSING)
        before, heading, earlier = inside.partition(f"\n{SUMMARY_HEADING}\n")
        # A block that was cut off may run into the host's own words.
        is_ours = closing and before.startswith("\n") and (heading or not before.strip() or "\n## " in before)
        parts += [before * (not is_ours), re.sub(r"(?m)^> ?", "", earlier), after]
    return "\n".join(part.strip("\n") for part in parts if part.strip())
