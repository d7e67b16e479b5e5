"""The OIDC provider as this node knows it: its endpoints and its signing keys."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import httpx2
from joserfc import jws, jwt
from joserfc.errors import InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet, RSAKey, import_key

from secure_memory._base import clock
from secure_memory._base.logs import log
from secure_memory.errors import IssuerUnavailable, Unauthenticated
from secure_memory.server.identity.certificates import trusting
from secure_memory.server.settings.serving import OidcSettings, origin_of

LEEWAY_SECONDS = 60
# Keys are fetched again once they are no longer fresh, and serve through an outage until they are too old.
_FRESH, _TOO_OLD = timedelta(minutes=5), timedelta(hours=1)
# Anyone can send a token that names an unknown key, so fetches keep this far apart.
_PAUSE = timedelta(seconds=3)
_TIMEOUT_SECONDS = 5
_MOST_BYTES = 2**20
_LEAST_RSA_BITS = 2048
# What the library raises at a malformed token or key, beside its own errors.
MALFORMED = (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)


@dataclass(frozen=True, slots=True)
class _Published:
    metadata: dict[str, Any]
    keys: KeySet
    fetched_at: datetime


class OidcProvider:
    def __init__(self, settings: OidcSettings) -> None:
        self.settings = settings
        # Nothing but the settings decides where a request goes: no proxy from the environment, and no redirect.
        self.http_options: dict[str, Any] = {"trust_env": False, "follow_redirects": False, "timeout": _TIMEOUT_SECONDS}
        self.http_options["verify"] = trusting(settings.ca_file, "oidc")
        self._origins = {origin_of(url) for url in (settings.issuer, *settings.other_origins)}
        # Providers add headers of their own. One that is marked critical is still refused.
        self._registry = jws.JWSRegistry(algorithms=settings.algorithms, strict_check_header=False)
        self._fetching = threading.Lock()
        self._published: _Published | None = None
        self._tried_at: datetime | None = None
        self._trouble: str | None = None

    def verify(self, unverified_token: str) -> jwt.Token:
        """Check the signature alone. Raises Unauthenticated or IssuerUnavailable."""
        try:
            try:
                return jwt.decode(unverified_token, lambda _: self._current().keys, registry=self._registry)
            except InvalidKeyIdError:
                self._fetch()
                if self._trouble:
                    raise IssuerUnavailable(self._trouble) from None
                return jwt.decode(unverified_token, self._current().keys, registry=self._registry)
        except MALFORMED:
            raise Unauthenticated("The token is not one that the issuer signed with an allowed algorithm.") from None

    def endpoint(self, name: str) -> str:
        return self._allowed(self._current().metadata, name)

    def has_only_pairwise_subjects(self) -> bool:
        return self._current().metadata.get("subject_types_supported") == ["pairwise"]

    def _current(self) -> _Published:
        if not self._is_younger(_FRESH):
            self._fetch(may_wait=not self._is_younger(_TOO_OLD))
        if not (self._published and self._is_younger(_TOO_OLD)):
            raise IssuerUnavailable(self._trouble or "The identity provider's keys are being fetched.")
        return self._published

    def _is_younger(self, age: timedelta) -> bool:
        return self._published is not None and abs(clock.now() - self._published.fetched_at) < age

    def _fetch(self, *, may_wait: bool = True) -> None:
        """One thread fetches. Behind a provider that is failing nobody queues, or it would take every thread."""
        if not self._fetching.acquire(blocking=may_wait and not self._trouble):
            return
        try:
            if self._tried_at and abs(clock.now() - self._tried_at) < _PAUSE:
                return
            try:
                self._published, self._trouble = self._download(), None
            except IssuerUnavailable as error:
                if str(error) != self._trouble:
                    log.error("oidc.unavailable", problem=str(error))
                self._trouble = str(error)
            self._tried_at = clock.now()
        finally:
            self._fetching.release()

    def _download(self) -> _Published:
        metadata = self._get(f"{self.settings.issuer.rstrip('/')}/.well-known/openid-configuration")
        if metadata.get("issuer") != self.settings.issuer:
            raise IssuerUnavailable("The identity provider calls itself by another name than `oidc.issuer`.")
        listed, keys = self._get(self._allowed(metadata, "jwks_uri")).get("keys"), []
        if not isinstance(listed, list):
            raise IssuerUnavailable("The identity provider's `jwks_uri` holds no key set.")
        for described in listed:
            # One key that cannot be used must not take the others with it.
            with suppress(*MALFORMED):
                key = import_key(dict(described))
                if not isinstance(key, RSAKey) or key.public_key.key_size >= _LEAST_RSA_BITS:
                    keys.append(key)
        return _Published(metadata, KeySet(keys), clock.now())

    def _allowed(self, metadata: dict[str, Any], name: str) -> str:
        with suppress(ValueError, httpx2.InvalidURL):
            # As the client that connects will read it.
            if isinstance(url := metadata.get(name), str) and origin_of(str(httpx2.URL(url))) in self._origins:
                return str(httpx2.URL(url))
        raise IssuerUnavailable(f"The identity provider's `{name}` is not at the issuer or in `oidc.other_origins`.")

    def _get(self, url: str) -> dict[str, Any]:
        body, deadline = bytearray(), time.monotonic() + _TIMEOUT_SECONDS
        try:
            with httpx2.Client(**self.http_options) as client, client.stream("GET", url) as response:
                if response.status_code != 200:
                    raise IssuerUnavailable(f"The identity provider answers with status {response.status_code}.")
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > _MOST_BYTES or time.monotonic() > deadline:
                        raise IssuerUnavailable("The identity provider's answer is too large or too slow.")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError):
            raise IssuerUnavailable("The identity provider cannot be reached, or its certificate fails.") from None
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(body), dict):
                return document
        raise IssuerUnavailable("The identity provider's answer is not a JSON object.")
