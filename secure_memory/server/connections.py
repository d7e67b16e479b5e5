"""Accepting a bounded number of connections, and ending those whose client keeps the server waiting.

Uvicorn does neither. Its `limit_concurrency` accepts every connection and only answers 503 to whole requests, and its
one timer starts after an answer and ends with the next byte.
"""

import asyncio
import re
import resource
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, Literal

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn import Config, Server

from secure_memory._base.logs import log
from secure_memory.server.identity import certificates

_MOST_HEAD_BYTES = _PROGRESS_BYTES = 2**16
_UPGRADE_HEADER = re.compile(rb"(?im)^upgrade:.*\n")
_REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%s"
TICKS_A_SECOND, _RETRY_SECONDS, _ACCEPTED_A_TURN = 10, 0.01, 32
# A client that has had less time than this may be about to send.
_GRACE_SECONDS = 1.0
_REPEAT_LOG_SECONDS = 60


def affordable(connections: int, other_files: int) -> int:
    """Raise the limit on open files as far as needed and allowed, and say how many connections it leaves room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= (wanted := connections + other_files):
        return connections
    with suppress(ValueError, OSError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return min(connections, max(soft - other_files, soft // 4))


def watched(app: ASGIApp) -> ASGIApp:
    """The application, with each request passing through its `Connection`."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        inner = partial(scope["state"]["connection"].answer, app) if scope["type"] == "http" else app
        await inner(scope, receive, send)

    return run


class Connection(asyncio.Protocol):
    """Stands before uvicorn's protocol. A parser of its own, which calls the `on_` methods, follows the client."""

    def __init__(self, accepted: socket.socket, new_http: Callable[..., asyncio.Protocol]) -> None:
        self.accepted, self._new_http = accepted, new_http
        self.is_new, self.is_retiring, self.unanswered = True, False, 0
        self._waiting_since, self._head_bytes, self._body_bytes = time.monotonic(), 0, 0
        self._arriving: Literal["head", "body"] | None = None
        self._is_receiving = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._http = self._new_http(app_state={"connection": self, **certificates.state_of(transport)})
        self._http.connection_made(transport)
        self._start_parsing()

    def connection_lost(self, error: Exception | None) -> None:
        self._http.connection_lost(error)
        # Both refer back to this, which would keep their buffers until the collector comes.
        del self._http, self._parser

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _start_parsing(self) -> None:
        self._parser, self._held, self._is_holding = HttpRequestParser(self), bytearray(), True
        # So that a request with `Connection: close` is answered whatever follows it.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def data_received(self, data: bytes) -> None:
        """Headers are held back until they are whole, so that an offer to upgrade can be taken out."""
        self._held += data
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade:
            # Java offers HTTP/2 with each plain request, and uvicorn would skip the body.
            head, gap, rest = self._held.partition(b"\r\n\r\n")
            plain, offers = _UPGRADE_HEADER.subn(b"", head + gap)
            if offers and self._is_holding:
                self._start_parsing()
                self.data_received(plain + rest)
            else:
                self._refuse("Unsupported upgrade request.")
        except HttpParserError:
            self._refuse("Invalid HTTP request received.")
        else:
            # Uvicorn would collect headers, and a body's trailers, without end.
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._refuse("The headers are too large.")
            elif not self._is_holding:
                self._http.data_received(bytes(self._held))
                self._held, self._is_holding = bytearray(), not self._arriving

    def _refuse(self, problem: str) -> None:
        log.warning("server.http", problem=problem)
        self._transport.write(_REFUSAL % (len(problem), problem.encode()))
        self._transport.close()

    def on_message_begin(self) -> None:
        self._arriving = "head"

    def on_headers_complete(self) -> None:
        if not self._parser.should_upgrade():
            self.is_new = self._is_holding = False
            self._arriving, self.unanswered = "body", self.unanswered + 1
            self._waiting_since, self._head_bytes, self._body_bytes = time.monotonic(), 0, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_bytes = 0, self._body_bytes + len(body)
        # Single bytes are no progress, and neither is a body that has been answered already.
        if self._body_bytes >= _PROGRESS_BYTES and self.unanswered:
            self._waiting_since, self._body_bytes = time.monotonic(), 0

    def on_message_complete(self) -> None:
        self._arriving = None

    async def answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_watched() -> Message:
            self._is_receiving = True
            try:
                return await receive()
            finally:
                self._is_receiving = False

        async def send_watched(message: Message) -> None:
            if self.is_retiring and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        try:
            await app(scope, receive_watched, send_watched)
        finally:
            self._waiting_since, self.unanswered = time.monotonic(), self.unanswered - 1

    def seconds_waited(self) -> float:
        """How long the server has been waiting for the client: for a handshake, a request or more of a body."""
        if not self.is_new and not self._is_clients_turn():
            self._waiting_since = time.monotonic()
        return time.monotonic() - self._waiting_since

    def _is_clients_turn(self) -> bool:
        if self._transport.get_write_buffer_size():
            return False
        # With a second request unanswered, the body that is arriving is not the one that the application waits for.
        needs_body = self._is_receiving and self._arriving == "body" and self.unanswered == 1
        return needs_body or not self.unanswered or self._transport.is_closing()

    def hang_up(self) -> None:
        """As if the client had. Closing the transport would miss a handshake, and wait for TLS's farewell."""
        self._waiting_since = time.monotonic()
        with suppress(OSError):
            self.accepted.shutdown(socket.SHUT_RD)


