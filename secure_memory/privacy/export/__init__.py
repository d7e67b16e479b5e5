"""The copy of their data that a person gets."""
