"""A route that only routes. FastAPI's own would parse the body before authenticating, and echo it."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class Endpoint(Route):
    def __init__(self, method: str, path: str, handler: Handler) -> None:
        super().__init__(path, handler)
        # Starlette would add HEAD to GET.
        self.methods = {method}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        # For the middleware, which logs the route's template.
        scope["route"] = self
        await super().handle(scope, receive, send)
