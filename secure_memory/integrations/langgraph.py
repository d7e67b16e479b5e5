"""A LangGraph store whose items lie in the memory of the person whom their namespace names."""

import asyncio
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from itertools import takewhile
from typing import Any

from secure_memory._base import inputs
from secure_memory.client import Client
from secure_memory.errors import ExtraMissing, InvalidInput
from secure_memory.integrations import langgraph_entries as entries
from secure_memory.integrations.langgraph_entries import Stored
from secure_memory.integrations.wire.calls import AnyMemory
from secure_memory.language import masking
from secure_memory.records import Entry
from secure_memory.vault import Vault

try:
    from langgraph.store import base
except ImportError:
    raise ExtraMissing("The store needs an extra: pip install 'secure-memory[langgraph]'.") from None

__all__ = ["VaultStore"]

Namespace = tuple[str, ...]
# A checked operation: whose memory it is for, and what to do there.
Step = tuple[str, Callable[[AnyMemory], base.Result]]
Test = Callable[[Any], bool]

_LONGEST_TTL_MINUTES = 100 * 365 * 24 * 60

_WILDCARD = "*"
_EQUALITIES = {"$eq": operator.eq, "$ne": operator.ne}
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


class VaultStore(base.BaseStore):
    """LangGraph's long-term store, on an embedded vault or a server. Threads may share it."""

    supports_ttl = True

    def __init__(
        self,
        vault: Vault | Client,
        tenant: str,
        *,
        user: int | Callable[[Namespace], str | None],
        purpose: str | None = None,
        ttl: base.TTLConfig | None = None,
        mask_secrets: bool = False,
    ) -> None:
        """`user` is the position of the user id in every namespace, or a function from a namespace to the user id.

        It has no default, because a wrong one would put everyone's items where no erasure looks for them.
        A value in which the vault would mask a secret raises InvalidInput, unless `mask_secrets` accepts the change.
        """
        if not isinstance(vault, Vault | Client):
            raise InvalidInput("The store needs a Vault or a Client. Both serve async graphs too.")
        self._vault, self._tenant, self._purpose = vault, inputs.check_name(tenant, "tenant"), purpose
        self._user = user if callable(user) else inputs.check_count(user, "user", least=0)
        self._mask_secrets = mask_secrets
        self.ttl_config = ttl

    def batch(self, ops: Iterable[base.Op]) -> list[base.Result]:
        """Every operation's form is checked first. Then, as in LangGraph's own stores, reads run before writes."""
        given = list(ops)
        steps = [self._step(op) for op in given]
        # One handle for each person, so that an erasure in the middle stops the rest.
        memory_of = cache(self._memory_of)
        results: list[base.Result] = [None] * len(given)
        last_puts: dict[tuple[Namespace, str], Step] = {}
        for place, (op, (user, run)) in enumerate(zip(given, steps, strict=True)):
            if isinstance(op, base.PutOp):
                last_puts[tuple(op.namespace), op.key] = user, run
            else:
                results[place] = run(memory_of(user))
        for user, run in last_puts.values():
            run(memory_of(user))
        return results

    async def abatch(self, ops: Iterable[base.Op]) -> list[base.Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    def _memory_of(self, user: str) -> AnyMemory:
        return self._vault.memory(self._tenant, user, purpose=self._purpose)

    def _step(self, op: base.Op) -> Step:
        _check_labels(op)
        if isinstance(op, base.GetOp | base.PutOp):
            user, key = self._user_of(op.namespace), entries.key_for(op.namespace, op.key)
            return user, partial(_get, op, key) if isinstance(op, base.GetOp) else self._writer(op, key)
        if not isinstance(op, base.SearchOp | base.ListNamespacesOp):
            raise InvalidInput("This is not one of LangGraph's store operations.")
        offset = inputs.check_count(op.offset, "offset", least=0)
        page = slice(offset, offset + inputs.check_count(op.limit, "limit", least=0))
        if isinstance(op, base.SearchOp):
            return self._user_of(op.namespace_prefix), partial(_search, op, _fields_test(op.filter or {}), page)
        return self._user_of_listing(op), partial(_list_namespaces, op, page)

    def _user_of(self, namespace: Namespace) -> str:
        user = None
        with suppress(IndexError):
            user = self._user(tuple(namespace)) if callable(self._user) else namespace[self._user]
        if user is None or user == _WILDCARD:
            raise InvalidInput(
                "The namespace or prefix names no user under the store's `user` rule. "
                "The vault cannot list people, so each operation must name one."
            )
        return inputs.check_id(user, "user id")

    def _user_of_listing(self, op: base.ListNamespacesOp) -> str:
        conditions = op.match_conditions or ()
        for end, _ in conditions:
            inputs.check_choice(end, "match_type", ("prefix", "suffix"))
        prefix = max((path for end, path in conditions if end == "prefix"), key=len, default=())
        # A function might take a wildcard for part of a user id, and the answer would wrongly be empty.
        return self._user_of(tuple(takewhile(_WILDCARD.__ne__, prefix)) if callable(self._user) else prefix)

    def _writer(self, op: base.PutOp, key: str) -> Callable[[AnyMemory], None]:
        if op.value is None:
            return partial(entries.delete, key=key)
        value: Any = dict(op.value) if isinstance(op.value, Mapping) else op.value
        inputs.encode_object(value, "value")
        masked = masking.mask_value(value)
        if masked != value and not self._mask_secrets:
            raise InvalidInput(
                "The value appears to hold a password, key, token or card number, which the vault would mask. "
                "Leave it out, or create the store with mask_secrets=True."
            )
        if op.ttl is not None and not (isinstance(op.ttl, int | float) and 0 < op.ttl <= _LONGEST_TTL_MINUTES):
            raise InvalidInput("`ttl` must be a number of minutes above zero, and at most 100 years.")
        ttl = None if op.ttl is None else timedelta(minutes=op.ttl)
        return partial(entries.write, key=key, value=masked, ttl=ttl, is_indexed=op.index is not False)


def _check_labels(op: base.Op) -> None:
    """LangGraph's own error quotes the namespace, and with it the user id."""
    with suppress(base.InvalidNamespaceError):
        return base.validate_op_namespace(op)
    raise InvalidInput("A namespace's labels must be strings that are not empty and hold no dot and no NUL.")


def _fields(stored: Stored) -> dict[str, Any]:
    times = {"created_at": stored.created_at, "updated_at": stored.entry.valid_from}
    return {"namespace": stored.namespace, "key": stored.key, "value": stored.value} | times


def _get(op: base.GetOp, key: str, memory: AnyMemory) -> base.Item | None:
    for stored in entries.read(memory, key):
        if op.refresh_ttl:
            entries.renew(memory, stored.entry)
        return base.Item(**_fields(stored))
    return None


def _search(op: base.SearchOp, test: Test, page: slice, memory: AnyMemory) -> list[base.SearchItem]:
    """A query orders the items and drops none, as in LangGraph's own stores."""
    prefix = tuple(op.namespace_prefix)
    found = [item for item in entries.read(memory) if item.namespace[: len(prefix)] == prefix and test(item.value)]
    scores: dict[str, float] = {}
    if found and op.query and op.query.strip():
        scores = _scores(memory, op.query, [item.entry for item in found if item.entry.metadata["is_indexed"]])
        found.sort(key=lambda item: -scores.get(item.entry.id, float("-inf")))
    for item in found[page] if op.refresh_ttl else ():
        entries.renew(memory, item.entry)
    return [base.SearchItem(**_fields(item), score=scores.get(item.entry.id)) for item in found[page]]


def _scores(memory: AnyMemory, query: str, wanted: list[Entry]) -> dict[str, float]:
    search = partial(memory.recall, query, layers=["entries"], limit=inputs.MAX_HITS)
    hits = search()
    scores = {hit.id: hit.score for hit in hits}
    # Recall gives an entry the score of one that it outdates. Asked for its own moment alone, it has its own.
    successors = {hit.outdated_by.entry_id for hit in hits if hit.outdated_by}
    for entry in (entry for entry in wanted if entry.id in successors):
        alone = search(since=entry.valid_from, until=entry.valid_from + timedelta(microseconds=1))
        scores.pop(entry.id, None)
        scores |= {hit.id: hit.score for hit in alone if hit.id == entry.id}
    return {entry.id: scores[entry.id] for entry in wanted if entry.id in scores}


def _list_namespaces(op: base.ListNamespacesOp, page: slice, memory: AnyMemory) -> list[Namespace]:
    namespaces = {item.namespace for item in entries.read(memory)}
    fitting = [found for found in namespaces if all(_fits(found, *wanted) for wanted in op.match_conditions or ())]
    return sorted({found[: op.max_depth] for found in fitting})[page]


def _fields_test(wanted: dict[str, Any]) -> Test:
    """What a filter means. LangGraph's own functions for this are private.

    It is built before anything is read, so that a mistake in a filter shows even where there is no item.
    """
    tests = {name: _value_test(value) for name, value in wanted.items()}
    return lambda value: isinstance(value, dict) and all(test(value.get(name)) for name, test in tests.items())


def _value_test(wanted: Any) -> Test:
    if isinstance(wanted, dict):
        if not any(str(name).startswith("$") for name in wanted):
            return _fields_test(wanted)
        tests = [_operator_test(*pair) for pair in wanted.items()]
        return lambda value: all(test(value) for test in tests)
    if isinstance(wanted, list | tuple):
        tests = [_value_test(item) for item in wanted]
        return lambda value: (
            isinstance(value, list) and len(value) == len(tests) and all(map(operator.call, tests, value))
        )
    return lambda value: value == wanted


def _operator_test(name: str, operand: Any) -> Test:
    if name in _EQUALITIES:
        return lambda value: _EQUALITIES[name](value, operand)
    if name not in _ORDERS:
        raise InvalidInput(f"A filter's operators are: {', '.join(_EQUALITIES | _ORDERS)}.")
    if (bound := _number(operand)) is None:
        raise InvalidInput(f"A filter's {name} needs a number.")
    return lambda value: (number := _number(value)) is not None and _ORDERS[name](number, bound)


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


def _fits(namespace: tuple[str, ...], end: str, pattern: tuple[str, ...]) -> bool:
    """Whether a namespace has a pattern as its `prefix` or `suffix`."""
    labels = namespace[: len(pattern)] if end == "prefix" else namespace[max(0, len(namespace) - len(pattern)) :]
    return len(labels) == len(pattern) and all(
        wanted in (_WILDCARD, label) for wanted, label in zip(pattern, labels, strict=True)
    )
