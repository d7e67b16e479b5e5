"""The zip that a person gets: JSON for machines and a page for people."""

import io
import json
import zipfile
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

from secure_memory._base import clock
from secure_memory._core.access.permissions import Request
from secure_memory._core.control.dossiers import Dossiers
from secure_memory._core.control.plane import Transaction
from secure_memory._core.gate.gate import Gate
from secure_memory.crypto import recipients
from secure_memory.privacy.export import holdings, page
from secure_memory.privacy.passages import Terms

VERSION = 1
LAYERS = ("archive", "entries", "anchors", "summaries", "links", "lookups")
# A portable copy has what the person provided, and nothing that the vault inferred.
_INFERRED = ("importance", "score", "special_category")
# Fields that the vault fills, in which nobody can be named.
_OUR_OWN = {
    "at",
    "stored_at",
    "valid_from",
    "valid_until",
    "expires_at",
    "importance",
    "kind",
    "status",
    "tier",
    "action",
    "relation",
    "judge",
}


def export(
    gate: Gate,
    request: Request,
    is_portable: bool,
    recipient: str | None,
    mentions: Iterable[str] = (),
    withheld: Iterable[str] = (),
) -> bytes:
    seal = None if recipient is None else recipients.Recipient(recipient).seal
    with gate.control.logging_refusals(request):
        held = holdings.collect(gate, request)
        about = gate.control.transact(request, lambda transaction: _about(transaction, is_portable))
    documents: dict[str, Any] = {"about.json": about, "mentions.json": list(mentions)}
    for number, store in enumerate(held.stores):
        described = plain(store)
        folder = f"{store.purpose}-temporary-{number}" if store.is_temporary else store.purpose
        layers = {layer: described.pop(layer) for layer in LAYERS}
        # Staff are not named (CJEU C-579/21), and a hold may be confidential.
        about["stores"].append(
            {name: value for name, value in described.items() if name not in ("readers", "is_on_hold")}
            | {"folder": folder}
        )
        documents |= {
            f"{folder}/{layer}.json": items for layer, items in (_provided(layers) if is_portable else layers).items()
        }
    if withheld:
        _withhold(documents, Terms(withheld))

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in documents.items():
            archive.writestr(name, _to_json(value))
        archive.writestr("index.html", page.render(documents).encode(errors="backslashreplace"))
    return seal(buffer.getvalue()) if seal else buffer.getvalue()


def plain(value: Any) -> Any:
    """Like `asdict`, without copying each message."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


def _to_json(value: Any) -> bytes:
    """One item a line. Half a character has no UTF-8 form, and its backslash form is JSON's own escape."""
    encode = json.JSONEncoder(ensure_ascii=False, indent=None if isinstance(value, list) else 2).encode
    text = "[\n" + ",\n".join(map(encode, value)) + "\n]" if isinstance(value, list) else encode(value)
    return f"{text}\n".encode(errors="backslashreplace")


def _withhold(documents: dict[str, Any], terms: Terms) -> None:
    documents["mentions.json"] = terms.redact(documents["mentions.json"])
    for name, items in documents.items():
        for item in items if "/" in name else ():
            item.update({field: terms.redact(value) for field, value in item.items() if field not in _OUR_OWN})


def _provided(layers: dict[str, list[dict[str, Any]]]) -> dict[str, list[dict[str, Any]]]:
    kept = {layer: [item for item in layers[layer] if not item.get("derived")] for layer in LAYERS[:3]}
    for item in (*kept["archive"], *kept["entries"]):
        for name in _INFERRED:
            del item[name]
    for entry in kept["entries"]:
        del entry["outdated_by"]
    for message in kept["archive"]:
        del message["kind"]
    return kept


def _about(transaction: Transaction, is_portable: bool) -> dict[str, Any]:
    user, controller = transaction.request.user or "", transaction.tenant.policy.controller
    shown = ("kind", "purpose", "state", "received_at", "due_at", "outcome", "terms", "corrections")
    cases = [] if is_portable else Dossiers(transaction, "case").of_user(user)
    return {
        "format": "secure-memory export",
        "version": VERSION,
        "kind": "portability" if is_portable else "access",
        "user": user,
        "controller": {"name": controller.name, "contact": controller.contact},
        "made_at": clock.to_text(clock.now()),
        "requests": [{name: case.fields[name] for name in shown} for case in cases],
        "tombstones": [tombstone.fields for tombstone in Dossiers(transaction, "tombstone").of_user(user)],
        "stores": [],
    }
