"""The journal: each acknowledged change, sealed under its store's key until the store file holds it durably."""

from collections.abc import Iterator

from secure_memory.control.database import Sql
from secure_memory.crypto import sealing
from secure_memory.errors import ControlDamaged, StoreOutdated


def seal(store_key: bytes, store_id: str, position: int, record: bytes) -> bytes:
    return sealing.seal(store_key, record, "journal", store_id, position)


def append(sql: Sql, store_id: str, position: int, sealed: bytes) -> None:
    sql.execute("INSERT INTO journal VALUES (?, ?, ?)", (store_id, position, sealed))


def records(sql: Sql, store_key: bytes, store_id: str, *, after: int, head: int) -> Iterator[bytes]:
    for position in range(after + 1, head + 1):
        row = sql.execute(
            "SELECT sealed FROM journal WHERE store = ? AND position = ?", (store_id, position)
        ).fetchone()
        if not row:
            raise StoreOutdated
        try:
            yield sealing.unseal(store_key, row[0], "journal", store_id, position)
        except (sealing.NotAuthentic, TypeError):
            raise ControlDamaged("A journal record fails authentication.") from None


def trim(sql: Sql, store_id: str, generation: int, durable: int) -> None:
    update = "UPDATE stores SET durable = ? WHERE id = ? AND generation = ? AND durable <= ? AND head >= ?"
    if sql.execute(update, (durable, store_id, generation, durable, durable)).rowcount:
        sql.execute("DELETE FROM journal WHERE store = ? AND position <= ?", (store_id, durable))
