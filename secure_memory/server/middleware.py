"""What every request gets: an id, safe headers, one form of error, and one log line."""

import os
import time

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bound_contextvars

from secure_memory.errors import InvalidInput, VaultError, WrongMethod
from secure_memory.logs import log
from secure_memory.server.keeper import loggable
from secure_memory.wire import codec
from secure_memory.wire.transport import Failure

_ALWAYS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_BY_STATUS = {
    401: [(b"www-authenticate", b"Bearer")],
    # Otherwise the rest of an endless body would still be received.
    413: [(b"connection", b"close")],
    503: [(b"retry-after", b"3")],
}


def json_response(encoded: bytes, status: int = 200) -> Response:
    return Response(encoded, status, media_type="application/json")


def _failure_response(error: VaultError, scope: Scope) -> Response:
    response = json_response(codec.dumps(Failure.of(error)), error.http_status)
    if isinstance(error, WrongMethod):
        response.headers["allow"] = ", ".join(scope["route"].methods)
    return response


class Accounting:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware costs a task and a stream for each request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id, began, status, trouble = os.urandom(8).hex(), time.perf_counter(), 0, {}

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [*_ALWAYS, *_BY_STATUS.get(status, ()), (b"x-request-id", request_id.encode())]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        with bound_contextvars(request_id=request_id):
            try:
                await self._app(scope, receive, send_marked)
            except Exception as raised:
                error = InvalidInput("The body ended early.") if isinstance(raised, ClientDisconnect) else raised
                trouble = loggable(error)
                # A stream that has begun is left unfinished, which tells the client that it failed.
                if not status:
                    unexpected = VaultError(f"The server failed unexpectedly on request {request_id}.")
                    response = _failure_response(error if isinstance(error, VaultError) else unexpected, scope)
                    await response(scope, receive, send_marked)
            # The path itself is the caller's text, so only the route's template is logged.
            (log.error if trouble and not 400 <= status < 500 else log.info)(
                "request",
                method=scope["method"],
                route=getattr(scope.get("route"), "path", None),
                status=status,
                duration_ms=round((time.perf_counter() - began) * 1000, 2),
                **trouble,
            )
