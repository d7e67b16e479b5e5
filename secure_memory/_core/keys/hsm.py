"""The PKCS#11 provider: each secret is wrapped by an AES key of its own that never leaves the HSM."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from secure_memory.errors import EpochRetired, ExtraMissing, HsmUnavailable, WrapFailed, WrongSecret

_ID_BYTES, _NONCE_BYTES = 16, 12
# A PKCS#11 login belongs to the whole process, so sessions take turns.
_one_session = threading.Lock()


@dataclass(frozen=True)
class Hsm:
    """How to reach an HSM: the path of its PKCS#11 module, a token's label and the user PIN."""

    module: str
    token: str
    pin: str = field(repr=False)


class HsmProvider:
    def __init__(self, hsm: Hsm) -> None:
        try:
            import pkcs11
        except ImportError:
            raise ExtraMissing("PKCS#11 needs the `hsm` extra: pip install 'secure-memory[hsm]'.") from None
        self._pkcs11: Any = pkcs11
        self._hsm, self.token = hsm, hsm.token
        self.description: dict[str, Any] = {"name": "pkcs11"}

    def wrap(self, name: str, secret: bytes) -> bytes:
        key_id, nonce = os.urandom(_ID_BYTES), os.urandom(_NONCE_BYTES)
        attribute, flag = self._pkcs11.Attribute, self._pkcs11.MechanismFlag
        with self._session() as session:
            key = session.generate_key(
                self._pkcs11.KeyType.AES,
                256,
                id=key_id,
                label=f"secure-memory/{name}",
                store=True,
                capabilities=flag.ENCRYPT | flag.DECRYPT,
                template={attribute.SENSITIVE: True, attribute.EXTRACTABLE: False, attribute.PRIVATE: True},
            )
            try:
                return key_id + nonce + bytes(key.encrypt(secret, **self._gcm(nonce, name)))
            except self._pkcs11.PKCS11Error as error:
                key.destroy()
                raise WrapFailed(f"The HSM refuses to wrap a secret ({type(error).__name__}).") from None

    def unwrap(self, name: str, wrapped: bytes) -> bytes:
        nonce, ciphertext = wrapped[_ID_BYTES : _ID_BYTES + _NONCE_BYTES], wrapped[_ID_BYTES + _NONCE_BYTES :]
        with self._session() as session:
            for key in self._keys(session, wrapped):
                return bytes(key.decrypt(ciphertext, **self._gcm(nonce, name)))
        raise EpochRetired("The HSM's token does not hold a key that the keyring names.")

    def destroy(self, name: str, wrapped: bytes) -> None:
        with self._session() as session:
            for key in self._keys(session, wrapped):
                key.destroy()

    def is_there(self) -> bool:
        """Without logging in, since repeated tries with a PIN that has been changed could lock the token."""
        with suppress(HsmUnavailable), self._session(logs_in=False):
            return True
        return False

    def key_id(self, wrapped: bytes) -> bytes:
        """All that `destroy` needs, and nothing of the secret."""
        return wrapped[:_ID_BYTES]

    def _keys(self, session: Any, wrapped: bytes) -> list[Any]:
        return list(session.get_objects({self._pkcs11.Attribute.ID: self.key_id(wrapped)}))

    def _gcm(self, nonce: bytes, name: str) -> dict[str, Any]:
        parameters = self._pkcs11.GCMParams(nonce, aad=name.encode())
        return {"mechanism": self._pkcs11.Mechanism.AES_GCM, "mechanism_param": parameters}

    @contextmanager
    def _session(self, *, logs_in: bool = True) -> Iterator[Any]:
        errors, library = self._pkcs11.exceptions, None
        with _one_session:
            try:
                library = self._pkcs11.lib(self._hsm.module)
                token = library.get_token(token_label=self._hsm.token)
                with token.open(rw=True, user_pin=self._hsm.pin if logs_in else None) as session:
                    yield session
            except (errors.PinIncorrect, errors.PinInvalid, errors.PinLenRange, errors.PinLocked) as error:
                raise WrongSecret(f"The HSM refused the PIN ({type(error).__name__}).") from None
            except (errors.PKCS11Error, RuntimeError) as error:
                raise HsmUnavailable(f"The HSM does not answer ({type(error).__name__}).") from None
            finally:
                # A module sees a token go or return only when it starts afresh. Keys are cached, so this is rare.
                if library is not None:
                    with suppress(errors.PKCS11Error):
                        library.finalize()
