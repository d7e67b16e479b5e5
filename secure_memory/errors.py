"""Every error that the vault raises. Codes are stable; no message holds content, a query or a caller's id."""

import re
from typing import ClassVar


class VaultError(Exception):
    """The base of all errors: a stable `code`, a cause, and a `hint` at the next step."""

    code: ClassVar[str] = "vault_error"
    hint: str = "Run `secure-memory doctor`."
    http_status: ClassVar[int] = 500
    exit_code: ClassVar[int] = 3
    # From a server's Retry-After, where it gave one.
    retry_after_seconds: float | None = None

    def __init_subclass__(cls) -> None:
        """The code is the class's name in snake case. Both are public, so neither may change."""
        cls.code = re.sub("(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    def __init__(self, cause: str | None = None) -> None:
        super().__init__(cause or type(self).__doc__)


class Interrupted(VaultError):
    """The command was interrupted."""

    hint = "What it had finished stays done. Run it again for the rest."
    exit_code = 130


class InvalidInput(VaultError, ValueError):
    """An argument has the wrong type or form."""

    hint = "Correct the argument and try again; nothing was changed."
    http_status = 422
    exit_code = 2


class LimitExceeded(InvalidInput):
    """The input is larger than the vault accepts."""

    hint = "Send it in smaller parts; nothing was changed."
    http_status = 413


class UnknownRoute(InvalidInput):
    """The server has no such route."""

    hint = "See /v1/openapi.json. The server may be older than the client."
    http_status = 404


class WrongMethod(UnknownRoute):
    """The route does not take this HTTP method."""

    hint = "Use the method that the Allow header names."
    http_status = 405


class Refused(VaultError):
    """The vault understood the request and declined it."""

    hint = "Nothing was changed."
    http_status = 409
    exit_code = 1


class UnreadableFile(Refused):
    """A file cannot be read as what it should be."""

    hint = "Correct the file at the place named and try again."
    http_status = 422


class InvalidPolicy(UnreadableFile):
    """The policy has a mistake."""


class Unauthenticated(Refused):
    """The credential is missing, unknown, expired or revoked."""

    hint = "Get a token from `secure-memory credential create`."
    http_status = 401


class Forbidden(Refused):
    """The credential's role or scope does not allow this."""

    hint = "Use a credential whose role, tenant, purposes and user cover the request."
    http_status = 403


class UnknownPurpose(Forbidden):
    """The tenant's policy does not declare this purpose."""

    hint = "Use a purpose from the tenant's policy."


class NotFound(Refused):
    """Nothing has this id."""

    hint = "Check the id; ids are compared exactly."
    http_status = 404


class UnknownTenant(NotFound):
    """The vault has no tenant of this name."""

    hint = "Create it with `secure-memory init --tenant NAME`."


class TenantRemoved(UnknownTenant):
    """The tenant has been removed, and its keys destroyed."""

    hint = "Only its audit log and its receipts remain. Its name cannot be used again."
    http_status = 410


class UnknownPerson(NotFound):
    """Nothing is stored under this user id."""

    hint = "Ids are compared exactly. Look for near matches with `similar-ids`, or confirm with --confirm-unknown."


class AlreadyExists(Refused):
    """Something is already there, and the vault never overwrites."""

    hint = "Choose another name, or an empty directory or database."


class MessageConflict(Refused):
    """This message id is already stored with another session or content."""

    hint = "Give the new message an id of its own."


class AnchorClosed(Refused):
    """This anchor has been finished or superseded since you read it."""

    hint = "Read the anchors again."


class BudgetTooSmall(Refused):
    """The pinned rules alone are larger than the budget, and a rule is never dropped."""

    hint = "Allow a larger context, or finish rules that no longer apply."
    http_status = 422


class Erased(Refused):
    """The person behind this handle has been erased."""

    hint = "A new handle for the same user id starts empty, unless the policy's tombstone blocks it."
    http_status = 410


class Restricted(Refused):
    """The processing of this person's data is restricted."""

    hint = "It can be stored but not used until a data protection officer lifts the restriction."
    http_status = 423


class OnHold(Refused):
    """A legal hold keeps this person's data."""

    hint = "Open an erasure case: it restricts the data at once, and erases it when the reason to keep it ends."
    http_status = 423


class MustRetain(OnHold):
    """The policy's legal minimum keeps this data."""


class ApprovalRequired(Refused):
    """The policy wants a second person to approve this."""

    hint = "Open a case, and have another data protection officer approve it."
    http_status = 403


class IllegalState(Refused):
    """The case's state does not allow this step."""

    hint = "Look at the case's state and history."


class SpecialCategoryRefused(Refused):
    """The text appears to hold a special category of personal data, which this purpose refuses."""

    hint = "Leave it out, or use a purpose that allows it; nothing was stored."
    http_status = 422


class RetirementUnsafe(Refused):
    """No backup is known to open without the keys that would be destroyed."""

    hint = "Run `keys copy`, `backup`, then `backup check FILE --keyring-copy DIR`; or pass --without-backup."


class ClockDoubted(Refused):
    """The clock is far from the last time that the vault believed, so nothing expires and no key is retired."""

    hint = "If the clock is wrong, set it. If it is right, as after a long pause, run `secure-memory confirm-time`."


class KeyringIsCopy(Refused):
    """This keyring is a copy, and the keys in the HSM are also the original's."""

    hint = "Only if the original vault is gone for good, delete the file `is-a-copy` in this keyring."


class VerificationFailed(Refused):
    """A log, proof, checkpoint or receipt does not hold."""

    hint = "Keep the files as evidence, and check that the key is the one you were given."

    def __init__(self, cause: str | None = None, *, damage: str = "malformed", event: int | None = None) -> None:
        super().__init__(cause)
        self.damage = damage
        self.event = event


class BackupDamaged(Refused):
    """The backup is truncated or altered."""

    hint = "Use another copy of the backup."


class BackupForeign(Refused):
    """The backup belongs to another vault."""

    hint = "Use the keyring of the vault that made it."


class BackupAbandoned(Refused):
    """An earlier restore went back behind this backup, and erasures since then may have missed what it holds."""

    hint = "Use a backup from after that restore; or pass --accept-abandoned, and repeat those erasures."


class EpochRetired(Refused):
    """The keys that sealed this have been destroyed."""

    hint = "Name a backup from after the last rotation with --keys-from."


class RateLimited(Refused):
    """The tenant has sent more requests than its limit allows."""

    hint = "Try again after the time in Retry-After; nothing was changed."
    http_status = 429


class QuotaExceeded(RateLimited):
    """The tenant has used up its quota."""

    hint = "Wait for the next period, or ask the operator for a larger quota; nothing was changed."


class Unavailable(VaultError):
    """The vault cannot work at present."""

    http_status = 503


class VaultClosed(Unavailable):
    """The vault has been closed, or was opened by another process before a fork."""

    hint = "Open it again."


class VaultMissing(Unavailable):
    """There is no vault in this directory."""

    hint = "Check the path, or create a vault with `secure-memory init --tenant NAME`."


class VaultFenced(Unavailable):
    """A restore, or a move into a cluster, has taken this vault's keyring over."""

    hint = "Use the new vault. To try a backup without taking the keyring over, use `backup check` or `drill`."


class VaultBehind(Unavailable):
    """The vault has been put back to an earlier state, so it could serve what was corrected, erased or revoked."""

    hint = "Put the newest state back, or restore a newer backup. To go on from here, run `secure-memory declare-gap`."


class MirrorAway(Unavailable):
    """The keyring's mirror cannot be reached, so it lacks the newest decisions and no key is made or retired."""

    hint = "Mount it again. If it is gone for good, find its id with `keys copies`, and run `keys copy-destroyed ID`."


class MirrorFull(MirrorAway):
    """The disk of the keyring's mirror is full, so it lacks the newest decisions and no key is made or retired."""

    hint = "Free some space there. The vault catches up by itself."
    http_status = 507


class MirrorForeign(MirrorAway):
    """The mirror's directory holds something other than this vault's mirror. Nothing in it was changed."""

    hint = "Set SECURE_MEMORY_KEYRING_MIRROR to this vault's mirror, or to an empty directory."


class BackupsAway(Unavailable):
    """The backup directory cannot be reached, or is another vault's."""

    hint = "Mount it again. If it is gone for good, find its id with `keys copies`, and run `keys copy-destroyed ID`."


class BackupsFull(BackupsAway):
    """The disk of the backup directory is full. The backups in it are unharmed."""

    hint = "Free some space there. The schedule tries again by itself."
    http_status = 507


class NewerFormat(Unavailable):
    """This was written by a newer version of secure-memory."""

    hint = "Upgrade secure-memory."


class Busy(Unavailable):
    """Other work kept the vault from answering in time."""

    hint = "Try again."


class ServerUnreachable(Unavailable):
    """The server did not answer."""

    hint = "Check the URL and the server. A write may have arrived; a message sent with an id is safe to send again."


class DatabaseUnavailable(Unavailable):
    """The control database or the keyring's database does not answer."""

    hint = "Check it, and try again. A write under way may have arrived; one with an id is safe to send again."


class IssuerUnavailable(Unavailable):
    """The identity provider does not answer."""

    hint = "Check the OIDC issuer's URL and its certificate, then try again."


class WitnessUnavailable(Unavailable):
    """A witness does not answer."""

    hint = "Check the witness and its URL in the tenant's policy, then try again."


class DiskFull(Unavailable):
    """The disk is full."""

    hint = "Free some space and try again; nothing acknowledged was lost."
    http_status = 507


class StorageFailed(Unavailable):
    """The operating system refused a read or write."""

    hint = "Check the path, its permissions, the limit on open files and the disk."


class BackendUnavailable(Unavailable):
    """No ML-KEM implementation is available, and there is no weaker fallback."""

    hint = "Install cryptography's wheel or liboqs, and check SECURE_MEMORY_MLKEM."


class ModelUnavailable(Unavailable):
    """A local model cannot be fetched, loaded or run."""

    hint = "Run `secure-memory model install` again, with --from DIR if offline; `model remove` leaves keyword recall."


class ExtraMissing(Unavailable, ImportError):
    """This needs an optional package that is not installed."""

    hint = "Install the extra that the message names."
    http_status = 501


class KeyringMissing(Unavailable):
    """There is no keyring in this directory."""

    hint = "Check the path. Without its keyring a vault cannot be read."


class WrongKeyring(Unavailable):
    """The keyring belongs to another vault, or lacks this vault's current keys."""

    hint = "Use this vault's own, current keyring."


class KeyringDamaged(Unavailable):
    """The keyring fails authentication."""

    hint = "Put back the damaged file from the second copy of the keyring."


class Sealed(Unavailable):
    """The keyring needs a passphrase or an HSM that was not given."""

    hint = "Set SECURE_MEMORY_PASSPHRASE, or SECURE_MEMORY_HSM_MODULE, _TOKEN and _PIN; or supply a secret's file."


class WrongSecret(Sealed):
    """The passphrase or PIN is wrong."""

    hint = "Give the right passphrase or PIN."


class HsmUnavailable(Sealed):
    """The HSM does not answer."""

    hint = "Check the PKCS#11 module and its token, then try again."


class HsmRefused(Sealed):
    """The HSM answers, and refuses the request."""

    hint = "Check that the token has room, and lets this user make, use and destroy AES-256 keys."


class WrapFailed(Unavailable):
    """The key provider cannot give back a secret that it was asked to wrap."""

    hint = "Nothing was changed. An HSM must encrypt and decrypt with AES-CBC, or with AES-GCM and the caller's IV."


class LedgerDamaged(Unavailable):
    """The ledger is missing, shortened or altered, so erasures could be undone."""

    hint = "Put back the newest copy of the keyring's ledger. With a mirror, `secure-memory declare-gap` does that."


class KeyringBehind(LedgerDamaged):
    """This keyring may lack decisions, so a restore could bring back erased people and revoked tokens."""

    hint = "Use the keyring's mirror. Or pass --accept-older-ledger, which ends every token, and run `repeat-erasures`."


class Damaged(VaultError):
    """Stored data is not what the vault wrote."""

    hint = "Restore the vault from a checked backup."


class ControlDamaged(Damaged):
    """The control database is damaged or was edited."""


class StoreDamaged(Damaged):
    """A person's store fails authentication."""

    hint = "Put the right file back, or restore from a backup. Other people's stores are not affected."


class StoreMissing(StoreDamaged):
    """A person's store file is missing."""


class StoreEmptied(StoreDamaged):
    """A person's store file has been emptied."""


class StoreSwapped(StoreDamaged):
    """A person's store file has been replaced by another store's."""


class StoreOutdated(StoreDamaged):
    """A person's store file is an older copy that the journal cannot bring up to date."""


class StoreAhead(StoreDamaged):
    """A person's store holds writes that the control database does not know."""


def error_classes(base: type[VaultError] = VaultError) -> dict[str, type[VaultError]]:
    """Each error class by its code."""
    found = {base.code: base}
    for subclass in base.__subclasses__():
        found |= error_classes(subclass)
    return found
