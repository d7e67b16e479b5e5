"""What a supervisor asks: whether the server lives, whether it can serve, and its metrics."""

import asyncio
import hmac
import re
import time
from dataclasses import asdict, dataclass
from typing import Literal

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from secure_memory._base.logs import log
from secure_memory.errors import InvalidInput, Sealed, Unauthenticated, Unavailable, VaultBehind
from secure_memory.integrations.wire import Failure, codec
from secure_memory.server.admission import Admission
from secure_memory.server.middleware import STOPPING_HINT, json_response
from secure_memory.server.served_vault import ServedVault, loggable
from secure_memory.server.settings import secret
from secure_memory.server.settings.model import MetricsSettings

# Anyone may ask, so a verdict is reused for a moment, and there is never more than one check at a time.
_FRESH_SECONDS = 0.5
_PATIENCE_SECONDS = 2.0

State = Literal["live", "ready", "degraded", "sealed", "behind", "unavailable", "stopping"]
# The cause is for the log, not for strangers.
_NOT_READY = {
    "sealed": Failure(Sealed.code, "The server cannot reach its keys.", "Its log says why."),
    "behind": Failure(VaultBehind.code, "The vault has been put back to an earlier state.", VaultBehind.hint),
    "unavailable": Failure(Unavailable.code, "The server cannot work at present.", "Its log says why."),
    "stopping": Failure(Unavailable.code, "The server is stopping.", STOPPING_HINT),
}


@dataclass(frozen=True, slots=True)
class Health:
    """A server that is not ready adds the fields of an error."""

    state: State


class Probes:
    def __init__(self, served: ServedVault, admission: Admission, settings: MetricsSettings) -> None:
        self._served = served
        self._check: asyncio.Future[State] | None = None
        self._checked_at = 0.0
        self._last_trouble: dict[str, str] | None = None
        self._token = _metrics_token(settings)
        self.has_metrics = self._token is not None
        self._was_ready = False
        watch = served.metrics.watch
        watch("ready", "1 if the server is ready.", lambda: self._was_ready)
        watch("hsm_away", "1 if the HSM has stopped answering.", lambda: served.is_hsm_away)
        watch(
            "requests_queued",
            "Requests that wait for a thread.",
            lambda: admission.workers.queued + admission.entrance.queued,
        )
        watch("threads_busy", "Threads at work for authenticated callers.", lambda: admission.workers.threads.used)
        watch("body_bytes_in_flight", "Bytes held for large request bodies.", lambda: admission.body_bytes.used)

    async def live(self, _: Request) -> Response:
        """Whether the process answers at all. It needs no credential."""
        return json_response(codec.dumps(Health("live")))

    async def health(self, _: Request) -> Response:
        """Whether the server is ready: a control transaction passes, and it is not stopping. It needs no credential."""
        if (state := await self._state()) == "ready":
            # Every node loses the HSM or the mirror at once, and still serves, so none should be taken out.
            is_degraded = self._served.is_hsm_away or self._served.watch.is_mirror_away
            return json_response(codec.dumps(Health("degraded" if is_degraded else state)))
        return json_response(codec.dumps({"state": state} | asdict(_NOT_READY[state])), 503)

    async def metrics(self, request: Request) -> Response:
        """With a token of their own: a tenant's credential must not see other tenants, and needs the database."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not (self._token and scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._token)):
            refusal = Unauthenticated("The metrics need the token in the setting `metrics.token`.")
            refusal.hint = "Send that as the bearer token. A tenant's credential does not open the metrics."
            raise refusal
        self._was_ready = await self._state() == "ready"
        return Response(generate_latest(self._served.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _state(self) -> State:
        if self._served.is_leaving:
            return "stopping"
        if not self._check or (self._check.done() and time.monotonic() - self._checked_at >= _FRESH_SECONDS):
            self._check = asyncio.get_running_loop().run_in_executor(None, self._try_transaction)
        check = self._check
        if not check.done():
            await asyncio.wait([check], timeout=_PATIENCE_SECONDS)
        return check.result() if check.done() else "unavailable"

    def _try_transaction(self) -> State:
        state: State = "ready"
        trouble = None
        try:
            self._served.require_ready()
        except Exception as error:
            state = (
                "sealed" if isinstance(error, Sealed) else "behind" if isinstance(error, VaultBehind) else "unavailable"
            )
            trouble = loggable(error)
            if trouble != self._last_trouble and not self._served.is_sealed:
                log.error("server.not_ready", **trouble)
        self._last_trouble, self._checked_at = trouble, time.monotonic()
        return state


def _metrics_token(settings: MetricsSettings) -> bytes | None:
    try:
        token = secret(settings.token, settings.token_file, "metrics.token")
    except Sealed as error:
        raise InvalidInput(str(error)) from None
    if token is not None and not re.fullmatch(r"[!-~]{16,}", token):
        raise InvalidInput("The setting `metrics.token` must be at least 16 ASCII characters, with no spaces.")
    return None if token is None else token.encode()
