"""Accepting a bounded number of connections, and ending those whose client keeps the server waiting.

Uvicorn does neither. Its `limit_concurrency` accepts every connection and only answers 503 to whole requests, and its
one timer starts after an answer and ends with the next byte.
"""

import asyncio
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEAD_BYTES = _PROGRESS_BYTES = 2**16
_NOT_HTTP = "Invalid HTTP request received."
_SWEEP_SECONDS, _RETRY_SECONDS = 1.0, 0.01
# A client that has had less time than this may be about to send.
_GRACE_SECONDS = 1.0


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


class Connection(HttpToolsProtocol):
    """It knows since when the server has been waiting for its client: for a handshake, a request or more of a body."""

    # Set where `Connections` does the accepting.
    accepted: socket.socket | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._waiting_since = time.monotonic()
        self._head_bytes = self._body_bytes = 0

    def seconds_waited(self, now: float) -> float:
        if not self._is_clients_turn():
            self._waiting_since = now
        return now - self._waiting_since

    def _is_clients_turn(self) -> bool:
        if not (cycle := self.cycle):
            return True
        if self.pipeline or self.flow.read_paused or self.transport.get_write_buffer_size():
            return False
        return cycle.response_complete or (cycle.more_body and not cycle.waiting_for_100_continue)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The parser would collect headers, and a body's trailers, without end.
        self._head_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except HttpParserError:
            self.logger.warning(_NOT_HTTP)
            self.send_400_response(_NOT_HTTP)
        if self._head_bytes > _MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too large.")

    def _feed(self, data: bytes) -> bytes:
        """Java offers HTTP/2 with each plain request, whose body the parser then skips. Return it without that."""
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            if (method := self.parser.get_method()) == b"CONNECT":
                raise HttpParserError from None
            first = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
            headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = HttpRequestParser(self)
            return b"\r\n".join([first, *headers, b"", data[upgrade.args[0] :]])
        return b""

    def _should_upgrade(self) -> bool:
        """So that uvicorn leaves a request with an offer alone."""
        return True

    def on_headers_complete(self) -> None:
        self._waiting_since, self._head_bytes, self._body_bytes = time.monotonic(), 0, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_bytes = 0, self._body_bytes + len(body)
        # Single bytes are no progress, and neither is a body that has been answered already.
        if self._body_bytes >= _PROGRESS_BYTES and not self.cycle.response_complete:
            self._waiting_since, self._body_bytes = time.monotonic(), 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._waiting_since = time.monotonic()
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.is_closing():
            self.hang_up()

    def hang_up(self) -> None:
        """As if the client had. Closing the transport would miss a handshake, and wait for TLS's farewell."""
        if self.accepted:
            with suppress(OSError):
                self.accepted.shutdown(socket.SHUT_RD)


class Connections:
    def __init__(self, config: Config, most: int, wait_seconds: float) -> None:
        self.most, self._config, self._wait_seconds = most, config, wait_seconds
        self._open: dict[socket.socket, Connection] = {}
        self._ending: set[socket.socket] = set()

    def count(self) -> int:
        """Also forgets the sockets that their transports have closed."""
        self._open = {accepted: connection for accepted, connection in self._open.items() if accepted.fileno() >= 0}
        self._ending &= self._open.keys()
        return len(self._open)

    async def accept(self, listener: socket.socket, new_connection: Callable[[], Connection]) -> None:
        """Until cancelled. Beyond the limit one newcomer waits here, and the rest in the kernel's backlog."""
        listener.setblocking(False)
        listener.listen(self._config.backlog)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sweeping())
            while True:
                accepted = await _next_client(listener)
                try:
                    while len(self._open) >= self.most and self.count() >= self.most:
                        self._make_room()
                        await asyncio.sleep(_RETRY_SECONDS)
                except asyncio.CancelledError:
                    accepted.close()
                    raise
                self._open[accepted] = connection = new_connection()
                connection.accepted = accepted
                tasks.create_task(self._begin(accepted, connection))

    async def _begin(self, accepted: socket.socket, connection: Connection) -> None:
        try:
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                # The kernel then ends a connection whose client stops taking its answer.
                milliseconds = min(int(self._patience(is_new=False) * 1000), 2**31 - 1)
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            # The loop would cut off a long answer 30 seconds after closing, however well the client is reading.
            tls: dict[str, Any] = {"ssl": self._config.ssl, "ssl_shutdown_timeout": 86_400} if self._config.ssl else {}
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, **tls)
        except Exception:
            # Mostly a failed handshake. Whatever it was, it must end only this connection.
            accepted.close()

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for accepted, seconds in self._waits().items():
                if seconds > self._patience(is_new=not self._open[accepted].cycle):
                    self._end(accepted)

    def _patience(self, *, is_new: bool) -> float:
        """A request's own timeouts come first, since they can say what was wrong."""
        return self._wait_seconds if is_new else max(self._config.timeout_keep_alive, 2 * self._wait_seconds)

    def _make_room(self) -> None:
        waits = self._waits()
        if waits and waits[idlest := max(waits, key=waits.__getitem__)] > _GRACE_SECONDS:
            self._end(idlest)
            return
        # All are in use, so they take turns with the newcomers: each one's next answer closes it.
        for connection in self._open.values():
            connection.retire(within=0)

    def _waits(self) -> dict[socket.socket, float]:
        self.count()
        now, ending = time.monotonic(), self._ending
        return {accepted: found.seconds_waited(now) for accepted, found in self._open.items() if accepted not in ending}

    def _end(self, accepted: socket.socket) -> None:
        self._ending.add(accepted)
        self._open[accepted].hang_up()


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
