"""The web console for data protection officers and auditors. Like the API, it only translates to library calls."""

import hmac
from urllib.parse import parse_qs

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from secure_memory._core.access.sessions import Session, csrf_token
from secure_memory.errors import Forbidden, InvalidInput, LimitExceeded, Unauthenticated, VaultError
from secure_memory.server.admission import Admission
from secure_memory.server.console import auditing, case_list, cases, entrance, memory, quarantine, registers, status
from secure_memory.server.console.visit import COOKIE, Arrival, Form, Route, Visit, logged, render
from secure_memory.server.console.wording import reworded
from secure_memory.server.middleware import TENANT, Endpoint, Handler
from secure_memory.server.served_vault import ServedVault

# The cases end with the route that takes every other step, and the entrance with that for every other address.
PARTS = case_list, memory, cases, quarantine, registers, auditing, status, entrance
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


def console_routes(served: ServedVault, admission: Admission) -> list[Endpoint]:
    reception = _Reception(served, admission)
    routes = [route for part in PARTS for route in part.routes]
    return [Endpoint(route.method, f"/console{route.path}", reception.handler(route)) for route in routes]


class _Reception:
    """What every request to the console passes: the checks on the way in, and the headers on the way out."""

    def __init__(self, served: ServedVault, admission: Admission) -> None:
        self._served, self._admission = served, admission

    def handler(self, route: Route) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                response = await self._admit(route, request)
            except VaultError as error:
                # The page's script shows the middleware's usual error beside the form that it sent.
                if request.method == "POST":
                    raise reworded(error) from None
                if isinstance(error, Unauthenticated):
                    ended = "?ended" if COOKIE in request.cookies else ""
                    response = RedirectResponse(f"/console/sign-in{ended}", 303)
                else:
                    response = render("error.html", error.http_status, error=self._counted(error, request))
            response.headers.update(_HEADERS)
            return response

        return handle

    async def _admit(self, route: Route, request: Request) -> Response:
        # 1. A change comes from one of our own pages.
        if request.method == "POST":
            _require_own_origin(request)
        if route.access == "public":
            arrival = Arrival(request, await _read_form(request), self._served, self._admission.identities)
            return await self._admission.for_stranger(request, lambda: route.job(arrival, **request.path_params))
        # 2. There is a cookie, and a change carries the token that goes with it.
        if not (cookie := request.cookies.get(COOKIE)):
            raise Unauthenticated("The session has ended.")
        sent = request.headers.get("x-csrf-token", "")
        if request.method == "POST" and not hmac.compare_digest(sent.encode(), csrf_token(cookie).encode()):
            raise Forbidden("This page belongs to another session. Load it again.")
        # 3. The cookie names a session that has not been idle for too long.
        sessions = self._served.vault.sessions
        session = await self._admission.for_stranger(request, lambda: sessions.find(cookie))
        form = await _read_form(request)
        return await self._admission.in_thread(lambda: self._perform(route, session, form, request))

    def _perform(self, route: Route, session: Session, form: Form, request: Request) -> Response:
        sessions = self._served.vault.sessions
        try:
            # 4. Its credential has neither expired nor been revoked.
            vault = self._admission.identities.view_of_session(self._served.vault, session)
        except Unauthenticated:
            sessions.end(session)
            raise
        request.scope[TENANT] = vault.caller.tenant
        if route.access != "background":
            session = sessions.update(session, idle_seconds=0, progress=None)
        visit = Visit(form, vault, session, self._served.watch)
        try:
            return route.job(visit, **request.path_params)
        except VaultError as error:
            if route.method == "POST":
                raise
            return visit.page("error.html", error.http_status, error=self._counted(error, request))

    def _counted(self, error: VaultError, request: Request) -> VaultError:
        self._served.metrics.count_error(error.code, request.scope.get(TENANT))
        return logged(error)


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
