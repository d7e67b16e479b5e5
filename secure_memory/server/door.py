"""From a request to a library call: authenticate, read the body, and work in a thread."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import TypeVar

from fastapi import Request

from secure_memory.errors import Unauthenticated
from secure_memory.server.keeper import Keeper
from secure_memory.vault import Vault
from secure_memory.wire import codec

T = TypeVar("T")

# Callers that wait together share a commit, so there are more threads than cores.
_THREADS = 64
# What uvicorn buffers of any request before the application asks for it.
_SMALL_BODY_BYTES = 2**16
_MOST_REMEMBERED = 10_000


class Door:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._threads = ThreadPoolExecutor(_THREADS, "secure-memory-request")
        # Digests of the tokens that passed last time. They save a thread hop, and grant nothing.
        self._passed: set[bytes] = set()

    async def admit(self, request: Request, job: Callable[[Vault, bytearray], T]) -> T:
        """Run a job on the vault as the request's credential sees it, with the request's body."""
        vault, token = self._keeper.vault, _bearer_token(request)
        digest = sha256(token.encode()).digest()
        declared = int(request.headers.get("content-length", 0))
        is_small = declared <= _SMALL_BODY_BYTES and "transfer-encoding" not in request.headers
        try:
            # 1. Nothing is read from a stranger, and nothing large from anyone, before the credential is checked.
            if not (is_small and digest in self._passed):
                await self.in_thread(lambda: vault.acting_as(token))
                if len(self._passed) >= _MOST_REMEMBERED:
                    self._passed.clear()
                self._passed.add(digest)
            # 2. The body is bounded, whether or not its length was declared.
            codec.require_within_limit(declared)
            body = bytearray()
            async for chunk in request.stream():
                codec.require_within_limit(len(body) + len(chunk))
                body += chunk
            # 3. Every request is authenticated afresh before its body is parsed.
            return await self.in_thread(lambda: job(vault.acting_as(token), body))
        except Unauthenticated:
            self._passed.discard(digest)
            raise

    async def in_thread(self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, contextvars.copy_context().run, job)


def _bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("The request has no `Authorization: Bearer` header.")
    return token.strip()
