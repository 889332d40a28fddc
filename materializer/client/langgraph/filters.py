"""Turns the filter of a search into a test of values."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

from materializer.client.langgraph.items import plain
from materializer.errors import BadArgument

Test: TypeAlias = Callable[[Any], bool]

_ORDERS: Final = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_KINDS: Final = {int: "number", float: "number", str: "text"}


def compile_filter(wanted: Mapping[str, Any] | None) -> Test:
    """Raises BadArgument now for what could never be evaluated. The test itself raises nothing."""
    return _fields(plain({} if wanted is None else wanted, "a filter"))


def _fields(wanted: dict[str, Any]) -> Test:
    tests = {field: _condition(each) for field, each in wanted.items()}
    return lambda value: isinstance(value, dict) and all(test(value.get(at)) for at, test in tests.items())


def _condition(wanted: Any) -> Test:
    if not isinstance(wanted, dict):
        return _comparison("$eq", wanted)
    if not any(name.startswith("$") for name in wanted):
        return _fields(wanted)
    tests = [_comparison(name, operand) for name, operand in wanted.items()]
    return lambda value: all(test(value) for test in tests)


def _comparison(name: str, operand: Any) -> Test:
    if name == "$eq":
        return lambda value: _is_equal(value, operand)
    if name == "$ne":
        return lambda value: not _is_equal(value, operand)
    if name not in _ORDERS:
        raise BadArgument(f"a filter's operator should be one of $eq, $ne, {', '.join(_ORDERS)}")
    if (kind := _KINDS.get(type(operand))) is None:
        raise BadArgument(f"{name} compares with a number or with text")
    return lambda value: _KINDS.get(type(value)) == kind and _ORDERS[name](value, operand)


def _is_equal(value: Any, operand: Any) -> bool:
    return bool(value == operand) and isinstance(value, bool) == isinstance(operand, bool)
