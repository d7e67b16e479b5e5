"""Erasing, forgetting and expiry, and what must be kept from them."""
