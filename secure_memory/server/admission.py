"""From a request to a library call: authenticate, apply the limits, read the body, and work in a thread."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request

from secure_memory.errors import Busy, InvalidInput, LimitExceeded, Refused, Unauthenticated
from secure_memory.integrations.wire import codec
from secure_memory.server.batches import Batches
from secure_memory.server.identity import Identities
from secure_memory.server.limits import Account, Quota, Refusals
from secure_memory.server.middleware import IS_UNTOUCHED, TENANT
from secure_memory.server.served_vault import ServedVault
from secure_memory.server.settings.serving import ServerSettings
from secure_memory.server.sharing import Shared, Workers
from secure_memory.vault import Vault

T = TypeVar("T")
Answer = TypeVar("Answer")

# What uvicorn buffers of any request before the application asks for it.
_SMALL_BODY_BYTES = 2**16
_MOST_REMEMBERED = 50_000
_REMEMBER_SECONDS = 10.0
_STRANGERS_THREADS, _CROWD = 12, 8
_LANE = "secure_memory.lane"


@dataclass(slots=True)
class _Known:
    """A credential that passed last time. This says whose share a request waits in, and grants nothing."""

    # Each role of each tenant has a share of its own, so that a DPO never waits behind agents.
    lane: Hashable
    account: Account
    is_agent: bool
    passed_at: float


class Admission:
    def __init__(self, served: ServedVault, settings: ServerSettings) -> None:
        self._served, self._limits, server = served, settings.limits, settings.server
        self.identities = Identities(settings.oidc, settings.client_certificates)
        self.workers = Workers("request", server.threads, server.max_requests_in_flight, server.wait_seconds)
        self.entrance = Workers("stranger", _STRANGERS_THREADS, server.max_requests_in_flight, server.wait_seconds)
        self.body_bytes, self._body_seconds = Shared(server.max_body_bytes_in_flight), server.wait_seconds
        self.batches, self._refusals = Batches(self.workers), Refusals()
        self._accounts: dict[str, Account] = {}
        # By hash, because a token may hold a user id.
        self._known: OrderedDict[int, _Known] = OrderedDict()

    async def admit(
        self,
        request: Request,
        job: Callable[[Vault, bytearray], T],
        answer: Callable[[T], Awaitable[Answer]],
        *,
        stores: Callable[[bytearray], bool] | None = None,
        run: Callable[[Hashable, Callable[[], T]], Awaitable[T]] | None = None,
    ) -> Answer:
        """Run a job on the vault as the request's credential sees it, with the request's body.

        `answer` finishes the job while it still has its place. `stores` says whether a body counts against the quota.
        `run` is another way to a thread for a small request.
        """
        scope = request.scope
        scope[IS_UNTOUCHED] = True
        vault, presented = self._served.vault, self.identities.presented(request)
        key, declared = hash(presented), int(request.headers.get("content-length", 0))
        is_small = declared <= _SMALL_BODY_BYTES and "transfer-encoding" not in request.headers

        reserved: list[tuple[Quota, int]] = []
        is_done = False

        def view() -> Vault:
            try:
                return self.identities.view(vault, presented)
            except Refused as refusal:
                self._refusals.note(key, refusal)
                raise

        def work() -> T:
            seen = view()
            known.passed_at = time.monotonic()
            if known.is_agent and (quota := known.account.quota) and stores and stores(body.data):
                quota.reserve(vault, len(body.data))
                reserved.append((quota, len(body.data)))
            scope[IS_UNTOUCHED] = False
            return job(seen, body.data)

        try:
            # 1. Nothing is read from a stranger, and nothing large from anyone, before the credential is checked.
            self._refusals.repeat(key)
            if not (remembered := self._known.get(key)):
                remembered = self._remember(key, await self.for_stranger(request, view))
            elif not is_small or time.monotonic() - remembered.passed_at > _REMEMBER_SECONDS:
                remembered = self._remember(key, await self.workers.visit(remembered.lane, view))
            known = remembered
            scope[TENANT], scope[_LANE] = known.account.name, known.lane
            # 2. The request is within its tenant's limits, and the server has room for it.
            if known.is_agent:
                known.account.charge_request(self.workers.places.held_by(known.lane))
            self.workers.enter(known.lane)
            body = _Body(self.body_bytes, known.lane)
            try:
                # 3. The body is bounded, whether or not its length was declared.
                await body.read(request, declared, self._body_seconds)
                # 4. Every request is authenticated afresh before its body is parsed.
                result = await answer(await (run if run and is_small else self.workers.run)(known.lane, work))
                is_done = True
                return result
            finally:
                for quota, size in reserved:
                    quota.release(size, is_spent=is_done)
                self.workers.leave(known.lane)
                body.release()
        except Unauthenticated:
            self._known.pop(key, None)
            raise

    async def in_thread(self, job: Callable[[], T], admitted: Request | None = None) -> T:
        """Work for the console, or more work for a request that `admit` has passed."""
        if admitted:
            return await self.workers.run(admitted.scope[_LANE], job)
        return await self.workers.visit("console", job)

    async def for_stranger(self, request: Request, job: Callable[[], T]) -> T:
        """Work for a caller who is not authenticated yet, in threads of its own that are shared by address."""
        return await self.entrance.visit(request.client and request.client.host, job)

    def is_crowded(self, admitted: Request) -> bool:
        return self.workers.places.held_by(admitted.scope[_LANE]) >= _CROWD

    def settle_quotas(self) -> None:
        for account in list(self._accounts.values()):
            if account.quota and account.quota.unsettled:
                account.quota.settle(self._served.vault)

    def _remember(self, key: int, view: Vault) -> _Known:
        tenant_id, name, role = view.caller.tenant_id or "", view.caller.tenant or "", view.caller.role
        if tenant_id not in self._accounts:
            self._accounts[tenant_id] = Account(tenant_id, name, self._limits.of(name))
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.popitem(last=False)
        self._known[key] = _Known((tenant_id, role), self._accounts[tenant_id], role == "agent", time.monotonic())
        return self._known[key]


class _Body:
    """A request's body, and the room that it takes among the bytes in flight."""

    def __init__(self, room: Shared, lane: Hashable) -> None:
        self._room, self._lane, self._reserved = room, lane, 0
        self.data = bytearray()

    async def read(self, request: Request, declared: int, pause_seconds: float) -> None:
        self._reserve(declared)
        try:
            async with asyncio.timeout(pause_seconds) as deadline:
                async for chunk in request.stream():
                    self._reserve(len(self.data) + len(chunk))
                    self.data += chunk
                    if self._reserved:
                        deadline.reschedule(asyncio.get_running_loop().time() + pause_seconds)
        except TimeoutError:
            raise InvalidInput("The body stopped arriving.") from None

    def release(self) -> None:
        self._room.give_back(self._lane, self._reserved)

    def _reserve(self, size: int) -> None:
        codec.require_within_limit(size)
        if size <= _SMALL_BODY_BYTES or size <= self._reserved:
            return
        if size > self._room.most_for_one:
            raise LimitExceeded(f"This server takes a body of at most {self._room.most_for_one} bytes.")
        if not self._room.take(self._lane, size - self._reserved):
            raise Busy("The server holds too many bytes of other requests.")
        self._reserved = size
