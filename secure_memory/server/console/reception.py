"""What every request to the console passes: the checks on the way in, and the headers on the way out."""

import hmac
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import parse_qs

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from secure_memory.errors import Forbidden, InvalidInput, LimitExceeded, Unauthenticated, VaultError
from secure_memory.logs import log
from secure_memory.server.console.rendering import render
from secure_memory.server.console.sessions import COOKIE, Session, Sessions
from secure_memory.server.console.visit import Arrival, Form, Route, Visit
from secure_memory.server.door import Door
from secure_memory.server.keeper import Keeper, loggable

_MOST_FORM_BYTES = 2**17
# The middleware adds no-store and nosniff to every answer.
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class Reception:
    def __init__(self, keeper: Keeper, door: Door) -> None:
        self._keeper, self._door, self._sessions = keeper, door, Sessions()

    def handler(self, route: Route) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle(request: Request) -> Response:
            try:
                response = await self._admit(route, request)
            except VaultError as error:
                # The page's script shows the middleware's usual error beside the form that it sent.
                if request.method == "POST":
                    raise
                if isinstance(error, Unauthenticated):
                    ended = "?ended" if COOKIE in request.cookies else ""
                    response = RedirectResponse(f"/console/sign-in{ended}", 303)
                else:
                    response = render("error.html", error.http_status, error=_logged(error))
            response.headers.update(_HEADERS)
            return response

        return handle

    async def _admit(self, route: Route, request: Request) -> Response:
        # 1. A change comes from one of our own pages.
        if request.method == "POST":
            _require_own_origin(request)
        if route.access == "public":
            arrival = Arrival(request, await _read_form(request), self._keeper, self._sessions)
            return await self._door.in_thread(lambda: route.job(arrival, **request.path_params))
        # 2. The cookie names a session that has not been idle for too long.
        if not (session := self._sessions.find(request.cookies.get(COOKIE, ""))):
            raise Unauthenticated("The session has ended.")
        # 3. A change carries that session's token.
        sent = request.headers.get("x-csrf-token", "")
        if request.method == "POST" and not hmac.compare_digest(sent.encode(), session.csrf_token.encode()):
            raise Forbidden("This page belongs to another session. Load it again.")
        form = await _read_form(request)
        return await self._door.in_thread(lambda: self._perform(route, session, form, request.path_params))

    def _perform(self, route: Route, session: Session, form: Form, parameters: dict[str, str]) -> Response:
        try:
            # 4. The credential has neither expired nor been revoked.
            visit = Visit(form, self._keeper.vault.acting_as(session.token), session, self._sessions)
        except Unauthenticated:
            self._sessions.end(session)
            raise
        if route.access != "background":
            session.note_activity()
            session.progress = None
        try:
            return route.job(visit, **parameters)
        except VaultError as error:
            if route.method == "POST":
                raise
            return visit.page("error.html", error.http_status, error=_logged(error))


def _require_own_origin(request: Request) -> None:
    """Behind a proxy that ends TLS the origin is https while the request is not; never the other way round."""
    host = request.headers.get("host")
    if request.headers.get("origin") not in (f"https://{host}", f"{request.scope['scheme']}://{host}"):
        raise Forbidden("The request did not come from the console's own pages.")


async def _read_form(request: Request) -> Form:
    encoded = bytearray(request.scope["query_string"] if request.method == "GET" else b"")
    async for chunk in request.stream():
        encoded += chunk
        if len(encoded) > _MOST_FORM_BYTES:
            raise LimitExceeded(f"The form is larger than {_MOST_FORM_BYTES} bytes.")
    try:
        return Form(parse_qs(encoded.decode(), keep_blank_values=True, errors="strict"))
    except ValueError:
        raise InvalidInput("The form is not UTF-8.") from None


def _logged(error: VaultError) -> VaultError:
    (log.error if error.http_status >= 500 else log.info)("console.error", **loggable(error))
    return error
