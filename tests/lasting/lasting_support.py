"""What the maker of the fixtures and their tests share: the clock, copying, and reading a whole vault."""

import json
from dataclasses import asdict, is_dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from itertools import count
from pathlib import Path

from support import unzipped

from secure_memory import Vault
from secure_memory._core.control import schema as control_schema
from secure_memory._core.store import schema as store_schema

FIXTURES = Path(__file__).parent / "fixtures"
# The version of the formats as a whole is that of the one which changed last.
NEWEST = max(control_schema.VERSION, store_schema.VERSION)
CHECKSUMS = "SHA256SUMS"
# The ledger and the list of backups record where they were made, so that place must say nothing about a machine.
NEUTRAL = Path("/tmp/secure-memory-fixtures")
# Made anew on each call, or wording that a later version may improve.
_NOT_STORED = {"issued_at", "checkpoint", "inclusion_proof", "signatures", "out_of_reach", "retention"}


def clock_from(start):
    """A stand-in for `clock.now`, which moves on by a millisecond at each reading."""
    readings = count()
    return lambda: start + timedelta(milliseconds=next(readings))


def files_in(directory):
    return {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}


def copy_privately(source, target):
    """Copy as git does, with no empty directory, and give back the modes that git does not keep."""
    for name, path in files_in(source).items():
        for parent in reversed(Path(name).parents):
            (target / parent).mkdir(mode=0o700, exist_ok=True)
        (target / name).touch(mode=0o600)
        (target / name).write_bytes(path.read_bytes())
    return target


def open_in(home, **options):
    return Vault.open(home / "vault", **{"keyring": home / "keyring"} | options)


def checksums(directory):
    listed = {name: path for name, path in files_in(directory).items() if name != CHECKSUMS}
    return "".join(f"{sha256(path.read_bytes()).hexdigest()}  {name}\n" for name, path in listed.items())


def as_json(value):
    def simpler(found):
        if isinstance(found, datetime):
            return found.isoformat()
        return asdict(found) if is_dataclass(found) else found.model_dump()

    return json.loads(json.dumps(value, default=simpler))


def contents(vault, people):
    """All that a vault holds, read through its public interface. `people` has user ids by tenant."""
    tenants = {
        tenant: {
            "people": {user: _person(vault, tenant, user) for user in users},
            "receipts": [_stored(receipt) for receipt in as_json(vault.receipts.list(tenant))],
            "cases": vault.cases.list(tenant),
            "holds": vault.holds.list(tenant),
            "restrictions": vault.holds.restrictions(tenant),
            "credentials": vault.credentials.list(tenant),
            "purposes": vault.policies.purposes(tenant),
            "keys": vault.keys.status(tenant),
            "audit_key": vault.audit.key(tenant),
        }
        for tenant, users in people.items()
    }
    return as_json({"names": sorted(vault.tenants()), "tenants": tenants, "backups": vault.backups.list()})


def restored_contents(vault, people):
    """Without the look-ups, which are many, and the receipts' events, since a restore logs later erasures anew."""
    tenants = contents(vault, people)["tenants"]
    for tenant in tenants.values():
        for receipt in tenant["receipts"]:
            del receipt["event"]
        for user, documents in tenant["people"].items():
            tenant["people"][user] = {name: found for name, found in documents.items() if "lookups" not in name}
    return tenants


def _person(vault, tenant, user):
    documents = unzipped(vault.export(tenant, user))
    about = documents.pop("about.json")
    del documents["index.html"], about["made_at"], about["version"]
    return documents | {"about.json": about | {"stores": [*map(_stored, about["stores"])]}}


def _stored(fields):
    return {name: value for name, value in fields.items() if name not in _NOT_STORED}


def differences(expected, found, place=""):
    """Where `found` lacks or changes something. A later version may add fields, except to what a caller sent."""
    if isinstance(expected, dict) and isinstance(found, dict) and not place.endswith((" raw", " metadata")):
        # A proof lasts only while its backup lies where it was made.
        pairs = [(name, value, found.get(name, ...)) for name, value in expected.items() if name != "is_proven"]
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        pairs = zip(count(), expected, found)
    else:
        return [] if expected == found else [f"{place}: {expected!r} became {found!r}"]
    return [fault for name, old, new in pairs for fault in differences(old, new, f"{place} {name}")]
