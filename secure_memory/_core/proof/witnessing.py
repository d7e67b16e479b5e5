"""Asking the policy's witnesses to cosign a checkpoint."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from secure_memory._base.logs import log
from secure_memory._core.control.log import Log
from secure_memory._core.control.plane import ControlPlane
from secure_memory._core.keys.decisions import Tenant
from secure_memory.errors import VerificationFailed
from secure_memory.verify import merkle
from secure_memory.verify.checkpoints import SIZE_PATTERN, Checkpoint, Note, VerifierKey
from secure_memory.verify.witness import MAX_BODY_BYTES, Submission

_DEADLINE_SECONDS = 5.0
# The first request learns the witness's size, which another process may then move.
_MOST_REQUESTS = 4
# A witness's own words are never passed on.
_REFUSALS: dict[int, str] = {
    HTTPStatus.FORBIDDEN: "does not accept the log's signatures",
    HTTPStatus.NOT_FOUND: "does not know this log",
    HTTPStatus.UNPROCESSABLE_ENTITY: "has cosigned another history of this log",
}


@dataclass(frozen=True, slots=True)
class Witnessed:
    """A checkpoint with the cosignatures obtained, and by name why each other witness gave none."""

    checkpoint: str
    failures: dict[str, str]


class _NoCosignature(Exception):
    """Its text is the cause to report."""


def collect(control: ControlPlane, tenant: Tenant, checkpoint: Checkpoint, note: str) -> Witnessed:
    """Ask all witnesses at once. One that is down, slow or wrong is reported, and raises nothing."""
    witnesses = {VerifierKey.parse(witness.key): witness.url for witness in tenant.policy.audit.witnesses}
    failures: dict[str, str] = {}

    def submission(old_size: int) -> Submission:
        with control.database.read() as sql:
            events = Log(sql, tenant.id)
            if old_size > events.size:
                raise _NoCosignature("has cosigned more events than this log holds")
            if old_size > checkpoint.size:
                raise _NoCosignature("has cosigned a later checkpoint")
            return Submission(old_size, merkle.consistency_proof(old_size, checkpoint.size, events.subtree), note)

    async def negotiate(key: VerifierKey) -> str:
        old_size = 0
        for _ in range(_MOST_REQUESTS):
            status, text = await _post(witnesses[key], bytes(submission(old_size)))
            if status == HTTPStatus.OK:
                return _cosignature(key, checkpoint, text)
            if status != HTTPStatus.CONFLICT or not re.fullmatch(rf"(?:{SIZE_PATTERN})\n", text):
                raise _NoCosignature(_REFUSALS.get(status, f"answered with status {status}"))
            old_size = int(text)
        raise _NoCosignature("did not settle on a size")

    async def ask(key: VerifierKey) -> str:
        try:
            return await asyncio.wait_for(negotiate(key), _DEADLINE_SECONDS)
        except (_NoCosignature, TimeoutError) as failure:
            failures[key.name] = str(failure) or "did not answer in time"
            log.warning("witness.no_cosignature", witness=key.name, cause=failures[key.name])
            return ""

    async def ask_all() -> str:
        return "".join(await asyncio.gather(*map(ask, witnesses)))

    if not witnesses:
        return Witnessed(note, failures)
    # Only an event loop can put one deadline on a reply that trickles in, and the caller's thread may run one already.
    with ThreadPoolExecutor(1) as thread:
        return Witnessed(note + thread.submit(asyncio.run, ask_all()).result(), failures)


async def _post(prefix: str, body: bytes) -> tuple[int, str]:
    import httpx2

    url, reply = f"{prefix.rstrip('/')}/add-checkpoint", bytearray()
    try:
        async with (
            httpx2.AsyncClient(trust_env=False, follow_redirects=False, timeout=None) as client,
            client.stream("POST", url, content=body, headers={"Accept-Encoding": "identity"}) as response,
        ):
            # Raw, so that a compressed reply cannot grow past the limit.
            async for chunk in response.aiter_raw():
                reply += chunk
                if len(reply) > MAX_BODY_BYTES:
                    raise _NoCosignature("sent too long a reply")
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ExceptionGroup):
        raise _NoCosignature("is unreachable") from None
    return response.status_code, reply.decode(errors="replace")


def _cosignature(key: VerifierKey, checkpoint: Checkpoint, reply: str) -> str:
    """The one line of a reply that is this key's cosignature. Lines of other keys are dropped."""
    for line in reply.splitlines(keepends=True)[:100]:
        with suppress(VerificationFailed):
            if Note.parse(f"{checkpoint.body}\n{line}").is_signed_by(key):
                return line
    raise _NoCosignature("sent no valid cosignature")
