"""Reading the committed log, and signing it."""

from collections.abc import Iterator
from typing import Any

from secure_memory._base import clock
from secure_memory._core.control.database import Sql
from secure_memory._core.control.log import Log, parse_event
from secure_memory._core.control.plane import ControlPlane
from secure_memory.errors import ControlDamaged, KeyringDamaged, VaultFenced, VerificationFailed
from secure_memory.verify.checkpoints import Checkpoint


def kept_checkpoint(control: ControlPlane, tenant_id: str) -> Checkpoint | None:
    kept = control.keyring.kept_checkpoint(tenant_id)
    try:
        return None if kept is None else control.keyring.log_key(tenant_id).verify(kept)
    except VerificationFailed:
        raise KeyringDamaged("The checkpoint kept in the keyring fails authentication.") from None


def sign_checkpoint(control: ControlPlane, tenant_id: str) -> tuple[Checkpoint, str]:
    """Sign the committed log, unless it has lost what was signed before."""
    signers, generation = control.keyring.signers(tenant_id), control.decided.tenants[tenant_id].log_generation

    def read_head(sql: Sql) -> Checkpoint:
        log = Log(sql, tenant_id)
        head = Checkpoint(f"{signers[0].key.name}/{generation}", log.size, log.root(log.size))
        if kept and kept.generation > head.generation:
            raise VaultFenced
        if kept and kept.origin == head.origin and (kept.size > head.size or log.root(kept.size) != kept.root):
            raise ControlDamaged("The audit log was rolled back or edited since its last checkpoint.")
        return head

    with control.lock(f"checkpoint-{tenant_id}", is_brief=True):
        kept = kept_checkpoint(control, tenant_id)
        # In a commit, since a mere read may see events that a failover would lose.
        checkpoint = control.commit(read_head)
        note = checkpoint.sign(signers, int(clock.now().timestamp()))
        if kept != checkpoint:
            control.keyring.keep_checkpoint(tenant_id, note)
    return checkpoint, note


def read_lines(control: ControlPlane, tenant_id: str, start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        with control.database.read() as sql:
            page = Log(sql, tenant_id).page(start, stop)
        start += len(page)
        yield from page


def events_by(control: ControlPlane, tenant_id: str, credential: str) -> Iterator[dict[str, Any]]:
    with control.database.read() as sql:
        size = Log(sql, tenant_id).size
    for seq, line in enumerate(read_lines(control, tenant_id, 0, size)):
        if credential.encode() in line and (event := parse_event(line, seq))["credential"] == credential:
            yield event
