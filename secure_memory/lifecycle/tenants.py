"""Tenants and their policies."""

from hashlib import sha256

from secure_memory import policy
from secure_memory.control.database import Sql
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import AlreadyExists
from secure_memory.files import StrPath
from secure_memory.gate.authority import Authority
from secure_memory.gate.roles import LOCAL, Caller
from secure_memory.inputs import check_name


def _read(preset_or_path: StrPath) -> tuple[str, str]:
    text = policy.read_text(preset_or_path)
    policy.parse(text)
    return text, sha256(text.encode()).hexdigest()


def create(authority: Authority, name: str, preset_or_path: StrPath) -> None:
    check_name(name, "tenant")
    text, digest = _read(preset_or_path)

    def decide(sql: Sql) -> None:
        if name in authority.standing.tenant_ids:
            raise AlreadyExists(f"The vault already has a tenant `{name}`.")
        tenant_id = new_id()
        authority.keyring.add_epoch(tenant_id)
        authority.ledger.append(
            "tenant.create", tenant_id, LOCAL.id, {"policy": digest}, {"name": name, "policy": text}
        )
        authority.catch_up(sql)

    authority.commit(decide)


def change_policy(authority: Authority, caller: Caller, name: str, preset_or_path: StrPath) -> None:
    text, digest = _read(preset_or_path)
    document = {"name": name, "policy": text}
    authority.run(caller, name, "policy.change", lambda txn: txn.decide("policy.change", {"policy": digest}, document))
