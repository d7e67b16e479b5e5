"""What LangGraph's filters and namespace patterns mean. Its own functions for this are private."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from secure_memory.errors import InvalidInput

Test = Callable[[Any], bool]

WILDCARD = "*"
_EQUALITIES = {"$eq": operator.eq, "$ne": operator.ne}
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def fields_test(wanted: dict[str, Any]) -> Test:
    """Built before anything is read, so that a mistake in a filter shows even where there is no item."""
    tests = {name: _value_test(value) for name, value in wanted.items()}
    return lambda value: isinstance(value, dict) and all(test(value.get(name)) for name, test in tests.items())


def _value_test(wanted: Any) -> Test:
    if isinstance(wanted, dict):
        if not any(str(name).startswith("$") for name in wanted):
            return fields_test(wanted)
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


def fits(namespace: tuple[str, ...], end: str, pattern: tuple[str, ...]) -> bool:
    """Whether a namespace has a pattern as its `prefix` or `suffix`."""
    labels = namespace[: len(pattern)] if end == "prefix" else namespace[max(0, len(namespace) - len(pattern)) :]
    return len(labels) == len(pattern) and all(
        wanted in (WILDCARD, label) for wanted, label in zip(pattern, labels, strict=True)
    )
