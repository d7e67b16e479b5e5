"""Asks the policy's OpenAI-compatible endpoint for a JSON object. Nothing here sleeps: after a failure it declines."""

import json
import os
import re
import threading
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from secure_memory._base import clock
from secure_memory._core.policy.model import LanguageModel

# Instructions and data together. Ollama's default context is 4,096 tokens, and the reply needs about half of them.
MOST_PROMPT_CHARS = 6000
KEY_VARIABLE = "SECURE_MEMORY_LANGUAGE_MODEL_KEY"

_MOST_REPLY_BYTES, _MOST_PAUSES, _MOST_ITEMS, _FEWEST_CONTEXT_TOKENS = 2**18, 10_000, 20, 128
_FIRST_PAUSE_SECONDS, _LONGEST_OUTAGE_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 900, 86_400
_NAMES_OPTION = {"temperature": "temperature", "response_format": "response.format|json.(?:object|mode)|schema|grammar"}
_TOO_LONG = re.compile(r"context[ _](?:length|size|window)|maximum model length|(?:prompt|input) is too long")
_BY_STATUS = {401: "key_refused", 403: "key_refused", 404: "not_found", 405: "not_found", 408: "timeout"}
_BY_STATUS |= {402: "no_quota", 413: "prompt_too_long", 429: "rate_limited"}
# Another prompt may well succeed after these, so they hold back only the one that failed.
_OF_ONE_PROMPT = frozenset(
    "prompt_too_long prompt_cut reply_cut reply_too_large no_json wrong_form filtered request_refused".split()
)
_THINKING = re.compile(r"\s*<(think|thinking)>.*?(?:</\1>|\Z)", re.DOTALL)
_OUTSIDE_JSON = re.compile(r'</think>|\{(?=\s*["}])|\[(?=\s*\{)')
_INSIDE_JSON = re.compile(r'</think>|"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)

Item = TypeVar("Item", bound=BaseModel)
Lists = Mapping[str, dict[str, Any]]


class ChatFailed(Exception):
    """`reason` is a fixed code, never the server's words. Asking again is declined for `wait_seconds`."""

    def __init__(self, reason: str, wait_seconds: float = 0) -> None:
        super().__init__(reason)
        self.reason, self.wait_seconds = reason, wait_seconds

    @property
    def is_of_one_prompt(self) -> bool:
        return self.reason in _OF_ONE_PROMPT


class _Pause(NamedTuple):
    reason: str
    since: datetime
    seconds: float
    failures: int


_lock = threading.Lock()
_refused: dict[tuple[str, str], frozenset[str]] = {}
_pauses: dict[Hashable, _Pause] = {}


def ask(model: LanguageModel, instructions: str, data: object, *, lists: Lists | None = None) -> dict[str, Any]:
    """The JSON object in the model's reply, or ChatFailed. A prompt over MOST_PROMPT_CHARS is never sent.

    The instructions must contain the word JSON, which OpenAI requires. `lists` names the reply's keys, with the
    JSON schema of each one's items. The server is asked to enforce that, and a reply with none of the lists fails.
    """
    text = _as_json(data)
    if len(instructions) + len(text) > MOST_PROMPT_CHARS:
        raise ChatFailed("prompt_too_long")
    # Only a hash of the prompt is kept, since its words would outlive their erasure.
    endpoint, prompt = (model.url, model.name), hash((model.url, model.name, instructions, text))
    _decline_if_paused(endpoint)
    _decline_if_paused(prompt)
    try:
        found = _object_in(_content_of(_complete(model, instructions, text, lists), text), lists)
    except ChatFailed as failure:
        reason, seconds = failure.reason, _pause(prompt if failure.is_of_one_prompt else endpoint, failure)
    else:
        with _lock:
            _pauses.pop(endpoint, None)
            _pauses.pop(prompt, None)
        return found
    # Outside the handler, so that no exception which quotes the reply stays attached.
    raise ChatFailed(reason, seconds)


def fits(instructions: str, data: object) -> bool:
    """Whether a prompt keeps the budget in any script. It counts bytes, which follow tokens better than letters do."""
    return len((instructions + _as_json(data)).encode()) <= MOST_PROMPT_CHARS


def valid(items: object, model: type[Item]) -> list[Item]:
    """The items of a list that validate. Anything but a list has none."""
    kept = []
    for item in items if isinstance(items, list) else ():
        # By way of JSON, which refuses half a surrogate pair.
        with suppress(ValueError, RecursionError):
            kept.append(model.model_validate_json(json.dumps(item)))
    return kept


def _as_json(data: object) -> str:
    return json.dumps(data, ensure_ascii=False).encode(errors="replace").decode()


def _decline_if_paused(key: Hashable) -> None:
    # A clock that was set back ends the pause, which could otherwise last for years.
    if (pause := _pauses.get(key)) and 0 <= (passed := (clock.now() - pause.since).total_seconds()) < pause.seconds:
        raise ChatFailed(pause.reason, pause.seconds - passed)


def _pause(key: Hashable, failure: ChatFailed) -> float:
    longest = _LONGEST_PAUSE_SECONDS if failure.is_of_one_prompt else _LONGEST_OUTAGE_PAUSE_SECONDS
    with _lock:
        failures = earlier.failures if (earlier := _pauses.pop(key, None)) else 0
        seconds = failure.wait_seconds or min(_FIRST_PAUSE_SECONDS * 2**failures, longest)
        _pauses[key] = _Pause(failure.reason, clock.now(), seconds, failures + 1)
        if len(_pauses) > _MOST_PAUSES:
            del _pauses[next(iter(_pauses))]
    return seconds


def _complete(model: LanguageModel, instructions: str, text: str, lists: Lists | None) -> bytes:
    """Leaves out the options that the endpoint refuses, and remembers them once that has helped."""
    deadline = time.monotonic() + model.timeout.mean_days * 86_400
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
    formats = [*([_schema_format(lists)] if lists else []), {"type": "json_object"}]
    refused = _refused.get((model.url, model.name), frozenset())
    while True:
        usable = [form for form in formats if form["type"] not in refused]
        options: dict[str, Any] = {} if "temperature" in refused else {"temperature": 0}
        options |= {"response_format": usable[0]} if usable else {}
        status, retry_after, received = _post(model, {"model": model.name, "messages": messages, **options}, deadline)
        if 200 <= status < 300:
            _refused[model.url, model.name] = refused
            return received
        complaint = received.decode(errors="replace").lower()
        reason = _reason_for(status, complaint)
        named = {name for name in options if re.search(_NAMES_OPTION[name], complaint)}
        # Some gateways do not say what they refuse, and some pass a refusal on as an error of their own.
        if retry_after or not ((reason == "request_refused" and options) or (reason == "server_error" and named)):
            raise ChatFailed(reason, _seconds_in(retry_after))
        if "temperature" in (named or options):
            refused |= {"temperature"}
        if "response_format" in (named or options):
            refused |= {form["type"] for form in (usable[:1] if named else usable)}


def _schema_format(lists: Lists) -> dict[str, Any]:
    """Under `json_object` alone a small model echoes its input, and without a bound it may never end a list."""
    keys = {key: {"type": "array", "items": item, "maxItems": _MOST_ITEMS} for key, item in lists.items()}
    schema = {"type": "object", "properties": keys, "required": list(keys), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def _post(model: LanguageModel, body: dict[str, Any], deadline: float) -> tuple[int, str, bytes]:
    import httpx2

    key, received = os.environ.get(KEY_VARIABLE, "").strip(), b""
    if not (key.isascii() and key.isprintable()):
        raise ChatFailed("key_refused")
    if (seconds := deadline - time.monotonic()) <= 0:
        raise ChatFailed("timeout")
    url, headers = f"{model.url.rstrip('/')}/chat/completions", {"Authorization": f"Bearer {key}"} if key else {}
    try:
        # No proxy and no redirect: the policy names the one host that may see this text.
        with httpx2.stream(
            "POST", url, json=body, headers=headers, timeout=seconds, trust_env=False, follow_redirects=False
        ) as response:
            for chunk in response.iter_bytes():
                received += chunk
                if len(received) > _MOST_REPLY_BYTES:
                    raise ChatFailed("reply_too_large" if response.is_success else "server_error")
                if time.monotonic() > deadline:
                    raise ChatFailed("timeout")
            return response.status_code, response.headers.get("retry-after", ""), received
    except httpx2.TimeoutException as error:
        raise ChatFailed("unreachable" if isinstance(error, httpx2.ConnectTimeout) else "timeout") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        raise ChatFailed("tls_failed" if "SSL" in str(error) else "unreachable") from None


def _reason_for(status: int, complaint: str) -> str:
    if status < 400:
        return "redirected"
    if "insufficient_quota" in complaint:
        return "no_quota"
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    if _TOO_LONG.search(complaint):
        return "prompt_too_long"
    if "content_filter" in complaint:
        return "filtered"
    return "server_error" if status >= 500 else "request_refused"


def _seconds_in(retry_after: str) -> float:
    """Zero where the header is missing, unreadable or over already, so that the usual pause applies."""
    seconds = 0.0
    if re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", retry_after):
        seconds = float(retry_after)
    else:
        with suppress(ValueError, OverflowError):
            moment = parsedate_to_datetime(retry_after)
            seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - clock.now()) / timedelta(seconds=1)
    return min(max(seconds, 0), _LONGEST_PAUSE_SECONDS)


def _content_of(received: bytes, sent: str) -> str:
    try:
        reply = json.loads(received.decode(errors="replace"))
        # LM Studio may report an overflow with status 200.
        if "choices" not in reply and _TOO_LONG.search(str(reply).lower()):
            raise ChatFailed("prompt_too_long")
        choice, read = reply["choices"][0], (reply.get("usage") or {}).get("prompt_tokens") or 0
        # Ollama shows a cut only by its count, and a word takes at least a token. A tiny count is a placeholder.
        if reply.get("truncated") or _FEWEST_CONTEXT_TOKENS <= read < len(sent.split()):
            raise ChatFailed("prompt_cut")
        if choice.get("finish_reason") == "length":
            raise ChatFailed("reply_cut")
        if choice.get("finish_reason") == "content_filter" or choice["message"].get("refusal"):
            raise ChatFailed("filtered")
        # Under a schema, LM Studio and vLLM may take a thinking model's whole answer for its thoughts.
        thoughts = str(choice["message"].get("reasoning_content") or choice["message"].get("reasoning")).strip()
        content = choice["message"].get("content") or (thoughts if thoughts.startswith("{") else "")
        return content if isinstance(content, str) else "".join(p["text"] for p in content if p["type"] == "text")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ChatFailed("not_a_chat_endpoint") from None


def _object_in(content: str, lists: Lists | None) -> dict[str, Any]:
    """The longest, since prose around the answer may show a short example."""
    thinking, reason = _THINKING.match(content), "no_json"
    for span in sorted(_spans(content[thinking.end() if thinking else 0 :]), key=len, reverse=True):
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(span, strict=False), dict):
                if not lists or any(isinstance(found.get(key), list) for key in lists):
                    return found
                reason = "wrong_form"
    raise ChatFailed(reason)


def _spans(content: str) -> list[str]:
    """Only outermost brackets, so that a part of a broken answer cannot pass for the whole."""
    spans: list[str] = []
    depth = start = position = 0
    while mark := (_INSIDE_JSON if depth else _OUTSIDE_JSON).search(content, position):
        position = mark.end()
        # Some chat templates open the thinking themselves, so that the reply only closes it.
        if mark[0] == "</think>":
            spans, depth = [], 0
        elif mark[0] in ("{", "["):
            start, depth = start if depth else mark.start(), depth + 1
        elif mark[0] in ("}", "]") and not (depth := depth - 1):
            spans.append(content[start:position])
    return spans
