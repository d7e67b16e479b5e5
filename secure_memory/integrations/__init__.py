"""Adapters for agent frameworks. Each only translates, and works on an embedded vault or on a server."""
