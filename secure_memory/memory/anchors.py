"""Anchors: text that an explicit call has pinned, kept byte for byte."""

from typing import get_args

from secure_memory import clock, inputs
from secure_memory.crypto.sealing import new_id
from secure_memory.records import Anchor, AnchorKind
from secure_memory.store.work import Row, Work


def prepare(session: str | None, text: str, kind: str) -> Row:
    return {
        "anchor_id": new_id(),
        "session": None if session is None else inputs.check_id(session, "session id"),
        "kind": inputs.check_choice(kind, "kind", get_args(AnchorKind)),
        "stored_at": clock.to_micros(clock.now()),
        "body": inputs.encode_object({"text": inputs.check_text(text, "anchor")}, "anchor"),
    }


def pin(work: Work, prepared: Row) -> Anchor:
    query = "SELECT * FROM anchors WHERE session IS :session AND kind = :kind AND body = :body"
    rows = work.select(query, prepared)
    if not rows:
        rows = [dict(prepared)]
        work.insert("anchors", rows)
    return _anchor(rows[0])


def listed(work: Work, session: str | None) -> list[Anchor]:
    rows = work.select("SELECT * FROM anchors WHERE session IS NULL OR session = ? ORDER BY id", (session,))
    work.release(row["id"] for row in rows)
    return [_anchor(row) for row in rows]


def _anchor(row: Row) -> Anchor:
    text = inputs.decode_object(row["body"])["text"]
    return Anchor(row["anchor_id"], row["session"], text, row["kind"], clock.from_micros(row["stored_at"]))