class BoundedServer(Server):
    """Uvicorn is given no socket. This accepts for it, since uvicorn would accept without limit."""

    def __init__(self, config: Config, most: int, wait_seconds: float) -> None:
        super().__init__(config)
        self.most, self._wait_seconds = most, wait_seconds
        # A request's own timeouts come first, since they can say what was wrong.
        self._idle_seconds = max(config.timeout_keep_alive, 2 * wait_seconds)
        self._open: list[Connection] = []
        self._unlogged_until: dict[str, float] = {}

    def run_on(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        self.run(sockets=[])

    def connections(self) -> list[Connection]:
        """Also forgets those whose sockets their transports have closed."""
        self._open = [connection for connection in self._open if connection.accepted.fileno() >= 0]
        return self._open

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(self._accept())
            await super().main_loop()
            accepting.cancel()
        self._listener.close()
        # Uvicorn closes the idle connections next, and would wait for each TLS client's farewell.
        for connection in self.connections():
            if not connection.unanswered:
                connection.hang_up()

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_A_SECOND == 0:
            for connection in self.connections():
                if connection.seconds_waited() > (self._wait_seconds if connection.is_new else self._idle_seconds):
                    connection.hang_up()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn would raise the signal again afterwards, and so make a clean stop look like a failure."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def _accept(self) -> None:
        """Until cancelled. Beyond the limit one newcomer waits here, and the rest in the kernel's backlog."""
        # With `app_state`, these are the arguments of any protocol that uvicorn's `http` setting names.
        kind: Any = self.config.http_protocol_class
        new_http = partial(kind, config=self.config, server_state=self.server_state)
        async with asyncio.TaskGroup() as tasks:
            while True:
                accepted = await _next_client(self._listener)
                try:
                    while len(self._open) >= self.most and len(self.connections()) >= self.most:
                        self._make_room()
                        await asyncio.sleep(_RETRY_SECONDS)
                except asyncio.CancelledError:
                    accepted.close()
                    raise
                self._open.append(connection := Connection(accepted, new_http))
                tasks.create_task(self._begin(accepted, connection))
                # A flood of newcomers must leave turns to those who are being served.
                if not len(self._open) % _ACCEPTED_A_TURN:
                    await asyncio.sleep(0)

    async def _begin(self, accepted: socket.socket, connection: Connection) -> None:
        try:
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                # The kernel then ends a connection whose client stops taking its answer.
                milliseconds = min(int(self._idle_seconds * 1000), 2**31 - 1)
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            # The loop would cut off a long answer 30 seconds after closing, however well the client is reading.
            tls: dict[str, Any] = {"ssl": self.config.ssl, "ssl_shutdown_timeout": 86_400} if self.config.ssl else {}
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, **tls)
        except Exception as error:
            # Mostly a failed handshake. Whatever it was, it must end only this connection.
            accepted.close()
            if isinstance(error, ssl.SSLError):
                self._log_handshake(error)

    def _log_handshake(self, error: ssl.SSLError) -> None:
        """The client sees only a closed connection. The reasons are OpenSSL's fixed texts, so they are few."""
        reason = getattr(error, "verify_message", None) or getattr(error, "reason", None) or type(error).__name__
        if (now := time.monotonic()) >= self._unlogged_until.get(reason, now):
            self._unlogged_until[reason] = now + _REPEAT_LOG_SECONDS
            log.warning("server.handshake_failed", reason=reason)

    def _make_room(self) -> None:
        if (idlest := max(self._open, key=Connection.seconds_waited)).seconds_waited() > _GRACE_SECONDS:
            idlest.hang_up()
            return
        # All are in use, so they take turns with the newcomers: each one's next answer closes it.
        for connection in self._open:
            connection.is_retiring = True


async def _next_client(listener: socket.socket) -> socket.socket:
    while True:
        try:
            # Whoever is waiting already need not wait for a turn of a busy loop.
            with suppress(BlockingIOError):
                return listener.accept()[0]
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:
            # The client has gone, or descriptors are short for the moment.
            await asyncio.sleep(_RETRY_SECONDS)
