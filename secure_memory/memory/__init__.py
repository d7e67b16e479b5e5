"""A person's memory: the archive, entries, anchors and recall."""
