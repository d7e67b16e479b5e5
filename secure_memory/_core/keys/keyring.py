"""The keyring file: a permanent root with the keys that it wraps, and each tenant's epoch seeds."""

import hmac
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from secure_memory._base import crashpoints
from secure_memory._core.keys.hsm import Hsm, HsmProvider
from secure_memory._core.keys.providers import Custody, KeyProvider
from secure_memory._core.keys.storage import COPY, KEYRING, LEDGER, LEDGER_HEAD, TIME, KeyringDirectory, KeyringStorage
from secure_memory.crypto import sealing
from secure_memory.crypto.envelope import EpochKey
from secure_memory.errors import (
    EpochRetired,
    InvalidInput,
    KeyringDamaged,
    KeyringIsCopy,
    KeyringMissing,
    NewerFormat,
    VaultError,
    VaultFenced,
    WrapFailed,
    WrongKeyring,
)
from secure_memory.verify.checkpoints import ED25519, ML_DSA, LogKey, Signer

VERSION = 1
_ROOT = "root"
_PERMANENT_KEYS = ("signing", "mac", "backup", "ledger")


class Keyring:
    def __init__(self, storage: KeyringStorage, custody: Custody) -> None:
        self.storage, self._custody = storage, custody
        self._epochs: dict[tuple[str, int], EpochKey] = {}
        self._signers: dict[str, tuple[Signer, Signer]] = {}
        if storage.read(KEYRING) is None:
            raise KeyringMissing(f"There is no keyring in {storage.directory or 'its database'}.")
        with self._document() as document:
            self.vault_id: str = document["vault"]
            self._provider = custody.provider_for(document["provider"])
            try:
                self._root = self._unwrap(document, _ROOT)
            except EpochRetired:
                raise WrongKeyring("The HSM's token does not hold this keyring's root key.") from None
            self.key_ids: dict[str, str] = {name: document["keys"][name]["id"] for name in _PERMANENT_KEYS}
            self._signing_key, self.mac_key, self.backup_key, self.ledger_key = (
                sealing.unseal(self._root, bytes.fromhex(document["keys"][name]["sealed"]), name, self.vault_id, key_id)
                for name, key_id in self.key_ids.items()
            )

    @classmethod
    def create(cls, storage: KeyringStorage, custody: Custody) -> "Keyring":
        _require_destroyable(storage, custody)
        provider, vault_id, root = custody.new_provider(), sealing.new_id(), sealing.new_key()
        keys = {}
        for name in _PERMANENT_KEYS:
            key_id = os.urandom(8).hex()
            keys[name] = {"id": key_id, "sealed": sealing.seal(root, sealing.new_key(), name, vault_id, key_id).hex()}
        wrapped = _wrap(provider, vault_id, {_ROOT: root})
        document = {"version": VERSION, "vault": vault_id, "provider": provider.description}
        document |= {"keys": keys, "wrapped": wrapped}
        storage.create({KEYRING: _encoded(document)})
        return cls(storage, custody)

    @property
    def provider_name(self) -> str:
        return str(self._provider.description["name"])

    def is_provider_there(self) -> bool:
        return not isinstance(provider := self._provider, HsmProvider) or provider.is_there()

    def open_copy(self, directory: Path) -> "Keyring":
        own = self.storage.directory
        copy = Keyring(KeyringDirectory(directory.resolve()), self._custody)
        if own and (own / KEYRING).samefile(directory / KEYRING):
            raise InvalidInput("The copy is the vault's own keyring, not a second one.")
        if copy.vault_id != self.vault_id:
            raise WrongKeyring("This is a copy of another vault's keyring.")
        return copy

    def contents(self, tenant_ids: Iterable[str]) -> dict[str, bytes]:
        """Everything in the keyring's home, by name."""
        names = [KEYRING, LEDGER_HEAD, TIME, *(f"{tenant_id}.checkpoint" for tenant_id in tenant_ids)]
        with self.storage.lock():
            found = {name: content for name in names if (content := self.storage.read(name)) is not None}
            return found | {LEDGER: self.storage.read_ledger(0)}

    def require_original(self) -> None:
        """A copy shares its keys in the HSM with the original, whose vault may still need them."""
        if self.provider_name == "pkcs11" and self.storage.read(COPY) is not None:
            raise KeyringIsCopy

    def give_up(self) -> None:
        """After a move into a cluster this one's ledger falls behind, and a restore with it would undo erasures."""
        self.storage.write(KEYRING, _encoded({"version": VERSION, "vault": self.vault_id, "migrated": True}))

    def signers(self, tenant_id: str) -> tuple[Signer, Signer]:
        if tenant_id not in self._signers:
            name = f"secure-memory/{self.vault_id}/{tenant_id}"
            classical, lattice = (
                Signer(name, kind, sealing.derive(self._signing_key, "log", tenant_id, kind))
                for kind in (ED25519, ML_DSA)
            )
            self._signers[tenant_id] = classical, lattice
        return self._signers[tenant_id]

    def log_key(self, tenant_id: str) -> LogKey:
        return LogKey(*(signer.key for signer in self.signers(tenant_id)))

    def epoch_numbers(self, tenant_id: str) -> list[int]:
        with self._document() as document:
            return _numbers(document, tenant_id)

    def epoch(self, tenant_id: str, number: int) -> EpochKey:
        if key := self._epochs.get((tenant_id, number)):
            return key
        name = f"{tenant_id}/{number}"
        with self._document() as document:
            if name not in document["wrapped"]:
                if number < max(_numbers(document, tenant_id), default=0):
                    raise EpochRetired(f"Key epoch {number} has been retired.")
                raise WrongKeyring(f"The keyring is an older copy that lacks key epoch {number}.")
            seed = sealing.unseal(self._root, self._unwrap(document, name), "epoch", name)
        key = self._epochs[tenant_id, number] = EpochKey(number, seed)
        return key

    def add_epoch(self, tenant_id: str) -> EpochKey:
        with self._document() as document:
            number = max(_numbers(document, tenant_id), default=0) + 1
            name = f"{tenant_id}/{number}"
            # The root authenticates the seed: a flipped bit would otherwise make everyone look unknown.
            sealed = sealing.seal(self._root, sealing.new_key(), "epoch", name)
            document["wrapped"] |= _wrap(self._provider_of(document), self.vault_id, {name: sealed})
            self._save(document)
        return self.epoch(tenant_id, number)

    def destroy_epochs(self, tenant_id: str, *, below: int) -> None:
        self.require_original()
        with self._document() as document:
            for name in [f"{tenant_id}/{number}" for number in _numbers(document, tenant_id) if number < below]:
                wrapped = bytes.fromhex(document["wrapped"].pop(name))
                self._provider_of(document).destroy(f"{self.vault_id}/{name}", wrapped)
                crashpoints.reach("epoch destroyed")
            self._save(document)

    def drop_cached_epochs(self, tenant_id: str, *, below: int) -> None:
        for tenant, number in list(self._epochs):
            if tenant == tenant_id and number < below:
                self._epochs.pop((tenant, number), None)

    def move(self, custody: Custody) -> None:
        """Put every secret under another provider, in one replacement of the file."""
        _require_destroyable(self.storage, custody)
        self.require_original()
        with self._document() as document:
            old, new, before = self._provider_of(document), custody.new_provider(), document["wrapped"]
            wrapped = _wrap(new, self.vault_id, {name: self._unwrap(document, name) for name in before})
            crashpoints.reach("secrets rewrapped")
            document |= {"provider": new.description, "wrapped": wrapped}
            if isinstance(old, HsmProvider):
                # By id, since a label is shared with the keys that another copy of this keyring may live by.
                ids = [old.key_id(bytes.fromhex(secret)).hex() for secret in before.values()]
                document.setdefault("abandoned", {}).setdefault(old.token, []).extend(ids)
            self._save(document)
            self._custody, self._provider = custody, new
            if isinstance(old, HsmProvider):
                self._destroy_abandoned(document, old)

    def unfinished_moves(self) -> list[str]:
        """The labels of the tokens in which an interrupted move may have left keys."""
        with self._document() as document:
            return list(document.get("abandoned", ()))

    def finish_move(self, left: Hsm) -> bool:
        """Destroy what an interrupted move has left in this token, and say whether there was such a move."""
        with self._document() as document:
            if is_unfinished := left.token in document.get("abandoned", ()):
                self._destroy_abandoned(document, HsmProvider(left))
            return is_unfinished

    def _destroy_abandoned(self, document: dict[str, Any], old: HsmProvider) -> None:
        for key_id in document["abandoned"].pop(old.token):
            old.destroy("", bytes.fromhex(key_id))
            crashpoints.reach("abandoned key destroyed")
        if not document["abandoned"]:
            del document["abandoned"]
        self._save(document)

    def kept_checkpoint(self, tenant_id: str) -> str | None:
        note = self.storage.read(f"{tenant_id}.checkpoint")
        return None if note is None else note.decode(errors="replace")

    def keep_checkpoint(self, tenant_id: str, note: str) -> None:
        self.storage.write(f"{tenant_id}.checkpoint", note.encode())

    @contextmanager
    def _document(self) -> Iterator[dict[str, Any]]:
        """Read the file afresh, since another process may have changed it, and hold its lock."""
        with self.storage.lock():
            try:
                document = json.loads(self.storage.read(KEYRING) or b"")
                if document["version"] > VERSION:
                    raise NewerFormat("The keyring was written by a newer version.")
                if "migrated" in document:
                    raise VaultFenced("This keyring has moved into a cluster.")
                yield document
            except VaultError:
                raise
            except (ValueError, KeyError, TypeError, sealing.NotAuthentic):
                raise KeyringDamaged from None

    def _provider_of(self, document: dict[str, Any]) -> KeyProvider:
        if document["provider"] != self._provider.description:
            self._provider = self._custody.provider_for(document["provider"])
        return self._provider

    def _unwrap(self, document: dict[str, Any], name: str) -> bytes:
        return self._provider_of(document).unwrap(f"{self.vault_id}/{name}", bytes.fromhex(document["wrapped"][name]))

    def _save(self, document: dict[str, Any]) -> None:
        self.storage.write(KEYRING, _encoded(document))


def _wrap(provider: KeyProvider, vault_id: str, secrets: dict[str, bytes]) -> dict[str, str]:
    """Wrap all or none, and prove that each comes back: some HSMs silently use an IV other than the caller's."""
    proven = {}
    with ExitStack() as undo:
        for name, secret in secrets.items():
            label = f"{vault_id}/{name}"
            wrapped = provider.wrap(label, secret)
            undo.callback(provider.destroy, label, wrapped)
            try:
                unwrapped = provider.unwrap(label, wrapped)
            except VaultError:
                # An HSM that has gone away says so when its key is to be destroyed.
                raise WrapFailed from None
            if not hmac.compare_digest(unwrapped, secret):
                raise WrapFailed
            proven[name] = wrapped.hex()
        undo.pop_all()
    return proven


def _require_destroyable(storage: KeyringStorage, custody: Custody) -> None:
    if not (storage.directory or custody.hsm):
        raise InvalidInput("A keyring in PostgreSQL needs an HSM, since a database keeps what is deleted from it.")


def _encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=1).encode()


def _numbers(document: dict[str, Any], tenant_id: str) -> list[int]:
    return sorted(int(name.partition("/")[2]) for name in document["wrapped"] if name.startswith(f"{tenant_id}/"))
