"""Calls to witnesses and webhook receivers, which reach the host that the policy names and no other."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")


def client() -> "httpx2.AsyncClient":
    """It takes no proxy from the environment and follows no redirect. The caller sets the deadline."""
    import httpx2

    return httpx2.AsyncClient(trust_env=False, follow_redirects=False, timeout=None)


def failures() -> tuple[type[Exception], ...]:
    """What a call raises if the host cannot be reached."""
    import httpx2

    return httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ExceptionGroup


def run(calls: Coroutine[Any, Any, T]) -> T:
    """Only an event loop can put one deadline on a reply that trickles in, and this thread may run one already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, calls).result()
