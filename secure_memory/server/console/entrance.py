"""Signing in and out, staying signed in, and the files that every page loads."""

from importlib.resources import files
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from secure_memory.errors import Forbidden, NotFound
from secure_memory.server.console.rendering import render
from secure_memory.server.console.sessions import COOKIE, IDLE
from secure_memory.server.console.visit import Arrival, Routes, Visit, go_to

routes = Routes()

_HOMES: dict[str | None, str] = {"dpo": "/cases", "auditor": "/log"}
_ASSETS = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


@routes.get("/sign-in", "public")
def sign_in_page(arrival: Arrival) -> Response:
    return render("sign_in.html", has_ended="ended" in arrival.form.values)


@routes.post("/sign-in", "public")
def sign_in(arrival: Arrival) -> Response:
    token = arrival.form.text("credential").strip()
    vault = arrival.keeper.vault.acting_as(token)
    if vault.caller.role not in _HOMES:
        raise Forbidden("The console takes the credential of a data protection officer or an auditor.")
    if earlier := arrival.sessions.find(arrival.request.cookies.get(COOKIE, "")):
        arrival.sessions.end(earlier)
    response = go_to(_HOMES[vault.caller.role])
    response.set_cookie(COOKIE, arrival.sessions.begin(token, vault.tenants()[0]), **_cookie_rules(arrival.request))
    return response


@routes.post("/sign-out")
def sign_out(visit: Visit) -> Response:
    visit.sessions.end(visit.session)
    response = go_to("/sign-in")
    response.delete_cookie(COOKIE, path="/console")
    return response


@routes.post("/pulse", "background")
def pulse(visit: Visit) -> Response:
    """An open page says how long ago it was last used, and learns how long it may stay."""
    visit.session.note_activity(min(visit.form.number("idle_seconds"), IDLE.seconds))
    return JSONResponse({"seconds_left": visit.session.seconds_left, "progress": visit.session.progress})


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


def _cookie_rules(request: Request) -> dict[str, Any]:
    # The origin, which has been checked, also tells of TLS that a proxy ended.
    is_over_tls = request.headers["origin"].startswith("https:")
    return {"path": "/console", "httponly": True, "samesite": "strict", "secure": is_over_tls}
