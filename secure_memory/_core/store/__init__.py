"""One person's SQLCipher file. These names are all that an operation on it needs."""

from secure_memory._core.store.reader import AMONG, DERIVED_FROM, Reader, Row
from secure_memory._core.store.work import Work

__all__ = ["AMONG", "DERIVED_FROM", "Reader", "Row", "Work"]
