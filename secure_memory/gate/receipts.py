"""The facts that a decision records for its receipt."""

from collections.abc import Iterable
from typing import Any

from secure_memory.crypto.sealing import new_id
from secure_memory.gate.authority import Transaction


def receipt_facts(
    transaction: Transaction,
    scope: str,
    counts: dict[str, int],
    *,
    stores: int,
    uncounted: int = 0,
    kept: Iterable[str] = (),
) -> dict[str, Any]:
    tenant = transaction.tenant
    return {
        "id": new_id(),
        "scope": scope,
        "purpose": transaction.request.purpose,
        "stores": stores,
        "uncounted_stores": uncounted,
        "counts": counts,
        "kept": ["Audit events, to show what was done. They hold no content and no user id.", *kept],
        # The newest and not the current one: a rotation under way may have sealed the key to it already.
        "last_epoch": transaction.authority.keyring.epoch_numbers(tenant.id)[-1],
        "production": tenant.policy.production,
    }
