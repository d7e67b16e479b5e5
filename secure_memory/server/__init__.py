"""The HTTP API. It only translates: the gate decides and logs."""

from secure_memory.server.app import create_app
from secure_memory.server.listening import serve
from secure_memory.server.settings.serving import ServerSettings

__all__ = ["ServerSettings", "create_app", "serve"]
