"""Clients of the HTTP API, with the library's methods, arguments, results and errors."""

import random
import re
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.from_thread
import anyio.to_thread
import httpx2
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from secure_memory._base import files
from secure_memory._core.proof.audit import Export, write_export
from secure_memory.errors import (
    InvalidInput,
    ServerUnreachable,
    Unauthenticated,
    VaultClosed,
    VaultError,
    error_classes,
)
from secure_memory.integrations.wire import SAFE_TO_REPEAT, ExportHead, Failure, codec, is_loopback
from secure_memory.integrations.wire.calls import MemoryCalls, VaultCalls
from secure_memory.integrations.wire.operation import Async, Calls, Download, Link, Mode, Operation, Sync

__all__ = ["AsyncClient", "AsyncRemoteMemory", "Client", "RemoteMemory"]

RemoteMemory = MemoryCalls[Sync]
AsyncRemoteMemory = MemoryCalls[Async]

_TIMEOUT_SECONDS, _CONNECT_SECONDS, _RETRY_SECONDS = 120.0, 10.0, 5.0
_as_failure, _as_export_head = codec.converter(Failure), codec.converter(ExportHead)


class _Connection(VaultCalls[Mode], ABC):
    def __init__(
        self,
        url: str,
        token: str | Callable[[], str] | None = None,
        *,
        timeout_seconds: float | None = _TIMEOUT_SECONDS,
        tls_ca: files.StrPath | None = None,
        tls_cert: files.StrPath | None = None,
        tls_key: files.StrPath | None = None,
        allow_plain_http: bool = False,
        retry_seconds: float = _RETRY_SECONDS,
    ) -> None:
        """`token` may be a function that gives the current one, and with a client certificate it may be left out.

        `tls_ca` is a PEM file to trust instead of the system's authorities. `tls_cert` is a client certificate, with
        its key in the same file or in `tls_key`.

        For up to `retry_seconds`, a request that the server turned away untouched is sent again when the server says.
        """
        if not isinstance(retry_seconds, int | float) or not retry_seconds >= 0:
            raise InvalidInput("`retry_seconds` must be a number, and not negative.")
        self._retry_seconds = retry_seconds
        settings = _settings(url, timeout_seconds, allow_plain_http) | {"verify": _tls(tls_ca, tls_cert, tls_key)}
        if token is not None or tls_cert is None:
            settings["auth"] = _bearing(token)
        super().__init__(self._connect(settings))

    @abstractmethod
    def _connect(self, settings: dict[str, Any]) -> Link: ...


class Client(_Connection[Sync]):
    """A vault behind a server, as a credential sees it. Threads may share it."""

    def _connect(self, settings: dict[str, Any]) -> Link:
        self._http = httpx2.Client(**settings)
        return partial(_call, self._http, self._retry_seconds)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection[Async]):
    """`Client`, with every call awaited. `memory` sends nothing, so it is not."""

    def _connect(self, settings: dict[str, Any]) -> Link:
        self._http = httpx2.AsyncClient(**settings)
        return partial(_call_async, self._http, self._retry_seconds)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _call(http: httpx2.Client, retry_seconds: float, /, *args: Any, **kwargs: Any) -> Any:
    exchange = _Exchange(http, retry_seconds, *args, **kwargs)
    while True:
        with _named_errors(), http.stream("POST", exchange.path, content=exchange.body, headers=_trace()) as response:
            if exchange.is_download(response):
                return exchange.save(response.iter_bytes())
            response.read()
        if (pause := exchange.pause_after(response)) is None:
            return exchange.result(response)
        time.sleep(pause)


async def _call_async(http: httpx2.AsyncClient, retry_seconds: float, /, *args: Any, **kwargs: Any) -> Any:
    exchange = _Exchange(http, retry_seconds, *args, **kwargs)
    while True:
        with _named_errors():
            async with http.stream("POST", exchange.path, content=exchange.body, headers=_trace()) as response:
                if exchange.is_download(response):
                    return await anyio.to_thread.run_sync(exchange.save, _for_a_thread(response.aiter_bytes()))
                await response.aread()
        if (pause := exchange.pause_after(response)) is None:
            return exchange.result(response)
        await anyio.sleep(pause)


def _trace() -> dict[str, str]:
    """The header for the caller's current OpenTelemetry span, if it has one."""
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    # It is free text, which the server does not read.
    headers.pop("tracestate", None)
    return headers


def _for_a_thread(chunks: AsyncIterator[bytes]) -> Iterator[bytes]:
    """The files are written in a thread, which fetches each chunk from the event loop."""

    async def next_chunk() -> bytes | None:
        return await anext(chunks, None)

    return iter(partial(anyio.from_thread.run, next_chunk), None)


