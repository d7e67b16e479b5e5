"""Moving the events that a checkpoint covers out of the control database, into segment files."""

from datetime import timedelta
from functools import partial
from pathlib import Path

from secure_memory._base import clock, crashpoints
from secure_memory._base.text import counted
from secure_memory._core.control import segments
from secure_memory._core.control.database import Sql
from secure_memory._core.control.log import Log, lock_on
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.control.segments import BLOCK_EVENTS, Block
from secure_memory._core.proof.checkpointing import sign_checkpoint
from secure_memory.errors import ControlDamaged, InvalidInput
from secure_memory.records import Progress

SEGMENT_EVENTS = 2**14
# Upkeep reads the last 30 days of each store's events every day.
_RECENT = timedelta(days=35)


def use_directory(control: ControlPlane, directory: Path) -> None:
    """For new segments, in every process. The old ones are still found where they lie, or after a move to here."""
    with control.database.read() as sql:
        is_in_use = control.segments.named(sql)[:1] == [directory]
    if not is_in_use:
        segments.establish(directory)
        control.commit(lambda sql: control.segments.name(sql, directory))


def is_due(control: ControlPlane, tenant_id: str) -> bool:
    """Whether there may be a whole segment to move, and a place for it."""
    with control.database.read() as sql:
        log = Log(sql, tenant_id)
        if (size := log.size) <= SEGMENT_EVENTS:
            return False
        return len(log.movable(size)) >= SEGMENT_EVENTS and bool(control.segments.place_for_new(sql))


def has_segments(control: ControlPlane, tenant_id: str) -> bool:
    with control.database.glance() as sql:
        return bool(Log(sql, tenant_id).end_of_archive())


def segment_files(control: ControlPlane, tenant_id: str) -> dict[str, Path | None]:
    with control.database.glance() as sql:
        directories, sizes = control.segments.directories(sql), Log(sql, tenant_id).segment_sizes()
    return {name: segments.whole_file(directories, name, size) for name, size in sizes.items()}


def require_segments(control: ControlPlane, tenant_id: str) -> str:
    found = segment_files(control, tenant_id)
    if lost := [name for name, path in found.items() if not path]:
        raise ControlDamaged(
            f"The log has {counted(len(lost), 'segment file')} missing or damaged, first {lost[0]}."
            " New backups lack them. Mount the log's archive, or take the files from a restored backup."
        )
    return f"Found {counted(len(found), 'segment file')}."


def archive_old(control: ControlPlane, tenant_id: str) -> str:
    with control.database.read() as sql:
        stop = control.log_of(sql, tenant_id).since(clock.to_text(control.time.read().reached - _RECENT)).start
    return f"Moved {counted(_archive(control, tenant_id, stop, SEGMENT_EVENTS, None), 'event')} to segment files."


def archive_now(control: ControlPlane, tenant_id: str, progress: Progress | None) -> int:
    return _archive(control, tenant_id, 2**62, BLOCK_EVENTS, progress)


def _archive(control: ControlPlane, tenant_id: str, stop: int, least: int, progress: Progress | None) -> int:
    locks, moved = [lock_on(tenant_id)], 0
    with control.lock(f"archive-{tenant_id}"):
        stop = min(stop, sign_checkpoint(control, tenant_id)[0].size)
        while blocks := _write_segment(control, tenant_id, stop, least):
            crashpoints.reach("segment written")
            control.commit(partial(_give_way, tenant_id, blocks), locks)
            # At once, since SQLite searches its whole list of free pages for each one that it gives back.
            control.database.shrink()
            moved += len(blocks) * BLOCK_EVENTS
            if progress:
                progress(blocks[-1].seq + BLOCK_EVENTS, stop)
        after: tuple[bytes, int] | None = b"", 0
        while after:
            after = control.commit(partial(_pack_links, tenant_id, after), locks)
        control.database.shrink()
    return moved


def _write_segment(control: ControlPlane, tenant_id: str, stop: int, least: int) -> list[Block]:
    with control.database.read() as sql:
        if not (directory := control.segments.place_for_new(sql)):
            raise InvalidInput("A cluster needs a directory that every node reaches. Set SECURE_MEMORY_LOG_ARCHIVE.")
        log = Log(sql, tenant_id)
        if len(span := log.movable(stop)[:SEGMENT_EVENTS]) < least:
            return []
        blocks = [log.whole_block(seq) for seq in span[::BLOCK_EVENTS]]
    return control.segments.write(directory, tenant_id, span.start, blocks)


def _give_way(tenant_id: str, blocks: list[Block], sql: Sql) -> None:
    Log(sql, tenant_id).give_way_to(blocks)


def _pack_links(tenant_id: str, after: tuple[bytes, int], sql: Sql) -> tuple[bytes, int] | None:
    return Log(sql, tenant_id).pack_links(after)
