"""Grading what a summary has kept of some anchors."""
