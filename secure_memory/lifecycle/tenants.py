"""Tenants and their policies."""

from secure_memory.control.database import Sql
from secure_memory.crypto.sealing import new_id
from secure_memory.errors import AlreadyExists
from secure_memory.files import StrPath
from secure_memory.gate.authority import Authority
from secure_memory.gate.roles import LOCAL
from secure_memory.inputs import check_name
from secure_memory.privacy import policies


def create(authority: Authority, name: str, preset_or_path: StrPath) -> None:
    check_name(name, "tenant")
    text, digest = policies.read(preset_or_path)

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
