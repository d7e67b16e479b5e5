"""The catalog of stores: who has which, and their keys in envelopes."""

import hmac
from dataclasses import dataclass, replace
from datetime import datetime

from secure_memory._core.control.database import Sql
from secure_memory._core.keys.decisions import Decided
from secure_memory._core.keys.keyring import Keyring
from secure_memory._core.store.folder import StoreName
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import EpochKey, StoreSecrets
from secure_memory.errors import ControlDamaged, TenantRemoved, WrongKeyring

EVERY_GENERATION = 2**32
# The purpose of a dossier, which has a key and no file, begins with this.
DOSSIER = "@"
HAS_FILE = f"substr(purpose, 1, 1) <> '{DOSSIER}'"
_SELECT = """
SELECT s.id, s.tenant, s.subject, s.purpose, s.generation, s.expires_at, s.head, s.durable,
    e.epoch, e.lookup, e.sealed, e.mac
FROM stores s JOIN envelopes e ON e.store = s.id
"""


@dataclass(frozen=True, slots=True)
class StoreRow:
    """A store with its envelope of one epoch. `subject` is a random id that a person's stores share."""

    id: str
    tenant: str
    subject: str
    purpose: str
    generation: int
    # Above zero for a temporary store.
    expires_at: int = 0
    head: int = 0
    durable: int = 0
    epoch: int = 0
    lookup: bytes = b""
    envelope: bytes = b""
    mac: bytes = b""

    @property
    def name(self) -> StoreName:
        return StoreName(self.id, self.generation)


