"""The HTTP API. It only translates: the gate decides and logs."""

from secure_memory.server.app import create_app
from secure_memory.server.listening import serve

__all__ = ["create_app", "serve"]
