"""Puts the readers of `one_pass` together, from an Avro schema and the rules on `MemoryEvent`'s fields.

A type or a rule that the readers lack is an error on import, so no rule can be skipped unnoticed.
"""

import re
from typing import Any, Final

from materializer.core.model.events import FIELD_RULES, MemoryEvent
from materializer.log.formats import one_pass

_HEX: Final = re.compile(r"\^\[0-9a-fA-F\]\{(\d+)\}\$")  # Matches the pattern of a hash or a digest.


def event_reader(schema: Any) -> one_pass.Reader:
    """Return a reader of events that checks each field. The caller still has to call `check_kind`."""
    fields = [_reader(field["type"], FIELD_RULES[field["name"]]) for field in schema["fields"]]
    return one_pass.Record(fields, MemoryEvent)


def _reader(avro: Any, rule: Any) -> one_pass.Reader:
    """Return the reader for an Avro type and its rule, which is a core schema of pydantic."""
    match avro, {key: value for key, value in rule.items() if key != "metadata"}:
        case "boolean", {"type": "bool", **rest} if not rest:
            return one_pass.Boolean()
        case "long", {"type": "int", **limits}:
            return one_pass.Long(**limits)
        case "float", {"type": "float", "allow_inf_nan": False, **limits}:
            return one_pass.Float(**limits)
        case "string", {"type": "str", "pattern": pattern, "to_lower": True, **rest} if not rest:
            if digits := _HEX.fullmatch(pattern):
                return one_pass.Hex(int(digits[1]))
        case "string", {"type": "str", **limits}:
            return one_pass.String(**limits)
        case {"type": "enum", "symbols": symbols}, {"type": "literal", "expected": expected}:
            if set(symbols) <= set(expected):
                return one_pass.Enum(symbols)
        case ["null", other], {"type": "nullable", "schema": inner}:
            return one_pass.Nullable(_reader(other, inner))
        case {"type": "array", "items": items}, {"type": "list", "items_schema": inner, **limits}:
            return one_pass.Array(_reader(items, inner), **limits)
        case _, {"type": "default", "schema": inner}:
            return _reader(avro, inner)
        case {"type": "record", "fields": fields}, {"type": "model", "cls": model, "schema": inner}:
            names = [field["name"] for field in fields]
            readers = [_reader(field["type"], inner["fields"][field["name"]]["schema"]) for field in fields]
            build = model.__pydantic_validator__.validate_python
            return one_pass.Record(readers, lambda *values: build(dict(zip(names, values, strict=True))))
    raise TypeError(f"one_pass has no reader for the Avro type {avro} with the rule {rule}")
