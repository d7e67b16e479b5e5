"""Readers of the files that people import."""
