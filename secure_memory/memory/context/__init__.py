"""Building an agent's context from a person's memory."""