class Catalog:
    def __init__(self, keyring: Keyring, decided: Decided) -> None:
        self._keyring, self._decided = keyring, decided

    def epoch(self, sql: Sql, tenant_id: str) -> EpochKey:
        """The tenant's current epoch."""
        self._require_keys(tenant_id)
        least = self._decided.tenants[tenant_id].least_epoch
        query = "SELECT mac, epoch, key_id, epoch_since FROM tenants WHERE id = ?"
        mac, number, key_id, since = sql.execute(query, (tenant_id,)).fetchone() or (None, 0, b"", "")
        if not self._holds(mac, "tenant", tenant_id, number, key_id, since):
            raise ControlDamaged("A tenant's row is missing or fails authentication.")
        if number < least:
            raise ControlDamaged("The control database was rolled back to before a key rotation.")
        key = self._keyring.epoch(tenant_id, number)
        if key.key_id != key_id:
            raise WrongKeyring(f"The keyring holds another key for epoch {number}.")
        return key

    def epoch_and_start(self, sql: Sql, tenant_id: str) -> tuple[int, datetime]:
        number = self.epoch(sql, tenant_id).number
        [[since]] = sql.execute("SELECT epoch_since FROM tenants WHERE id = ?", (tenant_id,))
        return number, datetime.fromisoformat(since)

    def set_epoch(self, sql: Sql, tenant_id: str, key: EpochKey, since: str) -> None:
        values = (tenant_id, key.number, key.key_id, since)
        mac = sealing.mac(self._keyring.mac_key, "tenant", *values)
        sql.execute("DELETE FROM tenants WHERE id = ?", (tenant_id,))
        sql.execute("INSERT INTO tenants VALUES (?, ?, ?, ?, ?)", (*values, mac))

    def of_user(self, sql: Sql, tenant_id: str, user: str) -> list[StoreRow]:
        return [row for row in self.everything_of(sql, tenant_id, user) if not row.purpose.startswith(DOSSIER)]

    def everything_of(self, sql: Sql, tenant_id: str, user: str) -> list[StoreRow]:
        epoch = self.epoch(sql, tenant_id)
        condition = "e.tenant = ? AND e.epoch = ? AND e.lookup = ? ORDER BY s.id"
        return self._select(sql, condition, tenant_id, epoch.number, epoch.lookup(user))

    def get(self, sql: Sql, store_id: str) -> StoreRow | None:
        condition = "s.id = ? AND e.epoch = (SELECT epoch FROM tenants WHERE id = s.tenant)"
        return next(iter(self._select(sql, condition, store_id)), None)

    def ids(self, sql: Sql, tenant_id: str) -> list[str]:
        rows = sql.execute(f"SELECT id FROM stores WHERE tenant = ? AND {HAS_FILE} ORDER BY id", (tenant_id,))
        return [store_id for (store_id,) in rows if store_id not in self._decided.erased]

    def open(self, row: StoreRow) -> StoreSecrets:
        self._require_keys(row.tenant)
        try:
            return self._keyring.epoch(row.tenant, row.epoch).open(row.envelope, *self._place(row))
        except sealing.NotAuthentic:
            raise ControlDamaged("An envelope fails authentication.") from None

    def sealed(self, row: StoreRow, secrets: StoreSecrets, epoch: EpochKey) -> StoreRow:
        envelope = epoch.seal(secrets, *self._place(row))
        row = replace(row, epoch=epoch.number, lookup=epoch.lookup(secrets.user), envelope=envelope)
        return replace(row, mac=sealing.mac(self._keyring.mac_key, *self._authenticated(row)))

    def enrol(
        self,
        sql: Sql,
        tenant_id: str,
        store_id: str,
        purpose: str,
        secrets: StoreSecrets,
        *,
        expires_at: int = 0,
        subject: str | None = None,
    ) -> StoreRow:
        siblings = self.everything_of(sql, tenant_id, secrets.user)
        subject = siblings[0].subject if siblings else subject or sealing.new_id()
        values = (store_id, tenant_id, subject, purpose, 1, expires_at)
        row = self.sealed(StoreRow(*values), secrets, self.epoch(sql, tenant_id))
        sql.execute("INSERT INTO stores VALUES (?, ?, ?, ?, ?, 0, 0, 0, ?)", values)
        self.add_envelope(sql, row)
        return row

    def add_envelope(self, sql: Sql, row: StoreRow) -> None:
        values = (row.id, row.epoch, row.tenant, row.lookup, row.envelope, row.mac)
        sql.execute("INSERT INTO envelopes VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", values)

    def switch_key(self, sql: Sql, row: StoreRow) -> None:
        self._drop_keys(sql, row.id, below_generation=row.generation)
        sql.execute("UPDATE stores SET generation = ?, durable = head WHERE id = ?", (row.generation, row.id))
        self.add_envelope(sql, row)

    def remove(self, sql: Sql, store_id: str) -> None:
        self._drop_keys(sql, store_id, below_generation=EVERY_GENERATION)
        dossier = (
            "DELETE FROM sealed_rows WHERE tenant = (SELECT tenant FROM stores WHERE id = ?) AND kind = ? AND id = ?"
        )
        sql.execute(dossier, (store_id, "dossier", store_id))
        sql.execute("DELETE FROM stores WHERE id = ?", (store_id,))

    def purge_some(self, sql: Sql, tenant_id: str) -> bool:
        """Delete part of what a removed tenant has left, other than its log. Return whether there was any."""
        store_ids = sql.execute("SELECT id FROM stores WHERE tenant = ? LIMIT 100", (tenant_id,)).fetchall()
        for (store_id,) in store_ids:
            self.remove(sql, store_id)
        some = "SELECT link, seq FROM event_links WHERE tenant = ? LIMIT 10000"
        links = sql.execute(f"DELETE FROM event_links WHERE tenant = ? AND (link, seq) IN ({some})", (tenant_id,) * 2)
        if not (store_ids or links.rowcount):
            sql.execute("DELETE FROM sealed_rows WHERE tenant = ?", (tenant_id,))
        return bool(store_ids or links.rowcount)

    def has_row(self, sql: Sql, store_id: str) -> bool:
        """Whether or not it has an envelope."""
        return bool(sql.execute("SELECT 1 FROM stores WHERE id = ?", (store_id,)).fetchone())

    def envelopes_of(self, sql: Sql, store_id: str) -> list[StoreRow]:
        """Unchecked, and whether or not the store is erased."""
        return [StoreRow(*values) for values in sql.execute(f"{_SELECT} WHERE s.id = ?", (store_id,))]

    def newest_envelope_about(self, sql: Sql, subject: str | None) -> StoreRow | None:
        """Unchecked too. It may be a dossier's."""
        values = sql.execute(f"{_SELECT} WHERE s.subject = ? ORDER BY e.epoch DESC LIMIT 1", (subject,)).fetchone()
        return StoreRow(*values) if values else None

    def _require_keys(self, tenant_id: str) -> None:
        if (tenant := self._decided.tenants.get(tenant_id)) and tenant.is_removed:
            raise TenantRemoved

    def _drop_keys(self, sql: Sql, store_id: str, *, below_generation: int) -> None:
        for table in ("envelopes", "journal", "snapshots", "garbage"):
            sql.execute(f"DELETE FROM {table} WHERE store = ?", (store_id,))
        sql.execute("INSERT INTO garbage VALUES (?, ?)", (store_id, below_generation))

    def _select(self, sql: Sql, condition: str, *parameters: object) -> list[StoreRow]:
        rows = [StoreRow(*values) for values in sql.execute(f"{_SELECT} WHERE {condition}", parameters)]
        for row in rows:
            if not self._holds(row.mac, *self._authenticated(row)):
                raise ControlDamaged(f"The row of store {row.id} fails authentication.")
        return [row for row in rows if row.id not in self._decided.erased]

    def _holds(self, mac: object, *parts: sealing.Part) -> bool:
        return isinstance(mac, bytes) and hmac.compare_digest(mac, sealing.mac(self._keyring.mac_key, *parts))

    def _place(self, row: StoreRow) -> tuple[sealing.Part, ...]:
        return self._keyring.vault_id, row.tenant, row.subject, row.id, row.generation

    def _authenticated(self, row: StoreRow) -> tuple[sealing.Part, ...]:
        return "envelope", *self._place(row), row.purpose, row.expires_at, row.epoch, row.lookup, row.envelope
