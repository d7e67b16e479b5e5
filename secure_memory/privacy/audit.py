"""The log as an auditor gets it: keys, checkpoints, proofs, listings and exports."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson

from secure_memory import clock, files, inputs
from secure_memory.audit import merkle, verifier
from secure_memory.audit.checkpoints import Checkpoint, encode
from secure_memory.control.log import Log
from secure_memory.errors import ControlDamaged, KeyringDamaged, VaultFenced, VerificationFailed
from secure_memory.gate.authority import Authority, Transaction
from secure_memory.gate.roles import Caller
from secure_memory.records import Progress

_MOST_LISTED, _MOST_SCANNED = 1000, 200_000


@dataclass(frozen=True, slots=True)
class EventPage:
    """`next` is where to go on listing, or None at the end of the log."""

    events: list[dict[str, Any]]
    next: int | None


@dataclass(frozen=True, slots=True)
class Export:
    """An export's parts. `lines` streams the events from `first` up to the checkpoint's size."""

    checkpoint: str
    start: str | None
    first: int
    size: int
    lines: Iterator[bytes]


def kept_checkpoint(authority: Authority, tenant_id: str) -> Checkpoint | None:
    kept = authority.keyring.kept_checkpoint(tenant_id)
    try:
        return None if kept is None else authority.keyring.log_key(tenant_id).verify(kept)
    except VerificationFailed:
        raise KeyringDamaged("The checkpoint kept in the keyring fails authentication.") from None


def sign_checkpoint(authority: Authority, tenant_id: str) -> tuple[Checkpoint, str]:
    """Sign the committed log, unless it has lost what was signed before."""
    signers = authority.keyring.signers(tenant_id)
    with authority.folder.named_lock("checkpoint"), authority.control.read() as sql:
        log = Log(sql, tenant_id)
        checkpoint = Checkpoint(f"{signers[0].key.name}/{authority.standing.generation}", log.size, log.root(log.size))
        kept = kept_checkpoint(authority, tenant_id)
        if kept and kept.generation > checkpoint.generation:
            raise VaultFenced
        if kept and kept.origin == checkpoint.origin and (kept.size > log.size or log.root(kept.size) != kept.root):
            raise ControlDamaged("The audit log was rolled back or edited since its last checkpoint.")
        note = checkpoint.sign(signers, int(clock.now().timestamp()))
        if kept != checkpoint:
            authority.keyring.keep_checkpoint(tenant_id, note)
    return checkpoint, note


class Audit:
    """Reading the log adds no event to it; a refusal does."""

    def __init__(self, authority: Authority, caller: Caller) -> None:
        self._authority, self._caller = authority, caller

    def key(self, tenant: str) -> str:
        """The log's public keys. An auditor must get them separately from any export."""
        return str(self._authority.keyring.log_key(self._authority.permit(self._caller, tenant, "audit.key").id))

    def checkpoint(self, tenant: str) -> str:
        """A fresh checkpoint, signed with Ed25519 and ML-DSA."""
        return sign_checkpoint(self._authority, self._authority.permit(self._caller, tenant, "audit.checkpoint").id)[1]

    def inclusion_proof(self, tenant: str, event: int, size: int) -> list[str]:
        def prove(log: Log) -> list[bytes]:
            inputs.check_count(size, "size", most=log.size)
            return merkle.inclusion_proof(inputs.check_count(event, "event", least=0, most=size - 1), size, log.subtree)

        return self._proof(tenant, prove)

    def consistency_proof(self, tenant: str, old_size: int, size: int) -> list[str]:
        def prove(log: Log) -> list[bytes]:
            inputs.check_count(size, "size", most=log.size)
            return merkle.consistency_proof(inputs.check_count(old_size, "old_size", most=size), size, log.subtree)

        return self._proof(tenant, prove)

    def events(
        self,
        tenant: str,
        *,
        start: int = 0,
        limit: int = 100,
        action: str | None = None,
        outcome: str | None = None,
        credential: str | None = None,
        purpose: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> EventPage:
        """The events from `start` that match every filter given. A page may be short and still not the last."""
        inputs.check_count(start, "start", least=0)
        inputs.check_count(limit, "limit", most=_MOST_LISTED)
        filters = {"action": action, "outcome": outcome, "credential": credential, "purpose": purpose}
        wanted = {name: value for name, value in filters.items() if value is not None}.items()
        earliest = clock.to_text(inputs.check_time(since, "since")) if since else ""
        latest = clock.to_text(inputs.check_time(until, "until")) if until else "~"
        tenant_id, size = self._authority.run(self._caller, tenant, "audit.list", _id_and_size)
        found, seq = [], start
        for line in read_lines(self._authority, tenant_id, start, min(size, start + _MOST_SCANNED)):
            event, seq = orjson.loads(line), seq + 1
            if earliest <= event["time"] < latest and all(event[name] == value for name, value in wanted):
                found.append(event)
                if len(found) == limit:
                    break
        return EventPage(found, seq if seq < size else None)

    def stream(self, tenant: str, *, first: int = 0) -> Export:
        """What `export` writes, for sending elsewhere."""
        tenant_id = self._authority.permit(self._caller, tenant, "audit.export").id
        checkpoint, note = sign_checkpoint(self._authority, tenant_id)
        inputs.check_count(first, "first", least=0, most=checkpoint.size)
        with self._authority.control.read() as sql:
            peaks = merkle.peaks(0, first, Log(sql, tenant_id).subtree)
        start = "\n".join([str(first), *map(encode, peaks), ""]) if first else None
        lines = read_lines(self._authority, tenant_id, first, checkpoint.size)
        return Export(note, start, first, checkpoint.size, lines)

    def export(self, tenant: str, directory: files.StrPath, *, first: int = 0, progress: Progress | None = None) -> int:
        """Write the events from `first` on, with a checkpoint that covers exactly them, and return the log's size."""
        files.require_vacant(Path(directory))
        export = self.stream(tenant, first=first)
        write_export(export, Path(directory), progress)
        return export.size

    def _proof(self, tenant: str, prove: Callable[[Log], list[bytes]]) -> list[str]:
        proof = self._authority.run(self._caller, tenant, "audit.proof", lambda t: prove(Log(t.sql, t.tenant.id)))
        return [encode(step) for step in proof]


def read_lines(authority: Authority, tenant_id: str, start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        with authority.control.read() as sql:
            page = Log(sql, tenant_id).page(start, stop)
        start += len(page)
        yield from page


def write_export(export: Export, directory: Path, progress: Progress | None) -> None:
    with files.named_os_errors():
        directory.mkdir(parents=True, exist_ok=True)
    with files.replacing(directory / verifier.EVENTS_FILE) as file:
        for done, line in enumerate(export.lines):
            file.write(line + b"\n")
            if progress and not done % 4096:
                progress(done, export.size - export.first)
    if export.start:
        files.write_atomically(directory / verifier.START_FILE, export.start.encode())
    files.write_atomically(directory / verifier.CHECKPOINT_FILE, export.checkpoint.encode())


def _id_and_size(transaction: Transaction) -> tuple[str, int]:
    return transaction.tenant.id, Log(transaction.sql, transaction.tenant.id).size
