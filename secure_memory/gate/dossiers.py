"""Records about a person that outlive their memory: cases, holds and tombstones.

Each is in the catalog as a store without a file. So it has a key of its own, which is resealed each epoch, is found
through the person's user id, and is destroyed by a decision of the ledger.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from secure_memory import clock
from secure_memory.control.sealed_rows import SealedRows
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import StoreSecrets
from secure_memory.errors import ControlDamaged
from secure_memory.gate.authority import Transaction
from secure_memory.gate.catalog import DOSSIER, StoreRow


@dataclass(slots=True)
class Dossier:
    row: StoreRow
    secrets: StoreSecrets
    fields: dict[str, Any] = field(repr=False)


class Dossiers:
    """The dossiers of one kind, inside a transaction."""

    def __init__(self, transaction: Transaction, kind: str) -> None:
        self._transaction, self._purpose = transaction, DOSSIER + kind
        self._sql, self._catalog, self._tenant_id = (
            transaction.sql,
            transaction.authority.catalog,
            transaction.tenant.id,
        )

    def create(self, user: str, fields: dict[str, Any]) -> Dossier:
        secrets = StoreSecrets(sealing.new_key(), sealing.new_key(), user)
        dossier = Dossier(
            self._catalog.enrol(self._sql, self._tenant_id, sealing.new_id(), self._purpose, secrets), secrets, fields
        )
        self.save(dossier)
        return dossier

    def save(self, dossier: Dossier) -> None:
        self._rows(dossier.secrets).put(dossier.row.id, dossier.fields)

    def get(self, dossier_id: str) -> Dossier | None:
        row = self._catalog.get(self._sql, dossier_id)
        return self._open(row) if row and (row.tenant, row.purpose) == (self._tenant_id, self._purpose) else None

    def of_user(self, user: str) -> list[Dossier]:
        rows = self._catalog.everything_of(self._sql, self._tenant_id, user)
        return [self._open(row) for row in rows if row.purpose == self._purpose]

    def all(self) -> list[Dossier]:
        query = "SELECT id FROM stores WHERE tenant = ? AND purpose = ?"
        ids = self._sql.execute(query, (self._tenant_id, self._purpose)).fetchall()
        return [dossier for (dossier_id,) in ids if (dossier := self.get(dossier_id))]

    def destroy_expired(self) -> int:
        """Destroy those whose field `keep_until` has passed, except while their hold or restriction is in force."""
        marks = self._transaction.authority.standing.marks
        ids = [dossier.row.id for dossier in self.all() if has_expired(dossier) and dossier.row.id not in marks]
        if ids:
            self._transaction.decide("destroy", {"stores": ids, "subject": None})
        return len(ids)

    def _rows(self, secrets: StoreSecrets) -> SealedRows:
        return SealedRows(self._sql, secrets.store_key, self._tenant_id, "dossier")

    def _open(self, row: StoreRow) -> Dossier:
        secrets = self._catalog.open(row)
        if (fields := self._rows(secrets).get(row.id)) is None:
            raise ControlDamaged("The record of a case or hold is missing.")
        return Dossier(row, secrets, fields)


def has_expired(dossier: Dossier) -> bool:
    until = dossier.fields.get("keep_until")
    return bool(until) and datetime.fromisoformat(str(until)) <= clock.now()
