"""The application: a route for each call in `wire.calls`, the probes, and the OpenAPI document."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from importlib.metadata import version
from itertools import islice
from typing import Annotated, Any, NoReturn

from fastapi import Depends, FastAPI, Path, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from secure_memory import inputs
from secure_memory.errors import InvalidInput, UnknownRoute, WrongMethod
from secure_memory.logs import log
from secure_memory.memory.additions import Addition
from secure_memory.privacy.audit import Export
from secure_memory.server import limits
from secure_memory.server.console import mount_console
from secure_memory.server.door import Door
from secure_memory.server.keeper import Keeper, loggable
from secure_memory.server.middleware import Accounting, json_response
from secure_memory.server.probes import Health, Probes
from secure_memory.server.settings import ServerSettings
from secure_memory.vault import Vault
from secure_memory.wire import codec
from secure_memory.wire.calls import OPERATIONS
from secure_memory.wire.operation import Download, Operation
from secure_memory.wire.transport import ExportHead, Failure

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

# FastAPI would hand paths and exception texts to any OpenTelemetry provider in the process.
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
_LINES_A_CHUNK = 1000
_STORING = {f"memory/{name}" for name in "add add_many remember correct pin preserve recover".split()}
_GUARDED: dict[str, Any] = {
    "dependencies": [Depends(HTTPBearer(scheme_name="credential"))],
    "responses": {status: {"model": Failure, "description": "A named error."} for status in ("4XX", "5XX")},
}


class _Lines(StreamingResponse):
    media_type = "application/jsonl"


class _Binary(Response):
    media_type = "application/octet-stream"


def create_app(open_vault: Callable[[], Vault], settings: ServerSettings | None = None) -> FastAPI:
    """An ASGI application whose lifespan opens the vault, runs its scheduled work and closes it."""
    settings, keeper = settings or ServerSettings(), Keeper(open_vault)
    return app_for(keeper, Door(keeper, settings), settings)


def app_for(keeper: Keeper, door: Door, settings: ServerSettings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(keeper.start)
        settling = asyncio.create_task(_keep_settling(door))
        try:
            yield
        finally:
            settling.cancel()
            await _settle(door)
            await asyncio.to_thread(keeper.stop)

    app = FastAPI(
        title="secure-memory",
        version=version("secure-memory"),
        lifespan=lifespan,
        # FastAPI would serve the document to anyone, with pages that load scripts from a CDN.
        openapi_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        telemetry=NO_TELEMETRY,
        exception_handlers={HTTPException: _no_route},
    )
    app.add_middleware(Accounting, metrics=keeper.metrics)
    for operation in OPERATIONS:
        _add_operation(app, door, operation)

    async def openapi(request: Request) -> Response:
        """This document, for any valid credential."""
        return json_response(await door.admit(request, lambda *_: codec.dumps(app.openapi())))

    async def mcp(request: Request) -> Response:
        return _McpExchange(door, request)

    _add_route(app, "POST", "/mcp", mcp, include_in_schema=False)
    probes = Probes(keeper, door, settings.metrics)
    _add_route(app, "GET", "/v1/health", probes.health, response_model=Health, responses={503: {"model": Health}})
    _add_route(app, "GET", "/v1/live", probes.live, response_model=Health)
    if probes.has_metrics:
        _add_route(app, "GET", "/metrics", probes.metrics, include_in_schema=False)
    _add_route(app, "GET", "/v1/openapi.json", openapi, response_model=dict[str, Any], **_GUARDED)
    mount_console(app, keeper, door)
    return app


async def _keep_settling(door: Door) -> None:
    while True:
        await asyncio.sleep(limits.SETTLE_SECONDS)
        await _settle(door)


async def _settle(door: Door) -> None:
    try:
        await asyncio.to_thread(door.settle_quotas)
    except Exception as error:
        # It stays counted, and goes with the next try.
        log.warning("quota.unsettled", **loggable(error))


class _McpExchange(Response):
    """MCP does its work while it answers, so the request keeps its place at the door until then."""

    def __init__(self, door: Door, request: Request) -> None:
        super().__init__()
        self._door, self._request = door, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._door.admit(
            self._request, _answer_mcp, stores=_is_storing_tool, then=lambda answer: answer(scope, receive, send)
        )


def _is_storing_tool(body: bytearray) -> bool:
    from secure_memory.integrations.mcp_tools import TOOLS

    try:
        return TOOLS[codec.loads(body)["params"]["name"]].effect == "adds"
    except InvalidInput:
        # The SDK's parser might accept what ours does not.
        return True
    except (LookupError, TypeError):
        return False


def _answer_mcp(vault: Vault, body: bytearray) -> Response:
    # The SDK is optional and slow to import, so it is loaded by the first request that needs it, in a thread.
    from secure_memory.integrations.mcp import HttpAnswer

    return HttpAnswer(vault, body)


def _add_operation(app: FastAPI, door: Door, operation: Operation[..., Any]) -> None:
    def perform(request: Request, vault: Vault, body: bytearray) -> Response:
        answer = operation.perform(vault, request.path_params["tenant"], body)
        if isinstance(operation, Download):
            return _Lines(_export_chunks(door, request, answer["result"]))
        if operation.file_name:
            disposition = {"content-disposition": f'attachment; filename="{operation.file_name}"'}
            return _Binary(answer["result"], headers=disposition)
        return json_response(codec.dumps(answer))

    stores = (lambda _: True) if operation.route in _STORING else None

    async def handle(request: Request) -> Response:
        return await door.admit(request, lambda vault, body: perform(request, vault, body), stores=stores)

    async def handle_add(request: Request) -> Response:
        def prepare(vault: Vault, body: bytearray) -> Addition:
            memory, arguments = operation.on_memory(vault, request.path_params["tenant"], body)
            return Addition.of(memory, is_rated_later=door.is_crowded(request), **arguments)

        async def store_the_rest(addition: Addition) -> None:
            addition.stored_id = addition.stored_id or await door.in_thread(addition.store_alone, request)

        added = await door.admit(request, prepare, stores=stores, then=store_the_rest, run=door.batches.add)
        return json_response(codec.dumps({"result": added.stored_id, "binding": added.memory.binding}))

    def described(tenant: Annotated[str, Path(pattern=f"^{inputs.NAME_PATTERN}$")], body: Any) -> None:
        """FastAPI reads this signature for the OpenAPI document, and never calls it."""

    described.__annotations__["body"] = operation.body_shape
    options: dict[str, Any] = {"name": operation.route.replace("/", "_"), "tags": [operation.group or "vault"]}
    options |= _GUARDED
    options["description"] = inspect.getdoc(operation.method) or f"`{operation.method.__qualname__}` of the library."
    if isinstance(operation, Download):
        first_line = {"schema": TypeAdapter(ExportHead).json_schema()}
        options["responses"] = options["responses"] | {200: {"content": {_Lines.media_type: first_line}}}
        options |= {"response_class": StreamingResponse, "description": ExportHead.__doc__}
    elif operation.file_name:
        options["responses"] = options["responses"] | {200: {"content": {_Binary.media_type: {}}}}
        options["response_class"] = Response
    else:
        options["response_model"] = operation.answer_shape
    handler = handle_add if operation.route == "memory/add" else handle
    _add_route(app, "POST", f"/v1/tenants/{{tenant}}/{operation.route}", handler, described, **options)


def _add_route(
    app: FastAPI, method: str, path: str, handler: Handler, described: Callable[..., Any] | None = None, **options: Any
) -> None:
    """FastAPI routes and documents. Its own handler would parse the body before authenticating, and echo it."""

    class Route(APIRoute):
        def get_route_handler(self) -> Handler:
            return handler

    name = options.pop("name", handler.__name__)
    app.router.add_api_route(
        path,
        described or handler,
        methods=[method],
        name=name,
        operation_id=name,
        route_class_override=Route,
        **options,
    )


async def _export_chunks(door: Door, request: Request, export: Export) -> AsyncIterator[bytes]:
    yield codec.dumps(ExportHead(export.checkpoint, export.start, export.first, export.size)) + b"\n"
    while lines := await door.in_thread(lambda: list(islice(export.lines, _LINES_A_CHUNK)), request):
        yield b"\n".join(lines) + b"\n"


async def _no_route(_: Request, error: HTTPException) -> NoReturn:
    raise WrongMethod if error.status_code == 405 else UnknownRoute
