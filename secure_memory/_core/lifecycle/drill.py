"""The drill: can the erased still be read from an earlier backup, and can everyone else?"""

import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from secure_memory._base import clock
from secure_memory._core.control.catalog import listed
from secure_memory._core.control.database import Sql
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.control.sqlite import SqliteControl
from secure_memory._core.gate.gate import Gate
from secure_memory._core.keys.decisions import Decision
from secure_memory._core.keys.ledger import RehearsedLedger
from secure_memory._core.lifecycle import backup_file, restore, snapshot
from secure_memory._core.lifecycle.reverting import caught_up_file
from secure_memory._core.proof.deep_check import deep_check
from secure_memory._core.store.folder import StoreFolder, StoreName
from secure_memory.errors import Damaged, EpochRetired
from secure_memory.verify import drill_report
from secure_memory.verify.drill_report import DrillReport
from secure_memory.verify.receipts import sign_document


@dataclass(frozen=True, slots=True)
class Drill:
    """`reports` has one signed report for each tenant."""

    passed: bool
    reports: list[DrillReport]


def drill(gate: Gate, backup: Path) -> Drill:
    control, reports = gate.control, []
    with snapshot.scratch(control, "drill") as directory:
        control.refresh()
        tenants, receipts = control.decided.living, dict(control.decided.receipts)
        erasures = {key: found for key, found in receipts.items() if found.tenant in {tenant.id for tenant in tenants}}
        manifest = backup_file.unpack(backup, control.keyring, directory / "raw")
        readable = _try_to_read(control, directory / "raw", erasures)
        shutil.rmtree(directory / "raw")

        keys_from = None
        if any(manifest["epochs"].get(tenant.name, tenant.retired_below) < tenant.retired_below for tenant in tenants):
            snapshot.write_backup(gate, keys_from := directory / "keys-from", None)
        plan, ledger = (
            restore.Plan(backup, control.keyring, keys_from, accept_abandoned=True),
            RehearsedLedger.open(control.keyring),
        )
        with restore.rehearsal(plan, directory / "restored", ledger) as rehearsed:
            for tenant in tenants:
                check = deep_check(rehearsed.gate, tenant.id)
                lost = set(rehearsed.restored.unreadable_stores).intersection(rehearsed.gate.store_ids(tenant.id))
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
                    "not_final": [found for found in own if not control.decided.is_final(erasures[found])],
                    "stores_checked": check.stores,
                    "findings": findings,
                }
                signed = sign_document(drill_report.KIND, document, control.keyring.signers(tenant.id))
                reports.append(DrillReport(**signed))
    passed = all(report.passed for report in reports)
    control.log_everywhere("backup.drill", {"backup": manifest["id"]})
    return Drill(passed, reports)


def _try_to_read(control: ControlPlane, directory: Path, erasures: dict[str, Decision]) -> dict[str, bool]:
    """For each erasure whose data is in the unpacked backup, whether any key that exists opens it."""
    readable: dict[str, bool] = {}
    with closing(SqliteControl(directory)) as database, database.read() as older:
        for receipt_id, decision in erasures.items():
            details = decision.details
            for store_id in details["stores"] if decision.kind == "erase" else [details["store"]]:
                found = next(iter(listed(older, id=store_id)), None)
                if found and found.generation <= details.get("generation", found.generation):
                    opens = _opens(control, older, StoreFolder(directory), found.name)
                    readable[receipt_id] = readable.get(receipt_id, False) or opens
    return readable


def _opens(control: ControlPlane, older: Sql, folder: StoreFolder, name: StoreName) -> bool:
    """Ignores the ledger, as a thief would: every envelope of the backup and of the live vault is tried."""
    with control.database.read() as live:
        rows = control.catalog.envelopes_of(older, name.id) + control.catalog.envelopes_of(live, name.id)
    for row in rows:
        with suppress(EpochRetired, Damaged):
            caught_up_file(older, folder, name, control.catalog.open(row).store_key).close()
            return True
    return False
