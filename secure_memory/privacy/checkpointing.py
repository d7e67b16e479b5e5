"""Reading the committed log, and signing it."""

from collections.abc import Iterator

from secure_memory import clock
from secure_memory.audit.checkpoints import Checkpoint
from secure_memory.control.database import Sql
from secure_memory.control.log import Log
from secure_memory.errors import ControlDamaged, KeyringDamaged, VaultFenced, VerificationFailed
from secure_memory.gate.authority import Authority


def kept_checkpoint(authority: Authority, tenant_id: str) -> Checkpoint | None:
    kept = authority.keyring.kept_checkpoint(tenant_id)
    try:
        return None if kept is None else authority.keyring.log_key(tenant_id).verify(kept)
    except VerificationFailed:
        raise KeyringDamaged("The checkpoint kept in the keyring fails authentication.") from None


def sign_checkpoint(authority: Authority, tenant_id: str) -> tuple[Checkpoint, str]:
    """Sign the committed log, unless it has lost what was signed before."""
    signers, generation = authority.keyring.signers(tenant_id), authority.standing.tenants[tenant_id].log_generation

    def read_head(sql: Sql) -> Checkpoint:
        log = Log(sql, tenant_id)
        head = Checkpoint(f"{signers[0].key.name}/{generation}", log.size, log.root(log.size))
        if kept and kept.generation > head.generation:
            raise VaultFenced
        if kept and kept.origin == head.origin and (kept.size > head.size or log.root(kept.size) != kept.root):
            raise ControlDamaged("The audit log was rolled back or edited since its last checkpoint.")
        return head

    with authority.control.lock(f"checkpoint-{tenant_id}", is_brief=True):
        kept = kept_checkpoint(authority, tenant_id)
        # In a commit, since a mere read may see events that a failover would lose.
        checkpoint = authority.commit(read_head)
        note = checkpoint.sign(signers, int(clock.now().timestamp()))
        if kept != checkpoint:
            authority.keyring.keep_checkpoint(tenant_id, note)
    return checkpoint, note


def read_lines(authority: Authority, tenant_id: str, start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        with authority.control.read() as sql:
            page = Log(sql, tenant_id).page(start, stop)
        start += len(page)
        yield from page
