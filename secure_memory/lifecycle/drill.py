"""The drill: can the erased still be read from an earlier backup, and can everyone else?"""

import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from secure_memory import clock
from secure_memory.audit import drill_report
from secure_memory.audit.drill_report import DrillReport
from secure_memory.audit.receipts import sign_document
from secure_memory.control.database import Sql
from secure_memory.control.sqlite import SqliteControl
from secure_memory.errors import Damaged, EpochRetired
from secure_memory.gate.authority import Authority
from secure_memory.gate.gate import Gate
from secure_memory.keys.decisions import Decision
from secure_memory.keys.ledger import RehearsedLedger
from secure_memory.lifecycle import backup_file, restore, snapshot
from secure_memory.lifecycle.reverting import caught_up_file
from secure_memory.privacy.deep_check import deep_check
from secure_memory.store.folder import StoreFolder, StoreName


@dataclass(frozen=True, slots=True)
class Drill:
    """`reports` has one signed report for each tenant."""

    passed: bool
    reports: list[DrillReport]


def drill(gate: Gate, backup: Path) -> Drill:
    authority, reports = gate.authority, []
    with snapshot.scratch(authority, "drill") as directory:
        authority.refresh()
        tenants, receipts = authority.standing.living, dict(authority.standing.receipts)
        erasures = {key: found for key, found in receipts.items() if found.tenant in {tenant.id for tenant in tenants}}
        manifest = backup_file.unpack(backup, authority.keyring, directory / "raw")
        readable = _try_to_read(authority, directory / "raw", erasures)
        shutil.rmtree(directory / "raw")

        keys_from = None
        if any(manifest["epochs"].get(tenant.name, tenant.retired_below) < tenant.retired_below for tenant in tenants):
            snapshot.write_backup(gate, keys_from := directory / "keys-from", None)
        plan, ledger = (
            restore.Plan(backup, authority.keyring, keys_from, accept_abandoned=True),
            RehearsedLedger.open(authority.keyring),
        )
        with restore.rehearsal(plan, directory / "restored", ledger) as rehearsed:
            for tenant in tenants:
                check = deep_check(rehearsed.gate, tenant.id)
                lost = set(rehearsed.restored.unreadable_stores).intersection(rehearsed.gate.ids(tenant.id))
                findings = [f"{store_id}: The backup's copy cannot be read." for store_id in sorted(lost)]
                findings += [
                    f"{found.store or 'log'}: {found.problem}" for found in check.findings if found.store not in lost
                ]
                own = [receipt_id for receipt_id, decision in erasures.items() if decision.tenant == tenant.id]
                still_readable = [receipt_id for receipt_id in own if readable.get(receipt_id)]
                document = {
                    "version": 1,
                    "tenant": tenant.name,
                    "backup": manifest["id"],
                    "backup_begun_at": manifest["begun_at"],
                    "drilled_at": clock.to_text(clock.now()),
                    "passed": not findings and not still_readable,
                    "erasures_tried": sum(receipt_id in readable for receipt_id in own),
                    "still_readable": still_readable,
                    "not_final": [found for found in own if not authority.standing.is_final(erasures[found])],
                    "stores_checked": check.stores,
                    "findings": findings,
                }
                signed = sign_document(drill_report.KIND, document, authority.keyring.signers(tenant.id))
                reports.append(DrillReport(**signed))
    passed = all(report.passed for report in reports)
    authority.log_everywhere("backup.drill", {"backup": manifest["id"]})
    return Drill(passed, reports)


def _try_to_read(authority: Authority, directory: Path, erasures: dict[str, Decision]) -> dict[str, bool]:
    """For each erasure whose data is in the unpacked backup, whether any key that exists opens it."""
    readable: dict[str, bool] = {}
    with closing(SqliteControl(directory)) as control, control.read() as older:
        for receipt_id, decision in erasures.items():
            details = decision.details
            for store_id in details["stores"] if decision.kind == "erase" else [details["store"]]:
                found = older.execute("SELECT generation FROM stores WHERE id = ?", (store_id,)).fetchone()
                if found and found[0] <= details.get("generation", found[0]):
                    opens = _opens(authority, older, StoreFolder(directory), StoreName(store_id, found[0]))
                    readable[receipt_id] = readable.get(receipt_id, False) or opens
    return readable


def _opens(authority: Authority, older: Sql, folder: StoreFolder, name: StoreName) -> bool:
    """Ignores the ledger, as a thief would: every envelope of the backup and of the live vault is tried."""
    with authority.control.read() as live:
        rows = authority.catalog.envelopes_of(older, name.id) + authority.catalog.envelopes_of(live, name.id)
    for row in rows:
        with suppress(EpochRetired, Damaged):
            caught_up_file(older, folder, name, authority.catalog.open(row).store_key).close()
            return True
    return False
