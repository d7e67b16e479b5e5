"""The application: a route for each call in `wire.calls`, the probes, and the OpenAPI document."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from itertools import islice
from typing import Annotated, Any, NoReturn

from fastapi import Depends, FastAPI, Path, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from secure_memory._base import inputs
from secure_memory._base.logs import log
from secure_memory._core.gate.gate import Call
from secure_memory._core.proof.audit import Export
from secure_memory.errors import InvalidInput, UnknownRoute, WrongMethod
from secure_memory.integrations.wire import ExportHead, Failure, codec
from secure_memory.integrations.wire.calls import OPERATIONS
from secure_memory.integrations.wire.operation import Download, Operation
from secure_memory.memory.memory import addition, reading
from secure_memory.records import Added
from secure_memory.server import limits
from secure_memory.server.admission import Admission
from secure_memory.server.batches import Prepared
from secure_memory.server.console import console_routes
from secure_memory.server.middleware import Accounting, Endpoint, Handler, json_response
from secure_memory.server.probes import Health, Probes
from secure_memory.server.served_vault import ServedVault, loggable
from secure_memory.server.settings.serving import ServerSettings
from secure_memory.server.tracing import Tracing
from secure_memory.vault import Vault

# FastAPI would hand paths and exception texts to any OpenTelemetry provider in the process.
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
_LINES_A_CHUNK = 1000
_STORING = {f"memory/{name}" for name in "add add_many remember correct pin preserve recover save_state".split()}
_READS_IN_BATCHES = ("memory/recall", "memory/context")
# A read that asks for more gets a thread of its own, since all in a batch wait for its slowest.
_MOST_IN_A_BATCH = {"limit": 100, "widen": 2, "max_chars": 64_000, "max_tokens": 16_000}
_MCP = "secure_memory.integrations.mcp"
_OPENAPI_PATH = "/v1/openapi.json"

_FAILURES: Any = {status: {"model": Failure, "description": "A named error."} for status in ("4XX", "5XX")}
_GUARDED: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(scheme_name="credential"))], "responses": _FAILURES}


def create_app(open_vault: Callable[[], Vault], settings: ServerSettings | None = None) -> FastAPI:
    """An ASGI application whose lifespan opens the vault, runs its scheduled work and closes it."""
    settings, served = settings or ServerSettings(), ServedVault(open_vault)
    return app_for(served, Admission(served, settings), settings)


def app_for(served: ServedVault, admission: Admission, settings: ServerSettings) -> FastAPI:
    tracing = Tracing(settings.tracing)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(served.start)
        settling = asyncio.create_task(_keep_settling(admission))
        try:
            async with tracing.exporting():
                yield
        finally:
            settling.cancel()
            await _settle(admission)
            await asyncio.to_thread(served.stop)

    app = FastAPI(
        routes=[*_routes(served, admission, settings), *console_routes(served, admission)],
        lifespan=lifespan,
        # FastAPI would serve the document to anyone, with pages that load scripts from a CDN.
        openapi_url=None,
        redirect_slashes=False,
        telemetry=NO_TELEMETRY,
        exception_handlers={HTTPException: _no_route},
    )
    app.add_middleware(Accounting, metrics=served.metrics, tracing=tracing)
    app.openapi = _openapi  # type: ignore[method-assign]
    return app


def _routes(served: ServedVault, admission: Admission, settings: ServerSettings) -> Iterator[Endpoint]:
    async def document(request: Request) -> Response:
        return await admission.admit(request, lambda *_: json_response(codec.dumps(_openapi())), _as_it_is)

    async def mcp(request: Request) -> Response:
        if "origin" in request.headers:
            await admission.for_stranger(request, lambda: import_module(_MCP).require_own_origin(request))
        return _McpExchange(admission, request)

    for operation in OPERATIONS:
        yield Endpoint("POST", operation.path, _handler(admission, operation))
    yield Endpoint("POST", "/mcp", mcp)
    probes = Probes(served, admission, settings.metrics)
    yield Endpoint("GET", "/v1/health", probes.health)
    yield Endpoint("GET", "/v1/live", probes.live)
    if probes.has_metrics:
        yield Endpoint("GET", "/metrics", probes.metrics)
    yield Endpoint("GET", _OPENAPI_PATH, document)


async def _keep_settling(admission: Admission) -> None:
    while True:
        await asyncio.sleep(limits.SETTLE_SECONDS)
        await _settle(admission)


async def _settle(admission: Admission) -> None:
    try:
        await asyncio.to_thread(admission.settle_quotas)
    except Exception as error:
        # It stays counted, and goes with the next try.
        log.warning("quota.unsettled", **loggable(error))


class _McpExchange(Response):
    """MCP does its work while it answers, so the request keeps its place at the door until then."""

    def __init__(self, admission: Admission, request: Request) -> None:
        super().__init__()
        self._admission, self._request = admission, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._admission.admit(
            self._request, _answer_mcp, lambda answer: answer(scope, receive, send), stores=_is_storing_tool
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


def _handler(admission: Admission, operation: Operation[..., Any]) -> Handler:
    def perform(request: Request, vault: Vault, body: bytearray) -> Response:
        answer = operation.perform(vault, request.path_params["tenant"], body)
        if isinstance(operation, Download):
            return StreamingResponse(
                _export_chunks(admission, request, answer["result"]), media_type=operation.media_type
            )
        if operation.file_name:
            disposition = {"content-disposition": f'attachment; filename="{operation.file_name}"'}
            return Response(answer["result"], headers=disposition, media_type=operation.media_type)
        return json_response(codec.dumps(answer))

    stores = (lambda _: True) if operation.route in _STORING else None

    async def handle(request: Request) -> Response:
        return await admission.admit(request, partial(perform, request), _as_it_is, stores=stores)

    async def handle_in_a_batch(request: Request) -> Response:
        def prepare(vault: Vault, body: bytearray) -> Prepared:
            memory, arguments = operation.on_memory(vault, request.path_params["tenant"], body)
            if is_add:
                return addition(memory, is_rated_later=admission.is_crowded(request), **arguments)
            is_large = any((arguments.get(name) or 0) > most for name, most in _MOST_IN_A_BATCH.items())
            if call := None if is_large else reading(memory, operation.method, **arguments):
                # Not on the event loop: even a short context may carry megabytes of images.
                read = call.operation
                call.operation = lambda work: codec.dumps(read(work))
            return call or (lambda: codec.dumps(operation.answer_from(memory, arguments)))

        async def finish(call: Prepared) -> Response:
            if not isinstance(call, Call):
                return json_response(await admission.in_thread(call, request))
            if not call.is_done:
                await admission.in_thread(lambda: call.handle.gate.serve([call]), request)
            return _answer_to(call)

        return await admission.admit(request, prepare, finish, stores=stores, run=admission.batches.add)

    is_add = operation.route == "memory/add"
    return handle_in_a_batch if is_add or operation.route in _READS_IN_BATCHES else handle


async def _as_it_is(response: Response) -> Response:
    return response


def _answer_to(call: Call[Any]) -> Response:
    binding = call.handle.store_id
    if not isinstance(added := call.result, Added):
        return json_response(b'{"result":%b,"binding":%b}' % (call.result, codec.dumps(binding)))
    withheld = {"withheld": added.withheld} if added.withheld else {}
    return json_response(codec.dumps({"result": added.ids[0], "binding": binding} | withheld))


async def _export_chunks(admission: Admission, request: Request, export: Export) -> AsyncIterator[bytes]:
    yield codec.dumps(ExportHead(export.checkpoint, export.start, export.first, export.size)) + b"\n"
    while lines := await admission.in_thread(lambda: list(islice(export.lines, _LINES_A_CHUNK)), request):
        yield b"\n".join(lines) + b"\n"


async def _no_route(_: Request, error: HTTPException) -> NoReturn:
    raise WrongMethod if error.status_code == 405 else UnknownRoute


@cache
def _openapi() -> dict[str, Any]:
    """FastAPI writes the document from routes that never serve, and which are slow to build."""
    routes = [
        *map(_described_operation, OPERATIONS),
        _described_get("/v1/health", "health", Probes.health.__doc__, Health, responses={503: {"model": Health}}),
        _described_get("/v1/live", "live", Probes.live.__doc__, Health),
        _described_get(
            _OPENAPI_PATH, "openapi", "This document, for any valid credential.", dict[str, Any], **_GUARDED
        ),
    ]
    return get_openapi(
        title="secure-memory", version=version("secure-memory"), routes=routes, separate_input_output_schemas=False
    )


def _described_operation(operation: Operation[..., Any]) -> APIRoute:
    def signature(tenant: Annotated[str, Path(pattern=f"^{inputs.NAME_PATTERN}$")], body: Any) -> None: ...

    signature.__annotations__["body"] = operation.body_shape
    options = _GUARDED | {"tags": [operation.group or "vault"]}
    options["description"] = inspect.getdoc(operation.method) or f"`{operation.method.__qualname__}` of the library."
    if isinstance(operation, Download):
        options |= _described_file(operation, {"schema": TypeAdapter(ExportHead).json_schema()})
        options["description"] = ExportHead.__doc__
    else:
        options |= _described_file(operation, {}) if operation.file_name else {"response_model": operation.answer_shape}
    return _described_route("POST", operation.path, operation.route.replace("/", "_"), signature, **options)


def _described_file(operation: Operation[..., Any], content: dict[str, Any]) -> dict[str, Any]:
    return {"response_class": Response, "responses": _FAILURES | {200: {"content": {operation.media_type: content}}}}


def _described_get(path: str, name: str, description: str | None, answer: object, **options: Any) -> APIRoute:
    return _described_route("GET", path, name, lambda: None, description=description, response_model=answer, **options)


def _described_route(method: str, path: str, name: str, signature: Callable[..., None], **options: Any) -> APIRoute:
    return APIRoute(path, signature, methods=[method], name=name, operation_id=name, **options)
