"""Putting a context together: anchors, the core, what matters from earlier, and the latest turns."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter

from secure_memory._base import clock
from secure_memory._core.store import Work
from secure_memory.errors import BudgetTooSmall
from secure_memory.language.reading import CLOSING, OPENING
from secure_memory.memory import progress, quarantine
from secure_memory.memory.context.choosing import SECTIONS, Wanted, choose, from_offers
from secure_memory.memory.context.earlier import Earlier
from secure_memory.memory.context.quoting import PREFACE, Line
from secure_memory.memory.context.turn import CARRIED, mark_of
from secure_memory.memory.context.turns import Latest, Turns
from secure_memory.records import Anchor, Context

MOST_CHARS_A_TOKEN = 5
_HEADINGS = {"rule": "Rules", "todo": "To do", "decision": "Decisions", "progress": "Progress"}
_NOTE = "{} more messages and {} entries of this session and person are not shown: use recall."
_WITHHELD_NOTE = "The policy withholds some of what is known of this person. Recall does not find it."
_GAP = "(messages left out)"
_ANCHORS_NOTE = "{} more anchors did not fit."
# The heading of the latest turns, the note, and the wrapping of the block as a message.
_RESERVED = len(PREFACE) + len(_NOTE) + len(CARRIED) + 70


def anchor_text(anchor: Anchor) -> str:
    notes = {"Evidence": anchor.evidence, "Verify": anchor.verify}
    return "\n".join([f"- {anchor.text}", *(f"  {name}: {note}" for name, note in notes.items() if note)])


def anchor_lines(pinned: list[Anchor]) -> list[str]:
    lines = []
    for kind, heading in _HEADINGS.items():
        if found := [anchor_text(anchor) for anchor in pinned if anchor.kind == kind]:
            lines += [f"## {heading}", *found]
    return lines


def within_tokens(
    work: Work, session: str, max_chars: int, max_tokens: int, count: Callable[[str], int], wanted: Wanted
) -> Context:
    """Search for the largest budget in characters whose context has few enough tokens."""
    rules = "\n".join(anchor.text for anchor in wanted.anchors if anchor.kind == "rule")
    if rules and count(rules) > max_tokens:
        raise BudgetTooSmall

    def size(context: Context) -> int:
        as_messages = [message["content"] for message in context.messages[:1]]
        as_messages += [json.dumps(message, ensure_ascii=False) for message in context.messages[1:]]
        return max(count(context.text), count("\n".join(as_messages)))

    fits, too_large = len(rules), min(max_chars, max(len(rules), max_tokens * MOST_CHARS_A_TOKEN))
    if size(best := build(work, session, too_large, wanted)) <= max_tokens:
        return best
    best = build(work, session, fits, wanted)
    while too_large - fits > max(1, fits // 20):
        context = build(work, session, middle := (fits + too_large) // 2, wanted)
        if size(context) <= max_tokens:
            best, fits = context, middle
        else:
            too_large = middle
    return best


def build(work: Work, session: str, max_chars: int, wanted: Wanted) -> Context:
    work.is_behind |= progress.is_by_earlier_version(work)
    turns, known = Turns.of(work, wanted.among), wanted.remembered
    total, last_place = turns.extent(work, session)
    if withheld := quarantine.count(work):
        total -= quarantine.count_hidden(work, session)
    head = [OPENING, *anchor_lines(wanted.anchors)]
    room = max_chars - sum(len(line) + 1 for line in head) - len(CLOSING)
    if room < 0:
        return replace(_anchors_alone(wanted, max_chars, total, known.count), withheld=withheld)
    notice = [_WITHHELD_NOTE] * (withheld and room > len(_WITHHELD_NOTE))
    room -= sum(len(line) + 1 for line in notice)

    lines, latest = list[Line](), Latest([], 0, False)
    shared = from_offers(wanted.offers, room - _RESERVED)
    if room > _RESERVED:
        with work.unshown():
            lines, latest = choose(work, turns, session, room - _RESERVED - sum(len(one) + 1 for one in shared), wanted)
    shown = {item for turn in latest.turns for item in (turn.item, *turn.quoted)}
    shown |= {item for line in lines for item in line.items}
    work.release(shown)
    left_out = {"anchors": 0, "messages": total - len(latest.turns), "entries": known.count - len(known.items & shown)}
    note = [_NOTE.format(left_out["messages"], left_out["entries"])] * (any(left_out.values()) and room > _RESERVED)
    note += notice
    before = [*head, *[PREFACE] * bool(shown or shared), *shared, *_sections(lines)]
    quoted = ["## Latest turns", *(turn.line for turn in latest.turns)] if latest.turns else []
    if latest.turns and latest.turns[0].place < latest.start - 1:
        quoted.insert(2, _GAP)
    carried = [json.loads(turn.message) for turn in latest.turns if turn.message]
    mark = [mark_of(carried, last_place)] if carried else []
    notices = dict.fromkeys(notice for turn in latest.turns for notice in turn.notices)
    messages = [{"role": "system", "content": "\n".join([*before, *notices, *note, *mark, CLOSING])}, *carried]
    is_degraded = session in Earlier.of(work).degraded or turns.is_far_behind(work)
    return Context("\n".join([*before, *quoted, *note, CLOSING]), messages, left_out, is_degraded, withheld)


def _anchors_alone(wanted: Wanted, max_chars: int, messages: int, known: int) -> Context:
    """Every rule, and then whichever other anchors fit. With no room for a frame, the bare rules."""
    pinned, count = wanted.anchors, len(wanted.anchors) + wanted.unread_anchors
    kept = [anchor for anchor in pinned if anchor.kind == "rule"]

    def framed(some: list[Anchor]) -> str:
        return "\n".join([OPENING, *anchor_lines(some), _ANCHORS_NOTE.format(count - len(some)), CLOSING])

    room, kinds = max_chars - len(framed(kept)), {anchor.kind for anchor in kept}
    for anchor in (anchor for anchor in pinned if anchor.kind != "rule"):
        heading = len(f"## {_HEADINGS[anchor.kind]}\n") * (anchor.kind not in kinds)
        if (cost := heading + len(anchor_text(anchor)) + 1) <= room:
            room -= cost
            kept.append(anchor)
            kinds.add(anchor.kind)
    if len(text := framed(kept)) > max_chars and len(text := "\n".join(rule.text for rule in kept)) > max_chars:
        raise BudgetTooSmall
    left_out = {"anchors": count - len(kept), "messages": messages, "entries": known}
    return Context(text, [{"role": "system", "content": text}] if text else [], left_out, degraded=False)


def _sections(lines: list[Line]) -> Iterator[str]:
    for section in SECTIONS:
        found, day = sorted((line for line in lines if line.section == section), key=attrgetter("order")), None
        yield from [f"## {section}"] * bool(found)
        for line in found:
            if line.day not in (None, day):
                day = line.day
                yield f"### {clock.from_micros(line.order[0]).date()}"
            yield line.text
