"""Running the application under uvicorn."""

import logging
import os
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from secure_memory import inputs
from secure_memory.errors import InvalidInput, Unavailable
from secure_memory.files import StrPath
from secure_memory.logs import log
from secure_memory.server.app import app_for
from secure_memory.server.keeper import Keeper
from secure_memory.vault import Vault
from secure_memory.wire.transport import is_loopback


def serve(
    open_vault: Callable[[], Vault],
    *,
    host: str = "127.0.0.1",
    port: int = 8770,
    tls_cert: StrPath | None = None,
    tls_key: StrPath | None = None,
    allow_plain_http: bool = False,
) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests under way, close the vault and return.

    If `open_vault` raises Sealed, the server starts sealed; any other error is raised. Port 0 takes a free port.
    """
    inputs.check_text(host, "host", most=255)
    inputs.check_count(port, "port", least=0, most=65535)
    if (tls_cert is None) != (tls_key is None):
        raise InvalidInput("TLS needs both a certificate and its key.")
    if tls_cert is None and not allow_plain_http and not is_loopback(host):
        raise InvalidInput("Plain HTTP is for loopback only. Give a TLS certificate and key, or allow plain HTTP.")
    _log_as_json()
    keeper = Keeper(open_vault)
    config = _configuration(keeper, tls_cert, tls_key)
    with _listen(host, port) as listener:
        try:
            # Here and not in the lifespan, where uvicorn would turn a named error into a traceback and an exit.
            keeper.start()
            log.info("server.listening", host=host, port=listener.getsockname()[1], tls=config.is_ssl)
            _Server(config).run([listener])
        finally:
            keeper.stop()


def _configuration(keeper: Keeper, tls_cert: StrPath | None, tls_key: StrPath | None) -> uvicorn.Config:
    config = uvicorn.Config(
        app_for(keeper),
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than clients and proxies keep a connection, so that none sends on one that is being closed.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=30,
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
    )
    try:
        config.load()
    except OSError:
        raise InvalidInput("The TLS certificate and key must be readable PEM files that belong together.") from None
    if tls_cert is not None and not config.ssl:
        raise InvalidInput("The paths of the TLS certificate and key must not be empty.")
    return config


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        raise Unavailable(f"Cannot listen on {host}, port {port}: {reason}. Choose another host or port.") from None


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn would raise the signal again afterwards, and so make a clean stop look like a failure."""
        self.force_exit, self.should_exit = self.should_exit, True


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Only the fixed text: arguments and tracebacks may quote a request.
        log.warning("server.http", problem=str(record.msg).partition("\n")[0])


def _log_as_json() -> None:
    """Log to stderr, unless the host program has chosen somewhere."""
    ours, uvicorns = logging.getLogger("secure_memory"), logging.getLogger("uvicorn")
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())
    if not ours.level:
        ours.setLevel(logging.INFO)
    uvicorns.handlers, uvicorns.propagate = [_Relay(logging.WARNING)], False
