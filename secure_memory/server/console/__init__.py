"""The web console for data protection officers and auditors. Like the API, it only translates to library calls."""

from fastapi import FastAPI

from secure_memory.server.console import auditing, cases, entrance, registers
from secure_memory.server.console.reception import Reception
from secure_memory.server.door import Door
from secure_memory.server.keeper import Keeper


def mount_console(app: FastAPI, keeper: Keeper, door: Door) -> None:
    reception = Reception(keeper, door)
    # The entrance ends with the route that catches every other address.
    for routes in (cases.routes, registers.routes, auditing.routes, entrance.routes):
        for route in routes:
            handler = reception.handler(route)
            app.add_api_route(f"/console{route.path}", handler, methods=[route.method], include_in_schema=False)
