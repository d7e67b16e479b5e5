"""The only code that touches cryptographic primitives."""