class _Exchange:
    """All of one call but its input and output, which alone differ between the two clients."""

    def __init__(
        self,
        http: httpx2.Client | httpx2.AsyncClient,
        retry_seconds: float,
        operation: Operation[..., Any],
        calls: Calls[Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if http.is_closed:
            raise VaultClosed("The client has been closed.")
        self._operation, self._calls = operation, calls
        self._last_try_at = time.monotonic() + retry_seconds
        self._arguments = operation.signature.bind(calls, *args, **kwargs).arguments
        self.path, self.body = operation.write_request(calls, self._arguments)
        if isinstance(operation, Download):
            files.require_vacant(Path(self._arguments["directory"]))

    def is_download(self, response: httpx2.Response) -> bool:
        return response.status_code == 200 and isinstance(self._operation, Download)

    def pause_after(self, response: httpx2.Response) -> float | None:
        """How long to wait before sending the request again, or None if this answer is the last."""
        if response.status_code not in (429, 503) or response.headers.get(SAFE_TO_REPEAT) != "true":
            return None
        asked, left = _retry_after(response), self._last_try_at - time.monotonic()
        # Callers who were turned away together should not come back together.
        return min(asked + random.uniform(0, min(asked, 1)), left) if asked and asked <= left else None

    def result(self, response: httpx2.Response) -> Any:
        with _understanding(response.status_code):
            if response.status_code == 200:
                return self._operation.read_answer(self._calls, response.content)
            failure = _as_failure(codec.loads(response.content))
        error = error_classes().get(failure.code, VaultError)(failure.message)
        error.retry_after_seconds = _retry_after(response)
        raise error

    def save(self, chunks: Iterable[bytes]) -> int:
        lines = _lines(chunks)
        with _understanding(200):
            head: ExportHead = _as_export_head(codec.loads(next(lines, b"")))
        export = Export(**asdict(head), lines=_exactly(head.size - head.first, lines))
        write_export(export, Path(self._arguments["directory"]), self._arguments.get("progress"))
        return head.size


def _retry_after(response: httpx2.Response) -> float | None:
    given = response.headers.get("retry-after", "")
    return float(given) if re.fullmatch(r"[0-9]{1,9}", given) else None


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx2's `iter_lines` would decode them, and also split at characters that JSON leaves bare."""
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines


def _exactly(count: int, lines: Iterator[bytes]) -> Iterator[bytes]:
    for line in lines:
        count -= 1
        yield line
    if count:
        raise ServerUnreachable("The export did not arrive whole.")


@contextmanager
def _named_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        cause: BaseException | None = error
        while cause := cause and (cause.__cause__ or cause.__context__):
            if isinstance(cause, ssl.SSLCertVerificationError):
                why = cause.verify_message.rstrip(".")
                raise ServerUnreachable(f"The server's certificate was refused: {why}. See `tls_ca`.") from error
        raise ServerUnreachable(f"The server did not answer ({type(error).__name__}).") from error


@contextmanager
def _understanding(status: int) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise ServerUnreachable(f"The answer (HTTP {status}) is not that of a secure-memory server.") from None


def _bearing(token: str | Callable[[], str] | None) -> Callable[[httpx2.Request], httpx2.Request]:
    if not callable(token):
        _authorization(token)

    def authorize(request: httpx2.Request) -> httpx2.Request:
        request.headers["authorization"] = _authorization(token() if callable(token) else token)
        return request

    return authorize


def _authorization(token: object) -> str:
    # Checked here, because the HTTP library's complaint about a header would quote it.
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
        raise Unauthenticated("The token is empty, or holds characters that no token has.")
    return f"Bearer {token.strip()}"


def _tls(ca: files.StrPath | None, cert: files.StrPath | None, key: files.StrPath | None) -> ssl.SSLContext | bool:
    if ca is cert is key is None:
        return True
    try:
        context = httpx2.create_ssl_context() if ca is None else ssl.create_default_context(cafile=ca)
    except OSError:
        raise InvalidInput("`tls_ca` must be a readable PEM file.") from None
    try:
        if cert is not None or key is not None:
            # Without a password, OpenSSL would ask for an encrypted key's at the terminal.
            context.load_cert_chain(cert or "", key, password="")
    except OSError:
        raise InvalidInput("`tls_cert` and `tls_key` must be readable PEM files that belong together.") from None
    return context


def _settings(url: str, timeout_seconds: float | None, allow_plain_http: bool) -> dict[str, Any]:
    try:
        base = httpx2.URL(url)
    except (httpx2.InvalidURL, TypeError):
        base = httpx2.URL()
    if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
        raise InvalidInput("The URL must be http:// or https:// and a host, with no user name and no query.")
    if timeout_seconds is not None and not (isinstance(timeout_seconds, int | float) and 0 < timeout_seconds <= 10**9):
        raise InvalidInput("`timeout_seconds` must be a number above zero, or None for no limit.")
    if base.scheme == "http" and not allow_plain_http and not is_loopback(base.host):
        raise InvalidInput("Plain HTTP is for loopback only. Use https://, or pass allow_plain_http=True.")
    return {
        "base_url": base,
        "headers": {"content-type": "application/json"},
        "timeout": httpx2.Timeout(timeout_seconds, connect=min(timeout_seconds or _CONNECT_SECONDS, _CONNECT_SECONDS)),
        # A proxy or a redirect would take the token and the content somewhere that the caller did not name.
        "trust_env": not is_loopback(base.host),
        "follow_redirects": False,
    }
