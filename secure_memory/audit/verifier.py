"""The offline check of an audit export. It streams, and needs only the export and a public key."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import orjson

from secure_memory.audit import events, merkle
from secure_memory.audit.checkpoints import Checkpoint, LogKey, VerifierKey, decode
from secure_memory.errors import VerificationFailed
from secure_memory.files import StrPath, named_os_errors

EVENTS_FILE, CHECKPOINT_FILE, START_FILE = "events.jsonl", "checkpoint", "start"
_MAX_LINE_BYTES = 16 * 2**20
_MAX_NOTE_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class DeclaredRestore:
    """A restore from backup, which began log generation `generation` at event `event`."""

    generation: int
    event: int
    events_lost_at_least: int


@dataclass(frozen=True, slots=True)
class Verified:
    """The events from `first` up to `size` are those that the checkpoint signs."""

    origin: str
    first: int
    size: int
    restores: list[DeclaredRestore]


def verify_export(
    directory: StrPath,
    key: str,
    *,
    since: str | None = None,
    witnesses: Iterable[str] = (),
    accept_restores: Collection[int] = (),
) -> Verified:
    """Check an export against the text of `audit key`, and of an earlier checkpoint if `since` is given.

    Raises VerificationFailed, whose `damage` names the kind of fault and whose `event` is the first bad one.
    """
    folder, log_key = Path(directory), LogKey.parse(key)
    # 1. Both checkpoints carry both of the log's signatures, and the new one each witness's.
    checkpoint = log_key.verify(_read_small(folder / CHECKPOINT_FILE), [VerifierKey.parse(w) for w in witnesses])
    earlier = None if since is None else log_key.verify(since)
    # 2. The events form one chain, whose tree has the signed root.
    tree = _starting_tree(folder / START_FILE)
    first = tree.size
    if first and (earlier is None or earlier.size < first):
        raise VerificationFailed(
            f"The export starts at event {first}; it needs an earlier checkpoint that covers the events before.",
            damage="incomplete",
        )
    with named_os_errors(), _present(folder / EVENTS_FILE).open("rb") as file:
        lines = iter(partial(file.readline, _MAX_LINE_BYTES), b"")
        earlier_root, restores = _walk(lines, tree, checkpoint.size, earlier.size if earlier else -1)
    if tree.root() != checkpoint.root:
        last = checkpoint.size - 1
        cause = f"Event {last} was edited, or an earlier one was and the chain recomputed."
        raise VerificationFailed(cause, damage="edit", event=last)
    # 3. Each change of generation was declared.
    began_in = 1 if not first or earlier is None else earlier.generation
    if checkpoint.generation != (restores[-1].generation if restores else began_in):
        raise VerificationFailed("The log changed generation without declaring a restore.", damage="fork")
    # 4. The log extends the earlier checkpoint, except where a declared restore cut that off.
    if earlier:
        restores = _compare(earlier, earlier_root, checkpoint, restores, began_in)
    # 5. The auditor has accepted each restore.
    for restore in restores:
        if restore.generation not in accept_restores:
            raise VerificationFailed(
                f"Declared restore, at least {restore.events_lost_at_least} events lost. "
                f"Accept it with --accept-restore {restore.generation}.",
                damage="restore",
                event=restore.event,
            )
    return Verified(checkpoint.origin, first, checkpoint.size, restores)


def _present(path: Path) -> Path:
    if not path.is_file():
        raise VerificationFailed(f"The export has no file `{path.name}`.")
    return path


def _read_small(path: Path) -> str:
    with named_os_errors(), _present(path).open("rb") as file:
        return file.read(_MAX_NOTE_BYTES).decode(errors="replace")


def _starting_tree(path: Path) -> merkle.GrowingTree:
    """An incremental export gives the subtree roots of the events that it leaves out."""
    if not path.exists():
        return merkle.GrowingTree()
    size, *lines = _read_small(path).removesuffix("\n").split("\n")
    peaks = [decode(line) for line in lines]
    is_number = size.isascii() and size.isdecimal() and len(size) < 19
    if not is_number or [len(peak) for peak in peaks] != [merkle.HASH_BYTES] * int(size).bit_count():
        raise VerificationFailed(f"The export's `{START_FILE}` file is malformed.")
    return merkle.GrowingTree(int(size), peaks)


def _parse(line: bytes) -> dict[str, Any]:
    """The event on a line, or an empty dict."""
    try:
        event = orjson.loads(line)
    except orjson.JSONDecodeError:
        return {}
    return event if type(event) is dict else {}


def _walk(
    lines: Iterator[bytes], tree: merkle.GrowingTree, size: int, earlier_size: int
) -> tuple[bytes | None, list[DeclaredRestore]]:
    """Grow the tree from the lines. Return its root at the earlier size, and the restores on the way."""
    previous = None if tree.size else events.NO_PREVIOUS
    earlier_root = tree.root() if tree.size == earlier_size else None
    restores = []
    for line in lines:
        event, seq = _parse(line), tree.size
        if seq >= size:
            raise VerificationFailed(f"Event {seq} was inserted after the signed ones.", damage="insertion", event=seq)
        if event.get("seq") != seq or (previous and event.get("prev") != previous) or line[-1] != 0x0A:
            raise _diagnose(line, lines, seq, previous)
        if event.get("action") == events.RESTORE_ACTION:
            restores.append(_declared_restore(event, seq))
        leaf = merkle.leaf_hash(line[:-1])
        previous = leaf.hex()
        tree.append(leaf)
        if tree.size == earlier_size:
            earlier_root = tree.root()
    if tree.size < size:
        cause = f"The export was truncated: it ends before event {tree.size} of {size}."
        raise VerificationFailed(cause, damage="truncation", event=tree.size)
    return earlier_root, restores


def _diagnose(line: bytes, rest: Iterator[bytes], seq: int, previous: str | None) -> VerificationFailed:
    """Name the likeliest damage at the first line that does not fit, from the lines after it."""

    def found(damage: str, what: str, at: int = seq) -> VerificationFailed:
        return VerificationFailed(f"Event {at} {what}.", damage=damage, event=at)

    event, following_line = _parse(line), next(rest, b"")
    following, claimed = _parse(following_line), event.get("seq")
    is_intact = following.get("prev") == merkle.leaf_hash(line[:-1]).hex()
    if not line.endswith(b"\n") and not following_line:
        return found("truncation", "is cut off")
    if claimed == seq:
        if is_intact and seq:
            return found("edit", "was edited", seq - 1)
        if following.get("seq") != seq:
            return found("edit", "was edited")
    elif isinstance(claimed, int) and claimed > seq:
        if any(_parse(later).get("seq") == seq for later in chain([following_line], rest)):
            return found("reordering", "is out of order")
        if event.get("prev") != previous:
            return found("removal", "was removed")
    if following.get("seq") == seq or (isinstance(claimed, int) and claimed < seq and event.get("prev") != previous):
        return found("insertion", "has an inserted line in its place")
    return found("edit", "was edited")


def _declared_restore(event: dict[str, Any], seq: int) -> DeclaredRestore:
    try:
        detail = event["detail"]
        return DeclaredRestore(int(detail["generation"]), seq, int(detail["events_lost_at_least"]))
    except (KeyError, TypeError, ValueError):
        raise VerificationFailed(f"Event {seq} was edited.", damage="edit", event=seq) from None


def _compare(
    earlier: Checkpoint, root_then: bytes | None, checkpoint: Checkpoint, restores: list[DeclaredRestore], began_in: int
) -> list[DeclaredRestore]:
    """Return the restores, with any loss that the earlier checkpoint proves."""
    cut = next((restore for restore in restores if restore.generation > earlier.generation), None)
    is_ancestor = earlier.generation in (began_in, *(restore.generation for restore in restores))
    if cut and (earlier.size > cut.event or not is_ancestor):
        proven = DeclaredRestore(cut.generation, cut.event, max(cut.events_lost_at_least, earlier.size - cut.event))
        return [proven if restore is cut else restore for restore in restores]
    if earlier.generation > checkpoint.generation or earlier.size > checkpoint.size:
        raise VerificationFailed(
            f"The log was rolled back: it has {checkpoint.size} events of generation {checkpoint.generation}, "
            f"and once had {earlier.size} of generation {earlier.generation}.",
            damage="rollback",
            event=checkpoint.size,
        )
    if root_then != earlier.root:
        cause = f"The log has forked: its first {earlier.size} events are not those of the earlier checkpoint."
        raise VerificationFailed(cause, damage="fork")
    return restores
