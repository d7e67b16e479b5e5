"""Encrypted, audited long-term memory for AI agents.

The public interface is this module, `errors`, `records`, `client`, `server` and `integrations.langgraph`, with the
methods and fields of the objects that they return. Other modules may change, and so may the constructors of objects
that a caller only receives.
"""

from typing import TYPE_CHECKING

from secure_memory._base import lazy
from secure_memory.errors import VaultError
from secure_memory.records import Anchor, Change, Entry, Hit, Link, Message, NewMessage, Source

if TYPE_CHECKING:
    from secure_memory._core.keys.hsm import Hsm
    from secure_memory.crypto.recipients import new_recipient, open_sealed
    from secure_memory.integrations.provider.provider import Provider
    from secure_memory.language.importance import Classification, classify
    from secure_memory.language.judge.judging import Grade, Judgement, judge
    from secure_memory.memory.memory import Memory
    from secure_memory.vault import Vault
    from secure_memory.verify.drill_report import verify_drill_report
    from secure_memory.verify.receipts import Receipt, verify_receipt
    from secure_memory.verify.verifier import verify_export
else:
    # Whoever only verifies then loads no storage, and has none to trust.
    __getattr__, __dir__ = lazy.names(
        __name__,
        Hsm="_core.keys.hsm",
        new_recipient="crypto.recipients",
        open_sealed="crypto.recipients",
        Provider="integrations.provider.provider",
        Classification="language.importance",
        classify="language.importance",
        Grade="language.judge.judging",
        Judgement="language.judge.judging",
        judge="language.judge.judging",
        Memory="memory.memory",
        Vault="vault",
        verify_drill_report="verify.drill_report",
        Receipt="verify.receipts",
        verify_receipt="verify.receipts",
        verify_export="verify.verifier",
    )

__all__ = [
    "Anchor",
    "Change",
    "Classification",
    "Entry",
    "Grade",
    "Hit",
    "Hsm",
    "Judgement",
    "Link",
    "Memory",
    "Message",
    "NewMessage",
    "Provider",
    "Receipt",
    "Source",
    "Vault",
    "VaultError",
    "classify",
    "judge",
    "new_recipient",
    "open_sealed",
    "verify_drill_report",
    "verify_export",
    "verify_receipt",
]
