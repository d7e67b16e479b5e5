"""A person's rights, and the proof that they were honoured."""
