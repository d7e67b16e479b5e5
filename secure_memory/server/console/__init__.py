"""The web console for data protection officers and auditors. Like the API, it only translates to library calls."""

from secure_memory.server.console import auditing, cases, entrance, registers
from secure_memory.server.console.reception import Reception
from secure_memory.server.door import Door
from secure_memory.server.keeper import Keeper
from secure_memory.server.routing import Endpoint


def console_routes(keeper: Keeper, door: Door) -> list[Endpoint]:
    reception = Reception(keeper, door)
    # The entrance ends with the route that catches every other address.
    routes = [*cases.routes, *registers.routes, *auditing.routes, *entrance.routes]
    return [Endpoint(route.method, f"/console{route.path}", reception.handler(route)) for route in routes]
