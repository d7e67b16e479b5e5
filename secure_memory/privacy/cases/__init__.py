"""Requests by people about their data, from receipt to proof."""
