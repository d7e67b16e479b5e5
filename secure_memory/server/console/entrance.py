"""Signing in and out, staying signed in, and the files that every page loads."""

import secrets
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING

from fastapi import Response
from fastapi.responses import JSONResponse, RedirectResponse

from secure_memory.errors import NotFound, Unauthenticated, VaultError
from secure_memory.server.console.visit import COOKIE, Arrival, Routes, Visit, go_to, logged, render
from secure_memory.vault import Vault

if TYPE_CHECKING:
    from secure_memory.server.identity.sign_in import SignIn

routes = Routes()

_HOMES: dict[str | None, str] = {"dpo": "/cases", "auditor": "/log"}
_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_PENDING_COOKIE, _PENDING_PATH = "secure_memory_sign_in", "/console/sign-in"


@routes.get("/sign-in", "public")
def sign_in_page(arrival: Arrival, error: VaultError | None = None) -> Response:
    status, provider = error.http_status if error else 200, arrival.identities.sign_in
    return render("sign_in.html", status, has_ended="ended" in arrival.form.values, provider=provider, error=error)


@routes.post("/sign-in", "public")
def sign_in(arrival: Arrival) -> Response:
    vault = arrival.served.vault.acting_as(arrival.form.text("credential").strip())
    # The origin, which has been checked, also tells of TLS that a proxy ended.
    return _welcome(arrival, vault, go_to(_HOMES.get(vault.caller.role)), arrival.request.headers["origin"])


@routes.get("/sign-in/provider", "public")
def leave_for_provider(arrival: Arrival) -> Response:
    provider, secret = _provider(arrival), secrets.token_urlsafe()
    response = RedirectResponse(provider.address(secret), 303)
    # Lax, because the way back from the provider begins on another site.
    seconds, secure = provider.lifetime.seconds, provider.origin.startswith("https:")
    response.set_cookie(
        _PENDING_COOKIE, secret, seconds, path=_PENDING_PATH, secure=secure, httponly=True, samesite="lax"
    )
    return response


@routes.get("/sign-in/return", "public")
def return_from_provider(arrival: Arrival) -> Response:
    provider, answer = _provider(arrival), {name: arrival.form.text(name) for name in arrival.form.values}
    try:
        external = provider.finish(arrival.request.cookies.get(_PENDING_COOKIE, ""), answer)
        vault = arrival.served.vault.acting_as(external)
        # After a redirect the browser would hold back the strict cookie, so a page of our own takes it further.
        response = _welcome(arrival, vault, render("welcome.html"), provider.origin)
    except VaultError as error:
        response = sign_in_page(arrival, logged(error))
    response.delete_cookie(_PENDING_COOKIE, path=_PENDING_PATH)
    return response


@routes.post("/sign-out")
def sign_out(visit: Visit) -> Response:
    visit.vault.sessions.end(visit.session)
    response = go_to("/sign-in")
    response.delete_cookie(COOKIE, path="/console")
    return response


@routes.post("/pulse", "background")
def pulse(visit: Visit) -> Response:
    """An open page says how long ago it was last used, and learns how long it may stay."""
    session = visit.vault.sessions.update(visit.session, idle_seconds=visit.form.number("idle_seconds"))
    return JSONResponse({"seconds_left": session.seconds_left, "progress": session.progress})


@routes.get("/static/{name}", "public")
def asset(_: Arrival, name: str) -> Response:
    if name not in _ASSETS:
        raise NotFound("The console has no such file.")
    return Response((files("secure_memory.server.console") / "static" / name).read_bytes(), media_type=_ASSETS[name])


@routes.get("")
@routes.get("/")
def home(visit: Visit) -> Response:
    return RedirectResponse(f"/console{_HOMES[visit.vault.caller.role]}", 303)


@routes.get("/{rest:path}")
def unknown(_: Visit, rest: str) -> Response:
    raise NotFound("The console has no page at this address.")


def _provider(arrival: Arrival) -> "SignIn":
    if not arrival.identities.sign_in:
        raise NotFound("This server has no single sign-on.")
    return arrival.identities.sign_in


def _welcome(arrival: Arrival, vault: Vault, response: Response, origin: str) -> Response:
    sessions = vault.sessions
    cookie = sessions.begin(vault.caller)
    with suppress(Unauthenticated):
        sessions.end(sessions.find(arrival.request.cookies.get(COOKIE, "")))
    secure = origin.startswith("https:")
    response.set_cookie(COOKIE, cookie, path="/console", secure=secure, httponly=True, samesite="strict")
    return response
