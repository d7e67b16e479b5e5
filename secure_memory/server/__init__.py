"""The HTTP API. It only translates: the gate decides and logs."""

import lazy_loader

# Every command that opens a vault reads `server.settings`, and should not wait for FastAPI.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
