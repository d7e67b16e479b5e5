"""The life of a vault: creation, key rotation, backup, restore and checks."""
