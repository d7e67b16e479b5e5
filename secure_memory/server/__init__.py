"""The HTTP API. It only translates: the gate decides and logs."""

from typing import TYPE_CHECKING

from secure_memory._base import lazy

if TYPE_CHECKING:
    from secure_memory.server.app import create_app
    from secure_memory.server.listening import serve
    from secure_memory.server.settings.serving import ServerSettings
else:
    # Every command that opens a vault reads `server.settings`, and should not wait for FastAPI.
    __getattr__, __dir__ = lazy.names(__name__, create_app="app", serve="listening", ServerSettings="settings.serving")

__all__ = ["ServerSettings", "create_app", "serve"]
