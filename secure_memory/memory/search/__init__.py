"""Recall: from text to terms, from terms to ranked hits."""
