"""The web console for data protection officers and auditors. Like the API, it only translates to library calls."""

from secure_memory.server.admission import Admission
from secure_memory.server.console import auditing, cases, entrance, registers
from secure_memory.server.console.reception import Reception
from secure_memory.server.middleware import Endpoint
from secure_memory.server.served_vault import ServedVault


def console_routes(served: ServedVault, admission: Admission) -> list[Endpoint]:
    reception = Reception(served, admission)
    # The entrance ends with the route that catches every other address.
    routes = [*cases.routes, *registers.routes, *auditing.routes, *entrance.routes]
    return [Endpoint(route.method, f"/console{route.path}", reception.handler(route)) for route in routes]
