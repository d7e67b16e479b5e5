"""All that keeps a guarantee. docs/architecture.md has a reading order, and says what the other packages may use."""
