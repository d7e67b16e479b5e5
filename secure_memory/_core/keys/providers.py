"""Key providers: what protects the keyring's secrets at rest."""

import os
from dataclasses import dataclass, field
from typing import Any, Protocol

from secure_memory._base.inputs import check_text
from secure_memory._base.text import normalize
from secure_memory._core.keys.hsm import Hsm, HsmProvider
from secure_memory.crypto import sealing
from secure_memory.errors import InvalidInput, NewerFormat, Sealed, WrongSecret

# The second recommendation of RFC 9106.
_ARGON2 = {"passes": 3, "lanes": 4, "memory_kib": 64 * 1024}


class KeyProvider(Protocol):
    description: dict[str, Any]

    def wrap(self, name: str, secret: bytes) -> bytes: ...

    def unwrap(self, name: str, wrapped: bytes) -> bytes: ...

    def destroy(self, name: str, wrapped: bytes) -> None:
        """Destroy whatever opens this secret outside the keyring file, which the keyring overwrites itself."""


class FileProvider:
    """Leaves protection to the keyring directory's permissions."""

    def __init__(self) -> None:
        self.description: dict[str, Any] = {"name": "file"}

    def wrap(self, name: str, secret: bytes) -> bytes:
        return secret

    def unwrap(self, name: str, wrapped: bytes) -> bytes:
        return wrapped

    def destroy(self, name: str, wrapped: bytes) -> None:
        pass


class PassphraseProvider(FileProvider):
    def __init__(self, passphrase: str, description: dict[str, Any]) -> None:
        self.description = description
        # Keyboards and systems differ in how they compose accents.
        encoded = normalize("NFC", passphrase).encode("utf-8", "surrogatepass")
        costs = {name: description[name] for name in _ARGON2}
        self._key = sealing.stretch(encoded, bytes.fromhex(description["salt"]), **costs)

    def wrap(self, name: str, secret: bytes) -> bytes:
        return sealing.seal(self._key, secret, "passphrase", name)

    def unwrap(self, name: str, wrapped: bytes) -> bytes:
        try:
            return sealing.unseal(self._key, wrapped, "passphrase", name)
        except sealing.NotAuthentic:
            raise WrongSecret("The passphrase is wrong.") from None


@dataclass(frozen=True)
class Custody:
    """What the operator gave to open or protect a keyring."""

    passphrase: str | None = field(default=None, repr=False)
    hsm: Hsm | None = None

    def __post_init__(self) -> None:
        if self.passphrase is not None:
            check_text(self.passphrase, "passphrase")
        if not isinstance(self.hsm, Hsm | None):
            raise InvalidInput("`hsm` must be an Hsm.")

    def new_provider(self) -> KeyProvider:
        if self.hsm and self.passphrase:
            raise InvalidInput("Give a passphrase or an HSM, not both.")
        if self.passphrase:
            return PassphraseProvider(self.passphrase, {"name": "passphrase", "salt": os.urandom(16).hex(), **_ARGON2})
        return HsmProvider(self.hsm) if self.hsm else FileProvider()

    def provider_for(self, description: dict[str, Any]) -> KeyProvider:
        match description["name"]:
            case "file" if self.passphrase or self.hsm:
                # Going on would let the operator believe in a protection that is not there.
                raise WrongSecret("A passphrase or HSM was given, but this keyring is not protected by one.")
            case "file":
                return FileProvider()
            case "passphrase" if self.passphrase:
                return PassphraseProvider(self.passphrase, description)
            case "pkcs11" if self.hsm:
                return HsmProvider(self.hsm)
            case "passphrase":
                raise Sealed("The keyring is under a passphrase, and none was given.")
            case "pkcs11":
                raise Sealed("The keyring is under an HSM, and none was given.")
        raise NewerFormat("The keyring names a key provider that this version does not know.")
