"""Wrapping a host's own compaction, and judging what its summary kept."""
