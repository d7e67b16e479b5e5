"""The control database: sealed keys, the audit log, the journal and credentials."""
