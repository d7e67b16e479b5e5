"""The OpenAPI document. FastAPI writes it from routes that never serve, and which are slow to build."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, Path, Response
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import TypeAdapter

from secure_memory._base import inputs
from secure_memory.integrations.wire import ExportHead, Failure
from secure_memory.integrations.wire.calls import OPERATIONS
from secure_memory.integrations.wire.operation import Download, Operation
from secure_memory.server.probes import Health, Probes

PATH = "/v1/openapi.json"

_FAILURES: Any = {status: {"model": Failure, "description": "A named error."} for status in ("4XX", "5XX")}
_GUARDED: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(scheme_name="credential"))], "responses": _FAILURES}


@cache
def document() -> dict[str, Any]:
    routes = [
        *map(_of_operation, OPERATIONS),
        _get("/v1/health", "health", Probes.health.__doc__, Health, responses={503: {"model": Health}}),
        _get("/v1/live", "live", Probes.live.__doc__, Health),
        _get(PATH, "openapi", "This document, for any valid credential.", dict[str, Any], **_GUARDED),
    ]
    return get_openapi(
        title="secure-memory", version=version("secure-memory"), routes=routes, separate_input_output_schemas=False
    )


def _of_operation(operation: Operation[..., Any]) -> APIRoute:
    def signature(tenant: Annotated[str, Path(pattern=f"^{inputs.NAME_PATTERN}$")], body: Any) -> None: ...

    signature.__annotations__["body"] = operation.body_shape
    options = _GUARDED | {"tags": [operation.group or "vault"]}
    options["description"] = inspect.getdoc(operation.method) or f"`{operation.method.__qualname__}` of the library."
    if isinstance(operation, Download):
        options |= _file(operation, {"schema": TypeAdapter(ExportHead).json_schema()})
        options["description"] = ExportHead.__doc__
    else:
        options |= _file(operation, {}) if operation.file_name else {"response_model": operation.answer_shape}
    return _route("POST", operation.path, operation.route.replace("/", "_"), signature, **options)


def _file(operation: Operation[..., Any], content: dict[str, Any]) -> dict[str, Any]:
    return {"response_class": Response, "responses": _FAILURES | {200: {"content": {operation.media_type: content}}}}


def _get(path: str, name: str, description: str | None, answer: object, **options: Any) -> APIRoute:
    return _route("GET", path, name, lambda: None, description=description, response_model=answer, **options)


def _route(method: str, path: str, name: str, signature: Callable[..., None], **options: Any) -> APIRoute:
    return APIRoute(path, signature, methods=[method], name=name, operation_id=name, **options)
