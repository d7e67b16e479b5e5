"""Naming the damage in an export that has already failed. This is the likeliest reading, and decides nothing."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson

from secure_memory.errors import VerificationFailed
from secure_memory.verify import merkle
from secure_memory.verify.checkpoints import Checkpoint

_WORDS = {
    "edit": "was edited",
    "insertion": "has an inserted line in its place",
    "removal": "was removed",
    "reordering": "is out of order",
    "truncation": "is cut off",
}


def parse(line: bytes) -> dict[str, Any]:
    """The event on a line, or an empty dict."""
    try:
        event = orjson.loads(line)
    except orjson.JSONDecodeError:
        return {}
    return event if type(event) is dict else {}


def diagnose(
    line: bytes, rest: Iterator[bytes], previous: str | None, tree: merkle.GrowingTree, checkpoint: Checkpoint
) -> VerificationFailed:
    """`line` is the first that does not follow `tree`, whose last leaf is `previous` if the export holds that."""
    damage, seq = _damage(line, rest, previous, tree, checkpoint)
    return VerificationFailed(f"Event {seq} {_WORDS[damage]}.", damage=damage, event=seq)


def _damage(
    line: bytes, rest: Iterator[bytes], previous: str | None, tree: merkle.GrowingTree, checkpoint: Checkpoint
) -> tuple[str, int]:
    seq, event, following = tree.size, parse(line), next(rest, b"")
    claimed, leaf = event.get("seq"), merkle.leaf_hash(line[:-1]).hex()
    is_vouched_for = parse(following).get("prev") == leaf
    lines_left, comes_later = 1, False
    for later in chain([following] if following else [], rest):
        lines_left += 1
        comes_later = comes_later or parse(later).get("seq") == seq

    if seq + lines_left > checkpoint.size:
        if seq < checkpoint.size and not comes_later:
            # The surplus is a line break inside an event, not a new event.
            return "edit", seq
        # A forger can give a line the right number and link, so that only the true event after it fails to fit.
        is_true = is_vouched_for or (not following and tree.root() != checkpoint.root)
        return "insertion", seq - 1 if claimed == seq - 1 and leaf != previous and is_true else seq
    if not following and not line.endswith(b"\n"):
        return "truncation", seq
    if claimed == seq and seq and previous:
        # The link is broken: by an edit of the event before, or of this line's `prev`.
        if not following:
            tree.append(merkle.leaf_hash(line[:-1].replace(orjson.dumps(event.get("prev")), orjson.dumps(previous))))
            is_vouched_for = "prev" in event and tree.root() != checkpoint.root
        return "edit", seq - 1 if is_vouched_for else seq
    if comes_later:
        return "reordering", seq
    if isinstance(claimed, int) and claimed > seq and seq + lines_left < checkpoint.size:
        return "removal", seq
    return "edit", seq
