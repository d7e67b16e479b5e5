"""The keyring: key providers, epochs and the ledger. It lies apart from the data."""
