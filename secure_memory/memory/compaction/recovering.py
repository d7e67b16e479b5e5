"""After a host has compacted: its summary goes into the archive, and comes back with every anchor."""

import re
from dataclasses import dataclass, replace
from typing import Any

from secure_memory.memory import archive
from secure_memory.memory.compaction import judging, listing
from secure_memory.memory.context.assembly import anchor_lines, anchor_text
from secure_memory.memory.context.quoting import one_line
from secure_memory.memory.text import CLOSING, OPENING
from secure_memory.records import Anchor, Context
from secure_memory.store.work import Work

SUMMARY_HEADING = "## Summary"
_POINTER = "[pinned above]"
# A shorter anchor, such as a name, may stand in a sentence for other reasons.
_LEAST_REPLACED_CHARS = 12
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
    if work.execute(query, (session,)).fetchone() != (prepared.row["raw"],):
        archive.add(work, [prepared])


def recovered(summary: str, anchors: list[Anchor], context: Context | None) -> Recovered:
    if context and not summary.strip():
        context = replace(context, degraded=True)
    listed = [listing.Listed(anchor.text, anchor.kind, anchor.evidence) for anchor in anchors]
    return Recovered(_enriched(summary, anchors), context, judging.grade_all(listed, summary))


def _enriched(summary: str, anchors: list[Anchor]) -> str:
    """Inside our block the summary is not mined when it returns, and quoted it cannot pass for a rule."""
    # The same text may be pinned both to the session and to all.
    anchors = list({anchor_text(anchor): anchor for anchor in anchors}.values())
    longest_first = sorted(anchors, key=lambda anchor: -len(anchor.text))
    summary = re.sub(r"\r\n?", "\n", summary)
    # First, since an anchor may itself hold our delimiters.
    for anchor in longest_first:
        for whole in (anchor_text(anchor).removeprefix("- "), anchor.text):
            line = rf"(?m)^(?:{listing.BULLET})?{judging.pattern_of(whole).pattern}\.?[ \t]*$\n?"
            summary = re.sub(line, "", summary)
    summary = _EMPTY_SECTION.sub("", _unwrapped(summary) + "\n")
    for anchor in longest_first:
        if len(anchor.text) >= _LEAST_REPLACED_CHARS:
            summary = judging.pattern_of(anchor.text).sub(_POINTER, summary)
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
